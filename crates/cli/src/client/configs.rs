//! `anabranch configs`, after `kafka-configs.sh`.

use std::path::PathBuf;

use anabranch_client::{Client, ConfigChange, ConfigEntry, ConfigScope, ConfigSource};
use clap::ArgGroup;
use serde_json::{Value, json};

use super::connection::Common;
use super::failure::{Context, Result, fail};
use super::output::{joined, printable};
use super::properties::{Pair, Properties, pair};
use super::quotas::Entity;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum EntityType {
    Topics,
    Groups,
    Brokers,
    Users,
    Clients,
}

const SHORT_FORMS: [&str; 4] = ["topic", "group", "broker", "broker_defaults"];

#[derive(Debug, clap::Args)]
#[command(group(ArgGroup::new("action").required(true)), group(ArgGroup::new("entity").required(true)))]
#[command(group(ArgGroup::new("change").multiple(true).conflicts_with("describe")))]
pub(crate) struct Configs {
    /// Show the configs that have been set
    #[arg(long, group = "action")]
    describe: bool,
    /// Change configs: all of those given, or none
    #[arg(long, group = "action", requires = "change")]
    alter: bool,
    /// With --describe, show the defaults too
    #[arg(long, conflicts_with = "alter")]
    all: bool,

    /// What the configs belong to. For a quota on one user's clients, give users and then clients
    #[arg(long, value_enum, group = "entity", value_name = "TYPE")]
    entity_type: Vec<EntityType>,
    /// The topic, group, broker id, user or client id, for each --entity-type in turn; --describe shows all without it
    #[arg(long, value_name = "NAME", conflicts_with_all = SHORT_FORMS)]
    entity_name: Vec<String>,
    /// In place of a name: the cluster's settings, or the quota of users or clients that have none of their own
    #[arg(long, conflicts_with_all = SHORT_FORMS, action = clap::ArgAction::Count)]
    entity_default: u8,
    /// Short for --entity-type topics --entity-name TOPIC
    #[arg(long, group = "entity")]
    topic: Option<String>,
    /// Short for --entity-type groups --entity-name GROUP
    #[arg(long, group = "entity")]
    group: Option<String>,
    /// Short for --entity-type brokers --entity-name ID
    #[arg(long, group = "entity", value_name = "ID")]
    broker: Option<i32>,
    /// Short for --entity-type brokers --entity-default
    #[arg(long, group = "entity")]
    broker_defaults: bool,

    /// Configs to set; a list goes in brackets, as in cleanup.policy=[compact,delete]
    #[arg(long, group = "change", value_name = "NAME=VALUE,...")]
    add_config: Vec<String>,
    /// A properties file of configs to set
    #[arg(long, group = "change", value_name = "FILE", conflicts_with = "add_config")]
    add_config_file: Option<PathBuf>,
    /// Configs to put back to their defaults
    #[arg(long, group = "change", value_name = "NAME,...", value_delimiter = ',')]
    delete_config: Vec<String>,

    #[command(flatten)]
    common: Common,
}

impl Configs {
    pub(super) async fn run(self) -> Result<()> {
        if let Some(entity) = self.quota_entity()? {
            if !self.alter {
                return entity.describe(&self.common).await;
            }
            let (set, unset) = self.changes()?;
            return entity.alter(&self.common, set, unset).await;
        }
        match (self.scope()?, self.alter) {
            (Some(scope), true) => self.alter(scope).await,
            (None, true) => fail("--alter needs --entity-name, to say which topic or group"),
            (scope, false) => self.describe(&self.common.connect_admin().await?, scope).await,
        }
    }

    /// Whose quota it is about, if it is about one.
    fn quota_entity(&self) -> Result<Option<Entity>> {
        let given = self.entity_name.len() + usize::from(self.entity_default);
        if given > self.entity_type.len() {
            return fail("each --entity-type takes one --entity-name or --entity-default");
        }
        // The parser does not keep the order of different flags.
        let words = std::env::args_os().map(|word| word.to_string_lossy().into_owned());
        let mut named = self.entity_name.iter().cloned();
        let mut names = words.filter_map(|word| match word.split('=').next() {
            Some("--entity-name") => named.next(),
            Some("--entity-default") => Some(String::new()),
            _ => None,
        });
        let mut entity = Entity::default();
        for kind in &self.entity_type {
            match kind {
                EntityType::Users if entity.user.is_none() => entity.user = Some(names.next()),
                EntityType::Clients if entity.client_id.is_none() => entity.client_id = Some(names.next()),
                _ if self.entity_type.len() > 1 => {
                    return fail("only users and clients can be given together");
                }
                _ => return Ok(None),
            }
        }
        Ok((!self.entity_type.is_empty()).then_some(entity))
    }

    /// `None` stands for every topic, or every group.
    fn scope(&self) -> Result<Option<ConfigScope>> {
        let name = self.entity_name.first().cloned();
        let scope = match (self.entity_type.first(), name) {
            (None, _) if self.broker_defaults => Some(ConfigScope::Cluster),
            (None, _) => (self.topic.clone().map(ConfigScope::Topic))
                .or(self.group.clone().map(ConfigScope::Group))
                .or(self.broker.map(ConfigScope::Broker)),
            (Some(EntityType::Brokers), Some(id)) => {
                Some(ConfigScope::Broker(id.parse().context(format_args!("'{id}' is not a broker id"))?))
            }
            (Some(EntityType::Brokers), None) if self.alter && self.entity_default == 0 => {
                return fail(
                    "--alter needs --entity-default to change the cluster's settings, or --entity-name",
                );
            }
            (Some(EntityType::Brokers), None) => Some(ConfigScope::Cluster),
            _ if self.entity_default > 0 => {
                return fail(
                    "the defaults for topics and groups are among the cluster's settings; use --broker-defaults",
                );
            }
            (Some(EntityType::Groups), name) => name.map(ConfigScope::Group),
            (Some(_), name) => name.map(ConfigScope::Topic),
        };
        Ok(scope)
    }

    /// What to set, and what to unset.
    fn changes(&self) -> Result<(Vec<Pair>, Vec<&str>)> {
        if self.add_config.iter().chain(&self.delete_config).any(|list| list.contains("SCRAM-SHA-")) {
            return fail("passwords are set with `anabranch users`, which keeps them off the command line");
        }
        let mut set = Properties::load(self.add_config_file.as_deref(), &[])?.into_pairs();
        for list in &self.add_config {
            set.extend(config_list(list)?);
        }
        let unset: Vec<_> = self.delete_config.iter().map(|name| name.trim()).collect();
        if set.is_empty() && unset.is_empty() {
            return fail("there is no config to add or delete");
        }
        Ok((set, unset))
    }

    async fn alter(&self, scope: ConfigScope) -> Result<()> {
        let (set, unset) = self.changes()?;
        let change = ConfigChange::new(scope.clone());
        let change = set.iter().fold(change, |change, (name, value)| change.set(name, value));
        let change = unset.iter().fold(change, |change, name| change.unset(*name));
        self.common.connect_admin().await?.alter_configs(change).await?;

        let text = match name_of(&scope) {
            Some(name) => format!("Completed updating config for {name}.\n"),
            None => "Completed updating default config for brokers in the cluster.\n".to_owned(),
        };
        let mut json = scope_json(&scope);
        json["set"] = set.into_iter().collect();
        json["deleted"] = json!(unset);
        self.common.output.print(text, json)
    }

    async fn every_scope(&self, client: &Client) -> Result<Vec<ConfigScope>> {
        if self.entity_type == [EntityType::Groups] {
            return Ok(client
                .list_groups()
                .await?
                .into_iter()
                .filter(|one| !one.group.is_empty())
                .map(|one| ConfigScope::Group(one.group))
                .collect());
        }
        Ok(client.list_all_topics().await?.into_iter().map(|topic| ConfigScope::Topic(topic.name)).collect())
    }

    async fn describe(&self, client: &Client, scope: Option<ConfigScope>) -> Result<()> {
        let scopes = match scope {
            Some(scope) => vec![scope],
            None => self.every_scope(client).await?,
        };
        let mut text = String::new();
        let mut json = Vec::new();
        for scope in &scopes {
            let mut entries = client.describe_configs(scope.clone()).await?;
            entries.retain(|entry| self.all || entry.source() == own_source(scope));
            text += &match name_of(scope) {
                Some(name) if self.all => format!("All configs for {name} are:\n"),
                Some(name) => format!("Dynamic configs for {name} are:\n"),
                None => "Default configs for brokers in the cluster are:\n".to_owned(),
            };
            text.extend(entries.iter().map(entry_line));
            let mut described = scope_json(scope);
            described["configs"] = entries.iter().map(entry_json).collect();
            json.push(described);
        }
        self.common.output.print(text, json)
    }
}

/// As in `topic orders`. The cluster has none.
fn name_of(scope: &ConfigScope) -> Option<String> {
    match scope {
        ConfigScope::Topic(name) => Some(format!("topic {}", printable(name))),
        ConfigScope::Group(name) => Some(format!("group {}", printable(name))),
        ConfigScope::Broker(id) => Some(format!("broker {id}")),
        _ => None,
    }
}

fn scope_json(scope: &ConfigScope) -> Value {
    match scope {
        ConfigScope::Topic(name) => json!({ "topic": name }),
        ConfigScope::Group(name) => json!({ "group": name }),
        ConfigScope::Broker(id) => json!({ "broker": id }),
        _ => json!({ "topic": null }),
    }
}

fn own_source(scope: &ConfigScope) -> ConfigSource {
    match scope {
        ConfigScope::Topic(_) => ConfigSource::Topic,
        ConfigScope::Group(_) => ConfigSource::Group,
        ConfigScope::Broker(_) => ConfigSource::Broker,
        _ => ConfigSource::Cluster,
    }
}

fn source_name(source: ConfigSource) -> &'static str {
    match source {
        ConfigSource::Topic => "DYNAMIC_TOPIC_CONFIG",
        ConfigSource::Cluster => "DYNAMIC_DEFAULT_BROKER_CONFIG",
        ConfigSource::Group => "DYNAMIC_GROUP_CONFIG",
        ConfigSource::Broker => "DYNAMIC_BROKER_CONFIG",
        ConfigSource::Static => "STATIC_BROKER_CONFIG",
        ConfigSource::Default => "DEFAULT_CONFIG",
        _ => "UNKNOWN",
    }
}

fn entry_line(entry: &ConfigEntry) -> String {
    let synonyms = entry.synonyms.iter();
    let synonyms =
        synonyms.map(|other| format!("{}:{}={}", source_name(other.source()), other.name, other.value));
    let line =
        format!("  {}={} sensitive=false synonyms={{{}}}", entry.name, entry.value, joined(synonyms, ", "));
    printable(&line) + "\n"
}

fn entry_json(entry: &ConfigEntry) -> Value {
    let synonyms = entry.synonyms.iter();
    let synonyms = synonyms.map(
        |other| json!({ "name": other.name, "value": other.value, "source": source_name(other.source()) }),
    );
    json!({
        "name": entry.name,
        "value": entry.value,
        "source": source_name(entry.source()),
        "synonyms": synonyms.collect::<Value>(),
    })
}

/// Reads `a=1,b=[x,y]`.
fn config_list(list: &str) -> Result<Vec<Pair>> {
    let mut in_brackets = false;
    let items = list.split(|c| {
        in_brackets = c == '[' || (in_brackets && c != ']');
        c == ',' && !in_brackets
    });
    let read = |item: &str| {
        let (name, value) = pair(item)
            .map_err(|expected| {
                expected + ", with any list in brackets, as in cleanup.policy=[compact,delete]"
            })
            .context(format_args!("invalid config '{item}' in --add-config"))?;
        let value = value.trim();
        Ok((
            name,
            value.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(value).to_owned(),
        ))
    };
    items.filter(|item| !item.trim().is_empty()).map(read).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::client::failure::message_of;

    #[test]
    fn a_list_in_brackets_is_one_value() {
        let pairs = config_list("a=1, b=[x,y],c=,").unwrap();
        assert_eq!(joined(pairs.iter().map(|(name, value)| format!("{name}:{value}")), " "), "a:1 b:x,y c:");
    }

    #[test]
    fn a_list_without_brackets_is_explained() {
        let message = message_of(config_list("cleanup.policy=compact,delete"));
        assert!(message.starts_with("invalid config 'delete'") && message.contains("brackets"), "{message}");
    }
}
