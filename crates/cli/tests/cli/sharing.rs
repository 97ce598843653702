//! Console consumers, each a process of its own, sharing a topic's partitions.

use anabranch_testkit::{Process, eventually};

use crate::harness::*;

/// Starts a member whose label and output file are `name`.
fn member(cli: &Cli, group: &str, name: &str) -> Process {
    cli.spawn(
        &format!("consume --topic t --group {group} --from-beginning --command-property client.id={name}"),
        name,
    )
}

/// The numbers that a member has printed.
fn printed(member: &Process) -> Vec<usize> {
    member.output().split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')?.parse().ok()).collect()
}

/// Sends each number to the partition that is its remainder.
async fn send(cli: &Cli, numbers: std::ops::Range<usize>, partitions: usize) {
    for partition in 0..partitions {
        let lines = numbers
            .clone()
            .filter(|number| number % partitions == partition)
            .map(|number| format!("{number}\n"));
        cli.produce(lines.collect::<String>(), &format!("--topic t --partition {partition}")).await;
    }
}

/// Waits until the members have printed exactly these numbers, and returns how many each has, most first.
async fn assigned_counts(members: &[Process], numbers: std::ops::Range<usize>) -> Vec<usize> {
    let all = async || Vec::from_iter(members.iter().map(printed));
    let each = eventually("the records", all, |each| each.concat().len() >= numbers.len()).await;
    let mut all = each.concat();
    let mut assigned_counts = Vec::from_iter(each.iter().map(Vec::len));
    all.sort_unstable();
    assert_eq!(all, Vec::from_iter(numbers));
    assigned_counts.sort_unstable_by(|a, b| b.cmp(a));
    assigned_counts
}

#[tokio::test]
async fn each_group_gets_every_record_once_and_its_members_share_the_partitions() {
    for (partitions, groups) in [(1, [&[6][..], &[6], &[6, 0]]), (3, [&[6][..], &[4, 2], &[2, 2, 2]])] {
        let cli = Cli::start().await;
        cli.ok(&format!("topics --create --topic t --partitions {partitions}")).await;
        let mut running = Vec::new();
        for (index, expected) in groups.iter().enumerate() {
            let group = format!("g{index}");
            running.push(Vec::from_iter(
                (0..expected.len()).map(|n| member(&cli, &group, &format!("{group}-{n}"))),
            ));
            cli.wait_for_members(&group, expected.len()).await;
        }
        send(&cli, 0..6, partitions).await;
        for (members, expected) in running.iter().zip(groups) {
            assert_eq!(assigned_counts(members, 0..6).await, expected);
            assert!(partitions > 1 || members.iter().all(|member| printed(member).is_sorted()));
        }
    }
}

#[tokio::test]
async fn an_idle_member_takes_over_when_an_owner_leaves_or_is_killed_and_when_a_partition_is_added() {
    let cli = Cli::start().await;
    cli.ok("topics --create --topic t --partitions 2").await;
    let mut members = Vec::new();
    for count in 1..=5 {
        members.push(member(&cli, "g", &format!("m{count}")));
        cli.wait_for_members("g", count).await;
    }
    assert!(members.remove(0).terminate().await.success());
    members.remove(0).kill();
    cli.wait_for_members("g", 3).await;
    send(&cli, 0..6, 2).await;
    assert_eq!(assigned_counts(&members, 0..6).await, [3, 3, 0]);

    cli.ok("topics --alter --topic t --partitions 3").await;
    cli.wait_for_members("g", 3).await;
    send(&cli, 6..9, 3).await;
    assert_eq!(assigned_counts(&members, 0..9).await, [4, 4, 1]);
}
