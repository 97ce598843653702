//! What an operator asks for: the way in, and the changes that are made to chosen partitions.

use anabranch_api::internal::change::Change as Kind;
use anabranch_api::internal::operate_request::Operation;
use anabranch_api::internal::{AuditOutcome, AuditRecord, OperateRequest};
use anabranch_api::v1::{
    ChangedPartition, ElectionType, MoveReplicasRequest, PartitionChanges, PartitionSelector,
    RefusedPartition, ReplicaMove,
};
use anabranch_api::{Error, ErrorCode, NodeId, Result};
use anabranch_cluster::image::{Partition, Topic};
use anabranch_cluster::{Image, PartitionId};

use super::leaders::change_partition;
use super::moves::Origin;
use super::{
    Altered, Controller, Draft, brokers, bucket_restore, check_request_id, invalid, moves, restore, unclean,
};

/// The most partitions that a request names, and that a reply lists.
const MAX_LISTED: usize = 5_000;
/// A broker that can run at this cluster version hands over when it is asked to.
const HANDOVER_VERSION: u32 = 2;

/// What an operation has done to partitions so far.
#[derive(Debug, Default)]
pub(super) struct Report(PartitionChanges);

impl Report {
    pub(super) fn changed(&mut self, image: &Image, key: PartitionId) {
        self.0.changed_count += 1;
        if self.0.changed.len() < MAX_LISTED {
            let partition = partition_at(image, key);
            self.0.changed.push(ChangedPartition {
                topic: image.topics[&key.topic].name.clone(),
                partition: key.index,
                replicas: partition.target_replicas().map(|id| id.0).collect(),
                leader: partition.leader.map(|id| id.0),
            });
        }
    }

    pub(super) fn note(&mut self, note: String) {
        self.0.notes.push(note);
    }

    /// An operation can be refused for some of its partitions, or for all.
    fn add_to(&self, mut records: Vec<AuditRecord>) -> Vec<AuditRecord> {
        let PartitionChanges { changed_count, refused_count, refused, .. } = &self.0;
        for record in &mut records {
            record.details.push(format!("partitions changed: {changed_count}, refused: {refused_count}"));
            record.error = refused
                .iter()
                .find_map(|first| Some(first.error.as_ref()?.message.clone()))
                .unwrap_or_default();
            if *changed_count == 0 && *refused_count > 0 {
                record.set_outcome(AuditOutcome::Failed);
            }
        }
        records
    }

    fn refused(&mut self, topic: &str, partition: Option<i32>, error: Error) {
        self.0.refused_count += 1;
        if self.0.refused.len() < MAX_LISTED {
            self.0.refused.push(RefusedPartition {
                topic: topic.to_owned(),
                partition,
                error: Some(error.into()),
            });
        }
    }
}

/// The partition must exist.
pub(super) fn partition_at(image: &Image, id: PartitionId) -> &Partition {
    &image.topics[&id.topic].partitions[id.index as usize]
}

fn stored_topic<'a>(image: &'a Image, name: &str) -> Result<&'a Topic> {
    let topic = image.require_topic(name)?;
    image.refuse_lanes(topic, "it follows the replicas and leaders of").map(|()| &**topic)
}

pub(super) fn refused(message: impl Into<String>) -> Error {
    Error::new(ErrorCode::ChangeRefused, message)
}

impl Controller {
    /// Makes a change that an operator asked for, unless its request id shows that it is made already.
    pub fn operate(
        &mut self,
        draft: &mut Draft,
        request: OperateRequest,
    ) -> Result<(Altered, PartitionChanges)> {
        self.replica_index.catch_up(draft.image());
        let operation =
            request.operation.ok_or_else(|| invalid("the request names no change that is known here"))?;
        check_request_id(&request.request_id)?;
        let version = draft.image().version;
        let mut report = Report::default();
        if draft.image().completed_requests.contains(&request.request_id) {
            return Ok((Altered::Done { version }, report.0));
        }
        let validate_only = match &operation {
            Operation::BalanceReplicas(request) => request.validate_only,
            Operation::AcceptDiskLoss(request) => request.validate_only,
            Operation::FinishRestore(request) => request.validate_only,
            _ => false,
        };
        let mut trial = validate_only.then(|| draft.clone());
        self.apply_operation(trial.as_mut().unwrap_or(&mut *draft), operation, &mut report)?;
        if validate_only {
            return Ok((Altered::Valid { version }, report.0));
        }
        super::audit::commit(draft, report.add_to(request.audit_records));
        if !request.request_id.is_empty() {
            draft.push(Kind::RequestCompleted(request.request_id));
        }
        Ok((Altered::Done { version: draft.version_so_far() }, report.0))
    }

    fn apply_operation(&self, draft: &mut Draft, operation: Operation, report: &mut Report) -> Result<()> {
        if !matches!(operation, Operation::AcceptDiskLoss(_) | Operation::FinishRestore(_)) {
            restore::check_finished(draft.image())?;
        }
        match operation {
            Operation::MoveReplicas(request) => move_replicas(draft, &request, report),
            Operation::CancelMoves(request) => {
                for_each(draft, &request.selectors, request.all, report, cancel)
            }
            Operation::BalanceReplicas(_) => super::balance::balance(draft, report),
            Operation::ElectLeaders(request) => {
                let elect = match request.r#type() {
                    ElectionType::Preferred => elect_preferred,
                    ElectionType::Unclean => elect_unclean,
                    ElectionType::Unspecified => return Err(invalid("an election is preferred or unclean")),
                };
                for_each(draft, &request.selectors, request.all, report, elect)
            }
            Operation::DrainBroker(request) => self.drain(draft, request.broker_id, report),
            Operation::UndrainBroker(request) => self.undrain(draft, request.broker_id, report),
            Operation::RemoveBroker(request) => self.remove_broker(draft, request.broker_id),
            Operation::AcceptDiskLoss(request) => {
                let broker = brokers::stopped(draft.image(), request.broker_id)?;
                self.accept_disk_loss(draft, &broker, report);
                Ok(())
            }
            Operation::FinishRestore(_)
                if draft.image().bucket_restore().is_some() && !draft.image().is_restoring() =>
            {
                bucket_restore::finish(draft, report)
            }
            Operation::FinishRestore(_) => restore::finish(draft, report),
        }
    }
}

fn check_count(named: usize) -> Result<()> {
    if named > MAX_LISTED {
        return Err(invalid(format!("a request may name at most {MAX_LISTED} partitions, not {named}")));
    }
    Ok(())
}

/// Changes each selected partition. One that needs no change is reported only if it was named.
fn for_each(
    draft: &mut Draft,
    selectors: &[PartitionSelector],
    all: bool,
    report: &mut Report,
    change: fn(&mut Draft, PartitionId) -> Result<()>,
) -> Result<()> {
    if all != selectors.is_empty() {
        return Err(invalid("either name some partitions, or ask for all"));
    }
    check_count(selectors.iter().map(|selector| selector.partitions.len().max(1)).sum())?;
    let image = draft.image().clone();
    let stored = image.topic_ids.iter().filter(|(_, id)| all && image.topics[*id].view.is_none());
    let everything = stored.map(|(name, _)| (name, &[][..]));
    let mut whole_topics = std::collections::BTreeSet::new();
    for (name, named) in everything.chain(selectors.iter().map(|one| (&one.topic, &one.partitions[..]))) {
        if named.is_empty() && !whole_topics.insert(name) {
            continue;
        }
        let topic = stored_topic(&image, name);
        let indexes = match &topic {
            Ok(topic) if named.is_empty() => topic.indexed().map(|(index, _)| index).collect(),
            Err(error) if named.is_empty() => {
                report.refused(name, None, error.clone());
                continue;
            }
            _ => named.to_vec(),
        };
        for index in indexes {
            let key = topic
                .clone()
                .and_then(|topic| topic.partition(index).map(|_| PartitionId::new(topic.id, index)));
            match key.and_then(|key| change(draft, key).map(|()| key)) {
                Ok(key) => report.changed(draft.image(), key),
                Err(error)
                    if named.is_empty()
                        && matches!(
                            error.code(),
                            ErrorCode::ElectionNotNeeded | ErrorCode::NoMoveInProgress
                        ) => {}
                Err(error) => report.refused(name, Some(index), error),
            }
        }
    }
    Ok(())
}

fn move_replicas(draft: &mut Draft, request: &MoveReplicasRequest, report: &mut Report) -> Result<()> {
    check_count(request.moves.len())?;
    for one in &request.moves {
        match move_one(draft, one, request.keep_replication_factor) {
            Ok(key) => report.changed(draft.image(), key),
            Err(error) => report.refused(&one.topic, Some(one.partition), error),
        }
    }
    Ok(())
}

fn move_one(draft: &mut Draft, request: &ReplicaMove, keep_factor: bool) -> Result<PartitionId> {
    let image = draft.image();
    let topic = stored_topic(image, &request.topic)?;
    let partition = topic.partition(request.partition)?;
    let key = PartitionId::new(topic.id, request.partition);
    let target: Vec<_> = request.replicas.iter().copied().map(NodeId).collect();
    super::placement::check_replicas(image, &target)?;
    let factor = partition.target_replicas().count();
    if keep_factor && target.len() != factor {
        let message =
            format!("the move would change the replication factor from {factor} to {}", target.len());
        return Err(Error::new(ErrorCode::InvalidReplicationFactor, message));
    }
    if let Some(id) = target.iter().find(|id| image.brokers[*id].draining && !partition.replicas.contains(id))
    {
        let message =
            format!("broker {id} is drained; `anabranch cluster drain {id} --undo` lets it have replicas");
        return Err(Error::new(ErrorCode::InvalidPlacement, message));
    }
    moves::start_as(draft, key, &target, Origin::Operator).map(|()| key)
}

fn cancel(draft: &mut Draft, key: PartitionId) -> Result<()> {
    if !partition_at(draft.image(), key).is_moving() {
        return Err(Error::new(ErrorCode::NoMoveInProgress, "it is not moving"));
    }
    moves::cancel_as(draft, key, Origin::Operator)
}

/// Asks the leader to hand over, which it does once the preferred replica has every write.
fn elect_preferred(draft: &mut Draft, key: PartitionId) -> Result<()> {
    let partition = partition_at(draft.image(), key);
    let preferred = partition.replicas[0];
    if partition.leader == Some(preferred) {
        return Err(Error::new(ErrorCode::ElectionNotNeeded, "its preferred replica leads it already"));
    }
    if !partition.in_sync_replicas.contains(&preferred) {
        let message = format!("its preferred replica, on broker {preferred}, is not in sync");
        return Err(Error::new(ErrorCode::NoCandidate, message));
    }
    let leader = partition.leader.and_then(|id| Some((id, draft.image().brokers[&id].details.as_ref()?)));
    if let Some((id, _)) = leader.filter(|(_, details)| details.max_version < HANDOVER_VERSION) {
        return Err(refused(format!("its leader, broker {id}, is too old to hand over; upgrade it first")));
    }
    change_partition(draft, key, |partition| {
        partition.successor = Some(preferred);
        false
    });
    Ok(())
}

pub(super) fn elect_unclean(draft: &mut Draft, key: PartitionId) -> Result<()> {
    let image = draft.image();
    let partition = partition_at(draft.image(), key);
    if partition.leader.is_some() {
        return Err(Error::new(ErrorCode::ElectionNotNeeded, "it has a leader"));
    }
    let is_live = |id| image.brokers.get(&id).is_some_and(|one| one.live);
    let none = || Error::new(ErrorCode::NoCandidate, "none of its replicas is on a running broker");
    let chosen = unclean::best_replica(partition, is_live).ok_or_else(none)?;
    change_partition(draft, key, |partition| {
        unclean::elect(partition, chosen);
        false
    });
    Ok(())
}
