//! Whether a part of a schema is unchanged, with all that it refers to. Such a part needs no proof.

use indexmap::IndexMap;

use crate::json::budget::Budget;
use crate::json::graph::{Keyword, Node, NodeId, Properties};

pub(super) struct Sameness<'a> {
    /// Whether each pair that has been met is the same.
    pairs: IndexMap<(Node<'a>, Node<'a>), bool>,
    budget: &'a Budget,
}

impl<'a> Sameness<'a> {
    pub(super) fn new(budget: &'a Budget) -> Self {
        Self { pairs: IndexMap::new(), budget }
    }

    /// Meets every pair that this one leads to, and then passes each difference back to the pairs that led to it.
    pub(super) fn nodes(&mut self, left: Node<'a>, right: Node<'a>) -> bool {
        let first_new = self.pairs.len();
        let start = self.meet(left, right);
        let mut parents: IndexMap<usize, Vec<usize>> = IndexMap::new();
        let mut different = Vec::new();
        let mut next = first_new;
        while let Some((&(left, right), _)) = self.pairs.get_index(next) {
            let mut children = Vec::new();
            let mut keywords = left.keywords().iter().zip(right.keywords());
            if left.keywords().len() != right.keywords().len()
                || !keywords.all(|(left, right)| self.alike(left, right, &mut children))
            {
                different.push(next);
                children.clear();
            }
            for (left_child, right_child) in children {
                let child = self.meet(left.child(left_child), right.child(right_child));
                parents.entry(child).or_default().push(next);
                if !self.pairs[child] {
                    different.push(next);
                }
            }
            next += 1;
        }
        while let Some(pair) = different.pop() {
            self.pairs[pair] = false;
            different.extend(parents.swap_remove(&pair).unwrap_or_default());
        }
        self.pairs[start]
    }

    /// Each keyword comes with the subschema that has it.
    pub(super) fn keywords(&mut self, left: (Node<'a>, &Keyword), right: (Node<'a>, &Keyword)) -> bool {
        let mut children = Vec::new();
        // What is unevaluated depends on the keywords beside it.
        !right.1.is_unevaluated()
            && self.alike(left.1, right.1, &mut children)
            && children
                .into_iter()
                .all(|(ours, theirs)| self.nodes(left.0.child(ours), right.0.child(theirs)))
    }

    fn meet(&mut self, left: Node<'a>, right: Node<'a>) -> usize {
        let entry = self.pairs.entry((left, right));
        let index = entry.index();
        entry.or_insert(true);
        index
    }

    /// Whether two keywords are the same, provided that the pairs which it adds to `children` are.
    fn alike(&self, left: &Keyword, right: &Keyword, children: &mut Vec<(NodeId, NodeId)>) -> bool {
        if std::mem::discriminant(left) != std::mem::discriminant(right) || !self.budget.spend(left.size()) {
            return false;
        }
        let mut pair = |left: &[NodeId], right: &[NodeId]| {
            children.extend(left.iter().copied().zip(right.iter().copied()));
            left.len() == right.len()
        };
        match (left, right) {
            (Keyword::AllOf(left), Keyword::AllOf(right))
            | (Keyword::AnyOf(left), Keyword::AnyOf(right))
            | (Keyword::OneOf(left), Keyword::OneOf(right)) => pair(left, right),
            (Keyword::Not(left), Keyword::Not(right))
            | (Keyword::PropertyNames(left), Keyword::PropertyNames(right))
            | (Keyword::UnevaluatedItems(left), Keyword::UnevaluatedItems(right))
            | (Keyword::UnevaluatedProperties(left), Keyword::UnevaluatedProperties(right)) => {
                pair(&[*left], &[*right])
            }
            (Keyword::DependentSchema(name, left), Keyword::DependentSchema(other_name, right)) => {
                name == other_name && pair(&[*left], &[*right])
            }
            (Keyword::If { .. }, Keyword::If { .. }) => pair(&left.in_place(), &right.in_place()),
            (Keyword::Items { prefix, rest }, Keyword::Items { prefix: other_prefix, rest: other_rest }) => {
                pair(prefix, other_prefix) && pair(rest.as_slice(), other_rest.as_slice())
            }
            (&Keyword::Contains { node, min, max, evaluates }, &Keyword::Contains { node: other, .. }) => {
                *right == Keyword::Contains { node: other, min, max, evaluates } && pair(&[node], &[other])
            }
            (Keyword::Properties(left), Keyword::Properties(right)) => alike_properties(left, right, pair),
            _ => left == right,
        }
    }
}

fn alike_properties(
    left: &Properties,
    right: &Properties,
    mut pair: impl FnMut(&[NodeId], &[NodeId]) -> bool,
) -> bool {
    let mut patterns = left.patterns.iter().zip(&right.patterns);
    left.named.len() == right.named.len()
        && left.patterns.len() == right.patterns.len()
        && left.named.iter().all(|(name, &node)| pair(&[node], right.named.get(name).copied().as_slice()))
        && patterns.all(|(left, right)| left.0 == right.0 && pair(&[left.1], &[right.1]))
        && pair(left.additional.as_slice(), right.additional.as_slice())
}
