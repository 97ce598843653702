//! Seeded tests with the `jsonschema` crate as the oracle.

use anabranch_schema::Payload;
use fastrand::Rng;
use serde_json::Value;

use crate::generate::Generator;
use crate::{DRAFT_4, DRAFT_7, DRAFT_2019, DRAFT_2020, payload, schema};

fn generator(seed: u64) -> Generator {
    let mut random = Rng::with_seed(seed);
    let draft = random.choice([DRAFT_4, DRAFT_7, DRAFT_2019, DRAFT_2020]).unwrap();
    Generator { random, draft }
}

fn values(count: usize) -> Vec<Value> {
    let mut generator = generator(0);
    (0..count).map(|index| generator.value(1 + index % 3)).collect()
}

fn oracle(text: &Value) -> jsonschema::Validator {
    jsonschema::validator_for(text).unwrap_or_else(|error| panic!("{error}: {text}"))
}

#[test]
fn a_compatible_reader_takes_the_writers_values() {
    let values = values(400);
    let mut passed = 0;
    let mut refused = 0;
    for seed in 0..2000 {
        let mut generator = generator(seed);
        let first = generator.schema();
        let mut second = first.clone();
        for _ in 0..=seed % 2 {
            generator.change(&mut second);
        }
        for (reader, writer) in [(&first, &second), (&second, &first)] {
            if !schema(reader).incompatibilities(&schema(writer)).is_empty() {
                refused += 1;
                continue;
            }
            passed += usize::from(reader != writer);
            let read = oracle(reader);
            let written = oracle(writer);
            let lost = values.iter().find(|value| !read.is_valid(value) && written.is_valid(value));
            assert_eq!(lost, None, "seed {seed}: {reader} reads {writer}");
        }
    }
    assert!(passed > 1000 && refused > 1000, "{passed} passed, and {refused} were refused");
}

#[test]
fn checking_agrees_with_the_oracle_and_a_decoded_value_encodes_to_itself() {
    let values = values(400);
    let mut passed = 0;
    let mut refused = 0;
    for seed in 0..1000 {
        let mut generator = generator(seed);
        let text = generator.schema();
        let schema = schema(&text);
        let oracle = oracle(&text);
        for value in generator.random.choose_multiple(&values, 30) {
            let decoded = schema.decode(payload(&value.to_string()));
            assert_eq!(
                decoded.is_ok(),
                oracle.is_valid(value),
                "seed {seed}: {value} as {text}: {decoded:?}"
            );
            if let Ok(json) = decoded {
                let bytes = schema.encode(&json, &[]).unwrap();
                assert_eq!(serde_json::from_slice::<Value>(&bytes).unwrap(), *value);
                passed += 1;
            } else {
                refused += 1;
            }
        }
    }
    assert!(passed > 5000 && refused > 5000, "{passed} passed, and {refused} were refused");
}

#[test]
fn damaged_bytes_pass_only_if_they_are_still_json() {
    let anything = schema(true);
    let mut random = Rng::with_seed(0);
    for value in values(10_000) {
        let mut bytes = value.to_string().into_bytes();
        let start = random.usize(..bytes.len());
        bytes.splice(start..start + random.usize(..2), random.choice(*b"\"\\,:[]{}0-+.e \n\0\xff"));
        let payload = Payload { message: &[], bytes: &bytes };
        let checked = anything.check(payload);
        assert_eq!(checked, anything.decode(payload).map(drop));
        if !checked.as_ref().is_err_and(|error| error.0.contains("is repeated")) {
            let is_json = serde_json::from_slice::<Value>(&bytes).is_ok();
            assert_eq!(checked.is_ok(), is_json, "{}", bytes.escape_ascii());
        }
    }
}
