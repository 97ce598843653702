//! What a record's ended deliveries mean for its next one.

use anabranch_cluster::config::ShareConfig;

/// As in Kafka, records that have used half their attempts come in ever smaller fetches. So one that crashes its
/// consumer does not take the others with it. Returns how often the fetch is halved.
pub(crate) fn halvings(config: &ShareConfig, ended: u16) -> Option<u32> {
    let threshold = config.delivery_count_limit.div_ceil(2).max(2);
    ended.checked_sub(threshold).map(|past| u32::from(past) + 1)
}

pub(crate) fn is_last(config: &ShareConfig, ended: u16) -> bool {
    ended >= config.delivery_count_limit - 1
}

/// Whether its member may hold no other record, since a crash would count against all that it holds.
pub(crate) fn goes_alone(config: &ShareConfig, ended: u16) -> bool {
    halvings(config, ended).is_some() && is_last(config, ended)
}

/// How long the record waits, if the delivery after those fails too.
pub(crate) fn backoff_ms(config: &ShareConfig, ended: u16) -> i64 {
    (config.backoff_ms << ended.min(31)).min(config.max_backoff_ms)
}
