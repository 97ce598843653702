//! The aborted transaction index. Kafka's `TransactionIndex`.
//!
//! The newest entries are in memory and in the checkpoint. Older ones go to files a page at a time, so a program that
//! aborts for days on end costs disk, as its records do, and no memory.

use std::collections::VecDeque;
use std::ops::Range;

use anabranch_record::{BatchHeader, Offset, ProducerId, batches};
use bytes::{BufMut, Bytes};

use crate::codec::Decoder;
use crate::error::Result;

const ENTRY_BYTES: usize = 32;
const CHECKSUM_BYTES: usize = 4;

/// A transaction that was aborted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AbortedTransaction {
    pub producer: ProducerId,
    pub first_offset: Offset,
    pub marker: Offset,
    /// The last stable offset after the marker. No transaction that was aborted later begins before it.
    pub(crate) last_stable_offset: Offset,
}

impl AbortedTransaction {
    /// One that was kept outside a log, to go in [`AbortedTransactions`].
    pub fn new(producer: ProducerId, first_offset: Offset, marker: Offset) -> Self {
        Self { producer, first_offset, marker, last_stable_offset: Offset::ZERO }
    }

    fn overlaps(&self, offsets: &Range<Offset>) -> bool {
        self.marker >= offsets.start && self.first_offset < offsets.end
    }

    fn encode(&self, out: &mut Vec<u8>) {
        for field in [self.producer.0, self.first_offset.0, self.marker.0, self.last_stable_offset.0] {
            out.put_i64(field);
        }
    }

    fn decode(from: &mut Decoder<'_>) -> Option<Self> {
        let producer = ProducerId(from.i64()?);
        Some(Self {
            producer,
            first_offset: from.offset()?,
            marker: from.offset()?,
            last_stable_offset: from.offset()?,
        })
    }
}

/// The aborted transactions that overlap one read.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AbortedTransactions(Vec<AbortedTransaction>);

impl AbortedTransactions {
    pub fn new(mut aborted: Vec<AbortedTransaction>) -> Self {
        aborted.sort_unstable_by_key(|one| (one.producer, one.marker));
        Self(aborted)
    }

    /// Whether a batch belongs to one of these transactions.
    pub fn covers(&self, batch: &BatchHeader) -> bool {
        let producer = batch.producer_id;
        let offset = batch.base_offset;
        let next =
            || self.0.get(self.0.partition_point(|one| (one.producer, one.marker) < (producer, offset)));
        batch.is_transactional()
            && !batch.is_control()
            && next().is_some_and(|one| one.producer == producer && one.first_offset <= offset)
    }

    /// Removes these transactions' batches from a read, and returns how many bytes that was.
    pub fn drop_from(&self, read: &mut Bytes) -> usize {
        let before = read.len();
        if !self.0.is_empty() {
            let kept = batches(read).flatten().filter(|batch| !self.covers(batch.header()));
            *read = kept.map(|batch| batch.as_bytes()).collect::<Vec<_>>().concat().into();
        }
        before - read.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &AbortedTransaction> {
        self.0.iter()
    }
}

/// A file of entries, which is named after the last one's marker.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Page {
    /// Spans all of its entries, and has no producer.
    span: AbortedTransaction,
    entries: u32,
}

impl Page {
    /// The offset that names the page's file.
    pub(crate) fn last_marker(&self) -> Offset {
        self.span.marker
    }

    pub(crate) fn file_len(&self) -> usize {
        self.entries as usize * ENTRY_BYTES + CHECKSUM_BYTES
    }

    /// The entries in the page's file, or `None` if the file is damaged.
    pub(crate) fn decode_file(&self, bytes: &[u8]) -> Option<Vec<AbortedTransaction>> {
        let mut from = Decoder::checked(bytes)?;
        (0..self.entries).map(|_| AbortedTransaction::decode(&mut from)).collect()
    }
}

/// A search of the index that has covered memory, and has pages left to read. It needs no lock.
pub(crate) struct AbortedSearch {
    offsets: Range<Offset>,
    pages: Vec<Page>,
    found: Vec<AbortedTransaction>,
}

impl AbortedSearch {
    pub(crate) fn finish(
        mut self,
        read_page: impl Fn(Page) -> Result<Vec<AbortedTransaction>>,
    ) -> Result<AbortedTransactions> {
        for page in self.pages {
            self.found.extend(read_page(page)?.into_iter().filter(|aborted| aborted.overlaps(&self.offsets)));
        }
        Ok(AbortedTransactions::new(self.found))
    }
}

/// Pages, and then the entries that are in none, all in the order of their markers.
#[derive(Clone, Debug)]
pub(crate) struct AbortedTransactionIndex {
    pages: VecDeque<Page>,
    recent: VecDeque<AbortedTransaction>,
    /// The transactions whose markers lie before this have no records left.
    truncated_before: Offset,
    /// The names of the pages that the last checkpoint may still list.
    obsolete_pages: Vec<Offset>,
}

impl Default for AbortedTransactionIndex {
    fn default() -> Self {
        Self {
            pages: VecDeque::new(),
            recent: VecDeque::new(),
            truncated_before: Offset::ZERO,
            obsolete_pages: Vec::new(),
        }
    }
}

/// The items of `all` that overlap `offsets`.
fn overlapping<'a, T>(
    all: &'a VecDeque<T>,
    span: impl Fn(&T) -> &AbortedTransaction + Copy + 'a,
    offsets: Range<Offset>,
) -> impl Iterator<Item = &'a T> {
    let first = all.partition_point(|one| span(one).marker < offsets.start);
    let mut may_be_more = true;
    let until = offsets.end;
    all.range(first..)
        .take_while(move |one| std::mem::replace(&mut may_be_more, span(one).last_stable_offset < until))
        .filter(move |one| span(one).overlaps(&offsets))
}

impl AbortedTransactionIndex {
    pub(crate) fn push(&mut self, aborted: AbortedTransaction) {
        self.recent.push_back(aborted);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.pages.is_empty() && self.recent.is_empty()
    }

    /// Drops the transactions whose markers lie at or after `offset`. Pages need no change, since their markers are
    /// below the high watermark.
    pub(crate) fn truncate_from_end(&mut self, offset: Offset) {
        while self.recent.pop_back_if(|aborted| aborted.marker >= offset).is_some() {}
    }

    /// Drops the transactions whose markers lie before `offset`. The log must hold none of their records any more.
    pub(crate) fn truncate_from_start(&mut self, offset: Offset) {
        if self.is_empty() || offset <= self.truncated_before {
            return;
        }
        self.truncated_before = offset;
        while let Some(page) = self.pages.pop_front_if(|page| page.span.marker < offset) {
            self.obsolete_pages.push(page.span.marker);
        }
        while self.recent.pop_front_if(|aborted| aborted.marker < offset).is_some() {}
    }

    pub(crate) fn page_names(&self) -> impl Iterator<Item = Offset> {
        self.pages.iter().map(|page| page.span.marker)
    }

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        out.put_i64(self.truncated_before.0);
        out.put_u32(self.pages.len() as u32);
        for page in &self.pages {
            page.span.encode(out);
            out.put_u32(page.entries);
        }
        out.put_u32(self.recent.len() as u32);
        self.recent.iter().for_each(|aborted| aborted.encode(out));
    }

    pub(crate) fn decode(from: &mut Decoder<'_>) -> Option<Self> {
        Some(Self {
            truncated_before: from.offset()?,
            pages: from
                .list(|from| Some(Page { span: AbortedTransaction::decode(from)?, entries: from.u32()? }))?,
            recent: from.list(AbortedTransaction::decode)?,
            obsolete_pages: Vec::new(),
        })
    }

    pub(crate) fn truncated_before(&self) -> Offset {
        self.truncated_before
    }

    /// Whether an aborted transaction may have records among `offsets`.
    pub(crate) fn may_overlap(&self, offsets: Range<Offset>) -> bool {
        overlapping(&self.pages, |page| &page.span, offsets.clone()).next().is_some()
            || overlapping(&self.recent, |aborted| aborted, offsets).next().is_some()
    }

    /// Starts to collect the aborted transactions that overlap `offsets`.
    pub(crate) fn search(&self, offsets: Range<Offset>) -> AbortedSearch {
        // A client that was told of a transaction whose marker is gone would drop that producer's records for ever.
        let offsets = offsets.start.max(self.truncated_before)..offsets.end.max(offsets.start);
        let pages = overlapping(&self.pages, |page| &page.span, offsets.clone()).copied().collect();
        let found = overlapping(&self.recent, |aborted| aborted, offsets.clone()).copied().collect();
        AbortedSearch { offsets, pages, found }
    }

    /// The oldest `count` entries in memory as a page and its encoded entries, if they are due to move to a file.
    pub(crate) fn next_page(&self, count: usize, high_watermark: Offset) -> Option<(Page, Vec<u8>)> {
        // A page's worth stays in memory, for the readers near the log's end.
        if self.recent.len() < 2 * count || self.recent[count - 1].marker >= high_watermark {
            return None;
        }
        let mut bytes = Vec::new();
        let mut span = AbortedTransaction { producer: ProducerId::NONE, ..self.recent[count - 1] };
        for aborted in self.recent.range(..count) {
            aborted.encode(&mut bytes);
            span.first_offset = span.first_offset.min(aborted.first_offset);
        }
        Some((Page { span, entries: count as u32 }, bytes))
    }

    /// Replaces the oldest entries in memory by the page that now holds them on disk.
    pub(crate) fn add_page(&mut self, page: Page) {
        // Only maintenance removes the oldest entries, so these are still the first.
        self.recent.drain(..page.entries as usize);
        self.pages.push_back(page);
    }

    pub(crate) fn obsolete_pages(&self) -> &[Offset] {
        &self.obsolete_pages
    }

    pub(crate) fn remove_obsolete_pages(&mut self, names: &[Offset]) {
        self.obsolete_pages.retain(|name| !names.contains(name));
    }
}
