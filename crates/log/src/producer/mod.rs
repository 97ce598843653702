//! Producer state: what a log knows about idempotent and transactional producers (KIP-98).
//!
//! These types do no I/O. They change by applying stored batches, so followers and recovery reach the same state.

pub(crate) mod aborted;
pub(crate) mod batches;
pub(crate) mod state;
pub(crate) mod transactions;
pub(crate) mod validator;
