//! What the metadata says of one partition. `PartitionInfo` in `cluster.proto` describes each field.

use std::collections::BTreeMap;

use anabranch_api::internal::{BeforeRestore, Doubtful, LogEnd, PartitionInfo, Role};
use anabranch_api::v1::MoveReason;
use anabranch_api::{NodeId, TopicId};

use super::Image;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Partition {
    /// The preferred leader is first.
    pub replicas: Vec<NodeId>,
    pub before_restore: Option<Box<BeforeRestore>>,
    pub in_sync_replicas: Vec<NodeId>,
    pub leader: Option<NodeId>,
    pub leader_epoch: i32,
    pub partition_epoch: i32,
    /// The eligible leader replicas, or ELR (KIP-966).
    pub eligible_replicas: Vec<NodeId>,
    /// The last known ELR (KIP-966), each with the last epoch and end offset of its log once it has reported them.
    pub doubtful_replicas: BTreeMap<NodeId, Option<(i32, i64)>>,
    pub adding_replicas: Vec<NodeId>,
    pub removing_replicas: Vec<NodeId>,
    pub former_replicas: Vec<NodeId>,
    pub emptied_replicas: Vec<NodeId>,
    pub successor: Option<NodeId>,
    pub unclean_leader_epoch: i32,
    pub rolled_back_replica: Option<NodeId>,
    pub move_reason: MoveReason,
    pub is_pinned: bool,
}

impl Partition {
    /// A partition with no records, which the first of its live replicas leads.
    pub fn placed_on(replicas: Vec<NodeId>, image: &Image) -> Self {
        let is_live = |id: &NodeId| image.live_node(Role::Broker, *id).is_some();
        let in_sync_replicas: Vec<_> = replicas.iter().copied().filter(is_live).collect();
        let leader = in_sync_replicas.first().copied();
        Self { replicas, in_sync_replicas, leader, ..Self::default() }
    }

    /// How many replicas must be in sync for anything to be committed, given the topic's `min.insync.replicas`.
    /// Replicas that a move is still bringing do not count.
    pub fn min_in_sync(&self, configured: Option<usize>) -> usize {
        let replicas = self.replicas.len() - self.adding_replicas.len();
        configured.unwrap_or(if replicas >= 3 { 2 } else { 1 }).min(replicas)
    }

    pub fn is_moving(&self) -> bool {
        !self.adding_replicas.is_empty() || !self.removing_replicas.is_empty()
    }

    /// The replicas that it will have once any move is done.
    pub fn target_replicas(&self) -> impl Iterator<Item = NodeId> + '_ {
        self.replicas.iter().copied().filter(|id| !self.removing_replicas.contains(id))
    }

    /// The ISR, the ELR and the last known ELR: the replicas that may lead without an unclean election.
    pub fn leader_candidates(&self) -> impl Iterator<Item = NodeId> + '_ {
        self.in_sync_replicas
            .iter()
            .chain(&self.eligible_replicas)
            .chain(self.doubtful_replicas.keys())
            .copied()
    }

    /// Whether the committed records may depend on a replica that is not in sync. No more may be committed meanwhile.
    pub fn has_candidates_outside_isr(&self) -> bool {
        !self.eligible_replicas.is_empty() || !self.doubtful_replicas.is_empty()
    }

    /// Whether an operator has given up the committed records that the leader lacks of a log with this last epoch.
    pub fn has_given_up(&self, last_epoch: i32) -> bool {
        last_epoch < self.unclean_leader_epoch
    }

    /// What a partition with no leader waits for, as in "broker 1 or 2".
    pub fn awaited(&self) -> String {
        let list =
            |ids: Vec<&NodeId>, word| ids.iter().map(ToString::to_string).collect::<Vec<_>>().join(word);
        let silent: Vec<_> =
            self.doubtful_replicas.iter().filter(|(_, end)| end.is_none()).map(|(id, _)| id).collect();
        let best = self.doubtful_replicas.values().max();
        let longest = self.doubtful_replicas.iter().filter(|(_, end)| Some(*end) == best).map(|(id, _)| id);
        if let Some(id) = self.rolled_back_replica {
            format!(
                "an operator, since broker {id} came back without committed records; \
                 `anabranch cluster elect --unclean` takes the running replica with the latest records, and \
                 `anabranch cluster accept-disk-loss {id}` gives up those of broker {id}"
            )
        } else if !self.eligible_replicas.is_empty() {
            format!("broker {}", list(self.eligible_replicas.iter().collect(), " or "))
        } else if !silent.is_empty() {
            format!("broker {}", list(silent, " and "))
        } else if best.is_some() {
            format!("broker {}", list(longest.collect(), " or "))
        } else {
            "an unclean election, since no replica is known to be whole".to_owned()
        }
    }

    pub fn to_info(&self, topic: TopicId, index: i32) -> PartitionInfo {
        let numbers = |ids: &[NodeId]| ids.iter().map(|id| id.0).collect();
        let doubtful = self.doubtful_replicas.iter().map(|(id, end)| Doubtful {
            broker: id.0,
            end: end.map(|(last_epoch, offset)| LogEnd { last_epoch, offset }),
        });
        PartitionInfo {
            topic_id: topic.to_bytes(),
            index,
            replicas: numbers(&self.replicas),
            before_restore: self.before_restore.as_deref().cloned(),
            in_sync_replicas: numbers(&self.in_sync_replicas),
            leader: self.leader.map(|id| id.0),
            leader_epoch: self.leader_epoch,
            partition_epoch: self.partition_epoch,
            eligible_replicas: numbers(&self.eligible_replicas),
            doubtful_replicas: doubtful.collect(),
            adding_replicas: numbers(&self.adding_replicas),
            removing_replicas: numbers(&self.removing_replicas),
            former_replicas: numbers(&self.former_replicas),
            emptied_replicas: numbers(&self.emptied_replicas),
            successor: self.successor.map(|id| id.0),
            unclean_leader_epoch: self.unclean_leader_epoch,
            rolled_back_replica: self.rolled_back_replica.map(|id| id.0),
            move_reason: self.move_reason.into(),
            is_pinned: self.is_pinned,
        }
    }
}

impl From<&PartitionInfo> for Partition {
    fn from(info: &PartitionInfo) -> Self {
        let ids = |numbers: &[i32]| numbers.iter().copied().map(NodeId).collect();
        let doubtful = |one: &Doubtful| (NodeId(one.broker), one.end.map(|end| (end.last_epoch, end.offset)));
        Self {
            replicas: ids(&info.replicas),
            before_restore: info.before_restore.clone().map(Box::new),
            in_sync_replicas: ids(&info.in_sync_replicas),
            leader: info.leader.map(NodeId),
            leader_epoch: info.leader_epoch,
            partition_epoch: info.partition_epoch,
            eligible_replicas: ids(&info.eligible_replicas),
            doubtful_replicas: info.doubtful_replicas.iter().map(doubtful).collect(),
            adding_replicas: ids(&info.adding_replicas),
            removing_replicas: ids(&info.removing_replicas),
            former_replicas: ids(&info.former_replicas),
            emptied_replicas: ids(&info.emptied_replicas),
            successor: info.successor.map(NodeId),
            unclean_leader_epoch: info.unclean_leader_epoch,
            rolled_back_replica: info.rolled_back_replica.map(NodeId),
            move_reason: info.move_reason(),
            is_pinned: info.is_pinned,
        }
    }
}
