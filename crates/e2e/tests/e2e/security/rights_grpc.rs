//! The table's rows for gRPC.

use std::fmt::Debug;

use anabranch_api::v1::AclOperation::*;
use anabranch_api::v1::admin_service_client::AdminServiceClient as Admin;
use anabranch_api::v1::batch_service_client::BatchServiceClient as Batch;
use anabranch_api::v1::cluster_service_client::ClusterServiceClient as Cluster;
use anabranch_api::v1::group_service_client::GroupServiceClient as Group;
use anabranch_api::v1::mirror_service_client::MirrorServiceClient as Mirror;
use anabranch_api::v1::queue_service_client::QueueServiceClient as Queue;
use anabranch_api::v1::record_service_client::RecordServiceClient as Record;
use anabranch_api::v1::schema_service_client::SchemaServiceClient as Schema;
use anabranch_api::v1::security_service_client::SecurityServiceClient as Security;
use anabranch_api::v1::share_service_client::ShareServiceClient as Share;
use anabranch_api::v1::transaction_service_client::TransactionServiceClient as Transaction;
use anabranch_api::v1::*;
use anabranch_client::Client;
use anabranch_testkit::wire::requests::batch;
use futures_util::{Stream, StreamExt, stream};
use tonic::{Response, Status, Streaming};

use super::rights::{
    GROUP, Login, ORDERS, On, READERS, Row, TELLER, TRANSACTIONAL_ID, Visit, transactional_batch,
};
use crate::schemas::SUBJECT;
use crate::support::TOPIC;

/// The same for `AdminService` with `CreateTopic`, and for `Admin` with `create_topic`.
pub(super) fn key(service: &str, method: &str) -> String {
    format!("{}/{}", service.trim_end_matches("Service"), method.replace('_', "").to_lowercase())
}

/// A row: the stub and its method, the rights, the request, and for a stream how many responses to look at.
macro_rules! rpc {
    ($stub:ident.$method:ident, $rights:expr) => { rpc!($stub.$method, $rights, Default::default(), |_|, unary) };
    ($stub:ident.$method:ident, $rights:expr, $request:ident { $($field:ident: $value:expr),* }) => {
        rpc!($stub.$method, $rights, anabranch_api::message!($request { $($field: $value),* }), |_|, unary)
    };
    ($stub:ident.$method:ident, $rights:expr, $request:expr, |$visit:pat_param|, $look:expr) => {
        Row {
            name: key(stringify!($stub), stringify!($method)),
            rights: $rights.into(),
            shows: None,
            needs_user: true,
            call: Box::new(|visit| Box::pin(async move {
                let ($visit, mut stub) = (&visit, $stub::new(anabranch_transport::channel(&visit.address).unwrap()));
                $look(stub.$method(signed(&visit, $request)).await).await
            })),
        }
    };
}

fn signed<T>(visit: &Visit, message: T) -> tonic::Request<T> {
    let client = Client::builder(&visit.address).build_unconnected().unwrap();
    match &visit.login {
        Login::Nothing => client.request(message),
        Login::Password => client.with_credentials("ann", super::PASSWORD).request(message),
        Login::Token(token) => client.with_token(token).unwrap().request(message),
    }
}

async fn unary<T: Debug>(outcome: Result<Response<T>, Status>) -> String {
    format!("{:?}", outcome.map(Response::into_inner).map_err(anabranch_api::Error::from))
}

async fn first<const N: usize, T: Debug>(outcome: Result<Response<Streaming<T>>, Status>) -> String {
    let responses = match outcome {
        Ok(responses) => responses.into_inner().take(N).collect().await,
        Err(status) => vec![Err(status)],
    };
    format!("{:?}", Vec::from_iter(responses.into_iter().map(|one| one.map_err(anabranch_api::Error::from))))
}

/// A stream that sends one request, and stays open.
fn opening<T: Send>(request: T) -> impl Stream<Item = T> + Send {
    stream::iter([request]).chain(stream::pending())
}

fn partitions() -> TopicPartitions {
    TopicPartitions { topic: TOPIC.into(), partitions: vec![0] }
}

pub(super) fn rows() -> Vec<Row> {
    [topics(), records(), groups(), queues(), transactions(), cluster(), mirrors(), schemas(), security()]
        .into_iter()
        .flatten()
        .collect()
}

fn topics() -> Vec<Row> {
    let scratch = On::Topic("scratch");
    fn configs() -> Option<ConfigResource> {
        Some(ConfigResource { resource: Some(config_resource::Resource::Topic(TOPIC.into())) })
    }
    vec![
        rpc!(Admin.describe_cluster, []),
        rpc!(Admin.create_topic, [(Create, scratch)], CreateTopicRequest { name: "scratch".into() }),
        rpc!(Admin.delete_topic, [(Delete, scratch)], DeleteTopicRequest { name: "scratch".into() }),
        rpc!(Admin.list_topics, [(Describe, ORDERS)]).showing(TOPIC),
        rpc!(Admin.describe_topic, [(Describe, ORDERS)], DescribeTopicRequest { name: TOPIC.into() }),
        rpc!(Admin.add_partitions, [(Alter, ORDERS)], AddPartitionsRequest { topic: TOPIC.into() }),
        rpc!(
            Admin.describe_configs,
            [(DescribeConfigs, ORDERS)],
            DescribeConfigsRequest { resource: configs() }
        ),
        rpc!(Admin.alter_configs, [(AlterConfigs, ORDERS)], AlterConfigsRequest { resource: configs() }),
        rpc!(Admin.list_offsets, [(Describe, ORDERS)], ListOffsetsRequest { topic: TOPIC.into() }),
        rpc!(
            Admin.delete_records,
            [(Delete, ORDERS)],
            DeleteRecordsRequest { topic: TOPIC.into(), before_offset: Some(0) }
        ),
    ]
}

fn subscription() -> Option<Subscription> {
    Some(Subscription { topics: vec![TOPIC.into()], pattern: String::new() })
}

fn records() -> Vec<Row> {
    fn produce(visit: &Visit) -> ProduceBatchesRequest {
        let batch =
            ProducedBatch { topic_id: visit.topic_id.clone(), batch: batch(&["7"]), ..Default::default() };
        ProduceBatchesRequest { batches: vec![batch], ..Default::default() }
    }
    fn fetch(visit: &Visit) -> FetchBatchesRequest {
        let cursor = FetchCursor { topic_id: visit.topic_id.clone(), ..Default::default() };
        FetchBatchesRequest { open: vec![cursor], ..Default::default() }
    }
    fn consume() -> ConsumeRequest {
        let start = consume_request::Start {
            group: "plain".into(),
            subscription: subscription(),
            ..Default::default()
        };
        ConsumeRequest { request: Some(consume_request::Request::Start(start)) }
    }
    vec![
        rpc!(Batch.init_producer, [(Write, ORDERS)]),
        rpc!(Batch.produce_batches, [(Write, ORDERS)], opening(produce(visit)), |visit|, first::<2, _>),
        rpc!(Batch.fetch_batches, [(Read, ORDERS)], opening(fetch(visit)), |visit|, first::<1, _>),
        rpc!(
            Record.produce,
            [(Write, ORDERS)],
            ProduceRequest { topic: TOPIC.into(), records: vec![NewRecord::default()] }
        ),
        rpc!(Record.consume, [(Read, ORDERS), (Read, On::Group("plain"))], opening(consume()), |_|, first::<1, _>),
    ]
}

fn groups() -> Vec<Row> {
    fn join() -> JoinGroupRequest {
        let group = "joined".into();
        let member_id = "member".into();
        let join =
            join_group_request::Join { group, member_id, subscription: subscription(), ..Default::default() };
        JoinGroupRequest { request: Some(join_group_request::Request::Join(join)) }
    }
    fn offsets() -> Vec<CommittedOffset> {
        vec![CommittedOffset { topic: TOPIC.into(), ..Default::default() }]
    }
    fn resets() -> Vec<OffsetReset> {
        vec![OffsetReset { partitions: Some(partitions()), target: Some(offset_reset::Target::Offset(0)) }]
    }
    let reading = [(Read, READERS), (Read, ORDERS)];
    vec![
        rpc!(Group.join_group, [(Read, On::Group("joined")), (Read, ORDERS)], opening(join()), |_|, first::<1, _>),
        rpc!(Group.commit_offsets, reading, CommitOffsetsRequest { group: GROUP.into(), offsets: offsets() }),
        rpc!(Group.reset_offsets, reading, ResetOffsetsRequest { group: GROUP.into(), resets: resets() }),
        rpc!(Group.pause_group, [(Read, READERS)], PauseGroupRequest { group: GROUP.into() }),
        rpc!(Group.resume_group, [(Read, READERS)], ResumeGroupRequest { group: GROUP.into() }),
        rpc!(Group.narrow_group, reading, NarrowGroupRequest { group: GROUP.into() }),
        rpc!(
            Group.fetch_offsets,
            [(Describe, READERS), (Describe, ORDERS)],
            FetchOffsetsRequest { group: GROUP.into(), topics: vec![partitions()] }
        ),
        rpc!(
            Group.delete_offsets,
            [(Delete, READERS), (Read, ORDERS)],
            DeleteOffsetsRequest { group: GROUP.into(), topics: vec![partitions()] }
        ),
        rpc!(Group.list_groups, [(Describe, READERS)]).showing(GROUP),
        rpc!(
            Group.describe_group,
            [(Describe, READERS), (Describe, ORDERS)],
            DescribeGroupRequest { group: GROUP.into(), with_lag_history: true }
        )
        .showing(TOPIC),
        rpc!(Group.delete_group, [(Delete, READERS)], DeleteGroupRequest { group: GROUP.into() }),
    ]
}

fn queues() -> Vec<Row> {
    const SHARERS: &str = "sharers";
    fn receive() -> impl Stream<Item = ReceiveRequest> {
        let start =
            receive_request::Start { group: SHARERS.into(), topics: vec![TOPIC.into()], max_in_flight: 0 };
        stream::iter([ReceiveRequest { request: Some(receive_request::Request::Start(start)) }])
    }
    fn fetch(visit: &Visit) -> impl Stream<Item = ShareFetchRequest> + use<> {
        use share_fetch_request::{Fetch, Request, Start};
        let partitions = vec![SharePartition { topic_id: visit.topic_id.clone(), partition: 0 }];
        let start = Request::Start(Start { group: SHARERS.into() });
        let fetch = Request::Fetch(Fetch { partitions, max_records: 1, max_wait_ms: 0 });
        stream::iter([start, fetch].map(|request| ShareFetchRequest { request: Some(request) }))
    }
    let group = (Read, On::Group(SHARERS));
    vec![
        rpc!(Queue.receive, [group, (Read, ORDERS)], receive(), |_|, first::<1, _>),
        rpc!(
            Share.share_heartbeat,
            [group, (Describe, ORDERS)],
            ShareHeartbeatRequest {
                group: SHARERS.into(),
                member_id: "member".into(),
                topics: vec![TOPIC.into()]
            }
        ),
        rpc!(Share.share_fetch, [group, (Read, ORDERS)], fetch(visit), |visit|, first::<1, _>),
    ]
}

fn transactions() -> Vec<Row> {
    fn producer() -> Option<TransactionalProducer> {
        Some(TransactionalProducer { transactional_id: TRANSACTIONAL_ID.into(), ..Default::default() })
    }
    fn offsets() -> Option<CommitOffsetsRequest> {
        let offsets = vec![CommittedOffset { topic: TOPIC.into(), ..Default::default() }];
        Some(CommitOffsetsRequest { group: GROUP.into(), offsets, ..Default::default() })
    }
    fn sequence() -> Option<ProducerSequence> {
        Some(ProducerSequence { transactional_id: TRANSACTIONAL_ID.into(), ..Default::default() })
    }
    fn produce(visit: &Visit) -> ProduceBatchesRequest {
        let topic_id = visit.topic_id.clone();
        let batch = transactional_batch();
        let batches = vec![ProducedBatch { topic_id, batch, ..Default::default() }];
        ProduceBatchesRequest { batches, transactional_id: TRANSACTIONAL_ID.into(), acks: 0 }
    }
    let write = (Write, TELLER);
    let describe = (Describe, TELLER);
    vec![
        rpc!(
            Transaction.init_transactions,
            [write],
            InitTransactionsRequest { transactional_id: TRANSACTIONAL_ID.into() }
        ),
        rpc!(Batch.produce_batches, [write, (Write, ORDERS)], opening(produce(visit)), |visit|, first::<2, _>),
        rpc!(
            Record.produce,
            [write, (Write, ORDERS)],
            ProduceRequest {
                topic: TOPIC.into(),
                partition: Some(0),
                sequence: sequence(),
                records: vec![NewRecord::default()]
            }
        ),
        rpc!(
            Transaction.add_offsets,
            [write, (Read, READERS), (Read, ORDERS)],
            AddOffsetsRequest { producer: producer(), offsets: offsets() }
        ),
        rpc!(Transaction.end_transaction, [write], EndTransactionRequest { producer: producer() }),
        rpc!(Transaction.abort_transaction, [write], AbortTransactionRequest { producer: producer() }),
        rpc!(Transaction.list_transactions, [describe]).showing(TRANSACTIONAL_ID),
        rpc!(
            Transaction.describe_transaction,
            [describe],
            DescribeTransactionRequest { transactional_id: TRANSACTIONAL_ID.into() }
        ),
        rpc!(Transaction.list_producers, [(Read, ORDERS)], ListProducersRequest { topic: TOPIC.into() }),
        rpc!(Transaction.abort_hanging_transaction, CHANGE),
    ]
}

const LOOK: [(AclOperation, On); 1] = [(Describe, On::Cluster)];
const CHANGE: [(AclOperation, On); 1] = [(Alter, On::Cluster)];

fn cluster() -> Vec<Row> {
    vec![
        rpc!(Cluster.describe_status, LOOK),
        rpc!(Cluster.list_moves, LOOK),
        rpc!(Cluster.move_replicas, CHANGE),
        rpc!(Cluster.cancel_moves, CHANGE),
        rpc!(Cluster.balance_replicas, CHANGE),
        rpc!(Cluster.elect_leaders, CHANGE),
        rpc!(Cluster.drain_broker, CHANGE),
        rpc!(Cluster.undrain_broker, CHANGE),
        rpc!(Cluster.remove_broker, CHANGE),
        rpc!(Cluster.accept_disk_loss, CHANGE),
        rpc!(Cluster.replace_metadata_node, CHANGE),
        rpc!(Cluster.add_metadata_nodes, CHANGE),
        rpc!(Cluster.remove_metadata_nodes, CHANGE),
        rpc!(Cluster.back_up_metadata, CHANGE, Default::default(), |_|, first::<1, _>),
        rpc!(Cluster.flush, CHANGE),
        rpc!(Cluster.finish_restore, CHANGE),
        rpc!(Cluster.raise_version, CHANGE),
    ]
}

fn mirrors() -> Vec<Row> {
    vec![
        rpc!(Mirror.list_mirrors, LOOK),
        rpc!(Mirror.describe_mirror, LOOK),
        rpc!(Mirror.create_mirror, CHANGE),
        rpc!(Mirror.alter_mirror, CHANGE),
        rpc!(Mirror.pause_mirror, CHANGE),
        rpc!(Mirror.resume_mirror, CHANGE),
        rpc!(Mirror.promote_mirror, CHANGE),
        rpc!(Mirror.return_group, CHANGE),
        rpc!(Mirror.delete_mirror, CHANGE),
    ]
}

fn schemas() -> Vec<Row> {
    let entries = On::Topic(anabranch_api::SCHEMAS_TOPIC);
    vec![
        rpc!(Schema.list_subjects, [(Describe, ORDERS)]).showing(SUBJECT),
        rpc!(Schema.describe_subject, [(Describe, ORDERS)], DescribeSubjectRequest { name: SUBJECT.into() }),
        rpc!(
            Schema.get_schema,
            [(Describe, ORDERS)],
            GetSchemaRequest { schema: Some(get_schema_request::Schema::Id(1)) }
        ),
        rpc!(Schema.read_schema_entries, [(Read, entries)]),
        rpc!(Schema.append_schema_entries, [(Write, entries)]),
    ]
}

fn security() -> Vec<Row> {
    vec![
        rpc!(Security.check_rights, []),
        rpc!(Security.describe_caller, []),
        rpc!(Security.list_users, LOOK),
        rpc!(Security.create_user, CHANGE),
        rpc!(Security.set_password, CHANGE),
        rpc!(Security.delete_user, CHANGE),
        rpc!(Security.list_acls, LOOK),
        rpc!(Security.create_acls, CHANGE),
        rpc!(Security.delete_acls, CHANGE),
        rpc!(Security.set_authentication, CHANGE),
        rpc!(Security.list_quotas, [(DescribeConfigs, On::Cluster)]),
        rpc!(Security.alter_quota, [(AlterConfigs, On::Cluster)]),
    ]
}
