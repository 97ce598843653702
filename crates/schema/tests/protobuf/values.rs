use anabranch_schema::limits::MAX_VALUE_DEPTH;
use anabranch_schema::{Payload, Schema};

use crate::{delimited, first, parse, proto2, proto3};

fn sample() -> Schema {
    parse(&proto3(
        "message M { int32 small_one = 1; string text = 2; repeated fixed32 list = 3; M next = 4;
         map<bool, E> flags = 5; oneof o { sint64 big = 6; bytes raw = 7; } } enum E { A = 0; B = 1; }",
    ))
}

fn well_known(kind: &str) -> Schema {
    let files = ["any", "duration", "field_mask", "struct", "timestamp", "wrappers"];
    let imports = files.map(|file| format!("import 'google/protobuf/{file}.proto';")).concat();
    parse(&proto3(&format!(
        "{imports} message M {{ google.protobuf.{kind} a = 1; }} message N {{ bool n = 1; }}"
    )))
}

#[test]
fn json_has_the_schemas_names_and_shows_defaults() {
    let schema = sample();
    assert_eq!(schema.decode(first(&[])).unwrap(), r#"{"small_one":0,"text":"","list":[],"flags":{}}"#);
    let bytes =
        schema.encode(r#"{"smallOne":-1,"list":[1e1,"2"],"flags":{"true":1},"big":-3,"next":null}"#, &[0]);
    assert_eq!(
        schema.decode(first(&bytes.unwrap())).unwrap(),
        r#"{"small_one":-1,"text":"","list":[10,2],"flags":{"true":"B"},"big":"-3"}"#
    );
}

#[test]
fn later_fields_win_and_unknown_ones_pass() {
    let bytes = [8, 1, 8, 2, 48, 1, 58, 1, 255, 120, 5, 123, 8, 1, 124, 42, 2, 16, 1, 42, 0];
    assert_eq!(
        sample().decode(first(&bytes)).unwrap(),
        r#"{"small_one":2,"text":"","list":[],"flags":{"false":"A"},"raw":"/w=="}"#
    );
}

#[test]
fn indexes_that_name_two_messages_take_the_one_that_the_payload_fits() {
    let schema = parse(&proto3(
        "message M { map<string, int32> m = 1; message A { string a = 1; } message B { int32 b = 1; } }",
    ));
    let decode =
        |bytes| schema.decode(Payload { message: &[0, 1], bytes }).map_err(|error| error.to_string());
    assert_eq!(decode(&[10, 1, b'x']).unwrap(), r#"{"a":"x"}"#);
    assert_eq!(decode(&[8, 7]).unwrap(), r#"{"b":7}"#);
    assert!(decode(&[13, 0, 0, 0, 0]).unwrap_err().contains("A.a: the wire type 5"));
}

#[test]
fn bad_bytes_are_refused_with_their_field() {
    let cases: [(&[u8], &str); 7] = [
        (&[10, 0], "M.small_one: the wire type 2 does not fit int32"),
        (&[34, 3, 18, 1, 255], "M.next.text: the string is not UTF-8"),
        (&[18, 5, 97], "M.text: the bytes end in the middle of a field"),
        (&[26, 3, 0, 0, 0], "M.list: the bytes end in the middle of a field"),
        (&[8, 255, 255, 255, 255, 255, 255, 255, 255, 255, 2], "M.small_one: a varint has more than 64 bits"),
        (&[0, 0], "M: a field has the number 0"),
        (&[124], "M: a group ends that has not started"),
    ];
    let schema = sample();
    for (bytes, expected) in cases {
        assert_eq!(schema.check(first(bytes)).unwrap_err().0, expected);
        assert_eq!(schema.decode(first(bytes)).unwrap_err().0, expected);
    }
}

#[test]
fn bad_json_is_refused_with_its_field() {
    let cases = [
        (r#"{"next":{"colour":1}}"#, r#"M.next: there is no field "colour""#),
        (r#"{"small_one":2147483648}"#, "M.small_one: expected a value of int32, and found 2147483648"),
        (r#"{"small_one":1,"smallOne":1}"#, "M.small_one: it is given under both of its names"),
        (r#"{"big":1,"raw":""}"#, "M: big and raw are both set, and are in the oneof o"),
        (r#"{"flags":{"true":"C"}}"#, r#"M.flags: expected a value of E, and found "C""#),
        ("[]", "M: expected an object, and found an array"),
    ];
    let schema = sample();
    for (json, expected) in cases {
        assert_eq!(schema.encode(json, &[0]).unwrap_err().0, expected);
    }
}

#[test]
fn proto2_has_required_fields_groups_and_extensions() {
    let schema = parse(&proto2(
        "message M { optional group G = 1 { required int32 a = 2; } extensions 3; } extend M { optional bool x = 3; }",
    ));
    let json = r#"{"g":{"a":0},"[x]":true}"#;
    assert_eq!(schema.encode(json, &[0]).unwrap(), [11, 16, 0, 12, 24, 1]);
    assert_eq!(schema.decode(first(&[11, 16, 0, 12, 24, 1])).unwrap(), json);
    assert_eq!(schema.check(first(&[11, 12])).unwrap_err().0, "M.g.a: the required field is missing");
    assert_eq!(schema.encode(r#"{"g":{}}"#, &[0]).unwrap_err().0, "M.g.a: the required field is missing");
}

#[test]
fn well_known_types_have_their_own_forms_and_fall_back_to_objects() {
    let cases = [
        ("Timestamp", r#""2020-01-02T03:04:05.006Z""#),
        ("Timestamp", r#""1970-01-01T00:00:00Z""#),
        ("Timestamp", r#"{"seconds":"9223372036854775807","nanos":0}"#),
        ("Timestamp", r#"{"seconds":"1","nanos":-1}"#),
        ("Duration", r#""-1.500s""#),
        ("FieldMask", r#""a.bC,d""#),
        ("Int64Value", r#""0""#),
        ("DoubleValue", r#""NaN""#),
        ("Struct", r#"{"a":[1.5,null,"x",{"b":true}]}"#),
        ("Value", "null"),
        ("Any", r#"{"@type":"type.googleapis.com/N","n":true}"#),
        ("Any", r#"{"@type":"x/google.protobuf.Duration","value":"1s"}"#),
        ("Any", r#"{"type_url":"x/Unknown","value":"CAE="}"#),
    ];
    for (kind, value) in cases {
        let schema = well_known(kind);
        let json = format!(r#"{{"a":{value}}}"#);
        assert_eq!(schema.decode(first(&schema.encode(&json, &[0]).unwrap())).unwrap(), json);
    }
}

#[test]
fn values_nest_only_to_the_limit() {
    let schema = sample();
    let nested = |depth| (1..depth).fold(Vec::new(), |inner, _| delimited(4, &inner));
    let json = schema.decode(first(&nested(MAX_VALUE_DEPTH))).unwrap();
    assert_eq!(schema.encode(&json, &[0]).unwrap(), nested(MAX_VALUE_DEPTH));
    assert!(schema.encode(&format!(r#"{{"next":{json}}}"#), &[0]).unwrap_err().0.contains("nests deeper"));
    for bytes in [nested(MAX_VALUE_DEPTH + 1), vec![123; 100_000]] {
        assert!(schema.check(first(&bytes)).unwrap_err().0.contains("nests deeper"));
    }

    let url = delimited(1, b"x/google.protobuf.Any");
    let any = (0..1_000).fold(Vec::new(), |inner, _| [url.clone(), delimited(2, &inner)].concat());
    well_known("Any").decode(first(&delimited(1, &any))).unwrap();
}

#[test]
fn defaults_cannot_swell_json_past_the_limit() {
    let schema = parse(&proto3(&format!("message M {{ repeated M m = 1; bool {} = 2; }}", "a".repeat(500))));
    let error = schema.decode(first(&[10, 0].repeat(35_000))).unwrap_err();
    assert!(error.0.contains("more than the limit"), "{error}");
}

#[test]
fn times_out_of_range_are_refused() {
    let cases = [
        ("Duration", "99999999999999999999999s"),
        ("Duration", "-9223372036854775808.999999999s"),
        ("Duration", "1.és"),
        ("Timestamp", "0000-01-01T00:00:00+23:59"),
        ("Timestamp", "2020-13-01T00:00:00Z"),
        ("Timestamp", "2020-01-0éT00:00:00Z"),
        ("Timestamp", "+9223372036854775807-01-01T00:00:00Z"),
    ];
    for (kind, text) in cases {
        assert!(well_known(kind).encode(&format!(r#"{{"a":"{text}"}}"#), &[0]).is_err(), "{text}");
    }
}

#[test]
fn json_is_encoded_as_it_was_written_or_is_refused() {
    let text =
        "syntax = \"proto2\"; message M { required E e = 1; optional double d = 2; enum E { A = 0; } }";
    let schema = anabranch_schema::Schema::parse(anabranch_schema::Format::Protobuf, text, &[]).unwrap();
    let encoded = schema.encode(r#"{"e":"A","d":423.20917087271323}"#, &[0]).unwrap();
    assert!(encoded.ends_with(&423.209_170_872_713_23_f64.to_le_bytes()));
    assert!(schema.encode(r#"{"e":"A","d":1,"d":2}"#, &[0]).unwrap_err().0.contains("`d` is repeated"));
    assert!(schema.encode(r#"{"e":99}"#, &[0]).unwrap_err().0.contains("no value 99"));
}
