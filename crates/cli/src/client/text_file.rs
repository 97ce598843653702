//! Reads a small text file as people save it: with a byte-order mark, in UTF-16, with any line ending.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::failure::{Context, Result, fail};

const MAX_FILE_BYTES: usize = 16 << 20;
pub(super) const UTF8_MARK: &[u8] = b"\xEF\xBB\xBF";

/// The file's text, with every line ending as `\n`.
pub(super) fn read(path: &Path) -> Result<String> {
    Ok(decode(&read_bytes(path)?))
}

pub(super) fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes))
        .context(format_args!("cannot read {}", path.display()))?;
    if bytes.len() > MAX_FILE_BYTES {
        return fail(format!("{} is over the limit of {} MiB", path.display(), MAX_FILE_BYTES >> 20));
    }
    Ok(bytes)
}

/// Bytes of another encoding become U+FFFD: harmless in a comment, and refused in a name or a number.
pub(super) fn decode(bytes: &[u8]) -> String {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    let text = match bytes {
        [0xFF, 0xFE, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes.strip_prefix(UTF8_MARK).unwrap_or(bytes)).into_owned(),
    };
    text.replace("\r\n", "\n").replace('\r', "\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_saved_form_gives_the_same_text() {
        let forms: [&[u8]; 4] =
            [b"a\rb", b"\xEF\xBB\xBFa\r\nb", b"\xFF\xFEa\0\r\0\n\0b\0", b"\xFE\xFF\0a\0\n\0b"];
        for form in forms {
            assert_eq!(decode(form), "a\nb");
        }
    }
}
