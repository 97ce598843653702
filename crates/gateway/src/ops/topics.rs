//! The cluster and its topics: read from this broker's image, changed by the metadata service.

use std::ops::Bound;
use std::sync::Arc;

use anabranch_api::internal::alter_request::Request as Alteration;
use anabranch_api::internal::{AlterRequest, AlterResponse, CreatedTopic, Role};
use anabranch_api::v1::config_resource::Resource as Configs;
use anabranch_api::{Error, ErrorCode, NodeId, Result, v1};
use anabranch_cluster::image::Topic;
use anabranch_cluster::security::{Operation, Resource};
use anabranch_cluster::{Caller, Image, config, names};
use anabranch_server::unique_id;

use super::cluster::numbers;
use super::hidden_names::visible_lanes;
use super::{Gateway, METADATA_TIMEOUT, Network};
use crate::audit::Action;

const TOPICS_PER_PAGE: usize = 10_000;

impl Gateway {
    pub fn describe_cluster(&self, _: &Caller, network: &Network) -> v1::DescribeClusterResponse {
        let image = self.broker.image();
        v1::DescribeClusterResponse {
            cluster_id: image.cluster_id().to_owned(),
            brokers: brokers(&image, network),
            broker_id: self.broker.id().0,
        }
    }

    pub(crate) fn list_topics(
        &self,
        caller: &Caller,
        request: &v1::ListTopicsRequest,
    ) -> v1::ListTopicsResponse {
        let image = self.broker.image();
        let after =
            image.topic_ids.range::<_, str>((Bound::Excluded(request.page_token.as_str()), Bound::Unbounded));
        let topics = after
            .map(|(_, id)| &image.topics[id])
            .filter(|topic| request.include_internal || !topic.internal)
            .filter(|topic| image.allows(caller, Operation::Describe, Resource::Topic(&topic.name)));
        let summary = |topic: &Arc<Topic>| v1::TopicSummary {
            name: topic.name.clone(),
            id: topic.id.to_bytes(),
            internal: topic.internal,
            partitions: topic.partition_count() as i32,
            lanes: visible_lanes(&image, caller, topic),
        };
        let topics: Vec<_> = topics.take(TOPICS_PER_PAGE).map(summary).collect();
        let next_page_token =
            topics.get(TOPICS_PER_PAGE - 1).map(|last| last.name.clone()).unwrap_or_default();
        v1::ListTopicsResponse { topics, next_page_token }
    }

    pub(crate) async fn describe_topic(
        &self,
        caller: &Caller,
        network: &Network,
        request: v1::DescribeTopicRequest,
    ) -> Result<v1::DescribeTopicResponse> {
        let image = self.image_with(caller, &request.name, request.create_if_missing).await?;
        let topic = image.require_topic(&request.name)?;
        check_restored(&image, topic)?;
        let brokers = brokers(&image, network);
        let unlisted = |id| {
            image.live_node(Role::Broker, id).is_some() && !brokers.iter().any(|broker| broker.id == id.0)
        };
        if let (Network::Listener(name, _), Some(id)) = (
            network,
            image.source_of(topic).partitions.iter().filter_map(|p| p.leader).find(|id| unlisted(*id)),
        ) {
            let message = format!(
                "broker {id} leads part of {:?} and has no listener named {name:?}; see its --listen",
                topic.name
            );
            return Err(Error::new(ErrorCode::LeaderNotAvailable, message));
        }
        Ok(v1::DescribeTopicResponse {
            topic: Some(describe(&image, self.broker.id(), topic, caller)),
            brokers,
            broker_id: self.broker.id().0,
        })
    }

    /// The latest image, after creating the topic if it is missing, `create` is set and the cluster allows it.
    pub async fn image_with(&self, caller: &Caller, name: &str, create: bool) -> Result<Arc<Image>> {
        let image = self.broker.image();
        names::check_topic(name)?;
        self.authorize_in(&image, caller, Operation::Describe, Resource::Topic(name))?;
        if !create
            || image.topic(name).is_some()
            || names::is_internal_topic(name)
            || name.starts_with(names::LANE_PREFIX)
            || !image.cluster_settings().auto_create_topics
        {
            return Ok(image);
        }
        let request = v1::CreateTopicRequest { name: name.to_owned(), ..Default::default() };
        self.create_unless_raced(caller, request).await
    }

    /// Creates a topic on its first use, and returns an image that shows it, whoever was first.
    pub(super) async fn create_unless_raced(
        &self,
        caller: &Caller,
        request: v1::CreateTopicRequest,
    ) -> Result<Arc<Image>> {
        let name = &request.name.clone();
        let created = async {
            let response = self.send_alteration(caller, Alteration::CreateTopic(request), true).await?;
            self.image_showing(response.version).await
        };
        match created.await {
            Err(error) if error.code() == ErrorCode::TopicExists => {
                // Somebody else was first, and our image may not show it yet.
                let image = self.broker.image();
                let pending =
                    || Error::new(ErrorCode::LeaderNotAvailable, format!("topic {name:?} is being created"));
                if image.topic(name).is_some() {
                    return Ok(image);
                }
                let next =
                    tokio::time::timeout(METADATA_TIMEOUT, self.broker.image_at(image.version + 1)).await;
                next.map_err(|_| pending())?
                    .and_then(|image| if image.topic(name).is_some() { Ok(image) } else { Err(pending()) })
            }
            outcome => outcome,
        }
    }

    /// The response, and what Kafka's protocol reports of the topic.
    pub async fn create_topic(
        &self,
        caller: &Caller,
        request: v1::CreateTopicRequest,
    ) -> Result<(v1::CreateTopicResponse, CreatedTopic)> {
        let response = self.send_alteration(caller, Alteration::CreateTopic(request.clone()), false).await?;
        let image = self.image_showing(response.version).await?;
        // A metadata leader of the first release does not describe the topic.
        let created = response.created_topic.unwrap_or_else(|| image.describe_created_topic(&request));
        let topic = image
            .topic(&request.name)
            .filter(|_| !request.validate_only)
            .map(|topic| describe(&image, self.broker.id(), topic, caller));
        Ok((v1::CreateTopicResponse { topic, warnings: Vec::new() }, created))
    }

    /// Has the metadata service make a change, and returns an image that shows it.
    pub async fn alter(&self, caller: &Caller, mut alteration: Alteration) -> Result<Arc<Image>> {
        let growth = match &mut alteration {
            Alteration::AddPartitions(request) if !request.validate_only => {
                if request.request_id.is_empty() {
                    request.request_id = unique_id();
                }
                Some(request.clone())
            }
            _ => None,
        };
        let response = self.send_alteration(caller, alteration, false).await?;
        let image = self.image_showing(response.version).await?;
        let has_shown_lanes = |name: &str| image.topic(name).is_some_and(|topic| topic.group_lanes.has_shown);
        let Some(growth) = growth.filter(|growth| has_shown_lanes(&growth.topic)) else { return Ok(image) };
        self.await_growth(&growth).await?;
        // A repeat changes nothing, and is answered once every broker shows the new partitions.
        let response = self.send_alteration(caller, Alteration::AddPartitions(growth), false).await?;
        self.image_showing(response.version).await
    }

    async fn send_alteration(
        &self,
        caller: &Caller,
        mut alteration: Alteration,
        is_automatic: bool,
    ) -> Result<AlterResponse> {
        self.authorize_alteration(caller, &alteration)?;
        let action = Action::of_alteration(&alteration);
        let action = action.map(|action| action.with_optional("automatic", is_automatic.then_some(true)));
        let mut attempt = self.attempt(caller, action);
        if let Alteration::AlterConfigs(request) = &alteration {
            attempt.check(self.check_lane_configs(caller, request).await)?;
            attempt.check(self.check_bucket(caller, request).await)?;
        }
        let request_id = match &mut alteration {
            Alteration::CreateTopic(request) => &mut request.request_id,
            Alteration::DeleteTopic(request) => &mut request.request_id,
            Alteration::AddPartitions(request) => &mut request.request_id,
            Alteration::AlterConfigs(request) => &mut request.request_id,
            Alteration::EditUser(edit) => &mut edit.request_id,
            Alteration::EditAcls(edit) => &mut edit.request_id,
            Alteration::EditQuota(edit) => &mut edit.request_id,
            Alteration::SetAuthentication(request) => &mut request.request_id,
            Alteration::EditMirror(edit) => &mut edit.request_id,
        };
        // Our own retries need one, even if the client makes none.
        if request_id.is_empty() {
            *request_id = unique_id();
        }
        let topic = topic_of(&alteration).unwrap_or_default().to_owned();
        let request =
            &AlterRequest { request: Some(alteration), is_automatic, audit_records: attempt.records() };
        let altered =
            self.metadata.call(METADATA_TIMEOUT, |mut stub| async move { stub.alter(request.clone()).await });
        attempt.finish_committed(altered.await).map_err(|error| self.hide_relatives(caller, &topic, error))
    }

    /// Waits for the version of the image that shows a change.
    pub(crate) async fn image_showing(&self, version: u64) -> Result<Arc<Image>> {
        let behind =
            |_| Error::new(ErrorCode::TimedOut, "the change is made, but this broker has yet to hear of it");
        tokio::time::timeout(METADATA_TIMEOUT, self.broker.image_at(version)).await.map_err(behind)?
    }
}

/// The existing topic that a change is to, or that it makes lanes of.
fn topic_of(alteration: &Alteration) -> Option<&str> {
    match alteration {
        Alteration::CreateTopic(request) => {
            let source = request.lanes.as_ref().map(|view| &view.source);
            source.or(request.configs.get(config::LANES_OF)).map(|name| name.trim())
        }
        Alteration::DeleteTopic(request) => Some(&request.name),
        Alteration::AddPartitions(request) => Some(&request.topic),
        Alteration::AlterConfigs(request) => match request.resource.as_ref()?.resource.as_ref()? {
            Configs::Topic(name) => Some(name),
            Configs::Cluster(_) | Configs::Group(_) | Configs::Broker(_) => None,
        },
        _ => None,
    }
}

/// Until a restore is finished a topic may lack partitions that it has, and a client would give up on those.
pub(super) fn check_restored(image: &Image, topic: &Topic) -> Result<()> {
    if image.is_restoring()
        && image.source_of(topic).partitions.iter().all(|partition| partition.leader.is_none())
    {
        let message = format!("topic {:?} waits for `anabranch cluster finish-restore`", topic.name);
        return Err(Error::new(ErrorCode::LeaderNotAvailable, message));
    }
    Ok(())
}

fn brokers(image: &Image, network: &Network) -> Vec<v1::Broker> {
    let broker = |id: &NodeId| {
        let details = image.live_node(Role::Broker, *id)?;
        Some(v1::Broker { id: id.0, address: network.address_of(details)?, rack: details.rack.clone() })
    };
    image.brokers.keys().filter_map(broker).collect()
}

fn describe(image: &Image, broker: NodeId, topic: &Topic, caller: &Caller) -> v1::Topic {
    let shows_configs = image.allows(caller, Operation::DescribeConfigs, Resource::Topic(&topic.name));
    let partitions = image.shown(topic).map(|(index, partition)| v1::Partition {
        index,
        leader: partition.leader.map(|id| id.0),
        leader_epoch: partition.leader_epoch,
        replicas: numbers(&partition.replicas),
        in_sync_replicas: numbers(&partition.in_sync_replicas),
        eligible_replicas: numbers(&partition.eligible_replicas),
        doubtful_replicas: partition.doubtful_replicas.keys().map(|id| id.0).collect(),
        adding_replicas: numbers(&partition.adding_replicas),
        removing_replicas: numbers(&partition.removing_replicas),
    });
    v1::Topic {
        name: topic.name.clone(),
        id: topic.id.to_bytes(),
        internal: topic.internal,
        partitions: partitions.collect(),
        configs: if shows_configs { topic.configs.clone() } else { Default::default() },
        lanes: visible_lanes(image, caller, topic),
        mirror: topic.mirrored().map(|link| link.mirror.clone()).unwrap_or_default(),
        max_batch_bytes: image.topic_config_on(broker, topic).max_batch_bytes as i32,
    }
}
