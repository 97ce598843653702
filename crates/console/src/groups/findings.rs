//! Why a group is behind, as far as its description shows.

use std::cmp::Reverse;

use anabranch_client::{GroupDescription, GroupType, PartitionLag};
use anabranch_tasks::lag::deleted_unread;
use anabranch_tasks::queue::{self, Problem};

use super::lag::{Lag, is_uncounted};
use crate::format;
use crate::page::Tone;
use crate::params::Link;

/// A partition is hot with this many times the mean lag of the others.
const HOT_FACTOR: i64 = 3;

pub(super) struct Finding {
    pub(super) tone: Tone,
    pub(super) title: String,
    pub(super) text: String,
    /// Leads to the record at fault.
    pub(super) record: Option<Link>,
}

pub(super) fn findings(group: &GroupDescription) -> Vec<Finding> {
    let mut findings = Vec::from_iter(stuck(group));
    let mut add =
        |tone, title, text: &str| findings.push(Finding { tone, title, text: text.to_owned(), record: None });
    let those = |test: &dyn Fn(&PartitionLag) -> bool| {
        let mut found = Vec::from_iter(group.partitions.iter().filter(|lag| test(lag)));
        found.sort_by_key(|lag| Reverse(lag.lag_records));
        Some(found).filter(|found| !found.is_empty())
    };
    let is_behind = |lag: &PartitionLag| Lag::of([lag]).is_behind();

    if let Some(unknown) = those(&|lag| lag.error.is_some()) {
        let cause = format::sentence(unknown[0].error.as_ref().map_or("", |error| &error.message));
        let text = format!("{cause} The totals leave such partitions out.");
        add(Tone::Bad, format!("The lag of {} is unknown", names(&unknown)), &text);
    }
    for Problem { title, advice } in queue::problems(group) {
        add(Tone::Bad, title, &advice);
    }
    if group.has_hidden_partitions {
        let text =
            "The group has partitions of topics that you may not describe. The figures here leave them out.";
        add(Tone::Warn, "You see only part of this group".to_owned(), text);
    }
    if let Some(lost) = those(&|lag| deleted_unread([lag]) > 0) {
        let text = format!(
            "The group is {} short of the oldest that is still stored. The lag here counts only what can be read. The \
             LAG of Kafka's tools and of anabranch groups counts both.",
            format::counted(deleted_unread(lost.iter().copied()), "offset")
        );
        add(Tone::Bad, format!("Records of {} were deleted unread", names(&lost)), &text);
    }
    for topic in
        group.widths.iter().filter(|topic| topic.width < topic.wanted_width && !topic.obstacle.is_empty())
    {
        add(
            Tone::Warn,
            format!("The group cannot have more lanes of {}", topic.topic),
            &format::sentence(&topic.obstacle),
        );
    }
    if group.paused {
        add(Tone::Warn, "The group is paused".to_owned(), "Its members read nothing until it is resumed.");
        return findings;
    }
    if group.members.is_empty() {
        if Lag::of(&group.partitions).records > Some(0) {
            let text = "Start a consumer in this group, and it goes on from these offsets.";
            add(Tone::Warn, "The group has no members".to_owned(), text);
        }
        return findings;
    }
    if let Some(orphans) = those(&|lag| lag.member_id.is_empty() && is_behind(lag))
        && group.state() == anabranch_client::GroupState::Stable
    {
        let text = "Their offsets count as lag. If the group has moved to other topics, forget them with \
                    anabranch groups --delete-offsets.";
        add(Tone::Warn, format!("No member reads {}", names(&orphans)), text);
    }
    if group.r#type() == GroupType::Share {
        return findings;
    }
    let is_owned = |lag: &PartitionLag| !lag.member_id.is_empty();
    // Otherwise a member that is stuck on its first record would leave the group looking caught up.
    if let Some(uncounted) = those(&is_uncounted) {
        let text = "The totals leave such partitions out, though records may be waiting there.";
        add(Tone::Warn, format!("Nothing is committed for {}", names(&uncounted)), text);
    }
    if let Some([hottest, others @ ..]) = those(&|lag| is_owned(lag) && lag.lag_records.is_some()).as_deref()
        && let (Some(own), Some(rest)) = (hottest.lag_records, Lag::of(others.iter().copied()).records)
        && is_behind(hottest)
        && own / HOT_FACTOR > rest / others.len() as i64
    {
        let share = 100.0 * own as f64 / (own as f64 + rest as f64);
        let text = "One busy key or one slow member does that. More members help only if many keys share the \
                    partition, and then only with more lanes.";
        add(Tone::Warn, format!("{} is hot, with {share:.0}% of the lag", names(&[hottest])), text);
    }
    findings
}

fn stuck(group: &GroupDescription) -> Option<Finding> {
    let stuck = Vec::from_iter(group.partitions.iter().filter(|lag| lag.stuck && !lag.member_id.is_empty()));
    let first = stuck.first()?;
    let text = format!(
        "Records are waiting, and the offset of {} has not moved for 45 seconds. Its owner, {}, may be stuck on a record.",
        names(&[first]),
        format::brief(&first.member_id)
    );
    let record = Link::to("/group/skip").with("name", &group.group).with("topic", &first.topic);
    let record = Some(record.with("partition", first.partition));
    Some(Finding { tone: Tone::Bad, title: format!("No progress on {}", names(&stuck)), text, record })
}

fn names(partitions: &[&PartitionLag]) -> String {
    let name = |lag: &PartitionLag| format!("{}-{}", lag.topic, lag.partition);
    match partitions {
        [] => String::new(),
        [only] => name(only),
        [first, second] => format!("{} and {}", name(first), name(second)),
        [first, rest @ ..] => format!("{} and {} others", name(first), format::count(rest.len())),
    }
}

#[cfg(test)]
mod tests {
    use anabranch_client::{GroupMember, GroupState};

    use super::*;

    /// The titles for a group of one member whose partitions have these lags, after `change` to the first.
    fn titles(lags: &[i64], change: impl Fn(&mut PartitionLag)) -> Vec<String> {
        let mut group = GroupDescription::default();
        group.set_state(GroupState::Stable);
        group.members.push(GroupMember::default());
        #[allow(clippy::field_reassign_with_default, reason = "outside the servers it is non-exhaustive")]
        for (partition, records) in (0..).zip(lags) {
            let mut lag = PartitionLag::default();
            lag.topic = "t".into();
            lag.partition = partition;
            lag.member_id = "m".into();
            lag.lag_records = Some(*records);
            lag.lag_ms = Some(90_000);
            group.partitions.push(lag);
        }
        change(&mut group.partitions[0]);
        findings(&group).into_iter().map(|finding| finding.title).collect()
    }

    #[test]
    fn each_cause_is_named_with_its_partition() {
        assert_eq!(titles(&[100, 90, 110], |_| {}), [""; 0]);
        assert_eq!(titles(&[100], |_| {}), [""; 0]);
        assert_eq!(titles(&[5, 90, 5], |_| {}), ["t-1 is hot, with 90% of the lag"]);
        assert_eq!(titles(&[9, 9], |lag| lag.stuck = true), ["No progress on t-0"]);
        assert_eq!(titles(&[9, 9], |lag| lag.member_id.clear()), ["No member reads t-0"]);
        let begin = |lag: &mut PartitionLag| {
            lag.lag_records = None;
            lag.log_start_offset = Some(0);
            lag.log_end_offset = Some(9);
        };
        assert_eq!(titles(&[0, 0], begin), ["Nothing is committed for t-0"]);
        assert_eq!(titles(&[0], begin), ["Nothing is committed for t-0"]);
        let lose = |lag: &mut PartitionLag| {
            lag.committed_offset = Some(1);
            lag.log_start_offset = Some(2);
        };
        assert_eq!(titles(&[9, 9], lose), ["Records of t-0 were deleted unread"]);
    }
}
