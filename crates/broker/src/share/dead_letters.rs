//! The task that writes a share-partition's dead letters (KIP-1191). It tries until each is written, so a leader that
//! fails may write one twice, and none is dropped.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anabranch_api::internal::DeadLetterCause;
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::config::DeadLetterConfig;
use anabranch_record::{Header, MAX_EXPANDED_BATCH_BYTES, Records};
use anabranch_share::{AcquiredRecord, PendingDeadLetter};
use bytes::Bytes;
use tokio::time::sleep;

use super::leader::ShareLeader;
use super::{ShareHost, ShareSource};
use crate::errors;

const MAX_LETTERS: usize = 1000;
const MAX_BYTES: usize = 1 << 20;
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub struct DeadLetter {
    pub offset: i64,
    pub delivery_count: u16,
    pub cause: DeadLetterCause,
    /// Absent if the group asks for none, or the log no longer has the record.
    pub copy: Option<RecordCopy>,
}

#[derive(Clone, Debug)]
pub struct RecordCopy {
    pub key: Option<Bytes>,
    pub value: Option<Bytes>,
    pub headers: Vec<Header>,
}

/// Never returns: what ends the share-partition also ends its other tasks.
pub(super) async fn run(leader: &Arc<ShareLeader>, host: &impl ShareHost) -> Error {
    loop {
        let pending = next_letters(leader);
        if pending.is_empty() {
            leader.wake_dead_letters.notified().await;
            continue;
        }
        let config = leader.lock().machine.config().dead_letters.clone();
        let written = match &config {
            Some(config) => write(leader, host, config, &pending).await,
            None => Ok(pending.len()),
        };
        match written {
            Ok(count) => {
                leader.change(|state, now| {
                    state.machine.finish_dead_letters(&pending[..count], config.is_some(), now)
                });
                leader.request_write();
            }
            Err(error) => {
                report(leader, &error);
                sleep(RETRY_INTERVAL).await;
            }
        }
    }
}

fn next_letters(leader: &ShareLeader) -> Vec<PendingDeadLetter> {
    let mut bytes = 0;
    let has_room = |letter: &PendingDeadLetter| {
        let has_room = bytes < MAX_BYTES;
        bytes += letter.bytes as usize;
        has_room
    };
    leader.lock().machine.dead_letters().take(MAX_LETTERS).take_while(has_room).collect()
}

fn report(leader: &ShareLeader, error: &Error) {
    let mut state = leader.lock();
    if state.machine.summary().dead_letter_error.is_empty() {
        tracing::warn!("the dead letters of share group {:?} wait: {error}", leader.identity.group);
    }
    state.machine.note_dead_letter_error(error);
}

async fn write(
    leader: &Arc<ShareLeader>,
    host: &impl ShareHost,
    config: &DeadLetterConfig,
    pending: &[PendingDeadLetter],
) -> Result<usize> {
    // Otherwise the next leader could deliver a record that has a dead letter.
    leader.wait_until_stored(leader.request_write()).await?;
    let mut copies = BTreeMap::new();
    if config.copies_record {
        let source = leader.source.clone();
        let wanted = pending.to_vec();
        copies = errors::blocking(move || read_copies(&source, &wanted)).await??;
    }
    let letters = pending.iter().map(|&PendingDeadLetter { offset, delivery_count, cause, .. }| DeadLetter {
        offset,
        delivery_count,
        cause,
        copy: copies.remove(&offset),
    });
    let identity = &leader.identity;
    host.write_dead_letters(&identity.group, identity.partition, config, letters.collect()).await
}

fn read_copies(source: &ShareSource, pending: &[PendingDeadLetter]) -> Result<BTreeMap<i64, RecordCopy>> {
    let wanted = pending.iter().map(|&PendingDeadLetter { offset, delivery_count, bytes, .. }| {
        AcquiredRecord { offset, delivery_count, bytes }
    });
    let picked = source.pick(&wanted.collect::<Vec<_>>())?;
    let log_start_offset = source.offsets()?.log_start_offset.0;
    if picked.unread.iter().any(|record| record.offset >= log_start_offset) {
        return Err(Error::new(ErrorCode::Unavailable, "their records are on their way from the bucket"));
    }
    let mut copies = BTreeMap::new();
    for batch in picked.batches {
        let records = Records::decode(batch, MAX_EXPANDED_BATCH_BYTES).map_err(errors::from_batch)?;
        for record in records.iter() {
            let record = record.map_err(errors::from_batch)?;
            let copy = RecordCopy {
                key: record.key.map(Bytes::copy_from_slice),
                value: record.value.map(Bytes::copy_from_slice),
                headers: record.headers().map(|header| header.share(&records)).collect(),
            };
            copies.insert(record.offset.0, copy);
        }
    }
    Ok(copies)
}
