//! The leader epoch cache: the offset at which each leader epoch began (KIP-101).

use anabranch_record::{BatchHeader, LeaderEpoch, Offset};
use bytes::BufMut;

use crate::codec::Decoder;

/// Both epochs and offsets increase. An epoch in which nothing was appended has no entry.
#[derive(Clone, Debug, Default)]
pub(crate) struct LeaderEpochCache(Vec<(LeaderEpoch, Offset)>);

impl LeaderEpochCache {
    pub(crate) fn latest(&self) -> Option<LeaderEpoch> {
        self.0.last().map(|&(epoch, _)| epoch)
    }

    pub(crate) fn apply(&mut self, batch: &BatchHeader) {
        if self.latest() < Some(batch.leader_epoch) {
            self.0.push((batch.leader_epoch, batch.base_offset));
        }
    }

    /// Adds those of a leader's epochs that are new, and began before `end`.
    pub(crate) fn extend(&mut self, epochs: &[(LeaderEpoch, Offset)], end: Offset) {
        for &(epoch, start) in epochs.iter().filter(|(_, start)| *start < end) {
            if self.0.last().is_none_or(|&(last, last_start)| last < epoch && last_start < start) {
                self.0.push((epoch, start));
            }
        }
    }

    pub(crate) fn between(&self, from: Offset, until: Offset) -> Vec<(LeaderEpoch, Offset)> {
        let first = self.0.partition_point(|&(_, start)| start <= from).saturating_sub(1);
        self.0[first..].iter().copied().take_while(|&(_, start)| start < until).collect()
    }

    /// Removes the epochs that began at or after `offset`.
    pub(crate) fn truncate_from_end(&mut self, offset: Offset) {
        self.0.truncate(self.0.partition_point(|&(_, start)| start < offset));
    }

    pub(crate) fn at(&self, offset: Offset) -> Option<LeaderEpoch> {
        self.0[..self.0.partition_point(|&(_, start)| start <= offset)].last().map(|&(epoch, _)| epoch)
    }

    pub(crate) fn end_of(&self, epoch: LeaderEpoch, log_end: Offset) -> Option<(LeaderEpoch, Offset)> {
        let (through, later) = self.0.split_at(self.0.partition_point(|&(known, _)| known <= epoch));
        Some((through.last()?.0, later.first().map_or(log_end, |&(_, start)| start)))
    }

    /// Removes the epochs that ended before `offset`.
    pub(crate) fn truncate_from_start(&mut self, offset: Offset) {
        self.0.drain(..self.0.partition_point(|&(_, start)| start < offset).saturating_sub(1));
    }

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        out.put_u32(self.0.len() as u32);
        for (epoch, start) in &self.0 {
            out.put_i32(epoch.0);
            out.put_i64(start.0);
        }
    }

    pub(crate) fn decode(from: &mut Decoder<'_>) -> Option<Self> {
        from.list(|from| Some((LeaderEpoch(from.i32()?), from.offset()?))).map(Self)
    }
}
