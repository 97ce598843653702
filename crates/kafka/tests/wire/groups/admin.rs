//! Finding, listing, describing and deleting groups.

use super::*;

/// The group's protocol type, state and type, if it is listed.
async fn listed(scene: &mut Scene, version: i16, request: &ListGroupsRequest) -> Option<String> {
    let response = scene.wire.call(version, request).await;
    assert_eq!(response.error_code, 0);
    let found = response.groups.into_iter().find(|listed| listed.group_id == scene.group)?;
    Some(format!("{}/{}/{}", found.protocol_type, found.group_state, found.group_type))
}

async fn delete(scene: &mut Scene, version: i16) -> i16 {
    let request = DeleteGroupsRequest::default().with_groups_names(vec![scene.group.clone()]);
    scene.wire.call(version, &request).await.results[0].error_code
}

#[tokio::test]
async fn every_broker_names_the_same_coordinator_and_only_that_one_lists_the_group() {
    let mut scene = Scene::on(Target::start(3).await).await;
    let mut found = Vec::new();
    for version in 0..=6 {
        let mut wire = Wire::connect(&scene.target.broker_address(version as u32 % 3 + 1)).await;
        let request = FindCoordinatorRequest::default();
        let key = scene.group.0.clone();
        found.push(if version < 4 {
            let one = wire.call(version, &request.with_key(key)).await;
            (one.error_code, one.node_id.0 as u32, format!("{}:{}", one.host, one.port))
        } else {
            let one = wire
                .call(version, &request.with_coordinator_keys(vec![key.clone()]))
                .await
                .coordinators
                .remove(0);
            assert_eq!(one.key, key);
            (one.error_code, one.node_id.0 as u32, format!("{}:{}", one.host, one.port))
        });
    }
    let coordinator = found[0].1;
    assert_eq!(found, vec![(0, coordinator, scene.target.broker_address(coordinator)); 7]);

    scene.wire = Wire::connect(&found[0].2).await;
    assert_eq!(scene.commit_from_outside(0, 1).await, 0);
    for broker in 1..=3 {
        scene.wire = Wire::connect(&scene.target.broker_address(broker)).await;
        assert_eq!(
            listed(&mut scene, 5, &ListGroupsRequest::default()).await.is_some(),
            broker == coordinator
        );
    }
}

#[tokio::test]
async fn a_listing_gives_and_filters_by_state_and_type() {
    let mut scene = Scene::start().await;
    let all = ListGroupsRequest::default();
    assert_eq!(listed(&mut scene, 5, &all).await, None);
    scene.commit_from_outside(0, 1).await;
    assert_eq!(listed(&mut scene, 5, &all).await.unwrap(), "/Empty/classic");

    let mut member = scene.alone().await;
    for (version, expected) in
        (0..).zip(["consumer//"; 4].into_iter().chain(["consumer/Stable/", "consumer/Stable/classic"]))
    {
        assert_eq!(listed(&mut scene, version, &all).await.unwrap(), expected);
    }
    for (state, kind, is_listed) in
        [("STABLE", "Classic", true), ("Empty", "classic", false), ("Stable", "consumer", false)]
    {
        let request = all.clone().with_states_filter(vec![state.into()]).with_types_filter(vec![kind.into()]);
        assert_eq!(listed(&mut scene, 5, &request).await.is_some(), is_listed);
    }
    member.leave().await;
    assert_eq!(listed(&mut scene, 5, &all).await.unwrap(), "consumer/Empty/classic");

    scene.poller().await.beat_until(4).await;
    assert_eq!(listed(&mut scene, 5, &all).await.unwrap(), "consumer/Stable/consumer");
}

#[tokio::test]
async fn a_classic_group_is_described_in_its_own_bytes_and_any_other_as_dead() {
    let mut scene = Scene::start().await;
    let member = scene.alone().await;
    for version in 0..=6 {
        let group = scene.describe_classic(version).await;
        assert_eq!(
            [&*group.group_state, &*group.protocol_type, &*group.protocol_data],
            ["Stable", "consumer", "range"]
        );
        assert_eq!(group.authorized_operations, if version >= 3 { 3400 } else { i32::MIN });
        let [shown] = &group.members[..] else { panic!("{group:?}") };
        assert_eq!(
            [&*shown.member_id, &*shown.client_id, &*shown.client_host],
            [&*member.id(), "wire", "/127.0.0.1"]
        );
        assert_eq!(
            (&shown.member_metadata, &shown.group_instance_id),
            (&member.request.protocols[0].metadata, &None)
        );
        assert_eq!(shown.member_assignment, consumer_bytes(&scene.topic, Some(&[0, 1])));
    }
    assert_eq!(scene.describe_consumer(1).await.error_code, GROUP_ID_NOT_FOUND);

    scene.next_group();
    for _ in ["missing", "of the other type"] {
        for (version, code) in [(0, 0), (5, 0), (6, GROUP_ID_NOT_FOUND)] {
            let group = scene.describe_classic(version).await;
            assert_eq!((group.error_code, &*group.group_state, group.members.len()), (code, "Dead", 0));
        }
        scene.poller().await.beat().await;
    }
}

#[tokio::test]
async fn a_consumer_group_is_described_with_its_members_and_their_targets() {
    let mut scene = Scene::start().await;
    assert_eq!(scene.describe_consumer(1).await.error_code, GROUP_ID_NOT_FOUND);
    let mut member = scene.poller().await;
    member.join.rack_id = Some("east".into());
    member.beat_until(4).await;
    for version in 0..=1 {
        let group = scene.describe_consumer(version).await;
        assert_eq!((&*group.group_state, &*group.assignor_name), ("Stable", "uniform"));
        assert_eq!([group.group_epoch, group.assignment_epoch], [member.epoch; 2]);
        let [shown] = &group.members[..] else { panic!("{group:?}") };
        assert_eq!(
            [&*shown.member_id, &*shown.client_id, &*shown.client_host],
            [&*member.id(), "wire", "/127.0.0.1"]
        );
        assert_eq!((shown.rack_id.as_deref(), shown.instance_id.as_deref()), (Some("east"), None));
        assert_eq!(
            (shown.member_epoch, shown.member_type),
            (member.epoch, if version == 1 { 1 } else { -1 })
        );
        assert_eq!(
            (&shown.subscribed_topic_names, shown.subscribed_topic_regex.as_deref()),
            (&vec![scene.topic.name.clone()], Some(""))
        );
        for assignment in [&shown.assignment, &shown.target_assignment] {
            let [topic] = &assignment.topic_partitions[..] else { panic!("{group:?}") };
            assert_eq!(
                (topic.topic_id, &topic.topic_name, topic.partitions.len()),
                (scene.topic.id, &scene.topic.name, 4)
            );
        }
    }
}

#[tokio::test]
async fn only_an_empty_group_is_deleted_and_its_offsets_go_with_it() {
    let mut scene = Scene::start().await;
    assert_eq!(delete(&mut scene, 0).await, GROUP_ID_NOT_FOUND);
    let mut classic = scene.alone().await;
    assert_eq!(
        (scene.commit(&classic.id(), 1, 0, 5).await, delete(&mut scene, 1).await),
        (0, NON_EMPTY_GROUP)
    );
    classic.leave().await;
    assert_eq!((delete(&mut scene, 1).await, scene.offsets().await), (0, vec![-1; 4]));

    let mut poller = scene.poller().await;
    poller.beat().await;
    assert_eq!(delete(&mut scene, 2).await, NON_EMPTY_GROUP);
    poller.leave(-1).await;
    assert_eq!([delete(&mut scene, 2).await, delete(&mut scene, 2).await], [0, GROUP_ID_NOT_FOUND]);
}
