//! Checks passwords against the image's users, for both protocols.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anabranch_api::internal::Verifier;
use anabranch_api::v1::ScramMechanism;
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::security::scram;
use anabranch_cluster::{Caller, Image, Proof};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::Link;

/// Kafka's `connection.failed.authentication.delay.ms`.
const FAILURE_DELAY: Duration = Duration::from_millis(100);
const MAX_REMEMBERED: usize = 100_000;

pub struct Authenticator {
    image: Box<dyn Fn() -> Arc<Image> + Send + Sync>,
    /// The fingerprint of the password that last passed for each user. gRPC sends it with every call.
    passed: Mutex<HashMap<String, Vec<u8>>>,
    /// Guesses must not take every core.
    hashing: Arc<Semaphore>,
    pub(super) failures: AtomicU64,
}

impl std::fmt::Debug for Authenticator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Authenticator").finish_non_exhaustive()
    }
}

impl Authenticator {
    pub fn new(image: impl Fn() -> Arc<Image> + Send + Sync + 'static) -> Self {
        let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(4));
        Self {
            image: Box::new(image),
            passed: Mutex::default(),
            hashing: Arc::new(Semaphore::new(threads)),
            failures: AtomicU64::new(0),
        }
    }

    /// The user's verifier for a mechanism, or the one that was set last, and what passing it proves. A stranger gets a decoy.
    pub fn verifier(&self, user: &str, mechanism: Option<ScramMechanism>) -> (Verifier, Proof) {
        let image = (self.image)();
        let found = image.security.users.get(user).and_then(|user| {
            let verifier =
                user.verifiers.iter().find(|one| mechanism.is_none_or(|wanted| one.mechanism() == wanted))?;
            Some((verifier.clone(), Proof::Password { created_version: user.created_version }))
        });
        found.unwrap_or_else(|| {
            (scram::decoy(mechanism.unwrap_or(ScramMechanism::Sha256), user), Proof::Missing)
        })
    }

    /// The caller as `user`, if that is the user's password.
    pub async fn log_in(&self, link: &Link, caller: Caller, user: &str, password: &[u8]) -> Result<Caller> {
        let (verifier, proof) = self.verifier(user, None);
        let fingerprint = scram::fingerprint(&verifier, password);
        let has_passed = || self.passed.lock().get(user) == Some(&fingerprint);
        if !has_passed() {
            let _alone = link.guessing.lock().await;
            let turn = self.hashing.clone().acquire_owned().await;
            let password = password.to_vec();
            let check = move || (scram::is_password(&verifier, &password), turn).0;
            if !has_passed() && !tokio::task::spawn_blocking(check).await.unwrap_or(false) {
                return Err(self.refuse(&caller, user).await);
            }
            let mut passed = self.passed.lock();
            if passed.len() >= MAX_REMEMBERED {
                passed.clear();
            }
            passed.insert(user.to_owned(), fingerprint);
        }
        Ok(caller.proved(user, proof))
    }

    /// Fails if the user of a connection has been deleted since it logged in.
    pub(crate) fn check_still_exists(&self, user: &Caller) -> Result<()> {
        (self.image)().check_caller(user)
    }

    /// Logs a failure and makes the client wait. Only the log tells an unknown user from a wrong password.
    pub async fn refuse(&self, caller: &Caller, user: &str) -> Error {
        let address = caller.address;
        self.failures.fetch_add(1, Ordering::Relaxed);
        // A name that is nobody's may be a password in the wrong field.
        if (self.image)().security.users.contains_key(user) {
            tracing::warn!(%address, "authentication failed: wrong password or mechanism for the user {user:?}");
        } else {
            tracing::warn!(%address, "authentication failed: no such user");
        }
        tokio::time::sleep(FAILURE_DELAY).await;
        Error::new(ErrorCode::Unauthenticated, "authentication failed: wrong user name or password")
    }
}
