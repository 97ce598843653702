//! Each form acts once, for the login that was shown it, and only on what its page showed.

use anabranch_client::{
    AclOperation, ConfigChange, ConfigScope, NewTopic, OffsetReset, ResetTarget, Selection,
};

use super::records::write_letters;
use super::{Reply, Visitor, console};
use crate::security::{ADMIN_PASSWORD, PASSWORD, Secured, ann_may};
use crate::support::*;

const PRODUCE: &str = "/topics/orders/produce";

/// Sends a form twice at once and then again. All get one answer, which it returns.
async fn thrice(visitor: &Visitor, page: &Reply, path: &str, fields: &[(&str, &str)]) -> Reply {
    let send = || visitor.submit(page, path, fields);
    let (first, second) = tokio::join!(send(), send());
    let seen = |reply: &Reply| match reply.status {
        303 => reply.header("location").to_owned(),
        _ => reply.text(),
    };
    assert_eq!([seen(&second), seen(&send().await)], [seen(&first), seen(&first)], "{path}");
    if first.status == 303 { visitor.follow(&first).await } else { first }
}

#[tokio::test]
async fn every_form_that_is_sent_again_shows_its_first_result() {
    let (cluster, client) = with_topic(1).await;
    let (_console, visitor) = console(&cluster, &[]).await;
    let open_and_send = async |path: &str, fields: &[(&str, &str)]| {
        thrice(&visitor, &visitor.get(path).await, path, fields).await
    };
    open_and_send(PRODUCE, &[("value", "1")])
        .await
        .says(200, "The record was written. Partition 0, offset 0");
    open_and_send("/create-topic", &[("name", "a")]).await.says(200, "The topic was created");
    open_and_send("/topics/a/grow", &[("total", "3"), ("confirm", "yes")]).await.says(200, "were added");
    let review = visitor.post("/topics/a/configs", &[("set.retention.ms", "5000")]).await;
    thrice(&visitor, &review, "/topics/a/configs", &[("confirm", "yes")]).await.says(200, "were saved");
    open_and_send("/topics/a/delete", &[("confirm", "a")]).await.says(200, "The topic was deleted");

    write_letters(&client, &[(TOPIC, 2)]).await;
    let preview = visitor.get("/topics/dead/redrive").await;
    let sent =
        thrice(&visitor, &preview, "/topics/dead/redrive", &[("confirm", &preview.confirmation())]).await;
    sent.says(200, "Sent 1 dead letter back");
    assert_eq!(sorted_numbers(&read_all(&client, TOPIC).await), [1, 2]);

    client
        .reset_offsets(OffsetReset::new("g").select(Selection::topic(TOPIC), ResetTarget::Latest))
        .await
        .unwrap();
    let preview = visitor.get("/group/reset?name=g&to=shift&value=-1").await;
    let fields = [("to", "shift"), ("value", "-1"), ("confirm", &preview.confirmation())];
    thrice(&visitor, &preview, "/group/reset", &fields).await.says(200, "The offsets were reset");
    assert_eq!(committed(&client, "g").await, [1]);
    let page = visitor.get("/create-topic").await;
    thrice(&visitor, &page, "/group/lanes", &[("name", "g")]).await.says(200, "Lanes are on");
}

#[tokio::test]
async fn a_form_of_another_login_does_nothing_and_comes_back_filled_in() {
    let secured = Secured::plaintext(cluster(), &[]).await;
    let rights = [AclOperation::Read, AclOperation::Write].map(|operation| ann_may(operation).topic(TOPIC));
    secured.admin.create_acls(rights).await.unwrap();
    let (_console, stranger) = console(&secured.cluster, &[]).await;
    let ann = stranger.log_in("ann", PASSWORD).await;
    let admin = stranger.log_in("admin", ADMIN_PASSWORD).await;
    let anns_form = ann.get(PRODUCE).await;
    let is_filled_in = |page: &Reply, value: &str| {
        page.says(200, "Nothing was done").all("rows=\"7\" spellcheck=\"false\">\n", "</textarea>") == [value]
    };
    let refused = admin.submit(&anns_form, PRODUCE, &[("value", "1")]).await;
    assert!(is_filled_in(&admin.follow(&refused).await, "1"));

    // The first of these finds that the password has changed, and the second has no session left.
    secured.admin.set_password("ann", "another").await.unwrap();
    let mut form = None;
    for value in ["2", "3"] {
        let login = stranger.follow(&ann.submit(&anns_form, PRODUCE, &[("value", value)]).await).await;
        login.says(200, "Nothing was done this time, since your login had ended");
        let next = stranger.submit(&login, "/login", &[("user", "ann"), ("password", "another")]).await;
        let ann = stranger.with("Cookie", next.header("set-cookie").split(';').next().unwrap());
        let page = ann.follow(&next).await;
        assert!(is_filled_in(&page, value));
        form = Some((ann, page));
    }
    assert!(read_all(&secured.admin, TOPIC).await.is_empty());
    let (ann, page) = form.unwrap();
    ann.follow(&ann.submit(&page, PRODUCE, &[("value", "3")]).await)
        .await
        .says(200, "The record was written");
}

#[tokio::test]
async fn a_redrive_needs_no_right_to_a_transactional_id_or_to_read_the_origin() {
    let secured = Secured::plaintext(cluster(), &[]).await;
    write_letters(&secured.admin, &[(TOPIC, 1)]).await;
    let rights = [
        ann_may(AclOperation::Read).topic("dead"),
        ann_may(AclOperation::Read).group("redrive.dead"),
        ann_may(AclOperation::Write).topic(TOPIC),
        ann_may(AclOperation::DescribeConfigs).topic(TOPIC),
    ];
    let (_console, stranger) = console(&secured.cluster, &[]).await;
    let ann = stranger.log_in("ann", PASSWORD).await;
    ann.get("/topics").await.says(200, "No topics that you may see");
    secured.admin.create_acls(rights).await.unwrap();
    let preview = ann.get("/topics/dead/redrive").await;
    let sent = ann.submit(&preview, "/topics/dead/redrive", &[("confirm", &preview.confirmation())]).await;
    sent.says(200, "Sent 1 dead letter back");
}

#[tokio::test]
async fn a_form_from_before_the_console_restarted_does_not_act_again() {
    let (cluster, client) = with_topic(1).await;
    let (first, visitor) = console(&cluster, &[]).await;
    let form = visitor.get(PRODUCE).await;
    visitor.submit(&form, PRODUCE, &[("value", "1")]).await;
    drop(first);
    let (_console, visitor) = console(&cluster, &[]).await;
    visitor.get(PRODUCE).await;
    visitor
        .follow(&visitor.submit(&form, PRODUCE, &[("value", "1")]).await)
        .await
        .says(200, "Nothing was done");
    assert_eq!(read_all(&client, TOPIC).await.len(), 1);
}

#[tokio::test]
async fn a_change_is_refused_once_its_page_no_longer_shows_what_it_would_do() {
    let (cluster, client) = with_topic(1).await;
    send(&client, 0..10, 1).await;
    let (_console, visitor) = console(&cluster, &[]).await;
    let set_retention = async |ms| {
        let change = ConfigChange::new(ConfigScope::Topic(TOPIC.into())).set("retention.ms", ms);
        client.alter_configs(change).await.unwrap();
    };
    let configs = "/topics/orders/configs";
    set_retention("9000000").await;
    let review =
        visitor.post(configs, &[("was.retention.ms", "1000000"), ("set.retention.ms", "5000000")]).await;
    review.says(200, "retention.ms 9000000 5000000");
    set_retention("-1").await;
    visitor.submit(&review, configs, &[("confirm", "yes")]).await.says(409, "retention.ms -1 5000000");
    assert_eq!(client.describe_topic(TOPIC).await.unwrap().configs["retention.ms"], "-1");

    client
        .reset_offsets(OffsetReset::new("g").select(Selection::topic(TOPIC), ResetTarget::Latest))
        .await
        .unwrap();
    let preview = visitor.get("/group/reset?name=g&to=offset&value=2").await;
    let edited = [("to", "offset"), ("value", "8"), ("confirm", &preview.confirmation())];
    visitor.submit(&preview, "/group/reset", &edited).await.says(409, "orders-0 10 8");
    assert_eq!(committed(&client, "g").await, [10]);

    let delete = visitor.get("/topics/orders/delete").await;
    client.delete_topic(TOPIC).await.unwrap();
    client.create_topic(NewTopic::new(TOPIC)).await.unwrap();
    visitor
        .submit(&delete, "/topics/orders/delete", &[("confirm", TOPIC)])
        .await
        .says(409, "Nothing was changed");
    client.describe_topic(TOPIC).await.unwrap();
}
