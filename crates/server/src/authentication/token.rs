//! What the claims of a JWT (RFC 7519) say, once its signature has passed.

use std::sync::Arc;
use std::time::Duration;

use anabranch_api::internal::OidcSettings;
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::security::GROUP_PREFIX;
use serde_json::Value;
use tokio::time::Instant;

/// The longest name that an ACL takes.
const MAX_NAME_BYTES: usize = 1024;
/// Longer lifetimes are cut to this, so that adding one to the present never overflows.
const MAX_LIFETIME_MS: i64 = 10 * 365 * 24 * 3600 * 1000;

/// A token that is from the cluster's provider and for the cluster. It may not be valid at this time.
#[derive(Debug)]
pub(super) struct Token {
    pub(super) user: String,
    pub(super) groups: Arc<[String]>,
    not_before_ms: i64,
    expires_ms: i64,
    clock_skew_ms: i64,
}

/// When what a token has opened must end.
#[derive(Clone, Copy, Debug)]
pub struct Expiry {
    /// The token's own, with the allowance for clock skew.
    pub deadline: Instant,
    /// How long the client is told that it has. It leaves the allowance out, unless nothing else is left.
    pub lifetime: Duration,
}

impl Token {
    pub(super) fn from_claims(claims: &Value, settings: &OidcSettings) -> Result<Self> {
        if claims["iss"].as_str() != Some(&settings.issuer) {
            return Err(refused(format!(
                "the token's issuer is {}, not {:?}",
                claims["iss"], settings.issuer
            )));
        }
        if !strings(&claims["aud"])
            .unwrap_or_default()
            .iter()
            .any(|one| settings.audiences.iter().any(|own| own == one))
        {
            let expected = settings.audiences.join(" or ");
            return Err(refused(format!(
                "the token's audience is {}, and must include {expected}",
                claims["aud"]
            )));
        }
        let time = |name: &str| {
            let millis = claims[name].as_f64().map(|seconds| (seconds * 1000.0) as i64);
            millis.ok_or_else(|| refused(format!("the token has no time as its claim {name:?}")))
        };
        let not_before_ms = if claims["nbf"].is_null() { i64::MIN } else { time("nbf")? };

        let OidcSettings { principal_claim, groups_claim, .. } = settings;
        let user = claim(claims, principal_claim).as_str().filter(|user| can_be_named(user) && *user != "*");
        let user = user.ok_or_else(|| {
            refused(format!("the token has no user's name as its claim {principal_claim:?}"))
        })?;
        // To pass over such a claim would let its holder round the ACLs that deny a group.
        let groups = strings(claim(claims, groups_claim))
            .ok_or_else(|| refused(format!("the token's claim {groups_claim:?} is not a list of names")))?;
        let groups = groups.into_iter().filter(|name| can_be_named(name));
        let mut groups: Vec<_> = groups.map(|name| format!("{GROUP_PREFIX}{name}")).collect();
        groups.sort();
        groups.dedup();
        Ok(Self {
            user: user.to_owned(),
            groups: groups.into(),
            not_before_ms,
            expires_ms: time("exp")?,
            clock_skew_ms: i64::from(settings.clock_skew_seconds) * 1000,
        })
    }

    /// Fails unless it is valid at `now_ms`.
    pub(super) fn expiry(&self, now_ms: i64) -> Result<Expiry> {
        let early_ms = self.not_before_ms.saturating_sub(now_ms);
        if early_ms > self.clock_skew_ms {
            return Err(refused(format!("the token is not valid for another {} seconds", early_ms / 1000)));
        }
        let left_ms = self.expires_ms.saturating_sub(now_ms).min(MAX_LIFETIME_MS);
        let allowed_ms = left_ms + self.clock_skew_ms;
        if allowed_ms <= 0 {
            return Err(expired());
        }
        Ok(Expiry {
            deadline: Instant::now() + Duration::from_millis(allowed_ms as u64),
            lifetime: Duration::from_millis(if left_ms > 0 { left_ms } else { allowed_ms } as u64),
        })
    }
}

/// The claim of this name or, if there is none, the nested one that its dots lead to.
fn claim<'a>(claims: &'a Value, name: &str) -> &'a Value {
    claims.get(name).unwrap_or_else(|| name.split('.').fold(claims, |outer, step| &outer[step]))
}

/// A claim that is absent, one string, or an array of them.
fn strings(claim: &Value) -> Option<Vec<&str>> {
    match claim {
        Value::Null => Some(Vec::new()),
        Value::String(one) => Some(vec![one]),
        Value::Array(all) => all.iter().map(Value::as_str).collect(),
        _ => None,
    }
}

fn can_be_named(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.chars().any(char::is_control)
}

pub fn expired() -> Error {
    Error::new(ErrorCode::TokenExpired, "the token has expired")
}

pub(super) fn refused(why: impl Into<String>) -> Error {
    Error::new(ErrorCode::Unauthenticated, why)
}
