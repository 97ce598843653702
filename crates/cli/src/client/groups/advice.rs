//! What `groups --describe` says of records that were deleted unread, of lanes, and of members that have nothing to read.

use anabranch_client::{Client, GroupDescription};
use anabranch_tasks::lag::deleted_unread;
use anabranch_tasks::lanes;

use crate::client::connection::Common;
use crate::client::output::{counted, flag};

/// Lines for standard error, with the commands that would help.
pub(super) async fn lines(client: &Client, group: &GroupDescription, common: &Common) -> Vec<String> {
    let alter = |setting: &str| {
        let configs = common.command_line("configs");
        format!("  {configs} --alter {} {}", flag("group", &group.group), flag("add-config", setting))
    };
    let mut lines = Vec::new();
    if deleted_unread(&group.partitions) > 0 {
        lines.push(
            "Records were deleted unread. LAG counts them, as on Kafka; the total gives them apart."
                .to_owned(),
        );
    }
    for topic in &group.widths {
        let name = &topic.topic;
        if !topic.obstacle.is_empty() && topic.width == topic.wanted_width {
            lines.push(format!("Some members have no lane of {name}: {}.", topic.obstacle));
        } else if !topic.obstacle.is_empty() {
            lines.push(format!(
                "{name} stays at width {}, not {}: {}.",
                topic.width, topic.wanted_width, topic.obstacle
            ));
        }
        if let Some(records) = topic.repeated_records.filter(|records| *records > 0) {
            let about = if topic.repeated_records_estimated { "about " } else { "" };
            lines.push(format!(
                "{name} was forced to narrow, which repeated {about}{}.",
                counted(records, "record")
            ));
        }
    }
    let idle = lanes::idle_members(group);
    let verb = if idle == 1 { "is" } else { "are" };
    let finding =
        format!("{idle} of the {} members of group '{}' {verb} idle", group.members.len(), group.group);
    if !lanes::unmatched_client_ids(group).is_empty() {
        // The description is already printed, and is worth having without the rest.
        if let Ok(rule) = lanes::rule_for_all(client, group).await {
            let rule = if rule.contains(',') { format!("[{rule}]") } else { rule };
            lines.push(
                "If no client outside the group has these client ids, this lets all members have lanes:"
                    .to_owned(),
            );
            lines.push(alter(&format!("{}={rule}", lanes::RULE)));
        }
    } else if idle > 0 && group.has_hidden_partitions && !lanes::idle_member_shares_a_topic(group) {
        lines.push(format!("{finding}."));
    } else if idle > 0 && group.partitions.iter().all(|lag| lag.member_id.is_empty()) {
        lines.push(format!("{finding}: no topic that it subscribes to exists."));
    } else if idle > 0 && !lanes::idle_member_shares_a_topic(group) {
        lines.push(format!("{finding}: no idle member subscribes to a topic that has partitions."));
    } else if idle > 0 {
        lines.push(format!("{finding}, since a partition has only one reader."));
        if lanes::would_gain_from_auto(group) {
            lines
                .push("Lanes would give them work, with every key still in order and no restart:".to_owned());
            lines.push(alter("lanes=auto"));
        }
    }
    if !lines.is_empty() {
        lines.insert(0, String::new());
    }
    lines
}
