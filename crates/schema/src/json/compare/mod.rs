//! Proves that every value of a writer's schema fits a reader's. What it cannot prove is refused.
//!
//! Each keyword of the reader must follow from the [`facts`] that the writer gives about a value. A property or
//! an item is a goal of its own, which is taken to hold until it fails, and then the goals that relied on it are
//! tried again. What is left standing is a proof by induction on the value. So recursion needs no special case,
//! and the stack does not grow with the schema's depth.

mod facts;
mod goals;
mod logic;
mod parts;
mod reason;
mod same;
mod scalars;

use self::facts::Facts;
use self::goals::Goals;
use self::logic::Prover;
use self::same::Sameness;
use super::budget::Budget;
use super::graph::Node;
use crate::Incompatibility;

const MAX_STEPS: usize = 5_000_000;

pub(super) fn incompatibilities(reader: Node<'_>, writer: Node<'_>, name: &str) -> Vec<Incompatibility> {
    let budget = Budget::new(MAX_STEPS);
    let mut sameness = Sameness::new(&budget);
    if sameness.nodes(writer, reader) {
        return Vec::new();
    }
    let mut goals = Goals::new(writer, reader);
    while let Some((writers, reader)) = goals.start_next() {
        let facts = Facts::new(&budget).and(writers);
        let reasons = Prover::new(&mut goals, &mut sameness, &budget).node(&facts, reader);
        if budget.is_exhausted() {
            let description = "The reader and the writer take too long to compare.".to_owned();
            return vec![Incompatibility { rule: "TOO_COMPLEX", path: name.to_owned(), description }];
        }
        goals.finish(reasons);
    }
    goals.report(name)
}
