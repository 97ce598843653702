//! The audit trail. `rights` checks that every call's denial is in it.

use std::process::Command;

use anabranch_api::AUDIT_TOPIC;
use anabranch_client::{
    AclOperation, AclSelection, Client, ConfigChange, ConfigScope, ErrorCode, NewTopic, OffsetSpec,
};
use anabranch_producer::Record;
use anabranch_tasks::audit::{AuditEvent, AuditFilter, AuditSearch};
use anabranch_testkit::{Node, eventually};

use super::{ADMIN_PASSWORD, PASSWORD, Secured, ann_may, fails};
use crate::support::*;

/// Oldest first.
async fn trail(client: &Client) -> anabranch_client::Result<Vec<AuditEvent>> {
    let all = AuditFilter::default();
    let mut search = AuditSearch::begin(client, &all, None).await?;
    let mut events = Vec::new();
    while search.rest().is_some() {
        events.extend(search.step(70).await?);
    }
    events.reverse();
    Ok(events)
}

fn line(event: &AuditEvent) -> String {
    format!("{} {} {} {} {}", event.outcome, event.principal, event.action, event.resource, event.summary())
}

/// Waits until each of `wanted` begins the line of an event, and returns all events.
pub(crate) async fn until_recorded(client: &Client, wanted: &[impl AsRef<str>]) -> Vec<AuditEvent> {
    let mut events = Vec::new();
    let look = async || {
        events = trail(client).await.unwrap();
        let lines = Vec::from_iter(events.iter().map(line));
        let is_missing = |start: &&str| !lines.iter().any(|line| line.starts_with(start));
        (Vec::from_iter(wanted.iter().map(AsRef::as_ref).filter(is_missing)), lines)
    };
    eventually("the audit trail", look, |(missing, _)| missing.is_empty()).await;
    events
}

#[tokio::test]
async fn changes_failed_logins_and_denials_are_in_the_topic_and_the_log_and_no_secret_is() {
    let mut secured = Secured::plaintext(cluster(), &[]).await;
    let admin = secured.admin.clone();
    let ann = secured.ann().await;
    let config = |name, value| ConfigChange::new(ConfigScope::Topic(TOPIC.into())).set(name, value);
    ann.create_user("eve", "secret-of-eve").await.unwrap_err();
    admin
        .create_acls([ann_may(AclOperation::Write).topic("other"), ann_may(AclOperation::Read).topic(TOPIC)])
        .await
        .unwrap();
    producer(&ann).send(Record::new(TOPIC).value("1")).await.unwrap().await.unwrap_err();
    admin.set_password("ann", "secret-of-ann").await.unwrap();
    ann.describe_caller().await.unwrap_err();
    admin.with_credentials("secret-as-name", "x").describe_caller().await.unwrap_err();
    admin.alter_configs(config("retention.ms", "5000000")).await.unwrap();
    admin.alter_configs(config("sasl.jaas.config", "secret-in-config")).await.unwrap_err();
    let bucket =
        ConfigChange::new(ConfigScope::Cluster).set("remote.storage.url", "s3://key:secret-in-url@bucket");
    admin.alter_configs(bucket).await.unwrap_err();
    admin.create_topic(NewTopic::new("typo").config("retention.ms", "secret-as-value")).await.unwrap_err();
    send(&admin, 0..2, 2).await;
    drain(from_start(&admin, "g").stop_at_end(true).subscribe([TOPIC]).await.unwrap()).await;
    admin.delete_group("g").await.unwrap();
    admin.delete_records(TOPIC, 0, 1).await.unwrap();
    admin.delete_acls([AclSelection::all()]).await.unwrap();
    admin.delete_topic(TOPIC).await.unwrap();

    let wanted = [
        "succeeded Cluster SetAuthentication Cluster required=true",
        "succeeded Broker:1 CreateUser User:admin",
        "succeeded User:admin CreateTopic Topic:orders partitions=2",
        "succeeded User:admin CreateUser User:ann",
        "denied User:ann CreateUser Cluster User:ann lacks Alter on the cluster",
        "succeeded User:admin CreateAcls Cluster Allow User:ann from * to Write on Literal Topic:other; Allow",
        "denied User:ann ProduceBatches Topic:orders User:ann lacks Write",
        "succeeded User:admin SetPassword User:ann",
        "unauthenticated User:ann Login  wrong password",
        "unauthenticated User:ANONYMOUS Login  no such user",
        "succeeded User:admin AlterConfigs Topic:orders retention.ms=5000000",
        "failed User:admin AlterConfigs Topic:orders sasl.jaas.config; ",
        "failed User:admin AlterConfigs Cluster remote.storage.url; INVALID_CONFIG",
        "failed User:admin CreateTopic Topic:typo retention.ms; INVALID_CONFIG",
        "succeeded User:admin DeleteGroup Group:g",
        "succeeded User:admin DeleteRecords Topic:orders partition=0; before-offset=1",
        "succeeded User:admin DeleteAcls Cluster Allow User:ann",
        "succeeded User:admin DeleteTopic Topic:orders",
    ];
    let events = until_recorded(&admin, &wanted).await;
    assert_eq!(events.len(), wanted.len(), "{:#?}", Vec::from_iter(events.iter().map(line)));
    assert!(events.iter().all(|event| event.time_ms() > 0));
    let deletion = events.iter().find(|event| event.action == "DeleteTopic").unwrap();
    let AuditEvent { login, address, client_id, broker, .. } = deletion;
    assert_eq!(
        (&**login, &**address, &**client_id, *broker),
        ("password", "127.0.0.1", "anabranch-rust", Some(1))
    );

    let logs =
        [Node::Broker(1), Node::Metadata(1)].map(|node| secured.cluster.process(node).output()).concat();
    assert!(events.iter().all(|event| logs.contains(&event.id)), "{logs}");
    for secret in ["secret-", PASSWORD, ADMIN_PASSWORD] {
        assert!(!logs.contains(secret) && !format!("{events:?}").contains(secret), "{secret}");
    }

    let mut command = Command::new(binary());
    command.args([
        "audit",
        "--user=admin",
        "--since=1h",
        "--outcome=denied",
        "--resource=topic:",
        "--request-timeout-ms=60000",
    ]);
    command
        .env("ANABRANCH_PASSWORD", ADMIN_PASSWORD)
        .env("ANABRANCH_BOOTSTRAP_SERVER", secured.cluster.bootstrap());
    let shown = String::from_utf8(command.output().unwrap().stdout).unwrap();
    assert!(shown.lines().count() == 2 && shown.contains("User:ann lacks Write"), "{shown}");
}

#[tokio::test]
async fn only_an_acl_that_names_the_trail_opens_it_and_nobody_can_write_or_cut_it() {
    let secured = Secured::plaintext(cluster(), &[]).await;
    let admin = &secured.admin;
    let ann = secured.ann().await;
    let all = || ann_may(AclOperation::All);
    let retention = || ConfigChange::new(ConfigScope::Topic(AUDIT_TOPIC.into())).set("retention.ms", "-1");
    admin.create_acls([all().topic("*"), all().topic("_").prefixed()]).await.unwrap();
    fails(trail(&ann).await, ErrorCode::TopicNotAuthorized, AUDIT_TOPIC);
    fails(ann.alter_configs(retention()).await, ErrorCode::TopicNotAuthorized, AUDIT_TOPIC);
    admin.create_acls([ann_may(AclOperation::Read).topic(AUDIT_TOPIC)]).await.unwrap();
    until_recorded(&ann, &["denied User:ann AlterConfigs Topic:__anabranch_audit"]).await;

    admin.alter_configs(retention()).await.unwrap();
    fails(
        admin.alter_configs(retention().set("cleanup.policy", "compact")).await,
        ErrorCode::NotAllowed,
        "only retention",
    );
    fails(admin.delete_records(AUDIT_TOPIC, 0, 1).await, ErrorCode::NotAllowed, "retention");
    fails(admin.delete_topic(AUDIT_TOPIC).await, ErrorCode::NotAllowed, AUDIT_TOPIC);
    let forged = async { producer(admin).send(Record::new(AUDIT_TOPIC).value("{}")).await?.await };
    fails(forged.await, ErrorCode::NotAllowed, "internal topic");
}

#[tokio::test]
async fn a_flood_of_denials_makes_few_records_and_a_large_change_loses_no_detail() {
    let mut secured = Secured::plaintext(cluster(), &[]).await;
    let ann = secured.ann().await;
    for number in 0..300 {
        ann.describe_topic(&format!("t{}", number % 100)).await.unwrap_err();
    }
    let acls = (0..1000).map(|number| ann_may(AclOperation::Write).topic(format!("topic-{number}")));
    secured.admin.create_acls(acls).await.unwrap();
    // A broker that stops does not wait for the end of the interval.
    secured.cluster.process(Node::Broker(1)).terminate().await;
    secured.cluster.restart(Node::Broker(1)).await;

    let events =
        until_recorded(&secured.admin, &["denied User:ann * *", "succeeded User:admin CreateAcls"]).await;
    let denials = Vec::from_iter(events.iter().filter(|event| event.outcome == "denied"));
    assert!(denials.len() < 100);
    assert_eq!(denials.iter().map(|event| event.count).sum::<u64>(), 300);
    let acls = events.iter().filter(|event| event.action == "CreateAcls").flat_map(|event| &event.details);
    assert_eq!(acls.count(), 1000);
}

#[tokio::test]
async fn changes_are_made_while_the_topic_is_offline_and_their_records_outlast_every_process() {
    let mut cluster = cluster().brokers(4).start().await;
    let client = cluster.client().await;
    let placed = async || client.describe_topic(AUDIT_TOPIC).await.unwrap().partitions.remove(0);
    let replicas =
        eventually("its replicas", placed, |partition| partition.in_sync_replicas.len() == 3).await.replicas;
    let spare = (1..=4).find(|id| !replicas.contains(id)).unwrap() as u32;
    replicas.iter().for_each(|id| cluster.kill(Node::Broker(*id as u32)));

    let client = Client::connect(cluster.broker_address(spare)).await.unwrap();
    for name in ["first", "second"] {
        client.create_topic(NewTopic::new(name).replication_factor(1)).await.unwrap();
    }
    client
        .list_offsets_once(AUDIT_TOPIC, &[0], OffsetSpec::Latest, anabranch_testkit::DEADLINE)
        .await
        .unwrap()[0]
        .clone()
        .unwrap_err();
    cluster.nodes().into_iter().for_each(|node| cluster.kill(node));
    cluster.start_all().await;

    let wanted = ["first", "second"].map(|name| format!("succeeded User:ANONYMOUS CreateTopic Topic:{name}"));
    let events = until_recorded(&cluster.client().await, &wanted).await;
    assert_eq!(Vec::from_iter(events.iter().map(|event| &*event.resource)), ["Topic:first", "Topic:second"]);
}
