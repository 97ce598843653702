//! The cluster's metadata at one version. The metadata service and its followers build it from the same changes.

mod audit;
mod bucket;
mod group_lanes;
mod lanes;
mod mirrors;
mod new_topic;
mod partition;
mod partitions;
mod topic;

use std::sync::Arc;

use anabranch_api::internal::change::Change as Kind;
use anabranch_api::internal::{self, BucketInfo, Change, ClusterInfo, DeletedTopic, Delta, Node, Role};
use anabranch_api::{Error, ErrorCode, NodeId, Result, TopicId};
use imbl::{OrdMap, OrdSet, Vector};

pub use self::audit::PendingAudit;
pub use self::bucket::RemoteLog;
pub use self::group_lanes::GroupLanes;
pub use self::lanes::{LaneView, Located};
pub use self::mirrors::{Mirror, mirror_refusal};
pub use self::partition::Partition;
pub use self::partitions::Partitions;
pub use self::topic::Topic;
use crate::config::Values;
use crate::security::Security;
use crate::{PartitionId, names};

const REMEMBERED_REQUESTS: usize = 1024;

/// Cloning an image is cheap, and clones share whatever later changes leave alone.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Image {
    pub version: u64,
    /// Absent until the cluster is founded.
    pub cluster: Option<ClusterInfo>,
    pub brokers: OrdMap<NodeId, Arc<Node>>,
    pub coordinators: OrdMap<NodeId, Arc<Node>>,
    pub topics: OrdMap<TopicId, Arc<Topic>>,
    pub topic_ids: OrdMap<String, TopicId>,
    /// Each source with each of its lane topics.
    pub lane_topics: OrdSet<(TopicId, TopicId)>,
    pub deleted_topics: OrdMap<TopicId, DeletedTopic>,
    pub mirrors: OrdMap<String, Arc<Mirror>>,
    /// Each mirror's name with each topic that it has created.
    pub mirrored_topics: OrdSet<(String, TopicId)>,
    pub bucket: Option<Arc<BucketInfo>>,
    /// Only the partitions that the bucket has, or has had, a copy of.
    pub remote_logs: OrdMap<PartitionId, Arc<RemoteLog>>,
    pub settings: Arc<Values>,
    /// Only those that have a config set.
    pub broker_configs: OrdMap<NodeId, Arc<Values>>,
    pub group_configs: OrdMap<String, Arc<Values>>,
    pub shards: OrdMap<PartitionId, Shard>,
    pub next_producer_id: i64,
    pub next_coordinator_id: i32,
    /// Oldest first.
    pub completed_requests: Vector<String>,
    pub security: Security,
    pub pending_audit: PendingAudit,
}

/// Who may write to one partition of an internal topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {
    pub coordinator: Option<NodeId>,
    pub epoch: i32,
}

impl Image {
    /// Applies the delta that follows this version. On an error the image is as it was.
    pub fn apply(&mut self, delta: &Delta) -> Result<()> {
        // A cluster that is restored from a backup begins above every version that it had before.
        let founds = self.version == 0 && delta.version > 0;
        if delta.version != self.version + 1 && !founds {
            return Err(broken(format!("delta {} does not follow version {}", delta.version, self.version)));
        }
        let mut next = self.clone();
        next.load(delta.version, &delta.changes)?;
        *self = next;
        Ok(())
    }

    /// Applies part of a snapshot to an image that began empty.
    pub fn load(&mut self, version: u64, changes: &[Change]) -> Result<()> {
        self.version = version;
        changes.iter().try_for_each(|change| self.change(change))
    }

    fn change(&mut self, change: &Change) -> Result<()> {
        match change.change.as_ref().ok_or_else(|| broken("a change is of a kind newer than this build"))? {
            Kind::Cluster(cluster) => self.cluster = Some(cluster.clone()),
            Kind::Node(node) => {
                drop(self.nodes_mut(node.role())?.insert(NodeId(node.id), Arc::new(node.clone())))
            }
            Kind::NodeRemoved(key) => drop(self.nodes_mut(key.role())?.remove(&NodeId(key.id))),
            Kind::Topic(info) => self.put_topic(info)?,
            Kind::Partition(info) => self.put_partition(info)?,
            Kind::TopicDeleted(deleted) => {
                let id = TopicId::try_from(&deleted.id)?;
                if self.lanes_of(id).next().is_some() {
                    return Err(broken(format!("topic {id} still has lanes")));
                }
                self.index_mirrored(id, false);
                self.remove_remote_logs(id);
                if let Some(topic) = self.topics.remove(&id) {
                    self.topic_ids.remove(&topic.name);
                    topic.view.map(|view| self.lane_topics.remove(&(view.source, id)));
                }
                self.deleted_topics.insert(id, DeletedTopic { id: id.to_bytes(), ..deleted.clone() });
            }
            Kind::DeletionFinished(id) => drop(self.deleted_topics.remove(&TopicId::try_from(id)?)),
            Kind::Settings(settings) => self.settings = Arc::new(settings.values.clone()),
            Kind::BrokerConfigs(own) => {
                put_configs(&mut self.broker_configs, NodeId(own.broker), &own.values)
            }
            Kind::GroupConfigs(own) => put_configs(&mut self.group_configs, own.group.clone(), &own.values),
            Kind::ShownLanes(shown) => self.put_shown_lanes(shown)?,
            Kind::Mirror(info) => {
                let mirror = Mirror::new(info.clone()).map_err(broken)?;
                self.mirrors.insert(info.name.clone(), Arc::new(mirror));
            }
            Kind::MirrorRemoved(name) => drop(self.mirrors.remove(name)),
            Kind::Bucket(info) => self.put_bucket(info),
            Kind::RemoteLog(info) => self.put_remote_log(info)?,
            Kind::Shard(shard) => {
                let owner = Shard { coordinator: shard.coordinator.map(NodeId), epoch: shard.epoch };
                self.shards
                    .insert(PartitionId::new(TopicId::try_from(&shard.topic_id)?, shard.partition), owner);
            }
            Kind::NextProducerId(id) => self.next_producer_id = *id,
            Kind::NextCoordinatorId(id) => self.next_coordinator_id = *id,
            Kind::User(user) => self.security.put_user(user),
            Kind::AclAdded(acl) => self.security.acls.add(acl),
            Kind::AclRemoved(acl) => self.security.acls.remove(acl),
            Kind::Quota(quota) => self.security.quotas.put(quota),
            Kind::Oidc(settings) => self.security.put_oidc(settings),
            Kind::AuditRecord(record) => self.pending_audit.push(record),
            Kind::AuditRecordsRemoved(id) => self.pending_audit.remove_through(id),
            Kind::RequestCompleted(id) => {
                self.completed_requests.push_back(id.clone());
                if self.completed_requests.len() > REMEMBERED_REQUESTS {
                    self.completed_requests.pop_front();
                }
            }
        }
        Ok(())
    }

    fn nodes_mut(&mut self, role: Role) -> Result<&mut OrdMap<NodeId, Arc<Node>>> {
        match role {
            Role::Broker => Ok(&mut self.brokers),
            Role::Coordinator => Ok(&mut self.coordinators),
            Role::Unspecified => Err(broken("a node has no role")),
        }
    }

    fn put_topic(&mut self, info: &internal::TopicInfo) -> Result<()> {
        let id = TopicId::try_from(&info.id)?;
        if !self.topics.contains_key(&id) {
            let view = info.lanes.as_ref().map(|lanes| LaneView::new(lanes, self)).transpose()?;
            self.lane_topics.extend(view.map(|view| (view.source, id)));
            let topic = Topic { internal: info.internal, view, ..Topic::new(id, &info.name) };
            self.topic_ids.insert(info.name.clone(), id);
            self.topics.insert(id, Arc::new(topic));
        }
        self.index_mirrored(id, false);
        let topic = Arc::make_mut(&mut self.topics[&id]);
        topic.configs = info.configs.clone();
        topic.group_lanes.has_shown = info.has_shown_lanes;
        topic.group_lanes.growth = info.growth.clone().map(Arc::new);
        topic.mirror = info.mirror.clone().map(Arc::new);
        self.index_mirrored(id, true);
        Ok(())
    }

    fn put_partition(&mut self, info: &internal::PartitionInfo) -> Result<()> {
        let id = TopicId::try_from(&info.topic_id)?;
        let stored = self.topics.get_mut(&id).filter(|topic| topic.view.is_none());
        let topic = stored.ok_or_else(|| broken(format!("there is no topic {id} with partitions")))?;
        let partitions = &mut Arc::make_mut(topic).partitions;
        let partition = Partition::from(info);
        match usize::try_from(info.index) {
            Ok(index) if index < partitions.len() => partitions[index] = partition,
            Ok(index) if index == partitions.len() => {
                partitions.push(partition);
                self.grow_lanes_of(id);
            }
            _ => return Err(broken(format!("partition {} of topic {id} leaves a gap", info.index))),
        }
        Ok(())
    }

    /// The changes that build this image from nothing.
    pub fn snapshot(&self) -> impl Iterator<Item = Change> + '_ {
        let nodes = self.brokers.values().chain(self.coordinators.values());
        let topics = self.sources_first().flat_map(|topic| {
            let partitions = topic.indexed().map(|(index, partition)| partition.to_info(topic.id, index));
            let shown = topic.group_lanes.shown.values().map(|shown| Kind::ShownLanes((**shown).clone()));
            std::iter::once(Kind::Topic(topic.to_info())).chain(partitions.map(Kind::Partition)).chain(shown)
        });
        let shards = self.shards.iter().map(|(id, shard)| internal::Shard {
            topic_id: id.topic.to_bytes(),
            partition: id.index,
            coordinator: shard.coordinator.map(|id| id.0),
            epoch: shard.epoch,
        });
        (self.cluster.iter().cloned().map(Kind::Cluster))
            .chain([
                Kind::Settings(internal::Settings { values: (*self.settings).clone() }),
                Kind::NextProducerId(self.next_producer_id),
                Kind::NextCoordinatorId(self.next_coordinator_id),
            ])
            .chain(nodes.map(|node| Kind::Node((**node).clone())))
            .chain(self.own_configs())
            .chain(self.mirrors.values().map(|mirror| Kind::Mirror(mirror.info.clone())))
            .chain(topics)
            .chain(self.bucket.iter().map(|bucket| Kind::Bucket(BucketInfo::clone(bucket))))
            .chain(self.remote_logs.iter().map(|(id, log)| Kind::RemoteLog(log.to_info(*id))))
            .chain(self.deleted_topics.values().cloned().map(Kind::TopicDeleted))
            .chain(shards.map(Kind::Shard))
            .chain(self.security.snapshot())
            .chain(self.pending_audit.iter().cloned().map(Kind::AuditRecord))
            .chain(self.completed_requests.iter().cloned().map(Kind::RequestCompleted))
            .map(|kind| Change { change: Some(kind) })
    }

    /// The changes that give brokers and groups their own configs.
    pub fn own_configs(&self) -> impl Iterator<Item = Kind> + '_ {
        let of_brokers = self.broker_configs.iter().map(|(id, values)| {
            Kind::BrokerConfigs(internal::BrokerConfigs { broker: id.0, values: Values::clone(values) })
        });
        let of_groups = self.group_configs.iter().map(|(group, values)| {
            Kind::GroupConfigs(internal::GroupConfigs { group: group.clone(), values: Values::clone(values) })
        });
        of_brokers.chain(of_groups)
    }

    /// Empty until the cluster is founded.
    pub fn cluster_id(&self) -> &str {
        self.cluster.as_ref().map_or("", |cluster| &cluster.cluster_id)
    }

    /// Nodes write no format that is newer than this. It is 0 until the cluster is founded.
    pub fn cluster_version(&self) -> u32 {
        self.cluster.as_ref().map_or(0, |cluster| cluster.cluster_version)
    }

    /// Whether the cluster's version lets it record what shows that a broker's directory has gone back.
    pub fn detects_rollbacks(&self) -> bool {
        self.cluster_version() >= 2
    }

    /// Whether it was founded from a backup, and an operator has yet to say that every broker has registered.
    pub fn is_restoring(&self) -> bool {
        self.cluster.as_ref().is_some_and(|cluster| cluster.restoring_since > 0)
    }

    /// What a partition with no leader waits for.
    pub fn awaited_by(&self, partition: &Partition) -> String {
        if self.is_restoring() && partition.eligible_replicas.is_empty() {
            "`anabranch cluster finish-restore`".to_owned()
        } else {
            partition.awaited()
        }
    }

    pub fn topic(&self, name: &str) -> Option<&Arc<Topic>> {
        self.topics.get(self.topic_ids.get(name)?)
    }

    /// The topic, or the error for a bad or unknown name.
    pub fn require_topic(&self, name: &str) -> Result<&Arc<Topic>> {
        names::check_topic(name)?;
        let unknown = || Error::new(ErrorCode::UnknownTopic, format!("topic {name:?} does not exist"));
        self.topic(name).ok_or_else(unknown)
    }

    /// How many replicas a topic gets unless it asks for another number.
    pub fn default_replication_factor(&self) -> i32 {
        let brokers = self.brokers.values().filter(|broker| !broker.draining).count();
        self.cluster_settings().default_replication_factor.unwrap_or(brokers.clamp(1, 3) as i32)
    }

    /// The node, if its session is alive.
    pub fn live_node(&self, role: Role, id: NodeId) -> Option<&internal::NodeDetails> {
        let nodes = if role == Role::Broker { &self.brokers } else { &self.coordinators };
        nodes.get(&id).filter(|node| node.live)?.details.as_ref()
    }

    /// Empty if the broker has none, or is unknown.
    pub fn rack_of(&self, broker: NodeId) -> &str {
        self.brokers.get(&broker).and_then(|node| node.details.as_ref()).map_or("", |details| &details.rack)
    }

    /// The broker that does what one must do for all: following mirrors' sources, and taking restore points.
    pub fn supervisor(&self) -> Option<NodeId> {
        self.brokers.iter().find(|(_, broker)| broker.live).map(|(id, _)| *id)
    }

    /// Whether this is the session that a broker is live in.
    pub fn is_current(&self, broker: NodeId, epoch: u64) -> bool {
        self.brokers.get(&broker).is_some_and(|node| node.live && node.epoch == epoch)
    }

    /// The partition's leader and its internal address.
    pub fn leader_of(&self, topic: &Topic, partition: i32) -> Result<(NodeId, &str)> {
        let state = self.locate(topic, partition)?.state;
        let found =
            state.leader.and_then(|id| Some((id, &*self.live_node(Role::Broker, id)?.internal_address)));
        found.ok_or_else(|| {
            let message =
                format!("{}-{partition} has no leader; it waits for {}", topic.name, self.awaited_by(state));
            Error::new(ErrorCode::LeaderNotAvailable, message)
        })
    }

    /// The shard that holds a group: its partition of `__consumer_offsets`.
    pub fn shard_of_group(&self, group: &str) -> Result<PartitionId> {
        // The first release writes records of its own under the empty id.
        let takes_empty_id = self.cluster_version() >= 2;
        if !(group.is_empty() && takes_empty_id) {
            names::check_group(group)?;
        }
        let topic = self.offsets_topic()?;
        Ok(PartitionId::new(topic.id, names::shard_of(group, topic.partitions.len())))
    }

    /// As [`shard_of_group`](Self::shard_of_group), in the transactions topic.
    pub fn shard_of_transaction(&self, transactional_id: &str) -> Result<PartitionId> {
        names::check_transactional_id(transactional_id)?;
        let topic = self.transactions_topic()?;
        Ok(PartitionId::new(topic.id, names::shard_of(transactional_id, topic.partitions.len())))
    }

    pub fn offsets_topic(&self) -> Result<&Arc<Topic>> {
        self.internal_topic(names::OFFSETS_TOPIC, "groups")
    }

    pub fn transactions_topic(&self) -> Result<&Arc<Topic>> {
        self.internal_topic(names::TRANSACTIONS_TOPIC, "transactions")
    }

    fn internal_topic(&self, name: &str, contents: &str) -> Result<&Arc<Topic>> {
        self.topic(name).ok_or_else(|| {
            let message = format!("{contents} are not available until --min-brokers brokers have registered");
            Error::new(ErrorCode::CoordinatorNotAvailable, message)
        })
    }

    /// The shard's coordinator and its internal address.
    pub fn coordinator_of(&self, shard: PartitionId) -> Result<(NodeId, &str)> {
        let id = self.shards.get(&shard).and_then(|shard| shard.coordinator);
        let found = id.and_then(|id| Some((id, &*self.live_node(Role::Coordinator, id)?.internal_address)));
        found.ok_or_else(|| {
            let message = "no coordinator is running; start one with `anabranch coordinator`";
            Error::new(ErrorCode::CoordinatorNotAvailable, message)
        })
    }
}

fn put_configs<K: Ord + Clone>(configs: &mut OrdMap<K, Arc<Values>>, owner: K, values: &Values) {
    if values.is_empty() {
        configs.remove(&owner);
    } else {
        configs.insert(owner, Arc::new(values.clone()));
    }
}

pub(crate) fn broken(what: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::Internal, format!("cannot apply metadata: {what}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn delta(version: u64, kinds: Vec<Kind>) -> Delta {
        Delta { version, changes: kinds.into_iter().map(|kind| Change { change: Some(kind) }).collect() }
    }

    fn topic(id: u8, name: &str) -> Vec<Kind> {
        let id = TopicId([id; 16]).to_bytes();
        let info = internal::TopicInfo { id: id.clone(), name: name.into(), ..Default::default() };
        let partition = internal::PartitionInfo { topic_id: id, replicas: vec![1], ..Default::default() };
        vec![Kind::Topic(info), Kind::Partition(partition)]
    }

    #[test]
    fn a_snapshot_rebuilds_the_image_that_deltas_built() {
        let deleted = DeletedTopic { id: TopicId([1; 16]).to_bytes(), version: 2, brokers: vec![1] };
        let mut image = Image::default();
        image.apply(&delta(1, topic(1, "a"))).unwrap();
        image
            .apply(&delta(2, vec![Kind::TopicDeleted(deleted), Kind::RequestCompleted("r".into())]))
            .unwrap();
        image.apply(&delta(3, topic(2, "a"))).unwrap();

        let mut rebuilt = Image::default();
        rebuilt.load(image.version, &image.snapshot().collect::<Vec<_>>()).unwrap();
        assert_eq!(rebuilt, image);
        assert_eq!(rebuilt.require_topic("a").unwrap().id, TopicId([2; 16]));
    }

    #[test]
    fn a_lane_topic_grows_with_its_source_and_survives_a_snapshot() {
        let lanes = internal::LaneInfo { source_id: TopicId([2; 16]).to_bytes(), lanes_per_partition: 4 };
        let id = TopicId([1; 16]).to_bytes();
        let name = "lanes.a".into();
        let view = internal::TopicInfo { id, name, lanes: Some(lanes), ..Default::default() };
        let topic_id = TopicId([2; 16]).to_bytes();
        let added = internal::PartitionInfo { topic_id, index: 1, replicas: vec![7], ..Default::default() };
        let mut image = Image::default();
        assert!(image.apply(&delta(1, vec![Kind::Topic(view.clone())])).is_err());
        image
            .apply(&delta(1, [topic(2, "a"), vec![Kind::Topic(view), Kind::Partition(added)]].concat()))
            .unwrap();

        let lanes = image.topic("lanes.a").unwrap();
        let replicas: Vec<_> = image.shown(lanes).map(|(index, one)| (index, one.replicas[0].0)).collect();
        assert_eq!(replicas, [(0, 1), (1, 1), (2, 1), (3, 1), (4, 7), (5, 7), (6, 7), (7, 7)]);
        assert_eq!(image.locate(lanes, 8).unwrap_err().code(), ErrorCode::UnknownPartition);
        let mut rebuilt = Image::default();
        rebuilt.load(image.version, &image.snapshot().collect::<Vec<_>>()).unwrap();
        assert_eq!(rebuilt, image);
    }

    #[test]
    fn a_delta_that_does_not_fit_changes_nothing() {
        let mut image = Image::default();
        assert!(image.apply(&delta(0, topic(1, "a"))).is_err());
        assert!(image.apply(&delta(1, [topic(1, "a"), topic(2, "b").split_off(1)].concat())).is_err());
        assert_eq!(image, Image::default());
    }
}
