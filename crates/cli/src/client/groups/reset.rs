//! `groups --reset-offsets`: where to move offsets, and whether to do it.

use std::path::PathBuf;

use anabranch_client::{OffsetReset, ResetOutcome, ResetTarget, Selection};
use anabranch_tasks::time::datetime_ms;
use clap::ArgGroup;
use jiff::Timestamp;
use serde_json::json;

use super::Groups;
use super::offsets_file::{self, Row};
use crate::client::failure::{Context, Failures, Result, fail};
use crate::client::output::{Format, Table, note};
use crate::client::text_file;

#[derive(Debug, clap::Args)]
#[group(conflicts_with_all = ["list", "describe", "delete", "delete_offsets"])]
#[command(next_help_heading = "With --reset-offsets", group(ArgGroup::new("target")))]
pub(super) struct Reset {
    /// To the oldest record
    #[arg(long, group = "target")]
    to_earliest: bool,
    /// To the end
    #[arg(long, group = "target")]
    to_latest: bool,
    /// To the committed offset, or the end if there is none
    #[arg(long, group = "target")]
    to_current: bool,
    /// To this offset, or the nearer end of the partition
    #[arg(long, group = "target", value_name = "OFFSET", allow_negative_numbers = true)]
    to_offset: Option<i64>,
    /// By this many records; back if negative
    #[arg(long, group = "target", value_name = "N", allow_negative_numbers = true)]
    shift_by: Option<i64>,
    /// To the first record at or after a time such as 2025-01-31T09:00:00.000, in UTC unless it has an offset
    #[arg(long, group = "target", value_name = "TIME", value_parser = datetime_ms)]
    to_datetime: Option<i64>,
    /// To this long before now, such as PT15M or P1DT12H
    #[arg(long, group = "target", value_name = "DURATION", value_parser = duration_ms)]
    by_duration: Option<i64>,
    /// To the offsets in a CSV file, as --export writes it
    #[arg(long, group = "target", value_name = "FILE", conflicts_with = "topic")]
    from_file: Option<PathBuf>,
    /// To the group's place in this topic, when one of the two has the other's lanes or both have one source's
    #[arg(long, group = "target", value_name = "OTHER", requires = "topic")]
    from_topic: Option<String>,
    /// Only show the new offsets, which is the default
    #[arg(long, conflicts_with = "execute")]
    pub(super) dry_run: bool,
    /// Store the new offsets
    #[arg(long)]
    pub(super) execute: bool,
    /// Create the group as a share group, if it does not exist
    #[arg(long, conflicts_with = "all_groups")]
    share: bool,
    /// Print the new offsets as CSV
    #[arg(long)]
    export: bool,
}

impl Reset {
    pub(super) async fn run(&self, groups: &Groups) -> Result<()> {
        if self.export && groups.common.output == Format::Json {
            return fail("--export writes CSV, so it cannot be used with --output json");
        }
        if self.from_file.is_none() && groups.topic.is_empty() && !groups.all_topics {
            return fail("--reset-offsets needs --topic or --all-topics");
        }
        let client = groups.common.connect_admin().await?;
        let mut names = groups.names(&client).await?;
        // Only Kafka's protocol writes to the group with the empty id.
        names.retain(|name| !(groups.all_groups && name.is_empty()));
        let resets = self.plan(groups, &names)?;
        self.warn_unless_executed();

        let mut table = Table::new(&["GROUP", "TOPIC", "PARTITION", "NEW-OFFSET"]);
        let mut csv = String::new();
        let mut json = Vec::new();
        let mut failures = Failures::default();
        for (group, reset) in resets {
            let outcome = client.reset_offsets(reset.share(self.share).dry_run(!self.execute)).await;
            let Ok(outcome) = outcome.map_err(|error| failures.add(error)) else { continue };
            if self.from_topic.is_some() {
                explain_move(group, &outcome);
            }
            for moved in outcome.offsets {
                table.row(&[group, &moved.topic, &moved.partition, &moved.new_offset]);
                json.push(json!({
                    "group": group,
                    "topic": moved.topic,
                    "partition": moved.partition,
                    "old_offset": moved.old_offset,
                    "new_offset": moved.new_offset,
                    "executed": self.execute,
                    "group_repeated_records": outcome.repeated_records,
                }));
                let group = (groups.group.len() != 1).then(|| group.clone());
                csv +=
                    &Row { group, topic: moved.topic, partition: moved.partition, offset: moved.new_offset }
                        .to_csv();
            }
        }
        let text = if self.export || json.is_empty() { csv } else { format!("\n{}", table.render()) };
        let printed = groups.common.output.print(text, json);
        failures.finish().and(printed)
    }

    pub(super) fn warn_unless_executed(&self) {
        if !self.execute && !self.dry_run {
            note("warning: nothing is changed without --execute");
        }
    }

    /// Each group's reset. All are worked out first, so that a bad file changes nothing.
    fn plan<'a>(&self, groups: &Groups, names: &'a [String]) -> Result<Vec<(&'a String, OffsetReset)>> {
        if let Some(other) = &self.from_topic {
            let ([chosen], false) =
                (groups.topic.as_slice(), groups.topic.iter().any(|one| !one.partitions.is_empty()))
            else {
                return fail("--from-topic takes one --topic, with no partitions");
            };
            return Ok(names
                .iter()
                .map(|name| (name, OffsetReset::new(name).carry_over(other, &chosen.topic)))
                .collect());
        }
        let Some(path) = &self.from_file else {
            let target = self.target();
            let reset = |name| match OffsetReset::new(name) {
                reset if groups.all_topics => reset.all_topics(target),
                reset => {
                    groups.selections().into_iter().fold(reset, |reset, chosen| reset.select(chosen, target))
                }
            };
            return Ok(names.iter().map(|name| (name, reset(name))).collect());
        };
        let file = path.display();
        let rows = offsets_file::parse(&text_file::read(path)?).context(&file)?;
        if groups.group.len() != 1 && rows.iter().any(|row| row.group.is_none()) {
            return fail(format!("{file} has no group column, so it needs exactly one --group"));
        }
        let mut resets = Vec::new();
        for name in names {
            let mut own =
                rows.iter().filter(|row| row.group.as_ref().is_none_or(|group| group == name)).peekable();
            if own.peek().is_some() {
                let select = |reset: OffsetReset, row: &Row| {
                    reset.select(
                        Selection::partition(&row.topic, row.partition),
                        ResetTarget::Offset(row.offset),
                    )
                };
                resets.push((name, own.fold(OffsetReset::new(name), select)));
            } else if !groups.all_groups {
                return fail(format!("{file} has no offsets for group '{name}'"));
            }
        }
        let mut others: Vec<_> =
            rows.iter().flat_map(|row| &row.group).filter(|group| !names.contains(group)).collect();
        others.sort_unstable();
        others.dedup();
        for group in others {
            note(format_args!("warning: the rows of group '{group}' are skipped; name it with --group"));
        }
        Ok(resets)
    }

    fn target(&self) -> ResetTarget {
        let before_now = |ms: i64| Timestamp::now().as_millisecond().saturating_sub(ms);
        let time_ms = self.to_datetime.or(self.by_duration.map(before_now));
        (self.to_earliest.then_some(ResetTarget::Earliest))
            .or(self.to_latest.then_some(ResetTarget::Latest))
            .or(self.to_offset.map(ResetTarget::Offset))
            .or(self.shift_by.map(ResetTarget::ShiftBy))
            .or(time_ms.map(|ms| ResetTarget::Timestamp(ms.max(0))))
            .unwrap_or(ResetTarget::Current)
    }
}

fn explain_move(group: &str, outcome: &ResetOutcome) {
    let about = if outcome.repeated_records_estimated { "about " } else { "" };
    note(match outcome.repeated_records {
        Some(1) => format!("Group '{group}' skips no record, and will read {about}1 record again."),
        Some(count) => {
            format!("Group '{group}' skips no record, and will read {about}{count} records again.")
        }
        None => {
            format!("Group '{group}' skips no record. A leader could not say how many it will read again.")
        }
    });
}

fn duration_ms(text: &str) -> Result<i64, &'static str> {
    anabranch_cluster::duration_ms(text)
        .ok_or("expected days, hours, minutes and seconds, such as PT15M or P1DT12H")
}
