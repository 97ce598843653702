//! Walks Avro's binary encoding. Checking and decoding are the same walk, so they agree.

use super::decimal::MAX_DECIMAL_BYTES;
use super::fault::Fault;
use super::types::{Branches, Fields, Kind, Type, TypeId};
use crate::limits::{MAX_JSON_BYTES, MAX_VALUE_DEPTH};

/// Nulls and records take no bytes, so a few bytes can stand for any number of them. A payload may hold this
/// many values, and [`VALUES_PER_BYTE`] more for each byte.
const FREE_VALUES: usize = 4096;
const VALUES_PER_BYTE: usize = 32;

/// Takes the parts of a value as they are read.
pub(super) trait Sink {
    /// Whether the walk may skip the work that only JSON needs.
    const DISCARDS: bool = false;

    /// Punctuation, or a word such as `null`.
    fn token(&mut self, _token: &str) {}
    fn integer(&mut self, _value: i64) {}
    fn float(&mut self, _value: f32) {}
    fn double(&mut self, _value: f64) {}
    fn string(&mut self, _text: &str) {}
    fn bytes(&mut self, _bytes: &[u8], _of: &Type) {}
    /// How many bytes it holds.
    fn size(&self) -> usize {
        0
    }
}

pub(super) struct Discard;

impl Sink for Discard {
    const DISCARDS: bool = true;
}

pub(super) fn walk(types: &[Type], root: TypeId, bytes: &[u8], sink: &mut impl Sink) -> Result<(), Fault> {
    let values_left = bytes.len().saturating_mul(VALUES_PER_BYTE).saturating_add(FREE_VALUES);
    let mut walk = Walk { types, input: Input(bytes), sink, values_left };
    walk.value(root, 0)?;
    walk.check_size()?;
    match walk.input.0.len() {
        0 => Ok(()),
        1 => Err(Fault::new("1 byte is left over after the value")),
        left => Err(Fault::new(format!("{left} bytes are left over after the value"))),
    }
}

struct Walk<'a, S> {
    types: &'a [Type],
    input: Input<'a>,
    sink: &'a mut S,
    values_left: usize,
}

impl<S: Sink> Walk<'_, S> {
    fn value(&mut self, id: TypeId, depth: usize) -> Result<(), Fault> {
        if self.values_left == 0 {
            return Err(Fault::new(format!(
                "it holds more than {FREE_VALUES} values and {VALUES_PER_BYTE} for each of its bytes"
            )));
        }
        self.values_left -= 1;
        self.check_size()?;
        let expected = &self.types[id];
        match &expected.kind {
            Kind::Record(_) | Kind::Array(_) | Kind::Map(_) if depth == MAX_VALUE_DEPTH => {
                Err(Fault::too_deep())
            }
            Kind::Record(fields) => self.record(fields, depth + 1),
            Kind::Array(items) => self.array(*items, depth + 1),
            Kind::Map(values) => self.map(*values, depth + 1),
            Kind::Union(branches) => self.union(branches, depth),
            _ => self.scalar(expected),
        }
    }

    fn check_size(&self) -> Result<(), Fault> {
        if self.sink.size() > MAX_JSON_BYTES {
            return Err(Fault::new(format!("as JSON it has more than {MAX_JSON_BYTES} bytes")));
        }
        Ok(())
    }

    #[inline]
    fn scalar(&mut self, expected: &Type) -> Result<(), Fault> {
        match &expected.kind {
            Kind::Null => self.sink.token("null"),
            Kind::Boolean => match self.input.array()? {
                [0] => self.sink.token("false"),
                [1] => self.sink.token("true"),
                [other] => return Err(Fault::new(format!("a boolean is 0 or 1, and this is {other}"))),
            },
            Kind::Int => self.sink.integer(self.input.int()?.into()),
            Kind::Long => self.sink.integer(self.input.long()?),
            Kind::Float => self.sink.float(f32::from_le_bytes(self.input.array()?)),
            Kind::Double => self.sink.double(f64::from_le_bytes(self.input.array()?)),
            Kind::String => self.sink.string(self.input.string()?),
            Kind::Fixed(size) => self.sink.bytes(self.input.take(*size)?, expected),
            Kind::Bytes => {
                let bytes = self.input.bytes()?;
                if bytes.len() > MAX_DECIMAL_BYTES && expected.decimal().is_some() {
                    return Err(Fault::new(format!("the decimal has more than {MAX_DECIMAL_BYTES} bytes")));
                }
                self.sink.bytes(bytes, expected);
            }
            Kind::Enum { symbols, .. } => {
                self.sink.string(&symbols[self.input.index(symbols.len(), "symbol")?])
            }
            Kind::Record(_) | Kind::Array(_) | Kind::Map(_) | Kind::Union(_) => unreachable!("not a scalar"),
        }
        Ok(())
    }

    fn record(&mut self, fields: &Fields, depth: usize) -> Result<(), Fault> {
        self.sink.token("{");
        for (index, (name, field)) in fields.iter().enumerate() {
            self.separate(index);
            self.key(name);
            self.value(field.type_id, depth).map_err(|fault| fault.in_field(name))?;
        }
        self.sink.token("}");
        Ok(())
    }

    fn array(&mut self, items: TypeId, depth: usize) -> Result<(), Fault> {
        self.sink.token("[");
        self.blocks(|walk, index| walk.value(items, depth).map_err(|fault| fault.in_item(index)))?;
        self.sink.token("]");
        Ok(())
    }

    fn map(&mut self, values: TypeId, depth: usize) -> Result<(), Fault> {
        self.sink.token("{");
        self.blocks(|walk, _| {
            let key = walk.input.string()?;
            walk.key(key);
            walk.value(values, depth).map_err(|fault| fault.in_entry(key))
        })?;
        self.sink.token("}");
        Ok(())
    }

    fn blocks(&mut self, item: impl Fn(&mut Self, usize) -> Result<(), Fault>) -> Result<(), Fault> {
        let mut index = 0;
        loop {
            let (count, stated_size) = self.input.block_header()?;
            if count == 0 {
                return Ok(());
            }
            let before = self.input.0.len();
            for _ in 0..count {
                self.separate(index);
                item(self, index)?;
                index += 1;
            }
            // A reader that skips the field trusts the stated size.
            if stated_size.is_some_and(|size| size != before - self.input.0.len()) {
                return Err(Fault::new("a block does not have the size that it states"));
            }
        }
    }

    fn union(&mut self, branches: &Branches, depth: usize) -> Result<(), Fault> {
        let index = self.input.index(branches.len(), "branch")?;
        let branch = &branches[index];
        let chosen = &self.types[branch.type_id];
        if S::DISCARDS || !(branch.ambiguous || self.looks_like_another(chosen, branches)) {
            return self.value(branch.type_id, depth);
        }
        self.sink.token("{");
        self.key(&chosen.name);
        self.value(branch.type_id, depth)?;
        self.sink.token("}");
        Ok(())
    }

    /// Whether the next value, though no other branch has its shape, could be misread without its branch's name.
    fn looks_like_another(&self, chosen: &Type, branches: &Branches) -> bool {
        let mut ahead = self.input;
        match &chosen.kind {
            // NaN and the infinities are shown as strings.
            Kind::Float => ahead.array().is_ok_and(|bytes| !f32::from_le_bytes(bytes).is_finite()),
            Kind::Double => ahead.array().is_ok_and(|bytes| !f64::from_le_bytes(bytes).is_finite()),
            // An object whose one key names a branch is taken for that branch.
            Kind::Record(fields) => {
                fields.len() == 1 && fields.keys().all(|name| branches.contains_key(name))
            }
            Kind::Map(_) => {
                matches!(ahead.block_header(), Ok((1, _)))
                    && ahead.string().is_ok_and(|key| branches.contains_key(key))
            }
            _ => false,
        }
    }

    fn separate(&mut self, index: usize) {
        if index > 0 {
            self.sink.token(",");
        }
    }

    fn key(&mut self, key: &str) {
        self.sink.string(key);
        self.sink.token(":");
    }
}

/// The bytes that have not been read.
#[derive(Clone, Copy)]
struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    fn take(&mut self, size: usize) -> Result<&'a [u8], Fault> {
        self.0.split_off(..size).ok_or_else(ends_early)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Fault> {
        let (bytes, rest) = self.0.split_first_chunk().ok_or_else(ends_early)?;
        self.0 = rest;
        Ok(*bytes)
    }

    /// A zigzag varint of at most `BITS` bits.
    fn varint<const BITS: u32>(&mut self) -> Result<i64, Fault> {
        let mut zigzag = 0;
        let mut shift = 0;
        loop {
            let [byte] = self.array()?;
            if BITS - shift < 7 && byte >> (BITS - shift) != 0 {
                return Err(Fault::new(format!("a number has more than {BITS} bits")));
            }
            zigzag |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok((zigzag >> 1).cast_signed() ^ -(zigzag & 1).cast_signed());
            }
            shift += 7;
        }
    }

    fn int(&mut self) -> Result<i32, Fault> {
        self.varint::<32>().map(|value| value as i32)
    }

    fn long(&mut self) -> Result<i64, Fault> {
        self.varint::<64>()
    }

    fn length(&mut self) -> Result<usize, Fault> {
        usize::try_from(self.long()?).map_err(|_| Fault::new("a length is negative"))
    }

    fn index(&mut self, count: usize, of: &str) -> Result<usize, Fault> {
        let index = self.int()?;
        let within = usize::try_from(index).ok().filter(|&index| index < count);
        within.ok_or_else(|| Fault::new(format!("there is no {of} {index} among {count}")))
    }

    fn bytes(&mut self) -> Result<&'a [u8], Fault> {
        let length = self.length()?;
        self.take(length)
    }

    fn string(&mut self) -> Result<&'a str, Fault> {
        str::from_utf8(self.bytes()?).map_err(|_| Fault::new("a string is not UTF-8"))
    }

    /// The number of items in a block, and its size in bytes if it states one.
    fn block_header(&mut self) -> Result<(u64, Option<usize>), Fault> {
        let count = self.long()?;
        let size = if count < 0 { Some(self.length()?) } else { None };
        Ok((count.unsigned_abs(), size))
    }
}

fn ends_early() -> Fault {
    Fault::new("the bytes end before the value does")
}
