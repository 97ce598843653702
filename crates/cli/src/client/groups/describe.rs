//! `groups --describe`: a group's offsets, members or state.

use anabranch_client::{
    Client, ErrorCode, GroupDescription, GroupMember, GroupState, GroupType, PartitionLag, TopicPartitions,
};
use anabranch_tasks::lag::deleted_unread;
use anabranch_tasks::lanes::{idle_members, unfolded};
use serde_json::{Value, json};

use super::{advice, queue, state_name, type_name};
use crate::client::connection::Common;
use crate::client::failure::{Failures, Result};
use crate::client::output::{Table, counted, joined, note, or_dash};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum View {
    Offsets,
    /// As `Offsets`, with a partition's lanes in its place.
    Lanes,
    Members,
    State,
}

pub(super) async fn run(
    client: &Client,
    names: &[String],
    view: View,
    verbose: bool,
    common: &Common,
) -> Result<()> {
    let mut text = String::new();
    let mut json = Vec::new();
    let mut failures = Failures::default();
    let mut notes = Vec::new();
    for name in names {
        let group = match client.describe_group(name).await {
            Ok(group) => group,
            Err(error) => {
                let may_go_on = error.code() == ErrorCode::UnknownGroup;
                failures.add(error);
                if may_go_on {
                    continue;
                }
                break;
            }
        };
        let is_queue = group.r#type() == GroupType::Share;
        let kind = if is_queue { "Share" } else { "Consumer" };
        match group.state() {
            GroupState::Empty => note(format_args!("{kind} group '{name}' has no active members.")),
            GroupState::Stable => {}
            _ => note(format_args!("Warning: {kind} group '{name}' is rebalancing.")),
        }
        let has_offsets = matches!(view, View::Offsets | View::Lanes);
        if has_offsets {
            for lag in &group.partitions {
                if let Some(error) = &lag.error {
                    failures.add(format_args!(
                        "the lag of {}-{} is unknown: {}",
                        lag.topic, lag.partition, error.message
                    ));
                }
            }
        }
        let table = match view {
            _ if has_offsets && group.partitions.is_empty() => None,
            _ if has_offsets && is_queue => Some(queue::offsets(&group, verbose)),
            View::Offsets | View::Lanes => Some(offsets(&group, view, verbose)),
            View::Members => (!group.members.is_empty()).then(|| members(&group, verbose)),
            View::State => Some(state(&group, verbose)),
        };
        if let Some(table) = table {
            // Kafka's tool leaves this line blank, so scripts that skip it still find the table.
            let first_line = match (has_offsets, is_queue) {
                (false, _) => String::new(),
                (true, false) => totals(&group),
                (true, true) => queue::totals(&group),
            };
            text += &format!("{first_line}\n{}", table.render());
        }
        json.push(group_json(&group));
        notes.extend(queue::advice(&group));
        notes.extend(advice::lines(client, &group, common).await);
    }
    let printed = common.output.print(text, json);
    notes.iter().for_each(note);
    failures.finish().and(printed)
}

/// Such as `Total: lag 120 records, 3.5 s behind; 12 members, 3 partitions in 12 lanes; 1 stuck`.
fn totals(group: &GroupDescription) -> String {
    let rows = &group.partitions;
    let about = if rows.iter().any(|lag| lag.lag_records_estimated) { "about " } else { "" };
    let records = rows.iter().filter_map(|lag| lag.lag_records).reduce(i64::saturating_add);
    let behind = seconds(rows.iter().filter_map(|lag| lag.lag_ms).max().unwrap_or(0));
    let has_unknown_age = rows.iter().any(|lag| lag.lag_records > Some(0) && lag.lag_ms.is_none());
    let mut line = match records {
        Some(records) if has_unknown_age => {
            format!("Total: lag {about}{}, of unknown age", counted(records, "record"))
        }
        Some(records) => format!("Total: lag {about}{}, {behind:.1} s behind", counted(records, "record")),
        None => "Total: lag unknown".to_owned(),
    };
    let deleted = deleted_unread(rows);
    if deleted > 0 {
        line += &format!(", and {deleted} deleted unread");
    }
    line += &format!("; {}, {}", counted(group.members.len(), "member"), counted(rows.len(), "partition"));
    if !group.lanes.is_empty() {
        line += &format!(" in {}", counted(group.lanes.len(), "lane"));
    }
    let stuck = unfolded(group).iter().filter(|lag| lag.stuck).count();
    if stuck > 0 {
        line += &format!("; {stuck} stuck");
    }
    if group.paused {
        line += "; paused";
    }
    if group.has_hidden_partitions {
        line += "; without the topics that you may not describe";
    }
    line
}

fn offsets(group: &GroupDescription, view: View, verbose: bool) -> Table {
    let titles = [
        "GROUP",
        "TOPIC",
        "PARTITION",
        "LEADER-EPOCH",
        "CURRENT-OFFSET",
        "LOG-END-OFFSET",
        "LAG",
        "CONSUMER-ID",
        "HOST",
        "CLIENT-ID",
        "LAG-RECORDS",
        "LAG-SECONDS",
        "LAST-COMMIT",
        "STORED-PARTITION",
        "STUCK",
    ];
    let rows = if view == View::Lanes { unfolded(group) } else { group.partitions.iter().collect() };
    // A lane's LAG counts its neighbours' records too, and would mislead on its own.
    let has_lanes = !group.lanes.is_empty() || rows.iter().any(|lag| lag.lane);
    let mut table = Table::new(&titles)
        .only_if(verbose, &["LEADER-EPOCH", "LAST-COMMIT"])
        .only_if(has_lanes, &["LAG-RECORDS"])
        .only_if(view == View::Lanes, &["STORED-PARTITION"])
        .only_if(rows.iter().any(|lag| lag.stuck), &["STUCK"]);
    for lag in rows {
        let owner = owner(group, lag);
        table.row(&[
            &group.group,
            &lag.topic,
            &lag.partition,
            &or_dash(lag.committed_leader_epoch),
            &or_dash(lag.committed_offset),
            &or_dash(lag.log_end_offset),
            &or_dash(lag.lag),
            &or_dash(Some(&lag.member_id)),
            &or_dash(owner.map(host)),
            &or_dash(owner.map(|owner| &owner.client_id)),
            &or_dash(
                lag.lag_records
                    .map(|records| format!("{}{records}", if lag.lag_records_estimated { "~" } else { "" })),
            ),
            &or_dash(lag.lag_ms.map(|ms| format!("{:.1}", seconds(ms)))),
            &or_dash(lag.since_last_commit_ms.map(ago)),
            &or_dash(lag.stored_partition),
            &or_dash(lag.stuck.then_some("STUCK")),
        ]);
    }
    table
}

fn members(group: &GroupDescription, verbose: bool) -> Table {
    let extra = ["CURRENT-EPOCH", "CURRENT-ASSIGNMENT", "TARGET-EPOCH", "TARGET-ASSIGNMENT", "LAST-COMMIT"];
    let usual = ["GROUP", "CONSUMER-ID", "GROUP-INSTANCE-ID", "HOST", "CLIENT-ID", "#PARTITIONS", "#LANES"];
    let has_static_member = group.members.iter().any(|member| !member.instance_id.is_empty());
    let mut table = Table::new(&[&usual[..], &extra].concat())
        .only_if(verbose, &extra)
        .only_if(!group.lanes.is_empty(), &["#LANES"])
        .only_if(has_static_member, &["GROUP-INSTANCE-ID"]);
    let assignment = |topics: &[TopicPartitions]| {
        let topics = topics.iter().map(|owned| format!("{}:{}", owned.topic, joined(&owned.partitions, ",")));
        or_dash(Some(joined(topics, ";")))
    };
    for member in &group.members {
        table.row(&[
            &group.group,
            &member.member_id,
            &or_dash(Some(&member.instance_id)),
            &host(member),
            &or_dash(Some(&member.client_id)),
            &member.assignment.iter().map(|owned| owned.partitions.len()).sum::<usize>(),
            &member.lanes.iter().map(|owned| owned.partitions.len()).sum::<usize>(),
            &or_dash(epoch(group, member.member_epoch)),
            &assignment(&member.assignment),
            &or_dash(epoch(group, group.epoch)),
            &assignment(&member.target_assignment),
            &or_dash(member.since_last_commit_ms.map(ago)),
        ]);
    }
    table
}

fn state(group: &GroupDescription, verbose: bool) -> Table {
    let titles = [
        "GROUP",
        "COORDINATOR (ID)",
        "ASSIGNMENT-STRATEGY",
        "STATE",
        "GROUP-EPOCH",
        "TARGET-ASSIGNMENT-EPOCH",
        "#MEMBERS",
        "LAST-REBALANCE",
        "CAUSE",
    ];
    let mut table = Table::new(&titles)
        .only_if(verbose, &["GROUP-EPOCH", "TARGET-ASSIGNMENT-EPOCH", "LAST-REBALANCE", "CAUSE"]);
    let rebalance = group.last_rebalance.as_ref();
    let now_ms = jiff::Timestamp::now().as_millisecond();
    table.row(&[
        &group.group,
        &or_dash(group.broker.as_ref().map(|broker| format!("{}  ({})", broker.address, broker.id))),
        &or_dash(Some(&group.assignor)),
        &state_name(group.state()),
        &or_dash(epoch(group, group.epoch)),
        &or_dash(epoch(group, group.epoch)),
        &group.members.len(),
        &or_dash(rebalance.map(|rebalance| ago(now_ms.saturating_sub(rebalance.time_ms)))),
        &or_dash(rebalance.map(|rebalance| &rebalance.cause)),
    ]);
    table
}

fn group_json(group: &GroupDescription) -> Value {
    let assignment = |topics: &[TopicPartitions]| -> Value {
        topics.iter().map(|owned| (owned.topic.clone(), owned.partitions.clone())).collect()
    };
    let members = group.members.iter().map(|member| {
        json!({
            "member_id": member.member_id,
            "instance_id": Some(&member.instance_id).filter(|id| !id.is_empty()),
            "client_id": member.client_id,
            "host": member.host,
            "epoch": epoch(group, member.member_epoch),
            "assignment": assignment(&member.assignment),
            "target_assignment": assignment(&member.target_assignment),
            "lanes": assignment(&member.lanes),
            "seconds_since_last_commit": member.since_last_commit_ms.map(seconds),
        })
    });
    let row = |lag: &PartitionLag| {
        json!({
            "topic": lag.topic,
            "partition": lag.partition,
            "current_offset": lag.committed_offset,
            "leader_epoch": lag.committed_leader_epoch,
            "log_start_offset": lag.log_start_offset,
            "log_end_offset": lag.log_end_offset,
            "lag": lag.lag,
            "lag_records": lag.lag_records,
            "lag_records_estimated": lag.lag_records_estimated,
            "lag_seconds": lag.lag_ms.map(seconds),
            "seconds_since_last_commit": lag.since_last_commit_ms.map(seconds),
            "member_id": Some(&lag.member_id).filter(|id| !id.is_empty()),
            "error": lag.error.as_ref().map(|error| &error.message),
            "stuck": lag.stuck,
            "stored_partition": lag.stored_partition,
            "queue": lag.queue.as_ref().map(queue::state_json),
        })
    };
    let widths = group.widths.iter().map(|topic| {
        json!({
            "topic": topic.topic,
            "width": topic.width,
            "wanted_width": topic.wanted_width,
            "obstacle": Some(&topic.obstacle).filter(|obstacle| !obstacle.is_empty()),
            "unmatched_members": topic.unmatched_members,
            "repeated_records": topic.repeated_records,
        })
    });
    json!({
        "group": group.group,
        "type": type_name(group.r#type()),
        "protocol_type": group.protocol_type,
        "state": state_name(group.state()),
        "epoch": group.epoch,
        "assignor": group.assignor,
        "coordinator_id": group.coordinator_id,
        "broker": group.broker.as_ref().map(|broker| json!({ "id": broker.id, "address": broker.address })),
        "last_rebalance": group.last_rebalance.as_ref().map(|last| json!({ "cause": last.cause, "time_ms": last.time_ms })),
        "idle_members": idle_members(group),
        "members": members.collect::<Value>(),
        "partitions": group.partitions.iter().map(row).collect::<Value>(),
        "lanes": group.lanes.iter().map(row).collect::<Value>(),
        "widths": widths.collect::<Value>(),
        "paused": group.paused,
        "has_hidden_partitions": group.has_hidden_partitions,
    })
}

/// Kafka's tool shows no epochs for a classic group.
fn epoch(group: &GroupDescription, epoch: i32) -> Option<i32> {
    (group.r#type() != GroupType::Classic).then_some(epoch)
}

fn owner<'a>(group: &'a GroupDescription, lag: &PartitionLag) -> Option<&'a GroupMember> {
    let index = group.members.binary_search_by(|member| member.member_id.cmp(&lag.member_id)).ok()?;
    Some(&group.members[index])
}

/// With the slash that Java puts before an address, which scripts written for Kafka's tool expect.
fn host(member: &GroupMember) -> String {
    format!("/{}", member.host.trim_start_matches('/'))
}

pub(super) fn seconds(ms: i64) -> f64 {
    ms as f64 / 1000.0
}

/// How long ago, as one word, so that columns still split at spaces.
fn ago(ms: i64) -> String {
    match ms.max(0) / 1000 {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_age_is_one_word() {
        assert_eq!([-5, 59_999, 61_000, 90_060_000].map(ago), ["0s", "59s", "1m01s", "25h01m"]);
    }
}
