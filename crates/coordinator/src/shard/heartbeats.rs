//! KIP-848: members of a consumer group that ask for their assignment in heartbeats, and have no stream.
//!
//! Such a member acknowledges by listing what it owns, and only after it sees its assignment change. So it is
//! reconciled only in its own heartbeats: a partition assigned and revoked between two would never be released.

use std::collections::BTreeSet;

use anabranch_api::internal::{
    HeartbeatConsumerRequest, HeartbeatConsumerResponse, PartitionSet, StoredMember,
};
use anabranch_api::{Error, ErrorCode, Result, TopicId, v1};
use anabranch_cluster::config::GroupConfig;
use anabranch_cluster::{PartitionId, names};

use super::describe::partition_set;
use super::group::{Group, Link, Member};
use super::lanes::Plan;
use super::members::instance_fenced;
use super::rebalance::Trigger;
use super::{Edit, Shard, unknown_group};
use crate::assignor::Assignor;
use crate::limits::{MAX_ID_BYTES, check_id, invalid};
use crate::model::{MemberEpoch, MemberId, Origin, Ownership, Time};
use crate::subscription::Subscription;

pub(super) const JOIN: i32 = 0;
pub(super) const LEAVE: i32 = -1;
/// The epoch of a static member that has left and means to come back.
pub(super) const AWAY: i32 = -2;

/// A member that waits for a partition or a switch asks at least this often, or in a large group once a millisecond for every two
/// members. The others keep to the group's interval: librdkafka can crash if it resubscribes between frequent heartbeats.
const WAITING_INTERVAL_MS: i32 = 50;
const WAITING_HEARTBEATS_PER_MS: i32 = 2;

/// A heartbeat whose fields have been checked. Those that are `None` are unchanged.
#[derive(Debug)]
pub(crate) struct Heartbeat {
    pub(crate) group: String,
    id: MemberId,
    epoch: i32,
    origin: Origin,
    instance_id: Option<String>,
    rack: Option<String>,
    rebalance_timeout_ms: Option<i32>,
    topics: Option<Vec<String>>,
    pattern: Option<String>,
    assignor: Option<Assignor>,
    owned: Option<BTreeSet<PartitionId>>,
}

impl Heartbeat {
    pub(crate) fn checked(request: HeartbeatConsumerRequest, origin: Origin) -> Result<Self> {
        let id = match request.member_id.as_str() {
            "" if request.takes_id && request.member_epoch == JOIN => origin.new_member_id(""),
            id => id.into(),
        };
        let ids = [
            ("a member id", Some(&*id)),
            ("an instance id", request.instance_id.as_deref()),
            ("a rack", request.rack.as_deref()),
        ];
        for (what, id) in ids.into_iter().filter_map(|(what, id)| Some((what, id?))) {
            check_id(what, id, MAX_ID_BYTES)?;
            if id.is_empty() {
                return Err(invalid(format!("{what} may not be empty")));
            }
        }
        check_epoch(&request)?;
        let has_topics = request.topics.is_some();
        let has_pattern = request.pattern.is_some();
        let mut topics = request.topics.unwrap_or_default().names;
        // No topic can have such a name. The client learns that when it asks for the topic's metadata.
        topics.retain(|topic| names::check_topic(topic).is_ok());
        let asked = v1::Subscription { topics, pattern: request.pattern.unwrap_or_default() };
        let Subscription { topics, pattern, .. } = Subscription::checked(asked)?;
        Ok(Self {
            group: request.group,
            id,
            epoch: request.member_epoch,
            origin,
            instance_id: request.instance_id,
            rack: request.rack,
            rebalance_timeout_ms: request.rebalance_timeout_ms,
            topics: has_topics.then_some(topics),
            pattern: has_pattern.then_some(pattern),
            assignor: request.assignor.as_deref().map(Assignor::named).transpose()?,
            owned: request.owned.as_ref().map(partitions_in).transpose()?,
        })
    }

    /// What it asks for anew, which is nothing in most heartbeats.
    pub(crate) fn subscription(&self) -> Subscription {
        let topics = self.topics.clone().filter(|_| self.epoch >= JOIN).unwrap_or_default();
        let pattern = self.pattern.clone().filter(|_| self.epoch >= JOIN).unwrap_or_default();
        Subscription { topics, pattern, ..Subscription::default() }
    }

    /// Clients send everything when they join, and after any heartbeat that failed.
    fn is_full(&self) -> bool {
        self.rebalance_timeout_ms.is_some()
            && self.owned.is_some()
            && (self.topics.is_some() || self.pattern.is_some())
    }

    /// The member as it was, with what this heartbeat changes.
    fn applied_to(
        &self,
        profile: &StoredMember,
        old: &Subscription,
        session_timeout_ms: i32,
    ) -> (StoredMember, Subscription) {
        let profile = StoredMember {
            client_id: self.origin.client_id.clone(),
            host: self.origin.host.clone(),
            principal: self.origin.principal.clone(),
            session_timeout_ms,
            progress_timeout_ms: self
                .rebalance_timeout_ms
                .map_or(profile.progress_timeout_ms, |ms| ms.max(0)),
            rack: self.rack.as_ref().unwrap_or(&profile.rack).clone(),
            uses_kafka_protocol: true,
            away: false,
            ..profile.clone()
        };
        let pattern = self.pattern.as_ref().unwrap_or(&old.pattern).clone();
        let subscription = Subscription {
            topics: self.topics.as_ref().unwrap_or(&old.topics).clone(),
            matches_internal: !pattern.is_empty(),
            pattern,
            assignor: self.assignor.or(old.assignor),
        };
        (profile, subscription)
    }
}

fn check_epoch(request: &HeartbeatConsumerRequest) -> Result<()> {
    let fault = match request.member_epoch {
        JOIN if request.rebalance_timeout_ms.is_none() => "a member that joins needs a rebalance timeout",
        JOIN if request.owned.as_ref().is_none_or(|owned| !owned.topics.is_empty()) => {
            "a member that joins must send an empty list of the partitions that it owns"
        }
        JOIN if request.topics.is_none() && request.pattern.is_none() => {
            "a member that joins needs a list of topics or a pattern"
        }
        AWAY if request.instance_id.is_none() => "only a member with an instance id may leave with epoch -2",
        AWAY.. => return Ok(()),
        _ => "a member epoch may not be below -2",
    };
    Err(invalid(fault))
}

fn partitions_in(set: &PartitionSet) -> Result<BTreeSet<PartitionId>> {
    let mut all = BTreeSet::new();
    for listed in &set.topics {
        let topic = TopicId::try_from(&listed.topic_id)?;
        all.extend(listed.partitions.iter().map(|&index| PartitionId { topic, index }));
    }
    Ok(all)
}

impl Shard {
    pub(crate) fn heartbeat_consumer(
        &mut self,
        heartbeat: &Heartbeat,
        now: Time,
    ) -> Result<HeartbeatConsumerResponse> {
        if heartbeat.epoch == JOIN {
            self.check_room(&heartbeat.group)?;
        }
        self.edit(&heartbeat.group, now, |edit| edit.heartbeat(heartbeat))
    }
}

impl Group {
    /// Whether every member would hear of a revocation at once.
    pub(super) fn are_all_hurried(&self) -> bool {
        let polls = |member: &&Member| member.profile.uses_kafka_protocol && !member.profile.away;
        self.members.values().filter(polls).all(|member| member.liveness.is_hurried)
    }
}

impl Edit<'_> {
    /// A member takes on a change at its next heartbeat.
    fn config(&self) -> GroupConfig {
        self.context.image.group_config(self.name)
    }

    fn heartbeat(&mut self, heartbeat: &Heartbeat) -> Result<HeartbeatConsumerResponse> {
        let id = &heartbeat.id;
        let epoch = MemberEpoch(heartbeat.epoch);
        self.refuse_share_group(ErrorCode::UnknownGroup, "have a consumer group's members")?;
        if heartbeat.epoch == JOIN {
            self.join_by_heartbeat(heartbeat)?;
        } else {
            self.validate_member(heartbeat)?;
            if matches!(heartbeat.epoch, LEAVE | AWAY) {
                self.leave_by_heartbeat(id, heartbeat.epoch == AWAY);
                let member_id = id.to_string();
                let member_epoch = heartbeat.epoch;
                return Ok(HeartbeatConsumerResponse { member_id, member_epoch, ..Default::default() });
            }
            if self.was_overtaken(heartbeat)? {
                return Ok(self.heartbeat_response(heartbeat));
            }
            self.refresh(heartbeat);
        }
        if let Some(member) = self.group.members.get_mut(id) {
            member.liveness.confirmed = epoch;
        }
        self.reconcile(id, self.group.members[id].assignment.clone());
        if let Some(owned) = &heartbeat.owned {
            // Leaving a partition out counts once the member has seen the revoke, or if it never saw the grant.
            self.release_where(id, |partition, &Ownership { assigned, revoked }| {
                !owned.contains(partition)
                    && revoked.is_some_and(|revoked| revoked <= epoch || epoch < assigned)
            });
        }
        self.touch(id);
        Ok(self.heartbeat_response(heartbeat))
    }

    fn join_by_heartbeat(&mut self, heartbeat: &Heartbeat) -> Result<()> {
        self.check_consumer_may_join()?;
        let id = &heartbeat.id;
        let instance_id = heartbeat.instance_id.clone().unwrap_or_default();
        if let Some(member) = self.group.members.get_mut(id) {
            if !member.profile.uses_kafka_protocol || member.profile.instance_id != instance_id {
                return Err(invalid(format!("member id {id} is in use by another member; use a new one")));
            }
            member.liveness.link = Link::Awaited;
            self.refresh(heartbeat);
            return Ok(());
        }
        let holder = self.group.instances.get(&instance_id).cloned();
        let blank = StoredMember { instance_id, ..StoredMember::default() };
        let (profile, subscription) =
            heartbeat.applied_to(&blank, &Subscription::default(), self.config().session_timeout_ms);
        match holder {
            Some(holder) if self.group.members[&holder].may_be_reading() => {
                let message = format!(
                    "member {holder} holds instance id {:?} until it leaves or its session ends",
                    profile.instance_id
                );
                return Err(Error::new(ErrorCode::InstanceInUse, message));
            }
            Some(holder) => self.replace(&holder, id, profile, subscription),
            None => self.add_member(id, profile, subscription)?,
        }
        Ok(())
    }

    fn validate_member(&self, heartbeat: &Heartbeat) -> Result<()> {
        self.group.info.as_ref().ok_or_else(|| unknown_group(self.name))?;
        if let Some(instance) = &heartbeat.instance_id {
            match self.group.instances.get(instance) {
                Some(holder) if *holder == heartbeat.id => {}
                Some(holder) => return Err(instance_fenced(instance, holder)),
                None => {
                    return Err(
                        self.fenced(&heartbeat.id, &format!("no member has instance id {instance:?}"))
                    );
                }
            }
        }
        self.kafka_member(&heartbeat.id).map(drop)
    }

    /// Whether the member has since sent a heartbeat with a later epoch, so that this one must change nothing. An
    /// older epoch alone is no fault: the answers that carried the newer ones may have been lost.
    fn was_overtaken(&self, heartbeat: &Heartbeat) -> Result<bool> {
        let member = &self.group.members[&heartbeat.id];
        let epoch = MemberEpoch(heartbeat.epoch);
        let is_overtaken = epoch < member.liveness.confirmed;
        let is_harmless =
            || heartbeat.owned.as_ref().is_some_and(|owned| owned.iter().all(|p| member.assignment.reads(p)));
        if member.profile.away || epoch > member.assignment.epoch || is_overtaken && !is_harmless() {
            return Err(member.stale_epoch(&heartbeat.id, heartbeat.epoch));
        }
        Ok(is_overtaken)
    }

    fn refresh(&mut self, heartbeat: &Heartbeat) {
        let member = &self.group.members[&heartbeat.id];
        let (profile, subscription) =
            heartbeat.applied_to(&member.profile, &member.subscription, self.config().session_timeout_ms);
        self.update(&heartbeat.id, profile, subscription);
    }

    fn leave_by_heartbeat(&mut self, id: &MemberId, keeps_place: bool) {
        if !keeps_place {
            self.remove(id, Ok(()));
            return self.rebalance(Trigger::Members, format!("member {id} left"));
        }
        let member = &self.group.members[id];
        // Stored, or after a change of coordinator its successor would be refused.
        let profile = StoredMember { away: true, ..member.profile.clone() };
        self.update(id, profile, Subscription::clone(&member.subscription));
        self.unlink(id, Link::Away, Ok(()));
        self.reconcile(id, self.group.members[id].assignment.clone());
        self.assign_all_unowned();
        self.touch(id);
    }

    fn heartbeat_response(&mut self, heartbeat: &Heartbeat) -> HeartbeatConsumerResponse {
        let is_switching = self.group.plans.values().any(Plan::is_switching);
        let member = self.group.members.get_mut(&heartbeat.id).expect("the heartbeat is a member's");
        let is_hurried = is_switching || member.assignment.is_waiting();
        if !std::mem::replace(&mut member.liveness.is_hurried, is_hurried) && is_switching {
            self.steer_soon();
        }
        let assignment = &self.group.members[&heartbeat.id].assignment;
        let mut interval_ms = self.config().heartbeat_interval_ms;
        if is_hurried {
            let for_size_ms = self.group.members.len() as i32 / WAITING_HEARTBEATS_PER_MS;
            interval_ms = interval_ms.min(for_size_ms.max(WAITING_INTERVAL_MS));
        }
        let is_news = heartbeat.is_full() || heartbeat.epoch != assignment.epoch.0;
        HeartbeatConsumerResponse {
            member_id: heartbeat.id.to_string(),
            member_epoch: assignment.epoch.0,
            heartbeat_interval_ms: interval_ms,
            assignment: is_news.then(|| partition_set(assignment.readable(), &self.context.image)),
        }
    }
}
