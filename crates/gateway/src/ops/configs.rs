//! Describes configs, from this broker's image.

use anabranch_api::v1::config_resource::Resource as Configs;
use anabranch_api::{Error, ErrorCode, NodeId, Result, v1};
use anabranch_cluster::security::{Operation, Resource};
use anabranch_cluster::{Caller, config, names};

use super::hidden_names::may_describe;
use super::{Gateway, invalid};

impl Gateway {
    pub fn describe_configs(
        &self,
        caller: &Caller,
        request: v1::DescribeConfigsRequest,
    ) -> Result<v1::DescribeConfigsResponse> {
        let image = self.broker.image();
        let me = self.broker.id();
        self.authorize_in(&image, caller, Operation::DescribeConfigs, guarded_by(&request.resource))?;
        let entries = match request.resource.and_then(|resource| resource.resource) {
            Some(Configs::Topic(name)) => {
                let topic = image.require_topic(&name)?;
                let mut entries = image.describe_topic_configs(Some(me), topic);
                if topic.view.is_some() && !may_describe(&image, caller, &image.source_of(topic).name) {
                    entries.retain(|entry| entry.name != config::LANES_OF);
                }
                entries
            }
            Some(Configs::Group(name)) => {
                names::check_group(&name)?;
                image.describe_group_configs(&name)
            }
            Some(Configs::Broker(id)) if image.brokers.contains_key(&NodeId(id)) => {
                let log_dir = (id == me.0).then(|| self.broker.log_dir().to_string_lossy().into_owned());
                image.describe_broker_configs(NodeId(id), log_dir)
            }
            Some(Configs::Broker(id)) => {
                return Err(Error::new(ErrorCode::UnknownNode, format!("there is no broker {id}")));
            }
            Some(Configs::Cluster(_)) => image.describe_cluster_configs(),
            None => return Err(invalid("name a topic, a group, a broker or the cluster as the resource")),
        };
        Ok(v1::DescribeConfigsResponse { entries })
    }
}

/// What a caller needs a right on, to describe or alter these configs.
pub fn guarded_by(resource: &Option<v1::ConfigResource>) -> Resource<'_> {
    match resource.as_ref().and_then(|resource| resource.resource.as_ref()) {
        Some(Configs::Topic(name)) => Resource::Topic(name),
        Some(Configs::Group(name)) => Resource::Group(name),
        Some(Configs::Broker(_) | Configs::Cluster(_)) | None => Resource::Cluster,
    }
}
