//! No answer names a topic that its caller may not describe.

use std::fmt::Debug;

use anabranch_api::v1;
use anabranch_api::v1::batch_service_client::BatchServiceClient;
use anabranch_client::AclOperation::{All, Describe, Read};
use anabranch_client::{ConfigChange, ConfigScope, NewTopic, OffsetReset, ResetTarget};
use anabranch_producer::Record;
use anabranch_testkit::eventually;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::{DescribeGroupsRequest, GroupId, JoinGroupRequest, SyncGroupRequest};

use super::*;
use crate::support::*;

/// [`TOPIC`] is the one that `ann` may not know of.
#[track_caller]
fn says_without_naming_it(answer: impl Debug, expected: &str) {
    let answer = format!("{answer:?}");
    assert!(answer.contains(expected) && !answer.contains(TOPIC), "{answer}");
}

async fn with_right_to_groups() -> (Secured, Client) {
    let builder = cluster().coordinator_flags(&["--initial-rebalance-delay-ms", "0"]);
    let secured = Secured::plaintext(builder, &[]).await;
    secured.admin.create_acls([ann_may(Read).group("*")]).await.unwrap();
    let ann = secured.ann().await;
    (secured, ann)
}

#[tokio::test]
async fn a_right_to_a_group_does_not_show_its_topics() {
    let (secured, ann) = with_right_to_groups().await;
    let admin = &secured.admin;
    let member = Member::join(in_group(admin, "g")).await;
    admin.add_partitions(TOPIC, 3).await.unwrap();
    stable(admin, "g", &[3]).await;
    says_without_naming_it(ann.describe_group("g").await, "a topic grew to 3 partitions");
    assert!(admin.describe_group("g").await.unwrap().last_rebalance.unwrap().cause.contains(TOPIC));

    eventually("a commit", async || committed(admin, "g").await, |offsets| !offsets.is_empty()).await;
    member.leave().await;
    let reset = OffsetReset::new("g").all_topics(ResetTarget::Offset(0));
    says_without_naming_it(ann.reset_offsets(reset).await, "lacks Read on a topic of group");
}

#[tokio::test]
async fn a_classic_members_bytes_and_reason_do_not_show_its_topics() {
    let (secured, ann) = with_right_to_groups().await;
    let mut member = secured.wire_as("admin", ADMIN_PASSWORD).await;
    let group = GroupId("g".into());
    let subscription = [b"\0\0\0\0\0\x01\0", &[TOPIC.len() as u8][..], TOPIC.as_bytes()].concat();
    let assignment = Bytes::from([&subscription[..], b"\0\0\0\x01\0\0\0\0"].concat());
    let protocol =
        JoinGroupRequestProtocol::default().with_name("range".into()).with_metadata(subscription.into());
    let join = JoinGroupRequest::default()
        .with_group_id(group.clone())
        .with_group_instance_id(Some("one".into()))
        .with_session_timeout_ms(600_000)
        .with_rebalance_timeout_ms(600_000)
        .with_protocol_type("consumer".into())
        .with_protocols(vec![protocol])
        .with_reason(Some(TOPIC.into()));
    let joined =
        eventually("a join", async || member.call(8, &join).await, |joined| joined.error_code == 0).await;
    let assigned = SyncGroupRequestAssignment::default().with_member_id(joined.member_id.clone());
    let sync = SyncGroupRequest::default()
        .with_group_id(group.clone())
        .with_generation_id(joined.generation_id)
        .with_member_id(joined.member_id)
        .with_assignments(vec![assigned.with_assignment(assignment.clone())]);
    assert_eq!(member.call(3, &sync).await.error_code, 0);

    let describe = DescribeGroupsRequest::default().with_groups(vec![group]);
    assert_eq!(member.call(5, &describe).await.groups[0].members[0].member_assignment, assignment);
    says_without_naming_it(secured.wire_as("ann", PASSWORD).await.call(5, &describe).await, "Stable");
    says_without_naming_it(ann.describe_group("g").await, "joined");
}

#[tokio::test]
async fn a_topics_id_does_not_show_its_name() {
    let (secured, ann) = with_right_to_groups().await;
    let topic_id = secured.admin.describe_topic(TOPIC).await.unwrap().id;
    let open = vec![v1::FetchCursor { topic_id, ..Default::default() }];
    let requests =
        stream::iter([v1::FetchBatchesRequest { open, ..Default::default() }]).chain(stream::pending());
    let mut stub =
        BatchServiceClient::new(anabranch_transport::channel(&secured.cluster.broker_address(1)).unwrap());
    let mut responses = stub.fetch_batches(ann.request(requests)).await.unwrap().into_inner();
    says_without_naming_it(responses.message().await, "lacks Read on the topic with the id");
}

#[tokio::test]
async fn a_lane_topic_and_its_source_do_not_show_each_other() {
    let (secured, ann) = with_right_to_groups().await;
    let admin = &secured.admin;
    admin.create_topic(NewTopic::new("view").lanes_of(TOPIC, 2)).await.unwrap();
    admin.create_acls([ann_may(All).topic("view")]).await.unwrap();
    let configs = || ConfigScope::Topic("view".into());
    says_without_naming_it(ann.list_topics().await, "view");
    says_without_naming_it(ann.describe_topic("view").await, "lanes_per_partition: 2");
    says_without_naming_it(ann.describe_configs(configs()).await, "retention.ms");
    says_without_naming_it(ann.add_partitions("view", 8).await, "is a lane topic");
    let change = ConfigChange::new(configs()).set("retention.ms", "1");
    says_without_naming_it(ann.alter_configs(change).await, "is a lane topic");
    let write = async { producer(&ann).send(Record::new("view").value("0")).await?.await };
    says_without_naming_it(write.await, "Err");

    admin
        .create_acls([ann_may(All).topic(TOPIC), NewAcl::deny("User:ann", Describe).topic("view")])
        .await
        .unwrap();
    fails(ann.delete_topic(TOPIC).await, ErrorCode::NotAllowed, "delete them first: (hidden)");
}
