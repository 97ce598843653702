//! The moves that the cluster makes by itself, as the command, the metrics and the console show them.

use anabranch_client::{ConfigChange, ConfigScope};
use anabranch_testkit::{Node, eventually};
use serde_json::json;

use super::console;
use crate::monitoring::total;
use crate::operating::{cli, json};
use crate::support::*;
use crate::zones::send_padded;

#[tokio::test]
async fn a_new_brokers_share_is_shown_before_and_while_it_moves_and_stops_when_cancelled() {
    let (mut cluster, client) =
        start_with(cluster().brokers(4).spare_brokers(1).serving_http(), topic(4)).await;
    send_padded(&client, 0..400, 4).await;
    cluster.restart(Node::Broker(4)).await;
    let (_console, visitor) = console(&cluster, &[]).await;
    let metric = async |name: &str| {
        total(&cluster, &[Node::Metadata(1)], &format!("{name}{{reason=\"balance\"}}")).await
    };

    // A quarter of the 111 replicas is 27.75. The traffic that was measured decides which way that is rounded.
    let is_a_quarter = |count: &f64| [27.0, 28.0].contains(count);
    eventually("a plan", async || metric("automatic_moves_planned").await, is_a_quarter).await;
    let status = json(&cluster, "cluster").await;
    let shown = &status["automatic_moves"][0];
    assert_eq!(
        (&status["healthy"], &shown["reason"], &shown["brokers"]),
        (&json!(true), &json!("balance"), &json!([4]))
    );
    // Three of the four partitions, of 100 records each.
    assert!((1_200_000..1_300_000).contains(&shown["planned"]["bytes"].as_i64().unwrap()), "{shown}");
    let text = cli(&cluster, "cluster").await.unwrap();
    let lists_twenty = text.contains("... and 7 more") || text.contains("... and 8 more");
    assert!(text.contains("starts in 5 minutes") && lists_twenty, "{text}");
    let page = visitor.get("/cluster").await.body;
    assert!(page.contains("A share for new brokers") && page.contains("Starts in 4 min"), "{page}");

    let slowly = ConfigChange::new(ConfigScope::Cluster)
        .set("leader.replication.throttled.rate", "1")
        .set("auto.replica.max.moves", "2")
        .set("auto.replica.balance.delay.ms", "0");
    client.alter_configs(slowly).await.unwrap();
    eventually("moves", async || metric("automatic_moves").await, |count| *count == 2.0).await;
    let moving = async || json(&cluster, "cluster").await["moving"].take();
    let moving = eventually("the moves to be listed", moving, |moving| moving["count"] == 2).await;
    assert_eq!(moving["partitions"][0]["reason"], "balance");
    assert!(visitor.get("/cluster").await.body.contains("Under way"));

    cli(&cluster, "cluster cancel --all").await.unwrap();
    let status = async || client.cluster_status().await.unwrap();
    eventually("the end", status, |status| {
        status.automatic_moves.is_empty() && status.moving_partitions == 0
    })
    .await;
}
