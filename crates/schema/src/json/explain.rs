//! Puts keywords and failures into words.

use super::graph::{Bound, Keyword, Side, Types};
use super::validate::{Failure, Step};
use crate::tree::{Tree, shorten};

pub(super) fn failure(top: &str, failure: &Failure<'_>) -> String {
    let mut path = top.to_owned();
    for step in failure.path.iter().rev() {
        match step {
            Step::Property(name) => path += &property(name),
            Step::Item(index) => path += &format!("[{index}]"),
        }
    }
    let found = failure.value.brief();
    let first_missing = |names: &mut dyn Iterator<Item = &String>| {
        names
            .filter(|name| failure.value.get(name).is_none())
            .map(|name| property(name))
            .next()
            .unwrap_or_default()
    };
    match (failure.keyword, failure.path.first()) {
        (Keyword::Type(Types::NONE), Some(Step::Property(_))) => {
            format!("{path}: the schema has no such field")
        }
        (Keyword::Type(types), _) => format!("{path}: expected {types}, and found {found}"),
        (Keyword::Required(names), _) => {
            format!("{path}{}: the field is required", first_missing(&mut names.iter()))
        }
        (Keyword::DependentRequired(name, names), _) => {
            format!(
                "{path}{}: the field is required with `{}`",
                first_missing(&mut names.iter()),
                shorten(name)
            )
        }
        (Keyword::AnyOf(_), _) => format!("{path}: {found} matches no branch of `anyOf`"),
        (Keyword::OneOf(_), _) => format!("{path}: {found} does not match exactly one branch of `oneOf`"),
        (other, _) => format!("{path}: {found} does not satisfy {}", keyword(other)),
    }
}

/// A step of a path.
pub(super) fn property(name: &str) -> String {
    format!(".{}", shorten(name).escape_debug())
}

/// About as the schema has it, such as `maxLength: 5` in backticks.
pub(super) fn keyword(keyword: &Keyword) -> String {
    let text = match keyword {
        Keyword::Type(types) => format!("type: {types}"),
        Keyword::Enum(values) => {
            let first: Vec<_> = values.all.iter().take(60).map(Tree::brief).collect();
            format!("enum: [{}]", first.join(", "))
        }
        Keyword::Bound(Bound { side, limit, exclusive }) => match (side, exclusive) {
            (Side::Min, false) => format!("minimum: {limit}"),
            (Side::Max, false) => format!("maximum: {limit}"),
            (Side::Min, true) => format!("exclusiveMinimum: {limit}"),
            (Side::Max, true) => format!("exclusiveMaximum: {limit}"),
        },
        Keyword::MultipleOf(divisor) => format!("multipleOf: {divisor}"),
        Keyword::Count(measure, side, limit) => format!("{}: {limit}", measure.keyword(*side)),
        Keyword::Pattern(pattern) => format!("pattern: {}", pattern.source),
        Keyword::UniqueItems => "uniqueItems".to_owned(),
        Keyword::Items { .. } => "items".to_owned(),
        Keyword::Contains { .. } => "contains".to_owned(),
        Keyword::Required(_) => "required".to_owned(),
        Keyword::Properties(_) => "properties".to_owned(),
        Keyword::PropertyNames(_) => "propertyNames".to_owned(),
        Keyword::DependentRequired(name, _) | Keyword::DependentSchema(name, _) => {
            format!("dependencies: {name}")
        }
        Keyword::AllOf(_) => "allOf".to_owned(),
        Keyword::AnyOf(_) => "anyOf".to_owned(),
        Keyword::OneOf(_) => "oneOf".to_owned(),
        Keyword::Not(_) => "not".to_owned(),
        Keyword::If { .. } => "if".to_owned(),
        Keyword::UnevaluatedItems(_) => "unevaluatedItems".to_owned(),
        Keyword::UnevaluatedProperties(_) => "unevaluatedProperties".to_owned(),
    };
    format!("`{}`", shorten(&text))
}
