//! DescribeQuorum, which shows the metadata service's Raft log as Kafka's metadata partition.

use anabranch_gateway::Quorum;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_quorum_response::{
    Listener, Node, PartitionData, ReplicaState, TopicData,
};
use kafka_protocol::messages::{BrokerId, DescribeQuorumRequest, DescribeQuorumResponse};

use crate::apis::{Api, api};
use crate::call::{Call, text};
use crate::errors::Refusal;
use crate::shape::I32;
use crate::shape::Shape::{self, Rows, Text};

const DESCRIBE: &[Shape] = &[Rows(&[Text, Rows(&[I32])])];

pub(crate) const APIS: &[Api] =
    &[api!(DescribeQuorum, DescribeQuorumRequest, 0..=2, DESCRIBE, describe_quorum)];

const METADATA_TOPIC: &str = "__cluster_metadata";
const UNKNOWN_OFFSET: i64 = -1;

async fn describe_quorum(call: &Call, request: DescribeQuorumRequest) -> DescribeQuorumResponse {
    let response = DescribeQuorumResponse::default();
    let quorum = match call.gateway.describe_quorum(&call.caller).await.map_err(Refusal::from) {
        Ok(quorum) => quorum,
        Err(refusal) => return response.with_error_code(refusal.code).with_error_message(refusal.message),
    };
    // Kafka takes a request for that one partition alone.
    let asked_count: usize = request.topics.iter().map(|topic| topic.partitions.len()).sum();
    let topics = request.topics.into_iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|asked| match asked.partition_index {
            0 if asked_count == 1 && topic.topic_name.as_str() == METADATA_TOPIC => describe(&quorum),
            index => refused(ResponseError::UnknownTopicOrPartition).with_partition_index(index),
        });
        let partitions = partitions.collect();
        TopicData::default().with_topic_name(topic.topic_name).with_partitions(partitions)
    });
    let nodes = if call.version >= 2 { nodes(&quorum) } else { Vec::new() };
    response.with_error_message(None).with_topics(topics.collect()).with_nodes(nodes)
}

fn refused(error: ResponseError) -> PartitionData {
    PartitionData::default().with_error_code(error.code()).with_error_message(None)
}

/// Brokers follow the metadata by its version, and not by Raft's log, so they are not listed as observers.
fn describe(quorum: &Quorum) -> PartitionData {
    let leaders = quorum.answers.values().map(|(_, node)| node).filter(|node| node.leads);
    let Some(leader) = leaders.max_by_key(|node| node.term) else {
        return refused(ResponseError::NotLeaderOrFollower);
    };
    let mut described = PartitionData::default()
        .with_error_message(None)
        .with_leader_id(BrokerId(leader.id))
        .with_leader_epoch(leader.term.try_into().unwrap_or(i32::MAX))
        .with_high_watermark(leader.applied_entries as i64);
    for id in quorum.addresses().into_keys() {
        let node = quorum.answers.get(&id).map(|(_, node)| node);
        let end_offset = node.map_or(UNKNOWN_OFFSET, |node| node.logged_entries as i64);
        let state = ReplicaState::default().with_replica_id(BrokerId(id)).with_log_end_offset(end_offset);
        if node.is_none_or(|node| node.votes) {
            described.current_voters.push(state);
        } else {
            described.observers.push(state);
        }
    }
    described
}

fn nodes(quorum: &Quorum) -> Vec<Node> {
    let node = |(id, address): (i32, &str)| {
        let (host, port) = address.rsplit_once(':')?;
        let listener = Listener::default().with_name("INTERNAL".into()).with_port(port.parse().ok()?);
        let listener = listener.with_host(text(host.trim_start_matches('[').trim_end_matches(']')));
        Some(Node::default().with_node_id(BrokerId(id)).with_listeners(vec![listener]))
    };
    quorum.addresses().into_iter().filter_map(node).collect()
}
