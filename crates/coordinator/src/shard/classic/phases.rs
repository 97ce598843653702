//! A classic rebalance from start to end: waiting for the joins, then for the leader's assignments.

use std::collections::BTreeMap;

use anabranch_api::internal::{
    ClassicPhase, StoredClassic, StoredClassicMember, StoredGroup, SyncClassicRequest, SyncClassicResponse,
};
use anabranch_api::{Error, ErrorCode, Result};
use bytes::Bytes;

use super::{Answer, InitialDelay};
use crate::limits::{MAX_CLASSIC_BYTES_PER_GROUP, invalid};
use crate::model::{CallId, MemberId, Time};
use crate::shard::expiry::Timer;
use crate::shard::{Edit, Shard};
use crate::store::Change;

/// The least wait for a static member to lead, so that a rebalance timeout of 0 cannot keep the shard spinning.
const LEADERLESS_WAIT_MS: i64 = 1000;

impl Shard {
    /// Unless this fails, an answer for `call_id` follows, now or when the leader has assigned.
    pub(crate) fn sync_classic(
        &mut self,
        call_id: CallId,
        request: SyncClassicRequest,
        now: Time,
    ) -> Result<()> {
        self.edit(&request.group.clone(), now, |edit| edit.sync(call_id, request))
    }
}

impl Edit<'_> {
    pub(super) fn write_classic_state(&mut self, classic_state: StoredClassic) {
        let info =
            StoredGroup { classic: Some(classic_state), ..self.group.info.clone().unwrap_or_default() };
        self.write(Change::Info(Some(info)));
    }

    fn set_phase_timer(&mut self, wait_ms: i64) {
        self.set_timer(Timer::Phase, Some(self.now.steady_ms + wait_ms));
    }

    fn write_preparing(&mut self, classic_state: StoredClassic, cause: String) {
        let epoch = self.group.epoch();
        tracing::info!(group = %self.name, generation = epoch, "rebalancing: {cause}");
        self.write(Change::Info(Some(StoredGroup {
            share: false,
            epoch,
            rebalance_cause: cause,
            rebalance_time_ms: self.now.wall_ms,
            classic: Some(StoredClassic { phase: ClassicPhase::Preparing.into(), ..classic_state }),
        })));
    }

    /// Starts the rebalance of a group that had no members.
    pub(super) fn start_first_rebalance(&mut self, protocol_type: String, cause: String) {
        self.write_preparing(StoredClassic { protocol_type, ..StoredClassic::default() }, cause);
        match self.context.settings.initial_rebalance_delay_ms {
            0 => self.start_generation(),
            delay_ms => {
                let until_ms = self.now.steady_ms + self.group.classic.rebalance_timeout_ms();
                self.group.classic.initial_delay = Some(InitialDelay { until_ms, has_grown: false });
                self.set_phase_timer(delay_ms);
            }
        }
    }

    /// The members have changed: starts a rebalance, or takes the present one as far as it can go.
    pub(super) fn prepare_rebalance(&mut self, cause: String) {
        if matches!(self.group.phase(), ClassicPhase::Completing | ClassicPhase::Stable) {
            self.group.classic.pending_sync.clear();
            self.group.classic.proposal = None;
            for (id, call_id) in std::mem::take(&mut self.group.classic.syncing) {
                self.answer(call_id, Err(self.rebalancing()));
                self.renew_session(&id);
            }
            self.write_preparing(self.group.classic_state().clone(), cause);
            self.set_phase_timer(self.group.classic.rebalance_timeout_ms());
        }
        self.start_generation_if_ready();
    }

    pub(super) fn start_generation_if_ready(&mut self) {
        let classic = &self.group.classic;
        let have_all_joined =
            classic.joining.len() == classic.members.len() && classic.pending_members.is_empty();
        let is_ready = classic.members.is_empty() || have_all_joined && classic.initial_delay.is_none();
        if is_ready && self.group.phase() == ClassicPhase::Preparing {
            self.start_generation();
        }
    }

    /// Ends the wait for joins. Static members that missed it stay, and the others go.
    fn start_generation(&mut self) {
        self.group.classic.initial_delay = None;
        let classic = &self.group.classic;
        let absent = classic
            .members
            .iter()
            .filter(|(id, member)| member.instance_id.is_empty() && !classic.joining.contains_key(*id));
        for id in absent.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
            tracing::info!(group = %self.name, "member {id} did not join again in time");
            self.remove_classic_member(&id, self.fenced(&id, "it did not join again in time"));
        }

        let classic = &self.group.classic;
        let old = self.group.classic_state();
        let mut info = self.group.info.clone().unwrap_or_default();
        let mut classic_state =
            StoredClassic { protocol_type: old.protocol_type.clone(), ..StoredClassic::default() };
        let earliest = || classic.joining.iter().min_by_key(|(_, call_id)| **call_id);
        match classic.joining.get_key_value(old.leader.as_str()).or_else(earliest) {
            Some((leader, _)) => {
                classic_state.leader = leader.to_string();
                classic_state.protocol = classic.select_protocol();
                classic_state.set_phase(ClassicPhase::Completing);
            }
            None if classic.members.is_empty() => info.rebalance_time_ms = self.now.wall_ms,
            None => return self.set_phase_timer(classic.rebalance_timeout_ms().max(LEADERLESS_WAIT_MS)),
        }
        let epoch = info.epoch.saturating_add(1);
        self.write(Change::Info(Some(StoredGroup { epoch, classic: Some(classic_state), ..info })));
        for (id, call_id) in std::mem::take(&mut self.group.classic.joining) {
            self.answer(call_id, Ok(Answer::Joined(self.joined(&id))));
            self.renew_session(&id);
        }
        self.await_syncs();
        self.record_classic_baselines();
        self.schedule_expiry();
    }

    fn await_syncs(&mut self) {
        let classic = &mut self.group.classic;
        classic.pending_sync = classic.members.keys().cloned().collect();
        let until_ms = self.now.steady_ms + classic.rebalance_timeout_ms();
        let until_ms = (!classic.members.is_empty()).then_some(until_ms);
        self.set_timer(Timer::Phase, until_ms);
    }

    fn sync(&mut self, call_id: CallId, request: SyncClassicRequest) -> Result<()> {
        let id = self.identify_in(&request.member.unwrap_or_default(), request.generation)?;
        let classic_state = self.group.classic_state();
        if request.protocol_type.is_some_and(|named| named != classic_state.protocol_type)
            || request.protocol.is_some_and(|named| named != classic_state.protocol)
        {
            let name = self.name;
            let kind = &classic_state.protocol_type;
            let protocol = &classic_state.protocol;
            let message = format!("group {name:?} uses protocol {protocol:?} of type {kind:?}");
            return Err(Error::new(ErrorCode::InconsistentGroupProtocol, message));
        }
        let assigns = match classic_state.phase() {
            ClassicPhase::Preparing | ClassicPhase::Unspecified => return Err(self.rebalancing()),
            ClassicPhase::Completing => classic_state.leader == *id,
            ClassicPhase::Stable => false,
        };
        if assigns
            && request.assignments.values().map(Bytes::len).sum::<usize>() > MAX_CLASSIC_BYTES_PER_GROUP
        {
            let limit = MAX_CLASSIC_BYTES_PER_GROUP >> 20;
            return Err(invalid(format!("a group's assignments may have at most {limit} MiB")));
        }
        self.group.classic.pending_sync.remove(&id);
        if let Some(superseded) = self.group.classic.syncing.insert(id.clone(), call_id) {
            self.answer(superseded, Err(self.rebalancing()));
        }
        self.renew_session(&id);
        if assigns {
            self.propose(request.assignments);
        } else if self.group.phase() == ClassicPhase::Stable {
            self.answer_syncs();
        }
        if self.group.classic.pending_sync.is_empty() {
            self.steer_soon();
        }
        Ok(())
    }

    /// A member that the assignments leave out gets no bytes.
    pub(super) fn store_assignments(&mut self, assignments: &BTreeMap<String, Bytes>, steering: u64) {
        let changed = |(id, member): (&MemberId, &StoredClassicMember)| {
            let given = assignments.get(&**id).map_or(&[][..], |bytes| bytes);
            (member.assignment != given).then(|| {
                let member =
                    StoredClassicMember { assignment: Bytes::copy_from_slice(given), ..member.clone() };
                Change::ClassicMember(id.clone(), Some(member))
            })
        };
        let changes: Vec<_> = self.group.classic.members.iter().filter_map(changed).collect();
        changes.into_iter().for_each(|change| self.write(change));
        // Last, so that the assignments count only if all of them were stored.
        self.write_classic_state(StoredClassic {
            phase: ClassicPhase::Stable.into(),
            steering,
            ..self.group.classic_state().clone()
        });
    }

    pub(super) fn answer_syncs(&mut self) {
        for (id, call_id) in std::mem::take(&mut self.group.classic.syncing) {
            let StoredClassic { protocol_type, protocol, .. } = self.group.classic_state().clone();
            let assignment = self.group.classic.members[&id].assignment.clone();
            self.answer(
                call_id,
                Ok(Answer::Synced(SyncClassicResponse { protocol_type, protocol, assignment })),
            );
            self.renew_session(&id);
        }
    }

    /// The time for joins, or for syncs, is up.
    pub(in crate::shard) fn end_phase(&mut self) {
        match self.group.classic.initial_delay {
            Some(InitialDelay { until_ms, has_grown: true }) if until_ms > self.now.steady_ms => {
                self.group.classic.initial_delay = Some(InitialDelay { until_ms, has_grown: false });
                let delay_ms = self.context.settings.initial_rebalance_delay_ms;
                self.set_phase_timer(delay_ms.min(until_ms - self.now.steady_ms));
            }
            _ if self.group.phase() == ClassicPhase::Preparing => self.start_generation(),
            _ => {
                let pending_sync = std::mem::take(&mut self.group.classic.pending_sync);
                for id in &pending_sync {
                    self.remove_classic_member(
                        id,
                        self.fenced(id, "it did not ask for its assignment in time"),
                    );
                }
                if let Some(id) = pending_sync.first() {
                    self.prepare_rebalance(format!("member {id} did not ask for its assignment in time"));
                }
            }
        }
    }

    /// Resumes a group that was just replayed. Every wait starts afresh.
    pub(in crate::shard) fn resume_classic(&mut self) {
        for id in self.group.classic.members.keys().cloned().collect::<Vec<_>>() {
            self.renew_session(&id);
        }
        match self.group.phase() {
            ClassicPhase::Preparing => self.set_phase_timer(self.group.classic.rebalance_timeout_ms()),
            ClassicPhase::Completing => self.await_syncs(),
            // The first release kept baselines only for the topics that a classic group had committed to.
            ClassicPhase::Stable => self.record_classic_baselines(),
            ClassicPhase::Unspecified => {}
        }
    }
}
