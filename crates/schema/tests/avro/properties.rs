//! Seeded tests with `apache-avro` as the oracle.

use apache_avro::Schema as Oracle;
use apache_avro::reader::datum::GenericDatumReader;
use apache_avro::schema_compatibility::{Compatibility, SchemaCompatibility};
use apache_avro::writer::datum::GenericDatumWriter;
use fastrand::Rng;
use serde_json::Value;

use crate::generate::Generator;
use crate::{avro, payload};

/// Random data, encoded by the oracle.
fn samples(generator: &mut Generator, schema: &Value) -> Vec<Vec<u8>> {
    apache_avro::util::max_decode_recursion_depth(100);
    let oracle = Oracle::parse(schema.clone()).unwrap();
    let writer = GenericDatumWriter::builder(&oracle).build().unwrap();
    (0..6).map(|_| writer.write_value_to_vec(generator.datum(schema, schema)).unwrap()).collect()
}

#[test]
fn a_compatible_reader_reads_the_writers_data() {
    let mut passed = 0;
    let mut refused = 0;
    for seed in 0..1500 {
        let mut generator = Generator(Rng::with_seed(seed));
        let mut writer = generator.schema();
        let mut reader = writer.clone();
        for _ in 0..=seed % 2 {
            generator.change(&mut reader);
        }
        if seed % 3 == 0 {
            std::mem::swap(&mut reader, &mut writer);
        }
        let context = format!("seed {seed}: {reader} reads {writer}");
        let read = Oracle::parse(reader.clone()).unwrap();
        let written = Oracle::parse(writer.clone()).unwrap();
        let found = avro(&reader.to_string()).incompatibilities(&avro(&writer.to_string()));
        if !found.is_empty() {
            let verdict = SchemaCompatibility::can_read(&written, &read);
            assert!(!matches!(verdict, Ok(Compatibility::Full)), "{context}: {found:?}");
            refused += 1;
            continue;
        }
        passed += 1;
        let resolver = GenericDatumReader::builder(&written).reader_schema(&read).build().unwrap();
        for bytes in samples(&mut generator, &writer) {
            resolver.read_value(&mut bytes.as_slice()).unwrap_or_else(|error| panic!("{context}: {error}"));
        }
    }
    assert!(passed > 400 && refused > 400, "{passed} passed, and {refused} were refused");
}

#[test]
fn what_is_decoded_encodes_to_the_same_bytes() {
    for seed in 0..600 {
        let mut generator = Generator(Rng::with_seed(seed));
        let text = generator.schema();
        let schema = avro(&text.to_string());
        assert_eq!(avro(schema.text()).text(), schema.text());
        assert_eq!(Oracle::parse_str(schema.text()).unwrap(), Oracle::parse(text.clone()).unwrap());
        for bytes in samples(&mut generator, &text) {
            let json = schema.decode(payload(&bytes)).unwrap();
            serde_json::from_str::<Value>(&json).unwrap();
            assert_eq!(schema.encode(&json, &[]), Ok(bytes), "seed {seed}: {json} as {text}");
        }
    }
}

#[test]
fn checking_and_decoding_agree_on_damaged_bytes() {
    let mut passed = 0;
    let mut refused = 0;
    for seed in 0..600 {
        let mut generator = Generator(Rng::with_seed(seed));
        let text = generator.schema();
        let schema = avro(&text.to_string());
        for mut bytes in samples(&mut generator, &text) {
            let random = &mut generator.0;
            let start = random.usize(..=bytes.len());
            let end = bytes.len().min(start + random.usize(..2));
            bytes.splice(start..end, random.bool().then(|| random.u8(..)));
            let checked = schema.check(payload(&bytes));
            assert_eq!(checked, schema.decode(payload(&bytes)).map(drop), "seed {seed}");
            if checked.is_ok() { passed += 1 } else { refused += 1 }
        }
    }
    assert!(passed > 500 && refused > 500, "{passed} passed, and {refused} were refused");
}
