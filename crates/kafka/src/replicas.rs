//! Moving replicas and electing leaders.

use std::collections::{BTreeMap, BTreeSet};

use anabranch_api::internal::operate_request::Operation;
use anabranch_api::v1::{self, ElectionType, PartitionSelector};
use anabranch_api::{Error, NodeId};
use anabranch_cluster::security::Operation as Right;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::alter_partition_reassignments_response::{
    ReassignablePartitionResponse, ReassignableTopicResponse,
};
use kafka_protocol::messages::elect_leaders_response::{PartitionResult, ReplicaElectionResult};
use kafka_protocol::messages::list_partition_reassignments_response::{
    OngoingPartitionReassignment, OngoingTopicReassignment,
};
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest, AlterPartitionReassignmentsResponse, BrokerId, ElectLeadersRequest,
    ElectLeadersResponse, ListPartitionReassignmentsRequest, ListPartitionReassignmentsResponse, TopicName,
};

use crate::apis::{Api, api};
use crate::call::{Call, text, topic_named};
use crate::errors::Refusal;
use crate::shape::Shape::{self, List, Rows, Since, Text};
use crate::shape::{BOOL, I8, I32};
use crate::topics::invalid;

const ALTER: &[Shape] = &[I32, Since(1, &BOOL), Rows(&[Text, Rows(&[I32, List(&I32)])])];
const LIST: &[Shape] = &[I32, Rows(&[Text, List(&I32)])];
const ELECT: &[Shape] = &[Since(1, &I8), Rows(&[Text, List(&I32)]), I32];

pub(crate) const APIS: &[Api] = &[
    api!(AlterPartitionReassignments, AlterPartitionReassignmentsRequest, 0..=1, ALTER, alter_reassignments),
    api!(ListPartitionReassignments, ListPartitionReassignmentsRequest, 0..=0, LIST, list_reassignments),
    api!(ElectLeaders, ElectLeadersRequest, 0..=2, ELECT, elect_leaders),
];

/// The most partitions that one of the gateway's operations may name.
const PER_OPERATION: usize = 5_000;

type Key = (TopicName, i32);
type Outcomes = BTreeMap<Key, Result<(), Refusal>>;

/// Does an operation on partitions, some at a time, and adds the outcome of each to `outcomes`.
async fn operate<T>(
    call: &Call,
    mut items: Vec<(Key, T)>,
    outcomes: &mut Outcomes,
    operation: impl Fn(&[(Key, T)]) -> Operation,
) {
    let image = call.image();
    items.retain(|(key, _)| {
        let is_known = topic_named(&image, &key.0).is_ok_and(|topic| topic.check_partition(key.1).is_ok());
        let unknown = || Refusal::new(ResponseError::UnknownTopicOrPartition, "there is no such partition");
        outcomes.insert(key.clone(), if is_known { Ok(()) } else { Err(unknown()) });
        is_known
    });
    for some in items.chunks(PER_OPERATION) {
        match call.gateway.operate(&call.caller, operation(some)).await {
            Ok(changes) => outcomes.extend(changes.refused.into_iter().filter_map(|refused| {
                Some((
                    (TopicName(text(&refused.topic)), refused.partition?),
                    Err(Error::from(refused.error?).into()),
                ))
            })),
            Err(error) => {
                let refusal = Refusal::from(error);
                outcomes.extend(some.iter().map(|(key, _)| (key.clone(), Err(refusal.clone()))));
            }
        }
    }
}

fn selectors(items: &[(Key, ())]) -> Vec<PartitionSelector> {
    let selector = |((topic, index), ()): &(Key, ())| PartitionSelector {
        topic: topic.to_string(),
        partitions: vec![*index],
    };
    items.iter().map(selector).collect()
}

fn by_topic<T>(
    outcomes: Outcomes,
    result: impl Fn(i32, &Result<(), Refusal>) -> T,
) -> BTreeMap<TopicName, Vec<T>> {
    let mut topics = BTreeMap::<_, Vec<_>>::new();
    for ((topic, index), outcome) in outcomes {
        topics.entry(topic).or_default().push(result(index, &outcome));
    }
    topics
}

async fn alter_reassignments(
    call: &Call,
    request: AlterPartitionReassignmentsRequest,
) -> AlterPartitionReassignmentsResponse {
    if let Err(refusal) = call.check_cluster(Right::Alter) {
        return AlterPartitionReassignmentsResponse::default()
            .with_error_code(refusal.code)
            .with_error_message(refusal.message);
    }
    let mut asked = BTreeMap::new();
    for topic in request.topics {
        asked.extend(
            topic.partitions.into_iter().map(|one| ((topic.name.clone(), one.partition_index), one.replicas)),
        );
    }
    let mut starts = Vec::new();
    let mut cancels = Vec::new();
    let mut outcomes = Outcomes::new();
    for (key, replicas) in asked {
        match replicas {
            Some(replicas) => starts.push((key, replicas)),
            None => cancels.push((key, ())),
        }
    }
    let keep_replication_factor = !request.allow_replication_factor_change;
    let start = |some: &[(Key, Vec<BrokerId>)]| {
        let moves = some.iter().map(|((topic, partition), replicas)| v1::ReplicaMove {
            topic: topic.to_string(),
            partition: *partition,
            replicas: replicas.iter().map(|id| id.0).collect(),
        });
        Operation::MoveReplicas(v1::MoveReplicasRequest {
            moves: moves.collect(),
            keep_replication_factor,
            ..Default::default()
        })
    };
    let cancel = |some: &[(Key, ())]| {
        Operation::CancelMoves(v1::CancelMovesRequest { selectors: selectors(some), ..Default::default() })
    };
    operate(call, starts, &mut outcomes, start).await;
    operate(call, cancels, &mut outcomes, cancel).await;

    let topics = by_topic(outcomes, |index, outcome| {
        let (code, message) = Refusal::of(outcome);
        ReassignablePartitionResponse::default()
            .with_partition_index(index)
            .with_error_code(code)
            .with_error_message(message)
    });
    let topics = topics.into_iter().map(|(name, partitions)| {
        ReassignableTopicResponse::default().with_name(name).with_partitions(partitions)
    });
    AlterPartitionReassignmentsResponse::default()
        .with_allow_replication_factor_change(request.allow_replication_factor_change)
        .with_error_message(None)
        .with_responses(topics.collect())
}

async fn list_reassignments(
    call: &Call,
    request: ListPartitionReassignmentsRequest,
) -> ListPartitionReassignmentsResponse {
    if let Err(refusal) = call.check_cluster(Right::Describe) {
        return ListPartitionReassignmentsResponse::default()
            .with_error_code(refusal.code)
            .with_error_message(refusal.message);
    }
    let image = call.image();
    let asked: Option<BTreeSet<_>> = request.topics.as_ref().map(|topics| {
        let known =
            topics.iter().filter_map(|asked| Some((image.topic(&asked.name)?.id, &asked.partition_indexes)));
        known.flat_map(|(topic, indexes)| indexes.iter().map(move |index| (topic, *index))).collect()
    });
    let ids = |ids: &[NodeId]| ids.iter().map(|id| BrokerId(id.0)).collect();
    let topics = image.topics.values().filter(|_| !image.is_restoring()).filter_map(|topic| {
        let moving = topic.indexed().filter(|(index, partition)| {
            partition.is_moving() && asked.as_ref().is_none_or(|asked| asked.contains(&(topic.id, *index)))
        });
        let partitions = moving.map(|(index, partition)| {
            OngoingPartitionReassignment::default()
                .with_partition_index(index)
                .with_replicas(ids(&partition.replicas))
                .with_adding_replicas(ids(&partition.adding_replicas))
                .with_removing_replicas(ids(&partition.removing_replicas))
        });
        let partitions = Some(partitions.collect::<Vec<_>>()).filter(|partitions| !partitions.is_empty())?;
        Some(
            OngoingTopicReassignment::default()
                .with_name(TopicName(text(&topic.name)))
                .with_partitions(partitions),
        )
    });
    ListPartitionReassignmentsResponse::default().with_error_message(None).with_topics(topics.collect())
}

async fn elect_leaders(call: &Call, request: ElectLeadersRequest) -> ElectLeadersResponse {
    let election = match request.election_type {
        0 => ElectionType::Preferred,
        1 => ElectionType::Unclean,
        _ => ElectionType::Unspecified,
    };
    let mut asked = BTreeMap::new();
    for topic in request.topic_partitions.iter().flatten() {
        asked.extend(topic.partitions.iter().map(|index| ((topic.topic.clone(), *index), ())));
    }
    let allowed = call.check_cluster(Right::Alter);
    let is_for_all = request.topic_partitions.is_none() && allowed.is_ok();
    for topic in call.image().topics.values().filter(|_| is_for_all) {
        let name = TopicName(text(&topic.name));
        let in_need = topic.indexed().filter(|(_, one)| match election {
            ElectionType::Unclean => one.leader.is_none(),
            _ => one.leader.as_ref() != one.replicas.first(),
        });
        asked.extend(in_need.map(|(index, _)| ((name.clone(), index), ())));
    }
    let mut outcomes = Outcomes::new();
    if allowed.is_err() {
        outcomes.extend(asked.into_keys().map(|key| (key, allowed.clone())));
    } else if election == ElectionType::Unspecified {
        let refusal = invalid("an election is preferred (0) or unclean (1)");
        outcomes.extend(asked.into_keys().map(|key| (key, Err(refusal.clone()))));
    } else {
        let elect = |some: &[(Key, ())]| {
            Operation::ElectLeaders(v1::ElectLeadersRequest {
                r#type: election.into(),
                selectors: selectors(some),
                ..Default::default()
            })
        };
        operate(call, asked.into_iter().collect(), &mut outcomes, elect).await;
    }
    outcomes.retain(|_, outcome| {
        !is_for_all || Refusal::of(outcome).0 != ResponseError::ElectionNotNeeded.code()
    });

    let topics = by_topic(outcomes, |index, outcome| {
        let (mut code, message) = Refusal::of(outcome);
        // Kafka has a code for each type of election that finds no candidate.
        if election == ElectionType::Preferred && code == ResponseError::EligibleLeadersNotAvailable.code() {
            code = ResponseError::PreferredLeaderNotAvailable.code();
        }
        PartitionResult::default().with_partition_id(index).with_error_code(code).with_error_message(message)
    });
    let topics = topics.into_iter().map(|(name, results)| {
        ReplicaElectionResult::default().with_topic(name).with_partition_result(results)
    });
    let code = if call.version >= 1 { Refusal::of(&allowed).0 } else { 0 };
    ElectLeadersResponse::default().with_error_code(code).with_replica_election_results(topics.collect())
}
