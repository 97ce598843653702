//! The internal RPCs on partitions, which coordinators and other brokers' gateways call.

use std::time::{Duration, Instant};

use anabranch_api::internal::partition_service_server::{PartitionService, PartitionServiceServer};
use anabranch_api::internal::{
    AppendRequest, AppendResponse, ConfirmLeadershipRequest, ConfirmLeadershipResponse, InspectRequest,
    InspectResponse, ReadRequest, ReadResponse, TrimRequest, TrimResponse, WriteMarkersRequest,
    WriteMarkersResponse,
};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_record::{Offset, TransactionNumber};
use anabranch_server::answer_each;
use anabranch_transport::sized;
use futures_util::stream::BoxStream;
use tonic::{Request, Response, Status, Streaming};

use crate::errors::{self, blocking};
use crate::inbox::Wakers;
use crate::partition::{Leader, Partition};
use crate::read::{Effort, Urgency};
use crate::{Acks, Append, Appender, Broker, Replicas, VerificationGuard};

const TRIM_POLL_INTERVAL: Duration = Duration::from_millis(2);
/// How long a trim lets a restore point go first. Otherwise frequent trims could prevent every one.
const TRIM_WAIT_FOR_BACKUP: Duration = Duration::from_secs(3);
const HOLD_POLL_INTERVAL: Duration = Duration::from_millis(1);
/// How much a trim decodes to find the lanes' last records, well within its caller's deadline.
const TRIM_NOTING_BYTES: usize = 256 << 20;

impl Broker {
    /// The service for the internal port.
    pub fn partition_service(&self) -> PartitionServiceServer<Self> {
        sized!(PartitionServiceServer::new(self.clone()))
    }
}

impl Appender {
    /// Submits the one batch of an internal call.
    pub fn submit_request(&mut self, request: AppendRequest) -> Result<()> {
        let AppendRequest { partition, batch, writer_epoch, expected_offset, transaction, is_new_epoch } =
            request;
        let guard =
            Ok(transaction
                .map(|number| VerificationGuard { number: TransactionNumber(number), is_new_epoch }));
        let partition = partition.try_into()?;
        self.expected_offset = expected_offset.map(Offset);
        self.submit(vec![Append {
            id: 0,
            partition,
            round: None,
            acks: Acks::All,
            batch,
            writer_epoch,
            guard,
        }])
    }
}

impl Replicas {
    /// Moves the start of a log that this broker leads. The followers do the same when they hear of it.
    pub fn trim(&self, request: TrimRequest) -> Result<TrimResponse> {
        let partition = self.partition(request.partition.try_into()?)?;
        let high_watermark = partition.serving()?.high_watermark;
        let offset = request.before_offset.map_or(high_watermark, Offset);
        Ok(TrimResponse { log_start_offset: self.trim_partition(&partition, offset)?.0 })
    }

    /// Returns the log start offset.
    pub(crate) fn trim_partition(&self, partition: &Partition, offset: Offset) -> Result<Offset> {
        if offset <= partition.log.high_watermark() {
            if partition.must_commit_start(offset) {
                let message = format!("the metadata has yet to record the new start of {partition}");
                return Err(Error::new(ErrorCode::Unavailable, message));
            }
            self.note_trim(partition, offset);
        }
        let start = partition.log.delete_records_before(offset).map(|_| partition.log_start_offset());
        partition.notify_feeds(&mut Wakers::default());
        start.map_err(|error| partition.explain(errors::from_store(error)))
    }

    pub(crate) fn note_trim(&self, partition: &Partition, offset: Offset) {
        // This is how people get out of a full disk, and it has a file to write first.
        self.make_room();
        self.note_deletion(partition, offset, Urgency::Now, &mut Effort::blocking(TRIM_NOTING_BYTES));
    }
}

impl Broker {
    async fn append_and_wait(self, request: AppendRequest) -> Result<AppendResponse, Status> {
        let partition = request.partition.clone().try_into()?;
        let mut appender = self.appender();
        appender.submit_request(request)?;
        let outcome = std::future::poll_fn(|cx| appender.poll_outcomes(cx)).await.remove(0);
        while self.inner.replicas.holds_answers(partition) {
            tokio::time::sleep(HOLD_POLL_INTERVAL).await;
        }
        Ok(AppendResponse { base_offset: outcome.result?.base_offset.0 })
    }
}

#[tonic::async_trait]
impl PartitionService for Broker {
    type AppendEachStream = BoxStream<'static, Result<AppendResponse, Status>>;

    async fn append(&self, request: Request<AppendRequest>) -> Result<Response<AppendResponse>, Status> {
        self.clone().append_and_wait(request.into_inner()).await.map(Response::new)
    }

    async fn append_each(
        &self,
        requests: Request<Streaming<AppendRequest>>,
    ) -> Result<Response<Self::AppendEachStream>, Status> {
        let broker = self.clone();
        Ok(answer_each(requests.into_inner(), move |request| broker.clone().append_and_wait(request)))
    }

    async fn read(&self, request: Request<ReadRequest>) -> Result<Response<ReadResponse>, Status> {
        let replicas = self.inner.replicas.clone();
        Ok(Response::new(blocking(move || replicas.read(request.into_inner())).await??))
    }

    async fn inspect(&self, request: Request<InspectRequest>) -> Result<Response<InspectResponse>, Status> {
        let results = Broker::inspect(self, request.into_inner().inspections).await?;
        Ok(Response::new(InspectResponse { results }))
    }

    async fn write_markers(
        &self,
        request: Request<WriteMarkersRequest>,
    ) -> Result<Response<WriteMarkersResponse>, Status> {
        Ok(Response::new(Broker::write_markers(self, request.into_inner()).await?))
    }

    async fn confirm_leadership(
        &self,
        request: Request<ConfirmLeadershipRequest>,
    ) -> Result<Response<ConfirmLeadershipResponse>, Status> {
        let replicas = self.inner.replicas.clone();
        Ok(Response::new(blocking(move || replicas.confirm_leadership(request.get_ref())).await??))
    }

    async fn trim(&self, request: Request<TrimRequest>) -> Result<Response<TrimResponse>, Status> {
        let replicas = self.inner.replicas.clone();
        let mut request = request.into_inner();
        let partition = replicas.partition(request.partition.clone().try_into()?)?;
        request.before_offset.get_or_insert(partition.serving()?.high_watermark.0);
        let patience = Instant::now() + TRIM_WAIT_FOR_BACKUP;
        while replicas.is_being_backed_up(partition.id) && Instant::now() < patience {
            tokio::time::sleep(TRIM_POLL_INTERVAL).await;
        }
        let prepare = {
            let replicas = replicas.clone();
            let request = request.clone();
            move || replicas.edit_before_trim(&request)
        };
        if let Some(edit) = blocking(prepare).await?? {
            self.edit_bucket(edit).await?;
        }
        let trimmed = blocking(move || replicas.trim(request)).await??;
        // Otherwise the records would be back if one of the followers took over. The caller's deadline ends the wait.
        let is_everywhere = |leader: &Leader| leader.has_started_everywhere(Offset(trimmed.log_start_offset));
        while partition.as_leader(is_everywhere) != Some(true) {
            partition.leading()?;
            tokio::time::sleep(TRIM_POLL_INTERVAL).await;
        }
        Ok(Response::new(trimmed))
    }
}
