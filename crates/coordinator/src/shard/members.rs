//! Membership of a consumer group: joins, the requests of native members, leaves and fencing.

use anabranch_api::internal::{LeaveClassicResponse, MemberIdentity, StoredMember};
use anabranch_api::v1::join_group_request::{Join, Request};
use anabranch_api::{Error, ErrorCode, Result};

use super::expiry::Timer;
use super::group::{Link, Member};
use super::group_type::GroupType;
use super::rebalance::Trigger;
use super::{Edit, Shard};
use crate::limits::{MAX_GROUP_ID_BYTES_TIMES_MEMBERS, MAX_ID_BYTES, check_id, invalid};
use crate::model::{MemberAssignment, MemberEpoch, MemberId, Ownership, StreamId, Time};
use crate::store::Change;
use crate::subscription::Subscription;

const DEFAULT_SESSION_TIMEOUT_MS: i32 = 10_000;
const SESSION_TIMEOUTS_MS: std::ops::RangeInclusive<i32> = 100..=30 * 60_000;
const DEFAULT_PROGRESS_TIMEOUT_MS: i32 = 5 * 60_000;

/// A join whose fields have been checked.
#[derive(Debug)]
pub struct Joiner {
    pub(crate) group: String,
    id: MemberId,
    epoch: MemberEpoch,
    dropped_partitions: bool,
    profile: StoredMember,
    pub(crate) subscription: Subscription,
}

impl Joiner {
    pub fn checked(join: Join, client_id: &str, host: String) -> Result<Self> {
        if join.member_id.is_empty() {
            return Err(invalid("a member needs an id of its own, such as a UUID"));
        }
        check_id("a member id", &join.member_id, MAX_ID_BYTES)?;
        check_id("an instance id", &join.instance_id, MAX_ID_BYTES)?;
        check_id("a rack", &join.rack, MAX_ID_BYTES)?;
        let or_default = |ms, default| if ms == 0 { default } else { ms };
        let session_timeout_ms = or_default(join.session_timeout_ms, DEFAULT_SESSION_TIMEOUT_MS);
        let progress_timeout_ms = or_default(join.progress_timeout_ms, DEFAULT_PROGRESS_TIMEOUT_MS);
        if !SESSION_TIMEOUTS_MS.contains(&session_timeout_ms) {
            let message =
                format!("a session timeout is from 100 ms to 30 minutes, not {session_timeout_ms} ms");
            return Err(Error::new(ErrorCode::InvalidSessionTimeout, message));
        }
        if progress_timeout_ms < 0 || join.member_epoch < 0 {
            return Err(invalid("neither a progress timeout nor a member epoch may be negative"));
        }
        Ok(Self {
            group: join.group,
            id: join.member_id.into(),
            epoch: MemberEpoch(join.member_epoch),
            dropped_partitions: join.dropped_partitions,
            subscription: Subscription::checked(join.subscription.unwrap_or_default())?,
            profile: StoredMember {
                instance_id: join.instance_id,
                client_id: client_id.to_owned(),
                host,
                session_timeout_ms,
                progress_timeout_ms,
                rack: join.rack,
                ..StoredMember::default()
            },
        })
    }
}

impl Shard {
    /// If this succeeds, notices for `stream` follow, beginning with an assignment.
    pub fn join(&mut self, stream: StreamId, joiner: Joiner, now: Time) -> Result<()> {
        self.check_room(&joiner.group)?;
        self.edit(&joiner.group.clone(), now, |edit| edit.join(stream, joiner))
    }

    /// Takes a request that follows the join. Says whether the stream is still a member's.
    pub fn hear(&mut self, stream: StreamId, request: Request, now: Time) -> bool {
        if let Some((name, id)) = self.context.streams.get(&stream).cloned() {
            self.edit(&name, now, |edit| {
                if let Err(error) = edit.hear(&id, request) {
                    edit.unlink(&id, Link::Broken { at_ms: now.steady_ms }, Err(error));
                }
            });
        }
        self.context.streams.contains_key(&stream)
    }

    /// The stream has ended without a `Leave`.
    pub fn disconnect(&mut self, stream: StreamId, now: Time) {
        if let Some((name, id)) = self.context.streams.get(&stream).cloned() {
            let broken = Error::new(ErrorCode::Unavailable, "the member's stream ended without a leave");
            self.edit(&name, now, |edit| {
                edit.unlink(&id, Link::Broken { at_ms: now.steady_ms }, Err(broken))
            });
        }
    }
}

impl Edit<'_> {
    fn join(&mut self, stream: StreamId, joiner: Joiner) -> Result<()> {
        let Joiner { id, epoch, dropped_partitions, mut profile, subscription, .. } = joiner;
        self.check_consumer_may_join()?;
        let holder = self.group.instances.get(&profile.instance_id).cloned();
        if let Some(member) = self.group.members.get(&id) {
            if member.profile.uses_kafka_protocol || member.profile.instance_id != profile.instance_id {
                return Err(invalid(format!(
                    "member {id} joined with another instance id or protocol; use a new member id"
                )));
            }
            if epoch > member.assignment.epoch {
                return Err(self.fenced(&id, &format!("it never had epoch {}", epoch.0)));
            }
            profile.replaced_member_id = member.profile.replaced_member_id.clone();
            self.update(&id, profile, subscription);
        } else if let Some(holder) = holder {
            if epoch.0 > 0 || self.group.members[&holder].profile.replaced_member_id == *id {
                return Err(instance_fenced(&profile.instance_id, &holder));
            }
            self.replace(&holder, &id, profile, subscription);
        } else if epoch.0 > 0 {
            return Err(self.not_a_member(&id));
        } else {
            self.add_member(&id, profile, subscription)?;
        }
        let superseded =
            Error::new(ErrorCode::Unavailable, format!("member {id} has joined on a newer stream"));
        self.unlink(&id, Link::Open(stream), Err(superseded));
        self.context.streams.insert(stream, (self.name.clone(), id.clone()));
        self.context.outdated.insert(stream);
        if dropped_partitions {
            self.assign_again(&id, epoch);
        }
        self.touch(&id);
        Ok(())
    }

    pub(super) fn check_consumer_may_join(&self) -> Result<()> {
        match self.group.active_type() {
            Some(GroupType::Consumer) | None => Ok(()),
            Some(GroupType::Share) => self.refuse_share_group(
                ErrorCode::InconsistentGroupProtocol,
                "have a consumer group's members; use another group",
            ),
            Some(GroupType::Classic) => {
                let message = format!(
                    "group {:?} has members that use Kafka's classic protocol; stop them first, or use another group",
                    self.name
                );
                Err(Error::new(ErrorCode::InconsistentGroupProtocol, message))
            }
        }
    }

    /// Refuses a new member if the group, which has `size` members, is at `group.max.size`.
    pub(super) fn check_group_size(&self, size: usize) -> Result<()> {
        let limit = self.context.limits.members_per_group;
        if size >= limit {
            let message =
                format!("group {:?} has {limit} members, which is the most (group.max.size)", self.name);
            return Err(Error::new(ErrorCode::GroupFull, message));
        }
        if (size + 1) * self.name.len() > MAX_GROUP_ID_BYTES_TIMES_MEMBERS {
            let message =
                format!("a group whose id has {} bytes may have at most {size} members", self.name.len());
            return Err(Error::new(ErrorCode::GroupFull, message));
        }
        Ok(())
    }

    pub(super) fn add_member(
        &mut self,
        id: &MemberId,
        profile: StoredMember,
        subscription: Subscription,
    ) -> Result<()> {
        self.check_group_size(self.group.members.len())?;
        let uses_kafka_protocol = profile.uses_kafka_protocol;
        let cause = format!("member {id} joined");
        self.write_member(id, profile, subscription);
        // The answer to a heartbeat is made at once, and has the member's assignment.
        if uses_kafka_protocol {
            self.rebalance(Trigger::Members, cause);
        } else {
            self.rebalance_soon(cause);
        }
        Ok(())
    }

    fn write_member(&mut self, id: &MemberId, profile: StoredMember, subscription: Subscription) {
        let Subscription { topics, pattern, assignor, .. } = subscription;
        let assignor = assignor.map(|assignor| assignor.name().to_owned()).unwrap_or_default();
        self.write(Change::Member(id.clone(), Some(StoredMember { topics, pattern, assignor, ..profile })));
    }

    pub(super) fn update(&mut self, id: &MemberId, profile: StoredMember, subscription: Subscription) {
        let member = &self.group.members[id];
        let resubscribed = *member.subscription != subscription;
        if resubscribed || member.profile != profile {
            self.write_member(id, profile, subscription);
            self.match_topics();
        }
        if resubscribed {
            self.rebalance(Trigger::Members, format!("member {id} changed its subscription"));
        }
    }

    /// Puts a new static member in the place of the one with its instance id.
    pub(super) fn replace(
        &mut self,
        old: &MemberId,
        id: &MemberId,
        profile: StoredMember,
        subscription: Subscription,
    ) {
        let member = &self.group.members[old];
        let resubscribed = *member.subscription != subscription;
        let epoch = member.assignment.epoch.next();
        let may_start = |partition| profile.uses_kafka_protocol || !self.group.is_pending(partition);
        let kept = member
            .assignment
            .owned
            .iter()
            .filter(|(partition, ownership)| ownership.revoked.is_none() && may_start(**partition));
        let owned =
            kept.map(|(partition, _)| (*partition, Ownership { assigned: epoch, revoked: None })).collect();
        let assignment = MemberAssignment { epoch, target: member.assignment.target.clone(), owned };

        self.remove(old, Err(instance_fenced(&profile.instance_id, id)));
        self.write_member(id, StoredMember { replaced_member_id: old.to_string(), ..profile }, subscription);
        self.write(Change::Assignment(id.clone(), Some(assignment)));
        self.match_topics();
        if resubscribed {
            self.rebalance(Trigger::Members, format!("member {id} replaced {old} with another subscription"));
        } else {
            // A KIP-848 member may have kept partitions that are no longer in its target.
            self.reconcile_or_defer(id, self.group.members[id].assignment.clone());
            self.assign_all_unowned();
        }
    }

    fn hear(&mut self, id: &MemberId, request: Request) -> Result<()> {
        self.touch(id);
        let member = &self.group.members[id];
        match request {
            Request::Join(_) => return Err(invalid("only the first request of a stream may be a join")),
            Request::Heartbeat(heartbeat) => {
                let limit_ms = member.profile.progress_timeout_ms;
                if heartbeat.stalled_ms >= limit_ms.into() {
                    let cause = self.evict(id, &format!("made no progress for {limit_ms} ms"));
                    self.rebalance(Trigger::Members, cause);
                }
            }
            Request::Acknowledgement(acknowledged) => {
                let epoch = MemberEpoch(acknowledged.member_epoch);
                // It cannot have carried out an assignment that it was never sent.
                if epoch <= member.assignment.epoch {
                    self.release(id, epoch);
                }
            }
            Request::Subscription(asked) => {
                self.update(id, member.profile.clone(), Subscription::checked(asked)?)
            }
            Request::Leave(leave) if member.is_static() && !leave.permanently => {
                let epoch = member.assignment.epoch;
                self.unlink(id, Link::Away, Ok(()));
                self.release(id, epoch);
            }
            Request::Leave(_) => {
                self.remove(id, Ok(()));
                self.rebalance_soon(format!("member {id} left"));
            }
        }
        Ok(())
    }

    pub(super) fn touch(&mut self, id: &MemberId) {
        if let Some(member) = self.group.members.get_mut(id) {
            member.liveness.heard_ms = self.now.steady_ms;
            self.set_member_timer(id);
        }
    }

    /// Ends the member's stream, if it has one, with `outcome`.
    pub(super) fn unlink(&mut self, id: &MemberId, next: Link, outcome: Result<()>) {
        let Some(member) = self.group.members.get_mut(id) else { return };
        if let Link::Open(stream) = std::mem::replace(&mut member.liveness.link, next) {
            self.context.streams.remove(&stream);
            self.context.ended.push((stream, outcome));
        }
        self.set_member_timer(id);
    }

    /// The caller must reassign the partitions that this frees.
    pub(super) fn remove(&mut self, id: &MemberId, outcome: Result<()>) {
        self.unlink(id, Link::Away, outcome);
        self.set_timer(Timer::Member(id.clone()), None);
        if self.group.members[id].last_commit.is_some() {
            self.write(Change::LastCommit(id.clone(), None));
        }
        self.write(Change::Assignment(id.clone(), None));
        self.write(Change::Member(id.clone(), None));
    }

    /// Removes a member for a fault, and returns the cause for the rebalance that must follow.
    pub(super) fn evict(&mut self, id: &MemberId, fault: &str) -> String {
        self.remove(id, Err(self.fenced(id, &format!("it {fault}"))));
        format!("member {id} {fault}")
    }

    /// Kafka's admin clients remove the members of either type of group with the classic protocol's leave.
    pub(super) fn remove_members(&mut self, members: &[MemberIdentity]) -> LeaveClassicResponse {
        let mut response = LeaveClassicResponse::default();
        let mut cause = None;
        for (place, who) in (0..).zip(members) {
            match self.member_named(who) {
                Ok(id) => cause = Some(self.evict(&id, "was removed by an operator")),
                Err(code) => _ = response.insert_refused(place, code),
            }
        }
        if let Some(cause) = cause {
            self.rebalance(Trigger::Members, cause);
        }
        response
    }

    fn member_named(&self, who: &MemberIdentity) -> Result<MemberId, ErrorCode> {
        let found = match who.instance_id.as_str() {
            "" => self.group.members.get_key_value(who.member_id.as_str()).map(|(id, _)| id),
            instance => self.group.instances.get(instance),
        };
        match found {
            Some(id) if who.member_id.is_empty() || **id == *who.member_id => Ok(id.clone()),
            Some(_) => Err(ErrorCode::InstanceFenced),
            None => Err(ErrorCode::MemberFenced),
        }
    }

    pub(super) fn fenced(&self, id: &str, why: &str) -> Error {
        Error::new(ErrorCode::MemberFenced, format!("member {id} is not in group {:?}: {why}", self.name))
    }

    /// The member with this id, if it is one that Kafka's protocol can speak for.
    pub(super) fn kafka_member(&self, id: &str) -> Result<(&MemberId, &Member)> {
        let found =
            self.group.members.get_key_value(id).filter(|(_, member)| member.profile.uses_kafka_protocol);
        found.ok_or_else(|| self.fenced(id, "it left, or was out of touch for too long"))
    }

    pub(super) fn not_a_member(&self, id: &str) -> Error {
        match self.group.members.iter().find(|(_, member)| member.profile.replaced_member_id == id) {
            Some((successor, member)) => instance_fenced(&member.profile.instance_id, successor),
            None => self.fenced(id, "it left, or was out of touch or stalled for too long"),
        }
    }
}

pub(super) fn instance_fenced(instance: &str, successor: &str) -> Error {
    let message =
        format!("member {successor} has taken over instance id {instance:?}; give each consumer its own");
    Error::new(ErrorCode::InstanceFenced, message)
}
