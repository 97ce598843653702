//! A data directory written by the first release, which every later one must read.

use std::fs;
use std::path::Path;

use anabranch_api::NodeId;
use anabranch_api::internal::Role;
use tempfile::TempDir;

use crate::harness::*;

fn format_1() -> TempDir {
    let original = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/format-1");
    let dir = TempDir::new().unwrap();
    fs::create_dir(dir.path().join("log")).unwrap();
    for file in ["node.properties", "snapshot", "log.synced", "log/conf", "log/db"] {
        fs::copy(original.join(file), dir.path().join(file)).unwrap();
    }
    dir
}

#[tokio::test]
async fn a_directory_of_format_1_is_read_and_written() {
    let dir = format_1();
    let node = Lone::start(dir.path(), |_| {}).await.unwrap();
    let stored = image(&node.addresses[0]).await;
    assert_eq!(stored.topic("in-snapshot").unwrap().partitions.len(), 3);
    assert_eq!(stored.topic("in-log").unwrap().partitions.len(), 2);
    assert_eq!((stored.next_producer_id, stored.shards.len()), (12_000, 32));
    assert!(!stored.brokers[&NodeId(1)].live);

    let broker = Follower::join(&node.addresses, Role::Broker, 1).await;
    create(&node.addresses, "new", 1).await.unwrap();
    assert_eq!(broker.image().topic("in-log").unwrap().partitions[0].leader_epoch, 2);
}

#[tokio::test]
async fn a_directory_of_a_newer_format_is_refused() {
    let dir = format_1();
    let stamp = dir.path().join("node.properties");
    fs::write(&stamp, fs::read_to_string(&stamp).unwrap().replace("format.version=1", "format.version=2"))
        .unwrap();
    assert!(Lone::refusal(dir.path(), |_| {}).await.contains("has format 2"));
}
