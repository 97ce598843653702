//! Creating, growing and deleting topics.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;

use anabranch_api::internal::alter_request::Request as Alteration;
use anabranch_api::v1::{self, Placement};
use anabranch_api::{ErrorCode, TopicId};
use anabranch_cluster::security::{Operation, Resource};
use futures_util::{StreamExt, stream};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_partitions_response::CreatePartitionsTopicResult;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::create_topics_response::{CreatableTopicConfigs, CreatableTopicResult};
use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::{
    BrokerId, CreatePartitionsRequest, CreatePartitionsResponse, CreateTopicsRequest, CreateTopicsResponse,
    DeleteTopicsRequest, DeleteTopicsResponse, TopicName,
};
use uuid::Uuid;

use crate::apis::{Api, api};
use crate::call::{Call, text, uuid};
use crate::configs::source_code;
use crate::errors::Refusal;
use crate::shape::Shape::{self, FewRows, List, Rows, Since, Text, Until};
use crate::shape::{BOOL, I16, I32, UUID};

const CREATE: &[Shape] =
    &[FewRows(&[Text, I32, I16, Rows(&[I32, List(&I32)]), Rows(&[Text, Text])]), I32, BOOL];
const DELETE: &[Shape] = &[Since(6, &Rows(&[Text, UUID])), Until(5, &List(&Text)), I32];
const GROW: &[Shape] = &[FewRows(&[Text, I32, Rows(&[List(&I32)])]), I32, BOOL];

pub(crate) const APIS: &[Api] = &[
    api!(CreateTopics, CreateTopicsRequest, 2..=7, CREATE, create_topics),
    api!(DeleteTopics, DeleteTopicsRequest, 1..=6, DELETE, delete_topics),
    api!(CreatePartitions, CreatePartitionsRequest, 0..=3, GROW, create_partitions),
];

const TOPIC_NOT_AUTHORIZED: i16 = 29;

/// How many of one request's changes are in flight together.
pub(crate) const AT_ONCE: usize = 16;

/// Serves each item that the request names once, and refuses once each that it names more often.
pub(crate) async fn each_once<T, K: Eq + Hash, R, F: Future<Output = R>>(
    items: Vec<T>,
    key: impl Fn(&T) -> K,
    serve: impl Fn(T, Result<(), Refusal>) -> F,
) -> Vec<R> {
    let mut times_named: HashMap<K, usize> = HashMap::new();
    items.iter().for_each(|item| *times_named.entry(key(item)).or_default() += 1);
    let mut distinct = Vec::new();
    for item in items {
        match times_named.remove(&key(&item)) {
            Some(1) => distinct.push((item, Ok(()))),
            Some(_) => distinct.push((item, Err(invalid("the request names this more than once")))),
            None => {}
        }
    }
    // A call takes kilobytes, so each is made only when its turn comes.
    stream::iter(distinct).map(|(item, once)| serve(item, once)).buffered(AT_ONCE).collect().await
}

pub(crate) fn invalid(message: &str) -> Refusal {
    Refusal::new(ResponseError::InvalidRequest, message)
}

fn placement(brokers: &[BrokerId]) -> Placement {
    Placement { replicas: brokers.iter().map(|id| id.0).collect() }
}

async fn create_topics(call: &Call, request: CreateTopicsRequest) -> CreateTopicsResponse {
    let validate_only = request.validate_only;
    let create = |topic: CreatableTopic, once: Result<(), Refusal>| async move {
        let name = topic.name.clone();
        let outcome = async {
            once?;
            create_topic(call, topic, validate_only).await
        }
        .await;
        let (code, message) = Refusal::of(&outcome);
        outcome.unwrap_or_default().with_name(name).with_error_code(code).with_error_message(message)
    };
    CreateTopicsResponse::default()
        .with_topics(each_once(request.topics, |topic| topic.name.clone(), create).await)
}

async fn create_topic(
    call: &Call,
    mut topic: CreatableTopic,
    validate_only: bool,
) -> Result<CreatableTopicResult, Refusal> {
    let mut configs = BTreeMap::new();
    for config in &topic.configs {
        let null = || Refusal::new(ResponseError::InvalidConfig, "a topic's config may not be null");
        configs.insert(config.name.to_string(), config.value.as_ref().ok_or_else(null)?.to_string());
    }
    topic.assignments.sort_by_key(|assignment| assignment.partition_index);
    if topic.assignments.iter().zip(0..).any(|(assignment, index)| assignment.partition_index != index) {
        return Err(Refusal::new(
            ResponseError::InvalidReplicaAssignment,
            "partitions are numbered from 0, with no gaps",
        ));
    }
    let request = v1::CreateTopicRequest {
        name: topic.name.to_string(),
        partitions: Some(topic.num_partitions).filter(|count| *count != -1),
        replication_factor: Some(topic.replication_factor.into()).filter(|factor| *factor != -1),
        placements: topic.assignments.iter().map(|assignment| placement(&assignment.broker_ids)).collect(),
        configs,
        validate_only,
        ..Default::default()
    };
    let (response, created) = call.gateway.create_topic(&call.caller, request).await?;
    // Kafka's response has no place for a warning.
    response.warnings.iter().filter(|_| !validate_only).for_each(|warning| tracing::warn!("{warning}"));

    let result = CreatableTopicResult::default().with_topic_id(uuid(TopicId::try_from(&created.id)?));
    if !call.image().allows(&call.caller, Operation::DescribeConfigs, Resource::Topic(&topic.name)) {
        let code = if call.version >= 5 { TOPIC_NOT_AUTHORIZED } else { 0 };
        return Ok(result.with_topic_config_error_code(code));
    }
    let configs = created.configs.into_iter().map(|entry| {
        let config = CreatableTopicConfigs::default().with_config_source(source_code(entry.source()));
        config.with_name(entry.name.into()).with_value(Some(entry.value.into()))
    });
    Ok(result
        .with_num_partitions(created.partition_count)
        .with_replication_factor(created.replication_factor as i16)
        .with_configs(Some(configs.collect())))
}

async fn delete_topics(call: &Call, request: DeleteTopicsRequest) -> DeleteTopicsResponse {
    let by_name = request.topic_names.into_iter().map(|name| (Some(name), Uuid::nil()));
    let topics =
        by_name.chain(request.topics.into_iter().map(|topic| (topic.name, topic.topic_id))).collect();
    let delete = |(name, id): (Option<TopicName>, Uuid), once: Result<(), Refusal>| async move {
        let mut result = DeletableTopicResult::default().with_name(name).with_topic_id(id);
        let outcome = async {
            once?;
            delete_topic(call, &mut result).await
        }
        .await;
        (result.error_code, result.error_message) = Refusal::of(&outcome);
        result
    };
    DeleteTopicsResponse::default().with_responses(each_once(topics, Clone::clone, delete).await)
}

/// Deletes the topic that `named` has the name or the id of, and fills in the other.
async fn delete_topic(call: &Call, named: &mut DeletableTopicResult) -> Result<(), Refusal> {
    let image = call.image();
    let (topic, unknown) = match (&named.name, named.topic_id.is_nil()) {
        (Some(name), true) => {
            (call.topic_named(&image, name, Operation::Delete)?, ResponseError::UnknownTopicOrPartition)
        }
        (None, false) => {
            (call.topic_with_id(&image, named.topic_id, Operation::Delete)?, ResponseError::UnknownTopicId)
        }
        _ => return Err(invalid("give either a topic's name or its id")),
    };
    if !image.cluster_settings().delete_topics {
        // Clients before version 3 do not know the code for it.
        let code = if call.version < 3 {
            ResponseError::InvalidRequest
        } else {
            ResponseError::TopicDeletionDisabled
        };
        return Err(Refusal::new(code, "no topic may be deleted while delete.topic.enable is false"));
    }
    named.name = Some(TopicName(text(&topic.name)));
    named.topic_id = uuid(topic.id);
    let request =
        v1::DeleteTopicRequest { name: topic.name.clone(), id: topic.id.to_bytes(), ..Default::default() };
    match call.gateway.alter(&call.caller, Alteration::DeleteTopic(request)).await {
        Err(error) if error.code() == ErrorCode::UnknownTopic => Err(unknown.into()),
        outcome => Ok(outcome.map(drop)?),
    }
}

async fn create_partitions(call: &Call, request: CreatePartitionsRequest) -> CreatePartitionsResponse {
    let validate_only = request.validate_only;
    let grow = |topic: CreatePartitionsTopic, once: Result<(), Refusal>| async move {
        let request = v1::AddPartitionsRequest {
            topic: topic.name.to_string(),
            total_partitions: topic.count,
            placements: topic.assignments.iter().flatten().map(|one| placement(&one.broker_ids)).collect(),
            validate_only,
            request_id: String::new(),
        };
        let outcome = async {
            once?;
            call.topic_named(&call.image(), &request.topic, Operation::Alter)?;
            Ok(call.gateway.alter(&call.caller, Alteration::AddPartitions(request)).await?)
        };
        let (code, message) = Refusal::of(&outcome.await);
        CreatePartitionsTopicResult::default()
            .with_name(topic.name)
            .with_error_code(code)
            .with_error_message(message)
    };
    CreatePartitionsResponse::default()
        .with_results(each_once(request.topics, |topic| topic.name.clone(), grow).await)
}
