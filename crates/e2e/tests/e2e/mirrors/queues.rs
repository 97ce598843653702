//! Share groups' start offsets. Here the groups have no configs, so one that lost its place would begin at the end.

use anabranch_client::{OffsetReset, ResetTarget, Selection};
use anabranch_consumer::ShareConsumer;

use super::*;
use crate::operating::cli;
use crate::queues::{GROUP, configure, is_drained, join, next};

async fn accept(consumer: &mut ShareConsumer, numbers: Range<i32>) {
    for expected in numbers {
        let record = next(consumer).await;
        assert_eq!(number(&record), expected);
        record.accept();
    }
}

async fn work(client: &Client, numbers: Range<i32>) {
    let mut consumer = join(client).await;
    accept(&mut consumer, numbers).await;
    consumer.close().await.unwrap();
}

async fn starts_at(client: &Client, offset: i64) {
    let start = async || client.describe_group(GROUP).await.ok()?.partitions.first()?.committed_offset;
    eventually("the start offset", start, |found| *found == Some(offset)).await;
}

/// The source's queue has finished 5 of 20 records, and the copy knows that.
async fn with_backlog() -> Sites {
    let sites = Sites::start(topic(1)).await;
    configure(&sites.there, &[]).await;
    send(&sites.there, 0..20, 1).await;
    work(&sites.there, 0..5).await;
    sites.mirror().await;
    starts_at(&sites.here, 5).await;
    sites
}

#[tokio::test]
async fn a_promotion_waits_for_a_queues_consumers_and_keeps_its_backlog() {
    let Sites { there, here, .. } = &with_backlog().await;
    let mut consumer = join(there).await;
    accept(&mut consumer, 5..8).await;
    let step = async || here.promote_mirror(Promotion::of(MIRROR)).await.unwrap().waits_for.concat();
    eventually("the live group", step, |waits_for| waits_for.contains("\"workers\" has members")).await;
    consumer.close().await.unwrap();
    promote(here, Promotion::of(MIRROR)).await;
    work(here, 8..20).await;
    is_drained(here).await;
}

#[tokio::test]
async fn a_queue_goes_on_from_the_sources_last_word_and_then_follows_it_no_more() {
    let Sites { there, here, .. } = &with_backlog().await;
    // No periodic import need have seen this.
    work(there, 5..9).await;
    work(here, 9..15).await;
    let reset = OffsetReset::new(GROUP).select(Selection::topic(TOPIC), ResetTarget::Offset(1));
    there.reset_offsets(reset).await.unwrap();
    promote(here, Promotion::of(MIRROR)).await;
    work(here, 15..20).await;
}

#[tokio::test]
async fn a_queue_that_goes_on_at_the_source_after_a_trial_is_named_until_its_offsets_here_are_deleted() {
    let sites = with_backlog().await;
    let Sites { there, here, cluster, .. } = &sites;
    work(here, 5..7).await;
    work(there, 5..12).await;
    let step = async || here.promote_mirror(Promotion::of(MIRROR)).await.unwrap().waits_for.concat();
    eventually("the queue to be named", step, |waits_for| waits_for.contains("further on at the source"))
        .await;
    cli(cluster, &format!("groups --delete-offsets --group {GROUP} --topic {TOPIC}")).await.unwrap();
    work(here, 12..20).await;
}

#[tokio::test]
async fn a_forced_promotion_keeps_a_queues_backlog() {
    let mut sites = with_backlog().await;
    sites.is_copied(TOPIC).await;
    sites.source.kill(Node::Broker(1));
    promote(&sites.here, Promotion::of(MIRROR).force(true)).await;
    work(&sites.here, 5..20).await;
}

#[tokio::test]
async fn a_consumer_is_refused_by_a_group_that_is_a_queue_at_the_source() {
    let sites = with_backlog().await;
    let joined = in_group(&sites.here, GROUP).subscribe([TOPIC]).await;
    fails(joined.map(drop), ErrorCode::InconsistentGroupProtocol, "is a share group");
}
