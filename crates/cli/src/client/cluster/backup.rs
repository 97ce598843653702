//! Saves the metadata to a file, and prepares a metadata node to found a cluster from one.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anabranch_api::NodeId;
use anabranch_client::Client;
use anabranch_metadata::Backup;
use serde_json::json;
use tempfile::NamedTempFile;

use crate::client::failure::{Context, Result, fail};
use crate::client::output::{Format, note, printable};

#[derive(Debug, clap::Args)]
pub(super) struct Restore {
    /// What `anabranch cluster backup` wrote, or the file metadata-copy from a broker's data directory
    file: PathBuf,
    /// The metadata node's id
    #[arg(long, env = "ANABRANCH_ID", value_name = "N", value_parser = clap::value_parser!(i32).range(0..))]
    id: i32,
    /// Its data directory, which must be empty or missing
    #[arg(long, env = "ANABRANCH_DATA_DIR", value_name = "DIR")]
    data_dir: PathBuf,
}

impl Restore {
    pub(super) fn run(self, output: Format) -> Result<()> {
        let backup = Backup::place(&self.file, &self.data_dir, NodeId(self.id))?;
        note(
            "do this for every metadata node, start them and every broker, then run `anabranch cluster finish-restore`",
        );
        print(&backup, &format!("Metadata node {} will restore", self.id), output)
    }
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
