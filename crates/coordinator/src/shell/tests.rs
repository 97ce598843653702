//! The shell over real gRPC, against a one-partition broker that fails when told to.

use anabranch_api::internal::kafka_group_service_server::KafkaGroupService;
use anabranch_api::internal::partition_service_server::{PartitionService, PartitionServiceServer};
use anabranch_api::internal::*;
use anabranch_api::v1::group_service_client::GroupServiceClient;
use anabranch_api::v1::join_group_request::{Join, Request as Say};
use anabranch_api::v1::join_group_response::Response as Heard;
use anabranch_api::v1::{
    DescribeGroupRequest, FetchOffsetsRequest, JoinGroupRequest, ListGroupsRequest, ResetOffsetsRequest,
    TopicPartitions,
};
use anabranch_cluster::{PartitionId, image};
use anabranch_record::{BatchHeader, HEADER_LEN, Offset};
use anabranch_server::{answer_each, bind, now_ms, serve_internal_port};
use futures_util::stream::BoxStream;
use parking_lot::Mutex;
use tokio_stream::{Stream, StreamExt};
use tokio_util::sync::CancellationToken;
use tonic::transport::Channel;
use tonic::{Request, Response, Status, Streaming};

use super::*;
use crate::model::Settings;
use crate::shard::tests::{commit, join, put_topic};

#[derive(Debug, Default)]
struct Log {
    bytes: Vec<u8>,
    /// What inspections give as the start of any partition.
    start: i64,
    end: i64,
    claims: Vec<i32>,
    /// The next append is stored, and then answered with a timeout.
    lose_answer: bool,
    refuse_reads: bool,
}

#[derive(Clone, Debug, Default)]
struct Broker(Arc<Mutex<Log>>);

#[tonic::async_trait]
impl PartitionService for Broker {
    type AppendEachStream = BoxStream<'static, Result<AppendResponse, Status>>;

    async fn append_each(
        &self,
        requests: Request<Streaming<AppendRequest>>,
    ) -> Result<Response<Self::AppendEachStream>, Status> {
        let broker = self.clone();
        Ok(answer_each(requests.into_inner(), move |request| {
            let broker = broker.clone();
            async move { broker.append(Request::new(request)).await.map(Response::into_inner) }
        }))
    }

    async fn append(&self, request: Request<AppendRequest>) -> Result<Response<AppendResponse>, Status> {
        let request = request.into_inner();
        let mut log = self.0.lock();
        if request.writer_epoch < log.claims.last().copied() {
            return Err(Error::new(ErrorCode::WriterFenced, "fenced").into());
        }
        let header =
            BatchHeader { base_offset: Offset(log.end), ..BatchHeader::parse(&request.batch).unwrap() };
        assert_eq!(request.expected_offset, header.writer_claim().is_none().then_some(log.end));
        log.claims.extend(header.writer_claim());
        log.bytes.extend(header.encode().iter().chain(&request.batch[HEADER_LEN..]));
        log.end = header.next_offset().0;
        if std::mem::take(&mut log.lose_answer) {
            return Err(Error::new(ErrorCode::TimedOut, "no answer").into());
        }
        Ok(Response::new(AppendResponse { base_offset: header.base_offset.0 }))
    }

    async fn confirm_leadership(
        &self,
        _: Request<anabranch_api::internal::ConfirmLeadershipRequest>,
    ) -> Result<Response<anabranch_api::internal::ConfirmLeadershipResponse>, Status> {
        Err(Status::unimplemented("only brokers ask this"))
    }

    async fn read(&self, _: Request<ReadRequest>) -> Result<Response<ReadResponse>, Status> {
        let log = self.0.lock();
        if log.refuse_reads {
            return Err(Error::new(ErrorCode::Unavailable, "not yet").into());
        }
        Ok(Response::new(ReadResponse {
            batches: log.bytes.clone().into(),
            next_offset: log.end,
            high_watermark: log.end,
        }))
    }

    async fn inspect(&self, request: Request<InspectRequest>) -> Result<Response<InspectResponse>, Status> {
        let found = Some(FoundRecord { offset: 4, timestamp_ms: now_ms() - 60_000, leader_epoch: None });
        let results = vec![
            Inspected {
                log_start_offset: self.0.lock().start,
                high_watermark: 10,
                found,
                ..Inspected::default()
            };
            request.get_ref().inspections.len()
        ];
        Ok(Response::new(InspectResponse { results }))
    }

    async fn write_markers(
        &self,
        _: Request<WriteMarkersRequest>,
    ) -> Result<Response<WriteMarkersResponse>, Status> {
        Err(Status::permission_denied("a shard of groups writes no markers"))
    }

    async fn trim(&self, _: Request<TrimRequest>) -> Result<Response<TrimResponse>, Status> {
        Err(Status::permission_denied("a coordinator never trims"))
    }
}

async fn serve(routes: Routes) -> String {
    let listener = bind("127.0.0.1:0", "a test's port").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(serve_internal_port(listener, routes, CancellationToken::new()));
    address
}

/// A coordinator that holds the only shard, at epoch 3.
async fn start() -> (Broker, Supervisor, GroupServiceClient<Channel>) {
    let broker = Broker::default();
    let cluster = Some(ClusterInfo { cluster_version: 2, ..ClusterInfo::default() });
    let mut image = Image { cluster, ..Image::default() };
    let id = NodeId(1);
    let internal_address = serve(Routes::new(PartitionServiceServer::new(broker.clone()))).await;
    let details = Some(NodeDetails { internal_address, ..NodeDetails::default() });
    image.brokers.insert(id, Arc::new(Node { live: true, details, ..Node::default() }));
    put_topic(&mut image, "t", 1);
    let topic = put_topic(&mut image, names::OFFSETS_TOPIC, 1);
    image.shards.insert(PartitionId::new(topic, 0), image::Shard { coordinator: Some(id), epoch: 3 });
    let metadata = MetadataClient::new(&["127.0.0.1:1".to_owned()]).unwrap();
    let mut supervisor = Supervisor::new(id, Settings::default(), Arc::default(), metadata);
    supervisor.act_on(Arc::new(image), true);
    let client =
        GroupServiceClient::new(anabranch_transport::channel(&serve(supervisor.routes()).await).unwrap());
    (broker, supervisor, client)
}

fn code<T: std::fmt::Debug>(outcome: Result<T, Status>) -> ErrorCode {
    Error::from(outcome.unwrap_err()).code()
}

#[tokio::test]
async fn after_a_write_of_unknown_outcome_the_shard_claims_and_replays_again() {
    let (broker, _supervisor, mut client) = start().await;
    client.commit_offsets(commit("", 0, "t", 0, 1)).await.unwrap();
    broker.0.lock().lose_answer = true;
    assert_eq!(
        code(client.commit_offsets(commit("", 0, "t", 0, 4)).await),
        ErrorCode::CoordinatorNotAvailable
    );

    let description = client
        .describe_group(DescribeGroupRequest { group: "g".into(), ..Default::default() })
        .await
        .unwrap();
    let row = &description.get_ref().partitions[0];
    assert_eq!((row.committed_offset, row.lag), (Some(4), Some(6)));
    assert!(row.lag_ms >= Some(60_000));
    assert_eq!(broker.0.lock().claims, [3, 3]);
}

#[tokio::test]
async fn a_shard_that_is_still_loading_says_so_rather_than_that_it_has_no_offsets() {
    let (broker, _supervisor, mut client) = start().await;
    client.commit_offsets(commit("", 0, "t", 0, 1)).await.unwrap();
    {
        let mut log = broker.0.lock();
        log.lose_answer = true;
        log.refuse_reads = true;
    }
    client.commit_offsets(commit("", 0, "t", 0, 2)).await.unwrap_err();
    let fetch = client.fetch_offsets(FetchOffsetsRequest { group: "g".into(), ..Default::default() });
    assert_eq!(code(fetch.await), ErrorCode::CoordinatorLoading);
}

#[tokio::test]
async fn a_fenced_shard_acknowledges_nothing_and_stops() {
    let (broker, mut supervisor, mut client) = start().await;
    client.commit_offsets(commit("", 0, "t", 0, 1)).await.unwrap();
    broker.0.lock().claims.push(4);
    assert_eq!(
        code(client.commit_offsets(commit("", 0, "t", 0, 2)).await),
        ErrorCode::CoordinatorNotAvailable
    );
    supervisor.launcher.tasks.join_next().await.unwrap().unwrap().unwrap();
    let fetch = client.fetch_offsets(FetchOffsetsRequest { group: "g".into(), ..Default::default() });
    assert_eq!(code(fetch.await), ErrorCode::CoordinatorNotAvailable);
}

#[tokio::test]
async fn a_shard_that_has_been_replaced_unawares_gives_no_stable_offsets() {
    let (broker, _supervisor, mut client) = start().await;
    client.commit_offsets(commit("", 0, "t", 0, 1)).await.unwrap();
    let stable = || FetchOffsetsRequest { group: "g".into(), topics: vec![], require_stable: true };
    broker.0.lock().lose_answer = true;
    assert_eq!(code(client.fetch_offsets(stable()).await), ErrorCode::CoordinatorNotAvailable);
    assert_eq!(client.fetch_offsets(stable()).await.unwrap().get_ref().offsets[0].offset, 1);
    assert_eq!(client.list_groups(ListGroupsRequest::default()).await.unwrap().get_ref().groups.len(), 1);

    broker.0.lock().claims.push(4);
    assert_eq!(code(client.fetch_offsets(stable()).await), ErrorCode::CoordinatorNotAvailable);
}

/// A coordinator that has a group with one commit and one member, and does not know that it has been replaced.
async fn replaced_unawares() -> (Supervisor, GroupServiceClient<Channel>) {
    let (broker, supervisor, mut client) = start().await;
    client.commit_offsets(commit("", 0, "t", 0, 1)).await.unwrap();
    client.join_group(stream_of(join("a", &["t"]))).await.unwrap();
    broker.0.lock().claims.push(4);
    (supervisor, client)
}

fn stream_of(join: Join) -> impl Stream<Item = JoinGroupRequest> {
    tokio_stream::once(JoinGroupRequest { request: Some(Say::Join(join)) }).chain(tokio_stream::pending())
}

#[tokio::test]
async fn a_shard_that_has_been_replaced_unawares_gives_offsets_to_no_call() {
    let unavailable = ErrorCode::CoordinatorNotAvailable;
    let (_supervisor, mut client) = replaced_unawares().await;
    let fetch = FetchOffsetsRequest { group: "g".into(), ..Default::default() };
    assert_eq!(code(client.fetch_offsets(fetch).await), unavailable);

    let (_supervisor, mut client) = replaced_unawares().await;
    assert_eq!(
        code(client.describe_group(DescribeGroupRequest { group: "g".into(), ..Default::default() }).await),
        unavailable
    );

    let (_supervisor, mut client) = replaced_unawares().await;
    let dry_run = ResetOffsetsRequest { group: "g".into(), dry_run: true, ..Default::default() };
    assert_eq!(code(client.reset_offsets(dry_run).await), unavailable);

    let (_supervisor, mut client) = replaced_unawares().await;
    assert_eq!(code(client.join_group(stream_of(join("a", &["t"]))).await), unavailable);

    let (supervisor, _client) = replaced_unawares().await;
    let fetch = FetchKafkaOffsetsRequest { group: "g".into(), member_epoch: -1, ..Default::default() };
    assert_eq!(code(supervisor.coordinator.fetch_kafka_offsets(Request::new(fetch)).await), unavailable);
}

#[tokio::test]
async fn kafkas_fetch_gives_an_added_partition_the_start_of_its_log() {
    let (broker, mut supervisor, mut client) = start().await;
    broker.0.lock().start = 3;
    client.commit_offsets(commit("", 0, "t", 0, 9)).await.unwrap();
    let mut image = Image::clone(&supervisor.coordinator.image());
    put_topic(&mut image, "t", 2);
    supervisor.act_on(Arc::new(image), true);

    let topics = vec![TopicPartitions { topic: "t".into(), partitions: vec![1, 0, 2] }];
    let fetch =
        FetchKafkaOffsetsRequest { group: "g".into(), topics, member_epoch: -1, ..Default::default() };
    let fetched = supervisor.coordinator.fetch_kafka_offsets(Request::new(fetch)).await.unwrap().into_inner();
    let offsets: Vec<_> = fetched.offsets.iter().map(|one| (one.partition, one.offset)).collect();
    assert_eq!(offsets, [(0, 9), (1, 3)]);
}

#[tokio::test]
async fn a_stream_gets_its_assignment_and_ends_retriably_when_the_shard_is_taken_away() {
    let (_broker, mut supervisor, mut client) = start().await;
    assert_eq!(code(client.join_group(stream_of(join("", &["t"]))).await), ErrorCode::InvalidRequest);

    let mut responses = client.join_group(stream_of(join("a", &["t"]))).await.unwrap().into_inner();
    let first = responses.message().await.unwrap().unwrap().response;
    assert!(matches!(first, Some(Heard::Assignment(assignment)) if assignment.topics[0].topic == "t"));
    supervisor.act_on(supervisor.coordinator.image(), false);
    assert_eq!(code(responses.message().await), ErrorCode::CoordinatorNotAvailable);
}
