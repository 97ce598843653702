//! The cluster's users, tokens and ACLs, at the registry.

use std::fs;
use std::time::Duration;

use anabranch_api::SCHEMAS_TOPIC;
use anabranch_client::{AclOperation, AclSelection, ErrorCode, NewAcl};
use anabranch_testkit::Issuer;
use base64::prelude::*;
use serde_json::json;

use super::{Registry, optional_field, record_of};
use crate::security::audit::until_recorded;
use crate::security::{ADMIN_PASSWORD, PASSWORD, Secured, ann_may, fails};
use crate::support::*;

fn basic(user: &str, password: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")))
}

#[tokio::test]
async fn a_subject_follows_the_rights_on_its_topic() {
    use AclOperation::*;

    let hour = Duration::from_secs(3600);
    let issuer = Issuer::start(hour).await;
    let secured = Secured::plaintext(cluster(), &issuer.broker_flags()).await;
    let cluster_admin = &secured.admin;
    let password_file = secured.cluster.dir().join("registry.password");
    fs::write(&password_file, PASSWORD).unwrap();
    let tls = secured.authority.issue("registry");
    let flags = [
        ["--user", "registry"],
        ["--password-file", password_file.to_str().unwrap()],
        ["--http-tls-cert", &tls.certificate],
        ["--http-tls-key", &tls.key],
    ];
    let mut process = Registry::spawn(&secured.cluster, flags.as_flattened());
    process.wait_for_line("the registry needs a --user").await;
    cluster_admin.create_user("registry", PASSWORD).await.unwrap();
    let own =
        || [Read, Write].map(|operation| NewAcl::allow("User:registry", operation).topic(SCHEMAS_TOPIC));
    cluster_admin.create_acls(own()).await.unwrap();
    let registry = Registry::when_ready(process, &fs::read(&secured.authority.certificate).unwrap()).await;
    let as_user = |user, password| registry.api.with_header("authorization", basic(user, password));
    let admin = as_user("admin", ADMIN_PASSWORD);
    let ann = as_user("ann", PASSWORD);
    let token = issuer.token("bob", &["staff"], hour);
    let staff = registry.api.with_header("authorization", format!("Bearer {token}"));

    admin.ok("POST /subjects/orders-value/versions", record_of("")).await;
    admin.ok("POST /subjects/payroll-value/versions", record_of(&optional_field("salary"))).await;
    registry.api.refuses("GET /subjects", "", 401, "needs a user").await;
    as_user("ann", "guess").refuses("GET /subjects", "", 401, "wrong user name or password").await;
    assert_eq!(ann.get("/subjects").await, json!([]));
    assert_eq!(ann.get("/schemas").await, json!([]));

    let none = json!(null);
    let level = json!({ "compatibility": "NONE" });
    let rows = [
        ("GET /schemas/ids/1", &none, Describe),
        ("GET /schemas/ids/1/subjects", &none, Describe),
        ("GET /subjects/orders-value/versions", &none, Describe),
        ("GET /subjects/orders-value/versions/1", &none, Describe),
        ("GET /subjects/orders-value/versions/1/referencedby", &none, Describe),
        ("GET /config/orders-value?defaultToGlobal=true", &none, Describe),
        ("GET /mode/orders-value?defaultToGlobal=true", &none, Describe),
        ("POST /subjects/orders-value", &record_of(""), Describe),
        ("POST /compatibility/subjects/orders-value/versions", &record_of(""), Describe),
        ("POST /subjects/orders-key/versions", &record_of(""), Write),
        ("PUT /config/orders-key", &level, AlterConfigs),
        ("PUT /mode/orders-key", &json!({ "mode": "READWRITE" }), AlterConfigs),
        ("DELETE /config/orders-key", &none, AlterConfigs),
        ("DELETE /mode/orders-key", &none, AlterConfigs),
        ("DELETE /subjects/orders-key/versions/1", &none, Delete),
        ("DELETE /subjects/orders-key?permanent=true", &none, Delete),
    ];
    let give = async |acls: Vec<NewAcl>| {
        cluster_admin.delete_acls([AclSelection::all()]).await.unwrap();
        cluster_admin.create_acls(own().into_iter().chain(acls)).await.unwrap();
    };
    for (request, body, operation) in rows {
        give(vec![ann_may(All).topic("*"), NewAcl::deny("User:ann", operation).topic(TOPIC)]).await;
        ann.refuses(request, body, 40301, "User:ann").await;
        give(vec![NewAcl::allow("Group:staff", operation).topic(TOPIC)]).await;
        staff.ok(request, body).await;
    }

    give(vec![ann_may(All).topic(TOPIC)]).await;
    assert_eq!(ann.get("/subjects").await, json!(["orders-value"]));
    let hidden = ann.send("GET /schemas/ids/2", "").await.unwrap_err();
    assert!(hidden.0 == 40301 && !hidden.1.contains("payroll"), "{hidden:?}");
    let mut referring = json!({ "schema": "\"Order\"" });
    referring["references"] = json!([{ "name": "Order", "subject": "payroll-value", "version": 1 }]);
    ann.refuses("POST /subjects/orders-key/versions", &referring, 40301, "payroll").await;
    let version = admin.ok("POST /subjects/orders-key/versions", &referring).await["version"].take();
    referring["references"] = json!([{ "name": "Key", "subject": "orders-key", "version": version }]);
    ann.refuses("POST /compatibility/subjects/orders-value/versions", &referring, 40301, "payroll").await;
    let changed = record_of(r#"{"name": "salary", "type": "string"}"#);
    ann.refuses("POST /subjects/orders-key/versions", &changed, 409, "To be told why").await;
    let verdict = ann.ok("POST /compatibility/subjects/orders-key/versions?verbose=true", &changed).await;
    assert!(verdict["is_compatible"] == false && !verdict.to_string().contains("int"), "{verdict}");
    ann.refuses("PUT /reserved-ids", json!({ "through": 99 }), 40301, "the cluster").await;
    ann.refuses("PUT /config", &level, 40301, "the cluster").await;
    ann.refuses("PUT /config/orders-value?force=true", &level, 40301, "the cluster").await;
    ann.refuses(
        "POST /subjects/orders-key/versions?force=true",
        json!({ "schema": "\"int\"", "id": 99 }),
        40301,
        "the cluster",
    )
    .await;

    give(vec![ann_may(All).topic("*")]).await;
    fails(secured.ann().await.read_schema_entries(0).await, ErrorCode::TopicNotAuthorized, SCHEMAS_TOPIC);
    until_recorded(
        cluster_admin,
        &["succeeded User:registry ChangeSchemas Topic:__anabranch_schemas for=User:bob", "denied User:ann"],
    )
    .await;
}
