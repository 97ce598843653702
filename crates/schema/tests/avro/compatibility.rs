use crate::{avro, record};

/// Each reason as `RULE path`.
fn refusals(reader: &str, writer: &str) -> String {
    let found = avro(reader).incompatibilities(&avro(writer));
    found.iter().map(|reason| format!("{} {}", reason.rule, reason.path)).collect::<Vec<_>>().join(", ")
}

#[test]
fn types_resolve_as_the_specification_says() {
    let decimal = |precision, scale| {
        format!(r#"{{"type":"bytes","logicalType":"decimal","precision":{precision},"scale":{scale}}}"#)
    };
    let millis = r#"{"type":"long","logicalType":"timestamp-millis"}"#;
    let micros = r#"{"type":"long","logicalType":"timestamp-micros"}"#;
    let one_symbol = r#"{"type":"enum","name":"E","symbols":["A"]}"#;
    let two_symbols = r#"{"type":"enum","name":"E","symbols":["B","A"]}"#;
    let fixed = r#"{"type":"fixed","name":"F","size":2}"#;
    let cases: &[(&str, &str, &str)] = &[
        (r#""long""#, r#""int""#, ""),
        (r#""double""#, r#"["int","long","float"]"#, ""),
        (r#""bytes""#, r#""string""#, ""),
        (r#""string""#, r#""bytes""#, ""),
        (r#"["null","long"]"#, r#""int""#, ""),
        (r#"["string","null","int"]"#, r#"["null","int"]"#, ""),
        (two_symbols, one_symbol, ""),
        (r#"{"type":"enum","name":"E","symbols":["A"],"default":"A"}"#, two_symbols, ""),
        (r#"{"type":"fixed","name":"G","aliases":["F"],"size":2}"#, fixed, ""),
        (r#"["null",{"type":"fixed","name":"moved.F","size":2}]"#, fixed, ""),
        (millis, r#""long""#, ""),
        (&decimal(10, 2), &decimal(9, 2), ""),
        (r#""int""#, r#""long""#, "TYPE_MISMATCH R.a"),
        (r#""int""#, r#"["null","int"]"#, "TYPE_MISMATCH R.a"),
        (r#"["null","int"]"#, r#"["null","string"]"#, "MISSING_UNION_BRANCH R.a"),
        (r#"{"type":"array","items":"int"}"#, r#"{"type":"array","items":"long"}"#, "TYPE_MISMATCH R.a[]"),
        (r#"{"type":"map","values":"int"}"#, r#"{"type":"map","values":"long"}"#, "TYPE_MISMATCH R.a.*"),
        (one_symbol, two_symbols, "MISSING_ENUM_SYMBOLS R.a"),
        (r#"{"type":"fixed","name":"G","size":2}"#, fixed, "NAME_MISMATCH R.a"),
        (r#"{"type":"fixed","name":"F","size":3}"#, fixed, "FIXED_SIZE_MISMATCH R.a"),
        (micros, millis, "LOGICAL_TYPE_MISMATCH R.a"),
        (&decimal(10, 3), &decimal(9, 2), "LOGICAL_TYPE_MISMATCH R.a"),
        (&decimal(8, 2), &decimal(9, 2), "LOGICAL_TYPE_MISMATCH R.a"),
        (&decimal(9, 2), r#""string""#, "LOGICAL_TYPE_MISMATCH R.a"),
    ];
    let field = |of| record(&format!(r#"{{"name":"a","type":{of}}}"#));
    for (reader, writer, expected) in cases {
        assert_eq!(refusals(&field(reader), &field(writer)), *expected, "{reader} reads {writer}");
    }
}

#[test]
fn a_field_is_found_by_name_or_alias_or_has_a_default() {
    let writer = record(r#"{"name":"a","type":"int"},{"name":"next","type":["null","R"]}"#);
    let cases = [
        ("", ""),
        (r#"{"name":"next","type":["null","R"]},{"name":"a","type":"long"}"#, ""),
        (r#"{"name":"b","type":["null","int"],"default":null}"#, ""),
        (r#"{"name":"b","type":"int","aliases":["a"]}"#, ""),
        (r#"{"name":"b","type":"string","aliases":["a"],"default":""}"#, "TYPE_MISMATCH R.b"),
        (r#"{"name":"b","type":["null","int"]}"#, "READER_FIELD_MISSING_DEFAULT_VALUE R.b"),
        (
            r#"{"name":"a","type":"int"},{"name":"b","type":"int","aliases":["a"]}"#,
            "READER_FIELD_MISSING_DEFAULT_VALUE R.a",
        ),
        (
            r#"{"name":"next","type":["null",{"type":"record","name":"S","aliases":["R"],
                "fields":[{"name":"email","type":"string"}]}]}"#,
            "READER_FIELD_MISSING_DEFAULT_VALUE R.next.email",
        ),
    ];
    for (fields, expected) in cases {
        assert_eq!(refusals(&record(fields), &writer), expected, "{fields}");
    }
}

#[test]
fn a_long_chain_of_shared_types_is_compared_once_and_without_recursion() {
    let chain = |innermost: &str| {
        let mut types = vec![format!(r#"{{"type":"record","name":"T0","fields":[{innermost}]}}"#)];
        types.extend((0..3000).map(|n| {
            let fields = format!(r#"{{"name":"a","type":"T{n}"}},{{"name":"b","type":"T{n}"}}"#);
            format!(r#"{{"type":"record","name":"T{}","fields":[{fields}]}}"#, n + 1)
        }));
        format!("[{}]", types.join(","))
    };
    assert_eq!(refusals(&chain(""), &chain(r#"{"name":"x","type":"int"}"#)), "");
    assert_eq!(
        refusals(&chain(r#"{"name":"x","type":"int"}"#), &chain("")),
        "READER_FIELD_MISSING_DEFAULT_VALUE union.x"
    );
}
