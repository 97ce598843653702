//! Users, ACLs and quotas: read from this broker's image, changed by the metadata service.

use std::collections::HashSet;

use anabranch_api::internal::alter_request::Request as Alteration;
use anabranch_api::internal::{AclEdit, QuotaEdit, UserEdit};
use anabranch_api::v1::{self, Acl, AclFilter};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::security::{self, ADMIN, Operation, Resource, scram};
use anabranch_cluster::{Caller, Proof};

use super::{Gateway, invalid};

const MAX_CHECKED_TOPICS: usize = 10_000;

/// Each filter is tried on every ACL.
const MAX_FILTERS: usize = 1000;

/// The first administrator's password, if the operator gave one.
#[derive(Clone)]
pub struct AdminPassword {
    pub password: Option<String>,
    /// Whether it replaces the one that the cluster has.
    pub replaces: bool,
}

impl std::fmt::Debug for AdminPassword {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("AdminPassword").finish_non_exhaustive()
    }
}

impl Gateway {
    /// Creates the administrator unless the cluster has one.
    pub async fn establish_admin(&self, given: AdminPassword) -> Result<()> {
        if !given.replaces && self.broker.image().security.users.contains_key(ADMIN) {
            return Ok(());
        }
        let password = given.password.ok_or_else(|| {
            invalid(format!(
                "--auth needs a password for the user {ADMIN:?}; set ANABRANCH_ADMIN_PASSWORD, or give --admin-password-file"
            ))
        })?;
        let principal = format!("Broker:{}", self.broker_id()).into();
        let broker = Caller { principal, ..Caller::anonymous(std::net::Ipv4Addr::LOCALHOST.into(), b"") };
        let edit = UserEdit {
            name: ADMIN.to_owned(),
            exists: (!given.replaces).then_some(false),
            ..UserEdit::default()
        };
        loop {
            match self.set_password(&broker, edit.clone(), password.clone()).await {
                Err(error) if error.is_retriable() => {
                    tracing::warn!("still trying to create {ADMIN:?}: {error}")
                }
                // Another broker was first.
                Err(error) if error.code() == ErrorCode::UserExists => {
                    return self
                        .broker
                        .image_where(|image| image.security.users.contains_key(ADMIN))
                        .await
                        .map(drop);
                }
                outcome => return outcome.map_err(|error| error.context(format_args!("the user {ADMIN:?}"))),
            }
        }
    }

    pub(crate) fn describe_caller(&self, caller: &Caller) -> v1::DescribeCallerResponse {
        let image = self.broker.image();
        let gave_password = matches!(caller.proof, Proof::Password { .. });
        let user = image.security.users.get(caller.user()).filter(|_| gave_password);
        // Each password that is set gets a new salt, which SCRAM tells anybody who asks.
        let credential_id = user.and_then(|user| {
            Some([&user.created_version.to_be_bytes()[..], &user.verifiers.first()?.salt].concat())
        });
        v1::DescribeCallerResponse {
            principal: caller.principal.to_string(),
            authenticated: !caller.is_unchecked(),
            credential_id: credential_id.unwrap_or_default().into(),
            groups: caller.groups.to_vec(),
        }
    }

    pub(crate) fn check_rights(
        &self,
        caller: &Caller,
        request: &v1::CheckRightsRequest,
    ) -> Result<Vec<bool>> {
        let operation = request.operation();
        if matches!(operation, Operation::Unspecified | Operation::All) {
            return Err(super::invalid("say which one operation to check"));
        }
        if request.topics.len() > MAX_CHECKED_TOPICS {
            return Err(super::invalid(format!("at most {MAX_CHECKED_TOPICS} topics are checked at a time")));
        }
        let mut resources = Vec::from_iter(request.topics.iter().map(|topic| Resource::Topic(topic)));
        resources.extend(request.topics.is_empty().then_some(Resource::Cluster));
        let image = self.image();
        let allowed =
            Vec::from_iter(resources.iter().map(|resource| image.allows(caller, operation, *resource)));
        if request.needs_one && !allowed.contains(&true) {
            self.authorize_in(&image, caller, operation, resources[0])?;
        }
        Ok(allowed)
    }

    pub fn list_users(&self, caller: &Caller) -> Result<Vec<v1::User>> {
        self.authorize(caller, Operation::Describe, Resource::Cluster)?;
        let image = self.broker.image();
        let users = image.security.users.values().map(|user| {
            let credentials = user.verifiers.iter().map(|verifier| v1::Credential {
                mechanism: verifier.mechanism,
                iterations: verifier.iterations as i32,
            });
            let mut credentials: Vec<_> = credentials.collect();
            credentials.sort_by_key(|credential| credential.mechanism);
            v1::User { name: user.name.clone(), credentials }
        });
        Ok(users.collect())
    }

    /// Makes `edit` with verifiers of `password` in place of any others.
    pub(crate) async fn set_password(&self, caller: &Caller, edit: UserEdit, password: String) -> Result<()> {
        self.authorize(caller, Operation::Alter, Resource::Cluster)?;
        let set = tokio::task::spawn_blocking(move || scram::verifiers_of(&password)).await;
        let set = set.map_err(|error| Error::new(ErrorCode::Unavailable, error.to_string()))??;
        self.alter(caller, Alteration::EditUser(UserEdit { set, unset_others: true, ..edit })).await.map(drop)
    }

    pub fn list_acls(&self, caller: &Caller, filter: &AclFilter) -> Result<Vec<Acl>> {
        self.authorize(caller, Operation::Describe, Resource::Cluster)?;
        self.matching_acls(filter)
    }

    fn matching_acls(&self, filter: &AclFilter) -> Result<Vec<Acl>> {
        security::check_filter(filter)?;
        let image = self.broker.image();
        Ok(image.security.acls.iter().filter(|acl| security::filter_matches(filter, acl)).cloned().collect())
    }

    pub async fn create_acls(&self, caller: &Caller, add: Vec<Acl>) -> Result<()> {
        self.alter(caller, Alteration::EditAcls(AclEdit { add, ..AclEdit::default() })).await.map(drop)
    }

    /// What each filter deleted. An ACL is listed under the first that matches it.
    pub async fn delete_acls(&self, caller: &Caller, filters: &[AclFilter]) -> Result<Vec<Vec<Acl>>> {
        self.authorize(caller, Operation::Alter, Resource::Cluster)?;
        if filters.len() > MAX_FILTERS {
            return Err(invalid(format!("one request may have at most {MAX_FILTERS} filters")));
        }
        let mut seen = HashSet::new();
        let mut deleted = Vec::new();
        for filter in filters {
            deleted.push(Vec::from_iter(
                self.matching_acls(filter)?.into_iter().filter(|acl| seen.insert(acl.clone())),
            ));
            tokio::task::coop::consume_budget().await;
        }
        let edit = AclEdit { remove: deleted.concat(), ..AclEdit::default() };
        self.alter(caller, Alteration::EditAcls(edit)).await.map(|_| deleted)
    }

    pub fn list_quotas(&self, caller: &Caller) -> Result<Vec<v1::Quota>> {
        self.authorize(caller, Operation::DescribeConfigs, Resource::Cluster)?;
        Ok(self.broker.image().security.quotas.iter().collect())
    }

    pub async fn alter_quota(&self, caller: &Caller, change: v1::AlterQuotaRequest) -> Result<()> {
        let edit = QuotaEdit { change: Some(change), ..QuotaEdit::default() };
        self.alter(caller, Alteration::EditQuota(edit)).await.map(drop)
    }
}
