//! A transactional producer. It writes to some partitions and a group, and then commits, aborts, stalls or restarts.

use std::collections::VecDeque;

use anabranch_api::internal::hold_offsets_request::Commit;
use anabranch_api::internal::{
    AppendRequest, EndRequest, Ending, EnlistRequest, HoldOffsetsRequest, InitRequest, ProducerIdentity,
    StoredPartition,
};
use anabranch_api::v1::{CommitOffsetsRequest, CommittedOffset};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::{Image, PartitionId};
use anabranch_record::{BatchBuilder, Compression, ProducerEpoch, ProducerId, ProducerStamp};
use bytes::Bytes;

use crate::checks::{Checks, Serial};
use crate::net::{Address, Call, Message, Net, Outcome, coordinator_of, leader_of};
use crate::world::LOG_TOPIC;

/// They share a shard.
pub(crate) const IDS: [&str; 2] = ["id-0", "id-15"];
/// It shares a shard with the members' group.
const GROUP: &str = "offsets-25";
const TICK_MS: u64 = 100;
const RETRY_MS: u64 = 300;
const TIMEOUT_MS: u64 = 3000;
/// Above those of the idempotent producers.
const FIRST_PRODUCER_ID: i64 = 1000;

#[derive(Clone, Debug)]
enum Step {
    Init(i64),
    AddPartitions(Option<PartitionId>),
    Write(PartitionId, Option<Bytes>),
    Hold,
    StallUntil(u64),
    End { commit: bool },
}

#[derive(Debug)]
pub(crate) struct Transactor {
    index: usize,
    /// It keeps its epoch from one transaction to the next, as in Kafka's older flow.
    keeps_epoch: bool,
    partitions: Vec<PartitionId>,
    producer: ProducerIdentity,
    /// For each of `partitions`.
    sequences: Vec<i32>,
    /// Names the transaction in hand. Calls of earlier ones are below it.
    serial: Serial,
    number: i32,
    steps: VecDeque<Step>,
    /// The first step's call, and when it was sent last.
    call: Option<(Call, u64)>,
    pub(crate) committed: u64,
    pub(crate) begins: bool,
}

impl Transactor {
    pub(crate) fn new(net: &mut Net, index: usize, partitions: Vec<PartitionId>) -> Self {
        net.remind(Address::Transactor(index), 0, Message::Tick);
        let keeps_epoch = index == 1;
        let mut transactor = Self {
            index,
            keeps_epoch,
            partitions,
            producer: Default::default(),
            sequences: Default::default(),
            serial: Default::default(),
            number: Default::default(),
            steps: Default::default(),
            call: Default::default(),
            committed: Default::default(),
            begins: true,
        };
        transactor.restart(net);
        transactor
    }

    pub(crate) fn is_done(&self) -> bool {
        self.steps.is_empty()
    }

    /// Forgets what it was doing, as a new process would.
    fn restart(&mut self, net: &mut Net) {
        self.serial = net.unique();
        self.steps = [Step::Init(FIRST_PRODUCER_ID + self.serial as i64)].into();
        self.call = None;
    }

    /// Whether a call is one that the older flow cannot tell from the next transaction's, which is a risk that Kafka
    /// has too. The network drops those.
    pub(crate) fn has_outlived(&self, message: &Message) -> bool {
        let is_old = matches!(
            message,
            Message::AddPartitions(call, _) | Message::End(call, _) | Message::Append(call, _) | Message::Hold(call, _)
                if *call < self.serial
        );
        self.keeps_epoch && is_old
    }

    pub(crate) fn handle(&mut self, net: &mut Net, image: &Image, checks: &mut Checks, message: Message) {
        let (call, answer) = match message {
            Message::Tick => {
                net.remind(Address::Transactor(self.index), TICK_MS, Message::Tick);
                if self.steps.is_empty() && self.begins && net.happens(400) {
                    self.plan(net, checks);
                }
                return self.send(net, image, checks);
            }
            Message::Appended(call, appended) => {
                if let (Ok(offset), Some(Step::Write(partition, Some(batch)))) =
                    (&appended, self.steps.front())
                    && self.awaits(call)
                {
                    checks.logs.expect_committed(*partition, *offset, batch);
                    checks.transactions.acknowledged(self.serial, *partition, *offset);
                }
                (call, appended.map(|_| Outcome::Nothing))
            }
            Message::Done(call, outcome) => (call, outcome),
            other => unreachable!("a transactor got {other:?}"),
        };
        if self.awaits(call) && !answer.as_ref().is_err_and(is_passing) {
            self.take(net, checks, answer);
            self.send(net, image, checks);
        }
    }

    fn awaits(&self, call: Call) -> bool {
        self.call.is_some_and(|(awaited, _)| awaited == call)
    }

    fn plan(&mut self, net: &mut Net, checks: &mut Checks) {
        self.serial = net.unique();
        checks.transactions.begin(self.serial, self.index as i32);
        for &partition in &self.partitions {
            if net.happens(600) {
                self.steps.push_back(Step::AddPartitions(Some(partition)));
                self.steps.extend(vec![Step::Write(partition, None); net.random.usize(..3)]);
            }
        }
        if self.steps.is_empty() || net.happens(500) {
            self.steps.extend([Step::AddPartitions(None), Step::Hold]);
        }
        let place = net.random.usize(1..=self.steps.len());
        match net.random.u8(..20) {
            0 => self.steps.insert(place, Step::StallUntil(net.now_ms + net.random.u64(..2 * TIMEOUT_MS))),
            1 => self.steps.insert(place, Step::Init(FIRST_PRODUCER_ID + self.serial as i64)),
            _ => {}
        }
        self.steps.push_back(Step::End { commit: net.happens(650) });
    }

    fn send(&mut self, net: &mut Net, image: &Image, checks: &mut Checks) {
        self.steps.pop_front_if(|step| matches!(step, Step::StallUntil(at_ms) if *at_ms <= net.now_ms));
        if self.call.is_some_and(|(_, at_ms)| net.now_ms < at_ms + RETRY_MS) {
            return;
        }
        let Some(step) = self.steps.front().cloned() else { return };
        let call = self.call.map_or_else(|| net.unique(), |(call, _)| call);
        let transactional_id = IDS[self.index].to_owned();
        let producer = Some(self.producer);
        let coordinator = coordinator_of(image, image.shard_of_transaction(&transactional_id));
        let (to, message) = match step {
            Step::StallUntil(_) => return,
            Step::Init(spare_producer_id) => {
                let request = InitRequest {
                    transactional_id,
                    timeout_ms: TIMEOUT_MS as i32,
                    current: None,
                    spare_producer_id,
                };
                (coordinator, Message::Init(call, request))
            }
            Step::AddPartitions(partition) => {
                let stored = partition
                    .map(|one| StoredPartition { topic_id: one.topic.to_bytes(), partition: one.index });
                let partitions = Vec::from_iter(stored);
                let groups = Vec::from_iter(partition.is_none().then(|| GROUP.to_owned()));
                let request =
                    EnlistRequest { transactional_id, producer, partitions, groups, only_checks: false };
                (coordinator, Message::AddPartitions(call, request))
            }
            Step::Write(partition, batch) => {
                let batch = batch.unwrap_or_else(|| self.batch(net, partition));
                self.steps[0] = Step::Write(partition, Some(batch.clone()));
                let request = AppendRequest {
                    partition: Some(partition.into()),
                    batch,
                    transaction: Some(self.number),
                    is_new_epoch: !self.keeps_epoch,
                    ..Default::default()
                };
                (leader_of(image, partition), Message::Append(call, request))
            }
            Step::Hold => {
                let topic = LOG_TOPIC.to_owned();
                let partition = self.index as i32;
                let offset = self.serial as i64;
                let offsets = vec![CommittedOffset { topic, partition, offset, ..Default::default() }];
                let commit = Some(Commit::Native(CommitOffsetsRequest {
                    group: GROUP.to_owned(),
                    offsets,
                    ..Default::default()
                }));
                let request =
                    HoldOffsetsRequest { producer_id: self.producer.id, transaction: self.number, commit };
                (coordinator_of(image, image.shard_of_group(GROUP)), Message::Hold(call, request))
            }
            Step::End { commit } => {
                if commit {
                    checks.transactions.may_commit(self.serial);
                }
                let ending = if self.keeps_epoch { Ending::SameEpoch } else { Ending::NewEpoch }.into();
                let request = EndRequest { transactional_id, producer, commit, ending, ..Default::default() };
                (coordinator, Message::End(call, request))
            }
        };
        self.call = Some((call, net.now_ms));
        to.into_iter().for_each(|to| net.send(Address::Transactor(self.index), to, message.clone()));
    }

    /// Each record has the transaction's serial in a header, where the checks find it.
    fn batch(&mut self, net: &mut Net, partition: PartitionId) -> Bytes {
        let place = self.partitions.iter().position(|one| *one == partition).expect("it is one of ours");
        let mut builder = BatchBuilder::with_capacity(0);
        let base_sequence = self.sequences[place];
        builder.set_transactional();
        let header = [anabranch_record::Header { key: self.serial.to_string().into(), value: None }];
        for _ in 0..net.random.u8(1..3) {
            let value = net.unique().to_string();
            let value = Some(value.as_bytes()).filter(|_| !net.happens(300));
            builder.push(net.wall_ms(), Some(&[net.random.u8(..40)]), value, &header);
            self.sequences[place] += 1;
        }
        let id = ProducerId(self.producer.id);
        let epoch = ProducerEpoch(self.producer.epoch as i16);
        builder.finish(Compression::None, Some(ProducerStamp { id, epoch, base_sequence }))
    }

    /// Takes the first step's final answer.
    fn take(&mut self, net: &mut Net, checks: &mut Checks, answer: Result<Outcome>) {
        let step = self.steps.pop_front().expect("a call belongs to a step");
        self.call = None;
        match (step, answer) {
            (step, Ok(Outcome::Identity(producer))) => {
                if let Step::End { commit } = step {
                    checks.transactions.told(self.serial, commit);
                    self.committed += u64::from(commit);
                }
                if std::mem::replace(&mut self.producer, producer) != producer {
                    self.sequences = vec![0; self.partitions.len()];
                }
                self.steps.clear();
            }
            (_, Ok(Outcome::Number(number))) => {
                self.number = number;
                checks.transactions.numbered(self.serial, self.producer.id, number);
            }
            (Step::Hold, Ok(_)) => checks.transactions.held(self.serial),
            (_, Ok(_)) => {}
            (Step::End { commit: false }, Err(_)) => self.restart(net),
            (_, Err(_)) if self.keeps_epoch => self.restart(net),
            (_, Err(_)) => self.steps = [Step::End { commit: false }].into(),
        }
    }
}

/// A log that has failed is replaced by another replica's.
fn is_passing(error: &Error) -> bool {
    error.is_retriable() || error.code() == ErrorCode::StorageFailed
}
