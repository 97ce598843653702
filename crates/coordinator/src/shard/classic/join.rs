//! Joining a classic group: as a new member, as one that it knows, or in the place of a static one.

use std::collections::BTreeSet;

use anabranch_api::internal::{
    ClassicMember, ClassicPhase, ClassicProtocol, JoinClassicRequest, JoinClassicResponse, MemberIdentity,
    StoredClassic, StoredClassicMember,
};
use anabranch_api::{Error, ErrorCode, Result};
use bytes::Bytes;

use super::{Answer, consumer_protocol, joined_bytes, metadata_for};
use crate::limits::{MAX_CLASSIC_BYTES_PER_GROUP, MAX_ID_BYTES, MAX_PROTOCOLS_PER_MEMBER, check_id, invalid};
use crate::model::{CONSUMER_PROTOCOL_TYPE, CallId, MemberId, Origin, STREAMS_PROTOCOL, Time};
use crate::shard::expiry::Timer;
use crate::shard::group_type::GroupType;
use crate::shard::members::instance_fenced;
use crate::shard::{Edit, Shard};
use crate::store::Change;
use crate::subscription::Subscription;

const MAX_REASON_CHARS: usize = 255;

/// A classic join whose fields have been checked.
#[derive(Debug)]
pub(crate) struct ClassicJoiner {
    pub(crate) group: String,
    who: MemberIdentity,
    /// Its id if it has none yet.
    new_id: MemberId,
    member: StoredClassicMember,
    protocol_type: String,
    /// Empty, or a clause that ends the cause of a rebalance.
    reason: String,
    takes_id_first: bool,
    can_skip_assignment: bool,
}

impl ClassicJoiner {
    pub(crate) fn checked(request: JoinClassicRequest, origin: Origin) -> Result<Self> {
        let who = request.member.unwrap_or_default();
        let session_timeout_ms = request.session_timeout_ms;
        check_id("an instance id", &who.instance_id, MAX_ID_BYTES)?;
        check_id("a protocol type", &request.protocol_type, MAX_ID_BYTES)?;
        if request.protocols.len() > MAX_PROTOCOLS_PER_MEMBER {
            return Err(invalid(format!("a member may offer at most {MAX_PROTOCOLS_PER_MEMBER} protocols")));
        }
        let mut protocols = Vec::new();
        let mut names = BTreeSet::new();
        for ClassicProtocol { name, metadata } in request.protocols {
            check_id("a protocol's name", &name, MAX_ID_BYTES)?;
            if names.insert(name.clone()) {
                // A slice would keep the whole buffer that the request arrived in.
                protocols.push(ClassicProtocol { name, metadata: Bytes::copy_from_slice(&metadata) });
            }
        }
        let reason: String =
            request.reason.chars().filter(|c| !c.is_control()).take(MAX_REASON_CHARS).collect();
        Ok(Self {
            group: request.group,
            new_id: origin.new_member_id(&who.instance_id),
            member: StoredClassicMember {
                instance_id: who.instance_id.clone(),
                client_id: origin.client_id,
                host: origin.host,
                principal: origin.principal,
                session_timeout_ms,
                rebalance_timeout_ms: request.rebalance_timeout_ms.max(0),
                protocols,
                assignment: Bytes::new(),
            },
            who,
            protocol_type: request.protocol_type,
            reason: if reason.is_empty() { reason } else { format!(": {reason}") },
            takes_id_first: request.takes_id_first,
            can_skip_assignment: request.can_skip_assignment,
        })
    }

    /// The topics that a consumer asks for.
    pub(crate) fn subscription(&self) -> Subscription {
        let protocols = self.member.protocols.iter().filter(|_| self.protocol_type == CONSUMER_PROTOCOL_TYPE);
        let named =
            protocols.filter_map(|protocol| consumer_protocol::subscription(&protocol.metadata)).flatten();
        let topics = BTreeSet::from_iter(named).into_iter().map(str::to_owned).collect();
        Subscription { topics, ..Subscription::default() }
    }

    fn can_be_steered(&self) -> bool {
        let is_plain = |protocol: &ClassicProtocol| {
            protocol.name != STREAMS_PROTOCOL && consumer_protocol::subscription(&protocol.metadata).is_some()
        };
        self.protocol_type == CONSUMER_PROTOCOL_TYPE && self.member.protocols.iter().all(is_plain)
    }
}

impl Shard {
    /// Unless this fails, an answer for `call_id` follows, now or when the other members have joined.
    pub(crate) fn join_classic(&mut self, call_id: CallId, joiner: ClassicJoiner, now: Time) -> Result<()> {
        let min = self.context.limits.min_classic_session_timeout_ms;
        let max = self.context.limits.max_classic_session_timeout_ms;
        let asked = joiner.member.session_timeout_ms;
        if !(min..=max).contains(&asked) {
            let message = format!(
                "a session timeout is from {min} to {max} ms, not {asked}; see group.min.session.timeout.ms and \
                 group.max.session.timeout.ms"
            );
            return Err(Error::new(ErrorCode::InvalidSessionTimeout, message));
        }
        self.check_room(&joiner.group)?;
        self.edit(&joiner.group.clone(), now, |edit| edit.join_classic(call_id, joiner))
    }
}

impl Edit<'_> {
    fn join_classic(&mut self, call_id: CallId, joiner: ClassicJoiner) -> Result<()> {
        self.check_protocols(&joiner)?;
        let classic = &self.group.classic;
        if let Some(id) = classic.pending_members.get(joiner.who.member_id.as_str()).cloned() {
            if !joiner.who.instance_id.is_empty() {
                return Err(invalid(format!("member id {id} was given to a member with no instance id")));
            }
            self.check_bytes(&joiner.member, None)?;
            self.group.classic.pending_members.remove(&id);
            self.add(call_id, id, joiner);
        } else if !joiner.who.member_id.is_empty() {
            let id = self.identify(&joiner.who)?;
            self.check_bytes(&joiner.member, Some(&id))?;
            self.rejoin(call_id, id, joiner);
        } else if let Some(old) = classic.instances.get(&joiner.who.instance_id).cloned() {
            self.check_bytes(&joiner.member, Some(&old))?;
            self.replace_static_member(call_id, &old, joiner);
        } else {
            self.check_group_size(classic.members.len() + classic.pending_members.len())?;
            self.check_bytes(&joiner.member, None)?;
            if joiner.takes_id_first && joiner.who.instance_id.is_empty() {
                self.add_pending_member(call_id, joiner);
            } else {
                self.add(call_id, joiner.new_id.clone(), joiner);
            }
        }
        Ok(())
    }

    /// This keeps at least one protocol that every member offers.
    fn check_protocols(&self, joiner: &ClassicJoiner) -> Result<()> {
        let classic = &self.group.classic;
        let classic_state = self.group.classic_state();
        let name = self.name;
        let has_other_type = self.group.active_type().is_some_and(|active| active != GroupType::Classic);
        let fault = if self.group.is_share() {
            format!(
                "group {name:?} is a share group, which a classic member cannot join; use another group id"
            )
        } else if has_other_type {
            format!(
                "group {name:?} has members that the coordinator assigns to, and a classic member cannot join \
                 them; set group.protocol=consumer, or stop them first"
            )
        } else if joiner.protocol_type.is_empty() || joiner.member.protocols.is_empty() {
            format!("a member of group {name:?} needs a protocol type and at least one protocol")
        } else if self.is_steered() && !joiner.can_be_steered() {
            format!(
                "group {name:?} is paused or reads in lanes, which only plain consumers can; use another group id, or \
                 resume it, set lanes=off and run `anabranch groups --narrow`"
            )
        } else if classic.members.is_empty() {
            return Ok(());
        } else if joiner.protocol_type != classic_state.protocol_type {
            format!(
                "group {name:?} has protocol type {:?}, not {:?}",
                classic_state.protocol_type, joiner.protocol_type
            )
        } else if !joiner.member.protocols.iter().any(|protocol| classic.is_common(&protocol.name)) {
            format!("the member offers none of the protocols that all members of group {name:?} do")
        } else {
            return Ok(());
        };
        // Kafka's answer to a join has no room for the reason.
        tracing::warn!(client = %joiner.member.client_id, host = %joiner.member.host, "refused a join: {fault}");
        Err(Error::new(ErrorCode::InconsistentGroupProtocol, fault))
    }

    fn is_steered(&self) -> bool {
        self.group.controls.is_paused || self.group.layouts.values().any(|layout| layout.width > 1)
    }

    /// The leader's answer holds every member's metadata, and must fit in one message.
    fn check_bytes(&self, member: &StoredClassicMember, in_place_of: Option<&MemberId>) -> Result<()> {
        let classic = &self.group.classic;
        let freed = in_place_of.map_or(0, |id| joined_bytes(&classic.members[id]));
        if classic.joined_bytes - freed + joined_bytes(member) > MAX_CLASSIC_BYTES_PER_GROUP {
            let name = self.name;
            let limit = MAX_CLASSIC_BYTES_PER_GROUP >> 20;
            let message = format!("the members of group {name:?} may have at most {limit} MiB of metadata");
            return Err(Error::new(ErrorCode::GroupFull, message));
        }
        Ok(())
    }

    fn add_pending_member(&mut self, call_id: CallId, joiner: ClassicJoiner) {
        let lapses_ms = self.now.steady_ms + i64::from(joiner.member.session_timeout_ms);
        self.set_timer(Timer::Session(joiner.new_id.clone()), Some(lapses_ms));
        let response =
            JoinClassicResponse { member_id: joiner.new_id.to_string(), id_only: true, ..Default::default() };
        self.group.classic.pending_members.insert(joiner.new_id);
        self.answer(call_id, Ok(Answer::Joined(response)));
    }

    fn add(&mut self, call_id: CallId, id: MemberId, joiner: ClassicJoiner) {
        let is_first = self.group.classic.members.is_empty();
        let cause = format!("member {id} joined{}", joiner.reason);
        self.write(Change::ClassicMember(id.clone(), Some(joiner.member)));
        self.await_join(&id, call_id);
        if is_first {
            self.start_first_rebalance(joiner.protocol_type, cause);
        } else {
            if let Some(initial_delay) = &mut self.group.classic.initial_delay {
                initial_delay.has_grown = true;
            }
            self.prepare_rebalance(cause);
        }
    }

    fn rejoin(&mut self, call_id: CallId, id: MemberId, joiner: ClassicJoiner) {
        let old = &self.group.classic.members[&id];
        let is_same = old.protocols == joiner.member.protocols;
        // A member that missed its answer gets it again. A leader that joins a stable group wants to assign anew,
        // as when a topic has grown.
        let is_repeat = match self.group.phase() {
            ClassicPhase::Completing => is_same,
            ClassicPhase::Stable => is_same && self.group.classic_state().leader != *id,
            ClassicPhase::Preparing | ClassicPhase::Unspecified => false,
        };
        if is_repeat {
            self.renew_session(&id);
            return self.answer(call_id, Ok(Answer::Joined(self.joined(&id))));
        }
        let instance_id = old.instance_id.clone();
        let assignment = old.assignment.clone();
        let member = StoredClassicMember { instance_id, assignment, ..joiner.member };
        if member != *old {
            self.write(Change::ClassicMember(id.clone(), Some(member)));
        }
        self.await_join(&id, call_id);
        self.prepare_rebalance(format!("member {id} joined again{}", joiner.reason));
    }

    /// Replaces a static member that has restarted, under a new member id (KIP-345).
    fn replace_static_member(&mut self, call_id: CallId, old: &MemberId, joiner: ClassicJoiner) {
        let id = joiner.new_id;
        let assignment = self.group.classic.members[old].assignment.clone();
        self.remove_classic_member(old, instance_fenced(&joiner.who.instance_id, &id));
        self.write(Change::ClassicMember(
            id.clone(),
            Some(StoredClassicMember { assignment, ..joiner.member }),
        ));
        let leads = self.group.classic_state().leader == **old;
        if leads {
            self.write_classic_state(StoredClassic {
                leader: id.to_string(),
                ..self.group.classic_state().clone()
            });
        }
        // While the leader assigns, it does so to the old id.
        if self.group.phase() != ClassicPhase::Stable
            || self.group.classic.select_protocol() != self.group.classic_state().protocol
        {
            self.await_join(&id, call_id);
            return self.prepare_rebalance(format!("member {id} replaced {old}{}", joiner.reason));
        }
        let mut response = self.joined(&id);
        if leads && joiner.can_skip_assignment {
            response.skip_assignment = true;
        } else if leads {
            // An older client would assign, to no effect, if it knew that it leads.
            response.leader = old.to_string();
            response.members = Vec::new();
        }
        self.renew_session(&id);
        self.record_classic_baselines();
        self.schedule_expiry();
        self.answer(call_id, Ok(Answer::Joined(response)));
    }

    fn await_join(&mut self, id: &MemberId, call_id: CallId) {
        if let Some(superseded) = self.group.classic.joining.insert(id.clone(), call_id) {
            self.answer(superseded, Err(self.rebalancing()));
        }
        self.renew_session(id);
    }

    /// What a member is told of the present generation.
    pub(super) fn joined(&self, id: &MemberId) -> JoinClassicResponse {
        let StoredClassic { protocol_type, protocol, leader, .. } = self.group.classic_state().clone();
        let shown = |(id, member): (&MemberId, &StoredClassicMember)| ClassicMember {
            member_id: id.to_string(),
            instance_id: member.instance_id.clone(),
            metadata: metadata_for(member, &protocol),
            ..ClassicMember::default()
        };
        let members =
            if leader == **id { self.group.classic.members.iter().map(shown).collect() } else { Vec::new() };
        JoinClassicResponse {
            member_id: id.to_string(),
            generation: self.group.epoch(),
            protocol_type,
            protocol,
            leader,
            members,
            ..JoinClassicResponse::default()
        }
    }
}
