//! `BatchService`: the credit of its two streams, and their messages as the broker's appends and cursors.

use std::collections::HashMap;
use std::convert::Infallible;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};

use anabranch_api::v1::{
    self, BatchResult, FetchBatchesRequest, FetchBatchesResponse, FetchCursor, FetchedChunk,
    InitProducerRequest, InitProducerResponse, ProduceBatchesRequest, ProduceBatchesResponse,
};
use anabranch_api::{Error, ErrorCode, NodeId, Result, TopicId};
use anabranch_broker::{Acks, Append, AppendOutcome, Appender, Chunk, Cursor, Isolation, Reader};
use anabranch_cluster::security::{Direction, Operation};
use anabranch_cluster::{Caller, PartitionId};
use anabranch_record::{LeaderEpoch, Offset};
use anabranch_server::GrpcCaller;
use anabranch_transport::BROKER_ID_HEADER;
use anabranch_transport::bulk::{self, Bulk, FETCH_BATCHES, INIT_PRODUCER, Messages, PRODUCE_BATCHES};
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, Stream, StreamExt, stream};
use tonic::body::Body;
use tonic::codegen::{Service, http};
use tonic::{Request, Status};

use super::doubts::Doubts;
use super::window::{MAX_WINDOW_BYTES, Window};
use super::{invalid, passed_on, split};
use crate::admission::SMALL_BYTES;
use crate::ops::{Cursors, Enlister, Flow, Gateway};

/// The smallest batch is 68 bytes, so a client within its credit never has this many unanswered.
const MAX_UNANSWERED_BATCHES: usize = MAX_WINDOW_BYTES / 64;
/// How much one fetch response holds, unless a single batch is larger.
const FETCH_RESPONSE_BYTES: i64 = 512 << 10;
const REFUSALS_PER_RESPONSE: usize = 1024;

type Start<Req, S> = fn(Arc<Gateway>, Caller, Messages<Req>) -> S;

/// It is routed by hand, since the generated server would copy every batch.
#[derive(Clone, Debug)]
pub(super) struct BatchServer(pub(super) Arc<Gateway>);

impl tonic::server::NamedService for BatchServer {
    const NAME: &str = v1::batch_service_server::SERVICE_NAME;
}

impl Service<http::Request<Body>> for BatchServer {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let (server, uri, request) = (self.clone(), request.uri().clone(), Request::from_http(request));
        Box::pin(async move {
            let response = match uri.path() {
                INIT_PRODUCER => server.init_producer(request).await,
                PRODUCE_BATCHES => server.serve(PRODUCE_BATCHES, request, Producing::start).await,
                FETCH_BATCHES => server.serve(FETCH_BATCHES, request, Fetching::start).await,
                _ => Err(Error::new(ErrorCode::Unsupported, "BatchService has no such method")),
            };
            Ok(response.unwrap_or_else(|error| Status::from(error).into_http()))
        })
    }
}

impl BatchServer {
    async fn init_producer(&self, request: Request<Body>) -> Result<http::Response<Body>> {
        let (caller, body) = split(request);
        // Read to its end, or dropping it would reset the call.
        let mut requests = Messages::<InitProducerRequest>::requests(body).at_most(SMALL_BYTES);
        while requests.next().await.transpose()?.is_some() {}
        let producer_id = self.0.init_producer(&caller).await?.0;
        Ok(bulk::respond(stream::iter([Ok(InitProducerResponse { producer_id, producer_epoch: 0 })])))
    }

    /// Serves a stream here, or relays it to the broker that it is meant for.
    async fn serve<
        Req: Bulk + Default,
        Res: Bulk + Default,
        S: Stream<Item = Result<Res>> + Send + 'static,
    >(
        &self,
        path: &'static str,
        request: Request<Body>,
        start: Start<Req, S>,
    ) -> Result<http::Response<Body>> {
        let broker = request.metadata().get(BROKER_ID_HEADER).map(|id| id.to_str().ok()?.parse().ok());
        let broker =
            broker.map(|id| id.ok_or_else(|| invalid("the anabranch-broker-id header is not a number")));
        let relay = broker.map_or(Ok(None), |id| self.0.relay_to(NodeId(id?)))?;
        let (caller, body) = split(request);
        let requests = Messages::requests(body).at_most(self.0.admission.limits.request_bytes);
        Ok(match relay {
            Some(channel) => {
                bulk::respond(bulk::call::<_, Res>(channel, path, caller.request(passed_on(requests))).await?)
            }
            None => bulk::respond(start(self.0.clone(), caller, requests)),
        })
    }
}

/// A produce stream. It runs only while its responses are taken, so a client that stops reading is not read from.
struct Producing {
    gateway: Arc<Gateway>,
    caller: Caller,
    /// Absent once the client has closed its side.
    requests: Option<Messages<ProduceBatchesRequest>>,
    appender: Appender,
    window: Window,
    /// Nothing is read until a pause for a quota is over.
    pause: Option<BoxFuture<'static, ()>>,
    enlister: Enlister,
    /// A request that waits for the coordinator, and has the enlister meanwhile. Those behind it wait too.
    enlisting: Option<BoxFuture<'static, (Enlister, Vec<Append>)>>,
}

impl Producing {
    fn start(
        gateway: Arc<Gateway>,
        caller: Caller,
        requests: Messages<ProduceBatchesRequest>,
    ) -> impl Stream<Item = Result<ProduceBatchesResponse>> {
        let (appender, window) = (gateway.appender(&caller), Window::open(gateway.clone(), &caller));
        let opening = ProduceBatchesResponse { results: Vec::new(), credit_bytes: window.bytes as i64 };
        let requests = Some(requests);
        let mut producing = Self {
            enlister: Enlister::default(),
            enlisting: None,
            gateway,
            caller,
            requests,
            appender,
            window,
            pause: None,
        };
        stream::iter([Ok(opening)]).chain(stream::poll_fn(move |cx| producing.poll(cx)))
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<ProduceBatchesResponse>>> {
        loop {
            if let Poll::Ready(outcomes) = self.appender.poll_outcomes(cx) {
                let answered = outcomes.iter().map(|outcome| outcome.bytes).sum();
                let credit_bytes =
                    self.window.settle(&self.caller, answered, self.appender.unanswered().1) as i64;
                let results = outcomes.into_iter().map(to_result).collect();
                return Poll::Ready(Some(Ok(ProduceBatchesResponse { results, credit_bytes })));
            }
            if let Some(enlisting) = &mut self.enlisting {
                let (enlister, appends) = std::task::ready!(enlisting.as_mut().poll(cx));
                (self.enlister, self.enlisting) = (enlister, None);
                self.appender.submit(appends)?;
                continue;
            }
            if let Some(pause) = &mut self.pause {
                std::task::ready!(pause.as_mut().poll(cx));
                self.pause = None;
            }
            let (batches, bytes) = self.appender.unanswered();
            match &mut self.requests {
                None if batches == 0 => return Poll::Ready(None),
                Some(requests) if batches < MAX_UNANSWERED_BATCHES && bytes < self.window.bytes => {
                    match std::task::ready!(requests.poll_next_unpin(cx)) {
                        Some(request) => self.submit(request?)?,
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
        let append = |batch: v1::ProducedBatch| -> Result<Append> {
            let partition =
                PartitionId { topic: TopicId::try_from(&batch.topic_id)?, index: batch.partition };
            Ok(Append {
                id: batch.id,
                partition,
                round: Some(batch.round),
                acks,
                batch: batch.batch,
                writer_epoch: None,
                permit: self
                    .gateway
                    .authorize_id(&self.caller, Operation::Write, partition.topic)
                    .map(|()| None),
            })
        };
        let mut appends = request.batches.into_iter().map(append).collect::<Result<Vec<_>>>()?;
        let bytes = appends.iter().map(|append| append.batch.len()).sum();
        let pause = self.gateway.throttle(&self.caller, Direction::Produce, bytes);
        if !pause.is_zero() {
            self.pause = Some(self.gateway.pause(pause).boxed());
        }
        self.appender.lease = Some(Arc::new(self.gateway.admission.requests.charge(bytes)));
        if !Enlister::concerns(&appends) {
            return self.appender.submit(appends);
        }
        let (gateway, caller, mut enlister) =
            (self.gateway.clone(), self.caller.clone(), std::mem::take(&mut self.enlister));
        self.enlisting = Some(Box::pin(async move {
            enlister.permit(&gateway, &caller, &request.transactional_id, Flow::Adds, &mut appends).await;
            (enlister, appends)
        }));
        Ok(())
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
    gateway: Arc<Gateway>,
    caller: Caller,
    cursors: Cursors,
    /// Cursors that the caller may not read, and has yet to be told of.
    refused: Vec<Chunk>,
    doubts: Doubts,
    requests: Messages<FetchBatchesRequest>,
    reader: Reader,
    credit_bytes: i64,
}

impl Fetching {
    fn start(
        gateway: Arc<Gateway>,
        caller: Caller,
        requests: Messages<FetchBatchesRequest>,
    ) -> impl Stream<Item = Result<FetchBatchesResponse>> {
        let next = |mut this: Self| async move { Ok(this.next().await?.map(|response| (response, this))) };
        let (reader, cursors, refused) = (gateway.reader(&caller), Cursors::default(), Vec::new());
        stream::try_unfold(
            Self {
                gateway,
                caller,
                cursors,
                refused,
                doubts: Doubts::default(),
                requests,
                reader,
                credit_bytes: 0,
            },
            next,
        )
    }

    async fn next(&mut self) -> Result<Option<FetchBatchesResponse>> {
        while poll_fn(|cx| self.poll_ready(cx)).await? {
            let chunks = if self.refused.is_empty() {
                self.read(self.credit_bytes.clamp(0, FETCH_RESPONSE_BYTES) as usize).await?
            } else {
                self.refused.split_off(self.refused.len().saturating_sub(REFUSALS_PER_RESPONSE))
            };
            let chunks: Vec<_> = chunks.into_iter().map(to_chunk).collect();
            self.credit_bytes -= chunks.iter().map(|chunk| chunk.batches.len() as i64).sum::<i64>();
            // Reads of lanes need not wait for anything, and a long backlog must not keep the thread.
            tokio::task::coop::consume_budget().await;
            if !chunks.is_empty() {
                return Ok(Some(FetchBatchesResponse { chunks }));
            }
        }
        Ok(None)
    }

    /// Rights are checked after the read, so that nothing written after one was taken away gets out.
    async fn read(&mut self, max_bytes: usize) -> Result<Vec<Chunk>> {
        let max_bytes =
            max_bytes.min(self.gateway.quota(&self.caller, Direction::Fetch).unwrap_or(usize::MAX));
        let room = self.gateway.admission.responses.acquire(max_bytes).await;
        let mut chunks = self.reader.read(max_bytes).await?;
        drop(room);
        let bytes = chunks.iter().flat_map(|chunk| &chunk.result).map(|fetched| fetched.batches.len()).sum();
        let pause = self.gateway.throttle(&self.caller, Direction::Fetch, bytes);
        if !pause.is_zero() {
            self.gateway.pause(pause).await;
        }
        chunks
            .iter()
            .filter(|chunk| chunk.result.is_err())
            .for_each(|chunk| self.cursors.close(chunk.cursor));
        let revoked: HashMap<_, _> =
            self.cursors.take_revoked(&self.gateway, &self.caller).into_iter().collect();
        if !revoked.is_empty() {
            self.reader.close(&Vec::from_iter(revoked.keys().copied()));
            chunks.retain(|chunk| !revoked.contains_key(&chunk.cursor));
            self.refused
                .extend(revoked.into_iter().map(|(cursor, error)| Chunk { cursor, result: Err(error) }));
        }
        Ok(chunks)
    }

    /// Takes in the client's requests until there is something to read, or with `false` until there are no more.
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<bool>> {
        while self.refused.is_empty()
            && !self.doubts.is_full()
            && let Poll::Ready(request) = self.requests.poll_next_unpin(cx)
        {
            let Some(request) = request.transpose()? else { return Poll::Ready(Ok(false)) };
            self.apply(request)?;
        }
        while let Poll::Ready((cursors, caught_up)) = self.doubts.poll_checked(&self.gateway, cx) {
            cursors.into_iter().try_for_each(|cursor| self.open_checked(cursor, caught_up))?;
        }
        if !self.refused.is_empty() {
            return Poll::Ready(Ok(true));
        }
        self.reader.poll_ready(cx, self.credit_bytes > 0).map(|()| Ok(true))
    }

    fn apply(&mut self, request: FetchBatchesRequest) -> Result<()> {
        self.credit_bytes = self.credit_bytes.saturating_add(request.credit_bytes.max(0));
        self.reader.close(&request.close);
        for id in request.close {
            self.cursors.close(id);
            self.doubts.close(id);
        }
        for cursor in &request.open {
            let cursor = to_cursor(cursor)?;
            if self.reader.is_past_end(&cursor)
                && self.gateway.authorize_id(&self.caller, Operation::Read, cursor.partition.topic).is_ok()
            {
                self.doubts.add(cursor);
            } else {
                self.open(cursor)?;
            }
        }
        Ok(())
    }

    fn open_checked(&mut self, cursor: Cursor, caught_up: bool) -> Result<()> {
        if caught_up || !self.reader.is_past_end(&cursor) {
            return self.open(cursor);
        }
        let message = format!(
            "this broker's log ends before offset {}, and it cannot confirm that it is still the leader",
            cursor.offset
        );
        self.refused
            .push(Chunk { cursor: cursor.id, result: Err(Error::new(ErrorCode::NotLeader, message)) });
        Ok(())
    }

    fn open(&mut self, cursor: Cursor) -> Result<()> {
        match self.cursors.open(&self.gateway, &self.caller, cursor.id, cursor.partition.topic) {
            Ok(()) => self.reader.open(cursor)?,
            Err(error) => self.refused.push(Chunk { cursor: cursor.id, result: Err(error) }),
        }
        Ok(())
    }
}

fn to_cursor(cursor: &FetchCursor) -> Result<Cursor> {
    Ok(Cursor {
        id: cursor.id,
        partition: PartitionId { topic: TopicId::try_from(&cursor.topic_id)?, index: cursor.partition },
        offset: Offset(cursor.offset),
        leader_epoch: cursor.leader_epoch.map(LeaderEpoch),
        isolation: if cursor.read_uncommitted { Isolation::Uncommitted } else { Isolation::Committed },
    })
}

fn to_chunk(Chunk { cursor: cursor_id, result }: Chunk) -> FetchedChunk {
    match result {
        Ok(fetched) => FetchedChunk {
            cursor_id,
            next_offset: fetched.next_offset.0,
            high_watermark: fetched.high_watermark.0,
            log_start_offset: fetched.log_start_offset.0,
            stable_offset: fetched.stable_offset.0,
            error: None,
            batches: fetched.batches,
        },
        Err(error) => FetchedChunk { cursor_id, error: Some(error.into()), ..FetchedChunk::default() },
    }
}
