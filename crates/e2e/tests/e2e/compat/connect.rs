//! Kafka Connect in distributed mode: a file is copied to a topic exactly once, and from there to another file.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;

use anabranch_testkit::{Port, Process, eventually};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::driver::{COMMITTED, received};
use super::libraries::Client;
use super::program;
use super::stage::Stage;

/// The JSON of a successful answer from a worker.
async fn rest(port: &Port, request: &str, body: &str) -> io::Result<Value> {
    let mut socket = TcpStream::connect(port.to_string()).await?;
    let mut response = String::new();
    let headers = format!("Content-Type: application/json\r\nContent-Length: {}", body.len());
    socket.write_all(format!("{request} HTTP/1.0\r\n{headers}\r\n\r\n{body}").as_bytes()).await?;
    socket.read_to_string(&mut response).await?;
    match response.split_once("\r\n\r\n") {
        Some((head, body)) if head.starts_with("HTTP/1.1 2") => Ok(serde_json::from_str(body)?),
        _ => Err(io::Error::other(response)),
    }
}

/// Waits until a connector's task runs on one of these workers, and says on which.
async fn runner_of(connector: &str, workers: &[&Port]) -> usize {
    let request = format!("GET /connectors/{connector}/tasks/0/status");
    let runner = |status: &io::Result<Value>| {
        let status = status.as_ref().ok().filter(|status| status["state"] == "RUNNING")?;
        workers.iter().position(|port| status["worker_id"] == port.to_string())
    };
    let status = async || rest(workers[0], &request, "").await;
    runner(&eventually("a running task", status, |status| runner(status).is_some()).await).unwrap()
}

fn start_worker(stage: &Stage, dir: &TempDir, port: &Port) -> Process {
    let bootstrap = stage.target.bootstrap();
    let group = &stage.group;
    let properties = format!(
        "bootstrap.servers={bootstrap}
        listeners=http://{port}
        group.id={group}
        config.storage.topic={group}-configs
        offset.storage.topic={group}-offsets
        status.storage.topic={group}-status
        config.storage.replication.factor=1
        offset.storage.replication.factor=1
        status.storage.replication.factor=1
        key.converter=org.apache.kafka.connect.storage.StringConverter
        value.converter=org.apache.kafka.connect.storage.StringConverter
        exactly.once.source.support=enabled
        plugin.discovery=service_load
        offset.flush.interval.ms=500
        scheduled.rebalance.max.delay.ms=0
        session.timeout.ms=6000
        heartbeat.interval.ms=500
        consumer.isolation.level=read_committed
        consumer.session.timeout.ms=6000
        consumer.heartbeat.interval.ms=500"
    );
    let class = "org.apache.kafka.connect.cli.ConnectDistributed";
    let name = port.number().to_string();
    program::start("connect", class, dir.path(), &name, &properties, &[])
}

#[tokio::test]
#[ignore = "`make test-compat` runs it afterwards, alone"]
async fn two_workers_share_connectors_take_over_and_restart() {
    let mut stage = Stage::with_topic(1).await;
    let dir = TempDir::new().unwrap();
    let input = dir.path().join("input");
    let output = dir.path().join("output");
    let file = File::create(&input).unwrap();
    let append = |numbers: Range<i32>| {
        (&file).write_all(String::from_iter(numbers.map(|number| format!("{number}\n"))).as_bytes()).unwrap();
    };
    // The sink writes at least once.
    let copied = async |count: i32| {
        let first_missing = async || {
            let text = fs::read_to_string(&output).unwrap_or_default();
            let found = BTreeSet::from_iter(text.lines().filter_map(|line| line.parse::<i32>().ok()));
            (0..count).find(|number| !found.contains(number))
        };
        eventually("every line", first_missing, Option::is_none).await;
    };

    let ports = [Port::free(), Port::free()];
    let mut workers = ports.each_ref().map(|port| start_worker(&stage, &dir, port));
    for port in &ports {
        eventually("a worker", async || rest(port, "GET /health", "").await, Result::is_ok).await.unwrap();
    }
    let source = stage.target.name("source");
    let sink = stage.target.name("sink");
    let reads = json!({
        "connector.class": "FileStreamSource",
        "file": input,
        "topic": stage.topic,
        "exactly.once.support": "required",
    });
    let writes = json!({ "connector.class": "FileStreamSink", "file": output, "topics": stage.topic });
    for (name, config) in [(&source, reads), (&sink, writes)] {
        // A worker refuses while its group rebalances.
        let request = format!("PUT /connectors/{name}/config");
        let put = async || rest(&ports[0], &request, &config.to_string()).await;
        eventually("a new connector", put, Result::is_ok).await.unwrap();
    }
    append(0..100);
    copied(100).await;
    let both = ports.each_ref();
    let runners = async || (runner_of(&source, &both).await, runner_of(&sink, &both).await);
    let (reading, _) = eventually("a task on each worker", runners, |(source, sink)| source != sink).await;

    append(100..200);
    workers[reading].kill();
    append(200..300);
    runner_of(&source, &[&ports[1 - reading]]).await;
    copied(300).await;

    // All that Connect knows now comes from its three topics.
    workers[1 - reading].kill();
    if let Some(cluster) = stage.target.cluster_mut() {
        cluster.nodes().into_iter().for_each(|node| cluster.kill(node));
        cluster.start_all().await;
    }
    append(300..400);
    let _workers = ports.each_ref().map(|port| start_worker(&stage, &dir, port));
    copied(400).await;
    let reader = stage.driver(Client::franz_go()).assign(&stage.topic, 0, &COMMITTED).await;
    assert_eq!(received(&[&reader], 400).await, Vec::from_iter(0..400));
}
