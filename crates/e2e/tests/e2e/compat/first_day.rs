//! What people try on their first day with groups and partitions.

use anabranch_testkit::eventually;

use super::driver::{EARLIEST, received};
use super::libraries::{Client, Library};
use super::record::Record;
use super::stage::Stage;
use crate::support::Target;

cases! {
    one_member_gets_every_record_in_order: kafka_python_old kafka_python kafkajs;
    two_groups_both_get_every_record: kafka_python_old kafka_python kafkajs;
    of_two_members_on_one_partition_one_is_idle: kafka_python_old kafka_python kafkajs;
    one_member_owns_three_partitions: kafka_python_old kafka_python kafkajs;
    two_members_own_two_and_one: kafka_python_old kafka_python kafkajs;
    three_members_own_one_each: kafka_python_old kafka_python kafkajs;
    an_idle_member_takes_over_from_one_that_leaves: kafka_python_old kafka_python kafkajs;
    an_idle_member_takes_over_from_one_that_is_killed: kafka_python_old kafka_python kafkajs;
    a_rebalance_in_one_group_never_touches_another: kafka_python_old kafka_python kafkajs;
    a_new_group_starts_at_the_end_unless_told_otherwise: kafka_python_old kafka_python kafkajs confluent java4 sarama;
    a_consumer_assigns_itself_a_partition: kafka_python_old kafka_python confluent kcat java3 java4 franz_go sarama;
    a_consumer_that_assigns_itself_commits_to_a_group: kafka_python_old kafka_python confluent java4;
    keys_choose_the_partition: kafka_python_old kafka_python kafkajs java4 franz_go;
    a_consumer_lists_topics_and_caps_its_polls: kafka_python_old kafka_python java4;
    a_new_partition_rebalances_the_group:
        kafka_python_old kafka_python kafkajs confluent confluent_kip848 java4 java4_kip848 franz_go_cooperative
        franz_go_kip848 sarama;
    a_producer_outlives_the_deletion_of_its_topic: confluent java4 kafkajs;
    a_program_with_no_waits_gets_its_ten_records:
        kafka_python_old kafka_python kafkajs confluent java4 java4_kip848 franz_go sarama;
}

/// Starts members in a group of their own, and sends once they own `shares`. Each must get just its share.
async fn expect_assignment(client: Client, assigned_counts: &[usize]) {
    let partitions = assigned_counts.iter().sum::<usize>() as i32;
    let stage = Stage::with_topic(partitions).await;
    let driver = stage.driver(client);
    let mut members = Vec::new();
    for _ in assigned_counts {
        members.push(driver.subscribe(&stage.topic, &stage.group, &[EARLIEST]).await);
    }
    let members: Vec<_> = members.iter().collect();
    stage.stable(&stage.group, &members, assigned_counts).await;
    driver.producer(&[]).await.send(&stage.topic, &Record::numbered(0..30, partitions)).await;
    assert_eq!(received(&members, 30).await, Vec::from_iter(0..30));
    for seen in members.iter().map(|member| member.seen()) {
        assert_eq!(seen.records.len(), seen.partitions.len() * 30 / partitions as usize);
        for (offset, record) in seen.records {
            let number = record.number();
            assert_eq!((record.partition, offset), (Some(number % partitions), (number / partitions).into()));
            assert!(seen.partitions.contains(&(number % partitions)));
        }
    }
}

async fn one_member_gets_every_record_in_order(client: Client) {
    expect_assignment(client, &[1]).await;
}

async fn of_two_members_on_one_partition_one_is_idle(client: Client) {
    expect_assignment(client, &[1, 0]).await;
}

async fn one_member_owns_three_partitions(client: Client) {
    expect_assignment(client, &[3]).await;
}

async fn two_members_own_two_and_one(client: Client) {
    expect_assignment(client, &[2, 1]).await;
}

async fn three_members_own_one_each(client: Client) {
    expect_assignment(client, &[1, 1, 1]).await;
}

async fn two_groups_both_get_every_record(client: Client) {
    let stage = Stage::with_topic(1).await;
    let driver = stage.driver(client);
    let mut members = Vec::new();
    for group in [&stage.group, &stage.target.name("group")] {
        let member = driver.subscribe(&stage.topic, group, &[EARLIEST]).await;
        stage.stable(group, &[&member], &[1]).await;
        members.push(member);
    }
    driver.producer(&[]).await.send(&stage.topic, &Record::numbered(0..10, 1)).await;
    for member in &members {
        assert_eq!(received(&[member], 10).await, Vec::from_iter(0..10));
    }
}

async fn take_over(client: Client, killed: bool) {
    let stage = Stage::with_topic(2).await;
    let mut members = Vec::new();
    for driver in [(); 3].map(|()| stage.driver(client)) {
        let properties = [&[EARLIEST], client.short_session()].concat();
        members.push((driver.subscribe(&stage.topic, &stage.group, &properties).await, driver));
    }
    stage.stable(&stage.group, &Vec::from_iter(members.iter().map(|(member, _)| member)), &[1, 1, 0]).await;
    members.sort_by_key(|(member, _)| member.seen().partitions.len());
    let [(idle, driver), (owner, _), (leaver, leavers_driver)] = &members[..] else { unreachable!() };
    let producer = driver.producer(&[]).await;
    producer.send(&stage.topic, &Record::numbered(0..10, 2)).await;
    stage.has_committed(&[5, 5]).await;
    assert!(idle.numbers().is_empty());

    if killed {
        leavers_driver.kill();
    } else {
        leaver.close().await;
    }
    stage.stable(&stage.group, &[idle, owner], &[1, 1]).await;
    producer.send(&stage.topic, &Record::numbered(10..20, 2)).await;
    assert_eq!(received(&[idle, owner, leaver], 20).await, Vec::from_iter(0..20));
    assert_eq!(idle.numbers().len(), 5);
}

async fn an_idle_member_takes_over_from_one_that_leaves(client: Client) {
    take_over(client, false).await;
}

async fn an_idle_member_takes_over_from_one_that_is_killed(client: Client) {
    take_over(client, true).await;
}

async fn a_rebalance_in_one_group_never_touches_another(client: Client) {
    let stage = Stage::with_topic(3).await;
    let driver = stage.driver(client);
    let group = &stage.group;
    let other = &stage.target.name("group");
    let join = async |group| driver.subscribe(&stage.topic, group, &[EARLIEST]).await;
    let [a, b, c] = &[join(group).await, join(group).await, join(group).await];
    let [x, y] = &[join(other).await, join(other).await];
    stage.stable(group, &[a, b, c], &[1, 1, 1]).await;
    stage.stable(other, &[x, y], &[2, 1]).await;
    let producer = driver.producer(&[]).await;
    producer.send(&stage.topic, &Record::numbered(0..15, 3)).await;
    stage.has_committed(&[5, 5, 5]).await;

    let revoked = || [x, y].map(|member| member.seen().revoked);
    let before = revoked();
    c.close().await;
    stage.stable(group, &[a, b], &[2, 1]).await;
    producer.send(&stage.topic, &Record::numbered(15..30, 3)).await;
    assert_eq!(received(&[a, b, c], 30).await, Vec::from_iter(0..30));
    assert_eq!(received(&[x, y], 30).await, Vec::from_iter(0..30));
    assert_eq!(revoked(), before);
}

async fn a_new_group_starts_at_the_end_unless_told_otherwise(client: Client) {
    let stage = Stage::with_topic(1).await;
    let driver = stage.driver(client);
    let producer = driver.producer(&[]).await;
    producer.send(&stage.topic, &Record::numbered(0..5, 1)).await;
    let latest = driver.subscribe(&stage.topic, &stage.group, &[]).await;
    stage.stable(&stage.group, &[&latest], &[1]).await;

    // No client tells when it has found the end, so records are sent until one arrives.
    let mut end = 5;
    let send_one = async || {
        producer.send(&stage.topic, &Record::numbered([end], 1)).await;
        end += 1;
        latest.numbers()
    };
    let first = eventually("a new record", send_one, |numbers| !numbers.is_empty()).await[0];
    assert!(first >= 5, "it got the old record {first}");
    assert_eq!(received(&[&latest], (end - first) as usize).await, Vec::from_iter(first..end));

    let earliest = driver.subscribe(&stage.topic, &stage.target.name("group"), &[EARLIEST]).await;
    assert_eq!(received(&[&earliest], end as usize).await, Vec::from_iter(0..end));
}

async fn a_consumer_assigns_itself_a_partition(client: Client) {
    let stage = Stage::with_topic(2).await;
    let driver = stage.driver(client);
    driver.producer(&[]).await.send(&stage.topic, &Record::numbered(0..6, 2)).await;
    let consumer = driver.assign(&stage.topic, 1, &[EARLIEST]).await;
    assert_eq!(received(&[&consumer], 3).await, [1, 3, 5]);
    consumer.close().await;
}

async fn a_consumer_that_assigns_itself_commits_to_a_group(client: Client) {
    let stage = Stage::with_topic(2).await;
    let driver = stage.driver(client);
    let group = format!("group.id={}", stage.group);
    let producer = driver.producer(&[]).await;
    for (numbers, expected, end) in [(0..6, [1, 3, 5], 3), (6..12, [7, 9, 11], 6)] {
        producer.send(&stage.topic, &Record::numbered(numbers, 2)).await;
        let consumer = driver.assign(&stage.topic, 1, &[EARLIEST, &group, "enable.auto.commit=false"]).await;
        assert_eq!(received(&[&consumer], 3).await, expected);
        consumer.call("commit", &[]).await;
        assert_eq!(stage.committed().await, [(1, end)].into());
        consumer.close().await;
    }
}

async fn keys_choose_the_partition(client: Client) {
    let stage = Stage::with_topic(2).await;
    let driver = stage.driver(client);
    let keyed =
        |id| Record::new(Some(format!(r#"{{"id": {id}}}"#).as_bytes()), Some(format!("{id}").as_bytes()));
    driver.producer(&[]).await.send(&stage.topic, &[0, 1, 1, 0].map(keyed)).await;
    for (_, record) in driver.subscribe(&stage.topic, &stage.group, &[EARLIEST]).await.records(4).await {
        assert_eq!((record.partition, &record.key), (Some(record.number()), &keyed(record.number()).key));
    }
}

async fn a_consumer_lists_topics_and_caps_its_polls(client: Client) {
    let stage = Stage::with_topic(1).await;
    let driver = stage.driver(client);
    driver.producer(&["linger.ms=100"]).await.send(&stage.topic, &Record::numbered(0..20, 1)).await;
    let consumer = driver.subscribe(&stage.topic, &stage.group, &[EARLIEST, "max.poll.records=3"]).await;
    assert_eq!(received(&[&consumer], 20).await, Vec::from_iter(0..20));
    assert_eq!(consumer.seen().largest_poll, 3);
    assert!(consumer.call("topics", &[]).await.contains(&stage.topic));
}

async fn a_new_partition_rebalances_the_group(client: Client) {
    let stage = Stage::with_topic(1).await;
    let driver = stage.driver(client);
    let refresh = client.library.refresh_every(500);
    let join = async || driver.subscribe(&stage.topic, &stage.group, &[EARLIEST, &refresh]).await;
    let members = [&join().await, &join().await];
    stage.stable(&stage.group, &members, &[1, 0]).await;
    driver.admin(&[]).await.call("add-partitions", &[&stage.topic, "2"]).await;
    stage.stable(&stage.group, &members, &[1, 1]).await;
    driver.producer(&[]).await.send(&stage.topic, &Record::numbered(0..10, 2)).await;
    assert_eq!(received(&members, 10).await, Vec::from_iter(0..10));
}

async fn a_program_with_no_waits_gets_its_ten_records(client: Client) {
    let stage = Stage::on(Target::start(3).await);
    let driver = stage.driver(client);
    assert_eq!(driver.admin(&[]).await.call("create-topic", &[&stage.topic, "3"]).await, ["created"]);
    let consumer = driver.subscribe(&stage.topic, &stage.group, &[EARLIEST]).await;
    driver.producer(&[]).await.send(&stage.topic, &Record::numbered(0..10, 3)).await;
    assert_eq!(received(&[&consumer], 10).await, Vec::from_iter(0..10));
}

async fn a_producer_outlives_the_deletion_of_its_topic(client: Client) {
    let stage = Stage::with_topic(1).await;
    let driver = stage.driver(client);
    let is_kafkajs = matches!(client.library, Library::KafkaJs);
    let producer =
        driver.producer(&[if is_kafkajs { "idempotent=true" } else { "enable.idempotence=true" }]).await;
    producer.send(&stage.topic, &Record::numbered(0..5, 1)).await;
    stage.delete_topic().await;
    stage.create(&stage.topic, 1, 1).await;
    producer.send(&stage.topic, &Record::numbered(5..10, 1)).await;
    let consumer = driver.subscribe(&stage.topic, &stage.group, &[EARLIEST]).await;
    assert_eq!(received(&[&consumer], 5).await, Vec::from_iter(5..10));
}
