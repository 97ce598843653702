//! Rights on calls that last or are forwarded: revocation, patterns, lanes, relays and the internal port.

use anabranch_api::internal::partition_service_client::PartitionServiceClient;
use anabranch_api::v1::record_service_client::RecordServiceClient;
use anabranch_api::{internal, v1};
use anabranch_client::AclOperation::{All, Read, Write};
use anabranch_client::{AclSelection, ErrorCode, NewTopic};
use anabranch_consumer::{Consumer, StartFrom};
use anabranch_producer::Record;
use anabranch_testkit::wire::requests::{batch, fetched, text, values};
use anabranch_testkit::{Node, within_deadline};

use futures_util::{StreamExt, stream};

use super::*;
use crate::support::*;

async fn next(consumer: &mut Consumer) -> Result<Option<anabranch_consumer::Record>, Error> {
    within_deadline("a record or an error", consumer.recv()).await
}

#[tokio::test]
async fn a_right_that_is_taken_away_ends_the_streams_that_used_it() {
    let secured = Secured::over_tls(cluster().brokers(2), &[]).await;
    secured.let_ann_work().await;
    let admin = &secured.admin;
    let ann = secured.ann().await;
    let revoke = async |acl: NewAcl| {
        assert_eq!(admin.delete_acls([AclSelection::exactly(acl)]).await.unwrap().len(), 1)
    };
    let writer = producer(&ann);
    let record = || Record::new(TOPIC).value("0").partition(0);
    writer.send(record()).await.unwrap().await.unwrap();
    let mut member = from_start(&ann, "g").subscribe([TOPIC]).await.unwrap();
    let mut reader =
        Consumer::builder(&ann).start_from(StartFrom::Earliest).assign_topic(TOPIC).await.unwrap();
    take(&mut member, 1).await;
    take(&mut reader, 1).await;

    revoke(ann_may(Write).topic(TOPIC)).await;
    fails(
        writer.send(record()).await.unwrap().await,
        ErrorCode::TopicNotAuthorized,
        "User:ann lacks Write on topic \"orders\"",
    );
    revoke(ann_may(Read).group("*")).await;
    fails(next(&mut member).await, ErrorCode::GroupNotAuthorized, "lacks Read on group \"g\"");
    revoke(ann_may(Read).topic(TOPIC)).await;
    send(admin, 1..3, 2).await;
    fails(next(&mut reader).await, ErrorCode::TopicNotAuthorized, "lacks Read");
}

#[tokio::test]
async fn a_cursor_that_took_the_id_of_a_failed_one_ends_when_its_right_goes() {
    let secured = Secured::plaintext(cluster(), &[]).await;
    secured.let_ann_work().await;
    let ann = secured.ann().await;
    let topic_id = secured.admin.describe_topic(TOPIC).await.unwrap().id;
    let cursor =
        |partition| v1::FetchCursor { id: 1, topic_id: topic_id.clone(), partition, ..Default::default() };
    let request =
        v1::FetchBatchesRequest { open: vec![cursor(99), cursor(0)], credit_bytes: 1 << 20, close: vec![] };
    let channel = anabranch_transport::channel(&secured.cluster.broker_address(1)).unwrap();
    let mut stub = v1::batch_service_client::BatchServiceClient::new(channel);
    let requests = stream::iter([request]).chain(stream::pending());
    let mut responses = stub.fetch_batches(ann.request(requests)).await.unwrap().into_inner();
    let mut next_errors = async || {
        let chunks = within_deadline("a chunk", responses.message()).await.unwrap().unwrap().chunks;
        Vec::from_iter(chunks.into_iter().map(|chunk| chunk.error.map(|error| error.code())))
    };
    assert!(matches!(next_errors().await[..], [Some(_), None]));

    secured.admin.delete_acls([AclSelection::all()]).await.unwrap();
    send(&secured.admin, 0..1, 1).await;
    assert_eq!(next_errors().await, [Some(ErrorCode::TopicNotAuthorized)]);
}

#[tokio::test]
async fn a_fetch_that_waits_is_not_cleared_by_another_topic_that_took_its_name() {
    let secured = Secured::plaintext(cluster(), &[]).await;
    let admin = &secured.admin;
    secured.let_ann_work().await;
    admin.create_topic(NewTopic::new("open")).await.unwrap();
    admin.create_acls([ann_may(Read).topic("open"), ann_may(Read).topic("lanes.x")]).await.unwrap();
    admin.create_topic(NewTopic::new("lanes.x").lanes_of(TOPIC, 1)).await.unwrap();
    let mut wire = secured.wire_as("ann", PASSWORD).await;
    let lanes = anabranch_testkit::wire::requests::Topic { name: text("lanes.x").into(), ..wire_topic() };
    assert_eq!(lanes.read(&mut wire, 0, 0).await.error_code, 0);
    let waiting = wire.send(11, &lanes.fetch(&[(0, 0)]).with_min_bytes(1 << 20).with_max_wait_ms(3000)).await;

    admin.delete_acls([AclSelection::exactly(ann_may(Read).topic(TOPIC))]).await.unwrap();
    send(admin, 0..1, 1).await;
    admin.delete_topic("lanes.x").await.unwrap();
    admin.create_topic(NewTopic::new("lanes.x").lanes_of("open", 1)).await.unwrap();
    assert_eq!(values(&fetched(wire.receive(waiting).await)[0]), [""; 0]);
}

#[tokio::test]
async fn a_fetch_that_waits_gets_nothing_that_was_written_after_its_right_went() {
    let secured = Secured::plaintext(cluster(), &[]).await;
    secured.let_ann_work().await;
    let mut wire = secured.wire_as("ann", PASSWORD).await;
    let topic = wire_topic();
    let waiting = wire.send(12, &topic.fetch(&[(0, 0)]).with_min_bytes(1).with_max_wait_ms(50_000)).await;
    secured.admin.delete_acls([AclSelection::all()]).await.unwrap();
    send(&secured.admin, 0..1, 1).await;
    let answer = fetched(wire.receive(waiting).await).remove(0);
    assert_eq!((answer.error_code, values(&answer).len()), (29, 0));
}

#[tokio::test]
async fn a_deleted_user_loses_its_connections_even_if_the_name_comes_back() {
    let secured = Secured::plaintext(cluster(), &[]).await;
    secured.let_ann_work().await;
    let ann = secured.ann().await;
    let mut wire = secured.wire_as("ann", PASSWORD).await;
    send(&ann, 0..1, 1).await;
    let mut reader =
        Consumer::builder(&ann).start_from(StartFrom::Earliest).assign_topic(TOPIC).await.unwrap();
    take(&mut reader, 1).await;

    secured.admin.delete_user("ann").await.unwrap();
    secured.admin.create_user("ann", "somebody else's").await.unwrap();
    send(&secured.admin, 1..2, 1).await;
    fails(next(&mut reader).await, ErrorCode::Unauthenticated, "");
    wire.send(12, &wire_topic().metadata()).await;
    assert!(wire.is_closed().await);
}

#[tokio::test]
async fn a_pattern_brings_only_the_topics_that_the_member_may_see() {
    let secured = Secured::plaintext(cluster(), &[]).await;
    secured.let_ann_work().await;
    let admin = &secured.admin;
    producer(admin).send(Record::new("other").value("9")).await.unwrap().await.unwrap();
    send(admin, 0..2, 2).await;
    let mut member = from_start(&secured.ann().await, "g").subscribe_pattern("o.*").await.unwrap();
    assert_eq!(sorted_numbers(&take(&mut member, 2).await), [0, 1]);
    assert!(member.handle().assignment().iter().all(|held| held.partition.topic() == TOPIC));
    admin.create_acls([ann_may(Read).topic("other")]).await.unwrap();
    assert_eq!(sorted_numbers(&take(&mut member, 1).await), [9]);
}

#[tokio::test]
async fn reading_lanes_takes_the_right_to_read_their_source() {
    let secured = Secured::plaintext(cluster(), &[]).await;
    let admin = &secured.admin;
    let ann = secured.ann().await;
    send(admin, 0..4, 2).await;
    admin.create_acls([ann_may(All).topic("lanes.").prefixed()]).await.unwrap();
    let lanes = || NewTopic::new("lanes.orders").config("lanes.of", TOPIC).partitions(4);
    fails(ann.create_topic(lanes()).await, ErrorCode::TopicNotAuthorized, "Describe on topic \"orders\"");
    admin.create_topic(lanes()).await.unwrap();
    let mut topic = wire_topic();
    topic.name.0 = "lanes.orders".into();
    assert_eq!(topic.read(&mut secured.wire_as("ann", PASSWORD).await, 0, 0).await.error_code, 29);
    let read = async {
        next(&mut Consumer::builder(&ann).start_from(StartFrom::Earliest).assign_topic("lanes.orders").await?)
            .await
    };
    fails(read.await, ErrorCode::TopicNotAuthorized, "Read on its source");

    admin.create_acls([ann_may(Read).topic(TOPIC)]).await.unwrap();
    assert_eq!(sorted_numbers(&read_all(&ann, "lanes.orders").await), [0, 1, 2, 3]);
}

#[tokio::test]
async fn a_relayed_stream_is_checked_as_its_callers_whatever_its_headers_say() {
    let secured = Secured::plaintext(cluster().brokers(2), &[]).await;
    let placed = secured.admin.create_topic(NewTopic::new("far").partition_on(&[2])).await;
    placed.unwrap();
    let ann = secured.ann().await;
    let topic_id = secured.admin.describe_topic("far").await.unwrap().id;
    let write = async || {
        let batch =
            v1::ProducedBatch { topic_id: topic_id.clone(), batch: batch(&["0"]), ..Default::default() };
        let mut request = ann.request(futures_util::stream::iter([v1::ProduceBatchesRequest {
            transactional_id: String::new(),
            acks: 0,
            batches: vec![batch],
        }]));
        for (name, value) in [("anabranch-broker-id", "2"), ("anabranch-caller-proof", "not-needed")] {
            request.metadata_mut().insert(name, value.parse().unwrap());
        }
        let channel = anabranch_transport::channel(&secured.cluster.broker_address(1)).unwrap();
        let mut stub = v1::batch_service_client::BatchServiceClient::new(channel);
        let mut responses = stub.produce_batches(request).await.unwrap().into_inner();
        responses.message().await.unwrap();
        responses
            .message()
            .await
            .unwrap()
            .unwrap()
            .results
            .remove(0)
            .error
            .map_or(Ok(()), |error| Err(error.into()))
    };
    fails(write().await, ErrorCode::TopicNotAuthorized, "User:ann lacks Write");
    secured.admin.create_acls([ann_may(Write).topic("far")]).await.unwrap();
    write().await.unwrap();
}

#[tokio::test]
async fn not_even_the_administrator_writes_to_internal_topics_or_reaches_internal_calls() {
    let secured = Secured::plaintext(cluster(), &[]).await;
    let admin = &secured.admin;
    let cluster = &secured.cluster;
    let client_port = anabranch_transport::channel(&cluster.broker_address(1)).unwrap();
    for name in ["__consumer_offsets", "__transaction_state"] {
        let records = vec![v1::NewRecord { key: Some("k".into()), ..Default::default() }];
        let request = admin.request(v1::ProduceRequest { topic: name.into(), records, ..Default::default() });
        let produced = RecordServiceClient::new(client_port.clone()).produce(request).await;
        fails(produced.map_err(Error::from), ErrorCode::NotAllowed, "may not write");
        let mut topic = wire_topic();
        topic.name.0 = name.into();
        assert_eq!(
            topic
                .write(&mut secured.wire_as("admin", ADMIN_PASSWORD).await, 0, batch(&["0"]))
                .await
                .error_code,
            17
        );
    }
    let read =
        PartitionServiceClient::new(client_port).read(admin.request(internal::ReadRequest::default())).await;
    fails(read.map_err(Error::from), ErrorCode::Unsupported, "");

    let own = secured.authority.issue("ann");
    let showing = trusting(&secured.services).verify_host_name(false);
    let showing_own =
        showing.clone().identity_pem(fs::read(own.certificate).unwrap(), fs::read(own.key).unwrap());
    for node in [Node::Metadata(1), Node::Broker(1), Node::Coordinator(1)] {
        let builder = || Client::builder(cluster.internal_address(node)).connect_timeout(DEADLINE);
        fails(builder().connect().await, ErrorCode::TlsFailed, "this port needs TLS");
        fails(
            builder().tls(showing.clone()).connect().await,
            ErrorCode::TlsFailed,
            "requires a client certificate",
        );
        fails(
            builder().tls(showing_own.clone()).connect().await,
            ErrorCode::TlsFailed,
            "does not trust our certificate",
        );
    }
}
