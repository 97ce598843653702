//! Reads with `read_committed` isolation, and keeps the files of the aborted transaction index.

use std::io::IoSlice;
use std::ops::Range;

use anabranch_record::Offset;

use crate::codec::put_checksum;
use crate::disk::pool::PooledFile;
use crate::error::Result;
use crate::layout::LogFile;
use crate::log::{flush, read};
use crate::producer::aborted::Page;
use crate::{AbortedTransaction, AbortedTransactions, Log, Read, ReadError};

/// Implements [`Log::read_committed`].
pub(crate) fn read_committed(
    log: &Log,
    from: Offset,
    until: Offset,
    max_bytes: usize,
    at_least_one: bool,
) -> Result<(Read, AbortedTransactions), ReadError> {
    let truncated_before = || log.transactions.read().aborted().truncated_before();
    loop {
        let before = truncated_before();
        let read = log.read(from, until, max_bytes, at_least_one)?;
        if read.bytes.is_empty() {
            return Ok((read, AbortedTransactions::default()));
        }
        let aborted = collect_aborted(log, from..read.next_offset);
        // Otherwise the batches may be from before a compaction, and the index from after it.
        let now = truncated_before();
        if now == before || now <= from {
            return aborted.map(|aborted| (read, aborted)).map_err(|error| read::read_failed(log, error));
        }
    }
}

fn page_file(log: &Log, name: Offset) -> PooledFile {
    log.env.pool.file(log.dir().join(LogFile::Aborted(name).name()))
}

/// Removes page files. A checkpoint that does not list them must be on disk.
pub(crate) fn remove_pages(log: &Log, names: &[Offset]) -> Result<()> {
    if !names.is_empty() {
        log.transactions.write().aborted_mut().remove_obsolete_pages(names);
    }
    names.iter().try_for_each(|name| page_file(log, *name).remove())
}

/// The aborted transactions that overlap `offsets`.
pub(crate) fn collect_aborted(log: &Log, offsets: Range<Offset>) -> Result<AbortedTransactions> {
    let search = log.transactions.read().aborted().search(offsets);
    search.finish(|page| read_page(log, page))
}

fn read_page(log: &Log, page: Page) -> Result<Vec<AbortedTransaction>> {
    let file = page_file(log, page.last_marker());
    let bytes = file.read(0, page.file_len())?;
    page.decode_file(&bytes).ok_or_else(|| file.damaged("its checksum does not match"))
}

/// Drops the entries before the log start offset, and moves old entries from memory to page files.
pub(crate) fn trim_and_spill(log: &Log) -> Result<()> {
    if log.transactions.read().aborted().is_empty() {
        return Ok(());
    }
    log.transactions.write().aborted_mut().truncate_from_start(log.log_start_offset());
    let count = log.env.options.aborted_per_page.max(1);
    loop {
        let next = log.transactions.read().aborted().next_page(count, log.high_watermark());
        let Some((page, mut bytes)) = next else { return Ok(()) };
        put_checksum(&mut bytes, 0);
        let file = page_file(log, page.last_marker());
        file.write(0, &mut [IoSlice::new(&bytes)])?;
        file.sync().map_err(|error| log.fail(error))?;
        flush::sync_dir(log)?;
        // A read of recent batches must not need a page file.
        log.recent.expire_before(page.last_marker() + 1);
        let mut transactions = log.transactions.write();
        transactions.aborted_mut().add_page(page);
        log.mark_dirty();
    }
}
