//! Follows the source's ACLs on a mirror's topics and groups, and on transactional ids.

use std::collections::HashSet;

use anabranch_api::Result;
use anabranch_api::internal::FollowAcls;
use anabranch_api::internal::mirror_edit::Edit;
use anabranch_api::v1::{Acl, PatternType, Permission, ResourceType};
use anabranch_cluster::Image;
use anabranch_cluster::image::Mirror;
use anabranch_cluster::security::check_acl;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::DescribeAclsRequest;

use crate::Link;
use crate::source::{Source, check, failed};

/// In a filter.
const ANY: i8 = 1;

/// All that the source has. Our enums have Kafka's numbers.
pub(crate) async fn list(source: &Source) -> Result<Vec<Acl>> {
    let request = DescribeAclsRequest::default()
        .with_resource_type_filter(ANY)
        .with_resource_name_filter(None)
        .with_pattern_type_filter(ANY)
        .with_principal_filter(None)
        .with_host_filter(None)
        .with_operation(ANY)
        .with_permission_type(ANY);
    let response = source.call_any(&request).await?;
    if response.error_code == ResponseError::SecurityDisabled.code() {
        return Err(failed("the source has no authorizer, and so no ACLs to copy"));
    }
    check(response.error_code, "Describe", "the cluster")?;
    let acls = response.resources.iter().flat_map(|resource| {
        resource.acls.iter().map(|acl| Acl {
            resource_type: resource.resource_type.into(),
            resource_name: resource.resource_name.to_string(),
            pattern_type: resource.pattern_type.into(),
            principal: acl.principal.to_string(),
            host: acl.host.to_string(),
            operation: acl.operation.into(),
            permission: acl.permission_type.into(),
        })
    });
    Ok(acls.collect())
}

/// No ACL on the cluster is copied: who runs this one is decided here.
fn is_copied(acl: &Acl, image: &Image, mirror: &Mirror) -> bool {
    let name = acl.resource_name.as_str();
    let is_prefix = acl.pattern_type() == PatternType::Prefixed;
    let groups = mirror.settings().groups();
    let is_ours = |topic: &str| {
        image
            .topic(topic)
            .and_then(|topic| topic.mirror.as_ref())
            .is_some_and(|link| link.mirror == mirror.name())
    };
    match acl.resource_type() {
        ResourceType::Topic if is_prefix => {
            let from_prefix = image.topic_ids.range::<_, String>(acl.resource_name.clone()..);
            from_prefix.take_while(|(topic, _)| topic.starts_with(name)).any(|(topic, _)| is_ours(topic))
        }
        ResourceType::Topic => name == "*" || is_ours(name),
        ResourceType::Group if name == "*" => !groups.is_empty(),
        // A denial that is left out would grant something.
        ResourceType::Group if is_prefix && acl.permission() == Permission::Deny => !groups.is_empty(),
        ResourceType::Group if is_prefix => {
            mirror.takes_group(name) || groups.split('|').any(|pattern| pattern.starts_with(name))
        }
        ResourceType::Group => mirror.takes_group(name),
        ResourceType::TransactionalId => true,
        ResourceType::Cluster | ResourceType::Unspecified => false,
    }
}

impl Link {
    /// Returns a note on each ACL that cannot be copied.
    pub(crate) async fn follow_acls(&self) -> Result<Vec<String>> {
        let (_, mirror) = self.current()?;
        if !mirror.settings().acls() || mirror.info.promoted {
            return Ok(Vec::new());
        }
        let mut acls = list(&self.source).await?;
        let (image, mirror) = self.current()?;
        let mut notes = Vec::new();
        acls.retain(|acl| is_copied(acl, &image, &mirror));
        acls.retain(|acl| {
            let Err(error) = check_acl(acl) else { return true };
            notes.push(format!(
                "an ACL for {:?} on {:?} is left out: {error}",
                acl.principal, acl.resource_name
            ));
            false
        });
        let wanted: HashSet<_> = acls.iter().collect();
        let is_up_to_date = acls.iter().all(|acl| image.security.acls.contains(acl))
            && mirror.info.acls.iter().all(|acl| wanted.contains(acl));
        if !is_up_to_date {
            self.edit(Edit::Acls(FollowAcls { acls })).await?;
        }
        Ok(notes)
    }
}
