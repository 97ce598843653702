//! Why a call on a transaction failed, and what the application must do about it.

use std::fmt;

use crate::{Error, ErrorCode};

/// What to do after a [`TransactionError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Remedy {
    /// Make the same call again. After [`abort`](crate::Transaction::abort), the next
    /// [`begin`](crate::TransactionalProducer::begin) is that call.
    Retry,
    /// The transaction will never commit. Abort or drop it if you still hold it, rewind any consumer that fed it, and
    /// do its work again in another.
    Abort,
    /// The commit may or may not have happened. Do not repeat its work before
    /// [`resolve`](crate::TransactionalProducer::resolve) has said which.
    Resolve,
    /// The producer is of no more use, as when another has taken its transactional id.
    Stop,
}

/// A failure in a transaction, with its [`Remedy`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TransactionError {
    pub(super) remedy: Remedy,
    pub(super) outcome_unknown: bool,
    pub(super) cause: Error,
}

impl TransactionError {
    pub(super) fn new(remedy: Remedy, cause: Error) -> Self {
        Self { remedy, outcome_unknown: remedy == Remedy::Resolve, cause }
    }

    /// What to do now.
    pub fn remedy(&self) -> Remedy {
        self.remedy
    }

    /// Whether the transaction may have committed. It is so with [`Remedy::Resolve`], and with [`Remedy::Stop`] if the
    /// producer was fenced before it could find out. The group's offsets then show which it was.
    pub fn is_outcome_unknown(&self) -> bool {
        self.outcome_unknown
    }

    /// What went wrong.
    pub fn cause(&self) -> &Error {
        &self.cause
    }
}

/// For a failure from outside the producer, such as a consumer's, that keeps a transaction from committing.
impl From<Error> for TransactionError {
    fn from(cause: Error) -> Self {
        let is_final = matches!(
            cause.code(),
            ErrorCode::ProducerFenced
                | ErrorCode::UnknownTransactionalId
                | ErrorCode::TransactionalIdNotAuthorized
                | ErrorCode::Unauthenticated
                | ErrorCode::Closed
        );
        Self::new(if is_final { Remedy::Stop } else { Remedy::Abort }, cause)
    }
}

impl fmt::Display for TransactionError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lead = match self.remedy {
            _ if self.outcome_unknown => "the commit's outcome is unknown: ",
            Remedy::Abort => "the transaction cannot commit: ",
            Remedy::Stop => "the producer must stop: ",
            Remedy::Retry | Remedy::Resolve => "",
        };
        write!(f, "{lead}{}", self.cause)
    }
}

impl std::error::Error for TransactionError {}
