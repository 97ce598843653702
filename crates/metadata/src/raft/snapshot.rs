//! The snapshot file: its content, and replacing it atomically. The file calls block.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anabranch_api::internal as pb;
use bytes::Bytes;

use super::disk::sync_path;
use super::frame::{self, Unreadable, naming};
use super::types::{SnapshotMeta, StoredMembership};
use super::wire;

const KEY: &[u8] = b"snapshot";

/// The file's content for an image, given in encoded parts, as of `meta`.
pub(super) fn encode(meta: &SnapshotMeta, image: Vec<Bytes>) -> Bytes {
    let snapshot = pb::RaftSnapshot {
        last_log_id: meta.last_log_id.map(wire::encode_log_id),
        membership_log_id: meta.last_membership.log_id().map(wire::encode_log_id),
        membership: Some(wire::encode_membership(meta.last_membership.membership())),
        image,
    };
    frame::seal(KEY, &snapshot).into()
}

pub(super) fn decode(content: &[u8]) -> Result<(SnapshotMeta, Vec<Bytes>), Unreadable> {
    let snapshot: pb::RaftSnapshot = frame::open(KEY, content)?;
    let membership =
        wire::decode_membership(snapshot.membership.unwrap_or_default()).map_err(|_| Unreadable::Encoding)?;
    let meta = SnapshotMeta {
        last_log_id: snapshot.last_log_id.map(wire::decode_log_id),
        last_membership: StoredMembership::new(
            snapshot.membership_log_id.map(wire::decode_log_id),
            membership,
        ),
    };
    Ok((meta, snapshot.image))
}

/// Where a node keeps its one snapshot.
#[derive(Clone)]
pub(super) struct SnapshotFile {
    dir: PathBuf,
}

impl SnapshotFile {
    pub(super) fn new(data_dir: &Path) -> Self {
        Self { dir: data_dir.to_owned() }
    }

    pub(super) fn path(&self) -> PathBuf {
        self.dir.join("snapshot")
    }

    pub(super) fn read(&self) -> io::Result<Option<Bytes>> {
        match fs::read(self.path()) {
            Ok(content) => Ok(Some(content.into())),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(naming(&self.path())(error)),
        }
    }

    /// Makes the last rename durable, which a killed process may not have done.
    pub(super) fn sync(&self) -> io::Result<()> {
        sync_path(&self.dir)
    }

    pub(super) fn replace(&self, content: &[u8]) -> io::Result<()> {
        let draft = self.dir.join("snapshot.tmp");
        let written = crate::create_private(&draft).and_then(|mut file| {
            file.write_all(content)?;
            file.sync_all()?;
            fs::rename(&draft, self.path())
        });
        if let Err(error) = written {
            // On a full disk the draft holds space that the log needs.
            let _ = fs::remove_file(&draft);
            return Err(naming(&draft)(error));
        }
        self.sync()
    }
}
