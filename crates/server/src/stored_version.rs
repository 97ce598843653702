//! The highest version of the metadata that a data directory has seen. The metadata service remembers it too, and
//! so notices a directory that is put back from an older copy.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anabranch_api::Result;

use crate::data_dir::{failure, sealed};

const FILE_NAME: &str = "metadata-version";
const HEADER: &str = "format.version=1\nmetadata.version=";
/// The file always has the same length, less than a sector, so it is overwritten in one piece, also on a full disk.
const DIGITS: usize = 20;
const MAX_FILE_BYTES: u64 = 512;

/// The file in one data directory. Every method blocks on the disk.
#[derive(Debug)]
pub struct StoredVersion {
    dir: PathBuf,
    /// Open from the first write, whose directory entry is durable by then.
    file: Option<File>,
}

impl StoredVersion {
    pub fn new(dir: &Path) -> Self {
        Self { dir: dir.to_owned(), file: None }
    }

    /// It is 0 in a directory that has seen none, and `None` if the file is damaged.
    pub fn read(&self) -> Result<Option<u64>> {
        let mut bytes = Vec::new();
        let file = File::open(self.dir.join(FILE_NAME));
        match file.and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)) {
            Ok(_) if is_newer_format(&bytes) => Err(failure(
                &self.dir,
                format!("has a {FILE_NAME} of a newer format than this build reads; upgrade it"),
            )),
            Ok(_) => Ok(decode(&bytes)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Some(0)),
            Err(error) => Err(failure(&self.dir, format!("has a {FILE_NAME} that cannot be read: {error}"))),
        }
    }

    /// The version is durable on return.
    pub fn write(&mut self, version: u64) -> Result<()> {
        let written = self.overwrite(&encode(version));
        written
            .map_err(|error| failure(&self.dir, format!("has a {FILE_NAME} that cannot be written: {error}")))
    }

    fn overwrite(&mut self, text: &str) -> io::Result<()> {
        let file = match self.file.take() {
            Some(file) => file,
            None => {
                let path = self.dir.join(FILE_NAME);
                let file = File::options().write(true).create(true).truncate(false).open(path)?;
                file.set_len(text.len() as u64)?;
                File::open(&self.dir)?.sync_all()?;
                file
            }
        };
        file.write_all_at(text.as_bytes(), 0)?;
        file.sync_data()?;
        self.file = Some(file);
        Ok(())
    }
}

fn encode(version: u64) -> String {
    sealed(&format!("{HEADER}{version:0DIGITS$}\n"))
}

fn decode(bytes: &[u8]) -> Option<u64> {
    let text = str::from_utf8(bytes).ok()?;
    let version = text.strip_prefix(HEADER)?.get(..DIGITS)?.parse().ok()?;
    (encode(version) == text).then_some(version)
}

/// Whether it is whole, and of another format. Damage to the format's number would spoil the checksum.
fn is_newer_format(bytes: &[u8]) -> bool {
    let Ok(text) = str::from_utf8(bytes) else { return false };
    let body = text.trim_end().rfind('\n').map_or("", |end| &text[..=end]);
    sealed(body) == text && !text.starts_with(HEADER)
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORMAT_1: &str = "format.version=1\nmetadata.version=00000000000000004242\ncrc32c=65f0b510\n";

    #[test]
    fn the_version_is_stored_in_format_1_and_is_unknown_after_any_flipped_bit() {
        let dir = tempfile::tempdir().unwrap();
        let mut stored = StoredVersion::new(dir.path());
        assert_eq!(stored.read().unwrap(), Some(0));
        stored.write(7).unwrap();
        stored.write(4242).unwrap();
        assert_eq!(std::fs::read_to_string(dir.path().join(FILE_NAME)).unwrap(), FORMAT_1);
        assert_eq!(stored.read().unwrap(), Some(4242));

        for bit in 0..8 * FORMAT_1.len() {
            let mut damaged = FORMAT_1.as_bytes().to_vec();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(decode(&damaged), None, "bit {bit}");
            assert!(!is_newer_format(&damaged), "bit {bit}");
        }
    }

    #[test]
    fn a_newer_format_is_refused_by_name() {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join(FILE_NAME), sealed("format.version=2\n")).unwrap();
        let error = StoredVersion::new(dir.path()).read().unwrap_err();
        assert!(error.message().contains("metadata-version of a newer format"), "{error}");
    }
}
