//! `anabranch topics`, after `kafka-topics.sh`.

use std::collections::BTreeMap;

use std::time::Duration;

use anabranch_client::{
    AclOperation, Client, ConfigEntry, ConfigScope, ConfigSource, ErrorCode, LaneView, NewTopic, Partition,
    Topic, TopicId, TopicSummary,
};
use anabranch_cluster::config::{REMOTE_STORAGE_ENABLE, REMOTE_STORAGE_URL};
use anabranch_tasks::keys::has_keyed_records;
use clap::ArgGroup;
use serde_json::{Value, json};

use super::connection::Common;
use super::failure::{Failures, Result, fail};
use super::output::{joined, note, printable};
use super::pattern::Pattern;
use super::properties::{Pair, pair};
use super::topic_storage::Storage;

const KEY_SAMPLE_TIME_LIMIT: Duration = Duration::from_secs(3);

#[derive(Debug, clap::Args)]
#[command(group(ArgGroup::new("action").required(true)))]
#[command(group(ArgGroup::new("filter").multiple(true).conflicts_with_all(["create", "list", "alter", "delete", "delete_records"])))]
pub(crate) struct Topics {
    /// Create a topic
    #[arg(long, group = "action", requires = "topic")]
    create: bool,
    /// List topics by name
    #[arg(long, group = "action")]
    list: bool,
    /// Show topics with their partitions, leaders and replicas
    #[arg(long, group = "action")]
    describe: bool,
    /// Raise the partition count
    #[arg(long, group = "action", requires_all = ["topic", "partitions"])]
    alter: bool,
    /// Delete topics with their records
    #[arg(long, group = "action", requires = "topic")]
    delete: bool,
    /// Delete the oldest records of one partition
    #[arg(long, group = "action", requires_all = ["topic", "partition", "before_offset"])]
    delete_records: bool,

    /// The topic; a regular expression, except with --create and --delete-records
    #[arg(long)]
    topic: Option<String>,
    /// The partition count, for --create and --alter
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    #[arg(conflicts_with_all = ["list", "describe", "delete", "delete_records"])]
    partitions: Option<i32>,
    /// How many brokers hold each partition, for --create
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    #[arg(conflicts_with_all = ["list", "describe", "alter", "delete", "delete_records"])]
    replication_factor: Option<i32>,
    /// Each partition's brokers, for --create, as in 1:2,2:3 for two partitions
    #[arg(long, value_name = "ID:ID,...", value_delimiter = ',', value_parser = brokers)]
    #[arg(conflicts_with_all = ["list", "describe", "alter", "delete", "delete_records", "partitions", "replication_factor"])]
    replica_assignment: Vec<Brokers>,
    /// A topic config, for --create; may repeat. `anabranch configs` changes it later
    #[arg(long, value_name = "NAME=VALUE", value_parser = pair)]
    #[arg(conflicts_with_all = ["list", "describe", "alter", "delete", "delete_records"])]
    config: Vec<Pair>,
    /// With --create, make it a read-only view of this topic, with more partitions and every key in order
    #[arg(long, value_name = "SOURCE", requires = "lanes")]
    #[arg(conflicts_with_all = ["list", "describe", "alter", "delete", "delete_records", "partitions"])]
    lanes_of: Option<String>,
    /// How many partitions the view has for each of the source's, up to 256
    #[arg(long, value_name = "N", requires = "lanes_of", allow_negative_numbers = true)]
    lanes: Option<i32>,
    /// With --create, succeed if the topic exists
    #[arg(long, conflicts_with_all = ["list", "describe", "alter", "delete", "delete_records"])]
    if_not_exists: bool,
    /// With --describe, --alter or --delete, succeed if no topic matches
    #[arg(long, conflicts_with_all = ["create", "list", "delete_records"])]
    if_exists: bool,
    /// Leave out the cluster's own topics
    #[arg(long, conflicts_with_all = ["create", "delete_records"])]
    exclude_internal: bool,
    /// The partition, for --delete-records
    #[arg(long, value_name = "N", conflicts_with_all = ["create", "list", "describe", "alter", "delete"])]
    partition: Option<i32>,
    /// Delete the records below this offset; -1 for all
    #[arg(long, value_name = "OFFSET", allow_negative_numbers = true)]
    #[arg(conflicts_with_all = ["create", "list", "describe", "alter", "delete"])]
    before_offset: Option<i64>,

    /// Describe only partitions that have no leader
    #[arg(long, group = "filter")]
    unavailable_partitions: bool,
    /// Describe only partitions with a replica out of sync
    #[arg(long, group = "filter")]
    under_replicated_partitions: bool,
    /// Describe only partitions with fewer in-sync replicas than min.insync.replicas
    #[arg(long, group = "filter")]
    under_min_isr_partitions: bool,
    /// Describe only partitions with exactly min.insync.replicas in-sync replicas
    #[arg(long, group = "filter")]
    at_min_isr_partitions: bool,
    /// Describe only topics with a config that is not the default, without their partitions
    #[arg(long, group = "filter", conflicts_with_all = [
        "unavailable_partitions", "under_replicated_partitions", "under_min_isr_partitions", "at_min_isr_partitions",
    ])]
    topics_with_overrides: bool,

    #[command(flatten)]
    common: Common,
}

/// One partition's brokers.
#[derive(Clone, Debug)]
struct Brokers(Vec<i32>);

fn brokers(text: &str) -> Result<Brokers, &'static str> {
    let ids = text.split(':').map(|id| id.trim().parse()).collect::<Result<_, _>>();
    ids.map(Brokers).map_err(|_| "expected broker ids with colons between them")
}

/// As in Kafka, the replicas that a move is bringing do not count.
fn replication_factor(partition: &Partition) -> usize {
    partition.replicas.len().saturating_sub(partition.adding_replicas.len())
}

fn lanes_json(view: &LaneView) -> Value {
    json!({ "source": view.source, "lanes_per_partition": view.lanes_per_partition })
}

impl Topics {
    pub(super) async fn run(self) -> Result<()> {
        let client = self.common.connect_admin().await?;
        let name = self.topic.as_deref().unwrap_or_default();
        if self.create {
            self.create(&client, name).await
        } else if let Some((partition, offset)) = self.partition.zip(self.before_offset) {
            let start = client.delete_records(name, partition, offset).await?;
            self.common.output.print(
                format!("partition: {name}-{partition}\tlow_watermark: {start}\n"),
                json!({ "topic": name, "partition": partition, "log_start_offset": start }),
            )
        } else {
            let topics = self.matching(&client).await?;
            if self.list {
                self.list(&topics)
            } else if self.describe {
                self.describe(&client, &topics).await
            } else {
                self.change(&client, &topics).await
            }
        }
    }

    async fn create(&self, client: &Client, name: &str) -> Result<()> {
        let mut topic = NewTopic::new(name);
        if let Some(partitions) = self.partitions {
            topic = topic.partitions(partitions);
        }
        if let Some(replicas) = self.replication_factor {
            topic = topic.replication_factor(replicas);
        }
        if let Some((source, lanes)) = self.lanes_of.as_ref().zip(self.lanes) {
            topic = topic.lanes_of(source, lanes);
        }
        for Brokers(ids) in &self.replica_assignment {
            topic = topic.partition_on(ids);
        }
        for (name, value) in &self.config {
            topic = topic.config(name, value.trim());
        }
        let created = match client.create_topic(topic).await {
            Err(error) if self.if_not_exists && error.code() == ErrorCode::TopicExists => false,
            outcome => outcome.map(|_| true)?,
        };
        let text = if created { format!("Created topic {name}.\n") } else { String::new() };
        self.common.output.print(text, json!({ "topic": name, "created": created }))
    }

    async fn matching(&self, client: &Client) -> Result<Vec<TopicSummary>> {
        let mut topics = client.list_all_topics().await?;
        topics.retain(|topic| !(topic.internal && self.exclude_internal));
        if let Some(text) = &self.topic {
            let pattern = Pattern::new(text)?;
            topics.retain(|topic| pattern.matches(&topic.name));
            if topics.is_empty() && !self.list && !self.if_exists {
                return fail(format!("topic '{text}' does not exist"));
            }
        }
        Ok(topics)
    }

    fn list(&self, topics: &[TopicSummary]) -> Result<()> {
        let text = joined(topics.iter().map(|topic| printable(&topic.name) + "\n"), "");
        let json = topics
            .iter()
            .map(|topic| json!({ "topic": topic.name, "internal": topic.internal, "partition_count": topic.partitions, "lanes": topic.lanes.as_ref().map(lanes_json) }));
        self.common.output.print(text, json.collect::<Value>())
    }

    /// Grows or deletes each topic. Like Kafka's tool, it prints no text.
    async fn change(&self, client: &Client, topics: &[TopicSummary]) -> Result<()> {
        let mut changed = Vec::new();
        let mut failures = Failures::default();
        // A source can go only after its lane topics, and one that grows takes them along.
        let is_matched = |source: &String| topics.binary_search_by(|topic| topic.name.cmp(source)).is_ok();
        let (mut lanes, sources): (Vec<_>, Vec<_>) = topics.iter().partition(|topic| topic.lanes.is_some());
        lanes.retain(|topic| self.delete || !topic.lanes.iter().any(|view| is_matched(&view.source)));
        for TopicSummary { name, .. } in lanes.into_iter().chain(sources) {
            let outcome = match self.partitions {
                Some(total) => client.add_partitions(name, total).await,
                None => client.delete_topic(name).await,
            };
            match outcome {
                Ok(()) => changed.push(name),
                Err(error) if self.if_exists && error.code() == ErrorCode::UnknownTopic => {}
                Err(error) if error.is_retriable() => return Err(error.into()),
                Err(error) => failures.add(error),
            }
        }
        for name in changed.iter().filter(|_| self.alter) {
            self.note_moved_keys(client, name).await;
        }
        let printed =
            self.common.output.print("", json!({ if self.alter { "altered" } else { "deleted" }: changed }));
        failures.finish().and(printed)
    }

    async fn note_moved_keys(&self, client: &Client, topic: &str) {
        // Whoever may alter a topic need not be allowed to read it, and the change is made already.
        let is_keyed = tokio::time::timeout(KEY_SAMPLE_TIME_LIMIT, has_keyed_records(client, topic)).await;
        if matches!(is_keyed, Ok(Ok(true))) {
            note(format_args!(
                "note: keys of {topic} now go to other partitions, so a key's new records may be read before its old ones."
            ));
            note("Lanes give a group more readers without that:");
            note(format_args!(
                "  {} --alter --group GROUP --add-config lanes=auto",
                self.common.command_line("configs")
            ));
        }
    }

    async fn describe(&self, client: &Client, topics: &[TopicSummary]) -> Result<()> {
        let mut text = String::new();
        let mut json = Vec::new();
        // Whoever may describe topics need not be allowed to describe the cluster.
        // Trying all the same would leave a denial in the audit trail. A broker of the first release cannot be asked.
        let may =
            async |operation| client.check_rights(operation, Vec::new(), false).await != Ok(vec![false]);
        let settings = if may(AclOperation::DescribeConfigs).await {
            client.describe_configs(ConfigScope::Cluster).await.unwrap_or_default()
        } else {
            Vec::new()
        };
        let has_bucket =
            settings.iter().any(|config| config.name == REMOTE_STORAGE_URL && !config.value.is_empty());
        let status = if has_bucket && may(AclOperation::Describe).await {
            client.cluster_status().await.ok()
        } else {
            None
        };
        let backup_age_ms = status.and_then(|status| status.bucket?.backup_age_ms);
        for TopicSummary { name, .. } in topics {
            let scope = ConfigScope::Topic(name.clone());
            match tokio::try_join!(client.describe_topic(name), client.describe_configs(scope)) {
                Ok((topic, configs)) => {
                    let is_tiered =
                        configs.iter().any(|one| one.name == REMOTE_STORAGE_ENABLE && one.value == "true");
                    let is_shown =
                        (has_bucket || is_tiered) && topic.lanes.is_none() && !self.filters_partitions();
                    let storage =
                        if is_shown { Storage::of(client, name, backup_age_ms).await } else { None };
                    json.extend(self.describe_one(&topic, &configs, storage, &mut text)?);
                }
                // It was deleted after it was listed.
                Err(error) if error.code() == ErrorCode::UnknownTopic => {}
                Err(error) => return Err(error.into()),
            }
        }
        self.common.output.print(text, json)
    }

    /// Adds a topic to `text` and returns its JSON, unless the filters leave it out.
    fn describe_one(
        &self,
        topic: &Topic,
        configs: &[ConfigEntry],
        storage: Option<Storage>,
        text: &mut String,
    ) -> Result<Option<Value>> {
        let overrides = configs.iter().filter(|config| config.source() != ConfigSource::Default);
        let overrides: BTreeMap<_, _> = overrides.map(|config| (&config.name, &config.value)).collect();
        let min_in_sync = configs.iter().find(|config| config.name == "min.insync.replicas");
        let min_in_sync = min_in_sync.and_then(|config| config.value.trim().parse().ok()).unwrap_or(1);
        let partitions: Vec<_> =
            topic.partitions.iter().filter(|partition| self.shows(partition, min_in_sync)).collect();
        if if self.topics_with_overrides { overrides.is_empty() } else { partitions.is_empty() } {
            return Ok(None);
        }

        let name = printable(&topic.name);
        let id = TopicId::try_from(&topic.id)?;
        let count = topic.partitions.len();
        let replicas = topic.partitions.first().map_or(0, replication_factor);
        if !self.filters_partitions() {
            let configs =
                printable(&joined(overrides.iter().map(|(name, value)| format!("{name}={value}")), ","));
            let storage = storage.map(|storage| storage.to_string()).unwrap_or_default();
            *text += &format!(
                "Topic: {name}\tTopicId: {id}\tPartitionCount: {count}\tReplicationFactor: {replicas}\tConfigs: {configs}{storage}\n"
            );
        }
        for partition in &partitions {
            let moving = match (&partition.adding_replicas[..], &partition.removing_replicas[..]) {
                ([], []) => String::new(),
                (adding, removing) => format!(
                    "\tAdding Replicas: {}\tRemoving Replicas: {}",
                    joined(adding, ","),
                    joined(removing, ",")
                ),
            };
            *text += &format!(
                "\tTopic: {name}\tPartition: {}\tLeader: {}\tReplicas: {}\tIsr: {}{moving}\tElr: {}\tLastKnownElr: {}\n",
                partition.index,
                partition.leader.map_or("none".to_owned(), |leader| leader.to_string()),
                joined(&partition.replicas, ","),
                joined(&partition.in_sync_replicas, ","),
                joined(&partition.eligible_replicas, ","),
                joined(&partition.doubtful_replicas, ","),
            );
        }
        let partitions = partitions.iter().map(|partition| {
            json!({
                "partition": partition.index,
                "leader": partition.leader,
                "leader_epoch": partition.leader_epoch,
                "replicas": partition.replicas,
                "in_sync_replicas": partition.in_sync_replicas,
                "eligible_replicas": partition.eligible_replicas,
                "doubtful_replicas": partition.doubtful_replicas,
                "adding_replicas": partition.adding_replicas,
                "removing_replicas": partition.removing_replicas,
            })
        });
        let mut json = json!({
            "topic": topic.name,
            "topic_id": id.to_string(),
            "internal": topic.internal,
            "partition_count": count,
            "replication_factor": replicas,
            "lanes": topic.lanes.as_ref().map(lanes_json),
            "configs": overrides,
            "partitions": partitions.collect::<Value>(),
        });
        if let Some(storage) = storage {
            json["storage"] = storage.to_json();
        }
        Ok(Some(json))
    }

    fn filters_partitions(&self) -> bool {
        self.unavailable_partitions
            || self.under_replicated_partitions
            || self.under_min_isr_partitions
            || self.at_min_isr_partitions
    }

    fn shows(&self, partition: &Partition, min_in_sync: usize) -> bool {
        let in_sync = partition.in_sync_replicas.len();
        let leaderless = partition.leader.is_none();
        !(self.filters_partitions() || self.topics_with_overrides)
            || (self.unavailable_partitions && leaderless)
            || (self.under_replicated_partitions && in_sync < replication_factor(partition))
            || (self.under_min_isr_partitions && (leaderless || in_sync < min_in_sync))
            || (self.at_min_isr_partitions && in_sync == min_in_sync)
    }
}
