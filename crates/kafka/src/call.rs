//! What a handler knows of its request besides the body, and the conversions that all handlers need.

use std::sync::Arc;

use anabranch_api::{Error, NodeId, TopicId};
use anabranch_cluster::image::Topic;
use anabranch_cluster::security::{Operation, Resource};
use anabranch_cluster::{Caller, Image};
use anabranch_gateway::{Gateway, Network, PartitionRef, TopicRef};
use anabranch_record::LeaderEpoch;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::BrokerId;
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use crate::errors::{Refusal, rejection};

#[derive(Debug)]
pub(crate) struct Call {
    pub(crate) gateway: Arc<Gateway>,
    pub(crate) network: Network,
    pub(crate) caller: Caller,
    /// The version of the request, and so of its response.
    pub(crate) version: i16,
}

/// Where this listener's clients reach a broker.
#[derive(Clone, Debug)]
pub(crate) struct Endpoint {
    pub(crate) id: BrokerId,
    pub(crate) host: StrBytes,
    pub(crate) port: i32,
    pub(crate) rack: Option<StrBytes>,
    pub(crate) live: bool,
}

impl Call {
    pub(crate) fn image(&self) -> Arc<Image> {
        self.gateway.image()
    }

    /// The topic, if the caller may do this to it. One that may not is not told whether it exists.
    pub(crate) fn topic_named<'a>(
        &self,
        image: &'a Image,
        name: &str,
        operation: Operation,
    ) -> Result<&'a Topic, ResponseError> {
        self.check_topic(image, name, operation).and_then(|()| topic_named(image, name))
    }

    pub(crate) fn topic_with_id<'a>(
        &self,
        image: &'a Image,
        id: Uuid,
        operation: Operation,
    ) -> Result<&'a Topic, ResponseError> {
        let topic = topic_with_id(image, id)?;
        self.check_topic(image, &topic.name, operation).map(|()| topic)
    }

    pub(crate) fn check_topic(
        &self,
        image: &Image,
        name: &str,
        operation: Operation,
    ) -> Result<(), ResponseError> {
        let authorized = self.gateway.authorize_in(image, &self.caller, operation, Resource::Topic(name));
        authorized.or(Err(ResponseError::TopicAuthorizationFailed))
    }

    pub(crate) fn check_cluster(&self, operation: Operation) -> Result<(), Refusal> {
        Ok(self.gateway.authorize(&self.caller, operation, Resource::Cluster)?)
    }

    /// `None` if the broker is unknown, or has no listener like this one.
    pub(crate) fn endpoint(&self, image: &Image, id: NodeId) -> Option<Endpoint> {
        let node = image.brokers.get(&id)?;
        let details = node.details.as_ref()?;
        let address = self.network.address_of(details)?;
        let (host, port) = address.rsplit_once(':')?;
        Some(Endpoint {
            id: BrokerId(id.0),
            host: text(host.trim_start_matches('[').trim_end_matches(']')),
            port: port.parse().ok()?,
            rack: Some(text(&details.rack)).filter(|rack| !rack.is_empty()),
            live: node.live,
        })
    }

    /// Every broker that this listener's clients have an address for, in the order of their ids.
    pub(crate) fn endpoints<'a>(&'a self, image: &'a Image) -> impl Iterator<Item = Endpoint> + 'a {
        image.brokers.keys().filter_map(|id| self.endpoint(image, *id))
    }

    /// Fails unless the caller may do this to the partition, and this broker leads it.
    pub(crate) fn check_leader(
        &self,
        operation: Operation,
        topic: &str,
        index: i32,
    ) -> Result<(), ResponseError> {
        let partition =
            PartitionRef { topic: TopicRef::Name(topic.into()), index, current_leader_epoch: None };
        self.gateway.check_leader(&self.caller, operation, &partition).map(drop).map_err(rejection)
    }

    /// The leader and its epoch, if `error` says that the client came to the wrong broker or with an old epoch.
    pub(crate) fn leader_hint(
        &self,
        operation: Operation,
        topic: &TopicRef,
        index: i32,
        error: i16,
    ) -> Option<(NodeId, LeaderEpoch)> {
        let misled = [ResponseError::NotLeaderOrFollower, ResponseError::FencedLeaderEpoch];
        if !misled.iter().any(|cause| cause.code() == error) {
            return None;
        }
        self.gateway.current_leader(&self.caller, operation, topic, index)
    }
}

/// A request names its topics by id from some version on (KIP-516).
pub(crate) fn topic_ref(by_id: bool, name: &str, id: Uuid) -> TopicRef {
    if by_id { TopicRef::Id(TopicId(id.into_bytes())) } else { TopicRef::Name(name.into()) }
}

/// A `current_leader_epoch`, which is -1 if the client knows none.
pub(crate) fn known_epoch(epoch: i32) -> Option<LeaderEpoch> {
    (epoch != -1).then_some(LeaderEpoch(epoch))
}

pub(crate) fn topic_named<'a>(image: &'a Image, name: &str) -> Result<&'a Topic, ResponseError> {
    image.topic(name).map(|topic| &**topic).ok_or(ResponseError::UnknownTopicOrPartition)
}

fn topic_with_id(image: &Image, id: Uuid) -> Result<&Topic, ResponseError> {
    image.topics.get(&TopicId(id.into_bytes())).map(|topic| &**topic).ok_or(ResponseError::UnknownTopicId)
}

pub(crate) fn uuid(id: TopicId) -> Uuid {
    Uuid::from_bytes(id.0)
}

pub(crate) fn text(text: &str) -> StrBytes {
    StrBytes::from_string(text.to_owned())
}

pub(crate) fn message(error: &Error) -> Option<StrBytes> {
    Some(text(error.message()))
}
