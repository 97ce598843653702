//! The index of aborted transactions, and the reads that go with it.
//!
//! The newest entries are in memory and in the checkpoint. Older ones go to files a page at a time, so a program that
//! aborts for days on end costs disk, as its records do, and no memory.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::ops::Range;

use anabranch_record::{BatchHeader, Offset, ProducerId, batches};
use bytes::{BufMut, Bytes};

use crate::codec::{Decoder, put_checksum};
use crate::error::Result;
use crate::layout::LogFile;
use crate::pool::PooledFile;
use crate::{Log, Read, ReadError};

const ENTRY_BYTES: usize = 32;
const CHECKSUM_BYTES: usize = 4;

/// A transaction that was aborted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Aborted {
    pub producer: ProducerId,
    pub first_offset: Offset,
    pub marker: Offset,
    /// No transaction that was aborted later begins before this.
    pub(crate) stable: Offset,
}

impl Aborted {
    fn overlaps(&self, offsets: &Range<Offset>) -> bool {
        self.marker >= offsets.start && self.first_offset < offsets.end
    }

    fn encode(&self, out: &mut Vec<u8>) {
        for field in [self.producer.0, self.first_offset.0, self.marker.0, self.stable.0] {
            out.put_i64(field);
        }
    }

    fn decode(from: &mut Decoder<'_>) -> Option<Self> {
        let producer = ProducerId(from.i64()?);
        Some(Self { producer, first_offset: from.offset()?, marker: from.offset()?, stable: from.offset()? })
    }
}

/// The aborted transactions that overlap one read.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AbortedSet(Vec<Aborted>);

impl AbortedSet {
    fn new(mut aborted: Vec<Aborted>) -> Self {
        aborted.sort_unstable_by_key(|one| (one.producer, one.marker));
        Self(aborted)
    }

    /// Whether a batch holds records of one of them.
    pub fn covers(&self, batch: &BatchHeader) -> bool {
        let (producer, offset) = (batch.producer_id, batch.base_offset);
        let next =
            || self.0.get(self.0.partition_point(|one| (one.producer, one.marker) < (producer, offset)));
        batch.is_transactional()
            && !batch.is_control()
            && next().is_some_and(|one| one.producer == producer && one.first_offset <= offset)
    }

    /// Takes their records' batches out of a read, and returns how many bytes that was.
    pub fn drop_from(&self, read: &mut Bytes) -> usize {
        let before = read.len();
        if !self.0.is_empty() {
            let kept = batches(read).flatten().filter(|batch| !self.covers(batch.header()));
            *read = kept.map(|batch| batch.as_bytes()).collect::<Vec<_>>().concat().into();
        }
        before - read.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Aborted> {
        self.0.iter()
    }
}

/// A file of entries, which is named after the last one's marker.
#[derive(Clone, Copy, Debug)]
struct Page {
    /// Spans all of its entries, and has no producer.
    span: Aborted,
    entries: u32,
}

/// Pages, and then the entries that are in none, all in the order of their markers.
#[derive(Clone, Debug)]
pub(crate) struct AbortedIndex {
    pages: VecDeque<Page>,
    recent: VecDeque<Aborted>,
    /// The transactions whose markers lie before this have no records left.
    forgotten_before: Offset,
    /// The names of the pages that the last checkpoint may still list.
    pub(crate) spent_pages: Vec<Offset>,
}

impl Default for AbortedIndex {
    fn default() -> Self {
        let (pages, recent, spent_pages) = Default::default();
        Self { pages, recent, forgotten_before: Offset::ZERO, spent_pages }
    }
}

/// Those of `all` that overlap `offsets`.
fn overlapping<'a, T>(
    all: &'a VecDeque<T>,
    span: impl Fn(&T) -> &Aborted + Copy + 'a,
    offsets: Range<Offset>,
) -> impl Iterator<Item = &'a T> {
    let (first, mut may_be_more) = (all.partition_point(|one| span(one).marker < offsets.start), true);
    let until = offsets.end;
    all.range(first..)
        .take_while(move |one| std::mem::replace(&mut may_be_more, span(one).stable < until))
        .filter(move |one| span(one).overlaps(&offsets))
}

impl AbortedIndex {
    pub(crate) fn push(&mut self, aborted: Aborted) {
        self.recent.push_back(aborted);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.pages.is_empty() && self.recent.is_empty()
    }

    /// Pages hold only what is committed, and so is never cut.
    pub(crate) fn forget_from(&mut self, offset: Offset) {
        while self.recent.pop_back_if(|aborted| aborted.marker >= offset).is_some() {}
    }

    /// Call it once the log has no aborted record before `offset` whose marker lies before it too.
    pub(crate) fn forget_before(&mut self, offset: Offset) {
        if self.is_empty() || offset <= self.forgotten_before {
            return;
        }
        self.forgotten_before = offset;
        while let Some(page) = self.pages.pop_front_if(|page| page.span.marker < offset) {
            self.spent_pages.push(page.span.marker);
        }
        while self.recent.pop_front_if(|aborted| aborted.marker < offset).is_some() {}
    }

    pub(crate) fn page_names(&self) -> impl Iterator<Item = Offset> {
        self.pages.iter().map(|page| page.span.marker)
    }

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        out.put_i64(self.forgotten_before.0);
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
            forgotten_before: from.offset()?,
            pages: from.list(|from| Some(Page { span: Aborted::decode(from)?, entries: from.u32()? }))?,
            recent: from.list(Aborted::decode)?,
            spent_pages: Vec::new(),
        })
    }
}

impl Log {
    /// Whether these offsets may hold aborted records. For offsets that were stable when it said no, that stays true.
    pub fn has_aborted(&self, offsets: Range<Offset>) -> bool {
        let index = &self.transactions.read().aborted;
        overlapping(&index.pages, |page| &page.span, offsets.clone()).next().is_some()
            || overlapping(&index.recent, |aborted| aborted, offsets).next().is_some()
    }

    /// As [`read`](Self::read), with the transactions that were aborted among those batches. `until` is at most the
    /// last stable offset.
    pub fn read_decided(
        &self,
        from: Offset,
        until: Offset,
        max_bytes: usize,
        at_least_one: bool,
    ) -> Result<(Read, AbortedSet), ReadError> {
        let forgotten_before = || self.transactions.read().aborted.forgotten_before;
        loop {
            let before = forgotten_before();
            let read = self.read(from, until, max_bytes, at_least_one)?;
            if read.bytes.is_empty() {
                return Ok((read, AbortedSet::default()));
            }
            let aborted = self.aborted_among(from..read.next_offset);
            // Otherwise the batches may be from before a compaction, and the index from after it.
            let now = forgotten_before();
            if now == before || now <= from {
                return aborted.map(|aborted| (read, aborted)).map_err(|error| self.read_failed(error));
            }
        }
    }

    pub(crate) fn aborted_among(&self, offsets: Range<Offset>) -> Result<AbortedSet> {
        let transactions = self.transactions.read();
        let index = &transactions.aborted;
        // A client that was told of a transaction whose marker is gone would drop that producer's records for ever.
        let offsets = offsets.start.max(index.forgotten_before)..offsets.end.max(offsets.start);
        let pages: Vec<_> = overlapping(&index.pages, |page| &page.span, offsets.clone()).copied().collect();
        let mut found: Vec<_> =
            overlapping(&index.recent, |aborted| aborted, offsets.clone()).copied().collect();
        drop(transactions);
        for page in pages {
            found.extend(self.read_page(page)?.into_iter().filter(|aborted| aborted.overlaps(&offsets)));
        }
        Ok(AbortedSet::new(found))
    }

    fn page_file(&self, name: Offset) -> PooledFile {
        self.root.pool.file(self.dir().join(LogFile::Aborted(name).name()))
    }

    fn read_page(&self, page: Page) -> Result<Vec<Aborted>> {
        let file = self.page_file(page.span.marker);
        let bytes = file.read(0, page.entries as usize * ENTRY_BYTES + CHECKSUM_BYTES)?;
        let entries = Decoder::checked(&bytes)
            .and_then(|mut from| (0..page.entries).map(|_| Aborted::decode(&mut from)).collect());
        entries.ok_or_else(|| file.damaged("its checksum does not match"))
    }

    /// Forgets the transactions before the log's start, and moves old entries out of memory.
    pub(crate) fn tidy_aborted(&self) -> Result<()> {
        if self.transactions.read().aborted.is_empty() {
            return Ok(());
        }
        self.transactions.write().aborted.forget_before(self.start_offset());
        let count = self.root.options.aborted_per_page.max(1);
        loop {
            let transactions = self.transactions.read();
            let recent = &transactions.aborted.recent;
            // A page's worth stays, for the readers near the end.
            if recent.len() < 2 * count || recent[count - 1].marker >= self.high_watermark() {
                return Ok(());
            }
            let (mut bytes, mut span) =
                (Vec::new(), Aborted { producer: ProducerId::NONE, ..recent[count - 1] });
            for aborted in recent.range(..count) {
                aborted.encode(&mut bytes);
                span.first_offset = span.first_offset.min(aborted.first_offset);
            }
            drop(transactions);
            put_checksum(&mut bytes, 0);
            let file = self.page_file(span.marker);
            file.write(0, &mut [IoSlice::new(&bytes)])?;
            file.sync().map_err(|error| self.fail(error))?;
            self.sync_dir()?;
            // A read of what is fresh must not have to go to the disk.
            self.fresh_from.raise(span.marker + 1);
            // Only maintenance removes the oldest entries, so these are still the first.
            let index = &mut self.transactions.write().aborted;
            index.recent.drain(..count);
            index.pages.push_back(Page { span, entries: count as u32 });
            self.mark_dirty();
        }
    }

    /// Call it once a checkpoint that does not list them is on disk.
    pub(crate) fn remove_pages(&self, names: &[Offset]) -> Result<()> {
        if !names.is_empty() {
            self.transactions.write().aborted.spent_pages.retain(|name| !names.contains(name));
        }
        names.iter().try_for_each(|name| self.page_file(*name).remove())
    }
}
