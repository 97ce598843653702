//! A common Kafka tutorial on keys, lag and rewinding, with its flags unchanged.

use rustix::process::Signal;

use crate::harness::{Cli, column, titles};

const KEYED: &str = "--topic bankbranch --property parse.key=true --property key.separator=:";

fn payments(records: &[(u32, u32)]) -> String {
    records.iter().map(|(atm, id)| format!("{atm}:{{\"atmid\": {atm}, \"transid\": {id}}}\n")).collect()
}

#[tokio::test]
async fn keys_lag_and_rewinding() {
    let cli = Cli::start().await;
    let created = cli.ok("topics --create --topic bankbranch --partitions 2 --replication-factor 1").await;
    assert_eq!(created, "Created topic bankbranch.\n");
    assert!(cli.ok("topics --list").await.lines().any(|name| name == "bankbranch"));
    let described = cli.ok("topics --describe --topic bankbranch").await;
    let (summary, partitions) = described.split_once('\n').unwrap();
    assert!(summary.starts_with("Topic: bankbranch\tTopicId: "), "{summary}");
    assert!(summary.ends_with("\tPartitionCount: 2\tReplicationFactor: 1\tConfigs: "), "{summary}");
    let line = |n| {
        format!(
            "\tTopic: bankbranch\tPartition: {n}\tLeader: 1\tReplicas: 1\tIsr: 1\tElr: \tLastKnownElr: \n"
        )
    };
    assert_eq!(partitions, line(0) + &line(1));

    // Reading removes nothing, and without a group commits nothing.
    cli.produce("a\nb\nc\nd\ne\n", "--topic bankbranch").await;
    for _ in 0..2 {
        let read = cli.run("consume --topic bankbranch --from-beginning --max-messages 5").await;
        let mut lines: Vec<_> = read.stdout().lines().map(str::to_owned).collect();
        lines.sort();
        assert_eq!(lines, ["a", "b", "c", "d", "e"]);
        assert_eq!(read.stderr(), "Processed a total of 5 messages\n");
    }
    assert_eq!(cli.ok("groups --list").await, "");

    cli.produce(payments(&[(1, 102), (1, 103), (2, 202), (2, 203), (1, 104)]), KEYED).await;
    let with_keys = "--topic bankbranch --property print.key=true --property key.separator=:";
    let starting = |text: &str, start| -> String {
        text.split_inclusive('\n').filter(|line| line.starts_with(start)).collect()
    };
    let all = cli.read_all(with_keys).await.stdout();
    assert_eq!((all.lines().count(), starting(&all, "null:").lines().count()), (10, 5));
    let one = cli.read_all(&format!("{with_keys} --partition 1")).await.stdout();
    let zero = cli.read_all(&format!("{with_keys} --partition 0")).await.stdout();
    for text in [&all, &one] {
        assert_eq!(starting(text, "1:"), payments(&[(1, 102), (1, 103), (1, 104)]));
    }
    for text in [&all, &zero] {
        assert_eq!(starting(text, "2:"), payments(&[(2, 202), (2, 203)]));
    }

    // A new group starts at the end, and commits that although it reads nothing.
    let mut member = cli.spawn("consume --topic bankbranch --group atm-app", "member.log");
    cli.wait_for_members("atm-app", 1).await;
    let reset = "groups --topic bankbranch --group atm-app --reset-offsets";
    assert_eq!(column(&cli.ok(&format!("{reset} --to-earliest --dry-run")).await, "NEW-OFFSET"), ["0", "0"]);
    member.signal(Signal::INT);
    assert!(member.wait().await.success());
    assert_eq!(member.output(), "Processed a total of 0 messages\n");
    let described = cli.run("groups --describe --group atm-app").await;
    assert_eq!(described.stderr(), "Consumer group 'atm-app' has no active members.\n");
    let table = described.stdout();
    assert_eq!(
        titles(&table),
        "GROUP TOPIC PARTITION CURRENT-OFFSET LOG-END-OFFSET LAG CONSUMER-ID HOST CLIENT-ID LAG-SECONDS"
    );
    let current = column(&table, "CURRENT-OFFSET");
    assert_eq!(current, column(&table, "LOG-END-OFFSET"));
    assert_eq!(current.iter().map(|offset| offset.parse::<u32>().unwrap()).sum::<u32>(), 10);
    assert_eq!(column(&table, "LAG"), ["0", "0"]);

    cli.produce(payments(&[(1, 105), (2, 204)]), KEYED).await;
    assert_eq!(cli.describe("atm-app", "LAG").await, ["1", "1"]);
    let read = async || cli.ok("consume --topic bankbranch --group atm-app --exit-at-end").await;
    let fresh = read().await;
    assert!(fresh.lines().count() == 2 && fresh.contains("105") && fresh.contains("204"), "{fresh}");

    let rehearsal = cli.run(&format!("{reset} --to-earliest")).await;
    assert_eq!(column(&rehearsal.stdout(), "NEW-OFFSET"), ["0", "0"]);
    assert!(rehearsal.stderr().contains("--execute"));
    assert_eq!(cli.describe("atm-app", "LAG").await, ["0", "0"]);

    cli.ok(&format!("{reset} --to-earliest --execute")).await;
    assert_eq!(read().await.lines().count(), 12);
    cli.ok(&format!("{reset} --shift-by -2 --execute")).await;
    assert_eq!(read().await.lines().count(), 4);
}
