//! Tiered storage, backup and restore, with a directory for the bucket. `faults::bucket` has MinIO.

mod backup;
pub(crate) mod disaster;
mod history;
mod settings;

use std::fs;
use std::ops::Range;
use std::path::PathBuf;

use anabranch_client::{Client, ConfigChange, ConfigScope, ErrorCode, NewTopic, OffsetSpec};
use anabranch_consumer::{Consumer, Isolation, StartFrom};
use anabranch_producer::{Producer, Record};
use anabranch_testkit::{Cluster, ClusterBuilder, DEADLINE, Node, eventually};
use tempfile::TempDir;

use crate::faults::disks::files;
use crate::mirrors::offsets;
use crate::operating::{cli, expect_numbers, json, refused};
use crate::support::*;

/// A cluster with a bucket, which takes restore points only when it is asked to.
struct Site {
    cluster: Cluster,
    client: Client,
    dir: TempDir,
}

impl Site {
    async fn start(builder: ClusterBuilder) -> Self {
        let cluster = builder.start().await;
        let site = Self { client: cluster.client().await, cluster, dir: TempDir::new().unwrap() };
        set(&site.client, ConfigScope::Cluster, "remote.storage.url", &site.url()).await.unwrap();
        site
    }

    /// With [`TOPIC`], whose records leave the disk as soon as they can.
    async fn tiered(builder: ClusterBuilder, partitions: i32) -> Self {
        let site = Self::start(builder).await;
        site.client.create_topic(tiered(topic(partitions))).await.unwrap();
        site
    }

    fn prefix(&self) -> PathBuf {
        self.dir.path().join("live")
    }

    fn url(&self) -> String {
        format!("file://{}", self.prefix().display())
    }

    fn objects(&self, dir: &str) -> Vec<PathBuf> {
        files(&self.prefix().join(dir))
    }

    /// Restore points, and so sweeps, come as often as they can from now on.
    async fn hurry(&self) {
        set(&self.client, ConfigScope::Cluster, "remote.upload.interval.ms", "100").await.unwrap();
    }
}

pub(crate) fn tiered(topic: NewTopic) -> NewTopic {
    topic.config("remote.storage.enable", "true").config("local.retention.ms", "1")
}

pub(crate) async fn set(
    client: &Client,
    scope: ConfigScope,
    name: &str,
    value: &str,
) -> anabranch_client::Result<()> {
    client.alter_configs(ConfigChange::new(scope).set(name, value)).await
}

async fn set_on_topic(client: &Client, name: &str, value: &str) -> anabranch_client::Result<()> {
    set(client, ConfigScope::Topic(TOPIC.to_owned()), name, value).await
}

/// Waits until the leaders' disks have nothing of a topic.
pub(crate) async fn until_offloaded(client: &Client, topic: &str) {
    let sizes = async || {
        let found = client.list_offsets(topic, &[], OffsetSpec::Latest).await.unwrap();
        Vec::from_iter(found.iter().map(|one| one.size_bytes.unwrap()))
    };
    eventually("the records to leave the disk", sizes, |sizes| sizes.iter().all(|size| *size == 0)).await;
}

/// Puts these numbers in an object of their own, in partition 0.
async fn send_to_history(client: &Client, numbers: Range<i32>) {
    send(client, numbers, 1).await;
    until_offloaded(client, TOPIC).await;
}

async fn until_problem(client: &Client, text: &str) -> String {
    let problems = async || client.cluster_status().await.unwrap().problems;
    let problems = eventually(text, problems, |problems| problems.iter().any(|one| one.contains(text))).await;
    problems.into_iter().find(|one| one.contains(text)).unwrap()
}

/// Starts a new cluster from a bucket, as an operator would. `arguments` begin with the URL.
async fn restore(builder: ClusterBuilder, arguments: &str) -> (Cluster, Client) {
    let mut cluster = builder.prepare();
    cli(&cluster, &format!("cluster restore {arguments} --id 1 --data-dir metadata-1")).await.unwrap();
    cluster.start_all().await;
    let client = cluster.client().await;
    (cluster, client)
}

async fn finish_restore(client: &Client) {
    eventually("the history to be copied", async || client.finish_restore().await, Result::is_ok)
        .await
        .unwrap();
}
