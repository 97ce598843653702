//! One transactional id in virtual time, with its log.

use anabranch_api::TopicId;
use anabranch_api::internal::{EndRequest, Ending, EnlistRequest, InitRequest, ProducerIdentity};
use anabranch_cluster::PartitionId;

use super::*;
use crate::batches::Replayed;
use crate::shard::tests::put_topic;

const ID: &str = "payments";
const TIMEOUT_MS: i32 = 1000;

type Outcome<T> = Result<T, ErrorCode>;

struct Rig {
    shard: Transactions,
    image: Arc<Image>,
    topic: TopicId,
    now: Time,
    log: Vec<Record>,
    deliveries: Vec<Delivery>,
    spare_id: i64,
}

impl Rig {
    fn new() -> Self {
        let mut image = Image::default();
        let now = Time { wall_ms: 1 << 40, ..Time::default() };
        let topic = put_topic(&mut image, "t", 2);
        let image = Arc::new(image);
        let shard = TransactionReplay::default().finish(image.clone(), now);
        Self { shard, image, topic, now, log: Vec::new(), deliveries: Vec::new(), spare_id: 100 }
    }

    fn replay(&self) -> TransactionReplay {
        let mut replay = TransactionReplay::default();
        self.log.iter().for_each(|record| replay.apply(&record.key, record.value.as_deref()).unwrap());
        replay
    }

    /// Runs a handler and commits its records, which must replay to the same state unless a completion is put off.
    fn with<T>(&mut self, handler: impl FnOnce(&mut Transactions, Time) -> Result<T>) -> Outcome<T> {
        let outcome = handler(&mut self.shard, self.now);
        self.log.extend(self.shard.take_records());
        self.deliveries.extend(self.shard.take_deliveries());
        if self.shard.unwritten.is_empty() {
            assert_eq!(self.replay().0, self.shard.ids);
        }
        outcome.map_err(|error| error.code())
    }

    fn init(&mut self, current: Option<ProducerIdentity>) -> Outcome<ProducerIdentity> {
        self.spare_id += 1;
        let transactional_id = ID.to_owned();
        let spare_producer_id = self.spare_id;
        let request = InitRequest { transactional_id, timeout_ms: TIMEOUT_MS, current, spare_producer_id };
        self.with(|shard, now| shard.init(&request, now)).map(|given| given.producer.unwrap())
    }

    fn add_partitions(
        &mut self,
        producer: ProducerIdentity,
        partition: i32,
        only_checks: bool,
    ) -> Outcome<i32> {
        let partitions = vec![PartitionId { topic: self.topic, index: partition }.into()];
        let request = EnlistRequest {
            transactional_id: ID.into(),
            producer: Some(producer),
            partitions,
            groups: vec![],
            only_checks,
        };
        self.with(|shard, now| shard.add_partitions(&request, now)).map(|added| added.number)
    }

    fn end(&mut self, producer: ProducerIdentity, commit: bool, ending: Ending) -> Outcome<ProducerIdentity> {
        self.spare_id += 1;
        let request = EndRequest {
            transactional_id: ID.into(),
            producer: Some(producer),
            commit,
            ending: ending.into(),
            spare_producer_id: Some(self.spare_id),
            awaits_markers: false,
        };
        self.with(|shard, now| shard.end(&request, now)).map(|ended| ended.producer.unwrap_or_default())
    }

    /// Writes the one marker that is due.
    fn deliver(&mut self) -> TransactionMarker {
        let [delivery] = std::mem::take(&mut self.deliveries).try_into().unwrap();
        self.shard.delivered(&delivery, self.now);
        self.pass(0);
        delivery.marker
    }

    fn pass(&mut self, ms: i64) {
        self.now.wall_ms += ms;
        self.now.steady_ms += ms;
        self.shard.tick(self.now);
        self.with(|_, _| Ok(())).unwrap();
    }

    fn fail_over(&mut self) {
        self.now.steady_ms = 0;
        self.shard = self.replay().finish(self.image.clone(), self.now);
        self.deliveries = Vec::new();
        self.pass(0);
    }

    fn state(&self) -> Outcome<State> {
        self.shard.describe(ID).map(|described| described.state()).map_err(|error| error.code())
    }
}

#[test]
fn a_repeated_end_gets_the_same_answer_and_a_late_one_cannot_end_the_next_transaction() {
    let mut rig = Rig::new();
    let first = rig.init(None).unwrap();
    assert_eq!(rig.add_partitions(first, 0, false), Ok(1));
    let second = rig.end(first, true, Ending::NewEpoch).unwrap();
    assert_eq!(second, ProducerIdentity { epoch: 1, ..first });
    assert_eq!(rig.end(first, true, Ending::NewEpoch), Ok(second));
    assert_eq!(rig.end(first, false, Ending::NewEpoch), Err(ErrorCode::InvalidTransactionState));
    assert_eq!(rig.add_partitions(second, 0, false), Err(ErrorCode::TransactionEnding));
    let marker = rig.deliver();
    assert_eq!((marker.producer_epoch, marker.number, marker.commit), (1, Some(1), true));

    assert_eq!(rig.add_partitions(second, 0, false), Ok(2));
    assert_eq!(rig.end(first, true, Ending::NewEpoch), Err(ErrorCode::ProducerFenced));
    assert_eq!(rig.add_partitions(first, 1, false), Err(ErrorCode::ProducerFenced));
    assert_eq!(rig.state(), Ok(State::Ongoing));
}

#[test]
fn the_older_flow_keeps_its_epoch_and_checks_that_a_partition_was_added() {
    let mut rig = Rig::new();
    let producer = rig.init(None).unwrap();
    assert_eq!(rig.end(producer, false, Ending::SameEpoch), Err(ErrorCode::InvalidTransactionState));
    rig.add_partitions(producer, 0, false).unwrap();
    assert_eq!(
        [0, 1].map(|index| rig.add_partitions(producer, index, true)),
        [Ok(1), Err(ErrorCode::NotInTransaction)]
    );
    assert_eq!(rig.end(producer, false, Ending::SameEpoch), Ok(producer));
    assert_eq!(rig.deliver().producer_epoch, 0);
    assert_eq!(rig.add_partitions(producer, 0, true), Err(ErrorCode::NotInTransaction));
}

#[test]
fn a_successor_aborts_what_is_open_and_the_producer_before_it_cannot_come_back() {
    let mut rig = Rig::new();
    let old = rig.init(None).unwrap();
    rig.add_partitions(old, 0, false).unwrap();
    assert_eq!(rig.init(None), Err(ErrorCode::TransactionEnding));
    let marker = rig.deliver();
    assert!(!marker.commit && marker.producer_epoch > old.epoch);
    assert!(rig.init(None).unwrap().epoch >= marker.producer_epoch);
    assert_eq!(rig.init(Some(old)), Err(ErrorCode::ProducerFenced));
    assert_eq!(rig.end(old, false, Ending::NewEpoch), Err(ErrorCode::ProducerFenced));
}

#[test]
fn a_timeout_runs_on_through_a_failover_and_its_producer_may_go_on() {
    let mut rig = Rig::new();
    let producer = rig.init(None).unwrap();
    rig.add_partitions(producer, 0, false).unwrap();
    rig.pass(600);
    rig.fail_over();
    rig.pass(399);
    assert_eq!(rig.state(), Ok(State::Ongoing));
    rig.pass(1);
    assert!(!rig.deliver().commit);
    assert_eq!(rig.add_partitions(producer, 0, false), Err(ErrorCode::TransactionAborted));
    assert_eq!(rig.end(producer, true, Ending::NewEpoch), Err(ErrorCode::TransactionAborted));
    let next = rig.end(producer, false, Ending::NewEpoch).unwrap();
    assert_eq!(rig.init(Some(producer)), Ok(next));
    assert_eq!(rig.add_partitions(next, 0, false), Ok(2));
}

#[test]
fn a_coordinator_that_takes_over_sends_the_markers_of_what_was_decided() {
    let mut rig = Rig::new();
    let producer = rig.init(None).unwrap();
    rig.add_partitions(producer, 1, false).unwrap();
    rig.end(producer, true, Ending::NewEpoch).unwrap();
    let lost = rig.deliveries.clone();
    rig.pass(10 * i64::from(TIMEOUT_MS));
    rig.fail_over();
    assert_eq!(rig.deliveries, lost);
    assert!(rig.deliver().commit);
    assert_eq!(rig.state(), Ok(State::CompleteCommit));

    rig.fail_over();
    assert_eq!(rig.deliveries, lost, "its completion had no record yet");
    rig.deliver();
    rig.pass(COMPLETION_DELAY_MS);
    rig.fail_over();
    assert_eq!((rig.state(), rig.deliveries.len()), (Ok(State::CompleteCommit), 0));
}

#[test]
fn when_its_epochs_run_out_an_id_gets_a_new_producer_id_and_the_old_one_is_fenced() {
    for times_out in [false, true] {
        let mut rig = Rig::new();
        let last = ProducerIdentity { epoch: i16::MAX as i32 - 1, ..rig.init(None).unwrap() };
        let stored = StoredTransaction { producer: Some(last), ..rig.shard.ids[ID].clone() };
        rig.shard.write(ID, stored, rig.now);
        rig.add_partitions(last, 0, false).unwrap();
        rig.pass(if times_out { TIMEOUT_MS.into() } else { 0 });
        let next = rig.end(last, false, Ending::NewEpoch).unwrap();
        assert!(next.id != last.id && next.epoch == 0);
        assert_eq!(rig.end(last, false, Ending::NewEpoch), Ok(next));
        let marker = rig.deliver();
        assert_eq!((marker.producer_id, marker.producer_epoch), (last.id, i16::MAX.into()));
        assert_eq!(rig.add_partitions(next, 0, false), Ok(2));
    }
}

#[test]
fn no_id_expires_by_a_clock_that_is_doubted() {
    let mut rig = Rig::new();
    rig.init(None).unwrap();
    rig.now.wall_is_doubted = true;
    rig.pass(rig.shard.expiry_ms);
    assert_eq!(rig.shard.list().len(), 1);
    rig.now.wall_is_doubted = false;
    rig.pass(DOUBTED_CLOCK_WAIT_MS);
    assert_eq!(rig.shard.list().len(), 0);
}

#[test]
fn a_long_id_waits_for_cluster_version_2_and_long_group_ids_fill_a_transaction() {
    let mut rig = Rig::new();
    let long =
        InitRequest { transactional_id: "t".repeat(256), timeout_ms: TIMEOUT_MS, ..Default::default() };
    let refusal = rig.shard.init(&long, rig.now).unwrap_err();
    assert!(refusal.message().contains("cluster version 2"), "{refusal}");

    let producer = rig.init(None).ok();
    for number in 0..9 {
        let groups = vec![number.to_string().repeat(32_767)];
        let request = EnlistRequest { transactional_id: ID.into(), producer, groups, ..Default::default() };
        let added = rig.with(|shard, now| shard.add_partitions(&request, now));
        assert_eq!(added.is_ok(), number < 8);
    }
}

#[test]
fn an_idle_id_expires_after_a_week() {
    let mut rig = Rig::new();
    let producer = rig.init(None).unwrap();
    (0..7 * 24 - 1).for_each(|_| rig.pass(3_600_000));
    assert_eq!(rig.state(), Ok(State::Empty));
    rig.pass(3_600_000);
    assert_eq!(rig.add_partitions(producer, 0, false), Err(ErrorCode::UnknownTransactionalId));
}

#[test]
fn a_record_of_a_newer_format_is_refused_by_name() {
    let error = TransactionReplay::default().apply(&store::encode(ID, None).key, Some(&[8, 2])).unwrap_err();
    assert!(error.message().contains("has format 2"), "{error}");
}
