//! How many dead letters went where.

use std::collections::BTreeMap;

use anabranch_consumer::TopicPartition;
use serde_json::json;

use crate::client::failure::Result;
use crate::client::output::{Format, Table, note};

#[derive(Debug, Default)]
pub(super) struct Report {
    sent: BTreeMap<TopicPartition, u64>,
    pub(super) skipped: u64,
}

impl Report {
    pub(super) fn count(&mut self, destination: TopicPartition) {
        *self.sent.entry(destination).or_default() += 1;
    }

    pub(super) fn print(&self, format: Format, topic: &str, group: &str, dry_run: bool) -> Result<()> {
        let (mut table, mut rows) = (Table::new(&["TOPIC", "PARTITION", "RECORDS"]).narrow(), Vec::new());
        for (destination, records) in &self.sent {
            table.row(&[&destination.topic(), &destination.partition(), records]);
            rows.push(json!({
                "topic": destination.topic(),
                "partition": destination.partition(),
                "records": records,
            }));
        }
        let (records, skipped) = (self.sent.values().sum::<u64>(), self.skipped);
        let document = json!({
            "topic": topic,
            "group": group,
            "dry_run": dry_run,
            "records": records,
            "skipped": skipped,
            "destinations": rows,
        });
        format.print(if records == 0 { String::new() } else { table.render() }, document)?;
        let (sent, passed) = if dry_run { ("Would send", "skip") } else { ("Sent", "skipped") };
        let noun = if records == 1 { "record" } else { "records" };
        let rest = if skipped == 0 { String::new() } else { format!(", and {passed} {skipped}") };
        note(format_args!("{sent} {records} {noun} back{rest}"));
        Ok(())
    }
}
