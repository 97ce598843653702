//! The REST API, route by route.

use serde_json::{Value, json};

use super::{Registry, optional_field, record_of};
use crate::support::*;

const REGISTER: &str = "POST /subjects/orders-value/versions";

#[tokio::test]
async fn a_subject_is_registered_found_checked_and_deleted() {
    let cluster = cluster().start().await;
    let registry = Registry::start(&cluster).await;
    let api = &registry.api;
    assert_eq!(api.get("/subjects").await, json!([]));
    assert_eq!(api.get("/config").await, json!({ "compatibilityLevel": "BACKWARD" }));
    let first = api.ok(REGISTER, record_of("")).await;
    assert_eq!((&first["id"], &first["version"]), (&json!(1), &json!(1)));
    assert_eq!(api.ok(REGISTER, record_of(&optional_field("a"))).await["id"], 2);

    let required = record_of(r#"{"name": "b", "type": "int"}"#);
    api.refuses(REGISTER, &required, 409, "READER_FIELD_MISSING_DEFAULT_VALUE at Order.b").await;
    let check = "POST /compatibility/subjects/orders-value/versions";
    assert_eq!(api.ok(&format!("{check}/latest"), &required).await, json!({ "is_compatible": false }));
    let verbose = api.ok(&format!("{check}?verbose=True"), &required).await;
    assert!(verbose["messages"][0].as_str().unwrap().contains("Order.b"), "{verbose}");
    api.refuses(&format!("{check}/3"), &required, 40402, "Version 3").await;

    let found = api.ok("POST /subjects/orders-value", record_of("\n\t")).await;
    assert_eq!(found, api.get("/subjects/orders-value/versions/1").await);
    assert_eq!(found["schema"], r#"{"type":"record","name":"Order","fields":[]}"#);
    api.refuses("POST /subjects/orders-value", &required, 40403, "not found").await;
    api.refuses("POST /subjects/other", &required, 40401, "'other'").await;
    let guid = first["guid"].as_str().unwrap();
    assert_eq!(api.get(&format!("/schemas/guids/{guid}")).await["schema"], found["schema"]);
    assert_eq!(api.get("/schemas/ids/1/schema").await["name"], "Order");
    assert_eq!(
        api.get("/schemas/ids/2/versions").await,
        json!([{ "subject": "orders-value", "version": 2 }])
    );
    assert_eq!(api.get("//schemas/?latestOnly=true").await[0]["version"], 2);
    assert_eq!(api.get("/subjects/orders-value/versions?offset=1&limit=5").await, json!([2]));

    api.refuses("GET /config/orders-value", "", 40408, "").await;
    api.ok("PUT /config/orders-value", json!({ "compatibility": "none" })).await;
    assert_eq!(api.ok(REGISTER, &required).await["version"], 3);
    api.refuses("DELETE /subjects/orders-value/versions/3?permanent=true", "", 40407, "").await;
    assert_eq!(api.ok("DELETE /subjects/orders-value/versions/latest", "").await, 3);
    api.refuses("DELETE /subjects/orders-value/versions/3", "", 40406, "").await;
    assert_eq!(api.ok("DELETE /subjects/orders-value", "").await, json!([1, 2]));
    api.refuses("GET /subjects/orders-value/versions/1", "", 40401, "").await;
    assert_eq!(api.get("/subjects?deleted=true").await, json!(["orders-value"]));
    assert_eq!(api.get("/schemas/ids/1").await["schema"], found["schema"]);
    assert_eq!(api.ok("DELETE /subjects/orders-value?permanent=true", "").await, json!([1, 2, 3]));
    api.refuses("GET /schemas/ids/1", "", 40403, "").await;
    assert_eq!(api.get("/config/orders-value?defaultToGlobal=true").await["compatibilityLevel"], "BACKWARD");
}

#[tokio::test]
async fn protobuf_as_text_and_as_a_descriptor_is_one_schema() {
    let cluster = cluster().start().await;
    let registry = Registry::start(&cluster).await;
    let api = &registry.api;
    let customer = json!({ "schemaType": "PROTOBUF", "schema": "syntax = \"proto3\"; message Customer { string name = 1; }" });
    api.ok("POST /subjects/shop%2Fcustomer.proto/versions", customer).await;
    let order = |text: &Value| {
        let references =
            json!([{ "name": "shop/customer.proto", "subject": "shop/customer.proto", "version": 1 }]);
        json!({ "schemaType": "PROTOBUF", "schema": text, "references": references })
    };
    let text = json!(
        "syntax = \"proto3\"; import \"shop/customer.proto\"; import \"google/type/money.proto\";
         message Order { Customer by = 1; google.type.Money total = 2; }"
    );
    assert_eq!(api.ok(REGISTER, order(&text)).await["id"], 2);
    let descriptor = &api.get("/schemas/ids/2?format=serialized").await["schema"];
    assert!(!descriptor.as_str().unwrap().contains(' '));
    assert_eq!(api.ok("POST /subjects/other-value/versions", order(descriptor)).await["id"], 2);
    assert_eq!(api.get("/subjects/shop%2Fcustomer.proto/versions/1/referencedby").await, json!([2]));
    api.refuses("DELETE /subjects/shop%2Fcustomer.proto", "", 42206, "Schema 2").await;
}

#[tokio::test]
async fn every_refusal_has_a_code_and_names_its_cause() {
    let cluster = cluster().start().await;
    let registry = Registry::start(&cluster).await;
    let api = &registry.api;
    let with = |name: &str, value: Value| {
        let mut request = record_of("");
        request[name] = value;
        request
    };
    let remote = json!({ "schemaType": "JSON", "schema": r#"{"$ref": "http://127.0.0.1:1/a.json"}"# });
    let cases = [
        ("GET /associations/resources/-/orders", json!(null), 404, "Not Found"),
        ("PATCH /config", json!(null), 405, "Not Allowed"),
        (REGISTER, json!([1]), 400, "JSON"),
        (REGISTER, json!({}), 42201, "no `schema`"),
        (REGISTER, json!({ "schema": "{" }), 42201, "Invalid AVRO schema"),
        (REGISTER, remote, 42201, "a.json"),
        (REGISTER, with("schemaType", json!("XML")), 42201, "PROTOBUF"),
        (REGISTER, with("schema", json!(" ".repeat(1_000_001))), 42209, "1000000"),
        (
            REGISTER,
            with("ruleSet", json!({ "domainRules": [{ "name": "encrypt" }] })),
            42205,
            "not supported",
        ),
        (REGISTER, with("id", json!(7)), 42205, "import mode"),
        ("POST /subjects/:.eu:orders-value/versions", record_of(""), 42208, "context"),
        ("GET /subjects/orders-value/versions/0", json!(null), 42202, "latest"),
        ("GET /schemas/ids/x", json!(null), 40403, "not found"),
        ("PUT /config", json!({ "compatibility": "SOME" }), 42203, "FULL_TRANSITIVE"),
        ("PUT /config", json!({ "alias": "other" }), 42205, "alias"),
        ("PUT /mode", json!({ "mode": "OFF" }), 42204, "READONLY"),
    ];
    for (request, body, code, cause) in cases {
        api.refuses(request, body, code, cause).await;
    }
    api.with_header("host", "attacker.example").refuses("GET /subjects", "", 421, "--allowed-host").await;
    api.with_header("origin", "https://attacker.example")
        .refuses(REGISTER, record_of(""), 403, "Another site")
        .await;
    assert_eq!(api.get("/subjects").await, json!([]));
    assert_eq!(
        api.ok(REGISTER, format!("\u{feff}{}", with("metadata", json!({ "tags": {} })))).await["id"],
        1
    );
}
