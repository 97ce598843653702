use super::goals::GoalId;

/// Why a proof failed. A proof that holds has none.
pub(super) struct Reason {
    /// What it adds to the path of the value, such as `.email`.
    pub(super) step: String,
    pub(super) cause: Cause,
}

pub(super) enum Cause {
    Rule(&'static str, String),
    /// The reasons are those of another goal.
    Goal(GoalId),
}

impl Reason {
    pub(super) fn new(rule: &'static str, description: impl Into<String>) -> Self {
        Self { step: String::new(), cause: Cause::Rule(rule, description.into()) }
    }

    pub(super) fn of_goal(goal: GoalId) -> Self {
        Self { step: String::new(), cause: Cause::Goal(goal) }
    }

    pub(super) fn at(self, step: impl Into<String>) -> Self {
        Self { step: step.into(), ..self }
    }
}
