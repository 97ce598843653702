use anabranch_schema::{Format, Referenced, Schema};

use crate::{avro, payload, record};

#[test]
fn the_stored_text_is_pinned() {
    let sent = r#"{
      "z": {"b": 123456789012345678901234567890, "a": 1.50}, "aliases": ["shop.Old", "x.Older"],
      "fields": [
        {"type": {"type": "long"}, "name": "id", "aliases": ["b", "a"], "pii": true, "doc": "caf\u00e9"},
        {"default": null, "name": "next", "type": ["null", "shop.Order"]},
        {"name": "state", "type": {"symbols": ["B", "A"], "name": "shop.State", "default": "A", "type": "enum"}},
        {"name": "hash", "type": {"size": 2, "name": "Hash", "namespace": "", "type": "fixed"}},
        {"name": "price", "type": {"scale": 2, "precision": 9, "logicalType": "decimal", "type": "bytes"}}
      ],
      "doc": "An order.", "name": "shop.Order", "type": "record"
    }"#;
    let stored = concat!(
        r#"{"type":"record","name":"Order","namespace":"shop","doc":"An order.","fields":["#,
        r#"{"name":"id","type":"long","doc":"café","aliases":["b","a"],"pii":true},"#,
        r#"{"name":"next","type":["null","Order"],"default":null},"#,
        r#"{"name":"state","type":{"type":"enum","name":"State","symbols":["B","A"],"default":"A"}},"#,
        r#"{"name":"hash","type":{"type":"fixed","name":"Hash","namespace":"","size":2}},"#,
        r#"{"name":"price","type":{"type":"bytes","logicalType":"decimal","precision":9,"scale":2}}],"#,
        r#""z":{"a":1.50,"b":123456789012345678901234567890},"aliases":["Old","x.Older"]}"#,
    );
    assert_eq!(avro(sent).text(), stored);
    assert_eq!(avro(stored).text(), stored);
    assert_eq!(avro(&format!("\u{feff}{}", sent.replace('\n', "\r\n"))).text(), stored);
    assert_eq!(avro(sent).normalized(), stored.replace(r#"["b","a"]"#, r#"["a","b"]"#));
    assert_eq!(avro(r#"{"type": "string"}"#).text(), r#""string""#);
}

#[test]
fn a_reference_defines_its_types_and_stays_out_of_the_text() {
    let text = record(r#"{"name":"total","type":"shop.Money"}"#);
    let currency = Referenced {
        name: "shop.Currency",
        text: r#"{"type":"enum","name":"shop.Currency","symbols":["EUR"]}"#,
    };
    let money = Referenced {
        name: "shop.Money",
        text: r#"{"type":"record","name":"shop.Money","fields":[{"name":"in","type":"Currency","default":"EUR"}]}"#,
    };
    let schema = Schema::parse(Format::Avro, &text, &[currency, money, currency]).unwrap();
    assert_eq!(schema.text(), text);
    let bytes = schema.encode(r#"{"total":{}}"#, &[]).unwrap();
    assert_eq!(schema.decode(payload(&bytes)).unwrap(), r#"{"total":{"in":"EUR"}}"#);

    let error = Schema::parse(Format::Avro, &text, &[money]).unwrap_err().0;
    assert!(error.starts_with("in the reference `shop.Money`: Money.in: the type `Currency`"), "{error}");
}

#[test]
fn an_invalid_schema_is_refused_with_the_place_and_the_reason() {
    let nested = |depth| r#"{"type":"array","items":"#.repeat(depth) + r#""int""# + &"}".repeat(depth);
    avro(&nested(32));
    let cases = [
        (String::new(), "expected a value at line 1, column 1"),
        ("{\n\"type\":\"int\",}".to_owned(), "at line 2, column 14"),
        ("[01]".to_owned(), "not JSON"),
        (r#""int" "int""#.to_owned(), "expected the end"),
        (r#"{"type":"int","type":"long"}"#.to_owned(), "`type` is repeated"),
        ("[".repeat(500_000), "nests more than"),
        (nested(33), "types nest more than 32 deep"),
        (record(r#"{"name":"a","type":"Money"}"#), "R.a: the type `Money` is not defined"),
        (record(r#"{"name":"a"}"#), "R.a: `type` is missing"),
        (record(r#"{"name":"a-b","type":"int"}"#), "`a-b` is not a name"),
        (record(r#"{"name":"a","type":"int"},{"name":"a","type":"int"}"#), "`a` is defined twice"),
        (record(r#"{"name":"a","type":{"type":"fixed","name":"R","size":1}}"#), "`R` is defined twice"),
        (r#"["int","int"]"#.to_owned(), "`int` twice"),
        (r#"["int",["long"]]"#.to_owned(), "branch of a union"),
        (r#"{"type":"enum","name":"E","symbols":["A"],"default":"B"}"#.to_owned(), "not one of its symbols"),
        (r#"{"type":"fixed","name":"F","size":-1}"#.to_owned(), "`size` must be"),
    ];
    for (text, expected) in cases {
        let error = Schema::parse(Format::Avro, &text, &[]).unwrap_err().0;
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn an_invalid_default_is_a_flaw_and_counts_as_none() {
    for (field, flaw) in [
        (r#"{"name":"a","type":"int","default":"1"}"#, "the default of R.a: expected int"),
        (r#"{"name":"a","type":"R","default":{}}"#, "the default of R.a.a"),
    ] {
        let schema = avro(&record(field));
        assert!(schema.flaw().unwrap().contains(flaw), "{:?}", schema.flaw());
        assert_eq!(
            schema.incompatibilities(&avro(&record("")))[0].rule,
            "READER_FIELD_MISSING_DEFAULT_VALUE"
        );
    }
}
