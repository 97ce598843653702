//! `ProduceBatches`: a stream's credit, and its messages as a produce session's batches.

use std::sync::Arc;
use std::task::{Context, Poll, ready};

use anabranch_api::v1::{self, BatchResult, ProduceBatchesRequest, ProduceBatchesResponse};
use anabranch_api::{Result, TopicId};
use anabranch_cluster::Caller;
use anabranch_transport::bulk::Messages;
use futures_util::{FutureExt, Stream, StreamExt, stream};

use super::window::{MAX_WINDOW_BYTES, Window};
use crate::grpc::invalid;
use crate::produce::{Acks, AppendOutcome, ProduceParams, ProduceSession, ProducedBatch, TransactionFlow};
use crate::{Gateway, LeaderCheck, Throttle, TopicRef};

/// The smallest batch is 68 bytes, so a client within its credit never has this many unanswered.
const MAX_UNANSWERED_BATCHES: usize = MAX_WINDOW_BYTES / 64;

/// It runs only while its responses are taken, so a client that stops reading is not read from.
struct ProduceCall {
    caller: Caller,
    /// Absent once the client has closed its side.
    requests: Option<Messages<ProduceBatchesRequest>>,
    session: ProduceSession,
    window: Window,
    throttle: Throttle,
}

pub(super) fn start(
    gateway: Arc<Gateway>,
    caller: Caller,
    requests: Messages<ProduceBatchesRequest>,
) -> impl Stream<Item = Result<ProduceBatchesResponse>> {
    let window = Window::open(gateway.clone(), &caller);
    let opening = ProduceBatchesResponse { results: Vec::new(), credit_bytes: window.bytes as i64 };
    let session = ProduceSession::new(gateway, LeaderCheck::Partition);
    let mut call =
        ProduceCall { caller, requests: Some(requests), session, window, throttle: Throttle::default() };
    stream::iter([Ok(opening)]).chain(stream::poll_fn(move |cx| call.poll(cx)))
}

impl ProduceCall {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<ProduceBatchesResponse>>> {
        loop {
            let queued = self.session.poll_queued(cx)?;
            if let Poll::Ready(outcomes) = self.session.poll_outcomes(cx) {
                let answered = outcomes.iter().map(|outcome| outcome.bytes).sum();
                let credit_bytes =
                    self.window.replenish(&self.caller, answered, self.session.unanswered_bytes()) as i64;
                let results = outcomes.into_iter().map(to_result).collect();
                return Poll::Ready(Some(Ok(ProduceBatchesResponse { results, credit_bytes })));
            }
            ready!(queued);
            ready!(self.throttle.poll_unpin(cx));
            let batches = self.session.unanswered_batches();
            let has_room =
                batches < MAX_UNANSWERED_BATCHES && self.session.unanswered_bytes() < self.window.bytes;
            match &mut self.requests {
                None if batches == 0 => return Poll::Ready(None),
                Some(requests) if has_room => match ready!(requests.poll_next_unpin(cx)) {
                    Some(request) => self.submit(request?)?,
                    None => self.requests = None,
                },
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
        let batches = request.batches.into_iter().map(from_message).collect::<Result<Vec<_>>>()?;
        let params = ProduceParams {
            acks,
            transactional_id: &request.transactional_id,
            flow: TransactionFlow::AddPartition,
            lease: None,
        };
        let submitted = self.session.submit(&self.caller, params, batches)?;
        assert!(submitted.rejected.is_empty(), "a batch with a round is refused in its turn");
        self.throttle = submitted.throttle;
        Ok(())
    }
}

fn from_message(batch: v1::ProducedBatch) -> Result<(TopicRef, [ProducedBatch; 1])> {
    let topic = TopicRef::Id(TopicId::try_from(&batch.topic_id)?);
    let v1::ProducedBatch { id, partition: index, round, batch: records, .. } = batch;
    Ok((topic, [ProducedBatch { id, index, round: Some(round), records, is_invalid: false }]))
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
