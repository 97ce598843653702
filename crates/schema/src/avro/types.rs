//! A parsed schema. Types refer to each other by index, so a recursive one needs nothing special.

use std::fmt;

use indexmap::{IndexMap, IndexSet};

use super::decimal::Decimal;

pub(super) type TypeId = usize;
pub(super) type Types = Vec<Type>;

#[derive(Debug)]
pub(super) struct Type {
    pub(super) kind: Kind,
    /// The full name of a record, enum or fixed, and otherwise a word such as `long` or `array`.
    pub(super) name: String,
    /// Full names.
    pub(super) aliases: IndexSet<String>,
    pub(super) logical: Option<Logical>,
}

#[derive(Debug)]
pub(super) enum Kind {
    Null,
    Boolean,
    Int,
    Long,
    Float,
    Double,
    Bytes,
    String,
    Fixed(usize),
    Enum { symbols: IndexSet<String>, has_default: bool },
    Array(TypeId),
    Map(TypeId),
    Record(Fields),
    Union(Branches),
}

/// By the names of the fields.
pub(super) type Fields = IndexMap<String, Field>;
/// By the names of the types.
pub(super) type Branches = IndexMap<String, Branch>;

#[derive(Debug)]
pub(super) struct Field {
    pub(super) type_id: TypeId,
    pub(super) aliases: Vec<String>,
    /// Encoded.
    pub(super) default: Option<Vec<u8>>,
}

#[derive(Debug)]
pub(super) struct Branch {
    pub(super) type_id: TypeId,
    /// Whether its plain JSON could be taken for another branch's.
    pub(super) ambiguous: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Logical {
    Decimal(Decimal),
    /// One that is shown as its underlying type is.
    Other(&'static str),
}

/// The sort of JSON that a type is shown as.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Shape {
    Null,
    Boolean,
    Number,
    String,
    Array,
    Object,
}

impl Type {
    pub(super) fn new(name: &str, kind: Kind) -> Self {
        Self { kind, name: name.to_owned(), aliases: IndexSet::new(), logical: None }
    }

    pub(super) fn short_name(&self) -> &str {
        split_name(&self.name).1
    }

    pub(super) fn is_named(&self) -> bool {
        matches!(self.kind, Kind::Record(_) | Kind::Enum { .. } | Kind::Fixed(_))
    }

    pub(super) fn decimal(&self) -> Option<Decimal> {
        match self.logical {
            Some(Logical::Decimal(decimal)) => Some(decimal),
            _ => None,
        }
    }

    pub(super) fn shape(&self) -> Shape {
        match self.kind {
            Kind::Null => Shape::Null,
            Kind::Boolean => Shape::Boolean,
            Kind::Int | Kind::Long | Kind::Float | Kind::Double => Shape::Number,
            Kind::Bytes | Kind::String | Kind::Fixed(_) | Kind::Enum { .. } => Shape::String,
            Kind::Array(_) => Shape::Array,
            Kind::Map(_) | Kind::Record(_) | Kind::Union(_) => Shape::Object,
        }
    }
}

impl fmt::Display for Type {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.kind {
            Kind::Record(_) => write!(out, "record {}", self.name)?,
            Kind::Enum { .. } => write!(out, "enum {}", self.name)?,
            Kind::Fixed(_) => write!(out, "fixed {}", self.name)?,
            Kind::Union(branches) => write!(out, "[{}]", list(branches.keys()))?,
            _ => out.write_str(&self.name)?,
        }
        match self.logical {
            Some(Logical::Decimal(Decimal { precision, scale })) => {
                write!(out, " as decimal({precision}, {scale})")
            }
            Some(Logical::Other(name)) => write!(out, " as {name}"),
            None => Ok(()),
        }
    }
}

/// The namespace, which may be empty, and the name within it.
pub(super) fn split_name(full_name: &str) -> (&str, &str) {
    full_name.rsplit_once('.').unwrap_or(("", full_name))
}

/// The first few names, for a message.
pub(super) fn list<'a>(mut names: impl Iterator<Item = &'a String>) -> String {
    let mut shown: Vec<&str> = names.by_ref().take(10).map(String::as_str).collect();
    if names.next().is_some() {
        shown.push("...");
    }
    shown.join(", ")
}
