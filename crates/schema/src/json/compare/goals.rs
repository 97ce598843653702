//! The claims that are being proved, and which relies on which.

use std::collections::{BTreeSet, HashSet};

use indexmap::IndexMap;

use super::reason::{Cause, Reason};
use crate::Incompatibility;
use crate::json::graph::Node;
use crate::limits::MAX_INCOMPATIBILITIES;

pub(super) type GoalId = usize;

/// That a value which fits all of the first fits the second.
type Claim<'a> = (Vec<Node<'a>>, Node<'a>);

const TOP: GoalId = 0;

#[derive(Default)]
struct State {
    /// Empty while the goal holds.
    reasons: Vec<Reason>,
    dependents: Vec<GoalId>,
}

pub(super) struct Goals<'a> {
    all: IndexMap<Claim<'a>, State>,
    /// The newest is tried first, so a goal waits for all of its parts before it is tried again.
    waiting: BTreeSet<GoalId>,
    current: GoalId,
}

impl<'a> Goals<'a> {
    pub(super) fn new(writer: Node<'a>, reader: Node<'a>) -> Self {
        let all = IndexMap::from([((vec![writer], reader), State::default())]);
        Self { all, waiting: BTreeSet::from([TOP]), current: TOP }
    }

    pub(super) fn start_next(&mut self) -> Option<Claim<'a>> {
        self.current = self.waiting.pop_last()?;
        self.all.get_index(self.current).map(|(claim, _)| claim.clone())
    }

    /// Lets the current goal rely on a claim, unless that has failed.
    pub(super) fn rely_on(&mut self, writers: Vec<Node<'a>>, reader: Node<'a>) -> Result<(), GoalId> {
        let unused = self.all.len();
        let entry = self.all.entry((writers, reader));
        let goal = entry.index();
        let state = entry.or_default();
        if goal == unused {
            self.waiting.insert(goal);
        }
        if !state.reasons.is_empty() {
            return Err(goal);
        }
        state.dependents.push(self.current);
        Ok(())
    }

    /// A goal that has failed never holds again, but trying it again may find more reasons.
    pub(super) fn finish(&mut self, reasons: Vec<Reason>) {
        if !reasons.is_empty() {
            let state = &mut self.all[self.current];
            state.reasons = reasons;
            self.waiting.extend(state.dependents.drain(..));
        }
    }

    pub(super) fn report(&self, name: &str) -> Vec<Incompatibility> {
        let mut found = Vec::new();
        let mut seen = HashSet::from([TOP]);
        // Each entry is what the goal adds to the path, and its reasons that are left.
        let mut stack = vec![(name, self.all[TOP].reasons.iter())];
        while let Some((_, reasons)) = stack.last_mut()
            && found.len() < MAX_INCOMPATIBILITIES
        {
            match reasons.next() {
                None => drop(stack.pop()),
                Some(Reason { step, cause: Cause::Goal(goal) }) => {
                    if seen.insert(*goal) {
                        stack.push((step, self.all[*goal].reasons.iter()));
                    }
                }
                Some(Reason { step, cause: Cause::Rule(rule, description) }) => {
                    let path = stack.iter().map(|&(step, _)| step).chain([step.as_str()]).collect();
                    let reason = Incompatibility { rule, path, description: description.clone() };
                    if !found.contains(&reason) {
                        found.push(reason);
                    }
                }
            }
        }
        // In a recursive schema, the branches that were chosen to explain a failure may only point at each other.
        if found.is_empty() && !self.all[TOP].reasons.is_empty() {
            let description = "No branch of the reader takes all that the writer allows.".to_owned();
            found.push(Incompatibility { rule: "SUM_TYPE_NARROWED", path: name.to_owned(), description });
        }
        found
    }
}
