//! The [wire format](https://protobuf.dev/programming-guides/encoding/), read without copying.

pub(super) use prost::encoding::WireType;

use crate::limits::MAX_VALUE_DEPTH;

pub(super) const TOO_DEEP: &str = "the value nests deeper than the limit of 100 levels";
const _: () = assert!(MAX_VALUE_DEPTH == 100, "TOO_DEEP states the limit");
pub(super) const TRUNCATED: &str = "the bytes end in the middle of a field";
pub(super) const STRAY_END: &str = "a group ends that has not started";

/// One value, before a type gives it a meaning.
#[derive(Clone, Copy)]
pub(super) enum Raw<'a> {
    Number(u64),
    /// Of a length-delimited field, or between the tags of a group.
    Bytes(&'a [u8]),
}

impl<'a> Raw<'a> {
    pub(super) fn number(self) -> u64 {
        match self {
            Self::Number(number) => number,
            Self::Bytes(_) => 0,
        }
    }

    pub(super) fn bytes(self) -> &'a [u8] {
        match self {
            Self::Number(_) => &[],
            Self::Bytes(bytes) => bytes,
        }
    }
}

/// The bytes that are left.
pub(super) struct Reader<'a>(pub(super) &'a [u8]);

impl<'a> Reader<'a> {
    #[inline]
    pub(super) fn varint(&mut self) -> Result<u64, &'static str> {
        let mut value = 0;
        for (position, &byte) in self.0.iter().enumerate() {
            if position == 9 && byte > 1 {
                return Err("a varint has more than 64 bits");
            }
            value |= u64::from(byte & 0x7f) << (7 * position);
            if byte < 0x80 {
                self.0 = &self.0[position + 1..];
                return Ok(value);
            }
        }
        Err(TRUNCATED)
    }

    #[inline]
    pub(super) fn tag(&mut self) -> Result<(u32, WireType), &'static str> {
        let tag = u32::try_from(self.varint()?).map_err(|_| "a field number is too large")?;
        let wire_type = match tag & 7 {
            0 => WireType::Varint,
            1 => WireType::SixtyFourBit,
            2 => WireType::LengthDelimited,
            3 => WireType::StartGroup,
            4 => WireType::EndGroup,
            5 => WireType::ThirtyTwoBit,
            _ => return Err("a field has a wire type that does not exist"),
        };
        if tag >> 3 == 0 { Err("a field has the number 0") } else { Ok((tag >> 3, wire_type)) }
    }

    #[inline]
    pub(super) fn delimited(&mut self) -> Result<&'a [u8], &'static str> {
        let length = usize::try_from(self.varint()?).map_err(|_| TRUNCATED)?;
        let (bytes, rest) = self.0.split_at_checked(length).ok_or(TRUNCATED)?;
        self.0 = rest;
        Ok(bytes)
    }

    /// Reads the value after a tag. `depth` is that of the message which has the field.
    #[inline]
    pub(super) fn value(
        &mut self,
        number: u32,
        wire_type: WireType,
        depth: usize,
    ) -> Result<Raw<'a>, &'static str> {
        Ok(match wire_type {
            WireType::Varint => Raw::Number(self.varint()?),
            WireType::SixtyFourBit => Raw::Number(u64::from_le_bytes(self.fixed()?)),
            WireType::ThirtyTwoBit => Raw::Number(u32::from_le_bytes(self.fixed()?).into()),
            WireType::LengthDelimited => Raw::Bytes(self.delimited()?),
            WireType::StartGroup => Raw::Bytes(self.group(number, depth + 1)?),
            WireType::EndGroup => return Err(STRAY_END),
        })
    }

    fn fixed<const N: usize>(&mut self) -> Result<[u8; N], &'static str> {
        let (bytes, rest) = self.0.split_first_chunk().ok_or(TRUNCATED)?;
        self.0 = rest;
        Ok(*bytes)
    }

    fn group(&mut self, group: u32, depth: usize) -> Result<&'a [u8], &'static str> {
        if depth > MAX_VALUE_DEPTH {
            return Err(TOO_DEEP);
        }
        let start = self.0;
        loop {
            let length = start.len() - self.0.len();
            let (number, wire_type) = self.tag()?;
            if (number, wire_type) == (group, WireType::EndGroup) {
                return Ok(&start[..length]);
            }
            self.value(number, wire_type, depth)?;
        }
    }
}
