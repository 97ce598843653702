//! The pages of topics and groups.

use anabranch_api::v1::group_service_client::GroupServiceClient;
use anabranch_api::v1::join_group_request::{Join, Request};
use anabranch_api::v1::{JoinGroupRequest, Subscription};
use anabranch_client::routing::outbox;
use anabranch_client::{
    ConfigChange, ConfigScope, NewTopic, OffsetReset, OffsetSpec, ResetTarget, Selection,
};
use anabranch_testkit::eventually;
use futures_util::{StreamExt, stream};

use super::console;
use crate::support::*;

#[tokio::test]
async fn a_topic_shows_its_size_and_rate_and_is_changed_only_with_a_confirmation() {
    let (cluster, client) = with_topic(1).await;
    let (_console, visitor) = console(&cluster, &[]).await;
    visitor.get("/topics").await.says(200, "orders 1 – 0 0 B");
    send(&client, 0..10, 1).await;
    let size = client.list_offsets(TOPIC, &[], OffsetSpec::Latest).await.unwrap()[0].size_bytes.unwrap();
    assert!(size > 100, "{size}");
    let rated = |page: &String| page.contains(&format!("/s 10 {size} B"));
    eventually("a rate", async || visitor.get("/topics").await.text(), rated).await;
    let described = async || client.describe_topic(TOPIC).await.unwrap();

    visitor.fill_in("/topics/orders/grow", &[("total", "3")]).await.says(400, "Nothing was changed");
    assert_eq!(described().await.partitions.len(), 1);
    visitor.fill_in("/topics/orders/grow", &[("total", "3"), ("confirm", "yes")]).await;
    assert_eq!(described().await.partitions.len(), 3);

    // Somebody sets a config while the form is open, and saving the form leaves that alone.
    client
        .alter_configs(ConfigChange::new(ConfigScope::Topic(TOPIC.into())).set("segment.ms", "60000"))
        .await
        .unwrap();
    let form = [
        ("was.retention.ms", "-1"),
        ("set.retention.ms", ""),
        ("was.retention.bytes", ""),
        ("set.retention.bytes", "5000000"),
        ("was.segment.ms", ""),
        ("set.segment.ms", ""),
    ];
    let configs = "/topics/orders/configs";
    let review = visitor.post(configs, &form).await;
    review.says(200, "retention.ms -1 604800000 (default)");
    assert_eq!(described().await.configs["retention.ms"], "-1");
    visitor.submit(&review, configs, &[("confirm", "yes")]).await;
    let expected = [("retention.bytes", "5000000"), ("segment.ms", "60000")];
    assert_eq!(described().await.configs, expected.map(|(name, value)| (name.into(), value.into())).into());

    let review = visitor.post(configs, &[("set.retention.ms", "soon")]).await;
    let refused = visitor.submit(&review, configs, &[("confirm", "yes")]).await;
    assert_eq!(refused.says(400, "soon").all("set.retention.ms\" value=\"", "\""), ["soon"]);

    let review = visitor.post(configs, &[("set.cleanup.policy", "[]")]).await;
    visitor.submit(&review, configs, &[("confirm", "yes")]).await;
    assert_eq!(described().await.configs["cleanup.policy"], "");
    let shown = visitor.get("/topics/orders/configs").await.all("set.cleanup.policy\" value=\"", "\"");
    assert_eq!(shown, ["[]"]);

    visitor.fill_in("/topics/orders/delete", &[("confirm", "order")]).await.says(400, "Nothing was changed");
    visitor.fill_in("/topics/orders/delete", &[("confirm", TOPIC)]).await;
    visitor.get("/topics").await.says(200, "No topics yet");
}

#[tokio::test]
async fn a_reset_that_is_confirmed_twice_shifts_once() {
    let (cluster, client) = with_topic(1).await;
    send(&client, 0..10, 1).await;
    client
        .reset_offsets(OffsetReset::new("..").select(Selection::topic(TOPIC), ResetTarget::Latest))
        .await
        .unwrap();
    let (_console, visitor) = console(&cluster, &[]).await;
    let preview = visitor.get("/group/reset?name=..&to=shift&value=-3").await;
    let confirmation =
        preview.says(200, "orders-0 10 7 Repeats 3 offsets").all("name=\"confirm\" value=\"", "\"");
    let form = [("name", ".."), ("to", "shift"), ("value", "-3"), ("confirm", &confirmation[0])];
    visitor.post("/group/reset", &form[..3]).await.says(409, "Nothing was changed");
    assert_eq!(committed(&client, "..").await, [10]);
    assert_eq!(visitor.post("/group/reset", &form).await.status, 303);
    visitor.post("/group/reset", &form).await.says(409, "orders-0 7 4");
    assert_eq!(committed(&client, "..").await, [7]);
    visitor.get("/groups").await.says(200, ".. orders No members 3");

    visitor.post("/create-topic", &[("name", "lanes.orders"), ("source", TOPIC), ("lanes", "2")]).await;
    let preview = visitor.get("/group/reset?name=..&topic=lanes.orders&to=topic&value=orders").await;
    preview.says(200, "No record is skipped, and 0 will be read again").says(200, "lanes.orders-1 – 7 New");
    let confirmation = preview.all("name=\"confirm\" value=\"", "\"");
    let carry = [("topic", "lanes.orders"), ("to", "topic"), ("value", TOPIC), ("confirm", &confirmation[0])];
    assert_eq!(visitor.post("/group/reset", &[&form[..1], &carry].concat()).await.status, 303);
    let offsets = client.committed_offsets("..").await.unwrap();
    assert_eq!(Vec::from_iter(offsets.into_iter().map(|offset| offset.topic)), ["lanes.orders"; 2]);
    visitor
        .get("/group/reset?name=..&topic=lanes.orders&to=topic&value=orders")
        .await
        .says(400, "has no offsets");
}

#[tokio::test]
async fn a_reset_moves_to_the_offsets_that_were_previewed_though_records_came_since() {
    let (cluster, client) = with_topic(2).await;
    let (_console, visitor) = console(&cluster, &[]).await;
    let targets = [("latest", ""), ("time", "2999-01-01"), ("offset", "5000"), ("shift", "5000")];
    let start = OffsetReset::new("g").select(Selection::topic(TOPIC), ResetTarget::Earliest);
    client.reset_offsets(start).await.unwrap();
    for (to, value) in targets {
        send(&client, 0..3, 2).await;
        let ends = client.list_offsets(TOPIC, &[], OffsetSpec::Latest).await.unwrap();
        let preview = visitor.get(&format!("/group/reset?name=g&to={to}&value={value}")).await;
        let confirmation = preview.all("name=\"confirm\" value=\"", "\"");
        send(&client, 0..10, 2).await;
        let form = [("name", "g"), ("to", to), ("value", value), ("confirm", &confirmation[0])];
        assert_eq!(visitor.post("/group/reset", &form).await.status, 303);
        let previewed = Vec::from_iter(ends.iter().map(|end| end.offset.unwrap()));
        assert_eq!(committed(&client, "g").await, previewed, "{to}");
    }
}

#[tokio::test]
async fn bad_input_is_refused_by_name_and_the_form_keeps_it() {
    let (cluster, client) = with_topic(1).await;
    client
        .reset_offsets(OffsetReset::new("g").select(Selection::topic(TOPIC), ResetTarget::Latest))
        .await
        .unwrap();
    let (_console, visitor) = console(&cluster, &[]).await;
    for (path, status, cause) in [
        ("/topics/missing", 404, "missing"),
        ("/topics/%ff", 400, "not UTF-8"),
        ("/topics?page=-1", 400, "page must be a whole number"),
        ("/topics?page=18446744073709551615", 200, TOPIC),
        ("/group?name=missing", 404, "missing"),
        ("/group", 404, "does not exist"),
        ("/group/reset?name=g&to=time&value=noon", 400, "Expected a time"),
        ("/group/reset?name=g&to=offset", 400, "Give the value"),
        ("/group/reset?name=g&to=latest&partition=0", 400, "needs its topic"),
        ("/group/reset?name=g&to=shift&value=-9223372036854775808", 200, "Stays"),
        ("/group/reset?name=g&to=earliest&value=2025-01-31", 400, "value would be ignored"),
        ("/group/reset?name=g&to=offset&value=1,200", 200, "Stays"),
        ("/group/reset?name=g&to=offset&value=1,2", 400, "must be a whole number"),
        ("/topics/orders/records?at=2025-01-31", 400, "At would be ignored"),
        ("/topics/orders/records?from=time&at=2025-01-31+09:00:00.000+UTC", 200, "No records here"),
        ("/topics/orders/redrive?pass=first", 400, "PARTITION:OFFSET"),
        ("/topics/orders/records?partition=9", 404, "partition"),
        ("/topics/orders/records?from=offset&at=-1", 400, "Give the offset"),
        ("/topics/orders/records?from=offset&at=9223372036854775807", 200, "No records here"),
        ("/topics/orders/records?from=sideways", 400, "Choose where"),
        ("/topics/orders/records?cursor=0.x", 400, "cursor is damaged"),
        ("/topics/orders/records?cursor=0.-9223372036854775808_7.1", 200, "No records here"),
        ("/topics/orders/records/0/9223372036854775807", 404, "no such record"),
        ("/topics/orders/records/x/y", 404, "no such record"),
    ] {
        visitor.get(path).await.says(status, cause);
    }
    let produce = "/topics/orders/produce";
    for (path, form, status, cause) in [
        ("/create-topic", [("name", "a\"><b"), ("partitions", "")], 400, "use only a-z"),
        ("/create-topic", [("name", TOPIC), ("partitions", "")], 409, "exists"),
        (
            "/create-topic",
            [("name", "a"), ("partitions", "99999999999")],
            400,
            "partitions must be a whole number",
        ),
        ("/create-topic", [("name", "a"), ("configs", "retention.ms")], 400, "NAME=VALUE"),
        (produce, [("value", "abc"), ("encoding", "hex")], 400, "Hex is pairs"),
        (produce, [("value", "kept"), ("partition", "5")], 404, "no partition 5"),
        (produce, [("value", &"x".repeat(2 << 20)), ("key", "")], 400, "bytes"),
    ] {
        let reply = visitor.post(path, &form).await;
        let typed =
            [reply.all("value=\"", "\""), reply.all("spellcheck=\"false\">\n", "</textarea>")].concat();
        reply.says(status, cause);
        assert!(typed.iter().any(|text| text == form[0].1), "{path} lost {:.20}", form[0].1);
    }
    assert_eq!((client.list_topics().await.unwrap().len(), read_all(&client, TOPIC).await.len()), (1, 0));
}

#[tokio::test]
async fn a_thousand_topics_and_a_thousand_members_come_in_small_pages() {
    const MAX_PAGE_BYTES: usize = 64 << 10;
    let (cluster, client) = with_topic(3).await;
    // All but a few are lane topics, which are listed like any other and cost the test no files.
    let topic = |number| match NewTopic::new(format!("t{number:03}")) {
        topic if number < 60 => topic,
        topic => topic.lanes_of(TOPIC, 1),
    };
    let create = async |number| drop(client.create_topic(topic(number)).await.unwrap());
    stream::iter(0..999).for_each_concurrent(32, create).await;
    let (_console, visitor) = console(&cluster, &[]).await;

    let mut names = Vec::new();
    let mut next = Some("/topics".to_owned());
    while let Some(path) = next {
        let page = visitor.get(&path).await;
        assert!(page.says(200, "of 1,000 topics").body.len() < MAX_PAGE_BYTES);
        names.extend(page.all("href=\"/topics/", "\""));
        next = page.next();
    }
    assert!(names.len() == 1000 && names.is_sorted_by(|a, b| a < b));
    assert_eq!(visitor.get("/topics?search=T99").await.all("href=\"/topics/", "\"").len(), 9);

    let channels = [(); 10].map(|()| anabranch_transport::channel(&cluster.bootstrap()).unwrap());
    let join = async |number: usize| {
        let subscription = Some(Subscription { topics: vec![TOPIC.into()], ..Default::default() });
        let group = "crowd".into();
        let member_id = format!("m{number:03}");
        let join = Join { group, member_id, subscription, session_timeout_ms: 600_000, ..Default::default() };
        let (requests, outbox) = outbox(1);
        requests.send(JoinGroupRequest { request: Some(Request::Join(join)) }).await.unwrap();
        let mut stub = GroupServiceClient::new(channels[number % channels.len()].clone());
        let mut responses = stub.join_group(outbox).await.unwrap().into_inner();
        responses.message().await.unwrap();
        (requests, responses)
    };
    let _members: Vec<_> = stream::iter(0..1000).map(join).buffered(50).collect().await;
    let mut members = Vec::new();
    let mut next = Some("/group?name=crowd".to_owned());
    while let Some(path) = next {
        let page = visitor.get(&path).await;
        assert!(page.says(200, "1,000 members").body.len() < MAX_PAGE_BYTES);
        members.extend(page.all("<h3 title=\"", "\""));
        next = page.next();
    }
    members.sort_unstable();
    assert_eq!(members, Vec::from_iter((0..1000).map(|number| format!("m{number:03}"))));
}
