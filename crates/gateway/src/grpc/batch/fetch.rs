//! `FetchBatches`: a stream's credit, and its messages as a fetch stream's cursors.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};

use anabranch_api::v1::{FetchBatchesRequest, FetchBatchesResponse, FetchCursor, FetchedChunk};
use anabranch_api::{Result, TopicId};
use anabranch_cluster::{Caller, PartitionId};
use anabranch_record::{LeaderEpoch, Offset};
use anabranch_transport::bulk::Messages;
use futures_util::{Stream, StreamExt, stream};

use crate::fetch::{Chunk, Cursor, FetchOptions, FetchStream, Isolation, Locality, MemoryPolicy, Throttling};
use crate::{Gateway, LeaderCheck};

const OPTIONS: FetchOptions = FetchOptions {
    leader_check: LeaderCheck::Partition,
    memory: MemoryPolicy::ReserveAll,
    throttling: Throttling::BeforeResponse,
};
/// How much one response holds, unless a single batch is larger.
const RESPONSE_BYTES: i64 = 512 << 10;

/// It ends when the client closes its side.
struct FetchCall {
    requests: Messages<FetchBatchesRequest>,
    stream: FetchStream,
    credit_bytes: i64,
}

pub(super) fn start(
    gateway: Arc<Gateway>,
    caller: Caller,
    requests: Messages<FetchBatchesRequest>,
) -> impl Stream<Item = Result<FetchBatchesResponse>> {
    let call = FetchCall { requests, stream: FetchStream::new(gateway, caller, OPTIONS), credit_bytes: 0 };
    stream::try_unfold(
        call,
        |mut call| async move { Ok(call.next().await?.map(|response| (response, call))) },
    )
}

impl FetchCall {
    async fn next(&mut self) -> Result<Option<FetchBatchesResponse>> {
        while poll_fn(|cx| self.poll_ready(cx)).await? {
            let chunks = self.stream.read(self.credit_bytes.clamp(0, RESPONSE_BYTES) as usize).await?;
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

    /// Takes in the client's requests until there is something to read, or with `false` until there are no more.
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<bool>> {
        while self.stream.takes_requests()
            && let Poll::Ready(request) = self.requests.poll_next_unpin(cx)
        {
            let Some(request) = request.transpose()? else { return Poll::Ready(Ok(false)) };
            self.credit_bytes = self.credit_bytes.saturating_add(request.credit_bytes.max(0));
            self.stream.close(&request.close);
            for cursor in &request.open {
                let locality = self.stream.locality(&cursor.rack);
                self.stream.open(to_cursor(cursor, locality)?)?;
            }
        }
        self.stream.poll_ready(cx, self.credit_bytes > 0).map_ok(|()| true)
    }
}

fn to_cursor(cursor: &FetchCursor, locality: Locality) -> Result<Cursor> {
    Ok(Cursor {
        id: cursor.id,
        partition: PartitionId { topic: TopicId::try_from(&cursor.topic_id)?, index: cursor.partition },
        offset: Offset(cursor.offset),
        leader_epoch: cursor.leader_epoch.map(LeaderEpoch),
        isolation: if cursor.read_uncommitted { Isolation::Uncommitted } else { Isolation::Committed },
        locality,
        leader_only: cursor.leader_only,
    })
}

fn to_chunk(Chunk { cursor: cursor_id, result }: Chunk) -> FetchedChunk {
    match result {
        Ok(fetched) => FetchedChunk {
            cursor_id,
            next_offset: fetched.next_offset.0,
            high_watermark: fetched.offsets.high_watermark.0,
            log_start_offset: fetched.offsets.log_start_offset.0,
            stable_offset: fetched.offsets.last_stable_offset.0,
            preferred_read_replica: fetched.preferred_read_replica.map(|id| id.0),
            error: None,
            batches: fetched.batches,
        },
        Err(error) => FetchedChunk { cursor_id, error: Some(error.into()), ..FetchedChunk::default() },
    }
}
