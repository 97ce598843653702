//! Decides whether a caller may use a partition, and whether this broker is the one to ask. Produce, fetch and the
//! lookups of offsets all ask here.

use std::sync::Arc;

use anabranch_api::{Error, ErrorCode, NodeId, TopicId};
use anabranch_cluster::image::Topic;
use anabranch_cluster::security::{Operation, Resource};
use anabranch_cluster::{Caller, Image, PartitionId};
use anabranch_record::LeaderEpoch;
use anabranch_server::audit::AuditTrail;

use crate::Gateway;
use crate::ops::{may_describe, refusal_without_name};

/// A topic as a request names it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum TopicRef {
    Name(Arc<str>),
    Id(TopicId),
}

/// A partition as a request names it.
#[derive(Clone, Debug)]
pub struct PartitionRef {
    pub topic: TopicRef,
    pub index: i32,
    /// The leader epoch that the client knows of, if it says (KIP-320).
    pub current_leader_epoch: Option<LeaderEpoch>,
}

/// Who tells a client that it has come to the wrong broker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LeaderCheck {
    /// The gateway, from the metadata. Kafka's clients need the precise [`Rejection`].
    Metadata,
    /// The partition, in an error that explains. Until then an unknown topic is no final answer.
    Partition,
}

/// Why a request for a partition went no further than the gateway. The names are Kafka's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rejection {
    TopicAuthorizationFailed,
    UnknownTopicId,
    UnknownTopicOrPartition,
    NotLeaderOrFollower,
    FencedLeaderEpoch,
    UnknownLeaderEpoch,
}

#[derive(Clone, Debug)]
pub enum PartitionError {
    Rejected(Rejection),
    /// The partition's own answer.
    Failed(Error),
}

/// Checks one caller's request against one version of the metadata.
pub(crate) struct PartitionCheck<'a> {
    pub(crate) image: Arc<Image>,
    caller: &'a Caller,
    operation: Operation,
    leader_check: LeaderCheck,
    broker: NodeId,
    audit_trail: Arc<AuditTrail>,
}

impl<'a> PartitionCheck<'a> {
    pub(crate) fn new(
        gateway: &Gateway,
        caller: &'a Caller,
        operation: Operation,
        leader_check: LeaderCheck,
    ) -> Self {
        let audit_trail = gateway.admission.audit_trail.clone();
        Self {
            image: gateway.image(),
            caller,
            operation,
            leader_check,
            broker: gateway.broker_id(),
            audit_trail,
        }
    }

    /// Both checks.
    pub(crate) fn partition(&self, partition: &PartitionRef) -> Result<PartitionId, Rejection> {
        let id = PartitionId::new(self.topic(&partition.topic)?, partition.index);
        self.leader(id, partition.current_leader_epoch).map(|()| id)
    }

    /// The topic's id, if the caller has the right. One that lacks it is not told whether a name exists.
    pub(crate) fn topic(&self, topic: &TopicRef) -> Result<TopicId, Rejection> {
        match topic {
            TopicRef::Id(id) if self.leader_check == LeaderCheck::Partition && self.caller.is_unchecked() => {
                Ok(*id)
            }
            // A topic that the image lacks has no name to check, so it is not served.
            TopicRef::Id(id) => self.authorize(&self.with_id(*id)?.name).map(|()| *id),
            TopicRef::Name(name) => {
                self.authorize(name)?;
                self.image.topic_ids.get(&**name).copied().ok_or(Rejection::UnknownTopicOrPartition)
            }
        }
    }

    fn authorize(&self, topic: &str) -> Result<(), Rejection> {
        let authorized =
            self.audit_trail.authorize(&self.image, self.caller, self.operation, Resource::Topic(topic));
        authorized.or(Err(Rejection::TopicAuthorizationFailed))
    }

    fn with_id(&self, id: TopicId) -> Result<&Topic, Rejection> {
        self.image.topics.get(&id).map(|topic| &**topic).ok_or(Rejection::UnknownTopicId)
    }

    /// Whether this broker leads the partition, in the epoch that the client knows of.
    pub(crate) fn leader(&self, id: PartitionId, known_epoch: Option<LeaderEpoch>) -> Result<(), Rejection> {
        if self.leader_check == LeaderCheck::Partition {
            return Ok(());
        }
        let topic = self.with_id(id.topic)?;
        let changes_records = matches!(self.operation, Operation::Write | Operation::Delete);
        if changes_records && topic.shown_lane(id.index).is_some() {
            // One that is shown the lane is told why it takes no writes.
            let is_shown = self.operation == Operation::Write && self.refuse_write_to_lane(id).is_err();
            return if is_shown { Ok(()) } else { Err(Rejection::UnknownTopicOrPartition) };
        }
        let located = self.image.locate(topic, id.index);
        let partition = located.map_err(|_| Rejection::UnknownTopicOrPartition)?.state;
        if !partition.replicas.contains(&self.broker) {
            return Err(Rejection::NotLeaderOrFollower);
        }
        match known_epoch {
            Some(known) if known.0 < partition.leader_epoch => Err(Rejection::FencedLeaderEpoch),
            Some(known) if known.0 > partition.leader_epoch => Err(Rejection::UnknownLeaderEpoch),
            _ if partition.leader != Some(self.broker) => Err(Rejection::NotLeaderOrFollower),
            _ => Ok(()),
        }
    }

    /// The partition's id and leader, if another broker leads it in the epoch that the client knows of.
    pub(crate) fn led_elsewhere(&self, partition: &PartitionRef) -> Option<(PartitionId, NodeId)> {
        let topic = self.with_id(self.topic(&partition.topic).ok()?).ok()?;
        let state = self.image.locate(topic, partition.index).ok()?.state;
        let is_known = partition.current_leader_epoch.is_none_or(|known| known.0 == state.leader_epoch);
        let leader = state.leader.filter(|leader| is_known && *leader != self.broker)?;
        Some((PartitionId::new(topic.id, partition.index), leader))
    }

    pub(crate) fn refuse_write_to_lane(&self, id: PartitionId) -> Result<(), Error> {
        let topic = self.image.topics.get(&id.topic);
        topic.map_or(Ok(()), |topic| self.image.refuse_write_to_lane(self.caller, topic, id.index))
    }

    /// Puts into words why [`topic`](Self::topic) rejected this id.
    pub(crate) fn explain(&self, id: TopicId) -> Error {
        let Self { image, caller, operation, .. } = self;
        let Some(topic) = image.topics.get(&id) else {
            return Error::new(ErrorCode::NotLeader, format!("this broker knows no topic with the id {id}"));
        };
        let error =
            image.authorize(caller, *operation, Resource::Topic(&topic.name)).expect_err("it was rejected");
        if error.code() == ErrorCode::TopicNotAuthorized && !may_describe(image, caller, &topic.name) {
            refusal_without_name(caller, *operation, format_args!("the topic with the id {id}"))
        } else {
            error
        }
    }
}
