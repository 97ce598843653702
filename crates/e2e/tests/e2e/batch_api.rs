//! The batch streams, through a generated stub and with batches that no SDK would send.

use anabranch_api::internal;
use anabranch_api::v1::batch_service_client::BatchServiceClient;
use anabranch_api::v1::*;
use anabranch_client::routing::outbox;
use anabranch_record::{BatchBuilder, Compression, ProducerEpoch, ProducerId, ProducerStamp};
use anabranch_testkit::{Cluster, Node, within_deadline};
use bytes::Bytes;
use tonic::transport::Channel;

use crate::support::*;

fn stub(cluster: &Cluster) -> BatchServiceClient<Channel> {
    BatchServiceClient::new(anabranch_transport::channel(&cluster.broker_address(1)).unwrap())
}

fn batch(value: &[u8], compression: Compression, sequence: Option<i32>) -> Bytes {
    let mut builder = BatchBuilder::with_capacity(0);
    builder.push(0, Some(b"k"), Some(value), &[]);
    builder.finish(
        compression,
        sequence.map(|base_sequence| ProducerStamp {
            id: ProducerId(9),
            epoch: ProducerEpoch(0),
            base_sequence,
        }),
    )
}

/// Sends batches to partition 0 on one stream, each with its round, and returns each one's offset or error.
async fn produce(cluster: &Cluster, topic: &str, batches: Vec<(u32, Bytes)>) -> Vec<Result<i64, Error>> {
    let topic_id = cluster.client().await.describe_topic(topic).await.unwrap().id;
    let request = move |(id, (round, batch))| {
        let batch = ProducedBatch { id, topic_id: topic_id.clone(), partition: 0, round, batch };
        ProduceBatchesRequest { batches: vec![batch], ..Default::default() }
    };
    let requests: Vec<_> = (0..).zip(batches).map(request).collect();
    let mut responses =
        stub(cluster).produce_batches(futures_util::stream::iter(requests)).await.unwrap().into_inner();
    let mut results = Vec::new();
    while let Some(response) = within_deadline("results", responses.message()).await.unwrap() {
        results.extend(response.results);
    }
    results.sort_by_key(|result| result.id);
    results.into_iter().map(|result| result.base_offset.ok_or_else(|| result.error.unwrap())).collect()
}

fn codes(results: &[Result<i64, Error>]) -> Vec<Result<i64, ErrorCode>> {
    results.iter().map(|result| result.as_ref().copied().map_err(Error::code)).collect()
}

#[tokio::test]
async fn a_bad_batch_is_refused_with_its_cause_and_fails_only_its_own_round() {
    let (cluster, client) = with_topic(1).await;
    let good = || batch(b"0", Compression::None, None);
    let mut flipped = good().to_vec();
    *flipped.last_mut().unwrap() ^= 1;
    let bomb = batch(&vec![0; 65 << 20], Compression::Zstd, None);
    let large = batch(&vec![0; 2 << 20], Compression::None, None);
    let batches = [
        (0, good()),
        (0, flipped.into()),
        (0, good()),
        (1, bomb),
        (2, large),
        (3, Bytes::new()),
        (4, good()),
        (3, good()),
    ];

    let results = produce(&cluster, TOPIC, batches.into()).await;
    let [corrupt, behind, too_large] =
        [ErrorCode::CorruptBatch, ErrorCode::EarlierBatchFailed, ErrorCode::RecordTooLarge].map(Err);
    assert_eq!(codes(&results), [Ok(0), corrupt, behind, too_large, too_large, corrupt, Ok(1), behind]);
    for (index, cause) in
        [(1, "checksum"), (3, "more than the limit of 67108864 bytes"), (4, "max.message.bytes")]
    {
        assert!(results[index].as_ref().unwrap_err().message.contains(cause), "{results:?}");
    }
    assert_eq!(read_all(&client, TOPIC).await.len(), 2);
}

#[tokio::test]
async fn a_batch_that_is_sent_again_is_written_once_even_after_a_kill() {
    let (mut cluster, client) = with_topic(1).await;
    let numbered =
        |sequences: &[i32]| sequences.iter().map(|n| (0, batch(b"0", Compression::None, Some(*n)))).collect();
    assert_eq!(codes(&produce(&cluster, TOPIC, numbered(&[0, 1, 0])).await), [Ok(0), Ok(1), Ok(0)]);
    cluster.restart(Node::Broker(1)).await;
    let results = produce(&cluster, TOPIC, numbered(&[1, 2, 4])).await;
    assert_eq!(codes(&results), [Ok(1), Ok(2), Err(ErrorCode::OutOfOrderSequence)]);
    assert_eq!(read_all(&client, TOPIC).await.len(), 3);
}

#[tokio::test]
async fn a_client_can_neither_write_to_an_internal_topic_nor_reach_an_internal_service() {
    let (cluster, _) = with_topic(1).await;
    let results =
        produce(&cluster, "__consumer_offsets", vec![(0, batch(b"", Compression::None, None))]).await;
    assert_eq!(codes(&results), [Err(ErrorCode::NotAllowed)]);

    let channel = anabranch_transport::channel(&cluster.broker_address(1)).unwrap();
    let call = internal::partition_service_client::PartitionServiceClient::new(channel)
        .read(internal::ReadRequest::default())
        .await;
    assert_eq!(call.unwrap_err().code(), tonic::Code::Unimplemented);
}

#[tokio::test]
async fn a_coordinators_write_is_refused_below_the_highest_claim_or_at_another_offset() {
    let (mut cluster, client) = start_with(cluster().coordinators(0), topic(1)).await;
    let topic_id = client.describe_topic("__transaction_state").await.unwrap().id;
    let address = cluster.internal_address(Node::Broker(1));
    let append = async |writer_epoch: i32, claims: bool, expected_offset| {
        let mut builder = BatchBuilder::with_capacity(0);
        builder.push(0, Some(b"k"), None, &[]);
        let batch =
            builder.finish(Compression::None, claims.then(|| ProducerStamp::writer_claim(writer_epoch)));
        let partition = Some(internal::PartitionKey { topic_id: topic_id.clone(), partition: 0 });
        let request = internal::AppendRequest {
            partition,
            batch,
            writer_epoch: Some(writer_epoch),
            expected_offset,
            ..Default::default()
        };
        let mut stub = internal::partition_service_client::PartitionServiceClient::new(
            anabranch_transport::channel(&address).unwrap(),
        );
        let appended = stub.append(request).await.map_err(|status| anabranch_api::Error::from(status).code());
        appended.map(|response| response.get_ref().base_offset)
    };
    assert_eq!([append(1, true, None).await, append(2, true, None).await], [Ok(0), Ok(1)]);
    cluster.restart(Node::Broker(1)).await;
    assert_eq!(append(1, false, Some(2)).await, Err(ErrorCode::WriterFenced));
    assert_eq!(append(2, false, Some(1)).await, Err(ErrorCode::Unavailable));
    assert_eq!(append(2, false, Some(2)).await, Ok(2));
}

#[tokio::test]
async fn only_a_confirmed_leader_says_that_an_offset_is_past_the_end_and_its_check_holds_up_no_other_cursor()
{
    let (mut cluster, client) = start_with(cluster().brokers(3), topic(1).replication_factor(3)).await;
    send(&client, 0..2, 1).await;
    client.delete_records(TOPIC, 0, 1).await.unwrap();
    let topic = client.describe_topic(TOPIC).await.unwrap();
    let leader = cluster.broker_address(topic.partitions[0].leader.unwrap() as u32);
    let (requests, outbox) = outbox(8);
    let mut stub = BatchServiceClient::new(anabranch_transport::channel(&leader).unwrap());
    let mut responses = stub.fetch_batches(outbox).await.unwrap().into_inner();
    let mut open = async |cursors: &[(u64, i64)]| {
        let cursor =
            |&(id, offset)| FetchCursor { id, topic_id: topic.id.clone(), offset, ..Default::default() };
        let open = cursors.iter().map(cursor).collect();
        requests.send(FetchBatchesRequest { open, ..Default::default() }).await.unwrap();
        let mut answers = Vec::new();
        while answers.len() < cursors.len() {
            let chunks = within_deadline("a chunk", responses.message()).await.unwrap().unwrap().chunks;
            answers.extend(
                chunks.into_iter().map(|chunk| (chunk.cursor_id, chunk.error.map(|error| error.code()))),
            );
        }
        answers
    };
    assert_eq!(open(&[(1, 3)]).await, [(1, Some(ErrorCode::OffsetOutOfRange))]);

    cluster.kill(Node::Metadata(1));
    assert_eq!(open(&[(2, 4), (3, 2)]).await, [(3, None), (2, Some(ErrorCode::NotLeader))]);
    assert_eq!(open(&[(4, 0)]).await, [(4, Some(ErrorCode::OffsetOutOfRange))]);
}

#[tokio::test]
async fn a_fetch_sends_only_as_far_as_its_credit_and_wakes_on_an_append() {
    let (cluster, client) = with_topic(1).await;
    send(&client, 0..1, 1).await;
    send(&client, 1..2, 1).await;
    let topic_id = client.describe_topic(TOPIC).await.unwrap().id;
    let (requests, outbox) = outbox(8);
    let mut responses = stub(&cluster).fetch_batches(outbox).await.unwrap().into_inner();
    let mut ask = async |open: Option<(u64, i64)>, credit_bytes| {
        let cursor =
            |(id, offset)| FetchCursor { id, topic_id: topic_id.clone(), offset, ..Default::default() };
        requests
            .send(FetchBatchesRequest { open: Vec::from_iter(open.map(cursor)), credit_bytes, close: vec![] })
            .await
            .unwrap();
        let chunk = within_deadline("a chunk", responses.message()).await.unwrap().unwrap().chunks.remove(0);
        (chunk.cursor_id, chunk.next_offset, chunk.error.map(|error| error.code()))
    };
    assert_eq!(ask(Some((1, 0)), 0).await, (1, 0, None));
    assert_eq!(ask(None, 1).await, (1, 1, None));
    // The credit is overdrawn, so the next thing to come is the answer to this.
    assert_eq!(ask(Some((2, 3)), 1).await, (2, 0, Some(ErrorCode::OffsetOutOfRange)));
    assert_eq!(ask(None, 1 << 20).await, (1, 2, None));
    assert_eq!(tokio::join!(ask(None, 0), send(&client, 2..3, 1)).0, (1, 3, None));
}
