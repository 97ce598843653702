//! Proves one goal: splits the writer's choices into cases, and follows the reader's combinations of subschemas.

use super::facts::{Choice, Facts};
use super::goals::Goals;
use super::parts::Parts;
use super::reason::Reason;
use super::same::Sameness;
use super::scalars;
use crate::json::budget::Budget;
use crate::json::graph::{Keyword, Node, Types};
use crate::json::validate::Validator;
use crate::limits::{MAX_INCOMPATIBILITIES, MAX_SCHEMA_DEPTH};

/// Enough for the longest chain of the reader's combinations within the longest of the writer's.
const MAX_NESTING: usize = 3 * MAX_SCHEMA_DEPTH;
/// What it is charged to put a reason into words.
const REASON_STEPS: usize = 8;

/// Its answers mean nothing once the budget has ended.
pub(super) struct Prover<'p, 'a> {
    goals: &'p mut Goals<'a>,
    sameness: &'p mut Sameness<'a>,
    budget: &'a Budget,
    nesting: usize,
}

impl<'p, 'a> Prover<'p, 'a> {
    pub(super) fn new(goals: &'p mut Goals<'a>, sameness: &'p mut Sameness<'a>, budget: &'a Budget) -> Self {
        Self { goals, sameness, budget, nesting: 0 }
    }

    /// Why a value with these facts may not fit `reader`.
    pub(super) fn node(&mut self, facts: &Facts<'a>, reader: Node<'a>) -> Vec<Reason> {
        let mut reasons = Vec::new();
        if !self.budget.spend(1 + facts.nodes.len()) || self.is_unchanged(facts, reader) {
            return reasons;
        }
        let mut facts = facts;
        let narrowed;
        let mut keywords = reader.keywords();
        // Once the type is refused, the other keywords speak only of the types that both allow.
        if let [keyword @ Keyword::Type(types), rest @ ..] = keywords {
            reasons = self.keyword(facts, reader, keyword);
            narrowed = facts.only(*types);
            facts = &narrowed;
            keywords = rest;
        }
        for keyword in keywords {
            reasons.extend(self.keyword(facts, reader, keyword));
        }
        reasons.truncate(MAX_INCOMPATIBILITIES);
        reasons
    }

    fn is_unchanged(&mut self, facts: &Facts<'a>, reader: Node<'a>) -> bool {
        facts.nodes.iter().any(|&writer| self.sameness.nodes(writer, reader))
    }

    fn keyword(&mut self, facts: &Facts<'a>, reader: Node<'a>, keyword: &'a Keyword) -> Vec<Reason> {
        if self.nesting == MAX_NESTING {
            self.budget.exhaust();
        }
        if self.budget.is_exhausted()
            || !self.budget.spend(keyword.size())
            || !facts.types.overlaps(keyword.applies_to())
            || facts.keywords().any(|known| self.sameness.keywords(known, (reader, keyword)))
        {
            return Vec::new();
        }
        self.nesting += 1;
        let reasons = match keyword {
            Keyword::AllOf(parts) => {
                parts.iter().flat_map(|&part| self.node(facts, reader.child(part))).collect()
            }
            _ => self.directly_or_by_cases(facts, reader, keyword),
        };
        self.nesting -= 1;
        self.budget.spend(REASON_STEPS * reasons.len());
        reasons
    }

    fn directly_or_by_cases(
        &mut self,
        facts: &Facts<'a>,
        reader: Node<'a>,
        keyword: &'a Keyword,
    ) -> Vec<Reason> {
        if let Some(candidates) = facts.candidates() {
            let passes = |value| Validator::passes(reader, keyword, value, self.budget) == Some(true);
            let refused = candidates.iter().find(|value| !passes(value) && facts.allows(value));
            return Vec::from_iter(refused.map(|value| scalars::refuse_value(facts, keyword, value)));
        }
        let direct = self.directly(facts, reader, keyword);
        if direct.is_empty() {
            return direct;
        }
        let mut by_cases = None;
        for &choice in &facts.choices {
            let mut cases = (0..choice.branches.len()).map(|index| facts.case(choice, index));
            let refused = cases.find_map(|case| {
                let unchanged = keyword.is_unevaluated() && self.is_unchanged(&case, reader);
                Some(self.keyword(&case, reader, keyword)).filter(|reasons| !unchanged && !reasons.is_empty())
            });
            match refused {
                None => return Vec::new(),
                Some(reasons) => by_cases.get_or_insert(reasons),
            };
        }
        if facts.only(keyword.applies_to()).is_contradictory() {
            Vec::new()
        } else {
            by_cases.unwrap_or(direct)
        }
    }

    fn directly(&mut self, facts: &Facts<'a>, reader: Node<'a>, keyword: &'a Keyword) -> Vec<Reason> {
        match keyword {
            Keyword::AnyOf(branches) | Keyword::OneOf(branches) => {
                let exclusive = matches!(keyword, Keyword::OneOf(_));
                self.choice(facts, Choice { owner: reader, branches, exclusive })
            }
            Keyword::Not(inner) if self.never_fits(facts, reader.child(*inner)) => Vec::new(),
            &Keyword::If { condition, then, otherwise } => {
                let [condition, then, otherwise] = [condition, then, otherwise].map(|id| reader.child(id));
                self.conditional(facts, condition, then, otherwise)
            }
            Keyword::DependentSchema(name, dependent) => {
                self.dependent(facts, name, reader.child(*dependent))
            }
            Keyword::UnevaluatedItems(rest) | Keyword::UnevaluatedProperties(rest)
                if reader.child(*rest).is_any() =>
            {
                Vec::new()
            }
            _ => Parts { goals: self.goals, budget: self.budget, facts, reader }.compare(keyword),
        }
    }

    /// Each type that the writer allows may go to a branch of its own.
    fn choice(&mut self, facts: &Facts<'a>, choice: Choice<'a>) -> Vec<Reason> {
        // The caller tries the writer's cases if this fails. To try them for each branch as well would multiply.
        let facts = facts.without_choices();
        for one_type in facts.types.each() {
            let reasons = self.branch_for(&facts.only(one_type), choice);
            if !reasons.is_empty() {
                return reasons;
            }
        }
        Vec::new()
    }

    fn branch_for(&mut self, facts: &Facts<'a>, choice: Choice<'a>) -> Vec<Reason> {
        if !self.budget.spend(choice.branches.len()) {
            return Vec::new();
        }
        let nothing = Facts::new(self.budget);
        let of_the_type = choice.nodes().filter(|&branch| nothing.and([branch]).types.overlaps(facts.types));
        let mut branches: Vec<Node<'a>> = of_the_type.collect();
        if branches.len() > 1 {
            let excluded = facts.excluded();
            branches.retain(|&branch| !self.is_ruled_out(facts, &excluded, branch));
        }
        let mut refusal = None;
        let mut taker = branches.iter().position(|&branch| self.is_unchanged(facts, branch));
        for (index, &branch) in branches.iter().enumerate() {
            if taker.is_some() {
                break;
            }
            let reasons = self.node(facts, branch);
            if reasons.is_empty() {
                taker = Some(index);
            } else if refusal.as_ref().is_none_or(|fewest: &Vec<_>| reasons.len() < fewest.len()) {
                refusal = Some(reasons);
            }
        }
        let Some(taker) = taker else {
            let description = format!("No branch of the reader takes the writer's {}.", facts.types);
            return refusal.unwrap_or_else(|| vec![Reason::new("SUM_TYPE_NARROWED", description)]);
        };
        branches.swap_remove(taker);
        if choice.exclusive && !branches.into_iter().all(|other| self.never_fits(facts, other)) {
            let description = format!(
                "The writer's {} may match two branches of the reader's `oneOf`. Use `anyOf`, or give each branch a \
                 required property with a `const` of its own.",
                facts.types
            );
            return vec![Reason::new("ONE_OF_BRANCHES_OVERLAP", description)];
        }
        Vec::new()
    }

    /// Whether no value with these facts fits `node`.
    fn never_fits(&mut self, facts: &Facts<'a>, node: Node<'a>) -> bool {
        let excluded = facts.excluded();
        self.is_ruled_out(facts, &excluded, node)
            || excluded.into_iter().any(|excluded| self.goals.rely_on(vec![node], excluded).is_ok())
    }

    /// The part of [`Self::never_fits`] that relies on no goal.
    fn is_ruled_out(&mut self, facts: &Facts<'a>, excluded: &[Node<'a>], node: Node<'a>) -> bool {
        facts.and([node]).is_contradictory()
            || !self.budget.spend(excluded.len())
            || excluded.iter().any(|&excluded| self.sameness.nodes(excluded, node))
    }

    /// The writer's `then` and `else` are known where it has the same condition.
    fn conditional(
        &mut self,
        facts: &Facts<'a>,
        condition: Node<'a>,
        then: Node<'a>,
        otherwise: Node<'a>,
    ) -> Vec<Reason> {
        let mut if_true = vec![condition];
        let mut if_false = Vec::new();
        for (owner, keyword) in facts.keywords() {
            if let &Keyword::If { condition: known, then, otherwise } = keyword
                && self.sameness.nodes(owner.child(known), condition)
            {
                if_true.push(owner.child(then));
                if_false.push(owner.child(otherwise));
            }
        }
        let mut reasons = self.node(&facts.and(if_true), then);
        if !reasons.is_empty() && self.never_fits(facts, condition) {
            reasons.clear();
        }
        let of_otherwise = self.node(&facts.and(if_false), otherwise);
        if !of_otherwise.is_empty() && !self.node(facts, condition).is_empty() {
            reasons.extend(of_otherwise);
        }
        reasons
    }

    fn dependent(&mut self, facts: &Facts<'a>, name: &str, reader: Node<'a>) -> Vec<Reason> {
        if facts.of_property(name).iter().any(|node| node.is_never()) {
            return Vec::new();
        }
        let known = |(owner, keyword): (Node<'a>, &Keyword)| match keyword {
            Keyword::DependentSchema(with, dependent) if with == name => Some(owner.child(*dependent)),
            _ => None,
        };
        self.node(&facts.and(facts.keywords().filter_map(known)).only(Types::OBJECT), reader)
    }
}
