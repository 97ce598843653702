//! A classic member between rebalances: heartbeats, the right to commit, and leaving.

use anabranch_api::internal::{
    ClassicPhase, HeartbeatClassicRequest, LeaveClassicRequest, LeaveClassicResponse, MemberIdentity,
};
use anabranch_api::{Error, ErrorCode, Result};

use crate::limits::{MAX_MEMBERS_PER_GROUP, invalid};
use crate::model::{MemberId, Time};
use crate::shard::expiry::Timer;
use crate::shard::group_type::GroupType;
use crate::shard::{Edit, Shard};
use crate::store::Change;

impl Shard {
    pub(crate) fn heartbeat_classic(&mut self, request: HeartbeatClassicRequest, now: Time) -> Result<()> {
        self.edit(&request.group, now, |edit| {
            let id = edit.identify_in(&request.member.unwrap_or_default(), request.generation)?;
            edit.renew_session(&id);
            if edit.group.phase() == ClassicPhase::Preparing { Err(edit.rebalancing()) } else { Ok(()) }
        })
    }

    pub(crate) fn leave_classic(
        &mut self,
        request: &LeaveClassicRequest,
        now: Time,
    ) -> Result<LeaveClassicResponse> {
        if request.members.len() > MAX_MEMBERS_PER_GROUP {
            return Err(invalid(format!("at most {MAX_MEMBERS_PER_GROUP} members may leave at once")));
        }
        self.edit(&request.group, now, |edit| {
            match edit.group.active_type() {
                Some(GroupType::Consumer) => return Ok(edit.remove_members(&request.members)),
                Some(GroupType::Share) => {
                    edit.refuse_share_group(ErrorCode::MemberFenced, "have members removed")?
                }
                Some(GroupType::Classic) | None => {}
            }
            let mut response = LeaveClassicResponse::default();
            let mut last = None;
            for (place, who) in (0..).zip(&request.members) {
                match edit.leave(who) {
                    Ok(member) => last = member.or(last),
                    Err(error) => _ = response.insert_refused(place, error.code()),
                }
            }
            match last {
                Some(id) => edit.prepare_rebalance(format!("member {id} left")),
                None => edit.start_generation_if_ready(),
            }
            Ok(response)
        })
    }
}

impl Edit<'_> {
    /// Returns the member that left, or `None` if it was only a pending member.
    fn leave(&mut self, who: &MemberIdentity) -> Result<Option<MemberId>> {
        if let Some(id) = self.group.classic.pending_members.take(who.member_id.as_str()) {
            self.set_timer(Timer::Session(id), None);
            return Ok(None);
        }
        let id = match self.group.classic.instances.get(&who.instance_id) {
            Some(holder) if who.member_id.is_empty() => holder.clone(),
            _ => self.identify(who)?,
        };
        self.remove_classic_member(&id, self.fenced(&id, "it left"));
        Ok(Some(id))
    }

    /// While members join they may still commit what they read. Once they have, they own nothing until they sync.
    pub(in crate::shard) fn admit_classic_commit(
        &mut self,
        who: &MemberIdentity,
        generation: i32,
    ) -> Result<MemberId> {
        let id = self.identify_in(who, generation)?;
        if self.group.phase() == ClassicPhase::Completing {
            return Err(self.rebalancing());
        }
        self.renew_session(&id);
        self.group.classic.last_commits_ms.insert(id.clone(), self.now.wall_ms);
        Ok(id)
    }

    /// A member whose call is waiting cannot send heartbeats, so its session does not run.
    pub(super) fn renew_session(&mut self, id: &MemberId) {
        let classic = &self.group.classic;
        let is_waiting = classic.joining.contains_key(id) || classic.syncing.contains_key(id);
        let member = classic.members.get(id).filter(|_| !is_waiting);
        let until_ms = member.map(|member| self.now.steady_ms + i64::from(member.session_timeout_ms));
        self.set_timer(Timer::Session(id.clone()), until_ms);
    }

    pub(in crate::shard) fn end_session(&mut self, id: &MemberId) {
        if self.group.classic.pending_members.remove(id) {
            self.start_generation_if_ready();
        } else if let Some(member) = self.group.classic.members.get(id) {
            let fault = format!("was not heard from for {} ms", member.session_timeout_ms);
            self.remove_classic_member(id, self.fenced(id, &format!("it {fault}")));
            self.prepare_rebalance(format!("member {id} {fault}"));
        }
    }

    /// Removes a member, and fails its waiting call with `error`. The caller must start the rebalance.
    pub(super) fn remove_classic_member(&mut self, id: &MemberId, error: Error) {
        let classic = &mut self.group.classic;
        classic.pending_sync.remove(id);
        classic.last_commits_ms.remove(id);
        for call_id in [classic.joining.remove(id), classic.syncing.remove(id)].into_iter().flatten() {
            self.answer(call_id, Err(error.clone()));
        }
        self.set_timer(Timer::Session(id.clone()), None);
        self.write(Change::ClassicMember(id.clone(), None));
    }
}
