//! Groups that are larger than their source, and groups that move between its views.

use std::collections::BTreeSet;

use anabranch_client::{ErrorCode, OffsetReset, ResetTarget, Selection};
use anabranch_testkit::Node;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::crowd::{Deliveries, member, repeats};
use super::*;

#[tokio::test]
async fn twelve_members_share_three_partitions_with_every_key_in_order() {
    let (mut cluster, client) = start_with(cluster().brokers(3), topic(3)).await;
    create_lanes(&client, LANES, 16).await;
    let deliveries = Deliveries::default();
    let traffic = Traffic::start(&client);
    let mut members = Vec::new();
    let all_work = async |count: usize| {
        let from = deliveries.lock().len();
        let working =
            async || BTreeSet::from_iter(deliveries.lock()[from..].iter().map(|(member, _)| *member)).len();
        eventually("every member to get work", working, |working| *working >= count).await;
    };
    for id in 0..12 {
        members.push(member(&client, LANES, id, &deliveries).await);
    }
    stable(&client, "g", &[4; 12]).await;
    all_work(12).await;
    for (stop, task) in members.drain(..4) {
        stop.send(()).unwrap();
        task.await.unwrap();
    }
    all_work(8).await;
    for id in 12..16 {
        members.push(member(&client, LANES, id, &deliveries).await);
    }
    stable(&client, "g", &[4; 12]).await;
    all_work(12).await;
    assert_eq!(repeats(&deliveries.lock()), 0);

    members.truncate(8);
    let leader = client.describe_topic(LANES).await.unwrap().partitions[0].leader.unwrap();
    cluster.kill(Node::Broker(leader as u32));
    stable(&client, "g", &[6; 8]).await;
    all_work(8).await;
    let sent = traffic.stop().await as usize;
    caught_up(&client, "g", 48).await;
    let repeated = repeats(&deliveries.lock());
    assert_eq!(deliveries.lock().len() - repeated, sent);
}

#[tokio::test]
async fn a_group_moves_between_views_without_skipping_and_knows_what_comes_again() {
    let (_cluster, client) = with_topic(2).await;
    create_lanes(&client, "lanes.4", 4).await;
    create_lanes(&client, "lanes.6", 6).await;
    send_keyed(&client, 0..2000, |number| (number % 50).to_string()).await;
    let mut random = fastrand::Rng::with_seed(1);

    for (old, new) in [(TOPIC, "lanes.4"), ("lanes.4", "lanes.6"), ("lanes.6", TOPIC)] {
        // The last partition is left without a commit.
        let group = format!("from-{old}");
        let ends = ends(&client, old).await;
        let places = Vec::from_iter(ends[1..].iter().map(|_| random.i64(100..800)));
        let place = |reset: OffsetReset, (offset, index)| {
            reset.select(Selection::partition(old, index), ResetTarget::Offset(offset))
        };
        client
            .reset_offsets(places.iter().copied().zip(0..).fold(OffsetReset::new(&group), place))
            .await
            .unwrap();
        let mut unread = read_all(&client, old).await;
        unread.retain(|record| {
            places.get(record.partition() as usize).is_none_or(|place| record.offset() >= *place)
        });

        let carry_over = || OffsetReset::new(&group).carry_over(old, new);
        let planned = client.reset_offsets(carry_over().dry_run(true)).await.unwrap();
        assert_eq!(committed(&client, &group).await.len(), places.len());
        assert_eq!(client.reset_offsets(carry_over()).await.unwrap(), planned);
        let read = drain(in_group(&client, &group).stop_at_end(true).subscribe([new]).await.unwrap()).await;
        assert!(
            BTreeSet::from_iter(sorted_numbers(&unread))
                .is_subset(&BTreeSet::from_iter(sorted_numbers(&read)))
        );
        let repeated = (read.len() - unread.len()) as i64;
        assert_eq!((planned.repeated_records, planned.repeated_records_estimated), (Some(repeated), false));
        assert_eq!(repeated == 0, old == TOPIC);
    }

    client.create_topic(NewTopic::new("other")).await.unwrap();
    let _member = Member::join(in_group(&client, "live")).await;
    for (group, old, new, code) in [
        ("from-orders", TOPIC, "other", ErrorCode::InvalidRequest),
        ("from-orders", TOPIC, TOPIC, ErrorCode::InvalidRequest),
        ("live", TOPIC, "lanes.6", ErrorCode::GroupNotEmpty),
        ("from-lanes.6", "lanes.4", TOPIC, ErrorCode::NoCommittedOffset),
    ] {
        let outcome = client.reset_offsets(OffsetReset::new(group).carry_over(old, new)).await;
        assert_eq!(outcome.unwrap_err().code(), code, "{old} to {new}");
    }
}

#[tokio::test]
async fn offsets_are_not_carried_over_later_ones() {
    let (_cluster, client) = with_topic(1).await;
    create_lanes(&client, LANES, 2).await;
    send(&client, 0..10, 1).await;
    let reset = OffsetReset::new("g").select(Selection::topic(TOPIC), ResetTarget::Offset(3));
    client.reset_offsets(reset.select(Selection::topic(LANES), ResetTarget::Latest)).await.unwrap();
    let refusal = client.reset_offsets(OffsetReset::new("g").carry_over(TOPIC, LANES)).await.unwrap_err();
    assert!(refusal.message().contains("has already got further"), "{refusal}");
    assert_eq!(committed(&client, "g").await, [10, 10, 3]);
}

#[tokio::test]
async fn a_pattern_passes_lanes_by_and_a_group_on_lanes_follows_added_partitions() {
    let (_cluster, client) = with_topic(1).await;
    create_lanes(&client, LANES, 4).await;
    let _by_pattern = Member::run(in_group(&client, "pattern").subscribe_pattern(".*orders").await.unwrap());
    let member = Member::run(in_group(&client, "g").subscribe([LANES]).await.unwrap());
    stable(&client, "pattern", &[1]).await;
    ready(&[&member], 4).await;

    client.add_partitions(TOPIC, 2).await.unwrap();
    send(&client, 0..20, 2).await;
    assert_eq!(sorted_numbers(&received(&[&member], 20).await), Vec::from_iter(0..20));
    stable(&client, "g", &[8]).await;
}

#[tokio::test]
async fn a_handler_commits_past_the_gaps_of_its_lanes() {
    let (_cluster, client) = with_topic(1).await;
    create_lanes(&client, LANES, 4).await;
    let handled = Arc::<Mutex<Vec<i32>>>::default();
    let (stop, stopped) = oneshot::channel::<()>();
    let consumer = from_start(&client, "g").subscribe([LANES]).await.unwrap();
    let seen = handled.clone();
    let handle = consumer.handle();
    let run = consumer.run(move |record| {
        seen.lock().push(number(&record));
        async { Ok(()) }
    });
    let run = tokio::spawn(run.until(stopped).into_future());
    send_keyed(&client, 0..200, |number| key_in(u8::from(number == 50), 4)).await;

    let positions = async || Vec::from_iter(handle.assignment().iter().map(|status| status.position));
    eventually("the end of every lane", positions, |positions| *positions == [Some(200); 4]).await;
    caught_up(&client, "g", 4).await;
    drop(stop);
    run.await.unwrap().unwrap();
    handled.lock().retain(|number| *number != 50);
    assert_eq!(*handled.lock(), Vec::from_iter((0..200).filter(|number| *number != 50)));
}

#[tokio::test]
async fn a_stray_offset_in_a_lane_topic_does_not_erase_the_groups_place_in_its_source() {
    let (_cluster, client) = with_topic(2).await;
    create_lanes(&client, LANES, 2).await;
    send(&client, 0..20, 2).await;
    for (selection, offset) in [(Selection::topic(TOPIC), 4), (Selection::partition(LANES, 0), 9)] {
        client
            .reset_offsets(OffsetReset::new("g").select(selection, ResetTarget::Offset(offset)))
            .await
            .unwrap();
    }
    let member = Member::join(in_group(&client, "g")).await;
    assert_eq!(sorted_numbers(&received(&[&member], 12).await), Vec::from_iter(8..20));
}

#[tokio::test]
async fn a_rolling_deploy_from_a_source_to_its_lane_topic_handles_each_record_once() {
    let (_cluster, client) = with_topic(2).await;
    create_lanes(&client, LANES, 4).await;
    let deliveries = Deliveries::default();
    let traffic = Traffic::start(&client);
    let has_worked = async |id| {
        let count = async || deliveries.lock().iter().filter(|(member, _)| *member == id).count();
        let before = count().await;
        eventually("a member's work", count, |count| *count > before + 100).await;
    };
    let (stop, old) = member(&client, TOPIC, 0, &deliveries).await;
    has_worked(0).await;
    let _new = member(&client, LANES, 1, &deliveries).await;
    has_worked(0).await;
    stop.send(()).unwrap();
    old.await.unwrap();
    has_worked(1).await;
    let sent = traffic.stop().await;
    caught_up(&client, "g", 8).await;
    let deliveries = deliveries.lock();
    assert_eq!((deliveries.len(), repeats(&deliveries)), (sent as usize, 0));
}
