//! TLS, authentication, ACLs, limits and quotas.

pub(crate) mod audit;
mod cluster_wide;
mod crowd;
mod hidden_names;
mod http_ports;
mod limits;
mod memory;
mod rights;
mod rights_grpc;
mod rights_kafka;
mod streams;
mod tls;
mod tokens;
mod users;

use std::fs;

use anabranch_client::{AclOperation, Client, ClientBuilder, Error, ErrorCode, NewAcl, Tls};
use anabranch_testkit::wire::requests::Topic;
use anabranch_testkit::{Authority, Cluster, ClusterBuilder, DEADLINE, Wire};
use kafka_protocol::messages::{SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest};

use crate::support::{TOPIC, topic};

pub(crate) const ADMIN_PASSWORD: &str = "the first secret";
/// Of every other user.
pub(crate) const PASSWORD: &str = "a:second,secret";

/// A cluster that authenticates, with [`TOPIC`] in two partitions and the user `ann`, who has no rights.
pub(crate) struct Secured {
    pub(crate) cluster: Cluster,
    pub(crate) admin: Client,
    /// It signed the brokers' certificate, if they have TLS.
    pub(crate) authority: Authority,
    pub(crate) services: Authority,
    has_tls: bool,
}

pub(crate) fn trusting(authority: &Authority) -> Tls {
    Tls::new().trust_pem(fs::read(&authority.certificate).unwrap())
}

impl Secured {
    /// The client port is plaintext, which is all that a [`Wire`] speaks.
    pub(crate) async fn plaintext(builder: ClusterBuilder, flags: &[&str]) -> Self {
        Self::start(builder, flags, false).await
    }

    pub(crate) async fn over_tls(builder: ClusterBuilder, flags: &[&str]) -> Self {
        Self::start(builder, flags, true).await
    }

    async fn start(builder: ClusterBuilder, flags: &[&str], has_tls: bool) -> Self {
        let authority = Authority::new("clients");
        let services = Authority::new("services");
        let broker = authority.issue("broker");
        let service = services.issue_for("service", &[]);
        let password_file = format!("{}.password", services.certificate);
        fs::write(&password_file, format!("{ADMIN_PASSWORD}\n")).unwrap();
        let tls: &[&str] =
            if has_tls { &["--tls-cert", &broker.certificate, "--tls-key", &broker.key] } else { &[] };
        let builder = builder
            .broker_flags(&[&["--auth", "--admin-password-file", &password_file], tls, flags].concat());
        let internal = [
            ["--internal-tls-cert", &service.certificate],
            ["--internal-tls-key", &service.key],
            ["--internal-tls-ca", &services.certificate],
            ["--log-level", "debug"],
        ];
        let cluster = builder.service_flags(internal.as_flattened()).start().await;
        let admin = Client::builder(cluster.bootstrap())
            .connect_timeout(DEADLINE)
            .credentials("admin", ADMIN_PASSWORD);
        let admin = if has_tls { admin.tls(trusting(&authority)) } else { admin }.connect().await.unwrap();
        admin.create_topic(topic(2)).await.unwrap();
        admin.create_user("ann", PASSWORD).await.unwrap();
        Self { cluster, admin, authority, services, has_tls }
    }

    pub(crate) fn builder(&self) -> ClientBuilder {
        let builder = Client::builder(self.cluster.bootstrap()).connect_timeout(DEADLINE);
        if self.has_tls { builder.tls(trusting(&self.authority)) } else { builder }
    }

    pub(crate) async fn ann(&self) -> Client {
        self.builder().credentials("ann", PASSWORD).connect().await.unwrap()
    }

    /// Lets `ann` write and read [`TOPIC`], in any group.
    pub(crate) async fn let_ann_work(&self) {
        self.let_work("User:ann").await;
    }

    pub(crate) async fn let_work(&self, principal: &str) {
        let may = |operation| NewAcl::allow(principal, operation);
        let acls = [
            may(AclOperation::Write).topic(TOPIC),
            may(AclOperation::Read).topic(TOPIC),
            may(AclOperation::Read).group("*"),
        ];
        self.admin.create_acls(acls).await.unwrap();
    }

    async fn wire_as(&self, user: &str, password: &str) -> Wire {
        let mut wire = Wire::connect(&self.cluster.broker_address(1)).await;
        assert_eq!(log_in(&mut wire, user, password).await.error_code, 0);
        wire
    }
}

pub(crate) fn ann_may(operation: AclOperation) -> NewAcl {
    NewAcl::allow("User:ann", operation)
}

async fn log_in(wire: &mut Wire, user: &str, password: &str) -> SaslAuthenticateResponse {
    authenticate(wire, "PLAIN", format!("\0{user}\0{password}")).await
}

async fn log_in_with_token(wire: &mut Wire, token: &str) -> SaslAuthenticateResponse {
    authenticate(wire, "OAUTHBEARER", format!("n,,\x01auth=Bearer {token}\x01\x01")).await
}

async fn authenticate(wire: &mut Wire, mechanism: &'static str, message: String) -> SaslAuthenticateResponse {
    assert_eq!(
        wire.call(1, &SaslHandshakeRequest::default().with_mechanism(mechanism.into())).await.error_code,
        0
    );
    wire.call(2, &SaslAuthenticateRequest::default().with_auth_bytes(message.into())).await
}

/// [`TOPIC`], for requests that go by name.
fn wire_topic() -> Topic {
    Topic { name: kafka_protocol::protocol::StrBytes::from(TOPIC).into(), id: uuid::Uuid::nil() }
}

#[track_caller]
pub(crate) fn fails<T>(outcome: Result<T, Error>, code: ErrorCode, cause: &str) {
    let error = outcome.err().expect("it was to fail");
    assert!(error.code() == code && error.message().contains(cause), "{error:?}");
}
