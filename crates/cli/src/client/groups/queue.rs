//! `groups --describe` for a share group.

use anabranch_client::{GroupDescription, QueueState};
use anabranch_tasks::queue::{self, Problem, Totals};
use serde_json::{Value, json};

use super::describe::seconds;
use crate::client::output::{Table, counted, or_dash};

/// Such as `Total: 120 waiting (20 delayed), 8 in flight, 3 retried, 1 dead-lettered, oldest 3.5 s; 4 members, 1 partition`.
pub(super) fn totals(group: &GroupDescription) -> String {
    let Totals { waiting, in_flight, delayed, blocked, retried, dead_lettered, oldest_ms } =
        queue::totals(group);
    let mut line = waiting
        .map_or("Total: an unknown number waiting".to_owned(), |count| format!("Total: {count} waiting"));
    let parts =
        [(delayed, "delayed"), (blocked, "behind their keys")].into_iter().filter(|(count, _)| *count > 0);
    let parts: Vec<_> = parts.map(|(count, state)| format!("{count} {state}")).collect();
    if !parts.is_empty() {
        line += &format!(" ({})", parts.join(", "));
    }
    line += &format!(", {in_flight} in flight, {retried} retried, {dead_lettered} dead-lettered");
    if let Some(oldest_ms) = oldest_ms {
        line += &format!(", oldest {:.1} s", seconds(oldest_ms));
    }
    line += &format!(
        "; {}, {}",
        counted(group.members.len(), "member"),
        counted(group.partitions.len(), "partition")
    );
    if group.has_hidden_partitions {
        line += "; without the topics that you may not describe";
    }
    line
}

/// It begins with the columns of `kafka-share-groups.sh`.
pub(super) fn offsets(group: &GroupDescription, verbose: bool) -> Table {
    let usual = ["GROUP", "TOPIC", "PARTITION", "START-OFFSET", "LAG"];
    let ours = ["WAITING", "IN-FLIGHT", "RETRIED", "DEAD-LETTERED", "OLDEST-SECONDS"];
    let extra = ["DELAYED", "BLOCKED", "DISCARDED", "EXPIRED", "LOG-END-OFFSET"];
    let mut table = Table::new(&[usual, ours, extra].concat()).only_if(verbose, &extra);
    for lag in &group.partitions {
        let figure = |of: fn(&QueueState) -> i64| or_dash(lag.queue.as_ref().map(of));
        table.row(&[
            &group.group,
            &lag.topic,
            &lag.partition,
            &or_dash(lag.committed_offset),
            &or_dash(lag.lag),
            &or_dash(lag.queue.as_ref().and_then(|queue| queue.waiting)),
            &figure(|queue| queue.in_flight),
            &figure(|queue| queue.retried),
            &figure(|queue| queue.dead_lettered),
            &or_dash(lag.lag_ms.map(|ms| format!("{:.1}", seconds(ms)))),
            &figure(|queue| queue.delayed),
            &figure(|queue| queue.blocked),
            &figure(|queue| queue.discarded),
            &figure(|queue| queue.expired),
            &or_dash(lag.log_end_offset),
        ]);
    }
    table
}

pub(super) fn state_json(queue: &QueueState) -> Value {
    json!({
        "waiting": queue.waiting,
        "in_flight": queue.in_flight,
        "delayed": queue.delayed,
        "blocked": queue.blocked,
        "dead_letters_pending": queue.dead_letters_pending,
        "is_full": queue.is_full,
        "dead_letter_error": Some(&queue.dead_letter_error).filter(|error| !error.is_empty()),
        "retried": queue.retried,
        "dead_lettered": queue.dead_lettered,
        "discarded": queue.discarded,
        "expired": queue.expired,
    })
}

/// Lines for standard error.
pub(super) fn advice(group: &GroupDescription) -> impl Iterator<Item = String> {
    queue::problems(group).into_iter().map(|Problem { title, advice }| format!("{title}. {advice}"))
}
