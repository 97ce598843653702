//! Virtual time, and a network that loses, delays and repeats calls, and breaks streams.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anabranch_api::Result;
use anabranch_api::internal::mirror_edit::Edit;
use anabranch_api::internal::{
    AppendRequest, ConfirmLeadershipRequest, ConfirmLeadershipResponse, CutRequest, EditBucketRequest,
    EndRequest, EnlistRequest, HeartbeatRequest, HeartbeatResponse, HoldOffsetsRequest, InitRequest,
    Inspected, Inspection, LoadShareStateRequest, LoadShareStateResponse, ProducerIdentity, ProposeRequest,
    ReadRequest, ReadResponse, RegisterRequest, RegisterResponse, ReplicateRequest, ReplicateResponse,
    SettleOffsetsRequest, ShareHeartbeatRequest, ShowLanesRequest, WriteMarkersRequest,
    WriteShareStateRequest,
};
use anabranch_api::v1::CommitOffsetsRequest;
use anabranch_api::v1::join_group_request::Request;
use anabranch_broker::Want;
use anabranch_cluster::{Image, PartitionId};
use anabranch_coordinator::machine::Notice;
use anabranch_record::Offset;
use anabranch_server::clock::Moment;
use fastrand::Rng;

use crate::bucket;
use crate::cases::Case;
use crate::clock::{EPOCH_MS, MachineClock};
use crate::mirror::Told;
use crate::queue::{ShareFetch, ShareFetched};
use crate::reader::{Fetch, Fetched};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Address {
    Metadata,
    Broker(usize),
    Coordinator(usize),
    Producer(usize),
    Reader(usize),
    Member(usize),
    Transactor(usize),
    /// A mirror's source, and the clients of the copy.
    Mirror,
    Bucket,
    /// A member of the share group.
    Worker(usize),
    DeadLetterTopic,
}

/// Its messages arrive in order, until one is lost. Then no more do.
pub(crate) type Stream = usize;
/// Matches an answer to its call.
pub(crate) type Call = u64;

#[derive(Clone, Debug)]
pub(crate) enum Message {
    Tick,
    Sync,
    Register(Call, RegisterRequest),
    Registered(Call, Result<RegisterResponse>),
    /// With the moment at which it was sent.
    Heartbeat(Moment, HeartbeatRequest),
    /// The answer to a heartbeat of the session with this epoch.
    Heard(u64, Moment, HeartbeatResponse),
    /// With the time at which it was sent.
    Confirm(i64, ConfirmLeadershipRequest),
    /// The answer to that, in the session with this epoch.
    Confirmed(u64, i64, ConfirmLeadershipResponse),
    /// The session with this epoch has ended.
    Fenced(u64),
    Propose(ProposeRequest),
    Watch(Stream),
    Image(Stream, Arc<Image>),
    Replicate(Stream, ReplicateRequest),
    Ship(Stream, ReplicateResponse),
    Append(Call, AppendRequest),
    Appended(Call, Result<Offset>),
    Read(Call, ReadRequest),
    Batches(Call, Result<ReadResponse>),
    Inspect(Call, Inspection),
    /// With the partition that was inspected.
    Inspected(Call, i32, Result<Inspected>),
    Show(Call, ShowLanesRequest),
    Shown(Call, Result<()>),
    Fetch(Call, Fetch),
    Fetched(Call, Result<Fetched>),
    Ask(Call, Want),
    Told(Call, Told),
    EditMirror(Edit),
    ToBucket(Call, bucket::Request),
    EditBucket(Call, EditBucketRequest),
    Cut(Call, CutRequest),
    /// The answer to any of the last three.
    Replied(Call, Result<bucket::Reply>),
    Say(Stream, Request),
    Notice(Stream, Notice),
    /// With the assigned epoch of each partition in it.
    Commit(CommitOffsetsRequest, Vec<i32>),
    Init(Call, InitRequest),
    AddPartitions(Call, EnlistRequest),
    End(Call, EndRequest),
    Hold(Call, HoldOffsetsRequest),
    Mark(Call, WriteMarkersRequest),
    CompleteOffsets(Call, SettleOffsetsRequest),
    LoadShareState(Call, LoadShareStateRequest),
    WriteShareState(Call, WriteShareStateRequest),
    DeadLetters(Call, PartitionId, Vec<i64>),
    /// The answer to any of the last nine.
    Done(Call, Result<Outcome>),
    ShareHeartbeat(ShareHeartbeatRequest),
    ShareFetch(Call, ShareFetch),
    ShareFetched(Call, ShareFetched),
}

#[derive(Clone, Debug)]
pub(crate) enum Outcome {
    Nothing,
    Identity(ProducerIdentity),
    Number(i32),
    ShareState(Box<LoadShareStateResponse>),
}

pub(crate) fn leader_of(image: &Image, partition: PartitionId) -> Option<Address> {
    let leader = image.topics[&partition.topic].partitions[partition.index as usize].leader?;
    Some(Address::Broker(leader.0 as usize))
}

pub(crate) fn coordinator_of(image: &Image, shard: Result<PartitionId>) -> Option<Address> {
    Some(Address::Coordinator(image.coordinator_of(shard.ok()?).ok()?.0.0 as usize))
}

#[derive(Debug)]
pub(crate) struct Event {
    pub(crate) from: Address,
    pub(crate) to: Address,
    pub(crate) message: Message,
}

/// How badly the network behaves. Shares are in thousandths.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Weather {
    pub(crate) lost: u32,
    pub(crate) repeated: u32,
    pub(crate) delayed: u32,
}

#[derive(Debug)]
struct Pipe {
    ends: [Address; 2],
    /// When the last message to each end arrives.
    arrives_ms: [u64; 2],
    broken: bool,
}

#[derive(Debug)]
pub(crate) struct Net {
    pub(crate) now_ms: u64,
    /// A clock that is always right.
    pub(crate) clock: MachineClock,
    pub(crate) reached: BTreeSet<Case>,
    pub(crate) random: Rng,
    pub(crate) weather: Weather,
    /// From whom nothing gets to whom.
    pub(crate) cuts: BTreeSet<(Address, Address)>,
    /// Nodes that are stopped until the time given.
    pub(crate) paused: BTreeMap<Address, u64>,
    pub(crate) trace: bool,
    /// Brokers and readers are spread over three racks.
    pub(crate) has_racks: bool,
    /// Some records are delayed, for the share group.
    pub(crate) has_queue: bool,
    /// How many messages the replication streams have carried.
    pub(crate) replication_messages: u64,
    events: BTreeMap<(u64, u64), Event>,
    pipes: Vec<Pipe>,
    count: u64,
}

impl Net {
    pub(crate) fn new(seed: u64, trace: bool) -> Self {
        let random = Rng::with_seed(seed);
        Self {
            now_ms: 0,
            clock: MachineClock::default(),
            reached: BTreeSet::new(),
            random,
            weather: Default::default(),
            cuts: Default::default(),
            paused: Default::default(),
            trace,
            has_racks: false,
            has_queue: false,
            replication_messages: 0,
            events: Default::default(),
            pipes: Default::default(),
            count: 0,
        }
    }

    /// Of the broker or reader with this number.
    pub(crate) fn rack(&self, number: usize) -> &'static str {
        if self.has_racks { ["a", "b", "c"][number % 3] } else { "" }
    }

    pub(crate) fn wall_ms(&self) -> i64 {
        EPOCH_MS + self.now_ms as i64
    }

    pub(crate) fn note(&self, what: std::fmt::Arguments<'_>) {
        if self.trace {
            println!("{:>7} ms  {what}", self.now_ms);
        }
    }

    pub(crate) fn reach(&mut self, case: Case) {
        if self.reached.insert(case) {
            self.note(format_args!("REACHED {case:?}"));
        }
    }

    fn advance_to(&mut self, now_ms: u64) {
        self.now_ms = now_ms;
        self.clock.advance_all_to(now_ms);
    }

    /// A number that has not been given before.
    pub(crate) fn unique(&mut self) -> u64 {
        self.count += 1;
        self.count
    }

    pub(crate) fn happens(&mut self, thousandths: u32) -> bool {
        self.random.u32(..1000) < thousandths
    }

    fn put(&mut self, at_ms: u64, event: Event) {
        let order = self.unique();
        self.events.insert((at_ms, order), event);
    }

    /// The next event, if it comes by `until_ms`. What is meant for a paused node waits, in order.
    pub(crate) fn next(&mut self, until_ms: u64) -> Option<Event> {
        loop {
            let Some(first) = self.events.first_entry().filter(|first| first.key().0 <= until_ms) else {
                self.advance_to(until_ms);
                return None;
            };
            let ((at_ms, order), event) = first.remove_entry();
            self.advance_to(at_ms);
            match self.paused.get(&event.to) {
                Some(&resume_ms) if resume_ms > at_ms => drop(self.events.insert((resume_ms, order), event)),
                _ => return Some(event),
            }
        }
    }

    pub(crate) fn remind(&mut self, node: Address, after_ms: u64, message: Message) {
        self.put(self.now_ms + after_ms, Event { from: node, to: node, message });
    }

    fn delay_ms(&mut self) -> u64 {
        if self.happens(self.weather.delayed) { self.random.u64(..5000) } else { self.random.u64(..8) }
    }

    /// Sends a call or its answer.
    pub(crate) fn send(&mut self, from: Address, to: Address, message: Message) {
        if self.cuts.contains(&(from, to)) || self.happens(self.weather.lost) {
            return;
        }
        // Nobody sends a load again, and a copy would take the state from a later one.
        if self.happens(self.weather.repeated) && !matches!(message, Message::LoadShareState(..)) {
            let at_ms = self.now_ms + self.random.u64(..8000);
            self.put(at_ms, Event { from, to, message: message.clone() });
        }
        let at_ms = self.now_ms + self.delay_ms();
        self.put(at_ms, Event { from, to, message });
    }

    pub(crate) fn open(&mut self, from: Address, to: Address) -> Stream {
        self.pipes.push(Pipe { ends: [from, to], arrives_ms: [0; 2], broken: false });
        self.pipes.len() - 1
    }

    pub(crate) fn write(&mut self, stream: Stream, from: Address, message: Message) {
        let lost = self.happens(self.weather.lost / 4);
        let at_ms = self.now_ms + self.delay_ms();
        self.replication_messages += u64::from(matches!(message, Message::Replicate(..) | Message::Ship(..)));
        let pipe = &mut self.pipes[stream];
        let end = usize::from(pipe.ends[0] == from);
        let to = pipe.ends[end];
        pipe.broken |= lost || self.cuts.contains(&(from, to));
        pipe.arrives_ms[end] = pipe.arrives_ms[end].max(at_ms);
        if !pipe.broken {
            let at_ms = pipe.arrives_ms[end];
            self.put(at_ms, Event { from, to, message });
        }
    }

    /// Holds up what is written to a stream from now on.
    pub(crate) fn stall(&mut self, stream: Stream, until_ms: u64) {
        self.pipes[stream].arrives_ms.iter_mut().for_each(|at_ms| *at_ms = until_ms.max(*at_ms));
    }

    pub(crate) fn close(&mut self, stream: Stream) {
        self.pipes[stream].broken = true;
    }

    pub(crate) fn close_all_of(&mut self, node: Address) {
        self.pipes.iter_mut().for_each(|pipe| pipe.broken |= pipe.ends.contains(&node));
    }

    /// Whether one end finds out now that a stream is broken. Each end takes its own time.
    pub(crate) fn notices_break(&mut self, stream: Stream) -> bool {
        self.pipes[stream].broken && self.random.bool()
    }
}
