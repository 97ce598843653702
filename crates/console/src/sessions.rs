//! Who is logged in. Sessions are in memory only, since each holds a password or a token.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anabranch_client::Client;
use parking_lot::Mutex;
use uuid::Uuid;

const IDLE_TIME: Duration = Duration::from_secs(3600);
const MAX_SESSIONS: usize = 4096;
/// So that one user cannot push everybody else out.
const MAX_SESSIONS_PER_USER: usize = 16;

/// Whoever a request is from, and the client that acts as them.
#[derive(Clone, Debug)]
pub(crate) struct Visitor {
    /// Absent if the cluster does not authenticate.
    pub(crate) user: Option<Arc<str>>,
    pub(crate) client: Client,
    /// Pages show it, so it is no secret.
    pub(crate) login: Uuid,
    /// Stands for the password that the user had at the login.
    pub(crate) credential_id: Vec<u8>,
}

struct Session {
    visitor: Visitor,
    ends: Instant,
    used: Instant,
}

impl Session {
    fn is_live(&self, now: Instant) -> bool {
        now < self.ends && now - self.used < IDLE_TIME
    }
}

/// By token.
#[derive(Default)]
pub(crate) struct Sessions(Mutex<HashMap<String, Session>>);

impl std::fmt::Debug for Sessions {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Sessions").finish_non_exhaustive()
    }
}

impl Sessions {
    /// Returns the new session's token.
    pub(crate) fn open(&self, visitor: Visitor, now: Instant, lifetime: Duration) -> String {
        let mut sessions = self.0.lock();
        sessions.retain(|_, session| session.is_live(now));
        let is_own = |session: &Session| session.visitor.user == visitor.user;
        let has_too_many = sessions.values().filter(|one| is_own(one)).count() >= MAX_SESSIONS_PER_USER;
        if has_too_many || sessions.len() >= MAX_SESSIONS {
            let candidates = sessions.iter().filter(|(_, one)| !has_too_many || is_own(one));
            let oldest = candidates.min_by_key(|(_, one)| one.used).map(|(token, _)| token.clone());
            sessions.remove(&oldest.unwrap_or_default());
        }
        // Each has 122 bits from the system's generator.
        let token = format!("{}{}", Uuid::new_v4().simple(), Uuid::new_v4().simple());
        sessions.insert(token.clone(), Session { visitor, ends: now + lifetime, used: now });
        token
    }

    pub(crate) fn find(&self, token: &str, now: Instant) -> Option<Visitor> {
        let mut sessions = self.0.lock();
        sessions.retain(|_, session| session.is_live(now));
        let session = sessions.get_mut(token)?;
        session.used = now;
        Some(session.visitor.clone())
    }

    pub(crate) fn close(&self, token: &str) {
        self.0.lock().remove(token);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIFETIME: Duration = Duration::from_secs(12 * 3600);

    fn visitor(user: &str) -> Visitor {
        let client = Client::builder("localhost:1").build_unconnected().unwrap();
        Visitor {
            user: Some(user.into()),
            client: client.with_credentials(user, "secret"),
            login: Uuid::new_v4(),
            credential_id: Vec::new(),
        }
    }

    #[test]
    fn a_session_ends_when_it_is_idle_and_when_it_is_old() {
        let sessions = Sessions::default();
        let start = Instant::now();
        let [busy, idle] = ["ann", "bob"].map(|user| sessions.open(visitor(user), start, LIFETIME));
        for half_hours in 1..24 {
            assert!(sessions.find(&busy, start + IDLE_TIME / 2 * half_hours).is_some());
            assert_eq!(sessions.0.lock().contains_key(&idle), half_hours < 2);
        }
        assert!(sessions.find(&busy, start + LIFETIME).is_none());
    }

    #[test]
    fn a_user_with_too_many_sessions_loses_only_their_own() {
        let sessions = Sessions::default();
        let start = Instant::now();
        let at = |step: usize| start + Duration::from_secs(step as u64);
        let bob = sessions.open(visitor("bob"), start, LIFETIME);
        let ann = Vec::from_iter(
            (1..=MAX_SESSIONS_PER_USER + 1).map(|n| sessions.open(visitor("ann"), at(n), LIFETIME)),
        );
        let found = [&bob, &ann[0], &ann[1]].map(|token| sessions.find(token, at(100)).is_some());
        assert_eq!(found, [true, false, true]);
    }

    #[test]
    fn debug_shows_no_token_and_no_password() {
        let sessions = Sessions::default();
        let token = sessions.open(visitor("ann"), Instant::now(), LIFETIME);
        let shown = format!("{sessions:?} {:?}", visitor("ann"));
        assert!(!shown.contains(&token) && !shown.contains("Basic"), "{shown}");
    }
}
