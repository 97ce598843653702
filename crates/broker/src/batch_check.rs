//! Decides whether a partition takes a batch, and brings the batch into the form in which the topic stores it.

use std::sync::Arc;

use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::config::{SchemaValidation, TopicConfig};
use anabranch_cluster::image::mirror_refusal;
use anabranch_record::{
    BatchError, Compression, Limits, MAX_EXPANDED_BATCH_BYTES, RecordError, ValidBatch, ValueRule,
    record_errors, validate_with,
};
use bytes::Bytes;
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::task::block_in_place;

use crate::appender::Acks;
use crate::errors;
use crate::partition::{Leading, Partition};

/// Gives the rule for a topic that has `schema.validation`. It is asked for each batch.
pub trait SchemaRules: std::fmt::Debug + Send + Sync {
    fn rule_for(&self, topic: &str, level: SchemaValidation) -> Box<dyn SchemaRule>;
}

pub trait SchemaRule: ValueRule {
    /// Whether it has refused a value for a schema that may have been registered since it last heard.
    fn is_in_doubt(&self) -> bool;
}

#[derive(Debug)]
pub(crate) struct Refusal {
    pub(crate) error: Error,
    pub(crate) record_errors: Vec<RecordError>,
    /// Newer schemas might admit the batch.
    pub(crate) needs_schemas: bool,
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self { error, record_errors: Vec::new(), needs_schemas: false }
    }
}

/// For work with a codec or a schema. A few bytes can take long, and the other tasks of this thread must not wait for that.
pub fn off_async_thread<T>(work: impl FnOnce() -> T) -> T {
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
    schemas: Option<&dyn SchemaRules>,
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
    let schema_rule =
        config.schema_validation.and_then(|level| Some(schemas?.rule_for(&partition.topic, level)));
    let rule = schema_rule.as_deref().map(|rule| rule as &dyn ValueRule);
    let check = || {
        validate_with(batch.clone(), &limits, rule).map_err(|error| {
        if matches!(error, BatchError::BadValue { .. }) && schema_rule.as_ref().is_some_and(|rule| rule.is_in_doubt()) {
            let message = "a record names a schema that this broker has not heard of, and the registry's topic cannot be read";
            let error = Error::new(ErrorCode::NotEnoughReplicas, message).context(partition);
            return Refusal { needs_schemas: true, ..error.into() };
        }
        explain(partition, error, || record_errors(&batch, &limits, rule).unwrap_or_default())
    })
    };
    let may_compress = limits.compression.is_some_and(|target| target.codec != Compression::None);
    let decodes_values = config.schema_validation == Some(SchemaValidation::Full);
    if may_compress || decodes_values { off_async_thread(check) } else { check() }
}

fn explain(
    partition: &Partition,
    error: BatchError,
    find_records: impl FnOnce() -> Vec<RecordError>,
) -> Refusal {
    let record_errors = match error {
        BatchError::MissingKey { .. }
        | BatchError::BadDelay { .. }
        | BatchError::BadTimestamp { .. }
        | BatchError::BadValue { .. } => find_records(),
        _ => Vec::new(),
    };
    let error = match (error, record_errors.first()) {
        (BatchError::BadValue { .. }, Some(first)) => {
            Error::new(ErrorCode::InvalidRecord, format!("{error}: {}", first.fault))
        }
        _ => errors::from_batch(error),
    };
    Refusal { error: error.context(partition), record_errors, needs_schemas: false }
}
