//! ACLs. Our enums have Kafka's numbers, except that "any" is 0 and not 1.

use std::collections::BTreeMap;

use anabranch_api::v1::{Acl, AclFilter};
use anabranch_cluster::security::{self, Operation};
use kafka_protocol::messages::create_acls_response::AclCreationResult;
use kafka_protocol::messages::delete_acls_response::{DeleteAclsFilterResult, DeleteAclsMatchingAcl};
use kafka_protocol::messages::describe_acls_response::{AclDescription, DescribeAclsResource};
use kafka_protocol::messages::{
    CreateAclsRequest, CreateAclsResponse, DeleteAclsRequest, DeleteAclsResponse, DescribeAclsRequest,
    DescribeAclsResponse,
};

use crate::apis::{Api, api};
use crate::call::Call;
use crate::errors::Refusal;
use crate::shape::I8;
use crate::shape::Shape::{self, FewRows, Text};

const ACL: &[Shape] = &[I8, Text, I8, Text, Text, I8, I8];

pub(crate) const APIS: &[Api] = &[
    api!(DescribeAcls, DescribeAclsRequest, 1..=3, ACL, describe_acls),
    api!(CreateAcls, CreateAclsRequest, 1..=3, &[FewRows(ACL)], create_acls),
    api!(DeleteAcls, DeleteAclsRequest, 1..=3, &[FewRows(ACL)], delete_acls),
];

/// Kafka's 0 is "unknown", which must not turn into our "any".
fn wanted(code: i8) -> i32 {
    match code {
        0 => -1,
        1 => 0,
        code => code.into(),
    }
}

/// Two requests have the same fields.
macro_rules! filter {
    ($asked:expr) => {
        AclFilter {
            resource_type: wanted($asked.resource_type_filter),
            resource_name: $asked.resource_name_filter.as_deref().map(str::to_owned),
            pattern_type: wanted($asked.pattern_type_filter),
            principal: $asked.principal_filter.as_deref().map(str::to_owned),
            host: $asked.host_filter.as_deref().map(str::to_owned),
            operation: wanted($asked.operation),
            permission: wanted($asked.permission_type),
        }
    };
}

async fn describe_acls(call: &Call, request: DescribeAclsRequest) -> DescribeAclsResponse {
    let found = call.gateway.list_acls(&call.caller, &filter!(request)).map_err(Refusal::from);
    let (code, message) = Refusal::of(&found);
    let mut by_resource = BTreeMap::<_, Vec<_>>::new();
    for acl in found.unwrap_or_default() {
        let described =
            AclDescription::default().with_principal(acl.principal.into()).with_host(acl.host.into());
        let described =
            described.with_operation(acl.operation as i8).with_permission_type(acl.permission as i8);
        by_resource
            .entry((acl.resource_type, acl.resource_name, acl.pattern_type))
            .or_default()
            .push(described);
    }
    let resources = by_resource.into_iter().map(|((kind, name, pattern), acls)| {
        let resource =
            DescribeAclsResource::default().with_resource_type(kind as i8).with_resource_name(name.into());
        resource.with_pattern_type(pattern as i8).with_acls(acls)
    });
    DescribeAclsResponse::default()
        .with_error_code(code)
        .with_error_message(message)
        .with_resources(resources.collect())
}

async fn create_acls(call: &Call, request: CreateAclsRequest) -> CreateAclsResponse {
    let allowed = call.check_cluster(Operation::Alter);
    let checked = request.creations.into_iter().map(|asked| {
        let acl = Acl {
            resource_type: asked.resource_type.into(),
            resource_name: asked.resource_name.to_string(),
            pattern_type: asked.resource_pattern_type.into(),
            principal: asked.principal.to_string(),
            host: asked.host.to_string(),
            operation: asked.operation.into(),
            permission: asked.permission_type.into(),
        };
        allowed.clone().and_then(|()| Ok(security::check_acl(&acl).map(|()| acl)?))
    });
    let checked: Vec<_> = checked.collect();
    let created = call.gateway.create_acls(&call.caller, checked.iter().flatten().cloned().collect()).await;
    let created = created.map_err(Refusal::from);
    let results = checked.into_iter().map(|checked| {
        let (code, message) = Refusal::of(&checked.and(created.clone()));
        AclCreationResult::default().with_error_code(code).with_error_message(message)
    });
    CreateAclsResponse::default().with_results(results.collect())
}

async fn delete_acls(call: &Call, request: DeleteAclsRequest) -> DeleteAclsResponse {
    let filters: Vec<_> = request.filters.iter().map(|asked| filter!(asked)).collect();
    let deleted = call.gateway.delete_acls(&call.caller, &filters).await.map_err(Refusal::from);
    let (code, message) = Refusal::of(&deleted);
    let results = deleted.unwrap_or_else(|_| vec![Vec::new(); filters.len()]).into_iter().map(|acls| {
        let result =
            DeleteAclsFilterResult::default().with_error_code(code).with_error_message(message.clone());
        result.with_matching_acls(acls.into_iter().map(matching).collect())
    });
    DeleteAclsResponse::default().with_filter_results(results.collect())
}

fn matching(acl: Acl) -> DeleteAclsMatchingAcl {
    DeleteAclsMatchingAcl::default()
        .with_error_message(None)
        .with_resource_type(acl.resource_type as i8)
        .with_resource_name(acl.resource_name.into())
        .with_pattern_type(acl.pattern_type as i8)
        .with_principal(acl.principal.into())
        .with_host(acl.host.into())
        .with_operation(acl.operation as i8)
        .with_permission_type(acl.permission as i8)
}
