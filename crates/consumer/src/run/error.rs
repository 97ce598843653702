//! What a handler returns when it fails.

use std::error::Error;
use std::fmt;

type Cause = Box<dyn Error + Send + Sync>;

/// How many of an error's sources are shown. A chain of them can be circular.
const MAX_SOURCES: usize = 16;

/// Why a handler failed. Any error or string converts to one that is retried, so `?` works in a handler.
///
/// ```
/// use anabranch_consumer::{HandlerError, Record};
///
/// async fn handle(record: Record) -> Result<(), HandlerError> {
///     let text = str::from_utf8(record.value().unwrap_or_default()).map_err(HandlerError::permanent)?;
///     if text.is_empty() {
///         return Err("the order has not been filled in yet".into());
///     }
///     Ok(())
/// }
/// ```
#[derive(Debug)]
pub struct HandlerError {
    cause: Cause,
    permanent: bool,
}

impl HandlerError {
    /// A failure that no retry can mend, such as a malformed record. It makes this attempt the last.
    pub fn permanent(cause: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self { cause: cause.into(), permanent: true }
    }

    /// Whether it was made by [`permanent`](Self::permanent).
    pub fn is_permanent(&self) -> bool {
        self.permanent
    }
}

impl<E: Into<Box<dyn Error + Send + Sync>>> From<E> for HandlerError {
    fn from(cause: E) -> Self {
        Self { cause: cause.into(), permanent: false }
    }
}

/// The cause and then its sources, with colons between.
impl fmt::Display for HandlerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.cause)?;
        let sources = std::iter::successors(self.cause.source(), |&error| error.source());
        sources.take(MAX_SOURCES).try_for_each(|source| write!(f, ": {source}"))
    }
}
