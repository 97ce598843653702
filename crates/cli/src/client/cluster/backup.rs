//! Saves the metadata to a file or the cluster to its bucket, and prepares a metadata node to found a cluster from either.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anabranch_api::NodeId;
use anabranch_client::Client;
use anabranch_cluster::BucketUrl;
use anabranch_metadata::Backup;
use serde_json::json;
use tempfile::NamedTempFile;

use crate::client::failure::{Context, Result, fail};
use crate::client::output::{Format, note, printable};
use crate::client::waiting::Progress;
use crate::restore::{self, Placed};

#[derive(Debug, clap::Args)]
pub(super) struct Restore {
    /// A bucket's URL, what `anabranch cluster backup` wrote, or the file metadata-copy from a broker's data directory
    #[arg(value_name = "URL|FILE")]
    source: PathBuf,
    /// With a bucket: the empty prefix under which the restored cluster writes. By default, one beside the old
    #[arg(long, value_name = "URL")]
    to: Option<String>,
    /// With a bucket: this restore point, and not the last
    #[arg(long, value_name = "N")]
    point: Option<u64>,
    /// The metadata node's id
    #[arg(long, env = "ANABRANCH_ID", value_name = "N", value_parser = clap::value_parser!(i32).range(0..))]
    id: i32,
    /// Its data directory, which must be empty or missing
    #[arg(long, env = "ANABRANCH_DATA_DIR", value_name = "DIR")]
    data_dir: PathBuf,
}

impl Restore {
    pub(super) async fn run(self, output: Format) -> Result<()> {
        if let Some(url) = self.source.to_str().filter(|source| source.contains("://")) {
            return self.run_from_bucket(&url.parse()?, output).await;
        }
        if self.to.is_some() || self.point.is_some() || self.source.is_dir() {
            return fail(
                "to restore from a bucket, give its URL, such as s3://bucket/prefix or file:///mnt/backup",
            );
        }
        let backup = Backup::place(&self.source, &self.data_dir, NodeId(self.id))?;
        note(
            "do this for every metadata node, start them and every broker, then run `anabranch cluster finish-restore`",
        );
        print(&backup, &format!("Metadata node {} will restore", self.id), output)
    }

    async fn run_from_bucket(&self, from: &BucketUrl, output: Format) -> Result<()> {
        let to = self.to.as_deref().map(str::parse).transpose()?;
        let placed = restore::place(from, to.as_ref(), self.point, &self.data_dir, NodeId(self.id)).await?;
        let Placed { number, cluster_id, taken_ms, topics } = &placed;
        note(format_args!(
            "do this for every metadata node, with --point {number}, and start them and empty brokers; when all is as it \
             should be, run `anabranch cluster finish-restore`"
        ));
        output.print(
            format!("Metadata node {} will start from {placed}.\n", self.id),
            json!({ "cluster_id": cluster_id, "point": number, "taken_ms": taken_ms, "topics": topics }),
        )
    }
}

pub(super) async fn flush(client: &Client, time_limit: Duration, output: Format) -> Result<()> {
    let show_progress = async {
        let mut progress = Progress::default();
        loop {
            let bucket = client.cluster_status().await.ok().and_then(|status| status.bucket);
            match bucket.map(|bucket| bucket.waits_for).filter(|awaited| !awaited.is_empty()) {
                Some(awaited) => progress.show_and_pause(format!("waiting for {awaited}")).await,
                None => tokio::time::sleep(Duration::from_millis(500)).await,
            }
        }
    };
    let backup_time_ms = tokio::select! {
        flushed = client.flush(time_limit) => flushed?,
        never = show_progress => never,
    };
    let taken = jiff::Timestamp::from_millisecond(backup_time_ms).unwrap_or_default();
    output.print(
        format!("The bucket has all that was acknowledged before {taken:.3}.\n"),
        json!({ "backup_time_ms": backup_time_ms }),
    )
}

/// Only the file's owner may read it.
pub(super) async fn save(client: &Client, path: &Path, output: Format) -> Result<()> {
    let unwritable = format!("cannot write {}", path.display());
    if path.metadata().is_ok_and(|present| !present.is_file()) {
        return fail(format!("{unwritable}: it is not a regular file"));
    }
    let content = client.back_up_metadata().await?;
    let dir = path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut draft = NamedTempFile::new_in(dir).context(&unwritable)?;
    draft.write_all(&content).and_then(|()| draft.as_file().sync_all()).context(&unwritable)?;
    let backup = Backup::read(draft.path())?;
    draft
        .persist(path)
        .map_err(io::Error::from)
        .and_then(|_| File::open(dir)?.sync_all())
        .context(&unwritable)?;
    print(&backup, "Saved", output)
}

fn print(backup: &Backup, verb: &str, output: Format) -> Result<()> {
    let cluster_id = backup.image.cluster_id();
    let brokers = backup.image.brokers.len();
    let topics = backup.image.topics.values().filter(|topic| !topic.internal).count();
    let taken = jiff::Timestamp::from_millisecond(backup.taken_ms).unwrap_or_default();
    output.print(
        format!("{verb} cluster {} as of {taken:.0} (brokers: {brokers}, topics: {topics}).\n", printable(cluster_id)),
        json!({ "cluster_id": cluster_id, "taken_ms": backup.taken_ms, "brokers": brokers, "topics": topics }),
    )
}
