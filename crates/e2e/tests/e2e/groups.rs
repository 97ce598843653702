//! How groups share partitions.

use std::time::Duration;

use anabranch_api::v1::group_service_client::GroupServiceClient;
use anabranch_api::v1::join_group_request::{Join, Request};
use anabranch_api::v1::{JoinGroupRequest, Subscription};
use anabranch_client::routing::outbox;
use anabranch_client::{Client, NewTopic};
use anabranch_producer::Record;
use anabranch_testkit::{Node, eventually, within_deadline};

use crate::support::*;

/// Starts a group whose members own `shares`, sends 30 records, and checks that each member gets exactly those of
/// its own partitions, in order.
async fn check_sharing(partitions: i32, assigned_counts: &[usize]) {
    let (_cluster, client) = with_topic(partitions).await;
    let mut members = Vec::new();
    for _ in assigned_counts {
        members.push(Member::join(in_group(&client, "g")).await);
    }
    let members: Vec<_> = members.iter().collect();
    stable(&client, "g", assigned_counts).await;
    ready(&members, partitions as usize).await;
    send(&client, 0..30, partitions).await;

    assert_eq!(sorted_numbers(&received(&members, 30).await), Vec::from_iter(0..30));
    for member in members {
        let records = member.records();
        assert_eq!(records.len(), member.partitions().len() * 30 / partitions as usize);
        for partition in member.partitions() {
            let own = records.iter().filter(|record| record.partition() == partition);
            let found: Vec<_> = own.map(|record| (record.offset(), number(record))).collect();
            assert_eq!(found, Vec::from_iter((0..).zip((partition..30).step_by(partitions as usize))));
        }
    }
}

#[tokio::test]
async fn a_lone_member_gets_every_record_in_order_from_offset_zero() {
    check_sharing(1, &[1]).await;
}

#[tokio::test]
async fn of_two_members_on_one_partition_one_gets_everything_and_one_is_idle() {
    check_sharing(1, &[1, 0]).await;
}

#[tokio::test]
async fn a_lone_member_owns_all_three_partitions() {
    check_sharing(3, &[3]).await;
}

#[tokio::test]
async fn two_members_on_three_partitions_own_two_and_one() {
    check_sharing(3, &[2, 1]).await;
}

#[tokio::test]
async fn three_members_on_three_partitions_own_one_each() {
    check_sharing(3, &[1, 1, 1]).await;
}

#[tokio::test]
async fn two_groups_each_get_every_record() {
    let (_cluster, client) = with_topic(1).await;
    let members = [Member::join(in_group(&client, "a")).await, Member::join(in_group(&client, "b")).await];
    send(&client, 0..10, 1).await;
    for member in &members {
        assert_eq!(sorted_numbers(&received(&[member], 10).await), Vec::from_iter(0..10));
    }
}

#[tokio::test]
async fn an_idle_member_takes_over_when_an_owner_leaves() {
    let (_cluster, client) = with_topic(2).await;
    let first = Member::join(in_group(&client, "g")).await;
    let second = Member::join(in_group(&client, "g")).await;
    stable(&client, "g", &[1, 1]).await;
    let idle = Member::join(in_group(&client, "g")).await;
    stable(&client, "g", &[1, 1, 0]).await;
    send(&client, 0..10, 2).await;
    received(&[&first, &second], 10).await;
    assert!(idle.partitions().is_empty());

    let kept = second.partitions();
    let mut all = first.leave().await;
    send(&client, 10..20, 2).await;
    all.extend(received(&[&second, &idle], 15).await);
    assert_eq!(sorted_numbers(&all), Vec::from_iter(0..20));
    assert_eq!((second.partitions(), idle.records().len()), (kept, 5));
}

#[tokio::test]
async fn an_idle_member_takes_over_when_an_owner_is_killed() {
    let (cluster, client) = with_topic(2).await;
    // Stopping its runtime cuts its connections with no goodbye, as killing its process would.
    let doomed = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let bootstrap = cluster.bootstrap();
    let joining = doomed
        .spawn(async move { Member::join(in_group(&Client::connect(bootstrap).await.unwrap(), "g")).await });
    let _victim = joining.await.unwrap();
    let survivor = Member::join(in_group(&client, "g")).await;
    stable(&client, "g", &[1, 1]).await;
    let idle = Member::join(in_group(&client, "g")).await;
    stable(&client, "g", &[1, 1, 0]).await;

    tokio::task::spawn_blocking(move || drop(doomed)).await.unwrap();
    send(&client, 0..10, 2).await;
    assert_eq!(sorted_numbers(&received(&[&survivor, &idle], 10).await), Vec::from_iter(0..10));
    assert_eq!(idle.records().len(), 5);
}

#[tokio::test]
async fn a_rebalance_in_one_group_never_touches_another() {
    let (_cluster, client) =
        start_with(cluster().brokers(2).coordinators(2), NewTopic::new(TOPIC).partitions(3)).await;
    let mut big = Vec::new();
    let mut small = Vec::new();
    for group in ["big", "big", "big", "small", "small"] {
        if group == "big" { &mut big } else { &mut small }.push(Member::join(in_group(&client, group)).await);
    }
    stable(&client, "big", &[1, 1, 1]).await;
    let before = stable(&client, "small", &[2, 1]).await;
    send(&client, 0..30, 3).await;
    received(&Vec::from_iter(&big), 30).await;

    let mut all = big.pop().unwrap().leave().await;
    let left = all.len();
    stable(&client, "big", &[2, 1]).await;
    send(&client, 30..60, 3).await;
    all.extend(received(&Vec::from_iter(&big), 60 - left).await);
    assert_eq!(sorted_numbers(&all), Vec::from_iter(0..60));
    assert_eq!(sorted_numbers(&received(&Vec::from_iter(&small), 60).await), Vec::from_iter(0..60));
    let after = stable(&client, "small", &[2, 1]).await;
    assert_eq!((after.epoch, after.last_rebalance), (before.epoch, before.last_rebalance));
}

#[tokio::test]
async fn scaling_out_and_in_under_load_delivers_each_record_once() {
    let (_cluster, client) = start_with(cluster().brokers(2), NewTopic::new(TOPIC).partitions(6)).await;
    let mut members = Vec::new();
    let mut all = Vec::new();
    let mut sent = 0;
    for joins in [true, true, true, true, false, true, false, false, false] {
        let change = async {
            if joins {
                members.push(Member::join(from_start(&client, "g")).await);
            } else {
                all.extend(members.remove(0).leave().await);
            }
        };
        tokio::join!(change, send(&client, sent..sent + 3000, 6));
        sent += 3000;
    }
    all.extend(received(&Vec::from_iter(&members), sent as usize - all.len()).await);
    assert!(sorted_numbers(&all) == Vec::from_iter(0..sent));
}

#[tokio::test]
async fn a_new_partition_rebalances_the_group_and_is_read_from_its_start() {
    let (_cluster, client) = with_topic(1).await;
    let members = [&Member::join(in_group(&client, "g")).await, &Member::join(in_group(&client, "g")).await];
    in_group(&client, "away").subscribe([TOPIC]).await.unwrap().close().await.unwrap();
    stable(&client, "g", &[1, 0]).await;

    client.add_partitions(TOPIC, 2).await.unwrap();
    send(&client, 0..10, 2).await;
    stable(&client, "g", &[1, 1]).await;
    assert_eq!(sorted_numbers(&received(&members, 10).await), Vec::from_iter(0..10));
    let back = in_group(&client, "away").stop_at_end(true).subscribe([TOPIC]).await.unwrap();
    assert_eq!(sorted_numbers(&drain(back).await), Vec::from_iter(0..10));
}

#[tokio::test]
async fn with_no_waits_a_program_creates_joins_sends_and_receives_on_three_brokers() {
    let cluster = cluster().metadata_nodes(3).brokers(3).coordinators(2).start().await;
    let client = cluster.client().await;
    client.create_topic(NewTopic::new(TOPIC).partitions(3)).await.unwrap();
    let mut consumer = from_start(&client, "g").subscribe([TOPIC]).await.unwrap();
    send(&client, 0..10, 3).await;
    assert_eq!(sorted_numbers(&take(&mut consumer, 10).await), Vec::from_iter(0..10));
}

#[tokio::test]
async fn a_pattern_takes_in_topics_that_are_created_later_and_a_member_may_have_several() {
    let (_cluster, client) = with_topic(1).await;
    let by_pattern = Member::run(in_group(&client, "a").subscribe_pattern("ord.*").await.unwrap());
    let by_names = Member::run(in_group(&client, "b").subscribe([TOPIC, "other"]).await.unwrap());
    let producer = producer(&client);
    for topic in ["other", "reorders", "ordinals", TOPIC] {
        producer.send(Record::new(topic).value("0")).await.unwrap().await.unwrap();
    }
    for (member, expected) in [(by_pattern, ["orders", "ordinals"]), (by_names, ["orders", "other"])] {
        let records = received(&[&member], 2).await;
        let mut topics: Vec<_> = records.iter().map(|record| record.topic()).collect();
        topics.sort_unstable();
        assert_eq!((topics, member.handle.assignment().len()), (expected.to_vec(), 2));
    }
    let error = in_group(&client, "c").subscribe_pattern("(").await.unwrap_err();
    assert!(error.message().contains("pattern"), "{error}");
}

#[tokio::test]
async fn a_static_member_comes_back_to_its_partitions_and_fences_its_old_self() {
    let (_cluster, client) = with_topic(4).await;
    let as_static = || in_group(&client, "g").instance_id("host-1").session_timeout(Duration::from_secs(120));
    let first = Member::join(as_static()).await;
    let other = Member::join(in_group(&client, "g")).await;
    stable(&client, "g", &[2, 2]).await;
    ready(&[&first, &other], 4).await;
    let owned = first.partitions();
    let others = other.partitions();
    first.leave().await;

    let mut second = as_static().subscribe([TOPIC]).await.unwrap();
    let third = Member::join(as_static()).await;
    assert_eq!((third.partitions(), other.partitions()), (owned, others));
    assert_eq!(second.recv().await.unwrap_err().code(), anabranch_client::ErrorCode::InstanceFenced);
    assert!(second.recv().await.unwrap().is_none());
}

#[tokio::test]
async fn a_description_shows_each_members_own_label_and_the_last_rebalance() {
    let (cluster, client) = with_topic(1).await;
    let labelled = Client::builder(cluster.bootstrap()).client_id("zoë's app").connect().await.unwrap();
    let member = Member::join(in_group(&labelled, "g")).await;
    let description = stable(&client, "g", &[1]).await;
    let shown = &description.members[0];
    assert_eq!((shown.client_id.as_str(), shown.host.as_str()), ("zoë's app", "127.0.0.1"));
    assert!(shown.since_last_commit_ms.is_some() && description.partitions[0].member_id == shown.member_id);
    assert!(description.last_rebalance.unwrap().cause.contains("joined"));

    member.leave().await;
    assert!(client.describe_group("g").await.unwrap().last_rebalance.unwrap().cause.contains("left"));
}

#[tokio::test]
async fn members_keep_their_partitions_when_their_coordinator_dies() {
    let (mut cluster, client) =
        start_with(cluster().coordinators(2), NewTopic::new(TOPIC).partitions(2)).await;
    let patient = || in_group(&client, "g").session_timeout(Duration::from_secs(60));
    let members = [&Member::join(patient()).await, &Member::join(patient()).await];
    let before = stable(&client, "g", &[1, 1]).await;

    cluster.kill(Node::Coordinator(before.coordinator_id as u32));
    send(&client, 0..10, 2).await;
    eventually("commits", async || committed(&client, "g").await, |offsets| offsets == &[5, 5]).await;
    let after = stable(&client, "g", &[1, 1]).await;
    assert_eq!((after.epoch, after.coordinator_id), (before.epoch, 3 - before.coordinator_id));
    assert_eq!(sorted_numbers(&received(&members, 10).await), Vec::from_iter(0..10));
}

#[tokio::test]
async fn the_broker_ends_a_members_stream_to_a_coordinator_that_was_replaced_and_cannot_know_it() {
    let (mut cluster, client) = start_with(cluster().coordinators(2), topic(1)).await;
    let subscription = Some(Subscription { topics: vec![TOPIC.into()], ..Default::default() });
    let join = Join { group: "g".into(), member_id: "m".into(), subscription, ..Default::default() };
    let (requests, outbox) = outbox(1);
    requests.send(JoinGroupRequest { request: Some(Request::Join(join)) }).await.unwrap();
    let channel = anabranch_transport::channel(&cluster.broker_address(1)).unwrap();
    let mut responses = GroupServiceClient::new(channel).join_group(outbox).await.unwrap().into_inner();
    responses.message().await.unwrap();

    let old = Node::Coordinator(stable(&client, "g", &[1]).await.coordinator_id as u32);
    cluster.process(old).signal(rustix::process::Signal::STOP);
    let status = within_deadline("the end", responses.message()).await.unwrap_err();
    assert_eq!(status.message(), "another coordinator has taken over");
}

#[tokio::test]
async fn a_consumer_that_assigns_itself_a_partition_added_under_its_group_reads_it_from_the_start() {
    let (_cluster, client) = with_topic(1).await;
    in_group(&client, "g").assign_topic(TOPIC).await.unwrap().close().await.unwrap();
    client.add_partitions(TOPIC, 2).await.unwrap();
    send(&client, 0..4, 2).await;
    let mut consumer = in_group(&client, "g").assign_topic(TOPIC).await.unwrap();
    assert_eq!(sorted_numbers(&take(&mut consumer, 4).await), [0, 1, 2, 3]);
}
