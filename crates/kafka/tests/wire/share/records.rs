//! Acquiring records, and acknowledging them.

use anabranch_testkit::wire::requests::values;

use super::*;

#[tokio::test]
async fn only_a_released_record_comes_again_in_either_version() {
    for version in 1..=2 {
        let scene = scene_with(&["a", "b", "c", "d"]).await;
        let mut one = member(&scene).await;
        one.version = version;
        let first =
            eventually("records", async || one.fetch().await, |response| !acquired(response).is_empty())
                .await;
        assert_eq!(acquired(&first), [(0, 1), (1, 1), (2, 1), (3, 1)]);
        let records = partitions(&first).next().unwrap().records.clone();
        assert_eq!(
            values(&fetch_response::PartitionData::default().with_records(records)),
            ["a", "b", "c", "d"]
        );

        assert_eq!(one.acknowledge(&[(0, 2, &[ACCEPT, RELEASE, REJECT])]).await, 0);
        assert_eq!(one.acquire_through(1).await, [(1, 2)]);
        let last = one.send_fetch(&one.fetch_request(&[(1, 1, &[ACCEPT]), (3, 3, &[ACCEPT])])).await;
        assert_eq!(partitions(&last).next().unwrap().acknowledge_error_code, 0);
        assert_eq!(acquired(&last), []);
    }
}

#[tokio::test]
async fn a_record_is_given_up_on_at_the_delivery_count_limit() {
    let mut scene = scene_with(&["a"]).await;
    configure(&mut scene, "share.delivery.count.limit", "2").await;
    let mut one = member(&scene).await;
    for count in 1..=2 {
        assert_eq!(one.acquire_through(0).await, [(0, count)]);
        assert_eq!(one.acknowledge(&[(0, 0, &[RELEASE])]).await, 0);
    }
    scene.topic.write(&mut scene.wire, 0, batch(&["b"])).await;
    assert_eq!(one.acquire_through(1).await, [(1, 1)]);
}

#[tokio::test]
async fn only_the_holder_of_a_lock_may_acknowledge_and_a_refusal_changes_nothing() {
    let scene = scene_with(&["a", "b"]).await;
    let mut holder = member(&scene).await;
    let mut other = member(&scene).await;
    holder.acquire_through(1).await;
    assert_eq!(acquired(&other.fetch().await), []);
    assert_eq!(other.acknowledge(&[(0, 0, &[ACCEPT])]).await, INVALID_RECORD_STATE);

    assert_eq!(holder.acknowledge(&[(1, 1, &[ACCEPT])]).await, 0);
    assert_eq!(holder.acknowledge(&[(0, 1, &[ACCEPT])]).await, INVALID_RECORD_STATE);
    assert_eq!(holder.acknowledge(&[(0, 0, &[RELEASE])]).await, 0);
    assert_eq!(other.acquire_through(0).await, [(0, 2)]);
}

#[tokio::test]
async fn malformed_acknowledgements_are_refused_for_their_partition() {
    let scene = scene_with(&["a", "b", "c"]).await;
    let mut one = member(&scene).await;
    one.acquire_through(2).await;
    let malformed: [&[AcknowledgementBatch<'_>]; 6] = [
        &[(1, 0, &[ACCEPT])],
        &[(0, 0, &[])],
        &[(0, 2, &[ACCEPT, ACCEPT])],
        &[(0, 0, &[5])],
        &[(0, 0, &[RENEW])],
        &[(2, 2, &[ACCEPT]), (0, 0, &[ACCEPT])],
    ];
    for batches in malformed {
        assert_eq!(one.acknowledge(batches).await, INVALID_REQUEST, "{batches:?}");
        let response = one.send_fetch(&one.fetch_request(batches)).await;
        let partition = partitions(&response).next().unwrap();
        assert_eq!(
            (partition.error_code, partition.acknowledge_error_code),
            (0, INVALID_REQUEST),
            "{batches:?}"
        );
    }
    assert_eq!(one.acknowledge(&[(0, 2, &[ACCEPT])]).await, 0);
}

#[tokio::test]
async fn a_renewal_keeps_the_lock_and_fetches_nothing_unless_the_group_forbids_it() {
    let mut scene = scene_with(&["a"]).await;
    let mut one = member(&scene).await;
    one.acquire_through(0).await;
    scene.topic.write(&mut scene.wire, 0, batch(&["b"])).await;
    let renewal = one.fetch_request(&[(0, 0, &[RENEW])]).with_is_renew_ack(true);
    let renewal = renewal.with_max_records(0).with_max_bytes(0).with_min_bytes(0).with_max_wait_ms(0);
    let response = one.send_fetch(&renewal).await;
    assert_eq!(partitions(&response).next().unwrap().acknowledge_error_code, 0);
    assert_eq!(acquired(&response), []);

    configure(&mut scene, "share.renew.acknowledge.enable", "false").await;
    let renewal = one.acknowledge_request(&[(0, 0, &[RENEW])]).with_is_renew_ack(true);
    assert_eq!(one.send_acknowledge(&renewal).await, INVALID_RECORD_STATE);
    assert_eq!(one.acknowledge(&[(0, 0, &[ACCEPT])]).await, 0);
}

#[tokio::test]
async fn only_the_record_limit_mode_stops_within_a_batch() {
    let scene = scene_with(&["a", "b", "c", "d", "e"]).await;
    let mut one = member(&scene).await;
    for (mode, expected) in [(1, vec![(0, 1), (1, 1)]), (0, vec![(2, 1), (3, 1), (4, 1)])] {
        let fetch = async || {
            let request = one.fetch_request(&[]).with_max_records(2).with_share_acquire_mode(mode);
            acquired(&one.send_fetch(&request).await)
        };
        assert_eq!(eventually("records", fetch, |acquired| !acquired.is_empty()).await, expected);
    }
}

#[tokio::test]
async fn a_waiting_fetch_is_answered_when_a_record_is_written() {
    let mut scene = scene_with(&["a"]).await;
    let mut one = member(&scene).await;
    one.acquire_through(0).await;
    let waiting = one.wire.send(2, &one.fetch_request(&[]).with_max_wait_ms(600_000)).await;
    scene.topic.write(&mut scene.wire, 0, batch(&["b"])).await;
    assert_eq!(acquired(&one.wire.receive(waiting).await), [(1, 1)]);
}
