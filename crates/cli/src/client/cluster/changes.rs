//! Prints what a command did to partitions.

use anabranch_client::{ChangedPartition, ErrorCode, PartitionChanges};
use serde_json::{Value, json};

use crate::client::failure::{Failures, Result};
use crate::client::output::{Format, Table, joined, note, or_dash, printable};

/// How many rows of a list the text shows. JSON has all that the cluster lists.
pub(super) const MAX_ROWS: usize = 20;

/// A table of the first rows of a list, and how many more there are.
pub(super) fn excerpt(table: &Table, listed: usize, count: i32) -> String {
    match usize::try_from(count).unwrap_or(0).saturating_sub(listed.min(MAX_ROWS)) {
        0 => table.render(),
        more => format!("{}... and {more} more\n", table.render()),
    }
}

pub(super) struct Changes(pub(super) PartitionChanges);

impl Changes {
    pub(super) fn print(&self, output: Format, title: &str) -> Result<()> {
        self.print_with(output, title, "REPLICAS", |one| joined(&one.replicas, ","))
    }

    pub(super) fn print_leaders(&self, output: Format) -> Result<()> {
        self.print_with(output, "Leaders elected", "LEADER", |one| or_dash(one.leader))
    }

    /// Fails if a partition was refused, unless it was as wanted already.
    fn print_with(
        &self,
        output: Format,
        title: &str,
        column: &str,
        cell: fn(&ChangedPartition) -> String,
    ) -> Result<()> {
        let PartitionChanges { changed_count, changed, refused, notes, .. } = &self.0;
        let mut text = format!("{title}: {changed_count}\n");
        if !changed.is_empty() {
            let mut table = Table::new(&["TOPIC", "PARTITION", column]);
            changed
                .iter()
                .take(MAX_ROWS)
                .for_each(|one| table.row(&[&one.topic, &one.partition, &cell(one)]));
            text += &excerpt(&table, changed.len(), *changed_count);
        }
        notes.iter().for_each(|line| note(printable(line)));
        let partitions = changed.iter().map(|one| {
            json!({ "topic": one.topic, "partition": one.partition, "replicas": one.replicas, "leader": one.leader })
        });
        let printed = output
            .print(text, json!({ "count": changed_count, "partitions": partitions.collect::<Value>() }));

        let mut failures = Failures::default();
        for one in refused {
            match (&one.error, one.partition) {
                (Some(error), _) if error.code() == ErrorCode::ElectionNotNeeded => {}
                (Some(error), Some(index)) => {
                    failures.add(format_args!("{}-{index}: {}", one.topic, error.message))
                }
                (Some(error), None) => failures.add(&error.message),
                (None, _) => {}
            }
        }
        failures.finish().and(printed)
    }
}
