//! How far a redrive has got in one partition of dead letters. It is stored as a commit of the redrive's group.

use std::collections::BTreeMap;

use anabranch_api::REDRIVE_METADATA_PREFIX;
use anabranch_client::{Error, ErrorCode, Result};

/// Marks reach this far past the committed offset, which keeps them within a commit's metadata.
pub(super) const MAX_MARKED_OFFSETS: i64 = 1024;
const FORMAT_VERSION: &str = "1";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mark {
    /// Sent back, or passed over.
    Finished,
    /// Part of the last attempt, which may or may not have written it.
    Unconfirmed,
}

/// Writes at most one batch to each destination, all with a producer id of its own and sequence 0. So a broker drops
/// the batch if a later run sends it again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Attempt {
    pub(super) producer_id: i64,
    pub(super) began_ms: i64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Progress {
    /// Every letter before this offset is finished.
    next_offset: i64,
    marks: BTreeMap<i64, Mark>,
    attempt: Attempt,
}

impl Progress {
    /// The metadata is `redrive/1 PRODUCER_ID BEGAN_MS OFFSET MARKS`, with a mark for each offset from `OFFSET` on:
    /// `x` for finished, `?` for unconfirmed, and `.` for neither. Metadata that another program left is ignored.
    pub(super) fn decode(next_offset: i64, metadata: &str) -> Result<Self> {
        let Some(text) = metadata.strip_prefix(REDRIVE_METADATA_PREFIX) else {
            return Ok(Self { next_offset, ..Self::default() });
        };
        Self::parse(next_offset, text).ok_or_else(|| {
            let message = format!(
                "its commit is not in the format {REDRIVE_METADATA_PREFIX}{FORMAT_VERSION}; use the release that wrote it"
            );
            Error::new(ErrorCode::Unsupported, message)
        })
    }

    fn parse(next_offset: i64, text: &str) -> Option<Self> {
        let [FORMAT_VERSION, producer_id, began_ms, first, symbols] = Vec::from_iter(text.split(' '))[..]
        else {
            return None;
        };
        let first: i64 = first.parse().ok()?;
        let mut marks = BTreeMap::new();
        for (distance, symbol) in (0..).zip(symbols.chars()) {
            let mark = match symbol {
                'x' => Mark::Finished,
                '?' => Mark::Unconfirmed,
                '.' => continue,
                _ => return None,
            };
            marks.insert(first.checked_add(distance)?, mark);
        }
        let attempt = Attempt { producer_id: producer_id.parse().ok()?, began_ms: began_ms.parse().ok()? };
        // An operator may have stepped the group forward since.
        Some(Self { next_offset, marks: marks.split_off(&next_offset), attempt })
    }

    pub(super) fn metadata(&self) -> String {
        let Some((&last, _)) = self.marks.last_key_value() else { return String::new() };
        let symbol = |offset| match self.marks.get(&offset) {
            Some(Mark::Finished) => 'x',
            Some(Mark::Unconfirmed) => '?',
            None => '.',
        };
        let symbols = String::from_iter((self.next_offset..=last).map(symbol));
        let Attempt { producer_id, began_ms } = self.attempt;
        format!(
            "{REDRIVE_METADATA_PREFIX}{FORMAT_VERSION} {producer_id} {began_ms} {} {symbols}",
            self.next_offset
        )
    }

    pub(super) fn next_offset(&self) -> i64 {
        self.next_offset
    }

    pub(super) fn attempt(&self) -> Attempt {
        self.attempt
    }

    pub(super) fn is_finished(&self, offset: i64) -> bool {
        offset < self.next_offset || self.marks.get(&offset) == Some(&Mark::Finished)
    }

    pub(super) fn is_unconfirmed(&self, offset: i64) -> bool {
        self.marks.get(&offset) == Some(&Mark::Unconfirmed)
    }

    pub(super) fn last_unconfirmed(&self) -> Option<i64> {
        self.marks.keys().copied().rfind(|offset| self.is_unconfirmed(*offset))
    }

    /// Says that no letter before `offset` is left to send.
    pub(super) fn advance_to(&mut self, offset: i64) {
        self.next_offset = self.next_offset.max(offset);
        self.marks = self.marks.split_off(&self.next_offset);
    }

    /// The outcome of the attempt before must be known.
    pub(super) fn begin(&mut self, attempt: Attempt, offsets: impl IntoIterator<Item = i64>) {
        self.marks.retain(|_, mark| *mark == Mark::Finished);
        self.marks.extend(offsets.into_iter().map(|offset| (offset, Mark::Unconfirmed)));
        self.attempt = attempt;
    }

    pub(super) fn finish(&mut self, offset: i64) {
        self.marks.insert(offset, Mark::Finished);
    }

    /// The last attempt did not write this letter.
    pub(super) fn release(&mut self, offset: i64) {
        self.marks.remove(&offset);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_is_read_and_written() {
        let sample = "redrive/1 7001 1700000000000 40 .x?.?x";
        let mut progress = Progress::decode(40, "").unwrap();
        progress.finish(41);
        progress.finish(45);
        progress.begin(Attempt { producer_id: 7001, began_ms: 1_700_000_000_000 }, [42, 44]);
        assert_eq!(progress.metadata(), sample);
        assert_eq!(Progress::decode(40, sample).unwrap(), progress);
        assert_eq!(progress.last_unconfirmed(), Some(44));

        progress.advance_to(44);
        assert_eq!(progress.metadata(), "redrive/1 7001 1700000000000 44 ?x");
        assert_eq!(Progress::decode(44, sample).unwrap(), progress);
        progress.advance_to(46);
        assert_eq!(progress.metadata(), "");
    }

    #[test]
    fn a_newer_format_is_refused_and_other_metadata_is_ignored() {
        for metadata in ["redrive/2 1 1 0 x", "redrive/1 1 1 0 y", "redrive/1 1 x"] {
            assert_eq!(Progress::decode(0, metadata).unwrap_err().code(), ErrorCode::Unsupported);
        }
        assert_eq!(Progress::decode(5, "host-1").unwrap(), Progress::decode(5, "").unwrap());
    }
}
