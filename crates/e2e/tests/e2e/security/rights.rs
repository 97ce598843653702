//! Every public RPC and Kafka API, called as nobody, as a user without the right, and as a user with it.

use std::collections::BTreeSet;

use anabranch_client::{AclOperation, AclSelection, NewAcl};
use anabranch_record::{Compression, ProducerEpoch, ProducerId, ProducerStamp};
use anabranch_testkit::Wire;
use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest};
use prost::Message;

use super::{PASSWORD, Secured, rights_grpc, rights_kafka};
use crate::support::*;

pub(super) const GROUP: &str = "readers";
pub(super) const TRANSACTIONAL_ID: &str = "teller";
/// What a row gives if the broker hangs up.
pub(super) const CLOSED: &str = "the connection was closed";

#[derive(Clone, Copy, Debug)]
pub(super) enum On {
    Topic(&'static str),
    Group(&'static str),
    TransactionalId(&'static str),
    Cluster,
}

pub(super) const ORDERS: On = On::Topic(TOPIC);
pub(super) const READERS: On = On::Group(GROUP);
pub(super) const TELLER: On = On::TransactionalId(TRANSACTIONAL_ID);

/// A batch of a producer that no coordinator knows.
pub(super) fn transactional_batch() -> Bytes {
    let mut batch = anabranch_testkit::wire::requests::builder(&["7"]);
    batch.set_transactional();
    batch.finish(
        Compression::None,
        Some(ProducerStamp { id: ProducerId(1 << 40), epoch: ProducerEpoch(0), base_sequence: 0 }),
    )
}

/// Where a call goes, and as whom.
#[derive(Clone)]
pub(super) struct Visit {
    pub(super) address: String,
    pub(super) user: Option<(&'static str, &'static str)>,
    pub(super) topic_id: Bytes,
}

pub(super) struct Row {
    pub(super) name: String,
    /// It needs all of these. With none, any user may call it.
    pub(super) rights: Vec<(AclOperation, On)>,
    /// For a list, which is not refused but leaves this out.
    pub(super) shows: Option<&'static str>,
    pub(super) needs_user: bool,
    /// Gives the outcome's `Debug` form.
    pub(super) call: Box<dyn Fn(Visit) -> LocalBoxFuture<'static, String>>,
}

#[derive(Debug, PartialEq)]
enum Verdict {
    Stranger,
    Refused,
    /// It may have failed for another reason.
    Served,
}

impl Row {
    pub(super) fn showing(self, name: &'static str) -> Self {
        Self { shows: Some(name), ..self }
    }

    pub(super) fn open_to_strangers(self) -> Self {
        Self { needs_user: false, ..self }
    }

    async fn expect(&self, visit: &Visit, expected: Verdict, who: &str) {
        let outcome = (self.call)(visit.clone()).await.replace("partition_error_code", "error_code");
        let has_code =
            |code| [',', ' '].iter().any(|end| outcome.contains(&format!(" error_code: {code}{end}")));
        let verdict = if outcome == CLOSED || outcome.contains("code: Unauthenticated") {
            Verdict::Stranger
        } else if outcome.contains("NotAuthorized")
            || [29, 30, 31, 53].into_iter().any(has_code)
            || self.shows.is_some_and(|name| !outcome.contains(&format!("{name:?}")))
        {
            Verdict::Refused
        } else {
            Verdict::Served
        };
        assert_eq!(verdict, expected, "{} as {who}: {outcome}", self.name);
    }
}

fn on(acl: NewAcl, resource: On) -> NewAcl {
    match resource {
        On::Topic(name) => acl.topic(name),
        On::Group(name) => acl.group(name),
        On::TransactionalId(id) => acl.transactional_id(id),
        On::Cluster => acl,
    }
}

async fn check(rows: Vec<Row>, served: impl AsyncFnOnce(&str) -> BTreeSet<String>) {
    let secured = Secured::plaintext(cluster(), &[]).await;
    let admin = &secured.admin;
    let address = secured.cluster.broker_address(1);
    let in_table: BTreeSet<_> = rows.iter().map(|row| row.name.clone()).collect();
    assert_eq!(
        Vec::from_iter(served(&address).await.symmetric_difference(&in_table)),
        [""; 0],
        "the table differs"
    );
    send(admin, 0..2, 2).await;
    let _teller = anabranch_producer::Producer::builder(admin).transactional(TRANSACTIONAL_ID).await.unwrap();
    let _member = Member::join(from_start(admin, GROUP)).await;
    stable(admin, GROUP, &[2]).await;

    let nobody = Visit { address, user: None, topic_id: admin.describe_topic(TOPIC).await.unwrap().id };
    let ann = Visit { user: Some(("ann", PASSWORD)), ..nobody.clone() };
    let give = async |acls: Vec<NewAcl>| {
        admin.delete_acls([AclSelection::all()]).await.unwrap();
        admin.create_acls(acls).await.unwrap();
    };
    for row in &rows {
        row.expect(&nobody, if row.needs_user { Verdict::Stranger } else { Verdict::Served }, "nobody").await;
        row.expect(
            &ann,
            if row.rights.is_empty() { Verdict::Served } else { Verdict::Refused },
            "a new user",
        )
        .await;
    }
    for row in &rows {
        for &(operation, resource) in &row.rights {
            let all = row.rights.iter().map(|(_, resource)| on(super::ann_may(AclOperation::All), *resource));
            give(all.chain([on(NewAcl::deny("User:ann", operation), resource)]).collect()).await;
            row.expect(&ann, Verdict::Refused, &format!("a user with all but {operation:?} on {resource:?}"))
                .await;
        }
        give(
            row.rights.iter().map(|&(operation, resource)| on(super::ann_may(operation), resource)).collect(),
        )
        .await;
        row.expect(&ann, Verdict::Served, "a user with just the rights").await;
    }
}

#[tokio::test]
async fn every_rpc_needs_a_user_with_its_right() {
    check(rights_grpc::rows(), async |_| {
        let files = prost_types::FileDescriptorSet::decode(anabranch_api::FILE_DESCRIPTOR_SET).unwrap().file;
        let methods = files.iter().flat_map(|file| &file.service).flat_map(|service| {
            service.method.iter().map(|method| rights_grpc::key(service.name(), method.name()))
        });
        methods.collect()
    })
    .await;
}

#[tokio::test]
async fn every_kafka_api_needs_a_user_with_its_right() {
    check(rights_kafka::rows(), async |address| {
        let served = Wire::connect(address).await.call(3, &ApiVersionsRequest::default()).await.api_keys;
        served.iter().map(|api| format!("{:?}", ApiKey::try_from(api.api_key).unwrap())).collect()
    })
    .await;
}
