//! Whether a topic's records have keys, which more partitions would move.

use anabranch_client::{Client, FoundOffset, OffsetSpec, Result};
use anabranch_consumer::{Consumer, Isolation, Seek, TopicPartition};

const SAMPLED_PARTITIONS: usize = 8;
const SAMPLED_OFFSETS: i64 = 16;

/// Judges by the latest records of a few partitions.
pub async fn has_keyed_records(client: &Client, topic: &str) -> Result<bool> {
    let starts = client.list_offsets(topic, &[], OffsetSpec::Earliest).await?;
    let ends = client.list_offsets(topic, &[], OffsetSpec::Latest).await?;
    let latest_records = |(start, end): (&FoundOffset, &FoundOffset)| {
        let from = start.offset?.max(end.offset? - SAMPLED_OFFSETS);
        (from < end.offset?).then(|| (TopicPartition::new(topic, end.partition), Seek::Offset(from)))
    };
    let sample: Vec<_> =
        starts.iter().zip(&ends).filter_map(latest_records).take(SAMPLED_PARTITIONS).collect();
    if sample.is_empty() {
        return Ok(false);
    }
    let builder = Consumer::builder(client).isolation(Isolation::ReadUncommitted).stop_at_end(true);
    let mut consumer = builder.assign_at(sample).await?;
    while let Some(record) = consumer.recv().await? {
        if record.key().is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}
