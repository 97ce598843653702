//! Whether a value fits a schema, within a bound on work and on the stack.

use std::collections::HashSet;

use super::budget::Budget;
use super::graph::{Keyword, Measure, Node, NodeId, Properties, Types, identity};
use super::number::Number;
use super::pattern::Pattern;
use crate::tree::{Object, Tree, shorten};

/// Of subschemas that are being applied at once. It allows five for each level of the deepest value.
const MAX_NESTING: usize = 500;

/// Why a value does not fit. It only borrows, since most are of branches that were merely tried.
pub(super) struct Failure<'a> {
    pub(super) keyword: &'a Keyword,
    pub(super) value: &'a Tree,
    /// The innermost step is first.
    pub(super) path: Vec<Step<'a>>,
}

pub(super) enum Step<'a> {
    Property(&'a str),
    Item(usize),
}

pub(super) type Verdict<'a> = Result<(), Failure<'a>>;

/// For each property or item of the value, whether a keyword has evaluated it. It is empty unless an
/// `unevaluated` keyword is waiting to know.
type Evaluated = [bool];

pub(super) struct Validator<'b> {
    budget: &'b Budget,
    nesting: usize,
    /// Once it is set, every verdict is meaningless.
    undecided: Option<String>,
}

impl<'b> Validator<'b> {
    /// The error says why there is no verdict.
    pub(super) fn validate<'a>(
        node: Node<'a>,
        value: &'a Tree,
        budget: &'b Budget,
    ) -> Result<Verdict<'a>, String> {
        let mut validator = Self { budget, nesting: 0, undecided: None };
        let verdict = validator.node(node, value, &mut []);
        validator.finish(verdict)
    }

    /// Applies one keyword of `node`.
    pub(super) fn passes(
        node: Node<'_>,
        keyword: &Keyword,
        value: &Tree,
        budget: &'b Budget,
    ) -> Option<bool> {
        let mut validator = Self { budget, nesting: 0, undecided: None };
        let verdict = match keyword.is_unevaluated() {
            true => validator.node(node, value, &mut []),
            false => validator.keyword(node, keyword, value, &mut []),
        };
        validator.finish(verdict.is_ok()).ok()
    }

    fn finish<T>(self, verdict: T) -> Result<T, String> {
        match self.undecided {
            Some(why) => Err(why),
            None if self.budget.is_exhausted() => {
                Err("it takes too long to check against the schema".to_owned())
            }
            None => Ok(verdict),
        }
    }

    fn node<'a>(&mut self, node: Node<'a>, value: &'a Tree, evaluated: &mut Evaluated) -> Verdict<'a> {
        let Some(last) = node.keywords().last() else { return Ok(()) };
        if self.nesting == MAX_NESTING {
            self.undecided = Some(format!("checking it nests more than {MAX_NESTING} subschemas"));
        }
        // What a subschema has evaluated counts only if it passes, and it sees nothing of its siblings'.
        let tracked = if last.is_unevaluated() { part_count(value) } else { evaluated.len() };
        if self.undecided.is_some() || !self.budget.spend(1 + tracked / 16) {
            return Err(Failure { keyword: last, value, path: Vec::new() });
        }
        let mut own = vec![false; tracked];
        self.nesting += 1;
        let mut verdict = Ok(());
        for keyword in node.keywords() {
            verdict = self.keyword(node, keyword, value, &mut own);
            if verdict.is_err() {
                break;
            }
        }
        self.nesting -= 1;
        if verdict.is_ok() {
            evaluated.iter_mut().zip(own).for_each(|(outer, inner)| *outer |= inner);
        }
        verdict
    }

    fn keyword<'a>(
        &mut self,
        node: Node<'a>,
        keyword: &'a Keyword,
        value: &'a Tree,
        evaluated: &mut Evaluated,
    ) -> Verdict<'a> {
        let passes = match (keyword, value) {
            (Keyword::Properties(properties), Tree::Object(object)) => {
                return self.properties(node, properties, object, evaluated);
            }
            (Keyword::Items { .. } | Keyword::UnevaluatedItems(_), Tree::Array(items)) => {
                return self.items(node, keyword, items, evaluated);
            }
            (Keyword::UnevaluatedProperties(rest), Tree::Object(object)) => {
                return self.unevaluated_properties(node.child(*rest), object, evaluated);
            }
            (Keyword::AnyOf(branches) | Keyword::OneOf(branches), _) => {
                return self.branches(node, keyword, branches, value, evaluated);
            }
            (Keyword::AllOf(_) | Keyword::If { .. } | Keyword::DependentSchema(..), _) => {
                return self.parts(node, keyword, value, evaluated);
            }
            (Keyword::Not(inner), _) => self.node(node.child(*inner), value, &mut []).is_err(),
            (Keyword::Contains { .. }, Tree::Array(items)) => self.contains(node, keyword, items, evaluated),
            (Keyword::PropertyNames(names), Tree::Object(object)) => self.names(node.child(*names), object),
            _ => self.assertion(keyword, value),
        };
        if passes { Ok(()) } else { Err(Failure { keyword, value, path: Vec::new() }) }
    }

    /// The keywords that have no subschemas. A keyword passes a value of a type that it is not for.
    fn assertion(&mut self, keyword: &Keyword, value: &Tree) -> bool {
        let text_bytes = match value {
            Tree::Number(text) | Tree::String(text) => text.len(),
            _ => 0,
        };
        if !self.budget.spend(1 + text_bytes / 16) {
            return false;
        }
        match (keyword, value) {
            (Keyword::Type(types), Tree::Number(_)) if Types::NUMBER.is_within(*types) => true,
            (Keyword::Type(types), _) => types.overlaps(Types::of(value)),
            (Keyword::Enum(values), _) => {
                let (found, bytes) = values.contains(value);
                self.budget.spend(bytes / 4) && found
            }
            (Keyword::Bound(bound), Tree::Number(digits)) => bound.allows(&Number::new(digits)),
            (Keyword::MultipleOf(divisor), Tree::Number(digits)) => {
                Number::new(digits).is_multiple_of(divisor)
            }
            (Keyword::Count(Measure::Length, side, limit), Tree::String(text)) => {
                side.allows(*limit, text.chars().count())
            }
            (Keyword::Count(Measure::Items, side, limit), Tree::Array(_))
            | (Keyword::Count(Measure::Properties, side, limit), Tree::Object(_)) => {
                side.allows(*limit, part_count(value))
            }
            (Keyword::Pattern(pattern), Tree::String(text)) => self.matches(pattern, text),
            (Keyword::UniqueItems, Tree::Array(items)) => {
                let mut seen = HashSet::new();
                items
                    .iter()
                    .map(identity)
                    .all(|item| self.budget.spend(1 + item.len() / 2) && seen.insert(item))
            }
            (Keyword::Required(names), Tree::Object(object)) => {
                names.iter().all(|name| self.has(object, name))
            }
            (Keyword::DependentRequired(name, names), Tree::Object(object)) => {
                !self.has(object, name) || names.iter().all(|name| self.has(object, name))
            }
            _ => true,
        }
    }

    fn has(&self, object: &Object, name: &str) -> bool {
        self.budget.spend(1 + name.len() / 16) && object.contains_key(name)
    }

    fn matches(&mut self, pattern: &Pattern, text: &str) -> bool {
        self.budget.spend(pattern.cost(text))
            && pattern.matches(text).unwrap_or_else(|| {
                let source = shorten(&pattern.source);
                self.undecided =
                    Some(format!("the pattern `{source}` needs backtracking, so it cannot be checked"));
                false
            })
    }

    fn properties<'a>(
        &mut self,
        node: Node<'a>,
        properties: &'a Properties,
        object: &'a Object,
        evaluated: &mut Evaluated,
    ) -> Verdict<'a> {
        for (index, (name, value)) in object.iter().enumerate() {
            if !self.budget.spend(1 + name.len() / 16) {
                break;
            }
            let named = properties.named.get(name).copied();
            let matched = properties.patterns.iter().filter(|(pattern, _)| self.matches(pattern, name));
            let matched: Vec<NodeId> = matched.map(|&(_, child)| child).collect();
            let additional = properties.additional.filter(|_| matched.is_empty());
            for child in named.or(additional).into_iter().chain(matched) {
                self.part(node.child(child), value, Step::Property(name))?;
                mark(evaluated, index);
            }
        }
        Ok(())
    }

    fn unevaluated_properties<'a>(
        &mut self,
        rest: Node<'a>,
        object: &'a Object,
        evaluated: &mut Evaluated,
    ) -> Verdict<'a> {
        for ((name, value), evaluated) in object.iter().zip(evaluated) {
            if !std::mem::replace(evaluated, true) {
                self.part(rest, value, Step::Property(name))?;
            }
        }
        Ok(())
    }

    fn items<'a>(
        &mut self,
        node: Node<'a>,
        keyword: &Keyword,
        items: &'a [Tree],
        evaluated: &mut Evaluated,
    ) -> Verdict<'a> {
        for (index, item) in items.iter().enumerate() {
            if !self.budget.spend(1) {
                break;
            }
            let child = match keyword {
                Keyword::Items { prefix, rest } => prefix.get(index).or(rest.as_ref()),
                Keyword::UnevaluatedItems(rest) if !evaluated[index] => Some(rest),
                _ => None,
            };
            if let Some(&child) = child {
                self.part(node.child(child), item, Step::Item(index))?;
                mark(evaluated, index);
            }
        }
        Ok(())
    }

    fn part<'a>(&mut self, node: Node<'a>, value: &'a Tree, step: Step<'a>) -> Verdict<'a> {
        let mut verdict = self.node(node, value, &mut []);
        if let Err(failure) = &mut verdict {
            failure.path.push(step);
        }
        verdict
    }

    fn contains(
        &mut self,
        node: Node<'_>,
        keyword: &Keyword,
        items: &[Tree],
        evaluated: &mut Evaluated,
    ) -> bool {
        let &Keyword::Contains { node: wanted, min, max, evaluates } = keyword else { return true };
        if !self.budget.spend(items.len()) {
            return false;
        }
        let mut count = 0;
        for (index, item) in items.iter().enumerate() {
            if self.node(node.child(wanted), item, &mut []).is_ok() {
                count += 1;
                if evaluates {
                    mark(evaluated, index);
                }
            }
        }
        count >= min && max.is_none_or(|max| count <= max)
    }

    fn names(&mut self, node: Node<'_>, object: &Object) -> bool {
        object.keys().all(|name| {
            self.budget.spend(1 + name.len() / 16)
                && self.node(node, &Tree::from(name.as_str()), &mut []).is_ok()
        })
    }

    /// The keywords whose subschemas must pass for the value itself.
    fn parts<'a>(
        &mut self,
        node: Node<'a>,
        keyword: &Keyword,
        value: &'a Tree,
        evaluated: &mut Evaluated,
    ) -> Verdict<'a> {
        let parts = match (keyword, value) {
            (Keyword::AllOf(parts), _) => parts,
            (Keyword::If { condition, then, otherwise }, _) => {
                let holds = self.node(node.child(*condition), value, evaluated).is_ok();
                std::slice::from_ref(if holds { then } else { otherwise })
            }
            (Keyword::DependentSchema(name, part), Tree::Object(object)) if self.has(object, name) => {
                std::slice::from_ref(part)
            }
            _ => &[],
        };
        if self.budget.spend(1 + parts.len()) {
            for &part in parts {
                self.node(node.child(part), value, evaluated)?;
            }
        }
        Ok(())
    }

    fn branches<'a>(
        &mut self,
        node: Node<'a>,
        keyword: &'a Keyword,
        branches: &[NodeId],
        value: &'a Tree,
        evaluated: &mut Evaluated,
    ) -> Verdict<'a> {
        let exclusive = matches!(keyword, Keyword::OneOf(_));
        let mut passed = 0;
        // If only one branch is for the value's type, its failure says the most.
        let mut near_misses = 0;
        let mut near_miss = None;
        for &branch in branches {
            if !self.budget.spend(1) || (passed > 0 && !exclusive && evaluated.is_empty()) {
                break;
            }
            match self.node(node.child(branch), value, evaluated) {
                Ok(()) => passed += 1,
                Err(Failure { keyword: Keyword::Type(_), path, .. }) if path.is_empty() => {}
                Err(failure) => {
                    near_misses += 1;
                    near_miss = Some(failure);
                }
            }
        }
        if passed == 1 || (passed > 1 && !exclusive) {
            return Ok(());
        }
        let telling = near_miss.filter(|_| passed == 0 && near_misses == 1);
        Err(telling.unwrap_or(Failure { keyword, value, path: Vec::new() }))
    }
}

fn mark(evaluated: &mut Evaluated, index: usize) {
    if let Some(part) = evaluated.get_mut(index) {
        *part = true;
    }
}

fn part_count(value: &Tree) -> usize {
    match value {
        Tree::Array(items) => items.len(),
        Tree::Object(object) => object.len(),
        _ => 0,
    }
}
