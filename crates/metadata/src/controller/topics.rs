//! Creates, grows and deletes topics.

use std::collections::{BTreeMap, BTreeSet};

use anabranch_api::internal::change::Change as Kind;
use anabranch_api::internal::{DeletedTopic, TopicInfo};
use anabranch_api::v1::{AddPartitionsRequest, CreateTopicRequest, DeleteTopicRequest};
use anabranch_api::{Error, ErrorCode, NodeId, Result, TopicId};
use anabranch_cluster::config::{MAX_PARTITIONS_PER_TOPIC, Scope};
use anabranch_cluster::image::Partition;
use anabranch_cluster::{Image, names};

use super::placement::{self, ReplicaPlacer};
use super::replica_index::ReplicaIndex;
use super::{Controller, Draft, bucket, invalid, lanes};

pub(super) const INTERNAL_TOPICS: [&str; 4] =
    [names::OFFSETS_TOPIC, names::TRANSACTIONS_TOPIC, names::AUDIT_TOPIC, names::SCHEMAS_TOPIC];
const AUDIT_RETENTION_MS: u64 = 90 * 24 * 3600 * 1000;
const INTERNAL_PARTITIONS: i32 = 16;
/// As many as there are brokers for.
pub(super) const INTERNAL_REPLICAS: usize = 3;
/// Small segments get compacted sooner, which shortens a coordinator's replay.
const INTERNAL_SEGMENT_BYTES: u64 = 16 << 20;

impl Controller {
    pub(super) fn create_topic(&self, draft: &mut Draft, request: CreateTopicRequest) -> Result<()> {
        let image = draft.image();
        let name = request.name.clone();
        names::check_topic(&name)?;
        if image.topic(&name).is_some() {
            return Err(Error::new(ErrorCode::TopicExists, format!("topic {name:?} already exists")));
        }
        if name == names::SCHEMAS_TOPIC {
            return self.create_schemas_topic(draft, &request);
        }
        refuse_internal(&name, "created")?;
        // A broker that has yet to register may know a topic of this name.
        super::restore::check_finished(image)?;
        if lanes::is_asked_for(&request) {
            return self.create_lanes(draft, request);
        }
        Scope::Topic.check(image, &request.configs)?;
        let chosen = placement::check(image, &request.placements, None)?;
        if !chosen.is_empty() && (request.partitions.is_some() || request.replication_factor.is_some()) {
            return Err(invalid(
                "give either each partition's brokers, or their number and replication factor",
            ));
        }
        let count = image.requested_partition_count(&request);
        self.check_partitions(image, 0, count)?;
        self.check_brokers(image)?;
        let factor = image.requested_replication_factor(&request);
        let factor =
            if chosen.is_empty() { check_replication_factor(image, factor)? } else { factor as usize };

        let id = draft.fresh_id();
        draft.push(Kind::Topic(TopicInfo {
            id: id.to_bytes(),
            name,
            configs: request.configs,
            ..TopicInfo::default()
        }));
        bucket::check_tiering(draft.image(), id)?;
        Self::grow(draft, &self.replica_index, id, count, factor, chosen);
        Ok(())
    }

    /// It has one shape, whoever asks for it.
    fn create_schemas_topic(&self, draft: &mut Draft, request: &CreateTopicRequest) -> Result<()> {
        let CreateTopicRequest { partitions, replication_factor, configs, placements, lanes, .. } = request;
        if partitions.or(*replication_factor).is_some()
            || !configs.is_empty()
            || !placements.is_empty()
            || lanes.is_some()
        {
            refuse_internal(&request.name, "created")?;
        }
        if draft.image().cluster_version() < 2 {
            let message =
                "the schema registry needs cluster version 2; run `anabranch cluster raise-version 2`";
            return Err(Error::new(ErrorCode::Unsupported, message));
        }
        super::restore::check_finished(draft.image())?;
        self.check_brokers(draft.image())?;
        Self::create_internal_topic(draft, names::SCHEMAS_TOPIC);
        Ok(())
    }

    /// Creates those that every cluster has.
    pub(super) fn create_internal_topics(&self, draft: &mut Draft) {
        for name in INTERNAL_TOPICS {
            let is_wanted = match name {
                names::AUDIT_TOPIC => draft.image().keeps_audit_trail(),
                names::SCHEMAS_TOPIC => false,
                _ => true,
            };
            if !is_wanted || draft.image().topic(name).is_some() {
                continue;
            }
            if self.check_brokers(draft.image()).is_err() {
                return;
            }
            Self::create_internal_topic(draft, name);
        }
    }

    fn create_internal_topic(draft: &mut Draft, name: &str) {
        let compact = ("cleanup.policy".to_owned(), "compact".to_owned());
        let (partitions, policy) = match name {
            names::AUDIT_TOPIC => (1, ("retention.ms".to_owned(), AUDIT_RETENTION_MS.to_string())),
            names::SCHEMAS_TOPIC => (1, compact),
            _ => (INTERNAL_PARTITIONS, compact),
        };
        let configs =
            BTreeMap::from([policy, ("segment.bytes".to_owned(), INTERNAL_SEGMENT_BYTES.to_string())]);
        let id = draft.fresh_id();
        draft.push(Kind::Topic(TopicInfo {
            id: id.to_bytes(),
            name: name.into(),
            internal: true,
            configs,
            ..TopicInfo::default()
        }));
        // The index that is kept does not yet show the topic before this one, which the same delta creates.
        let mut replica_index = ReplicaIndex::default();
        replica_index.catch_up(draft.image());
        Self::grow(draft, &replica_index, id, partitions, INTERNAL_REPLICAS, Vec::new());
    }

    pub(super) fn add_partitions(&mut self, draft: &mut Draft, request: &AddPartitionsRequest) -> Result<()> {
        let topic = draft.image().require_topic(&request.topic)?;
        if !topic.group_lanes.has_shown {
            return self.grow_as_asked(draft, request);
        }
        let id = topic.id;
        self.grow_as_asked(&mut draft.clone(), request)?;
        self.begin_growth(draft, id, request)
    }

    /// It changes nothing unless it succeeds.
    pub(super) fn grow_as_asked(&self, draft: &mut Draft, request: &AddPartitionsRequest) -> Result<()> {
        let topic = draft.image().require_topic(&request.topic)?;
        refuse_internal(&topic.name, "given more partitions")?;
        draft.image().refuse_lanes(topic, "create one with more lanes, or add partitions to")?;
        // A broker that has yet to register may hold records under the new indexes.
        super::restore::check_finished(draft.image())?;
        let id = topic.id;
        let present = topic.partitions.len();
        let total = request.total_partitions;
        if i64::from(total) <= present as i64 {
            let name = &topic.name;
            let message =
                format!("topic {name:?} has {present} partitions; the new total must be more, not {total}");
            return Err(Error::new(ErrorCode::InvalidPartitions, message));
        }
        self.check_partitions(draft.image(), present, total)?;
        self.check_room(
            draft.image(),
            total as usize - present + lanes::growth(draft.image(), topic, total as usize)?,
        )?;
        let factor =
            topic.partitions.first().map(|partition| partition.target_replicas().count()).unwrap_or(1);
        let chosen = placement::check(draft.image(), &request.placements, Some(factor))?;
        if !chosen.is_empty() && present + chosen.len() != total as usize {
            let message =
                format!("{} partitions are new, and {} are placed", total as usize - present, chosen.len());
            return Err(Error::new(ErrorCode::InvalidPlacement, message));
        }
        self.check_brokers(draft.image())?;
        if chosen.is_empty() {
            check_replication_factor(draft.image(), factor as i32)?;
        }
        Self::grow(draft, &self.replica_index, id, total, factor, chosen);
        Ok(())
    }

    pub(super) fn check_partitions(&self, image: &Image, present: usize, total: i32) -> Result<()> {
        if !(1..=MAX_PARTITIONS_PER_TOPIC).contains(&total) {
            let message = format!("a topic has from 1 to {MAX_PARTITIONS_PER_TOPIC} partitions, not {total}");
            return Err(Error::new(ErrorCode::InvalidPartitions, message));
        }
        self.check_room(image, total as usize - present)
    }

    /// Lanes count too, since an answer about every topic lists each of them.
    fn check_room(&self, image: &Image, added: usize) -> Result<()> {
        let in_cluster = self.replica_index.partitions() + lanes::partition_count(image);
        let limit = image.cluster_settings().max_partitions;
        if in_cluster + added > limit {
            let message = format!(
                "the cluster has {in_cluster} partitions, and may have at most {limit} (max.partitions)"
            );
            return Err(Error::new(ErrorCode::InvalidPartitions, message));
        }
        Ok(())
    }

    /// Checks that enough brokers have registered, and that one can take new partitions.
    pub(super) fn check_brokers(&self, image: &Image) -> Result<()> {
        let registered = image.brokers.len();
        let wanted = self.settings.min_brokers;
        let fault = if registered < wanted && image.topic(names::OFFSETS_TOPIC).is_none() {
            format!("{registered} of the {wanted} brokers that --min-brokers asks for have registered")
        } else if !image.brokers.values().any(|broker| broker.live && !broker.draining) {
            "no broker is running that is not being drained".to_owned()
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorCode::NotEnoughBrokers, fault))
    }

    /// Adds partitions to a topic until it has `total`: those that are `chosen`, or ones with `factor` replicas.
    fn grow(
        draft: &mut Draft,
        replica_index: &ReplicaIndex,
        id: TopicId,
        total: i32,
        factor: usize,
        chosen: Vec<Vec<NodeId>>,
    ) {
        let partitions = &draft.image().topics[&id].partitions;
        let first = partitions.len() as i32;
        let mut placer = ReplicaPlacer::new(draft, replica_index, partitions);
        let pinned =
            first..first + if draft.image().cluster_version() >= 2 { chosen.len() as i32 } else { 0 };
        let placements =
            chosen.into_iter().chain(std::iter::repeat_with(|| placer.complete(Vec::new(), factor)));
        for (index, replicas) in (first..total).zip(placements) {
            let partition = Partition {
                is_pinned: pinned.contains(&index),
                ..Partition::placed_on(replicas, draft.image())
            };
            draft.push(Kind::Partition(partition.to_info(id, index)));
        }
    }

    /// Forgets each deleted topic whose data every broker that held it has removed.
    pub(super) fn finish_deletions(&self, draft: &mut Draft) {
        let image = draft.image();
        let finished = image.deleted_topics.values().filter(|deleted| {
            let mut holders = deleted.brokers.iter().filter_map(|&id| image.brokers.get(&NodeId(id)));
            holders.all(|broker| self.sessions.has_applied(broker, deleted.version))
        });
        for id in finished.map(|deleted| deleted.id.clone()).collect::<Vec<_>>() {
            draft.push(Kind::DeletionFinished(id));
        }
    }
}

pub(super) fn delete(draft: &mut Draft, request: &DeleteTopicRequest) -> Result<()> {
    let name = &request.name;
    let topic = draft.image().require_topic(name)?;
    if !request.id.is_empty() && request.id != topic.id.to_bytes() {
        return Err(Error::new(
            ErrorCode::UnknownTopic,
            format!("topic {name:?} now has the id {}", topic.id),
        ));
    }
    if draft.image().topic(name).is_none_or(|topic| topic.internal) {
        refuse_internal(name, "deleted")?;
    }
    if !draft.image().cluster_settings().delete_topics {
        return Err(Error::new(
            ErrorCode::NotAllowed,
            "no topic may be deleted while delete.topic.enable is false",
        ));
    }
    lanes::check_has_none(draft.image(), topic)?;
    let brokers: BTreeSet<_> =
        topic.partitions.iter().flat_map(|one| one.replicas.iter().chain(&one.former_replicas)).collect();
    let brokers = brokers.into_iter().map(|id| id.0).collect();
    draft.push(Kind::TopicDeleted(DeletedTopic {
        id: topic.id.to_bytes(),
        version: draft.version(),
        brokers,
    }));
    Ok(())
}

pub(super) fn check_replication_factor(image: &Image, factor: i32) -> Result<usize> {
    let brokers = image.brokers.values().filter(|broker| !broker.draining).count();
    usize::try_from(factor).ok().filter(|factor| (1..=brokers).contains(factor)).ok_or_else(|| {
        let message = format!(
            "the replication factor must be from 1 to the number of brokers, {brokers}, and is {factor}"
        );
        Error::new(ErrorCode::InvalidReplicationFactor, message)
    })
}

fn refuse_internal(name: &str, action: &str) -> Result<()> {
    if names::is_internal_topic(name) {
        let message =
            format!("topic {name:?} holds the cluster's own state, and cannot be {action} by a client");
        return Err(Error::new(ErrorCode::NotAllowed, message));
    }
    Ok(())
}
