//! Keeps a node from voting or leading with a log that has forgotten something.
//!
//! At start it asks its peers how far they have seen it get. The one peer that knows may be down, so it also goes by
//! what brokers and coordinators have seen: it does not stand for election until its log has that much.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anabranch_api::internal::ImagePosition;
use anabranch_server::image_copy::FILE_NAME as COPY_FILE_NAME;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use super::Applied;
use super::progress::Progress;

/// How long after its start a node waits for word from a silent peer. Brokers call several times within it.
const STARTUP_GRACE: Duration = Duration::from_secs(2);

pub(crate) struct Vetting {
    pub(super) progress: Arc<Progress>,
    applied: Applied,
    /// From the directory's stamp, since the image may be empty until a leader says what is committed.
    stamped_cluster_id: Option<String>,
    grace_ends: Instant,
    peers: watch::Sender<PeersLeft>,
    newest_seen: Mutex<Option<Sighting>>,
    /// Why the committed log is known to lack changes. That lasts.
    forgotten: OnceLock<String>,
}

#[derive(Clone, Copy)]
struct PeersLeft {
    unasked: usize,
    silent: usize,
}

/// A version of the metadata, and a node that has seen it.
struct Sighting {
    node: String,
    version: u64,
    is_logged: bool,
}

impl Vetting {
    pub(super) fn new(
        progress: Arc<Progress>,
        applied: Applied,
        stamped_cluster_id: Option<String>,
        peers: usize,
    ) -> Self {
        Self {
            progress,
            applied,
            stamped_cluster_id,
            grace_ends: Instant::now() + STARTUP_GRACE,
            peers: watch::Sender::new(PeersLeft { unasked: peers, silent: peers }),
            newest_seen: Mutex::new(None),
            forgotten: OnceLock::new(),
        }
    }

    /// The first call to one peer has ended, with an answer or without.
    pub(super) fn peer_was_asked(&self) {
        self.peers.send_modify(|left| left.unasked -= 1);
    }

    pub(super) fn peer_has_answered(&self) {
        self.peers.send_modify(|left| left.silent -= 1);
    }

    /// Waits until the peers have had their say, and returns whether this node may vote and store entries.
    pub(super) async fn may_take_part(&self) -> bool {
        let mut peers = self.peers.subscribe();
        let _ = timeout_at(self.grace_ends, peers.wait_for(|left| left.unasked == 0)).await;
        !self.progress.has_gone_back()
    }

    pub(super) fn may_stand_for_election(&self) -> bool {
        let has_been_in_cluster = self.stamped_cluster_id.is_some();
        let awaits_peers =
            has_been_in_cluster && self.peers.borrow().silent > 0 && Instant::now() < self.grace_ends;
        if awaits_peers || self.progress.has_gone_back() || self.forgotten.get().is_some() {
            return false;
        }
        let mut newest = self.newest_seen.lock();
        let Some(sighting) = newest.as_mut().filter(|one| one.version > self.highest_version()) else {
            return true;
        };
        if !std::mem::replace(&mut sighting.is_logged, true) {
            tracing::warn!("{}", sighting.explain());
        }
        false
    }

    fn highest_version(&self) -> u64 {
        self.progress.highest_version().max(self.applied.image().version)
    }

    /// Notes what a broker or coordinator has seen.
    pub(crate) fn note_seen(&self, node: &dyn std::fmt::Display, seen: &ImagePosition) {
        let image = self.applied.image();
        let cluster_id = self.stamped_cluster_id.as_deref().unwrap_or(image.cluster_id());
        let mut newest = self.newest_seen.lock();
        if seen.cluster_id == cluster_id && newest.as_ref().is_none_or(|old| old.version < seen.version) {
            *newest = Some(Sighting { node: node.to_string(), version: seen.version, is_logged: false });
        }
    }

    /// Notes that the log lacks what `node` has seen, although a majority follows this node.
    pub(crate) fn note_forgotten(&self, node: &dyn std::fmt::Display, seen: &ImagePosition) {
        self.forgotten.get_or_init(|| {
            let reason = format!(
                "the metadata service has gone back: {node} has seen version {}, which it lacks. If its directory was \
                 put back from an older copy, give each metadata node an empty one and run `anabranch cluster restore` \
                 with the file {COPY_FILE_NAME} of a broker. If the whole cluster was put back on purpose, put back \
                 every broker too, restart the coordinators, and then restart the metadata nodes",
                seen.version
            );
            tracing::error!("{reason}");
            reason
        });
    }

    /// Why this node must not lead, if it has forgotten committed changes.
    pub(crate) fn forgotten(&self) -> Option<&str> {
        self.forgotten.get().map(String::as_str)
    }

    /// Why this node does not stand for election, if its log is behind what another node has seen.
    pub(super) fn behind(&self) -> Option<String> {
        let newest = self.newest_seen.lock();
        newest.as_ref().filter(|one| one.version > self.highest_version()).map(Sighting::explain)
    }
}

impl Sighting {
    fn explain(&self) -> String {
        format!(
            "{} has seen version {} of the metadata, and this metadata node waits for a peer that has it; start the \
             others, or if none has it, restore with `anabranch cluster restore`. If the whole cluster was put back on \
             purpose, put back every broker too, restart the coordinators, and then restart the metadata nodes",
            self.node, self.version
        )
    }
}
