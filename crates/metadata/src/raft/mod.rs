//! Replicates deltas with openraft, and keeps the image that they build.

mod disk;
mod founding;
pub(crate) mod frame;
mod log_store;
mod machine;
mod members;
mod network;
mod progress;
mod quorum;
mod resize;
mod rewrite;
mod service;
mod snapshot;
mod space;
#[cfg(test)]
mod tests;
mod types;
mod vetting;
mod wire;

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anabranch_api::{Error, ErrorCode, Result, internal as pb};
use openraft::async_runtime::WatchReceiver;
use openraft::errors::{LinearizableReadError, RaftError};
use openraft::{ReadPolicy, ServerState, SnapshotPolicy};
use prost::Message;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout, timeout_at};

use self::log_store::LogStore;
pub(crate) use self::machine::Applied;
use self::machine::Machine;
use self::network::{Network, Peers};
pub(crate) use self::quorum::{Resize, SIZES as QUORUM_SIZES};
pub(crate) use self::space::Space;
use self::types::{Proposal, Types};
use self::vetting::Vetting;
use crate::Config;

/// Leaves room for the rest of an AppendEntries, and of a watch's message.
const MAX_DELTA_BYTES: usize = anabranch_transport::MAX_MESSAGE_BYTES - (2 << 20);
const COMMIT_TIMEOUT: Duration = Duration::from_secs(10);
const SNAPSHOT_TIMEOUT_MS: u64 = 60_000;

/// A stretch of time in which one node leads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Term(u64);

/// This process's member of the Raft cluster. It also serves the other members' calls.
#[derive(Clone)]
pub(crate) struct Node {
    raft: openraft::Raft<Types, Machine>,
    member: pb::RaftMember,
    peers: Peers,
    log: LogStore,
    space: Space,
    applied: Applied,
    pub(crate) vetting: Arc<Vetting>,
    /// Of the backup that this node would found its cluster from, or 0.
    backup_fingerprint: u64,
    /// One change is made to the membership at a time.
    changing: Arc<Semaphore>,
    /// Whether a leader has called since the last look.
    has_heard_leader: Arc<AtomicBool>,
    /// Whether the leader has said that this node is outside the quorum.
    is_non_member: Arc<AtomicBool>,
}

impl Node {
    /// Loads the node's state and starts Raft. The caller holds the data directory's lock, and
    /// `cluster_id` is the one in its stamp.
    pub(crate) async fn start(
        config: &Config,
        space: Space,
        cluster_id: Option<&str>,
        backup_fingerprint: u64,
    ) -> io::Result<Self> {
        let raft_config = Arc::new(raft_config(config).validate().map_err(io::Error::other)?);
        let raft_id = |id: anabranch_api::NodeId| u64::from(id.0.unsigned_abs());
        let others = config.peers.iter().filter(|&(&id, _)| id != config.id);
        let peers =
            Peers::new(others.map(|(&id, address)| (raft_id(id), address))).map_err(io::Error::other)?;

        let mut log = LogStore::open(config.data_dir.clone(), space.clone()).await?;
        let member = pb::RaftMember { node_id: raft_id(config.id), store_id: log.store().0 };
        let opened = async {
            let machine = Machine::open(&config.data_dir, space.clone()).await?;
            machine.check_covers(&mut log).await?;
            let applied = machine.applied();
            let stamped = cluster_id.map(str::to_owned);
            let vetting =
                Arc::new(Vetting::new(log.progress.clone(), applied.clone(), stamped, peers.iter().count()));
            let network = Network { peers: peers.clone(), vetting: vetting.clone() };
            let raft = openraft::Raft::new(member.node_id, raft_config, network, log.clone(), machine);
            Ok::<_, io::Error>((raft.await.map_err(io::Error::other)?, applied, vetting))
        };
        let (raft, applied, vetting) = match opened.await {
            Ok(opened) => opened,
            Err(error) => {
                log.close().await;
                return Err(error);
            }
        };
        let node = Self {
            raft,
            member,
            peers,
            log,
            space,
            applied,
            vetting,
            backup_fingerprint,
            changing: Arc::new(Semaphore::new(1)),
            has_heard_leader: Arc::default(),
            is_non_member: Arc::default(),
        };
        if let Err(error) = node.resume(config, cluster_id.is_some()).await {
            node.stop().await;
            return Err(error);
        }
        Ok(node)
    }

    /// Checks the stored membership against the flags, and spares a lone node the election timeout.
    async fn resume(&self, config: &Config, joined: bool) -> io::Result<()> {
        let membership = self.raft.with_raft_state(|state| state.membership_state.effective().clone());
        let membership = membership.await.map_err(io::Error::other)?;
        let voters = Vec::from_iter(membership.voter_ids().collect::<BTreeSet<_>>());
        let dir = config.data_dir.display();
        if joined && !self.raft.is_initialized().await.map_err(io::Error::other)? {
            return Err(frame::damaged(
                &config.data_dir.join("log"),
                "it is empty, yet the node is in a cluster",
            ));
        }
        if voters.is_empty() {
            return Ok(());
        }
        let given = self.peer_ids();
        if !voters.iter().all(|id| given.contains(id)) {
            let message =
                format!("{dir} is of a cluster of metadata nodes {voters:?}, but --peers has {given:?}");
            return Err(io::Error::other(message));
        }
        if membership.get_node(&self.member.node_id).is_some_and(|store| *store != self.log.store()) {
            return Err(frame::damaged(&config.data_dir.join("log"), "it is not the log of this snapshot"));
        }
        if self.is_alone() {
            self.raft.trigger().elect(false).await.map_err(io::Error::other)?;
        }
        Ok(())
    }

    pub(crate) fn is_alone(&self) -> bool {
        self.peers.iter().next().is_none()
    }

    pub(crate) fn is_non_member(&self) -> bool {
        self.is_non_member.load(Relaxed)
    }

    /// The ids in `--peers`, in order.
    fn peer_ids(&self) -> Vec<u64> {
        let mut ids: Vec<_> = self.peers.iter().map(|(id, _)| id).chain([self.member.node_id]).collect();
        ids.sort_unstable();
        ids
    }

    /// The image as far as this node has applied the log, and the deltas that follow.
    pub(crate) fn applied(&self) -> &Applied {
        &self.applied
    }

    /// Waits until this node has won an election.
    pub(crate) async fn elected(&self) -> Term {
        self.until(|term| term).await
    }

    /// Waits until `term` is over.
    pub(crate) async fn deposed(&self, term: Term) {
        self.until(|current| (current != Some(term)).then_some(())).await;
    }

    async fn until<T>(&self, condition: impl Fn(Option<Term>) -> Option<T>) -> T {
        let mut metrics = self.raft.server_metrics();
        loop {
            let term = {
                let metrics = metrics.borrow_watched();
                (metrics.state == ServerState::Leader).then_some(Term(metrics.vote.leader_id.term))
            };
            if let Some(outcome) = condition(term) {
                return outcome;
            }
            if metrics.changed().await.is_err() {
                // Raft has stopped, which `failure` reports.
                return std::future::pending().await;
            }
        }
    }

    /// Waits until Raft stops by itself, as it does when the disk fails, and says why.
    pub(crate) async fn failure(&self) -> String {
        let mut metrics = self.raft.metrics();
        while metrics.borrow_watched().running_state.is_ok() && metrics.changed().await.is_ok() {}
        let state = metrics.borrow_watched().running_state.clone();
        state.map_or_else(|fatal| fatal.to_string(), |()| "Raft has stopped".to_owned())
    }

    /// Confirms with a quorum that this node still leads in `term`, and waits until its image holds
    /// everything committed so far.
    pub(crate) async fn barrier(&self, term: Term) -> Result<()> {
        if self.vetting.forgotten().is_some() {
            return Err(self.not_leader());
        }
        // One round lasts only a heartbeat interval, which a busy follower can miss.
        let time_limit = Duration::from_millis(2 * self.raft.config().election_timeout_max);
        let deadline = Instant::now() + time_limit;
        let mut backoff = anabranch_transport::Backoff::default();
        let linearizer = loop {
            match self.raft.get_read_linearizer(ReadPolicy::ReadIndex).await {
                Ok(linearizer) => break linearizer,
                Err(RaftError::APIError(LinearizableReadError::QuorumNotEnough(_))) => {
                    timeout_at(deadline, backoff.wait()).await.map_err(|_| self.no_quorum())?;
                }
                Err(_) => return Err(self.not_leader()),
            }
        };
        let ready = timeout(COMMIT_TIMEOUT, linearizer.await_ready(&self.raft)).await;
        ready.map_err(|_| self.no_quorum())?.map_err(|_| self.not_leader())?;
        match self.raft.as_leader() {
            Ok(leader) if Term(leader.leader_id().term) == term => Ok(()),
            _ => Err(self.not_leader()),
        }
    }

    /// Replicates `delta`, and returns once this node has applied it.
    pub(crate) async fn commit(&self, delta: &pb::Delta) -> Result<()> {
        let bytes = delta.encoded_len();
        if bytes > MAX_DELTA_BYTES {
            let message = format!("the change takes {bytes} bytes, over the limit of {MAX_DELTA_BYTES}");
            return Err(Error::new(ErrorCode::InvalidRequest, message));
        }
        self.space.require(bytes).await?;
        match timeout(COMMIT_TIMEOUT, self.raft.client_write(Proposal(delta.encode_to_vec().into()))).await {
            Ok(Ok(response)) if response.data => Ok(()),
            Ok(Ok(_)) => Err(Error::new(ErrorCode::Unavailable, "another change to the metadata came first")),
            Ok(Err(_)) => Err(self.not_leader()),
            Err(_) => Err(Error::new(
                ErrorCode::TimedOut,
                format!(
                    "a majority of the metadata nodes did not store the change within {COMMIT_TIMEOUT:?}"
                ),
            )),
        }
    }

    /// What keeps this node from counting towards a quorum that has everything committed, if anything does.
    pub(crate) fn shortfall(&self) -> Option<&'static str> {
        if self.vetting.forgotten().is_some() {
            return Some("the metadata service has gone back; this node's log says what to do");
        }
        let metrics = self.raft.metrics().borrow_watched().clone();
        let id = self.member.node_id;
        let membership = metrics.membership_config.membership();
        if membership.get_node(&id) != Some(&self.log.store()) || !membership.voter_ids().any(|one| one == id)
        {
            return Some(
                "this metadata node is not a voting member of a cluster; its log says what it waits for",
            );
        }
        // Only what was committed in the present term shows that a leader has been heard from.
        let committed = metrics.cluster_committed.filter(|last| last.leader_id.term == metrics.current_term);
        if metrics.current_leader.is_none() || committed.is_none() {
            return Some("this metadata node knows of no leader that has a majority");
        }
        (metrics.last_applied < committed).then_some("this metadata node is catching up")
    }

    pub(crate) fn not_leader(&self) -> Error {
        if let Some(reason) = self.vetting.forgotten() {
            return Error::new(ErrorCode::NotMetadataLeader, reason);
        }
        let id = self.member.node_id;
        let mut message = match self.raft.server_metrics().borrow_watched().current_leader {
            Some(leader) if leader != id => format!("metadata node {id} is not the leader; node {leader} is"),
            _ => format!("metadata node {id} knows of no leader that has a majority"),
        };
        // The leader that it names may be only the one that it followed before it stopped.
        if let Some(reason) = self.vetting.behind() {
            message = format!("{message}; {reason}");
        }
        Error::new(ErrorCode::NotMetadataLeader, message)
    }

    fn no_quorum(&self) -> Error {
        let message = format!("metadata node {} cannot reach a majority of its peers", self.member.node_id);
        Error::new(ErrorCode::NotMetadataLeader, message)
    }

    /// If this node leads, passes the lead to the best-placed voter, which spares an election timeout.
    pub(crate) async fn hand_over(&self) {
        self.hand_over_among(&self.quorum().voters).await;
    }

    async fn hand_over_among(&self, voters: &BTreeSet<u64>) {
        let metrics = self.raft.metrics().borrow_watched().clone();
        let Some((replication, heard)) = metrics.replication.zip(metrics.heartbeat) else { return };
        let followers =
            replication.into_iter().filter(|(id, _)| *id != self.member.node_id && voters.contains(id));
        let best = followers.max_by_key(|(id, matched)| (*matched, heard.get(id).cloned().flatten()));
        if let Some((successor, _)) = best
            && self.raft.trigger().transfer_leader(successor).await.is_ok()
        {
            let time_limit = Duration::from_millis(self.raft.config().election_timeout_min);
            let _ = timeout(time_limit, self.deposed(Term(metrics.vote.leader_id.term))).await;
        }
    }

    /// Stops Raft and closes the files.
    pub(crate) async fn stop(&self) {
        if let Err(error) = self.raft.shutdown().await {
            tracing::warn!(%error, "Raft did not stop cleanly");
        }
        self.log.close().await;
    }
}

fn raft_config(config: &Config) -> openraft::Config {
    let election_ms = u64::try_from(config.election_timeout.as_millis()).unwrap_or(u64::MAX);
    openraft::Config {
        cluster_name: "anabranch".to_owned(),
        heartbeat_interval: election_ms / 4,
        election_timeout_min: election_ms,
        election_timeout_max: election_ms.saturating_add(election_ms / 2),
        install_snapshot_timeout: SNAPSHOT_TIMEOUT_MS,
        enable_pre_vote: Some(true),
        // A leader restored into its old term would not know how much of its log is committed.
        enable_leader_restore: Some(false),
        // A lone node needs neither timer: it has no follower, and elects itself as it starts.
        enable_tick: config.peers.len() > 1,
        // The others stand once `allow_elections` has vetted them.
        enable_elect: false,
        snapshot_policy: SnapshotPolicy::LogsSinceLast(config.snapshot_interval),
        max_in_snapshot_log_to_keep: config.snapshot_interval / 4,
        ..openraft::Config::default()
    }
}

/// Runs disk calls off the async threads.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(io::Error::other)?
}
