//! The tree that lists a partition's objects, in the order of their offsets.
//!
//! Each object ends with a new root. Once the root has `fanout` spans of one level, they move to a page in that same
//! object, and one span of the next level stands for them. So no page is ever rewritten, an upload writes a few KiB
//! however long the history is, and a page outlives all that it lists.

use anabranch_api::Result;
use anabranch_api::internal::{Location, Manifest, Span};
use bytes::Bytes;

use crate::object::decode;
use crate::{Bucket, ObjectWriter, check_format, damaged};

pub fn decode_manifest(location: &Location, part: Bytes) -> Result<Vec<Span>> {
    let manifest: Manifest = decode(&location.object, part)?;
    check_format(&location.object, manifest.format)?;
    if manifest.spans.iter().any(|span| span.location.is_none()) {
        return Err(damaged(&location.object, "its manifest has a span that is nowhere"));
    }
    Ok(manifest.spans)
}

/// Writes the root that has `span` after those of `root`, and returns where it is.
pub fn append_span(writer: &mut ObjectWriter, mut root: Vec<Span>, span: Span, fanout: usize) -> Location {
    root.push(span);
    while let Some(first) = root.len().checked_sub(fanout)
        && root[first].level == root[root.len() - 1].level
    {
        let page = root.split_off(first);
        root.push(Span {
            end_offset: page[page.len() - 1].end_offset,
            max_timestamp: page.iter().map(|span| span.max_timestamp).fold(-1, i64::max),
            uploaded_ms: page.iter().map(|span| span.uploaded_ms).fold(0, i64::max),
            bytes: page.iter().map(|span| span.bytes).sum(),
            level: page[0].level + 1,
            location: Some(writer.add_manifest(page.clone())),
            ..page[0]
        });
    }
    writer.add_manifest(root)
}

/// Goes through the spans at level 0, and reads only the pages on the way to those that are wanted.
///
/// What is wanted must hold for a page if it holds for any span below it. It must leave out the spans that end at or
/// before the start offset, since their pages may be gone.
#[derive(Debug)]
pub struct Walk {
    /// The page to read next.
    unread: Option<Location>,
    /// The next is last.
    ahead: Vec<Span>,
}

impl Walk {
    pub fn new(root: &Location) -> Self {
        Self { unread: Some(root.clone()), ahead: Vec::new() }
    }

    /// The next span with its location, unless a page must be read first or there is none.
    fn advance(&mut self, wanted: &impl Fn(&Span) -> bool) -> Option<(Span, Location)> {
        while self.unread.is_none() {
            let mut span = self.ahead.pop()?;
            let location = span.location.take().filter(|_| wanted(&span));
            match location {
                Some(location) if span.level == 0 => return Some((span, location)),
                page => self.unread = page,
            }
        }
        None
    }

    fn take_page(&mut self, location: &Location, part: Bytes) -> Result<()> {
        self.ahead.extend(decode_manifest(location, part)?.into_iter().rev());
        Ok(())
    }

    /// For a reader that has the pages at hand. After an error the walk is of no more use.
    pub fn next_from(
        &mut self,
        mut read: impl FnMut(&Location) -> Result<Bytes>,
        wanted: impl Fn(&Span) -> bool,
    ) -> Result<Option<(Span, Location)>> {
        loop {
            let found = self.advance(&wanted);
            let Some(page) = self.unread.take() else { return Ok(found) };
            self.take_page(&page, read(&page)?)?;
        }
    }

    /// As [`next_from`](Self::next_from), and it downloads them.
    pub async fn next(
        &mut self,
        bucket: &Bucket,
        wanted: impl Fn(&Span) -> bool,
    ) -> Result<Option<(Span, Location)>> {
        loop {
            let found = self.advance(&wanted);
            let Some(page) = self.unread.take() else { return Ok(found) };
            self.take_page(&page, bucket.read(&page).await?)?;
        }
    }
}
