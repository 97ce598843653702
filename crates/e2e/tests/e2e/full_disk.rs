//! A file system that really is full. It needs root, to mount a small one.

use std::io::Write;
use std::path::Path;
use std::process::Command;

use anabranch_client::{Client, ConfigScope, ErrorCode, NewTopic};
use anabranch_producer::{Producer, Record};
use anabranch_testkit::{Node, Port, eventually, within_deadline};

use crate::bucket::set;
use crate::faults::disks::SmallDisk;
use crate::operating::{cli, expect_numbers};
use crate::servers::{dev, ready_field};
use crate::support::*;

struct Mounted<'a>(&'a Path);

impl Drop for Mounted<'_> {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(self.0).status();
    }
}

#[tokio::test]
async fn on_a_full_disk_the_server_refuses_writes_still_starts_reads_and_deletes_and_then_recovers() {
    let home = tempfile::tempdir().unwrap();
    let disk = tempfile::tempdir().unwrap();
    let port = Port::free().to_string();
    let mounted = Command::new("mount")
        .args(["-t", "tmpfs", "-o", "size=200m", "tmpfs"])
        .arg(disk.path())
        .status()
        .unwrap();
    assert!(mounted.success());
    let _mounted = Mounted(disk.path());
    let data = disk.path().join("data");
    let flags = ["--data-dir", data.to_str().unwrap(), "--listen", &port, "--topic", "orders:1"];
    let mut server = dev(home.path(), &flags);
    let client = Client::connect(ready_field(&mut server, "clients").await).await.unwrap();
    send(&client, 0..10, 1).await;

    // First our own records take what they may, and then another program takes the rest.
    let impatient = Producer::builder(&client).wait_for_disk_space(false).build().unwrap();
    let value = vec![1; 1_000_000];
    let mut written = 0;
    let error = loop {
        match impatient.send(Record::new("bulk").value(&value)).await.unwrap().await {
            Ok(_) => written += 1,
            Err(error) => break error,
        }
    };
    assert!(error.code() == ErrorCode::DiskFull && written > 50, "{error} after {written}");
    server.kill();
    let mut hog = std::fs::File::create(disk.path().join("hog")).unwrap();
    while hog.write_all(&[1; 4096]).is_ok() {}

    let mut server = dev(home.path(), &flags);
    ready_field(&mut server, "clients").await;
    let member = from_start(&client, "g").stop_at_end(true).subscribe([TOPIC]).await.unwrap();
    assert_eq!(sorted_numbers(&drain(member).await), Vec::from_iter(0..10));
    assert_eq!(read_all(&client, "bulk").await.len(), written);
    assert_eq!(
        impatient.send(Record::new(TOPIC)).await.unwrap().await.unwrap_err().code(),
        ErrorCode::DiskFull
    );

    let waiting = producer(&client).send(Record::new(TOPIC).value("10")).await.unwrap();
    client.delete_topic("bulk").await.unwrap();
    assert_eq!(within_deadline("room", waiting).await.unwrap().offset, Some(10));
    assert_eq!(committed(&client, "g").await, [10]);
}

#[tokio::test]
async fn a_disk_that_is_filling_drops_what_the_bucket_has_and_so_takes_more_than_it_holds() {
    let mut cluster = cluster().prepare();
    let _disk = SmallDisk::mount(&cluster.data_dir(Node::Broker(1)));
    cluster.start_all().await;
    let client = cluster.client().await;
    let bucket = tempfile::tempdir().unwrap();
    let url = format!("file://{}", bucket.path().display());
    set(&client, ConfigScope::Cluster, "remote.storage.url", &url).await.unwrap();
    client.create_topic(topic(1).config("remote.storage.enable", "true")).await.unwrap();

    // It waits whenever it is ahead of the uploads.
    let producer = producer(&client);
    for number in 0..300 {
        let value = number.to_string();
        let record = Record::new(TOPIC).value(&value).header("padding", vec![1; 1_000_000]);
        producer.send(record).await.unwrap().await.unwrap();
    }
    expect_numbers(&client, 0..300).await;
}

#[tokio::test]
async fn a_leader_whose_disk_is_full_hands_over_and_health_names_the_disk() {
    let mut cluster = cluster().brokers(3).prepare();
    let data_dir = cluster.data_dir(Node::Broker(1));
    let disk = SmallDisk::mount(&data_dir);
    cluster.start_all().await;
    let client = cluster.client().await;
    client.create_topic(NewTopic::new(TOPIC).partition_on(&[1, 2, 3])).await.unwrap();
    send(&client, 0..10, 1).await;

    disk.fill();
    let leader = async || client.describe_topic(TOPIC).await.unwrap().partitions[0].leader;
    eventually("another leader", leader, |leader| *leader == Some(2)).await;
    send(&client, 10..20, 1).await;
    let problems = client.cluster_status().await.unwrap().problems.join("; ");
    assert!(problems.contains(&format!("broker 1: the disk of {}", data_dir.display())), "{problems}");

    disk.free();
    cli(&cluster, "cluster wait").await.unwrap();
    eventually("the preferred leader", leader, |leader| *leader == Some(1)).await;
    expect_numbers(&client, 0..20).await;
}
