//! A share group's members. Several may read one partition, so nothing is revoked: a member is told its new assignment
//! at its next heartbeat. Every member has the group's epoch.

use std::collections::BTreeMap;

use anabranch_api::internal::{ShareHeartbeatRequest, ShareHeartbeatResponse, StoredGroup, StoredMember};
use anabranch_api::{Error, ErrorCode, Result, TopicId, v1};
use anabranch_cluster::{Image, PartitionId, names};

use super::Share;
use crate::assignor::simple::{self, Subscribed};
use crate::limits::{MAX_GROUP_ID_BYTES_TIMES_MEMBERS, MAX_ID_BYTES, check_id, invalid};
use crate::model::{MemberAssignment, MemberEpoch, MemberId, Time};
use crate::shard::describe::partition_set;
use crate::shard::expiry::Timer;
use crate::shard::heartbeats::{JOIN, LEAVE};
use crate::shard::rebalance::Trigger;
use crate::shard::{Edit, Shard};
use crate::store::{Change, ShareChange};
use crate::subscription::Subscription;

impl Shard {
    /// Kafka's `ShareGroupHeartbeat`, from a client with this id at this host.
    pub fn share_heartbeat(
        &mut self,
        request: ShareHeartbeatRequest,
        client_id: &str,
        host: &str,
        now: Time,
    ) -> Result<ShareHeartbeatResponse> {
        check_heartbeat(&request)?;
        let ShareHeartbeatRequest { group, member_id, member_epoch, rack, topics } = request;
        let topics = topics.map(|topics| checked_topics(topics.names)).transpose()?;
        if member_epoch == JOIN {
            self.check_room(&group)?;
        }
        let heartbeat =
            Heartbeat { id: member_id.into(), epoch: member_epoch, client_id, host, rack, topics };
        self.edit(&group, now, |edit| edit.share_heartbeat(heartbeat))
    }
}

/// A heartbeat whose fields have been checked. Those that are `None` are unchanged.
struct Heartbeat<'a> {
    id: MemberId,
    epoch: i32,
    client_id: &'a str,
    host: &'a str,
    rack: Option<String>,
    topics: Option<Vec<String>>,
}

fn check_heartbeat(request: &ShareHeartbeatRequest) -> Result<()> {
    check_id("a member id", &request.member_id, MAX_ID_BYTES)?;
    check_id("a rack", request.rack(), MAX_ID_BYTES)?;
    let names_a_topic = request.topics.as_ref().is_some_and(|topics| !topics.names.is_empty());
    let fault = if request.member_id.is_empty() {
        "a member needs an id of its own, such as a UUID"
    } else if request.rack.as_deref() == Some("") {
        "a rack may not be empty"
    } else if request.member_epoch == JOIN && !names_a_topic {
        "a member that joins must subscribe to a topic"
    } else if request.member_epoch < LEAVE {
        "a member epoch may not be below -1"
    } else {
        return Ok(());
    };
    Err(invalid(fault))
}

fn checked_topics(mut topics: Vec<String>) -> Result<Vec<String>> {
    // No topic can have such a name. The client learns that when it asks for the topic's metadata.
    topics.retain(|topic| names::check_topic(topic).is_ok());
    Ok(Subscription::checked(v1::Subscription { topics, pattern: String::new() })?.topics)
}

impl Share {
    pub(in crate::shard) fn subscribes_to(&self, topic: &String) -> bool {
        self.members.values().any(|member| member.topics.binary_search(topic).is_ok())
    }

    pub(super) fn assignment(&self, id: &MemberId) -> &[PartitionId] {
        self.assignments.get(id).map_or(&[], |assignment| &assignment.target)
    }

    /// The stored topics that members subscribe to, each with those members' places in order of id.
    fn subscribed(&self, image: &Image) -> BTreeMap<TopicId, Subscribed> {
        let mut subscribed = BTreeMap::new();
        for (place, member) in self.members.values().enumerate() {
            let topics = member.topics.iter().filter_map(|name| image.topic(name));
            for topic in topics.filter(|topic| topic.view.is_none()) {
                let unread = || Subscribed { partition_count: topic.partition_count(), members: Vec::new() };
                subscribed.entry(topic.id).or_insert_with(unread).members.push(place);
            }
        }
        subscribed
    }

    /// The members whose assignment should change.
    fn reassignments(&self, subscribed: &BTreeMap<TopicId, Subscribed>) -> Vec<(MemberId, Vec<PartitionId>)> {
        let previous: Vec<_> = self.members.keys().map(|id| self.assignment(id)).collect();
        let assigned = self.members.keys().cloned().zip(simple::assign(subscribed, &previous));
        assigned.filter(|(id, assignment)| self.assignment(id) != assignment).collect()
    }
}

impl Edit<'_> {
    fn share_heartbeat(&mut self, heartbeat: Heartbeat<'_>) -> Result<ShareHeartbeatResponse> {
        let id = heartbeat.id.clone();
        let epoch = heartbeat.epoch;
        if epoch == JOIN {
            self.check_share_member_may_join(&id)?;
        } else {
            self.check_share_member(&id, epoch)?;
        }
        if epoch == LEAVE {
            self.remove_share_member(&id, "left");
            return Ok(ShareHeartbeatResponse { member_epoch: LEAVE, ..Default::default() });
        }
        self.refuse_lane_topics(heartbeat.topics.iter().flatten())?;

        // Clients send their topics when they join, and after any heartbeat that failed.
        let is_full = heartbeat.topics.is_some();
        self.put_share_member(heartbeat);
        self.renew_share_session(&id);
        let share = &self.group.share;
        let has_changed = share.assignments.get(&id).is_some_and(|assignment| epoch < assignment.epoch.0);
        let image = &self.context.image;
        Ok(ShareHeartbeatResponse {
            member_epoch: self.group.epoch(),
            heartbeat_interval_ms: image.share_membership_config(self.name).heartbeat_interval_ms,
            assignment: (is_full || has_changed).then(|| partition_set(share.assignment(&id), image)),
        })
    }

    fn check_share_member_may_join(&self, id: &MemberId) -> Result<()> {
        self.check_may_be_share_group()?;
        let configured = self.context.image.share_membership_config(self.name).max_members;
        let limit = configured.min(MAX_GROUP_ID_BYTES_TIMES_MEMBERS / self.name.len().max(1));
        let members = &self.group.share.members;
        if members.len() >= limit && !members.contains_key(id) {
            let remedy =
                if limit == configured { "raise group.share.max.size" } else { "use a shorter group id" };
            let message = format!("group {:?} has {limit} members, which is the most; {remedy}", self.name);
            return Err(Error::new(ErrorCode::GroupFull, message));
        }
        Ok(())
    }

    /// An older epoch is no fault: the answers that carried the newer ones may have been lost.
    fn check_share_member(&self, id: &MemberId, epoch: i32) -> Result<()> {
        self.require_share_group()?;
        if !self.group.share.members.contains_key(id) {
            return Err(self.fenced(id, "it left, or was out of touch for too long"));
        }
        if epoch > self.group.epoch() {
            let message = format!("member {id} has epoch {}, not {epoch}", self.group.epoch());
            return Err(Error::new(ErrorCode::StaleMemberEpoch, message));
        }
        Ok(())
    }

    pub(in crate::shard) fn refuse_lane_topics<'a>(
        &self,
        topics: impl IntoIterator<Item = &'a String>,
    ) -> Result<()> {
        let mut existing = topics.into_iter().filter_map(|name| self.context.image.topic(name));
        match existing.find(|topic| topic.view.is_some()) {
            None => Ok(()),
            Some(topic) => Err(invalid(format!(
                "{:?} is a lane topic, which a share group cannot read; read its source, with share.order=key",
                topic.name
            ))),
        }
    }

    fn put_share_member(&mut self, heartbeat: Heartbeat<'_>) {
        let Heartbeat { id, client_id, host, rack, topics, .. } = heartbeat;
        let old = self.group.share.members.get(&id);
        let mut member = old.cloned().unwrap_or_default();
        member = StoredMember {
            client_id: client_id.to_owned(),
            host: host.to_owned(),
            rack: rack.unwrap_or(member.rack),
            topics: topics.unwrap_or(member.topics),
            ..member
        };
        let event = match old {
            Some(old) if *old == member => return,
            Some(old) if old.topics == member.topics => None,
            Some(_) => Some("changed its subscription"),
            None => Some("joined"),
        };
        self.create_share_group();
        self.write_share(ShareChange::Member(id.clone(), Some(member)));
        if let Some(event) = event {
            self.rebalance_share(Trigger::Members, format!("member {id} {event}"));
        }
    }

    fn renew_share_session(&mut self, id: &MemberId) {
        let timeout_ms = self.context.image.share_membership_config(self.name).session_timeout_ms;
        self.set_timer(Timer::ShareMember(id.clone()), Some(self.now.steady_ms + i64::from(timeout_ms)));
    }

    pub(in crate::shard) fn remove_share_member(&mut self, id: &MemberId, event: &str) {
        self.set_timer(Timer::ShareMember(id.clone()), None);
        self.write_share(ShareChange::Assignment(id.clone(), None));
        self.write_share(ShareChange::Member(id.clone(), None));
        self.rebalance_share(Trigger::Members, format!("member {id} {event}"));
    }

    pub(in crate::shard) fn rebalance_share(&mut self, trigger: Trigger, cause: String) {
        let epoch = self.group.epoch().saturating_add(1);
        tracing::info!(group = %self.name, epoch, "rebalancing: {cause}");
        self.write(Change::Info(Some(StoredGroup {
            epoch,
            rebalance_cause: cause,
            rebalance_time_ms: self.now.wall_ms,
            classic: None,
            share: true,
        })));
        let subscribed = self.group.share.subscribed(&self.context.image);
        for (topic, Subscribed { partition_count, .. }) in &subscribed {
            // All the partitions of a topic that is newer than the subscription count as added later.
            self.take_up(*topic, if trigger == Trigger::Topics { 0 } else { *partition_count });
        }
        for (id, target) in self.group.share.reassignments(&subscribed) {
            let assignment = MemberAssignment { epoch: MemberEpoch(epoch), target, ..Default::default() };
            self.write_share(ShareChange::Assignment(id, Some(assignment)));
        }
    }

    /// Resumes a share group that was just replayed.
    pub(in crate::shard) fn resume_share(&mut self) {
        for id in self.group.share.members.keys().cloned().collect::<Vec<_>>() {
            self.renew_share_session(&id);
        }
        let share = &self.group.share;
        if !share.reassignments(&share.subscribed(&self.context.image)).is_empty() {
            self.rebalance_share(
                Trigger::Topics,
                "topics changed while the group had no coordinator".to_owned(),
            );
        }
    }
}
