//! A share-partition over a log in memory, with a coordinator that is a map.

use std::collections::BTreeMap;

use anabranch_api::Result;
use anabranch_api::internal::ShareSummary;
use anabranch_cluster::Image;
use anabranch_cluster::config::{DeadLetterConfig, ShareConfig};
use anabranch_share::{
    AcknowledgeType, Acknowledgement, AcquireLimits, AcquiredRecord, Now, Scan, ScannedRecord, SharePartition,
};
use bytes::Bytes;

pub(crate) struct Rig {
    pub(crate) machine: SharePartition,
    pub(crate) log: BTreeMap<i64, ScannedRecord>,
    pub(crate) log_end: i64,
    pub(crate) now: Now,
    pub(crate) summary: ShareSummary,
    pub(crate) chunks: BTreeMap<i64, Bytes>,
}

pub(crate) fn defaults() -> ShareConfig {
    Image::default().share_config("g")
}

pub(crate) fn by_key() -> ShareConfig {
    ShareConfig { orders_by_key: true, ..defaults() }
}

pub(crate) fn dead_letters() -> Option<DeadLetterConfig> {
    let topic = "dlq.jobs".to_owned();
    Some(DeadLetterConfig {
        topic,
        copies_record: false,
        creates_topic: false,
        required_prefix: String::new(),
    })
}

pub(crate) fn limit(max_records: usize) -> AcquireLimits {
    AcquireLimits { max_records, is_record_limit: true, max_bytes: usize::MAX, is_first: true }
}

impl Rig {
    pub(crate) fn new(config: ShareConfig) -> Self {
        Self {
            machine: SharePartition::restore(config, ShareSummary::default(), &BTreeMap::new(), 0).unwrap(),
            log: BTreeMap::new(),
            log_end: 0,
            now: Now { wall_ms: 1_000_000, steady_ms: 0 },
            summary: ShareSummary::default(),
            chunks: BTreeMap::new(),
        }
    }

    /// One batch of records, each with its key and its delay.
    pub(crate) fn append(&mut self, records: impl IntoIterator<Item = (Option<u64>, i64)>) {
        for (index, (key_hash, delay_ms)) in records.into_iter().enumerate() {
            let offset = self.log_end;
            let deliver_at_ms = (delay_ms > 0).then_some(self.now.wall_ms + delay_ms);
            self.log.insert(
                offset,
                ScannedRecord { offset, key_hash, deliver_at_ms, bytes: 10, starts_batch: index == 0 },
            );
            self.log_end += 1;
        }
    }

    pub(crate) fn append_keys(&mut self, keys: impl IntoIterator<Item = u64>) {
        self.append(keys.into_iter().map(|key| (Some(key), 0)));
    }

    pub(crate) fn scan(&mut self) {
        self.machine.tick(self.now);
        while let Some(request) = self.machine.next_scan(self.log_end, true) {
            let mut rest = self.log.range(request.from..).map(|(_, record)| *record);
            let records = rest.by_ref().take(request.records).collect();
            let next_offset = rest.next().map_or(self.log_end, |record| record.offset);
            self.machine.add_scan(Scan { records, next_offset }, self.now);
        }
    }

    pub(crate) fn fetch_with(&mut self, member: &str, limits: AcquireLimits) -> Vec<AcquiredRecord> {
        self.scan();
        let Some(acquisition) = self.machine.acquire(member, limits, self.now) else { return Vec::new() };
        self.machine.grant(&acquisition, &member.into(), self.now);
        acquisition.records
    }

    pub(crate) fn fetch(&mut self, member: &str, max_records: usize) -> Vec<i64> {
        self.fetch_with(member, limit(max_records)).iter().map(|record| record.offset).collect()
    }

    pub(crate) fn answer(&mut self, member: &str, offsets: &[i64], kind: AcknowledgeType) -> Result<()> {
        let each = offsets.iter().map(|&offset| Acknowledgement { offsets: offset..=offset, kind });
        self.machine.acknowledge(&member.into(), &each.collect::<Vec<_>>(), self.now)
    }

    pub(crate) fn pass(&mut self, ms: i64) {
        self.now.wall_ms += ms;
        self.now.steady_ms += ms;
    }

    pub(crate) fn store(&mut self) {
        let changes = self.machine.take_changes();
        self.summary = changes.summary;
        self.chunks.extend(changes.chunks);
        self.chunks.retain(|_, chunk| !chunk.is_empty());
    }

    /// A new leader takes over from what was stored last.
    pub(crate) fn fail_over(&mut self) {
        let config = self.machine.config().clone();
        self.machine =
            SharePartition::restore(config, self.summary.clone(), &self.chunks, self.log_end).unwrap();
    }
}
