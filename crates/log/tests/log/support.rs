//! Shorthands that the tests share.
#![allow(clippy::unwrap_used)]

use std::io::IoSlice;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anabranch_log::*;
use anabranch_record::*;

pub(crate) const DIR: &str = "/store";

/// A record's offset, key and value.
pub(crate) type Stored = (i64, Option<Vec<u8>>, Option<Vec<u8>>);

pub(crate) fn open(disk: &MemoryDisk) -> Arc<Store> {
    open_with(disk, options())
}

/// One log is synced in place, and two or more through the journal.
pub(crate) fn options() -> StoreOptions {
    StoreOptions { journal_min_logs: 2, ..StoreOptions::default() }
}

pub(crate) fn open_with(disk: &MemoryDisk, options: StoreOptions) -> Arc<Store> {
    Store::open(Arc::new(disk.clone()), DIR, options).unwrap()
}

pub(crate) fn id(partition: u32) -> LogId {
    LogId { topic: [7; 16], partition }
}

/// Segments of the given size, kept for ever.
pub(crate) fn segments_of(segment_bytes: u64) -> LogConfig {
    LogConfig { segment_bytes, retention_ms: None, ..LogConfig::default() }
}

pub(crate) fn log(store: &Store, partition: u32) -> Arc<Log> {
    store.log(id(partition), "topic", segments_of(1 << 30))
}

pub(crate) fn at(now_ms: i64) -> AppendContext {
    AppendContext { leader_epoch: LeaderEpoch(0), now_ms, writer_epoch: None }
}

pub(crate) fn seal(builder: BatchBuilder, codec: Compression, stamp: Option<ProducerStamp>) -> ValidBatch {
    validate(builder.finish(codec, stamp), &Limits { allow_writer_claims: true, ..Limits::default() })
        .unwrap()
}

/// A batch of one record with timestamp 0.
pub(crate) fn keyed(key: &str, value: Option<&[u8]>, stamp: Option<ProducerStamp>) -> ValidBatch {
    let mut builder = BatchBuilder::with_capacity(0);
    builder.push(0, Some(key.as_bytes()), value, &[]);
    seal(builder, Compression::None, stamp)
}

pub(crate) fn sized(value_bytes: usize) -> ValidBatch {
    keyed("k", Some(&vec![b'v'; value_bytes]), None)
}

pub(crate) fn stamp(id: i64, epoch: i16, base_sequence: i32) -> Option<ProducerStamp> {
    Some(ProducerStamp { id: ProducerId(id), epoch: ProducerEpoch(epoch), base_sequence })
}

pub(crate) fn try_append(log: &Log, batch: ValidBatch) -> Result<Appended, AppendError> {
    log.append(&[batch], at(0)).remove(0)
}

/// Appends, and raises the high watermark.
pub(crate) fn append(log: &Log, batch: ValidBatch) -> Appended {
    let appended = try_append(log, batch).unwrap();
    log.set_high_watermark(log.log_end_offset());
    appended
}

pub(crate) fn fill(log: &Log, batches: usize, value_bytes: usize) {
    for _ in 0..batches {
        append(log, sized(value_bytes));
    }
}

pub(crate) fn sync_all(store: &Store) {
    let failures = store.sync(&store.logs());
    assert!(failures.is_empty(), "{failures:?}");
}

pub(crate) fn maintain(store: &Store, now_ms: i64) {
    let errors = store.maintain(now_ms);
    assert!(errors.is_empty(), "{errors:?}");
}

pub(crate) fn try_contents(log: &Log) -> Result<Vec<Stored>, ReadError> {
    let start = log.log_start_offset();
    let mut all = Vec::new();
    let mut from = start;
    loop {
        let read = log.read(from, Offset::MAX, 10_000, true)?;
        for batch in batches(&read.bytes) {
            let records = Records::decode(read.bytes.slice_ref(batch.unwrap().as_bytes()), 1 << 20).unwrap();
            let records = records.iter().map(Result::unwrap).filter(|record| record.offset >= start);
            all.extend(records.map(|r| (r.offset.0, r.key.map(Vec::from), r.value.map(Vec::from))));
        }
        if read.next_offset == from {
            assert_eq!(from, log.log_end_offset());
            return Ok(all);
        }
        from = read.next_offset;
    }
}

pub(crate) fn contents(log: &Log) -> Vec<Stored> {
    try_contents(log).unwrap()
}

pub(crate) fn offsets(log: &Log) -> Vec<i64> {
    contents(log).iter().map(|record| record.0).collect()
}

/// The files in `dir` whose names end with `suffix`, in order.
pub(crate) fn files(disk: &MemoryDisk, dir: impl AsRef<Path>, suffix: &str) -> Vec<PathBuf> {
    let entries = disk.list(dir.as_ref()).unwrap().into_iter();
    entries.filter(|entry| entry.name.ends_with(suffix)).map(|entry| dir.as_ref().join(entry.name)).collect()
}

pub(crate) fn size_of(disk: &MemoryDisk, path: &Path) -> u64 {
    disk.open(path).unwrap().size().unwrap()
}

pub(crate) fn flip_bit(disk: &MemoryDisk, path: &Path, position: u64) {
    let file = disk.open(path).unwrap();
    let byte = file.read_at(position, 1).unwrap()[0] ^ 1 << (position % 8);
    file.write_at(position, &mut [IoSlice::new(&[byte])]).unwrap();
}

pub(crate) fn assert_names(message: impl ToString, path: &Path) {
    let message = message.to_string();
    assert!(message.contains(&*path.to_string_lossy()), "{message:?} does not name {path:?}");
}
