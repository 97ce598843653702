//! Starting and stopping servers, and what they say when they cannot start.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anabranch_client::{Client, ErrorCode};
use anabranch_testkit::{Node, Port, Process, within_deadline};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::binary;
use crate::support::*;

/// Runs `anabranch dev` in `dir`, on free ports unless `flags` gives some.
pub(crate) fn dev(dir: &Path, flags: &[&str]) -> Process {
    let mut command = Command::new(binary());
    command.current_dir(dir).env("TMPDIR", dir).arg("dev").args(flags);
    command.env("ANABRANCH_LISTEN", "127.0.0.1:0").env("ANABRANCH_HTTP_LISTEN", "127.0.0.1:0");
    Process::spawn(&mut command, &dir.join(format!("dev-{}.log", fastrand::u64(..))))
}

/// Waits for the ready line, and returns the value of one of its fields.
pub(crate) async fn ready_field(process: &mut Process, name: &str) -> String {
    let line = process.wait_for_line("is ready").await;
    line.split(' ').find_map(|field| field.strip_prefix(name)?.strip_prefix('=')).unwrap().to_owned()
}

/// The one line that a process prints as it fails.
async fn refusal(mut process: Process) -> String {
    assert_eq!(process.wait().await.code(), Some(1));
    let output = process.output();
    assert!(output.starts_with("error: ") && output.lines().count() == 1, "{output}");
    output
}

async fn advertise(address: &str, host: &str) -> String {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let mut socket = tokio::net::TcpStream::connect(address).await.unwrap();
    socket.write_all(format!("GET /advertise HTTP/1.1\r\nHost: {host}\r\n\r\n").as_bytes()).await.unwrap();
    let mut answer = String::new();
    socket.read_to_string(&mut answer).await.unwrap();
    answer
}

#[tokio::test]
async fn each_published_port_of_dev_advertises_the_address_by_which_it_was_asked_to() {
    let dir = tempfile::tempdir().unwrap();
    let mut server =
        dev(dir.path(), &["--published", "--brokers", "2", "--allowed-host", "docker.localhost"]);
    let clients = ready_field(&mut server, "clients").await;
    let (first, second) = clients.split_once(',').unwrap();
    let mapped = second.replace("localhost", "127.0.0.1");
    assert!(advertise(second, "docker.localhost:1").await.starts_with("HTTP/1.1 200"));
    assert!(advertise(second, &mapped).await.starts_with("HTTP/1.1 200"));
    for refused in ["elsewhere.invalid:9092", "0.0.0.0:9092", "localhost", ""] {
        assert!(advertise(second, refused).await.starts_with("HTTP/1.1 400"), "{refused}");
    }
    let brokers = Client::connect(first).await.unwrap().describe_cluster().await.unwrap().brokers;
    assert_eq!(Vec::from_iter(brokers.iter().map(|broker| broker.address.as_str())), [first, &mapped]);

    let password = dir.path().join("password");
    std::fs::write(&password, "not-a-secret-at-all").unwrap();
    let flags = ["--published", "--ephemeral", "--auth", "--admin-password-file", password.to_str().unwrap()];
    let mut secured = dev(dir.path(), &flags);
    let refusal = advertise(&ready_field(&mut secured, "clients").await, "localhost:1").await;
    assert!(refusal.starts_with("HTTP/1.1 400") && refusal.contains("--auth"), "{refusal}");
}

#[tokio::test]
async fn dev_prints_one_line_serves_health_and_keeps_its_data() {
    let dir = tempfile::tempdir().unwrap();
    let flags = ["--brokers", "2", "--topic", "orders:4"];
    let mut first = dev(dir.path(), &flags);
    let client = Client::connect(ready_field(&mut first, "clients").await).await.unwrap();
    assert_eq!(client.describe_cluster().await.unwrap().brokers.len(), 2);
    send(&client, 0..8, 4).await;
    for (path, expected) in
        [("healthz", "ok"), ("readyz", "200 OK"), ("metrics", "BatchService/ProduceBatches")]
    {
        let answer =
            anabranch_testkit::http_get(&ready_field(&mut first, "http").await, &format!("/{path}")).await;
        assert!(answer.contains(expected), "{answer}");
    }
    assert!(first.terminate().await.success());
    assert_eq!(first.output().lines().count(), 1, "{}", first.output());

    assert!(refusal(dev(dir.path(), &[])).await.contains("give --brokers 2"));
    let mut second = dev(dir.path(), &flags);
    let client = Client::connect(ready_field(&mut second, "clients").await).await.unwrap();
    assert_eq!(sorted_numbers(&read_all(&client, TOPIC).await), Vec::from_iter(0..8));
}

#[tokio::test]
async fn silent_http_connections_are_bounded_and_keep_no_probe_out() {
    let dir = tempfile::tempdir().unwrap();
    let mut process = dev(dir.path(), &[]);
    let address = ready_field(&mut process, "http").await;
    let mut silent = Vec::new();
    for _ in 0..300 {
        silent.push(TcpStream::connect(&address).await.unwrap());
    }
    assert!(anabranch_testkit::http_get(&address, "/healthz").await.contains("200 OK"));
    for oldest in &mut silent[..300 + 1 - 256] {
        assert_eq!(within_deadline("a close", oldest.read(&mut [0])).await.unwrap(), 0);
    }
    let newest = silent.last_mut().unwrap();
    newest.write_all(b"GET /healthz HTTP/1.0\r\n\r\n").await.unwrap();
    let mut answer = String::new();
    newest.read_to_string(&mut answer).await.unwrap();
    assert!(answer.contains("200 OK"), "{answer}");
}

/// The sample is what `kill -9` left of a `dev` whose topic holds the numbers 0 to 9, of which a group has read four.
#[tokio::test]
async fn a_data_directory_of_format_1_opens_whole_and_dev_raises_its_version() {
    let dir = tempfile::tempdir().unwrap();
    let sample = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/format-1.tar.gz");
    assert!(Command::new("tar").args(["-xzf", sample]).current_dir(&dir).status().unwrap().success());
    let mut process = dev(dir.path(), &[]);
    let client = Client::connect(ready_field(&mut process, "clients").await).await.unwrap();
    assert_eq!(client.describe_topic(TOPIC).await.unwrap().configs["retention.ms"], "-1");
    assert_eq!(sorted_numbers(&read_all(&client, TOPIC).await), Vec::from_iter(0..10));
    assert_eq!(committed(&client, "g").await, [4]);
    assert_eq!(client.cluster_status().await.unwrap().cluster_version, 2);
    send(&client, 10..11, 1).await;
}

#[tokio::test]
async fn an_ephemeral_dev_leaves_nothing_behind() {
    let dir = tempfile::tempdir().unwrap();
    let mut process = dev(dir.path(), &["--ephemeral"]);
    let data = ready_field(&mut process, "data").await;
    assert!(Path::new(&data).is_dir() && process.terminate().await.success());
    assert_eq!(std::fs::read_dir(dir.path()).unwrap().count(), 1);
}

#[tokio::test]
async fn a_port_or_directory_in_use_or_a_newer_format_is_one_clear_line() {
    let dir = tempfile::tempdir().unwrap();
    let mut running = dev(dir.path(), &[]);
    let address = ready_field(&mut running, "clients").await;
    assert!(
        refusal(dev(dir.path(), &["--listen", &address]))
            .await
            .contains(&format!("{address} is already in use"))
    );
    assert!(refusal(dev(dir.path(), &[])).await.contains("is in use by another process"));
    running.kill();

    let stamp = dir.path().join("anabranch-data/broker-1/node.properties");
    std::fs::write(
        &stamp,
        std::fs::read_to_string(&stamp).unwrap().replace("format.version=1", "format.version=2"),
    )
    .unwrap();
    assert!(refusal(dev(dir.path(), &[])).await.contains("has format 2, and this build reads up to 1"));
}

#[tokio::test]
async fn a_broker_that_has_lost_its_directory_does_not_serve_empty_partitions() {
    let (mut cluster, client) = with_topic(1).await;
    send(&client, 0..1, 1).await;
    assert!(cluster.process(Node::Broker(1)).terminate().await.success());
    let dir = cluster.data_dir(Node::Broker(1));
    for (lost, cause) in [(dir.join("logs"), "logs is missing or empty"), (dir, "directory")] {
        std::fs::remove_dir_all(lost).unwrap();
        let process = Process::spawn(&mut cluster.command(Node::Broker(1)), &cluster.dir().join("wiped.log"));
        assert!(refusal(process).await.contains(cause));
    }
}

#[tokio::test]
async fn a_dead_bootstrap_server_does_no_harm_and_is_named_if_it_is_the_only_one() {
    let (cluster, _) = with_topic(1).await;
    let closed = Port::free();
    let silent = Port::free();
    let _never_answers = silent.listen();
    let client = Client::connect(format!("{silent},{closed},{}", cluster.bootstrap())).await.unwrap();
    send(&client, 0..1, 1).await;

    let error = Client::builder(closed.to_string())
        .connect_timeout(Duration::from_millis(200))
        .connect()
        .await
        .unwrap_err();
    assert!(
        error.code() == ErrorCode::Unavailable && error.message().contains(&closed.to_string()),
        "{error}"
    );
}

#[tokio::test]
async fn a_client_that_an_advertised_address_leads_to_another_cluster_stays_with_its_own() {
    let (other, stranger) = with_topic(1).await;
    let builder = cluster().broker_flags(&["--advertise", &other.bootstrap()]);
    let (mut own, _) = start_with(builder, topic(1)).await;
    let client =
        Client::builder(own.bootstrap()).relay_when_unreachable(true).request_timeout(Duration::from_secs(5));
    let client = client.connect().await.unwrap();
    let unrelayed =
        Client::builder(own.bootstrap()).request_timeout(Duration::from_secs(1)).connect().await.unwrap();
    send(&client, 0..1, 1).await;
    assert_eq!(read_all(&client, TOPIC).await.len(), 1);

    own.kill(Node::Broker(1));
    assert!(unrelayed.delete_topic(TOPIC).await.unwrap_err().is_retriable());
    assert!(read_all(&stranger, TOPIC).await.is_empty());
}

#[tokio::test]
async fn a_broker_short_of_space_refuses_writes_and_does_all_else() {
    let dir = tempfile::tempdir().unwrap();
    let mut roomy = dev(dir.path(), &["--topic", "orders:1"]);
    send(&Client::connect(ready_field(&mut roomy, "clients").await).await.unwrap(), 0..3, 1).await;
    roomy.kill();

    let mut short = dev(dir.path(), &["--min-free-bytes", &u64::MAX.to_string()]);
    let client = Client::connect(ready_field(&mut short, "clients").await).await.unwrap();
    let producer = anabranch_producer::Producer::builder(&client).wait_for_disk_space(false).build().unwrap();
    let error = producer.send(anabranch_producer::Record::new(TOPIC)).await.unwrap().await.unwrap_err();
    assert!(
        error.code() == ErrorCode::DiskFull && error.message().contains("disk of broker 1 is full"),
        "{error}"
    );
    assert_eq!(
        drain(from_start(&client, "g").stop_at_end(true).subscribe([TOPIC]).await.unwrap()).await.len(),
        3
    );
    client.delete_topic(TOPIC).await.unwrap();
}
