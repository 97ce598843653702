//! What a request to create a topic comes to, once the cluster's defaults fill in what it leaves out.

use anabranch_api::internal::CreatedTopic;
use anabranch_api::v1::CreateTopicRequest;
use anabranch_api::{NodeId, TopicId};

use super::{Image, Partition, Partitions, Topic};
use crate::config;

impl Image {
    /// The number of partitions that `request` asks for. The controller checks it.
    pub fn requested_partition_count(&self, request: &CreateTopicRequest) -> i32 {
        if !request.placements.is_empty() {
            return request.placements.len() as i32;
        }
        if let Some((view, source)) = request.lanes.as_ref().zip(self.requested_source(request)) {
            return view.lanes_per_partition.saturating_mul(source.partitions.len() as i32);
        }
        request.partitions.unwrap_or_else(|| self.cluster_settings().num_partitions)
    }

    /// The replication factor that `request` asks for. A lane topic has its source's. The controller checks it.
    pub fn requested_replication_factor(&self, request: &CreateTopicRequest) -> i32 {
        if let Some(first) = request.placements.first() {
            return first.replicas.len() as i32;
        }
        if let Some(first) = self.requested_source(request).and_then(|source| source.partitions.first()) {
            return first.target_replicas().count() as i32;
        }
        request.replication_factor.unwrap_or_else(|| self.default_replication_factor())
    }

    /// Describes the topic of a request that the controller has accepted. Only the id needs the topic to exist.
    pub fn describe_created_topic(&self, request: &CreateTopicRequest) -> CreatedTopic {
        let created = self.topic(&request.name).filter(|_| !request.validate_only);
        let id = created.map_or(TopicId([0; 16]), |topic| topic.id);
        let replication_factor = self.requested_replication_factor(request);
        let configs = match self.requested_source(request) {
            Some(source) => self.describe_lane_configs(None, source, &request.configs),
            None => {
                // The default of `min.insync.replicas` depends on the number of replicas.
                let replicas = (0..replication_factor).map(NodeId).collect();
                let topic = Topic {
                    configs: request.configs.clone(),
                    partitions: Partitions::from_iter([Partition { replicas, ..Partition::default() }]),
                    ..Topic::new(id, &request.name)
                };
                self.describe_topic_configs(None, &topic)
            }
        };
        CreatedTopic {
            id: id.to_bytes(),
            partition_count: self.requested_partition_count(request),
            replication_factor,
            configs,
        }
    }

    /// The source topic, if `request` is for a lane topic.
    fn requested_source(&self, request: &CreateTopicRequest) -> Option<&Topic> {
        let name = match &request.lanes {
            Some(view) => &view.source,
            None => request.configs.get(config::LANES_OF)?.trim(),
        };
        self.topic(name).map(|source| &**source)
    }
}
