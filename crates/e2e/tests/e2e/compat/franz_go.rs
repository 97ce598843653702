//! franz-go's own integration tests.

use std::process::Command;
use std::time::Duration;

use anabranch_testkit::{Process, in_repository};
use tempfile::NamedTempFile;

use crate::support::Target;

const LIST: &str = include_str!("../../../clients/go/franz-go-tests.txt");
/// The only reasons for which a test may fail.
const MISSING_FEATURES: [&str; 1] = ["share groups"];
/// It stops polling once it has read from any two of its three topics, and then wants two particular ones. That
/// holds, against Kafka too, only if one fetch brings all three.
const NEEDS_ONE_BROKER: &str = "Test848RegexBrokerResolves";

/// Each test, and the missing feature that it needs.
fn listed() -> impl Iterator<Item = (&'static str, Option<&'static str>)> {
    let lines = LIST.lines().filter(|line| !line.starts_with('#'));
    lines.map(|line| line.split_once(": ").map_or((line, None), |(test, feature)| (test, Some(feature))))
}

/// Returns whether the program succeeded, and what it printed.
async fn run(target: &Target, replicas: u32, tests: &[&str], timeout: &str) -> (bool, String) {
    let mut command = Command::new(in_repository("target/clients/go/kgo.test"));
    command.args(["-test.v", "-test.parallel=4", "-test.timeout", timeout]);
    command.arg(format!("-test.run=^({})$", tests.join("|")));
    command.env("KGO_SEEDS", target.bootstrap()).env("KGO_LOG_LEVEL", "none");
    command.env("KGO_TEST_RF", replicas.to_string()).env("KGO_TEST_RECORDS", "20000");
    let log = NamedTempFile::new().unwrap();
    let mut process = Process::spawn(&mut command, log.path());
    // It keeps its own deadline.
    while !process.has_ended() {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    (process.wait().await.success(), process.output())
}

fn passed(output: &str, test: &str) -> bool {
    output.contains(&format!("--- PASS: {test} (")) && !output.contains(&format!("--- SKIP: {test}/"))
}

async fn must_pass(brokers: u32, tests: &[&str]) {
    let (succeeded, output) = run(&Target::start(brokers).await, brokers, tests, "5m").await;
    let failed: Vec<_> = tests.iter().filter(|test| !passed(&output, test)).collect();
    assert!(succeeded && failed.is_empty(), "{output}\nthese did not pass: {failed:?}");
}

#[tokio::test]
#[ignore = "`make test-compat` runs it afterwards, alone"]
async fn its_tests_pass() {
    let tests = listed().filter(|(test, needs)| needs.is_none() && *test != NEEDS_ONE_BROKER);
    must_pass(3, &Vec::from_iter(tests.map(|(test, _)| test))).await;
}

#[tokio::test]
#[ignore = "`make test-compat` runs it afterwards, alone"]
async fn its_test_of_patterns_passes() {
    must_pass(1, &[NEEDS_ONE_BROKER]).await;
}

/// Kafka is left out: it has every feature, so there is nothing to compare.
#[tokio::test]
async fn those_that_are_excused_still_need_their_excuse() {
    let target = Target::anabranch(1).await;
    for (test, feature) in listed().filter_map(|(test, needs)| Some((test, needs?))) {
        assert!(MISSING_FEATURES.contains(&feature), "{test} cannot be excused for {feature}");
        let (_, output) = run(&target, 1, &[test], "15s").await;
        assert!(output.contains(&format!("=== RUN   {test}\n")), "there is no {test}:\n{output}");
        assert!(!passed(&output, test), "{test} passes now; remove its excuse");
    }
}
