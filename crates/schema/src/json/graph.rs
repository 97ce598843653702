//! A compiled schema. It is the same for every draft, and has no annotations but `default`.

use std::collections::HashSet;
use std::fmt::{self, Write};
use std::hash::{Hash, Hasher};
use std::ops::{BitAnd, BitOr, Sub};
use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};

use super::number::Number;
use super::pattern::Pattern;
use crate::tree::Tree;

pub(super) type NodeId = usize;

/// Every graph starts with these: the schemas `true`, `false` and `{"type": "string"}`.
pub(super) const ANY: NodeId = 0;
pub(super) const NEVER: NodeId = 1;
pub(super) const STRING: NodeId = 2;

#[derive(Debug)]
pub(super) struct Graph {
    pub(super) subschemas: Vec<Subschema>,
    root: NodeId,
    size: usize,
}

#[derive(Debug, Default)]
pub(super) struct Subschema {
    /// A value must pass each.
    pub(super) keywords: Vec<Keyword>,
    pub(super) default: Option<Tree>,
}

impl Graph {
    pub(super) fn new(subschemas: Vec<Subschema>, root: NodeId) -> Self {
        let keywords = subschemas.iter().flat_map(|subschema| &subschema.keywords);
        let size = subschemas.len() + keywords.map(Keyword::size).sum::<usize>();
        Self { subschemas, root, size }
    }

    pub(super) fn root(&self) -> Node<'_> {
        Node { graph: self, id: ANY }.child(self.root)
    }

    pub(super) fn root_id(&self) -> NodeId {
        self.root
    }

    /// About how many steps one pass over it takes.
    pub(super) fn size(&self) -> usize {
        self.size
    }
}

/// A subschema together with its graph, so that those of a reader and a writer can be mixed.
#[derive(Clone, Copy)]
pub(super) struct Node<'a> {
    graph: &'a Graph,
    id: NodeId,
}

impl<'a> Node<'a> {
    pub(super) fn keywords(self) -> &'a [Keyword] {
        &self.graph.subschemas[self.id].keywords
    }

    /// Another subschema of the same graph. One that is only a `$ref` is passed over.
    pub(super) fn child(self, mut id: NodeId) -> Self {
        while let [Keyword::AllOf(targets)] = &self.graph.subschemas[id].keywords[..]
            && let [target] = targets[..]
        {
            id = target;
        }
        Self { id, ..self }
    }

    pub(super) fn is_any(self) -> bool {
        self.keywords().is_empty()
    }

    pub(super) fn is_never(self) -> bool {
        self.id == NEVER
    }
}

impl PartialEq for Node<'_> {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.graph, other.graph) && self.id == other.id
    }
}

impl Eq for Node<'_> {}

impl Hash for Node<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}

#[derive(Debug, PartialEq)]
pub(super) enum Keyword {
    Type(Types),
    /// `const` too.
    Enum(Box<Values>),
    Bound(Bound),
    MultipleOf(Number),
    Count(Measure, Side, usize),
    Pattern(Arc<Pattern>),
    UniqueItems,
    Items {
        prefix: Vec<NodeId>,
        rest: Option<NodeId>,
    },
    /// Only since 2020-12 do the items that match count as evaluated.
    Contains {
        node: NodeId,
        min: usize,
        max: Option<usize>,
        evaluates: bool,
    },
    Required(Box<IndexSet<String>>),
    Properties(Box<Properties>),
    PropertyNames(NodeId),
    DependentRequired(String, Vec<String>),
    DependentSchema(String, NodeId),
    /// `$ref` too.
    AllOf(Vec<NodeId>),
    AnyOf(Vec<NodeId>),
    OneOf(Vec<NodeId>),
    Not(NodeId),
    If {
        condition: NodeId,
        then: NodeId,
        otherwise: NodeId,
    },
    /// These two come last in a subschema, since they depend on what the rest have looked at.
    UnevaluatedItems(NodeId),
    UnevaluatedProperties(NodeId),
}

impl Keyword {
    /// The types of the values that it may refuse.
    pub(super) fn applies_to(&self) -> Types {
        match self {
            Self::Bound(_) | Self::MultipleOf(_) => Types::NUMBER,
            Self::Count(measure, ..) => measure.of(),
            Self::Pattern(_) => Types::STRING,
            Self::UniqueItems | Self::Items { .. } | Self::Contains { .. } | Self::UnevaluatedItems(_) => {
                Types::ARRAY
            }
            Self::Required(_)
            | Self::Properties(_)
            | Self::PropertyNames(_)
            | Self::DependentRequired(..)
            | Self::DependentSchema(..)
            | Self::UnevaluatedProperties(_) => Types::OBJECT,
            _ => Types::ALL,
        }
    }

    /// The subschemas that it applies to the value itself, and not to a part of it.
    pub(super) fn in_place(&self) -> Vec<NodeId> {
        match self {
            Self::AllOf(nodes) | Self::AnyOf(nodes) | Self::OneOf(nodes) => nodes.clone(),
            Self::Not(node) | Self::DependentSchema(_, node) => vec![*node],
            Self::If { condition, then, otherwise } => vec![*condition, *then, *otherwise],
            _ => Vec::new(),
        }
    }

    pub(super) fn is_unevaluated(&self) -> bool {
        matches!(self, Self::UnevaluatedItems(_) | Self::UnevaluatedProperties(_))
    }

    /// About how many steps it takes to go through it, without its subschemas.
    pub(super) fn size(&self) -> usize {
        fn of_names<'a>(names: impl Iterator<Item = &'a String>) -> usize {
            names.map(|name| 1 + name.len() / 64).sum()
        }
        1 + match self {
            Self::Enum(values) => of_names(values.strings.iter().chain(&values.others)),
            Self::Bound(bound) => bound.limit.significant_digits() / 64,
            Self::Pattern(pattern) => pattern.source.len() / 64,
            Self::Required(names) => of_names(names.iter()),
            Self::DependentRequired(name, names) => of_names(names.iter().chain([name])),
            Self::DependentSchema(name, _) => name.len() / 64,
            Self::Properties(properties) => of_names(properties.named.keys()) + properties.patterns.len(),
            Self::Items { prefix: nodes, .. }
            | Self::AllOf(nodes)
            | Self::AnyOf(nodes)
            | Self::OneOf(nodes) => nodes.len(),
            _ => 0,
        }
    }
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct Properties {
    pub(super) named: IndexMap<String, NodeId>,
    /// Sorted.
    pub(super) patterns: Vec<(Arc<Pattern>, NodeId)>,
    pub(super) additional: Option<NodeId>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Min,
    Max,
}

impl Side {
    /// Whether `value` is within `limit`, or on it.
    pub(super) fn allows<T: Ord>(self, limit: T, value: T) -> bool {
        match self {
            Self::Min => value >= limit,
            Self::Max => value <= limit,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Bound {
    pub(super) side: Side,
    pub(super) limit: Number,
    pub(super) exclusive: bool,
}

impl Bound {
    pub(super) fn allows(&self, value: &Number) -> bool {
        self.side.allows(&self.limit, value) && !(self.exclusive && *value == self.limit)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Measure {
    Length,
    Items,
    Properties,
}

impl Measure {
    pub(super) const ALL: [Self; 3] = [Self::Length, Self::Items, Self::Properties];

    pub(super) fn of(self) -> Types {
        match self {
            Self::Length => Types::STRING,
            Self::Items => Types::ARRAY,
            Self::Properties => Types::OBJECT,
        }
    }

    pub(super) fn keyword(self, side: Side) -> &'static str {
        match (side, self) {
            (Side::Min, Self::Length) => "minLength",
            (Side::Max, Self::Length) => "maxLength",
            (Side::Min, Self::Items) => "minItems",
            (Side::Max, Self::Items) => "maxItems",
            (Side::Min, Self::Properties) => "minProperties",
            (Side::Max, Self::Properties) => "maxProperties",
        }
    }
}

/// The values of an `enum`.
#[derive(Debug)]
pub(super) struct Values {
    pub(super) all: Vec<Tree>,
    pub(super) types: Types,
    strings: HashSet<String>,
    /// By [`identity`].
    others: HashSet<String>,
}

impl Values {
    pub(super) fn new(all: &[Tree]) -> Self {
        Self {
            all: all.to_vec(),
            types: all.iter().map(Types::of).fold(Types::NONE, Types::bitor),
            strings: all.iter().filter_map(Tree::as_str).map(str::to_owned).collect(),
            others: all.iter().filter(|value| value.as_str().is_none()).map(identity).collect(),
        }
    }

    /// Also gives how many bytes it had to look at.
    pub(super) fn contains(&self, value: &Tree) -> (bool, usize) {
        match value {
            Tree::String(text) => (self.strings.contains(text), text.len()),
            Tree::Array(_) | Tree::Object(_) if !self.types.overlaps(Types::of(value)) => (false, 0),
            _ => {
                let identity = identity(value);
                (self.others.contains(&identity), identity.len())
            }
        }
    }
}

impl PartialEq for Values {
    fn eq(&self, other: &Self) -> bool {
        self.strings == other.strings && self.others == other.others
    }
}

/// A text that two values share just when they are equal, as `1` and `1.0` are.
pub(super) fn identity(value: &Tree) -> String {
    fn write(out: &mut String, value: &Tree) -> fmt::Result {
        match value {
            Tree::Number(digits) => write!(out, "{},", Number::new(digits)),
            Tree::Array(items) => {
                out.push('[');
                items.iter().try_for_each(|item| write(out, item))?;
                out.write_char(']')
            }
            Tree::Object(object) => {
                let mut entries: Vec<_> = object.iter().collect();
                entries.sort_unstable_by_key(|&(key, _)| key);
                out.push('{');
                for (key, value) in entries {
                    write!(out, "{}:{key}", key.len())?;
                    write(out, value)?;
                }
                out.write_char('}')
            }
            _ => write!(out, "{value}"),
        }
    }
    let mut out = String::new();
    write(&mut out, value).expect("a String takes any text");
    out
}

/// A set of JSON's types, with numbers split into integers and the rest.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Types(u8);

impl Types {
    pub(super) const NONE: Self = Self(0);
    pub(super) const NULL: Self = Self(1);
    pub(super) const BOOLEAN: Self = Self(2);
    pub(super) const INTEGER: Self = Self(4);
    const FRACTION: Self = Self(8);
    pub(super) const NUMBER: Self = Self(4 | 8);
    pub(super) const STRING: Self = Self(16);
    pub(super) const ARRAY: Self = Self(32);
    pub(super) const OBJECT: Self = Self(64);
    pub(super) const ALL: Self = Self(127);

    const NAMES: [(&str, Self); 7] = [
        ("null", Self::NULL),
        ("boolean", Self::BOOLEAN),
        ("number", Self::NUMBER),
        ("integer", Self::INTEGER),
        ("string", Self::STRING),
        ("array", Self::ARRAY),
        ("object", Self::OBJECT),
    ];

    pub(super) fn named(name: &str) -> Option<Self> {
        Self::NAMES.iter().find(|(known, _)| *known == name).map(|&(_, types)| types)
    }

    pub(super) fn of(value: &Tree) -> Self {
        match value {
            Tree::Null => Self::NULL,
            Tree::Bool(_) => Self::BOOLEAN,
            Tree::Number(digits) if digits.contains(['.', 'e', 'E']) && !Number::new(digits).is_integer() => {
                Self::FRACTION
            }
            Tree::Number(_) => Self::INTEGER,
            Tree::String(_) => Self::STRING,
            Tree::Array(_) => Self::ARRAY,
            Tree::Object(_) => Self::OBJECT,
        }
    }

    pub(super) fn overlaps(self, other: Self) -> bool {
        self & other != Self::NONE
    }

    pub(super) fn is_within(self, other: Self) -> bool {
        self & other == self
    }

    pub(super) fn each(self) -> impl Iterator<Item = Self> {
        (0..7).map(|bit| Self(1 << bit)).filter(move |&one| self.overlaps(one))
    }
}

impl BitAnd for Types {
    type Output = Self;
    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOr for Types {
    type Output = Self;
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl Sub for Types {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

impl fmt::Display for Types {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut left = *self;
        let mut names = Vec::new();
        for (name, types) in Self::NAMES {
            if left.overlaps(if types == Self::NUMBER { Self::FRACTION } else { types }) {
                names.push(name);
                left = left - types;
            }
        }
        match *self {
            Self::NONE => out.write_str("nothing"),
            Self::ALL => out.write_str("any type"),
            _ => out.write_str(&names.join(" or ")),
        }
    }
}
