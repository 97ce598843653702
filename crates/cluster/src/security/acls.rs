//! The ACLs, indexed so that a decision looks only at those that apply to its principal and resource.

use std::net::IpAddr;
use std::sync::Arc;

use anabranch_api::Result;
use anabranch_api::v1::{Acl, AclFilter, AclOperation, PatternType, Permission, ResourceType};
use imbl::OrdMap;

use super::{CLUSTER_NAME, GROUP_PREFIX, USER_PREFIX, invalid};
use crate::Caller;
use crate::names::{AUDIT_TOPIC, SCHEMAS_TOPIC};

const WILDCARD: &str = "*";
const EVERYBODY: &str = "User:*";
/// A certificate's subject is a principal too, and may be long.
const MAX_NAME_BYTES: usize = 1024;

#[derive(Clone, Debug, PartialEq)]
struct Rule {
    acl: Acl,
    /// Absent for every host.
    host: Option<IpAddr>,
}

type ByName = OrdMap<String, Arc<Vec<Rule>>>;
/// By resource type and pattern type.
type ByType = OrdMap<(i32, i32), ByName>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Acls {
    by_principal: OrdMap<String, ByType>,
    count: usize,
}

impl Acls {
    pub fn count(&self) -> usize {
        self.count
    }

    pub fn iter(&self) -> impl Iterator<Item = &Acl> {
        let by_name = self.by_principal.values().flat_map(OrdMap::values);
        by_name.flat_map(OrdMap::values).flat_map(|rules| rules.iter().map(|rule| &rule.acl))
    }

    pub fn contains(&self, acl: &Acl) -> bool {
        let by_name = self.by_principal.get(&acl.principal).and_then(|by_type| by_type.get(&types_of(acl)));
        let rules = by_name.and_then(|by_name| by_name.get(&acl.resource_name));
        rules.is_some_and(|rules| rules.iter().any(|rule| rule.acl == *acl))
    }

    pub(crate) fn add(&mut self, acl: &Acl) {
        if !self.contains(acl) {
            let host = acl.host.parse().ok().map(|host: IpAddr| host.to_canonical());
            self.edit(acl, |rules| rules.push(Rule { acl: acl.clone(), host }));
            self.count += 1;
        }
    }

    pub(crate) fn remove(&mut self, acl: &Acl) {
        if self.contains(acl) {
            self.edit(acl, |rules| rules.retain(|rule| rule.acl != *acl));
            self.count -= 1;
        }
    }

    fn edit(&mut self, acl: &Acl, edit: impl FnOnce(&mut Vec<Rule>)) {
        let by_type = self.by_principal.entry(acl.principal.clone()).or_default();
        let by_name = by_type.entry(types_of(acl)).or_default();
        let rules = by_name.entry(acl.resource_name.clone()).or_default();
        edit(Arc::make_mut(rules));
        if rules.is_empty() {
            by_name.remove(&acl.resource_name);
        }
        if by_name.is_empty() {
            by_type.remove(&types_of(acl));
        }
        if by_type.is_empty() {
            self.by_principal.remove(&acl.principal);
        }
    }

    /// Those of the caller itself, of its groups and of everybody.
    fn indexes<'a>(
        &'a self,
        caller: &'a Caller,
        kind: ResourceType,
        pattern: PatternType,
    ) -> impl Iterator<Item = &'a ByName> {
        let principals =
            [&*caller.principal, EVERYBODY].into_iter().chain(caller.groups.iter().map(String::as_str));
        principals.filter_map(move |principal| {
            self.by_principal.get(principal)?.get(&(kind.into(), pattern.into()))
        })
    }

    /// What the ACLs say, if any applies.
    pub(super) fn verdict(
        &self,
        caller: &Caller,
        operation: AclOperation,
        (kind, name): (ResourceType, &str),
    ) -> Option<Permission> {
        let literal = self.indexes(caller, kind, PatternType::Literal);
        let literal = literal.flat_map(|by_name| by_name.get(name).into_iter().chain(by_name.get(WILDCARD)));
        let prefixed =
            self.indexes(caller, kind, PatternType::Prefixed).flat_map(|by_name| prefixes_of(by_name, name));
        // An ACL for all topics must not open the audit trail or every subject, nor let anybody change them.
        let must_be_named = kind == ResourceType::Topic && (name == AUDIT_TOPIC || name == SCHEMAS_TOPIC);
        let mut verdict = None;
        for rule in literal.chain(prefixed).flat_map(|rules| rules.iter()) {
            if rule.host.is_none_or(|only| only == caller.address) && covers(&rule.acl, operation) {
                if rule.acl.permission() != Permission::Allow {
                    return Some(Permission::Deny);
                }
                if !must_be_named || rule.acl.resource_name == name {
                    verdict = Some(Permission::Allow);
                }
            }
        }
        verdict
    }

    /// The names and prefixes that some ACL for this caller gives.
    pub(super) fn names<'a>(
        &'a self,
        caller: &'a Caller,
        kind: ResourceType,
    ) -> impl Iterator<Item = &'a str> {
        let literal = self.indexes(caller, kind, PatternType::Literal);
        let both = literal.chain(self.indexes(caller, kind, PatternType::Prefixed));
        both.flat_map(OrdMap::keys).map(String::as_str)
    }
}

fn types_of(acl: &Acl) -> (i32, i32) {
    (acl.resource_type, acl.pattern_type)
}

/// The entries whose keys begin `name`. Each step skips all the keys that cannot.
fn prefixes_of<'a>(by_name: &'a ByName, mut name: &'a str) -> impl Iterator<Item = &'a Arc<Vec<Rule>>> {
    std::iter::from_fn(move || {
        while !name.is_empty() {
            let (key, rules) = by_name.get_prev(name)?;
            let shared = key.bytes().zip(name.bytes()).take_while(|(a, b)| a == b).count();
            if shared == key.len() {
                name = &name[..name.floor_char_boundary(shared.saturating_sub(1))];
                return Some(rules);
            }
            name = &name[..name.floor_char_boundary(shared)];
        }
        None
    })
}

fn covers(acl: &Acl, asked: AclOperation) -> bool {
    use AclOperation::*;
    let implies = matches!(
        (acl.operation(), asked),
        (Read | Write | Delete | Alter, Describe) | (AlterConfigs, DescribeConfigs)
    );
    acl.operation() == asked || acl.operation() == All || implies && acl.permission() == Permission::Allow
}

/// Refuses an ACL that could never apply, since whoever wrote it would think that it did.
pub fn check_acl(acl: &Acl) -> Result<()> {
    let Acl { resource_name: name, principal, host, .. } = acl;
    let is_plain =
        |text: &str| (1..=MAX_NAME_BYTES).contains(&text.len()) && !text.chars().any(char::is_control);
    let fault = if acl.resource_type() == ResourceType::Unspecified {
        "an ACL is for a topic, a group, a transactional id or the cluster".to_owned()
    } else if !matches!(acl.pattern_type(), PatternType::Literal | PatternType::Prefixed) {
        "an ACL's pattern type is literal or prefixed".to_owned()
    } else if acl.operation() == AclOperation::Unspecified {
        "an ACL needs an operation, from All to IdempotentWrite".to_owned()
    } else if acl.permission() == Permission::Unspecified {
        "an ACL must allow or deny".to_owned()
    } else if !is_plain(name) {
        format!("a resource's name has from 1 to {MAX_NAME_BYTES} bytes, and no control character")
    } else if acl.resource_type() == ResourceType::Cluster && name != CLUSTER_NAME {
        format!("the cluster's name in an ACL is {CLUSTER_NAME:?}, not {name:?}")
    } else if !principal
        .strip_prefix(USER_PREFIX)
        .or(principal.strip_prefix(GROUP_PREFIX))
        .is_some_and(is_plain)
    {
        format!("a principal has the form User:NAME or Group:NAME, and {principal:?} does not")
    } else if principal.strip_prefix(GROUP_PREFIX) == Some(WILDCARD) {
        format!("a group has no wildcard; {EVERYBODY} stands for everybody")
    } else if host != WILDCARD && host.parse::<IpAddr>().is_err() {
        format!("an ACL's host is an IP address or \"*\", not {host:?}")
    } else {
        return Ok(());
    };
    Err(invalid(fault))
}

/// Refuses a value that this build does not know, which would otherwise read as "any".
pub fn check_filter(filter: &AclFilter) -> Result<()> {
    let is_known = ResourceType::try_from(filter.resource_type).is_ok()
        && PatternType::try_from(filter.pattern_type).is_ok()
        && AclOperation::try_from(filter.operation).is_ok()
        && Permission::try_from(filter.permission).is_ok();
    if is_known {
        Ok(())
    } else {
        Err(invalid("the filter has a type, operation or permission that is unknown"))
    }
}

pub fn filter_matches(filter: &AclFilter, acl: &Acl) -> bool {
    let number = |wanted: i32, found: i32| wanted == 0 || wanted == found;
    let text = |wanted: &Option<String>, found: &str| wanted.as_deref().is_none_or(|wanted| wanted == found);
    let resource = match (filter.pattern_type(), &filter.resource_name, acl.pattern_type()) {
        (PatternType::Match, None, _) => true,
        (PatternType::Match, Some(name), PatternType::Prefixed) => name.starts_with(&acl.resource_name),
        (PatternType::Match, Some(name), _) => *name == acl.resource_name || acl.resource_name == WILDCARD,
        (_, name, _) => number(filter.pattern_type, acl.pattern_type) && text(name, &acl.resource_name),
    };
    resource
        && number(filter.resource_type, acl.resource_type)
        && number(filter.operation, acl.operation)
        && number(filter.permission, acl.permission)
        && text(&filter.principal, &acl.principal)
        && text(&filter.host, &acl.host)
}
