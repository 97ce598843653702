//! What is wrong with a value. Its path is gathered as the error returns, so a good value pays nothing for it.

use crate::InvalidValue;
use crate::limits::MAX_VALUE_DEPTH;
use crate::tree::shorten;

/// Boxed, to keep a `Result` in registers.
#[derive(Debug)]
pub(super) struct Fault(Box<Details>);

#[derive(Debug)]
struct Details {
    /// The innermost step is first.
    steps: Vec<String>,
    message: String,
}

impl Fault {
    #[cold]
    pub(super) fn new(message: impl Into<String>) -> Self {
        Self(Box::new(Details { steps: Vec::new(), message: message.into() }))
    }

    pub(super) fn too_deep() -> Self {
        Self::new(format!("the value nests more than {MAX_VALUE_DEPTH} deep"))
    }

    pub(super) fn in_field(self, name: &str) -> Self {
        self.step(format!(".{}", shorten(name).escape_debug()))
    }

    pub(super) fn in_item(self, index: usize) -> Self {
        self.step(format!("[{index}]"))
    }

    pub(super) fn in_entry(self, key: &str) -> Self {
        self.step(format!("[{:?}]", shorten(key)))
    }

    pub(super) fn within(self, top: &str) -> InvalidValue {
        let path: String = self.0.steps.into_iter().rev().collect();
        InvalidValue(format!("{top}{path}: {}", self.0.message))
    }

    fn step(mut self, step: String) -> Self {
        self.0.steps.push(step);
        self
    }
}
