//! The exact form of a lane in Kafka's protocol. Clients disagree about gaps, and each rule here keeps one of them
//! working. Kafka has no lanes, so these never run against it.

use std::time::{Duration, Instant};

use anabranch_client::{ConfigChange, ConfigScope};
use anabranch_record::{BatchBuilder, Compression, ProducerEpoch, ProducerId, ProducerStamp};
use anabranch_testkit::wire::requests::*;
use anabranch_testkit::{Wire, eventually};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::*;

use crate::cluster::Target;

const LANES: usize = 4;

struct Scene {
    target: Target,
    wire: Wire,
    source: Topic,
    lanes: Topic,
}

/// Base offset, last offset, leader epoch, record count, and whether it is a marker.
type Shape = (i64, i64, i32, i32, bool);

fn shapes(partition: &PartitionData) -> Vec<Shape> {
    assert_eq!(partition.error_code, 0);
    let shape = |records: &anabranch_record::Records| {
        let header = records.header();
        assert!(header.producer_id.0 == -1 && header.is_transactional() == header.is_control());
        (
            header.base_offset.0,
            header.last_offset().0,
            header.leader_epoch.0,
            header.record_count,
            header.is_control(),
        )
    };
    decoded(partition).iter().map(shape).collect()
}

impl Scene {
    async fn start() -> Self {
        let target = Target::anabranch(1).await;
        let source = Topic::create(&target, creatable("orders", 1, &[])).await;
        let lanes =
            Topic::create(&target, creatable("lanes.orders", LANES as i32, &[("lanes.of", "orders")])).await;
        Self { wire: target.wire().await, target, source, lanes }
    }

    /// Writes one batch, with a record for each of these lanes.
    async fn write(&mut self, slices: impl IntoIterator<Item = u8>) {
        let mut builder = BatchBuilder::with_capacity(0);
        let keys = [0, 1, 2, 3].map(|slice| key_in(slice, LANES));
        let now_ms = now_ms();
        for slice in slices {
            builder.push(now_ms, Some(keys[usize::from(slice)].as_bytes()), Some(b"v"), &[]);
        }
        let id = ProducerId(fastrand::i64(0..i64::MAX));
        let stamp = ProducerStamp { id, epoch: ProducerEpoch(0), base_sequence: 0 };
        assert_eq!(
            self.source
                .write(&mut self.wire, 0, builder.finish(Compression::Lz4, Some(stamp)))
                .await
                .error_code,
            0
        );
    }

    async fn fetch(&mut self, version: i16, lane: i32, offset: i64, wait_ms: i32) -> PartitionData {
        let request = self.lanes.fetch(&[(lane, offset)]).with_max_wait_ms(wait_ms).with_min_bytes(1);
        fetched(self.wire.call(version, &request.with_isolation_level(1)).await).remove(0)
    }

    async fn commit(&mut self, offsets: &[(i32, i64, i32)]) {
        let partition = |&(index, offset, epoch): &(i32, i64, i32)| {
            let partition = OffsetCommitRequestPartition::default().with_partition_index(index);
            partition.with_committed_offset(offset).with_committed_leader_epoch(epoch)
        };
        let topic = OffsetCommitRequestTopic::default().with_name(self.lanes.name.clone());
        let request = OffsetCommitRequest::default().with_group_id(text("g").into());
        let request =
            request.with_topics(vec![topic.with_partitions(offsets.iter().map(partition).collect())]);
        assert!(self.wire.call(7, &request).await.topics[0].partitions.iter().all(|one| one.error_code == 0));
    }

    async fn committed(&mut self) -> Vec<(i64, i32)> {
        let request = OffsetFetchRequest::default().with_group_id(text("g").into()).with_topics(None);
        let partitions = self.wire.call(5, &request).await.topics.remove(0).partitions;
        partitions.iter().map(|one| (one.committed_offset, one.committed_leader_epoch)).collect()
    }
}

#[tokio::test]
async fn a_lane_has_its_sources_range_and_only_its_own_records() {
    let mut scene = Scene::start().await;
    scene.write([0, 1, 0, 2]).await;
    scene.write([2, 2]).await;
    scene.write([1, 0, 2]).await;

    let lane = scene.fetch(12, 0, 0, 0).await;
    assert_eq!((lane.log_start_offset, lane.high_watermark, lane.last_stable_offset), (0, 9, 9));
    assert_eq!((shapes(&lane), lane.aborted_transactions.unwrap()), (vec![(0, 7, 0, 3, false)], vec![]));
    // A batch of which the client has every record would stall some clients, and make others throw.
    assert_eq!(shapes(&scene.fetch(12, 0, 3, 0).await), [(7, 7, 0, 1, false)]);
    assert_eq!(scene.lanes.offset(&mut scene.wire, 3, -1).await.offset, 9);
    assert_eq!(scene.fetch(12, 0, 10, 0).await.error_code, ResponseError::OffsetOutOfRange.code());
    assert_eq!(scene.fetch(12, 4, 0, 0).await.error_code, ResponseError::UnknownTopicOrPartition.code());

    let refused = scene.lanes.write(&mut scene.wire, 1, batch(&["x"])).await;
    assert_eq!(refused.error_code, ResponseError::InvalidTopicException.code());
    assert!(refused.error_message.unwrap().contains("write to its source"));
}

#[tokio::test]
async fn a_marker_moves_a_client_over_a_gap_unless_it_is_too_old_to_hide_one() {
    let mut scene = Scene::start().await;
    scene.write([0, 1, 1]).await;

    let gap = scene.fetch(5, 0, 1, 50).await;
    assert_eq!(shapes(&gap), [(2, 2, 0, 1, true)]);
    assert_eq!(decoded(&gap)[0].iter().next().unwrap().unwrap().key, Some(&[0, 0, 0, 1][..]));
    assert_eq!(shapes(&scene.fetch(4, 0, 1, 50).await), []);
    assert_eq!(shapes(&scene.fetch(12, 0, 3, 50).await), []);

    // Other lanes' records do not end the wait.
    let mut waiter = scene.target.wire().await;
    let request = scene.lanes.fetch(&[(0, 1)]);
    let request = request.with_max_wait_ms(600_000).with_min_bytes(1);
    let writes = async {
        scene.write([1, 2]).await;
        scene.write([3, 0]).await;
    };
    let (response, ()) = tokio::join!(waiter.call(12, &request), writes);
    assert_eq!(shapes(&fetched(response)[0]), [(6, 6, 0, 1, false)]);
}

#[tokio::test]
async fn a_lane_that_is_empty_for_a_million_records_is_crossed_and_not_scanned_again() {
    let mut scene = Scene::start().await;
    scene.write([0]).await;
    for _ in 0..20 {
        scene.write(std::iter::repeat_n(1, 50_000)).await;
    }
    scene.write([0]).await;
    let last = [(1_000_001, 1_000_001, 0, 1, false)];

    // An old client asks for the same offset each time, and a fetch that may not wait scans only so far.
    let mut empty = 0;
    while shapes(&scene.fetch(4, 0, 1, 0).await) != last {
        empty += 1;
        assert!(empty < 10, "the scan starts again each time");
    }
    assert!(empty > 0);
    assert_eq!(shapes(&scene.fetch(4, 0, 1, 0).await), last);
    assert_eq!(shapes(&scene.fetch(12, 2, 0, 0).await), [(1_000_001, 1_000_001, 0, 1, true)]);
}

#[tokio::test]
async fn a_fetch_below_the_start_is_out_of_range_only_for_a_lane_that_missed_a_record() {
    let mut scene = Scene::start().await;
    scene.write([0, 1, 0, 1, 0]).await;
    let client = scene.target.client().await;
    client.delete_records("orders", 0, 3).await.unwrap();

    assert_eq!(scene.fetch(12, 0, 2, 0).await.error_code, ResponseError::OffsetOutOfRange.code());
    assert_eq!(shapes(&scene.fetch(12, 2, 0, 0).await), [(4, 4, 0, 1, true)]);
    let mut with_epoch = scene.lanes.fetch(&[(1, 2)]);
    with_epoch.topics[0].partitions[0].last_fetched_epoch = 0;
    assert_eq!(shapes(&fetched(scene.wire.call(12, &with_epoch).await)[0]), [(3, 3, 0, 1, false)]);
}

#[tokio::test]
async fn batches_and_markers_have_the_epoch_of_their_offsets_and_a_moved_commit_has_none() {
    let mut scene = Scene::start().await;
    scene.write([0, 1, 2]).await;
    let cluster = scene.target.cluster_mut().unwrap();
    cluster.restart().await;
    scene.wire = scene.target.wire().await;
    let end = async || scene.source.offset(&mut scene.wire, 0, -1).await;
    let epoch = eventually("a new leader", end, |end| end.error_code == 0).await.leader_epoch;
    assert_eq!(shapes(&scene.fetch(12, 3, 0, 0).await), [(2, 2, 0, 1, true)]);
    scene.write([2, 0, 2]).await;

    assert!(epoch > 0);
    assert_eq!(shapes(&scene.fetch(12, 0, 0, 0).await), [(0, 0, 0, 1, false), (4, 4, epoch, 1, false)]);
    assert_eq!(shapes(&scene.fetch(12, 1, 2, 0).await), [(5, 5, epoch, 1, true)]);
    scene.target.client().await.committed_offsets("g").await.unwrap();
    scene.commit(&[(0, 1, 0), (1, 2, 0), (2, 3, 0), (3, 99, 0)]).await;
    assert_eq!(scene.committed().await, [(4, -1), (6, -1), (3, 0), (99, 0)]);
}

#[tokio::test]
async fn a_client_that_has_caught_up_rests_until_its_own_time_is_up() {
    let mut scene = Scene::start().await;
    let minute = ConfigChange::new(ConfigScope::Cluster).set("lanes.fetch.interval.ms", "60000");
    scene.target.client().await.alter_configs(minute).await.unwrap();
    scene.write([0]).await;
    // Its first answer comes at once, well before either of the waits is over.
    assert_eq!(shapes(&scene.fetch(12, 0, 0, 600_000).await), [(0, 0, 0, 1, false)]);

    scene.write([0]).await;
    let asked = Instant::now();
    assert_eq!(shapes(&scene.fetch(12, 0, 1, 300).await), [(1, 1, 0, 1, false)]);
    assert!(asked.elapsed() >= Duration::from_millis(300));
}
