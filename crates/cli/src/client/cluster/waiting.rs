//! Waits for the cluster, and says on stderr how far it has got.

use std::time::Duration;

use anabranch_client::{Client, Moves, PartitionScope};
use tokio::time::timeout;

use super::status::copied;
use crate::client::connection::Common;
use crate::client::failure::{Failure, Result, fail};
use crate::client::output::joined;
use crate::client::waiting::Progress;

/// A cluster that cannot be reached is waited for too, since the broker that was named may be the one that restarts.
pub(super) async fn until_healthy(common: &Common, time_limit: Duration) -> Result<()> {
    let mut progress = Progress::default();
    let mut reason = "no broker has answered".to_owned();
    let wait = async {
        let client = common.connect_within(time_limit).await?;
        loop {
            reason = match client.cluster_status().await {
                Ok(status) if status.healthy => return Ok(()),
                Ok(status) => status.problems.join("; "),
                Err(error) if error.is_retriable() => error.to_string(),
                Err(error) => return Err(Failure::from(error)),
            };
            progress.show_and_pause(format!("waiting: {reason}")).await;
        }
    };
    let outcome = timeout(time_limit, wait).await;
    outcome.unwrap_or_else(|_| fail(format!("the cluster is not healthy after {time_limit:?}: {reason}")))
}

fn describe(moves: &Moves) -> String {
    let (copied_bytes, total_bytes) = moves
        .moves
        .iter()
        .fold((0, 0), |(copied, total), one| (copied + one.copied_bytes, total + one.total_bytes));
    let mut line =
        format!("partitions moving: {}; copied {}", moves.count, copied(copied_bytes, total_bytes));
    if moves.count as usize > moves.moves.len() {
        line += &format!(" for the first {}", moves.moves.len());
    }
    line.extend(
        moves.moves.iter().find_map(|one| one.error.as_ref()).map(|error| format!("; {}", error.message)),
    );
    line
}

pub(super) async fn until_moved(client: &Client, scope: PartitionScope) -> Result<()> {
    let mut progress = Progress::default();
    loop {
        let moves = client.list_moves(scope.clone()).await?;
        if moves.count == 0 {
            return Ok(());
        }
        progress.show_and_pause(describe(&moves)).await;
    }
}

pub(super) async fn until_placed(client: &Client, topic: &str, index: i32, replicas: &[i32]) -> Result<()> {
    until_moved(client, PartitionScope::Partition(topic.to_owned(), index)).await?;
    let partitions = client.describe_topic(topic).await?.partitions;
    match partitions.iter().find(|one| one.index == index && one.replicas != replicas) {
        Some(one) => fail(format!(
            "the move was cancelled or replaced, and {topic}-{index} is on {}",
            joined(&one.replicas, ",")
        )),
        None => Ok(()),
    }
}

pub(super) async fn until_drained(client: &Client, id: i32) -> Result<()> {
    let mut progress = Progress::default();
    loop {
        let (status, moves) =
            tokio::try_join!(client.cluster_status(), client.list_moves(PartitionScope::All))?;
        let Some(broker) = status.brokers.iter().find(|broker| broker.id == id && broker.replicas > 0) else {
            return Ok(());
        };
        if broker.leaving_replicas == 0 {
            return fail(format!(
                "broker {id} still has replicas, since their moves were cancelled; drain it again"
            ));
        }
        progress
            .show_and_pause(format!(
                "replicas left on broker {id}: {}; {}",
                broker.replicas,
                describe(&moves)
            ))
            .await;
    }
}
