//! A share group's member, which makes one request at a time, and the requests of an administrator.

use anabranch_testkit::wire::requests::{Topic, text};
use anabranch_testkit::{Wire, eventually};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::StrBytes;

pub(crate) const ACCEPT: i8 = 1;
pub(crate) const RELEASE: i8 = 2;
pub(crate) const REJECT: i8 = 3;
pub(crate) const RENEW: i8 = 4;

/// Its first and last offset, and one type or a type for each.
pub(crate) type AcknowledgementBatch<'a> = (i64, i64, &'a [i8]);

pub(crate) struct ShareConsumer {
    pub(crate) wire: Wire,
    pub(crate) group: GroupId,
    pub(crate) id: StrBytes,
    pub(crate) topic: Topic,
    /// The one that it fetches from.
    pub(crate) partition: i32,
    /// Of ShareFetch and ShareAcknowledge.
    pub(crate) version: i16,
    pub(crate) member_epoch: i32,
    pub(crate) session_epoch: i32,
    pub(crate) assigned: Vec<i32>,
}

impl ShareConsumer {
    pub(crate) fn new(wire: Wire, group: GroupId, id: &str, topic: Topic) -> Self {
        Self {
            wire,
            group,
            id: text(id),
            topic,
            partition: 0,
            version: 2,
            member_epoch: 0,
            session_epoch: 0,
            assigned: Vec::new(),
        }
    }

    pub(crate) fn beat_request(&self) -> ShareGroupHeartbeatRequest {
        ShareGroupHeartbeatRequest::default()
            .with_group_id(self.group.clone())
            .with_member_id(self.id.clone())
            .with_member_epoch(self.member_epoch)
            .with_subscribed_topic_names((self.member_epoch == 0).then(|| vec![self.topic.name.clone()]))
    }

    pub(crate) async fn beat(&mut self) -> ShareGroupHeartbeatResponse {
        let response = self.wire.call(1, &self.beat_request()).await;
        if response.error_code == 0 {
            self.member_epoch = response.member_epoch;
        }
        if let Some(assignment) = &response.assignment {
            self.assigned = assignment.topic_partitions.iter().flat_map(|of| of.partitions.clone()).collect();
            self.assigned.sort_unstable();
        }
        response
    }

    /// Kafka assigns in its own time.
    pub(crate) async fn beat_until(&mut self, is_wanted: impl Fn(&[i32]) -> bool) {
        let beat = async || (self.beat().await.error_code, self.assigned.clone());
        eventually("an assignment", beat, |(code, assigned)| *code == 0 && is_wanted(assigned)).await;
    }

    pub(crate) async fn leave(&mut self) -> ShareGroupHeartbeatResponse {
        self.member_epoch = -1;
        self.beat().await
    }

    pub(crate) fn fetch_request(&self, batches: &[AcknowledgementBatch<'_>]) -> ShareFetchRequest {
        use share_fetch_request::{AcknowledgementBatch, FetchPartition, FetchTopic};
        let batches = batches.iter().map(|&(first, last, types)| {
            AcknowledgementBatch::default()
                .with_first_offset(first)
                .with_last_offset(last)
                .with_acknowledge_types(types.into())
        });
        let partition = FetchPartition::default()
            .with_partition_index(self.partition)
            .with_acknowledgement_batches(batches.collect());
        ShareFetchRequest::default()
            .with_group_id(Some(self.group.clone()))
            .with_member_id(Some(self.id.clone()))
            .with_share_session_epoch(self.session_epoch)
            .with_max_wait_ms(100)
            .with_min_bytes(1)
            .with_max_records(500)
            .with_batch_size(500)
            .with_topics(vec![
                FetchTopic::default().with_topic_id(self.topic.id).with_partitions(vec![partition]),
            ])
    }

    pub(crate) async fn send_fetch(&mut self, request: &ShareFetchRequest) -> ShareFetchResponse {
        let response = self.wire.call(self.version, request).await;
        self.session_epoch += i32::from(response.error_code == 0);
        response
    }

    pub(crate) async fn fetch(&mut self) -> ShareFetchResponse {
        self.send_fetch(&self.fetch_request(&[])).await
    }

    /// Fetches until it has been given the record at `last`. Returns each offset with its delivery count.
    pub(crate) async fn acquire_through(&mut self, last: i64) -> Vec<(i64, i16)> {
        self.acquire_until(|offset, _| offset == last).await
    }

    /// The same, for the first record whose offset and delivery count are `wanted`.
    pub(crate) async fn acquire_until(&mut self, wanted: impl Fn(i64, i16) -> bool) -> Vec<(i64, i16)> {
        let mut all = Vec::new();
        let fetch = async || {
            let response = self.fetch().await;
            all.extend(acquired(&response));
            (all.clone(), response)
        };
        eventually("the records", fetch, |(all, _)| all.iter().any(|(offset, count)| wanted(*offset, *count)))
            .await
            .0
    }

    pub(crate) fn acknowledge_request(
        &self,
        batches: &[AcknowledgementBatch<'_>],
    ) -> ShareAcknowledgeRequest {
        use share_acknowledge_request::{AcknowledgePartition, AcknowledgeTopic, AcknowledgementBatch};
        let batches = batches.iter().map(|&(first, last, types)| {
            AcknowledgementBatch::default()
                .with_first_offset(first)
                .with_last_offset(last)
                .with_acknowledge_types(types.into())
        });
        let partition = AcknowledgePartition::default()
            .with_partition_index(self.partition)
            .with_acknowledgement_batches(batches.collect());
        ShareAcknowledgeRequest::default()
            .with_group_id(Some(self.group.clone()))
            .with_member_id(Some(self.id.clone()))
            .with_share_session_epoch(self.session_epoch)
            .with_topics(vec![
                AcknowledgeTopic::default().with_topic_id(self.topic.id).with_partitions(vec![partition]),
            ])
    }

    /// Returns the error code of the request, or else of its partition.
    pub(crate) async fn send_acknowledge(&mut self, request: &ShareAcknowledgeRequest) -> i16 {
        let response = self.wire.call(self.version, request).await;
        if response.error_code != 0 {
            return response.error_code;
        }
        self.session_epoch += 1;
        response.responses.first().map_or(0, |topic| topic.partitions[0].error_code)
    }

    pub(crate) async fn acknowledge(&mut self, batches: &[AcknowledgementBatch<'_>]) -> i16 {
        self.send_acknowledge(&self.acknowledge_request(batches)).await
    }

    /// The next fetch opens a new one.
    pub(crate) async fn close_session(&mut self) -> i16 {
        self.session_epoch = -1;
        let code = self.send_acknowledge(&self.acknowledge_request(&[]).with_topics(Vec::new())).await;
        self.session_epoch = 0;
        code
    }
}

pub(crate) fn partitions(
    response: &ShareFetchResponse,
) -> impl Iterator<Item = &share_fetch_response::PartitionData> {
    response.responses.iter().flat_map(|topic| &topic.partitions)
}

/// Each offset with its delivery count.
pub(crate) fn acquired(response: &ShareFetchResponse) -> Vec<(i64, i16)> {
    let ranges = partitions(response).flat_map(|partition| &partition.acquired_records);
    ranges
        .flat_map(|range| {
            (range.first_offset..=range.last_offset).map(|offset| (offset, range.delivery_count))
        })
        .collect()
}

pub(crate) async fn describe(
    wire: &mut Wire,
    group: &GroupId,
) -> share_group_describe_response::DescribedGroup {
    wire.call(1, &ShareGroupDescribeRequest::default().with_group_ids(vec![group.clone()]))
        .await
        .groups
        .remove(0)
}

/// With no partition, it asks for all.
pub(crate) fn describe_offsets_request(
    group: &GroupId,
    asked: Option<(&Topic, i32)>,
) -> DescribeShareGroupOffsetsRequest {
    use describe_share_group_offsets_request::{
        DescribeShareGroupOffsetsRequestGroup as Group, DescribeShareGroupOffsetsRequestTopic as Asked,
    };
    let topics = asked.map(|(topic, index)| {
        vec![Asked::default().with_topic_name(topic.name.clone()).with_partitions(vec![index])]
    });
    DescribeShareGroupOffsetsRequest::default()
        .with_groups(vec![Group::default().with_group_id(group.clone()).with_topics(topics)])
}

/// A partition's start offset and lag.
pub(crate) async fn progress(wire: &mut Wire, group: &GroupId, topic: &Topic, index: i32) -> (i64, i64) {
    let response = wire.call(1, &describe_offsets_request(group, Some((topic, index)))).await;
    let partition = &response.groups[0].topics[0].partitions[0];
    (partition.start_offset, partition.lag)
}

/// Returns the error code of the request, or else of its partition.
pub(crate) async fn alter_offset(
    wire: &mut Wire,
    group: &GroupId,
    topic: &Topic,
    index: i32,
    offset: i64,
) -> i16 {
    use alter_share_group_offsets_request::{
        AlterShareGroupOffsetsRequestPartition as Partition, AlterShareGroupOffsetsRequestTopic as Altered,
    };
    let partition = Partition::default().with_partition_index(index).with_start_offset(offset);
    let topic = Altered::default().with_topic_name(topic.name.clone()).with_partitions(vec![partition]);
    let request =
        AlterShareGroupOffsetsRequest::default().with_group_id(group.clone()).with_topics(vec![topic]);
    let response = wire.call(0, &request).await;
    if response.error_code != 0 {
        response.error_code
    } else {
        response.responses[0].partitions[0].error_code
    }
}

/// Returns the error code of the request, or else of its topic.
pub(crate) async fn delete_offsets(wire: &mut Wire, group: &GroupId, topic: &Topic) -> i16 {
    let topic = delete_share_group_offsets_request::DeleteShareGroupOffsetsRequestTopic::default()
        .with_topic_name(topic.name.clone());
    let request =
        DeleteShareGroupOffsetsRequest::default().with_group_id(group.clone()).with_topics(vec![topic]);
    let response = wire.call(0, &request).await;
    if response.error_code != 0 { response.error_code } else { response.responses[0].error_code }
}
