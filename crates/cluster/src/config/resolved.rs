//! The configs in force, as typed values.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use anabranch_api::NodeId;
use anabranch_api::internal::{MirrorPhase, TopicMirror};
use anabranch_record::{Compression, Lanes, MAX_BATCH_BYTES, TargetCompression};

use super::layers::Layers;
use super::{LANES, LANES_CLIENT_IDS, REMOTE_STORAGE_ENABLE};
use crate::Image;
use crate::image::Topic;

const MIN_SEGMENT_BYTES: u64 = 1024;
/// Unless the heartbeat interval is set, so many heartbeats fit in a session, however short that is.
const HEARTBEATS_PER_SESSION: i32 = 6;

impl Image {
    /// Without what single brokers have set, none of which changes how a partition is replicated or compacted.
    pub fn topic_config(&self, topic: &Topic) -> TopicConfig {
        TopicConfig::resolve(self, None, self.source_of(topic))
    }

    pub fn topic_config_on(&self, broker: NodeId, topic: &Topic) -> TopicConfig {
        TopicConfig::resolve(self, Some(broker), self.source_of(topic))
    }

    pub fn group_config(&self, group: &str) -> GroupConfig {
        GroupConfig::resolve(Layers::of_group(self, group))
    }

    /// A redrive keeps its progress by partition, so its group has no lanes, whatever the cluster's default is.
    pub fn lane_mode(&self, group: &str) -> LaneMode {
        let redriven = group.strip_prefix(anabranch_api::REDRIVE_GROUP_PREFIX);
        if redriven.is_some_and(|topic| self.topic_ids.contains_key(topic)) {
            return LaneMode::OFF;
        }
        LaneMode::named(Layers::of_group(self, group).get_text(LANES))
    }

    /// The patterns of a group's [`LaneRule`](crate::LaneRule).
    pub fn lane_client_ids(&self, group: &str) -> &str {
        Layers::of_group(self, group).get_text(LANES_CLIENT_IDS)
    }

    pub fn cluster_settings(&self) -> ClusterSettings {
        ClusterSettings::resolve(Layers::of_cluster(self))
    }

    pub fn bucket_settings(&self, broker: NodeId) -> BucketSettings {
        let layers = Layers::of_broker(self, Some(broker));
        BucketSettings {
            upload_interval_ms: layers.get("remote.upload.interval.ms"),
            deleted_topic_retention_ms: layers.get("remote.deleted.topic.retention.ms"),
            cache_bytes: layers.get("remote.cache.bytes"),
        }
    }

    pub fn auto_move_settings(&self) -> AutoMoveSettings {
        let layers = Layers::of_cluster(self);
        let delay =
            |switch, name| layers.get::<bool>(switch).then(|| Duration::from_millis(layers.get(name)));
        AutoMoveSettings {
            balance_delay: delay("auto.replica.balance.enable", "auto.replica.balance.delay.ms"),
            rebuild_delay: delay("auto.replica.rebuild.enable", "auto.replica.rebuild.delay.ms"),
            max_moves: layers.get("auto.replica.max.moves"),
        }
    }

    /// How fast this broker sends history to the replicas that reassignments are bringing.
    pub fn move_bytes_per_second(&self, broker: NodeId) -> u64 {
        Layers::of_broker(self, Some(broker)).get("leader.replication.throttled.rate")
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
    /// `max.message.bytes`, or the largest batch that can be replicated and fetched if that is less.
    pub max_batch_bytes: usize,
    /// Absent if each batch keeps its producer's codec.
    pub compression: Option<TargetCompression>,
    pub max_expanded_record_bytes: usize,
    /// Absent if values are not looked at.
    pub schema_validation: Option<SchemaValidation>,
    pub log_append_time: bool,
    pub timestamp_before_max_ms: i64,
    pub timestamp_after_max_ms: i64,
    /// Absent unless it was set: see [`Partition::min_in_sync`](crate::image::Partition::min_in_sync).
    pub min_insync_replicas: Option<usize>,
    pub unclean_leader_election: bool,
    pub write_caching: bool,
    /// Even a write with `acks=1` is answered only once it is synced.
    pub syncs_every_ack: bool,
    /// Present if a mirror created the topic.
    pub mirror: Option<Arc<TopicMirror>>,
    /// There is a bucket, and the topic has not opted out of it.
    pub is_backed_up: bool,
    /// `remote.storage.enable` is set, there is a bucket, and the topic is neither compacted nor mirrored.
    pub is_tiered: bool,
    /// These two are at most the total retention.
    pub local_retention_ms: Option<i64>,
    pub local_retention_bytes: Option<u64>,
    pub deletes_history_on_disable: bool,
}

/// What a topic asks of each value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SchemaValidation {
    /// It names a schema of the topic's subject.
    Id,
    /// It also decodes under that schema.
    Full,
}

/// The settings of the bucket, as one broker has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BucketSettings {
    pub upload_interval_ms: i64,
    pub deleted_topic_retention_ms: i64,
    pub cache_bytes: u64,
}

/// The settings of the moves that the cluster makes by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AutoMoveSettings {
    /// Each delay is absent if its kind of move is turned off.
    pub balance_delay: Option<Duration>,
    pub rebuild_delay: Option<Duration>,
    pub max_moves: usize,
}

/// The lower of two limits, either of which may be none.
fn lower<T: Ord>(one: Option<T>, other: Option<T>) -> Option<T> {
    one.into_iter().chain(other).min()
}

impl TopicConfig {
    /// As [`Topic::mirrored`].
    #[inline]
    pub fn mirrored(&self) -> Option<&TopicMirror> {
        self.mirror.as_deref().filter(|link| link.phase() != MirrorPhase::Promoted)
    }

    /// Whether records leave the brokers' disks by the local retention.
    pub fn offloads(&self) -> bool {
        self.is_tiered && self.is_backed_up
    }

    /// The timestamps that a record may carry at `now_ms`.
    pub fn timestamp_range(&self, now_ms: i64) -> RangeInclusive<i64> {
        if self.log_append_time {
            return i64::MIN..=i64::MAX;
        }
        now_ms.saturating_sub(self.timestamp_before_max_ms)
            ..=now_ms.saturating_add(self.timestamp_after_max_ms)
    }

    fn resolve(image: &Image, broker: Option<NodeId>, topic: &Topic) -> Self {
        let layers = Layers::of_topic(image, broker, topic);
        let policy: String = layers.get("cleanup.policy");
        // Syncing every write meets any limit on what may be unsynced.
        let [flushes_by_count, flushes_by_time] =
            ["flush.messages", "flush.ms"].map(|name| layers.get::<i64>(name) < i64::MAX);
        let config = Self {
            delete: policy.contains("delete"),
            compact: policy.contains("compact"),
            retention_ms: layers.get_optional("retention.ms"),
            retention_bytes: layers.get_optional("retention.bytes"),
            segment_bytes: (layers.get_optional::<u64>("internal.segment.bytes"))
                .map_or_else(|| layers.get("segment.bytes"), |bytes| bytes.max(MIN_SEGMENT_BYTES)),
            segment_ms: layers.get("segment.ms"),
            delete_retention_ms: layers.get("delete.retention.ms"),
            min_compaction_lag_ms: layers.get("min.compaction.lag.ms"),
            max_compaction_lag_ms: layers.get("max.compaction.lag.ms"),
            min_cleanable_dirty_ratio: layers.get("min.cleanable.dirty.ratio"),
            max_batch_bytes: layers.get::<usize>("max.message.bytes").min(MAX_BATCH_BYTES),
            compression: target_compression(layers),
            max_expanded_record_bytes: layers.get("max.decompressed.message.bytes"),
            schema_validation: match layers.get::<String>("schema.validation").as_str() {
                "id" => Some(SchemaValidation::Id),
                "full" => Some(SchemaValidation::Full),
                _ => None,
            },
            log_append_time: layers.get::<String>("message.timestamp.type") == "logappendtime",
            timestamp_before_max_ms: layers.get("message.timestamp.before.max.ms"),
            timestamp_after_max_ms: layers.get("message.timestamp.after.max.ms"),
            min_insync_replicas: layers.get_if_set("min.insync.replicas"),
            unclean_leader_election: layers.get("unclean.leader.election.enable"),
            write_caching: layers.get::<bool>("write.caching") && !flushes_by_count && !flushes_by_time,
            syncs_every_ack: flushes_by_count,
            mirror: topic.mirror.clone(),
            is_backed_up: image.bucket.is_some() && !layers.get::<bool>("remote.log.copy.disable"),
            is_tiered: image.bucket.is_some()
                && layers.get(REMOTE_STORAGE_ENABLE)
                && !policy.contains("compact")
                && topic.mirrored().is_none(),
            local_retention_ms: lower(
                layers.get_optional("local.retention.ms"),
                layers.get_optional("retention.ms"),
            ),
            local_retention_bytes: lower(
                layers.get_optional("local.retention.bytes"),
                layers.get_optional("retention.bytes"),
            ),
            deletes_history_on_disable: layers.get("remote.log.delete.on.disable"),
        };
        if !topic.internal {
            return config;
        }
        // Nothing that an operator sets may weaken or block the cluster's own state.
        Self {
            delete: topic.is_audit_topic(),
            compact: !topic.is_audit_topic(),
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
    pub delete_topics: bool,
    /// The session timeouts that a member of a classic group may ask for.
    pub classic_session_timeouts_ms: RangeInclusive<i32>,
    pub returns_to_preferred_leaders: bool,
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
    fn resolve(layers: Layers<'_>) -> Self {
        Self {
            num_partitions: layers.get("num.partitions"),
            default_replication_factor: layers.get_optional("default.replication.factor"),
            auto_create_topics: layers.get("auto.create.topics.enable"),
            offsets_retention_ms: layers.get::<i64>("offsets.retention.minutes") * 60_000,
            delete_topics: layers.get("delete.topic.enable"),
            classic_session_timeouts_ms: layers.get("group.min.session.timeout.ms")
                ..=layers.get("group.max.session.timeout.ms"),
            returns_to_preferred_leaders: layers.get("auto.leader.rebalance.enable"),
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

/// The group config `lanes`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LaneMode {
    Auto,
    Fixed(Lanes),
}

impl LaneMode {
    pub const OFF: Self = Self::Fixed(Lanes::ONE);

    /// What is not a mode counts as off.
    pub fn named(value: &str) -> Self {
        match value.trim() {
            "auto" => Self::Auto,
            width => width.parse::<usize>().ok().and_then(Lanes::new).map_or(Self::OFF, Self::Fixed),
        }
    }
}

/// The configs in force on one group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GroupConfig {
    /// How long a KIP-848 member may be silent.
    pub session_timeout_ms: i32,
    /// How often such a member is to send a heartbeat. It is less than the session timeout.
    pub heartbeat_interval_ms: i32,
}

impl GroupConfig {
    pub(super) fn resolve(layers: Layers<'_>) -> Self {
        const INTERVAL: &str = "consumer.heartbeat.interval.ms";
        let session_timeout_ms: i32 = layers.get("consumer.session.timeout.ms");
        let chosen = layers.get_if_set(INTERVAL).filter(|interval_ms| *interval_ms < session_timeout_ms);
        let automatic = || layers.get::<i32>(INTERVAL).min(session_timeout_ms / HEARTBEATS_PER_SESSION);
        Self { session_timeout_ms, heartbeat_interval_ms: chosen.unwrap_or_else(automatic) }
    }
}

fn target_compression(layers: Layers<'_>) -> Option<TargetCompression> {
    let (codec, level) = match layers.get::<String>("compression.type").as_str() {
        "uncompressed" => (Compression::None, None),
        "gzip" => (Compression::Gzip, Some("compression.gzip.level")),
        "snappy" => (Compression::Snappy, None),
        "lz4" => (Compression::Lz4, Some("compression.lz4.level")),
        "zstd" => (Compression::Zstd, Some("compression.zstd.level")),
        _ => return None,
    };
    Some(TargetCompression { codec, level: level.map(|name| layers.get(name)) })
}
