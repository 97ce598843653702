//! franz-go's own integration tests.

use std::process::Command;
use std::time::Duration;

use anabranch_testkit::{Process, in_repository};
use tempfile::NamedTempFile;

use crate::support::Target;

const LIST: &str = include_str!("../../../clients/go/franz-go-tests.txt");
/// It stops polling once it has read from any two of its three topics, and then wants two particular ones. That
/// holds, against Kafka too, only if one fetch brings all three.
const NEEDS_ONE_BROKER: &str = "Test848RegexBrokerResolves";

/// Returns whether the program succeeded, and what it printed.
async fn run(target: &Target, replicas: u32, tests: &[&str]) -> (bool, String) {
    let mut command = Command::new(in_repository("target/clients/go/kgo.test"));
    command.args(["-test.v", "-test.parallel=4", "-test.timeout=5m"]);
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
    let target = Target::start(brokers).await;
    let (succeeded, output) = run(&target, brokers, tests).await;
    let failed: Vec<_> = tests.iter().filter(|test| !passed(&output, test)).collect();
    assert!(succeeded && failed.is_empty(), "{output}\nthese did not pass: {failed:?}");
}

#[tokio::test]
#[ignore = "`make test-compat` runs it afterwards, alone"]
async fn its_tests_pass() {
    let tests = LIST.lines().filter(|line| !line.starts_with('#') && *line != NEEDS_ONE_BROKER);
    must_pass(3, &Vec::from_iter(tests)).await;
}

#[tokio::test]
#[ignore = "`make test-compat` runs it afterwards, alone"]
async fn its_test_of_patterns_passes() {
    must_pass(1, &[NEEDS_ONE_BROKER]).await;
}
