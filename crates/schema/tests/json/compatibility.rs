use serde_json::{Value, json};

use crate::{DRAFT_4, DRAFT_2020, refusals};

/// Each case is a schema, a wider one, and why the first cannot read the second.
fn assert_widens(cases: &[(Value, Value, &str)]) {
    for (narrow, wide, expected) in cases {
        assert_eq!(refusals(wide, narrow), "", "{wide} reads {narrow}");
        assert_eq!(refusals(narrow, wide), *expected, "{narrow} reads {wide}");
    }
}

fn closed(properties: Value) -> Value {
    json!({"type": "object", "properties": properties, "additionalProperties": false})
}

fn of(name: &str) -> Value {
    json!({"type": name})
}

#[test]
fn a_scalar_may_widen() {
    assert_widens(&[
        (of("integer"), of("number"), "TYPE_NARROWED $"),
        (of("string"), json!({"type": ["null", "string"]}), "TYPE_NARROWED $"),
        (json!({"const": "a"}), json!({"enum": ["b", "a"]}), "ENUM_ARRAY_NARROWED $"),
        (json!({"enum": ["a"]}), json!({"type": "string", "maxLength": 1}), "ENUM_ARRAY_ADDED $"),
        (json!({"maxLength": 1}), json!({"maxLength": 2}), "MAX_LENGTH_DECREASED $"),
        (json!({"minLength": 1}), json!({}), "MIN_LENGTH_ADDED $"),
        (json!({"pattern": "(a)\\1"}), json!(true), "PATTERN_ADDED $"),
        (json!({"minimum": 2}), json!({"minimum": 1.5}), "MINIMUM_INCREASED $"),
        (json!({"exclusiveMaximum": 2}), json!({"maximum": 2}), "EXCLUSIVE_MAXIMUM_ADDED $"),
        (json!({"multipleOf": 0.3}), json!({"multipleOf": 0.1}), "MULTIPLE_OF_EXPANDED $"),
    ]);
    assert_eq!(refusals(of("string"), of("integer")), "TYPE_CHANGED $");
    assert_eq!(refusals(json!({"pattern": "a"}), json!({"pattern": "b"})), "PATTERN_CHANGED $");
}

#[test]
fn an_object_evolves_by_its_content_model() {
    let strings = |properties| json!({"properties": properties, "additionalProperties": of("string")});
    let patterns = |patterns| json!({"patternProperties": patterns, "additionalProperties": false});
    let sealed = |properties| json!({"$schema": DRAFT_2020, "allOf": [{"properties": properties}], "unevaluatedProperties": false});
    assert_widens(&[
        (
            closed(json!({})),
            closed(json!({"a": of("string")})),
            "PROPERTY_REMOVED_FROM_CLOSED_CONTENT_MODEL $.a",
        ),
        (
            sealed(json!({})),
            sealed(json!({"a": of("string")})),
            "PROPERTY_REMOVED_FROM_CLOSED_CONTENT_MODEL $.a",
        ),
        (json!({"properties": {"a": of("string")}}), json!({}), "PROPERTY_ADDED_TO_OPEN_CONTENT_MODEL $.a"),
        (
            strings(json!({"a": {"const": "a"}})),
            strings(json!({})),
            "PROPERTY_ADDED_NOT_COVERED_BY_PARTIALLY_OPEN_CONTENT_MODEL $.a",
        ),
        (
            strings(json!({})),
            strings(json!({"a": {}})),
            "PROPERTY_REMOVED_NOT_COVERED_BY_PARTIALLY_OPEN_CONTENT_MODEL $.a",
        ),
        (closed(json!({})), of("object"), "ADDITIONAL_PROPERTIES_REMOVED $.*"),
        (strings(json!({})), json!({}), "ADDITIONAL_PROPERTIES_NARROWED $.*"),
        (
            patterns(json!({"^a_": of("string")})),
            patterns(json!({"^a_": of("string"), "^b_": of("integer")})),
            "ADDITIONAL_PROPERTIES_REMOVED $.*",
        ),
        (
            json!({"title": "Order", "required": ["a", "b"]}),
            json!({"required": ["b"]}),
            "REQUIRED_ATTRIBUTE_ADDED Order.a",
        ),
        (
            json!({"dependencies": {"a": ["b", "c"]}}),
            json!({"dependencies": {"a": ["c"]}}),
            "DEPENDENCY_ARRAY_EXTENDED $",
        ),
        (
            json!({"propertyNames": {"maxLength": 1}}),
            json!({"propertyNames": {"maxLength": 2}}),
            "PROPERTY_NAMES_NARROWED $",
        ),
    ]);
}

#[test]
fn a_default_does_not_excuse_a_new_required_property() {
    let reader = json!({"properties": {"a": {"default": 1}}, "required": ["a"]});
    assert_eq!(refusals(reader, json!({})), "REQUIRED_ATTRIBUTE_ADDED $.a");
}

#[test]
fn an_array_evolves_by_its_content_model() {
    let tuple = |items| json!({"items": items, "additionalItems": false});
    assert_widens(&[
        (json!({"items": of("integer")}), json!({"items": of("number")}), "TYPE_NARROWED $[]"),
        (tuple(json!([{}])), tuple(json!([{}, of("string")])), "ITEM_REMOVED_FROM_CLOSED_CONTENT_MODEL $[1]"),
        (
            json!({"items": [{}, of("string")]}),
            json!({"items": [{}]}),
            "ITEM_ADDED_TO_OPEN_CONTENT_MODEL $[1]",
        ),
        (tuple(json!([{}])), json!({"items": [{}]}), "ADDITIONAL_ITEMS_REMOVED $[]"),
        (
            json!({"uniqueItems": true, "maxItems": 2}),
            json!({"maxItems": 3}),
            "MAX_ITEMS_DECREASED $, UNIQUE_ITEMS_ADDED $",
        ),
        (json!({"contains": of("integer")}), json!({"contains": of("number")}), "CONTAINS_CHANGED $"),
    ]);
}

#[test]
fn combinations_are_compared_branch_by_branch() {
    let optional = |inner| json!({"oneOf": [of("null"), inner]});
    let event =
        |kind| json!({"type": "object", "properties": {"kind": {"const": kind}}, "required": ["kind"]});
    let conditional =
        |then| json!({"if": {"required": ["a"]}, "then": {"required": then}, "else": of("object")});
    assert_widens(&[
        (of("string"), optional(of("string")), "TYPE_CHANGED $"),
        (
            json!({"anyOf": [of("null"), of("string")]}),
            json!({"type": ["null", "string", "array"]}),
            "SUM_TYPE_NARROWED $",
        ),
        (
            optional(closed(json!({"a": of("integer")}))),
            optional(closed(json!({"a": of("number")}))),
            "TYPE_NARROWED $.a",
        ),
        (
            json!({"oneOf": [event("a"), event("b")]}),
            json!({"oneOf": [event("c"), event("b"), event("a")]}),
            "SUM_TYPE_NARROWED $",
        ),
        (
            json!({"allOf": [{"minimum": 1}, {"maximum": 2}]}),
            json!({"allOf": [{"maximum": 2}]}),
            "MINIMUM_ADDED $",
        ),
        (json!({"not": of("number")}), json!({"not": of("integer")}), "NOT_TYPE_EXTENDED $"),
        (conditional(json!(["b", "c"])), conditional(json!(["b"])), "REQUIRED_ATTRIBUTE_ADDED $.c"),
    ]);
}

#[test]
fn a_new_branch_of_one_of_must_not_match_the_writers_values() {
    let having = |name| json!({"type": "object", "required": [name]});
    let writer = json!({"oneOf": [having("a"), having("b")]});
    assert_eq!(refusals(json!({"oneOf": [having("b"), of("null"), having("a")]}), &writer), "");
    assert_eq!(
        refusals(json!({"oneOf": [having("a"), having("b"), having("c")]}), &writer),
        "ONE_OF_BRANCHES_OVERLAP $"
    );
}

#[test]
fn a_recursive_schema_may_widen() {
    let tree = |name| closed(json!({"children": {"items": {"$ref": "#"}}, "value": of(name)}));
    assert_widens(&[(tree("integer"), tree("number"), "TYPE_NARROWED $.value")]);
}

#[test]
fn another_way_to_say_the_same_is_compatible() {
    let undecidable =
        json!({"anyOf": [{"properties": {"a": {"pattern": "(a)\\1"}}}], "unevaluatedProperties": false});
    assert_widens(&[
        (
            of("string"),
            json!({"type": "string", "title": "A", "format": "email", "default": "", "x-tag": 1}),
            "",
        ),
        (of("string"), json!({"$ref": "#/definitions/a", "definitions": {"a": of("string")}}), ""),
        (of("boolean"), json!({"enum": [true, false]}), ""),
        (json!({"type": ["null", "string"]}), json!({"oneOf": [of("string"), of("null")]}), ""),
        (json!({"type": "integer", "minimum": 1}), json!({"type": "integer", "exclusiveMinimum": 0}), ""),
        (
            json!({"$schema": DRAFT_4, "minimum": 0, "exclusiveMinimum": true}),
            json!({"exclusiveMinimum": 0}),
            "",
        ),
        (json!({"$schema": DRAFT_2020, "prefixItems": [{}], "items": false}), json!({"maxItems": 1}), ""),
        (
            json!({"$schema": DRAFT_2020, "items": undecidable, "minItems": 0}),
            json!({"$schema": DRAFT_2020, "items": {"$ref": "#/$defs/a"}, "$defs": {"a": undecidable}}),
            "",
        ),
    ]);
}
