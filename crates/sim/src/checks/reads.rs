//! Reads: a consumer gets exactly the committed records of its partition or lane, in order, and each one once.

use std::ops::Range;

use anabranch_broker::Isolation;
use anabranch_cluster::PartitionId;
use anabranch_record::{Lanes, Offset, Records, batches};
use bytes::Bytes;

use super::Checks;

/// Which records of a partition one reader is to get.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Selection {
    pub(crate) source: PartitionId,
    pub(crate) lanes: Lanes,
    pub(crate) slice: u8,
    pub(crate) isolation: Isolation,
}

/// What one read covered.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Covered {
    pub(crate) records: u64,
    /// The records of aborted transactions that it rightly left out.
    pub(crate) aborted: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Record {
    pub(super) offset: Offset,
    pub(super) key: Option<Vec<u8>>,
    value: Option<Vec<u8>>,
}

/// The records at or after `from`. Transaction markers are left out.
pub(super) fn records_of(bytes: &Bytes, from: Offset) -> Vec<Record> {
    let mut found = Vec::new();
    for batch in batches(bytes).map(|batch| batch.expect("a read has whole batches")) {
        batch.verify_crc().expect("a batch that is read is intact");
        if batch.header().is_control() {
            continue;
        }
        let records =
            Records::decode(bytes.slice_ref(batch.as_bytes()), usize::MAX).expect("the batch is readable");
        found.extend(records.iter().flatten().filter(|record| record.offset >= from).map(|record| Record {
            offset: record.offset,
            key: record.key.map(Vec::from),
            value: record.value.map(Vec::from),
        }));
    }
    found
}

impl Selection {
    /// Checks the batches of a read that went over `offsets`.
    pub(crate) fn check(&self, checks: &Checks, offsets: Range<Offset>, batches: &Bytes) -> Covered {
        let end = checks.logs.end(self.source);
        assert!(offsets.start <= offsets.end, "a read went back over {offsets:?}: {self:?}");
        assert!(offsets.end <= end, "a read covered {offsets:?}, and only {end} is committed: {self:?}");
        let given = records_of(batches, offsets.start);

        let mut expected = Vec::new();
        let mut aborted = 0;
        for (header, batch) in checks.logs.committed(self.source, offsets.clone()) {
            let mut records = records_of(batch, offsets.start);
            records.retain(|record| {
                record.offset < offsets.end
                    && self.lanes.slice_of(record.key.as_deref(), record.offset) == self.slice
            });
            if self.isolation == Isolation::Uncommitted || checks.transactions.counts(self.source, header) {
                expected.append(&mut records);
            } else if !records.is_empty() && header.base_offset >= checks.logs.deleted_before(self.source) {
                assert!(
                    checks.transactions.is_decided(self.source, header),
                    "a read passed offset {} of an open transaction: {self:?}",
                    header.base_offset
                );
                aborted += records.len();
            }
        }
        // A lane passes over deleted records where its leader has no note of which were its own.
        if self.lanes != Lanes::ONE {
            let deleted_before = checks.logs.deleted_before(self.source);
            expected.retain(|record| record.offset >= deleted_before || given.contains(record));
        }
        assert_eq!(given, expected, "a read of {offsets:?} lost, repeated or invented records: {self:?}");
        Covered { records: given.len() as u64, aborted }
    }
}
