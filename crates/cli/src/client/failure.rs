//! Why a command stopped early.

use std::fmt::Display;

pub(crate) type Result<T, E = Failure> = std::result::Result<T, E>;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Failure {
    /// Whoever read our output has seen enough, as `head` does. That is no error.
    OutputClosed,
    Error(String),
}

impl From<anabranch_client::Error> for Failure {
    fn from(error: anabranch_client::Error) -> Self {
        Self::Error(error.to_string())
    }
}

impl From<Failure> for anabranch_client::Error {
    /// For a server, which reads files as the client commands do.
    fn from(failure: Failure) -> Self {
        let message = match failure {
            Failure::Error(message) => message,
            Failure::OutputClosed => "the terminal was closed".to_owned(),
        };
        Self::new(anabranch_client::ErrorCode::InvalidRequest, message)
    }
}

pub(super) fn fail<T>(message: impl Into<String>) -> Result<T> {
    Err(Failure::Error(message.into()))
}

pub(super) trait Context<T> {
    /// Fails with `context: cause`.
    fn context(self, context: impl Display) -> Result<T>;
}

impl<T, E: Display> Context<T> for Result<T, E> {
    fn context(self, context: impl Display) -> Result<T> {
        self.or_else(|error| fail(format!("{context}: {error}")))
    }
}

/// The failures of a command that works on several things, and goes on past one that fails.
#[derive(Debug, Default)]
pub(super) struct Failures(Vec<String>);

impl Failures {
    pub(super) fn add(&mut self, failure: impl Display) {
        self.0.push(failure.to_string());
    }

    pub(super) fn finish(self) -> Result<()> {
        const SHOWN: usize = 5;
        match self.0.len() {
            0 => Ok(()),
            1..=SHOWN => fail(self.0.join("; ")),
            count => fail(format!("{}; and {} more", self.0[..SHOWN].join("; "), count - SHOWN)),
        }
    }
}

#[cfg(test)]
pub(super) fn message_of<T: std::fmt::Debug>(outcome: Result<T>) -> String {
    match outcome {
        Err(Failure::Error(message)) => message,
        other => panic!("expected an error, got {other:?}"),
    }
}
