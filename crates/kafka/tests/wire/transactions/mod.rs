//! Transactions, in Kafka's older flow and in KIP-890's.

mod admin;
mod producer;

use anabranch_testkit::wire::requests::*;
use anabranch_testkit::{Wire, eventually};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::*;

use self::producer::TransactionFlow;
pub(super) use self::producer::Transactor;
use crate::cluster::{Target, start};

const NOT_ENOUGH_REPLICAS: i16 = 19;
const OUT_OF_ORDER_SEQUENCE: i16 = 45;
const INVALID_PRODUCER_EPOCH: i16 = 47;
const INVALID_TXN_STATE: i16 = 48;
const INVALID_PRODUCER_ID_MAPPING: i16 = 49;
const INVALID_TRANSACTION_TIMEOUT: i16 = 50;
const TRANSACTIONAL_ID_AUTHORIZATION_FAILED: i16 = 53;
const OPERATION_NOT_ATTEMPTED: i16 = 55;
const PRODUCER_FENCED: i16 = 90;
const TRANSACTION_ABORTABLE: i16 = 120;

const FLOWS: [TransactionFlow; 2] = [TransactionFlow::Old, TransactionFlow::New];

async fn read_committed(topic: &Topic, wire: &mut Wire, version: i16, offset: i64) -> PartitionData {
    fetched(wire.call(version, &topic.fetch(&[(0, offset)]).with_isolation_level(1)).await).remove(0)
}

/// Waits until markers have brought the last stable offset this far.
async fn until_stable(topic: &Topic, wire: &mut Wire, offset: i64) {
    let request = topic.list_offsets(0, -1).with_isolation_level(1);
    let stable = async || wire.call(7, &request).await.topics[0].partitions[0].offset;
    eventually("the last stable offset", stable, |found| *found == offset).await;
}

fn aborted(partition: &PartitionData) -> Vec<(i64, i64)> {
    partition.aborted_transactions.iter().flatten().map(|one| (one.producer_id.0, one.first_offset)).collect()
}

#[tokio::test]
async fn a_fetch_of_committed_records_stops_at_an_open_transaction_and_lists_those_that_aborted() {
    for flow in FLOWS {
        let (target, mut wire, topic) = start(1, &[]).await;
        let mut producer = Transactor::start(&target, flow).await;
        for (commits, stable) in [(false, 3), (true, 6), (false, 9)] {
            assert_eq!(producer.add_and_write(&topic, &["a", "b"]).await, 0);
            assert_eq!(producer.end(commits).await, 0);
            until_stable(&topic, &mut wire, stable).await;
        }
        assert_eq!(producer.epoch, if flow == TransactionFlow::Old { 0 } else { 3 });
        assert_eq!(producer.add_and_write(&topic, &["open"]).await, 0);

        for version in [4, 11, 12, 17] {
            let all = read_committed(&topic, &mut wire, version, 0).await;
            assert_eq!((all.last_stable_offset, all.high_watermark), (9, 10));
            assert_eq!(aborted(&all), [(producer.id, 0), (producer.id, 6)]);
            let markers: Vec<_> = decoded(&all).iter().map(|batch| batch.header().is_control()).collect();
            assert_eq!(markers, [false, true, false, true, false, true]);
        }
        assert_eq!(aborted(&read_committed(&topic, &mut wire, 12, 3).await), [(producer.id, 6)]);
        assert_eq!(aborted(&read_committed(&topic, &mut wire, 12, 7).await), [(producer.id, 6)]);
        let uncommitted = topic.read(&mut wire, 0, 9).await;
        assert_eq!((values(&uncommitted), uncommitted.last_stable_offset), (vec!["open".into()], 9));

        let waiting =
            topic.fetch(&[(0, 9)]).with_isolation_level(1).with_min_bytes(1).with_max_wait_ms(50_000);
        let waiting = wire.send(12, &waiting).await;
        assert_eq!(producer.end(true).await, 0);
        assert_eq!(decoded(&fetched(wire.receive(waiting).await)[0]).len(), 2);
    }
}

#[tokio::test]
async fn a_write_outside_a_transaction_is_refused() {
    let (target, mut wire, topic) = start(2, &[]).await;
    let mut producer = Transactor::start(&target, TransactionFlow::Old).await;
    let request = producer.produce(&topic, &["a"]);
    for (version, code) in [(7, INVALID_TXN_STATE), (11, TRANSACTION_ABORTABLE)] {
        assert_eq!(written(wire.call(version, &request).await).error_code, code);
    }
    let unnamed = request.clone().with_transactional_id(None);
    assert_eq!(written(wire.call(9, &unnamed).await).error_code, TRANSACTIONAL_ID_AUTHORIZATION_FAILED);
    assert_eq!(producer.end(true).await, INVALID_TXN_STATE);
    assert_eq!(producer.add(&topic, &[0, 7]).await, [OPERATION_NOT_ATTEMPTED, 3]);

    assert_eq!(producer.add_and_write(&topic, &["a"]).await, 0);
    let plain = topic.produce(0, sequenced(&["b"], producer.id, producer.epoch, 1));
    assert_eq!(written(wire.call(9, &plain).await).error_code, INVALID_TXN_STATE);
    assert_eq!(
        [producer.end(false).await, producer.end(false).await, producer.end(true).await],
        [0, 0, INVALID_TXN_STATE]
    );
    until_stable(&topic, &mut wire, 2).await;
    assert_eq!(
        written(wire.call(7, &producer.produce(&topic, &["late"])).await).error_code,
        INVALID_TXN_STATE
    );

    producer.id += 1_000_000;
    assert_eq!(producer.add(&topic, &[0]).await, [INVALID_PRODUCER_ID_MAPPING]);
}

#[tokio::test]
async fn a_transactions_second_batch_is_told_to_retry_behind_a_first_that_was_refused() {
    let target = Target::anabranch(1).await;
    let topic = Topic::create(&target, creatable("orders", 1, &[])).await;
    let mut wire = target.wire().await;
    assert_eq!(topic.write(&mut wire, 0, batch(&["older"])).await.error_code, 0);
    let mut producer = Transactor::start(&target, TransactionFlow::Old).await;
    assert_eq!(producer.add(&topic, &[0]).await, [0]);
    let first = producer.produce(&topic, &["first"]);
    producer.sequence = 1;
    let second = producer.produce(&topic, &["second"]);

    // A wrong checksum is the retriable refusal that a test can have at will.
    let mut damaged = first.clone();
    let records = &mut damaged.topic_data[0].partition_data[0].records;
    let mut bytes = records.take().unwrap().to_vec();
    *bytes.last_mut().unwrap() ^= 1;
    *records = Some(bytes.into());
    assert_eq!(written(wire.call(7, &damaged).await).error_code, 2);
    assert_eq!(written(wire.call(7, &second).await).error_code, NOT_ENOUGH_REPLICAS);

    assert_eq!(written(wire.call(7, &first).await).base_offset, 1);
    assert_eq!(written(wire.call(7, &second).await).base_offset, 2);
}

#[tokio::test]
async fn a_successor_fences_a_producer_and_aborts_its_transaction() {
    for flow in FLOWS {
        let (target, mut wire, topic) = start(1, &[]).await;
        let mut old = Transactor::start(&target, flow).await;
        assert_eq!(old.add_and_write(&topic, &["a"]).await, 0);
        let new = Transactor::named(&target, flow, old.name.clone(), 60_000).await;
        assert!(new.id == old.id && new.epoch > old.epoch);
        assert_eq!(aborted(&read_committed(&topic, &mut wire, 12, 0).await), [(old.id, 0)]);
        assert_eq!(old.write(&topic, &["b"]).await, INVALID_PRODUCER_EPOCH);
        assert_eq!(old.add(&topic, &[0]).await, [PRODUCER_FENCED]);
        assert_eq!(old.end(true).await, PRODUCER_FENCED);
        assert_eq!(old.init(60_000).await, PRODUCER_FENCED);
    }
}

#[tokio::test]
async fn a_transaction_that_expires_is_aborted_and_its_producer_may_take_a_new_epoch() {
    for (flow, at_commit) in
        [(TransactionFlow::Old, PRODUCER_FENCED), (TransactionFlow::New, INVALID_TXN_STATE)]
    {
        let (target, mut wire, topic) = start(1, &[]).await;
        let mut producer = Transactor::named(&target, flow, text(&target.name("slow")).into(), 3000).await;
        assert_eq!(producer.add_and_write(&topic, &["a"]).await, 0);
        until_stable(&topic, &mut wire, 2).await;
        assert_eq!(producer.write(&topic, &["b"]).await, INVALID_PRODUCER_EPOCH);
        assert_eq!(producer.end(true).await, at_commit);
        assert_eq!(producer.init(900_001).await, INVALID_TRANSACTION_TIMEOUT);
        assert_eq!(
            if flow == TransactionFlow::Old {
                producer.init(60_000).await
            } else {
                producer.end(false).await
            },
            0
        );
        assert_eq!(producer.add_and_write(&topic, &["c"]).await, 0);
    }
}

#[tokio::test]
async fn in_the_new_flow_a_late_end_or_write_cannot_touch_the_next_transaction() {
    let (target, mut wire, topic) = start(1, &[]).await;
    let mut producer = Transactor::start(&target, TransactionFlow::New).await;
    let late_write = producer.produce(&topic, &["late"]);
    let late_end = producer.end_request(false);
    assert_eq!(producer.end(false).await, 0);
    producer.sequence = 1;
    assert_eq!(producer.write(&topic, &["second"]).await, OUT_OF_ORDER_SEQUENCE);
    producer.sequence = 0;
    assert_eq!(producer.write(&topic, &["first"]).await, 0);
    assert_eq!(written(wire.call(12, &late_write).await).error_code, INVALID_PRODUCER_EPOCH);
    assert_eq!(wire.call(5, &late_end).await.error_code, PRODUCER_FENCED);
    assert_eq!(producer.end(true).await, 0);
    until_stable(&topic, &mut wire, 2).await;
    assert_eq!(aborted(&read_committed(&topic, &mut wire, 12, 0).await), []);
}

#[tokio::test]
async fn a_lane_holds_no_aborted_record_or_marker_for_a_reader_of_committed_records() {
    let target = Target::anabranch(1).await;
    let source = Topic::create(&target, creatable("orders", 1, &[])).await;
    let lane = Topic::create(&target, creatable("lanes.orders", 1, &[("lanes.of", "orders")])).await;
    let mut wire = target.wire().await;
    let mut producer = Transactor::start(&target, TransactionFlow::New).await;
    for (value, commits) in [("aborted", false), ("committed", true)] {
        assert_eq!([producer.write(&source, &[value]).await, producer.end(commits).await], [0, 0]);
    }
    assert_eq!(producer.write(&source, &["open"]).await, 0);
    let read = read_committed(&lane, &mut wire, 11, 0).await;
    assert_eq!(
        (values(&read), aborted(&read), read.last_stable_offset),
        (vec!["committed".into()], vec![], 4)
    );
    assert_eq!(values(&lane.read(&mut wire, 0, 0).await), ["aborted", "committed", "open"]);
    assert_eq!(producer.add(&lane, &[0]).await, [17]);
}
