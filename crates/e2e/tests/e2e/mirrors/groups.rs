//! Groups' offsets: following the source, the first join, and going back.

use anabranch_client::{OffsetReset, ResetTarget, Selection};

use super::*;
use crate::lanes::crowd::configure;
use crate::lanes::{key_in, send_keyed};

async fn put_at(client: &Client, group: &str, offset: i64) {
    let reset = OffsetReset::new(group).select(Selection::topic(TOPIC), ResetTarget::Offset(offset));
    client.reset_offsets(reset).await.unwrap();
}

async fn is_at(client: &Client, group: &str, offset: i64) {
    eventually("the group's offset", async || committed(client, group).await, |found| *found == [offset])
        .await;
}

async fn group_reads(client: &Client, numbers: Range<i32>) {
    let member = from_start(client, "g").stop_at_end(true).subscribe([TOPIC]).await.unwrap();
    assert_eq!(sorted_numbers(&drain(member).await), Vec::from_iter(numbers));
}

#[tokio::test]
async fn offsets_follow_until_the_group_reads_here_and_again_once_it_has_gone_back() {
    let sites = Sites::start(topic(1)).await;
    let Sites { there, here, .. } = &sites;
    send(there, 0..20, 1).await;
    put_at(there, "g", 5).await;
    put_at(there, "left-out", 5).await;
    let settings = MirrorSettings::new().topics(TOPIC).groups("g|witness");
    here.create_mirror(MIRROR, MirrorSource::new(sites.source.bootstrap()), settings).await.unwrap();
    is_at(here, "g", 5).await;
    put_at(there, "g", 3).await;
    is_at(here, "g", 3).await;
    assert_eq!(here.committed_offsets("g").await.unwrap()[0].leader_epoch, None);
    assert_eq!(committed(here, "left-out").await, [0; 0]);

    // No periodic import need have seen this one.
    put_at(there, "g", 12).await;
    group_reads(here, 12..20).await;
    put_at(there, "g", 1).await;
    for offset in [1, 2] {
        put_at(there, "witness", offset).await;
        is_at(here, "witness", offset).await;
    }
    assert_eq!(committed(here, "g").await, [20]);
    let status = here.mirror_status(MIRROR).await.unwrap();
    assert_eq!((&*status.groups[0].group, &status.groups[0].own_topics[..]), ("g", &[TOPIC.to_owned()][..]));

    let member = Member::join(in_group(here, "g")).await;
    fails(here.return_group(MIRROR, "g").await, ErrorCode::GroupNotEmpty, "return it to the source");
    member.leave().await;
    assert_eq!(here.return_group(MIRROR, "g").await.unwrap().offsets[0].offset, 20);
    send(there, 20..30, 1).await;
    group_reads(there, 20..30).await;
    is_at(here, "g", 30).await;
}

#[tokio::test]
async fn a_first_join_waits_for_the_records_below_the_groups_commits() {
    let sites = Sites::start(topic(1)).await;
    let Sites { there, here, .. } = &sites;
    send(there, 0..5, 1).await;
    put_at(there, "g", 2).await;
    sites.mirror().await;
    is_at(here, "g", 2).await;

    // The copy stops where an open transaction begins.
    let mut writer = transactional(there).await;
    let open = begin_with(&mut writer, 5..10).await;
    put_at(there, "g", 8).await;
    is_at(here, "g", 5).await;
    let join = async { take(&mut from_start(here, "g").subscribe([TOPIC]).await.unwrap(), 2).await };
    let release = async {
        let cause = "orders-0 is copied up to offset 5, and the group is at 8";
        status_until(here, |status| status.groups[0].join_waits_for == cause).await;
        let note = "the copy waits for a transaction that is open at the source, from offset 5 of orders-0";
        status_until(here, |status| status.notes == [note]).await;
        open.commit().await.unwrap();
    };
    assert_eq!(sorted_numbers(&tokio::join!(join, release).0), [8, 9]);
}

#[tokio::test]
async fn a_group_that_went_back_unannounced_holds_up_a_promotion_and_is_not_rewound() {
    let sites = Sites::start(topic(1)).await;
    let Sites { there, here, .. } = &sites;
    send(there, 0..10, 1).await;
    sites.mirror().await;
    sites.is_copied(TOPIC).await;
    group_reads(here, 0..10).await;
    send(there, 10..20, 1).await;
    group_reads(there, 0..20).await;
    let is_ahead = |text: &String| text.contains("is further on at the source");
    status_until(here, |status| status.notes.iter().any(is_ahead)).await;
    assert!(here.promote_mirror(Promotion::of(MIRROR)).await.unwrap().waits_for.iter().any(is_ahead));

    assert_eq!(here.return_group(MIRROR, "g").await.unwrap().offsets[0].offset, 20);
    promote(here, Promotion::of(MIRROR)).await;
    assert_eq!([committed(there, "g").await, committed(here, "g").await], [[20]; 2]);
}

#[tokio::test]
async fn a_return_from_uneven_lanes_says_how_many_records_will_come_again() {
    let sites = Sites::start(topic(1)).await;
    let Sites { there, here, .. } = &sites;
    sites.mirror().await;
    configure(here, "lanes", "2").await;
    let mut member = from_start(here, "g").auto_commit(false).subscribe([TOPIC]).await.unwrap();
    let handle = member.handle();
    let write = async {
        eventually("two lanes", async || handle.assignment().len(), |lanes| *lanes == 2).await;
        send_keyed(there, 0..20, |number| key_in(number as u8 % 2, 2)).await;
    };
    for record in tokio::join!(take(&mut member, 20), write).0 {
        if [2, 19].contains(&number(&record)) {
            handle.commit_record(&record).await.unwrap();
        }
    }
    member.close().await.unwrap();
    let returned = here.return_group(MIRROR, "g").await.unwrap();
    assert_eq!((returned.offsets[0].offset, returned.repeated_records), (4, 8));
}

#[tokio::test]
async fn no_offset_crosses_between_a_topic_and_the_one_that_replaced_it() {
    let sites = Sites::start(topic(1)).await;
    let Sites { there, here, .. } = &sites;
    send(there, 0..10, 1).await;
    put_at(there, "following", 2).await;
    sites.mirror().await;
    is_at(here, "following", 2).await;
    sites.is_copied(TOPIC).await;
    group_reads(here, 0..10).await;

    // While it is paused, the mirror does not notice.
    here.pause_mirror(MIRROR).await.unwrap();
    there.delete_topic(TOPIC).await.unwrap();
    there.create_topic(topic(1)).await.unwrap();
    send(there, 100..120, 1).await;
    put_at(there, "following", 15).await;
    fails(here.return_group(MIRROR, "g").await, ErrorCode::MirrorSourceFailed, "created again");
    promote(here, Promotion::of(MIRROR).force(true)).await;
    assert_eq!([committed(there, "g").await, committed(here, "following").await], [vec![], vec![2]]);
}
