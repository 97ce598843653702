use crate::{avro, payload, record};

const PRICE: &str = r#"{"type":"bytes","logicalType":"decimal","precision":30,"scale":2}"#;
const TWO_RECORDS: &str = r#"[{"type":"record","name":"x.A","fields":[{"name":"a","type":"int"}]},
    {"type":"record","name":"x.B","fields":[{"name":"b","type":"int"}]}]"#;

#[test]
fn json_is_encoded_and_shown_again_without_loss() {
    let fixed_price =
        r#"{"type":"fixed","name":"F","size":4,"logicalType":"decimal","precision":9,"scale":3}"#;
    let optional_map = r#"["null",{"type":"map","values":"int"}]"#;
    let defaults = record(&format!(
        r#"{{"name":"z","type":"int"}},{{"name":"a","type":["string","null"],"default":null}},
           {{"name":"p","type":{PRICE},"default":"\u00ff"}}"#
    ));
    let cases = [
        (r#""long""#, "-9223372036854775808", "-9223372036854775808"),
        (r#""long""#, "9007199254740993.0", "9007199254740993"),
        (r#""float""#, "0.1", "0.1"),
        (r#""double""#, "1e300", "1e300"),
        (r#""double""#, "-0", "-0.0"),
        (r#""float""#, r#""-Infinity""#, r#""-Infinity""#),
        (r#""bytes""#, r#""a\u0000\u009b\u00ff""#, r#""a\u0000\u009bÿ""#),
        (PRICE, "1234567890123456789012345678.9", r#""1234567890123456789012345678.90""#),
        (fixed_price, r#""-0.05""#, r#""-0.050""#),
        (r#"["null","string"]"#, r#"{"string":"a"}"#, r#""a""#),
        (r#"["int","long"]"#, "1", r#"{"int":1}"#),
        (r#"["int","long"]"#, "3000000000", r#"{"long":3000000000}"#),
        (r#"["null","double","long"]"#, "9007199254740993", r#"{"long":9007199254740993}"#),
        (r#"["null","float","double"]"#, "0.1234567890123", r#"{"double":0.1234567890123}"#),
        (r#"["bytes","string"]"#, r#""é""#, r#"{"string":"é"}"#),
        (r#"["string","double"]"#, r#"{"double":"NaN"}"#, r#"{"double":"NaN"}"#),
        (r#"["double","string"]"#, r#"{"string":"NaN"}"#, r#""NaN""#),
        (r#"["double","string"]"#, r#"{"double":"NaN"}"#, r#"{"double":"NaN"}"#),
        (optional_map, r#"{"b":1,"a":2}"#, r#"{"b":1,"a":2}"#),
        (optional_map, r#"{"map":{"null":1}}"#, r#"{"map":{"null":1}}"#),
        (TWO_RECORDS, r#"{"b":1}"#, r#"{"x.B":{"b":1}}"#),
        (&defaults, r#"{"z":1}"#, r#"{"z":1,"a":null,"p":"-0.01"}"#),
    ];
    for (text, sent, shown) in cases {
        let schema = avro(text);
        let bytes = schema.encode(sent, &[]).unwrap();
        assert_eq!(schema.decode(payload(&bytes)).unwrap(), shown, "{text}");
        assert_eq!(schema.encode(shown, &[]).unwrap(), bytes, "{text}");
    }
}

#[test]
fn json_that_does_not_fit_is_refused_by_its_path() {
    let list = record(r#"{"name":"a","type":{"type":"array","items":["null","R"]}}"#);
    let cases = [
        (list.as_str(), r#"{"a":[null,{"a":[],"b":1}]}"#, "R.a[1].b: the schema has no such field"),
        (&list, r#"{"a":[{}]}"#, "R.a[0].a: the field is missing"),
        (&list, r#"{"a":[1]}"#, "R.a[0]: expected [null, R], and found 1"),
        (r#"{"type":"map","values":"int"}"#, r#"{"k":2147483648}"#, r#"map["k"]: expected int"#),
        (r#""long""#, "1.5", "expected long"),
        (r#""float""#, "1e39", "expected float"),
        (r#""bytes""#, r#""€""#, "up to U+00FF"),
        (PRICE, "0.001", "28 digits before the point, and 2 after"),
    ];
    for (text, json, expected) in cases {
        let error = avro(text).encode(json, &[]).unwrap_err().0;
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn bad_bytes_are_refused_by_their_path() {
    let ints = r#"{"type":"array","items":"int"}"#;
    let two_to_the_60 = [0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0x80, 0x20, 0];
    let cases: &[(&str, &[u8], &str)] = &[
        (r#""int""#, &[2, 0], "R: 1 byte is left over"),
        (r#""int""#, &[0xff, 0xff, 0xff, 0xff, 0x1f], "R.a: a number has more than 32 bits"),
        (r#""long""#, &[0xff; 11], "R.a: a number has more than 64 bits"),
        (r#""boolean""#, &[2], "R.a: a boolean is 0 or 1"),
        (r#""string""#, &[2, 0xff], "R.a: a string is not UTF-8"),
        (r#""bytes""#, &[1], "R.a: a length is negative"),
        (r#""bytes""#, &two_to_the_60, "R.a: the bytes end"),
        (r#"["null","int"]"#, &[4], "R.a: there is no branch 2"),
        (ints, &[4, 2], "R.a[1]: the bytes end"),
        (ints, &[1, 4, 2, 0], "R.a: a block does not have the size"),
        (r#"{"type":"array","items":"null"}"#, &two_to_the_60, "holds more than 4096 values"),
        (r#""R""#, &[], "nests more than 100 deep"),
    ];
    for (of, bytes, expected) in cases {
        let schema = avro(&record(&format!(r#"{{"name":"a","type":{of}}}"#)));
        let error = schema.check(payload(bytes)).unwrap_err();
        assert!(error.0.contains(expected), "{error}");
        assert_eq!(schema.decode(payload(bytes)), Err(error));
    }
}

#[test]
fn an_array_may_come_in_blocks_that_state_their_size() {
    let schema = avro(r#"{"type":"array","items":"int"}"#);
    assert_eq!(schema.decode(payload(&[3, 4, 2, 4, 2, 6, 0])).unwrap(), "[1,2,3]");
}

#[test]
fn the_deepest_value_is_shown_and_encoded_again() {
    let schema = avro(&record(r#"{"name":"a","type":["null","R",{"type":"map","values":"int"}]}"#));
    let nested = |depth: usize| [vec![2; depth - 1], vec![0]].concat();
    let json = schema.decode(payload(&nested(100))).unwrap();
    assert_eq!(schema.encode(&json, &[]).unwrap(), nested(100));
    assert!(schema.check(payload(&nested(101))).is_err());
}

#[test]
fn json_is_not_built_beyond_its_limit() {
    let schema = avro(&format!(
        r#"{{"type":"array","items":{{"type":"enum","name":"E","symbols":["{}"]}}}}"#,
        "A".repeat(1000)
    ));
    let bytes = [vec![0xc0, 0xb8, 0x02], vec![0; 20_001]].concat();
    schema.check(payload(&bytes)).unwrap();
    assert!(schema.decode(payload(&bytes)).unwrap_err().0.contains("as JSON it has more than"));
}

#[test]
fn defaults_that_double_at_each_level_are_refused() {
    let mut types =
        vec![r#"{"type":"record","name":"T0","fields":[{"name":"a","type":"int","default":1}]}"#.to_owned()];
    types.extend((0..60).map(|n| {
        let field = |name| format!(r#"{{"name":"{name}","type":"T{n}","default":{{}}}}"#);
        format!(r#"{{"type":"record","name":"T{}","fields":[{},{}]}}"#, n + 1, field("a"), field("b"))
    }));
    let text = format!("[{}]", types.join(","));
    let error = anabranch_schema::Schema::parse(anabranch_schema::Format::Avro, &text, &[]).unwrap_err();
    assert!(error.0.contains("it takes more than"), "{error}");
}
