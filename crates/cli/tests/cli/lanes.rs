//! Lane topics from the command line.

use anabranch_testkit::within_deadline;

use crate::harness::{BINARY, Cli, Ran, column, titles};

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
    for member in &mut members {
        member.terminate().await;
    }
    let mut said = String::new();
    for line in advice.lines().filter_map(|line| line.strip_prefix("  anabranch ")) {
        let mut shell = tokio::process::Command::new("sh");
        shell
            .args(["-c", &format!("\"$0\" {line}"), BINARY])
            .env("ANABRANCH_BOOTSTRAP_SERVER", cli.cluster.bootstrap());
        let ran = Ran(within_deadline(line, shell.output()).await.unwrap());
        said += &(ran.stdout() + &ran.stderr());
    }
    for part in
        ["Created topic lanes.t.", "every record twice", "will read 0 records again", "--delete-offsets"]
    {
        assert!(said.contains(part), "{said}");
    }

    cli.produce("a:3\n", "--topic t --property parse.key=true --property key.separator=:").await;
    cli.ok(&format!("groups --delete-offsets --group {group} --topic t")).await;
    let table = cli.ok(&format!("groups --describe --group {group}")).await;
    assert!(titles(&table).ends_with("CLIENT-ID LAG-RECORDS LAG-SECONDS"), "{table}");
    assert_eq!(column(&table, "LAG-RECORDS").iter().map(|lag| lag.parse::<i32>().unwrap()).sum::<i32>(), 1);
    assert_eq!(cli.read_all(&format!("--topic lanes.t --group {group}")).await.stdout(), "3\n");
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
