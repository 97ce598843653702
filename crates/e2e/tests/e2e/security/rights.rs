//! Every public RPC and Kafka API, called as nobody, as a user without the right, and as a user with it. The user
//! gives a password, or a token whose group has the rights.

use std::collections::BTreeSet;
use std::time::Duration;

use anabranch_client::{AclOperation, AclSelection, Client, NewAcl};
use anabranch_record::{Compression, ProducerEpoch, ProducerId, ProducerStamp};
use anabranch_testkit::{Issuer, Wire};
use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use kafka_protocol::messages::{ApiKey, ApiVersionsRequest};
use prost::Message;

use super::{Secured, rights_grpc, rights_kafka};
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
    pub(super) login: Login,
    pub(super) topic_id: Bytes,
}

/// What `ann` shows.
#[derive(Clone)]
pub(super) enum Login {
    Nothing,
    Password,
    Token(String),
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

/// Each call is made by a user of its own, or the trail would summarise them.
async fn check_denials_are_audited(rows: &[Row], visit: &Visit, issuer: &Issuer, admin: &Client) {
    let mut wanted = Vec::new();
    for row in rows.iter().filter(|row| !row.rights.is_empty() && row.shows.is_none()) {
        let login = Login::Token(issuer.token(&row.name, &[], Duration::from_secs(3600)));
        row.expect(&Visit { login, ..visit.clone() }, Verdict::Refused, "a user with no group").await;
        wanted.push(format!("denied User:{} ", row.name));
    }
    super::audit::until_recorded(admin, &wanted).await;
}

/// The ACLs are for `holder`, which is `ann` herself or the group in her token.
async fn check(rows: Vec<Row>, holder: &str, served: impl AsyncFnOnce(&str) -> BTreeSet<String>) {
    let hour = Duration::from_secs(3600);
    let issuer = Issuer::start(hour).await;
    let secured = Secured::plaintext(cluster(), &issuer.broker_flags()).await;
    let admin = &secured.admin;
    let address = secured.cluster.broker_address(1);
    let in_table: BTreeSet<_> = rows.iter().map(|row| row.name.clone()).collect();
    assert_eq!(
        Vec::from_iter(served(&address).await.symmetric_difference(&in_table)),
        [""; 0],
        "the table differs"
    );
    send(admin, 0..2, 2).await;
    crate::schemas::register_directly(admin, "").await;
    let _teller = anabranch_producer::Producer::builder(admin).transactional(TRANSACTIONAL_ID).await.unwrap();
    let _member = Member::join(from_start(admin, GROUP)).await;
    stable(admin, GROUP, &[2]).await;

    let nobody =
        Visit { address, login: Login::Nothing, topic_id: admin.describe_topic(TOPIC).await.unwrap().id };
    let group = holder.strip_prefix("Group:");
    let login =
        group.map_or(Login::Password, |group| Login::Token(issuer.token("ann", &["other", group], hour)));
    let ann = Visit { login, ..nobody.clone() };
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
    if group.is_some() {
        check_denials_are_audited(&rows, &nobody, &issuer, admin).await;
    }
    for row in &rows {
        for &(operation, resource) in &row.rights {
            let all = row
                .rights
                .iter()
                .map(|(_, resource)| on(NewAcl::allow(holder, AclOperation::All), *resource));
            give(all.chain([on(NewAcl::deny(holder, operation), resource)]).collect()).await;
            row.expect(&ann, Verdict::Refused, &format!("a user with all but {operation:?} on {resource:?}"))
                .await;
        }
        give(
            row.rights
                .iter()
                .map(|&(operation, resource)| on(NewAcl::allow(holder, operation), resource))
                .collect(),
        )
        .await;
        row.expect(&ann, Verdict::Served, "a user with just the rights").await;
    }
}

async fn check_rpcs(holder: &str) {
    check(rights_grpc::rows(), holder, async |_| {
        let files = prost_types::FileDescriptorSet::decode(anabranch_api::FILE_DESCRIPTOR_SET).unwrap().file;
        let methods = files.iter().flat_map(|file| &file.service).flat_map(|service| {
            service.method.iter().map(|method| rights_grpc::key(service.name(), method.name()))
        });
        methods.collect()
    })
    .await;
}

async fn check_kafka_apis(holder: &str) {
    check(rights_kafka::rows(), holder, async |address| {
        let served = Wire::connect(address).await.call(3, &ApiVersionsRequest::default()).await.api_keys;
        served.iter().map(|api| format!("{:?}", ApiKey::try_from(api.api_key).unwrap())).collect()
    })
    .await;
}

#[tokio::test]
async fn every_rpc_needs_a_user_with_its_right() {
    check_rpcs("User:ann").await;
}

#[tokio::test]
async fn every_rpc_takes_a_token_whose_group_has_its_right() {
    check_rpcs("Group:staff").await;
}

#[tokio::test]
async fn every_kafka_api_needs_a_user_with_its_right() {
    check_kafka_apis("User:ann").await;
}

#[tokio::test]
async fn every_kafka_api_takes_a_token_whose_group_has_its_right() {
    check_kafka_apis("Group:staff").await;
}
