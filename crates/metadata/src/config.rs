//! How a metadata node is set up.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anabranch_api::{Error, ErrorCode, NodeId, Result};

use crate::raft::QUORUM_SIZES;

const SHORTEST_TIMEOUT: Duration = Duration::from_millis(50);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(3600);

/// The settings of one metadata node.
#[derive(Clone, Debug)]
pub struct Config {
    pub id: NodeId,
    pub data_dir: PathBuf,
    /// The `HOST:PORT` of every metadata node, this one included: 1, 3 or 5 of them. The addresses may
    /// change from one start to the next. It must name every node of the quorum, and may name others.
    pub peers: BTreeMap<NodeId, String>,
    /// No topic is created until this many brokers have registered.
    pub min_brokers: usize,
    /// How long a broker or coordinator may be silent before it is fenced.
    pub session_timeout: Duration,
    /// The shortest of Raft's election timeouts. Replacing a dead leader takes about three times this.
    pub election_timeout: Duration,
    /// How many log entries there are from one snapshot to the next.
    pub snapshot_interval: u64,
}

impl Config {
    /// A node with the default settings.
    pub fn new(id: NodeId, data_dir: impl Into<PathBuf>, peers: BTreeMap<NodeId, String>) -> Self {
        Self {
            id,
            data_dir: data_dir.into(),
            peers,
            min_brokers: 1,
            session_timeout: Duration::from_secs(3),
            election_timeout: Duration::from_millis(600),
            snapshot_interval: 500,
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let timeouts = [self.session_timeout, self.election_timeout];
        let fault = if !QUORUM_SIZES.contains(&self.peers.len()) {
            format!("--peers must list 1, 3 or 5 metadata nodes, not {}", self.peers.len())
        } else if !self.peers.contains_key(&self.id) {
            format!("--peers must list this node too, whose --id is {}", self.id)
        } else if let Some(id) = self.peers.keys().find(|id| id.0 < 0) {
            format!("a node's id may not be negative, as {id} is")
        } else if let Some(error) =
            self.peers.values().find_map(|address| anabranch_transport::channel(address).err())
        {
            format!("--peers: {error}")
        } else if self.min_brokers == 0 {
            "--min-brokers must be at least 1".to_owned()
        } else if !timeouts.iter().all(|timeout| (SHORTEST_TIMEOUT..=LONGEST_TIMEOUT).contains(timeout)) {
            format!(
                "the session and election timeouts must be from {SHORTEST_TIMEOUT:?} to {LONGEST_TIMEOUT:?}"
            )
        } else if self.snapshot_interval == 0 {
            "the snapshot interval must be at least 1".to_owned()
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorCode::InvalidRequest, fault))
    }
}
