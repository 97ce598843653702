//! Configs as DescribeConfigs shows them: each with its value, and every place that gives it one.

use anabranch_api::NodeId;
use anabranch_api::v1::{ConfigEntry, ConfigSource, ConfigSynonym};

use super::definition::{Definition, Owner, Spelling};
use super::layers::{Layers, Setting};
use super::table::DEFINITIONS;
use super::{LANE_COMPRESSION, LANES_OF, ValueType, Values};
use crate::image::{Partition, Topic};
use crate::{Image, names};

/// What a broker is described with besides its configs. None of it can be altered.
#[rustfmt::skip]
pub(super) const FACTS: &[(&str, ValueType, &str)] = &[
    ("advertised.listeners", ValueType::List, "Where clients reach the broker, for each of its listeners."),
    ("broker.id", ValueType::Int, "The broker's id."),
    ("broker.rack", ValueType::String, "The broker's rack."),
    ("log.dirs", ValueType::List, "The directory that holds the broker's logs."),
    ("node.id", ValueType::Int, "The broker's id."),
    ("offsets.topic.num.partitions", ValueType::Int, "The partitions of __consumer_offsets."),
    ("offsets.topic.replication.factor", ValueType::Int, "The replicas of __consumer_offsets."),
    ("transaction.state.log.num.partitions", ValueType::Int, "The partitions of __transaction_state."),
    ("transaction.state.log.replication.factor", ValueType::Int, "The replicas of __transaction_state."),
];

impl Image {
    /// Every config of a topic as one broker applies it, in order of name. A lane topic has its source's, as defaults.
    pub fn describe_topic_configs(&self, broker: Option<NodeId>, topic: &Topic) -> Vec<ConfigEntry> {
        if topic.view.is_some() {
            return self.describe_lane_configs(broker, self.source_of(topic), &topic.configs);
        }
        let layers = Layers::of_topic(self, broker, topic);
        let of_topics = DEFINITIONS.iter().filter(|definition| matches!(definition.owner, Owner::Topic(_)));
        let mut entries =
            sorted(of_topics.filter_map(|definition| entry(layers, definition, definition.name())));
        if let Some(first) = topic.partitions.first() {
            set_default(&mut entries, "min.insync.replicas", first.min_in_sync(None));
        }
        entries
    }

    pub(crate) fn describe_lane_configs(
        &self,
        broker: Option<NodeId>,
        source: &Topic,
        own: &Values,
    ) -> Vec<ConfigEntry> {
        let mut entries = self.describe_topic_configs(broker, source);
        for entry in entries.iter_mut().filter(|entry| entry.source() == ConfigSource::Topic) {
            entry.set_source(ConfigSource::Default);
            entry.synonyms.truncate(1);
            entry.synonyms[0].set_source(ConfigSource::Default);
        }
        if let Some(codec) = own.get(LANE_COMPRESSION) {
            entries.retain(|entry| entry.name != LANE_COMPRESSION);
            entries.push(single(LANE_COMPRESSION, codec.trim().to_owned(), ConfigSource::Topic));
        }
        entries.push(single(LANES_OF, source.name.clone(), ConfigSource::Topic));
        sorted(entries)
    }

    /// A group need not exist to have configs.
    pub fn describe_group_configs(&self, group: &str) -> Vec<ConfigEntry> {
        let layers = Layers::of_group(self, group);
        let of_groups = DEFINITIONS.iter().filter(|definition| matches!(definition.owner, Owner::Group(_)));
        let mut entries =
            sorted(of_groups.filter_map(|definition| entry(layers, definition, definition.name())));
        let name = "consumer.heartbeat.interval.ms";
        if layers.get_if_set::<i32>(name).is_none() {
            set_default(&mut entries, name, self.group_config(group).heartbeat_interval_ms);
        }
        entries
    }

    /// Another spelling of a config is listed only if it is set.
    pub fn describe_cluster_configs(&self) -> Vec<ConfigEntry> {
        self.describe_settings(Layers::of_cluster(self), false)
    }

    /// The cluster's configs as one broker applies them, in every spelling, and the facts that tools look for among
    /// them. Only the broker itself knows its `log_dir`.
    pub fn describe_broker_configs(&self, id: NodeId, log_dir: Option<String>) -> Vec<ConfigEntry> {
        let mut facts = vec![("broker.id", id.to_string()), ("node.id", id.to_string())];
        facts.extend(log_dir.map(|dir| ("log.dirs", dir)));
        if let Some(details) = self.brokers.get(&id).and_then(|node| node.details.as_ref()) {
            let listeners = details
                .listeners
                .iter()
                .map(|(name, address)| format!("{}://{address}", name.to_uppercase()));
            facts.push(("advertised.listeners", listeners.collect::<Vec<_>>().join(",")));
            facts.extend((!details.rack.is_empty()).then(|| ("broker.rack", details.rack.clone())));
        }
        for (name, partitions, factor) in [
            (names::OFFSETS_TOPIC, "offsets.topic.num.partitions", "offsets.topic.replication.factor"),
            (
                names::TRANSACTIONS_TOPIC,
                "transaction.state.log.num.partitions",
                "transaction.state.log.replication.factor",
            ),
        ] {
            let Some(topic) = self.topic(name) else { continue };
            facts.push((partitions, topic.partitions.len().to_string()));
            facts.extend(
                topic.partitions.first().map(|one| (factor, one.target_replicas().count().to_string())),
            );
        }
        let mut entries = self.describe_settings(Layers::of_broker(self, Some(id)), true);
        entries.extend(facts.into_iter().map(|(name, value)| single(name, value, ConfigSource::Static)));
        sorted(entries)
    }

    fn describe_settings(&self, layers: Layers<'_>, in_every_spelling: bool) -> Vec<ConfigEntry> {
        let mut entries = Vec::new();
        for definition in DEFINITIONS {
            let Some(entry) = entry(layers, definition, definition.cluster_name) else { continue };
            let is_set = |name: &str| entry.synonyms.iter().any(|synonym| synonym.name == name);
            let others =
                definition.other_spellings.iter().filter(|(name, _)| in_every_spelling || is_set(name));
            entries.extend(others.map(|spelling| respelled(&entry, *spelling)));
            entries.push(entry);
        }
        // These two are what a new topic gets.
        let factor = self.default_replication_factor();
        set_default(&mut entries, "default.replication.factor", factor);
        let partition = Partition { replicas: (0..factor).map(NodeId).collect(), ..Partition::default() };
        set_default(&mut entries, "min.insync.replicas", partition.min_in_sync(None));
        sorted(entries)
    }
}

fn entry(layers: Layers<'_>, definition: &'static Definition, name: &str) -> Option<ConfigEntry> {
    let in_force = layers.settings(definition).next()?;
    if definition.is_hidden && in_force.source == ConfigSource::Default {
        return None;
    }
    let synonym = |setting: Setting<'_>| ConfigSynonym {
        name: setting.name.into(),
        value: definition.kind.canonical(setting.value),
        source: setting.source.into(),
    };
    Some(ConfigEntry {
        name: name.into(),
        value: definition.kind.canonical(&in_force.scaled()),
        source: in_force.source.into(),
        synonyms: layers.settings(definition).map(synonym).collect(),
    })
}

/// The same entry in a larger unit, rounded up.
fn respelled(entry: &ConfigEntry, (name, scale): Spelling) -> ConfigEntry {
    let value = entry
        .value
        .parse::<u64>()
        .map_or(entry.value.clone(), |value| value.div_ceil(scale as u64).to_string());
    ConfigEntry { name: name.into(), value, ..entry.clone() }
}

fn single(name: &str, value: String, source: ConfigSource) -> ConfigEntry {
    let synonyms = vec![ConfigSynonym { name: name.into(), value: value.clone(), source: source.into() }];
    ConfigEntry { name: name.into(), value, source: source.into(), synonyms }
}

/// For a default that is worked out, and not a constant. It is also in force where the value that is set is -1.
fn set_default(entries: &mut [ConfigEntry], name: &str, default: impl ToString) {
    let entry = entries.iter_mut().find(|entry| entry.name == name).expect("the config is in the table");
    if entry.source() == ConfigSource::Default || entry.value == "-1" {
        entry.value = default.to_string();
    }
    entry.synonyms.last_mut().expect("every config has a default").value = default.to_string();
}

fn sorted(entries: impl IntoIterator<Item = ConfigEntry>) -> Vec<ConfigEntry> {
    let mut entries: Vec<_> = entries.into_iter().collect();
    entries.sort_by(|a, b| a.name.cmp(&b.name));
    entries
}
