//! Shows mirrors, and how far they have got.

use std::collections::HashMap;

use anabranch_client::{
    Client, Mirror, MirrorState, MirrorStatus, MirroredGroup, MirroredPartition, MirroredTopic,
};
use serde_json::{Value, json};

use crate::client::failure::{Result, fail};
use crate::client::output::{Format, Table, joined, or_dash, printable};
use crate::client::waiting::Progress;

const BAR_WIDTH: usize = 30;

fn state_name(state: MirrorState) -> String {
    state.as_str_name().trim_start_matches("MIRROR_STATE_").to_lowercase()
}

fn seconds(ms: Option<i64>) -> String {
    or_dash(ms.map(|ms| format!("{:.1}", ms as f64 / 1000.0)))
}

pub(super) fn mirror_json(mirror: &Mirror) -> Value {
    let settings = mirror.settings.clone().unwrap_or_default();
    json!({
        "name": mirror.name,
        "state": state_name(mirror.state()),
        "from": mirror.bootstrap_servers,
        "security_protocol": mirror.security_protocol,
        "source_cluster_id": mirror.source_cluster_id,
        "topic_pattern": settings.topics(),
        "exclude_topic_pattern": settings.exclude_topics(),
        "group_pattern": settings.groups(),
        "acls": settings.acls(),
        "throttle": settings.max_bytes_per_second(),
        "topic_count": mirror.topics,
        "promoted_topics": mirror.promoted_topics,
        "stopped_topics": mirror.stopped_topics,
    })
}

pub(super) async fn list(client: &Client, output: Format) -> Result<()> {
    let mirrors = client.list_mirrors().await?;
    let mut table = Table::new(&["MIRROR", "STATE", "FROM", "TOPICS", "PROMOTED", "STOPPED"]).narrow();
    for one in &mirrors {
        let state = state_name(one.state());
        table.row(&[
            &one.name,
            &state,
            &one.bootstrap_servers,
            &one.topics,
            &one.promoted_topics,
            &one.stopped_topics,
        ]);
    }
    let text = if mirrors.is_empty() { String::new() } else { table.render() };
    output.print(text, Value::from_iter(mirrors.iter().map(mirror_json)))
}

/// A bar of how much of what the source holds is here, while some topic has yet to catch up.
fn progress_bar(status: &MirrorStatus) -> Option<String> {
    let total: i64 = status.topics.iter().map(|topic| topic.source_records).sum();
    let lag: i64 = status.topics.iter().filter_map(|topic| topic.lag_records).sum();
    let is_known = status
        .topics
        .iter()
        .all(|topic| topic.lag_records.is_some() || topic.state() == MirrorState::Promoted);
    if lag == 0 || !is_known || status.topics.iter().all(|topic| topic.caught_up) {
        return None;
    }
    let share = (total - lag) as f64 / total.max(1) as f64;
    let filled = ((share * BAR_WIDTH as f64) as usize).min(BAR_WIDTH);
    let bar = "#".repeat(filled) + &"-".repeat(BAR_WIDTH - filled);
    Some(format!("[{bar}] {}%, {} of {total} offsets", (share * 100.0) as u32, total - lag))
}

/// What one partition is to reach.
#[derive(Clone, Copy)]
enum Goal {
    /// Newer word from the source than this, which may be stale.
    News(Option<i64>),
    Offset(i64),
}

impl Goal {
    fn is_reached(&mut self, partition: &MirroredPartition) -> bool {
        if let (Self::News(heard_ms), Some(end)) = (*self, partition.source_end_offset)
            && partition.heard_ms > heard_ms
        {
            *self = Self::Offset(end);
        }
        matches!(*self, Self::Offset(end) if partition.end_offset >= Some(end))
    }
}

/// Waits until the copy has all that the source has now.
pub(super) async fn wait_until_caught_up(client: &Client, name: &str) -> Result<()> {
    let mut progress = Progress::default();
    let mut goals = HashMap::new();
    loop {
        let status = client.mirror_status_by_partition(name).await?;
        let mut is_behind = false;
        for topic in &status.topics {
            match topic.state() {
                MirrorState::Stopped => {
                    return fail(format!("topic {:?} has stopped: {}", topic.name, topic.problem));
                }
                MirrorState::Paused => {
                    return fail(format!("the mirror {name:?} is paused, and will not catch up"));
                }
                MirrorState::Copying => {}
                _ => continue,
            }
            for one in &topic.partitions {
                let goal =
                    goals.entry((one.topic.clone(), one.partition)).or_insert(Goal::News(one.heard_ms));
                is_behind |= !goal.is_reached(one);
            }
        }
        if !is_behind {
            return Ok(());
        }
        let parts = progress_bar(&status)
            .into_iter()
            .chain(status.problems.iter().chain(&status.notes).next().cloned());
        let line = Some(joined(parts, "; ")).filter(|line| !line.is_empty());
        progress.show_and_pause(line.unwrap_or_else(|| "asking the source where it ends".to_owned())).await;
    }
}

pub(super) async fn show(client: &Client, name: &str, with_partitions: bool, output: Format) -> Result<()> {
    let status = match with_partitions {
        true => client.mirror_status_by_partition(name).await?,
        false => client.mirror_status(name).await?,
    };
    let mirror = status.mirror.clone().unwrap_or_default();
    let mut json = mirror_json(&mirror);
    json["topics"] = status.topics.iter().map(topic_json).collect();
    json["groups"] = status.groups.iter().map(group_json).collect();
    json["problems"] = status.problems.clone().into();
    json["notes"] = status.notes.clone().into();
    output.print(render(&mirror, &status, with_partitions), json)
}

fn render(mirror: &Mirror, status: &MirrorStatus, with_partitions: bool) -> String {
    let mut heading = format!(
        "Mirror {} is {}. Source: {} ({}).",
        mirror.name,
        state_name(mirror.state()),
        mirror.bootstrap_servers,
        mirror.security_protocol
    );
    let rate = mirror.settings.as_ref().map_or(0, |settings| settings.max_bytes_per_second());
    if rate > 0 {
        heading += &format!(" Throttle: {rate} bytes a second.");
    }
    let mut text = printable(&heading) + "\n";
    text.extend(progress_bar(status).map(|bar| bar + "\n"));

    let mut topics = Table::new(&["TOPIC", "STATE", "PARTITIONS", "LAG", "LAG-SECONDS"]).narrow();
    for one in &status.topics {
        topics.row(&[
            &one.name,
            &state_name(one.state()),
            &one.partition_count,
            &or_dash(one.lag_records),
            &seconds(one.lag_ms),
        ]);
    }
    text += &format!("\n{}", topics.render());
    if with_partitions {
        let partitions: Vec<_> = status.topics.iter().flat_map(|topic| topic.partitions.clone()).collect();
        text += &format!("\n{}", partition_table(&partitions, true).render());
    }
    if !status.groups.is_empty() {
        let mut groups = Table::new(&["GROUP", "AT-SOURCE", "FOLLOWS-SOURCE", "READS-HERE"]).narrow();
        let names = |topics: &[String]| or_dash(Some(joined(topics, ",")));
        for one in &status.groups {
            let at_source = if one.live_at_source { "live" } else { "empty" };
            groups.row(&[&one.group, &at_source, &names(&one.following_topics), &names(&one.own_topics)]);
        }
        text += &format!("\n{}", groups.render());
    }

    let waiting = status.groups.iter().filter(|group| !group.join_waits_for.is_empty());
    let lines = (status.problems.iter().map(|problem| format!("Problem: {problem}")))
        .chain(waiting.map(|one| format!("Group {} waits to join: {}", one.group, one.join_waits_for)))
        .chain(status.notes.iter().map(|note| format!("Note: {note}")));
    let lines: String = lines.map(|line| printable(&line) + "\n").collect();
    if lines.is_empty() { text } else { format!("{text}\n{lines}") }
}

pub(super) fn partition_table(partitions: &[MirroredPartition], with_seconds: bool) -> Table {
    let titles = [
        "TOPIC",
        "PARTITION",
        "END-OFFSET",
        "SOURCE-END-OFFSET",
        "LAG",
        "LAG-SECONDS",
        "LAST-HEARD",
        "ABORTED-FROM",
    ];
    let has_aborted = partitions.iter().any(|one| one.aborted_from_offset.is_some());
    let mut table = Table::new(&titles)
        .narrow()
        .only_if(with_seconds, &["LAG-SECONDS"])
        .only_if(has_aborted, &["ABORTED-FROM"]);
    for one in partitions {
        let heard = one
            .heard_ms
            .and_then(|ms| jiff::Timestamp::from_millisecond(ms).ok())
            .map(|at| format!("{at:.0}"));
        table.row(&[
            &one.topic,
            &one.partition,
            &or_dash(one.end_offset),
            &or_dash(one.source_end_offset),
            &one.lag_records.map_or_else(|| "unknown".to_owned(), |lag| lag.to_string()),
            &seconds(one.lag_ms),
            &or_dash(heard),
            &or_dash(one.aborted_from_offset),
        ]);
    }
    table
}

pub(super) fn partition_json(partition: &MirroredPartition) -> Value {
    json!({
        "topic": partition.topic,
        "partition": partition.partition,
        "end_offset": partition.end_offset,
        "source_end_offset": partition.source_end_offset,
        "aborted_from_offset": partition.aborted_from_offset,
        "heard_ms": partition.heard_ms,
        "lag_records": partition.lag_records,
        "lag_ms": partition.lag_ms,
        "problem": partition.problem,
    })
}

fn topic_json(topic: &MirroredTopic) -> Value {
    json!({
        "name": topic.name,
        "state": state_name(topic.state()),
        "partition_count": topic.partition_count,
        "lag_records": topic.lag_records,
        "lag_ms": topic.lag_ms,
        "source_records": topic.source_records,
        "caught_up": topic.caught_up,
        "late_records": topic.late_records,
        "problem": topic.problem,
        "partitions": Value::from_iter(topic.partitions.iter().map(partition_json)),
    })
}

fn group_json(group: &MirroredGroup) -> Value {
    json!({
        "group": group.group,
        "following_topics": group.following_topics,
        "own_topics": group.own_topics,
        "topics_ahead_at_source": group.topics_ahead_at_source,
        "live_at_source": group.live_at_source,
        "join_waits_for": group.join_waits_for,
    })
}
