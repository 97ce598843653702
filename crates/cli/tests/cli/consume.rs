//! `anabranch consume`.

use anabranch_testkit::within_deadline;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::harness::{Cli, finish};

#[tokio::test]
async fn every_field_prints_as_text_and_as_lossless_json() {
    let cli = Cli::start().await;
    let flags = "--topic t --property parse.headers=true --property parse.key=true --property null.marker=~";
    cli.produce(b"a:1,b:~\tk\t\"v\"\n~\t\xFF\xFE\t~\n", flags).await;

    let json = cli.read_all("--topic t --output json").await.stdout();
    let records: Vec<Value> = json.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let fields =
        |record: &Value| json!([record["offset"], record["headers"], record["key"], record["value"]]);
    let headers = json!([{ "name": "a", "value": "1" }, { "name": "b", "value": null }]);
    assert_eq!(fields(&records[0]), json!([0, headers, "k", "\"v\""]));
    assert_eq!(fields(&records[1]), json!([1, [], { "base64": "//4=" }, null]));

    let switches =
        ["timestamp", "partition", "offset", "epoch", "headers"].map(|name| format!("print.{name}=true\n"));
    cli.save("format", switches.concat() + "key.separator=|\nline.separator=;\\n\nheaders.separator=&\n");
    let text = cli.read_all("--topic t --formatter-config format --formatter-property null.literal=-").await;
    let start = |record: &Value| {
        let time = &record["timestamp_ms"];
        let offset = &record["offset"];
        let epoch = &record["leader_epoch"];
        format!("CreateTime:{time}|Partition:0|Offset:{offset}|Epoch:{epoch}")
    };
    assert_eq!(
        text.stdout(),
        format!("{}|a:1&b:-|\"v\";\n{}|NO_HEADERS|-;\n", start(&records[0]), start(&records[1]))
    );
}

#[tokio::test]
async fn it_starts_and_stops_where_it_is_told() {
    let cli = Cli::start().await;
    cli.produce("a\nb\nc\n", "--topic log-1").await;
    cli.produce("d\n", "--topic log-2").await;
    cli.produce("e\n", "--topic backlog-3").await;
    assert_eq!(cli.ok("consume --topic log-1 --partition 0 --offset 1 --max-messages 1").await, "b\n");
    assert_eq!(
        cli.ok("consume --topic log-1 --partition 0 --offset earliest --exit-at-end").await,
        "a\nb\nc\n"
    );
    assert_eq!(cli.ok("consume --topic log-1 --timeout-ms 50").await, "");
    for flags in ["--include log-.*", "--include log-.* --group g"] {
        let mut letters = cli.read_all(flags).await.stdout().replace('\n', "").into_bytes();
        letters.sort_unstable();
        assert_eq!(letters, b"abcd");
    }
}

#[tokio::test]
async fn what_does_not_exist_is_named() {
    let cli = Cli::start().await;
    cli.produce("a\n", "--topic t").await;
    cli.run("consume --topic typo").await.fails_with(&["typo", "does not exist"]);
    cli.read_all("--topic typo --group g").await.fails_with(&["typo", "does not exist"]);
    cli.run("consume --include x.*").await.fails_with(&["no topic matches 'x.*'"]);
    cli.run("consume --topic t --partition 3").await.fails_with(&["no partition 3"]);
    cli.run("consume --topic t --partition 0 --offset 99").await.fails_with(&["offset 99 is out of range"]);
    assert_eq!(cli.ok("topics --list --exclude-internal").await, "t\n");
}

#[tokio::test]
async fn a_group_waits_for_its_topic_and_commits_on_sigterm() {
    let cli = Cli::start().await;
    let mut member = cli.spawn("consume --topic later --group g", "member.log");
    member.wait_for_line("topic 'later' does not exist yet").await;
    cli.wait_for_members("g", 1).await;
    cli.produce("hello\n", "--topic later").await;
    member.wait_for_line("hello").await;
    assert!(member.terminate().await.success());
    assert_eq!(cli.describe("g", "CURRENT-OFFSET").await, ["1"]);
}

#[tokio::test]
async fn without_a_group_it_also_reads_partitions_and_topics_that_come_later() {
    let cli = Cli::start().await;
    cli.produce("first\n", "--topic t").await;
    let mut by_name = cli.spawn("consume --topic t --from-beginning", "name.log");
    let mut by_pattern = cli.spawn("consume --include t.* --from-beginning", "pattern.log");
    by_name.wait_for_line("first").await;
    by_pattern.wait_for_line("first").await;

    cli.ok("topics --alter --topic t --partitions 2").await;
    cli.produce("added\n", "--topic t --partition 1").await;
    cli.produce("created\n", "--topic t2").await;
    by_name.wait_for_line("added").await;
    by_pattern.wait_for_line("created").await;
}

#[tokio::test]
async fn a_group_commits_exactly_what_it_printed() {
    let cli = Cli::start().await;
    cli.produce("a\nb\nc\nd\ne\n", "--topic t").await;
    assert_eq!(cli.ok("consume --topic t --group g --from-beginning --max-messages 2").await, "a\nb\n");
    assert_eq!(cli.describe("g", "CURRENT-OFFSET").await, ["2"]);
    let uncommitted = "--topic t --group g --consumer-property enable.auto.commit=false";
    assert_eq!(cli.read_all(uncommitted).await.stdout(), "c\nd\ne\n");
    assert_eq!(cli.read_all("--topic t --consumer-property group.id=g").await.stdout(), "c\nd\ne\n");
}

#[tokio::test]
async fn a_closed_pipe_ends_it_quietly_and_loses_nothing() {
    let cli = Cli::start().await;
    // The first record fits in a pipe, and the second does not.
    let large = "x".repeat(1_000_000);
    cli.produce(format!("first\n{large}\nlast\n"), "--topic t").await;
    for flags in ["--topic t", "--topic t --group g"] {
        let mut child = cli.command(&format!("consume --from-beginning {flags}")).spawn().unwrap();
        let mut head = BufReader::new(child.stdout.take().unwrap()).lines();
        assert_eq!(within_deadline("a line", head.next_line()).await.unwrap().unwrap(), "first");
        drop(head);
        let ran = finish(child).await;
        assert_eq!((ran.stdout(), ran.stderr()), (String::new(), String::new()));
    }
    assert_eq!(cli.run("groups --describe --group g --output json").await.json()[0]["state"], "Empty");
    assert!(cli.read_all("--topic t --group g").await.stdout().ends_with(&format!("{large}\nlast\n")));
}
