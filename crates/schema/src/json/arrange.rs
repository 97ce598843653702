//! Changes that the schema suggests for a value. They stop when the budget ends, and validation has the last word.

use indexmap::IndexSet;

use super::budget::Budget;
use super::graph::{Graph, Keyword, NodeId};
use crate::limits::MAX_VALUE_DEPTH;
use crate::tree::{Object, Tree};

/// Puts the properties that the schema names first, in its order.
pub(super) fn order_properties(graph: &Graph, value: &mut Tree, budget: &Budget) {
    Arranger { graph, budget, job: Job::Order }.visit(vec![graph.root_id()], value, 0);
}

/// Adds each required property that is missing and has a default. To leave out an optional one is a value of its
/// own, which encoding must keep.
pub(super) fn fill_in_defaults(graph: &Graph, value: &mut Tree, budget: &Budget) {
    Arranger { graph, budget, job: Job::Fill }.visit(vec![graph.root_id()], value, 0);
}

#[derive(PartialEq)]
enum Job {
    Order,
    Fill,
}

struct Arranger<'a> {
    graph: &'a Graph,
    budget: &'a Budget,
    job: Job,
}

impl Arranger<'_> {
    fn visit(&self, nodes: Vec<NodeId>, value: &mut Tree, depth: usize) {
        if nodes.is_empty() || depth == MAX_VALUE_DEPTH || !matches!(value, Tree::Object(_) | Tree::Array(_))
        {
            return;
        }
        let subschemas = self.with_parts(nodes).into_iter().map(|node| &self.graph.subschemas[node]);
        let keywords: Vec<&Keyword> = subschemas.flat_map(|subschema| &subschema.keywords).collect();
        match value {
            Tree::Object(object) if self.budget.spend(keywords.len() * lookup_cost(object.keys())) => {
                match self.job {
                    Job::Order => object.sort_by_cached_key(|name, _| position(&keywords, name)),
                    Job::Fill => self.fill(&keywords, object),
                }
                for (name, value) in object.iter_mut() {
                    self.visit(for_property(&keywords, name), value, depth + 1);
                }
            }
            Tree::Array(items) if self.budget.spend(keywords.len() * items.len()) => {
                for (index, item) in items.iter_mut().enumerate() {
                    self.visit(for_item(&keywords, index), item, depth + 1);
                }
            }
            _ => {}
        }
    }

    fn fill(&self, keywords: &[&Keyword], object: &mut Object) {
        for keyword in keywords {
            let Keyword::Required(names) = keyword else { continue };
            for name in names.iter() {
                if !self.budget.spend(keywords.len() * lookup_cost([name])) {
                    return;
                }
                if object.contains_key(name) {
                    continue;
                }
                let nodes = self.with_parts(for_property(keywords, name));
                if let Some(default) =
                    nodes.iter().find_map(|&node| self.graph.subschemas[node].default.as_ref())
                    && self.budget.spend(default.to_string().len())
                {
                    object.insert(name.clone(), default.clone());
                }
            }
        }
    }

    /// Adds what they refer to. Any branch may suggest an order, but a default must be sure to apply.
    fn with_parts(&self, nodes: Vec<NodeId>) -> IndexSet<NodeId> {
        let mut all = IndexSet::from_iter(nodes);
        let mut next = 0;
        while let Some(&node) = all.get_index(next) {
            for keyword in &self.graph.subschemas[node].keywords {
                let parts: &[NodeId] = match keyword {
                    Keyword::AllOf(parts) => parts,
                    Keyword::AnyOf(parts) | Keyword::OneOf(parts) if self.job == Job::Order => parts,
                    _ => &[],
                };
                if !self.budget.spend(1 + parts.len()) {
                    return IndexSet::new();
                }
                all.extend(parts);
            }
            next += 1;
        }
        all
    }
}

/// The steps that it takes to look each name up once.
fn lookup_cost<'a>(names: impl IntoIterator<Item = &'a String>) -> usize {
    names.into_iter().map(|name| 1 + name.len() / 16).sum()
}

fn position(keywords: &[&Keyword], name: &str) -> (usize, usize) {
    let found = keywords.iter().enumerate().find_map(|(outer, keyword)| match keyword {
        Keyword::Properties(properties) => Some((outer, properties.named.get_index_of(name)?)),
        _ => None,
    });
    found.unwrap_or((usize::MAX, 0))
}

fn for_property(keywords: &[&Keyword], name: &str) -> Vec<NodeId> {
    let node = |keyword: &&Keyword| match keyword {
        Keyword::Properties(properties) => {
            let additional = properties.additional.filter(|_| properties.patterns.is_empty());
            properties.named.get(name).copied().or(additional)
        }
        _ => None,
    };
    keywords.iter().filter_map(node).collect()
}

fn for_item(keywords: &[&Keyword], index: usize) -> Vec<NodeId> {
    let node = |keyword: &&Keyword| match keyword {
        Keyword::Items { prefix, rest } => prefix.get(index).copied().or(*rest),
        _ => None,
    };
    keywords.iter().filter_map(node).collect()
}
