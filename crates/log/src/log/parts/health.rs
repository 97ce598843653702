//! Whether a log is online, and whether its owner has been told of a change.

use std::fmt;
use std::sync::{Arc, OnceLock};

use crate::LogId;
use crate::store::env::StoreEnv;
use crate::store::pending::PendingFlag;

#[derive(Debug, Default)]
pub(crate) struct Health {
    /// Set once: a log stays offline until the store is opened again.
    offline_reason: OnceLock<Arc<str>>,
    changed: PendingFlag,
}

impl Health {
    #[inline]
    pub(crate) fn offline_reason(&self) -> Option<Arc<str>> {
        self.offline_reason.get().cloned()
    }

    /// Returns the first reason that was given.
    pub(crate) fn take_offline(&self, reason: &dyn fmt::Display) -> Arc<str> {
        self.offline_reason.get_or_init(|| reason.to_string().into()).clone()
    }

    /// Puts the log among those that the store's owner is to look at.
    #[inline]
    pub(crate) fn notify_owner(&self, env: &StoreEnv, id: LogId) {
        env.changed_logs.insert(id, &self.changed);
    }
}
