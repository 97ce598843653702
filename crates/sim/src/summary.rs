//! What one seed did, or many.

use std::fmt;

use crate::cases::Reached;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Summary {
    pub(crate) steps: u64,
    pub(crate) faults: u64,
    pub(crate) elections: u64,
    pub(crate) batches: u64,
    pub(crate) records_read: u64,
    /// Those that were read from a mirror.
    pub(crate) mirrored_records: u64,
    /// Those that the share group accepted or dead-lettered.
    pub(crate) queued_records: u64,
    pub(crate) commits: u64,
    /// Those that committed, and those that aborted.
    pub(crate) transactions: [u64; 2],
    pub(crate) reached: Reached,
}

impl std::iter::Sum for Summary {
    fn sum<I: Iterator<Item = Self>>(summaries: I) -> Self {
        summaries.fold(Self::default(), |mut a, b| Self {
            steps: a.steps + b.steps,
            faults: a.faults + b.faults,
            elections: a.elections + b.elections,
            batches: a.batches + b.batches,
            records_read: a.records_read + b.records_read,
            mirrored_records: a.mirrored_records + b.mirrored_records,
            queued_records: a.queued_records + b.queued_records,
            commits: a.commits + b.commits,
            transactions: [0, 1].map(|fate| a.transactions[fate] + b.transactions[fate]),
            reached: {
                a.reached.merge(b.reached);
                a.reached
            },
        })
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            steps,
            faults,
            elections,
            batches,
            records_read,
            mirrored_records,
            queued_records,
            commits,
            transactions: [committed, aborted],
            reached,
        } = self;
        write!(
            f,
            "{steps} steps, {faults} faults, {elections} elections, {batches} batches, {records_read} records read, \
             {mirrored_records} mirrored, {queued_records} finished in a queue, {commits} offset commits, and {committed} committed and {aborted} aborted \
             transactions{reached}"
        )
    }
}
