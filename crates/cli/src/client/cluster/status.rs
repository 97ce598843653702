//! Shows the nodes, their health, and moves in progress.

use anabranch_client::{
    AilingPartitions, BrokerStatus, Client, ClusterStatus, MetadataNodeState, MoveProgress, Moves,
    PartitionScope, VersionRange,
};
use indicatif::HumanBytes;
use serde_json::{Value, json};

use super::automatic;
use super::changes::{MAX_ROWS, excerpt};
use crate::client::failure::Result;
use crate::client::output::{Format, Table, joined, or_dash, printable};

pub(super) async fn show(client: &Client, output: Format) -> Result<()> {
    let (status, moves) = tokio::try_join!(client.cluster_status(), client.list_moves(PartitionScope::All))?;
    output.print(
        [
            summary(&status),
            bucket(&status),
            nodes(&status),
            ailments(&status),
            automatic::text(&status.automatic_moves),
            moving(&moves),
        ]
        .concat(),
        to_json(&status, &moves),
    )
}

fn metadata_state(state: MetadataNodeState) -> &'static str {
    match state {
        MetadataNodeState::Leader => "leader",
        MetadataNodeState::Follower => "follower",
        MetadataNodeState::CatchingUp => "catching-up",
        MetadataNodeState::Empty => "empty",
        MetadataNodeState::Unreachable => "unreachable",
        MetadataNodeState::NonMember => "non-member",
        MetadataNodeState::Unspecified => "unknown",
    }
}

fn broker_state(broker: &BrokerStatus) -> &'static str {
    match (broker.live, broker.draining, broker.replicas) {
        (true, false, _) => "live",
        (true, true, 0) => "drained",
        (true, true, _) => "draining",
        (false, false, _) => "down",
        (false, true, 0) => "down,drained",
        (false, true, _) => "down,draining",
    }
}

fn range(versions: Option<VersionRange>) -> String {
    or_dash(versions.map(|range| format!("{}-{}", range.min, range.max)))
}

fn summary(status: &ClusterStatus) -> String {
    let ClusterStatus { cluster_id, cluster_version, partitions, .. } = status;
    let health = if status.healthy { "healthy" } else { "not healthy" };
    let problems = joined(status.problems.iter().map(|problem| format!("  {}\n", printable(problem))), "");
    format!(
        "Cluster {}, at version {cluster_version} with {partitions} partitions, is {health}.\n{problems}",
        printable(cluster_id)
    )
}

fn bucket(status: &ClusterStatus) -> String {
    let Some(bucket) = &status.bucket else { return String::new() };
    let mut table = Table::new(&["BUCKET", "LOCAL", "REMOTE", "BACKUP-AGE"]).narrow();
    table.row(&[
        &bucket.url,
        &HumanBytes(bucket.local_bytes.unsigned_abs()),
        &HumanBytes(bucket.remote_bytes.unsigned_abs()),
        &or_dash(bucket.backup_age_ms.map(|age_ms| format!("{} s", age_ms / 1000))),
    ]);
    let mut text = format!("\n{}", table.render());
    if !bucket.waits_for.is_empty() && status.healthy {
        text += &format!("The next restore point waits for {}.\n", printable(&bucket.waits_for));
    }
    text
}

fn nodes(status: &ClusterStatus) -> String {
    let mut metadata = Table::new(&["METADATA", "STATE", "VERSIONS", "ADDRESS"]).narrow();
    for node in &status.metadata_nodes {
        metadata.row(&[
            &or_dash(node.id),
            &metadata_state(node.state()),
            &range(node.versions),
            &node.internal_address,
        ]);
    }
    let titles = ["BROKER", "STATE", "VERSIONS", "ADDRESS", "RACK", "REPLICAS", "LEADS", "PREFERRED"];
    let mut brokers = Table::new(&titles).narrow();
    for broker in &status.brokers {
        brokers.row(&[
            &broker.id,
            &broker_state(broker),
            &range(broker.versions),
            &or_dash(Some(&broker.address)),
            &or_dash(Some(&broker.rack)),
            &broker.replicas,
            &broker.leaderships,
            &broker.preferred_leaderships,
        ]);
    }
    let mut coordinators = Table::new(&["COORDINATOR", "STATE", "VERSIONS", "ADDRESS", "SHARDS"]).narrow();
    for node in &status.coordinators {
        coordinators.row(&[&node.id, &"live", &range(node.versions), &node.internal_address, &node.shards]);
    }
    joined([metadata, brokers, coordinators].map(|table| format!("\n{}", table.render())), "")
}

fn ailments(status: &ClusterStatus) -> String {
    let mut text = String::new();
    for (title, ailing) in [
        ("OFFLINE", &status.offline),
        ("BELOW-MINIMUM", &status.below_minimum),
        ("UNDER-REPLICATED", &status.under_replicated),
    ] {
        let Some(ailing) = ailing.as_ref().filter(|ailing| ailing.count > 0) else { continue };
        let table = Table::new(&[title, "REPLICAS", "IN-SYNC", "WAITS-FOR"]).narrow();
        let mut table = table.only_if(title == "OFFLINE", &["WAITS-FOR"]);
        for one in ailing.first.iter().take(MAX_ROWS) {
            let name = format!("{}-{}", one.topic, one.partition);
            let in_sync = joined(&one.in_sync_replicas, ",");
            table.row(&[&name, &joined(&one.replicas, ","), &or_dash(Some(in_sync)), &one.waits_for]);
        }
        text += &format!("\n{}", excerpt(&table, ailing.first.len(), ailing.count));
    }
    text
}

pub(super) fn copied(copied_bytes: i64, total_bytes: i64) -> String {
    format!("{} of {}", HumanBytes(copied_bytes.unsigned_abs()), HumanBytes(total_bytes.unsigned_abs()))
}

fn moving(moves: &Moves) -> String {
    if moves.count == 0 {
        return String::new();
    }
    let is_automatic = |one: &MoveProgress| automatic::reason(one.reason()).is_some();
    let table = Table::new(&["MOVING", "TO", "ADDING", "REMOVING", "COPIED", "REASON"]).narrow();
    let mut table = table.only_if(moves.moves.iter().any(is_automatic), &["REASON"]);
    for one in moves.moves.iter().take(MAX_ROWS) {
        let list = |ids: &[i32]| or_dash(Some(joined(ids, ",")));
        let progress = one
            .error
            .as_ref()
            .map_or_else(|| copied(one.copied_bytes, one.total_bytes), |error| error.message.clone());
        let name = format!("{}-{}", one.topic, one.partition);
        table.row(&[
            &name,
            &list(&one.replicas),
            &list(&one.adding_replicas),
            &list(&one.removing_replicas),
            &progress,
            &or_dash(automatic::reason(one.reason())),
        ]);
    }
    format!("\n{}", excerpt(&table, moves.moves.len(), moves.count))
}

fn to_json(status: &ClusterStatus, moves: &Moves) -> Value {
    let versions =
        |versions: Option<VersionRange>| versions.map(|range| json!({ "min": range.min, "max": range.max }));
    let metadata_nodes = status.metadata_nodes.iter().map(|node| {
        json!({
            "id": node.id,
            "state": metadata_state(node.state()),
            "versions": versions(node.versions),
            "internal_address": node.internal_address,
        })
    });
    let brokers = status.brokers.iter().map(|broker| {
        json!({
            "id": broker.id,
            "live": broker.live,
            "draining": broker.draining,
            "versions": versions(broker.versions),
            "address": broker.address,
            "rack": broker.rack,
            "replicas": broker.replicas,
            "leaderships": broker.leaderships,
            "preferred_leaderships": broker.preferred_leaderships,
        })
    });
    let coordinators = status.coordinators.iter().map(|node| {
        json!({
            "id": node.id,
            "versions": versions(node.versions),
            "internal_address": node.internal_address,
            "shards": node.shards,
        })
    });
    let bucket = status.bucket.as_ref().map(|bucket| {
        json!({
            "url": bucket.url,
            "local_bytes": bucket.local_bytes,
            "remote_bytes": bucket.remote_bytes,
            "backup_time_ms": bucket.backup_time_ms,
            "backup_age_ms": bucket.backup_age_ms,
            "waits_for": Some(&bucket.waits_for).filter(|text| !text.is_empty()),
        })
    });
    json!({
        "cluster_id": status.cluster_id,
        "cluster_version": status.cluster_version,
        "healthy": status.healthy,
        "problems": status.problems,
        "restoring": status.restoring,
        "bucket": bucket,
        "metadata_nodes": metadata_nodes.collect::<Value>(),
        "brokers": brokers.collect::<Value>(),
        "coordinators": coordinators.collect::<Value>(),
        "partition_count": status.partitions,
        "offline": status.offline.as_ref().map(ailing_json),
        "below_minimum": status.below_minimum.as_ref().map(ailing_json),
        "under_replicated": status.under_replicated.as_ref().map(ailing_json),
        "automatic_moves": status.automatic_moves.iter().map(automatic::to_json).collect::<Value>(),
        "moving": { "count": moves.count, "partitions": moves.moves.iter().map(move_json).collect::<Value>() },
    })
}

fn ailing_json(ailing: &AilingPartitions) -> Value {
    let partitions = ailing.first.iter().map(|one| {
        json!({
            "topic": one.topic,
            "partition": one.partition,
            "replicas": one.replicas,
            "in_sync_replicas": one.in_sync_replicas,
            "waits_for": Some(&one.waits_for).filter(|text| !text.is_empty()),
        })
    });
    json!({ "count": ailing.count, "partitions": partitions.collect::<Value>() })
}

fn move_json(one: &MoveProgress) -> Value {
    json!({
        "topic": one.topic,
        "partition": one.partition,
        "replicas": one.replicas,
        "adding_replicas": one.adding_replicas,
        "removing_replicas": one.removing_replicas,
        "reason": automatic::reason(one.reason()),
        "copied_bytes": one.copied_bytes,
        "total_bytes": one.total_bytes,
        "error": one.error.as_ref().map(|error| &error.message),
    })
}
