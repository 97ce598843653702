//! Checks passwords against the image's users, and tokens against its provider, for both protocols and for HTTP.

mod key_set;
mod signatures;
#[cfg(test)]
mod tests;
mod token;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anabranch_api::internal::Verifier;
use anabranch_api::v1::ScramMechanism;
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::security::scram;
use anabranch_cluster::{Caller, Image, Proof};
use base64::prelude::*;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use self::key_set::KeySet;
pub use self::token::{Expiry, expired};
use crate::audit::AuditTrail;

/// Kafka's `connection.failed.authentication.delay.ms`.
const FAILURE_DELAY: Duration = Duration::from_millis(100);
const MAX_REMEMBERED: usize = 100_000;

/// One for each connection. Its passwords are hashed one at a time, so that its guesses keep nobody else waiting.
pub type Guessing = tokio::sync::Mutex<()>;

/// A caller that has authenticated.
#[derive(Debug)]
pub struct Login {
    pub caller: Caller,
    /// That of its token.
    pub expiry: Option<Expiry>,
}

impl From<Caller> for Login {
    fn from(caller: Caller) -> Self {
        Self { caller, expiry: None }
    }
}

pub struct Authenticator {
    image: Box<dyn Fn() -> Arc<Image> + Send + Sync>,
    /// The fingerprint of the password that last passed for each user. gRPC sends it with every call.
    passed: Mutex<HashMap<String, Vec<u8>>>,
    /// Guesses must not take every core.
    hashing: Arc<Semaphore>,
    /// That of the provider that the image named last.
    key_set: Mutex<Option<Arc<KeySet>>>,
    failures: AtomicU64,
    pub(crate) audit_trail: Arc<AuditTrail>,
}

impl std::fmt::Debug for Authenticator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Authenticator").finish_non_exhaustive()
    }
}

impl Authenticator {
    pub fn new(image: impl Fn() -> Arc<Image> + Send + Sync + 'static, audit_trail: Arc<AuditTrail>) -> Self {
        let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(4));
        Self {
            image: Box::new(image),
            passed: Mutex::default(),
            hashing: Arc::new(Semaphore::new(threads)),
            key_set: Mutex::default(),
            failures: AtomicU64::new(0),
            audit_trail,
        }
    }

    /// How many logins it has refused.
    pub fn failures(&self) -> u64 {
        self.failures.load(Ordering::Relaxed)
    }

    /// The caller as whoever an `authorization` header proves it to be.
    pub async fn log_in_with_header(
        &self,
        guessing: &Guessing,
        caller: Caller,
        header: &[u8],
    ) -> Result<Login> {
        let (scheme, credential) =
            str::from_utf8(header).ok().and_then(|text| text.split_once(' ')).unwrap_or_default();
        if scheme.eq_ignore_ascii_case("Bearer") {
            return self.log_in_with_token(caller, credential.trim()).await;
        }
        let decoded =
            BASE64_STANDARD.decode(credential.trim()).ok().filter(|_| scheme.eq_ignore_ascii_case("Basic"));
        let decoded = decoded.and_then(|bytes| String::from_utf8(bytes).ok()).unwrap_or_default();
        let Some((user, password)) = decoded.split_once(':') else {
            let why = "the authorization header must be `Basic BASE64(NAME:PASSWORD)` or `Bearer TOKEN`";
            return Err(self.refuse_because(&caller, Error::new(ErrorCode::Unauthenticated, why)).await);
        };
        self.log_in(guessing, caller, user, password.as_bytes()).await.map(Login::from)
    }

    /// The caller as the token's holder. The error is `Unavailable` if only the provider could tell, and it is down.
    pub async fn log_in_with_token(&self, caller: Caller, token: &str) -> Result<Login> {
        let verified = match self.key_set() {
            Some(key_set) => key_set.verify(token).await,
            None => Err(token::refused(
                "this cluster has no OIDC provider; every broker needs the same --oidc-issuer",
            )),
        };
        let token = match verified {
            Ok(token) => token,
            Err(error) => return Err(self.refuse_because(&caller, error).await),
        };
        match token.expiry(crate::now_ms()) {
            Ok(expiry) => Ok(Login {
                caller: caller.with_token(&token.user, token.groups.clone()),
                expiry: Some(expiry),
            }),
            // Its signature shows whose it is.
            Err(error) => Err(self.refuse_because(&caller.proved(&token.user, Proof::Missing), error).await),
        }
    }

    pub fn takes_tokens(&self) -> bool {
        (self.image)().security.oidc.is_some()
    }

    fn key_set(&self) -> Option<Arc<KeySet>> {
        let settings = (self.image)().security.oidc.clone();
        let mut key_set = self.key_set.lock();
        if key_set.as_ref().map(|key_set| &key_set.settings) != settings.as_ref() {
            *key_set = settings.map(|settings| Arc::new(KeySet::new(settings)));
        }
        key_set.clone()
    }

    /// Runs for good. It fetches the provider's keys before they are needed, and drops those that are withdrawn.
    pub async fn keep_keys_fresh(self: Arc<Self>) -> Result<()> {
        loop {
            if let Some(key_set) = self.key_set() {
                key_set.refresh_if_due().await;
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    /// The image that it goes by.
    pub(crate) fn image(&self) -> Arc<Image> {
        (self.image)()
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
    pub async fn log_in(
        &self,
        guessing: &Guessing,
        caller: Caller,
        user: &str,
        password: &[u8],
    ) -> Result<Caller> {
        let (verifier, proof) = self.verifier(user, None);
        let fingerprint = scram::fingerprint(&verifier, password);
        let has_passed = || self.passed.lock().get(user) == Some(&fingerprint);
        if !has_passed() {
            let _alone = guessing.lock().await;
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
    pub fn check_still_exists(&self, user: &Caller) -> Result<()> {
        (self.image)().check_caller(user)
    }

    /// Records a failure and makes the client wait. Only the record tells an unknown user from a wrong password.
    pub async fn refuse(&self, caller: &Caller, user: &str) -> Error {
        // A name that is nobody's may be a password in the wrong field.
        if (self.image)().security.users.contains_key(user) {
            let claimed = caller.clone().proved(user, Proof::Missing);
            self.note_failure(&claimed, "wrong password or mechanism").await;
        } else {
            self.note_failure(caller, "no such user").await;
        }
        Error::new(ErrorCode::Unauthenticated, "authentication failed: wrong user name or password")
    }

    /// As [`refuse`](Self::refuse), for a cause that the client may know.
    pub async fn refuse_because(&self, caller: &Caller, cause: Error) -> Error {
        self.note_failure(caller, cause.message()).await;
        cause.context("authentication failed")
    }

    async fn note_failure(&self, caller: &Caller, cause: &str) {
        self.failures.fetch_add(1, Ordering::Relaxed);
        self.audit_trail.record_failed_login(caller, cause);
        tokio::time::sleep(FAILURE_DELAY).await;
    }
}
