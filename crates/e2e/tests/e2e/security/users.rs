//! Passwords, and what the cluster keeps.

use std::path::Path;

use anabranch_client::{AclSelection, QuotaChange, ScramMechanism};
use anabranch_testkit::{Node, eventually};
use kafka_protocol::messages::alter_user_scram_credentials_request::ScramCredentialUpsertion;
use kafka_protocol::messages::{AlterUserScramCredentialsRequest, ApiVersionsRequest};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::*;
use crate::servers::{dev, ready_field};
use crate::support::*;

fn holds(path: &Path, secret: &str) -> bool {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().any(|entry| holds(&entry.path(), secret)),
        // The reserve of disk space is large and empty.
        Err(_) if path.metadata().unwrap().len() > 4 << 20 => false,
        Err(_) => String::from_utf8_lossy(&fs::read(path).unwrap()).contains(secret),
    }
}

#[tokio::test]
async fn a_password_works_on_both_protocols_until_it_is_changed_and_is_never_kept() {
    let mut secured = Secured::plaintext(cluster(), &[]).await;
    let admin = secured.admin.clone();
    let ann = secured.ann().await;
    let mut open = secured.wire_as("ann", PASSWORD).await;
    admin.set_password("ann", "a third secret").await.unwrap();
    fails(ann.describe_caller().await, ErrorCode::Unauthenticated, "wrong user name or password");
    assert_eq!(open.call(12, &wire_topic().metadata()).await.topics[0].error_code, 29);
    secured.wire_as("ann", "a third secret").await;
    for (user, password) in [("ann", PASSWORD), ("ann", ""), (PASSWORD, "ann")] {
        let mut wire = Wire::connect(&secured.cluster.broker_address(1)).await;
        let refused = log_in(&mut wire, user, password).await;
        let message = refused.error_message.as_deref();
        assert_eq!(
            (refused.error_code, message),
            (58, Some("authentication failed: wrong user name or password"))
        );
        assert!(wire.is_closed().await);
    }

    fails(admin.create_user("ann", "x").await, ErrorCode::UserExists, "already exists");
    fails(admin.create_user("a:b", "x").await, ErrorCode::InvalidRequest, "no colon");
    fails(admin.create_user("bob", "").await, ErrorCode::InvalidRequest, "from 1 to 1024 bytes");
    fails(admin.set_password("bob", "x").await, ErrorCode::UnknownUser, "does not exist");
    fails(admin.delete_user("admin").await, ErrorCode::NotAllowed, "cannot be deleted");
    secured.cluster.process(Node::Broker(1)).wait_for_line("wrong password or mechanism").await;
    assert!(holds(&secured.cluster.data_dir(Node::Metadata(1)), "ann"));
    for secret in [ADMIN_PASSWORD, PASSWORD, "a third secret"] {
        assert!(!holds(secured.cluster.dir(), secret), "{secret} is in the data or the logs");
    }
    let shown = format!("{:?} {ann:?}", secured.builder().credentials("ann", PASSWORD));
    assert!(!shown.contains("secret") && !shown.contains("Basic"), "{shown}");
}

#[tokio::test]
async fn a_password_that_is_set_for_one_mechanism_replaces_the_plain_one() {
    let secured = Secured::plaintext(cluster(), &[]).await;
    // PBKDF2 with SHA-512 of "rotated", salted with "salt", over 4,096 rounds.
    let salted = concat!(
        "2f369f9d8e727f673f8b8387b893e4f0c0461b78f87ac334fcac49d9952c5c1b",
        "ff0c959d9b042ebea60e11b1d88523422a40d9e00b7fa4f04e9f48820363032c"
    );
    let salted = Vec::from_iter((0..64).map(|at| u8::from_str_radix(&salted[2 * at..][..2], 16).unwrap()));
    let upsertion = ScramCredentialUpsertion::default().with_name("ann".into()).with_mechanism(2);
    let upsertion =
        upsertion.with_iterations(4096).with_salt("salt".into()).with_salted_password(salted.into());
    let request = AlterUserScramCredentialsRequest::default().with_upsertions(vec![upsertion]);
    assert_eq!(
        secured.wire_as("admin", ADMIN_PASSWORD).await.call(0, &request).await.results[0].error_code,
        0
    );
    secured.wire_as("ann", "rotated").await;
    let old = secured.builder().credentials("ann", PASSWORD).connect().await;
    fails(old, ErrorCode::Unauthenticated, "wrong user name or password");
}

#[tokio::test]
async fn after_the_first_handshake_version_tokens_come_bare() {
    let secured = Secured::plaintext(cluster(), &[]).await;
    let mut wire = Wire::connect(&secured.cluster.broker_address(1)).await;
    wire.call(0, &SaslHandshakeRequest::default().with_mechanism("PLAIN".into())).await;
    let token = format!("\0admin\0{ADMIN_PASSWORD}");
    wire.send_raw(&[&(token.len() as u32).to_be_bytes(), token.as_bytes()].concat()).await;
    assert_eq!(wire.receive_raw().await.unwrap().len(), 0);
    assert_eq!(wire.call(12, &wire_topic().metadata()).await.topics[0].error_code, 0);

    assert_eq!(log_in(&mut wire, "admin", ADMIN_PASSWORD).await.error_code, 0);
    assert_eq!(wire.call(3, &ApiVersionsRequest::default()).await.error_code, 0);
    assert!(
        log_in(&mut wire, "ann", PASSWORD).await.error_message.unwrap().contains("cannot change its user")
    );
}

#[tokio::test]
async fn a_restore_keeps_users_acls_and_quotas_and_brings_back_no_deleted_user() {
    let mut secured = Secured::plaintext(cluster(), &[]).await;
    secured.let_ann_work().await;
    let admin = secured.admin.clone();
    admin.alter_quota(QuotaChange::new().user("ann").set("consumer_byte_rate", 1e6)).await.unwrap();
    let all = async || {
        (admin.list_users().await, admin.list_acls(AclSelection::all()).await, admin.list_quotas().await)
    };
    admin.create_user("bob", PASSWORD).await.unwrap();
    let cluster = &mut secured.cluster;
    fs::write(cluster.dir().join("password"), ADMIN_PASSWORD).unwrap();
    crate::operating::cli(cluster, "cluster backup saved --user admin --password-file password")
        .await
        .unwrap();
    admin.delete_user("bob").await.unwrap();
    let before = all().await;

    cluster.kill(Node::Metadata(1));
    fs::remove_dir_all(cluster.data_dir(Node::Metadata(1))).unwrap();
    crate::operating::cli(cluster, "cluster restore saved --id 1 --data-dir metadata-1").await.unwrap();
    cluster.restart(Node::Metadata(1)).await;
    eventually("the restore", async || admin.finish_restore().await, Result::is_ok).await.unwrap();
    assert_eq!(all().await, before);
    secured.wire_as("ann", PASSWORD).await;
}

#[tokio::test]
async fn the_first_password_counts_once_unless_it_is_reset() {
    let dir = tempfile::tempdir().unwrap();
    for (given, reset, works, refused) in [
        ("one", None, "one", "two"),
        ("two", None, "one", "two"),
        ("two", Some("--reset-admin-password"), "two", "one"),
    ] {
        fs::write(dir.path().join("password"), given).unwrap();
        let flags = Vec::from_iter(["--auth", "--admin-password-file", "password"].into_iter().chain(reset));
        let mut server = dev(dir.path(), &flags);
        let builder = Client::builder(ready_field(&mut server, "clients").await).connect_timeout(DEADLINE);
        builder.clone().credentials("admin", works).connect().await.unwrap();
        fails(
            builder.credentials("admin", refused).connect().await,
            ErrorCode::Unauthenticated,
            "wrong user name",
        );
        server.terminate().await;
    }
}

/// Passes one connection on to `broker`, and returns all that its client sent.
async fn tap(listener: TcpListener, broker: String) -> Vec<u8> {
    let (mut client, _) = listener.accept().await.unwrap();
    let mut broker = TcpStream::connect(broker).await.unwrap();
    let (mut from_client, mut to_client) = client.split();
    let (mut from_broker, mut to_broker) = broker.split();
    let mut sent = Vec::new();
    let upstream = async {
        while let Ok(count @ 1..) = from_client.read_buf(&mut sent).await {
            to_broker.write_all(&sent[sent.len() - count..]).await.unwrap();
        }
    };
    tokio::select! {
        () = upstream => {}
        _ = tokio::io::copy(&mut from_broker, &mut to_client) => {}
    }
    sent
}

#[tokio::test]
async fn with_scram_in_its_properties_the_cli_never_sends_the_password() {
    let secured = Secured::plaintext(cluster(), &[]).await;
    let header = tonic::metadata::BinaryMetadataValue::from_bytes(format!("ann:{PASSWORD}").as_bytes());
    let in_base64 = header.as_encoded_bytes();
    for mechanism in ["SCRAM-SHA-256", "SCRAM-SHA-512"] {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let file = secured.cluster.dir().join("client.properties");
        let properties = format!(
            "bootstrap.servers={}\nsecurity.protocol=SASL_PLAINTEXT\nsasl.mechanism={mechanism}\n\
             sasl.username=ann\nsasl.password={PASSWORD}\n",
            listener.local_addr().unwrap()
        );
        fs::write(&file, properties).unwrap();
        let mut whoami = tokio::process::Command::new(secured.cluster.command(Node::Broker(1)).get_program());
        whoami.args(["users", "--whoami", "--command-config"]).arg(&file);
        let (output, sent) = tokio::join!(whoami.output(), tap(listener, secured.cluster.broker_address(1)));
        let output = output.unwrap();
        assert_eq!(output.stdout, b"User:ann\n", "{output:?}");

        let was_sent = |text: &[u8]| sent.windows(text.len()).any(|window| window == text);
        // HTTP/2 compresses its headers, so the exchange itself is the evidence that no header carried the password.
        assert!(was_sent(mechanism.as_bytes()) && was_sent(b"n,,n=ann,r="));
        assert!(!was_sent(PASSWORD.as_bytes()) && !was_sent(in_base64));
    }
}

#[tokio::test]
async fn a_client_that_chose_scram_has_its_users_rights_and_sends_no_password() {
    let secured = Secured::plaintext(cluster(), &[]).await;
    let as_ann = |password| secured.builder().scram_credentials(ScramMechanism::Sha512, "ann", password);
    fails(as_ann("wrong").connect().await, ErrorCode::Unauthenticated, "wrong user name or password");
    let ann = as_ann(PASSWORD).connect().await.unwrap();
    assert!(ann.request(()).metadata().get("authorization").is_none());
    assert!(!format!("{ann:?}").contains(PASSWORD));
    fails(ann.describe_topic(TOPIC).await, ErrorCode::TopicNotAuthorized, "User:ann lacks");
    fails(ann.set_password("ann", "new").await, ErrorCode::NotAllowed, "in clear");

    secured.let_ann_work().await;
    send(&ann, 0..2, 2).await;
    assert_eq!(sorted_numbers(&read_all(&ann, TOPIC).await), [0, 1]);
    secured.admin.delete_user("ann").await.unwrap();
    fails(ann.describe_caller().await, ErrorCode::Unauthenticated, "has been deleted");
}
