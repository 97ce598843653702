//! What can be done only when every `$ref` has its target.

use std::collections::HashSet;

use super::budget::Budget;
use super::graph::{ANY, Keyword, NodeId, Properties, Subschema};
use crate::limits::MAX_SCHEMA_DEPTH;

/// Bounds the copies that simplifying makes. Past it, a keyword stays as it is.
const MAX_SIMPLIFYING_STEPS: usize = 500_000;

/// Refuses a loop or a long chain of subschemas that all apply to the same value. Recursion that goes through
/// a property or an item is fine, since the value ends it.
pub(super) fn check_chains(subschemas: &[Subschema]) -> Result<(), (NodeId, String)> {
    let mut lengths = vec![Chain::Unknown; subschemas.len()];
    for start in 0..subschemas.len() {
        chain_length(subschemas, start, 0, &mut lengths).map_err(|error| (start, error))?;
    }
    Ok(())
}

#[derive(Clone, Copy)]
enum Chain {
    Unknown,
    BeingMeasured,
    Length(usize),
}

fn chain_length(
    subschemas: &[Subschema],
    node: NodeId,
    before: usize,
    lengths: &mut [Chain],
) -> Result<usize, String> {
    let too_long = || format!("more than {MAX_SCHEMA_DEPTH} of $ref, allOf and the like follow one another");
    match lengths[node] {
        Chain::BeingMeasured => {
            Err("a $ref leads back to itself without entering a property or an item".to_owned())
        }
        Chain::Length(length) if before + length <= MAX_SCHEMA_DEPTH => Ok(length),
        Chain::Unknown if before <= MAX_SCHEMA_DEPTH => {
            lengths[node] = Chain::BeingMeasured;
            let mut length = 0;
            for next in subschemas[node].keywords.iter().flat_map(Keyword::in_place) {
                length = length.max(1 + chain_length(subschemas, next, before + 1, lengths)?);
            }
            lengths[node] = Chain::Length(length);
            Ok(length)
        }
        _ => Err(too_long()),
    }
}

/// Rewrites `unevaluatedProperties` as `additionalProperties`, where what is evaluated does not depend on the
/// value. That is its usual use, to close an `allOf`, and in that form it can be compared.
pub(super) fn simplify_unevaluated(subschemas: &mut [Subschema]) {
    let budget = Budget::new(MAX_SIMPLIFYING_STEPS);
    for node in 0..subschemas.len() {
        if let Some(&Keyword::UnevaluatedProperties(rest)) = subschemas[node].keywords.last()
            && let Some(evaluated) = always_evaluated(subschemas, node, &budget)
        {
            let properties = Properties { additional: evaluated.additional.or(Some(rest)), ..evaluated };
            let keywords = &mut subschemas[node].keywords;
            keywords.pop();
            let before_unevaluated = keywords.partition_point(|keyword| !keyword.is_unevaluated());
            keywords.insert(before_unevaluated, Keyword::Properties(Box::new(properties)));
        }
    }
}

/// The properties that the subschema and its `allOf` evaluate, each with the schema `true`.
fn always_evaluated(subschemas: &[Subschema], start: NodeId, budget: &Budget) -> Option<Properties> {
    let mut evaluated = Properties::default();
    let mut seen = HashSet::from([start]);
    let mut queue = vec![start];
    while let Some(node) = queue.pop() {
        for keyword in &subschemas[node].keywords {
            budget.spend(keyword.size()).then_some(())?;
            match keyword {
                Keyword::Properties(properties) => {
                    evaluated.named.extend(properties.named.keys().map(|name| (name.clone(), ANY)));
                    evaluated
                        .patterns
                        .extend(properties.patterns.iter().map(|(pattern, _)| (pattern.clone(), ANY)));
                    evaluated.additional = evaluated.additional.or(properties.additional.and(Some(ANY)));
                }
                Keyword::UnevaluatedProperties(_) if node != start => evaluated.additional = Some(ANY),
                Keyword::AllOf(parts) => queue.extend(parts.iter().filter(|&&part| seen.insert(part))),
                Keyword::AnyOf(_) | Keyword::OneOf(_) | Keyword::If { .. } | Keyword::DependentSchema(..) => {
                    return None;
                }
                _ => {}
            }
        }
    }
    evaluated.patterns.sort_by(|left, right| left.0.source.cmp(&right.0.source));
    evaluated.patterns.dedup();
    Some(evaluated)
}
