//! A data directory's lock, and the stamp that says whose it is and in what format.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use anabranch_api::{Error, ErrorCode, NodeId, Result};

const FORMAT_VERSION: u32 = 1;
const STAMP_FILE: &str = "node.properties";
const STAMP_DRAFT: &str = "node.properties.new";
const LOCK_FILE: &str = "lock";
const CHECKSUM_KEY: &str = "crc32c=";
const MAX_STAMP_BYTES: u64 = 4096;

/// A locked data directory. Every method blocks on the disk.
#[derive(Debug)]
pub struct DataDir {
    path: PathBuf,
    role: &'static str,
    node: NodeId,
    directory_id: String,
    cluster_id: Option<String>,
    lock: File,
}

impl Drop for DataDir {
    /// Closing is not enough: a child process that is being started has a copy of the descriptor, and so of the lock.
    fn drop(&mut self) {
        let _ = self.lock.unlock();
    }
}

impl DataDir {
    /// Locks `path` for one node, and stamps it if it is new. `role` is `broker` or `metadata`.
    pub fn open(path: &Path, role: &'static str, node: NodeId) -> Result<Self> {
        create_durably(path).map_err(|error| failure(path, format!("cannot be created: {error}")))?;
        let stamp = read_stamp(path)?;
        if stamp.is_none() {
            check_unused(path)?;
        }
        let mut dir = Self {
            lock: lock(path)?,
            path: path.to_owned(),
            role,
            node,
            directory_id: crate::unique_id(),
            cluster_id: None,
        };
        // Read again, now that nobody else can be writing it.
        match read_stamp(path)? {
            Some(stamp) => dir.adopt(&stamp)?,
            None => dir.write_stamp()?,
        }
        Ok(dir)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Random, and the same for as long as this directory lasts.
    pub fn directory_id(&self) -> &str {
        &self.directory_id
    }

    /// Absent until the node has been in a cluster.
    pub fn cluster_id(&self) -> Option<&str> {
        self.cluster_id.as_deref()
    }

    /// Records the cluster that the directory belongs to. It belongs to one for good.
    pub fn set_cluster_id(&mut self, cluster_id: &str) -> Result<()> {
        match &self.cluster_id {
            Some(own) if own == cluster_id => Ok(()),
            Some(own) => Err(failure(&self.path, format!("belongs to cluster {own}, not {cluster_id}"))),
            None => {
                self.cluster_id = Some(cluster_id.to_owned());
                self.write_stamp()
            }
        }
    }

    fn adopt(&mut self, text: &str) -> Result<()> {
        let remedy = "put back that file alone, or replace the node as if it had lost its disk";
        let damaged = || failure(&self.path, format!("has a damaged {STAMP_FILE}; {remedy}"));
        let fields: BTreeMap<_, _> = text.lines().filter_map(|line| line.split_once('=')).collect();
        let field = |name| fields.get(name).copied().ok_or_else(damaged);

        // A newer format may be checksummed in another way, so its version is read first.
        let version: u32 = field("format.version")?.parse().map_err(|_| damaged())?;
        if version > FORMAT_VERSION {
            let fault =
                format!("has format {version}, and this build reads up to {FORMAT_VERSION}; upgrade it");
            return Err(failure(&self.path, fault));
        }
        let (body, _) = text.rsplit_once(CHECKSUM_KEY).ok_or_else(damaged)?;
        if sealed(body) != text {
            return Err(damaged());
        }
        let role = field("role")?;
        let node = field("node.id")?;
        if role != self.role || node != self.node.to_string() {
            let fault = format!("belongs to {role} {node}, not to {} {}", self.role, self.node);
            return Err(failure(&self.path, fault));
        }
        self.directory_id = field("directory.id")?.to_owned();
        self.cluster_id = fields.get("cluster.id").map(|id| (*id).to_owned());
        Ok(())
    }

    fn write_stamp(&self) -> Result<()> {
        let Self { role, node, directory_id, .. } = self;
        let mut body = format!(
            "format.version={FORMAT_VERSION}\nrole={role}\nnode.id={node}\ndirectory.id={directory_id}\n"
        );
        body.extend(self.cluster_id.iter().map(|id| format!("cluster.id={id}\n")));
        let write = || {
            let mut draft = File::create(self.path.join(STAMP_DRAFT))?;
            draft.write_all(sealed(&body).as_bytes())?;
            draft.sync_all()?;
            fs::rename(self.path.join(STAMP_DRAFT), self.path.join(STAMP_FILE))?;
            File::open(&self.path)?.sync_all()
        };
        write().map_err(|error| failure(&self.path, format!("cannot be written to: {error}")))
    }
}

pub(crate) fn sealed(body: &str) -> String {
    format!("{body}{CHECKSUM_KEY}{:08x}\n", crc_fast::crc32_iscsi(body.as_bytes()))
}

/// Creates a directory and its missing parents so that they outlast a power cut.
fn create_durably(path: &Path) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let missing: Vec<_> = path.ancestors().take_while(|dir| !dir.is_dir()).collect();
    fs::create_dir_all(&path)?;
    missing.iter().filter_map(|dir| dir.parent()).try_for_each(|parent| File::open(parent)?.sync_all())
}

fn read_stamp(path: &Path) -> Result<Option<String>> {
    let mut bytes = Vec::new();
    match File::open(path.join(STAMP_FILE))
        .and_then(|file| file.take(MAX_STAMP_BYTES).read_to_end(&mut bytes))
    {
        Ok(_) => Ok(Some(String::from_utf8_lossy(&bytes).into_owned())),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(failure(path, format!("cannot be read: {error}"))),
    }
}

/// Refuses a directory that has no stamp and yet holds files: they are somebody else's, or the stamp was lost.
fn check_unused(path: &Path) -> Result<()> {
    let entries = fs::read_dir(path).map_err(|error| failure(path, format!("cannot be read: {error}")))?;
    let names = entries.flatten().map(|entry| entry.file_name().to_string_lossy().into_owned());
    let ours = [LOCK_FILE, STAMP_DRAFT, STAMP_FILE, "lost+found"];
    match names.filter(|name| !name.starts_with('.') && !ours.contains(&name.as_str())).min() {
        Some(name) => {
            Err(failure(path, format!("holds {name:?} but no {STAMP_FILE}; give an empty directory")))
        }
        None => Ok(()),
    }
}

fn lock(path: &Path) -> Result<File> {
    let file = File::options().create(true).append(true).open(path.join(LOCK_FILE));
    let file = file.map_err(|error| failure(path, format!("cannot be written to: {error}")))?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => {
            Err(failure(path, "is in use by another process; stop that one, or give another --data-dir"))
        }
        Err(TryLockError::Error(error)) => Err(failure(path, format!("cannot be locked: {error}"))),
    }
}

pub(crate) fn failure(path: &Path, fault: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::StorageFailed, format!("the data directory {} {fault}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(path: &Path, id: i32) -> String {
        DataDir::open(path, "broker", NodeId(id)).unwrap_err().message().to_owned()
    }

    #[test]
    fn a_copy_of_the_locks_descriptor_does_not_keep_a_directory_in_use() {
        let root = tempfile::tempdir().unwrap();
        let first = DataDir::open(root.path(), "broker", NodeId(1)).unwrap();
        let _copy = first.lock.try_clone().unwrap();
        let directory_id = first.directory_id().to_owned();
        drop(first);
        assert_eq!(DataDir::open(root.path(), "broker", NodeId(1)).unwrap().directory_id(), directory_id);
    }

    #[test]
    fn a_directory_keeps_its_ids_and_serves_one_node() {
        let root = tempfile::tempdir().unwrap();
        let path = root.path().join("a/b");
        let mut first = DataDir::open(&path, "broker", NodeId(1)).unwrap();
        first.set_cluster_id("c").unwrap();
        let directory_id = first.directory_id().to_owned();
        assert!(refusal(&path, 1).contains("in use by another process"));
        drop(first);

        assert!(refusal(&path, 2).ends_with("belongs to broker 1, not to broker 2"));
        let mut again = DataDir::open(&path, "broker", NodeId(1)).unwrap();
        assert_eq!((again.directory_id(), again.cluster_id()), (&*directory_id, Some("c")));
        assert!(again.set_cluster_id("d").unwrap_err().message().ends_with("belongs to cluster c, not d"));
    }

    #[test]
    fn a_newer_damaged_or_foreign_directory_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        drop(DataDir::open(dir.path(), "broker", NodeId(1)).unwrap());
        let file = dir.path().join(STAMP_FILE);
        let stamp = fs::read_to_string(&file).unwrap();

        fs::write(&file, stamp.replace("version=1", "version=2")).unwrap();
        assert!(refusal(dir.path(), 1).contains("has format 2"));
        fs::write(&file, stamp.replace("node.id=1", "node.id=3")).unwrap();
        assert!(refusal(dir.path(), 3).contains("damaged"));
        fs::rename(&file, dir.path().join("notes.txt")).unwrap();
        assert!(refusal(dir.path(), 1).contains("holds \"notes.txt\""));
    }
}
