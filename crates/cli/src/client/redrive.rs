//! `anabranch redrive`, which sends dead letters back to where they came from.

use anabranch_tasks::redrive::{self, Report};
use serde_json::json;

use super::connection::Common;
use super::failure::{Result, fail};
use super::output::{Table, note};
use super::signals;

#[derive(Debug, clap::Args)]
pub(crate) struct Redrive {
    /// The dead-letter topic
    #[arg(long)]
    topic: String,
    /// The group that remembers what has been sent [default: redrive.TOPIC]
    #[arg(long)]
    group: Option<String>,
    /// Show what would go where, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Warn of and pass over a record that names no origin, or one that no longer exists
    #[arg(long)]
    skip_invalid: bool,

    #[command(flatten)]
    common: Common,
}

impl Redrive {
    pub(super) async fn run(self) -> Result<()> {
        let stop = signals::stop_requests()?;
        let client = self.common.connect(self.common.properties()?, "anabranch-redrive").await?;
        let task = redrive::Redrive {
            topic: self.topic.clone(),
            group: self.group.clone().unwrap_or_else(|| redrive::default_group(&self.topic)),
            dry_run: self.dry_run,
            skip_invalid: self.skip_invalid,
            note: |line| note(line),
        };
        let report = task.run(&client, &stop).await?;
        let printed = self.print(&task.group, &report);
        match report.failure {
            Some(error) if report.met_invalid => fail(format!("{error} (--skip-invalid passes over it)")),
            Some(error) => Err(error.into()),
            None => printed,
        }
    }

    fn print(&self, group: &str, report: &Report) -> Result<()> {
        let mut table = Table::new(&["TOPIC", "PARTITION", "RECORDS"]).narrow();
        let mut rows = Vec::new();
        for (destination, records) in &report.sent {
            table.row(&[&destination.topic(), &destination.partition(), records]);
            rows.push(json!({
                "topic": destination.topic(),
                "partition": destination.partition(),
                "records": records,
            }));
        }
        let records = report.sent.values().sum::<u64>();
        let skipped = report.skipped;
        let document = json!({
            "topic": self.topic,
            "group": group,
            "dry_run": self.dry_run,
            "records": records,
            "skipped": skipped,
            "destinations": rows,
        });
        self.common.output.print(if records == 0 { String::new() } else { table.render() }, document)?;
        let (sent, passed) = if self.dry_run { ("Would send", "skip") } else { ("Sent", "skipped") };
        let noun = if records == 1 { "record" } else { "records" };
        let rest = if skipped == 0 { String::new() } else { format!(", and {passed} {skipped}") };
        note(format_args!("{sent} {records} {noun} back{rest}"));
        Ok(())
    }
}
