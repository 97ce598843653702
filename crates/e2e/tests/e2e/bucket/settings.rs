//! Choosing a bucket, and what may not change afterwards.

use anabranch_client::AclOperation;

use super::*;
use crate::security::{Secured, ann_may, fails};

#[tokio::test]
async fn choosing_the_bucket_takes_alter_on_the_cluster_since_every_record_goes_there() {
    let secured = Secured::plaintext(cluster(), &[]).await;
    let ann = secured.ann().await;
    let dir = TempDir::new().unwrap();
    let url = format!("file://{}", dir.path().display());
    secured.admin.create_acls([ann_may(AclOperation::AlterConfigs)]).await.unwrap();
    set(&ann, ConfigScope::Cluster, "remote.upload.interval.ms", "60000").await.unwrap();
    fails(
        set(&ann, ConfigScope::Cluster, "remote.storage.url", &url).await,
        ErrorCode::ClusterNotAuthorized,
        "Alter",
    );
    secured.admin.create_acls([ann_may(AclOperation::Alter)]).await.unwrap();
    set(&ann, ConfigScope::Cluster, "remote.storage.url", &url).await.unwrap();
}

#[tokio::test]
async fn a_url_is_refused_with_the_cause_unless_every_broker_finds_the_same_free_prefix() {
    let other = Site::start(cluster()).await;
    other.client.flush(DEADLINE).await.unwrap();
    let mut cluster = cluster().brokers(2).prepare();
    // Each broker runs in a directory of its own, so that one path means two places.
    for node in cluster.nodes() {
        let own_dir = cluster.dir().join(format!("{node:?}"));
        fs::create_dir(&own_dir).unwrap();
        let mut command = cluster.command(node);
        cluster.spawn_with(node, command.current_dir(own_dir));
    }
    for node in cluster.nodes() {
        cluster.process(node).wait_for_line(" is ready").await;
    }
    let file = cluster.dir().join("a-file");
    fs::write(&file, "").unwrap();

    let alter = "configs --alter --broker-defaults --add-config remote.storage.url";
    for (url, cause) in [
        ("/mnt/backup".to_owned(), "begins with s3://"),
        ("s3://key:secret@bucket/x".to_owned(), "has no credentials"),
        (format!("file://{}/x", file.display()), "Not a directory"),
        (other.url(), "holds another cluster's backup"),
        #[cfg(target_os = "linux")]
        ("file:///proc/self/cwd/x".to_owned(), "cannot read what broker"),
    ] {
        refused(&cluster, &format!("{alter}={url}"), cause).await;
    }
    refused(&cluster, "topics --create --topic t --config remote.storage.enable=true", "needs a bucket")
        .await;
    refused(&cluster, "cluster flush", "has no bucket").await;
    assert!(json(&cluster, "cluster").await["bucket"].is_null());
}

#[tokio::test]
async fn nothing_may_change_that_would_lose_what_is_only_in_the_bucket() {
    let site = Site::tiered(cluster(), 1).await;
    let client = &site.client;
    let create = "topics --create --topic t --config remote.storage.enable=true --config";
    refused(&site.cluster, &format!("{create} cleanup.policy=compact"), "not for a compacted topic").await;
    refused(&site.cluster, &format!("{create} local.retention.ms=-1"), "may not be above retention.ms").await;
    send_to_history(client, 0..10).await;
    set_on_topic(client, "local.retention.ms", "3600000").await.unwrap();
    send(client, 10..12, 1).await;

    let elsewhere = format!("{}-elsewhere", site.url());
    let of_cluster = "configs --alter --broker-defaults";
    let of_topic = "configs --alter --topic orders";
    for change in [
        format!("{of_cluster} --add-config remote.storage.url={elsewhere}"),
        format!("{of_cluster} --delete-config remote.storage.url"),
        format!("{of_topic} --add-config remote.storage.enable=false"),
        format!("{of_topic} --add-config remote.storage.enable=false,cleanup.policy=compact"),
    ] {
        refused(&site.cluster, &change, "offsets 0 to 9 of orders-0 exist only in the bucket").await;
    }
    client.flush(DEADLINE).await.unwrap();
    let described = cli(&site.cluster, "topics --describe --topic orders").await.unwrap();
    let storage = &json(&site.cluster, "topics --describe --topic orders").await[0]["storage"];
    assert!(described.contains(&format!("\tRemoteBytes: {}\t", storage["remote_bytes"])), "{described}");
    let bucket = &json(&site.cluster, "cluster").await["bucket"];
    for figures in [storage, bucket] {
        assert!(
            figures["local_bytes"].as_i64() > Some(0) && figures["remote_bytes"].as_i64() > Some(0),
            "{figures}"
        );
        assert!(figures["backup_age_ms"].is_i64(), "{figures}");
    }

    let off =
        format!("{of_topic} --add-config remote.storage.enable=false,remote.log.delete.on.disable=true");
    cli(&site.cluster, &off).await.unwrap();
    expect_numbers(client, 10..12).await;
    set(client, ConfigScope::Cluster, "remote.storage.url", &elsewhere).await.unwrap();
    client.flush(DEADLINE).await.unwrap();
    expect_numbers(&restore(cluster(), &elsewhere).await.1, 10..12).await;
}

#[tokio::test]
async fn a_copy_of_the_clusters_directories_stops_writing_to_the_prefix_of_the_original() {
    let mut site = Site::tiered(cluster(), 1).await;
    send_to_history(&site.client, 0..10).await;
    site.client.flush(DEADLINE).await.unwrap();
    let mut copy = cluster().prepare();
    site.cluster.nodes().into_iter().for_each(|node| site.cluster.kill(node));
    for node in [Node::Metadata(1), Node::Broker(1)] {
        fs::create_dir(copy.data_dir(node)).unwrap();
        crate::faults::disks::copy(&site.cluster.data_dir(node), &copy.data_dir(node));
    }
    site.cluster.start_all().await;
    site.client.flush(DEADLINE).await.unwrap();

    copy.start_all().await;
    let client = copy.client().await;
    until_problem(&client, "is of another copy of this cluster").await;
    let objects = site.objects("");
    send(&client, 10..20, 1).await;
    refused(&copy, "cluster flush --timeout-ms 2000", "another copy of this cluster").await;
    assert_eq!(site.objects(""), objects);
    expect_numbers(&client, 0..20).await;
}
