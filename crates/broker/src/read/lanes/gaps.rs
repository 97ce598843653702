//! The stretches in which one lane is known to have no record, so that nobody scans them again.

use std::ops::Range;

use anabranch_record::Offset;

/// This many gaps are kept for having been used last, and as many again for being the longest.
const KEPT: usize = 8;

/// No two touch, and the one that was noted last is at the end.
#[derive(Clone, Debug, Default)]
pub(super) struct Gaps(Vec<Range<Offset>>);

impl Gaps {
    /// The end of the gap that `offset` is in, or else `offset`.
    pub(super) fn skip(&self, offset: Offset) -> Offset {
        self.0.iter().find(|gap| gap.contains(&offset)).map_or(offset, |gap| gap.end)
    }

    pub(super) fn note(&mut self, mut gap: Range<Offset>) {
        self.0.retain(|known| {
            let touches = known.start <= gap.end && gap.start <= known.end;
            if touches {
                gap = gap.start.min(known.start)..gap.end.max(known.end);
            }
            !touches
        });
        self.0.push(gap);
        if self.0.len() > 2 * KEPT {
            let shortest = (0..=KEPT).min_by_key(|place| self.0[*place].end - self.0[*place].start);
            self.0.remove(shortest.unwrap_or(0));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gaps_that_touch_become_one() {
        let mut gaps = Gaps::default();
        [10..20, 30..40, 20..30, 41..50]
            .into_iter()
            .for_each(|gap| gaps.note(Offset(gap.start)..Offset(gap.end)));
        assert_eq!([9, 10, 39, 40, 41].map(|offset| gaps.skip(Offset(offset)).0), [9, 40, 40, 40, 50]);
    }

    #[test]
    fn a_busy_readers_short_gaps_do_not_push_out_a_long_one() {
        let mut gaps = Gaps::default();
        gaps.note(Offset(0)..Offset(1_000_000));
        (0..1000).map(|step| Offset(2_000_000 + 10 * step)).for_each(|start| gaps.note(start..start + 5));
        assert_eq!(
            (gaps.skip(Offset(7)), gaps.skip(Offset(2_009_990))),
            (Offset(1_000_000), Offset(2_009_995))
        );
        assert_eq!(gaps.0.len(), 2 * KEPT);
    }
}
