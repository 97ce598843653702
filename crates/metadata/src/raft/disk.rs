//! The vote and the log in sled, made durable with our own syncs. Every call here blocks.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anabranch_api::internal as pb;
use openraft::EntryPayload;
use prost::Message;

use super::frame::{self, Unreadable, damaged, naming};
use super::progress::{self, Progress};
use super::types::{Entry, LogId, Proposal, Store, Vote};
use super::{rewrite, wire};

const STATE_KEY: &[u8] = b"state";
const ENTRY_PREFIX: u8 = b'e';
/// Entries are read once after they are written, and again only for a node that fell behind.
const CACHE_BYTES: u64 = 2 << 20;
/// sled moves a page of over 128 KiB to a file of its own, and often fails to delete that file later.
/// A page holds about 16 values, so entries are stored in chunks that keep it well below that.
const CHUNK_BYTES: usize = 4096;
pub(super) const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

/// The key of an entry's first chunk. Each further chunk adds its big-endian number to it.
pub(super) fn entry_key(index: u64) -> [u8; 9] {
    let mut key = [ENTRY_PREFIX; 9];
    key[1..].copy_from_slice(&index.to_be_bytes());
    key
}

fn index_of(key: &[u8]) -> u64 {
    key.get(1..).and_then(<[u8]>::first_chunk).map_or(0, |index| u64::from_be_bytes(*index))
}

/// The start of a delta. Decoding it skips the changes.
#[derive(Message)]
struct DeltaHead {
    #[prost(uint64, tag = "1")]
    version: u64,
}

/// The version of the entry's delta, or 0 if it has none.
fn version_of(entry: &Entry) -> u64 {
    let EntryPayload::Normal(Proposal(delta)) = &entry.payload else { return 0 };
    DeltaHead::decode(&delta[..]).map_or(0, |head| head.version)
}

/// One node's Raft state on disk. A write is atomic, and durable on return.
pub(super) struct Disk {
    db: sled::Db,
    state: pb::RaftStoreState,
    pub(super) progress: Arc<Progress>,
    db_path: PathBuf,
    db_file: File,
    blob_dir: PathBuf,
    synced_blobs: HashSet<OsString>,
    /// Holds how many writes are known to be durable. sled takes any damage for a torn tail, and
    /// drops all that follows it in silence; this shows when it has. It may lag, so it is not synced.
    synced_marker: File,
    failed: bool,
}

impl Disk {
    /// Opens or creates the store in `data_dir`, and checks all that it holds.
    pub(super) fn open(data_dir: &Path) -> io::Result<Self> {
        progress::check_not_condemned(data_dir)?;
        let dir = data_dir.join("log");
        let db_path = dir.join("db");
        let marker_path = data_dir.join("log.synced");
        rewrite::make_durable(&dir, &db_path)?;
        let db = open_sled(&dir, &db_path)?;
        // The log holds mirrors' passwords and keys, and sled chooses its files' modes.
        fs::set_permissions(&dir, fs::Permissions::from_mode(0o700)).map_err(naming(&dir))?;
        let mut state = match db.get(STATE_KEY).map_err(sled_error(&db_path))? {
            Some(value) => frame::open(STATE_KEY, &value).map_err(|e| e.at(&db_path, "the vote"))?,
            None => pb::RaftStoreState::default(),
        };
        let synced_writes = read_marker(&marker_path)?;
        if state.writes < synced_writes {
            let how = format!("it holds {} of the {synced_writes} writes that were synced", state.writes);
            return Err(damaged(&db_path, &how));
        }

        if state.writes == 0 {
            let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
            state.store_id = high ^ low;
        }

        let marker = File::options().create(true).write(true).truncate(false).open(&marker_path);
        let mut disk = Self {
            db,
            progress: Arc::new(Progress::new(state.store_id, state.writes, state.others.clone())),
            state,
            db_file: File::open(&db_path).map_err(naming(&db_path))?,
            db_path,
            blob_dir: dir.join("blobs"),
            synced_blobs: HashSet::new(),
            synced_marker: marker.map_err(naming(&marker_path))?,
            failed: false,
        };
        disk.verify()?;
        if disk.state.writes == 0 {
            // sled's own files must be durable before the marker says that anything is.
            for path in [&dir.join("conf"), &dir, data_dir] {
                sync_path(path)?;
            }
            disk.write(sled::Batch::default())?;
        } else {
            // sled writes as it recovers, and the marker may lag.
            disk.sync()?;
        }
        Ok(disk)
    }

    fn verify(&self) -> io::Result<()> {
        let mut expected = self.purged().map(|id| id.index + 1);
        for entry in self.scan(0..u64::MAX) {
            let (entry, _) = entry?;
            self.progress.logged(version_of(&entry));
            let index = entry.log_id.index;
            if let Some(missing) = expected.filter(|&expected| expected != index) {
                return Err(damaged(&self.db_path, &format!("log entry {missing} is missing")));
            }
            expected = Some(index + 1);
        }
        Ok(())
    }

    pub(super) fn store(&self) -> Store {
        Store(self.state.store_id)
    }

    pub(super) fn vote(&self) -> Option<Vote> {
        self.state.vote.map(wire::decode_vote)
    }

    pub(super) fn purged(&self) -> Option<LogId> {
        self.state.purged.map(wire::decode_log_id)
    }

    pub(super) fn last_log_id(&self) -> io::Result<Option<LogId>> {
        let Some(key) = self.range(0..u64::MAX).keys().next_back() else { return Ok(self.purged()) };
        let index = index_of(&key.map_err(sled_error(&self.db_path))?);
        Ok(self.read(index..u64::MAX, 0)?.pop().map(|entry| entry.log_id))
    }

    /// The entries in `range`, as far as they fit in `max_bytes`, but at least one.
    pub(super) fn read(&self, range: Range<u64>, max_bytes: usize) -> io::Result<Vec<Entry>> {
        let mut entries = Vec::new();
        let mut total_bytes = 0;
        for item in self.scan(range) {
            let (entry, bytes) = item?;
            total_bytes += bytes;
            if total_bytes > max_bytes && !entries.is_empty() {
                break;
            }
            entries.push(entry);
        }
        Ok(entries)
    }

    fn range(&self, range: Range<u64>) -> sled::Iter {
        self.db.range(entry_key(range.start)..entry_key(range.end.max(range.start)))
    }

    /// Each entry in `range`, with its stored size.
    fn scan(&self, range: Range<u64>) -> impl Iterator<Item = io::Result<(Entry, usize)>> {
        let mut chunks = self.range(range).peekable();
        std::iter::from_fn(move || {
            let (key, mut sealed) = match chunks.next()? {
                Ok((key, first)) => (key, first.to_vec()),
                Err(error) => return Some(Err(sled_error(&self.db_path)(error))),
            };
            while let Some(Ok((_, chunk))) =
                chunks.next_if(|next| next.as_ref().is_ok_and(|(next, _)| next.starts_with(&key)))
            {
                sealed.extend_from_slice(&chunk);
            }
            let entry = frame::open(&key, &sealed)
                .and_then(|entry| wire::decode_entry(entry).map_err(|_| Unreadable::Encoding))
                .map_err(|error| error.at(&self.db_path, &format!("log entry {}", index_of(&key))));
            Some(entry.map(|entry| (entry, sealed.len())))
        })
    }

    pub(super) fn save_vote(&mut self, vote: Vote) -> io::Result<()> {
        self.state.vote = Some(wire::encode_vote(vote));
        self.write(sled::Batch::default())
    }

    /// Stores what has been heard of other stores since the last write, if anything has.
    pub(super) fn save_progress(&mut self) -> io::Result<()> {
        if self.state.others == self.progress.others() { Ok(()) } else { self.write(sled::Batch::default()) }
    }

    /// Adds entries after the last one.
    pub(super) fn append(&mut self, entries: Vec<Entry>) -> io::Result<()> {
        let mut batch = sled::Batch::default();
        for entry in entries {
            self.progress.logged(version_of(&entry));
            let key = entry_key(entry.log_id.index);
            let sealed = frame::seal(&key, &wire::encode_entry(entry));
            for (number, chunk) in (0_u32..).zip(sealed.chunks(CHUNK_BYTES)) {
                let suffix = if number == 0 { &[][..] } else { &number.to_be_bytes() };
                batch.insert([&key, suffix].concat(), chunk);
            }
        }
        self.write(batch)
    }

    /// Drops the entries from `index` on.
    pub(super) fn truncate(&mut self, index: u64) -> io::Result<()> {
        self.write(self.removal(index..u64::MAX)?)
    }

    /// Drops the entries up to and including `last`.
    pub(super) fn purge(&mut self, last: LogId) -> io::Result<()> {
        let batch = self.removal(0..last.index + 1)?;
        self.state.purged = Some(wire::encode_log_id(last));
        self.write(batch)
    }

    fn removal(&self, range: Range<u64>) -> io::Result<sled::Batch> {
        let mut batch = sled::Batch::default();
        for key in self.range(range).keys() {
            batch.remove(key.map_err(sled_error(&self.db_path))?);
        }
        Ok(batch)
    }

    fn write(&mut self, mut batch: sled::Batch) -> io::Result<()> {
        // After a failed sync the kernel may call lost pages clean, so a later success proves nothing.
        if self.failed {
            return Err(io::Error::other(format!("{}: an earlier write failed", self.db_path.display())));
        }
        self.failed = true;
        self.state.writes += 1;
        self.state.others = self.progress.others();
        batch.insert(STATE_KEY, frame::seal(STATE_KEY, &self.state));
        self.db.apply_batch(batch).map_err(sled_error(&self.db_path))?;
        self.sync()?;
        self.failed = false;
        self.progress.wrote(self.state.writes);
        Ok(())
    }

    /// On Linux sled's `flush` only starts the write-back, and skips the files of large values.
    fn sync(&mut self) -> io::Result<()> {
        self.db.flush().map_err(sled_error(&self.db_path))?;
        self.sync_blobs()?;
        self.db_file.sync_data().map_err(naming(&self.db_path))?;

        let marker = frame::seal(b"", &self.state.writes);
        if let Err(error) = self.synced_marker.rewind().and_then(|()| self.synced_marker.write_all(&marker)) {
            tracing::warn!(%error, "cannot record how much of the metadata log is synced");
        }
        Ok(())
    }

    fn sync_blobs(&mut self) -> io::Result<()> {
        let blobs: HashSet<_> = fs::read_dir(&self.blob_dir)
            .and_then(|files| files.map(|file| Ok(file?.file_name())).collect())
            .map_err(naming(&self.blob_dir))?;
        for name in blobs.difference(&self.synced_blobs) {
            match sync_path(&self.blob_dir.join(name)) {
                // sled removes obsolete blobs in the background.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                result => result?,
            }
        }
        if !blobs.is_subset(&self.synced_blobs) {
            sync_path(&self.blob_dir)?;
        }
        self.synced_blobs = blobs;
        Ok(())
    }
}

pub(super) fn sync_path(path: &Path) -> io::Result<()> {
    File::open(path).and_then(|file| file.sync_all()).map_err(naming(path))
}

pub(super) fn open_sled(dir: &Path, db_path: &Path) -> io::Result<sled::Db> {
    let deadline = Instant::now() + LOCK_TIMEOUT;
    loop {
        match sled::Config::new().path(dir).cache_capacity(CACHE_BYTES).flush_every_ms(None).open() {
            // The caller holds the directory's lock, so the holder of sled's is a background job of
            // a store that this process has just closed. Nothing signals its end.
            Err(sled::Error::Io(error))
                if error.to_string().contains("could not acquire lock") && Instant::now() < deadline =>
            {
                std::thread::sleep(Duration::from_millis(2));
            }
            result => return result.map_err(sled_error(db_path)),
        }
    }
}

/// A marker that is missing or torn promises nothing; the next sync rewrites it.
fn read_marker(path: &Path) -> io::Result<u64> {
    match fs::read(path) {
        Ok(bytes) => Ok(frame::open(b"", &bytes).unwrap_or_else(|_| {
            // Rewrites only ever grow the file, so what is there may not stay as a tail.
            let _ = fs::remove_file(path);
            0
        })),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(0),
        Err(error) => Err(naming(path)(error)),
    }
}

fn sled_error(db_path: &Path) -> impl Fn(sled::Error) -> io::Error {
    move |error| match error {
        sled::Error::Io(error) => naming(db_path)(error),
        other => damaged(db_path, &format!("sled reports \"{other}\"")),
    }
}
