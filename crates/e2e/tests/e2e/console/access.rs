//! Logins that end, and the pages of users, ACLs and quotas.

use anabranch_client::{AclSelection, QuotaChange};

use super::console;
use crate::security::{ADMIN_PASSWORD, PASSWORD, Secured};
use crate::support::*;

#[tokio::test]
async fn an_unused_login_stays_ended_when_its_password_or_its_user_comes_back() {
    let secured = Secured::plaintext(cluster(), &[]).await;
    let (_console, stranger) = console(&secured.cluster, &[]).await;
    let ann = stranger.log_in("ann", PASSWORD).await;
    ann.get("/topics").await.says(200, "No topics that you may see");
    secured.admin.set_password("ann", "another").await.unwrap();
    secured.admin.set_password("ann", PASSWORD).await.unwrap();
    assert!(ann.get("/topics").await.header("location").starts_with("/login"));

    let ann = stranger.log_in("ann", PASSWORD).await;
    let form = ann.get("/create-topic").await;
    secured.admin.delete_user("ann").await.unwrap();
    secured.admin.create_user("ann", PASSWORD).await.unwrap();
    let reply = ann.submit(&form, "/create-topic", &[("name", "a")]).await;
    stranger.follow(&reply).await.says(200, "Nothing was done");
}

#[tokio::test]
async fn a_change_of_access_that_is_unclear_or_out_of_date_is_refused() {
    let secured = Secured::plaintext(cluster(), &[]).await;
    let (_console, stranger) = console(&secured.cluster, &[]).await;
    let admin = stranger.log_in("admin", ADMIN_PASSWORD).await;

    let mistyped = [("name", "bob"), ("password", "secret-1"), ("password-again", "secret-2")];
    assert!(
        !admin.post("/users/create", &mistyped).await.says(400, "passwords differ").body.contains("secret-")
    );
    let again = [("name", "ann"), ("password", "x"), ("password-again", "x")];
    admin.post("/users/create", &again).await.says(409, "ann");

    let acl =
        [("principal", "User:ann"), ("permission", "Allow"), ("resource", "Topic"), ("pattern", "Literal")];
    for (fields, refusal) in [
        (&[("name", "a")][..], "at least one operation"),
        (&[("name", "a"), ("operation", "Read"), ("operation", "ClusterAction")], "no operation on"),
        (&[("name", "a"), ("operation", "Read"), ("resource", "Cluster")], "no operation on"),
        (&[("name", "a"), ("operation", "Alter"), ("resource", "Cluster")], "needs no name"),
        (&[("name", "a*"), ("operation", "Read"), ("pattern", "Prefixed")], "needs no *"),
        (&[("name", "a"), ("operation", "Read"), ("principal", "ann")], "User:NAME"),
        (&[("name", "a"), ("operation", "Read"), ("principal", "User: ann")], "a space"),
    ] {
        admin.post("/acls/create", &[fields, &acl].concat()).await.says(400, refusal);
    }
    assert_eq!(secured.admin.list_acls(AclSelection::all()).await.unwrap(), []);
    admin.get("/acls/delete?principal=User:ann").await.says(404, "no such ACL");

    let form = admin.get("/quotas/set?user=ann").await;
    secured
        .admin
        .alter_quota(QuotaChange::new().user("ann").set("consumer_byte_rate", 2048.0))
        .await
        .unwrap();
    let fields = [("user", "ann"), ("producer_byte_rate", "1000"), ("consumer_byte_rate", "")];
    let refused = admin.submit(&form, "/quotas/set", &fields).await;
    refused.says(409, "Nothing was changed").says(409, "Now: 2,048");
    assert_eq!(refused.all("name=\"consumer_byte_rate\" value=\"", "\""), ["2048"]);
    let saved = admin.submit(&refused, "/quotas/set", &fields).await;
    admin.follow(&saved).await.says(200, "ann – 1,000 Not set");
    admin.fill_in("/quotas/set", &[("user", "ann "), ("producer_byte_rate", "1")]).await.says(400, "a space");
    admin.post("/quotas/set", &[("user", "ann"), ("default-user", "yes")]).await.says(400, "but not both");
}
