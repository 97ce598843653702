//! DescribeConfigs and ListConfigResources.

use std::collections::HashSet;

use anabranch_api::v1::{ConfigEntry, ConfigSource, ConfigSynonym};
use anabranch_cluster::config::{Scope, ValueType};
use anabranch_cluster::security::{Operation, Resource};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult, DescribeConfigsSynonym,
};
use kafka_protocol::messages::list_config_resources_response::ConfigResource;
use kafka_protocol::messages::{
    DescribeConfigsRequest, DescribeConfigsResponse, ListConfigResourcesRequest, ListConfigResourcesResponse,
};

use super::{BROKER, BROKER_LOGGER, CLIENT_METRICS, GROUP, TOPIC, entries, resource, source_code};
use crate::call::{Call, text};
use crate::errors::Refusal;

fn type_code(value_type: ValueType) -> i8 {
    match value_type {
        ValueType::Boolean => 1,
        ValueType::String => 2,
        ValueType::Int => 3,
        ValueType::Long => 5,
        ValueType::Double => 6,
        ValueType::List => 7,
    }
}

pub(super) async fn describe_configs(
    call: &Call,
    request: DescribeConfigsRequest,
) -> DescribeConfigsResponse {
    let mut seen = HashSet::new();
    let resources =
        request.resources.iter().filter(|one| seen.insert((one.resource_type, &one.resource_name)));
    let results = resources.map(|asked| {
        let outcome = describe(call, &request, asked);
        let (code, message) = Refusal::of(&outcome);
        DescribeConfigsResult::default()
            .with_error_code(code)
            .with_error_message(message)
            .with_resource_type(asked.resource_type)
            .with_resource_name(asked.resource_name.clone())
            .with_configs(outcome.unwrap_or_default())
    });
    DescribeConfigsResponse::default().with_results(results.collect())
}

fn describe(
    call: &Call,
    request: &DescribeConfigsRequest,
    asked: &DescribeConfigsResource,
) -> Result<Vec<DescribeConfigsResourceResult>, Refusal> {
    let (scope, resource) = resource(call, asked.resource_type, &asked.resource_name)?;
    let mut entries = entries(call, resource)?;
    // With no broker named, Kafka lists only what has been set for all of them.
    if scope == Scope::Cluster {
        entries.retain(|entry| entry.source() == ConfigSource::Cluster);
    }
    if let Some(keys) = asked.configuration_keys.as_ref().filter(|keys| !keys.is_empty()) {
        entries.retain(|entry| keys.iter().any(|key| **key == entry.name));
    }
    Ok(entries.into_iter().map(|entry| described(request, scope, entry)).collect())
}

fn described(
    request: &DescribeConfigsRequest,
    scope: Scope,
    entry: ConfigEntry,
) -> DescribeConfigsResourceResult {
    let (value_type, documentation) = scope.explain(&entry.name).unzip();
    let source = entry.source();
    let synonym = |synonym: ConfigSynonym| {
        let described = DescribeConfigsSynonym::default().with_source(source_code(synonym.source()));
        described.with_name(synonym.name.into()).with_value(Some(synonym.value.into()))
    };
    let synonyms = entry.synonyms.into_iter().filter(|_| request.include_synonyms).map(synonym);
    DescribeConfigsResourceResult::default()
        .with_name(entry.name.into())
        .with_value(Some(entry.value.into()))
        .with_read_only(source == ConfigSource::Static)
        .with_config_source(source_code(source))
        .with_config_type(value_type.map_or(0, type_code))
        .with_synonyms(synonyms.collect())
        .with_documentation(documentation.filter(|_| request.include_documentation).map(Into::into))
}

/// KIP-1142. Version 0 lists the subscriptions to client metrics, of which there are none.
pub(super) async fn list_config_resources(
    call: &Call,
    request: ListConfigResourcesRequest,
) -> ListConfigResourcesResponse {
    let response = ListConfigResourcesResponse::default();
    if let Err(refusal) = call.check_cluster(Operation::DescribeConfigs) {
        return response.with_error_code(refusal.code);
    }
    let types = request.resource_types;
    if types.iter().any(|kind| ![TOPIC, BROKER, BROKER_LOGGER, CLIENT_METRICS, GROUP].contains(kind)) {
        return response.with_error_code(ResponseError::UnsupportedVersion.code());
    }
    let image = call.image();
    let is_asked = |kind| call.version > 0 && (types.is_empty() || types.contains(&kind));
    let may_know = |resource| image.allows(&call.caller, Operation::Describe, resource);
    let named =
        |kind, name: &str| ConfigResource::default().with_resource_type(kind).with_resource_name(text(name));
    let mut resources = Vec::new();
    if is_asked(GROUP) {
        let groups = image.group_configs.keys().filter(|name| may_know(Resource::Group(name)));
        resources.extend(groups.map(|name| named(GROUP, name)));
    }
    if is_asked(BROKER) {
        let brokers = image.brokers.values().filter(|broker| broker.live);
        resources.extend(brokers.map(|broker| named(BROKER, &broker.id.to_string())));
    }
    if is_asked(TOPIC) {
        let topics = image.topic_ids.keys().filter(|name| may_know(Resource::Topic(name)));
        resources.extend(topics.map(|name| named(TOPIC, name)));
    }
    response.with_config_resources(resources)
}
