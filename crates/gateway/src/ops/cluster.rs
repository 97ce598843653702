//! An operator's changes to the cluster, which the metadata service makes, and the progress of moves.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anabranch_api::internal::inspection::Query;
use anabranch_api::internal::operate_request::Operation;
use anabranch_api::internal::{self, InspectRequest, Inspected, Inspection, OperateRequest, PartitionKey};
use anabranch_api::{NodeId, Result, v1};
use anabranch_cluster::image::{Partition, Topic};
use anabranch_cluster::security::{Operation as Right, Resource};
use anabranch_cluster::{Caller, Image};
use anabranch_server::{GrpcCaller, unique_id};
use futures_util::future::join_all;
use futures_util::{Stream, StreamExt};
use tonic::Status;

use super::{Gateway, METADATA_TIMEOUT, invalid};
use crate::audit::Action;

const MAX_MOVES_LISTED: usize = 1000;
const PROGRESS_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) fn numbers(ids: &[NodeId]) -> Vec<i32> {
    ids.iter().map(|id| id.0).collect()
}

impl Gateway {
    /// Has the metadata service make a change, and returns once this broker shows it.
    pub async fn operate(&self, caller: &Caller, mut operation: Operation) -> Result<v1::PartitionChanges> {
        self.authorize(caller, Right::Alter, Resource::Cluster)?;
        let request_id = std::mem::take(match &mut operation {
            Operation::MoveReplicas(request) => &mut request.request_id,
            Operation::CancelMoves(request) => &mut request.request_id,
            Operation::BalanceReplicas(request) => &mut request.request_id,
            Operation::ElectLeaders(request) => &mut request.request_id,
            Operation::DrainBroker(request) => &mut request.request_id,
            Operation::UndrainBroker(request) => &mut request.request_id,
            Operation::RemoveBroker(request) => &mut request.request_id,
            Operation::AcceptDiskLoss(request) => &mut request.request_id,
            Operation::FinishRestore(request) => &mut request.request_id,
        });
        // Our own retries need one, even if the client makes none.
        let request_id = if request_id.is_empty() { unique_id() } else { request_id };
        let hands_over = matches!(&operation, Operation::ElectLeaders(election) if election.r#type() == v1::ElectionType::Preferred);
        let attempt = self.attempt(caller, Action::of_operation(&operation));
        let request =
            &OperateRequest { request_id, operation: Some(operation), audit_records: attempt.records() };
        let done = self
            .metadata
            .call(METADATA_TIMEOUT, |mut stub| async move { stub.operate(request.clone()).await });
        let done = attempt.finish_committed(done.await)?;
        self.image_showing(done.version).await?;
        let changes = done.changes.unwrap_or_default();
        Ok(if hands_over { self.await_handovers(changes).await } else { changes })
    }

    pub(crate) async fn raise_version(
        &self,
        caller: &Caller,
        request: v1::RaiseVersionRequest,
    ) -> Result<()> {
        self.authorize(caller, Right::Alter, Resource::Cluster)?;
        let attempt = self
            .attempt(caller, Action::on("RaiseVersion", Resource::Cluster).with("version", request.version));
        let request = &internal::SetVersionRequest {
            cluster_version: request.version,
            audit_records: attempt.records(),
        };
        let done = self
            .metadata
            .call(METADATA_TIMEOUT, |mut stub| async move { stub.set_version(request.clone()).await });
        self.image_showing(attempt.finish_committed(done.await)?.version).await.map(drop)
    }

    pub(crate) async fn replace_metadata_node(
        &self,
        caller: &Caller,
        request: v1::ReplaceMetadataNodeRequest,
    ) -> Result<()> {
        self.authorize(caller, Right::Alter, Resource::Cluster)?;
        let id = request.node_id.ok_or_else(|| invalid("the request must name a metadata node"))?;
        let attempt = self.attempt(caller, Action::on_other("ReplaceMetadataNode", "MetadataNode", id));
        let request = internal::ReplaceNodeRequest { id };
        let done =
            self.metadata.call(METADATA_TIMEOUT, |mut stub| async move { stub.replace_node(request).await });
        attempt.finish(done.await).map(drop)
    }

    /// Adds metadata nodes to the quorum or removes them, and returns its voters.
    pub(crate) async fn resize_quorum(
        &self,
        caller: &Caller,
        request: internal::ResizeQuorumRequest,
    ) -> Result<Vec<i32>> {
        self.authorize(caller, Right::Alter, Resource::Cluster)?;
        if request.node_ids.is_empty() {
            return Err(invalid("the request must name a metadata node"));
        }
        let name = if request.removes { "RemoveMetadataNodes" } else { "AddMetadataNodes" };
        let attempt = self.attempt(
            caller,
            Action::on(name, Resource::Cluster).with("ids", format_args!("{:?}", request.node_ids)),
        );
        let request = &request;
        let done = self
            .metadata
            .call(METADATA_TIMEOUT, |mut stub| async move { stub.resize_quorum(request.clone()).await });
        Ok(attempt.finish(done.await)?.voter_ids)
    }

    pub(crate) async fn back_up_metadata(
        &self,
        caller: &Caller,
    ) -> Result<impl Stream<Item = Result<v1::BackUpMetadataResponse, Status>> + use<>> {
        // A backup holds the users' verifiers, so the right to look is not enough.
        self.authorize(caller, Right::Alter, Resource::Cluster)?;
        let attempt = self.attempt(caller, Action::on("BackUpMetadata", Resource::Cluster));
        let request = internal::BackUpRequest {};
        let chunks =
            self.metadata.call(METADATA_TIMEOUT, |mut stub| async move { stub.back_up(request).await });
        Ok(attempt.finish(chunks.await)?.map(|part| Ok(v1::BackUpMetadataResponse { chunk: part?.chunk })))
    }

    pub(crate) async fn list_moves(
        &self,
        caller: &Caller,
        request: v1::ListMovesRequest,
    ) -> Result<v1::ListMovesResponse> {
        self.authorize(caller, Right::Describe, Resource::Cluster)?;
        let image = self.broker.image();
        let (count, first) = moving(&image, &request.selectors)?;
        let mut moves = Vec::new();
        let mut by_leader = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
        for (topic, index, partition) in first {
            let asked = image.leader_of(topic, index).map(|leader| {
                let (places, inspections) = by_leader.entry(leader).or_default();
                let key = PartitionKey { topic_id: topic.id.to_bytes(), partition: index };
                places.push(moves.len());
                inspections.push(Inspection {
                    partition: Some(key),
                    lane: None,
                    query: Some(Query::Earliest(true)),
                });
            });
            moves.push(v1::MoveProgress {
                topic: topic.name.clone(),
                partition: index,
                replicas: partition.target_replicas().map(|id| id.0).collect(),
                adding_replicas: numbers(&partition.adding_replicas),
                removing_replicas: numbers(&partition.removing_replicas),
                reason: partition.move_reason.into(),
                error: asked.err().map(Into::into),
                ..Default::default()
            });
        }
        let mut calls = Vec::new();
        for (leader, (_, inspections)) in &by_leader {
            let request = caller.request(InspectRequest { inspections: inspections.clone() });
            calls.push(self.call_leader(*leader, PROGRESS_TIMEOUT, |mut stub| async move {
                stub.inspect(request).await
            }));
        }
        for ((leader, (places, _)), response) in by_leader.iter().zip(join_all(calls).await) {
            match response {
                Ok(response) => places
                    .iter()
                    .zip(response.results)
                    .for_each(|(place, log)| measure(&mut moves[*place], leader.0, log)),
                Err(error) => {
                    places.iter().for_each(|place| moves[*place].error = Some(error.clone().into()))
                }
            }
        }
        Ok(v1::ListMovesResponse { count, moves })
    }
}

type Moving<'a> = (&'a Topic, i32, &'a Partition);

/// How many of the selected partitions are moving, and the first of them.
fn moving<'a>(image: &'a Image, selectors: &[v1::PartitionSelector]) -> Result<(i32, Vec<Moving<'a>>)> {
    let mut whole = BTreeSet::new();
    let mut named = BTreeSet::new();
    for selector in selectors {
        let topic = image.require_topic(&selector.topic)?.id;
        whole.extend(selector.partitions.is_empty().then_some(topic));
        named.extend(selector.partitions.iter().map(|index| (topic, *index)));
    }
    let topics = image.topic_ids.values().filter(|_| !image.is_restoring()).map(|id| &*image.topics[id]);
    let partitions = topics.flat_map(|topic| topic.indexed().map(move |(index, one)| (topic, index, one)));
    let mut moving = partitions.filter(|(topic, index, partition)| {
        partition.is_moving()
            && (selectors.is_empty() || whole.contains(&topic.id) || named.contains(&(topic.id, *index)))
    });
    let first: Vec<_> = moving.by_ref().take(MAX_MOVES_LISTED).collect();
    Ok(((first.len() + moving.count()) as i32, first))
}

/// Takes a replica to have the same part of the bytes as it has of the offsets.
fn measure(progress: &mut v1::MoveProgress, leader: NodeId, log: Inspected) {
    let offsets = log.high_watermark - log.log_start_offset;
    for id in &progress.adding_replicas {
        let reached = if *id == leader.0 { Some(&log.high_watermark) } else { log.follower_offsets.get(id) };
        let part = reached.map_or(0.0, |end| {
            if offsets > 0 { (end - log.log_start_offset) as f64 / offsets as f64 } else { 1.0 }
        });
        progress.total_bytes += log.size_bytes;
        progress.copied_bytes += (log.size_bytes as f64 * part.clamp(0.0, 1.0)) as i64;
    }
    progress.error = log.error;
}
