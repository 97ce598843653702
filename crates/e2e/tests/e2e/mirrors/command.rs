//! `anabranch mirror`.

use serde_json::json;

use super::*;
use crate::operating::{cli, json, refused};

/// Random, so that nothing compresses it.
pub(crate) async fn send_megabytes(client: &Client, count: usize) {
    let producer = producer(client);
    for _ in 0..count * 10 {
        let value = Vec::from_iter((0..100_000).map(|_| fastrand::u8(..)));
        producer.send(Record::new(TOPIC).value(&value)).await.unwrap().await.unwrap();
    }
}

#[tokio::test]
async fn a_throttled_copy_shows_its_progress_and_is_paused_resumed_promoted_and_deleted() {
    let sites = Sites::start(topic(1)).await;
    let ours = &sites.cluster;
    let from = sites.source.bootstrap();
    send_megabytes(&sites.there, 2).await;
    refused(ours, "mirror status old", "there is no mirror \"old\"").await;
    refused(ours, "mirror create old --topics orders", "give the source's address").await;
    let created =
        cli(ours, &format!("mirror create old --from {from} --topics orders.* --throttle 1000")).await;
    assert_eq!(created.unwrap(), "Created the mirror old, with 1 topic.\n");

    // One batch always comes, and it uses up 100 seconds of this rate.
    let status = async || cli(ours, "mirror status old").await.unwrap();
    let shown = eventually("a progress bar", status, |text| text.contains("] 5%, 1 of 20 offsets")).await;
    assert!(shown.contains("Throttle: 1000 bytes a second"), "{shown}");
    cli(ours, "mirror pause old").await.unwrap();
    assert_eq!(json(ours, "mirror list").await[0]["state"], "paused");
    refused(ours, "mirror status old --wait", "is paused").await;
    refused(ours, "mirror promote old", "resume it first").await;
    cli(ours, "mirror resume old").await.unwrap();
    refused(ours, "mirror promote old --timeout 1", "which is 19 offsets behind").await;

    cli(ours, "mirror alter old --throttle 0").await.unwrap();
    let status = json(ours, "mirror status old --wait --partitions").await;
    let partition = &status["topics"][0]["partitions"][0];
    assert_eq!([&partition["end_offset"], &partition["lag_records"]], [&json!(20), &json!(0)]);
    // It goes by fresh word from the source, and not by the last.
    send_megabytes(&sites.there, 1).await;
    assert_eq!(
        json(ours, "mirror status old --wait --partitions").await["topics"][0]["partitions"][0]["end_offset"],
        30
    );
    refused(ours, "mirror promote old --topics other", "no topic that matches").await;
    assert_eq!(cli(ours, "mirror promote old").await.unwrap(), "Promoted 1 topic: orders.\n");
    cli(ours, "mirror delete old").await.unwrap();
    assert_eq!(json(ours, "mirror list").await, json!([]));
    sites.is_copied(TOPIC).await;
}
