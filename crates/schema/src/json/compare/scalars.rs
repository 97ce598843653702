//! The keywords that have no subschemas, and the name of the rule for each keyword.

use super::facts::Facts;
use super::reason::Reason;
use crate::json::explain;
use crate::json::graph::{Bound, Keyword, Measure, Side, Types};
use crate::json::number::Number;
use crate::tree::Tree;

/// Why the keyword does not follow from the facts.
pub(super) fn compare(facts: &Facts<'_>, keyword: &Keyword) -> Option<Reason> {
    let follows = match keyword {
        Keyword::Type(types) => facts.types.is_within(*types),
        Keyword::Bound(bound) => {
            let integers = (facts.types & Types::NUMBER) == Types::INTEGER;
            facts.bounds(bound.side).any(|known| implies(known, bound, integers))
        }
        Keyword::MultipleOf(divisor) => {
            let integers = (facts.types & Types::NUMBER) == Types::INTEGER;
            let divides = |(_, known): (_, &Keyword)| matches!(known, Keyword::MultipleOf(known) if known.is_multiple_of(divisor));
            (integers && Number::new("1").is_multiple_of(divisor)) || facts.keywords().any(divides)
        }
        &Keyword::Count(measure, side, limit) => {
            let unbounded = if side == Side::Min { 0 } else { usize::MAX };
            side.allows(limit, facts.count_limit(measure, side).unwrap_or(unbounded))
        }
        Keyword::UniqueItems => facts.count_limit(Measure::Items, Side::Max).is_some_and(|max| max <= 1),
        // The rest pass only if they are unchanged.
        _ => false,
    };
    (!follows).then(|| refuse(facts, keyword))
}

fn implies(known: &Bound, wanted: &Bound, integers: bool) -> bool {
    // Among integers, "above 0" is "at least 1".
    let inward = if known.side == Side::Min { 1 } else { -1 };
    let nearest = known.limit.to_i128().and_then(|limit| limit.checked_add(inward));
    match nearest.filter(|_| integers && known.exclusive) {
        Some(nearest) => wanted.allows(&Number::new(&nearest.to_string())),
        None => wanted.allows(&known.limit) || (known.exclusive && known.limit == wanted.limit),
    }
}

/// The refusal of a keyword that does not follow from the facts.
pub(super) fn refuse(facts: &Facts<'_>, keyword: &Keyword) -> Reason {
    let read = explain::keyword(keyword);
    let description = match (keyword, counterpart(facts, keyword).map(explain::keyword)) {
        (Keyword::Type(types), _) => {
            format!("The reader takes {types}, and the writer allows {}.", facts.types)
        }
        (_, None) => format!("The reader has {read}, and the writer does not."),
        (_, Some(written)) if written == read => {
            format!("The reader's {read} is not known to take all that the writer's allows.")
        }
        (_, Some(written)) => format!("The reader has {read}, and the writer has {written}."),
    };
    Reason::new(rule(facts, keyword), description)
}

/// The refusal of a keyword that one of the writer's few values fails.
pub(super) fn refuse_value(facts: &Facts<'_>, keyword: &Keyword, value: &Tree) -> Reason {
    let description = format!(
        "The writer allows {}, and the reader's {} does not.",
        value.brief(),
        explain::keyword(keyword)
    );
    Reason::new(rule(facts, keyword), description)
}

/// The writer's keyword of the same name.
fn counterpart<'a>(facts: &Facts<'a>, keyword: &Keyword) -> Option<&'a Keyword> {
    facts.keywords().map(|(_, known)| known).find(|known| match (known, keyword) {
        (Keyword::Bound(known), Keyword::Bound(wanted)) => {
            (known.side, known.exclusive) == (wanted.side, wanted.exclusive)
        }
        (Keyword::Count(measure, side, _), Keyword::Count(of, end, _)) => (measure, side) == (of, end),
        (Keyword::DependentRequired(known, _), Keyword::DependentRequired(wanted, _)) => known == wanted,
        _ => std::mem::discriminant(*known) == std::mem::discriminant(keyword),
    })
}

fn rule(facts: &Facts<'_>, keyword: &Keyword) -> &'static str {
    let known = counterpart(facts, keyword);
    let (added, changed) = match keyword {
        Keyword::Type(types) if types.overlaps(facts.types) => return "TYPE_NARROWED",
        Keyword::Type(_) => return "TYPE_CHANGED",
        Keyword::Enum(_) => ("ENUM_ARRAY_ADDED", "ENUM_ARRAY_NARROWED"),
        Keyword::Bound(bound) => match (bound.side, bound.exclusive) {
            (Side::Min, false) => ("MINIMUM_ADDED", "MINIMUM_INCREASED"),
            (Side::Max, false) => ("MAXIMUM_ADDED", "MAXIMUM_DECREASED"),
            (Side::Min, true) => ("EXCLUSIVE_MINIMUM_ADDED", "EXCLUSIVE_MINIMUM_INCREASED"),
            (Side::Max, true) => ("EXCLUSIVE_MAXIMUM_ADDED", "EXCLUSIVE_MAXIMUM_DECREASED"),
        },
        Keyword::MultipleOf(divisor) => match known {
            Some(Keyword::MultipleOf(known)) if divisor.is_multiple_of(known) => {
                return "MULTIPLE_OF_EXPANDED";
            }
            _ => ("MULTIPLE_OF_ADDED", "MULTIPLE_OF_CHANGED"),
        },
        Keyword::Count(Measure::Length, Side::Min, _) => ("MIN_LENGTH_ADDED", "MIN_LENGTH_INCREASED"),
        Keyword::Count(Measure::Length, Side::Max, _) => ("MAX_LENGTH_ADDED", "MAX_LENGTH_DECREASED"),
        Keyword::Count(Measure::Items, Side::Min, _) => ("MIN_ITEMS_ADDED", "MIN_ITEMS_INCREASED"),
        Keyword::Count(Measure::Items, Side::Max, _) => ("MAX_ITEMS_ADDED", "MAX_ITEMS_DECREASED"),
        Keyword::Count(Measure::Properties, Side::Min, _) => {
            ("MIN_PROPERTIES_ADDED", "MIN_PROPERTIES_INCREASED")
        }
        Keyword::Count(Measure::Properties, Side::Max, _) => {
            ("MAX_PROPERTIES_ADDED", "MAX_PROPERTIES_DECREASED")
        }
        Keyword::Pattern(_) => ("PATTERN_ADDED", "PATTERN_CHANGED"),
        Keyword::UniqueItems => return "UNIQUE_ITEMS_ADDED",
        Keyword::Contains { .. } => ("CONTAINS_ADDED", "CONTAINS_CHANGED"),
        Keyword::Required(_) => return "REQUIRED_ATTRIBUTE_ADDED",
        Keyword::PropertyNames(_) => ("PROPERTY_NAMES_ADDED", "PROPERTY_NAMES_NARROWED"),
        Keyword::DependentRequired(..) => ("DEPENDENCY_ARRAY_ADDED", "DEPENDENCY_ARRAY_EXTENDED"),
        Keyword::DependentSchema(..) => ("DEPENDENCY_SCHEMA_ADDED", "DEPENDENCY_SCHEMA_CHANGED"),
        Keyword::AnyOf(_) | Keyword::OneOf(_) => return "SUM_TYPE_NARROWED",
        Keyword::Not(_) => ("NOT_TYPE_ADDED", "NOT_TYPE_EXTENDED"),
        Keyword::If { .. } => ("CONDITION_ADDED", "CONDITION_CHANGED"),
        Keyword::UnevaluatedItems(_) | Keyword::UnevaluatedProperties(_) => return "UNEVALUATED_CHANGED",
        Keyword::Items { .. } | Keyword::Properties(_) | Keyword::AllOf(_) => return "TYPE_NARROWED",
    };
    if known.is_some() { changed } else { added }
}
