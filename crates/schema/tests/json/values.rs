use serde_json::{Value, json};

use crate::{payload, schema};

fn order() -> Value {
    json!({
        "title": "Order",
        "type": "object",
        "properties": {
            "currency": {"enum": ["EUR", "USD"], "default": "EUR"},
            "lines": {"type": "array", "items": {"oneOf": [{"type": "null"}, {"$ref": "#/definitions/line"}]}},
            "note": {"type": "string", "default": "", "maxLength": 2}
        },
        "required": ["currency"],
        "additionalProperties": false,
        "definitions": {"line": {"type": "object", "properties": {"a": {}, "b": {"minimum": 1}}, "required": ["b"]}}
    })
}

#[test]
fn a_value_is_shown_on_one_line_in_the_schemas_order_with_its_numbers_untouched() {
    let sent = "{\"lines\": [{\"z\": 1.0, \"b\": 12345678901234567890123, \"a\": \"\\n\"}],\n \"currency\": \"USD\"}";
    let shown = r#"{"currency":"USD","lines":[{"a":"\n","b":12345678901234567890123,"z":1.0}]}"#;
    assert_eq!(schema(order()).decode(payload(sent)).unwrap(), shown);
    assert_eq!(schema(order()).encode(shown, &[]).unwrap(), shown.as_bytes());
}

#[test]
fn only_a_required_property_is_filled_in() {
    assert_eq!(schema(order()).encode("{}", &[]).unwrap(), br#"{"currency":"EUR"}"#);
}

#[test]
fn a_value_that_does_not_fit_is_refused_by_its_path() {
    let cases = [
        (r#"{"currency":"GBP"}"#, r#"Order.currency: "GBP" does not satisfy `enum: ["EUR", "USD"]`"#),
        (r#"{"currency":"EUR","colour":1}"#, "Order.colour: the schema has no such field"),
        (r#"{"currency":"EUR","note":1}"#, "Order.note: expected string, and found 1"),
        (r#"{"currency":"EUR","lines":[null,{}]}"#, "Order.lines[1].b: the field is required"),
        (r#"{"currency":"EUR","lines":[{"b":0}]}"#, "Order.lines[0].b: 0 does not satisfy `minimum: 1`"),
        (
            r#"{"currency":"EUR","lines":[1]}"#,
            "Order.lines[0]: 1 does not match exactly one branch of `oneOf`",
        ),
        (r#"{"currency":"EUR"} 1"#, "it is not JSON: expected the end at line 1, column 20"),
        (r#"{"note":1,"note":""}"#, "the key `note` is repeated at line 1, column 17"),
    ];
    let schema = schema(order());
    for (json, expected) in cases {
        assert_eq!(schema.check(payload(json)).unwrap_err().0, expected);
        assert_eq!(schema.decode(payload(json)).unwrap_err().0, expected);
        assert_eq!(schema.encode(json, &[]).unwrap_err().0, expected);
    }
}

#[test]
fn numbers_and_patterns_are_exact() {
    let cases = [
        (r#"{"multipleOf":0.01}"#, "19.99", "19.999"),
        (r#"{"multipleOf":3}"#, "3e999999999999", "1e999999999999"),
        (r#"{"maximum":1e30}"#, "1000000000000000000000000000000", "1000000000000000000000000000001"),
        (r#"{"exclusiveMinimum":0}"#, "1e-400", "-0.0"),
        (r#"{"minimum":-1.5}"#, "-1.49", "-1e99999999999999999999999"),
        (r#"{"type":"integer"}"#, "1.20e1", "120e-2"),
        (
            r#"{"const":{"a":[1],"b":9007199254740993}}"#,
            r#"{"b":9007199254740993,"a":[1.0]}"#,
            r#"{"a":[1],"b":9007199254740992}"#,
        ),
        (r#"{"maxLength":1}"#, r#""\ud83d\ude00""#, r#""ab""#),
        (r#"{"pattern":"^\\d+$"}"#, r#""12""#, r#""١٢""#),
        (r#"{"pattern":"^(?=.*[0-9)])(?!a|b).{2,}$"}"#, r#""c1""#, r#""b1""#),
    ];
    for (text, good, bad) in cases {
        assert_eq!(schema(text).check(payload(good)), Ok(()), "{text}");
        assert!(schema(text).check(payload(bad)).is_err(), "{text}");
    }
}

#[test]
fn a_pattern_that_needs_backtracking_passes_no_string_even_when_negated() {
    let schema = schema(json!({"not": {"type": "string", "pattern": "(a)\\1"}}));
    assert!(schema.check(payload("1")).is_ok());
    assert!(schema.check(payload(r#""b""#)).unwrap_err().0.contains("needs backtracking"));
}
