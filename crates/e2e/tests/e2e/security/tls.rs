//! Certificates: what is refused and why, who a client certificate makes its holder, and replacing them.

use std::process::Command;
use std::time::Duration;

use anabranch_client::AclOperation::Describe;
use anabranch_testkit::{Issued, Node, Process, eventually};

use super::*;
use crate::servers::{dev, ready_field};
use crate::support::binary;
use crate::support::*;

fn showing(tls: Tls, issued: &Issued) -> Tls {
    tls.identity_pem(fs::read(&issued.certificate).unwrap(), fs::read(&issued.key).unwrap())
}

fn replace(old: &Issued, new: &Issued) {
    fs::copy(&new.certificate, &old.certificate).unwrap();
    fs::copy(&new.key, &old.key).unwrap();
}

#[tokio::test]
async fn each_failure_to_connect_names_its_cause_and_new_certificates_need_no_restart() {
    let dir = tempfile::tempdir().unwrap();
    let authority = Authority::new("ours");
    let other = Authority::new("other");
    let own = authority.issue("broker");
    let mut server =
        dev(dir.path(), &["--tls-cert", &own.certificate, "--tls-key", &own.key, "--topic", "orders:1"]);
    let address = ready_field(&mut server, "clients").await;
    let connect =
        async |tls: Tls| Client::builder(&address).tls(tls).connect_timeout(DEADLINE).connect().await;
    let first = connect(trusting(&authority)).await.unwrap();
    send(&first, 0..1, 1).await;

    fails(connect(trusting(&other)).await, ErrorCode::TlsFailed, "not signed by a trusted authority");
    fails(Client::connect(&address).await, ErrorCode::TlsFailed, "this port needs TLS");
    let mut wire = Wire::connect(&address).await;
    wire.send(12, &wire_topic().metadata()).await;
    assert!(wire.is_closed().await);
    server.wait_for_line("it is plaintext, and this port needs TLS").await;

    let becomes = async |issued: Issued, cause: &str| {
        replace(&own, &issued);
        let outcome = async || connect(trusting(&authority)).await.err();
        eventually(cause, outcome, |error| {
            error.as_ref().is_some_and(|error| error.message().contains(cause))
        })
        .await;
    };
    becomes(authority.issue_expired("expired"), "its certificate has expired").await;
    becomes(authority.issue_for("elsewhere", &["broker.example"]), "not valid for name \"127.0.0.1\"").await;
    connect(trusting(&authority).verify_host_name(false)).await.unwrap();
    becomes(other.issue("renewed"), "not signed by a trusted authority").await;

    fs::copy(authority.issue("stray").key, &own.key).unwrap();
    server.wait_for_line("the private key is not the certificate's").await;
    connect(trusting(&other)).await.unwrap();
    send(&first, 1..2, 1).await;
}

#[tokio::test]
async fn tls_to_a_plaintext_port_says_so() {
    let cluster = cluster().start().await;
    let authority = Authority::new("ours");
    let builder = Client::builder(cluster.bootstrap())
        .tls(trusting(&authority))
        .connect_timeout(Duration::from_secs(3));
    fails(builder.connect().await, ErrorCode::Unavailable, "as a plaintext port does");
}

#[tokio::test]
async fn a_client_certificate_is_a_user_named_by_its_subject() {
    let people = Authority::new("people");
    let flags = ["--tls-client-ca", &people.certificate, "--tls-client-auth", "requested"];
    let secured = Secured::over_tls(cluster(), &flags).await;
    let as_holder = |issued: &Issued| secured.builder().tls(showing(trusting(&secured.authority), issued));
    let holder = as_holder(&people.issue("admin")).connect().await.unwrap();
    assert_eq!(holder.describe_caller().await.unwrap().principal, "User:CN=admin");
    fails(holder.describe_topic(TOPIC).await, ErrorCode::TopicNotAuthorized, "User:CN=admin lacks Describe");
    secured.admin.create_acls([NewAcl::allow("User:CN=admin", Describe).topic(TOPIC)]).await.unwrap();
    holder.describe_topic(TOPIC).await.unwrap();
    assert_eq!(
        holder.with_credentials("ann", PASSWORD).describe_caller().await.unwrap().principal,
        "User:ann"
    );

    fails(secured.builder().connect().await, ErrorCode::Unauthenticated, "requires a user name and password");
    fails(
        as_holder(&people.issue_expired("old")).connect().await,
        ErrorCode::TlsFailed,
        "our certificate has expired",
    );
    fails(
        as_holder(&secured.authority.issue("x")).connect().await,
        ErrorCode::TlsFailed,
        "does not trust our certificate",
    );
}

#[tokio::test]
async fn no_reload_makes_one_authority_good_for_both_clients_and_services() {
    for changes_clients in [true, false] {
        let people = Authority::new("people");
        let flags = ["--tls-client-ca", &people.certificate, "--tls-client-auth", "requested"];
        let mut secured = Secured::over_tls(cluster(), &flags).await;
        let files = [&secured.services.certificate, &people.certificate];
        let both = files.map(|file| fs::read(file).unwrap()).concat();
        fs::write(files[usize::from(changes_clients)], both).unwrap();
        secured.cluster.process(Node::Broker(1)).wait_for_line("would share an authority").await;
    }
}

#[tokio::test]
async fn services_move_to_a_new_authority_without_a_restart() {
    let mut secured = Secured::over_tls(cluster().brokers(2).metadata_nodes(3), &[]).await;
    send(&secured.admin, 0..10, 2).await;
    let old = &secured.services.certificate;
    let new = Authority::new("new services");
    let file = |name| old.replace("ca.pem", name);
    replace(&Issued { certificate: file("service.pem"), key: file("service.key") }, &new.issue("service"));
    fs::copy(&new.certificate, old).unwrap();
    for node in secured.cluster.nodes() {
        secured.cluster.process(node).wait_for_line("new connections use the new").await;
    }
    // It knows only the new authority, so all that it does shows that the others took it up.
    secured.cluster.restart(Node::Broker(2)).await;
    send(&secured.admin, 10..20, 2).await;
    assert_eq!(
        take(&mut from_start(&secured.admin, "g").subscribe([TOPIC]).await.unwrap(), 20).await.len(),
        20
    );
}

#[tokio::test]
async fn a_set_up_that_would_be_open_or_broken_is_refused_at_the_start() {
    let dir = tempfile::tempdir().unwrap();
    let authority = Authority::new("ours");
    let other = Authority::new("other");
    let Issued { certificate, key } = authority.issue("node");
    let ca = &authority.certificate;
    let broker = "broker --id 1 --data-dir data --internal-listen 127.0.0.1:0 --metadata 127.0.0.1:1 --listen 127.0.0.1:0";
    let dev = "dev --ephemeral --listen 127.0.0.1:0 --http-listen 127.0.0.1:0";
    let internal =
        format!("{broker} --internal-tls-cert {certificate} --internal-tls-key {key} --internal-tls-ca");
    for (line, cause) in [
        (format!("{broker} --auth"), "--auth needs mutual TLS between the services"),
        (format!("{internal} {}", other.certificate), "other services would refuse this one"),
        (
            format!("{internal} {ca} --tls-cert {certificate} --tls-key {key} --tls-client-ca {ca}"),
            "share an authority",
        ),
        (format!("{dev} --auth"), "set ANABRANCH_ADMIN_PASSWORD"),
        (format!("{dev} --tls-cert {key} --tls-key {key}"), "node.key: it holds no certificate"),
        (format!("{dev} --tls-cert {certificate} --tls-key missing"), "cannot read missing"),
    ] {
        let mut command = Command::new(binary());
        let mut process =
            Process::spawn(command.current_dir(&dir).args(line.split(' ')), &dir.path().join("log"));
        assert_eq!(process.wait().await.code(), Some(1), "{line}");
        assert!(process.output().contains(cause), "{line}");
    }
}
