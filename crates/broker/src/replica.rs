//! One replica's part in its partition: whether it leads, where the high watermark stands, and which appends
//! wait for it. It does no I/O. `T` is whatever the caller needs to answer an append.

use std::collections::VecDeque;

use anabranch_record::{LeaderEpoch, Offset};

/// What the metadata says of a partition that this broker leads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Leadership {
    pub(crate) epoch: LeaderEpoch,
    pub(crate) replicas: usize,
    pub(crate) in_sync_replicas: usize,
}

/// How far the local log has got.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Progress {
    pub(crate) written: Offset,
    pub(crate) synced: Offset,
}

#[derive(Debug)]
pub(crate) struct Replica<T> {
    leadership: Option<Leadership>,
    high_watermark: Offset,
    /// By the offset that each needs the high watermark to reach, lowest first.
    waiting: VecDeque<(Offset, T)>,
}

impl<T> Replica<T> {
    pub(crate) fn new(high_watermark: Offset) -> Self {
        Self { leadership: None, high_watermark, waiting: VecDeque::new() }
    }

    pub(crate) fn leadership(&self) -> Option<Leadership> {
        self.leadership
    }

    pub(crate) fn high_watermark(&self) -> Offset {
        self.high_watermark
    }

    /// Returns the appends that can no longer be acknowledged: only the epoch that appended may do that.
    pub(crate) fn set_leadership(&mut self, leadership: Option<Leadership>) -> Vec<T> {
        let epoch = |leadership: Option<Leadership>| leadership.map(|leadership| leadership.epoch);
        let same_epoch = epoch(std::mem::replace(&mut self.leadership, leadership)) == epoch(leadership);
        if same_epoch { Vec::new() } else { self.abandon() }
    }

    pub(crate) fn abandon(&mut self) -> Vec<T> {
        self.waiting.drain(..).map(|(_, append)| append).collect()
    }

    /// Holds an append until the high watermark reaches `end`. It is handed back if `epoch` is over.
    pub(crate) fn wait(&mut self, epoch: LeaderEpoch, end: Offset, append: T) -> Result<(), T> {
        if self.leadership.is_none_or(|leadership| leadership.epoch != epoch) {
            return Err(append);
        }
        // A duplicate waits for its original, which may lie before others.
        let place = self.waiting.partition_point(|(waits_for, _)| *waits_for <= end);
        self.waiting.insert(place, (end, append));
        Ok(())
    }

    /// Raises the high watermark as far as the log allows, and says whether it moved.
    pub(crate) fn advance(&mut self, progress: Progress, write_caching: bool) -> bool {
        let reached = if write_caching { progress.written } else { progress.synced };
        let moves = self.leadership.is_some() && reached > self.high_watermark;
        if moves {
            self.high_watermark = reached;
        }
        moves
    }

    /// The next append that the high watermark has passed.
    pub(crate) fn pop_committed(&mut self) -> Option<T> {
        self.waiting.pop_front_if(|(end, _)| *end <= self.high_watermark).map(|(_, append)| append)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn leading(epoch: i32) -> Option<Leadership> {
        Some(Leadership { epoch: LeaderEpoch(epoch), replicas: 1, in_sync_replicas: 1 })
    }

    fn committed(replica: &mut Replica<char>, written: i64, synced: i64, write_caching: bool) -> String {
        replica.advance(Progress { written: Offset(written), synced: Offset(synced) }, write_caching);
        std::iter::from_fn(|| replica.pop_committed()).collect()
    }

    fn leader_with(appends: &[(i64, char)]) -> Replica<char> {
        let mut replica = Replica::new(Offset(0));
        replica.set_leadership(leading(1));
        appends.iter().for_each(|(end, name)| replica.wait(LeaderEpoch(1), Offset(*end), *name).unwrap());
        replica
    }

    #[test]
    fn an_append_and_its_duplicate_are_acknowledged_only_once_synced() {
        let mut replica = leader_with(&[(2, 'a'), (4, 'b'), (2, 'A')]);
        assert_eq!(committed(&mut replica, 4, 0, false), "");
        assert_eq!(committed(&mut replica, 4, 2, false), "aA");
        assert_eq!(committed(&mut replica, 4, 4, false), "b");
    }

    #[test]
    fn with_write_caching_the_high_watermark_follows_writes_and_never_goes_back() {
        let mut replica = leader_with(&[(4, 'a')]);
        assert_eq!(committed(&mut replica, 4, 0, true), "a");
        committed(&mut replica, 4, 2, false);
        assert_eq!(replica.high_watermark(), Offset(4));
    }

    #[test]
    fn only_the_epoch_that_appended_acknowledges() {
        let mut replica = leader_with(&[(2, 'a')]);
        assert_eq!(replica.set_leadership(leading(1)), []);
        assert_eq!(replica.set_leadership(leading(2)), ['a']);
        assert_eq!(replica.wait(LeaderEpoch(1), Offset(3), 'b'), Err('b'));
        assert_eq!(committed(&mut replica, 3, 3, false), "");
    }
}
