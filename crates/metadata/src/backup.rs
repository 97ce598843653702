//! The backup file, and placing one in a data directory for a new cluster to be founded from. The file calls block.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use anabranch_api::{Error, ErrorCode, NodeId, Result, internal as pb};
use anabranch_cluster::{BucketUrl, Image, MAX_CLUSTER_VERSION, MIN_CLUSTER_VERSION};
use anabranch_server::{DataDir, image_copy};

use crate::controller::bucket_restore;
use crate::raft::frame::{self, Unreadable};
use crate::storage_failed;

const MAGIC: &[u8] = b"anabranch metadata backup\n";
/// In a data directory, until its cluster is founded.
const RESTORE_FILE: &str = "restore";
const RESTORE_DRAFT: &str = "restore.tmp";
/// Many times the image of a cluster at its limits.
const MAX_BYTES: u64 = 1 << 30;

/// The metadata at one moment.
#[derive(Debug)]
pub struct Backup {
    pub image: Image,
    /// In milliseconds since 1970.
    pub taken_ms: i64,
    /// Tells one backup from another. It is never 0.
    pub(crate) fingerprint: u64,
}

/// The content of a backup file.
pub(crate) fn encode(image: &Image, taken_ms: i64) -> Vec<u8> {
    let backup = pb::Backup { taken_ms, version: image.version, changes: image.snapshot().collect() };
    [MAGIC, &frame::seal(MAGIC, &backup)].concat()
}

fn open_unused(data_dir: &Path, id: NodeId) -> Result<DataDir> {
    let dir = DataDir::open(data_dir, "metadata", id)?;
    if dir.cluster_id().is_some() || data_dir.join("log").exists() {
        let message = format!(
            "the data directory {} has been used; give an empty one, or start from it without restoring",
            data_dir.display()
        );
        return Err(Error::new(ErrorCode::InvalidRequest, message));
    }
    Ok(dir)
}

impl Backup {
    /// Reads a backup file or a broker's copy of the metadata, and checks that this build can restore it.
    pub fn read(path: &Path) -> Result<Self> {
        Self::decode(&read(path)?, path)
    }

    fn decode(content: &[u8], path: &Path) -> Result<Self> {
        let fault = |fault: &dyn std::fmt::Display| {
            Error::new(ErrorCode::InvalidRequest, format!("{} {fault}", path.display()))
        };
        let (image, taken_ms) = if content.starts_with(image_copy::MAGIC) {
            image_copy::decode(content, path)?.ok_or_else(|| fault(&Unreadable::Checksum))?
        } else {
            let sealed = content.strip_prefix(MAGIC).ok_or_else(|| fault(&"is not a backup of a cluster"))?;
            let backup: pb::Backup = frame::open(MAGIC, sealed).map_err(|error| fault(&error))?;
            (load(&backup).map_err(|error| error.context(path.display()))?, backup.taken_ms)
        };
        check(&image).map_err(|why| fault(&why))?;
        let fingerprint = 1 << 32 | u64::from(crc_fast::crc32_iscsi(content));
        Ok(Self { image, taken_ms, fingerprint })
    }

    /// Puts the backup at `path` in the data directory of metadata node `id`, which must never have run.
    pub fn place(path: &Path, data_dir: &Path, id: NodeId) -> Result<Self> {
        Self::place_content(&read(path)?, path, data_dir, id)
    }

    /// As [`place`](Self::place), for a restore point that was read from the bucket `from`. The cluster is to write under
    /// `to`, or else beside `from`.
    pub fn place_point(
        point: &pb::RestorePoint,
        from: &BucketUrl,
        to: Option<&BucketUrl>,
        data_dir: &Path,
        id: NodeId,
    ) -> Result<Self> {
        let image = bucket_restore::prepare(point, from, to)?;
        let taken_ms = image.bucket_restore().map_or(0, |restore| restore.taken_ms);
        Self::place_content(&encode(&image, taken_ms), Path::new(&from.to_string()), data_dir, id)
    }

    /// Fails as [`place`](Self::place) would if the node has run. It creates no directory.
    pub fn check_unused(data_dir: &Path, id: NodeId) -> Result<()> {
        if data_dir.exists() { open_unused(data_dir, id).map(drop) } else { Ok(()) }
    }

    /// `path` is for errors.
    fn place_content(content: &[u8], path: &Path, data_dir: &Path, id: NodeId) -> Result<Self> {
        let backup = Self::decode(content, path)?;
        let _locked = open_unused(data_dir, id)?;
        let write = || {
            let mut draft = crate::create_private(&data_dir.join(RESTORE_DRAFT))?;
            draft.write_all(content)?;
            draft.sync_all()?;
            fs::rename(data_dir.join(RESTORE_DRAFT), data_dir.join(RESTORE_FILE))?;
            File::open(data_dir)?.sync_all()
        };
        write().map_err(frame::naming(data_dir)).map_err(storage_failed)?;
        Ok(backup)
    }

    /// The backup that was placed in a data directory, if any.
    pub(crate) fn placed_in(data_dir: &Path) -> Result<Option<Self>> {
        let path = data_dir.join(RESTORE_FILE);
        let exists = path.try_exists().map_err(frame::naming(&path)).map_err(storage_failed)?;
        exists.then(|| Self::read(&path)).transpose()
    }

    /// Removes it from a directory whose cluster is founded. One that stays is not read again.
    pub(crate) fn discard_from(data_dir: &Path) {
        let _ = fs::remove_file(data_dir.join(RESTORE_FILE));
    }
}

/// The image in a copy that `broker` has sent, if this build can restore it.
pub(crate) fn load_copy(copy: &pb::Backup, broker: NodeId) -> Result<Image> {
    let checked =
        load(copy).map_err(|error| error.to_string()).and_then(|image| check(&image).map(|()| image));
    checked.map_err(|why| {
        let message = format!("the {} of broker {broker} cannot be restored: {why}", image_copy::FILE_NAME);
        Error::new(ErrorCode::NodeRefused, message)
    })
}

fn load(backup: &pb::Backup) -> Result<Image> {
    let mut image = Image::default();
    image.load(backup.version, &backup.changes).map(|()| image)
}

/// Says why an image cannot be restored.
fn check(image: &Image) -> Result<(), String> {
    if image.cluster.is_none() || !is_coherent(image) {
        return Err(Unreadable::Encoding.to_string());
    }
    let version = image.cluster_version();
    if !(MIN_CLUSTER_VERSION..=MAX_CLUSTER_VERSION).contains(&version) {
        return Err(format!(
            "is of a cluster at version {version}, and this build runs at {MIN_CLUSTER_VERSION} to \
             {MAX_CLUSTER_VERSION}"
        ));
    }
    Ok(())
}

/// Whether it has what the controller takes for granted.
fn is_coherent(image: &Image) -> bool {
    image.topics.values().all(|topic| {
        topic.partition_count() > 0
            && image.topic_ids.get(&topic.name) == Some(&topic.id)
            && topic.partitions.iter().all(|one| {
                one.removing_replicas.len() < one.replicas.len()
                    && one.replicas.iter().all(|id| image.brokers.contains_key(id))
            })
    })
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let read = || {
        let mut file = File::open(path)?;
        let mut content = Vec::new();
        (&mut file).take(MAGIC.len() as u64).read_to_end(&mut content)?;
        if content == MAGIC || content.starts_with(image_copy::MAGIC) {
            file.take(MAX_BYTES).read_to_end(&mut content)?;
        }
        io::Result::Ok(content)
    };
    read().map_err(|error| storage_failed(error).context(format_args!("cannot read {}", path.display())))
}
