//! Keeps together the lanes that read one partition's history, so that each run is read and decoded once.

use std::time::Duration;

use anabranch_record::{Lanes, Offset};
use parking_lot::Mutex;

use super::cache::Reach;

/// What a reader waits before one run, for another that is about to fall out of the cache. A reader that is slower
/// than that falls out all the same, and then holds nobody up.
pub(super) const WAIT_FOR_STRAGGLER: Duration = Duration::from_millis(15);
/// A lane that has not been read for about a second no longer counts.
const ACTIVE_TICKS: u64 = 4;

/// For each lane that has more to read, where its next read begins, and the cache's tick at its last.
#[derive(Debug)]
pub(super) struct Pack(Mutex<Vec<Option<(Offset, u64)>>>);

/// Who is behind a reader.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Followers {
    /// One of them is in a run that the cache will soon drop.
    pub(super) has_straggler: bool,
    /// One of them is beyond the cache's reach, and will read the log itself.
    pub(super) has_outsider: bool,
}

impl Pack {
    pub(super) fn new(lanes: Lanes) -> Self {
        Self(Mutex::new(vec![None; lanes.count()]))
    }

    /// `next` is `None` for a lane that has caught up.
    pub(super) fn note(&self, slice: u8, next: Option<Offset>, tick: u64) {
        self.0.lock()[usize::from(slice)] = next.map(|next| (next, tick));
    }

    /// `reach` is the cache's, back from where the reader of `slice` is.
    pub(super) fn followers(&self, slice: u8, reach: Reach, tick: u64) -> Followers {
        let mut followers = Followers::default();
        for (position, other) in self.0.lock().iter().zip(0..=u8::MAX) {
            if let Some((next, _)) =
                position.filter(|(_, then)| other != slice && tick <= then + ACTIVE_TICKS)
            {
                followers.has_straggler |= (reach.kept_from..reach.safe_from).contains(&next);
                followers.has_outsider |= next < reach.kept_from;
            }
        }
        followers
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_another_lane_that_is_being_read_counts_as_a_follower() {
        let reach = Reach { kept_from: Offset(10), safe_from: Offset(20) };
        let seen = |slice, next: Option<i64>, age| {
            let pack = Pack::new(Lanes::new(2).unwrap());
            pack.note(slice, next.map(Offset), 0);
            let followers = pack.followers(0, reach, age);
            (followers.has_outsider, followers.has_straggler)
        };
        assert_eq!(seen(1, Some(9), ACTIVE_TICKS), (true, false));
        assert_eq!(seen(1, Some(10), 0), (false, true));
        assert_eq!(seen(1, Some(19), 0), (false, true));
        for nobody in [
            seen(1, Some(20), 0),
            seen(0, Some(10), 0),
            seen(1, None, 0),
            seen(1, Some(10), ACTIVE_TICKS + 1),
        ] {
            assert_eq!(nobody, (false, false));
        }
    }
}
