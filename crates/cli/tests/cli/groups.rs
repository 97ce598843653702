//! `anabranch groups`.

use serde_json::{Value, json};

use crate::harness::{Cli, column, titles};

/// Topic `t` has five records in each of two partitions, and group `g` has read them all.
async fn with_group() -> Cli {
    let cli = Cli::start().await;
    cli.ok("topics --create --topic t --partitions 2").await;
    for partition in 0..2 {
        cli.produce("a\nb\nc\nd\ne\n", &format!("--topic t --partition {partition}")).await;
    }
    assert_eq!(cli.read_all("--topic t --group g").await.stdout().lines().count(), 10);
    cli
}

#[tokio::test]
async fn every_reset_mode_moves_the_offsets() {
    let cli = with_group().await;
    for (flags, expected) in [
        ("--all-topics --to-earliest", ["0", "0"]),
        ("--topic t:1 --to-offset 3", ["0", "3"]),
        ("--topic t --to-current", ["0", "3"]),
        ("--topic t:0,1 --shift-by 4", ["4", "5"]),
        ("--topic t --by-duration PT1H", ["0", "0"]),
        ("--topic t --to-datetime 2999-01-01T00:00:00.000", ["5", "5"]),
        ("--topic t --to-datetime 2001-01-01T00:00:00.000+02:00", ["0", "0"]),
        ("--topic t --to-latest", ["5", "5"]),
    ] {
        cli.ok(&format!("groups --reset-offsets --group g --execute {flags}")).await;
        assert_eq!(cli.describe("g", "CURRENT-OFFSET").await, expected, "{flags}");
    }
    cli.run("groups --reset-offsets --group g --topic typo --to-latest").await.fails_with(&["typo"]);
    cli.run("groups --reset-offsets --group g --topic t:7 --to-latest").await.fails_with(&["partition 7"]);
}

#[tokio::test]
async fn an_exported_plan_can_be_applied() {
    let cli = with_group().await;
    let plan = cli.ok("groups --reset-offsets --group g --all-topics --shift-by -1 --dry-run --export").await;
    assert_eq!(plan, "t,0,4\nt,1,4\n");
    cli.save("plan.csv", format!("\u{feff}{}\r\n", plan.replace('\n', "\r\n")));
    let table = cli.ok("groups --reset-offsets --group copy --from-file plan.csv --execute").await;
    assert_eq!(titles(&table), "GROUP TOPIC PARTITION NEW-OFFSET");

    let plan = cli.ok("groups --reset-offsets --all-groups --all-topics --shift-by -2 --export").await;
    assert_eq!(plan, "copy,t,0,2\ncopy,t,1,2\ng,t,0,3\ng,t,1,3\n");
    cli.save("plan.csv", &plan);
    cli.ok("groups --reset-offsets --all-groups --from-file plan.csv --execute").await;
    cli.run("groups --reset-offsets --group other --from-file plan.csv")
        .await
        .fails_with(&["no offsets for group 'other'"]);

    cli.save("bad.csv", "t,0,0\nt,1,soon\n");
    cli.run("groups --reset-offsets --group g --from-file bad.csv --execute")
        .await
        .fails_with(&["bad.csv: line 2", "'soon'"]);
    assert_eq!(column(&cli.ok("groups --describe --all-groups").await, "LAG"), ["3", "3", "LAG", "2", "2"]);
}

#[tokio::test]
async fn live_members_are_described() {
    let cli = with_group().await;
    let _members = ["one", "two"]
        .map(|id| cli.spawn(&format!("consume --topic t --group g --command-property client.id={id}"), id));
    cli.wait_for_members("g", 2).await;

    let mut owners = cli.describe("g", "CLIENT-ID").await;
    owners.sort();
    assert_eq!(owners, ["one", "two"]);
    assert_eq!(cli.describe("g", "HOST").await, ["/127.0.0.1"; 2]);
    assert_eq!(column(&cli.ok("groups --describe --group g --verbose").await, "LAG-SECONDS"), ["0.0"; 2]);

    let members = cli.ok("groups --describe --group g --members").await;
    assert_eq!(titles(&members), "GROUP CONSUMER-ID HOST CLIENT-ID #PARTITIONS");
    assert_eq!(column(&members, "#PARTITIONS"), ["1"; 2]);
    let mut owned =
        column(&cli.ok("groups --describe --group g --members --verbose").await, "CURRENT-ASSIGNMENT");
    owned.sort();
    assert_eq!(owned, ["t:0", "t:1"]);

    let state = cli.ok("groups --describe --group g --state").await;
    assert_eq!(titles(&state), "GROUP COORDINATOR (ID) ASSIGNMENT-STRATEGY STATE #MEMBERS");
    assert_eq!([column(&state, "STATE"), column(&state, "#MEMBERS")], [["Stable"], ["2"]]);
    assert!(state.contains(&format!(" {}  (1) ", cli.cluster.bootstrap())), "{state}");
    assert!(cli.ok("groups --describe --group g --state --verbose").await.contains("joined"));
    assert_eq!(column(&cli.ok("groups --list --state").await, "STATE"), ["Stable"]);
    assert_eq!(titles(&cli.ok("groups --list --state --type").await), "GROUP TYPE STATE");
    assert_eq!(column(&cli.ok("groups --list --type consumer").await, "TYPE"), ["Consumer"]);
    assert!(column(&cli.ok("groups --list --type classic").await, "GROUP").is_empty());
    cli.run("groups --list --type streams").await.fails_with(&["Consumer, Classic, Share"]);
    assert_eq!(cli.run("groups --list --state empty --output json").await.json(), json!([]));

    let described: Value = cli.run("groups --describe --group g --output json").await.json();
    assert_eq!(described[0]["partitions"][1]["lag_seconds"], 0.0);
    assert!(described[0]["last_rebalance"]["cause"].as_str().unwrap().contains("joined"));
    cli.run("groups --delete --group g").await.fails_with(&["member"]);
}

#[tokio::test]
async fn offsets_and_groups_are_deleted_and_unknown_ones_named() {
    let cli = with_group().await;
    let partly = cli.run("groups --describe --group absent --group g").await;
    partly.fails_with(&["absent"]);
    assert_eq!(column(&String::from_utf8_lossy(&partly.0.stdout), "GROUP"), ["g"; 2]);

    assert!(cli.ok("groups --delete-offsets --group g --topic t:0").await.contains("Successful"));
    assert_eq!(cli.describe("g", "PARTITION").await, ["1"]);
    assert_eq!(
        cli.ok("groups --delete --group g").await,
        "Deletion of requested consumer groups ('g') was successful.\n"
    );
    assert_eq!(cli.ok("groups --list").await, "");
    cli.run("groups --delete --group g").await.fails_with(&["does not exist"]);
}
