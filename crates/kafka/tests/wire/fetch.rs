//! Fetch, and its sessions.

use std::time::{Duration, Instant};

use anabranch_testkit::wire::requests::*;
use kafka_protocol::messages::fetch_request::ForgottenTopic;
use kafka_protocol::messages::fetch_response::PartitionData;

use crate::cluster::start;

/// Longer than a test's deadline, so a fetch that waits it out fails the test.
const FOREVER_MS: i32 = 600_000;

fn indexes(partitions: &[PartitionData]) -> Vec<i32> {
    partitions.iter().map(|partition| partition.partition_index).collect()
}

#[tokio::test]
async fn records_are_empty_and_not_null_beside_an_error_which_ends_the_wait() {
    let (_target, mut wire, topic) = start(3, &[]).await;
    let mut request =
        topic.fetch(&[(0, 5), (1, 0), (2, 0), (9, 0)]).with_min_bytes(1).with_max_wait_ms(FOREVER_MS);
    request.topics[0].partitions[2].current_leader_epoch = 3;
    let mut partitions = fetched(wire.call(12, &request).await);
    partitions.sort_by_key(|partition| partition.partition_index);
    let seen: Vec<_> =
        partitions.iter().map(|one| (one.error_code, one.high_watermark, values(one).len())).collect();
    assert_eq!(seen, [(1, -1, 0), (0, 0, 0), (75, -1, 0), (3, -1, 0)]);

    let unknown = Topic { id: uuid::Uuid::from_u128(7), ..topic };
    assert_eq!(fetched(wire.call(13, &unknown.fetch(&[(0, 0)])).await)[0].error_code, 100);
}

#[tokio::test]
async fn an_offset_inside_a_batch_gives_that_whole_batch() {
    let (_target, mut wire, topic) = start(1, &[]).await;
    for values in [&["a"][..], &["b", "c", "d"], &["e"]] {
        topic.write(&mut wire, 0, batch(values)).await;
    }
    assert_eq!(values(&topic.read(&mut wire, 0, 2).await), ["b", "c", "d", "e"]);
}

#[tokio::test]
async fn only_the_first_batch_may_exceed_the_limits() {
    let (_target, mut wire, topic) = start(3, &[]).await;
    for partition in [1, 1, 2] {
        topic.write(&mut wire, partition, batch(&["larger than the limit"])).await;
    }
    let mut by_partition = topic.fetch(&[(0, 0), (1, 0), (2, 0)]);
    let in_all = by_partition.clone().with_max_bytes(1);
    by_partition.topics[0].partitions.iter_mut().for_each(|partition| partition.partition_max_bytes = 1);
    for request in [by_partition, in_all] {
        let partitions = fetched(wire.call(12, &request).await);
        assert_eq!(partitions.iter().map(|one| values(one).len()).collect::<Vec<_>>(), [0, 1, 0]);
    }
}

#[tokio::test]
async fn a_fetch_waits_for_its_minimum_bytes_or_its_maximum_wait() {
    let (target, mut wire, topic) = start(2, &[]).await;
    let mut writer = target.wire().await;
    let value = "x".repeat(400);
    topic.write(&mut writer, 0, batch(&[&value])).await;
    let request = topic.fetch(&[(0, 0), (1, 0)]).with_min_bytes(1000);

    let started = Instant::now();
    let short = fetched(wire.call(12, &request.clone().with_max_wait_ms(300)).await);
    assert!(started.elapsed() >= Duration::from_millis(295));
    assert_eq!(values(&short[0]).len(), 1);

    let pending = wire.send(12, &request.with_max_wait_ms(FOREVER_MS)).await;
    topic.write(&mut writer, 1, batch(&[&value])).await;
    topic.write(&mut writer, 0, batch(&[&value])).await;
    let enough = fetched(wire.receive(pending).await);
    assert_eq!(
        enough.iter().map(|one| (values(one).len(), one.high_watermark)).collect::<Vec<_>>(),
        [(2, 2), (1, 1)]
    );
}

#[tokio::test]
async fn read_committed_gets_everything_with_a_right_last_stable_offset_and_no_control_batches() {
    let (_target, mut wire, topic) = start(1, &[]).await;
    topic.write(&mut wire, 0, batch(&["a", "b"])).await;
    for version in [4, 11, 17] {
        let partition =
            fetched(wire.call(version, &topic.fetch(&[(0, 0)]).with_isolation_level(1)).await).remove(0);
        assert_eq!((partition.last_stable_offset, values(&partition).len()), (2, 2));
        assert!(decoded(&partition).iter().all(|batch| !batch.header().is_control()));
        assert_eq!(partition.aborted_transactions, Some(vec![]));
    }
}

#[tokio::test]
async fn a_session_hears_only_of_partitions_with_news() {
    let (_target, mut wire, topic) = start(3, &[]).await;
    for (version, end) in [(7, 0), (12, 1), (16, 2)] {
        let all = topic.fetch(&[(0, 0), (1, end), (2, end)]);
        let plain = wire.call(version, &all).await;
        assert_eq!((plain.session_id, indexes(&fetched(plain))), (0, vec![0, 1, 2]));

        let opened = wire.call(version, &all.with_session_epoch(0)).await;
        let id = opened.session_id;
        assert_eq!((id != 0, indexes(&fetched(opened))), (true, vec![0, 1, 2]));
        let next = |epoch, places| topic.fetch(places).with_session_id(id).with_session_epoch(epoch);
        assert_eq!(fetched(wire.call(version, &next(1, &[])).await), []);

        topic.write(&mut wire, 1, batch(&["news"])).await;
        topic.write(&mut wire, 2, batch(&["unwanted"])).await;
        let forgotten = ForgottenTopic::default().with_topic(topic.name.clone()).with_topic_id(topic.id);
        let request = next(2, &[]).with_forgotten_topics_data(vec![forgotten.with_partitions(vec![2])]);
        let news = fetched(wire.call(version, &request).await);
        assert_eq!((indexes(&news), values(&news[0])), (vec![1], vec!["news".to_owned()]));

        let moved_on = [(1, end + 1)];
        assert_eq!(wire.call(version, &next(9, &[])).await.error_code, 71);
        assert_eq!(fetched(wire.call(version, &next(3, &moved_on)).await), []);
        assert_eq!(wire.call(version, &next(-1, &[])).await.session_id, 0);
        assert_eq!(wire.call(version, &next(4, &[])).await.error_code, 70);
    }
}

#[tokio::test]
async fn a_sessions_partitions_take_turns_when_only_one_fits() {
    let (_target, mut wire, topic) = start(3, &[]).await;
    for partition in 0..3 {
        topic.write(&mut wire, partition, batch(&["a"])).await;
    }
    let opening = topic.fetch(&[(0, 0), (1, 0), (2, 0)]).with_session_epoch(0).with_max_bytes(1);
    let id = wire.call(12, &opening).await.session_id;
    let mut served = Vec::new();
    for epoch in 1..=3 {
        let request = topic.fetch(&[]).with_session_id(id).with_session_epoch(epoch).with_max_bytes(1);
        served.extend(indexes(&fetched(wire.call(12, &request).await)));
    }
    served.sort_unstable();
    assert_eq!(served, [0, 1, 2]);
}

#[tokio::test]
async fn large_reads_give_every_record_once_whether_fresh_or_from_before_a_restart() {
    let (mut target, mut wire, topic) = start(1, &[("segment.bytes", "1048576")]).await;
    let mut random = fastrand::Rng::with_seed(3);
    let sent: Vec<_> =
        (0..300).map(|number| format!("{number}{}", ".".repeat(1 << random.u32(..17)))).collect();
    for pair in sent.chunks(2) {
        topic.write(&mut wire, 0, batch(&[&pair[0], &pair[1]])).await;
    }
    for _ in 0..2 {
        let mut read = Vec::new();
        while read.len() < sent.len() {
            let mut request = topic.fetch(&[(0, read.len() as i64 + random.i64(0..2))]);
            let limit = random.i32(1..400_000);
            request.topics[0].partitions[0].partition_max_bytes = limit;
            let partition = fetched(wire.call(16, &request).await).remove(0);
            let size = partition.records.as_ref().unwrap().len();
            assert!(size <= limit as usize || decoded(&partition).len() == 1, "{size} bytes for {limit}");
            read.extend(values(&partition));
        }
        assert!(read == sent);
        let Some(cluster) = target.cluster_mut() else { break };
        cluster.restart().await;
        wire = target.wire().await;
    }
}
