//! The picture of which member owns which partition.

use std::cmp::Reverse;
use std::collections::HashMap;

use anabranch_client::{GroupDescription, GroupMember, GroupType, PartitionLag};
use anabranch_tasks::lanes::unfolded;

use super::lag::Lag;
use crate::format;

/// A card shows this many partitions, and counts the rest.
const MAX_CELLS: usize = 64;

/// A member and its partitions, or the partitions that have no owner.
pub(super) struct Card<'a> {
    pub(super) member: Option<&'a GroupMember>,
    pub(super) partitions: Vec<&'a PartitionLag>,
    pub(super) lag: Lag,
}

/// The card of the partitions with no owner comes first. Members keep their places, unless they take more than one
/// page: then those that are furthest behind are on the first.
pub(super) fn cards(group: &GroupDescription, page_size: usize) -> Vec<Card<'_>> {
    let mut owned: HashMap<&str, Vec<_>> = HashMap::new();
    let is_queue = group.r#type() == GroupType::Share;
    for lag in unfolded(group).into_iter().filter(|lag| !is_queue || lag.member_id.is_empty()) {
        owned.entry(&lag.member_id).or_default().push(lag);
    }
    if is_queue {
        owned.extend(
            group.members.iter().map(|member| (member.member_id.as_str(), shared_with(member, group))),
        );
    }
    let card = |member, partitions: Vec<_>| Card { member, lag: Lag::of(partitions.clone()), partitions };
    let mut cards = Vec::from_iter(owned.remove("").map(|partitions| card(None, partitions)));
    for member in &group.members {
        cards.push(card(Some(member), owned.remove(member.member_id.as_str()).unwrap_or_default()));
    }
    let is_paged = cards.len() > page_size;
    cards.sort_by_key(|card| {
        let behind = card.lag.records.filter(|_| is_paged && card.lag.is_behind());
        (card.member.is_some(), card.is_idle(), Reverse(behind))
    });
    cards
}

/// In a share group, several members may have one partition.
fn shared_with<'a>(member: &GroupMember, group: &'a GroupDescription) -> Vec<&'a PartitionLag> {
    let find = |topic: &str, index| {
        let place =
            group.partitions.binary_search_by(|lag| (lag.topic.as_str(), lag.partition).cmp(&(topic, index)));
        place.ok().map(|place| &group.partitions[place])
    };
    let assigned = member.assignment.iter();
    assigned.flat_map(|one| one.partitions.iter().filter_map(|index| find(&one.topic, *index))).collect()
}

impl<'a> Card<'a> {
    /// By topic. Of too many, those with the most lag are shown.
    pub(super) fn cells(&self) -> Vec<(&'a str, Vec<&'a PartitionLag>)> {
        let mut shown = self.partitions.clone();
        shown.sort_by_key(|lag| Reverse(lag.lag_records));
        shown.truncate(MAX_CELLS);
        shown.sort_by_key(|lag| (&lag.topic, lag.partition));
        shown.chunk_by(|a, b| a.topic == b.topic).map(|run| (run[0].topic.as_str(), run.to_vec())).collect()
    }

    pub(super) fn has_hidden_partitions(&self) -> bool {
        self.member.is_some_and(|member| member.has_hidden_partitions)
    }

    pub(super) fn is_idle(&self) -> bool {
        self.partitions.is_empty() && !self.has_hidden_partitions()
    }

    pub(super) fn subscription(&self) -> Option<String> {
        let subscription = self.member?.subscription.as_ref()?;
        let pattern = Some(&subscription.pattern).filter(|pattern| !pattern.is_empty());
        let names = subscription.topics.iter().chain(pattern);
        Some(format::list(names.take(MAX_CELLS))).filter(|names| !names.is_empty())
    }

    pub(super) fn hidden(&self) -> usize {
        self.partitions.len().saturating_sub(MAX_CELLS)
    }

    /// Whether a rebalance is taking the partition from this member.
    pub(super) fn is_giving_up(&self, group: &GroupDescription, lag: &PartitionLag) -> bool {
        let stored = lag.stored_partition.unwrap_or(lag.partition);
        group.state() == anabranch_client::GroupState::Reconciling
            && self.member.is_some_and(|member| {
                let mut target = member.target_assignment.iter();
                !target.any(|topic| topic.topic == lag.topic && topic.partitions.contains(&stored))
            })
    }
}

/// The CSS class of a partition's cell. It goes by age, which means the same in a quiet topic and a busy one.
pub(super) fn heat(partition: &PartitionLag) -> &'static str {
    let lag = Lag::of([partition]);
    match lag.age_ms {
        _ if lag.records.is_none() => "unknown",
        _ if !lag.is_behind() => "cool",
        Some(..60_000) => "warm",
        _ => "hot",
    }
}

pub(super) fn summary(partition: &PartitionLag) -> String {
    let name = format!("{}-{}", partition.topic, partition.partition);
    let lag = Lag::of([partition]);
    match &partition.error {
        Some(error) => format!("{name}: {}", error.message),
        None if lag.records.is_none() => format!("{name}: nothing is committed"),
        None => {
            format!("{name}: lag {}, {}", lag.shown_records(), format::known(lag.age_ms, format::duration))
        }
    }
}
