//! The task that stores a share-partition's changes. One write covers all that changed during the last.

use std::time::Duration;

use anabranch_api::internal::WriteShareStateRequest;
use anabranch_api::{Error, Result};
use anabranch_transport::Backoff;
use tokio::time::timeout;

use super::ShareHost;
use super::leader::{Sequence, ShareLeader};

/// How long a change that no answer waits for may go unstored, such as the end of a lock.
const LINGER: Duration = Duration::from_secs(1);

/// Runs until a write is refused, and returns why.
pub(super) async fn run(leader: &ShareLeader, host: &impl ShareHost) -> Error {
    loop {
        let has_lingered = timeout(LINGER, leader.wake_writer.notified()).await.is_err();
        let written = match next_request(leader, has_lingered) {
            Ok(Some(request)) => write(leader, host, request).await,
            nothing => nothing.map(drop),
        };
        if let Err(error) = written {
            return error;
        }
    }
}

fn next_request(leader: &ShareLeader, has_lingered: bool) -> Result<Option<WriteShareStateRequest>> {
    let mut state = leader.lock();
    if !(std::mem::take(&mut state.is_write_wanted) || (has_lingered && state.machine.has_changes())) {
        return Ok(None);
    }
    let changes = leader.source.take_changes(&mut state.machine)?;
    let Sequence(sequence) = state.next_write;
    state.next_write = Sequence(sequence + 1);
    state.last_write_ms = leader.now().steady_ms;
    Ok(Some(WriteShareStateRequest {
        group: leader.identity.group.to_string(),
        partition: Some(leader.identity.partition.into()),
        writer_id: leader.identity.writer_id,
        sequence,
        summary: Some(changes.summary),
        chunks: changes.chunks,
    }))
}

/// The locks outlast a coordinator that is replaced meanwhile.
async fn write(leader: &ShareLeader, host: &impl ShareHost, request: WriteShareStateRequest) -> Result<()> {
    let mut backoff = Backoff::default();
    while let Err(error) = host.write_state(request.clone()).await {
        if !error.is_retriable() {
            return Err(error);
        }
        leader.stored.send_modify(|stored| stored.trouble = Some(error));
        backoff.wait().await;
    }
    leader.stored.send_modify(|stored| {
        stored.sequence = Sequence(request.sequence);
        stored.trouble = None;
    });
    Ok(())
}
