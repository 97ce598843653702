//! Shows the moves that the cluster makes by itself.

use std::time::Duration;

use anabranch_client::{AutomaticMoves, MoveReason, PlannedMove};
use indicatif::{HumanBytes, HumanDuration};
use serde_json::{Value, json};

use super::changes::{MAX_ROWS, excerpt};
use crate::client::output::{Table, joined};

/// Absent for a move that somebody asked for.
pub(super) fn reason(reason: MoveReason) -> Option<&'static str> {
    match reason {
        MoveReason::Balance => Some("balance"),
        MoveReason::Rebuild => Some("rebuild"),
        MoveReason::Unspecified => None,
    }
}

fn state(moves: &AutomaticMoves) -> String {
    match moves.starts_in_ms {
        _ if !moves.waits_for.is_empty() => format!("waits for {}", moves.waits_for),
        Some(ms) => format!("starts in {}", HumanDuration(Duration::from_millis(ms.unsigned_abs()))),
        None => "under way".to_owned(),
    }
}

pub(super) fn text(all: &[AutomaticMoves]) -> String {
    if all.is_empty() {
        return String::new();
    }
    let mut summary = Table::new(&["AUTOMATIC", "BROKERS", "MOVING", "PLANNED", "TO-COPY", "STATE"]).narrow();
    for moves in all {
        summary.row(&[
            &reason(moves.reason()).unwrap_or("unknown"),
            &joined(&moves.brokers, ","),
            &moves.moving_count,
            &moves.planned_count,
            &HumanBytes(moves.planned_bytes.unsigned_abs()),
            &state(moves),
        ]);
    }
    let mut text = format!("\n{}", summary.render());
    for moves in all.iter().filter(|moves| moves.planned_count > 0) {
        let mut table = Table::new(&["PLANNED", "FROM", "TO", "SIZE"]).narrow();
        for one in moves.planned.iter().take(MAX_ROWS) {
            let name = format!("{}-{}", one.topic, one.partition);
            table.row(&[&name, &one.from_broker, &one.to_broker, &HumanBytes(one.size_bytes.unsigned_abs())]);
        }
        text += &format!("\n{}", excerpt(&table, moves.planned.len(), moves.planned_count));
    }
    text
}

pub(super) fn to_json(moves: &AutomaticMoves) -> Value {
    let planned = |one: &PlannedMove| {
        json!({
            "topic": one.topic,
            "partition": one.partition,
            "from_broker": one.from_broker,
            "to_broker": one.to_broker,
            "size_bytes": one.size_bytes,
        })
    };
    json!({
        "reason": reason(moves.reason()),
        "brokers": moves.brokers,
        "waits_for": Some(&moves.waits_for).filter(|text| !text.is_empty()),
        "starts_in_ms": moves.starts_in_ms,
        "moving_count": moves.moving_count,
        "planned": {
            "count": moves.planned_count,
            "bytes": moves.planned_bytes,
            "partitions": moves.planned.iter().map(planned).collect::<Value>(),
        },
    })
}
