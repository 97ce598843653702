//! A broker's copy of the metadata, on its own disk. Every function that is given a path blocks.
//!
//! The file is a snapshot and then the deltas after it. It is written anew once the deltas outweigh the snapshot, so
//! keeping it costs in proportion to the changes, whatever the size of the cluster.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anabranch_api::internal::{Backup, Change, Delta};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::Image;
use crc_fast::crc32_iscsi;
use prost::Message;

use crate::now_ms;

pub const FILE_NAME: &str = "metadata-copy";
const DRAFT_NAME: &str = "metadata-copy.new";
pub const MAGIC: &[u8] = b"anabranch metadata copy\n";
const FORMAT: u8 = 1;
/// A small snapshot is followed by this much before the file is written anew.
const MIN_DELTA_BYTES: usize = 256 << 10;

/// The latest image in a copy's content, and when it was stored. A torn or damaged record ends the copy, and if that
/// is the first there is no image.
pub fn decode(content: &[u8], path: &Path) -> Result<Option<(Image, i64)>> {
    let mut rest = content.strip_prefix(MAGIC).unwrap_or_default();
    let mut image = Image::default();
    let mut stored_ms = None;
    while let Some((format, body)) = take_record(&mut rest) {
        if format > FORMAT {
            let message = format!(
                "{} has format {format}, and this build reads up to {FORMAT}; upgrade it",
                path.display()
            );
            return Err(Error::new(ErrorCode::StorageFailed, message));
        }
        let Ok(Backup { taken_ms, version, changes }) = Backup::decode(body) else { break };
        if image.apply(&Delta { version, changes }).is_err() {
            break;
        }
        stored_ms = Some(taken_ms);
    }
    Ok(stored_ms.map(|stored_ms| (image, stored_ms)))
}

/// A record is a length and a CRC-32C, both big-endian, of what follows: the format, and a [`Backup`].
fn encode_record(version: u64, changes: Vec<Change>) -> Vec<u8> {
    let backup = Backup { taken_ms: now_ms(), version, changes };
    let payload = [&[FORMAT][..], &backup.encode_to_vec()].concat();
    [&(payload.len() as u32).to_be_bytes()[..], &crc32_iscsi(&payload).to_be_bytes(), &payload].concat()
}

fn take_record<'a>(bytes: &mut &'a [u8]) -> Option<(u8, &'a [u8])> {
    let (len, rest) = bytes.split_first_chunk()?;
    let (checksum, rest) = rest.split_first_chunk()?;
    let (payload, rest) = rest.split_at_checked(u32::from_be_bytes(*len) as usize)?;
    *bytes = rest;
    let (&format, body) = payload.split_first()?;
    (crc32_iscsi(payload) == u32::from_be_bytes(*checksum)).then_some((format, body))
}

/// The copy in one data directory.
#[derive(Debug)]
pub(crate) struct CopyFile {
    dir: PathBuf,
    /// Absent until this process has written a snapshot, and after any failure.
    open: Option<OpenFile>,
}

#[derive(Debug)]
struct OpenFile {
    file: File,
    version: u64,
    /// How many bytes of deltas may still be appended.
    room: usize,
}

impl CopyFile {
    pub(crate) fn new(dir: PathBuf) -> Self {
        Self { dir, open: None }
    }

    pub(crate) fn path(&self) -> PathBuf {
        self.dir.join(FILE_NAME)
    }

    /// The image is empty if there is no copy that can be used.
    pub(crate) fn read(&self) -> Result<Image> {
        let path = self.path();
        let content = match fs::read(&path) {
            Ok(content) => content,
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Image::default()),
            Err(error) => {
                let message = format!("cannot read {}: {error}", path.display());
                return Err(Error::new(ErrorCode::StorageFailed, message));
            }
        };
        let Some((image, _)) = decode(&content, &path)? else {
            tracing::warn!("{} is damaged, and will be written anew", path.display());
            return Ok(Image::default());
        };
        Ok(image)
    }

    /// Makes `image` durable. `deltas` are the last ones that led to it, and may be none.
    pub(crate) fn store(&mut self, image: &Image, deltas: Vec<Delta>) -> io::Result<()> {
        let follows = |open: &OpenFile| open.version + deltas.len() as u64 == image.version;
        if let Some(mut open) = self.open.take().filter(follows) {
            let records: Vec<_> =
                deltas.into_iter().flat_map(|delta| encode_record(delta.version, delta.changes)).collect();
            if records.len() <= open.room {
                open.file.write_all(&records)?;
                open.file.sync_data()?;
                open.version = image.version;
                open.room -= records.len();
                self.open = Some(open);
                return Ok(());
            }
        }
        let draft = self.dir.join(DRAFT_NAME);
        // On a full disk the draft holds space that the logs need.
        let open = self.replace(image, &draft).inspect_err(|_| drop(fs::remove_file(&draft)))?;
        self.open = Some(open);
        Ok(())
    }

    fn replace(&self, image: &Image, draft: &Path) -> io::Result<OpenFile> {
        let snapshot = encode_record(image.version, image.snapshot().collect());
        // It holds the users' verifiers.
        let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(draft)?;
        file.write_all(MAGIC)?;
        file.write_all(&snapshot)?;
        file.sync_all()?;
        fs::rename(draft, self.path())?;
        File::open(&self.dir)?.sync_all()?;
        Ok(OpenFile { file, version: image.version, room: snapshot.len().max(MIN_DELTA_BYTES) })
    }
}

#[cfg(test)]
mod tests {
    use anabranch_api::internal::Settings;
    use anabranch_api::internal::change::Change as Kind;

    use super::*;

    /// Applies and stores a delta of about `bytes`.
    fn change(file: &mut CopyFile, image: &mut Image, bytes: usize) {
        let values = [(image.version.to_string(), "v".repeat(bytes))].into();
        let changes = vec![Change { change: Some(Kind::Settings(Settings { values })) }];
        let delta = Delta { version: image.version + 1, changes };
        image.apply(&delta).unwrap();
        file.store(image, vec![delta]).unwrap();
    }

    #[test]
    fn deltas_are_appended_until_they_outweigh_the_snapshot() {
        let dir = tempfile::tempdir().unwrap();
        let mut file = CopyFile::new(dir.path().to_owned());
        let mut image = Image::default();
        let mut sizes = Vec::new();
        for _ in 0..6 {
            change(&mut file, &mut image, 100_000);
            assert_eq!(file.read().unwrap(), image);
            sizes.push(fs::metadata(file.path()).unwrap().len() / 100_000);
        }
        assert_eq!(sizes, [1, 2, 3, 1, 2, 3]);
    }

    #[test]
    fn a_cut_or_a_flipped_bit_leaves_an_earlier_image_or_none() {
        let dir = tempfile::tempdir().unwrap();
        let mut file = CopyFile::new(dir.path().to_owned());
        let mut image = Image::default();
        change(&mut file, &mut image, 1);
        let first = image.clone();
        let first_bytes = fs::read(file.path()).unwrap().len();
        change(&mut file, &mut image, 1);

        let whole = fs::read(file.path()).unwrap();
        let read = |content: &[u8]| decode(content, &file.path()).unwrap().map(|(image, _)| image);
        for position in 0..whole.len() {
            let expected = (position >= first_bytes).then(|| first.clone());
            let mut flipped = whole.clone();
            flipped[position] ^= 1 << (position % 8);
            assert_eq!(read(&flipped), expected);
            assert_eq!(read(&whole[..position]), expected);
        }
    }

    #[test]
    fn format_1_is_read_and_a_newer_one_is_refused() {
        let sample = include_bytes!("../tests/data/metadata-copy-1");
        let path = Path::new(FILE_NAME);
        let (image, stored_ms) = decode(sample, path).unwrap().unwrap();
        assert_eq!((image.cluster_id(), image.version, image.next_producer_id), ("sample", 8, 2000));
        assert_eq!(stored_ms, 1_800_000_000_000);

        let newer = [MAGIC, &1_u32.to_be_bytes(), &crc32_iscsi(&[2]).to_be_bytes(), &[2]].concat();
        assert!(decode(&newer, path).unwrap_err().message().starts_with("metadata-copy has format 2"));
    }
}
