//! Decides whether a partition takes a batch, and brings the batch into the form in which the topic stores it.

use std::sync::Arc;

use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::config::TopicConfig;
use anabranch_cluster::image::mirror_refusal;
use anabranch_record::{
    BatchError, Compression, Limits, MAX_EXPANDED_BATCH_BYTES, RecordError, ValidBatch, record_errors,
    validate,
};
use bytes::Bytes;
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::task::block_in_place;

use crate::appender::Acks;
use crate::errors;
use crate::partition::{Leading, Partition};

#[derive(Debug)]
pub(crate) struct Refusal {
    pub(crate) error: Error,
    pub(crate) record_errors: Vec<RecordError>,
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self { error, record_errors: Vec::new() }
    }
}

/// For work with a codec. A few bytes can take long, and the other tasks of this thread must not wait for that.
pub(crate) fn off_async_thread<T>(work: impl FnOnce() -> T) -> T {
    let has_other_threads =
        Handle::try_current().is_ok_and(|runtime| runtime.runtime_flavor() == RuntimeFlavor::MultiThread);
    if has_other_threads { block_in_place(work) } else { work() }
}

/// The partition's config, if it takes this kind of write now.
pub(crate) fn writable(
    partition: &Partition,
    acks: Acks,
    writer_epoch: Option<i32>,
) -> Result<Arc<TopicConfig>> {
    let Leading { in_sync, min_in_sync, config, .. } = partition.serving()?;
    let refusal = |code, message: String| Err(Error::new(code, message).context(partition));
    if partition.internal && writer_epoch.is_none() {
        return refusal(ErrorCode::NotAllowed, "clients may not write to an internal topic".to_owned());
    }
    if let Some(link) = config.mirrored() {
        return Err(mirror_refusal(&partition.topic, link, "takes no writes"));
    }
    if acks == Acks::All && in_sync < min_in_sync {
        let message = format!(
            "min.insync.replicas is {min_in_sync}, and only {in_sync} in sync; see `anabranch cluster`"
        );
        return refusal(ErrorCode::NotEnoughReplicas, message);
    }
    Ok(config)
}

/// Decides whether a batch may go to the writers.
pub(crate) fn admit(
    partition: &Partition,
    batch: Bytes,
    acks: Acks,
    writer_epoch: Option<i32>,
    now_ms: i64,
) -> Result<ValidBatch, Refusal> {
    let config = writable(partition, acks, writer_epoch)?;
    let (min_timestamp, max_timestamp) = config.timestamp_range(now_ms).into_inner();
    let limits = Limits {
        max_batch_bytes: config.max_batch_bytes,
        max_expanded_bytes: MAX_EXPANDED_BATCH_BYTES,
        max_expanded_record_bytes: config.max_expanded_record_bytes,
        require_keys: config.compact,
        min_timestamp,
        max_timestamp,
        allow_writer_claims: partition.internal,
        compression: config.compression,
    };
    let check = || validate(batch.clone(), &limits);
    let may_compress = limits.compression.is_some_and(|target| target.codec != Compression::None);
    let checked = if may_compress { off_async_thread(check) } else { check() };
    checked.map_err(|error| Refusal {
        error: errors::from_batch(error).context(partition),
        record_errors: match error {
            BatchError::MissingKey { .. } | BatchError::BadTimestamp { .. } => {
                record_errors(&batch, &limits).unwrap_or_default()
            }
            _ => Vec::new(),
        },
    })
}
