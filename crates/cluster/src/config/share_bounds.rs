//! The cluster's bounds on a share group's own configs: `group.share.min.*` and `group.share.max.*`.

use anabranch_api::Result;

use super::layers::Layers;
use super::{Values, invalid};
use crate::Image;

/// A group config, and the cluster settings that bound it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Bounded {
    name: &'static str,
    min: &'static str,
    max: &'static str,
}

macro_rules! bounded {
    ($suffix:literal) => {
        Bounded {
            name: concat!("share.", $suffix),
            min: concat!("group.share.min.", $suffix),
            max: concat!("group.share.max.", $suffix),
        }
    };
}

const ASSIGNMENT_INTERVAL: Bounded = bounded!("assignment.interval.ms");
pub(super) const DELIVERY_COUNT_LIMIT: Bounded = bounded!("delivery.count.limit");
pub(super) const HEARTBEAT_INTERVAL: Bounded = bounded!("heartbeat.interval.ms");
pub(super) const MAX_LOCKS: Bounded = bounded!("partition.max.record.locks");
pub(super) const LOCK_DURATION: Bounded = bounded!("record.lock.duration.ms");
pub(super) const SESSION_TIMEOUT: Bounded = bounded!("session.timeout.ms");

const ALL: [Bounded; 6] = [
    ASSIGNMENT_INTERVAL,
    DELIVERY_COUNT_LIMIT,
    HEARTBEAT_INTERVAL,
    MAX_LOCKS,
    LOCK_DURATION,
    SESSION_TIMEOUT,
];

impl Bounded {
    /// The value in force. As in Kafka, a group's own value is brought within bounds that have changed since it was set.
    pub(super) fn of_group(self, image: &Image, group: &str) -> i32 {
        let cluster = Layers::of_cluster(image);
        match image.group_configs.get(group).and_then(|values| self.set_in(values)) {
            Some(own) => own.min(cluster.get(self.max)).max(cluster.get(self.min)),
            None => cluster.get(self.name),
        }
    }

    fn set_in(self, values: &Values) -> Option<i32> {
        values.get(self.name)?.trim().parse().ok()
    }
}

/// Checks all of one group's configs together, as Kafka's `GroupConfig.validate` does.
pub(super) fn check(image: &Image, values: &Values) -> Result<()> {
    let cluster = Layers::of_cluster(image);
    for bounded in ALL {
        let Bounded { name, min, max } = bounded;
        let lowest: i32 = cluster.get(min);
        let highest: i32 = cluster.get(max);
        if let Some(value) = bounded.set_in(values).filter(|value| !(lowest..=highest).contains(value)) {
            return Err(invalid(format!(
                "{name} must be from {lowest} to {highest}, not {value}; the cluster settings {min} and {max} say so"
            )));
        }
    }

    let own_timeout_ms = SESSION_TIMEOUT.set_in(values);
    let own_interval_ms = HEARTBEAT_INTERVAL.set_in(values);
    let timeout_ms = own_timeout_ms.unwrap_or_else(|| cluster.get(SESSION_TIMEOUT.name));
    let interval_ms = own_interval_ms.unwrap_or_else(|| cluster.get(HEARTBEAT_INTERVAL.name));
    if own_timeout_ms.or(own_interval_ms).is_some() && interval_ms >= timeout_ms {
        return Err(invalid(format!(
            "share.heartbeat.interval.ms, {interval_ms}, must be less than share.session.timeout.ms, {timeout_ms}"
        )));
    }

    let name = "errors.deadletterqueue.topic.name";
    if values.get(name).is_some_and(|topic| topic.trim().starts_with("__")) {
        return Err(invalid(format!("{name} may not begin with __, as the names of internal topics do")));
    }
    Ok(())
}
