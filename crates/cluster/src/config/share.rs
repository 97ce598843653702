//! The configs by which a partition's leader delivers to a share group.

use std::str::FromStr;

use anabranch_api::{Error, ErrorCode, NodeId, Result};

use super::invalid;
use super::layers::Layers;
use super::share_bounds::{
    DELIVERY_COUNT_LIMIT, HEARTBEAT_INTERVAL, LOCK_DURATION, MAX_LOCKS, SESSION_TIMEOUT,
};
use crate::{Image, duration_ms};

/// The topic config without which no share group writes dead letters to a topic.
pub const DEAD_LETTER_TOPIC_ENABLE: &str = "errors.deadletterqueue.group.enable";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ShareConfig {
    pub offset_reset: ShareOffsetReset,
    pub reads_committed: bool,
    pub orders_by_key: bool,
    pub honours_delays: bool,
    pub lock_duration_ms: i64,
    pub may_renew: bool,
    pub delivery_count_limit: u16,
    pub max_locks: usize,
    /// How many records may wait for their time, their key or the dead-letter topic, in one partition.
    pub max_waiting: usize,
    pub backoff_ms: i64,
    pub max_backoff_ms: i64,
    pub dead_letters: Option<DeadLetterConfig>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeadLetterConfig {
    pub topic: String,
    pub copies_record: bool,
    pub creates_topic: bool,
    pub required_prefix: String,
}

/// The configs by which a coordinator keeps a share group's members.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShareMembershipConfig {
    pub session_timeout_ms: i32,
    pub heartbeat_interval_ms: i32,
    pub max_members: usize,
}

/// `share.auto.offset.reset`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShareOffsetReset {
    Latest,
    Earliest,
    /// The first record that is at most this many milliseconds old.
    ByDuration(i64),
}

impl FromStr for ShareOffsetReset {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_lowercase().as_str() {
            "latest" => Ok(Self::Latest),
            "earliest" => Ok(Self::Earliest),
            other => other
                .strip_prefix("by_duration:")
                .filter(|text| is_as_java_takes_it(text))
                .and_then(duration_ms)
                .map(Self::ByDuration)
                .ok_or_else(|| invalid(format!("{text:?} names no place to begin"))),
        }
    }
}

/// Java's `Duration.parse` takes only ISO 8601, and no weeks. The text is in lower case.
fn is_as_java_takes_it(duration: &str) -> bool {
    duration.starts_with('p') && !duration.contains('w')
}

impl Image {
    pub fn share_config(&self, group: &str) -> ShareConfig {
        let layers = Layers::of_group(self, group);
        let cluster = Layers::of_cluster(self);
        let dead_letter_topic = layers.get_text("errors.deadletterqueue.topic.name").trim();
        let dead_letters = (!dead_letter_topic.is_empty()).then(|| DeadLetterConfig {
            topic: dead_letter_topic.to_owned(),
            copies_record: layers.get("errors.deadletterqueue.copy.record.enable"),
            creates_topic: cluster.get("errors.deadletterqueue.auto.create.topics.enable"),
            required_prefix: cluster.get_text("errors.deadletterqueue.topic.name.prefix").trim().to_owned(),
        });
        ShareConfig {
            offset_reset: layers.get("share.auto.offset.reset"),
            reads_committed: layers.get::<String>("share.isolation.level") == "read_committed",
            orders_by_key: layers.get::<String>("share.order") == "key",
            honours_delays: layers.get("share.delay.enable"),
            lock_duration_ms: self.share_lock_duration_ms(group),
            may_renew: layers.get("share.renew.acknowledge.enable"),
            delivery_count_limit: DELIVERY_COUNT_LIMIT.of_group(self, group).min(i16::MAX.into()) as u16,
            max_locks: MAX_LOCKS.of_group(self, group) as usize,
            max_waiting: cluster.get("group.share.partition.max.waiting.records"),
            backoff_ms: layers.get("share.retry.backoff.ms"),
            max_backoff_ms: layers.get("share.retry.backoff.max.ms"),
            dead_letters,
        }
    }

    pub fn share_membership_config(&self, group: &str) -> ShareMembershipConfig {
        let session_timeout_ms = SESSION_TIMEOUT.of_group(self, group);
        let interval_ms = HEARTBEAT_INTERVAL.of_group(self, group);
        // Cluster settings change one at a time, so the two may not fit for a while.
        let fitting_ms = if interval_ms < session_timeout_ms { interval_ms } else { session_timeout_ms / 6 };
        ShareMembershipConfig {
            session_timeout_ms,
            heartbeat_interval_ms: fitting_ms.max(1),
            max_members: Layers::of_cluster(self).get("group.share.max.size"),
        }
    }

    /// Fails while some coordinator might be unable to read a share group's records.
    pub fn require_share_groups(&self) -> Result<()> {
        if self.cluster_version() < 2 {
            let message = "share groups need cluster version 2; run `anabranch cluster raise-version 2`";
            return Err(Error::new(ErrorCode::Unsupported, message));
        }
        Ok(())
    }

    pub fn max_share_sessions(&self, broker: NodeId) -> usize {
        Layers::of_broker(self, Some(broker)).get("group.share.max.share.sessions")
    }

    pub fn share_lock_duration_ms(&self, group: &str) -> i64 {
        LOCK_DURATION.of_group(self, group).into()
    }

    /// How many waiting records this broker keeps track of, over all share groups.
    pub fn max_waiting_records(&self, broker: NodeId) -> usize {
        Layers::of_broker(self, Some(broker)).get("group.share.max.waiting.records")
    }

    /// See [`DEAD_LETTER_TOPIC_ENABLE`].
    pub fn takes_dead_letters(&self, topic: &crate::image::Topic) -> bool {
        Layers::of_topic(self, None, topic).get(DEAD_LETTER_TOPIC_ENABLE)
    }
}
