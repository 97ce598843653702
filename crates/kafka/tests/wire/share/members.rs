//! ShareGroupHeartbeat, and how a share group looks to the APIs for groups of any type.

use super::*;

const INVALID_CONFIG: i16 = 40;
const FENCED_MEMBER_EPOCH: i16 = 110;

#[tokio::test]
async fn members_divide_the_partitions_and_share_them_once_they_outnumber_them() {
    let scene = Scene::start().await;
    let mut members = vec![member(&scene).await, member(&scene).await];
    for one in &mut members {
        one.beat_until(|assigned| assigned.len() == 2).await;
    }
    assert!(members[0].assigned.iter().all(|index| !members[1].assigned.contains(index)));

    for _ in 2..8 {
        members.push(stranger(&scene).await);
        assert_eq!(members.last_mut().unwrap().beat().await.error_code, 0);
    }
    let readers = async || {
        let mut readers = [0; 4];
        for one in &mut members {
            one.beat().await;
            one.assigned.iter().for_each(|index| readers[*index as usize] += 1);
        }
        readers
    };
    eventually("two readers for each partition", readers, |readers| *readers == [2; 4]).await;
}

#[tokio::test]
async fn a_malformed_or_misplaced_heartbeat_is_refused() {
    let mut scene = Scene::start().await;
    let good = stranger(&scene).await.beat_request();
    for (request, code) in [
        (good.clone().with_group_id(GroupId::default()), INVALID_REQUEST),
        (good.clone().with_member_id("".into()), INVALID_REQUEST),
        (good.clone().with_member_id(text(&"m".repeat(37))), INVALID_REQUEST),
        (good.clone().with_rack_id(Some("".into())), INVALID_REQUEST),
        (good.clone().with_subscribed_topic_names(None), INVALID_REQUEST),
        (good.clone().with_subscribed_topic_names(Some(vec![])), INVALID_REQUEST),
        (good.clone().with_member_epoch(-2), INVALID_REQUEST),
        (good.clone().with_member_epoch(1), GROUP_ID_NOT_FOUND),
        (good.clone().with_member_epoch(-1), GROUP_ID_NOT_FOUND),
    ] {
        assert_eq!(scene.wire.call(1, &request).await.error_code, code, "{request:?}");
    }

    let joined = member(&scene).await;
    let ahead = joined.beat_request().with_member_epoch(joined.member_epoch + 9);
    assert_eq!(scene.wire.call(1, &ahead).await.error_code, FENCED_MEMBER_EPOCH);
    assert_eq!(scene.wire.call(1, &good.with_member_epoch(1)).await.error_code, UNKNOWN_MEMBER_ID);
}

#[tokio::test]
async fn a_share_group_is_described_and_listed_as_one_until_it_is_deleted() {
    let mut scene = Scene::start().await;
    let mut one = stranger(&scene).await;
    one.beat_until(|assigned| assigned.len() == 4).await;
    let group = describe(&mut scene.wire, &scene.group).await;
    assert_eq!((&*group.group_state, &*group.assignor_name), ("Stable", "simple"));
    assert_eq!((&group.members[0].member_id, group.members[0].member_epoch), (&one.id, one.member_epoch));
    assert_eq!(group.members[0].subscribed_topic_names, [scene.topic.name.clone()]);
    let assigned = &group.members[0].assignment.topic_partitions[0];
    assert_eq!((assigned.topic_id, assigned.partitions.len()), (scene.topic.id, 4));

    let delete = DeleteGroupsRequest::default().with_groups_names(vec![scene.group.clone()]);
    assert_eq!(scene.wire.call(2, &delete).await.results[0].error_code, NON_EMPTY_GROUP);
    assert_eq!(one.leave().await.member_epoch, -1);
    let listed =
        scene.wire.call(5, &ListGroupsRequest::default().with_types_filter(vec!["Share".into()])).await;
    let listed = listed.groups.iter().find(|group| group.group_id == scene.group).unwrap();
    assert_eq!(
        (&*listed.group_type, &*listed.protocol_type, &*listed.group_state),
        ("share", "share", "Empty")
    );

    assert_eq!(scene.wire.call(2, &delete).await.results[0].error_code, 0);
    assert_eq!(describe(&mut scene.wire, &scene.group).await.error_code, GROUP_ID_NOT_FOUND);
}

#[tokio::test]
async fn a_name_belongs_to_a_share_group_or_to_another_type_even_while_it_is_empty() {
    let mut scene = Scene::start().await;
    member(&scene).await.leave().await;
    assert_eq!(scene.commit_from_outside(0, 1).await, GROUP_ID_NOT_FOUND);
    assert_eq!(scene.poller().await.ask().await.error_code, GROUP_ID_NOT_FOUND);
    let join = JoinGroupRequest::default()
        .with_group_id(scene.group.clone())
        .with_session_timeout_ms(10_000)
        .with_protocol_type("consumer".into())
        .with_protocols(vec![protocol("range", consumer_bytes(&scene.topic, None))]);
    assert_eq!(scene.wire.call(9, &join).await.error_code, INCONSISTENT_GROUP_PROTOCOL);
    assert_eq!(scene.describe_consumer(1).await.error_code, GROUP_ID_NOT_FOUND);
    let as_classic = DescribeGroupsRequest::default().with_groups(vec![scene.group.clone()]);
    assert_eq!(scene.wire.call(6, &as_classic).await.groups[0].error_code, GROUP_ID_NOT_FOUND);

    scene.next_group();
    assert_eq!(scene.commit_from_outside(0, 1).await, 0);
    assert_eq!(stranger(&scene).await.beat().await.error_code, GROUP_ID_NOT_FOUND);
    assert_eq!(describe(&mut scene.wire, &scene.group).await.error_code, GROUP_ID_NOT_FOUND);
    assert_eq!(alter_offset(&mut scene.wire, &scene.group, &scene.topic, 0, 0).await, GROUP_ID_NOT_FOUND);
}

#[tokio::test]
async fn a_groups_configs_must_be_within_the_clusters_bounds() {
    let mut scene = Scene::start().await;
    for (name, value) in [
        ("share.record.lock.duration.ms", "600001"),
        ("share.delivery.count.limit", "11"),
        ("share.partition.max.record.locks", "4001"),
        ("share.session.timeout.ms", "60001"),
        ("share.heartbeat.interval.ms", "15001"),
        ("errors.deadletterqueue.topic.name", "__dead"),
    ] {
        let code = configs::edit(&mut scene.wire, configs::GROUP, &scene.group, &[(name, 0, value)]).await;
        assert_eq!(code, INVALID_CONFIG, "{name}");
    }
    configure(&mut scene, "share.heartbeat.interval.ms", "6000").await;
    assert_eq!(member(&scene).await.beat().await.heartbeat_interval_ms, 6000);
}

#[tokio::test]
async fn the_share_feature_is_at_the_level_with_dead_letter_topics() {
    let request = ApiVersionsRequest::default()
        .with_client_software_name("a".into())
        .with_client_software_version("1".into());
    let features = Target::start(1).await.wire().await.call(4, &request).await.finalized_features;
    let share = features.iter().find(|feature| &*feature.name == "share.version").unwrap();
    assert_eq!(share.max_version_level, 2);
}
