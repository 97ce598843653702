//! The one place that decides what a caller may do. It reads only the image, so a decision is as fresh as the
//! metadata and costs a few lookups.

use std::fmt;

use anabranch_api::v1::{Permission, ResourceType};
use anabranch_api::{Error, ErrorCode, Result};

use super::{ADMIN, CLUSTER_NAME, Operation};
use crate::{Caller, Image, Proof};

/// What an operation is done to. It need not exist.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource<'a> {
    Topic(&'a str),
    Group(&'a str),
    TransactionalId(&'a str),
    Cluster,
}

impl<'a> Resource<'a> {
    fn key(self) -> (ResourceType, &'a str) {
        match self {
            Self::Topic(name) => (ResourceType::Topic, name),
            Self::Group(name) => (ResourceType::Group, name),
            Self::TransactionalId(name) => (ResourceType::TransactionalId, name),
            Self::Cluster => (ResourceType::Cluster, CLUSTER_NAME),
        }
    }

    fn refusal(self) -> ErrorCode {
        match self {
            Self::Topic(_) => ErrorCode::TopicNotAuthorized,
            Self::Group(_) => ErrorCode::GroupNotAuthorized,
            Self::TransactionalId(_) => ErrorCode::TransactionalIdNotAuthorized,
            Self::Cluster => ErrorCode::ClusterNotAuthorized,
        }
    }

    /// Those that Kafka has for it.
    fn operations(self) -> &'static [Operation] {
        use Operation::*;
        match self {
            Self::Topic(_) => &[Read, Write, Create, Delete, Alter, Describe, DescribeConfigs, AlterConfigs],
            Self::Group(_) => &[Read, Delete, Describe, DescribeConfigs, AlterConfigs],
            Self::TransactionalId(_) => &[Write, Describe],
            Self::Cluster => {
                &[Create, Alter, Describe, ClusterAction, DescribeConfigs, AlterConfigs, IdempotentWrite]
            }
        }
    }
}

impl fmt::Display for Resource<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Topic(name) => write!(f, "topic {name:?}"),
            Self::Group(name) => write!(f, "group {name:?}"),
            Self::TransactionalId(name) => write!(f, "transactional id {name:?}"),
            Self::Cluster => f.write_str("the cluster"),
        }
    }
}

impl Image {
    /// Fails if the caller has not authenticated, or its user has been deleted since.
    pub fn check_caller(&self, caller: &Caller) -> Result<()> {
        let message = match caller.proof {
            _ if self.knows(caller) => return Ok(()),
            Proof::Missing => "this broker serves only clients that have authenticated".to_owned(),
            _ => format!("the user {:?} has been deleted", caller.user()),
        };
        Err(Error::new(ErrorCode::Unauthenticated, message))
    }

    fn knows(&self, caller: &Caller) -> bool {
        match caller.proof {
            Proof::NotNeeded | Proof::Certificate | Proof::Token => true,
            Proof::Missing => false,
            Proof::Password { created_version } => self
                .security
                .users
                .get(caller.user())
                .is_some_and(|user| user.created_version == created_version),
        }
    }

    /// As [`allows`](Self::allows), with an error that names the missing right.
    pub fn authorize(&self, caller: &Caller, operation: Operation, resource: Resource<'_>) -> Result<()> {
        if self.allows(caller, operation, resource) {
            return Ok(());
        }
        self.check_caller(caller)?;
        let principal = &caller.principal;
        let lanes = if operation == Operation::Read && self.source_behind(resource).is_some() {
            ", which for a lane topic comes from Read on its source"
        } else {
            ""
        };
        let message = format!("{principal} lacks {operation:?} on {resource}{lanes}; see `anabranch acls`");
        Err(Error::new(resource.refusal(), message))
    }

    pub fn allows(&self, caller: &Caller, operation: Operation, resource: Resource<'_>) -> bool {
        if caller.is_unchecked() {
            return true;
        }
        if !self.knows(caller) {
            return false;
        }
        if is_admin(caller) {
            return true;
        }
        let verdict = |resource: Resource<'_>| self.security.acls.verdict(caller, operation, resource.key());
        let own = verdict(resource);
        let decisive = match (operation, self.source_behind(resource)) {
            _ if own == Some(Permission::Deny) => own,
            // A lane topic shows its source's records, so no ACL on its own name may open it.
            (Operation::Read, Some(source)) => verdict(source),
            (Operation::Describe, Some(source)) => own.or_else(|| verdict(source)),
            // Nobody can write to a lane topic, and the refusal names its source.
            (Operation::Write, Some(source)) if !self.allows(caller, Operation::Describe, source) => None,
            _ => own,
        };
        decisive == Some(Permission::Allow)
    }

    fn source_behind(&self, resource: Resource<'_>) -> Option<Resource<'_>> {
        let Resource::Topic(name) = resource else { return None };
        let topic = self.topic(name).filter(|topic| topic.view.is_some())?;
        Some(Resource::Topic(&self.source_of(topic).name))
    }

    /// Whether the caller may write to some topic, which is all that Kafka asks of an idempotent producer.
    pub fn allows_some_write(&self, caller: &Caller) -> bool {
        let mut names = self.security.acls.names(caller, ResourceType::Topic);
        self.allows(caller, Operation::IdempotentWrite, Resource::Cluster)
            || names.any(|name| self.allows(caller, Operation::Write, Resource::Topic(name)))
    }

    /// A bit for each operation that the caller may do, as Kafka's descriptions have them.
    pub fn allowed_operations(&self, caller: &Caller, resource: Resource<'_>) -> i32 {
        let allowed = resource.operations().iter().filter(|one| self.allows(caller, **one, resource));
        allowed.fold(0, |bits, operation| bits | 1 << *operation as i32)
    }
}

fn is_admin(caller: &Caller) -> bool {
    matches!(caller.proof, Proof::Password { .. }) && caller.user() == ADMIN
}
