//! Descriptions of the cluster: its brokers, and its topics' partitions.

use std::collections::{BTreeSet, HashSet};

use anabranch_api::NodeId;
use anabranch_cluster::image::{Partition, Topic};
use anabranch_cluster::security::{Operation, Resource};
use anabranch_cluster::{Image, names};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_cluster_response::DescribeClusterBroker;
use kafka_protocol::messages::describe_topic_partitions_response::{
    Cursor, DescribeTopicPartitionsResponsePartition, DescribeTopicPartitionsResponseTopic,
};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{
    BrokerId, DescribeClusterRequest, DescribeClusterResponse, DescribeTopicPartitionsRequest,
    DescribeTopicPartitionsResponse, MetadataRequest, MetadataResponse, TopicName,
};

use crate::apis::{Api, api};
use crate::call::{Call, text, uuid};
use crate::errors::code;
use crate::shape::Shape::{self, Maybe, Rows, Since, Text, Until};
use crate::shape::{BOOL, I8, I32, UUID};

const METADATA: &[Shape] =
    &[Rows(&[Since(10, &UUID), Text]), Since(4, &BOOL), Since(8, &Until(10, &BOOL)), Since(8, &BOOL)];
const CLUSTER: &[Shape] = &[BOOL, Since(1, &I8), Since(2, &BOOL)];
const PARTITIONS: &[Shape] = &[Rows(&[Text]), I32, Maybe(&[Text, I32])];

pub(crate) const APIS: &[Api] = &[
    api!(Metadata, MetadataRequest, 0..=13, METADATA, metadata),
    api!(DescribeCluster, DescribeClusterRequest, 0..=2, CLUSTER, describe_cluster),
    api!(DescribeTopicPartitions, DescribeTopicPartitionsRequest, 0..=0, PARTITIONS, describe_partitions),
];

const BROKER_ENDPOINTS: i8 = 1;
/// Kafka's default `max.request.partition.size.limit`.
const MAX_PARTITIONS_PER_PAGE: i32 = 2000;

/// The brokers that this listener's clients can use.
struct Reachable(BTreeSet<NodeId>);

impl Reachable {
    fn new(call: &Call, image: &Image) -> Self {
        Self(call.endpoints(image).filter(|broker| broker.live).map(|broker| NodeId(broker.id.0)).collect())
    }

    fn leader(&self, partition: &Partition) -> BrokerId {
        BrokerId(partition.leader.filter(|id| self.0.contains(id)).map_or(-1, |id| id.0))
    }

    fn offline(&self, partition: &Partition) -> Vec<BrokerId> {
        ids(partition.replicas.iter().filter(|id| !self.0.contains(id)))
    }
}

fn ids<'a>(brokers: impl IntoIterator<Item = &'a NodeId>) -> Vec<BrokerId> {
    brokers.into_iter().map(|id| BrokerId(id.0)).collect()
}

async fn metadata(call: &Call, request: MetadataRequest) -> MetadataResponse {
    let mut asked = request.topics.filter(|topics| call.version > 0 || !topics.is_empty());
    let mut seen = HashSet::new();
    // The name beside an id is ignored, so it must not buy another copy of the topic.
    let key = |topic: &MetadataRequestTopic| {
        (topic.topic_id, topic.name.clone().filter(|_| topic.topic_id.is_nil()))
    };
    asked.iter_mut().for_each(|asked| asked.retain(|topic| seen.insert(key(topic))));
    let mut refusals = Vec::new();
    for topic in asked.iter().flatten() {
        // If the metadata service is away, it is waited for once and not for each topic.
        let is_away = refusals.last() == Some(&Some(ResponseError::LeaderNotAvailable.code()));
        let creates = request.allow_auto_topic_creation && topic.topic_id.is_nil();
        refusals.push(match topic.name.as_ref().filter(|_| creates) {
            Some(_) if is_away => Some(ResponseError::LeaderNotAvailable.code()),
            Some(name) => create_if_missing(call, name).await,
            None => None,
        });
    }

    let image = call.image();
    let reachable = Reachable::new(call, &image);
    let mut topics: Vec<_> = match asked {
        None => visible(call, &image).map(|topic| describe(call, &image, topic, &reachable)).collect(),
        Some(asked) => {
            let describe_one =
                |(asked, refusal): (MetadataRequestTopic, Option<i16>)| match find(call, &image, &asked) {
                    Ok(topic) => describe(call, &image, topic, &reachable),
                    Err(error) => MetadataResponseTopic::default()
                        .with_error_code(refusal.unwrap_or(error.code()))
                        .with_name(asked.name.or_else(|| (call.version < 12).then(TopicName::default)))
                        .with_topic_id(asked.topic_id),
                };
            asked.into_iter().zip(refusals).map(describe_one).collect()
        }
    };
    for topic in topics.iter_mut().filter(|_| request.include_topic_authorized_operations) {
        let name = topic.name.as_ref().map_or("", |name| name.as_str());
        topic.topic_authorized_operations = image.allowed_operations(&call.caller, Resource::Topic(name));
    }
    let brokers = call.endpoints(&image).filter(|broker| broker.live).map(|broker| {
        let described = MetadataResponseBroker::default().with_node_id(broker.id).with_host(broker.host);
        described.with_port(broker.port).with_rack(broker.rack)
    });
    let mut response = MetadataResponse::default()
        .with_brokers(brokers.collect())
        .with_cluster_id(Some(text(image.cluster_id())))
        .with_controller_id(controller(call, &reachable))
        .with_topics(topics);
    if request.include_cluster_authorized_operations {
        response.cluster_authorized_operations = cluster_operations(call, &image);
    }
    response
}

/// The topics that the caller may know of, in order of name.
fn visible<'a>(call: &'a Call, image: &'a Image) -> impl Iterator<Item = &'a Topic> {
    let topics = image.topic_ids.values().map(|id| &*image.topics[id]);
    topics.filter(|topic| image.allows(&call.caller, Operation::Describe, Resource::Topic(&topic.name)))
}

fn cluster_operations(call: &Call, image: &Image) -> i32 {
    let may_ask = image.allows(&call.caller, Operation::Describe, Resource::Cluster);
    if may_ask { image.allowed_operations(&call.caller, Resource::Cluster) } else { 0 }
}

/// Any broker takes what clients send to the controller, and this one is known to be within their reach.
fn controller(call: &Call, reachable: &Reachable) -> BrokerId {
    let me = call.gateway.broker_id();
    BrokerId(reachable.0.get(&me).or(reachable.0.first()).map_or(-1, |id| id.0))
}

/// The error to give if the topic still does not exist.
async fn create_if_missing(call: &Call, name: &str) -> Option<i16> {
    match call.gateway.image_with(&call.caller, name, true).await.err()? {
        error if error.is_retriable() => Some(ResponseError::LeaderNotAvailable.code()),
        error => Some(code(&error)),
    }
}

fn find<'a>(call: &Call, image: &'a Image, asked: &MetadataRequestTopic) -> Result<&'a Topic, ResponseError> {
    match &asked.name {
        Some(name) if asked.topic_id.is_nil() => checked_topic(call, image, name),
        _ => call.topic_with_id(image, asked.topic_id, Operation::Describe),
    }
}

fn checked_topic<'a>(call: &Call, image: &'a Image, name: &str) -> Result<&'a Topic, ResponseError> {
    names::check_topic(name).map_err(|_| ResponseError::InvalidTopicException)?;
    call.topic_named(image, name, Operation::Describe)
}

fn describe(call: &Call, image: &Image, topic: &Topic, reachable: &Reachable) -> MetadataResponseTopic {
    let partitions = image.shown_to(&call.caller, topic).map(|(index, partition)| {
        let leader = reachable.leader(partition);
        MetadataResponsePartition::default()
            .with_error_code(if leader == -1 { ResponseError::LeaderNotAvailable.code() } else { 0 })
            .with_partition_index(index)
            .with_leader_id(leader)
            .with_leader_epoch(partition.leader_epoch)
            .with_replica_nodes(ids(&partition.replicas))
            .with_isr_nodes(ids(&partition.in_sync_replicas))
            .with_offline_replicas(reachable.offline(partition))
    });
    let described = MetadataResponseTopic::default()
        .with_name(Some(TopicName(text(&topic.name))))
        .with_topic_id(uuid(topic.id))
        .with_is_internal(topic.internal);
    // It may yet turn out to have more partitions, and a producer would map its keys to the wrong ones.
    if image.is_restoring() {
        return described.with_error_code(ResponseError::LeaderNotAvailable.code());
    }
    described.with_partitions(partitions.collect())
}

async fn describe_cluster(call: &Call, request: DescribeClusterRequest) -> DescribeClusterResponse {
    let mut response = DescribeClusterResponse::default();
    if request.endpoint_type != BROKER_ENDPOINTS {
        let message = text("this is a broker, and the metadata nodes do not speak Kafka's protocol");
        return response
            .with_error_code(ResponseError::MismatchedEndpointType.code())
            .with_error_message(Some(message));
    }
    let image = call.image();
    let brokers =
        call.endpoints(&image).filter(|broker| broker.live || request.include_fenced_brokers).map(|broker| {
            let described = DescribeClusterBroker::default().with_broker_id(broker.id).with_host(broker.host);
            described.with_port(broker.port).with_rack(broker.rack).with_is_fenced(!broker.live)
        });
    if request.include_cluster_authorized_operations {
        response.cluster_authorized_operations = cluster_operations(call, &image);
    }
    response
        .with_cluster_id(text(image.cluster_id()))
        .with_controller_id(controller(call, &Reachable::new(call, &image)))
        .with_brokers(brokers.collect())
}

async fn describe_partitions(
    call: &Call,
    request: DescribeTopicPartitionsRequest,
) -> DescribeTopicPartitionsResponse {
    let image = call.image();
    let reachable = Reachable::new(call, &image);
    let mut asked: BTreeSet<&str> = request.topics.iter().map(|topic| topic.name.as_str()).collect();
    let (first_name, first_index) = request
        .cursor
        .as_ref()
        .map_or(("", 0), |cursor| (cursor.topic_name.as_str(), cursor.partition_index));
    let mut response = DescribeTopicPartitionsResponse::default();
    let named = |name| DescribeTopicPartitionsResponseTopic::default().with_name(Some(TopicName(text(name))));
    if first_index < 0 || request.cursor.is_some() && !asked.is_empty() && !asked.contains(first_name) {
        let refused =
            asked.iter().map(|name| named(name).with_error_code(ResponseError::InvalidRequest.code()));
        return response.with_topics(refused.collect());
    }
    if asked.is_empty() {
        asked = visible(call, &image).map(|topic| topic.name.as_str()).collect();
    }

    let mut room = request.response_partition_limit.clamp(1, MAX_PARTITIONS_PER_PAGE) as usize;
    for &name in asked.range(first_name..) {
        let cursor = |index| {
            Some(Cursor::default().with_topic_name(TopicName(text(name))).with_partition_index(index))
        };
        if room == 0 {
            return response.with_next_cursor(cursor(0));
        }
        let operations = image.allowed_operations(&call.caller, Resource::Topic(name));
        let described = named(name).with_topic_authorized_operations(operations);
        let topic = match checked_topic(call, &image, name) {
            Ok(topic) => topic,
            Err(error) => {
                response.topics.push(described.with_error_code(error.code()));
                continue;
            }
        };
        let mut partitions =
            image.shown(topic).skip(if name == first_name { first_index as usize } else { 0 });
        let page = partitions.by_ref().take(room).map(|(index, partition)| {
            DescribeTopicPartitionsResponsePartition::default()
                .with_partition_index(index)
                .with_leader_id(reachable.leader(partition))
                .with_leader_epoch(partition.leader_epoch)
                .with_replica_nodes(ids(&partition.replicas))
                .with_isr_nodes(ids(&partition.in_sync_replicas))
                .with_eligible_leader_replicas(Some(ids(&partition.eligible_replicas)))
                .with_last_known_elr(Some(ids(partition.doubtful_replicas.keys())))
                .with_offline_replicas(reachable.offline(partition))
        });
        let described = described.with_topic_id(uuid(topic.id)).with_is_internal(topic.internal);
        let described = described.with_partitions(page.collect());
        room -= described.partitions.len();
        response.topics.push(described);
        if let Some((index, _)) = partitions.next() {
            return response.with_next_cursor(cursor(index));
        }
    }
    response
}
