//! `anabranch redrive`, which sends dead letters back to where they came from.

use anabranch_tasks::redrive::{self, Cause, LetterId, Report, StoppedAt};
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
    /// Warn of and pass over a record that names no origin, or whose origin no longer exists
    #[arg(long)]
    skip_invalid: bool,
    /// Warn of and pass over a record that its topic refuses, as for its size or for lack of a key
    #[arg(long)]
    skip_refused: bool,
    /// Pass over this record of the dead-letter topic; may be repeated
    #[arg(long, value_name = "PARTITION:OFFSET")]
    pass_over: Vec<LetterId>,
    /// Send the records that an earlier run may or may not have written, although that can repeat them
    #[arg(long)]
    resend_unconfirmed: bool,

    #[command(flatten)]
    common: Common,
}

impl Redrive {
    pub(super) async fn run(self) -> Result<()> {
        let stop = signals::stop_requests()?;
        let client = self.common.connect(self.common.properties()?, "anabranch-redrive").await?;
        let mut task = redrive::Redrive::of(&client, &self.topic).await?;
        if task.topic() != self.topic {
            note(format_args!(
                "{} is a lane topic, so this redrives its source, {}",
                self.topic,
                task.topic()
            ));
        }
        if let Some(group) = &self.group {
            task.group.clone_from(group);
        }
        task.dry_run = self.dry_run;
        task.skip_invalid = self.skip_invalid;
        task.skip_refused = self.skip_refused;
        task.resend_unconfirmed = self.resend_unconfirmed;
        task.pass_over.clone_from(&self.pass_over);
        task.note = |line| note(line);
        let report = task.run(&client, &stop).await?;
        for unused in self.pass_over.iter().filter(|letter| !report.passed_over.contains(letter)) {
            note(format_args!(
                "warning: --pass-over {unused} did nothing, since the run met no unsent record there"
            ));
        }
        let printed = self.print(&task.group, &report);
        match (report.failure, report.stopped_at) {
            (Some(error), Some(stopped_at)) => fail(format!("{error} ({})", remedy(stopped_at))),
            (Some(error), None) => Err(error.into()),
            (None, _) => printed,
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
        let records = report.records();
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

fn remedy(StoppedAt { letter, cause }: StoppedAt) -> String {
    match cause {
        Cause::Invalid => format!("--pass-over {letter} leaves it out, and --skip-invalid all of its kind"),
        Cause::Refused => format!("--pass-over {letter} leaves it out, and --skip-refused all of its kind"),
        Cause::Unreachable => format!("run it again once that is mended, or add --pass-over {letter}"),
        Cause::Unconfirmed => {
            "another run finds out if it can; if not, --resend-unconfirmed sends them, perhaps twice"
                .to_owned()
        }
    }
}
