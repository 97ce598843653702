//! Strings that are not UTF-8, which C and Go clients can send. Kafka reads them as Java does, with U+FFFD for each bad
//! sequence. Our decoder would refuse them, so it is given a copy of the request in which that is done.

use bytes::{BufMut, Bytes};

use super::{Checked, Walk};

/// A replacement can take three times the bytes, and the copy is not counted against the budget for requests.
const MAX_INVALID_BYTES: usize = 4 << 20;

/// Where such a string is, counted from the end of the request.
#[derive(Clone, Copy, Debug)]
pub(super) struct InvalidText {
    /// Where its length begins.
    pub(super) field_from_end: usize,
    pub(super) len: usize,
    /// How many bytes follow it.
    pub(super) after_bytes: usize,
}

impl Walk<'_> {
    /// `body` is what has been walked, up to the end of the request.
    pub fn with_valid_text(&self, body: Bytes) -> Checked<Bytes> {
        if self.invalid_texts.is_empty() {
            return Ok(body);
        }
        if self.invalid_texts.iter().map(|text| text.len).sum::<usize>() > MAX_INVALID_BYTES {
            return Err("it has over 4 MiB of strings that are not UTF-8");
        }
        let mut copy = Vec::with_capacity(body.len());
        let mut copied = 0;
        for invalid in &self.invalid_texts {
            copy.extend_from_slice(&body[copied..body.len() - invalid.field_from_end]);
            copied = body.len() - invalid.after_bytes;
            let text = String::from_utf8_lossy(&body[copied - invalid.len..copied]);
            let text = &text[..text.floor_char_boundary(i16::MAX as usize)];
            self.put_length(&mut copy, text.len());
            copy.extend_from_slice(text.as_bytes());
        }
        copy.extend_from_slice(&body[copied..]);
        Ok(copy.into())
    }

    fn put_length(&self, out: &mut Vec<u8>, len: usize) {
        if !self.flexible {
            return out.put_i16(len as i16);
        }
        let mut varint = len + 1;
        while varint >= 0x80 {
            out.put_u8(varint as u8 | 0x80);
            varint >>= 7;
        }
        out.put_u8(varint as u8);
    }
}
