//! Describing and altering configs. A topic's are its own, and every broker's are the cluster's settings.

use std::collections::{BTreeSet, HashSet};

use anabranch_api::internal::alter_request::Request as Alteration;
use anabranch_api::v1::config_resource::{Cluster, Resource};
use anabranch_api::v1::{self, ConfigEntry, ConfigSource};
use anabranch_cluster::config::{self, ValueType};
use anabranch_cluster::names;
use anabranch_cluster::security::Operation;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult, DescribeConfigsSynonym,
};
use kafka_protocol::messages::{
    AlterConfigsRequest, AlterConfigsResponse, DescribeConfigsRequest, DescribeConfigsResponse,
    IncrementalAlterConfigsRequest, IncrementalAlterConfigsResponse, alter_configs_response,
    incremental_alter_configs_response,
};
use kafka_protocol::protocol::StrBytes;

use crate::apis::{Api, api};
use crate::call::{Call, text};
use crate::errors::Refusal;
use crate::shape::Shape::{self, FewRows, List, Rows, Since, Text};
use crate::shape::{BOOL, I8};
use crate::topics::{each_once, invalid};

const DESCRIBE: &[Shape] = &[Rows(&[I8, Text, List(&Text)]), BOOL, Since(3, &BOOL)];
const REPLACE: &[Shape] = &[FewRows(&[I8, Text, Rows(&[Text, Text])]), BOOL];
const EDIT: &[Shape] = &[FewRows(&[I8, Text, Rows(&[Text, I8, Text])]), BOOL];

pub(crate) const APIS: &[Api] = &[
    api!(DescribeConfigs, DescribeConfigsRequest, 1..=4, DESCRIBE, describe_configs),
    api!(AlterConfigs, AlterConfigsRequest, 0..=2, REPLACE, alter_configs),
    api!(IncrementalAlterConfigs, IncrementalAlterConfigsRequest, 0..=1, EDIT, incremental_alter_configs),
];

const TOPIC: i8 = 2;
const BROKER: i8 = 4;
const STATIC_BROKER_SOURCE: i8 = 4;

const SET: i8 = 0;
const DELETE: i8 = 1;
const APPEND: i8 = 2;
const SUBTRACT: i8 = 3;

/// Kafka's reassignment tool sets these on each broker, and clears them afterwards. The first is a setting of the
/// whole cluster here, and the others have no counterpart.
const BROKER_THROTTLES: [&str; 3] = [
    "leader.replication.throttled.rate",
    "follower.replication.throttled.rate",
    "replica.alter.log.dirs.io.max.bytes.per.second",
];
/// It sets these on each topic. They have no effect, so an internal topic, whose configs are fixed, can ignore them.
const TOPIC_THROTTLES: [&str; 2] =
    ["leader.replication.throttled.replicas", "follower.replication.throttled.replicas"];

/// One resource's changes, each as the config's name, an operation and a value.
struct Changes {
    kind: i8,
    name: StrBytes,
    edits: Vec<(StrBytes, i8, Option<StrBytes>)>,
}

pub(crate) fn source_code(source: ConfigSource) -> i8 {
    match source {
        ConfigSource::Topic => 1,
        ConfigSource::Cluster => 3,
        ConfigSource::Default | ConfigSource::Unspecified => 5,
    }
}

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

fn resource(call: &Call, kind: i8, name: &str) -> Result<v1::ConfigResource, Refusal> {
    let me = call.gateway.broker_id();
    let resource = match kind {
        TOPIC => Resource::Topic(name.to_owned()),
        BROKER if name.is_empty() || name == me.to_string() => Resource::Cluster(Cluster {}),
        BROKER => return Err(invalid(&format!("this is broker {me}; ask each broker for its own configs"))),
        _ => return Err(invalid("only topics and brokers have configs")),
    };
    Ok(v1::ConfigResource { resource: Some(resource) })
}

fn entries(call: &Call, resource: v1::ConfigResource) -> Result<Vec<ConfigEntry>, Refusal> {
    let request = v1::DescribeConfigsRequest { resource: Some(resource) };
    Ok(call.gateway.describe_configs(&call.caller, request)?.entries)
}

async fn describe_configs(call: &Call, request: DescribeConfigsRequest) -> DescribeConfigsResponse {
    let mut seen = HashSet::new();
    let resources = request
        .resources
        .into_iter()
        .filter(|one| seen.insert((one.resource_type, one.resource_name.clone())));
    let results = resources.map(|asked| {
        let outcome = describe(call, &asked, request.include_synonyms);
        let (code, message) = Refusal::of(&outcome);
        DescribeConfigsResult::default()
            .with_error_code(code)
            .with_error_message(message)
            .with_resource_type(asked.resource_type)
            .with_resource_name(asked.resource_name)
            .with_configs(outcome.unwrap_or_default())
    });
    DescribeConfigsResponse::default().with_results(results.collect())
}

fn describe(
    call: &Call,
    asked: &DescribeConfigsResource,
    with_synonyms: bool,
) -> Result<Vec<DescribeConfigsResourceResult>, Refusal> {
    let mut entries = entries(call, resource(call, asked.resource_type, &asked.resource_name)?)?;
    let is_broker = asked.resource_type == BROKER;
    // With no broker named, Kafka lists only what has been set for all of them.
    entries.retain(|entry| {
        !(is_broker && asked.resource_name.is_empty()) || entry.source() == ConfigSource::Cluster
    });
    let named = |name: &str, value: &str| {
        DescribeConfigsResourceResult::default()
            .with_name(text(name))
            .with_value(Some(text(value)))
            .with_documentation(None)
    };
    let mut configs: Vec<_> = (entries.iter())
        .map(|entry| {
            let synonyms = entry.synonyms.iter().filter(|_| with_synonyms).map(|synonym| {
                let described = DescribeConfigsSynonym::default().with_source(source_code(synonym.source()));
                described.with_name(text(&synonym.name)).with_value(Some(text(&synonym.value)))
            });
            named(&entry.name, &entry.value)
                .with_config_source(source_code(entry.source()))
                .with_config_type(config::value_type(&entry.name).map_or(0, type_code))
                .with_synonyms(synonyms.collect())
        })
        .collect();
    if is_broker && !asked.resource_name.is_empty() {
        configs.extend(["broker.id", "node.id"].map(|name| {
            let config = named(name, &asked.resource_name).with_read_only(true);
            config.with_config_source(STATIC_BROKER_SOURCE).with_config_type(type_code(ValueType::Int))
        }));
    }
    if let Some(keys) = asked.configuration_keys.as_ref().filter(|keys| !keys.is_empty()) {
        configs.retain(|config| keys.contains(&config.name));
    }
    Ok(configs)
}

async fn alter_configs(call: &Call, request: AlterConfigsRequest) -> AlterConfigsResponse {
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

async fn incremental_alter_configs(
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
    let alter = |mut changes: Changes, once: Result<(), Refusal>| async move {
        let outcome = async {
            once?;
            match changes.kind {
                TOPIC => call.check_topic(&call.image(), &changes.name, Operation::AlterConfigs)?,
                _ => call.check_cluster(Operation::AlterConfigs)?,
            }
            let only = |names: &[&str]| {
                !unset_others && changes.edits.iter().all(|(name, ..)| names.contains(&name.as_str()))
            };
            if changes.kind == TOPIC && names::is_internal_topic(&changes.name) && only(&TOPIC_THROTTLES) {
                return Ok(());
            }
            if changes.kind == BROKER && only(&BROKER_THROTTLES) {
                changes.edits.retain(|(name, ..)| name == BROKER_THROTTLES[0]);
            } else if changes.kind == BROKER && !changes.name.is_empty() {
                return Err(invalid(
                    "a broker has no configs of its own; alter the default for all brokers (--entity-default)",
                ));
            }
            let request =
                v1::AlterConfigsRequest { unset_others, validate_only, ..translate(call, &changes)? };
            Ok(call.gateway.alter(&call.caller, Alteration::AlterConfigs(request)).await.map(drop)?)
        };
        let outcome = Refusal::of(&outcome.await);
        (changes, outcome)
    };
    each_once(changes, |changes| (changes.kind, changes.name.clone()), alter).await
}

fn translate(call: &Call, changes: &Changes) -> Result<v1::AlterConfigsRequest, Refusal> {
    let resource = resource(call, changes.kind, &changes.name)?;
    let present = entries(call, resource.clone())?;
    let mut request = v1::AlterConfigsRequest { resource: Some(resource), ..Default::default() };
    let mut seen = BTreeSet::new();
    for (name, operation, value) in &changes.edits {
        if !seen.insert(name) {
            return Err(invalid("the request names a config more than once"));
        }
        let value = match (*operation, value) {
            (DELETE, _) => {
                request.unset.push(name.to_string());
                continue;
            }
            (_, None) => return Err(invalid("a config's value may not be null")),
            (SET, Some(value)) => value.to_string(),
            (APPEND | SUBTRACT, Some(items)) => {
                let list = present.iter().find(|entry| entry.name == name.as_str());
                let list =
                    list.filter(|_| config::value_type(name) == Some(ValueType::List)).ok_or_else(|| {
                        Refusal::new(
                            ResponseError::InvalidConfig,
                            "only a list can be appended to or subtracted from",
                        )
                    })?;
                edit_list(&list.value, items, *operation == APPEND)
            }
            _ => return Err(invalid("the operation must be set, delete, append or subtract")),
        };
        request.set.insert(name.to_string(), value);
    }
    Ok(request)
}

fn edit_list(list: &str, items: &str, append: bool) -> String {
    fn split(list: &str) -> impl Iterator<Item = &str> {
        list.split(',').map(str::trim).filter(|item| !item.is_empty())
    }
    let mut dropped: HashSet<_> = split(if append { "" } else { items }).collect();
    let edited = split(list).chain(split(items)).filter(|item| dropped.insert(item));
    edited.collect::<Vec<_>>().join(",")
}
