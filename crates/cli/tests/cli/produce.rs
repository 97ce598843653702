//! `anabranch produce`.

use std::fs::File;
use std::io::Write;

use anabranch_testkit::{Node, eventually, within_deadline};
use rustix::process::Signal;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::harness::{Cli, finish, signal, terminal};

async fn wait_for_records(cli: &Cli, expected: &str) {
    eventually(
        "the records",
        async || cli.read_all("--topic t").await.0.stdout,
        |seen| seen == expected.as_bytes(),
    )
    .await;
}

#[tokio::test]
async fn input_is_taken_as_people_save_it() {
    let cli = Cli::start().await;
    cli.produce(b"\xEF\xBB\xBFfirst\r\n\r\ncaf\xE9\n\nlast", "--topic t").await;
    cli.pipe(b"\xFF\xFEa\0\n\0", "produce --topic t").await.fails_with(&["UTF-16", "0 records were written"]);
    assert_eq!(cli.read_all("--topic t").await.bytes(), b"first\n\ncaf\xE9\n\nlast\n");
}

#[tokio::test]
async fn a_line_without_the_separator_gives_its_number_and_a_true_count() {
    let cli = Cli::start().await;
    let flags = "--topic t --reader-property parse.key=true --reader-property key.separator=:";
    let ran = cli.pipe("a:1\n\nb:2\noops\nc:3\n", &format!("produce {flags} --timeout 600000")).await;
    ran.fails_with(&["line 4: no key.separator \":\"", "2 records were written"]);
    cli.produce("oops\n", &format!("{flags} --property ignore.error=true")).await;
    assert_eq!(
        cli.read_all("--topic t --property print.key=true").await.stdout(),
        "a\t1\nb\t2\nnull\toops\n"
    );
}

#[tokio::test]
async fn blank_lines_among_keyed_ones_are_skipped() {
    let cli = Cli::start().await;
    let ran = cli.pipe("a\t1\n  \n\t\n\n\n", "produce --topic t --property parse.key=true").await;
    assert_eq!((ran.stdout().as_str(), ran.stderr().as_str()), ("", "Blank lines skipped: 3\n"));
    assert_eq!(cli.read_all("--topic t --property print.key=true").await.stdout(), "a\t1\n\t\n");
}

#[tokio::test]
async fn what_a_topic_cannot_take_is_named_with_its_line() {
    let cli = Cli::start().await;
    let ran = cli.pipe(format!("small\n{}\nnever\n", "x".repeat(2 << 20)), "produce --topic t").await;
    ran.fails_with(&["line 2: ", "max.message.bytes", "1 record was written"]);
    cli.pipe("x\n", "produce --topic t --partition 4").await.fails_with(&["line 1: ", "no partition 4"]);
    cli.pipe("x\n", "produce --topic a/b").await.fails_with(&["a/b"]);
    let endless = cli.command("produce --topic t").stdin(File::open("/dev/zero").unwrap()).spawn().unwrap();
    finish(endless).await.fails_with(&["line 1: it is longer than"]);
    assert_eq!(cli.read_all("--topic t").await.stdout(), "small\n");
}

#[tokio::test]
async fn a_failed_delivery_ends_it_while_the_input_is_still_open() {
    let mut cli = Cli::start().await;
    let mut child =
        cli.command("produce --topic t --producer-property delivery.timeout.ms=3000").spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    stdin.write_all(b"one\n").await.unwrap();
    wait_for_records(&cli, "one\n").await;
    cli.cluster.kill(Node::Broker(1));
    stdin.write_all(b"two\n").await.unwrap();
    finish(child).await.fails_with(&["line 2: ", "1 record was written"]);
}

#[tokio::test]
async fn long_input_arrives_whole_with_every_setting() {
    let cli = Cli::start().await;
    cli.save("p.properties", "\u{feff}# saved on Windows\r\n\r\nacks = all\r\ncompression.type=snappy\r\n");
    for (topic, (flags, count)) in [
        ("--max-memory-bytes 100000", 300_000),
        ("--compression-codec --batch-size 1000", 2000),
        ("--compression-codec zstd --request-required-acks 1", 2000),
        ("--request-required-acks -1 --sync", 20),
        ("--producer.config p.properties", 2000),
    ]
    .into_iter()
    .enumerate()
    {
        let input: String = (0..count).map(|number| format!("{number}\n")).collect();
        let ran = cli.pipe(&input, &format!("produce --topic {topic} --output json {flags}")).await;
        assert_eq!(ran.json()["records_written"], count);
        assert!(cli.read_all(&format!("--topic {topic}")).await.stdout() == input, "{flags}");
    }
}

#[tokio::test]
async fn a_terminal_gets_a_prompt_and_each_line_goes_as_it_is_typed() {
    let cli = Cli::start().await;
    let (mut keyboard, device) = terminal();
    let child = cli.command("produce --topic t").stdin(device).spawn().unwrap();
    keyboard.write_all(b"one\n").unwrap();
    wait_for_records(&cli, "one\n").await;
    keyboard.write_all(b"two\n\x04").unwrap();
    let ran = finish(child).await;
    assert_eq!((ran.stdout().as_str(), ran.stderr().as_str()), ("", ">>>\n"));
    assert_eq!(cli.read_all("--topic t").await.stdout(), "one\ntwo\n");
}

#[tokio::test]
async fn ctrl_c_flushes_what_lingers() {
    let cli = Cli::start().await;
    let (mut keyboard, device) = terminal();
    let mut child = cli.command("produce --topic t --timeout 600000").stdin(device).spawn().unwrap();
    keyboard.write_all(b"one\n").unwrap();
    // The second prompt shows that the line has been taken.
    within_deadline("two prompts", child.stderr.as_mut().unwrap().read_exact(&mut [0; 2])).await.unwrap();
    assert_eq!(cli.read_all("--topic t").await.stdout(), "");
    signal(&child, Signal::INT);
    assert_eq!(finish(child).await.stdout(), "");
    assert_eq!(cli.read_all("--topic t").await.stdout(), "one\n");
}
