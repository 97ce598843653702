//! The internal RPCs on partitions, which coordinators and other brokers' gateways call.

use anabranch_api::internal::inspection::Find;
use anabranch_api::internal::partition_service_server::{PartitionService, PartitionServiceServer};
use anabranch_api::internal::{
    AppendRequest, AppendResponse, FoundRecord, InspectRequest, InspectResponse, Inspected, Inspection,
    PartitionKey, ReadRequest, ReadResponse, TrimRequest, TrimResponse,
};
use anabranch_api::{Error, ErrorCode, Result, TopicId, sized};
use anabranch_log::ReadError;
use anabranch_record::Offset;
use tonic::{Request, Response, Status};

use crate::errors::{self, blocking};
use crate::partition::{Leading, PartitionId};
use crate::{Acks, Append, Broker};

const MAX_READ_BYTES: usize = 16 << 20;

impl Broker {
    /// The service for the internal port.
    pub fn partition_service(&self) -> PartitionServiceServer<Self> {
        sized!(PartitionServiceServer::new(self.clone()))
    }

    fn inspect_one(&self, inspection: Inspection) -> Result<Inspected> {
        let partition = self.partition(id_of(inspection.partition)?)?;
        let Leading { leadership, high_watermark, .. } = partition.serving()?;
        let (log, start) = (&partition.log, partition.log.start_offset());
        let found = match inspection.find {
            None => Ok(None),
            Some(Find::TimestampMs(timestamp)) => log.offset_for_time(timestamp, high_watermark),
            Some(Find::Offset(offset)) if Offset(offset).max(start) >= high_watermark => Ok(None),
            Some(Find::Offset(offset)) => {
                let offset = Offset(offset).max(start);
                log.timestamp_at(offset).map(|timestamp| Some((offset, timestamp?)))
            }
        };
        let epoch_at = |offset| log.epoch_at(offset).map(|epoch| epoch.0);
        let found = found.map_err(|error| partition.explain(errors::from_read(error)))?;
        Ok(Inspected {
            error: None,
            log_start_offset: start.0,
            high_watermark: high_watermark.0,
            leader_epoch: leadership.epoch.0,
            start_leader_epoch: epoch_at(start),
            found: found.map(|(offset, timestamp_ms)| FoundRecord {
                offset: offset.0,
                timestamp_ms,
                leader_epoch: epoch_at(offset),
            }),
        })
    }

    fn read_from(&self, request: ReadRequest) -> Result<ReadResponse> {
        let partition = self.partition(id_of(request.partition)?)?;
        let high_watermark = partition.serving()?.high_watermark;
        let max_bytes = usize::try_from(request.max_bytes).unwrap_or(0).min(MAX_READ_BYTES);
        let mut from = Offset(request.offset);
        let read = loop {
            match partition.log.read(from, high_watermark, max_bytes, true) {
                Err(ReadError::OutOfRange { start, .. }) if from < start => from = start,
                read => break read.map_err(|error| partition.explain(errors::from_read(error)))?,
            }
        };
        Ok(ReadResponse {
            batches: read.bytes,
            next_offset: read.next_offset.0,
            high_watermark: high_watermark.0,
        })
    }

    fn trim_to(&self, request: TrimRequest) -> Result<TrimResponse> {
        let partition = self.partition(id_of(request.partition)?)?;
        let high_watermark = partition.serving()?.high_watermark;
        // This is how people get out of a full disk, and it has a file to write first.
        self.inner.space.make_room();
        let start = partition.log.delete_before(request.before_offset.map_or(high_watermark, Offset));
        Ok(TrimResponse {
            log_start_offset: start.map_err(|error| partition.explain(errors::from_store(error)))?.0,
        })
    }
}

fn id_of(key: Option<PartitionKey>) -> Result<PartitionId> {
    let key = key.ok_or_else(|| Error::new(ErrorCode::InvalidRequest, "the request names no partition"))?;
    Ok(PartitionId { topic: TopicId::try_from(&key.topic_id)?, index: key.partition })
}

#[tonic::async_trait]
impl PartitionService for Broker {
    async fn append(&self, request: Request<AppendRequest>) -> Result<Response<AppendResponse>, Status> {
        let AppendRequest { partition, batch, writer_epoch, expected_offset } = request.into_inner();
        let mut appender = self.appender();
        appender.expected_offset = expected_offset.map(Offset);
        appender.submit(vec![Append {
            id: 0,
            partition: id_of(partition)?,
            round: 0,
            acks: Acks::All,
            batch,
            writer_epoch,
        }])?;
        let outcome = std::future::poll_fn(|cx| appender.poll_outcomes(cx)).await.remove(0);
        Ok(Response::new(AppendResponse { base_offset: outcome.result?.base_offset.0 }))
    }

    async fn read(&self, request: Request<ReadRequest>) -> Result<Response<ReadResponse>, Status> {
        let broker = self.clone();
        Ok(Response::new(blocking(move || broker.read_from(request.into_inner())).await??))
    }

    async fn inspect(&self, request: Request<InspectRequest>) -> Result<Response<InspectResponse>, Status> {
        let broker = self.clone();
        let failed = |error: Error| Inspected { error: Some(error.into()), ..Inspected::default() };
        let inspections = request.into_inner().inspections.into_iter();
        let results =
            blocking(move || inspections.map(|one| broker.inspect_one(one).unwrap_or_else(failed)).collect());
        Ok(Response::new(InspectResponse { results: results.await? }))
    }

    async fn trim(&self, request: Request<TrimRequest>) -> Result<Response<TrimResponse>, Status> {
        let broker = self.clone();
        Ok(Response::new(blocking(move || broker.trim_to(request.into_inner())).await??))
    }
}
