use std::cell::Cell;

/// A bound on work. It counts steps and not time, so every broker gives the same answer.
pub(super) struct Budget(Cell<Option<usize>>);

impl Budget {
    pub(super) fn new(steps: usize) -> Self {
        Self(Cell::new(Some(steps)))
    }

    /// Returns whether the work may go on. Once it has said no, it always does.
    pub(super) fn spend(&self, steps: usize) -> bool {
        self.0.update(|left| left?.checked_sub(steps));
        !self.is_exhausted()
    }

    pub(super) fn exhaust(&self) {
        self.0.set(None);
    }

    pub(super) fn is_exhausted(&self) -> bool {
        self.0.get().is_none()
    }
}
