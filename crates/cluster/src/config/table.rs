//! The table of every topic config and cluster setting, under Kafka's names and with its defaults.

use std::fmt;

use anabranch_record::MAX_BATCH_BYTES;

/// It keeps a topic's description within the 4 MiB that gRPC stubs accept.
pub const MAX_PARTITIONS_PER_TOPIC: i32 = 100_000;

pub(super) struct Definition {
    /// Absent for a setting that only the cluster has.
    pub(super) topic_name: Option<&'static str>,
    pub(super) cluster_name: &'static str,
    pub(super) default: &'static str,
    pub(super) kind: Kind,
    /// Why values that Kafka takes are refused, if some are.
    pub(super) note: Option<&'static str>,
}

pub(super) enum Kind {
    Integer(i64, i64),
    /// A count from 1 up, or -1 to leave the choice to the cluster.
    CountOrAutomatic,
    Ratio,
    Boolean,
    OneOf(&'static [&'static str]),
    ListOf(&'static [&'static str]),
    /// A list of anything.
    List,
    /// A boolean for a feature that does not exist here.
    Off,
}

/// What sort of value a config takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValueType {
    Boolean,
    String,
    Int,
    Long,
    Double,
    /// Items with commas between them.
    List,
}

const FOREVER: &str = "9223372036854775807";
const WEEK_MS: &str = "604800000";
const INT_MAX: i64 = i32::MAX as i64;

const fn at_least(min: i64) -> Kind {
    Kind::Integer(min, i64::MAX)
}

const fn topic(
    name: &'static str,
    cluster_name: &'static str,
    default: &'static str,
    kind: Kind,
) -> Definition {
    Definition { topic_name: Some(name), cluster_name, default, kind, note: None }
}

const fn cluster(cluster_name: &'static str, default: &'static str, kind: Kind) -> Definition {
    Definition { topic_name: None, cluster_name, default, kind, note: None }
}

/// A config that only tunes Kafka's internals. It is checked and stored, and has no effect.
const fn inert(
    name: &'static str,
    cluster_name: &'static str,
    default: &'static str,
    kind: Kind,
) -> Definition {
    topic(name, cluster_name, default, kind)
}

impl Definition {
    const fn because(mut self, note: &'static str) -> Self {
        self.note = Some(note);
        self
    }
}

#[rustfmt::skip]
pub(super) static DEFINITIONS: &[Definition] = &[
    topic("cleanup.policy", "log.cleanup.policy", "delete", Kind::ListOf(&["delete", "compact"])),
    topic("compression.type", "compression.type", "producer", Kind::OneOf(&["producer"]))
        .because("the broker stores batches as they were sent, so set compression.type on the producers"),
    topic("delete.retention.ms", "log.cleaner.delete.retention.ms", "86400000", at_least(0)),
    topic("errors.deadletterqueue.group.enable", "errors.deadletterqueue.group.enable", "false", Kind::Off)
        .because("there are no share groups"),
    topic("flush.messages", "log.flush.interval.messages", FOREVER, at_least(1)),
    topic("flush.ms", "log.flush.interval.ms", FOREVER, at_least(0)),
    topic("max.compaction.lag.ms", "log.cleaner.max.compaction.lag.ms", FOREVER, at_least(1)),
    topic("max.decompressed.message.bytes", "max.decompressed.message.bytes", "2147483639", Kind::Integer(1, INT_MAX)),
    topic("max.message.bytes", "message.max.bytes", "1048588", Kind::Integer(0, MAX_BATCH_BYTES as i64)),
    topic("message.timestamp.after.max.ms", "log.message.timestamp.after.max.ms", "3600000", at_least(0)),
    topic("message.timestamp.before.max.ms", "log.message.timestamp.before.max.ms", FOREVER, at_least(0)),
    topic("message.timestamp.type", "log.message.timestamp.type", "CreateTime", Kind::OneOf(&["CreateTime", "LogAppendTime"])),
    topic("min.cleanable.dirty.ratio", "log.cleaner.min.cleanable.ratio", "0.5", Kind::Ratio),
    topic("min.compaction.lag.ms", "log.cleaner.min.compaction.lag.ms", "0", at_least(0)),
    topic("min.insync.replicas", "min.insync.replicas", "1", Kind::Integer(1, INT_MAX)),
    topic("remote.storage.enable", "log.remote.storage.enable", "false", Kind::Off).because("there is no tiered storage"),
    topic("retention.bytes", "log.retention.bytes", "-1", at_least(-1)),
    topic("retention.ms", "log.retention.ms", WEEK_MS, at_least(-1)),
    topic("segment.bytes", "log.segment.bytes", "1073741824", Kind::Integer(1024, INT_MAX)),
    topic("segment.ms", "log.roll.ms", WEEK_MS, at_least(1)),
    topic("unclean.leader.election.enable", "unclean.leader.election.enable", "false", Kind::Off)
        .because("a replica that may lack records never takes over by itself"),
    topic("write.caching", "log.write.caching", "false", Kind::Boolean),
    inert("compression.gzip.level", "compression.gzip.level", "-1", Kind::Integer(-1, 9)),
    inert("compression.lz4.level", "compression.lz4.level", "9", Kind::Integer(1, 17)),
    inert("compression.zstd.level", "compression.zstd.level", "3", Kind::Integer(-131_072, 22)),
    inert("file.delete.delay.ms", "log.segment.delete.delay.ms", "60000", at_least(0)),
    inert("follower.replication.throttled.replicas", "follower.replication.throttled.replicas", "", Kind::List),
    inert("index.interval.bytes", "log.index.interval.bytes", "4096", Kind::Integer(0, INT_MAX)),
    inert("leader.replication.throttled.replicas", "leader.replication.throttled.replicas", "", Kind::List),
    inert("local.retention.bytes", "log.local.retention.bytes", "-2", at_least(-2)),
    inert("local.retention.ms", "log.local.retention.ms", "-2", at_least(-2)),
    inert("preallocate", "log.preallocate", "false", Kind::Boolean),
    inert("remote.copy.lag.bytes", "log.remote.copy.lag.bytes", "-1", at_least(-1)),
    inert("remote.copy.lag.ms", "log.remote.copy.lag.ms", "0", at_least(-1)),
    inert("remote.log.copy.disable", "remote.log.copy.disable", "false", Kind::Boolean),
    inert("remote.log.delete.on.disable", "remote.log.delete.on.disable", "false", Kind::Boolean),
    inert("segment.index.bytes", "log.index.size.max.bytes", "10485760", Kind::Integer(4, INT_MAX)),
    inert("segment.jitter.ms", "log.roll.jitter.ms", "0", at_least(0)),
    cluster("auto.create.topics.enable", "true", Kind::Boolean),
    cluster("auto.leader.rebalance.enable", "true", Kind::Boolean),
    cluster("default.replication.factor", "-1", Kind::CountOrAutomatic),
    cluster("group.consumer.session.timeout.ms", "45000", Kind::Integer(1000, 1_800_000)),
    cluster("group.max.size", "10000", Kind::Integer(1, 100_000)),
    cluster("lanes.fetch.interval.ms", "20", Kind::Integer(0, 60_000)),
    cluster("leader.replication.throttled.rate", "104857600", at_least(1)),
    cluster("max.groups", "1600000", Kind::Integer(1, INT_MAX)),
    // The top keeps the delta for the failure of a broker that holds them all within one message.
    cluster("max.partitions", "500000", Kind::Integer(1, 500_000)),
    cluster("num.partitions", "1", Kind::Integer(1, MAX_PARTITIONS_PER_TOPIC as i64)),
    cluster("offset.metadata.max.bytes", "4096", Kind::Integer(0, i16::MAX as i64)),
    cluster("offsets.retention.minutes", "10080", Kind::Integer(1, INT_MAX)),
    cluster("replica.lag.time.max.ms", "10000", at_least(500)),
    cluster("transaction.max.timeout.ms", "900000", Kind::Integer(1, INT_MAX)),
    cluster("transactional.id.expiration.ms", "604800000", at_least(1000)),
];

impl Kind {
    pub(super) fn accepts(&self, value: &str) -> bool {
        let max_bytes = if matches!(self, Self::List) { 32_000 } else { 256 };
        if value.len() > max_bytes || value.chars().any(char::is_control) {
            return false;
        }
        let value = value.trim();
        match self {
            Self::Integer(min, max) => value.parse().is_ok_and(|number| (*min..=*max).contains(&number)),
            Self::CountOrAutomatic => value.parse::<i16>().is_ok_and(|count| count == -1 || count >= 1),
            Self::Ratio => value.parse::<f64>().is_ok_and(|ratio| (0.0..=1.0).contains(&ratio)),
            Self::Boolean => value.eq_ignore_ascii_case("true") || value.eq_ignore_ascii_case("false"),
            Self::OneOf(choices) => choices.contains(&value),
            Self::ListOf(choices) => {
                value.is_empty() || value.split(',').all(|item| choices.contains(&item.trim()))
            }
            Self::List => true,
            Self::Off => value.eq_ignore_ascii_case("false"),
        }
    }

    pub(super) fn value_type(&self) -> ValueType {
        match self {
            Self::Integer(_, i64::MAX) => ValueType::Long,
            Self::Integer(..) | Self::CountOrAutomatic => ValueType::Int,
            Self::Ratio => ValueType::Double,
            Self::Boolean | Self::Off => ValueType::Boolean,
            Self::OneOf(_) => ValueType::String,
            Self::ListOf(_) | Self::List => ValueType::List,
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Integer(min, i64::MAX) => write!(f, "a whole number of at least {min}"),
            Self::Integer(min, max) => write!(f, "a whole number from {min} to {max}"),
            Self::CountOrAutomatic => write!(f, "a whole number from 1 to {}, or -1", i16::MAX),
            Self::Ratio => f.write_str("a number from 0 to 1"),
            Self::Boolean => f.write_str("true or false"),
            Self::OneOf(choices) => f.write_str(&choices.join(" or ")),
            Self::ListOf(choices) => write!(f, "a list of {}", choices.join(" and/or ")),
            Self::List => f.write_str("a list of at most 32,000 bytes"),
            Self::Off => f.write_str("false"),
        }
    }
}
