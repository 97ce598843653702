//! The groups of one shard, as a state machine with no I/O, clock or randomness of its own.
//!
//! A handler applies its changes at once and leaves their records in [`Shard::take_records`]. Its answer, and
//! whatever [`Shard::take_notices`] gives, may go out only when every record so far is committed. If one is
//! not, the whole state is dropped and replayed.

mod admin;
mod describe;
mod expiry;
mod group;
mod members;
mod offsets;
mod rebalance;
#[cfg(test)]
pub(crate) mod tests;
mod topics;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anabranch_api::v1::Assignment;
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_service::Image;

pub(crate) use self::admin::{Extent, ResetPlan};
use self::group::Group;
pub(crate) use self::members::Joiner;
use crate::limits::{MAX_GROUPS_PER_SHARD, invalid};
use crate::model::{GroupName, MemberId, StreamId, Time};
use crate::store::{self, Change, Record};

/// Something to tell a member on its stream.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Notice {
    Assign(Assignment),
    End(Result<()>),
}

/// A shard's groups while its log is being read.
#[derive(Debug, Default)]
pub(crate) struct Replay(BTreeMap<GroupName, Group>);

impl Replay {
    pub(crate) fn apply(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<()> {
        if let Some((name, change)) = store::decode(key, value)? {
            let group = self.0.entry(name.as_str().into()).or_default();
            group.apply(change);
            if group.is_vacant() {
                self.0.remove(name.as_str());
            }
        }
        Ok(())
    }

    /// Gives every member its session timeout to come back, and catches up with what happened to topics.
    pub(crate) fn finish(self, image: Arc<Image>, now: Time) -> Shard {
        let retention_ms = image.cluster_settings().offsets_retention_ms;
        let world = World { image, retention_ms, ..World::default() };
        let mut shard = Shard { groups: self.0, world };
        shard.edit_all(now, |edit| edit.resume());
        shard
    }
}

#[derive(Debug)]
pub(crate) struct Shard {
    groups: BTreeMap<GroupName, Group>,
    world: World,
}

/// What the groups of a shard share.
#[derive(Debug, Default)]
struct World {
    image: Arc<Image>,
    retention_ms: i64,
    streams: BTreeMap<StreamId, (GroupName, MemberId)>,
    /// By the steady clock. A timer with no member is for the group's expiry.
    timers: BTreeSet<(i64, GroupName, Option<MemberId>)>,
    records: Vec<Record>,
    /// The streams that are owed an assignment.
    outdated: BTreeSet<StreamId>,
    ended: Vec<(StreamId, Result<()>)>,
}

/// One group, in the hands of a handler.
struct Edit<'a> {
    name: &'a GroupName,
    group: &'a mut Group,
    world: &'a mut World,
    now: Time,
}

impl Edit<'_> {
    fn write(&mut self, change: Change) {
        self.world.records.push(Record::encode(self.name, &change));
        self.group.apply(change);
    }

    /// Refuses unless the group has no members.
    fn require_empty(&self, to_do: &str) -> Result<()> {
        match self.group.members.len() {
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
    /// The records since the last call. Those of one handler belong in one batch.
    pub(crate) fn take_records(&mut self) -> Vec<Record> {
        std::mem::take(&mut self.world.records)
    }

    /// What members have yet to be told. However often an assignment changed, only the latest is here.
    pub(crate) fn take_notices(&mut self) -> Vec<(StreamId, Notice)> {
        let (outdated, ended) =
            (std::mem::take(&mut self.world.outdated), std::mem::take(&mut self.world.ended));
        let assignments = outdated.into_iter().filter_map(|stream| {
            let (name, id) = self.world.streams.get(&stream)?;
            Some((stream, Notice::Assign(self.groups.get(name)?.assignment(id, &self.world.image)?)))
        });
        assignments.chain(ended.into_iter().map(|(stream, outcome)| (stream, Notice::End(outcome)))).collect()
    }

    /// Runs a handler on a group, which need not exist before or after.
    fn edit<T>(&mut self, name: &str, now: Time, handler: impl FnOnce(&mut Edit<'_>) -> T) -> T {
        let name = self.groups.get_key_value(name).map_or_else(|| name.into(), |(name, _)| name.clone());
        let group = self.groups.entry(name.clone()).or_default();
        let mut edit = Edit { name: &name, group, world: &mut self.world, now };
        let outcome = handler(&mut edit);
        if edit.group.is_vacant() {
            edit.set_group_timer(None);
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
        if self.groups.len() >= MAX_GROUPS_PER_SHARD && !self.groups.contains_key(name) {
            return Err(invalid(format!(
                "the shard for group {name:?} holds {MAX_GROUPS_PER_SHARD} groups, which is the most; \
                 delete groups that are no longer used"
            )));
        }
        Ok(())
    }
}

fn unknown_group(name: &str) -> Error {
    Error::new(ErrorCode::UnknownGroup, format!("group {name:?} does not exist"))
}
