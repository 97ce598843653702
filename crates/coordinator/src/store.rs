//! The records of `__consumer_offsets`: every durable change to a group, and its bytes.

use std::collections::BTreeMap;

use anabranch_api::internal::group_key::Kind as Key;
use anabranch_api::internal::group_value::Kind as Value;
use anabranch_api::internal::{
    GroupKey, GroupValue, StoredAssignment, StoredChunkKey, StoredClassicMember, StoredCompletedRequest,
    StoredControls, StoredGroup, StoredGroupTransaction, StoredLane, StoredLastCommit, StoredLayout,
    StoredMember, StoredOffset, StoredOwnership, StoredPendingOffset, StoredRestart, StoredShareState,
    StoredTopicAssignment,
};
use anabranch_api::{Error, ErrorCode, Result, TopicId};
use anabranch_cluster::{LaneId, PartitionId};
use anabranch_record::{Lanes, ProducerId, TransactionNumber};
use bytes::Bytes;
use prost::Message;

use crate::model::{Controls, GroupTransaction, MemberAssignment, MemberEpoch, MemberId, Ownership, Restart};

/// The newest format that this build reads. It adds the records of lanes, controls, mirrors and share groups, which wait
/// for cluster version 2.
const FORMAT: u32 = 2;
/// The format of every other record.
const FIRST_FORMAT: u32 = 1;

/// Replaces one thing in a group, whole. `None` removes it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Change {
    Info(Option<StoredGroup>),
    Member(MemberId, Option<StoredMember>),
    Assignment(MemberId, Option<MemberAssignment>),
    LastCommit(MemberId, Option<StoredLastCommit>),
    Offset(PartitionId, Option<StoredOffset>),
    Baseline(TopicId, Option<i32>),
    CompletedRequest(String, Option<StoredCompletedRequest>),
    ClassicMember(MemberId, Option<StoredClassicMember>),
    Transaction(ProducerId, Option<GroupTransaction>),
    Layout(TopicId, Option<StoredLayout>),
    LaneOffset(TopicId, LaneId, Option<StoredOffset>),
    Controls(Option<Controls>),
    OwnTopic(TopicId, bool),
    Share(ShareChange),
}

/// As [`Change`], for what only a share group has.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum ShareChange {
    Member(MemberId, Option<StoredMember>),
    Assignment(MemberId, Option<MemberAssignment>),
    Baseline(TopicId, Option<i32>),
    State(PartitionId, Option<StoredShareState>),
    Chunk(PartitionId, i64, Option<Bytes>),
}

impl Change {
    fn format(&self) -> u32 {
        match self {
            Self::Layout(..) | Self::LaneOffset(..) | Self::Controls(_) | Self::OwnTopic(..) => FORMAT,
            Self::Info(Some(StoredGroup { share: true, .. })) | Self::Share(_) => FORMAT,
            _ => FIRST_FORMAT,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub(crate) key: Vec<u8>,
    pub(crate) value: Option<Vec<u8>>,
}

impl Record {
    pub(crate) fn claim() -> Self {
        let key = GroupKey { group: String::new(), kind: Some(Key::Claim(true)) }.encode_to_vec();
        Self { key, value: Some(GroupValue { format: FIRST_FORMAT, kind: None }.encode_to_vec()) }
    }

    /// Changes nothing, since no request with an empty id is remembered. That it commits shows that the shard is still ours.
    pub(crate) fn probe() -> Self {
        Self::encode("", &Change::CompletedRequest(String::new(), None))
    }

    pub(crate) fn encode(group: &str, change: &Change) -> Self {
        let (key, value) = match change {
            Change::Info(info) => (Key::Info(true), info.clone().map(Value::Info)),
            Change::Member(id, member) => (Key::Member(id.to_string()), member.clone().map(Value::Member)),
            Change::Assignment(id, assignment) => (
                Key::Assignment(id.to_string()),
                assignment.as_ref().map(encode_assignment).map(Value::Assignment),
            ),
            Change::LastCommit(id, last) => (Key::LastCommit(id.to_string()), last.map(Value::LastCommit)),
            Change::Offset(partition, offset) => {
                (Key::Offset((*partition).into()), offset.clone().map(Value::Offset))
            }
            Change::Transaction(producer, transaction) => (
                Key::Transaction(producer.0),
                transaction.as_ref().map(encode_transaction).map(Value::Transaction),
            ),
            Change::Baseline(topic, count) => (Key::Baseline(topic.to_bytes()), count.map(Value::Baseline)),
            Change::CompletedRequest(id, completed) => {
                (Key::CompletedRequest(id.clone()), completed.clone().map(Value::CompletedRequest))
            }
            Change::ClassicMember(id, member) => {
                (Key::ClassicMember(id.to_string()), member.clone().map(Value::ClassicMember))
            }
            Change::Layout(topic, layout) => (Key::Layout(topic.to_bytes()), layout.map(Value::Layout)),
            Change::LaneOffset(topic, lane, offset) => {
                (Key::LaneOffset(encode_lane(*topic, *lane)), offset.clone().map(Value::LaneOffset))
            }
            Change::Controls(controls) => {
                (Key::Controls(true), controls.as_ref().map(encode_controls).map(Value::Controls))
            }
            Change::OwnTopic(topic, is_own) => {
                (Key::OwnTopic(topic.to_bytes()), is_own.then_some(Value::OwnTopic(true)))
            }
            Change::Share(change) => encode_share(change),
        };
        let format = change.format();
        Self {
            key: GroupKey { group: group.to_owned(), kind: Some(key) }.encode_to_vec(),
            value: value.map(|value| GroupValue { format, kind: Some(value) }.encode_to_vec()),
        }
    }

    pub(crate) fn size(&self) -> usize {
        self.key.len() + self.value.as_ref().map_or(0, Vec::len)
    }
}

/// The group that a record is about and the change to it, or `None` for a claim.
pub(crate) fn decode(key: &[u8], value: Option<&[u8]>) -> Result<Option<(String, Change)>> {
    let value = value.map(GroupValue::decode).transpose().map_err(unreadable)?;
    if let Some(GroupValue { format, .. }) = value.as_ref().filter(|value| value.format > FORMAT) {
        let message = format!(
            "a group's record has format {format}, and this build reads up to format {FORMAT}; \
             upgrade the coordinator"
        );
        return Err(Error::new(ErrorCode::Unsupported, message));
    }
    let GroupKey { group, kind } = GroupKey::decode(key).map_err(unreadable)?;
    let key = kind.ok_or_else(|| unreadable("its key is of no kind that this build knows"))?;
    macro_rules! value {
        ($kind:ident) => {
            match value.map(|value| value.kind) {
                None => None,
                Some(Some(Value::$kind(value))) => Some(value),
                Some(_) => return Err(unreadable("its value does not go with its key")),
            }
        };
    }
    let change = match key {
        Key::Claim(_) => return Ok(None),
        Key::Info(_) => Change::Info(value!(Info)),
        Key::Member(id) => Change::Member(id.into(), value!(Member)),
        Key::Assignment(id) => {
            Change::Assignment(id.into(), value!(Assignment).map(decode_assignment).transpose()?)
        }
        Key::LastCommit(id) => Change::LastCommit(id.into(), value!(LastCommit)),
        Key::Offset(partition) => Change::Offset((&partition).try_into()?, value!(Offset)),
        Key::Transaction(producer) => Change::Transaction(
            ProducerId(producer),
            value!(Transaction).map(decode_transaction).transpose()?,
        ),
        Key::Baseline(topic) => Change::Baseline(TopicId::try_from(&topic)?, value!(Baseline)),
        Key::CompletedRequest(id) => Change::CompletedRequest(id, value!(CompletedRequest)),
        Key::ClassicMember(id) => Change::ClassicMember(id.into(), value!(ClassicMember)),
        Key::Layout(topic) => Change::Layout(TopicId::try_from(&topic)?, value!(Layout)),
        Key::LaneOffset(lane) => {
            Change::LaneOffset(TopicId::try_from(&lane.topic_id)?, decode_lane(&lane)?, value!(LaneOffset))
        }
        Key::Controls(_) => Change::Controls(value!(Controls).map(decode_controls).transpose()?),
        Key::OwnTopic(topic) => Change::OwnTopic(TopicId::try_from(&topic)?, value!(OwnTopic).is_some()),
        Key::ShareMember(id) => Change::Share(ShareChange::Member(id.into(), value!(ShareMember))),
        Key::ShareAssignment(id) => {
            let assignment = value!(ShareAssignment).map(decode_assignment).transpose()?;
            Change::Share(ShareChange::Assignment(id.into(), assignment))
        }
        Key::ShareBaseline(topic) => {
            Change::Share(ShareChange::Baseline(TopicId::try_from(&topic)?, value!(ShareBaseline)))
        }
        Key::ShareState(partition) => {
            Change::Share(ShareChange::State((&partition).try_into()?, value!(ShareState)))
        }
        Key::ShareChunk(StoredChunkKey { partition, index }) => {
            let partition = (&partition.unwrap_or_default()).try_into()?;
            Change::Share(ShareChange::Chunk(partition, index, value!(ShareChunk)))
        }
    };
    Ok(Some((group, change)))
}

pub(crate) fn unreadable(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::Internal, format!("cannot read a stored record: {why}"))
}

fn encode_share(change: &ShareChange) -> (Key, Option<Value>) {
    match change {
        ShareChange::Member(id, member) => {
            (Key::ShareMember(id.to_string()), member.clone().map(Value::ShareMember))
        }
        ShareChange::Assignment(id, assignment) => (
            Key::ShareAssignment(id.to_string()),
            assignment.as_ref().map(encode_assignment).map(Value::ShareAssignment),
        ),
        ShareChange::Baseline(topic, count) => {
            (Key::ShareBaseline(topic.to_bytes()), count.map(Value::ShareBaseline))
        }
        ShareChange::State(partition, state) => {
            (Key::ShareState((*partition).into()), state.clone().map(Value::ShareState))
        }
        ShareChange::Chunk(partition, index, chunk) => {
            let key = StoredChunkKey { partition: Some((*partition).into()), index: *index };
            (Key::ShareChunk(key), chunk.clone().map(Value::ShareChunk))
        }
    }
}

fn encode_lane(topic: TopicId, LaneId { partition, width, slice }: LaneId) -> StoredLane {
    StoredLane { topic_id: topic.to_bytes(), partition, width: width.count() as i32, lane: slice.into() }
}

fn decode_lane(stored: &StoredLane) -> Result<LaneId> {
    let (width, slice) = Lanes::new(stored.width)
        .zip(u8::try_from(stored.lane).ok())
        .ok_or_else(|| unreadable("it names no lane"))?;
    Ok(LaneId { partition: stored.partition, width, slice })
}

fn encode_controls(controls: &Controls) -> StoredControls {
    let restarts = controls.restarts.iter().map(|(partition, restart)| StoredRestart {
        partition: Some((*partition).into()),
        released: restart.is_released,
        keeps_progress: restart.keeps_progress,
    });
    StoredControls { paused: controls.is_paused, restarts: restarts.collect() }
}

fn decode_controls(stored: StoredControls) -> Result<Controls> {
    let restarts =
        stored.restarts.into_iter().map(|StoredRestart { partition, released, keeps_progress }| {
            Ok((
                (&partition.unwrap_or_default()).try_into()?,
                Restart { is_released: released, keeps_progress },
            ))
        });
    Ok(Controls { is_paused: stored.paused, restarts: restarts.collect::<Result<_>>()? })
}

fn encode_transaction(transaction: &GroupTransaction) -> StoredGroupTransaction {
    let GroupTransaction { number, end_time_ms, sequence, .. } = *transaction;
    let offsets = transaction.offsets.iter().map(|(partition, (offset, order))| StoredPendingOffset {
        partition: Some((*partition).into()),
        offset: Some(offset.clone()),
        order: *order,
    });
    StoredGroupTransaction { number: number.0, end_time_ms, sequence, offsets: offsets.collect() }
}

fn decode_transaction(stored: StoredGroupTransaction) -> Result<GroupTransaction> {
    let StoredGroupTransaction { number, end_time_ms, sequence, offsets } = stored;
    let offsets = offsets.into_iter().map(|StoredPendingOffset { partition, offset, order }| {
        Ok(((&partition.unwrap_or_default()).try_into()?, (offset.unwrap_or_default(), order)))
    });
    let offsets = offsets.collect::<Result<_>>()?;
    Ok(GroupTransaction { number: TransactionNumber(number), end_time_ms, sequence, offsets })
}

fn encode_assignment(assignment: &MemberAssignment) -> StoredAssignment {
    let mut topics = BTreeMap::<TopicId, StoredTopicAssignment>::new();
    for partition in &assignment.target {
        topics.entry(partition.topic).or_default().target.push(partition.index);
    }
    for (partition, ownership) in &assignment.owned {
        topics.entry(partition.topic).or_default().owned.push(StoredOwnership {
            partition: partition.index,
            assigned_epoch: ownership.assigned.0,
            revoked_epoch: ownership.revoked.map(|epoch| epoch.0),
        });
    }
    let topics =
        topics.into_iter().map(|(id, topic)| StoredTopicAssignment { topic_id: id.to_bytes(), ..topic });
    StoredAssignment { member_epoch: assignment.epoch.0, topics: topics.collect() }
}

fn decode_assignment(stored: StoredAssignment) -> Result<MemberAssignment> {
    let mut assignment =
        MemberAssignment { epoch: MemberEpoch(stored.member_epoch), ..MemberAssignment::default() };
    for StoredTopicAssignment { topic_id, target, owned } in stored.topics {
        let topic = TopicId::try_from(&topic_id)?;
        assignment.target.extend(target.into_iter().map(|index| PartitionId { topic, index }));
        assignment.owned.extend(owned.into_iter().map(|ownership| {
            let assigned = MemberEpoch(ownership.assigned_epoch);
            let revoked = ownership.revoked_epoch.map(MemberEpoch);
            (PartitionId { topic, index: ownership.partition }, Ownership { assigned, revoked })
        }));
    }
    Ok(assignment)
}

#[cfg(test)]
mod tests;
