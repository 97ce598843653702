//! AlterConfigs and IncrementalAlterConfigs.

use std::collections::{BTreeSet, HashSet};

use anabranch_api::internal::alter_request::Request as Alteration;
use anabranch_api::v1;
use anabranch_cluster::config::{Scope, ValueType};
use anabranch_cluster::names;
use anabranch_cluster::security::Operation;
use anabranch_gateway::guarded_by;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    AlterConfigsRequest, AlterConfigsResponse, IncrementalAlterConfigsRequest,
    IncrementalAlterConfigsResponse, alter_configs_response, incremental_alter_configs_response,
};
use kafka_protocol::protocol::StrBytes;

use super::{entries, resource};
use crate::call::Call;
use crate::errors::Refusal;
use crate::topics::{each_once, invalid};

const SET: i8 = 0;
const DELETE: i8 = 1;
const APPEND: i8 = 2;
const SUBTRACT: i8 = 3;

/// Kafka's reassignment tool sets these on each topic. They have no effect, so an internal topic, whose configs are
/// fixed, can ignore them.
const TOPIC_THROTTLES: [&str; 2] =
    ["leader.replication.throttled.replicas", "follower.replication.throttled.replicas"];

/// One resource's changes, each as the config's name, an operation and a value.
struct Changes {
    kind: i8,
    name: StrBytes,
    edits: Vec<(StrBytes, i8, Option<StrBytes>)>,
}

pub(super) async fn alter_configs(call: &Call, request: AlterConfigsRequest) -> AlterConfigsResponse {
    let changes = request.resources.into_iter().map(|one| Changes {
        kind: one.resource_type,
        name: one.resource_name,
        edits: one.configs.into_iter().map(|config| (config.name, SET, config.value)).collect(),
    });
    let outcomes = alter_all(call, changes.collect(), true, request.validate_only).await;
    let responses = outcomes.into_iter().map(|(changes, (code, message))| {
        let response = alter_configs_response::AlterConfigsResourceResponse::default().with_error_code(code);
        response.with_error_message(message).with_resource_type(changes.kind).with_resource_name(changes.name)
    });
    AlterConfigsResponse::default().with_responses(responses.collect())
}

pub(super) async fn incremental_alter_configs(
    call: &Call,
    request: IncrementalAlterConfigsRequest,
) -> IncrementalAlterConfigsResponse {
    let changes = request.resources.into_iter().map(|one| Changes {
        kind: one.resource_type,
        name: one.resource_name,
        edits: one
            .configs
            .into_iter()
            .map(|config| (config.name, config.config_operation, config.value))
            .collect(),
    });
    let outcomes = alter_all(call, changes.collect(), false, request.validate_only).await;
    let responses = outcomes.into_iter().map(|(changes, (code, message))| {
        let response =
            incremental_alter_configs_response::AlterConfigsResourceResponse::default().with_error_code(code);
        response.with_error_message(message).with_resource_type(changes.kind).with_resource_name(changes.name)
    });
    IncrementalAlterConfigsResponse::default().with_responses(responses.collect())
}

async fn alter_all(
    call: &Call,
    changes: Vec<Changes>,
    unset_others: bool,
    validate_only: bool,
) -> Vec<(Changes, (i16, Option<StrBytes>))> {
    let alter = |changes: Changes, once: Result<(), Refusal>| async move {
        let outcome = match once {
            Ok(()) => alter_one(call, &changes, unset_others, validate_only).await,
            refused => refused,
        };
        (changes, Refusal::of(&outcome))
    };
    each_once(changes, |changes| (changes.kind, changes.name.clone()), alter).await
}

async fn alter_one(
    call: &Call,
    changes: &Changes,
    unset_others: bool,
    validate_only: bool,
) -> Result<(), Refusal> {
    let (scope, resource) = resource(call, changes.kind, &changes.name)?;
    let mut request = v1::AlterConfigsRequest {
        resource: Some(resource.clone()),
        unset_others,
        validate_only,
        ..Default::default()
    };
    call.gateway.authorize(&call.caller, Operation::AlterConfigs, guarded_by(&request.resource))?;
    let only_throttles =
        !unset_others && changes.edits.iter().all(|(name, ..)| TOPIC_THROTTLES.contains(&name.as_str()));
    if scope == Scope::Topic && names::is_internal_topic(&changes.name) && only_throttles {
        return Ok(());
    }
    let mut seen = BTreeSet::new();
    for (name, operation, value) in &changes.edits {
        if !seen.insert(name) {
            return Err(invalid("the request names a config more than once"));
        }
        let value = match (*operation, value) {
            (DELETE, _) => {
                // Kafka deletes a config that is not set, even if it has never heard of it.
                request.unset.extend(scope.has(name).then(|| name.to_string()));
                continue;
            }
            (_, None) => return Err(invalid("a config's value may not be null")),
            (SET, Some(value)) => value.to_string(),
            (APPEND | SUBTRACT, Some(items)) => {
                edit_list(&present_list(call, scope, &resource, name)?, items, *operation == APPEND)
            }
            _ => return Err(invalid("the operation must be set, delete, append or subtract")),
        };
        request.set.insert(name.to_string(), value);
    }
    Ok(call.gateway.alter(&call.caller, Alteration::AlterConfigs(request)).await.map(drop)?)
}

fn present_list(
    call: &Call,
    scope: Scope,
    resource: &v1::ConfigResource,
    name: &str,
) -> Result<String, Refusal> {
    let is_list = scope.explain(name).is_some_and(|(value_type, _)| value_type == ValueType::List);
    let not_a_list =
        || Refusal::new(ResponseError::InvalidConfig, "only a list can be appended to or subtracted from");
    if !is_list {
        return Err(not_a_list());
    }
    match entries(call, resource.clone()) {
        // The controller reports that, after any bad value.
        Err(refusal) if refusal.code == ResponseError::UnknownTopicOrPartition.code() => Ok(String::new()),
        present => present?
            .into_iter()
            .find(|entry| entry.name == name)
            .map(|entry| entry.value)
            .ok_or_else(not_a_list),
    }
}

fn edit_list(list: &str, items: &str, append: bool) -> String {
    fn split(list: &str) -> impl Iterator<Item = &str> {
        list.split(',').map(str::trim).filter(|item| !item.is_empty())
    }
    let mut dropped: HashSet<_> = split(if append { "" } else { items }).collect();
    let edited = split(list).chain(split(items)).filter(|item| dropped.insert(item));
    edited.collect::<Vec<_>>().join(",")
}
