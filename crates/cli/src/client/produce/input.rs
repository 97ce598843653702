//! Reads input in blocks of whole lines, on a thread of its own.

use std::io::{ErrorKind, Read};

use anabranch_record::MAX_BATCH_BYTES;
use memchr::{memchr2, memrchr2};
use tokio::sync::mpsc;

use crate::client::text_file::UTF8_MARK;

const READ_BYTES: usize = 256 << 10;
const QUEUED_BLOCKS: usize = 2;

/// Whole lines, or why the next line cannot be read.
pub(super) type Block = Result<Vec<u8>, String>;

/// The blocks of stdin. The thread is never joined, since a read cannot be interrupted.
pub(super) fn read_stdin() -> mpsc::Receiver<Block> {
    let (sender, receiver) = mpsc::channel(QUEUED_BLOCKS);
    std::thread::spawn(move || {
        // No topic takes a record larger than the largest batch.
        let mut blocks = Blocks::new(std::io::stdin().lock(), MAX_BATCH_BYTES);
        while blocks.next().is_some_and(|block| sender.blocking_send(block).is_ok()) {}
    });
    receiver
}

/// The lines of a block. As in Kafka's tool, a line ends at LF, CRLF or CR.
pub(super) fn lines(mut block: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        if block.is_empty() {
            return None;
        }
        let (line, rest) = block.split_at(memchr2(b'\n', b'\r', block).unwrap_or(block.len()));
        block = rest.strip_prefix(b"\r\n").or(rest.get(1..)).unwrap_or_default();
        Some(line)
    })
}

struct Blocks<R> {
    source: R,
    max_line_bytes: usize,
    buffer: Vec<u8>,
    /// The start of a line whose end has not come yet.
    partial: Vec<u8>,
    at_start: bool,
    /// The last read ended with CR, so an LF that comes next belongs to it.
    after_cr: bool,
    ended: bool,
}

impl<R: Read> Blocks<R> {
    fn new(source: R, max_line_bytes: usize) -> Self {
        let buffer = vec![0; READ_BYTES];
        let partial = Vec::new();
        Self { source, max_line_bytes, buffer, partial, at_start: true, after_cr: false, ended: false }
    }

    /// Reads until a line or the input ends.
    fn read_lines(&mut self) -> Block {
        loop {
            let mut fresh = match self.source.read(&mut self.buffer) {
                Ok(0) => {
                    self.ended = true;
                    return Ok(std::mem::take(&mut self.partial));
                }
                Ok(count) => &self.buffer[..count],
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) => return Err(format!("cannot read standard input: {error}")),
            };
            if std::mem::replace(&mut self.after_cr, fresh.ends_with(b"\r")) {
                fresh = fresh.strip_prefix(b"\n").unwrap_or(fresh);
            }
            if let Some(last) = memrchr2(b'\n', b'\r', fresh) {
                self.partial.extend_from_slice(&fresh[..=last]);
                return Ok(std::mem::replace(&mut self.partial, fresh[last + 1..].to_vec()));
            }
            self.partial.extend_from_slice(fresh);
            if self.partial.len() > self.max_line_bytes {
                return Err(format!("it is longer than {} bytes, which no topic takes", self.max_line_bytes));
            }
        }
    }
}

impl<R: Read> Iterator for Blocks<R> {
    type Item = Block;

    fn next(&mut self) -> Option<Block> {
        if self.ended {
            return None;
        }
        let mut block = self.read_lines();
        if std::mem::take(&mut self.at_start) {
            block = block.and_then(without_byte_order_mark);
        }
        self.ended |= block.is_err();
        Some(block)
    }
}

fn without_byte_order_mark(mut block: Vec<u8>) -> Block {
    if let [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..] = block[..] {
        return Err(
            "the input is UTF-16; save it as UTF-8, or pipe it through `iconv -f UTF-16 -t UTF-8`".into()
        );
    }
    if block.starts_with(UTF8_MARK) {
        block.drain(..UTF8_MARK.len());
    }
    Ok(block)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(source: impl Read) -> Result<Vec<Vec<u8>>, String> {
        let blocks: Vec<_> = Blocks::new(source, 100).collect::<Result<_, _>>()?;
        Ok(blocks.iter().flat_map(|block| lines(block)).map(<[u8]>::to_vec).collect())
    }

    #[test]
    fn the_lines_are_the_same_wherever_reads_end() {
        let input = b"\xEF\xBB\xBFone\r\n\r\n\ntw\xFF\rthree\n\xEF\xBB\xBFlast";
        let expected: [&[u8]; 6] = [b"one", b"", b"", b"tw\xFF", b"three", b"\xEF\xBB\xBFlast"];
        for first in 0..=input.len() {
            for second in first..=input.len() {
                let source = input[..first].chain(&input[first..second]).chain(&input[second..]);
                assert_eq!(read(source).unwrap(), expected, "cut at {first} and {second}");
            }
        }
    }

    #[test]
    fn empty_input_has_no_lines() {
        assert!(read(&b""[..]).unwrap().is_empty());
        assert!(read(UTF8_MARK).unwrap().is_empty());
    }

    #[test]
    fn utf16_is_refused() {
        assert!(read(&b"\xFF\xFEa\0\n\0"[..]).unwrap_err().contains("UTF-16"));
        assert!(read(&b"\xFE\xFF\0a"[..]).unwrap_err().contains("UTF-16"));
    }

    #[test]
    fn an_endless_line_is_refused() {
        assert!(read(std::io::repeat(b'x')).unwrap_err().contains("longer than 100 bytes"));
    }
}
