//! The admin calls on the cluster, its topics and their configs.

use std::time::Duration;

use anabranch_api::v1::admin_service_client::AdminServiceClient;
use anabranch_api::v1::{self, config_resource, offset_spec};
use anabranch_api::{Error, Result, message};
use anabranch_transport::sized;

use crate::routing::{missing_topic, unique_id};
use crate::{Client, ClusterDescription, ConfigEntry, Topic, TopicSummary};

/// Makes one admin call on any broker, with retries.
macro_rules! admin {
    ($client:expr, $method:ident, $request:expr) => {{
        let request = &$request;
        let call = |channel| async move {
            sized!(AdminServiceClient::new(channel)).$method($client.request(request.clone())).await
        };
        $client.call(call).await
    }};
}

/// A topic to create. What is not set takes the cluster's default.
#[derive(Clone, Debug)]
#[must_use]
pub struct NewTopic(v1::CreateTopicRequest);

impl NewTopic {
    /// A name is 1 to 249 of the characters a-z, A-Z, 0-9, `.`, `_` and `-`.
    pub fn new(name: impl Into<String>) -> Self {
        Self(message!(v1::CreateTopicRequest { name: name.into() }))
    }

    /// How many partitions it has.
    pub fn partitions(mut self, partitions: i32) -> Self {
        self.0.partitions = Some(partitions);
        self
    }

    /// How many brokers hold each partition.
    pub fn replication_factor(mut self, replicas: i32) -> Self {
        self.0.replication_factor = Some(replicas);
        self
    }

    /// Adds a partition on these brokers, with its preferred leader first. It takes the place of
    /// [`partitions`](Self::partitions) and [`replication_factor`](Self::replication_factor).
    pub fn partition_on(mut self, brokers: &[i32]) -> Self {
        self.0.placements.push(message!(v1::Placement { replicas: brokers.to_vec() }));
        self
    }

    /// Makes it a lane topic: a read-only view that shows each partition of `source` as 1 to 256 partitions, with
    /// every key in one of them. It takes none of the other settings.
    pub fn lanes_of(mut self, source: impl Into<String>, lanes_per_partition: i32) -> Self {
        self.0.lanes = Some(message!(v1::LaneView { source: source.into(), lanes_per_partition }));
        self
    }

    /// Sets a topic config, such as `retention.ms`.
    pub fn config(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.configs.insert(name.into(), value.into());
        self
    }
}

/// What a set of configs belongs to.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ConfigScope {
    /// One topic's configs.
    Topic(String),
    /// The cluster's settings, which include the defaults for topics.
    Cluster,
    /// One group's configs. The group need not exist.
    Group(String),
    /// One broker's own values for cluster settings.
    Broker(i32),
}

impl From<ConfigScope> for v1::ConfigResource {
    fn from(scope: ConfigScope) -> Self {
        let resource = match scope {
            ConfigScope::Topic(name) => config_resource::Resource::Topic(name),
            ConfigScope::Cluster => config_resource::Resource::Cluster(Default::default()),
            ConfigScope::Group(name) => config_resource::Resource::Group(name),
            ConfigScope::Broker(id) => config_resource::Resource::Broker(id),
        };
        message!(v1::ConfigResource { resource: Some(resource) })
    }
}

/// Changes to configs, which are made all together or not at all.
#[derive(Clone, Debug)]
#[must_use]
pub struct ConfigChange(v1::AlterConfigsRequest);

impl ConfigChange {
    /// No changes yet.
    pub fn new(scope: ConfigScope) -> Self {
        Self(message!(v1::AlterConfigsRequest { resource: Some(scope.into()) }))
    }

    /// Gives a config a value.
    pub fn set(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.set.insert(name.into(), value.into());
        self
    }

    /// Puts a config back to its default.
    pub fn unset(mut self, name: impl Into<String>) -> Self {
        self.0.unset.push(name.into());
        self
    }
}

/// A place in a partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum OffsetSpec {
    /// The first offset still stored.
    Earliest,
    /// Where readers of committed records stop: at the oldest undecided transaction, or else at the end.
    Stable,
    /// One past the last record that consumers can see.
    Latest,
    /// The first record whose timestamp is at or after this, in milliseconds since 1970.
    Timestamp(i64),
}

impl From<OffsetSpec> for v1::OffsetSpec {
    fn from(spec: OffsetSpec) -> Self {
        let spec = match spec {
            OffsetSpec::Earliest => offset_spec::Spec::Earliest(Default::default()),
            OffsetSpec::Latest => offset_spec::Spec::Latest(Default::default()),
            OffsetSpec::Stable => offset_spec::Spec::Stable(Default::default()),
            OffsetSpec::Timestamp(ms) => offset_spec::Spec::TimestampMs(ms),
        };
        message!(v1::OffsetSpec { spec: Some(spec) })
    }
}

/// One partition's answer to [`Client::list_offsets`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FoundOffset {
    /// The partition.
    pub partition: i32,
    /// `None` when no record is as late as the time asked for.
    pub offset: Option<i64>,
    /// The record's timestamp, in a lookup by time.
    pub timestamp_ms: Option<i64>,
    /// What the partition takes on its leader's disk. A lane gives its source partition's.
    pub size_bytes: Option<i64>,
    /// What its own objects take in the cluster's bucket, if there is one.
    pub remote_bytes: Option<i64>,
}

impl Client {
    /// The cluster's id and its live brokers.
    pub async fn describe_cluster(&self) -> Result<ClusterDescription> {
        let cluster: ClusterDescription =
            admin!(self, describe_cluster, message!(v1::DescribeClusterRequest {}))?;
        self.learn(&cluster.brokers);
        Ok(cluster)
    }

    /// Creates a topic, which can be used as soon as this returns.
    /// It fails with [`TopicExists`](crate::ErrorCode::TopicExists) if there is one of that name.
    pub async fn create_topic(&self, NewTopic(mut request): NewTopic) -> Result<Topic> {
        request.request_id = unique_id();
        let created = admin!(self, create_topic, request)?;
        created.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        created.topic.ok_or_else(missing_topic)
    }

    /// Every topic in order of name. The cluster's own are left out.
    pub async fn list_topics(&self) -> Result<Vec<TopicSummary>> {
        self.list(false).await
    }

    /// Every topic in order of name, the cluster's own included.
    pub async fn list_all_topics(&self) -> Result<Vec<TopicSummary>> {
        self.list(true).await
    }

    async fn list(&self, include_internal: bool) -> Result<Vec<TopicSummary>> {
        let mut topics = Vec::new();
        let mut page_token = String::new();
        loop {
            let page =
                admin!(self, list_topics, message!(v1::ListTopicsRequest { include_internal, page_token }))?;
            topics.extend(page.topics);
            page_token = page.next_page_token;
            if page_token.is_empty() {
                return Ok(topics);
            }
        }
    }

    /// A topic's partitions with their leaders and replicas, and the configs set on it.
    pub async fn describe_topic(&self, name: &str) -> Result<Topic> {
        self.retrying(|time_limit| self.describe_once(name, false, time_limit))
            .await?
            .topic
            .ok_or_else(missing_topic)
    }

    /// Deletes a topic with its records and committed offsets. Its lane topics must be deleted first.
    pub async fn delete_topic(&self, name: &str) -> Result<()> {
        let request = message!(v1::DeleteTopicRequest { name: name.to_owned(), request_id: unique_id() });
        admin!(self, delete_topic, request).map(drop)
    }

    /// Raises a topic's partition count to `total_partitions`. Keys then map to other partitions than before.
    pub async fn add_partitions(&self, topic: &str, total_partitions: i32) -> Result<()> {
        let topic = topic.to_owned();
        let request_id = unique_id();
        admin!(
            self,
            add_partitions,
            message!(v1::AddPartitionsRequest { topic, total_partitions, request_id })
        )
        .map(drop)
    }

    /// Every config in the scope, defaults too, in order of name.
    pub async fn describe_configs(&self, scope: ConfigScope) -> Result<Vec<ConfigEntry>> {
        let request = message!(v1::DescribeConfigsRequest { resource: Some(scope.into()) });
        Ok(admin!(self, describe_configs, request)?.entries)
    }

    /// Changes configs. Every live broker shows the change when this returns.
    pub async fn alter_configs(&self, ConfigChange(mut request): ConfigChange) -> Result<()> {
        request.request_id = unique_id();
        admin!(self, alter_configs, request).map(drop)
    }

    /// Finds an offset in each of `partitions`, or in all of the topic's if that is empty.
    pub async fn list_offsets(
        &self,
        topic: &str,
        partitions: &[i32],
        spec: OffsetSpec,
    ) -> Result<Vec<FoundOffset>> {
        self.retrying(|time_limit| async move {
            self.list_offsets_once(topic, partitions, spec, time_limit).await?.into_iter().collect()
        })
        .await
    }

    /// One try at [`list_offsets`](Self::list_offsets), with each partition's outcome apart.
    #[doc(hidden)]
    pub async fn list_offsets_once(
        &self,
        topic: &str,
        partitions: &[i32],
        spec: OffsetSpec,
        time_limit: Duration,
    ) -> Result<Vec<Result<FoundOffset>>> {
        let topic = topic.to_owned();
        let partitions = partitions.to_vec();
        let request =
            self.request(message!(v1::ListOffsetsRequest { topic, partitions, spec: Some(spec.into()) }));
        let call = async |channel| sized!(AdminServiceClient::new(channel)).list_offsets(request).await;
        let found = |found: v1::PartitionOffset| match found.error {
            Some(error) => Err(Error::from(error)),
            None => Ok(FoundOffset {
                partition: found.partition,
                offset: found.offset,
                timestamp_ms: found.timestamp_ms,
                size_bytes: found.size_bytes,
                remote_bytes: found.remote_bytes,
            }),
        };
        Ok(self.call_once(time_limit, call).await?.offsets.into_iter().map(found).collect())
    }

    /// Deletes a partition's records below `before_offset`, and returns the offset at which it now starts.
    pub async fn delete_records(&self, topic: &str, partition: i32, before_offset: i64) -> Result<i64> {
        let topic = topic.to_owned();
        let before_offset = Some(before_offset);
        let request = message!(v1::DeleteRecordsRequest { topic, partition, before_offset });
        Ok(admin!(self, delete_records, request)?.log_start_offset)
    }
}
