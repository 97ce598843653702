//! The record codec, from outside.

#![allow(clippy::unwrap_used)]

mod examples;
mod properties;
mod rewriting;

use anabranch_record::{BatchHeader, HEADER_LEN};
use bytes::Bytes;

/// A batch of `body` under a changed header, with the right length and checksum.
fn forge(batch: &[u8], body: Option<&[u8]>, change: impl FnOnce(&mut BatchHeader)) -> Bytes {
    let mut header = BatchHeader::parse(batch).expect("a batch");
    let body = body.unwrap_or(&batch[HEADER_LEN..]);
    header.length = (HEADER_LEN - 12 + body.len()) as i32;
    change(&mut header);
    header.update_crc(body);
    [&header.encode(), body].concat().into()
}
