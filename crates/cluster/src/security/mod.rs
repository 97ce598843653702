//! Users, ACLs and quotas as the image holds them, and what follows from them for a caller.

mod acls;
mod authorizer;
mod quotas;
pub mod scram;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use anabranch_api::internal::change::Change as Kind;
use anabranch_api::internal::{OidcSettings, UserInfo};
pub use anabranch_api::v1::AclOperation as Operation;
use anabranch_api::{Error, ErrorCode, Result};
use imbl::OrdMap;

pub use self::acls::{Acls, check_acl, check_filter, filter_matches};
pub use self::authorizer::Resource;
pub use self::quotas::{Direction, QuotaKey, Quotas, edit_quota};

/// The user whom no ACL binds.
pub const ADMIN: &str = "admin";
pub const USER_PREFIX: &str = "User:";
pub const GROUP_PREFIX: &str = "Group:";
/// What Kafka's ACLs call the cluster.
pub const CLUSTER_NAME: &str = "kafka-cluster";
const MAX_USER_BYTES: usize = 255;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Security {
    pub users: OrdMap<String, Arc<UserInfo>>,
    pub acls: Acls,
    pub quotas: Quotas,
    /// Absent if tokens are refused.
    pub oidc: Option<Arc<OidcSettings>>,
}

impl Security {
    pub(crate) fn put_user(&mut self, user: &UserInfo) {
        if user.verifiers.is_empty() {
            self.users.remove(&user.name);
        } else {
            self.users.insert(user.name.clone(), Arc::new(user.clone()));
        }
    }

    pub(crate) fn put_oidc(&mut self, settings: &OidcSettings) {
        self.oidc = (!settings.issuer.is_empty()).then(|| Arc::new(settings.clone()));
    }

    /// The changes that build it from nothing.
    pub fn snapshot(&self) -> impl Iterator<Item = Kind> + '_ {
        (self.users.values().map(|user| Kind::User(UserInfo::clone(user))))
            .chain(self.acls.iter().cloned().map(Kind::AclAdded))
            .chain(self.quotas.iter().map(Kind::Quota))
            .chain(self.oidc.iter().map(|settings| Kind::Oidc(OidcSettings::clone(settings))))
    }
}

/// A colon would end the name in gRPC's `authorization` header, and `*` stands for everybody in an ACL.
pub fn check_user(name: &str) -> Result<()> {
    let fault = if name.is_empty() || name.len() > MAX_USER_BYTES {
        format!("a user's name has from 1 to {MAX_USER_BYTES} bytes, and this has {}", name.len())
    } else if name.chars().any(|c| c == ':' || c.is_control()) {
        "a user's name may hold no colon and no control character".to_owned()
    } else if name == "*" || name == "ANONYMOUS" {
        format!("a user may not be called {name:?}")
    } else {
        return Ok(());
    };
    Err(invalid(fault))
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorCode::InvalidRequest, message)
}
