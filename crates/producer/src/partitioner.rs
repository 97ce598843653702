//! Chooses a record's partition.

/// Chooses the partition of each record that does not name one. It runs inside
/// [`Producer::send`](crate::Producer::send), so it must be quick, and must not call the producer.
pub trait Partitioner: Send + Sync + 'static {
    /// A partition from 0 to `partitions - 1`, or `None` if any will do. Such records fill a batch for one
    /// partition and then move to the next in turn.
    fn partition(
        &self,
        topic: &str,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        partitions: i32,
    ) -> Option<i32>;
}

/// The default partitioner. A key goes where Kafka's Java client would send it, by its murmur2 hash.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct KeyHash;

impl Partitioner for KeyHash {
    fn partition(&self, _: &str, key: Option<&[u8]>, _: Option<&[u8]>, partitions: i32) -> Option<i32> {
        key.map(|key| anabranch_record::partition_for_key(key, partitions.max(1) as u32) as i32)
    }
}
