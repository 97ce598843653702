//! The classic protocol's rebalances.

use std::time::{Duration, Instant};

use futures_util::future::join_all;

use super::*;

#[tokio::test]
async fn every_version_joins_syncs_beats_and_leaves_and_only_from_version_4_is_an_id_required() {
    let mut scene = Scene::start().await;
    let mut members = Vec::new();
    for _ in 0..=9 {
        scene.next_group();
        members.push(scene.classic().await);
    }
    join_all((0..).zip(members).map(|(version, mut member)| async move {
        let mut joined = member.wire.call(version, &member.request).await;
        if version >= 4 {
            assert_eq!((joined.error_code, joined.generation_id), (MEMBER_ID_REQUIRED, -1));
            joined =
                member.wire.call(version, &member.request.clone().with_member_id(joined.member_id)).await;
        }
        assert_eq!((joined.error_code, joined.generation_id, &joined.leader), (0, 1, &joined.member_id));
        assert_eq!(joined.protocol_name.as_deref(), Some("range"));
        assert_eq!(joined.protocol_type.as_deref(), (version >= 7).then_some("consumer"));
        assert!(joined.member_id.starts_with("wire-"));
        member.request.member_id = joined.member_id;
        member.generation = 1;

        let sync = member.sync_request(&[(member.id(), "mine".into())]);
        let sync = sync.with_protocol_type(Some("consumer".into())).with_protocol_name(joined.protocol_name);
        assert_eq!(member.wire.call(version.min(5), &sync).await.assignment, "mine");
        assert_eq!(member.wire.call(version.min(4), &member.beat_request()).await.error_code, 0);

        let leave = LeaveGroupRequest::default().with_group_id(member.request.group_id.clone());
        let leave = match version {
            ..3 => leave.with_member_id(member.id()),
            _ => leave.with_members(vec![MemberIdentity::default().with_member_id(member.id())]),
        };
        for expected in [0, UNKNOWN_MEMBER_ID] {
            let left = member.wire.call(version.min(5), &leave).await;
            assert_eq!(left.members.first().map_or(left.error_code, |one| one.error_code), expected);
        }
        assert_eq!(member.beat().await, UNKNOWN_MEMBER_ID);
    }))
    .await;
}

#[tokio::test]
async fn assignor_names_bytes_and_protocol_types_pass_through_unread() {
    let mut scene = Scene::start().await;
    let mut a = scene.classic().await;
    let mut b = scene.classic().await;
    a.request.protocol_type = "connect".into();
    b.request.protocol_type = "connect".into();
    a.request.protocols = vec![protocol("only a's", "x"), protocol("sessioned", &b"\xff\0a"[..])];
    b.request.protocols = vec![protocol("sessioned", ""), protocol("only b's", "y")];
    a.join_and_sync_alone("first".into()).await;

    let [leader, follower] = a.admit(&mut b).await;
    assert_eq!((leader.protocol_name.as_deref(), leader.generation_id), (Some("sessioned"), 2));
    assert_eq!((&follower.leader, follower.members.len()), (&a.id(), 0));
    let metadata =
        |id| leader.members.iter().find(|member| member.member_id == id).unwrap().metadata.to_vec();
    assert_eq!([metadata(a.id()), metadata(b.id())], [&b"\xff\0a"[..], b""]);

    let waiting = b.wire.send(4, &b.sync_request(&[])).await;
    assert_eq!(
        a.sync(&[(b.id(), Bytes::from_static(b"\xfe")), ("nobody".into(), "z".into())]).await.assignment,
        ""
    );
    assert_eq!(b.wire.receive(waiting).await.assignment, &b"\xfe"[..]);
    let group = scene.describe_classic(5).await;
    assert_eq!(
        [&*group.protocol_type, &*group.protocol_data, &*group.group_state],
        ["connect", "sessioned", "Stable"]
    );
}

#[tokio::test]
async fn a_join_that_does_not_fit_is_refused_and_disturbs_nobody() {
    let mut scene = Scene::start().await;
    let mut member = scene.alone().await;
    let good = scene.classic().await.request;
    for (request, code) in [
        (good.clone().with_protocol_type("connect".into()), INCONSISTENT_GROUP_PROTOCOL),
        (good.clone().with_protocols(vec![protocol("sticky", "")]), INCONSISTENT_GROUP_PROTOCOL),
        (good.clone().with_protocols(vec![]), INCONSISTENT_GROUP_PROTOCOL),
        (good.clone().with_member_id("made-up".into()), UNKNOWN_MEMBER_ID),
        (good.clone().with_group_id(GroupId::default()), 24),
        (good.clone().with_session_timeout_ms(5999), 26),
        (good.clone().with_session_timeout_ms(1_800_001), 26),
    ] {
        for version in [2, 9] {
            assert_eq!(scene.wire.call(version, &request).await.error_code, code, "{request:?}");
        }
    }
    let sync = member.sync_request(&[]).with_protocol_type(Some("consumer".into()));
    let sync = sync.with_protocol_name(Some("sticky".into()));
    assert_eq!(member.wire.call(5, &sync).await.error_code, INCONSISTENT_GROUP_PROTOCOL);
    assert_eq!(member.beat().await, 0);
}

#[tokio::test]
async fn while_preparing_commits_succeed_and_heartbeats_fail_and_while_completing_the_reverse() {
    let mut scene = Scene::start().await;
    let mut a = scene.alone().await;
    let mut b = scene.classic().await;
    let pending = b.begin_join().await;
    a.beat_until(REBALANCE_IN_PROGRESS).await;
    assert_eq!(scene.commit(&a.id(), 1, 0, 7).await, 0);
    assert_eq!(a.sync(&[]).await.error_code, REBALANCE_IN_PROGRESS);
    let group = scene.describe_classic(5).await;
    assert_eq!((&*group.group_state, &*group.protocol_data), ("PreparingRebalance", ""));
    assert!(group.members.len() == 2 && group.members.iter().all(|member| member.member_metadata.is_empty()));
    assert!(
        group
            .members
            .iter()
            .all(|member| member.member_assignment.is_empty() == (member.member_id == b.id()))
    );

    a.join().await;
    b.end_join(pending).await;
    assert_eq!((a.beat().await, scene.commit(&a.id(), 2, 0, 8).await), (0, REBALANCE_IN_PROGRESS));
    assert_eq!(&*scene.describe_classic(5).await.group_state, "CompletingRebalance");

    a.sync(&[]).await;
    assert_eq!(scene.commit(&a.id(), 1, 0, 9).await, ILLEGAL_GENERATION);
    assert_eq!(scene.commit(&"made-up".into(), 2, 0, 9).await, UNKNOWN_MEMBER_ID);
    assert_eq!(scene.commit(&b.id(), 2, 3, 5).await, 0);
    assert_eq!(scene.offsets().await, [7, -1, -1, 5]);
    b.generation = 1;
    assert_eq!((b.beat().await, b.sync(&[]).await.error_code), (ILLEGAL_GENERATION, ILLEGAL_GENERATION));
}

#[tokio::test]
async fn a_repeated_join_rebalances_only_from_the_leader_or_with_new_metadata() {
    let scene = Scene::start().await;
    let mut a = scene.alone().await;
    let mut b = scene.classic().await;
    a.admit(&mut b).await;
    assert_eq!((a.join().await.members.len(), a.generation), (2, 2));
    a.sync(&[]).await;
    assert_eq!((b.join().await.generation_id, a.beat().await), (2, 0));

    // As a cooperative member does once it has given up partitions.
    b.request.protocols[0].metadata = consumer_bytes(&scene.other_topic("more").await, None);
    assert_eq!(a.admit(&mut b).await[0].generation_id, 3);
    a.sync(&[]).await;
    assert_eq!(b.admit(&mut a).await[1].generation_id, 4);
}

#[tokio::test]
async fn a_member_that_never_syncs_is_evicted_though_it_sends_heartbeats() {
    let scene = Scene::start().await;
    let mut a = scene.alone().await;
    let mut b = scene.classic().await;
    b.request.rebalance_timeout_ms = 2000;
    let pending = b.begin_join().await;
    a.beat_until(REBALANCE_IN_PROGRESS).await;
    a.request.rebalance_timeout_ms = 2000;
    a.join().await;
    b.end_join(pending).await;

    let waiting = b.wire.send(4, &b.sync_request(&[])).await;
    a.beat_until(UNKNOWN_MEMBER_ID).await;
    assert_eq!(b.wire.receive(waiting).await.error_code, REBALANCE_IN_PROGRESS);
    assert_eq!(b.join().await.leader, b.id());
}

#[tokio::test]
async fn a_silent_member_is_evicted_after_its_session_timeout() {
    let scene = Scene::start().await;
    let mut a = scene.alone().await;
    let mut b = scene.classic().await;
    b.request.session_timeout_ms = 6000;
    a.admit(&mut b).await;
    a.sync(&[]).await;
    let started = Instant::now();
    b.sync(&[]).await;
    a.beat_until(REBALANCE_IN_PROGRESS).await;
    assert!(started.elapsed() > Duration::from_millis(5900));
    assert_eq!((a.join().await.members.len(), b.beat().await), (1, UNKNOWN_MEMBER_ID));
}

/// The wait is longer than the joiner's session, and than any deadline between our services.
#[tokio::test]
async fn a_join_waits_the_whole_rebalance_timeout() {
    let scene = Scene::start().await;
    let mut slow = scene.classic().await;
    let mut b = scene.classic().await;
    slow.request.rebalance_timeout_ms = 17_000;
    b.request.rebalance_timeout_ms = 1000;
    b.request.session_timeout_ms = 6000;
    slow.join_and_sync_alone(Bytes::new()).await;
    let started = Instant::now();
    assert_eq!(b.join().await.members.len(), 1);
    assert!(started.elapsed() > Duration::from_millis(16_900));
    assert_eq!(slow.beat().await, UNKNOWN_MEMBER_ID);
}

#[tokio::test]
async fn a_static_member_takes_its_place_back_with_no_rebalance_and_fences_its_former_self() {
    let mut scene = Scene::start().await;
    let mut old = scene.classic().await;
    let mut other = scene.classic().await;
    old.request.group_instance_id = Some("host-1".into());
    let restart = old.request.clone();
    old.join_and_sync_alone(Bytes::new()).await;
    old.admit(&mut other).await;
    old.sync(&[(old.id(), "kept".into())]).await;
    other.sync(&[]).await;

    for version in [5, 9] {
        let mut new = Classic { request: restart.clone(), ..scene.classic().await };
        let pending = new.wire.send(version, &restart).await;
        let joined = new.end_join(pending).await;
        assert!(joined.member_id.starts_with("host-1-") && joined.generation_id == 2);
        let expected = if version == 9 { (new.id(), true, 2) } else { (old.id(), false, 0) };
        assert_eq!((joined.leader, joined.skip_assignment, joined.members.len()), expected);
        assert_eq!(new.sync(&[]).await.assignment, "kept");
        assert_eq!((old.beat().await, other.beat().await), (FENCED_INSTANCE_ID, 0));
        let commit = scene.commit_request(&old.id(), 2, 0, 1).with_group_instance_id(Some("host-1".into()));
        assert_eq!(scene.wire.call(8, &commit).await.topics[0].partitions[0].error_code, FENCED_INSTANCE_ID);
        old = new;
    }

    let named = |id: &'static str| MemberIdentity::default().with_group_instance_id(Some(id.into()));
    let members = vec![named("host-1").with_member_id("made-up".into()), named("host-2"), named("host-1")];
    let left = scene
        .wire
        .call(3, &LeaveGroupRequest::default().with_group_id(scene.group.clone()).with_members(members))
        .await;
    let codes: Vec<_> = left.members.iter().map(|member| member.error_code).collect();
    assert_eq!(codes, [FENCED_INSTANCE_ID, UNKNOWN_MEMBER_ID, 0]);
    assert_eq!(other.beat().await, REBALANCE_IN_PROGRESS);
}
