//! The calls that manage users, ACLs and quotas.

use anabranch_api::v1::security_service_client::SecurityServiceClient;
use anabranch_api::{Error, ErrorCode, Result, message, v1};
use anabranch_transport::sized;

use crate::routing::unique_id;
use crate::{
    Acl, AclOperation, CallerDescription, Client, PatternType, Permission, Quota, ResourceType, User,
};

/// Makes one call on any broker, with retries.
macro_rules! security {
    ($client:expr, $method:ident, $request:ident { $($fields:tt)* }) => {{
        let request = &message!(v1::$request { $($fields)* });
        let call = |channel| async move {
            sized!(SecurityServiceClient::new(channel)).$method($client.request(Clone::clone(request))).await
        };
        $client.call(call).await
    }};
}

/// An ACL to create. It is for the cluster until it is given another resource, and for every host until given one.
///
/// ```
/// use anabranch_client::{AclOperation, NewAcl};
///
/// let acl = NewAcl::allow("User:billing", AclOperation::Read).topic("invoices.").prefixed();
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct NewAcl(Acl);

impl NewAcl {
    /// Lets a principal, such as `User:billing`, `Group:finance` or `User:*`, do something.
    pub fn allow(principal: impl Into<String>, operation: AclOperation) -> Self {
        Self(message!(Acl {
            resource_type: ResourceType::Cluster.into(),
            resource_name: "kafka-cluster".to_owned(),
            pattern_type: PatternType::Literal.into(),
            principal: principal.into(),
            host: "*".to_owned(),
            operation: operation.into(),
            permission: Permission::Allow.into(),
        }))
    }

    /// Forbids it, whatever other ACLs allow.
    pub fn deny(principal: impl Into<String>, operation: AclOperation) -> Self {
        let mut acl = Self::allow(principal, operation);
        acl.0.set_permission(Permission::Deny);
        acl
    }

    /// On a topic, or with `*` on all.
    pub fn topic(self, name: impl Into<String>) -> Self {
        self.on(ResourceType::Topic, name.into())
    }

    /// On a group, or with `*` on all.
    pub fn group(self, name: impl Into<String>) -> Self {
        self.on(ResourceType::Group, name.into())
    }

    /// On a transactional id, or with `*` on all.
    pub fn transactional_id(self, id: impl Into<String>) -> Self {
        self.on(ResourceType::TransactionalId, id.into())
    }

    /// On every resource whose name begins with the one given.
    pub fn prefixed(mut self) -> Self {
        self.0.set_pattern_type(PatternType::Prefixed);
        self
    }

    /// Only for clients at this IP address.
    pub fn host(mut self, address: impl Into<String>) -> Self {
        self.0.host = address.into();
        self
    }

    fn on(mut self, kind: ResourceType, name: String) -> Self {
        self.0.resource_type = kind.into();
        self.0.resource_name = name;
        self
    }
}

impl From<NewAcl> for Acl {
    fn from(acl: NewAcl) -> Self {
        acl.0
    }
}

/// Which ACLs to list or delete. Each method narrows it.
#[derive(Clone, Debug)]
#[must_use]
pub struct AclSelection(v1::AclFilter);

impl AclSelection {
    /// Every ACL.
    pub fn all() -> Self {
        Self(v1::AclFilter::default())
    }

    /// This one alone.
    pub fn exactly(acl: impl Into<Acl>) -> Self {
        let acl = acl.into();
        Self(message!(v1::AclFilter {
            resource_type: acl.resource_type,
            resource_name: Some(acl.resource_name),
            pattern_type: acl.pattern_type,
            principal: Some(acl.principal),
            host: Some(acl.host),
            operation: acl.operation,
            permission: acl.permission,
        }))
    }

    /// Those that give this name. With [`PatternType::Match`], those that apply to the resource of this name.
    pub fn resource(mut self, kind: ResourceType, name: impl Into<String>, pattern: PatternType) -> Self {
        self.0.resource_type = kind.into();
        self.0.resource_name = Some(name.into());
        self.0.set_pattern_type(pattern);
        self
    }

    /// Those that name this principal.
    pub fn principal(mut self, principal: impl Into<String>) -> Self {
        self.0.principal = Some(principal.into());
        self
    }

    /// Those that name this host, which may be `*`.
    pub fn host(mut self, host: impl Into<String>) -> Self {
        self.0.host = Some(host.into());
        self
    }

    /// Those that name this operation.
    pub fn operation(mut self, operation: AclOperation) -> Self {
        self.0.set_operation(operation);
        self
    }

    /// Those that allow, or those that deny.
    pub fn permission(mut self, permission: Permission) -> Self {
        self.0.set_permission(permission);
        self
    }
}

/// A change to the quota of a user, a client id, or both. An empty name stands for the default.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct QuotaChange(v1::AlterQuotaRequest);

impl QuotaChange {
    /// A change that names nobody and changes nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// For this user.
    pub fn user(mut self, name: impl Into<String>) -> Self {
        self.0.entity.get_or_insert_default().user = Some(name.into());
        self
    }

    /// For clients with this id.
    pub fn client_id(mut self, id: impl Into<String>) -> Self {
        self.0.entity.get_or_insert_default().client_id = Some(id.into());
        self
    }

    /// Sets `producer_byte_rate` or `consumer_byte_rate`, in bytes a second on each broker.
    pub fn set(mut self, name: impl Into<String>, value: f64) -> Self {
        self.0.set.insert(name.into(), value);
        self
    }

    /// Lifts one of them.
    pub fn unset(mut self, name: impl Into<String>) -> Self {
        self.0.unset.push(name.into());
        self
    }
}

impl Client {
    /// Who the brokers take this client for.
    pub async fn describe_caller(&self) -> Result<CallerDescription> {
        security!(self, describe_caller, DescribeCallerRequest {})
    }

    /// Whether the caller may do this to each of up to 10,000 topics or, with none, to the cluster. With `needs_one`,
    /// it fails if all are refused, and the denial goes to the audit trail.
    pub async fn check_rights(
        &self,
        operation: AclOperation,
        topics: Vec<String>,
        needs_one: bool,
    ) -> Result<Vec<bool>> {
        security!(self, check_rights, CheckRightsRequest { operation: operation.into(), topics, needs_one })
            .map(|response| response.allowed)
    }

    /// Every user, in order of name.
    pub async fn list_users(&self) -> Result<Vec<User>> {
        Ok(security!(self, list_users, ListUsersRequest {})?.users)
    }

    /// Creates a user, who may do nothing until an ACL allows it.
    pub async fn create_user(&self, name: &str, password: &str) -> Result<()> {
        self.check_may_send_password()?;
        let name = name.to_owned();
        let password = password.to_owned();
        security!(self, create_user, CreateUserRequest { name, password, request_id: unique_id() }).map(drop)
    }

    /// Changes a user's password. Its open streams and Kafka connections go on.
    pub async fn set_password(&self, name: &str, password: &str) -> Result<()> {
        self.check_may_send_password()?;
        let name = name.to_owned();
        let password = password.to_owned();
        security!(self, set_password, SetPasswordRequest { name, password, request_id: unique_id() })
            .map(drop)
    }

    fn check_may_send_password(&self) -> Result<()> {
        if self.shared.settings.scram.is_none() {
            return Ok(());
        }
        let message = "the new password would cross the network in clear, which SCRAM was chosen to prevent; \
                       connect over TLS, or set it with kafka-configs.sh";
        Err(Error::new(ErrorCode::NotAllowed, message))
    }

    /// Says whether the cluster refuses brokers that run without `--auth`. It needs cluster version 2.
    pub async fn set_authentication_required(&self, required: bool) -> Result<()> {
        security!(self, set_authentication, SetAuthenticationRequest { required, request_id: unique_id() })
            .map(drop)
    }

    /// Deletes a user, which ends its streams and connections. Its ACLs and quotas stay.
    pub async fn delete_user(&self, name: &str) -> Result<()> {
        security!(self, delete_user, DeleteUserRequest { name: name.to_owned(), request_id: unique_id() })
            .map(drop)
    }

    /// The ACLs that are selected.
    pub async fn list_acls(&self, selection: AclSelection) -> Result<Vec<Acl>> {
        Ok(security!(self, list_acls, ListAclsRequest { filter: Some(selection.0) })?.acls)
    }

    /// Creates all of these or none. Every live broker enforces them by the time that it returns.
    pub async fn create_acls(&self, acls: impl IntoIterator<Item = NewAcl>) -> Result<()> {
        let acls = acls.into_iter().map(Acl::from).collect();
        security!(self, create_acls, CreateAclsRequest { acls }).map(drop)
    }

    /// Deletes the ACLs that are in any of the selections, and returns them.
    pub async fn delete_acls(&self, selections: impl IntoIterator<Item = AclSelection>) -> Result<Vec<Acl>> {
        let filters = selections.into_iter().map(|selection| selection.0).collect();
        Ok(security!(self, delete_acls, DeleteAclsRequest { filters })?.deleted)
    }

    /// Every quota.
    pub async fn list_quotas(&self) -> Result<Vec<Quota>> {
        Ok(security!(self, list_quotas, ListQuotasRequest {})?.quotas)
    }

    /// Changes one quota.
    pub async fn alter_quota(&self, change: QuotaChange) -> Result<()> {
        let QuotaChange(v1::AlterQuotaRequest { entity, set, unset, .. }) = change;
        security!(self, alter_quota, AlterQuotaRequest { entity, set, unset }).map(drop)
    }
}
