//! Finding offsets and deleting records, each at the partition's leader.

use std::collections::BTreeMap;
use std::time::Duration;

use anabranch_api::internal::inspection::Query;
use anabranch_api::internal::partition_service_client::PartitionServiceClient;
use anabranch_api::internal::{InspectRequest, Inspected, Inspection, PartitionKey, TrimRequest};
use anabranch_api::v1::offset_spec::Spec;
use anabranch_api::{Error, ErrorCode, NodeId, Result, v1};
use anabranch_cluster::Caller;
use anabranch_cluster::config::MAX_PARTITIONS_PER_TOPIC;
use anabranch_cluster::security::{Operation, Resource};
use anabranch_server::GrpcCaller;
use anabranch_transport::sized;
use futures_util::future::join_all;
use tonic::transport::Channel;
use tonic::{Response, Status};

use super::{Gateway, invalid, unreachable_as};
use crate::audit::Action;

/// It is below the SDKs' own timeout, so that one silent leader does not cost them the other answers.
pub(super) const INSPECT_TIMEOUT: Duration = Duration::from_secs(4);
pub(crate) const WRITE_TIMEOUT: Duration = Duration::from_secs(10);

impl Gateway {
    /// Calls a broker's internal port.
    pub(crate) async fn call_leader<T, F>(
        &self,
        (id, address): (NodeId, &str),
        time_limit: Duration,
        call: impl FnOnce(PartitionServiceClient<Channel>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let stub = sized!(PartitionServiceClient::new(self.peers.channel(address)?));
        let silent =
            |_| Error::new(ErrorCode::TimedOut, format!("broker {id} gave no answer within {time_limit:?}"));
        let response = tokio::time::timeout(time_limit, call(stub)).await.map_err(silent)?;
        Ok(response
            .map_err(unreachable_as(ErrorCode::LeaderNotAvailable, format!("broker {id}")))?
            .into_inner())
    }

    pub(crate) async fn list_offsets(
        &self,
        caller: &Caller,
        request: v1::ListOffsetsRequest,
    ) -> Result<v1::ListOffsetsResponse> {
        self.authorize(caller, Operation::Describe, Resource::Topic(&request.topic))?;
        let image = self.broker.image();
        let topic = image.require_topic(&request.topic)?;
        super::topics::check_restored(&image, topic)?;
        let spec = request
            .spec
            .and_then(|spec| spec.spec)
            .ok_or_else(|| invalid("say which offset: earliest, latest or a time"))?;
        let query = match spec {
            Spec::TimestampMs(timestamp) => Some(Query::TimestampMs(timestamp)),
            Spec::Earliest(_) => Some(Query::Earliest(true)),
            Spec::Latest(_) | Spec::Stable(_) => None,
        };
        let partitions = match request.partitions.len() {
            0 => (0..topic.partition_count() as i32).collect(),
            count if count <= MAX_PARTITIONS_PER_TOPIC as usize => request.partitions,
            _ => return Err(invalid(format!("ask for at most {MAX_PARTITIONS_PER_TOPIC} partitions"))),
        };

        let mut offsets = Vec::with_capacity(partitions.len());
        let mut by_leader: BTreeMap<_, Vec<usize>> = BTreeMap::new();
        for &partition in &partitions {
            let leader = image.leader_of(topic, partition);
            let error = leader.map(|leader| by_leader.entry(leader).or_default().push(offsets.len())).err();
            offsets.push(v1::PartitionOffset {
                partition,
                error: error.map(Into::into),
                ..Default::default()
            });
        }
        let mut calls = Vec::new();
        for (leader, places) in &by_leader {
            let key =
                |place: &usize| PartitionKey { topic_id: topic.id.to_bytes(), partition: partitions[*place] };
            let inspections = places
                .iter()
                .map(|place| Inspection { partition: Some(key(place)), lane: None, query: query.clone() })
                .collect();
            let request = caller.request(InspectRequest { inspections });
            calls.push(self.call_leader(*leader, INSPECT_TIMEOUT, |mut stub| async move {
                stub.inspect(request).await
            }));
        }
        for (places, response) in by_leader.values().zip(join_all(calls).await) {
            match response {
                Ok(response) => places
                    .iter()
                    .zip(response.results)
                    .for_each(|(place, found)| answer(&mut offsets[*place], spec, found)),
                Err(error) => {
                    places.iter().for_each(|place| offsets[*place].error = Some(error.clone().into()))
                }
            }
        }
        for offset in &mut offsets {
            self.hide_relatives_in(caller, &topic.name, &mut offset.error);
        }
        Ok(v1::ListOffsetsResponse { offsets })
    }

    pub async fn delete_records(
        &self,
        caller: &Caller,
        request: v1::DeleteRecordsRequest,
    ) -> Result<v1::DeleteRecordsResponse> {
        self.authorize(caller, Operation::Delete, Resource::Topic(&request.topic))?;
        let action = Action::on("DeleteRecords", Resource::Topic(&request.topic))
            .with("partition", request.partition)
            .with_optional("before-offset", request.before_offset);
        self.attempt(caller, action).finish(self.trim(caller, request).await)
    }

    async fn trim(
        &self,
        caller: &Caller,
        request: v1::DeleteRecordsRequest,
    ) -> Result<v1::DeleteRecordsResponse> {
        let image = self.broker.image();
        let topic = image.require_topic(&request.topic)?;
        image
            .refuse_lanes(topic, "delete the records of")
            .map_err(|error| self.hide_relatives(caller, &topic.name, error))?;
        topic.refuse_mirrored("starts where its source does")?;
        let config = image.topic_config(topic);
        if topic.is_audit_topic() {
            return Err(Error::new(
                ErrorCode::NotAllowed,
                "audit records go only by their topic's retention",
            ));
        }
        if topic.internal || (config.compact && !config.delete) {
            let message = format!(
                "records of {:?} cannot be deleted, because its cleanup.policy lacks delete",
                topic.name
            );
            return Err(Error::new(ErrorCode::NotAllowed, message));
        }
        let before_offset = match request.before_offset {
            Some(-1) => None,
            Some(offset @ 0..) => Some(offset),
            _ => return Err(invalid("before_offset must be an offset, or -1 for the high watermark")),
        };
        let partition = Some(PartitionKey { topic_id: topic.id.to_bytes(), partition: request.partition });
        let trim = caller.request(TrimRequest { partition, before_offset });
        topic.check_partition(request.partition)?;
        let leader = image.leader_of(topic, request.partition)?;
        let trimmed =
            self.call_leader(leader, WRITE_TIMEOUT, |mut stub| async move { stub.trim(trim).await }).await?;
        Ok(v1::DeleteRecordsResponse { log_start_offset: trimmed.log_start_offset })
    }
}

fn answer(offset: &mut v1::PartitionOffset, spec: Spec, inspected: Inspected) {
    (offset.offset, offset.leader_epoch, offset.timestamp_ms) = match (spec, inspected.found) {
        _ if inspected.error.is_some() => (None, None, None),
        (Spec::Earliest(_), _) => (Some(inspected.log_start_offset), inspected.start_leader_epoch, None),
        (Spec::Latest(_), _) => (Some(inspected.high_watermark), Some(inspected.leader_epoch), None),
        (Spec::Stable(_), _) => (Some(inspected.stable_offset), inspected.stable_leader_epoch, None),
        (Spec::TimestampMs(_), Some(found)) => {
            (Some(found.offset), found.leader_epoch, Some(found.timestamp_ms))
        }
        (Spec::TimestampMs(_), None) => (None, None, None),
    };
    offset.size_bytes = inspected.error.is_none().then_some(inspected.size_bytes);
    offset.remote_bytes = inspected.remote_bytes;
    offset.error = inspected.error;
}
