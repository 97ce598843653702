//! The configs of topics, groups, brokers and the cluster. `table` lists them all, and this file checks changes to them.

mod definition;
mod describe;
mod kind;
mod layers;
mod resolved;
mod share;
mod share_bounds;
mod table;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fmt;

use anabranch_api::{Error, ErrorCode, Result};

use self::definition::{Definition, Owner};
use self::kind::Kind;
pub use self::kind::ValueType;
pub use self::resolved::{
    AutoMoveSettings, BucketSettings, ClusterSettings, GroupConfig, LaneMode, SchemaValidation, TopicConfig,
};
pub use self::share::{
    DEAD_LETTER_TOPIC_ENABLE, DeadLetterConfig, ShareConfig, ShareMembershipConfig, ShareOffsetReset,
};
use self::table::DEFINITIONS;
pub use self::table::MAX_PARTITIONS_PER_TOPIC;
use crate::{BucketUrl, Image};

/// The config that names a lane topic's source.
pub const LANES_OF: &str = "lanes.of";
/// The one config that a lane topic may have of its own.
pub const LANE_COMPRESSION: &str = "compression.type";
/// The group configs that say how many lanes a group reads, and which clients are its own.
pub const LANES: &str = "lanes";
pub const LANES_CLIENT_IDS: &str = "lanes.client.ids";
/// The cluster setting that names the bucket, and the topic config that lets records leave the brokers for it.
pub const REMOTE_STORAGE_URL: &str = "remote.storage.url";
pub const REMOTE_STORAGE_ENABLE: &str = "remote.storage.enable";

/// The configs that are set on one resource, by name.
pub type Values = BTreeMap<String, String>;

/// Whether a mirrored topic has this config from its source. The others say how a cluster keeps its own copies.
pub fn follows_source(name: &str) -> bool {
    const OWN: [&str; 3] = ["min.insync.replicas", "unclean.leader.election.enable", "write.caching"];
    const OWN_PREFIXES: [&str; 5] = ["flush.", "follower.", "leader.", "local.", "remote."];
    !OWN.contains(&name) && !OWN_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

/// The sort of resource that a config is set on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Topic,
    Group,
    Broker,
    Cluster,
}

impl Scope {
    /// The names that a config has here, if it has any.
    fn names_of(self, definition: &Definition) -> Vec<&'static str> {
        match (self, definition.owner) {
            (Self::Topic, Owner::Topic(name)) | (Self::Group, Owner::Group(name)) => vec![name],
            (Self::Topic | Self::Group, _) => Vec::new(),
            (Self::Broker | Self::Cluster, _) => definition.spellings().map(|(name, _)| name).collect(),
        }
    }

    fn find(self, name: &str) -> Option<&'static Definition> {
        DEFINITIONS.iter().find(|definition| self.names_of(definition).contains(&name))
    }

    fn require(self, name: &str) -> Result<&'static Definition> {
        if self == Self::Topic && name == LANES_OF {
            return Err(invalid(format!(
                "{LANES_OF} is given only when a topic is created; create a new lane topic"
            )));
        }
        self.find(name).ok_or_else(|| {
            let listed = DEFINITIONS.iter().filter(|definition| !definition.is_hidden);
            let mut known: Vec<_> =
                listed.filter_map(|definition| self.names_of(definition).first().copied()).collect();
            known.sort_unstable();
            invalid(format!("{name:?} is not a supported {self}; these are: {}", known.join(", ")))
        })
    }

    /// Whether there is a config of this name here.
    pub fn has(self, name: &str) -> bool {
        self.find(name).is_some()
    }

    /// The type and the documentation of anything that a resource of this sort is described with.
    pub fn explain(self, name: &str) -> Option<(ValueType, &'static str)> {
        if name == LANES_OF {
            return Some((ValueType::String, "The topic whose partitions this one shows as lanes."));
        }
        let config =
            self.find(name).map(|definition| (definition.kind.value_type(), definition.documentation));
        let fact = describe::FACTS.iter().find(|(fact, ..)| *fact == name);
        config.or(fact.map(|&(_, value_type, documentation)| (value_type, documentation)))
    }

    /// Checks that each of these configs may be given its value here.
    pub fn check(self, image: &Image, values: &Values) -> Result<()> {
        values.iter().try_for_each(|(name, value)| self.check_value(image, name, value))
    }

    /// As [`check`](Self::check), for one config.
    pub fn check_value(self, image: &Image, name: &str, value: &str) -> Result<()> {
        let definition = self.require(name)?;
        let kind = &definition.kind;
        if matches!(kind, Kind::Url) && !value.trim().is_empty() {
            value.parse::<BucketUrl>().map_err(|error| error.context(name))?;
        }
        if !kind.accepts(value) {
            return Err(invalid(format!("{name} must be {kind}, not {value:?}")));
        }
        if self == Self::Broker && !definition.is_per_broker {
            let message =
                format!("{name} is the same on every broker; alter the default for all (--entity-default)");
            return Err(Error::new(ErrorCode::InvalidRequest, message));
        }
        let is_new = matches!(self, Self::Group | Self::Broker)
            || definition.other_spellings.iter().any(|(spelling, _)| *spelling == name)
            || (definition.is_new)(&kind.canonical(value));
        if is_new && image.cluster_version() < 2 {
            return Err(invalid(format!(
                "{name}={value} as a {self} needs cluster version 2; run `anabranch cluster raise-version 2`"
            )));
        }
        if name == REMOTE_STORAGE_ENABLE && kind.canonical(value) == "true" && image.bucket.is_none() {
            return Err(invalid(format!(
                "{name} needs a bucket; set {REMOTE_STORAGE_URL} on the cluster first"
            )));
        }
        Ok(())
    }

    /// `values` with some configs set and others unset. As in Kafka, a change leaves a config's other spellings alone.
    pub fn edit(self, image: &Image, mut values: Values, set: Values, unset: &[String]) -> Result<Values> {
        self.check(image, &set)?;
        if let Some(name) = unset.iter().find(|name| set.contains_key(*name)) {
            return Err(invalid(format!("{name} cannot be both set and unset")));
        }
        for name in unset {
            self.require(name)?;
            values.remove(name);
        }
        values.extend(set);
        if self == Self::Group {
            share_bounds::check(image, &values)?;
        }
        Ok(values)
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Topic => "topic config",
            Self::Group => "group config",
            Self::Broker => "broker config",
            Self::Cluster => "cluster setting",
        })
    }
}

fn invalid(message: String) -> Error {
    Error::new(ErrorCode::InvalidConfig, message)
}
