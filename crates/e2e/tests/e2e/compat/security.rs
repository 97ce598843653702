//! Kafka's clients and tools on a cluster with TLS and authentication. These do not run against Kafka.

use std::fs;
use std::process::Command;
use std::sync::Arc;

use anabranch_client::{AclSelection, Client as Sdk};
use anabranch_testkit::{Authority, Node, Process, eventually, in_repository};

use super::driver::{Driver, EARLIEST, received};
use super::libraries::{Client, Library, java};
use super::record::Record;
use crate::security::{ADMIN_PASSWORD, PASSWORD, Secured, trusting};
use crate::support::{TOPIC, binary, cluster, read_all};

cases! {
    works_over_sasl_ssl: java4 java4_kip848 confluent kafka_python kafka_python_old kafkajs;
    names_why_it_cannot_connect: java4 confluent kafka_python kafkajs;
}

const MECHANISMS: [&str; 3] = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"];

/// SASL_SSL as each library spells it.
fn settings(
    library: Library,
    authority: &Authority,
    mechanism: &str,
    (user, password): (&str, &str),
) -> Vec<String> {
    let ca = &authority.certificate;
    let lines = match library {
        Library::KafkaJs => {
            let ssl = serde_json::json!({ "ca": fs::read_to_string(ca).unwrap() });
            let sasl = serde_json::json!({ "mechanism": mechanism.to_lowercase(), "username": user, "password": password });
            return vec![format!("ssl={ssl}"), format!("sasl={sasl}")];
        }
        Library::Confluent => format!("ssl.ca.location={ca}\nsasl.username={user}\nsasl.password={password}"),
        Library::KafkaPython | Library::KafkaPythonOld => {
            format!("ssl.cafile={ca}\nsasl.plain.username={user}\nsasl.plain.password={password}")
        }
        _ => {
            let module =
                if mechanism == "PLAIN" { "plain.PlainLoginModule" } else { "scram.ScramLoginModule" };
            format!(
                "ssl.truststore.type=PEM\nssl.truststore.location={ca}\nsasl.jaas.config=\
                 org.apache.kafka.common.security.{module} required username=\"{user}\" password=\"{password}\";"
            )
        }
    };
    format!("security.protocol=SASL_SSL\nsasl.mechanism={mechanism}\n{lines}")
        .lines()
        .map(str::to_owned)
        .collect()
}

fn refs(settings: &[String]) -> Vec<&str> {
    settings.iter().map(String::as_str).collect()
}

fn driver(client: Client, secured: &Secured) -> Arc<Driver> {
    Driver::start(client, secured.cluster.bootstrap(), client.library.command())
}

async fn works_over_sasl_ssl(client: Client) {
    let secured =
        Secured::over_tls(cluster().coordinator_flags(&["--initial-rebalance-delay-ms", "0"]), &[]).await;
    secured.let_ann_work().await;
    let driver = driver(client, &secured);
    let as_ann = |mechanism| settings(client.library, &secured.authority, mechanism, ("ann", PASSWORD));
    for (first, mechanism) in (0..).step_by(10).zip(MECHANISMS) {
        driver
            .producer(&refs(&as_ann(mechanism)))
            .await
            .send(TOPIC, &Record::numbered(first..first + 10, 2))
            .await;
    }
    // Large enough to be sent from the file, and in many TLS records.
    let large = "0".repeat(900_000) + "30";
    let writer = anabranch_producer::Producer::builder(&secured.admin).build().unwrap();
    let record = anabranch_producer::Record::new(TOPIC).value(&large);
    writer.send(record).await.unwrap().await.unwrap();
    let member =
        driver.subscribe(TOPIC, "g", &[&refs(&as_ann(MECHANISMS[2]))[..], &[EARLIEST]].concat()).await;
    assert_eq!(received(&[&member], 31).await, Vec::from_iter(0..31));
    assert_eq!(read_all(&secured.admin, TOPIC).await.len(), 31);
}

async fn names_why_it_cannot_connect(client: Client) {
    let mut secured = Secured::over_tls(cluster(), &[]).await;
    // How to give up soon, and its words for a wrong password, an unknown authority and an expired certificate.
    let (hurry, causes): (&[&str], _) = match client.library {
        Library::KafkaJs => {
            (&[r#"retry={"retries":0}"#], ["wrong user name or password", "unable to verify", "expired"])
        }
        Library::Confluent => (
            &["socket.timeout.ms=5000"],
            ["wrong user name or password", "certificate verify failed", "certificate verify failed"],
        ),
        Library::KafkaPython => (
            &["bootstrap.timeout.ms=5000"],
            ["wrong user name or password", "certificate verify failed", "has expired"],
        ),
        _ => (
            &["default.api.timeout.ms=8000", "request.timeout.ms=8000"],
            ["wrong user name or password", "PKIX path", "CertificateExpiredException"],
        ),
    };
    let refused = async |settings: Vec<String>, cause: &str| {
        let said = driver(client, &secured).refusal(&[&refs(&settings)[..], hurry].concat()).await;
        assert!(said.contains(cause), "it does not say {cause:?}:\n{said}");
    };
    let with = |authority, password| settings(client.library, authority, MECHANISMS[1], ("ann", password));
    let other = Authority::new("other");
    refused(with(&secured.authority, "guess"), causes[0]).await;
    refused(with(&other, PASSWORD), causes[1]).await;
    // Kafka's protocol has no way to tell the client, so this cause is in the broker's log.
    refused(Vec::new(), "").await;

    secured.authority.issue_expired("broker");
    let expired = async || {
        Sdk::builder(secured.cluster.bootstrap()).tls(trusting(&secured.authority)).connect().await.err()
    };
    eventually("the reload", expired, |error| {
        error.as_ref().is_some_and(|error| error.message().contains("expired"))
    })
    .await;
    refused(with(&secured.authority, PASSWORD), causes[2]).await;
    secured.cluster.process(Node::Broker(1)).wait_for_line("it is plaintext, and this port needs TLS").await;
}

/// Runs a program to its end, which must be a success, and returns what it printed.
async fn output_of(mut command: Command) -> String {
    let log = tempfile::NamedTempFile::new().unwrap();
    let mut process = Process::spawn(&mut command, log.path());
    assert!(process.wait().await.success(), "{command:?}");
    process.output()
}

#[tokio::test]
async fn kafkas_tools_manage_users_acls_and_quotas_and_our_cli_reads_their_properties() {
    let secured = Secured::over_tls(cluster(), &[]).await;
    let properties = secured.cluster.dir().join("client.properties");
    let servers = secured.cluster.bootstrap();
    fs::write(
        &properties,
        settings(Library::Java4, &secured.authority, MECHANISMS[2], ("admin", ADMIN_PASSWORD)).join("\n"),
    )
    .unwrap();
    let run = async |mut command: Command, line: &str| {
        command
            .args(line.split(' '))
            .args(["--bootstrap-server", &servers, "--command-config"])
            .arg(&properties);
        output_of(command).await
    };
    let tool = async |line: &str| {
        run(
            java(in_repository("target/kafka/libs/*").to_str().unwrap()),
            &format!("org.apache.kafka.tools.{line}"),
        )
        .await
    };
    let ours = async |line: &str| run(Command::new(crate::support::binary()), line).await;
    let lines = |text: String, sign: &str| {
        let mut lines: Vec<_> =
            text.lines().filter(|line| line.contains(sign)).map(|line| line.trim().to_owned()).collect();
        lines.sort();
        lines
    };

    let bob = "--entity-type users --entity-name bob";
    tool(&format!("ConfigCommand --alter {bob} --add-config SCRAM-SHA-512=[iterations=8192,password=his]"))
        .await;
    tool(&format!("ConfigCommand --alter {bob} --add-config producer_byte_rate=1024")).await;
    secured.builder().credentials("bob", "his").connect().await.unwrap();
    let described = tool(&format!("ConfigCommand --describe {bob}")).await;
    assert!(described.contains("SCRAM-SHA-512=iterations=8192"), "{described}");
    assert_eq!(lines(ours(&format!("configs --describe {bob}")).await, "Quota"), lines(described, "Quota"));

    tool(
        "AclCommand --add --allow-principal User:bob --producer --topic pay --resource-pattern-type prefixed",
    )
    .await;
    ours("acls --add --allow-principal User:ann --consumer --topic orders --group g").await;
    let listed = lines(tool("AclCommand --list").await, "Type=");
    assert_eq!((listed.len(), lines(ours("acls --list").await, "Type=")), (9, listed));
    tool("AclCommand --remove --force --topic payments --resource-pattern-type match").await;
    let left = secured.admin.list_acls(AclSelection::all()).await.unwrap();
    assert_eq!(Vec::from_iter(left.iter().map(|acl| &*acl.principal)), ["User:ann"; 3]);
}

#[tokio::test]
async fn franz_gos_own_test_of_scram_passes() {
    let secured = Secured::plaintext(cluster(), &[]).await;
    for bits in [256, 512] {
        let mut command = Command::new(in_repository("target/clients/go/kgo.test"));
        command.args(["-test.v", "-test.run=^TestSCRAMAuth$"]).env("KGO_SEEDS", secured.cluster.bootstrap());
        command.env("KGO_TEST_SCRAM", format!("admin:{ADMIN_PASSWORD}:{bits}"));
        command.env("KGO_TEST_SCRAM_SEEDS", secured.cluster.bootstrap());
        assert!(output_of(command).await.contains("--- PASS: TestSCRAMAuth"));
    }
}

#[tokio::test]
async fn a_server_and_the_cli_read_the_stores_that_keytool_makes() {
    let dir = tempfile::tempdir().unwrap();
    let in_dir = |program: &std::path::Path, line: &str| {
        let mut command = Command::new(program);
        command.args(line.split(' ')).current_dir(&dir);
        command
    };
    for (format, algorithm) in [("PKCS12", "EC -groupname secp256r1"), ("JKS", "EC"), ("JKS", "RSA")] {
        let store = format!("{}.{format}", algorithm.replace(' ', ""));
        let make = format!(
            "-genkeypair -keyalg {algorithm} -dname CN=localhost -storetype {format} -keystore {store} \
             -storepass secret -keypass secret"
        );
        assert!(in_dir("keytool".as_ref(), &make).output().unwrap().status.success());
        let properties = format!(
            "security.protocol=SSL\nssl.keystore.location={store}\nssl.keystore.password=secret\n\
             ssl.truststore.location={store}\nssl.truststore.password=secret\n"
        );
        fs::write(dir.path().join("properties"), properties).unwrap();

        let serve = format!(
            "dev --listen 127.0.0.1:0 --http-listen 127.0.0.1:0 --data-dir {store}.data --topic orders:1 \
             --tls-cert {store} --tls-client-ca {store} --tls-passwords properties"
        );
        let mut dev =
            Process::spawn(&mut in_dir(&binary(), &serve), &dir.path().join(format!("{store}.log")));
        let ready = dev.wait_for_line("is ready").await;
        let address = ready.split(' ').find_map(|field| field.strip_prefix("clients=")).unwrap();
        let port = address.rsplit_once(':').unwrap().1;
        let list = format!("topics --list --bootstrap-server localhost:{port} --command-config properties");
        let listed = in_dir(&binary(), &list).output().unwrap();
        assert!(String::from_utf8_lossy(&listed.stdout).contains("orders"), "{store}: {listed:?}");
    }
}
