//! The configs by which a partition's leader delivers to a share group.

use std::str::FromStr;

use anabranch_api::{Error, NodeId, Result};

use super::invalid;
use super::layers::Layers;
use crate::Image;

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
            other => (other.strip_prefix("by_duration:").and_then(duration_ms))
                .map(Self::ByDuration)
                .ok_or_else(|| invalid(format!("{text:?} names no place to begin"))),
        }
    }
}

/// Reads an ISO 8601 duration in days or less, as Java's `Duration.parse` does.
fn duration_ms(text: &str) -> Option<i64> {
    let span: jiff::Span = text.strip_prefix('p').and(text.parse().ok())?;
    let duration = span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()).ok()?;
    i64::try_from(duration.as_millis()).ok().filter(|ms| *ms >= 0 && span.get_weeks() == 0)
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
        });
        ShareConfig {
            offset_reset: layers.get("share.auto.offset.reset"),
            reads_committed: layers.get::<String>("share.isolation.level") == "read_committed",
            orders_by_key: layers.get::<String>("share.order") == "key",
            honours_delays: layers.get("share.delay.enable"),
            lock_duration_ms: layers.get("share.record.lock.duration.ms"),
            may_renew: layers.get("share.renew.acknowledge.enable"),
            delivery_count_limit: layers.get::<i32>("share.delivery.count.limit").min(i16::MAX.into()) as u16,
            max_locks: layers.get("share.partition.max.record.locks"),
            max_waiting: cluster.get("group.share.partition.max.waiting.records"),
            backoff_ms: layers.get("share.retry.backoff.ms"),
            max_backoff_ms: layers.get("share.retry.backoff.max.ms"),
            dead_letters,
        }
    }

    /// How many waiting records this broker keeps track of, over all share groups.
    pub fn max_waiting_records(&self, broker: NodeId) -> usize {
        Layers::of_broker(self, Some(broker)).get("group.share.max.waiting.records")
    }

    /// Whether a topic has `errors.deadletterqueue.group.enable`.
    pub fn takes_dead_letters(&self, topic: &crate::image::Topic) -> bool {
        Layers::of_topic(self, None, topic).get("errors.deadletterqueue.group.enable")
    }
}
