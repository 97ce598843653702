//! Who has been heard from, and how much each has applied. It is kept only in the leader's memory.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use anabranch_api::NodeId;
use anabranch_api::internal::{Node, NodeKey, Role};
use anabranch_cluster::Image;

use super::Settings;

/// A broker or a coordinator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Member {
    pub role: Role,
    pub id: NodeId,
}

impl Member {
    pub fn of(node: &Node) -> Self {
        Self { role: node.role(), id: NodeId(node.id) }
    }

    /// Its latest registration, live or not.
    pub fn find(self, image: &Image) -> Option<&Arc<Node>> {
        match self.role {
            Role::Broker => image.brokers.get(&self.id),
            Role::Coordinator => image.coordinators.get(&self.id),
            Role::Unspecified => None,
        }
    }
}

impl From<&NodeKey> for Member {
    fn from(key: &NodeKey) -> Self {
        Self { role: key.role(), id: NodeId(key.id) }
    }
}

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let role = if self.role == Role::Broker { "broker" } else { "coordinator" };
        write!(f, "{role} {}", self.id)
    }
}

#[derive(Debug)]
struct Session {
    epoch: u64,
    /// In time awake.
    heard_at: Duration,
    applied: u64,
}

/// Silence is measured in the time for which this leader was awake. A long gap between ticks counts as
/// a short one, since a leader that was paused could not have heard anybody.
#[derive(Debug)]
pub(super) struct Sessions {
    settings: Settings,
    sessions: BTreeMap<Member, Session>,
    last_tick: Duration,
    awake_at_last_tick: Duration,
}

impl Sessions {
    pub(super) fn new(settings: Settings) -> Self {
        Self {
            settings,
            sessions: BTreeMap::new(),
            last_tick: Duration::ZERO,
            awake_at_last_tick: Duration::ZERO,
        }
    }

    pub(super) fn awake(&self, now: Duration) -> Duration {
        self.awake_at_last_tick + now.saturating_sub(self.last_tick).min(2 * self.settings.tick_interval())
    }

    /// The session of this registration, which begins now if it is new.
    fn session(&mut self, node: &Node, awake: Duration) -> &mut Session {
        let fresh = || Session { epoch: node.epoch, heard_at: awake, applied: 0 };
        let session = self.sessions.entry(Member::of(node)).or_insert_with(fresh);
        if session.epoch < node.epoch {
            *session = fresh();
        }
        session
    }

    /// Notes a heartbeat, and returns whether the node has applied more than it had.
    pub(super) fn heard(&mut self, node: &Node, applied: u64, now: Duration) -> bool {
        let awake = self.awake(now);
        let session = self.session(node, awake);
        if session.epoch != node.epoch {
            return false;
        }
        let advanced = applied > session.applied;
        session.heard_at = awake;
        session.applied = session.applied.max(applied);
        advanced
    }

    /// Returns the live nodes that have been silent for too long.
    pub(super) fn tick(&mut self, image: &Image, now: Duration) -> Vec<Member> {
        let awake = self.awake(now);
        let timeout = self.settings.session_timeout;
        self.awake_at_last_tick = awake;
        self.last_tick = now;
        self.sessions.retain(|member, _| member.find(image).is_some());
        let silent =
            live(image).filter(|node| awake.saturating_sub(self.session(node, awake).heard_at) >= timeout);
        silent.map(Member::of).collect()
    }

    /// Whether this registration has reported `version` to this leader.
    pub(super) fn has_applied(&self, node: &Node, version: u64) -> bool {
        let session = self.sessions.get(&Member::of(node));
        session.is_some_and(|session| session.epoch == node.epoch && session.applied >= version)
    }
}

/// The brokers and coordinators whose sessions are alive.
pub(super) fn live(image: &Image) -> impl Iterator<Item = &Node> {
    image.brokers.values().chain(image.coordinators.values()).map(Arc::as_ref).filter(|node| node.live)
}

pub(super) fn live_ids(image: &Image, role: Role) -> Vec<NodeId> {
    live(image).filter(|node| node.role() == role).map(|node| NodeId(node.id)).collect()
}
