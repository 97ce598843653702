//! The steps about groups and their offsets.

use anabranch_testkit::eventually;
use anabranch_testkit::wire::groups::{MEMBER_ID_REQUIRED, consumer_bytes, protocol};
use anabranch_testkit::wire::requests::text;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_delete_request::{
    OffsetDeleteRequestPartition, OffsetDeleteRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::{
    OffsetFetchRequestGroup, OffsetFetchRequestTopic, OffsetFetchRequestTopics,
};
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::StrBytes;

use super::side::{Answer, Member, Side, answer, sorted};
use super::step::{At, Committer, Group, Metadata};

/// It stands in for the bytes that are not UTF-8 until the request is encoded.
const PLACEHOLDER: &str = "<~~~~>";
const NOT_UTF8: &[u8; 6] = b"a\xff\xc3(\xe2\x82";

impl Side<'_> {
    fn member(&self, group: Group) -> Member {
        let stranger = Member { id: "stranger".into(), generation: 1 };
        self.members.get(&group).cloned().unwrap_or(stranger)
    }

    pub(super) async fn commit(
        &mut self,
        group: Group,
        by: Committer,
        at: At,
        offset: i64,
        metadata: Metadata,
        version: i16,
    ) -> Answer {
        let member = self.member(group);
        let (member_id, generation) = match by {
            Committer::Outsider => (StrBytes::new(), -1),
            Committer::Member(change) => (member.id, member.generation + change),
            Committer::Stranger => ("stranger".into(), 1),
        };
        let partition = OffsetCommitRequestPartition::default()
            .with_partition_index(at.partition)
            .with_committed_offset(offset)
            .with_committed_leader_epoch(if version >= 6 { 0 } else { -1 })
            .with_committed_metadata(match metadata {
                Metadata::Null => None,
                Metadata::Repeated(part, times) => Some(part.repeat(times).into()),
                Metadata::NotUtf8 => Some(PLACEHOLDER.into()),
            });
        let topic = OffsetCommitRequestTopic::default()
            .with_name(self.topic(at.topic).name)
            .with_partitions(vec![partition]);
        let request = OffsetCommitRequest::default()
            .with_group_id(self.group_id(group))
            .with_member_id(member_id)
            .with_generation_id_or_member_epoch(generation)
            .with_topics(vec![topic]);
        let (mut frame, pending) = self.wire.encode(version, &request);
        if let Some(place) =
            frame.windows(PLACEHOLDER.len()).position(|bytes| bytes == PLACEHOLDER.as_bytes())
        {
            frame[place..][..NOT_UTF8.len()].copy_from_slice(NOT_UTF8);
        }
        self.wire.send_raw(&frame).await;
        answer! { "error": self.wire.receive(pending).await.topics[0].partitions[0].error_code }
    }

    pub(super) async fn fetch_offsets(
        &mut self,
        group: Group,
        at: Option<At>,
        require_stable: bool,
        version: i16,
    ) -> Answer {
        macro_rules! shown {
            ($of:expr) => {{
                let mut answer = answer! { "error": $of.error_code };
                for topic in &$of.topics {
                    let Some(name) = topic.name.strip_prefix(&format!("{}-", self.names.prefix)) else {
                        continue;
                    };
                    for one in &topic.partitions {
                        let metadata = one
                            .metadata
                            .as_ref()
                            .map(|text| (text.len(), String::from_iter(text.chars().take(9))));
                        let shown =
                            (one.committed_offset, one.error_code, one.committed_leader_epoch, metadata);
                        answer.insert(format!("{name}-{}", one.partition_index), format!("{shown:?}"));
                    }
                }
                answer
            }};
        }
        let group_id = self.group_id(group);
        let asked = at.map(|at| (self.topic(at.topic).name, vec![at.partition]));
        let request = OffsetFetchRequest::default().with_require_stable(require_stable);
        if version < 8 {
            let topics = asked.map(|(name, indexes)| {
                vec![OffsetFetchRequestTopic::default().with_name(name).with_partition_indexes(indexes)]
            });
            let response =
                self.wire.call(version, &request.with_group_id(group_id).with_topics(topics)).await;
            return shown!(response);
        }
        let topics = asked.map(|(name, indexes)| {
            vec![OffsetFetchRequestTopics::default().with_name(name).with_partition_indexes(indexes)]
        });
        let groups = vec![OffsetFetchRequestGroup::default().with_group_id(group_id).with_topics(topics)];
        let response = self.wire.call(version, &request.with_groups(groups)).await;
        shown!(response.groups[0])
    }

    pub(super) async fn delete_offsets(&mut self, group: Group, at: At) -> Answer {
        let partition = OffsetDeleteRequestPartition::default().with_partition_index(at.partition);
        let topic = OffsetDeleteRequestTopic::default()
            .with_name(self.topic(at.topic).name)
            .with_partitions(vec![partition]);
        let request =
            OffsetDeleteRequest::default().with_group_id(self.group_id(group)).with_topics(vec![topic]);
        let response = self.wire.call(0, &request).await;
        let partitions = response.topics.iter().flat_map(|topic| &topic.partitions).map(|one| one.error_code);
        answer! { "error": response.error_code, "partitions": Vec::from_iter(partitions) }
    }

    pub(super) async fn describe_group(&mut self, group: Group, version: i16) -> Answer {
        let request = DescribeGroupsRequest::default().with_groups(vec![self.group_id(group)]);
        let group = self.wire.call(version, &request).await.groups.remove(0);
        let members = group
            .members
            .iter()
            .map(|one| (&one.client_id, &one.client_host, &one.member_metadata, &one.member_assignment));
        answer! {
            "error": group.error_code,
            "state": (&group.group_state, &group.protocol_type, &group.protocol_data),
            "members": sorted(members),
        }
    }

    pub(super) async fn delete_group(&mut self, group: Group) -> Answer {
        let request = DeleteGroupsRequest::default().with_groups_names(vec![self.group_id(group)]);
        answer! { "error": self.wire.call(2, &request).await.results[0].error_code }
    }

    pub(super) async fn join_classic(
        &mut self,
        group: Group,
        topic: u8,
        session_timeout_ms: i32,
        version: i16,
    ) -> Answer {
        let topic = self.topic(topic);
        let known = self.members.get(&group);
        let mut request = JoinGroupRequest::default()
            .with_member_id(known.map(|member| member.id.clone()).unwrap_or_default())
            .with_group_id(self.group_id(group))
            .with_session_timeout_ms(session_timeout_ms)
            .with_rebalance_timeout_ms(if version > 0 { 600_000 } else { -1 })
            .with_protocol_type("consumer".into())
            .with_protocols(vec![protocol("range", consumer_bytes(&topic, None))]);
        let mut joined = self.wire.call(version, &request).await;
        let asks_again = joined.error_code == MEMBER_ID_REQUIRED;
        if asks_again {
            request.member_id = joined.member_id;
            joined = self.wire.call(version, &request).await;
        }
        if joined.error_code != 0 {
            return answer! { "error": joined.error_code };
        }
        let member = Member { id: joined.member_id.clone(), generation: joined.generation_id };
        let assignment = SyncGroupRequestAssignment::default().with_member_id(member.id.clone());
        let sync = SyncGroupRequest::default()
            .with_group_id(request.group_id)
            .with_member_id(member.id.clone())
            .with_generation_id(member.generation)
            .with_assignments(vec![assignment.with_assignment(consumer_bytes(&topic, Some(&[0])))]);
        let synced = self.wire.call(version.min(4), &sync).await;
        self.members.insert(group, member);
        answer! {
            "error": 0,
            "generation": joined.generation_id,
            "joined": (asks_again, joined.protocol_name, joined.members.len()),
            "leads": joined.leader == joined.member_id,
            "synced": (synced.error_code, synced.assignment),
        }
    }

    pub(super) async fn heartbeat(&mut self, group: Group, generation_change: i32) -> Answer {
        let member = self.member(group);
        let request =
            HeartbeatRequest::default().with_group_id(self.group_id(group)).with_member_id(member.id);
        let request = request.with_generation_id(member.generation + generation_change);
        answer! { "error": self.wire.call(4, &request).await.error_code }
    }

    /// The member leaves again before the next step, since Kafka assigns in its own time.
    pub(super) async fn join_consumer(&mut self, group: Group, topic: u8, pattern: Option<&str>) -> Answer {
        let topic = self.topic(topic);
        let partitions = self.wire.call(12, &topic.metadata()).await.topics[0].partitions.len();
        let mut request = ConsumerGroupHeartbeatRequest::default()
            .with_group_id(self.group_id(group))
            .with_member_id("member".into())
            .with_rebalance_timeout_ms(600_000)
            .with_subscribed_topic_names(Some(vec![topic.name]))
            .with_subscribed_topic_regex(pattern.map(text))
            .with_topic_partitions(Some(vec![]));
        let joined = self.wire.call(1, &request).await;
        if joined.error_code != 0 || self.members.contains_key(&group) {
            return answer! { "error": joined.error_code };
        }
        request.member_epoch = joined.member_epoch;
        let assigned = async || {
            let response = self.wire.call(1, &request).await;
            assert_eq!(response.error_code, 0, "{response:?}");
            request.member_epoch = response.member_epoch;
            let topics = response.assignment.into_iter().flat_map(|assignment| assignment.topic_partitions);
            (sorted(topics.flat_map(|topic| topic.partitions)), response.heartbeat_interval_ms)
        };
        let (assigned, interval_ms) =
            eventually("an assignment", assigned, |(assigned, _)| assigned.len() == partitions).await;
        let left = self.wire.call(1, &request.with_member_epoch(-1)).await;
        answer! { "error": 0, "assigned": assigned, "interval": interval_ms, "left": (left.error_code, left.member_epoch) }
    }

    pub(super) async fn leave(&mut self, group: Group) -> Answer {
        let member = leave_group_request::MemberIdentity::default().with_member_id(self.member(group).id);
        let request =
            LeaveGroupRequest::default().with_group_id(self.group_id(group)).with_members(vec![member]);
        let response = self.wire.call(5, &request).await;
        self.members.remove(&group);
        answer! { "error": response.error_code, "members": Vec::from_iter(response.members.iter().map(|one| one.error_code)) }
    }
}
