//! The Python and Go examples, and the grpcurl lines of `docs/use/grpc.md`. `make test-compat` builds what they need.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use anabranch_testkit::{Cluster, Node, Process, eventually};
use rustix::process::Signal;

use crate::queues;
use crate::support::*;

const RECORDS: i32 = 300;

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

/// Runs a shell script at the top of the repository, with the installed tools at hand. Its input ends when the
/// file is dropped, which must not be before the script has started.
fn shell(cluster: &Cluster, name: &str, script: &str) -> (Process, File) {
    let fifo = cluster.dir().join(format!("{name}.in"));
    assert!(Command::new("mkfifo").arg(&fifo).status().unwrap().success());
    // Opened for writing alone, it would wait for a reader.
    let input = File::options().read(true).write(true).open(&fifo).unwrap();
    let mut command = Command::new("sh");
    command.arg("-ec").arg(format!("exec <\"$0\"; PATH=\"$PWD/target/tools/bin:$PATH\"\n{script}")).arg(fifo);
    command.current_dir(in_repository("")).env("PYTHONPATH", "target/examples/python");
    (Process::spawn(&mut command, &cluster.dir().join(format!("{name}.log"))), input)
}

fn python(program: &str) -> String {
    format!("target/examples/venv/bin/python -B docs/examples/python/{program}.py")
}

fn go(program: &str) -> String {
    format!("target/examples/go/bin/{program}")
}

fn lines(numbers: std::ops::Range<i32>) -> Vec<u8> {
    numbers.flat_map(|number| format!("{number}\n").into_bytes()).collect()
}

/// The offset and value of each record that a consumer has printed.
fn printed(consumer: &Process) -> Vec<(i32, i32)> {
    let record = |line: &str| {
        let (offset, value) = line.strip_prefix("0\t")?.strip_suffix('\n')?.split_once('\t')?;
        Some((offset.parse().unwrap(), value.parse().unwrap()))
    };
    consumer.output().split_inclusive('\n').filter_map(record).collect()
}

async fn carries_on_through_a_broker_crash(language: fn(&str) -> String, stop: Signal) {
    let (mut cluster, client) = with_topic(1).await;
    let address = cluster.broker_address(1);
    let start = |name| shell(&cluster, name, &format!("exec {} --broker {address}", language(name)));
    let (mut producer, mut input) = start("producer");
    let (mut consumer, _no_input) = start("consumer");

    input.write_all(&lines(0..1)).unwrap();
    consumer.wait_for_line("0\t0\t0").await;
    input.write_all(&lines(1..RECORDS - 1)).unwrap();
    consumer.wait_for_line("0\t20\t20").await;
    cluster.kill(Node::Broker(1));
    // However fast the producer was, it has this one left to write.
    input.write_all(&lines(RECORDS - 1..RECORDS)).unwrap();
    drop(input);
    producer.wait_for_line("retrying").await;
    consumer.wait_for_line("retrying").await;
    cluster.restart(Node::Broker(1)).await;

    assert!(producer.wait().await.success());
    let stored: Vec<_> = read_all(&client, TOPIC).await.iter().map(number).collect();
    assert_eq!(stored, Vec::from_iter(0..RECORDS));

    let last = async || printed(&consumer).pop();
    eventually("the last record", last, |last| *last == Some((RECORDS - 1, RECORDS - 1))).await;
    consumer.signal(stop);
    assert!(consumer.wait().await.success());
    let mut next = 0;
    for (offset, value) in printed(&consumer) {
        assert!(offset == value && offset <= next, "got {value} at offset {offset} in place of {next}");
        next = offset + 1;
    }
    assert_eq!(committed(&client, "billing").await, [i64::from(RECORDS)]);
    assert!(client.describe_group("billing").await.unwrap().members.is_empty());
}

async fn gives_up_when_a_retry_cannot_help(language: fn(&str) -> String) {
    let (cluster, _) = with_topic(1).await;
    let script =
        format!("exec {} --broker {} --partition 7", language("producer"), cluster.broker_address(1));
    let (mut producer, mut input) = shell(&cluster, "producer", &script);
    input.write_all(&lines(0..1)).unwrap();
    assert_eq!(producer.wait().await.code(), Some(1));
    assert!(producer.output().contains("partition 7"));
}

#[tokio::test]
async fn the_python_examples_carry_on_through_a_broker_crash() {
    carries_on_through_a_broker_crash(python, Signal::INT).await;
}

#[tokio::test]
async fn the_go_examples_carry_on_through_a_broker_crash() {
    carries_on_through_a_broker_crash(go, Signal::TERM).await;
}

#[tokio::test]
async fn the_python_producer_gives_up_when_a_retry_cannot_help() {
    gives_up_when_a_retry_cannot_help(python).await;
}

#[tokio::test]
async fn the_go_producer_gives_up_when_a_retry_cannot_help() {
    gives_up_when_a_retry_cannot_help(go).await;
}

#[tokio::test]
async fn the_python_worker_accepts_and_rejects_and_carries_on_through_a_broker_crash() {
    let (mut cluster, client) = with_topic(1).await;
    queues::configure(&client, &[]).await;
    let script = format!("exec {} --broker {}", python("worker"), cluster.broker_address(1));
    let (mut worker, _no_input) = shell(&cluster, "worker", &script);
    let producer = producer(&client);
    producer.send(anabranch_producer::Record::new(TOPIC).value("no number")).await.unwrap();
    producer.close().await.unwrap();
    worker.wait_for_line("rejected").await;

    cluster.kill(Node::Broker(1));
    worker.wait_for_line("retrying").await;
    cluster.restart(Node::Broker(1)).await;
    send(&client, 1..4, 1).await;
    eventually("three records", async || printed(&worker), |all| all.len() == 3).await;
    worker.signal(Signal::TERM);
    assert!(worker.wait().await.success());
    assert_eq!(printed(&worker), [(1, 1), (2, 4), (3, 9)]);
    queues::is_drained(&client).await;
}

#[tokio::test]
async fn the_grpcurl_lines_of_the_manual_work_as_written() {
    let cluster = cluster().start().await;
    let manual = fs::read_to_string(in_repository("docs/use/grpc.md")).unwrap();
    let section = manual.split("\n## ").find(|section| section.starts_with("grpcurl\n")).unwrap();
    let section = section.replace("localhost:9092", &cluster.broker_address(1));
    let blocks = section.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap().1);
    let [explore, produce, consume, ack] = blocks.collect::<Vec<_>>().try_into().unwrap();

    let run = async |name, script| {
        let (mut process, _input) = shell(&cluster, name, script);
        assert!(process.wait().await.success());
        process.output()
    };
    let explored = run("explore", explore).await;
    for expected in ["anabranch.v1.AdminService\n", "rpc Consume", "\"SERVING\""] {
        assert!(explored.contains(expected), "{expected} is not in:\n{explored}");
    }
    assert!(run("produce", produce).await.contains("\"positions\""));

    let (mut consumer, mut input) = shell(&cluster, "consume", consume);
    consumer.wait_for_line("\"value\": \"aGVsbG8=\"").await;
    input.write_all(ack.as_bytes()).unwrap();
    drop(input);
    assert!(consumer.wait().await.success());
    assert_eq!(committed(&cluster.client().await, "readers").await, [1]);
}
