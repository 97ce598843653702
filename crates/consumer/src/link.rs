//! One fetch stream to one broker. It keeps the stream's cursors as the fetcher wants them, and puts what
//! arrives in the buffer.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;

use anabranch_api::v1::{FetchBatchesRequest, FetchBatchesResponse, FetchCursor, FetchedChunk};
use anabranch_api::{NodeId, message};
use anabranch_client::routing::BrokerAddress;
use anabranch_transport::bulk::FETCH_BATCHES;
use futures_util::TryStreamExt;
use tokio::sync::{mpsc, watch};

use crate::buffer::{Chunk, SlotId};
use crate::builder::Settings;
use crate::credit::Credit;
use crate::handle::Shared;
use crate::read_replicas::Target;
use crate::{Error, ErrorCode, Isolation, Result};

/// The cursors that a stream should have, by id.
pub(crate) type Cursors = BTreeMap<u64, (SlotId, FetchCursor)>;

/// A cursor that the broker has ended, or that has brought a damaged chunk.
pub(crate) struct Ended {
    pub(crate) slot: SlotId,
    pub(crate) cursor: u64,
    /// The follower at which to go on, and from which offset.
    pub(crate) outcome: Result<(NodeId, i64)>,
}

/// Runs until the stream breaks, and returns why.
pub(crate) async fn run(
    shared: Arc<Shared>,
    broker: BrokerAddress,
    wanted: watch::Receiver<Cursors>,
    endings: mpsc::Sender<Ended>,
) -> Error {
    let (requests, mut responses) =
        match shared.client.open_stream::<_, FetchBatchesResponse>(&broker, FETCH_BATCHES, 1).await {
            Ok(opened) => opened,
            Err(error) => return error,
        };
    let credit = Credit::new(shared.settings.prefetch_bytes);
    let receiving = async {
        // The broker does not know of a damaged chunk, and sends the ones after it until the cursor is closed.
        let mut ended_cursors = BTreeSet::new();
        loop {
            let response = tokio::select! {
                biased;
                response = responses.try_next() => response?.ok_or_else(ended)?,
                error = shared.client.until_fenced(&broker.address) => return Err(error),
            };
            ended_cursors.retain(|cursor| wanted.borrow().contains_key(cursor));
            for chunk in response.chunks {
                let slot = wanted.borrow().get(&chunk.cursor_id).map(|(slot, _)| *slot);
                let slot = slot.filter(|_| !ended_cursors.contains(&chunk.cursor_id));
                if let Some(ending) = receive(&shared, &credit, slot, chunk) {
                    ended_cursors.insert(ending.cursor);
                    endings.send(ending).await.map_err(|_| ended())?;
                }
            }
        }
    };
    let outcome: Result<Infallible> = tokio::select! {
        outcome = receiving => outcome,
        outcome = send(&requests, wanted.clone(), &credit) => outcome,
    };
    let Err(error) = outcome;
    error.context(format_args!("broker {} at {}", broker.id, broker.address))
}

fn ended() -> Error {
    Error::new(ErrorCode::Unavailable, "the fetch stream ended")
}

/// Tells the broker of each change to the cursors, and gives it credit.
async fn send(
    requests: &mpsc::Sender<FetchBatchesRequest>,
    mut wanted: watch::Receiver<Cursors>,
    credit: &Credit,
) -> Result<Infallible> {
    let mut opened = Cursors::new();
    wanted.mark_changed();
    loop {
        let mut request = FetchBatchesRequest::default();
        tokio::select! {
            biased;
            changed = wanted.changed() => {
                changed.map_err(|_| ended())?;
                let wanted = wanted.borrow_and_update();
                request.close = opened.keys().filter(|id| !wanted.contains_key(id)).copied().collect();
                let new = wanted.iter().filter(|(id, _)| !opened.contains_key(id));
                request.open = new.map(|(_, (_, cursor))| cursor.clone()).collect();
                opened.clone_from(&wanted);
            }
            () = credit.ready() => {}
        }
        request.credit_bytes = credit.take() as i64;
        if requests.send(request).await.is_err() {
            // The response side has the reason.
            return std::future::pending().await;
        }
    }
}

fn receive(
    shared: &Shared,
    credit: &Arc<Credit>,
    slot: Option<SlotId>,
    chunk: FetchedChunk,
) -> Option<Ended> {
    let FetchedChunk {
        cursor_id: cursor,
        next_offset,
        high_watermark,
        stable_offset,
        batches,
        error,
        preferred_read_replica,
        ..
    } = chunk;
    let loan = credit.lend(batches.len());
    let slot = slot?;
    let damage = anabranch_record::batches(&batches)
        .find_map(|batch| batch.and_then(|batch| batch.verify_crc()).err());
    let damage = damage.map(|damage| Error::new(ErrorCode::CorruptBatch, damage.to_string()));
    if let Some(error) = error.map(Error::from).or(damage) {
        return Some(Ended { slot, cursor, outcome: Err(error) });
    }
    let end =
        if shared.settings.isolation == Isolation::ReadCommitted { stable_offset } else { high_watermark };
    shared.with(|buffer| buffer.receive(slot, cursor, Chunk { batches, next_offset, loan }, end));
    preferred_read_replica.map(|id| Ended { slot, cursor, outcome: Ok((NodeId(id), next_offset)) })
}

/// A cursor for the broker.
pub(crate) fn cursor(
    id: u64,
    slot: &crate::buffer::Slot,
    offset: i64,
    leader_epoch: i32,
    target: Target,
    settings: &Settings,
) -> FetchCursor {
    let topic_id = slot.topic_id.to_bytes();
    let partition = slot.partition.partition();
    message!(FetchCursor {
        id,
        topic_id,
        partition,
        offset,
        leader_epoch: Some(leader_epoch),
        read_uncommitted: settings.isolation == Isolation::ReadUncommitted,
        rack: settings.rack.clone(),
        leader_only: target == Target::LeaderOnly
    })
}
