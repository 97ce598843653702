//! Share sessions, and their epochs.

use anabranch_testkit::Wire;
use anabranch_testkit::wire::requests::{Topic, creatable};

use super::*;

const NOT_LEADER_OR_FOLLOWER: i16 = 6;
const UNKNOWN_TOPIC_ID: i16 = 100;
const SHARE_SESSION_NOT_FOUND: i16 = 122;
const INVALID_SHARE_SESSION_EPOCH: i16 = 123;
const SHARE_SESSION_LIMIT_REACHED: i16 = 133;

#[tokio::test]
async fn fetches_and_acknowledgements_count_up_one_epoch_from_the_fetch_that_opens_the_session() {
    let scene = Scene::start().await;
    let mut one = member(&scene).await;
    assert_eq!(one.acknowledge(&[]).await, INVALID_SHARE_SESSION_EPOCH);
    assert_eq!(one.close_session().await, SHARE_SESSION_NOT_FOUND);
    let unopened = one.fetch_request(&[]).with_share_session_epoch(1);
    assert_eq!(one.send_fetch(&unopened).await.error_code, SHARE_SESSION_NOT_FOUND);
    assert_eq!(one.send_fetch(&one.fetch_request(&[(0, 0, &[ACCEPT])])).await.error_code, INVALID_REQUEST);

    let opened = one.fetch().await;
    assert_eq!((opened.error_code, opened.acquisition_lock_timeout_ms), (0, 30_000));
    assert_eq!(one.acknowledge(&[]).await, 0);
    assert_eq!(one.send_fetch(&unopened).await.error_code, INVALID_SHARE_SESSION_EPOCH);
    let _first_connection = std::mem::replace(&mut one.wire, scene.target.wire().await);
    assert_eq!(one.fetch().await.error_code, 0, "another connection may use the session");

    let next = one.fetch_request(&[]);
    assert_eq!(one.close_session().await, 0);
    assert_eq!(one.send_fetch(&next).await.error_code, SHARE_SESSION_NOT_FOUND);
}

#[tokio::test]
async fn a_request_needs_a_group_and_a_member() {
    let scene = Scene::start().await;
    let mut one = member(&scene).await;
    let good = one.fetch_request(&[]);
    for request in
        [good.clone().with_group_id(None), good.clone().with_member_id(None), good.with_is_renew_ack(true)]
    {
        assert_eq!(one.send_fetch(&request).await.error_code, INVALID_REQUEST, "{request:?}");
    }
}

#[tokio::test]
async fn a_session_fetches_from_its_partitions_until_they_are_forgotten() {
    let mut scene = scene_with(&["a"]).await;
    let mut one = member(&scene).await;
    one.acquire_through(0).await;
    scene.topic.write(&mut scene.wire, 0, batch(&["b"])).await;
    let naming_none = one.fetch_request(&[]).with_topics(vec![]).with_max_wait_ms(10_000);
    assert_eq!(acquired(&one.send_fetch(&naming_none).await), [(1, 1)]);

    scene.topic.write(&mut scene.wire, 0, batch(&["c"])).await;
    let forgotten =
        share_fetch_request::ForgottenTopic::default().with_topic_id(scene.topic.id).with_partitions(vec![0]);
    let forgetting = one.fetch_request(&[(0, 1, &[ACCEPT])]).with_forgotten_topics_data(vec![forgotten]);
    let response = one.send_fetch(&forgetting).await;
    assert_eq!(acquired(&response), []);
    assert_eq!(partitions(&response).next().unwrap().acknowledge_error_code, 0);
    assert_eq!(one.acquire_through(2).await, [(2, 1)]);
}

#[tokio::test]
async fn records_are_released_when_their_session_closes_or_its_connection_does() {
    let scene = scene_with(&["a", "b"]).await;
    let mut closing = member(&scene).await;
    closing.acquire_through(1).await;
    closing.session_epoch = -1;
    assert_eq!(closing.acknowledge(&[(0, 0, &[ACCEPT])]).await, 0);

    let mut vanishing = member(&scene).await;
    let after_close = vanishing.acquire_through(1).await;
    drop(vanishing);
    let after_disconnection = member(&scene).await.acquire_through(1).await;
    assert_eq!([after_close, after_disconnection], [[(1, 2)], [(1, 3)]]);
}

#[tokio::test]
async fn an_unknown_topic_or_partition_fails_alone() {
    let scene = Scene::start().await;
    let mut one = member(&scene).await;
    one.partition = 4;
    assert_eq!(partitions(&one.fetch().await).next().unwrap().error_code, UNKNOWN_TOPIC_OR_PARTITION);
    assert_eq!(one.acknowledge(&[(0, 0, &[ACCEPT])]).await, UNKNOWN_TOPIC_OR_PARTITION);
    one.topic.id = uuid::Uuid::from_u128(7);
    assert_eq!(one.acknowledge(&[(0, 0, &[ACCEPT])]).await, UNKNOWN_TOPIC_ID);
    assert!(partitions(&one.fetch().await).any(|partition| partition.error_code == UNKNOWN_TOPIC_ID));
}

#[tokio::test]
async fn a_broker_that_does_not_lead_names_the_leader() {
    let target = Target::start(3).await;
    let topic = Topic::create(&target, creatable(&target.name("led"), 1, &[])).await;
    let mut wire = target.wire().await;
    let placed = wire.call(12, &topic.metadata()).await.topics.remove(0).partitions.remove(0);
    let other = placed.leader_id.0 as u32 % 3 + 1;
    let wire = Wire::connect(&target.broker_address(other)).await;
    let mut one = ShareConsumer::new(wire, text(&target.name("group")).into(), "member", topic);

    let is_misled = |response: &ShareFetchResponse| {
        partitions(response).any(|one| one.error_code == NOT_LEADER_OR_FOLLOWER)
    };
    let response = eventually("a refusal", async || one.fetch().await, is_misled).await;
    let leader = &partitions(&response).next().unwrap().current_leader;
    assert_eq!((leader.leader_id, leader.leader_epoch), (placed.leader_id.0, placed.leader_epoch));
    let endpoint = &response.node_endpoints[0];
    assert_eq!(
        format!("{}:{}", &*endpoint.host, endpoint.port),
        target.broker_address(placed.leader_id.0 as u32)
    );
}

/// Kafka needs a restart to change the limit.
#[tokio::test]
async fn a_session_past_the_brokers_limit_waits_for_another_to_close() {
    let mut scene = Scene::on(Target::anabranch(1).await).await;
    let limit = "group.share.max.share.sessions";
    assert_eq!(configs::edit(&mut scene.wire, configs::BROKER, "1", &[(limit, 0, "1")]).await, 0);
    let mut first = member(&scene).await;
    let mut second = member(&scene).await;
    assert_eq!(first.fetch().await.error_code, 0);
    assert_eq!(second.fetch().await.error_code, SHARE_SESSION_LIMIT_REACHED);
    assert_eq!(first.close_session().await, 0);
    assert_eq!(second.fetch().await.error_code, 0);
}

#[tokio::test]
async fn closing_a_session_ends_its_fetch_on_another_connection() {
    let scene = scene_with(&["a"]).await;
    if scene.target.is_kafka() {
        return;
    }
    let mut closing = member(&scene).await;
    closing.acquire_through(0).await;
    let waiting = closing.fetch_request(&[]).with_max_wait_ms(600_000);
    let mut first_connection = std::mem::replace(&mut closing.wire, scene.target.wire().await);
    // The session's next epoch is taken only once the fetch has arrived.
    let after = closing.fetch_request(&[]).with_share_session_epoch(waiting.share_session_epoch + 1);
    let close = async {
        while closing.send_fetch(&after).await.error_code == INVALID_SHARE_SESSION_EPOCH {}
        closing.close_session().await
    };
    let (answer, closed) = tokio::join!(first_connection.call(2, &waiting), close);
    assert_eq!(closed, 0);
    assert_eq!(acquired(&answer), []);
    assert_eq!(member(&scene).await.acquire_through(0).await, [(0, 2)]);
}
