//! A group's members that have nothing to read, and how lanes would give them work.

use std::collections::BTreeSet;

use anabranch_client::{
    Client, ConfigChange, ConfigScope, GroupDescription, GroupMember, GroupState, PartitionLag, Result,
    TopicWidth,
};

/// The config that says which Kafka clients belong to a group, and so are shown its lanes.
pub const RULE: &str = "lanes.client.ids";

/// None is idle during a rebalance, a switch or a pause, or in a group that is not for reading topics.
pub fn idle_members(group: &GroupDescription) -> usize {
    let is_switching = |topic: &TopicWidth| topic.width < topic.wanted_width && topic.obstacle.is_empty();
    if group.state() != GroupState::Stable
        || group.protocol_type != "consumer"
        || group.paused
        || group.widths.iter().any(is_switching)
    {
        return 0;
    }
    group.members.iter().filter(|member| is_idle(member)).count()
}

fn is_idle(member: &GroupMember) -> bool {
    !member.has_hidden_partitions && member.assignment.iter().all(|topic| topic.partitions.is_empty())
}

/// The partitions, with each that is read in lanes replaced by those.
pub fn unfolded(group: &GroupDescription) -> Vec<&PartitionLag> {
    let wide: BTreeSet<_> = group.lanes.iter().map(|lane| &lane.topic).collect();
    let mut rows: Vec<_> =
        group.partitions.iter().filter(|lag| !wide.contains(&lag.topic)).chain(&group.lanes).collect();
    rows.sort_by_key(|lag| (&lag.topic, lag.stored_partition, lag.partition));
    rows
}

/// Whether some idle member subscribes to a topic that another member reads. One that does not is idle for another reason
/// than a lack of partitions.
pub fn idle_member_shares_a_topic(group: &GroupDescription) -> bool {
    let owned = group.partitions.iter().filter(|lag| !lag.member_id.is_empty());
    let read: BTreeSet<_> = owned.map(|lag| &lag.topic).collect();
    let busy = group.members.iter().filter(|member| !is_idle(member));
    let patterns: BTreeSet<_> =
        busy.filter_map(|member| Some(&member.subscription.as_ref()?.pattern)).collect();
    let idle = group.members.iter().filter(|member| is_idle(member));
    idle.filter_map(|member| member.subscription.as_ref()).any(|subscription| {
        subscription.topics.iter().any(|topic| read.contains(topic))
            || !subscription.pattern.is_empty() && patterns.contains(&subscription.pattern)
    })
}

/// Whether `lanes=auto` would give idle members work: they share a topic, and have been offered no lanes of it.
pub fn would_gain_from_auto(group: &GroupDescription) -> bool {
    let has_reader = group.partitions.iter().any(|lag| !lag.member_id.is_empty() && !lag.lane);
    has_reader
        && idle_member_shares_a_topic(group)
        && group.widths.iter().all(|topic| topic.obstacle.is_empty())
}

/// Sets the group's config `lanes`.
pub async fn set_lanes(client: &Client, group: &str, lanes: &str) -> Result<()> {
    client.alter_configs(ConfigChange::new(ConfigScope::Group(group.to_owned())).set("lanes", lanes)).await
}

/// The client ids of the members that `lanes.client.ids` does not match.
pub fn unmatched_client_ids(group: &GroupDescription) -> BTreeSet<&str> {
    let ids: BTreeSet<_> = group.widths.iter().flat_map(|topic| &topic.unmatched_members).collect();
    let members = group.members.iter().filter(|member| ids.contains(&member.member_id));
    members.map(|member| member.client_id.as_str()).collect()
}

/// A value of [`RULE`] that matches every member, and all that it matches now.
pub async fn rule_for_all(client: &Client, group: &GroupDescription) -> Result<String> {
    let configs = client.describe_configs(ConfigScope::Group(group.group.clone())).await?;
    let present = configs.iter().find(|entry| entry.name == RULE).map_or("", |entry| &entry.value);
    let java_prefix = format!("consumer-{}-", group.group);
    let has_java = group.members.iter().any(|member| member.client_id.starts_with(&java_prefix));
    let mut patterns: Vec<_> = match present {
        // A value replaces the default, which those members rely on.
        "" if has_java => vec![format!("{java_prefix}*")],
        _ => present.split_terminator(',').map(str::to_owned).collect(),
    };
    // These would end a pattern or the list.
    patterns.extend(unmatched_client_ids(group).into_iter().map(|id| id.replace([',', '[', ']'], "*")));
    Ok(patterns.join(","))
}
