//! The big-endian fields of the store's own files. Writing uses [`bytes::BufMut`]; reading never panics.

use anabranch_record::{Offset, crc32c};
use bytes::BufMut;

/// Takes fields off the front of a slice. `None` means that it is cut short.
pub(crate) struct Decoder<'a>(pub(crate) &'a [u8]);

macro_rules! integers {
    ($($int:ident),*) => {$(
        pub(crate) fn $int(&mut self) -> Option<$int> {
            let (bytes, rest) = self.0.split_first_chunk()?;
            self.0 = rest;
            Some($int::from_be_bytes(*bytes))
        }
    )*};
}

impl<'a> Decoder<'a> {
    integers!(u8, i16, i32, u32, i64, u64);

    /// Checks and strips what [`put_checksum`] added.
    pub(crate) fn checked(bytes: &'a [u8]) -> Option<Self> {
        let (body, crc) = bytes.split_last_chunk()?;
        (crc32c(body) == u32::from_be_bytes(*crc)).then_some(Self(body))
    }

    pub(crate) fn offset(&mut self) -> Option<Offset> {
        self.i64().map(Offset)
    }

    pub(crate) fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        let (bytes, rest) = self.0.split_at_checked(len)?;
        self.0 = rest;
        Some(bytes)
    }

    pub(crate) fn bytes(&mut self) -> Option<&'a [u8]> {
        let len = self.u32()?;
        self.take(len as usize)
    }

    pub(crate) fn optional(&mut self) -> Option<Option<i64>> {
        if self.u8()? == 0 { Some(None) } else { self.i64().map(Some) }
    }

    /// A count, then that many items.
    pub(crate) fn list<T, C: FromIterator<T>>(
        &mut self,
        mut item: impl FnMut(&mut Self) -> Option<T>,
    ) -> Option<C> {
        (0..self.u32()?).map(|_| item(self)).collect()
    }
}

pub(crate) fn put_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    out.put_u32(bytes.len() as u32);
    out.put_slice(bytes);
}

pub(crate) fn put_optional(out: &mut Vec<u8>, value: Option<i64>) {
    out.put_u8(value.is_some().into());
    value.into_iter().for_each(|value| out.put_i64(value));
}

/// Appends the checksum of `out[from..]`.
pub(crate) fn put_checksum(out: &mut Vec<u8>, from: usize) {
    out.put_u32(crc32c(&out[from..]));
}
