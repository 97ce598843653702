//! `groups --pause`, `--resume`, `--narrow` and `--skip`, which act on a group while its members run.

use std::time::{Duration, Instant};

use anabranch_client::{Client, GroupDescription};
use anabranch_consumer::TopicPartition;
use anabranch_tasks::skip::Obstacle;
use serde_json::json;

use super::Groups;
use crate::client::failure::{Result, fail};
use crate::client::output::{Table, note, or_dash, printable};

/// A member finishes the records in hand before it gives up a partition.
const RELEASE_TIME_LIMIT: Duration = Duration::from_secs(60);
const CHECK_INTERVAL: Duration = Duration::from_millis(200);
const SHOWN_BYTES: usize = 1024;

impl Groups {
    pub(super) async fn set_paused(&self, client: &Client) -> Result<()> {
        let names = self.names(client).await?;
        for name in &names {
            if self.pause { client.pause_group(name).await? } else { client.resume_group(name).await? }
        }
        let deadline = Instant::now() + RELEASE_TIME_LIMIT;
        let mut text = String::new();
        let state = if self.pause { "paused" } else { "resumed" };
        for name in &names {
            while self.pause
                && let Some(member) = an_owner(&client.describe_group(name).await?)
            {
                if Instant::now() > deadline {
                    return fail(format!(
                        "group '{name}' is paused, but member {member} has yet to give up its partitions"
                    ));
                }
                tokio::time::sleep(CHECK_INTERVAL).await;
            }
            text += &format!("Group '{}' is {state}.\n", printable(name));
        }
        self.common.output.print(text, json!({ state: names }))
    }

    pub(super) async fn narrow(&self, client: &Client) -> Result<()> {
        self.reset.warn_unless_executed();
        let mut table = Table::new(&["GROUP", "TOPIC", "WIDTH", "NEW-WIDTH", "REPEATED-RECORDS"]);
        let mut json = Vec::new();
        for name in self.names(client).await? {
            let topics = client.narrow_group(&name, !self.reset.execute).await?;
            let deadline = Instant::now() + RELEASE_TIME_LIMIT;
            // A new coordinator would not know of the order, so it is repeated until it has been carried out.
            while self.reset.execute && !client.narrow_group(&name, false).await?.is_empty() {
                if Instant::now() > deadline {
                    return fail(format!(
                        "group '{name}' narrows once its members have given up their lanes"
                    ));
                }
                tokio::time::sleep(CHECK_INTERVAL).await;
            }
            if topics.is_empty() {
                note(format_args!(
                    "Group '{name}' is not waiting to narrow. Its config `lanes` sets its width."
                ));
            }
            for topic in topics {
                let about = if topic.repeated_records_estimated { "~" } else { "" };
                let repeats = or_dash(topic.repeated_records.map(|records| format!("{about}{records}")));
                table.row(&[&name, &topic.topic, &topic.width, &topic.wanted_width, &repeats]);
                json.push(json!({
                    "group": name,
                    "topic": topic.topic,
                    "width": topic.width,
                    "new_width": topic.wanted_width,
                    "repeated_records": topic.repeated_records,
                    "repeated_records_estimated": topic.repeated_records_estimated,
                    "executed": self.reset.execute,
                }));
            }
        }
        let text = if json.is_empty() { String::new() } else { format!("\n{}", table.render()) };
        self.common.output.print(text, json)
    }

    pub(super) async fn skip(&self, client: &Client) -> Result<()> {
        let [group] = self.group.as_slice() else { return fail("--skip takes one --group") };
        let chosen = match self.topic.as_slice() {
            [one] if one.partitions.len() == 1 => TopicPartition::new(&one.topic, one.partitions[0]),
            _ => return fail("--skip takes one partition or lane, as --topic TOPIC:PARTITION"),
        };
        if self.dead_letter_topic.as_deref() == Some(chosen.topic()) {
            return fail(
                "--dead-letter-topic must be another topic, or the group would get the record again",
            );
        }
        let obstacle = Obstacle::find(client, group, &chosen).await?;
        let is_real = !self.reset.dry_run;
        if is_real {
            if let Some(topic) = &self.dead_letter_topic {
                obstacle.copy_to(client, topic).await?;
            }
            obstacle.skip(client).await?;
        }
        let record = &obstacle.record;
        let verb = if is_real { "skipped" } else { "would skip" };
        let mut text = format!(
            "Group '{}' {verb} offset {} of {}.\n",
            printable(group),
            record.offset(),
            obstacle.assigned
        );
        text += &format!("  key:   {}\n  value: {}\n", shown(record.key()), shown(record.value()));
        if let Some(topic) = self.dead_letter_topic.as_ref().filter(|_| is_real) {
            text += &format!("It was copied to {topic}.\n");
        }
        let json = json!({
            "group": group,
            "topic": record.topic(),
            "partition": obstacle.assigned.partition(),
            "stored_partition": record.partition(),
            "offset": record.offset(),
            "timestamp_ms": record.timestamp_ms(),
            "key": record.key().map(String::from_utf8_lossy),
            "value": record.value().map(String::from_utf8_lossy),
            "dead_letter_topic": self.dead_letter_topic,
            "executed": is_real,
        });
        self.common.output.print(text, json)
    }
}

fn an_owner(group: &GroupDescription) -> Option<&str> {
    let mut members = group.members.iter();
    let owner = members.find(|member| member.assignment.iter().any(|topic| !topic.partitions.is_empty()))?;
    Some(&owner.member_id)
}

/// The start of a key or a value, safe for a terminal.
fn shown(bytes: Option<&[u8]>) -> String {
    let Some(bytes) = bytes else { return "null".to_owned() };
    let start = printable(&String::from_utf8_lossy(&bytes[..bytes.len().min(SHOWN_BYTES)]));
    if bytes.len() > SHOWN_BYTES { format!("{start}... ({} bytes)", bytes.len()) } else { start }
}
