//! What a group's page says of a running group, and what it does to one.

use anabranch_client::{
    AclOperation, ConfigChange, ConfigScope, NewTopic, OffsetReset, ResetTarget, Selection,
};
use anabranch_consumer::Consumer;
use anabranch_producer::Record;
use anabranch_testkit::eventually;

use super::console;
use crate::security::{ADMIN_PASSWORD, PASSWORD, Secured, ann_may};
use crate::support::*;

fn to_the_start(group: &str) -> OffsetReset {
    OffsetReset::new(group).select(Selection::topic(TOPIC), ResetTarget::Earliest)
}

#[tokio::test]
async fn a_running_group_is_paused_rewound_and_resumed() {
    let (cluster, client) = with_topic(1).await;
    let (_console, visitor) = console(&cluster, &[]).await;
    let member = Member::join(in_group(&client, "g")).await;
    ready(&[&member], 1).await;
    send(&client, 0..10, 1).await;
    received(&[&member], 10).await;
    let preview = visitor.get("/group/reset?name=g&to=offset&value=4").await;
    // The group commits after the preview.
    send(&client, 10..12, 1).await;
    eventually("a commit", async || committed(&client, "g").await, |offsets| *offsets == [12]).await;
    let fields = [("to", "offset"), ("value", "4"), ("confirm", &preview.confirmation())];
    assert_eq!(visitor.submit(&preview, "/group/reset", &fields).await.status, 303);
    assert_eq!(received(&[&member], 20).await[12].offset(), 4);

    for (state, is_paused) in [("paused", true), ("resumed", false)] {
        let reply = visitor.post("/group/pause", &[("name", "g"), ("state", state)]).await;
        visitor.follow(&reply).await.says(200, &format!("The group was {state}"));
        assert_eq!(client.describe_group("g").await.unwrap().paused, is_paused);
    }
}

#[tokio::test]
async fn only_the_record_that_was_shown_is_skipped() {
    let (cluster, client) = with_topic(1).await;
    send(&client, 70..73, 1).await;
    client.reset_offsets(to_the_start("g")).await.unwrap();
    let (_console, visitor) = console(&cluster, &[]).await;
    let path = "/group/skip?name=g&topic=orders&partition=0";
    let page = visitor.get(path).await;
    let other_tab = visitor.get(path).await;
    page.says(200, "Partition 0, offset 0");
    for _ in 0..2 {
        let reply = visitor.submit(&page, "/group/skip", &[("copy", "dead")]).await;
        visitor.follow(&reply).await.says(200, "The record was skipped");
    }
    let refused = visitor.submit(&other_tab, "/group/skip", &[]).await;
    refused.says(409, "Nothing was changed").says(409, "Partition 0, offset 1");
    assert_eq!(committed(&client, "g").await, [1]);
    assert_eq!(sorted_numbers(&read_all(&client, "dead").await), [70]);
}

#[tokio::test]
async fn a_member_that_subscribes_to_a_missing_topic_is_not_offered_lanes() {
    let (cluster, client) = with_topic(1).await;
    let (_console, visitor) = console(&cluster, &[]).await;
    let _busy = Member::join(in_group(&client, "g")).await;
    let _idle = Member::run(in_group(&client, "g").subscribe(["ordrs"]).await.unwrap());
    let shown = async || visitor.get("/group?name=g").await.text();
    let page = eventually("an idle member", shown, |page| page.contains("1 of 2 members is idle")).await;
    assert!(page.contains("Subscribes to ordrs") && !page.contains("Turn on lanes"), "{page}");
}

#[tokio::test]
async fn lag_with_timestamps_in_the_future_is_not_taken_for_fresh() {
    let (cluster, client) = with_topic(1).await;
    let record = Record::new(TOPIC)
        .timestamp_ms(std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64 + 600_000);
    producer(&client).send(record).await.unwrap().await.unwrap();
    client.reset_offsets(to_the_start("g")).await.unwrap();
    client.reset_offsets(to_the_start("abandoned")).await.unwrap();
    let _hung = in_group(&client, "g").subscribe([TOPIC]).await.unwrap();
    assert_eq!(client.describe_group("g").await.unwrap().partitions[0].lag_ms, None);
    let (_console, visitor) = console(&cluster, &[]).await;
    let list = visitor.get("/groups").await;
    list.says(200, "g orders Measuring 1 –");
    assert_eq!(list.all("href=\"/group?name=", "\""), ["g", "abandoned"]);
}

#[tokio::test]
async fn a_shift_forward_leaves_the_lanes_that_have_got_further() {
    let (cluster, client) = with_topic(1).await;
    client.alter_configs(ConfigChange::new(ConfigScope::Group("g".into())).set("lanes", "4")).await.unwrap();
    let member = Member::join(from_start(&client, "g")).await;
    let lanes = async || client.describe_group("g").await.unwrap().lanes;
    eventually("lanes", lanes, |lanes| lanes.len() == 4).await;
    let producer = producer(&client);
    for number in 0..100 {
        producer.send(Record::new(TOPIC).key(&number.to_string()).value("0")).await.unwrap();
    }
    producer.close().await.unwrap();
    received(&[&member], 100).await;
    let caught_up =
        eventually("commits", lanes, |lanes| lanes.iter().all(|lane| lane.committed_offset == Some(100)))
            .await;
    client.pause_group("g").await.unwrap();
    eventually("the pause", lanes, |lanes| lanes.iter().all(|lane| lane.member_id.is_empty())).await;
    let one_lane = Selection::partition(TOPIC, caught_up[3].partition);
    client.reset_offsets(OffsetReset::new("g").select(one_lane, ResetTarget::Earliest)).await.unwrap();
    let waiting = async || Vec::from_iter(lanes().await.iter().map(|lane| lane.lag_records.unwrap()));
    let before = waiting().await[3];

    let (_console, visitor) = console(&cluster, &[]).await;
    for (shift, left) in [("0", before), ("1", before - 1)] {
        let preview = visitor.get(&format!("/group/reset?name=g&to=shift&value={shift}")).await;
        preview.says(200, "The group reads in lanes");
        let fields = [("to", "shift"), ("value", shift), ("confirm", &preview.confirmation())];
        assert_eq!(visitor.submit(&preview, "/group/reset", &fields).await.status, 303);
        assert_eq!(waiting().await, [0, 0, 0, left]);
    }
}

#[tokio::test]
async fn a_record_that_was_copied_but_not_skipped_is_not_offered_to_be_copied_again() {
    let secured = Secured::plaintext(cluster(), &[]).await;
    let admin = &secured.admin;
    admin.create_topic(NewTopic::new("dead")).await.unwrap();
    send(admin, 0..1, 1).await;
    admin.reset_offsets(to_the_start("g")).await.unwrap();
    let rights = [
        ann_may(AclOperation::Read).topic(TOPIC),
        ann_may(AclOperation::Write).topic("dead"),
        ann_may(AclOperation::Describe).group("g"),
    ];
    admin.create_acls(rights).await.unwrap();
    let (_console, stranger) = console(&secured.cluster, &[]).await;
    let ann = stranger.log_in("ann", PASSWORD).await;
    let form = ann.get("/group/skip?name=g&topic=orders&partition=0").await;
    let refused = ann.submit(&form, "/group/skip", &[("copy", "dead")]).await;
    refused.says(403, "was copied to dead, but not skipped");
    assert_eq!(refused.all("name=\"copy\" value=\"", "\""), [""]);
}

#[tokio::test]
async fn a_reset_of_all_topics_covers_one_that_is_only_subscribed_to_and_needs_the_right_to_it() {
    let secured = Secured::plaintext(cluster(), &[]).await;
    let admin = &secured.admin;
    secured.let_ann_work().await;
    admin.create_topic(NewTopic::new("payroll")).await.unwrap();
    admin.reset_offsets(to_the_start("g")).await.unwrap();
    admin.pause_group("g").await.unwrap();
    let _member = Consumer::builder(admin).group("g").subscribe([TOPIC, "payroll"]).await.unwrap();
    eventually(
        "a member",
        async || admin.describe_group("g").await.unwrap().members.len(),
        |count| *count == 1,
    )
    .await;

    let (_console, stranger) = console(&secured.cluster, &[]).await;
    let preview = "/group/reset?name=g&to=time&value=2026-01-01";
    stranger.log_in("admin", ADMIN_PASSWORD).await.get(preview).await.says(200, "payroll-0 – 0 New");
    let refused = stranger.log_in("ann", PASSWORD).await.get(preview).await;
    assert!(!refused.says(403, "a topic of group").body.contains("payroll"));
}
