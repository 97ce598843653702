//! The table's rows for Kafka's protocol.

use std::fmt::Debug;

use anabranch_client::AclOperation;
use anabranch_client::AclOperation::*;
use anabranch_testkit::Wire;
use anabranch_testkit::wire::requests::{batch, creatable, text};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Decodable, HeaderVersion, Request};
use uuid::Uuid;

use super::rights::{
    CLOSED, GROUP, Login, ORDERS, On, READERS, Row, TELLER, TRANSACTIONAL_ID, transactional_batch,
};
use super::{log_in, wire_topic};
use crate::support::TOPIC;

/// A message with these fields, and the others at their defaults.
macro_rules! with {
    ($($path:ident)::+ { $($field:ident: $value:expr),* $(,)? }) => {
        anabranch_api::message!($($path)::+ { $($field: $value),* })
    };
}

fn api<R>(version: i16, rights: impl Into<Vec<(AclOperation, On)>>, request: R) -> Row
where
    R: Request<Response: Debug> + Clone + 'static,
{
    api_with_topic_id(version, rights, move |_| request.clone())
}

/// For a request that names the topic by its id.
fn api_with_topic_id<R>(
    version: i16,
    rights: impl Into<Vec<(AclOperation, On)>>,
    request: impl Fn(Uuid) -> R + 'static,
) -> Row
where
    R: Request<Response: Debug> + 'static,
{
    let call = move |visit: super::rights::Visit| {
        let request = request(Uuid::from_slice(&visit.topic_id).unwrap());
        Box::pin(async move {
            let mut wire = Wire::connect(&visit.address).await;
            match &visit.login {
                Login::Nothing => {}
                Login::Password => assert_eq!(log_in(&mut wire, "ann", super::PASSWORD).await.error_code, 0),
                Login::Token(token) => {
                    assert_eq!(super::log_in_with_token(&mut wire, token).await.error_code, 0)
                }
            }
            wire.send(version, &request).await;
            let Some(mut frame) = wire.receive_raw().await else { return CLOSED.to_owned() };
            ResponseHeader::decode(&mut frame, R::Response::header_version(version)).unwrap();
            format!("{:?}", R::Response::decode(&mut frame, version).unwrap())
        }) as _
    };
    let name = format!("{:?}", ApiKey::try_from(R::KEY).unwrap());
    Row { name, rights: rights.into(), shows: None, needs_user: true, call: Box::new(call) }
}

fn orders() -> TopicName {
    text(TOPIC).into()
}

fn readers() -> GroupId {
    text(GROUP).into()
}

pub(super) fn rows() -> Vec<Row> {
    [records(), topics(), groups(), share_groups(), transactions(), cluster()].into_iter().flatten().collect()
}

fn records() -> Vec<Row> {
    use {delete_records_request as trim, offset_for_leader_epoch_request as epoch};
    let topic = wire_topic();
    let epochs = with!(epoch::OffsetForLeaderTopic { topic: orders(), partitions: vec![Default::default()] });
    let trimmed = with!(trim::DeleteRecordsTopic { name: orders(), partitions: vec![Default::default()] });
    vec![
        api(12, [(Write, ORDERS)], topic.produce(0, batch(&["7"]))),
        api(4, [(Write, ORDERS)], with!(InitProducerIdRequest { transactional_id: None })),
        api(12, [(Read, ORDERS)], topic.fetch(&[(0, 0)])),
        api(9, [(Describe, ORDERS)], topic.list_offsets(0, -1)),
        api(4, [(Describe, ORDERS)], with!(OffsetForLeaderEpochRequest { topics: vec![epochs] })),
        api(2, [(Delete, ORDERS)], with!(DeleteRecordsRequest { topics: vec![trimmed] })),
    ]
}

fn topics() -> Vec<Row> {
    use describe_configs_request::DescribeConfigsResource as Described;
    use {alter_configs_request as replace, incremental_alter_configs_request as edit};
    let scratch = On::Topic("scratch");
    let named = with!(describe_topic_partitions_request::TopicRequest { name: orders() });
    let grown = with!(create_partitions_request::CreatePartitionsTopic { name: orders() });
    let described = with!(Described { resource_type: 2, resource_name: text(TOPIC) });
    let replaced = with!(replace::AlterConfigsResource { resource_type: 2, resource_name: text(TOPIC) });
    let edited = with!(edit::AlterConfigsResource { resource_type: 2, resource_name: text(TOPIC) });
    vec![
        api(12, [(Describe, ORDERS)], wire_topic().metadata()),
        api(12, [(Describe, ORDERS)], with!(MetadataRequest { topics: None })).showing(TOPIC),
        api(0, [(Describe, ORDERS)], with!(DescribeTopicPartitionsRequest { topics: vec![named] })),
        api(0, [(Describe, ORDERS)], DescribeTopicPartitionsRequest::default()).showing(TOPIC),
        api(
            7,
            [(Create, scratch)],
            with!(CreateTopicsRequest { topics: vec![creatable("scratch", 1, &[])] }),
        ),
        api(5, [(Delete, scratch)], with!(DeleteTopicsRequest { topic_names: vec![text("scratch").into()] })),
        api(3, [(Alter, ORDERS)], with!(CreatePartitionsRequest { topics: vec![grown] })),
        api(4, [(DescribeConfigs, ORDERS)], with!(DescribeConfigsRequest { resources: vec![described] })),
        api(
            2,
            [(AlterConfigs, ORDERS)],
            with!(AlterConfigsRequest { resources: vec![replaced], validate_only: true }),
        ),
        api(1, [(AlterConfigs, ORDERS)], with!(IncrementalAlterConfigsRequest { resources: vec![edited] })),
    ]
}

fn groups() -> Vec<Row> {
    use {offset_commit_request as commit, offset_delete_request as delete, offset_fetch_request as fetch};
    let committed =
        with!(commit::OffsetCommitRequestTopic { name: orders(), partitions: vec![Default::default()] });
    let fetched = with!(fetch::OffsetFetchRequestTopic { name: orders(), partition_indexes: vec![0] });
    let deleted =
        with!(delete::OffsetDeleteRequestTopic { name: orders(), partitions: vec![Default::default()] });
    let beat = with!(ConsumerGroupHeartbeatRequest {
        group_id: readers(),
        subscribed_topic_names: Some(vec![orders()])
    });
    let read = (Read, READERS);
    let describe = (Describe, READERS);
    vec![
        api(3, [describe], with!(FindCoordinatorRequest { key: text(GROUP) })),
        api(7, [read], with!(JoinGroupRequest { group_id: readers() })),
        api(5, [read], with!(SyncGroupRequest { group_id: readers() })),
        api(4, [read], with!(HeartbeatRequest { group_id: readers() })),
        api(2, [read], with!(LeaveGroupRequest { group_id: readers() })),
        api(5, [describe], with!(DescribeGroupsRequest { groups: vec![readers()] })),
        api(1, [read, (Describe, ORDERS)], beat),
        api(
            1,
            [describe, (Describe, ORDERS)],
            with!(ConsumerGroupDescribeRequest { group_ids: vec![readers()] }),
        )
        .showing(TOPIC),
        api(
            8,
            [(Read, On::Group("idle")), (Read, ORDERS)],
            with!(OffsetCommitRequest { group_id: text("idle").into(), topics: vec![committed] }),
        ),
        api(
            7,
            [describe, (Describe, ORDERS)],
            with!(OffsetFetchRequest { group_id: readers(), topics: Some(vec![fetched]) }),
        ),
        api(
            0,
            [(Delete, READERS), (Read, ORDERS)],
            with!(OffsetDeleteRequest { group_id: readers(), topics: vec![deleted] }),
        ),
        api(4, [describe], ListGroupsRequest::default()).showing(GROUP),
        api(2, [(Delete, READERS)], with!(DeleteGroupsRequest { groups_names: vec![readers()] })),
    ]
}

fn share_groups() -> Vec<Row> {
    use {
        alter_share_group_offsets_request as alter, delete_share_group_offsets_request as delete,
        describe_share_group_offsets_request as offsets, share_fetch_request as fetch,
    };
    let on_workers = On::Group("workers");
    let on_idle = On::Group("idle-workers");
    let workers = || GroupId(text("workers"));
    let idle = || GroupId(text("idle-workers"));
    let beat = with!(ShareGroupHeartbeatRequest {
        group_id: workers(),
        member_id: text("member"),
        subscribed_topic_names: Some(vec![orders()])
    });
    let fetch = move |topic_id| {
        let topic = with!(fetch::FetchTopic { topic_id: topic_id, partitions: vec![Default::default()] });
        with!(ShareFetchRequest {
            group_id: Some(workers()),
            member_id: Some(text("member")),
            max_records: 1,
            topics: vec![topic]
        })
    };
    let acknowledge =
        with!(ShareAcknowledgeRequest { group_id: Some(workers()), member_id: Some(text("member")) });
    let asked =
        with!(offsets::DescribeShareGroupOffsetsRequestTopic { topic_name: orders(), partitions: vec![0] });
    let describe_offsets = |topics| {
        let group =
            with!(offsets::DescribeShareGroupOffsetsRequestGroup { group_id: workers(), topics: topics });
        with!(DescribeShareGroupOffsetsRequest { groups: vec![group] })
    };
    let altered = with!(alter::AlterShareGroupOffsetsRequestTopic {
        topic_name: orders(),
        partitions: vec![Default::default()]
    });
    let deleted = with!(delete::DeleteShareGroupOffsetsRequestTopic { topic_name: orders() });
    let describing = [(Describe, on_workers), (Describe, ORDERS)];
    // The heartbeat makes the group that the rows after it need, and the alteration makes the idle one.
    vec![
        api(1, [(Read, on_workers), (Describe, ORDERS)], beat),
        api(1, describing, with!(ShareGroupDescribeRequest { group_ids: vec![workers()] })).showing(TOPIC),
        api(1, describing, describe_offsets(Some(vec![asked]))),
        api(1, describing, describe_offsets(None)).showing(TOPIC),
        api_with_topic_id(2, [(Read, on_workers), (Read, ORDERS)], fetch),
        api(2, [(Read, on_workers)], acknowledge),
        api(
            0,
            [(Read, on_idle), (Read, ORDERS)],
            with!(AlterShareGroupOffsetsRequest { group_id: idle(), topics: vec![altered] }),
        ),
        api(
            0,
            [(Delete, on_idle), (Read, ORDERS)],
            with!(DeleteShareGroupOffsetsRequest { group_id: idle(), topics: vec![deleted] }),
        ),
    ]
}

fn transactions() -> Vec<Row> {
    use {txn_offset_commit_request as commit, write_txn_markers_request as mark};
    let id = || TransactionalId(text(TRANSACTIONAL_ID));
    let added =
        with!(add_partitions_to_txn_request::AddPartitionsToTxnTopic { name: orders(), partitions: vec![0] });
    let committed =
        with!(commit::TxnOffsetCommitRequestTopic { name: orders(), partitions: vec![Default::default()] });
    let marked = with!(mark::WritableTxnMarkerTopic { name: orders(), partition_indexes: vec![0] });
    let marker = with!(mark::WritableTxnMarker { topics: vec![marked] });
    let described =
        with!(describe_producers_request::TopicRequest { name: orders(), partition_indexes: vec![0] });
    let write = (Write, TELLER);
    let describe = (Describe, TELLER);
    vec![
        api(3, [describe], with!(FindCoordinatorRequest { key: text(TRANSACTIONAL_ID), key_type: 1 })),
        api(5, [write], with!(InitProducerIdRequest { transactional_id: Some(id()) })),
        api(
            3,
            [write, (Write, ORDERS)],
            with!(AddPartitionsToTxnRequest {
                v3_and_below_transactional_id: id(),
                v3_and_below_topics: vec![added]
            }),
        ),
        api(
            12,
            [write, (Write, ORDERS)],
            wire_topic().produce(0, transactional_batch()).with_transactional_id(Some(id())),
        ),
        api(
            4,
            [write, (Read, READERS)],
            with!(AddOffsetsToTxnRequest { transactional_id: id(), group_id: readers() }),
        ),
        api(
            5,
            [write, (Read, READERS), (Read, ORDERS)],
            with!(TxnOffsetCommitRequest {
                transactional_id: id(),
                group_id: readers(),
                topics: vec![committed]
            }),
        ),
        api(5, [write], with!(EndTxnRequest { transactional_id: id() })),
        api(1, [(Alter, On::Cluster)], with!(WriteTxnMarkersRequest { markers: vec![marker] })),
        api(0, [(Read, ORDERS)], with!(DescribeProducersRequest { topics: vec![described] })),
        api(0, [describe], with!(DescribeTransactionsRequest { transactional_ids: vec![id()] })),
        api(1, [describe], ListTransactionsRequest::default()).showing(TRANSACTIONAL_ID),
    ]
}

fn cluster() -> Vec<Row> {
    let look = [(Describe, On::Cluster)];
    let change = [(Alter, On::Cluster)];
    let moved = with!(alter_replica_log_dirs_request::AlterReplicaLogDirTopic {
        name: orders(),
        partitions: vec![0]
    });
    let dir = with!(alter_replica_log_dirs_request::AlterReplicaLogDir { topics: vec![moved] });
    let described = with!(describe_configs_request::DescribeConfigsResource {
        resource_type: 32,
        resource_name: text(GROUP)
    });
    let edited = with!(incremental_alter_configs_request::AlterConfigsResource {
        resource_type: 32,
        resource_name: text(GROUP)
    });
    vec![
        api(3, [], ApiVersionsRequest::default()).open_to_strangers(),
        api(1, [], SaslHandshakeRequest::default()).open_to_strangers(),
        api(2, [], SaslAuthenticateRequest::default()).open_to_strangers(),
        api(1, [], DescribeClusterRequest::default()),
        api(4, look, DescribeLogDirsRequest::default()),
        api(2, change, with!(AlterReplicaLogDirsRequest { dirs: vec![dir] })),
        api(2, look, DescribeQuorumRequest::default()),
        api(2, change, UpdateFeaturesRequest::default()),
        api(1, [(DescribeConfigs, On::Cluster)], ListConfigResourcesRequest::default()),
        api(4, [(DescribeConfigs, READERS)], with!(DescribeConfigsRequest { resources: vec![described] })),
        api(1, [(AlterConfigs, READERS)], with!(IncrementalAlterConfigsRequest { resources: vec![edited] })),
        api(0, look, ListPartitionReassignmentsRequest::default()),
        api(0, change, AlterPartitionReassignmentsRequest::default()),
        api(2, change, ElectLeadersRequest::default()),
        api(0, look, DescribeUserScramCredentialsRequest::default()),
        api(0, change, with!(AlterUserScramCredentialsRequest { deletions: vec![Default::default()] })),
        api(3, look, DescribeAclsRequest::default()),
        api(3, change, with!(CreateAclsRequest { creations: vec![Default::default()] })),
        api(3, change, with!(DeleteAclsRequest { filters: vec![Default::default()] })),
        api(1, [(DescribeConfigs, On::Cluster)], DescribeClientQuotasRequest::default()),
        api(
            1,
            [(AlterConfigs, On::Cluster)],
            with!(AlterClientQuotasRequest { entries: vec![Default::default()] }),
        ),
    ]
}
