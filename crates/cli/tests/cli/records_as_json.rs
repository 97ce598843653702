//! `produce` and `consume` on topics that have schemas.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anabranch_producer::{Producer, Record};
use anabranch_testkit::{eventually, within_deadline};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;

use crate::harness::Cli;

const ORDER: &str = r#"{"type":"record","name":"Order","fields":[{"name":"item","type":"string"},{"name":"count","type":"long"}]}"#;
const FIGS: &str = r#"{"item":"figs","count":2}"#;
/// The same in Avro.
const FIGS_BYTES: &[u8] = b"\x08figs\x04";

async fn register(cli: &Cli, subject: &str, file: &str, schema: &str) {
    cli.save(file, schema);
    cli.ok(&format!("schemas register {subject} {file}")).await;
}

fn framed(id: u32, payload: &[u8]) -> Vec<u8> {
    [&[0][..], &id.to_be_bytes(), payload].concat()
}

async fn write(cli: &Cli, records: impl IntoIterator<Item = Record<'_>>) {
    let producer = Producer::builder(&cli.cluster.client().await).build().unwrap();
    for record in records {
        drop(producer.send(record).await.unwrap());
    }
    producer.close().await.unwrap();
}

/// Answers every request alike. It returns its address, and the count of requests.
async fn mock_registry(status: u16, error_code: u32) -> (String, Arc<AtomicUsize>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let calls = Arc::new(AtomicUsize::new(0));
    let counted = calls.clone();
    tokio::spawn(async move {
        let body = json!({ "error_code": error_code, "message": "the mock says no" }).to_string();
        let answer = format!(
            "HTTP/1.1 {status} No\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        );
        while let Ok((socket, _)) = listener.accept().await {
            let mut lines = BufReader::new(socket).lines();
            while lines.next_line().await.unwrap().is_some_and(|line| !line.is_empty()) {}
            counted.fetch_add(1, Ordering::Relaxed);
            lines.get_mut().write_all(answer.as_bytes()).await.unwrap();
        }
    });
    (url, calls)
}

#[tokio::test]
async fn what_is_consumed_can_be_produced_again_with_its_keys_and_tombstones() {
    let cli = Cli::start().await;
    for topic in ["t", "copy"] {
        register(&cli, &format!("{topic}-value"), "order.avsc", ORDER).await;
        register(&cli, &format!("{topic}-key"), "key.avsc", r#""string""#).await;
    }
    let lines = format!("\"ann\"\t{FIGS}\n\"ann\"\tnull\nnull\t{FIGS}\n");
    cli.produce(&lines, "--topic t --property parse.key=true").await;
    let printed = cli.read_all("--topic t --property print.key=true").await.stdout();
    assert_eq!(printed, lines);
    cli.produce(printed, "--topic copy --property parse.key=true").await;

    let flags = "--raw --property print.key=true --property null.literal=~";
    let key = &framed(2, b"\x06ann")[..];
    let value = &framed(1, FIGS_BYTES)[..];
    let expected = [key, b"\t", value, b"\n", key, b"\t~\n~\t", value, b"\n"].concat();
    assert_eq!(cli.read_all(&format!("--topic copy {flags}")).await.bytes(), expected);
    let first = cli.read_all("--topic t --max-messages 1 --output json").await.json();
    assert_eq!(first["key"], json!({ "schema_id": 2, "schema_type": "AVRO", "json": "ann" }));
    assert_eq!(first["value"]["json"], json!({ "item": "figs", "count": 2 }));
}

#[tokio::test]
async fn json_is_taken_as_people_save_it_and_a_line_that_does_not_fit_is_named() {
    let cli = Cli::start().await;
    register(&cli, "t-value", "order.avsc", ORDER).await;
    let input = format!(
        "\u{feff}{FIGS}\r\n\r\n {{ \"count\": 2, \"item\": \"figs\" }} \r\n{{\"item\":\"x\",\"count\":\"two\"}}\r\n{FIGS}"
    );
    let ran = cli.pipe(input, "produce --topic t").await;
    ran.fails_with(&[
        "line 4: the value does not fit version 1 of t-value",
        "count",
        "2 records were written",
    ]);
    cli.pipe(b"{\"item\":\"caf\xE9\",\"count\":1}", "produce --topic t")
        .await
        .fails_with(&["line 1: ", "UTF-8"]);
    cli.produce("plain\n", "--topic t --raw").await;
    assert_eq!(cli.read_all("--topic t").await.stdout(), format!("{FIGS}\n{FIGS}\nplain\n"));
}

#[tokio::test]
async fn flags_choose_the_subject_the_version_and_the_message() {
    let cli = Cli::start().await;
    let first = "syntax = \"proto3\"; message A { string a = 1; } message B { int32 b = 1; }";
    register(&cli, "shop", "shop.proto", first).await;
    register(&cli, "shop", "shop.proto", &first.replace("b = 1;", "b = 1; int32 c = 2;")).await;
    register(&cli, "notes", "note.schema.json", r#"{"type":"object","required":["text"]}"#).await;
    let produce = "produce --topic t --value-subject";
    cli.pipe(r#"{"c":3}"#, &format!("{produce} shop --value-message B")).await.stdout();
    cli.pipe(r#"{"text":"hi"}"#, &format!("{produce} notes")).await.stdout();
    for (flags, part) in [
        ("shop --value-message B --value-version 1", "does not fit version 1 of shop"),
        ("shop --value-message C", "cannot encode values"),
        ("shop --value-version 3", "not found"),
        ("notes", "text"),
        ("shoe", "'shoe'"),
        ("shop --key-subject shop", "parse.key=true"),
    ] {
        cli.pipe(r#"{"c":3}"#, &format!("{produce} {flags}")).await.fails_with(&[part]);
    }
    assert_eq!(cli.read_all("--topic t").await.stdout(), "{\"b\":0,\"c\":3}\n{\"text\":\"hi\"}\n");
}

#[tokio::test]
async fn an_id_in_a_header_is_read_and_never_copied_onto_a_new_encoding() {
    let cli = Cli::start().await;
    register(&cli, "t-value", "order.avsc", ORDER).await;
    let guid = cli.cluster.client().await.schema_by_id(1).await.unwrap().guid;
    let record = Record::new("t").value(FIGS_BYTES).header("trace", "7");
    write(&cli, [record.header("__value_schema_id", [&[1][..], &guid].concat())]).await;
    let line = format!("__value_schema_id:stale,trace:7\t{FIGS}\n");
    cli.produce(line, "--topic t --property parse.headers=true").await;
    let printed = cli.read_all("--topic t --property print.headers=true").await.stdout();
    assert_eq!(printed, format!("trace:7\t{FIGS}\n").repeat(2));
}

#[tokio::test]
async fn what_does_not_decode_is_printed_as_it_is_with_the_reason() {
    let cli = Cli::start().await;
    register(&cli, "t-value", "order.avsc", ORDER).await;
    let values = [framed(1, b"\x08figs\x04 and more"), framed(99, b"x")];
    write(&cli, values.iter().map(|value| Record::new("t").value(value))).await;
    let ran = cli.read_all("--topic t").await;
    assert_eq!(ran.bytes(), cli.read_all("--topic t --raw").await.bytes());
    assert!(
        ran.stderr().contains("offset 0 of t-0 is printed as it is: it does not fit schema 1"),
        "{ran:?}"
    );
    assert!(ran.stderr().contains("could not be decoded: 1\n"), "{ran:?}");
    let first = cli.read_all("--topic t --max-messages 1 --output json").await.json();
    assert!(first["value"].is_string() && first["value_error"].is_string(), "{first}");
}

#[tokio::test]
async fn a_long_is_not_taken_for_a_record_of_another_topics_schema() {
    let cli = Cli::start().await;
    register(&cli, "t-value", "long.avsc", r#""long""#).await;
    let long = 25_198_593_i64.to_be_bytes();
    write(&cli, ["t", "counts"].map(|topic| Record::new(topic).value(&long))).await;
    assert_eq!(cli.read_all("--topic t").await.stdout(), "8192\n");
    assert_eq!(cli.read_all("--topic counts").await.bytes(), [&long[..], b"\n"].concat());
}

#[tokio::test]
async fn arbitrary_bytes_cost_few_calls_and_hide_no_schema_of_the_topic() {
    let cli = Cli::start().await;
    let mut values = Vec::from_iter((2..5000).map(|id| framed(id, b"x")));
    values.push(framed(1, FIGS_BYTES));
    write(&cli, values.iter().map(|value| Record::new("t").value(value))).await;
    let (url, calls) = mock_registry(404, 40403).await;
    let ran = cli.read_all(&format!("--topic t --registry {url}")).await;
    assert_eq!(ran.bytes(), cli.read_all("--topic t --raw").await.bytes());
    assert_eq!(ran.stderr(), "Processed a total of 4999 messages\n");
    assert!(calls.load(Ordering::Relaxed) < 200, "{calls:?}");

    register(&cli, "t-value", "order.avsc", ORDER).await;
    assert!(cli.read_all("--topic t").await.bytes().ends_with(format!("{FIGS}\n").as_bytes()));
}

#[tokio::test]
async fn a_schema_that_is_registered_later_is_found() {
    let cli = Cli::start().await;
    let value = framed(1, FIGS_BYTES);
    write(&cli, [Record::new("t").value(&value)]).await;
    let mut consumer = cli.command("consume --topic t --from-beginning").spawn().unwrap();
    let mut lines = BufReader::new(consumer.stdout.take().unwrap()).lines();
    let mut next_line = async || within_deadline("a record", lines.next_line()).await.unwrap().unwrap();
    assert_eq!(next_line().await.as_bytes(), value);
    register(&cli, "t-value", "order.avsc", ORDER).await;
    let write_and_read = async || {
        write(&cli, [Record::new("t").value(&value)]).await;
        next_line().await
    };
    eventually("the schema to be found", write_and_read, |line| line == FIGS).await;
}

#[tokio::test]
async fn a_registry_that_fails_is_reported_and_not_asked_for_each_record() {
    let cli = Cli::start().await;
    let values = Vec::from_iter((1..=20).map(|id| framed(id, b"x")));
    write(&cli, values.iter().map(|value| Record::new("t").value(value))).await;
    let (url, calls) = mock_registry(500, 50001).await;
    let stderr = cli.read_all(&format!("--topic t --registry {url}")).await.stderr();
    assert!(stderr.contains("the schemas cannot be read: the mock says no"), "{stderr}");
    assert!(stderr.contains("could not be decoded: 20\n"), "{stderr}");
    assert_eq!(calls.load(Ordering::Relaxed), 1);
    let ran = cli.pipe(FIGS, &format!("produce --topic t --registry {url}")).await;
    ran.fails_with(&["cannot tell whether 't' has a schema", "--raw"]);
}
