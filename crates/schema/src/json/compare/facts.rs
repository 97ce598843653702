//! What is known of a value: the subschemas that it fits, and some that it does not.

use indexmap::IndexSet;

use crate::json::budget::Budget;
use crate::json::graph::{Bound, Keyword, Measure, Node, NodeId, Properties, Side, Types};
use crate::json::validate::Validator;
use crate::tree::Tree;

/// How far into branches and required properties it looks for a contradiction.
const CONTRADICTION_DEPTH: usize = 4;

static NULL_AND_BOOLEANS: [Tree; 3] = [Tree::Null, Tree::Bool(false), Tree::Bool(true)];

#[derive(Clone)]
pub(super) struct Facts<'a> {
    budget: &'a Budget,
    pub(super) types: Types,
    pub(super) nodes: IndexSet<Node<'a>>,
    /// Those of `nodes`, each with the subschema that has it.
    keywords: Vec<(Node<'a>, &'a Keyword)>,
    /// Not yet split into their cases.
    pub(super) choices: Vec<Choice<'a>>,
    /// Each `oneOf` that has been split, with the branch that the value fits.
    chosen: Vec<(Choice<'a>, usize)>,
}

/// An `anyOf` or a `oneOf`.
#[derive(Clone, Copy)]
pub(super) struct Choice<'a> {
    pub(super) owner: Node<'a>,
    pub(super) branches: &'a [NodeId],
    pub(super) exclusive: bool,
}

impl<'a> Choice<'a> {
    pub(super) fn nodes(self) -> impl Iterator<Item = Node<'a>> {
        self.branches.iter().map(move |&branch| self.owner.child(branch))
    }
}

impl<'a> Facts<'a> {
    pub(super) fn new(budget: &'a Budget) -> Self {
        let nodes = IndexSet::new();
        Self {
            budget,
            types: Types::ALL,
            nodes,
            keywords: Vec::new(),
            choices: Vec::new(),
            chosen: Vec::new(),
        }
    }

    /// These facts, for a value that also fits each of `nodes`.
    pub(super) fn and(&self, nodes: impl IntoIterator<Item = Node<'a>>) -> Self {
        self.only(Types::ALL).add(nodes)
    }

    /// These facts, for a value of one of `types`.
    pub(super) fn only(&self, types: Types) -> Self {
        if !self.budget.spend(1 + self.nodes.len() + self.keywords.len()) {
            return Self { types: Types::NONE, ..Self::new(self.budget) };
        }
        Self { types: self.types & types, ..self.clone() }
    }

    pub(super) fn without_choices(&self) -> Self {
        Self { choices: Vec::new(), ..self.only(Types::ALL) }
    }

    /// One case of a choice. Only choices within that branch are left to split: to take the cases of
    /// independent choices in every combination would take exponential time.
    pub(super) fn case(&self, choice: Choice<'a>, index: usize) -> Self {
        let mut case = self.without_choices().add([choice.owner.child(choice.branches[index])]);
        if choice.exclusive {
            case.chosen.push((choice, index));
        }
        case
    }

    fn add(mut self, nodes: impl IntoIterator<Item = Node<'a>>) -> Self {
        let mut next = self.nodes.len();
        self.nodes.extend(nodes);
        while let Some(&owner) = self.nodes.get_index(next) {
            for keyword in owner.keywords() {
                let parts = if let Keyword::AllOf(parts) = keyword { &parts[..] } else { &[] };
                if !self.budget.spend(1 + parts.len()) {
                    return self;
                }
                self.nodes.extend(parts.iter().map(|&part| owner.child(part)));
                self.keywords.push((owner, keyword));
                match keyword {
                    Keyword::Type(types) => self.types = self.types & *types,
                    Keyword::Enum(values) => self.types = self.types & values.types,
                    Keyword::AnyOf(branches) => {
                        self.choices.push(Choice { owner, branches, exclusive: false })
                    }
                    Keyword::OneOf(branches) => {
                        self.choices.push(Choice { owner, branches, exclusive: true })
                    }
                    _ => {}
                }
            }
            next += 1;
        }
        self
    }

    /// Every search of the facts goes through here, and is charged. It finds nothing once the budget has ended.
    pub(super) fn keywords(&self) -> impl Iterator<Item = (Node<'a>, &'a Keyword)> {
        self.keywords.iter().copied().take_while(|_| self.budget.spend(1))
    }

    /// Subschemas that the value does not fit.
    pub(super) fn excluded(&self) -> Vec<Node<'a>> {
        let negated = self.keywords().filter_map(|(owner, keyword)| match keyword {
            Keyword::Not(inner) => Some(owner.child(*inner)),
            _ => None,
        });
        let not_chosen = self.chosen.iter().flat_map(|&(choice, chosen)| {
            choice.nodes().enumerate().filter(move |&(index, _)| index != chosen).map(|(_, node)| node)
        });
        negated.chain(not_chosen).take_while(|_| self.budget.spend(1)).collect()
    }

    /// A list that the value is among, if there is one. [`Self::allows`] may rule some of them out.
    pub(super) fn candidates(&self) -> Option<&'a [Tree]> {
        let lists = self.keywords().filter_map(|(_, keyword)| match keyword {
            Keyword::Enum(values) => Some(&values.all[..]),
            _ => None,
        });
        let few = self.types.is_within(Types::NULL | Types::BOOLEAN).then_some(&NULL_AND_BOOLEANS[..]);
        lists.chain(few).min_by_key(|list| list.len())
    }

    /// Says yes where it cannot tell.
    pub(super) fn allows(&self, value: &Tree) -> bool {
        let refuses = |&node| matches!(Validator::validate(node, value, self.budget), Ok(Err(_)));
        !self.budget.spend(self.nodes.len())
            || (self.types.overlaps(Types::of(value)) && !self.nodes.iter().any(refuses))
    }

    pub(super) fn bounds(&self, side: Side) -> impl Iterator<Item = &'a Bound> {
        self.keywords().filter_map(move |(_, keyword)| match keyword {
            Keyword::Bound(bound) if bound.side == side && self.budget.spend(keyword.size()) => Some(bound),
            _ => None,
        })
    }

    /// The tightest limit that is stated, or that follows from what is required or is closed.
    pub(super) fn count_limit(&self, measure: Measure, side: Side) -> Option<usize> {
        let closes =
            |owner: Node<'a>, rest: &Option<NodeId>| rest.is_some_and(|rest| owner.child(rest).is_never());
        let limits = self.keywords().filter_map(|(owner, keyword)| match (keyword, measure, side) {
            (&Keyword::Count(of, end, limit), ..) if (of, end) == (measure, side) => Some(limit),
            (Keyword::Required(names), Measure::Properties, Side::Min) => Some(names.len()),
            (Keyword::Items { prefix, rest }, Measure::Items, Side::Max) if closes(owner, rest) => {
                Some(prefix.len())
            }
            (Keyword::Properties(properties), Measure::Properties, Side::Max)
                if properties.patterns.is_empty() && closes(owner, &properties.additional) =>
            {
                Some(properties.named.len())
            }
            _ => None,
        });
        if side == Side::Min { limits.max() } else { limits.min() }
    }

    pub(super) fn requires(&self, name: &str) -> bool {
        self.keywords()
            .any(|(_, keyword)| matches!(keyword, Keyword::Required(names) if names.contains(name)))
    }

    pub(super) fn properties(&self) -> impl Iterator<Item = (Node<'a>, &'a Properties)> {
        self.keywords().filter_map(|(owner, keyword)| match keyword {
            Keyword::Properties(properties) => Some((owner, &**properties)),
            _ => None,
        })
    }

    /// Subschemas that the property is sure to fit, if the value has it.
    pub(super) fn of_property(&self, name: &str) -> Vec<Node<'a>> {
        let of_each = |(owner, properties)| for_name(owner, properties, name, Doubt::LeaveOut, self.budget);
        self.properties().flat_map(of_each).collect()
    }

    /// Whether no value can have all these facts. Says no where it cannot tell.
    pub(super) fn is_contradictory(&self) -> bool {
        self.contradicts_within(CONTRADICTION_DEPTH)
    }

    fn contradicts_within(&self, depth: usize) -> bool {
        if let Some(candidates) = self.candidates() {
            return !candidates.iter().any(|value| self.allows(value));
        }
        if self.types.each().all(|one| self.rules_out(one, depth)) {
            return true;
        }
        let has_no_case = |&choice: &Choice<'a>| {
            self.budget.spend(1)
                && (0..choice.branches.len())
                    .all(|index| self.case(choice, index).contradicts_within(depth - 1))
        };
        depth > 0 && self.choices.iter().any(has_no_case)
    }

    fn rules_out(&self, one_type: Types, depth: usize) -> bool {
        if one_type.is_within(Types::NUMBER) {
            let apart = |min: &Bound, max: &Bound| !min.allows(&max.limit) || !max.allows(&min.limit);
            return self.bounds(Side::Min).any(|min| self.bounds(Side::Max).any(|max| apart(min, max)));
        }
        let Some(measure) = Measure::ALL.into_iter().find(|measure| measure.of() == one_type) else {
            return false;
        };
        let min = self.count_limit(measure, Side::Min).unwrap_or(0);
        if self.count_limit(measure, Side::Max).is_some_and(|max| max < min) {
            return true;
        }
        let is_impossible =
            |name: &String| Self::new(self.budget).add(self.of_property(name)).contradicts_within(depth - 1);
        let requires_the_impossible = |(_, keyword): (_, &Keyword)| match keyword {
            Keyword::Required(names) => names.iter().take_while(|_| self.budget.spend(1)).any(is_impossible),
            _ => false,
        };
        one_type == Types::OBJECT && depth > 0 && self.keywords().any(requires_the_impossible)
    }
}

/// What to do with a subschema that may or may not apply, because a pattern cannot be checked.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Doubt {
    Include,
    LeaveOut,
}

/// The subschemas that one keyword applies to the property with this name.
pub(super) fn for_name<'a>(
    owner: Node<'a>,
    properties: &Properties,
    name: &str,
    doubt: Doubt,
    budget: &Budget,
) -> Vec<Node<'a>> {
    budget.spend(name.len() / 64);
    let mut nodes = Vec::from_iter(properties.named.get(name).copied());
    let mut is_additional = nodes.is_empty();
    for (pattern, node) in
        properties.patterns.iter().take_while(|(pattern, _)| budget.spend(pattern.cost(name)))
    {
        let matches = pattern.matches(name);
        if matches.unwrap_or(doubt == Doubt::Include) {
            nodes.push(*node);
        }
        is_additional &= !matches.unwrap_or(doubt == Doubt::LeaveOut);
    }
    nodes.extend(properties.additional.filter(|_| is_additional));
    nodes.into_iter().map(|node| owner.child(node)).filter(|node| !node.is_any()).collect()
}
