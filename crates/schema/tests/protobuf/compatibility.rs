use anabranch_schema::Referenced;

use crate::{parse, parse_with, proto2, proto3};

fn verdict(writer: &str, reader: &str) -> String {
    let found = parse(reader).incompatibilities(&parse(writer));
    found.iter().map(|one| format!("{} {}", one.rule, one.path)).collect::<Vec<_>>().join(", ")
}

/// Each case has the writer's fields, the reader's, and the verdict.
fn assert_cases(syntax: fn(&str) -> String, cases: &[(&str, &str, &str)]) {
    let file = |fields| {
        syntax(&format!(
            "message M {{ {fields} }} message A {{}} message B {{}} enum E {{ X = 0; Y = 1; }} enum F {{ Z = 0; }}"
        ))
    };
    for &(writer, reader, expected) in cases {
        assert_eq!(verdict(&file(writer), &file(reader)), expected, "{writer} read as {reader}");
    }
}

#[test]
fn everyday_changes_pass() {
    let cases = [
        ("int32 a = 1;", "int32 a = 1; string b = 2;"),
        ("int32 a = 1; string b = 2;", "int32 a = 1; reserved 2;"),
        ("int32 a = 1;", "optional uint64 renamed = 1;"),
        ("E a = 1;", "F a = 1;"),
        ("int32 a = 1;", "E a = 1;"),
        ("string a = 1;", "bytes a = 1;"),
        ("int32 a = 1;", "repeated int32 a = 1;"),
        ("repeated string a = 1;", "string a = 1;"),
        ("repeated A a = 1;", "A a = 1;"),
        ("map<int32, A> a = 1;", "map<int64, A> renamed = 1;"),
        ("int32 a = 1;", "oneof o { int32 a = 1; A b = 2; }"),
        ("oneof o { int32 a = 1; A b = 2; }", "oneof p { int32 a = 1; A b = 2; B c = 3; }"),
        ("oneof o { int32 a = 1; A b = 2; }", "int32 a = 1; A b = 2;"),
        ("oneof o { int32 a = 1; A b = 2; }", ""),
        ("optional int32 a = 1; map<bool, A> b = 2;", ""),
        ("message N {}", "message O {} message N {}"),
    ];
    assert_cases(proto3, &cases.map(|(writer, reader)| (writer, reader, "")));
}

#[test]
fn a_refusal_names_the_rule_and_the_field() {
    let cases = [
        ("int32 a = 1;", "string a = 1;", "FIELD_SCALAR_KIND_CHANGED M.a"),
        ("int32 a = 1;", "sint32 a = 1;", "FIELD_SCALAR_KIND_CHANGED M.a"),
        ("float a = 1;", "double a = 1;", "FIELD_SCALAR_KIND_CHANGED M.a"),
        ("bytes a = 1;", "string a = 1;", "FIELD_SCALAR_KIND_CHANGED M.a"),
        ("bytes a = 1;", "A a = 1;", "FIELD_KIND_CHANGED M.a"),
        ("repeated A a = 1;", "map<bool, A> a = 1;", "FIELD_KIND_CHANGED M.a"),
        ("A a = 1;", "B a = 1;", "FIELD_NAMED_TYPE_CHANGED M.a"),
        ("map<bool, A> a = 1;", "map<bool, B> a = 1;", "FIELD_NAMED_TYPE_CHANGED M.a.value"),
        ("repeated E a = 1;", "E a = 1;", "FIELD_NUMERIC_LABEL_CHANGED M.a"),
        ("message N {}", "", "MESSAGE_REMOVED M.N"),
        ("oneof o { A a = 1; A b = 2; }", "oneof o { A a = 1; }", "ONEOF_FIELD_REMOVED M.b"),
        ("A a = 1; A b = 2;", "oneof o { A a = 1; A b = 2; }", "MULTIPLE_FIELDS_MOVED_TO_ONEOF M.o"),
        (
            "oneof o { A a = 1; } A b = 2;",
            "oneof o { A a = 1; A b = 2; }",
            "FIELD_MOVED_TO_EXISTING_ONEOF M.o",
        ),
    ];
    assert_cases(proto3, &cases);
    assert_eq!(verdict("package a;", "package b;"), "PACKAGE_CHANGED package");
}

#[test]
fn what_a_reader_requires_must_be_written() {
    let cases = [
        ("", "required A a = 1;", "REQUIRED_FIELD_ADDED M.a"),
        ("optional A a = 1;", "required A a = 1;", "REQUIRED_FIELD_ADDED M.a"),
        ("required A a = 1;", "", "REQUIRED_FIELD_REMOVED M.a"),
        ("required A a = 1;", "optional A a = 1;", ""),
        ("required E a = 1;", "required F a = 1;", "ENUM_CONST_REMOVED M.a"),
        ("required F a = 1;", "required E a = 1;", ""),
        ("optional group G = 1 {}", "message G {} optional G g = 1;", "FIELD_KIND_CHANGED M.g"),
        ("extensions 1; extend M { optional bool x = 1; }", "optional A a = 1;", "FIELD_KIND_CHANGED M.a"),
    ];
    assert_cases(proto2, &cases);
}

#[test]
fn references_and_recursion_are_followed() {
    let with_email = |kind| {
        let customer = proto3(&format!("message Customer {{ Customer friend = 1; {kind} email = 2; }}"));
        let order = proto3("import 'customer.proto'; message Order { Customer customer = 1; }");
        parse_with(&order, &[Referenced { name: "customer.proto", text: &customer }])
    };
    assert_eq!(with_email("string").incompatibilities(&with_email("string")), []);
    let found = with_email("int32").incompatibilities(&with_email("string"));
    assert_eq!(found.len(), 1);
    assert_eq!(found[0].path, "Order.customer.email");
    assert_eq!(found[0].description, "Field 2 is int32 for the reader, and string for the writer.");
}
