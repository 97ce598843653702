//! A set of offsets with a bit for each. Every record enters and leaves one, mostly beside its neighbours.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

const WORD_BITS: i64 = u64::BITS as i64;

#[derive(Debug, Default)]
pub(crate) struct OffsetSet {
    /// By the offset of their lowest bit. None is 0.
    words: BTreeMap<i64, u64>,
    len: usize,
}

impl OffsetSet {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn insert(&mut self, offset: i64) {
        let (base, bit) = locate(offset);
        let word = self.words.entry(base).or_default();
        self.len += usize::from(*word & bit == 0);
        *word |= bit;
    }

    pub(crate) fn remove(&mut self, offset: i64) {
        let (base, bit) = locate(offset);
        let Entry::Occupied(mut word) = self.words.entry(base) else { return };
        self.len -= usize::from(word.get() & bit != 0);
        *word.get_mut() &= !bit;
        if *word.get() == 0 {
            word.remove();
        }
    }

    /// In order of offset.
    pub(crate) fn iter(&self) -> impl Iterator<Item = i64> {
        self.words.iter().flat_map(|(base, word)| {
            let without_lowest = |rest: &u64| Some(rest & (rest - 1)).filter(|rest| *rest != 0);
            let rests = std::iter::successors(Some(*word), without_lowest);
            rests.map(move |rest| base + i64::from(rest.trailing_zeros()))
        })
    }
}

/// An offset's word, and its bit there.
fn locate(offset: i64) -> (i64, u64) {
    let place = offset.rem_euclid(WORD_BITS);
    (offset - place, 1 << place)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn it_holds_what_a_plain_set_would() {
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let first = [0, 1000, i64::MAX - 200][seed as usize % 3];
            let mut set = OffsetSet::default();
            let mut plain = BTreeSet::new();
            for step in 0..2000 {
                let offset = first + random.i64(0..=200);
                // It fills, and then drains.
                if random.u32(..1200) >= step {
                    set.insert(offset);
                    plain.insert(offset);
                } else {
                    set.remove(offset);
                    plain.remove(&offset);
                }
                assert_eq!(set.len(), plain.len(), "seed {seed}");
                assert!(set.iter().eq(plain.iter().copied()), "seed {seed}");
            }
        }
    }
}
