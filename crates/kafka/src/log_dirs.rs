//! A broker's log directories, of which it has one.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::alter_replica_log_dirs_response::{
    AlterReplicaLogDirPartitionResult, AlterReplicaLogDirTopicResult,
};
use kafka_protocol::messages::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use kafka_protocol::messages::{
    AlterReplicaLogDirsRequest, AlterReplicaLogDirsResponse, DescribeLogDirsRequest, DescribeLogDirsResponse,
    TopicName,
};

use crate::apis::{Api, api};
use crate::call::{Call, text};
use crate::errors::code;
use crate::shape::I32;
use crate::shape::Shape::{self, List, Rows, Text};

const PARTITIONS: Shape = Rows(&[Text, List(&I32)]);

pub(crate) const APIS: &[Api] = &[
    api!(DescribeLogDirs, DescribeLogDirsRequest, 1..=4, &[PARTITIONS], describe_log_dirs),
    api!(
        AlterReplicaLogDirs,
        AlterReplicaLogDirsRequest,
        1..=2,
        &[Rows(&[Text, PARTITIONS])],
        alter_log_dirs
    ),
];

async fn describe_log_dirs(call: &Call, request: DescribeLogDirsRequest) -> DescribeLogDirsResponse {
    let usage = match call.gateway.disk_usage(&call.caller).await {
        Ok(usage) => usage,
        Err(error) => return DescribeLogDirsResponse::default().with_error_code(code(&error)),
    };
    let asked: Option<HashSet<(&str, i32)>> = request.topics.as_ref().map(|topics| {
        topics
            .iter()
            .flat_map(|topic| topic.partitions.iter().map(|index| (topic.topic.as_str(), *index)))
            .collect()
    });
    let image = call.image();
    let mut topics: BTreeMap<&str, Vec<_>> = BTreeMap::new();
    for (id, size) in usage.partitions {
        let Some(topic) = image.topics.get(&id.topic) else { continue };
        if asked.as_ref().is_none_or(|asked| asked.contains(&(topic.name.as_str(), id.index))) {
            let partition = DescribeLogDirsPartition::default().with_partition_index(id.index);
            topics.entry(&topic.name).or_default().push(partition.with_partition_size(size as i64));
        }
    }
    let topics = topics.into_iter().map(|(name, partitions)| {
        DescribeLogDirsTopic::default().with_name(TopicName(text(name))).with_partitions(partitions)
    });
    let bytes = |bytes: Option<u64>| bytes.map_or(-1, |bytes| bytes.try_into().unwrap_or(i64::MAX));
    let result = DescribeLogDirsResult::default()
        .with_log_dir(text(&usage.dir.to_string_lossy()))
        .with_topics(topics.collect())
        .with_total_bytes(bytes(usage.total_bytes))
        .with_usable_bytes(bytes(usage.available_bytes));
    DescribeLogDirsResponse::default().with_results(vec![result])
}

/// A replica that this broker has can be moved to the directory that it is in, and to no other.
async fn alter_log_dirs(call: &Call, request: AlterReplicaLogDirsRequest) -> AlterReplicaLogDirsResponse {
    let log_dir = call.gateway.log_dir(&call.caller);
    let image = call.image();
    let outcome = |path: &str, topic: &str, index| {
        let partition =
            image.topic(topic).and_then(|topic| topic.partitions.get(usize::try_from(index).ok()?));
        let is_here =
            partition.is_some_and(|partition| partition.replicas.contains(&call.gateway.broker_id()));
        match &log_dir {
            Err(error) => code(error),
            Ok(log_dir) if log_dir != Path::new(path) => ResponseError::LogDirNotFound.code(),
            Ok(_) if !is_here => ResponseError::ReplicaNotAvailable.code(),
            Ok(_) => 0,
        }
    };
    let mut topics: BTreeMap<TopicName, Vec<_>> = BTreeMap::new();
    for dir in request.dirs {
        for topic in dir.topics {
            let results = topic.partitions.iter().map(|&index| {
                let result = AlterReplicaLogDirPartitionResult::default().with_partition_index(index);
                result.with_error_code(outcome(&dir.path, &topic.name, index))
            });
            topics.entry(topic.name.clone()).or_default().extend(results);
        }
    }
    let results = topics.into_iter().map(|(name, partitions)| {
        AlterReplicaLogDirTopicResult::default().with_topic_name(name).with_partitions(partitions)
    });
    AlterReplicaLogDirsResponse::default().with_results(results.collect())
}
