//! A shard in virtual time, with its log and the members' view of it.

mod added_partitions;
mod classic;
mod classic_histories;
mod heartbeats;
mod histories;
mod lanes;
mod members;
mod offsets;
mod pending;
mod racks;
mod share;
mod share_histories;
mod share_state;

use anabranch_api::TopicId;
use anabranch_api::v1::join_group_request::{Acknowledgement, Heartbeat, Join, Leave, Request};
use anabranch_api::v1::{
    CommitOffsetsRequest, CommittedOffset, DescribeGroupResponse, FetchOffsetsRequest, Subscription,
};
use anabranch_cluster::image::{self, Topic};

use super::*;
use crate::model::{Origin, PartitionOffsets};

const GROUP: &str = "g";
const SHARD: PartitionId = PartitionId::new(TopicId([0xFF; 16]), 0);

/// Creates a topic, or grows the one with this name.
pub(crate) fn put_topic(image: &mut Image, name: &str, partitions: usize) -> TopicId {
    image.version += 1;
    let id = image.topic_ids.get(name).copied().unwrap_or(TopicId(u128::from(image.version).to_be_bytes()));
    let leader = Some(anabranch_api::NodeId(1));
    let partition = image::Partition { leader, ..Default::default() };
    let internal = name.starts_with("__");
    let partitions = std::iter::repeat_n(partition, partitions).collect();
    image.topic_ids.insert(name.to_owned(), id);
    image.topics.insert(id, Arc::new(Topic { internal, partitions, ..Topic::new(id, name) }));
    id
}

pub(crate) fn join(member: &str, topics: &[&str]) -> Join {
    let subscription =
        Subscription { topics: topics.iter().map(|&t| t.to_owned()).collect(), pattern: String::new() };
    Join {
        group: GROUP.into(),
        member_id: member.into(),
        subscription: Some(subscription),
        ..Join::default()
    }
}

pub(crate) fn commit(
    member: &str,
    member_epoch: i32,
    topic: &str,
    partition: i32,
    offset: i64,
) -> CommitOffsetsRequest {
    let offsets = vec![CommittedOffset { topic: topic.into(), partition, offset, ..Default::default() }];
    CommitOffsetsRequest { group: GROUP.into(), member_id: member.into(), member_epoch, offsets, sequence: 0 }
}

fn replay<'a>(records: impl IntoIterator<Item = &'a Record>) -> Replay {
    let mut replay = Replay::default();
    records.into_iter().for_each(|record| replay.apply(&record.key, record.value.as_deref()).unwrap());
    replay
}

/// All that is durable, and all that follows from it.
fn durable(groups: &BTreeMap<GroupName, Group>) -> String {
    let one = |g: &Group| {
        let members: Vec<_> = g
            .members
            .iter()
            .map(|(id, m)| (id, &m.profile, &m.subscription, &m.assignment, m.last_commit))
            .collect();
        let subscribers_by_subscription: Vec<_> = g
            .subscribers_by_subscription
            .iter()
            .map(|(key, subscribers)| (key, &subscribers.members))
            .collect();
        let classic = (&g.classic.members, &g.classic.instances, &g.classic.support, g.classic.joined_bytes);
        format!(
            "{:?}",
            (
                &g.info,
                members,
                &g.offsets,
                &g.baselines,
                &g.owners,
                &g.target_owners,
                &g.instances,
                subscribers_by_subscription,
                classic,
                &g.transactions,
                &g.pending,
                &g.share
            )
        )
    };
    groups.values().filter(|group| group.info.is_some()).map(one).collect()
}

struct Rig {
    settings: Settings,
    /// How many calls Kafka's clients have made.
    calls: u64,
    answers: BTreeMap<CallId, Result<Answer>>,
    shard: Shard,
    image: Image,
    now: Time,
    log: Vec<Record>,
    /// Whose each stream is, by its number.
    streams: Vec<String>,
    assignments: BTreeMap<String, Assignment>,
    ends: BTreeMap<String, Result<()>>,
    /// A write is in flight, so records pile up and nobody is told anything.
    is_writing: bool,
}

impl Rig {
    fn new(topics: &[(&str, usize)]) -> Self {
        let mut image = Image::default();
        let now = Time { wall_ms: 1 << 40, ..Time::default() };
        topics.iter().for_each(|(name, partitions)| _ = put_topic(&mut image, name, *partitions));
        let shard = Replay::default().finish(SHARD, Arc::new(image.clone()), Settings::default(), now);
        Self {
            settings: Default::default(),
            calls: Default::default(),
            answers: Default::default(),
            shard,
            image,
            now,
            log: Default::default(),
            streams: Default::default(),
            assignments: Default::default(),
            ends: Default::default(),
            is_writing: false,
        }
    }

    /// Runs a handler, commits its records and delivers its notices.
    fn with<T>(&mut self, handler: impl FnOnce(&mut Shard, Time) -> T) -> T {
        let outcome = handler(&mut self.shard, self.now);
        if self.is_writing {
            self.log.extend(self.shard.take_records());
            return outcome;
        }
        self.shard.prepare_write(self.now);
        self.log.extend(self.shard.take_records());
        for (call_id, answer) in self.shard.take_answers() {
            assert!(self.answers.insert(call_id, answer).is_none(), "a call gets one answer");
        }
        for (stream, notice) in self.shard.take_notices() {
            let member = self.streams[stream.0 as usize].clone();
            match notice {
                Notice::Assign(assignment) => drop(self.assignments.insert(member, assignment)),
                Notice::End(outcome) => drop(self.ends.insert(member, outcome)),
            }
        }
        outcome
    }

    fn finish_writing(&mut self) {
        self.is_writing = false;
        self.with(|_, _| ());
    }

    fn join(&mut self, join: Join) -> Result<()> {
        let stream = StreamId(self.streams.len() as u64);
        self.streams.push(join.member_id.clone());
        let joiner = Joiner::checked(join, "app", "127.0.0.9".into())?;
        self.with(|shard, now| shard.join(stream, joiner, now))
    }

    fn stream(&self, member: &str) -> StreamId {
        StreamId(self.streams.iter().rposition(|id| id == member).unwrap() as u64)
    }

    fn say(&mut self, member: &str, request: Request) {
        let stream = self.stream(member);
        self.with(|shard, now| shard.hear(stream, request, now));
    }

    fn disconnect(&mut self, member: &str) {
        let stream = self.stream(member);
        self.with(|shard, now| shard.disconnect(stream, now));
    }

    fn acknowledge(&mut self, member: &str) {
        self.say(member, Request::Acknowledgement(Acknowledgement { member_epoch: self.epoch(member) }));
    }

    fn beat(&mut self, member: &str, stalled_ms: i64) {
        self.say(member, Request::Heartbeat(Heartbeat { stalled_ms }));
    }

    fn leave(&mut self, member: &str, permanently: bool) {
        self.say(member, Request::Leave(Leave { permanently }));
    }

    /// Lets time pass, waking the shard only when it asks to be.
    fn pass(&mut self, ms: i64) {
        let end_ms = self.now.steady_ms + ms;
        while self.now.steady_ms < end_ms {
            let due = self.shard.next_deadline_ms().filter(|at_ms| *at_ms <= end_ms);
            let step_ms = (due.unwrap_or(end_ms) - self.now.steady_ms).max(0);
            self.now.wall_ms += step_ms;
            self.now.steady_ms += step_ms;
            if due.is_some() {
                self.with(Shard::tick);
            }
        }
    }

    fn publish(&mut self) {
        self.image.version += 1;
        let image = Arc::new(self.image.clone());
        self.with(|shard, now| shard.set_image(image, now));
    }

    fn put_topic(&mut self, name: &str, partitions: usize) {
        put_topic(&mut self.image, name, partitions);
        self.publish();
    }

    fn delete_topic(&mut self, name: &str) {
        if let Some(id) = self.image.topic_ids.remove(name) {
            self.image.topics.remove(&id);
        }
        self.publish();
    }

    fn fail_over(&mut self) {
        self.shard = replay(&self.log).finish(SHARD, Arc::new(self.image.clone()), self.settings, self.now);
        self.with(|_, _| ());
    }

    fn origin(&mut self) -> Origin {
        self.calls += 1;
        Origin {
            principal: String::new(),
            client_id: "app".into(),
            host: "127.0.0.9".into(),
            nonce: uuid::Uuid::from_u128(self.calls.into()),
        }
    }

    /// Replay gives the live state, however much of the log is compacted.
    fn check_replay(&self, rng: &mut fastrand::Rng) {
        let log = &self.log;
        let live = durable(&self.shard.groups);
        assert_eq!(durable(&replay(log).0), live);
        let last: BTreeMap<_, _> =
            log.iter().enumerate().map(|(place, record)| (&record.key, place)).collect();
        for cleaned in [log.len(), rng.usize(..=log.len())] {
            let kept = log
                .iter()
                .enumerate()
                .filter(|(place, r)| *place >= cleaned || last[&r.key] == *place && r.value.is_some());
            assert_eq!(durable(&replay(kept.map(|(_, record)| record)).0), live);
        }
        let mut loaded = replay(log).finish(SHARD, Arc::new(self.image.clone()), self.settings, self.now);
        assert_eq!(loaded.take_records(), [], "a load finds nothing to redo");
    }

    fn epoch(&self, member: &str) -> i32 {
        self.assignments[member].member_epoch
    }

    /// The member's last assignment, such as `t0 t1*`, where a star marks one that was added later.
    fn reads(&self, member: &str) -> String {
        let topics = self.assignments[member].topics.iter();
        let names = topics.flat_map(|t| {
            t.partitions
                .iter()
                .map(|p| format!("{}{}{}", t.topic, p.partition, if p.added_later { "*" } else { "" }))
        });
        names.collect::<Vec<_>>().join(" ")
    }

    fn ended_with(&self, member: &str) -> Option<ErrorCode> {
        Some(self.ends.get(member)?.as_ref().err()?.code())
    }

    /// The outcome of a commit of one offset.
    fn commit(&mut self, request: CommitOffsetsRequest) -> Result<(), ErrorCode> {
        let response = self.with(|shard, now| shard.commit(request, now)).map_err(|error| error.code())?;
        response.refused.first().map_or(Ok(()), |refused| Err(refused.error.as_ref().unwrap().code()))
    }

    fn offsets(&self) -> Vec<i64> {
        let response =
            self.shard.fetch_offsets(&FetchOffsetsRequest { group: GROUP.into(), ..Default::default() });
        response.unwrap().offsets.iter().map(|committed| committed.offset).collect()
    }

    fn describe(&self) -> DescribeGroupResponse {
        let described = self.shard.describe(GROUP, self.now).unwrap();
        let partitions = described.rows.into_iter().map(|row| row.lag).collect();
        DescribeGroupResponse { partitions, ..described.response }
    }

    fn cause(&self) -> String {
        self.describe().last_rebalance.unwrap().cause
    }

    /// Members `a` and `b`, stable on topic `t` with one partition each.
    fn pair(a: Join) -> Self {
        let mut rig = Self::new(&[("t", 2)]);
        rig.join(a).unwrap();
        rig.join(join("b", &["t"])).unwrap();
        rig.acknowledge("a");
        rig
    }
}
