//! The envelope of everything stored: a checksum, a format version, then a protobuf message.

use std::io;
use std::path::Path;

use crc_fast::{CrcAlgorithm, Digest};
use prost::Message;

/// The format that this build writes, and the newest that it reads.
pub(crate) const FORMAT: u8 = 1;

/// What to do about a directory that cannot be used. An older copy of it would vote with what it has forgotten.
pub(crate) const REPLACE_REMEDY: &str = "start this node with an empty directory and run `anabranch cluster \
    replace-metadata`, or if no majority of the metadata nodes is left, run `anabranch cluster restore` with a backup or \
    a broker's metadata-copy file";

const CHECKSUM_BYTES: usize = 4;

/// Why stored bytes cannot be used.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Unreadable {
    #[error("fails its checksum")]
    Checksum,
    #[error("cannot be decoded")]
    Encoding,
    #[error("has format {0}, and this version reads up to format {FORMAT}")]
    Newer(u8),
}

impl Unreadable {
    /// The error for `what`, which was read from `file`.
    pub(crate) fn at(self, file: &Path, what: &str) -> io::Error {
        match self {
            Self::Newer(_) => {
                io::Error::other(format!("{}: {what} {self}; run a newer Anabranch", file.display()))
            }
            Self::Checksum | Self::Encoding => damaged(file, &format!("{what} {self}")),
        }
    }
}

/// The error for a file that does not hold what was written to it.
pub(crate) fn damaged(file: &Path, how: &str) -> io::Error {
    let message = format!("{} is damaged: {how}; {REPLACE_REMEDY}", file.display());
    io::Error::new(io::ErrorKind::InvalidData, message)
}

/// Adds the file's name to an error from the operating system.
pub(crate) fn naming(file: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", file.display()))
}

/// Frames `message`. The checksum also covers `key`, so that a value in the wrong place is noticed.
pub(crate) fn seal(key: &[u8], message: &impl Message) -> Vec<u8> {
    seal_as(FORMAT, key, &message.encode_to_vec())
}

fn seal_as(format: u8, key: &[u8], body: &[u8]) -> Vec<u8> {
    [&checksum(key, format, body)[..], &[format], body].concat()
}

/// Checks and decodes what [`seal`] wrote under `key`.
pub(crate) fn open<M: Message + Default>(key: &[u8], frame: &[u8]) -> Result<M, Unreadable> {
    let (stored, rest) = frame.split_first_chunk::<CHECKSUM_BYTES>().ok_or(Unreadable::Checksum)?;
    let (&format, body) = rest.split_first().ok_or(Unreadable::Checksum)?;
    if *stored != checksum(key, format, body) {
        return Err(Unreadable::Checksum);
    }
    if format > FORMAT {
        return Err(Unreadable::Newer(format));
    }
    M::decode(body).map_err(|_| Unreadable::Encoding)
}

fn checksum(key: &[u8], format: u8, body: &[u8]) -> [u8; CHECKSUM_BYTES] {
    let mut digest = Digest::new(CrcAlgorithm::Crc32Iscsi);
    digest.update(key);
    digest.update(&[format]);
    digest.update(body);
    (digest.finalize() as u32).to_be_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_flipped_bit_cut_or_other_key_fails_the_checksum() {
        let frame = seal(b"key", &"hello".to_owned());
        assert_eq!(open(b"key", &frame), Ok("hello".to_owned()));
        assert_eq!(open::<String>(b"other", &frame), Err(Unreadable::Checksum));
        for bit in 0..frame.len() * 8 {
            let mut flipped = frame.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(open::<String>(b"key", &flipped), Err(Unreadable::Checksum));
            assert_eq!(open::<String>(b"key", &frame[..bit / 8]), Err(Unreadable::Checksum));
        }
    }

    #[test]
    fn a_newer_format_is_not_taken_for_damage() {
        assert_eq!(open::<String>(b"", &seal_as(2, b"", b"")), Err(Unreadable::Newer(2)));
    }
}
