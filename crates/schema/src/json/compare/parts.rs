//! The keywords about the properties of an object and the items of an array.

use indexmap::IndexSet;

use super::facts::{Doubt, Facts, for_name};
use super::goals::{GoalId, Goals};
use super::reason::Reason;
use super::scalars;
use crate::json::budget::Budget;
use crate::json::explain;
use crate::json::graph::{ANY, Keyword, Measure, Node, NodeId, Properties, STRING, Side};
use crate::json::pattern::Pattern;
use crate::json::validate::Validator;
use crate::tree::{Tree, shorten};

/// The rules for a property or an item that only one of the schemas lists.
struct Rules {
    noun: &'static str,
    added_to_open: &'static str,
    added_to_partly_open: &'static str,
    removed_from_closed: &'static str,
    removed_from_partly_open: &'static str,
}

const PROPERTY_RULES: Rules = Rules {
    noun: "property",
    added_to_open: "PROPERTY_ADDED_TO_OPEN_CONTENT_MODEL",
    added_to_partly_open: "PROPERTY_ADDED_NOT_COVERED_BY_PARTIALLY_OPEN_CONTENT_MODEL",
    removed_from_closed: "PROPERTY_REMOVED_FROM_CLOSED_CONTENT_MODEL",
    removed_from_partly_open: "PROPERTY_REMOVED_NOT_COVERED_BY_PARTIALLY_OPEN_CONTENT_MODEL",
};

const ITEM_RULES: Rules = Rules {
    noun: "item",
    added_to_open: "ITEM_ADDED_TO_OPEN_CONTENT_MODEL",
    added_to_partly_open: "ITEM_ADDED_NOT_COVERED_BY_PARTIALLY_OPEN_CONTENT_MODEL",
    removed_from_closed: "ITEM_REMOVED_FROM_CLOSED_CONTENT_MODEL",
    removed_from_partly_open: "ITEM_REMOVED_NOT_COVERED_BY_PARTIALLY_OPEN_CONTENT_MODEL",
};

#[derive(Clone, Copy)]
struct Listed {
    by_reader: bool,
    by_writer: bool,
}

/// Compares the keywords of one subschema of the reader.
pub(super) struct Parts<'p, 'a> {
    pub(super) goals: &'p mut Goals<'a>,
    pub(super) budget: &'a Budget,
    pub(super) facts: &'p Facts<'a>,
    pub(super) reader: Node<'a>,
}

impl<'a> Parts<'_, 'a> {
    pub(super) fn compare(&mut self, keyword: &'a Keyword) -> Vec<Reason> {
        let follows = match keyword {
            Keyword::Properties(read) => return self.properties(read),
            Keyword::Items { prefix, rest } => return self.items(prefix, rest.unwrap_or(ANY)),
            Keyword::Required(names) => return self.required(names),
            Keyword::DependentRequired(name, names) => self.dependency_follows(name, names),
            Keyword::PropertyNames(names) => self.names_follow(self.reader.child(*names)),
            &Keyword::Contains { node, min, max, .. } => {
                self.contains_follows(self.reader.child(node), min, max)
            }
            _ => return Vec::from_iter(scalars::compare(self.facts, keyword)),
        };
        if follows { Vec::new() } else { vec![scalars::refuse(self.facts, keyword)] }
    }

    fn rely_on(&mut self, writers: Vec<Node<'a>>, reader: Node<'a>) -> Result<(), GoalId> {
        if reader.is_any()
            || writers.iter().any(|writer| writer.is_never())
            || !self.budget.spend(4 + writers.len())
        {
            return Ok(());
        }
        self.goals.rely_on(writers, reader)
    }

    fn required(&self, names: &IndexSet<String>) -> Vec<Reason> {
        let refuse = |name: &String| {
            let description =
                format!("The reader requires `{}`, and the writer may leave it out.", shorten(name));
            Reason::new("REQUIRED_ATTRIBUTE_ADDED", description).at(explain::property(name))
        };
        names.iter().filter(|name| !self.facts.requires(name)).map(refuse).collect()
    }

    fn dependency_follows(&self, name: &str, names: &[String]) -> bool {
        let comes_with_it = |wanted: &String| {
            self.facts.keywords().any(|(_, known)| {
                matches!(known, Keyword::DependentRequired(with, names) if with == name && names.binary_search(wanted).is_ok())
            })
        };
        self.facts.of_property(name).iter().any(|node| node.is_never())
            || names
                .iter()
                .all(|wanted| wanted == name || self.facts.requires(wanted) || comes_with_it(wanted))
    }

    fn properties(&mut self, read: &'a Properties) -> Vec<Reason> {
        let listed = self.facts.properties().flat_map(|(_, written)| written.named.keys());
        let written: IndexSet<&String> =
            listed.take_while(|name| self.budget.spend(1 + name.len() / 64)).collect();
        let only_written = written.iter().copied().filter(|&name| !read.named.contains_key(name));
        let mut reasons = Vec::new();
        for name in read.named.keys().chain(only_written) {
            let listed =
                Listed { by_reader: read.named.contains_key(name), by_writer: written.contains(name) };
            for reader in for_name(self.reader, read, name, Doubt::Include, self.budget) {
                let reason = self.part(self.facts.of_property(name), reader, listed, &PROPERTY_RULES);
                reasons.extend(reason.map(|reason| reason.at(explain::property(name))));
            }
        }
        for (pattern, node) in &read.patterns {
            if self.unlisted(read, Some(pattern), self.reader.child(*node)).is_err() {
                let source = shorten(&pattern.source);
                let description =
                    format!("The writer allows values under `{source}` that the reader does not take.");
                reasons.push(Reason::new("PATTERN_PROPERTIES_NARROWED", description).at(".*"));
            }
        }
        let additional = self.reader.child(read.additional.unwrap_or(ANY));
        if self.unlisted(read, None, additional).is_err() {
            let reason = if additional.is_never() {
                Reason::new(
                    "ADDITIONAL_PROPERTIES_REMOVED",
                    "The writer allows properties that it does not list, and the reader does not.",
                )
            } else {
                Reason::new(
                    "ADDITIONAL_PROPERTIES_NARROWED",
                    "Of the properties that neither lists, the reader takes less than the writer allows.",
                )
            };
            reasons.push(reason.at(".*"));
        }
        reasons
    }

    /// Compares the properties that neither schema lists: those that match one of the reader's patterns, or
    /// else those that match none. It is enough that one keyword of the writer keeps them within `reader`.
    fn unlisted(
        &mut self,
        read: &Properties,
        pattern: Option<&Pattern>,
        reader: Node<'a>,
    ) -> Result<(), GoalId> {
        let facts = self.facts;
        for (owner, written) in facts.properties() {
            if !self.budget.spend(written.patterns.len() * (1 + read.patterns.len() / 16)) {
                break;
            }
            let may_match = |theirs: &Pattern| match pattern {
                Some(ours) => !ours.excludes(theirs),
                None => !read.patterns.iter().any(|(ours, _)| **ours == *theirs),
            };
            let cases = match written.patterns.iter().find(|(theirs, _)| Some(&**theirs) == pattern) {
                Some(&(_, node)) => vec![node],
                None => {
                    let matching = written.patterns.iter().filter(|(theirs, _)| may_match(theirs));
                    matching.map(|&(_, node)| node).chain([written.additional.unwrap_or(ANY)]).collect()
                }
            };
            if cases.into_iter().all(|case| self.rely_on(vec![owner.child(case)], reader).is_ok()) {
                return Ok(());
            }
        }
        self.rely_on(Vec::new(), reader)
    }

    fn items(&mut self, prefix: &[NodeId], rest: NodeId) -> Vec<Reason> {
        let facts = self.facts;
        let written = || {
            facts.keywords().filter_map(|(owner, keyword)| match keyword {
                Keyword::Items { prefix, rest } => Some((owner, prefix, rest.unwrap_or(ANY))),
                _ => None,
            })
        };
        let written_listed = written().map(|(_, prefix, _)| prefix.len()).max().unwrap_or(0);
        let listed_count = written_listed.max(prefix.len());
        let max_items = facts.count_limit(Measure::Items, Side::Max).unwrap_or(usize::MAX);
        let mut reasons = Vec::new();
        // The last index stands for all the items that neither lists.
        for index in (0..=listed_count).take(max_items) {
            if !self.budget.spend(1) {
                break;
            }
            let writers =
                written().map(|(owner, prefix, rest)| owner.child(*prefix.get(index).unwrap_or(&rest)));
            let writers: Vec<_> = writers.filter(|writer| !writer.is_any()).collect();
            let reader = self.reader.child(*prefix.get(index).unwrap_or(&rest));
            if index < listed_count {
                let listed = Listed { by_reader: index < prefix.len(), by_writer: index < written_listed };
                let reason = self.part(writers, reader, listed, &ITEM_RULES);
                reasons.extend(reason.map(|reason| reason.at(format!("[{index}]"))));
            } else if let Err(goal) = self.rely_on(writers, reader) {
                let reason = if reader.is_never() {
                    Reason::new(
                        "ADDITIONAL_ITEMS_REMOVED",
                        "The writer allows more items than the reader takes.",
                    )
                } else {
                    Reason::of_goal(goal)
                };
                reasons.push(reason.at("[]"));
            }
        }
        reasons
    }

    /// Compares a property or an item that at least one of the schemas lists.
    fn part(
        &mut self,
        writers: Vec<Node<'a>>,
        reader: Node<'a>,
        listed: Listed,
        rules: &Rules,
    ) -> Option<Reason> {
        let is_open = writers.is_empty();
        let goal = self.rely_on(writers, reader).err()?;
        let noun = rules.noun;
        let (rule, description) = match listed {
            Listed { by_reader: true, by_writer: true } => return Some(Reason::of_goal(goal)),
            Listed { by_reader: true, .. } if is_open => (
                rules.added_to_open,
                format!(
                    "Only the reader lists this {noun}, and the writer's open content model allows any value for it."
                ),
            ),
            Listed { by_reader: true, .. } => (
                rules.added_to_partly_open,
                format!("Only the reader lists this {noun}, and the writer allows other values for it."),
            ),
            _ if reader.is_never() => (
                rules.removed_from_closed,
                format!(
                    "Only the writer lists this {noun}, and the reader's closed content model refuses it."
                ),
            ),
            _ => (
                rules.removed_from_partly_open,
                format!("Only the writer lists this {noun}, and the reader does not take all of its values."),
            ),
        };
        Some(Reason::new(rule, description))
    }

    fn names_follow(&mut self, reader: Node<'a>) -> bool {
        let fits = |name: &String| {
            self.budget.spend(1 + name.len() / 64)
                && matches!(Validator::validate(reader, &Tree::from(name.as_str()), self.budget), Ok(Ok(())))
        };
        let lists_only_fitting_names = |(owner, written): (Node<'a>, &Properties)| {
            let is_closed =
                written.patterns.is_empty() && owner.child(written.additional.unwrap_or(ANY)).is_never();
            is_closed && written.named.keys().all(fits)
        };
        if self.facts.properties().any(lists_only_fitting_names) {
            return true;
        }
        let writers = self.facts.keywords().filter_map(|(owner, keyword)| match keyword {
            Keyword::PropertyNames(names) => Some(owner.child(*names)),
            _ => None,
        });
        self.rely_on(writers.chain([reader.child(STRING)]).collect(), reader).is_ok()
    }

    fn contains_follows(&mut self, reader: Node<'a>, min: usize, max: Option<usize>) -> bool {
        let facts = self.facts;
        let follows_from = |(owner, keyword): (Node<'a>, &Keyword)| {
            let &Keyword::Contains { node, min: known_min, max: known_max, .. } = keyword else {
                return false;
            };
            let writer = owner.child(node);
            let has_enough = min == 0 || (known_min >= min && self.rely_on(vec![writer], reader).is_ok());
            has_enough
                && max.is_none_or(|max| {
                    known_max.is_some_and(|known| known <= max) && self.rely_on(vec![reader], writer).is_ok()
                })
        };
        (min == 0 && max.is_none()) || facts.keywords().any(follows_from)
    }
}
