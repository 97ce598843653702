//! The groups of one shard, as a state machine with no I/O, clock or randomness of its own.
//!
//! A handler applies its changes at once and leaves their records in [`Shard::take_records`]. Its answer, and
//! whatever [`Shard::take_notices`] and [`Shard::take_answers`] give, may go out only when every record so far is
//! committed. If one is not, the whole state is dropped and replayed.
//!
//! A group's live members are of one [`GroupType`]. In a consumer group the coordinator assigns (`rebalance`), to
//! native members (`members`) and to KIP-848 members (`heartbeats`). `classic` is the second type. Offsets serve both,
//! and those of open transactions wait in `pending`. So do `lanes`, and the `controls` of an operator. The third type,
//! `share`, has none of those.

mod added_partitions;
mod admin;
mod classic;
mod controls;
mod describe;
mod expiry;
mod group;
mod group_type;
mod heartbeats;
mod invariants;
mod kafka_offsets;
mod lanes;
mod members;
mod mirrors;
mod offsets;
mod pending;
mod rebalance;
mod reset;
mod share;
#[cfg(test)]
pub(crate) mod tests;
mod topics;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anabranch_api::v1::Assignment;
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::{Image, PartitionId};

pub(crate) use self::classic::{Answer, ClassicJoiner};
pub(crate) use self::describe::{Description, QueueRow, by_topic};
use self::expiry::Timer;
use self::group::Group;
use self::group_type::GroupType;
pub(crate) use self::heartbeats::Heartbeat;
pub use self::lanes::{Errand, RuleCheck, Show, Survey};
pub use self::members::Joiner;
pub(crate) use self::reset::ResetPlan;
use crate::batches::Replayed;
use crate::limits::{ConfiguredLimits, check_room_for_id, invalid};
use crate::model::{CallId, Controls, GroupName, MemberId, Settings, StreamId, Time};
use crate::store::{self, Change, Record};

/// Something to tell a member on its stream.
#[derive(Clone, Debug, PartialEq)]
pub enum Notice {
    Assign(Assignment),
    End(Result<()>),
}

/// A shard's groups while its log is being read.
#[derive(Debug, Default)]
pub struct Replay(BTreeMap<GroupName, Group>);

impl Replayed for Replay {
    fn claim() -> Record {
        Record::claim()
    }

    fn apply(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<()> {
        if let Some((name, change)) = store::decode(key, value)? {
            let group = self.0.entry(name.as_str().into()).or_default();
            group.apply(change);
            if group.is_vacant() {
                self.0.remove(name.as_str());
            }
        }
        Ok(())
    }
}

impl Replay {
    /// Gives every member its session timeout to come back, and catches up with what happened to topics.
    pub fn finish(self, id: PartitionId, image: Arc<Image>, settings: Settings, now: Time) -> Shard {
        let cluster = image.cluster_settings();
        let retention_ms = cluster.offsets_retention_ms;
        let limits = ConfiguredLimits::of(&image);
        let context = ShardContext { limits, image, settings, retention_ms, ..ShardContext::default() };
        let mut shard = Shard { id, groups: self.0, context };
        shard.adopt_shown_lanes(now);
        shard.edit_all(now, |edit| edit.resume());
        shard
    }
}

#[derive(Debug)]
pub struct Shard {
    id: PartitionId,
    groups: BTreeMap<GroupName, Group>,
    context: ShardContext,
}

/// What the groups of a shard share.
#[derive(Debug, Default)]
struct ShardContext {
    image: Arc<Image>,
    settings: Settings,
    limits: ConfiguredLimits,
    retention_ms: i64,
    streams: BTreeMap<StreamId, (GroupName, MemberId)>,
    /// By the steady clock.
    timers: BTreeSet<(i64, GroupName, Timer)>,
    records: Vec<Record>,
    /// An answer waits for proof that the shard is still ours, so the next write must not be empty.
    needs_probe: bool,
    /// The streams that are owed an assignment.
    outdated: BTreeSet<StreamId>,
    /// The groups that may await targets.
    awaiting_targets: BTreeSet<GroupName>,
    /// The groups whose steering may be out of date.
    unsteered: BTreeSet<GroupName>,
    errands: Vec<Errand>,
    ended: Vec<(StreamId, Result<()>)>,
    answers: Vec<(CallId, Result<Answer>)>,
}

/// One group while a handler changes it.
struct Edit<'a> {
    name: &'a GroupName,
    group: &'a mut Group,
    context: &'a mut ShardContext,
    now: Time,
}

impl Edit<'_> {
    fn write(&mut self, change: Change) {
        self.group.assert_may_apply(&change);
        self.context.records.push(Record::encode(self.name, &change));
        let is_commit =
            matches!(change, Change::Offset(_, Some(_)) | Change::LaneOffset(..) | Change::LastCommit(..));
        let is_plain_transaction =
            matches!(change, Change::Transaction(..)) && !self.group.steering.withholds_a_topic();
        if !is_commit && !is_plain_transaction && !self.group.is_share() {
            self.steer_soon();
        }
        self.group.apply(change);
    }

    /// Removes a group that has neither members nor offsets.
    fn remove_group(&mut self) {
        for topic in self.group.share.topics().collect::<Vec<_>>() {
            self.forget_share_topic(topic);
        }
        for topic in self.group.layouts.keys().copied().collect::<Vec<_>>() {
            self.write(Change::Layout(topic, None));
        }
        for topic in self.group.own_topics.clone() {
            self.disown(topic);
        }
        self.change_controls(|controls| *controls = Controls::default());
        self.write(Change::Info(None));
    }

    /// Refuses unless the group has no members.
    fn require_empty(&self, to_do: &str) -> Result<()> {
        match self.group.member_count() {
            0 => Ok(()),
            count => {
                let members = if count == 1 { "a member".to_owned() } else { format!("{count} members") };
                let message = format!("group {:?} has {members}; stop its consumers to {to_do}", self.name);
                Err(Error::new(ErrorCode::GroupNotEmpty, message))
            }
        }
    }
}

impl Shard {
    /// Makes the answers so far wait for a write, which fails if this coordinator has been replaced and has yet to
    /// hear. Whatever gives out offsets calls it, since the successor may have acknowledged later ones.
    pub(crate) fn confirm_ownership(&mut self) {
        self.context.needs_probe = true;
    }

    /// The records since the last call. Those of one handler belong in one batch.
    pub fn take_records(&mut self) -> Vec<Record> {
        std::mem::take(&mut self.context.records)
    }

    /// What members have yet to be told. However often an assignment changed, only the latest is here.
    pub fn take_notices(&mut self) -> Vec<(StreamId, Notice)> {
        let outdated = std::mem::take(&mut self.context.outdated);
        let ended = std::mem::take(&mut self.context.ended);
        let assignments = outdated.into_iter().filter_map(|stream| {
            let (name, id) = self.context.streams.get(&stream)?;
            Some((stream, Notice::Assign(self.groups.get(name)?.native_assignment(id, &self.context.image)?)))
        });
        assignments.chain(ended.into_iter().map(|(stream, outcome)| (stream, Notice::End(outcome)))).collect()
    }

    /// The answers to calls that waited. Each call gets one.
    pub(crate) fn take_answers(&mut self) -> Vec<(CallId, Result<Answer>)> {
        std::mem::take(&mut self.context.answers)
    }

    fn group_of_type(&self, name: &str, expected: GroupType) -> Result<&Group> {
        let group =
            self.groups.get(name).filter(|group| group.info.is_some()).ok_or_else(|| unknown_group(name))?;
        if group.group_type() != expected {
            return Err(Error::new(
                ErrorCode::UnknownGroup,
                format!("group {name:?} is not a {expected} group"),
            ));
        }
        Ok(group)
    }

    /// Runs a handler on a group, which need not exist before or after.
    fn edit<T>(&mut self, name: &str, now: Time, handler: impl FnOnce(&mut Edit<'_>) -> T) -> T {
        let name = self.groups.get_key_value(name).map_or_else(|| name.into(), |(name, _)| name.clone());
        let group = self.groups.entry(name.clone()).or_default();
        let mut edit = Edit { name: &name, group, context: &mut self.context, now };
        let outcome = handler(&mut edit);
        if edit.group.is_vacant() {
            edit.set_timer(Timer::Expiry, None);
            edit.set_timer(Timer::Steering, None);
            self.groups.remove(&name);
        }
        outcome
    }

    fn edit_all(&mut self, now: Time, mut handler: impl FnMut(&mut Edit<'_>)) {
        for name in self.groups.keys().cloned().collect::<Vec<_>>() {
            self.edit(&name, now, &mut handler);
        }
    }

    /// Refuses a group that would be one too many.
    fn check_room(&self, name: &str) -> Result<()> {
        let limit = self.context.limits.groups_per_shard;
        if self.groups.contains_key(name) {
            return Ok(());
        }
        if self.groups.len() >= limit {
            return Err(invalid(format!(
                "the shard for group {name:?} holds {limit} groups, which is its share of max.groups; \
                 delete groups that are no longer used"
            )));
        }
        check_room_for_id(&self.context.image, name, self.groups.keys().map(|name| &**name))
    }
}

fn unknown_group(name: &str) -> Error {
    Error::new(ErrorCode::UnknownGroup, format!("group {name:?} does not exist"))
}
