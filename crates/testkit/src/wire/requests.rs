//! Short ways to make the data and topic requests.

#![allow(clippy::unwrap_used)]

use anabranch_record::{
    BatchBuilder, Compression, Lanes, Offset, ProducerEpoch, ProducerId, ProducerStamp, Records, batches,
};
use bytes::Bytes;
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::list_offsets_response::ListOffsetsPartitionResponse;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::produce_response::PartitionProduceResponse;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use crate::{Backend, Target, Wire, eventually};

pub fn text(text: &str) -> StrBytes {
    text.to_owned().into()
}

pub fn now_ms() -> i64 {
    std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64
}

#[derive(Clone, Debug)]
pub struct Topic {
    pub name: TopicName,
    pub id: Uuid,
}

pub fn creatable(name: &str, partitions: i32, configs: &[(&str, &str)]) -> CreatableTopic {
    let config = |(name, value): &(&str, &str)| {
        CreatableTopicConfig::default().with_name(text(name)).with_value(Some(text(value)))
    };
    CreatableTopic::default()
        .with_name(text(name).into())
        .with_num_partitions(partitions)
        .with_replication_factor(1)
        .with_configs(configs.iter().map(config).collect())
}

/// One broker, a connection to it, and a new topic.
pub async fn one_topic<B: Backend>(partitions: i32, configs: &[(&str, &str)]) -> (Target<B>, Wire, Topic) {
    let target = Target::start(1).await;
    let topic = Topic::create(&target, creatable(&target.name("wire"), partitions, configs)).await;
    let wire = target.wire().await;
    (target, wire, topic)
}

impl Topic {
    /// Returns once every partition's leader serves it, which in Kafka is later than the response.
    pub async fn create(target: &Target<impl Backend>, topic: CreatableTopic) -> Self {
        let mut wire = target.wire().await;
        let created =
            wire.call(7, &CreateTopicsRequest::default().with_topics(vec![topic])).await.topics.remove(0);
        assert_eq!(created.error_code, 0, "{created:?}");
        let topic = Self { name: created.name, id: created.topic_id };
        let described = async || wire.call(12, &topic.metadata()).await.topics.remove(0).partitions;
        for partition in eventually("the topic", described, |found| !found.is_empty()).await {
            let mut leader = Wire::connect(&target.broker_address(partition.leader_id.0 as u32)).await;
            let end = async || topic.offset(&mut leader, partition.partition_index, -1).await.error_code;
            eventually("a leader", end, |code| *code == 0).await;
        }
        topic
    }

    pub fn metadata(&self) -> MetadataRequest {
        let topic = MetadataRequestTopic::default().with_name(Some(self.name.clone()));
        MetadataRequest::default().with_topics(Some(vec![topic])).with_allow_auto_topic_creation(false)
    }

    pub fn produce(&self, partition: i32, batch: Bytes) -> ProduceRequest {
        let data = PartitionProduceData::default().with_index(partition).with_records(Some(batch));
        let topic = TopicProduceData::default().with_name(self.name.clone()).with_topic_id(self.id);
        let request = ProduceRequest::default().with_acks(-1).with_timeout_ms(30_000);
        request.with_topic_data(vec![topic.with_partition_data(vec![data])])
    }

    pub async fn write(&self, wire: &mut Wire, partition: i32, batch: Bytes) -> PartitionProduceResponse {
        written(wire.call(12, &self.produce(partition, batch)).await)
    }

    /// Answered at once, with up to a megabyte of each partition.
    pub fn fetch(&self, places: &[(i32, i64)]) -> FetchRequest {
        let partition = |&(index, offset): &(i32, i64)| {
            FetchPartition::default()
                .with_partition(index)
                .with_fetch_offset(offset)
                .with_partition_max_bytes(1 << 20)
        };
        let topic = FetchTopic::default().with_topic(self.name.clone()).with_topic_id(self.id);
        let topic = topic.with_partitions(places.iter().map(partition).collect());
        FetchRequest::default().with_topics(if places.is_empty() { vec![] } else { vec![topic] })
    }

    pub async fn read(&self, wire: &mut Wire, partition: i32, offset: i64) -> PartitionData {
        fetched(wire.call(12, &self.fetch(&[(partition, offset)])).await).remove(0)
    }

    pub fn list_offsets(&self, partition: i32, timestamp: i64) -> ListOffsetsRequest {
        let asked = ListOffsetsPartition::default().with_partition_index(partition).with_timestamp(timestamp);
        let topic = ListOffsetsTopic::default().with_name(self.name.clone()).with_partitions(vec![asked]);
        ListOffsetsRequest::default().with_replica_id((-1).into()).with_topics(vec![topic])
    }

    pub async fn offset(
        &self,
        wire: &mut Wire,
        partition: i32,
        timestamp: i64,
    ) -> ListOffsetsPartitionResponse {
        wire.call(9, &self.list_offsets(partition, timestamp)).await.topics.remove(0).partitions.remove(0)
    }
}

pub fn written(mut response: ProduceResponse) -> PartitionProduceResponse {
    response.responses.remove(0).partition_responses.remove(0)
}

pub fn fetched(response: FetchResponse) -> Vec<PartitionData> {
    response.responses.into_iter().flat_map(|topic| topic.partitions).collect()
}

pub fn builder(values: &[&str]) -> BatchBuilder {
    let mut builder = BatchBuilder::with_capacity(0);
    values.iter().for_each(|value| builder.push(now_ms(), None, Some(value.as_bytes()), &[]));
    builder
}

pub fn batch(values: &[&str]) -> Bytes {
    builder(values).finish(Compression::None, None)
}

pub fn sequenced(values: &[&str], producer: i64, epoch: i16, base_sequence: i32) -> Bytes {
    let stamp = ProducerStamp { id: ProducerId(producer), epoch: ProducerEpoch(epoch), base_sequence };
    builder(values).finish(Compression::None, Some(stamp))
}

/// The whole batches of a response. Kafka may end it with part of one.
pub fn decoded(partition: &PartitionData) -> Vec<Records> {
    let bytes = partition.records.as_ref().expect("records are never null");
    let decode = |batch: anabranch_record::Batch<'_>| {
        batch.verify_crc().unwrap();
        Records::decode(bytes.slice_ref(batch.as_bytes()), 1 << 26).unwrap()
    };
    batches(bytes).map_while(Result::ok).map(decode).collect()
}

pub fn values(partition: &PartitionData) -> Vec<String> {
    let batches = decoded(partition);
    let records = batches.iter().flat_map(Records::iter).map(Result::unwrap);
    records.map(|record| String::from_utf8(record.value.unwrap().to_vec()).unwrap()).collect()
}

/// A key that belongs to this one of so many lanes.
pub fn key_in(slice: u8, lanes: usize) -> String {
    let mut keys = (0..).map(|number| format!("key-{number}"));
    keys.find(|key| Lanes::new(lanes).unwrap().slice_of(Some(key.as_bytes()), Offset::ZERO) == slice).unwrap()
}
