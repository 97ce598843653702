//! Group members of both of Kafka's protocols, which make one request at a time.

#![allow(clippy::unwrap_used)]

use bytes::{BufMut, Bytes};
use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use super::requests::{Topic, creatable, text};
use crate::{Backend, Pending, Target, Wire, eventually};

pub const ILLEGAL_GENERATION: i16 = 22;
pub const INCONSISTENT_GROUP_PROTOCOL: i16 = 23;
pub const UNKNOWN_MEMBER_ID: i16 = 25;
pub const REBALANCE_IN_PROGRESS: i16 = 27;
pub const NON_EMPTY_GROUP: i16 = 68;
pub const GROUP_ID_NOT_FOUND: i16 = 69;
pub const MEMBER_ID_REQUIRED: i16 = 79;
pub const FENCED_INSTANCE_ID: i16 = 82;
pub const STALE_MEMBER_EPOCH: i16 = 113;

/// A group that does not exist yet, and a topic of four partitions for it to read.
#[derive(Debug)]
pub struct GroupFixture<B> {
    pub target: Target<B>,
    pub wire: Wire,
    pub topic: Topic,
    pub group: GroupId,
}

impl<B: Backend> GroupFixture<B> {
    pub async fn start() -> Self {
        Self::on(Target::start(1).await).await
    }

    pub async fn on(target: Target<B>) -> Self {
        let topic = Topic::create(&target, creatable(&target.name("read"), 4, &[])).await;
        let wire = target.wire().await;
        let group = text(&target.name("group")).into();
        Self { target, wire, topic, group }
    }

    /// Turns to a group that does not exist yet.
    pub fn next_group(&mut self) {
        self.group = text(&self.target.name("group")).into();
    }

    pub async fn other_topic(&self, stem: &str) -> Topic {
        Topic::create(&self.target, creatable(&self.target.name(stem), 4, &[])).await
    }

    pub async fn classic(&self) -> Classic {
        Classic::new(self.target.wire().await, self.group.clone(), consumer_bytes(&self.topic, None))
    }

    /// A stable classic group whose one member owns partitions 0 and 1.
    pub async fn alone(&self) -> Classic {
        let mut member = self.classic().await;
        member.join_and_sync_alone(consumer_bytes(&self.topic, Some(&[0, 1]))).await;
        member
    }

    pub async fn poller(&self) -> Poller {
        let join = ConsumerGroupHeartbeatRequest::default()
            .with_group_id(self.group.clone())
            .with_member_id(text(&self.target.name("member")))
            .with_rebalance_timeout_ms(60_000)
            .with_subscribed_topic_names(Some(vec![self.topic.name.clone()]));
        Poller { wire: self.target.wire().await, join, epoch: 0, owned: vec![] }
    }

    pub fn commit_request(
        &self,
        member: &StrBytes,
        generation: i32,
        partition: i32,
        offset: i64,
    ) -> OffsetCommitRequest {
        let partition = OffsetCommitRequestPartition::default()
            .with_partition_index(partition)
            .with_committed_offset(offset);
        let topic = OffsetCommitRequestTopic::default()
            .with_name(self.topic.name.clone())
            .with_partitions(vec![partition]);
        let request =
            OffsetCommitRequest::default().with_group_id(self.group.clone()).with_member_id(member.clone());
        request.with_generation_id_or_member_epoch(generation).with_topics(vec![topic])
    }

    pub async fn commit(&mut self, member: &StrBytes, generation: i32, partition: i32, offset: i64) -> i16 {
        let request = self.commit_request(member, generation, partition, offset);
        self.wire.call(9, &request).await.topics[0].partitions[0].error_code
    }

    pub async fn commit_from_outside(&mut self, partition: i32, offset: i64) -> i16 {
        self.commit(&StrBytes::new(), -1, partition, offset).await
    }

    pub fn fetch_request(&self) -> OffsetFetchRequest {
        let topic = OffsetFetchRequestTopic::default().with_name(self.topic.name.clone());
        let topics = vec![topic.with_partition_indexes(vec![0, 1, 2, 3])];
        OffsetFetchRequest::default().with_group_id(self.group.clone()).with_topics(Some(topics))
    }

    pub async fn offsets(&mut self) -> Vec<i64> {
        let response = self.wire.call(7, &self.fetch_request()).await;
        assert_eq!(response.error_code, 0);
        response.topics[0].partitions.iter().map(|partition| partition.committed_offset).collect()
    }

    pub async fn describe_classic(&mut self, version: i16) -> describe_groups_response::DescribedGroup {
        let request = DescribeGroupsRequest::default().with_groups(vec![self.group.clone()]);
        self.wire
            .call(version, &request.with_include_authorized_operations(version >= 3))
            .await
            .groups
            .remove(0)
    }

    pub async fn describe_consumer(
        &mut self,
        version: i16,
    ) -> consumer_group_describe_response::DescribedGroup {
        let request = ConsumerGroupDescribeRequest::default().with_group_ids(vec![self.group.clone()]);
        self.wire.call(version, &request).await.groups.remove(0)
    }
}

pub fn protocol(name: &'static str, metadata: impl Into<Bytes>) -> JoinGroupRequestProtocol {
    JoinGroupRequestProtocol::default().with_name(name.into()).with_metadata(metadata.into())
}

/// A subscription to a topic in the consumer protocol, or with `partitions` an assignment.
pub fn consumer_bytes(topic: &Topic, partitions: Option<&[i32]>) -> Bytes {
    let mut bytes = vec![0, 0, 0, 0, 0, 1];
    bytes.put_i16(topic.name.len() as i16);
    bytes.put_slice(topic.name.as_bytes());
    if let Some(partitions) = partitions {
        bytes.put_i32(partitions.len() as i32);
        partitions.iter().for_each(|partition| bytes.put_i32(*partition));
    }
    bytes.put_i32(-1);
    bytes.into()
}

/// A member of a classic group, on a connection of its own.
#[derive(Debug)]
pub struct Classic {
    pub wire: Wire,
    pub request: JoinGroupRequest,
    pub generation: i32,
}

impl Classic {
    pub fn new(wire: Wire, group: GroupId, metadata: Bytes) -> Self {
        let request = JoinGroupRequest::default()
            .with_group_id(group)
            .with_session_timeout_ms(60_000)
            .with_rebalance_timeout_ms(60_000)
            .with_protocol_type("consumer".into())
            .with_protocols(vec![protocol("range", metadata)]);
        Self { wire, request, generation: -1 }
    }

    pub fn id(&self) -> StrBytes {
        self.request.member_id.clone()
    }

    /// Gets a member id first, if it needs one.
    pub async fn begin_join(&mut self) -> Pending<JoinGroupRequest> {
        if self.id().is_empty() && self.request.group_instance_id.is_none() {
            let response = self.wire.call(9, &self.request).await;
            assert_eq!(response.error_code, MEMBER_ID_REQUIRED);
            self.request.member_id = response.member_id;
        }
        self.wire.send(9, &self.request).await
    }

    pub async fn end_join(&mut self, pending: Pending<JoinGroupRequest>) -> JoinGroupResponse {
        let response = self.wire.receive(pending).await;
        assert_eq!(response.error_code, 0);
        self.request.member_id = response.member_id.clone();
        self.generation = response.generation_id;
        response
    }

    pub async fn join(&mut self) -> JoinGroupResponse {
        let pending = self.begin_join().await;
        self.end_join(pending).await
    }

    pub fn sync_request(&self, assignments: &[(StrBytes, Bytes)]) -> SyncGroupRequest {
        let one =
            |(id, bytes)| SyncGroupRequestAssignment::default().with_member_id(id).with_assignment(bytes);
        SyncGroupRequest::default()
            .with_group_id(self.request.group_id.clone())
            .with_member_id(self.id())
            .with_group_instance_id(self.request.group_instance_id.clone())
            .with_generation_id(self.generation)
            .with_assignments(assignments.iter().cloned().map(one).collect())
    }

    pub async fn sync(&mut self, assignments: &[(StrBytes, Bytes)]) -> SyncGroupResponse {
        self.wire.call(4, &self.sync_request(assignments)).await
    }

    pub async fn join_and_sync_alone(&mut self, assignment: Bytes) {
        self.join().await;
        assert_eq!(self.sync(&[(self.id(), assignment.clone())]).await.assignment, assignment);
    }

    pub fn beat_request(&self) -> HeartbeatRequest {
        let request = HeartbeatRequest::default()
            .with_group_id(self.request.group_id.clone())
            .with_member_id(self.id());
        request
            .with_group_instance_id(self.request.group_instance_id.clone())
            .with_generation_id(self.generation)
    }

    pub async fn beat(&mut self) -> i16 {
        self.wire.call(4, &self.beat_request()).await.error_code
    }

    pub async fn beat_until(&mut self, code: i16) {
        eventually("a heartbeat's answer", async || self.beat().await, |seen| *seen == code).await;
    }

    /// Lets a newcomer in. Both have then joined, and neither has synced.
    pub async fn admit(&mut self, newcomer: &mut Self) -> [JoinGroupResponse; 2] {
        let pending = newcomer.begin_join().await;
        self.beat_until(REBALANCE_IN_PROGRESS).await;
        [self.join().await, newcomer.end_join(pending).await]
    }

    pub async fn leave(&mut self) {
        let request = LeaveGroupRequest::default().with_group_id(self.request.group_id.clone());
        let response = self
            .wire
            .call(5, &request.with_members(vec![MemberIdentity::default().with_member_id(self.id())]))
            .await;
        assert_eq!((response.error_code, response.members[0].error_code), (0, 0));
    }
}

/// A KIP-848 member, on a connection of its own.
#[derive(Debug)]
pub struct Poller {
    pub wire: Wire,
    pub join: ConsumerGroupHeartbeatRequest,
    pub epoch: i32,
    /// Sorted.
    pub owned: Vec<(Uuid, i32)>,
}

impl Poller {
    pub fn id(&self) -> StrBytes {
        self.join.member_id.clone()
    }

    /// Says everything, as a client does after a failure.
    pub fn request(&self) -> ConsumerGroupHeartbeatRequest {
        let one = |&(id, index): &(Uuid, i32)| {
            TopicPartitions::default().with_topic_id(id).with_partitions(vec![index])
        };
        self.join
            .clone()
            .with_member_epoch(self.epoch)
            .with_topic_partitions(Some(self.owned.iter().map(one).collect()))
    }

    /// A heartbeat whose answer it does not act on.
    pub async fn ask(&mut self) -> ConsumerGroupHeartbeatResponse {
        self.wire.call(1, &self.request()).await
    }

    /// A heartbeat, after which it owns what it was told to.
    pub async fn beat(&mut self) -> usize {
        let response = self.ask().await;
        assert_eq!(response.error_code, 0, "{response:?}");
        self.epoch = response.member_epoch;
        self.owned = assigned(&response);
        self.owned.len()
    }

    pub async fn beat_until(&mut self, partitions: usize) {
        eventually("an assignment", async || self.beat().await, |owned| *owned == partitions).await;
    }

    pub async fn leave(&mut self, epoch: i32) {
        let response = self.wire.call(1, &self.request().with_member_epoch(epoch)).await;
        assert_eq!((response.error_code, response.member_epoch), (0, epoch));
    }
}

pub fn assigned(response: &ConsumerGroupHeartbeatResponse) -> Vec<(Uuid, i32)> {
    let topics =
        &response.assignment.as_ref().expect("a full heartbeat gets the assignment").topic_partitions;
    let mut all: Vec<_> =
        topics.iter().flat_map(|of| of.partitions.iter().map(|index| (of.topic_id, *index))).collect();
    all.sort_unstable();
    all
}

/// Both send heartbeats until each owns this many partitions. None may have two owners on the way.
pub async fn heartbeat_until_balanced(a: &mut Poller, b: &mut Poller, each: usize) {
    let round = async || {
        a.beat().await;
        a.beat().await;
        b.beat().await;
        assert!(a.owned.iter().all(|partition| !b.owned.contains(partition)));
        [a.owned.len(), b.owned.len()]
    };
    eventually("even shares", round, |assigned_counts| *assigned_counts == [each; 2]).await;
}
