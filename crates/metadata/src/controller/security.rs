//! Changes users, ACLs and quotas.

use anabranch_api::internal::change::Change as Kind;
use anabranch_api::internal::{AclEdit, QuotaEdit, UserEdit, UserInfo};
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::security::{self, ADMIN};

use super::Draft;

/// Of users, of ACLs and of quotas. Every node holds them all in memory, and one answer lists them all.
const MAX_OF_EACH: usize = 100_000;

pub(super) fn edit_user(draft: &mut Draft, edit: UserEdit) -> Result<()> {
    let UserEdit { name, exists, set, unset, unset_others, .. } = edit;
    security::check_user(&name)?;
    let present = draft.image().security.users.get(&name);
    let unknown = |message| Err(Error::new(ErrorCode::UnknownUser, message));
    match (exists, present) {
        (Some(true), None) => return unknown(format!("the user {name:?} does not exist")),
        (Some(false), Some(_)) => {
            return Err(Error::new(ErrorCode::UserExists, format!("the user {name:?} already exists")));
        }
        _ => {}
    }
    let mut verifiers = present.map(|user| user.verifiers.clone()).unwrap_or_default();
    if !unset.iter().all(|mechanism| verifiers.iter().any(|one| one.mechanism == *mechanism)) {
        return unknown(format!("the user {name:?} has no credential for that mechanism"));
    }
    let is_replaced =
        |mechanism| unset.contains(&mechanism) || set.iter().any(|new| new.mechanism == mechanism);
    verifiers.retain(|old| !unset_others && !is_replaced(old.mechanism));
    // PLAIN and gRPC check the first, which must be of the latest password.
    verifiers.splice(..0, set);
    if verifiers.is_empty() && name == ADMIN {
        let message = format!("the user {ADMIN:?} cannot be deleted; change its password instead");
        return Err(Error::new(ErrorCode::NotAllowed, message));
    }
    let created_version = present.map_or(draft.version(), |user| user.created_version);
    draft.push(Kind::User(UserInfo { name, created_version, verifiers }));
    check_count("users", draft.image().security.users.len())
}

pub(super) fn edit_acls(draft: &mut Draft, edit: AclEdit) -> Result<()> {
    edit.remove.into_iter().for_each(|acl| draft.push(Kind::AclRemoved(acl)));
    for acl in edit.add {
        security::check_acl(&acl)?;
        draft.push(Kind::AclAdded(acl));
    }
    check_count("ACLs", draft.image().security.acls.count())
}

pub(super) fn edit_quota(draft: &mut Draft, edit: QuotaEdit) -> Result<()> {
    let quota = security::edit_quota(&draft.image().security.quotas, edit.change.unwrap_or_default())?;
    draft.push(Kind::Quota(quota));
    check_count("quotas", draft.image().security.quotas.count())
}

fn check_count(what: &str, count: usize) -> Result<()> {
    if count > MAX_OF_EACH {
        let message = format!("a cluster may have at most {MAX_OF_EACH} {what}; delete some first");
        return Err(Error::new(ErrorCode::ChangeRefused, message));
    }
    Ok(())
}
