//! Kafka's classic group protocol. The coordinator gathers the members, one of them assigns, and the coordinator
//! hands out what it decided without needing to understand it, unless it is `steered`.
//!
//! A rebalance goes from `Preparing`, while members join, through `Completing`, while the leader assigns, to
//! `Stable`. The phase and the members are stored as they change, so a new coordinator resumes any phase. The calls
//! that wait are not: they fail with the old coordinator, and their clients make them again.

pub(super) mod consumer_protocol;
mod describe;
mod join;
mod phases;
mod session;
mod steered;

use std::collections::{BTreeMap, BTreeSet};

use anabranch_api::internal::{
    ClassicPhase, JoinClassicResponse, MemberIdentity, StoredClassic, StoredClassicMember,
    SyncClassicResponse,
};
use anabranch_api::{Error, ErrorCode, Result};
use bytes::Bytes;
use prost::Message;

pub(crate) use self::join::ClassicJoiner;
use self::steered::Proposal;
use super::Edit;
use super::group::{Group, unindex};
use super::members::instance_fenced;
use crate::model::{CallId, MemberId};

/// The answer to a call that waited.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Answer {
    Joined(JoinClassicResponse),
    Synced(SyncClassicResponse),
}

/// The members of a classic group.
#[derive(Debug, Default)]
pub(super) struct Classic {
    pub(super) members: BTreeMap<MemberId, StoredClassicMember>,

    // These three follow from the members.
    pub(super) instances: BTreeMap<String, MemberId>,
    /// How many members offer each protocol.
    pub(super) support: BTreeMap<String, usize>,
    /// The size of all that members sent when they joined.
    pub(super) joined_bytes: usize,

    // The rest is known only to this coordinator.
    /// Member ids that were handed out with `MEMBER_ID_REQUIRED`, and have not joined yet (KIP-394).
    pub(super) pending_members: BTreeSet<MemberId>,
    joining: BTreeMap<MemberId, CallId>,
    syncing: BTreeMap<MemberId, CallId>,
    /// The members that have yet to ask for this generation's assignment.
    pending_sync: BTreeSet<MemberId>,
    initial_delay: Option<InitialDelay>,
    last_commits_ms: BTreeMap<MemberId, i64>,
    proposal: Option<Proposal>,
    /// Why the coordinator will start the next rebalance.
    pub(super) steering_cause: Option<String>,
    /// The phase in which the brokers began to show more lanes, until the next assignment.
    pub(in crate::shard) lanes_shown_in: Option<ClassicPhase>,
}

/// `group.initial.rebalance.delay.ms`, which lets members that start together join in one rebalance (KIP-134).
#[derive(Clone, Copy, Debug)]
struct InitialDelay {
    /// The rebalance timeout ends here, by the steady clock.
    until_ms: i64,
    /// Another member has come since the delay was last renewed.
    has_grown: bool,
}

impl Classic {
    pub(super) fn put_member(&mut self, id: MemberId, member: Option<StoredClassicMember>) {
        if let Some(old) = self.members.remove(&id) {
            unindex(&mut self.instances, &old.instance_id, &id);
            self.joined_bytes -= joined_bytes(&old);
            for protocol in &old.protocols {
                match self.support.get_mut(&protocol.name) {
                    Some(count @ 2..) => *count -= 1,
                    _ => drop(self.support.remove(&protocol.name)),
                }
            }
        }
        if let Some(member) = member {
            if !member.instance_id.is_empty() {
                self.instances.insert(member.instance_id.clone(), id.clone());
            }
            self.joined_bytes += joined_bytes(&member);
            for protocol in &member.protocols {
                *self.support.entry(protocol.name.clone()).or_default() += 1;
            }
            self.members.insert(id, member);
        }
    }

    fn is_common(&self, protocol: &str) -> bool {
        self.support.get(protocol) == Some(&self.members.len())
    }

    /// Each member votes for the first of its protocols that all offer. The first member's order breaks a tie.
    fn select_protocol(&self) -> String {
        let mut votes = BTreeMap::<&str, usize>::new();
        for member in self.members.values() {
            if let Some(choice) = member.protocols.iter().find(|protocol| self.is_common(&protocol.name)) {
                *votes.entry(&choice.name).or_default() += 1;
            }
        }
        let offered = self.members.values().take(1).flat_map(|member| &member.protocols);
        let winner = offered.rev().max_by_key(|protocol| votes.get(protocol.name.as_str()));
        winner.map(|protocol| protocol.name.clone()).unwrap_or_default()
    }

    fn rebalance_timeout_ms(&self) -> i64 {
        self.members.values().map(|member| member.rebalance_timeout_ms).max().unwrap_or(0).into()
    }
}

fn joined_bytes(member: &StoredClassicMember) -> usize {
    member.protocols.iter().map(Message::encoded_len).sum()
}

fn metadata_for(member: &StoredClassicMember, protocol: &str) -> Bytes {
    let offered = member.protocols.iter().find(|offered| offered.name == protocol);
    offered.map(|offered| offered.metadata.clone()).unwrap_or_default()
}

impl Group {
    /// The phase, protocol and leader of a classic group.
    /// Any other group has the phase `Unspecified`, as an empty one does.
    pub(super) fn classic_state(&self) -> &StoredClassic {
        static NONE: StoredClassic = StoredClassic {
            phase: ClassicPhase::Unspecified as i32,
            protocol_type: String::new(),
            protocol: String::new(),
            leader: String::new(),
            steering: 0,
        };
        self.info.as_ref().and_then(|info| info.classic.as_ref()).unwrap_or(&NONE)
    }

    pub(super) fn phase(&self) -> ClassicPhase {
        self.classic_state().phase()
    }
}

impl Edit<'_> {
    /// The id of the member that a request says it is from.
    fn identify(&self, who: &MemberIdentity) -> Result<MemberId> {
        let classic = &self.group.classic;
        let holder = classic.instances.get(&who.instance_id);
        match (holder, classic.members.get_key_value(who.member_id.as_str())) {
            (Some(holder), _) if **holder != *who.member_id => Err(instance_fenced(&who.instance_id, holder)),
            (_, Some((id, _))) if holder.is_some() || who.instance_id.is_empty() => Ok(id.clone()),
            _ => Err(self.fenced(&who.member_id, "it left, or was out of touch for too long")),
        }
    }

    pub(super) fn identify_in(&self, who: &MemberIdentity, generation: i32) -> Result<MemberId> {
        let id = self.identify(who)?;
        let current = self.group.epoch();
        if generation != current {
            let message = format!("group {:?} is in generation {current}, not {generation}", self.name);
            return Err(Error::new(ErrorCode::StaleGeneration, message));
        }
        Ok(id)
    }

    pub(super) fn rebalancing(&self) -> Error {
        Error::new(ErrorCode::RebalanceInProgress, format!("group {:?} is rebalancing", self.name))
    }

    fn answer(&mut self, call_id: CallId, answer: Result<Answer>) {
        self.context.answers.push((call_id, answer));
    }
}
