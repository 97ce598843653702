use anabranch_schema::limits::MAX_SCHEMA_DEPTH;
use anabranch_schema::{Format, Payload, Referenced, Schema};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use prost::Message;
use prost_types::FileDescriptorProto;

use crate::{delimited, parse, parse_with, proto2, proto3};

const ORDER: &str = r#"syntax = "proto3";
package shop;

import "google/protobuf/timestamp.proto";
import "confluent/meta.proto";

option java_package = "com.shop";

message Order {
  option (confluent.message_meta) = { doc: "An \"order\", größer", params: { key: "a", value: "1" }, params: { key: "b", value: "2" } };
  reserved 20, 30 to 39, 1000 to max;
  reserved "old";
  string email = 2 [(confluent.field_meta) = { tags: ["PII", "EU"] }];
  optional int64 order_id = 1 [json_name = "id", deprecated = true];
  map<string, .shop.Order.Line> lines = 3;
  .google.protobuf.Timestamp at = 6;

  oneof payment {
    string card = 4;
    .shop.Status voucher = 5;
  }

  message Line {
    repeated sint32 counts = 1 [packed = false];
  }
}

enum Status {
  option allow_alias = true;
  reserved -5 to -1, 9 to max;
  NEW = 0;
  PAID = 2;
  SENT = 1;
  SHIPPED = 1 [deprecated = true];
}

service Shop {
  rpc Place(.shop.Order) returns (stream .shop.Order.Line);

  rpc Find(stream .shop.Order) returns (.shop.Order) {
    option idempotency_level = NO_SIDE_EFFECTS;
  }
}
"#;

const LEGACY: &str = r#"syntax = "proto2";

import "google/protobuf/descriptor.proto";

extend .google.protobuf.FieldOptions {
  repeated double weight = 50000;
}

message Legacy {
  extensions 100 to 199;
  required string name = 1 [default = "a\n\\b"];
  optional bytes raw = 2 [default = "\000\377x"];
  optional float low = 3 [default = -inf, (.weight) = 1.5, (.weight) = -2.0];
  optional double big = 4 [default = 1e30];
  optional .Legacy.Kind kind = 5 [default = B];
  optional sint64 least = 7 [default = -9223372036854775808];

  message Before {
  }

  repeated group Item = 6 {
    optional bool flag = 1 [default = true];
  }

  extend .Legacy {
    optional int32 extra = 100;
  }

  enum Kind {
    A = 1;
    B = 2;
  }
}
"#;

fn refusal(text: &str) -> String {
    Schema::parse(Format::Protobuf, text, &[]).expect_err(text).0
}

fn descriptor(schema: &Schema) -> Vec<u8> {
    BASE64_STANDARD.decode(schema.serialized().expect("Protobuf has one")).expect("base64")
}

#[test]
fn the_stored_text_is_pinned_and_comes_back_from_its_descriptor() {
    for text in [ORDER, LEGACY] {
        let schema = parse(text);
        assert_eq!(schema.text(), text);
        assert_eq!(parse(&schema.serialized().unwrap()).text(), text);
    }
}

#[test]
fn spelling_makes_no_difference() {
    let plain =
        proto3("package p; message M { oneof o { int32 a = 1; } map<string, N> by_name = 2; message N {} }");
    let expected = parse(&plain);
    let spellings = [
        format!("\u{feff}{}", plain.replace("; ", ";\r\n")),
        plain.replace("{ ", "{ // it's {\n /* \" */ "),
        plain.replace("string, N", "string,.p.M.N"),
        plain.replace("= 2", "= 0x2 [json_name = 'byName']"),
        // As Java's serializer prints a descriptor.
        proto3(
            "package p; message M { repeated .p.M.ByNameEntry by_name = 2; oneof o { int32 a = 1; }
             message ByNameEntry { option map_entry = true; string key = 1; .p.M.N value = 2; } message N {} }",
        ),
    ];
    for spelling in spellings {
        assert_eq!(parse(&spelling).text(), expected.text(), "{spelling}");
    }

    let mut file = FileDescriptorProto::decode(descriptor(&expected).as_slice()).unwrap();
    file.name = Some("some/where.proto".to_owned());
    file.source_code_info = Some(Default::default());
    file.message_type[0].field.iter_mut().for_each(|field| field.json_name = None);
    assert_eq!(parse(&BASE64_STANDARD.encode(file.encode_to_vec())).text(), expected.text());
}

#[test]
fn normalizing_sorts_all_but_messages() {
    let one = parse(&proto3(
        "message M { int32 b = 2; int32 a = 1; reserved 9, 8; } enum F { X = 0; } enum E { Y = 0; }",
    ));
    let other = parse(&proto3(
        "enum E { Y = 0; } enum F { X = 0; } message M { reserved 8, 9; int32 a = 1; int32 b = 2; }",
    ));
    assert_ne!(one.text(), other.text());
    assert_eq!(one.normalized(), other.normalized());
    assert_ne!(
        parse("message A {} message B {}").normalized(),
        parse("message B {} message A {}").normalized()
    );
}

#[test]
fn map_entries_count_among_nested_messages_unless_that_finds_none() {
    let schema = parse(&proto3(
        "package p; message A {} message M { map<int32, int32> m = 1; message N { bool n = 1; } }",
    ));
    assert_eq!(schema.find_message("M.N").unwrap(), [1, 1]);
    assert_eq!(schema.find_message("p.M").unwrap(), [1]);
    assert!(schema.find_message("M.MEntry").is_err());
    for message in [&[1, 1], &[1, 0]] {
        assert_eq!(schema.decode(Payload { message, bytes: &[] }).unwrap(), r#"{"n":false}"#);
    }
    for message in [&[2][..], &[-1], &[1, 2]] {
        assert!(schema.check(Payload { message, bytes: &[] }).is_err());
    }
}

#[test]
fn built_in_imports_need_no_reference_and_may_have_one() {
    let google_types = "calendar_period color date datetime dayofweek decimal expr fraction interval latlng \
                        localized_text money month phone_number postal_address quaternion timeofday";
    let imports: String =
        google_types.split(' ').map(|name| format!("import 'google/type/{name}.proto';")).collect();
    let text = proto3(&format!(
        "package io.confluent.shop; {imports} import 'confluent/types/decimal.proto'; import 'confluent/type/variant.proto';
         message M {{ google.type.Money a = 1; confluent.type.Decimal b = 2 [(confluent.field_meta).tags = 'PII']; }}"
    ));
    let sent = proto3("package google.type; message Money { int64 units = 2; }");
    let references = [
        Referenced { name: "google/type/money.proto", text: &sent },
        Referenced { name: "google/protobuf/duration.proto", text: "ignored" },
    ];
    assert_eq!(parse(&text).text(), parse_with(&text, &references).text());
}

#[test]
fn the_standard_files_can_be_registered_themselves() {
    for file in prost_reflect::DescriptorPool::global().files() {
        parse(&BASE64_STANDARD.encode(file.encode_to_vec()));
    }
}

#[test]
fn references_come_in_either_form() {
    let money = parse(&proto3("package m; message Money { int64 cents = 1; }"));
    let text = proto3("import 'lib/money.proto'; message M { m.Money price = 1; }");
    for form in [money.text(), &money.serialized().unwrap()] {
        let schema = parse_with(&text, &[Referenced { name: "lib/money.proto", text: form }]);
        assert_eq!(schema.encode(r#"{"price":{"cents":3}}"#, &[0]).unwrap(), [10, 2, 8, 3]);
    }
}

#[test]
fn a_refusal_names_its_cause() {
    let cases = [
        (proto3("message M {\n int32 a = ; }"), "line 3: expected"),
        (proto3("message M {\n\n Missing a = 1; }"), "line 4: name 'Missing' is not defined"),
        (proto3("message M { int32 a = 1; int32 b = 1; }"), "line 2: field number '1'"),
        (proto3("message M {"), "ends before a '}'"),
        (proto3("import 'Cargo.toml';"), "neither among its references nor built in"),
        (proto3("import 'default';"), "imports itself"),
        (proto3("enum E { A = 1; }"), "must be 0"),
        (proto3("message M { option map_entry = true; }"), "the map entry M must have"),
        (proto3(&format!("message {} {{}}", "M".repeat(600))), "limit of 512"),
        (
            proto2("package google.protobuf; message FieldOptions { optional string packed = 2; }"),
            "standard option",
        ),
        ("// New.\nedition = \"2023\";".to_owned(), "editions are not supported"),
        (BASE64_STANDARD.encode(delimited(12, b"editions")), "editions are not supported"),
        ("nonsense".to_owned(), "neither .proto text nor a descriptor"),
        (" ".to_owned(), "empty"),
    ];
    for (text, expected) in cases {
        let cause = refusal(&text);
        assert!(cause.contains(expected), "{text}: {cause}");
    }
}

#[test]
fn depth_is_limited_before_it_can_overflow_the_stack() {
    let nested = |depth| format!("{}{}", "message M {".repeat(depth), "}".repeat(depth));
    parse(&nested(MAX_SCHEMA_DEPTH - 1));
    assert!(refusal(&nested(MAX_SCHEMA_DEPTH)).contains("nests deeper"));
    assert!(refusal(&nested(50_000)).contains("nests deeper"));

    let message = (0..2_000).fold(Vec::new(), |inner, _| delimited(3, &inner));
    assert!(refusal(&BASE64_STANDARD.encode(delimited(4, &message))).contains("nests deeper"));

    let header = "import 'google/protobuf/descriptor.proto'; message R { optional R r = 1; }
                  extend google.protobuf.FileOptions { optional R deep = 1000; }";
    let option = |parts, depth| {
        format!(
            "{header} option (deep){} = {{{}{}}};",
            ".r".repeat(parts),
            "r {".repeat(depth),
            "}".repeat(depth)
        )
    };
    parse(&option(0, 47));
    for text in [option(15, 47), option(0, 10_000), option(10_000, 0)] {
        assert!(refusal(&text).contains("limit"));
    }
    for depth in [90, 99, 100, 2_000] {
        let value = (0..depth).fold(Vec::new(), |inner, _| delimited(1, &inner));
        let mut options = Vec::new();
        prost::encoding::bytes::encode(1000, &value, &mut options);
        refusal(&BASE64_STANDARD.encode([descriptor(&parse(header)), delimited(8, &options)].concat()));
    }
}

#[test]
fn long_tokens_do_not_overflow_the_stack() {
    let doc = "語é".repeat(10_000);
    assert!(parse(&format!("option (confluent.file_meta) = {{ doc: '{doc}' }};")).text().contains(&doc));
    for filler in ["a", " ", "\n", "1", ";", "-", "a.", "\\n", "é", "'a' "] {
        let long = filler.repeat(30_000);
        for text in [format!("option java_package = \"{long}\";"), format!("option java_package = {long};")] {
            let _ = Schema::parse(Format::Protobuf, &text, &[]);
        }
    }
}

#[test]
fn a_damaged_schema_is_refused_or_parses_to_itself() {
    let mut random = fastrand::Rng::with_seed(1);
    for text in [ORDER, LEGACY] {
        let encoded = descriptor(&parse(text));
        for _ in 0..150 {
            let mut bytes = encoded.clone();
            let position = random.usize(..bytes.len());
            bytes[position] =
                if random.bool() { random.u8(..20) } else { bytes[position] ^ 1 << random.u8(..8) };
            let mut words: Vec<_> = text.split(' ').collect();
            let from = random.usize(..words.len());
            let to = random.usize(..words.len());
            words[to] = words[from];
            for damaged in [BASE64_STANDARD.encode(bytes), words.join(" ")] {
                if let Ok(schema) = Schema::parse(Format::Protobuf, &damaged, &[]) {
                    assert_eq!(parse(schema.text()).text(), schema.text());
                }
            }
        }
    }
}
