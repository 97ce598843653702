//! Notices a metadata node whose data directory was put back from an older copy.
//!
//! A store's count of writes only grows. The nodes tell each other the highest count that they know of each store, so a
//! node hears if an earlier process got further than the directory that it started from.

use std::fs;
use std::io;
use std::path::Path;

use anabranch_api::internal::StoreProgress;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::disk::sync_path;
use super::frame::{REPLACE_REMEDY, naming};

/// An empty file that keeps the node from starting, also when the peers that know are away.
const MARKER: &str = "went-back";
/// Of other stores. Those that were replaced stop growing, and are dropped first.
const MAX_KNOWN: usize = 16;

#[derive(Debug)]
pub(super) struct Progress {
    /// This process's store as it was opened.
    at_start: StoreProgress,
    state: Mutex<State>,
    went_back: watch::Sender<bool>,
}

#[derive(Debug)]
struct State {
    own_writes: u64,
    /// The one that grew last comes last.
    others: Vec<StoreProgress>,
    /// The highest version of any delta that has been in the log since it was opened.
    highest_version: u64,
}

impl Progress {
    pub(super) fn new(store_id: u64, writes: u64, others: Vec<StoreProgress>) -> Self {
        let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
        Self {
            at_start: StoreProgress { store_id, process_id: high ^ low, writes },
            state: Mutex::new(State { own_writes: writes, others, highest_version: 0 }),
            went_back: watch::Sender::new(false),
        }
    }

    /// Notes how many writes of this store are durable.
    pub(super) fn wrote(&self, writes: u64) {
        let mut state = self.state.lock();
        assert!(writes >= state.own_writes, "a store's count of writes only grows");
        state.own_writes = writes;
    }

    pub(super) fn logged(&self, version: u64) {
        let mut state = self.state.lock();
        state.highest_version = state.highest_version.max(version);
    }

    pub(super) fn highest_version(&self) -> u64 {
        self.state.lock().highest_version
    }

    pub(super) fn others(&self) -> Vec<StoreProgress> {
        self.state.lock().others.clone()
    }

    /// What to tell a peer.
    pub(super) fn all(&self) -> Vec<StoreProgress> {
        let state = self.state.lock();
        let own = StoreProgress { writes: state.own_writes, ..self.at_start };
        state.others.iter().copied().chain([own]).collect()
    }

    /// Takes in what a peer knows.
    pub(super) fn hear(&self, reports: &[StoreProgress]) {
        let others = &mut self.state.lock().others;
        for report in reports {
            if report.store_id == self.at_start.store_id {
                if report.process_id != self.at_start.process_id && report.writes > self.at_start.writes {
                    self.went_back.send_replace(true);
                }
            } else if !others.iter().any(|old| old.store_id == report.store_id && old.writes >= report.writes)
            {
                others.retain(|old| old.store_id != report.store_id);
                others.push(*report);
            }
        }
        others.drain(..others.len().saturating_sub(MAX_KNOWN));
    }

    pub(super) fn has_gone_back(&self) -> bool {
        *self.went_back.borrow()
    }

    pub(super) async fn until_gone_back(&self) {
        let _ = self.went_back.subscribe().wait_for(|went_back| *went_back).await;
    }
}

/// Marks a directory that has gone back, and returns the reason to stop. It blocks.
pub(super) fn condemn(data_dir: &Path) -> io::Error {
    let marked = fs::write(data_dir.join(MARKER), "").and_then(|()| sync_path(data_dir));
    if let Err(error) = marked {
        tracing::warn!("cannot mark {} as an older copy: {error}", data_dir.display());
    }
    refusal(data_dir)
}

/// Refuses a directory that has been marked. It blocks.
pub(super) fn check_not_condemned(data_dir: &Path) -> io::Result<()> {
    let marker = data_dir.join(MARKER);
    if marker.try_exists().map_err(naming(&marker))? { Err(refusal(data_dir)) } else { Ok(()) }
}

fn refusal(data_dir: &Path) -> io::Error {
    io::Error::other(format!(
        "{} is an older copy of this metadata node's directory, and lacks votes or changes that its peers have seen \
         it store; {REPLACE_REMEDY}",
        data_dir.display()
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_hears_through_any_peer_that_an_earlier_process_got_further() {
        let earlier = Progress::new(1, 10, Vec::new());
        earlier.wrote(12);
        let leader = Progress::new(2, 10, Vec::new());
        leader.hear(&earlier.all());
        let follower = Progress::new(3, 10, Vec::new());
        follower.hear(&leader.all());
        earlier.hear(&follower.all());
        assert!(!earlier.has_gone_back());

        for (writes_at_start, went_back) in [(12, false), (11, true)] {
            let later = Progress::new(1, writes_at_start, Vec::new());
            // What it writes meanwhile hides nothing.
            later.wrote(20);
            later.hear(&follower.all());
            assert_eq!(later.has_gone_back(), went_back);
        }
    }
}
