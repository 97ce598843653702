//! What `groups --describe` says of members that have nothing to read.

use anabranch_client::{Client, GroupDescription};
use anabranch_tasks::lanes::{self, Remedy};

use crate::client::connection::Common;
use crate::client::output::flag;

/// Lines for standard error, with the commands that would give the idle members work.
pub(super) async fn advice(client: &Client, group: &GroupDescription, common: &Common) -> Vec<String> {
    let idle = lanes::idle_members(group);
    let members = group.members.len();
    if idle == 0 {
        return Vec::new();
    }
    let verb = if idle == 1 { "is" } else { "are" };
    let finding = format!("{idle} of the {members} members of group '{}' {verb} idle", group.group);
    let Some(old) = lanes::furthest_behind(group) else {
        return vec![String::new(), format!("{finding}: no topic that it subscribes to exists.")];
    };
    let mut lines = vec![String::new(), format!("{finding}, since a partition has only one reader.")];
    // The description is already printed, and is worth having without the rest.
    let topics = client.list_topics().await.unwrap_or_default();
    let Some(Remedy { topic: new, source, lanes, .. }) = lanes::remedy(&topics, old, members) else {
        return lines;
    };
    match lanes {
        None => lines.push(format!("The lanes of {new} have work for them all.")),
        Some(lanes) => {
            let topics = common.command_line("topics");
            let source = flag("lanes-of", &source);
            lines.push("Lanes would give them work, with every key still in order:".to_owned());
            lines.push(format!("  {topics} --create --topic {new} {source} --lanes {lanes}"));
        }
    }
    lines.push(format!("Stop the consumers, carry their offsets over, and start them on {new}:"));
    lines.push(format!(
        "  {} --reset-offsets {} {} {} --execute",
        common.command_line("groups"),
        flag("group", &group.group),
        flag("topic", &new),
        flag("from-topic", old),
    ));
    lines
}
