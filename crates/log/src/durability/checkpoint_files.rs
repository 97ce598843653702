//! The checkpoint's two files. Each is overwritten in place, one after the other, with the same contents.
//!
//! So a crash tears at most one, damage to one is harmless, and a full disk can still take a checkpoint.

use std::io::IoSlice;
use std::path::PathBuf;
use std::sync::Arc;

use anabranch_record::crc32c;
use bytes::BufMut;

use crate::codec::{Decoder, put_checksum};
use crate::durability::sync_marks::CheckpointId;
use crate::error::{Context, Result};
use crate::store::env::StoreEnv;
use crate::{FORMAT_VERSION, StoreError};

const NAMES: [&str; 2] = ["checkpoint.a", "checkpoint.b"];
const MAGIC: &[u8; 4] = b"ANBC";
/// The magic, version, sequence number, the body's length and checksum, and the checksum of those. Every
/// later format keeps this much, so that it can be told from damage.
const HEADER_LEN: usize = 32;
/// The least room that a file keeps beyond its contents, for when the disk is full.
const MIN_SPARE_BYTES: u64 = 16 << 10;

#[derive(Debug)]
pub(crate) struct CheckpointFiles {
    env: Arc<StoreEnv>,
    sequence: u64,
    /// The id of the latest checkpoint which is known to be durable.
    id: CheckpointId,
    /// The file to overwrite first: the other one holds the latest checkpoint.
    first: usize,
    /// Whether both files are known to be in the directory for good.
    linked: bool,
    /// Whether both files hold the latest checkpoint.
    up_to_date: bool,
}

/// The contents of a file that is whole.
struct WholeCopy {
    sequence: u64,
    id: CheckpointId,
    body: Vec<u8>,
}

impl CheckpointFiles {
    /// Returns the latest body that is whole, if there is one.
    pub(crate) fn open(env: &Arc<StoreEnv>) -> Result<(Self, Option<Vec<u8>>)> {
        let mut files =
            Self { env: env.clone(), sequence: 0, id: 0, first: 0, linked: false, up_to_date: false };
        let [a, b] = match [files.read(0), files.read(1)] {
            [Err(error @ StoreError::NewerFormat { .. }), _]
            | [_, Err(error @ StoreError::NewerFormat { .. })]
            | [Err(error), Err(_) | Ok(None)]
            | [Ok(None), Err(error)] => return Err(error),
            copies => copies.map(|copy| copy.ok().flatten()),
        };
        let [sequence_a, sequence_b] = [&a, &b].map(|copy| copy.as_ref().map(|copy| copy.sequence));
        files.sequence = sequence_a.max(sequence_b).unwrap_or(0);
        files.up_to_date = sequence_a == sequence_b;
        files.first = usize::from(sequence_a > sequence_b);
        let latest = if sequence_a > sequence_b { a } else { b };
        files.id = latest.as_ref().map_or(0, |copy| copy.id);
        Ok((files, latest.map(|copy| copy.body)))
    }

    pub(crate) fn path(&self, copy: usize) -> PathBuf {
        self.env.dir.join(NAMES[copy])
    }

    fn read(&self, copy: usize) -> Result<Option<WholeCopy>> {
        let path = self.path(copy);
        let file = match self.env.disk.open(&path).context("open", &path) {
            Err(error) if error.is_not_found() => return Ok(None),
            file => file?,
        };
        let header = file.read_at(0, HEADER_LEN).context("read", &path)?;
        let fields = Decoder::checked(&header).and_then(|mut from| {
            from.take(MAGIC.len()).filter(|magic| magic == MAGIC)?;
            Some((from.u32()?, from.u64()?, from.u64()?, from.u32()?))
        });
        let Some((version, sequence, len, crc)) = fields else { return Ok(None) };
        if version > FORMAT_VERSION {
            return Err(StoreError::NewerFormat { path, found: version, supported: FORMAT_VERSION });
        }
        let len = len.min(file.size().context("read", &path)?);
        let body = file.read_at(HEADER_LEN as u64, len as usize).context("read", &path)?;
        if crc32c(&body) != crc {
            return Ok(None);
        }
        // Recovery is about to act on it, and it may be only in the page cache. After a failed sync the pages count
        // as clean, so syncing them is not enough.
        file.write_at(0, &mut [IoSlice::new(&header), IoSlice::new(&body)]).context("write", &path)?;
        file.sync().context("sync", &path)?;
        Ok(Some(WholeCopy { sequence, id: id_of(&header), body }))
    }

    /// Makes `body` durable in both files. After an error a restart may find either it or the one before.
    pub(crate) fn write(&mut self, body: &[u8]) -> Result<()> {
        self.sequence += 1;
        self.up_to_date = false;
        let mut header = MAGIC.to_vec();
        header.put_u32(FORMAT_VERSION);
        header.put_u64(self.sequence);
        header.put_u64(body.len() as u64);
        header.put_u32(crc32c(body));
        put_checksum(&mut header, 0);
        let id = id_of(&header);
        self.env.sync_marks.begin_checkpoint(id);
        for _ in NAMES {
            self.write_copy(self.first, &header, body)?;
            self.first ^= 1;
        }
        self.env.sync_marks.finish_checkpoint(id);
        self.id = id;
        self.linked = true;
        self.up_to_date = true;
        Ok(())
    }

    fn write_copy(&self, copy: usize, header: &[u8], body: &[u8]) -> Result<()> {
        let path = self.path(copy);
        let file = self.env.disk.create(&path).context("create", &path)?;
        file.write_at(0, &mut [IoSlice::new(header), IoSlice::new(body)]).context("write", &path)?;

        let used = (header.len() + body.len()) as u64;
        let size = file.size().context("read", &path)?;
        let spare = MIN_SPARE_BYTES.max(used / 4);
        if size < used + spare {
            // The checkpoint is good without its spare room.
            let _ = file.write_at(size, &mut [IoSlice::new(&vec![0; (used + 2 * spare - size) as usize])]);
        }
        file.sync().context("sync", &path)?;
        if self.linked { Ok(()) } else { self.env.sync() }
    }

    pub(crate) fn id(&self) -> CheckpointId {
        self.id
    }

    /// Whether the files must be written even if no log has changed.
    pub(crate) fn need_write(&self) -> bool {
        !self.up_to_date
    }

    pub(crate) fn require_write(&mut self) {
        self.up_to_date = false;
    }
}

fn id_of(header: &[u8]) -> CheckpointId {
    CheckpointId::from_be_bytes(*header.last_chunk().expect("a header ends with its checksum"))
}
