//! Each test runs on the test harness's stack of 2 MiB.

use serde_json::{Map, Value, json};

use crate::{parse_error, payload, refusals, schema};

/// Definitions that each lead to the next, by what `link` makes of a `$ref`.
fn chain(length: usize, link: impl Fn(Value) -> Value, last: Value) -> Value {
    let refer = |index| json!({"$ref": format!("#/definitions/{index}")});
    let mut definitions: Map<_, _> =
        (0..length).map(|index| (index.to_string(), link(refer(index + 1)))).collect();
    definitions.insert(length.to_string(), last);
    json!({"$ref": "#/definitions/0", "definitions": definitions})
}

#[test]
fn a_schema_beyond_a_limit_is_refused() {
    let nested = |depth| r#"{"items":"#.repeat(depth) + "true" + &"}".repeat(depth);
    schema(nested(32));
    let patterns: Vec<_> = (0..1001).map(|index| json!({"pattern": index.to_string()})).collect();
    let cases = [
        (nested(33), "types nest more than 32 deep"),
        (nested(50_000), "the JSON nests more than 200 deep"),
        (chain(5000, |next| next, json!({})).to_string(), "follow one another"),
        (json!({"anyOf": patterns}).to_string(), "the limit of 1000 patterns"),
        (json!({"pattern": "((a{1000}){1000}){1000}"}).to_string(), "when compiled"),
    ];
    for (text, expected) in cases {
        let error = parse_error(text);
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_value_may_nest_to_the_limit() {
    let nested = |depth| r#"{"a":"#.repeat(depth) + "null" + &"}".repeat(depth);
    let list =
        schema(json!({"properties": {"a": {"oneOf": [{"type": "null"}, {"$ref": "#"}]}}, "type": "object"}));
    assert_eq!(list.decode(payload(&nested(100))).unwrap(), nested(100));
    assert!(list.check(payload(&nested(101))).unwrap_err().0.contains("nests more than 100"));

    let winding =
        schema(chain(15, |next| json!({"anyOf": [next]}), json!({"properties": {"a": {"$ref": "#"}}})));
    assert!(winding.check(payload(&nested(100))).unwrap_err().0.contains("nests more than 500"));
}

#[test]
fn checking_a_value_never_takes_exponential_time() {
    let doubling = schema(chain(15, |next| json!({"anyOf": vec![next; 8]}), json!({"type": "null"})));
    assert!(doubling.check(payload("1")).unwrap_err().0.contains("takes too long"));

    let text = format!("\"{}!\"", "a".repeat(100_000));
    assert!(
        schema(json!({"pattern": "^(a+)+$"}))
            .check(payload(&text))
            .unwrap_err()
            .0
            .contains("does not satisfy")
    );
}

#[test]
fn a_match_is_charged_by_the_size_of_its_pattern() {
    let text = format!("\"{}\"", "a".repeat(4000));
    assert_eq!(schema(json!({"pattern": "^[a-z]{1,4096}$"})).check(payload(&text)), Ok(()));
    let vast = schema(json!({"pattern": "a[ab]{30000}c"}));
    assert!(vast.check(payload(&text)).unwrap_err().0.contains("takes too long"));
}

#[test]
fn a_default_that_contains_itself_is_not_filled_in_forever() {
    let part = json!({"$ref": "#", "default": {}});
    let endless = schema(json!({"properties": {"a": part, "b": part}, "required": ["a", "b"]}));
    assert!(endless.encode("{}", &[]).is_err());
}

#[test]
fn a_long_chain_of_shared_types_is_compared_once_and_without_recursion() {
    let with =
        |last| chain(3000, |next| json!({"properties": {"a": next, "b": next}}), json!({"type": last}));
    assert_eq!(refusals(with("number"), with("integer")), "");
    assert_eq!(refusals(with("integer"), with("number")), format!("TYPE_NARROWED ${}", ".a".repeat(3000)));
}

#[test]
fn comparing_never_takes_exponential_time() {
    let with = |last| chain(15, |next| json!({"anyOf": vec![next; 8]}), json!({"type": last}));
    assert_eq!(refusals(with("number"), with("number")), "");
    assert_eq!(refusals(with("string"), with("number")), "TOO_COMPLEX $");
}

#[test]
fn a_union_of_a_hundred_events_may_grow() {
    let events = |count, id| {
        let event = |kind| json!({"type": "object", "properties": {"kind": {"const": kind}, "id": {"type": id}}, "required": ["id", "kind"]});
        json!({"oneOf": (0..count).map(event).collect::<Vec<_>>()})
    };
    assert_eq!(refusals(events(101, "number"), events(100, "integer")), "");
}
