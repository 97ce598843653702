//! How a record names its schema, in Confluent's wire format.
//!
//! The name is the byte 0 and an id of 4 bytes, or the byte 1 and a GUID of 16. For Protobuf, the indexes of the
//! message follow. All of that stands either before the payload or, with nothing after it, in a header.

use std::borrow::Cow;
use std::fmt;

use prost::encoding::{decode_varint, encode_varint};
use uuid::Uuid;

use crate::limits::MAX_SCHEMA_DEPTH;
use crate::{Format, InvalidValue, Payload};

pub const VALUE_HEADER: &str = "__value_schema_id";
pub const KEY_HEADER: &str = "__key_schema_id";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SchemaId {
    Id(i32),
    Guid(Uuid),
}

impl fmt::Display for SchemaId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Id(id) => id.fmt(f),
            Self::Guid(guid) => guid.fmt(f),
        }
    }
}

/// A key or a value whose schema is known by name.
#[derive(Clone, Copy, Debug)]
pub struct Framed<'a> {
    pub id: SchemaId,
    after_id: &'a [u8],
    /// Present if the id was in a header.
    bare_payload: Option<&'a [u8]>,
}

impl<'a> Framed<'a> {
    /// `header` is the value of the record's last [`VALUE_HEADER`] or [`KEY_HEADER`]. It wins, as with Confluent's
    /// deserializers. It is `None` if neither names a schema.
    #[inline]
    pub fn parse(bytes: &'a [u8], header: Option<&'a [u8]>) -> Option<Self> {
        let (id, after_id) = match header.unwrap_or(bytes).split_first()? {
            (0, rest) => {
                rest.split_first_chunk().map(|(id, rest)| (SchemaId::Id(i32::from_be_bytes(*id)), rest))?
            }
            (1, rest) => rest
                .split_first_chunk()
                .map(|(guid, rest)| (SchemaId::Guid(Uuid::from_bytes(*guid)), rest))?,
            _ => return None,
        };
        Some(Self { id, after_id, bare_payload: header.map(|_| bytes) })
    }

    /// Gives `read` the payload, now that its schema's format is known.
    pub fn read<T>(
        &self,
        format: Format,
        read: impl FnOnce(Payload<'_>) -> Result<T, InvalidValue>,
    ) -> Result<T, InvalidValue> {
        let mut rest = self.after_id;
        let message = match format {
            Format::Protobuf => take_indexes(&mut rest).ok_or_else(|| {
                InvalidValue("the schema's id is not followed by the indexes of a message".to_owned())
            })?,
            Format::Avro | Format::Json => Cow::Borrowed(&[][..]),
        };
        read(Payload { message: &message, bytes: self.bare_payload.unwrap_or(rest) })
    }
}

/// A count and as many indexes, each as a zigzag varint. A count of 0 stands for the first message.
fn take_indexes(bytes: &mut &[u8]) -> Option<Cow<'static, [i32]>> {
    let mut take = || {
        let zigzag = decode_varint(bytes).ok().filter(|zigzag| zigzag % 2 == 0)?;
        i32::try_from(zigzag / 2).ok()
    };
    match take()? as usize {
        0 => Some(Cow::Borrowed(&[0])),
        count @ ..=MAX_SCHEMA_DEPTH => (0..count).map(|_| take()).collect(),
        _ => None,
    }
}

/// What a key or a value with this id begins with.
pub fn prefix(id: i32) -> [u8; 5] {
    let mut prefix = [0; 5];
    prefix[1..].copy_from_slice(&id.to_be_bytes());
    prefix
}

/// A key or a value with its schema's id before it.
pub fn frame(id: i32, format: Format, payload: Payload<'_>) -> Vec<u8> {
    let mut framed = prefix(id).to_vec();
    match (format, payload.message) {
        (Format::Avro | Format::Json, _) => {}
        (Format::Protobuf, [] | [0]) => framed.push(0),
        (Format::Protobuf, indexes) => {
            encode_varint(2 * indexes.len() as u64, &mut framed);
            indexes.iter().for_each(|index| encode_varint(2 * u64::from(index.unsigned_abs()), &mut framed));
        }
    }
    framed.extend(payload.bytes);
    framed
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parts(bytes: &[u8], header: Option<&[u8]>, format: Format) -> Option<(SchemaId, Vec<i32>, Vec<u8>)> {
        let framed = Framed::parse(bytes, header)?;
        framed.read(format, |payload| Ok((framed.id, payload.message.to_vec(), payload.bytes.to_vec()))).ok()
    }

    #[test]
    fn an_id_before_the_payload_is_read_as_it_was_written() {
        assert_eq!(frame(258, Format::Avro, Payload { message: &[0], bytes: b"x" }), b"\0\0\0\x01\x02x");
        assert_eq!(
            frame(1, Format::Protobuf, Payload { message: &[1, 0], bytes: b"x" }),
            b"\0\0\0\0\x01\x04\x02\0x"
        );
        for message in [&[0][..], &[1], &[70, 0, 3]] {
            let framed = frame(7, Format::Protobuf, Payload { message, bytes: b"abc" });
            assert_eq!(
                parts(&framed, None, Format::Protobuf),
                Some((SchemaId::Id(7), message.to_vec(), b"abc".to_vec()))
            );
        }
    }

    #[test]
    fn a_header_wins_and_leaves_the_value_whole() {
        let header = [&[1][..], &[9; 16], &[2, 2]].concat();
        let value = b"\0\0\0\0\x01";
        let guid = SchemaId::Guid(Uuid::from_bytes([9; 16]));
        assert_eq!(parts(value, Some(&header), Format::Protobuf), Some((guid, vec![1], value.to_vec())));
        assert!(Framed::parse(value, Some(b"text")).is_none());
    }

    #[test]
    fn what_is_cut_short_or_out_of_range_names_nothing() {
        for bytes in [&b""[..], b"{}", b"\0\0\0\0", &[1; 16]] {
            assert!(Framed::parse(bytes, None).is_none(), "{bytes:?}");
        }
        for indexes in [&b""[..], b"\x01", b"\x04\x02", b"\x02\x01", b"\xfe\xff\xff\xff\x0f"] {
            assert_eq!(
                parts(&[b"\0\0\0\0\x01", indexes].concat(), None, Format::Protobuf),
                None,
                "{indexes:?}"
            );
        }
    }
}
