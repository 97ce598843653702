//! Lanes from the command line.

use anabranch_consumer::Consumer;
use anabranch_testkit::wire::requests::key_in;
use anabranch_testkit::{eventually, within_deadline};

use crate::harness::{BINARY, Cli, column, titles};

#[tokio::test]
async fn the_commands_that_describe_prints_put_an_idle_member_to_work() {
    let cli = Cli::start().await;
    cli.ok("topics --create --topic t --partitions 1").await;
    cli.produce("a:1\nb:2\n", "--topic t --property parse.key=true --property key.separator=:").await;
    let group = "it's;$HOME";
    assert_eq!(cli.read_all(&format!("--topic t --group {group}")).await.stdout(), "1\n2\n");
    let mut members =
        ["one", "two"].map(|name| cli.spawn(&format!("consume --topic t --group {group}"), name));
    cli.wait_for_members(group, 2).await;

    let advice = cli.run(&format!("groups --describe --group {group}")).await.stderr();
    assert!(advice.contains("1 of the 2 members"), "{advice}");
    let line = advice.lines().find_map(|line| line.strip_prefix("  anabranch ")).unwrap();
    let mut shell = tokio::process::Command::new("sh");
    shell
        .args(["-c", &format!("\"$0\" {line}"), BINARY])
        .env("ANABRANCH_BOOTSTRAP_SERVER", cli.cluster.bootstrap());
    assert!(within_deadline(line, shell.output()).await.unwrap().status.success());

    let describe = async |flag: &str| cli.ok(&format!("groups --describe --group {group} {flag}")).await;
    let have_one_each = |table: &String| table.contains("#LANES") && column(table, "#LANES") == ["1", "1"];
    eventually("a lane for each member", async || describe("--members").await, have_one_each).await;
    let table = describe("--offsets").await;
    assert!(
        table.starts_with("Total: lag 0 records, 0.0 s behind; 2 members, 1 partition in 2 lanes\n"),
        "{table}"
    );
    assert_eq!(column(&table, "PARTITION"), ["0"]);
    let table = describe("--lanes").await;
    assert!(titles(&table).ends_with("CLIENT-ID LAG-RECORDS LAG-SECONDS STORED-PARTITION"), "{table}");
    assert_eq!(column(&table, "PARTITION"), ["1", "2"]);
    for member in &mut members {
        member.terminate().await;
        assert!(member.output().ends_with("Processed a total of 0 messages\n"), "{}", member.output());
    }
}

#[tokio::test]
async fn a_paused_group_skips_one_record_of_a_lane_and_goes_on() {
    let cli = Cli::start().await;
    cli.ok("topics --create --topic t --partitions 1").await;
    cli.ok("topics --create --topic dead --partitions 1").await;
    cli.ok("configs --alter --group g --add-config lanes=2").await;
    let mut member = cli.spawn("consume --topic t --group g", "member");
    cli.wait_for_members("g", 1).await;
    let table = async || cli.run("groups --describe --group g --lanes").await.stdout();
    eventually("two lanes", table, |table| table.contains("2 lanes") && column(table, "LAG") == ["0", "0"])
        .await;
    assert_eq!(cli.ok("groups --pause --group g").await, "Group 'g' is paused.\n");
    cli.run("groups --skip --group g --topic t:1").await.fails_with(&["no record waiting in t-1"]);
    cli.run("groups --skip --group g --topic t:0").await.fails_with(&["none is stuck in t-0"]);
    cli.run("groups --skip --group g --topic t:1 --dead-letter-topic t").await.fails_with(&["another topic"]);
    cli.run("groups --skip --group g --topic t").await.fails_with(&["TOPIC:PARTITION"]);

    let [one, other] = [key_in(0, 2), key_in(1, 2)];
    let records = format!("{one}:first\n{other}:poison\n{one}:second\n{other}:third\n");
    cli.produce(&records, "--topic t --property parse.key=true --property key.separator=:").await;
    assert!(table().await.lines().next().unwrap().ends_with("; paused"));
    let shown = format!("Group 'g' would skip offset 1 of t-2.\n  key:   {other}\n  value: poison\n");
    assert_eq!(cli.ok("groups --skip --group g --topic t:2 --dry-run").await, shown);
    cli.run("groups --skip --group g --topic t:2 --dead-letter-topic a/b").await.fails_with(&["a/b"]);
    assert!(
        cli.ok("groups --skip --group g --topic t:2 --dead-letter-topic dead")
            .await
            .contains("skipped offset 1")
    );
    assert_eq!(cli.read_all("--topic dead").await.stdout(), "poison\n");

    cli.ok("groups --resume --group g").await;
    eventually("no lag", table, |table| column(table, "LAG-RECORDS") == ["0", "0"]).await;
    member.terminate().await;
    let output = member.output();
    assert!(!output.contains("poison") && output.ends_with("total of 3 messages\n"), "{output}");
}

#[tokio::test]
async fn more_partitions_come_with_a_notice_only_where_keys_move() {
    let cli = Cli::start().await;
    for (topic, has_keys) in [("plain", false), ("keyed", true)] {
        cli.ok(&format!("topics --create --topic {topic} --partitions 1")).await;
        cli.produce("a\t1\n", &format!("--topic {topic} --property parse.key={has_keys}")).await;
        let said = cli.run(&format!("topics --alter --topic {topic} --partitions 2")).await.stderr();
        assert_eq!(said.contains("keys of") && said.contains("lanes=auto"), has_keys, "{said}");
    }
}

#[tokio::test]
async fn a_pattern_changes_a_source_together_with_its_lanes() {
    let cli = Cli::start().await;
    cli.ok("topics --create --topic a --partitions 2").await;
    cli.ok("topics --create --topic lanes.a --lanes-of a --lanes 3").await;
    cli.run("topics --create --topic lanes.b --lanes 3").await.fails_with(&["--lanes-of"]);
    cli.pipe("x\n", "produce --topic lanes.a").await.fails_with(&["write to its source"]);
    cli.run("groups --reset-offsets --group g --topic lanes.a:0 --from-topic a")
        .await
        .fails_with(&["no partitions"]);

    cli.produce("once\n", "--topic a").await;
    assert_eq!(cli.read_all("--include .*a").await.stdout(), "once\n");
    cli.ok("topics --alter --topic .*a --partitions 3").await;
    let described = cli.ok("topics --describe --topic lanes.a").await;
    assert!(
        described.contains("PartitionCount: 9\tReplicationFactor: 1\tConfigs: lanes.of=a\n"),
        "{described}"
    );
    cli.ok("topics --delete --topic .*a").await;
    assert_eq!(cli.ok("topics --list --exclude-internal").await, "");
}

#[tokio::test]
async fn a_lane_that_stands_still_is_marked_and_is_the_one_that_its_partition_skips_in() {
    let cli = Cli::start().await;
    cli.ok("topics --create --topic t --partitions 1").await;
    cli.ok("configs --alter --group g --add-config lanes=2").await;
    let mut member = cli.spawn("consume --topic t --group g", "member");
    cli.wait_for_members("g", 1).await;
    let table = async || cli.run("groups --describe --group g --lanes").await.stdout();
    eventually("two lanes", table, |table| table.contains("2 lanes") && column(table, "LAG") == ["0", "0"])
        .await;
    member.terminate().await;
    let record = format!("{}:poison\n", key_in(1, 2));
    cli.produce(&record, "--topic t --property parse.key=true --property key.separator=:").await;
    let client = cli.cluster.client().await;
    let _hung = Consumer::builder(&client).group("g").subscribe(["t"]).await.unwrap();

    let has_waited = |table: &String| column(table, "LAG-SECONDS")[1].parse::<f64>().is_ok_and(|s| s >= 20.0);
    // The mark takes 45 seconds, which is too near the deadline of one wait.
    eventually("a wait of 20 seconds", table, has_waited).await;
    let marked = eventually("a mark", table, |table| table.contains("; 1 stuck")).await;
    assert_eq!(column(&marked, "STUCK"), ["-", "STUCK"]);
    assert!(cli.ok("groups --skip --group g --topic t:0").await.contains("skipped offset 0 of t-2"));
    assert!(!table().await.contains("stuck"));
}
