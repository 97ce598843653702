//! KIP-848's heartbeats.

use super::*;

const INVALID_REQUEST: i16 = 42;
const FENCED_MEMBER_EPOCH: i16 = 110;

#[tokio::test]
async fn a_partition_moves_only_once_its_owner_has_reported_giving_it_up() {
    let mut scene = Scene::start().await;
    let mut a = scene.poller().await;
    let mut b = scene.poller().await;
    a.beat_until(4).await;
    let all = a.owned.clone();
    let revoke = async || {
        assert_eq!(b.beat().await, 0);
        a.beat().await
    };
    eventually("a revoke", revoke, |owned| *owned == 2).await;
    let kept = std::mem::replace(&mut a.owned, all.clone());
    let (_, revoked) = *all.iter().find(|partition| !kept.contains(partition)).unwrap();
    assert_eq!((a.ask().await.error_code, b.beat().await), (0, 0));
    assert_eq!(&*scene.describe_consumer(1).await.group_state, "Reconciling");
    assert_eq!(scene.commit(&a.id(), a.epoch, revoked, 3).await, 0);

    a.owned = kept;
    assert_eq!((a.beat().await, b.beat().await), (2, 2));
    let brief =
        ConsumerGroupHeartbeatRequest::default().with_group_id(scene.group.clone()).with_member_id(b.id());
    let answer = b.wire.call(1, &brief.with_member_epoch(b.epoch)).await;
    assert!(answer.error_code == 0 && answer.assignment.is_none() && answer.heartbeat_interval_ms > 0);

    a.leave(-1).await;
    b.beat_until(4).await;
    assert_eq!(a.ask().await.error_code, UNKNOWN_MEMBER_ID);
}

#[tokio::test]
async fn a_repeated_heartbeat_whose_answer_was_lost_does_not_fence() {
    let scene = Scene::start().await;
    let mut a = scene.poller().await;
    let mut b = scene.poller().await;
    assert_eq!([a.ask().await.error_code, a.ask().await.error_code], [0; 2]);
    heartbeat_until_balanced(&mut a, &mut b, 2).await;
    b.leave(-1).await;
    let lost = eventually("a new epoch", async || a.ask().await, |answer| assigned(answer).len() == 4).await;
    assert!(lost.member_epoch > a.epoch);
    assert_eq!((a.beat().await, a.epoch), (4, lost.member_epoch));
}

#[tokio::test]
async fn an_epoch_that_is_not_the_members_is_refused_and_the_member_may_join_again() {
    let mut scene = Scene::start().await;
    let mut a = scene.poller().await;
    let mut b = scene.poller().await;
    a.beat_until(4).await;
    let early = a.request();
    heartbeat_until_balanced(&mut a, &mut b, 2).await;
    a.beat().await;
    assert_eq!(a.wire.call(1, &early).await.error_code, FENCED_MEMBER_EPOCH);
    assert_eq!(
        a.wire.call(1, &a.request().with_member_epoch(a.epoch + 9)).await.error_code,
        FENCED_MEMBER_EPOCH
    );

    let (_, index) = b.owned[0];
    assert_eq!(scene.commit(&a.id(), early.member_epoch, index, 1).await, STALE_MEMBER_EPOCH);
    assert_eq!(scene.commit(&b.id(), b.epoch + 9, index, 1).await, STALE_MEMBER_EPOCH);
    assert_eq!(scene.commit_from_outside(index, 1).await, UNKNOWN_MEMBER_ID);
    let commit = scene.commit_request(&b.id(), b.epoch, index, 1);
    assert_eq!(scene.wire.call(8, &commit).await.topics[0].partitions[0].error_code, 35);
    for (id, epoch, code) in
        [(b.id(), b.epoch, 0), (b.id(), b.epoch + 9, STALE_MEMBER_EPOCH), ("x".into(), 1, UNKNOWN_MEMBER_ID)]
    {
        let group =
            offset_fetch_request::OffsetFetchRequestGroup::default().with_group_id(scene.group.clone());
        let fetch = OffsetFetchRequest::default()
            .with_groups(vec![group.with_member_id(Some(id)).with_member_epoch(epoch)]);
        assert_eq!(scene.wire.call(9, &fetch).await.groups[0].error_code, code);
    }

    a.epoch = 0;
    a.owned = vec![];
    heartbeat_until_balanced(&mut a, &mut b, 2).await;
}

#[tokio::test]
async fn a_malformed_heartbeat_is_refused_with_a_reason() {
    let mut scene = Scene::start().await;
    let good = scene.poller().await.request();
    for (request, code) in [
        (good.clone().with_group_id(GroupId::default()), INVALID_REQUEST),
        (good.clone().with_member_id("".into()), INVALID_REQUEST),
        (good.clone().with_instance_id(Some("".into())), INVALID_REQUEST),
        (good.clone().with_rebalance_timeout_ms(-1), INVALID_REQUEST),
        (good.clone().with_topic_partitions(None), INVALID_REQUEST),
        (good.clone().with_subscribed_topic_names(None), INVALID_REQUEST),
        (good.clone().with_member_epoch(-2), INVALID_REQUEST),
        (good.clone().with_member_epoch(-3), INVALID_REQUEST),
        (good.clone().with_member_epoch(1), GROUP_ID_NOT_FOUND),
        (good.clone().with_server_assignor(Some("sticky".into())), 112),
        (good.clone().with_subscribed_topic_regex(Some("(".into())), 128),
    ] {
        let response = scene.wire.call(1, &request).await;
        assert!(response.error_code == code && response.error_message.is_some(), "{request:?}: {response:?}");
    }
    let given = scene.wire.call(0, &good.with_member_id("".into())).await;
    assert!(given.error_code == 0 && !given.member_id.unwrap().is_empty());
}

#[tokio::test]
async fn a_pattern_takes_in_whole_names_and_later_topics_until_it_is_dropped() {
    let scene = Scene::start().await;
    let mut member = scene.poller().await;
    let stem = scene.target.name("pattern");
    scene.other_topic(&format!("not-{stem}")).await;
    let first = scene.other_topic(&stem).await;
    member.join.subscribed_topic_names = None;
    member.join.subscribed_topic_regex = Some(text(&format!(r"{stem}-\d+")));
    member.beat_until(4).await;
    assert_eq!(member.owned[0].0, first.id);
    scene.other_topic(&stem).await;
    member.beat_until(8).await;
    member.join.subscribed_topic_regex = Some("".into());
    member.beat_until(0).await;
}

#[tokio::test]
async fn the_range_assignor_gives_a_member_the_same_partitions_of_each_topic() {
    let mut scene = Scene::start().await;
    let topics = vec![scene.topic.name.clone(), scene.other_topic("joined").await.name];
    let mut a = scene.poller().await;
    let mut b = scene.poller().await;
    for member in [&mut a, &mut b] {
        member.join.subscribed_topic_names = Some(topics.clone());
        member.join.server_assignor = Some("range".into());
    }
    heartbeat_until_balanced(&mut a, &mut b, 4).await;
    let mut assigned_counts =
        [&a, &b].map(|member| member.owned.iter().map(|(_, index)| *index).collect::<Vec<_>>());
    assigned_counts.sort();
    assert_eq!(assigned_counts, [[0, 1, 0, 1], [2, 3, 2, 3]]);
    assert_eq!(&*scene.describe_consumer(0).await.assignor_name, "range");
}

#[tokio::test]
async fn a_static_member_keeps_its_partitions_for_its_successor() {
    let mut scene = Scene::start().await;
    let mut old = scene.poller().await;
    let mut new = scene.poller().await;
    let mut other = scene.poller().await;
    old.join.instance_id = Some("host-1".into());
    new.join.instance_id = Some("host-1".into());
    other.join.server_assignor = Some("uniform".into());
    heartbeat_until_balanced(&mut old, &mut other, 2).await;
    assert_eq!(new.ask().await.error_code, 111);

    old.leave(-2).await;
    let before = scene.describe_consumer(1).await;
    assert!(before.members.iter().any(|member| member.member_epoch == -2));
    assert_eq!((other.beat().await, new.beat().await, &new.owned), (2, 2, &old.owned));
    assert_eq!(scene.describe_consumer(1).await.group_epoch, before.group_epoch);
    assert_eq!(old.ask().await.error_code, FENCED_INSTANCE_ID);

    new.leave(-1).await;
    other.beat_until(4).await;
}

#[tokio::test]
async fn an_operator_removes_a_member_by_its_instance_id_or_its_member_id() {
    let mut scene = Scene::start().await;
    let mut fixed = scene.poller().await;
    let mut other = scene.poller().await;
    fixed.join.instance_id = Some("one".into());
    heartbeat_until_balanced(&mut fixed, &mut other, 2).await;
    let mut remove = async |members: &[(StrBytes, Option<&'static str>)]| {
        let named = |(id, instance): &(StrBytes, Option<&'static str>)| {
            MemberIdentity::default()
                .with_member_id(id.clone())
                .with_group_instance_id(instance.map(Into::into))
        };
        let request = LeaveGroupRequest::default().with_group_id(scene.group.clone());
        let response = scene.wire.call(5, &request.with_members(members.iter().map(named).collect())).await;
        assert_eq!(response.error_code, 0);
        response.members.iter().map(|member| member.error_code).collect::<Vec<_>>()
    };

    let named = [
        (other.id(), Some("one")),
        (other.id(), Some("two")),
        (text("nobody"), None),
        (text(""), Some("one")),
    ];
    assert_eq!(remove(&named).await, [FENCED_INSTANCE_ID, UNKNOWN_MEMBER_ID, UNKNOWN_MEMBER_ID, 0]);
    assert_eq!(fixed.ask().await.error_code, UNKNOWN_MEMBER_ID);
    other.beat_until(4).await;

    assert_eq!(remove(&[(other.id(), None)]).await, [0]);
    assert!(scene.describe_consumer(1).await.members.is_empty());
}

#[tokio::test]
async fn a_member_that_keeps_a_revoked_partition_past_its_rebalance_timeout_is_evicted() {
    let scene = Scene::start().await;
    let mut stuck = scene.poller().await;
    let mut b = scene.poller().await;
    stuck.join.rebalance_timeout_ms = 500;
    stuck.beat_until(4).await;
    let round = async || (b.beat().await, stuck.ask().await.error_code);
    eventually("an eviction", round, |seen| *seen == (4, UNKNOWN_MEMBER_ID)).await;
}
