//! The rare situations that seeds are meant to reach. A test that pins a seed asserts that it still reaches its case.

use std::collections::BTreeMap;
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Case {
    /// A move brings a former replica back, whose broker may or may not have deleted its log.
    ReplicaMovedBack,
    /// A follower subscribes with an empty log, to a leader that still counts it as in sync.
    EmptyFollowerInSync,
    /// Recovery cuts a log of a broker that had stopped cleanly.
    CutAfterCleanStop,
    /// A follower is sent its leader's record of producers, and no batch.
    ProducersWithoutRecords,
    /// A bit is flipped in the leader epoch of a log's last batch, which no checksum of the batch covers.
    LastEpochDamaged,
    /// A directory from an earlier session is put back, and registers while a partition counts on it.
    OlderCopyCountedOn,
    /// A snapshot of the session that has just ended is put back, and registers while a partition counts on it.
    RunningSnapshotCountedOn,
    /// The last replica in sync goes on without one that was eligible.
    EligibleReplicaReleased,
    /// A leader maintains its logs while its clock is days ahead.
    LeaderClockAhead,
    /// A leader with a full disk hands over.
    FullLeaderHandedOver,
    /// A leader that has been replaced unawares refuses to serve.
    ReplacedLeaderStopped,
    /// A leader without the metadata service serves on its followers' word.
    LeaderConfirmedByPeers,
    /// A leader hands over because an operator has asked it to.
    ElectionHandedOver,
    /// A sync fails, and the broker restarts with those bytes still in the page cache.
    SyncFailed,
    /// A lane's reader gets its next records from another broker than its last.
    LaneReadAcrossLeaders,
    /// A lane's reader of committed records is moved past aborted ones.
    LanePassedAbortedRecords,
    /// The group gets more lanes, or fewer.
    GroupWidened,
    GroupNarrowed,
    /// A mirror's source deletes records that have not been copied.
    MirrorOvertaken,
    /// A forced promotion aborts a transaction that is open in the copy.
    PromotionAborted,
    /// A reader is given records that only the bucket has.
    ReadFromBucket,
    /// The sweep removes an object that was uploaded, and never committed.
    UncommittedObjectSwept,
    /// A restore point holds back an answer to a transaction coordinator.
    CoordinatorHeld,
    /// A follower serves a lane's reader.
    LaneReadFromFollower,
    /// A follower serves records that only the bucket has.
    HistoryReadFromFollower,
    /// A follower that has served a reader sends it back to the leader.
    ReaderSentBack,
    /// A partition loses an in-sync replica during an automatic move of each kind.
    BalanceInterrupted,
    RebuildInterrupted,
    /// A share-partition is loaded with unfinished records.
    QueueResumed,
    /// Records are deleted before the share group has finished them.
    QueueOvertaken,
    DeadLettered,
}

/// For each case, how many seeds have reached it, and the lowest of those.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Reached(BTreeMap<Case, (u64, u64)>);

impl Reached {
    pub(crate) fn by_seed(seed: u64, cases: impl IntoIterator<Item = Case>) -> Self {
        Self(cases.into_iter().map(|case| (case, (1, seed))).collect())
    }

    pub(crate) fn merge(&mut self, other: Self) {
        for (case, (seeds, first)) in other.0 {
            let (all_seeds, lowest) = self.0.entry(case).or_insert((0, first));
            *all_seeds += seeds;
            *lowest = first.min(*lowest);
        }
    }

    #[cfg(test)]
    pub(crate) fn contains(&self, case: Case) -> bool {
        self.0.contains_key(&case)
    }
}

impl fmt::Display for Reached {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(case, (seeds, first))| {
            write!(f, "\n{seeds:6} reached {case:?}, first seed {first}")
        })
    }
}
