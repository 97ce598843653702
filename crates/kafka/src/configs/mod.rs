//! The configs of topics, groups and brokers. Those of the broker with no name are the cluster's settings.

mod alter;
mod describe;

use anabranch_api::v1::config_resource::{Cluster, Resource};
use anabranch_api::v1::{self, ConfigEntry, ConfigSource};
use anabranch_cluster::config::Scope;
use kafka_protocol::messages::{
    AlterConfigsRequest, DescribeConfigsRequest, IncrementalAlterConfigsRequest, ListConfigResourcesRequest,
};

use self::alter::{alter_configs, incremental_alter_configs};
use self::describe::{describe_configs, list_config_resources};
use crate::apis::{Api, api};
use crate::call::Call;
use crate::errors::Refusal;
use crate::shape::Shape::{self, FewRows, List, Rows, Since, Text};
use crate::shape::{BOOL, I8};
use crate::topics::invalid;

const DESCRIBE: &[Shape] = &[Rows(&[I8, Text, List(&Text)]), BOOL, Since(3, &BOOL)];
const REPLACE: &[Shape] = &[FewRows(&[I8, Text, Rows(&[Text, Text])]), BOOL];
const EDIT: &[Shape] = &[FewRows(&[I8, Text, Rows(&[Text, I8, Text])]), BOOL];

pub(crate) const APIS: &[Api] = &[
    api!(DescribeConfigs, DescribeConfigsRequest, 1..=4, DESCRIBE, describe_configs),
    api!(AlterConfigs, AlterConfigsRequest, 0..=2, REPLACE, alter_configs),
    api!(IncrementalAlterConfigs, IncrementalAlterConfigsRequest, 0..=1, EDIT, incremental_alter_configs),
    api!(
        ListConfigResources,
        ListConfigResourcesRequest,
        0..=1,
        &[Since(1, &List(&I8))],
        list_config_resources
    ),
];

// Kafka's resource types.
const TOPIC: i8 = 2;
const BROKER: i8 = 4;
const BROKER_LOGGER: i8 = 8;
const CLIENT_METRICS: i8 = 16;
const GROUP: i8 = 32;

pub(crate) fn source_code(source: ConfigSource) -> i8 {
    match source {
        ConfigSource::Topic => 1,
        ConfigSource::Broker => 2,
        ConfigSource::Cluster => 3,
        ConfigSource::Static => 4,
        ConfigSource::Default | ConfigSource::Unspecified => 5,
        ConfigSource::Group => 8,
    }
}

fn resource(call: &Call, kind: i8, name: &str) -> Result<(Scope, v1::ConfigResource), Refusal> {
    let me = call.gateway.broker_id();
    let (scope, resource) = match kind {
        TOPIC => (Scope::Topic, Resource::Topic(name.to_owned())),
        GROUP if name.is_empty() => {
            return Err(invalid("name a group; the defaults for groups are broker configs"));
        }
        GROUP => (Scope::Group, Resource::Group(name.to_owned())),
        BROKER if name.is_empty() => (Scope::Cluster, Resource::Cluster(Cluster {})),
        BROKER if name == me.to_string() => (Scope::Broker, Resource::Broker(me.0)),
        BROKER => return Err(invalid(&format!("this is broker {me}; ask each broker for its own configs"))),
        _ => return Err(invalid("only topics, groups and brokers have configs")),
    };
    Ok((scope, v1::ConfigResource { resource: Some(resource) }))
}

fn entries(call: &Call, resource: v1::ConfigResource) -> Result<Vec<ConfigEntry>, Refusal> {
    let request = v1::DescribeConfigsRequest { resource: Some(resource) };
    Ok(call.gateway.describe_configs(&call.caller, request)?.entries)
}
