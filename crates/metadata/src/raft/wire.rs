//! Conversions between openraft's types and their protobuf forms.

use std::collections::{BTreeMap, BTreeSet};

use anabranch_api::internal as pb;
use openraft::EntryPayload;
use openraft::impls::leader_id_adv::LeaderId;
use pb::raft_entry::Payload;

use super::types::{Entry, LogId, Membership, Proposal, Store, Vote};

/// A message that lacks a required part or contradicts itself.
#[derive(Debug, thiserror::Error)]
#[error("malformed Raft message: {0}")]
pub(crate) struct Malformed(pub(crate) &'static str);

impl From<Malformed> for tonic::Status {
    fn from(error: Malformed) -> Self {
        Self::invalid_argument(error.to_string())
    }
}

pub(crate) fn encode_vote(vote: Vote) -> pb::RaftVote {
    pb::RaftVote { term: vote.leader_id.term, node_id: vote.leader_id.node_id, committed: vote.committed }
}

pub(crate) fn decode_vote(vote: pb::RaftVote) -> Vote {
    Vote { leader_id: LeaderId { term: vote.term, node_id: vote.node_id }, committed: vote.committed }
}

pub(crate) fn required_vote(vote: Option<pb::RaftVote>) -> Result<Vote, Malformed> {
    vote.map(decode_vote).ok_or(Malformed("no vote"))
}

/// The vote of a message that only a leader sends.
pub(crate) fn leader_vote(vote: Option<pb::RaftVote>) -> Result<Vote, Malformed> {
    required_vote(vote).ok().filter(|vote| vote.committed).ok_or(Malformed("the sender is not a leader"))
}

pub(crate) fn encode_log_id(id: LogId) -> pb::RaftLogId {
    pb::RaftLogId { term: id.leader_id.term, node_id: id.leader_id.node_id, index: id.index }
}

pub(crate) fn decode_log_id(id: pb::RaftLogId) -> LogId {
    LogId::new(LeaderId { term: id.term, node_id: id.node_id }, id.index)
}

pub(crate) fn encode_membership(membership: &Membership) -> pb::RaftMembership {
    let voters = membership.get_joint_config().iter();
    let members = membership.nodes();
    pb::RaftMembership {
        voters: voters.map(|set| pb::RaftVoters { node_ids: set.iter().copied().collect() }).collect(),
        members: members.map(|(&node_id, store)| pb::RaftMember { node_id, store_id: store.0 }).collect(),
    }
}

pub(crate) fn decode_membership(membership: pb::RaftMembership) -> Result<Membership, Malformed> {
    if membership == pb::RaftMembership::default() {
        return Ok(Membership::default());
    }
    let voters = membership.voters.into_iter().map(|set| BTreeSet::from_iter(set.node_ids)).collect();
    let members: BTreeMap<_, _> = membership.members.iter().map(|m| (m.node_id, Store(m.store_id))).collect();
    Membership::new(voters, members).map_err(|_| Malformed("the voters do not match the members"))
}

pub(crate) fn encode_entry(entry: Entry) -> pb::RaftEntry {
    let payload = match entry.payload {
        EntryPayload::Blank => None,
        EntryPayload::Normal(Proposal(delta)) => Some(Payload::Delta(delta)),
        EntryPayload::Membership(membership) => Some(Payload::Membership(encode_membership(&membership))),
    };
    pb::RaftEntry { log_id: Some(encode_log_id(entry.log_id)), payload }
}

pub(crate) fn decode_entry(entry: pb::RaftEntry) -> Result<Entry, Malformed> {
    let log_id = entry.log_id.map(decode_log_id).ok_or(Malformed("an entry has no log id"))?;
    let payload = match entry.payload {
        None => EntryPayload::Blank,
        Some(Payload::Delta(delta)) => EntryPayload::Normal(Proposal(delta)),
        Some(Payload::Membership(membership)) => EntryPayload::Membership(decode_membership(membership)?),
    };
    Ok(Entry { log_id, payload })
}
