//! What `groups --describe` says of members that have nothing to read.

use anabranch_client::{Client, GroupDescription, GroupState, TopicSummary};

use crate::client::connection::Common;
use crate::client::output::flag;

const USUAL_LANES: usize = 16;
const MAX_LANES: usize = 256;
/// Keys do not spread evenly, so each member should have a few lanes.
const LANES_PER_MEMBER: usize = 4;

pub(super) fn count(group: &GroupDescription) -> usize {
    if group.state() != GroupState::Stable || group.protocol_type != "consumer" {
        return 0;
    }
    let members = group.members.iter();
    members.filter(|member| member.assignment.iter().all(|topic| topic.partitions.is_empty())).count()
}

/// Lines for standard error, with the commands that would give the idle members work.
pub(super) async fn advice(client: &Client, group: &GroupDescription, common: &Common) -> Vec<String> {
    let (idle, members) = (count(group), group.members.len());
    if idle == 0 {
        return Vec::new();
    }
    let verb = if idle == 1 { "is" } else { "are" };
    let finding = format!("{idle} of the {members} members of group '{}' {verb} idle", group.group);
    let owned = group.partitions.iter().filter(|lag| !lag.member_id.is_empty());
    let Some(furthest_behind) = owned.max_by_key(|lag| lag.lag) else {
        return vec![String::new(), format!("{finding}: no topic that it subscribes to exists.")];
    };
    let mut lines = vec![String::new(), format!("{finding}, since a partition has only one reader.")];
    // The description is already printed, and is worth having without the rest.
    let topics = client.list_topics().await.unwrap_or_default();
    lines.extend(remedy(&topics, &furthest_behind.topic, group, common).into_iter().flatten());
    lines
}

fn remedy(
    topics: &[TopicSummary],
    old: &str,
    group: &GroupDescription,
    common: &Common,
) -> Option<Vec<String>> {
    let named = |name: &str| topics.iter().find(|topic| topic.name == name);
    let (old, members) = (named(old)?, group.members.len());
    let source = named(old.lanes.as_ref().map_or(&old.name, |view| &view.source))?;
    let serves = |partitions: usize| partitions >= members && partitions > old.partitions as usize;
    let existing = topics.iter().filter(|topic| {
        topic.lanes.as_ref().is_some_and(|view| view.source == source.name)
            && serves(topic.partitions as usize)
    });
    let (new, mut lines) = match existing.min_by_key(|topic| topic.partitions) {
        Some(topic) => {
            (topic.name.clone(), vec![format!("The lanes of {} have work for them all.", topic.name)])
        }
        None => {
            let wanted = (LANES_PER_MEMBER * members).div_ceil(source.partitions.max(1) as usize);
            let lanes = wanted.next_power_of_two().clamp(USUAL_LANES, MAX_LANES);
            serves(lanes * source.partitions as usize).then_some(())?;
            let names = [format!("lanes.{}", source.name), format!("lanes.{}.{lanes}", source.name)];
            let new = names.into_iter().find(|name| named(name).is_none())?;
            let (topics, source) = (common.command_line("topics"), flag("lanes-of", &source.name));
            let create = format!("  {topics} --create --topic {new} {source} --lanes {lanes}");
            (new, vec!["Lanes would give them work, with every key still in order:".to_owned(), create])
        }
    };
    lines.push(format!("Stop the consumers, carry their offsets over, and start them on {new}:"));
    lines.push(format!(
        "  {} --reset-offsets {} {} {} --execute",
        common.command_line("groups"),
        flag("group", &group.group),
        flag("topic", &new),
        flag("from-topic", &old.name),
    ));
    Some(lines)
}
