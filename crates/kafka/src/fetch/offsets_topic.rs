//! Shows `__consumer_offsets` in Kafka's record format, for Burrow and the other tools that follow commits there.
//!
//! A commit and a group's deletion become Kafka's records, at the same offsets. The rest is left out, as if compacted.

use anabranch_api::TopicId;
use anabranch_api::internal::group_key::Kind as Key;
use anabranch_api::internal::group_value::Kind as Value;
use anabranch_api::internal::{GroupKey, GroupValue, StoredOffset};
use anabranch_cluster::Image;
use anabranch_gateway::fetch::Payload;
use anabranch_record::{
    Batch, BatchBuilder, BatchError, BatchHeader, Compression, MAX_EXPANDED_BATCH_BYTES, ProducerStamp,
    RecordRef, Records, batches,
};
use bytes::{BufMut, Bytes};
use prost::Message;

const OFFSET_COMMIT_KEY: i16 = 1;
const GROUP_METADATA_KEY: i16 = 2;
/// The last version before tagged fields, and the last that Burrow reads.
const OFFSET_COMMIT_VALUE_VERSION: i16 = 3;

/// Translates whole batches until they take `max_bytes`.
pub(super) fn translate(
    stored: Vec<Payload>,
    image: &Image,
    max_bytes: usize,
) -> Result<Vec<Payload>, BatchError> {
    let mut out = Vec::new();
    // It moves the reader over records that were left out. Only the last is needed.
    let mut empty_batch = None;
    'payloads: for bytes in stored.into_iter().map(Payload::expect_memory) {
        for batch in batches(&bytes) {
            let translated = translate_batch(&bytes, batch?, image)?;
            let is_empty = translated.is_empty();
            let translated = translated.finish(Compression::None, Some(ProducerStamp::NONE));
            if is_empty {
                empty_batch = Some(translated);
            } else if out.is_empty() || out.len() + translated.len() <= max_bytes {
                out.extend_from_slice(&translated);
                empty_batch = None;
            } else {
                break 'payloads;
            }
        }
    }
    out.extend(empty_batch.into_iter().flatten());
    Ok(Vec::from_iter((!out.is_empty()).then(|| Payload::Memory(out.into()))))
}

fn translate_batch(bytes: &Bytes, batch: Batch<'_>, image: &Image) -> Result<BatchBuilder, BatchError> {
    batch.verify_crc()?;
    let header: &BatchHeader = batch.header();
    let mut builder = BatchBuilder::rewriting(header, header.size());
    for record in Records::decode(bytes.slice_ref(batch.as_bytes()), MAX_EXPANDED_BATCH_BYTES)?.iter() {
        let record = record?;
        if let Some((key, value)) = translate_record(&record, image) {
            builder.push_record(&record.with_content(&key, value.as_deref()));
        }
    }
    Ok(builder)
}

/// Kafka's key and value. There are none for the commits of a deleted topic, whose name is no longer known.
fn translate_record(record: &RecordRef<'_>, image: &Image) -> Option<(Vec<u8>, Option<Vec<u8>>)> {
    let GroupKey { group, kind } = GroupKey::decode(record.key?).ok()?;
    let value = record.value.map(GroupValue::decode).transpose().ok()?;
    let mut key = Vec::new();
    match (kind?, value.map(|value| value.kind)) {
        (Key::Offset(partition), value) => {
            key.put_i16(OFFSET_COMMIT_KEY);
            put_text(&mut key, &group);
            put_text(&mut key, &image.topics.get(&TopicId::try_from(&partition.topic_id).ok()?)?.name);
            key.put_i32(partition.partition);
            match value {
                None => Some((key, None)),
                Some(Some(Value::Offset(offset))) => Some((key, Some(offset_commit_value(&offset)))),
                Some(_) => None,
            }
        }
        // Under the empty id, the first release wrote this to no purpose.
        (Key::Info(_), None) if !group.is_empty() => {
            key.put_i16(GROUP_METADATA_KEY);
            put_text(&mut key, &group);
            Some((key, None))
        }
        _ => None,
    }
}

fn offset_commit_value(stored: &StoredOffset) -> Vec<u8> {
    let mut value = Vec::new();
    value.put_i16(OFFSET_COMMIT_VALUE_VERSION);
    value.put_i64(stored.offset);
    value.put_i32(stored.leader_epoch.unwrap_or(-1));
    put_text(&mut value, &stored.metadata);
    value.put_i64(stored.time_ms);
    value
}

fn put_text(out: &mut Vec<u8>, text: &str) {
    out.put_i16(i16::try_from(text.len()).expect("the coordinator stores no longer string"));
    out.put_slice(text.as_bytes());
}
