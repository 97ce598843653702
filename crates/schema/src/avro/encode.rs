//! Turns JSON into Avro's binary encoding.

use std::str::FromStr;

use super::decimal::Decimal;
use super::fault::Fault;
use super::types::{Branches, Fields, Kind, Type, TypeId, list};
use crate::limits::{MAX_JSON_BYTES, MAX_VALUE_DEPTH};
use crate::tree::{Object, Tree};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Source {
    /// What decoding gives, or a person writes.
    Value,
    /// A default in a schema. It never names a union's branch, gives a decimal as bytes, and may have unknown fields.
    Default,
}

/// Bounds the work and the output, which defaults and wide unions can make far greater than the JSON.
pub(super) struct Budget {
    steps: usize,
    bytes: usize,
    pub(super) is_spent: bool,
}

impl Budget {
    pub(super) fn for_json(length: usize) -> Self {
        Self {
            steps: length.saturating_mul(32).saturating_add(1_000_000),
            bytes: MAX_JSON_BYTES,
            is_spent: false,
        }
    }

    fn spend(&mut self, steps: usize) -> Result<(), Fault> {
        self.is_spent |= steps > self.steps;
        self.steps =
            self.steps.checked_sub(steps).ok_or_else(|| Fault::new("it takes too long to encode"))?;
        Ok(())
    }
}

pub(super) fn encode(
    types: &[Type],
    root: TypeId,
    value: &Tree,
    source: Source,
    budget: &mut Budget,
) -> Result<Vec<u8>, Fault> {
    let mut encoder = Encoder { types, source, budget, out: Vec::new() };
    encoder.value(root, value, 0)?;
    Ok(encoder.out)
}

struct Encoder<'a> {
    types: &'a [Type],
    source: Source,
    budget: &'a mut Budget,
    out: Vec<u8>,
}

/// A value that has no parts, ready to be written.
enum Scalar {
    Varint(i64),
    /// Written after its length.
    Counted(Vec<u8>),
    Raw(Vec<u8>),
}

impl Encoder<'_> {
    fn value(&mut self, id: TypeId, value: &Tree, depth: usize) -> Result<(), Fault> {
        self.budget.spend(1)?;
        let expected = &self.types[id];
        match (&expected.kind, value) {
            (Kind::Union(branches), _) => {
                let chosen = self.choose_branch(branches, value)?;
                let (index, value) = chosen.ok_or_else(|| self.mismatch(expected, value))?;
                self.long(index as i64)?;
                self.value(branches[index].type_id, value, depth)
            }
            (_, Tree::Object(_) | Tree::Array(_)) if depth == MAX_VALUE_DEPTH => Err(Fault::too_deep()),
            (Kind::Record(fields), Tree::Object(object)) => self.record(fields, object, depth + 1),
            (Kind::Map(values), Tree::Object(object)) => self.map(*values, object, depth + 1),
            (Kind::Array(items), Tree::Array(array)) => self.array(*items, array, depth + 1),
            _ => match self.scalar(expected, value) {
                Some(Scalar::Varint(number)) => self.long(number),
                Some(Scalar::Counted(bytes)) => self.counted(&bytes),
                Some(Scalar::Raw(bytes)) => self.write(&bytes),
                None => Err(self.mismatch(expected, value)),
            },
        }
    }

    fn record(&mut self, fields: &Fields, object: &Object, depth: usize) -> Result<(), Fault> {
        if let Some(unknown) = self.unknown_field(fields, object) {
            return Err(Fault::new("the schema has no such field").in_field(unknown));
        }
        self.budget.spend(fields.len())?;
        for (name, field) in fields {
            let written = match (object.get(name), &field.default) {
                (Some(value), _) => self.value(field.type_id, value, depth),
                (None, Some(default)) => self.write(default),
                (None, None) => Err(Fault::new("the field is missing, and has no default")),
            };
            written.map_err(|fault| fault.in_field(name))?;
        }
        Ok(())
    }

    fn unknown_field<'v>(&self, fields: &Fields, object: &'v Object) -> Option<&'v String> {
        match self.source {
            Source::Value => object.keys().find(|&key| !fields.contains_key(key)),
            Source::Default => None,
        }
    }

    fn array(&mut self, items: TypeId, array: &[Tree], depth: usize) -> Result<(), Fault> {
        self.long(array.len() as i64)?;
        for (index, item) in array.iter().enumerate() {
            self.value(items, item, depth).map_err(|fault| fault.in_item(index))?;
        }
        if array.is_empty() { Ok(()) } else { self.long(0) }
    }

    fn map(&mut self, values: TypeId, object: &Object, depth: usize) -> Result<(), Fault> {
        self.long(object.len() as i64)?;
        for (key, value) in object {
            self.counted(key.as_bytes())?;
            self.value(values, value, depth).map_err(|fault| fault.in_entry(key))?;
        }
        if object.is_empty() { Ok(()) } else { self.long(0) }
    }

    /// Gives the branch that the value names, or else the one that it fits best, and the value for that branch.
    /// It looks only at the top of the value: to try whole branches in turn would take exponential time.
    fn choose_branch<'v>(
        &mut self,
        branches: &Branches,
        value: &'v Tree,
    ) -> Result<Option<(usize, &'v Tree)>, Fault> {
        if let Tree::Object(object) = value
            && self.source == Source::Value
            && object.len() == 1
            && let Some(index) = object.keys().find_map(|key| branches.get_index_of(key))
        {
            return Ok(Some((index, &object[0])));
        }
        // Taken if no branch fits: a record, which can say which field is at fault, or a number, for "NaN".
        let mut fallback = None;
        let mut lossy = None;
        for (index, branch) in branches.values().enumerate() {
            let candidate = &self.types[branch.type_id];
            self.budget.spend(1)?;
            let fits = match (&candidate.kind, value) {
                (Kind::Record(fields), Tree::Object(object)) => {
                    self.budget.spend(fields.len())?;
                    fallback = fallback.or(Some((index, value)));
                    self.unknown_field(fields, object).is_none()
                        && fields
                            .iter()
                            .all(|(name, field)| field.default.is_some() || object.contains_key(name))
                }
                (Kind::Map(_), Tree::Object(_)) | (Kind::Array(_), Tree::Array(_)) => true,
                (Kind::Float | Kind::Double, Tree::String(_)) => {
                    fallback = fallback.or(self.scalar(candidate, value).map(|_| (index, value)));
                    false
                }
                (_, Tree::String(text) | Tree::Number(text)) => {
                    self.budget.spend(text.len() / 16)?;
                    self.scalar(candidate, value).is_some()
                }
                _ => self.scalar(candidate, value).is_some(),
            };
            match self.loss(candidate) {
                _ if !fits => {}
                0 => return Ok(Some((index, value))),
                loss => lossy = lossy.into_iter().chain([(loss, index)]).min(),
            }
        }
        Ok(lossy.map(|(_, index)| (index, value)).or(fallback))
    }

    /// How much a type may change what a person wrote: it may round a number, or take text for bytes. A default goes
    /// to the first branch that it fits, as the specification says.
    fn loss(&self, candidate: &Type) -> u8 {
        match candidate.kind {
            _ if self.source == Source::Default || candidate.decimal().is_some() => 0,
            Kind::Double | Kind::Bytes | Kind::Fixed(_) => 1,
            Kind::Float => 2,
            _ => 0,
        }
    }

    fn scalar(&self, expected: &Type, value: &Tree) -> Option<Scalar> {
        Some(match (&expected.kind, value) {
            (Kind::Null, Tree::Null) => Scalar::Raw(Vec::new()),
            (Kind::Boolean, Tree::Bool(value)) => Scalar::Raw(vec![u8::from(*value)]),
            (Kind::Int, Tree::Number(digits)) => Scalar::Varint(integer::<i32>(digits)?.into()),
            (Kind::Long, Tree::Number(digits)) => Scalar::Varint(integer(digits)?),
            (Kind::Float, _) => Scalar::Raw(real(value, f32::is_finite)?.to_le_bytes().into()),
            (Kind::Double, _) => Scalar::Raw(real(value, f64::is_finite)?.to_le_bytes().into()),
            (Kind::String, Tree::String(text)) => Scalar::Counted(text.clone().into_bytes()),
            (Kind::Enum { symbols, .. }, Tree::String(symbol)) => {
                Scalar::Varint(symbols.get_index_of(symbol)? as i64)
            }
            (Kind::Bytes, _) => Scalar::Counted(self.bytes(expected, value, None)?),
            (Kind::Fixed(size), _) => Scalar::Raw(self.bytes(expected, value, Some(*size))?),
            _ => return None,
        })
    }

    fn bytes(&self, expected: &Type, value: &Tree, size: Option<usize>) -> Option<Vec<u8>> {
        match (self.decimal(expected), value) {
            (Some(decimal), Tree::String(text) | Tree::Number(text)) => decimal.parse(text, size),
            (None, Tree::String(text)) => {
                let bytes: Vec<u8> =
                    text.chars().map(|character| character.try_into().ok()).collect::<Option<_>>()?;
                size.is_none_or(|size| size == bytes.len()).then_some(bytes)
            }
            _ => None,
        }
    }

    fn decimal(&self, expected: &Type) -> Option<Decimal> {
        expected.decimal().filter(|_| self.source == Source::Value)
    }

    fn mismatch(&self, expected: &Type, value: &Tree) -> Fault {
        let form = match (self.decimal(expected), &expected.kind) {
            (Some(Decimal { precision, scale }), _) => {
                format!(" (up to {} digits before the point, and {scale} after)", precision - scale)
            }
            (_, Kind::Bytes) => " (a string of characters up to U+00FF)".to_owned(),
            (_, Kind::Fixed(size)) => format!(" (a string of {size} characters up to U+00FF)"),
            (_, Kind::Enum { symbols, .. }) => format!(" (one of {})", list(symbols.iter())),
            _ => String::new(),
        };
        Fault::new(format!("expected {expected}{form}, and found {}", value.brief()))
    }

    fn long(&mut self, value: i64) -> Result<(), Fault> {
        let mut zigzag = ((value << 1) ^ (value >> 63)).cast_unsigned();
        while zigzag >= 0x80 {
            self.write(&[zigzag as u8 | 0x80])?;
            zigzag >>= 7;
        }
        self.write(&[zigzag as u8])
    }

    fn counted(&mut self, bytes: &[u8]) -> Result<(), Fault> {
        self.long(bytes.len() as i64)?;
        self.write(bytes)
    }

    fn write(&mut self, bytes: &[u8]) -> Result<(), Fault> {
        let left = self.budget.bytes.checked_sub(bytes.len());
        self.budget.is_spent |= left.is_none();
        self.budget.bytes =
            left.ok_or_else(|| Fault::new(format!("it takes more than {MAX_JSON_BYTES} bytes")))?;
        self.out.extend_from_slice(bytes);
        Ok(())
    }
}

/// Takes `5.0` too, but never rounds.
fn integer<T: FromStr>(digits: &str) -> Option<T> {
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    whole.parse().ok().filter(|_| fraction.bytes().all(|digit| digit == b'0'))
}

/// Refuses a number that is too great for the type, which would otherwise become an infinity.
fn real<T: FromStr + Copy>(value: &Tree, is_finite: fn(T) -> bool) -> Option<T> {
    match value {
        Tree::Number(digits) => digits.parse().ok().filter(|&number| is_finite(number)),
        Tree::String(word) if matches!(word.as_str(), "NaN" | "Infinity" | "-Infinity") => word.parse().ok(),
        _ => None,
    }
}
