//! Topic configs and cluster settings: checking them, describing them, and their typed values.

mod table;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::str::FromStr;

use anabranch_api::v1::{ConfigEntry, ConfigSource, ConfigSynonym};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_record::MAX_BATCH_BYTES;

use self::table::{DEFINITIONS, Definition};
pub use self::table::{MAX_PARTITIONS_PER_TOPIC, ValueType};
use crate::image::Topic;

/// The config that names a lane topic's source.
pub const LANES_OF: &str = "lanes.of";
const MIN_INSYNC: &str = "min.insync.replicas";

type Values = BTreeMap<String, String>;

/// Checks that a topic has a config of this name and, if one is given, that it takes this value.
pub fn check_topic_config(name: &str, value: Option<&str>) -> Result<()> {
    if name == LANES_OF {
        let message = format!("{LANES_OF} is given only when a topic is created; create a new lane topic");
        return Err(Error::new(ErrorCode::InvalidConfig, message));
    }
    check("topic config", name, value, |definition| definition.topic_name)
}

/// Checks that the cluster has a setting of this name and, if one is given, that it takes this value.
pub fn check_cluster_setting(name: &str, value: Option<&str>) -> Result<()> {
    check("cluster setting", name, value, |definition| Some(definition.cluster_name))
}

fn check(
    what: &str,
    name: &str,
    value: Option<&str>,
    name_of: fn(&Definition) -> Option<&str>,
) -> Result<()> {
    let invalid = |message| Error::new(ErrorCode::InvalidConfig, message);
    let Some(definition) = DEFINITIONS.iter().find(|definition| name_of(definition) == Some(name)) else {
        let known: Vec<_> = DEFINITIONS.iter().filter_map(name_of).collect();
        return Err(invalid(format!("{name:?} is not a supported {what}; these are: {}", known.join(", "))));
    };
    match value {
        Some(value) if !definition.kind.accepts(value) => {
            let note = definition.note.map(|note| format!(": {note}")).unwrap_or_default();
            Err(invalid(format!("{name} must be {}, not {value:?}{note}", definition.kind)))
        }
        _ => Ok(()),
    }
}

/// The type of a topic config or cluster setting.
pub fn value_type(name: &str) -> Option<ValueType> {
    if name == LANES_OF {
        return Some(ValueType::String);
    }
    let named =
        |definition: &&Definition| definition.topic_name == Some(name) || definition.cluster_name == name;
    DEFINITIONS.iter().find(named).map(|definition| definition.kind.value_type())
}

/// Every config of a topic, or with no topic every cluster setting, in order of name.
pub fn describe(topic: Option<&Topic>, settings: &Values) -> Vec<ConfigEntry> {
    let empty = Values::new();
    let layers =
        topic.map_or(Layers { topic: &empty, cluster: settings }, |topic| Layers::of(topic, settings));
    let entry = |definition: &'static Definition| {
        let name = if topic.is_some() { definition.topic_name? } else { definition.cluster_name };
        let mut synonyms: Vec<_> = (layers.values(definition))
            .map(|(name, value, source)| ConfigSynonym {
                name: name.into(),
                value: value.into(),
                source: source.into(),
            })
            .collect();
        if let Some(first) = topic.and_then(|topic| topic.partitions.first()).filter(|_| name == MIN_INSYNC) {
            synonyms.last_mut()?.value = first.min_in_sync(None).to_string();
        }
        Some(ConfigEntry {
            name: name.into(),
            value: synonyms[0].value.clone(),
            source: synonyms[0].source,
            synonyms,
        })
    };
    let mut entries: Vec<_> = DEFINITIONS.iter().filter_map(entry).collect();
    entries.sort_by(|a, b| a.name.cmp(&b.name));
    entries
}

/// Every config of a lane topic. It has its source's, as defaults that it cannot override.
pub fn describe_lanes(source: &Topic, settings: &Values) -> Vec<ConfigEntry> {
    let mut entries = describe(Some(source), settings);
    for entry in entries.iter_mut().filter(|entry| entry.source() == ConfigSource::Topic) {
        entry.set_source(ConfigSource::Default);
        entry.synonyms.truncate(1);
        entry.synonyms[0].set_source(ConfigSource::Default);
    }
    let name = LANES_OF.to_owned();
    let value = source.name.clone();
    let source = ConfigSource::Topic.into();
    let synonyms = vec![ConfigSynonym { name: name.clone(), value: value.clone(), source }];
    let place = entries.partition_point(|entry| entry.name < name);
    entries.insert(place, ConfigEntry { name, value, source, synonyms });
    entries
}

/// The places that may give a config its value.
struct Layers<'a> {
    topic: &'a Values,
    cluster: &'a Values,
}

impl<'a> Layers<'a> {
    /// The cluster's settings never reach an internal topic.
    fn of(topic: &'a Topic, settings: &'a Values) -> Self {
        static NONE: Values = Values::new();
        Self { topic: &topic.configs, cluster: if topic.internal { &NONE } else { settings } }
    }

    /// Name, value and source of each, the one in force first. The default is always there.
    fn values(
        &self,
        definition: &'static Definition,
    ) -> impl Iterator<Item = (&'static str, &'a str, ConfigSource)> {
        let find = |values: &'a Values, name, source| Some((name, &**values.get(name)?, source));
        (definition.topic_name.and_then(|name| find(self.topic, name, ConfigSource::Topic)).into_iter())
            .chain(find(self.cluster, definition.cluster_name, ConfigSource::Cluster))
            .chain([(definition.cluster_name, definition.default, ConfigSource::Default)])
    }

    fn get<T: FromStr>(&self, name: &str) -> T {
        let named =
            |definition: &&Definition| definition.topic_name.unwrap_or(definition.cluster_name) == name;
        let definition = DEFINITIONS.iter().find(named).expect("the config is in the table");
        let parsed =
            self.values(definition).find_map(|(_, value, _)| value.trim().to_lowercase().parse().ok());
        parsed.expect("the default has the config's type")
    }

    /// For a config with the same name at both levels.
    fn is_set(&self, name: &str) -> bool {
        self.topic.contains_key(name) || self.cluster.contains_key(name)
    }

    /// A number for which -1 stands for none.
    fn get_optional<T: TryFrom<i64>>(&self, name: &str) -> Option<T> {
        Some(self.get::<i64>(name)).filter(|value| *value >= 0).and_then(|value| value.try_into().ok())
    }
}

/// The configs in force on one topic.
#[derive(Clone, Debug, PartialEq)]
pub struct TopicConfig {
    pub delete: bool,
    pub compact: bool,
    pub retention_ms: Option<i64>,
    pub retention_bytes: Option<u64>,
    pub segment_bytes: u64,
    pub segment_ms: i64,
    pub delete_retention_ms: i64,
    pub min_compaction_lag_ms: i64,
    pub max_compaction_lag_ms: i64,
    pub min_cleanable_dirty_ratio: f64,
    pub max_batch_bytes: usize,
    pub max_expanded_record_bytes: usize,
    pub log_append_time: bool,
    pub timestamp_before_max_ms: i64,
    pub timestamp_after_max_ms: i64,
    /// Absent unless it was set: see [`Partition::min_in_sync`](crate::image::Partition::min_in_sync).
    pub min_insync_replicas: Option<usize>,
    pub write_caching: bool,
    /// Even a write with `acks=1` is answered only once it is synced.
    pub syncs_every_ack: bool,
}

impl TopicConfig {
    /// The timestamps that a record may carry at `now_ms`.
    pub fn timestamp_range(&self, now_ms: i64) -> RangeInclusive<i64> {
        if self.log_append_time {
            return i64::MIN..=i64::MAX;
        }
        now_ms.saturating_sub(self.timestamp_before_max_ms)
            ..=now_ms.saturating_add(self.timestamp_after_max_ms)
    }

    pub(crate) fn resolve(topic: &Topic, settings: &Values) -> Self {
        let layers = Layers::of(topic, settings);
        let policy: String = layers.get("cleanup.policy");
        // Syncing every write meets any limit on what may be unsynced.
        let [flushes_by_count, flushes_by_time] =
            ["flush.messages", "flush.ms"].map(|name| layers.get::<i64>(name) < i64::MAX);
        let config = Self {
            delete: policy.contains("delete"),
            compact: policy.contains("compact"),
            retention_ms: layers.get_optional("retention.ms"),
            retention_bytes: layers.get_optional("retention.bytes"),
            segment_bytes: layers.get("segment.bytes"),
            segment_ms: layers.get("segment.ms"),
            delete_retention_ms: layers.get("delete.retention.ms"),
            min_compaction_lag_ms: layers.get("min.compaction.lag.ms"),
            max_compaction_lag_ms: layers.get("max.compaction.lag.ms"),
            min_cleanable_dirty_ratio: layers.get("min.cleanable.dirty.ratio"),
            max_batch_bytes: layers.get("max.message.bytes"),
            max_expanded_record_bytes: layers.get("max.decompressed.message.bytes"),
            log_append_time: layers.get::<String>("message.timestamp.type") == "logappendtime",
            timestamp_before_max_ms: layers.get("message.timestamp.before.max.ms"),
            timestamp_after_max_ms: layers.get("message.timestamp.after.max.ms"),
            min_insync_replicas: layers.is_set(MIN_INSYNC).then(|| layers.get(MIN_INSYNC)),
            write_caching: layers.get::<bool>("write.caching") && !flushes_by_count && !flushes_by_time,
            syncs_every_ack: flushes_by_count,
        };
        if !topic.internal {
            return config;
        }
        // Nothing that an operator sets may weaken or block the cluster's own state.
        Self {
            delete: false,
            compact: true,
            max_batch_bytes: MAX_BATCH_BYTES,
            timestamp_before_max_ms: i64::MAX,
            timestamp_after_max_ms: i64::MAX,
            write_caching: false,
            ..config
        }
    }
}

/// The cluster settings that are not defaults for a topic config.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClusterSettings {
    pub num_partitions: i32,
    /// Absent unless an operator set it.
    pub default_replication_factor: Option<i32>,
    pub auto_create_topics: bool,
    pub offsets_retention_ms: i64,
    /// How long a member of a KIP-848 group may be silent.
    pub consumer_session_timeout_ms: i32,
    pub returns_to_preferred_leaders: bool,
    /// How fast one broker sends history to the replicas that moves are bringing.
    pub move_bytes_per_second: u64,
    pub max_replica_lag_ms: u64,
    /// How long a reader that has caught up with its lanes waits before it is given more.
    pub lane_fetch_interval_ms: u64,
    pub max_partitions: usize,
    pub max_groups: usize,
    pub max_group_members: usize,
    pub max_offset_metadata_bytes: usize,
    pub max_transaction_timeout_ms: i32,
    /// How long a transactional id with no open transaction is kept.
    pub transactional_id_expiry_ms: i64,
}

impl ClusterSettings {
    pub(crate) fn resolve(settings: &Values) -> Self {
        let layers = Layers { topic: &Values::new(), cluster: settings };
        Self {
            num_partitions: layers.get("num.partitions"),
            default_replication_factor: layers.get_optional("default.replication.factor"),
            auto_create_topics: layers.get("auto.create.topics.enable"),
            offsets_retention_ms: layers.get::<i64>("offsets.retention.minutes") * 60_000,
            consumer_session_timeout_ms: layers.get("group.consumer.session.timeout.ms"),
            returns_to_preferred_leaders: layers.get("auto.leader.rebalance.enable"),
            move_bytes_per_second: layers.get("leader.replication.throttled.rate"),
            max_replica_lag_ms: layers.get("replica.lag.time.max.ms"),
            lane_fetch_interval_ms: layers.get("lanes.fetch.interval.ms"),
            max_partitions: layers.get("max.partitions"),
            max_groups: layers.get("max.groups"),
            max_group_members: layers.get("group.max.size"),
            max_offset_metadata_bytes: layers.get("offset.metadata.max.bytes"),
            max_transaction_timeout_ms: layers.get("transaction.max.timeout.ms"),
            transactional_id_expiry_ms: layers.get("transactional.id.expiration.ms"),
        }
    }
}

#[cfg(test)]
mod tests {
    use anabranch_api::TopicId;

    use super::*;

    fn values(pairs: &[(&str, &str)]) -> Values {
        pairs.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect()
    }

    fn topic(internal: bool, configs: &[(&str, &str)]) -> Topic {
        Topic {
            id: TopicId([0; 16]),
            name: "t".into(),
            internal,
            configs: values(configs),
            partitions: Default::default(),
            view: None,
        }
    }

    #[test]
    fn every_default_passes_its_own_check() {
        for definition in DEFINITIONS {
            check_cluster_setting(definition.cluster_name, Some(definition.default)).unwrap();
        }
        assert_eq!(ClusterSettings::resolve(&Values::new()).offsets_retention_ms, 7 * 24 * 3_600_000);
    }

    #[test]
    fn a_topics_config_beats_the_clusters_which_beats_the_default() {
        let settings = values(&[("log.retention.ms", "5"), ("log.segment.bytes", "2048")]);
        let topic = topic(false, &[("retention.ms", "-1"), ("cleanup.policy", "compact, delete")]);
        let config = TopicConfig::resolve(&topic, &settings);
        assert_eq!(
            (config.retention_ms, config.segment_bytes, config.max_batch_bytes),
            (None, 2048, 1_048_588)
        );
        assert!(config.compact && config.delete);

        let entries = describe(Some(&topic), &settings);
        let retention = entries.iter().find(|entry| entry.name == "retention.ms").unwrap();
        let synonyms: Vec<_> = retention.synonyms.iter().map(|synonym| &*synonym.value).collect();
        assert_eq!((retention.source(), synonyms), (ConfigSource::Topic, vec!["-1", "5", "604800000"]));
    }

    #[test]
    fn an_internal_topic_always_syncs() {
        let settings = values(&[("log.write.caching", "true")]);
        assert!(TopicConfig::resolve(&topic(false, &[]), &settings).write_caching);
        assert!(!TopicConfig::resolve(&topic(true, &[("write.caching", "true")]), &settings).write_caching);
    }

    #[test]
    fn a_limit_on_what_may_be_unsynced_turns_write_caching_off() {
        let resolve =
            |limit| TopicConfig::resolve(&topic(false, &[("write.caching", "true"), limit]), &Values::new());
        let by_count = resolve(("flush.messages", "1"));
        let by_time = resolve(("flush.ms", "1000"));
        assert_eq!((by_count.write_caching, by_count.syncs_every_ack), (false, true));
        assert_eq!((by_time.write_caching, by_time.syncs_every_ack), (false, false));
    }

    #[test]
    fn a_bad_config_is_refused_with_what_is_allowed() {
        let message = |name, value| check_topic_config(name, Some(value)).unwrap_err().message().to_owned();
        assert_eq!(
            message("retention.ms", "1d"),
            "retention.ms must be a whole number of at least -1, not \"1d\""
        );
        assert!(message("min.cleanable.dirty.ratio", "NaN").contains("from 0 to 1"));
        assert!(message("cleanup.policy", "archive").contains("compact"));
        assert!(message("remote.storage.enable", "true").ends_with("there is no tiered storage"));
        assert!(message("retention", "1").contains("retention.ms"));
    }
}
