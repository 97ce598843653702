//! Registries share one topic, which nothing else can change.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};

use anabranch_api::SCHEMAS_TOPIC;
use anabranch_client::{ConfigChange, ConfigScope, ErrorCode, NewTopic};
use anabranch_producer::Record;
use anabranch_testkit::{Node, eventually};
use futures_util::future::join_all;

use super::{Registry, optional_field, record_of, register_directly};
use crate::security::fails;
use crate::support::*;

#[tokio::test]
async fn two_registries_that_register_at_once_while_brokers_are_killed_agree_on_every_id() {
    let mut cluster = cluster().brokers(3).start().await;
    let client = cluster.client().await;
    let mut registries = [Registry::start(&cluster).await, Registry::start(&cluster).await];
    // The id and the version that each subject's field was given.
    let given = RefCell::new(BTreeMap::new());
    let is_over = Cell::new(false);

    // Each registry has a writer to each subject, and all four send the same schemas.
    let writers = (0..4).map(|writer| {
        let api = registries[writer % 2].api.clone();
        let given = &given;
        let is_over = &is_over;
        async move {
            let subject = format!("subject-{}", writer / 2);
            let mut field = 0;
            while !is_over.get() {
                let schema = record_of(&optional_field(&format!("f{field}")));
                match api.send(&format!("POST /subjects/{subject}/versions"), schema).await {
                    Ok(answer) => {
                        let numbers = (answer["id"].as_i64().unwrap(), answer["version"].as_i64().unwrap());
                        assert_eq!(
                            *given.borrow_mut().entry((subject.clone(), field)).or_insert(numbers),
                            numbers
                        );
                        field += 1;
                    }
                    Err((code, message)) => assert!(code / 100 == 500, "{code}: {message}"),
                }
            }
        }
    });
    let more_registrations = async || {
        let wanted = given.borrow().len() + 10;
        eventually("more registrations", async || given.borrow().len(), |count| *count >= wanted).await;
    };
    let nemesis = async {
        for _ in 0..3 {
            more_registrations().await;
            let describe = async || client.describe_topic(SCHEMAS_TOPIC).await.unwrap().partitions.remove(0);
            let partition = eventually("a full ISR", describe, |one| one.in_sync_replicas.len() == 3).await;
            let leader = Node::Broker(partition.leader.unwrap() as u32);
            cluster.kill(leader);
            more_registrations().await;
            cluster.restart(leader).await;
        }
        is_over.set(true);
    };
    tokio::join!(join_all(writers), nemesis);

    let given = given.into_inner();
    let ids = BTreeSet::from_iter(given.iter().map(|((_, field), (id, _))| (*id, *field)));
    let fields = BTreeSet::from_iter(given.keys().map(|(_, field)| field));
    assert_eq!(ids.len(), fields.len(), "a schema has two ids");
    registries[0].process.kill();
    registries[0] = Registry::start(&cluster).await;
    let listed = registries[0].api.get("/schemas").await;
    assert_eq!(listed, registries[1].api.get("/schemas").await);
    for ((subject, field), (id, version)) in given {
        let mut versions = listed.as_array().unwrap().iter();
        let found = versions.find(|one| one["subject"] == *subject && one["version"] == version).unwrap();
        assert!(
            found["id"] == id && found["schema"].as_str().unwrap().contains(&format!("\"f{field}\"")),
            "{found}"
        );
    }
}

#[tokio::test]
async fn no_client_can_shape_write_trim_or_delete_the_topic() {
    let cluster = cluster().start().await;
    let client = cluster.client().await;
    let own_shape = NewTopic::new(SCHEMAS_TOPIC).partitions(2);
    fails(client.create_topic(own_shape).await, ErrorCode::NotAllowed, "own state");
    register_directly(&client, "").await;

    fails(client.delete_topic(SCHEMAS_TOPIC).await, ErrorCode::NotAllowed, "own state");
    fails(client.add_partitions(SCHEMAS_TOPIC, 2).await, ErrorCode::NotAllowed, "own state");
    fails(client.delete_records(SCHEMAS_TOPIC, 0, 1).await, ErrorCode::NotAllowed, "cannot be deleted");
    let change = ConfigChange::new(ConfigScope::Topic(SCHEMAS_TOPIC.into())).set("cleanup.policy", "delete");
    fails(client.alter_configs(change).await, ErrorCode::NotAllowed, "fixed");
    let tombstone = producer(&client).send(Record::new(SCHEMAS_TOPIC).key("schema/1")).await.unwrap();
    fails(tombstone.await, ErrorCode::NotAllowed, "internal topic");
    let garbage = anabranch_api::message!(anabranch_api::v1::AppendSchemaEntriesRequest {
        expected_offset: 2,
        entries: vec!["{}".into()]
    });
    fails(client.append_schema_entries(garbage).await, ErrorCode::InvalidRequest, "entry 0");
    assert!(client.schema_by_id(1).await.is_ok());
}
