use anabranch_schema::{Format, Referenced, Schema};
use serde_json::json;

use crate::{DRAFT_2020, parse_error, payload, schema};

#[test]
fn the_stored_text_is_pinned() {
    let sent = r#"{
      "type": ["object", "null"], "title": "Caf\u00e9",
      "properties": {
        "z": {"maximum": 123456789012345678901234567890, "default": 1.50},
        "required": {"enum": ["b", "a"], "x-order": [2, 1]}
      },
      "required": ["z", "required"]
    }"#;
    let stored = concat!(
        r#"{"type":["object","null"],"title":"Café","properties":{"#,
        r#""z":{"maximum":123456789012345678901234567890,"default":1.50},"#,
        r#""required":{"enum":["b","a"],"x-order":[2,1]}},"required":["z","required"]}"#,
    );
    let normalized = concat!(
        r#"{"properties":{"required":{"enum":["a","b"],"x-order":[2,1]},"#,
        r#""z":{"default":1.50,"maximum":123456789012345678901234567890}},"#,
        r#""required":["required","z"],"title":"Café","type":["null","object"]}"#,
    );
    assert_eq!(schema(sent).text(), stored);
    assert_eq!(schema(stored).text(), stored);
    assert_eq!(schema(format!("\u{feff}{}", sent.replace('\n', "\r\n"))).text(), stored);
    assert_eq!(schema(sent).normalized(), normalized);
}

#[test]
fn a_ref_finds_a_reference_by_its_name_or_its_id() {
    let references = [
        Referenced { name: "types/id.json", text: r#"{"definitions":{"id":{"type":"integer"}}}"# },
        Referenced {
            name: "types/key.json",
            text: r#"{"$id":"urn:example:key","allOf":[{"$ref":"types/id.json#/definitions/id"}]}"#,
        },
        Referenced { name: "types/near.json", text: r#"{"$ref":"id.json#/definitions/id"}"# },
        Referenced { name: "my key", text: r#"{"type":"integer"}"# },
    ];
    for url in ["types/key.json", "./types/key.json#", "urn:example:key", "types/near.json", "my key"] {
        for id in ["https://example.com/schemas/order.json", "order"] {
            let text = json!({"$id": id, "items": {"$ref": url}}).to_string();
            let schema = Schema::parse(Format::Json, &text, &references).unwrap();
            assert!(schema.check(payload("[1]")).is_ok(), "{text}");
            assert!(schema.check(payload("[true]")).is_err(), "{text}");
        }
    }
}

#[test]
fn a_ref_finds_any_part_of_its_own_schema() {
    let cases = [
        json!({"$ref": "#/definitions/a~1b%20c", "definitions": {"a/b c": {"type": "integer"}}}),
        json!({"$ref": "#/components/0", "components": [{"type": "integer"}]}),
        json!({"$ref": "#id", "definitions": {"a": {"$id": "#id", "type": "integer"}}}),
        json!({"$schema": DRAFT_2020, "$dynamicRef": "#id", "$defs": {"a": {"$dynamicAnchor": "id", "type": "integer"}}}),
        json!({"$ref": "inner", "definitions": {"a": {"$id": "inner", "type": "integer"}}}),
    ];
    for text in cases {
        assert!(schema(&text).check(payload("1")).is_ok(), "{text}");
        assert!(schema(&text).check(payload("true")).is_err(), "{text}");
    }
}

#[test]
fn a_change_within_a_reference_is_compared() {
    let with = |text| {
        let references = [Referenced { name: "id", text }];
        Schema::parse(Format::Json, r#"{"properties":{"a":{"$ref":"id"}}}"#, &references).unwrap()
    };
    let found = with(r#"{"type":"integer"}"#).incompatibilities(&with(r#"{"type":"number"}"#));
    assert_eq!(found[0].path, "$.a");
    assert_eq!(found[0].description, "The reader takes integer, and the writer allows number.");
}

#[test]
fn an_invalid_schema_is_refused_with_the_place_and_the_reason() {
    let cases = [
        (json!(1), "#: a schema is an object or a boolean"),
        (json!({"properties": {"a": {"type": "text"}}}), "#/properties/a: `type` must be"),
        (json!({"anyOf": [{"required": true}]}), "#/anyOf/0: `required` must be an array"),
        (
            json!({"items": {"$ref": "money.json"}}),
            "#/items: the $ref `money.json` is neither in the schema nor",
        ),
        (json!({"$ref": "#/definitions/a"}), "the $ref `#/definitions/a` is neither"),
        (json!({"not": {"$ref": "#"}}), "leads back to itself"),
        (json!({"minLength": -1}), "`minLength` must be"),
        (json!({"multipleOf": 0}), "`multipleOf` must be"),
        (json!({"exclusiveMinimum": true}), "a number since draft 6"),
        (json!({"pattern": "(a"}), "the pattern `(a` is not a regular expression"),
        (json!({"$schema": DRAFT_2020, "items": [true]}), "#/items: a schema is an object or a boolean"),
    ];
    for (text, expected) in cases {
        let error = parse_error(text);
        assert!(error.contains(expected), "{error}");
    }
}
