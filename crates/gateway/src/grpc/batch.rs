//! `BatchService`: the credit of its two streams, and their messages as the broker's appends and cursors.

use std::future::poll_fn;
use std::task::{Context, Poll};

use anabranch_api::transport::BROKER_ID_HEADER;
use anabranch_api::v1::batch_service_client::BatchServiceClient;
use anabranch_api::v1::batch_service_server::BatchService;
use anabranch_api::v1::{
    self, BatchResult, FetchBatchesRequest, FetchBatchesResponse, FetchedChunk, InitProducerRequest,
    InitProducerResponse, ProduceBatchesRequest, ProduceBatchesResponse,
};
use anabranch_api::{Error, NodeId, Result, TopicId, sized};
use anabranch_broker::{Acks, Append, AppendOutcome, Appender, Chunk, Cursor, PartitionId, Reader};
use anabranch_record::{LeaderEpoch, Offset};
use futures_util::{StreamExt, stream};
use tonic::transport::Channel;
use tonic::{Request, Response, Status, Streaming};

use super::{Api, Responses, invalid, passed_back, passed_on, split};

/// How many bytes of batches one produce stream may have unanswered.
const PRODUCE_WINDOW_BYTES: usize = 8 << 20;
/// The smallest batch is 68 bytes, so a client within its credit never has this many unanswered.
const MAX_UNANSWERED_BATCHES: usize = PRODUCE_WINDOW_BYTES / 64;
/// How much one fetch response holds, unless a single batch is larger.
const FETCH_RESPONSE_BYTES: i64 = 512 << 10;

impl Api {
    /// The way to the broker that a stream is meant for, unless that is this one.
    fn relay<T>(&self, request: &Request<T>) -> Result<Option<BatchServiceClient<Channel>>> {
        let Some(header) = request.metadata().get(BROKER_ID_HEADER) else { return Ok(None) };
        let id = header.to_str().ok().and_then(|id| id.parse().ok());
        let id = id.ok_or_else(|| invalid("the anabranch-broker-id header is not a number"))?;
        Ok(self.gateway.relay_to(NodeId(id))?.map(|channel| sized!(BatchServiceClient::new(channel))))
    }
}

#[tonic::async_trait]
impl BatchService for Api {
    type ProduceBatchesStream = Responses<ProduceBatchesResponse>;
    type FetchBatchesStream = Responses<FetchBatchesResponse>;

    async fn init_producer(
        &self,
        request: Request<InitProducerRequest>,
    ) -> Result<Response<InitProducerResponse>, Status> {
        let id = self.gateway.init_producer(&split(request).0).await?;
        Ok(Response::new(InitProducerResponse { producer_id: id.0, producer_epoch: 0 }))
    }

    async fn produce_batches(
        &self,
        request: Request<Streaming<ProduceBatchesRequest>>,
    ) -> Result<Response<Self::ProduceBatchesStream>, Status> {
        let (relay, (caller, requests)) = (self.relay(&request)?, split(request));
        if let Some(mut leader) = relay {
            let responses =
                leader.produce_batches(caller.request(passed_on(requests))).await.map_err(Error::from)?;
            return Ok(Response::new(passed_back(responses.into_inner())));
        }
        let mut producing = Producing { requests: Some(requests), appender: self.gateway.appender(&caller) };
        let window =
            ProduceBatchesResponse { results: Vec::new(), credit_bytes: PRODUCE_WINDOW_BYTES as i64 };
        Ok(Response::new(
            stream::iter([Ok(window)]).chain(stream::poll_fn(move |cx| producing.poll(cx))).boxed(),
        ))
    }

    async fn fetch_batches(
        &self,
        request: Request<Streaming<FetchBatchesRequest>>,
    ) -> Result<Response<Self::FetchBatchesStream>, Status> {
        let (relay, (caller, requests)) = (self.relay(&request)?, split(request));
        if let Some(mut leader) = relay {
            let responses =
                leader.fetch_batches(caller.request(passed_on(requests))).await.map_err(Error::from)?;
            return Ok(Response::new(passed_back(responses.into_inner())));
        }
        let fetching = Fetching { requests, reader: self.gateway.reader(&caller), credit_bytes: 0 };
        let next = |mut fetching: Fetching| async move {
            Ok(fetching.next().await?.map(|response| (response, fetching)))
        };
        Ok(Response::new(stream::try_unfold(fetching, next).boxed()))
    }
}

/// A produce stream. It runs only while its responses are taken, so a client that stops reading is not read from.
struct Producing {
    /// Absent once the client has closed its side.
    requests: Option<Streaming<ProduceBatchesRequest>>,
    appender: Appender,
}

impl Producing {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<ProduceBatchesResponse, Status>>> {
        loop {
            if let Poll::Ready(outcomes) = self.appender.poll_outcomes(cx) {
                let credit_bytes = outcomes.iter().map(|outcome| outcome.bytes as i64).sum();
                let results = outcomes.into_iter().map(to_result).collect();
                return Poll::Ready(Some(Ok(ProduceBatchesResponse { results, credit_bytes })));
            }
            let (batches, bytes) = self.appender.unanswered();
            match &mut self.requests {
                None if batches == 0 => return Poll::Ready(None),
                Some(requests) if batches < MAX_UNANSWERED_BATCHES && bytes < PRODUCE_WINDOW_BYTES => {
                    match std::task::ready!(requests.poll_next_unpin(cx)) {
                        Some(request) => self.submit(request?).map_err(Status::from)?,
                        None => self.requests = None,
                    }
                }
                _ => return Poll::Pending,
            }
        }
    }

    fn submit(&mut self, request: ProduceBatchesRequest) -> Result<()> {
        let acks = match v1::Acks::try_from(request.acks) {
            Ok(v1::Acks::None | v1::Acks::Leader) => Acks::Leader,
            Ok(v1::Acks::All | v1::Acks::Unspecified) => Acks::All,
            Err(_) => return Err(invalid("`acks` has a value that this broker does not know")),
        };
        let append = |batch: v1::ProducedBatch| {
            let partition =
                PartitionId { topic: TopicId::try_from(&batch.topic_id)?, index: batch.partition };
            Ok(Append {
                id: batch.id,
                partition,
                round: batch.round,
                acks,
                batch: batch.batch,
                writer_epoch: None,
            })
        };
        self.appender.submit(request.batches.into_iter().map(append).collect::<Result<Vec<_>>>()?)
    }
}

fn to_result(AppendOutcome { id, result, .. }: AppendOutcome) -> BatchResult {
    match result {
        Ok(stored) => BatchResult {
            id,
            base_offset: Some(stored.base_offset.0),
            log_append_time_ms: stored.log_append_time_ms,
            error: None,
        },
        Err(error) => BatchResult { id, error: Some(error.into()), ..BatchResult::default() },
    }
}

/// A fetch stream. It ends when the client closes its side.
struct Fetching {
    requests: Streaming<FetchBatchesRequest>,
    reader: Reader,
    credit_bytes: i64,
}

impl Fetching {
    async fn next(&mut self) -> Result<Option<FetchBatchesResponse>, Status> {
        while poll_fn(|cx| self.poll_ready(cx)).await? {
            let chunks = self.reader.read(self.credit_bytes.clamp(0, FETCH_RESPONSE_BYTES) as usize).await?;
            let chunks: Vec<_> = chunks.into_iter().map(to_chunk).collect();
            self.credit_bytes -= chunks.iter().map(|chunk| chunk.batches.len() as i64).sum::<i64>();
            if !chunks.is_empty() {
                return Ok(Some(FetchBatchesResponse { chunks }));
            }
        }
        Ok(None)
    }

    /// Takes in the client's requests until there is something to read, or with `false` until there are no more.
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<bool, Status>> {
        while let Poll::Ready(request) = self.requests.poll_next_unpin(cx) {
            let Some(request) = request.transpose()? else { return Poll::Ready(Ok(false)) };
            self.apply(request).map_err(Status::from)?;
        }
        self.reader.poll_ready(cx, self.credit_bytes > 0).map(|()| Ok(true))
    }

    fn apply(&mut self, request: FetchBatchesRequest) -> Result<()> {
        self.credit_bytes = self.credit_bytes.saturating_add(request.credit_bytes.max(0));
        self.reader.close(&request.close);
        request.open.into_iter().try_for_each(|cursor| {
            self.reader.open(Cursor {
                id: cursor.id,
                partition: PartitionId {
                    topic: TopicId::try_from(&cursor.topic_id)?,
                    index: cursor.partition,
                },
                offset: Offset(cursor.offset),
                leader_epoch: cursor.leader_epoch.map(LeaderEpoch),
            })
        })
    }
}

fn to_chunk(Chunk { cursor: cursor_id, result }: Chunk) -> FetchedChunk {
    match result {
        Ok(fetched) => FetchedChunk {
            cursor_id,
            next_offset: fetched.next_offset.0,
            high_watermark: fetched.high_watermark.0,
            log_start_offset: fetched.log_start_offset.0,
            error: None,
            batches: fetched.batches,
        },
        Err(error) => FetchedChunk { cursor_id, error: Some(error.into()), ..FetchedChunk::default() },
    }
}
