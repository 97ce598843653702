//! Promotion, planned and forced.

use super::*;
use crate::monitoring::total;

async fn waits_for(client: &Client, cause: &str) {
    let step = async || {
        let step = client.promote_mirror(Promotion::of(MIRROR)).await.unwrap();
        assert!(!step.waits_for.is_empty(), "it did not wait for {cause}");
        step.waits_for
    };
    eventually(cause, step, |causes| causes.iter().any(|one| one.contains(cause))).await;
}

async fn committed_numbers(client: &Client) -> Vec<i32> {
    sorted_numbers(&read_all(client, TOPIC).await)
}

#[tokio::test]
async fn a_promotion_names_what_it_waits_for_and_later_writes_at_the_source_are_reported() {
    let sites = Sites::start(topic(1)).await;
    let Sites { there, here, .. } = &sites;
    send(there, 0..5, 1).await;
    sites.mirror().await;
    let member = Member::join(from_start(there, "g")).await;
    waits_for(here, "a live group: \"g\"").await;
    send(there, 5..10, 1).await;
    waits_for(here, "a writer: topic \"orders\"").await;
    let mut writer = transactional(there).await;
    let open = begin_with(&mut writer, 10..15).await;
    waits_for(here, "an open transaction at the source, from offset 10 of orders-0").await;
    received(&[&member], 10).await;
    member.leave().await;
    open.commit().await.unwrap();
    assert_eq!(promote(here, Promotion::of(MIRROR)).await.topics, [TOPIC]);
    sites.is_copied(TOPIC).await;

    // Both clusters have counted their producers from the same number.
    send(here, 15..20, 1).await;
    begin_with(&mut transactional(here).await, 20..25).await.commit().await.unwrap();
    let member = from_start(here, "g").subscribe([TOPIC]).await;
    assert_eq!(sorted_numbers(&take(&mut member.unwrap(), 15).await), Vec::from_iter(10..25));

    send(there, 100..103, 1).await;
    has_problem(here, "the source has records of it that are not here (3)").await;
    assert_eq!(total(&sites.cluster, &[Node::Broker(1)], "mirror_late_records").await, 3.0);
    here.delete_mirror(MIRROR, true).await.unwrap();
    assert_eq!(committed_numbers(here).await, Vec::from_iter(0..25));
}

#[tokio::test]
async fn a_producer_from_before_the_promotion_is_not_taken_for_the_sources() {
    let mut sites = Sites::of(site().brokers(3), topic(1)).await;
    sites.here.create_topic(NewTopic::new("local")).await.unwrap();
    let [theirs, ours] = [&sites.there, &sites.here].map(producer);
    let write = async |producer: &Producer, topic, number: i32| {
        producer.send(Record::new(topic).value(&number.to_string())).await.unwrap().await.unwrap();
    };
    // Each is its cluster's first, so they have one id.
    write(&ours, "local", 0).await;
    for number in 0..3 {
        write(&theirs, TOPIC, number).await;
    }
    sites.mirror().await;
    sites.is_copied(TOPIC).await;
    promote(&sites.here, Promotion::of(MIRROR).force(true)).await;
    // The next leader rebuilds what it knows of producers from the log.
    let leader = sites.here.describe_topic(TOPIC).await.unwrap().partitions[0].leader.unwrap();
    sites.cluster.kill(Node::Broker(leader as u32));
    for number in 3..7 {
        write(&ours, TOPIC, number).await;
    }
    assert_eq!(committed_numbers(&sites.here).await, Vec::from_iter(0..7));
}

#[tokio::test]
async fn a_second_site_takes_over_from_a_source_that_is_gone() {
    let mut sites = Sites::of(site().brokers(3), topic(1)).await;
    send(&sites.there, 0..10, 1).await;
    drain(from_start(&sites.there, "g").stop_at_end(true).subscribe([TOPIC]).await.unwrap()).await;
    sites.mirror().await;
    let [mut first, mut second] = [
        transactional(&sites.there).await,
        Producer::builder(&sites.there).transactional("other").await.unwrap(),
    ];
    // The last stable offset then lies between the earlier transaction's records and its marker.
    let earlier = begin_with(&mut first, 100..103).await;
    let _open = begin_with(&mut second, 200..202).await;
    earlier.abort().await.unwrap();
    let status = status_until(&sites.here, |status| status.topics[0].lag_records == Some(3)).await;
    assert!(!status.topics[0].caught_up);
    eventually("the commit", async || committed(&sites.here, "g").await, |found| *found == [10]).await;
    assert_eq!(offsets(&sites.here, TOPIC, OffsetSpec::Stable).await, Some(vec![10]));

    sites.source.nodes().into_iter().for_each(|node| sites.source.kill(node));
    let here = &sites.here;
    waits_for(here, "if it is gone, give --force").await;
    let report = promote(here, Promotion::of(MIRROR).force(true)).await.partitions.remove(0);
    assert_eq!(
        (report.end_offset, report.source_end_offset, report.lag_records),
        (Some(13), Some(16), Some(3))
    );
    assert_eq!(report.aborted_from_offset, Some(10));
    send(here, 10..15, 1).await;
    assert_eq!(committed_numbers(here).await, Vec::from_iter(0..15));
    let member = from_start(here, "g").stop_at_end(true).subscribe([TOPIC]).await.unwrap();
    assert_eq!(sorted_numbers(&drain(member).await), Vec::from_iter(10..15));
    let status = here.mirror_status(MIRROR).await.unwrap();
    assert_eq!(status.topics[0].state(), MirrorState::Promoted);
}
