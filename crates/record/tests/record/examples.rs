//! Known encodings and hashes, and each way in which a batch is refused.

use anabranch_record::*;
use bytes::Bytes;

use crate::forge;

fn batch(codec: Compression, value: &[u8]) -> Bytes {
    let mut builder = BatchBuilder::with_capacity(0);
    builder.push(1000, Some(b"k"), Some(value), &[]);
    builder.push(1002, None, None, &[Header { key: "h".into(), value: None }]);
    builder.finish(codec, None)
}

fn plain() -> Bytes {
    batch(Compression::None, b"v")
}

fn refusal(batch: Bytes, limits: Limits) -> BatchError {
    validate(batch, &limits).expect_err("the batch is refused")
}

#[test]
fn hashes_match_the_java_client() {
    let known = [
        ("1", 154038159),
        ("2", 648968168),
        ("alice", 1951417749),
        ("bob", 99338958),
        ("zoë", 1047649164),
        ("", 275646681),
    ];
    for (key, hash) in known {
        assert_eq!(murmur2(key.as_bytes()) & 0x7fff_ffff, hash, "{key}");
    }
    assert_eq!([partition_for_key(b"1", 2), partition_for_key(b"2", 2)], [1, 0]);
    assert_eq!(crc32c(b"123456789"), 0xe306_9283);
}

#[test]
fn the_encoding_is_kafkas() {
    let checked: &[&[u8]] = &[
        &[0, 0, 0, 0, 0, 1],
        &1000i64.to_be_bytes(),
        &1002i64.to_be_bytes(),
        &[0xff; 14],
        &[0, 0, 0, 2],
        &[16, 0, 0, 0, 2, b'k', 2, b'v', 0],
        &[18, 0, 4, 2, 1, 1, 2, 2, b'h', 1],
    ];
    let checked = checked.concat();
    let unchecked = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 68, 0xff, 0xff, 0xff, 0xff, 2];
    assert_eq!(plain(), [&unchecked[..], &crc32c(&checked).to_be_bytes(), &checked].concat());
}

#[test]
fn snappy_is_written_framed_and_also_read_raw() {
    assert!(batch(Compression::Snappy, b"v")[HEADER_LEN..].starts_with(b"\x82SNAPPY\0"));
    let raw = snap::raw::Encoder::new().compress_vec(&plain()[HEADER_LEN..]).unwrap();
    let batch = forge(&plain(), Some(&raw), |header| header.attributes = Compression::Snappy as u16);
    assert_eq!(Records::decode(batch, 100).unwrap().bytes(), &plain()[HEADER_LEN..]);
}

#[test]
fn lz4_frames_have_independent_64_kib_blocks() {
    assert!(batch(Compression::Lz4, b"v")[HEADER_LEN..].starts_with(&[0x04, 0x22, 0x4d, 0x18, 0x60, 0x40]));
}

#[test]
fn expansion_stops_at_the_limit_for_every_codec() {
    let value = vec![7; 300_000];
    let limit = batch(Compression::None, &value).len() - HEADER_LEN;
    for codec in &Compression::ALL[1..] {
        let within = |max_expanded_bytes| Limits { max_expanded_bytes, ..Limits::default() };
        let batch = batch(*codec, &value);
        assert_eq!(refusal(batch.clone(), within(limit - 1)), BatchError::ExpandsTooFar { limit: limit - 1 });
        assert_eq!(refusal(batch.clone(), within(10)), BatchError::ExpandsTooFar { limit: 10 });
        assert!(validate(batch, &within(limit)).is_ok(), "{codec}");
    }
}

#[test]
fn a_topics_limits_are_enforced() {
    let any = Limits::default();
    let too_large = refusal(plain(), Limits { max_batch_bytes: 79, ..any });
    assert_eq!(too_large.to_string(), "the record batch is 80 bytes, over the limit of 79 bytes");
    assert_eq!(refusal(plain(), Limits { require_keys: true, ..any }), BatchError::MissingKey { index: 1 });
    assert_eq!(
        refusal(plain(), Limits { min_timestamp: 0, max_timestamp: 1001, ..any }),
        BatchError::BadTimestamp { index: 1, timestamp: 1002, min: 0, max: 1001 }
    );
}

#[test]
fn headers_that_a_client_may_not_send_are_refused() {
    let changes: [fn(&mut BatchHeader); 5] = [
        |header| header.attributes |= BatchHeader::CONTROL,
        |header| header.attributes |= BatchHeader::TRANSACTIONAL,
        |header| header.last_offset_delta = 5,
        |header| header.producer_id = ProducerId(-3),
        |header| header.producer_id = ProducerId(1),
    ];
    for change in changes {
        assert!(matches!(refusal(forge(&plain(), None, change), Limits::default()), BatchError::Invalid(_)));
    }
    let two = Bytes::from([plain(), plain()].concat());
    assert_eq!(batches(&two).flatten().count(), 2);
    assert!(matches!(refusal(two, Limits::default()), BatchError::Invalid(_)));
}

#[test]
fn a_wrong_record_count_is_refused_for_good() {
    for count in [1, 3, i32::MAX] {
        let batch = forge(&plain(), None, |h| {
            h.record_count = count;
            h.last_offset_delta = count - 1;
        });
        assert!(matches!(refusal(batch, Limits::default()), BatchError::Invalid(_)));
    }
}

#[test]
fn a_wrong_maximum_timestamp_is_corrected() {
    let lying = forge(&plain(), None, |header| header.max_timestamp = -1);
    let valid = validate(lying, &Limits::default()).unwrap();
    assert_eq!(valid.bytes(), &plain());
    assert_eq!(valid.header(), &BatchHeader::parse(&plain()).unwrap());
}

#[test]
fn only_internal_writers_may_claim() {
    let claim = restamp(&plain(), Some(ProducerStamp::writer_claim(12))).unwrap();
    assert!(matches!(refusal(claim.clone(), Limits::default()), BatchError::Invalid(_)));
    let valid = validate(claim.clone(), &Limits { allow_writer_claims: true, ..Limits::default() }).unwrap();
    assert_eq!((valid.header().writer_claim(), valid.header().producer()), (Some(12), None));
    assert_eq!(restamp(&claim, None).unwrap(), plain());
}

#[test]
fn codec_names_round_trip() {
    for codec in Compression::ALL {
        assert_eq!(codec.to_string().parse(), Ok(codec));
    }
    assert!("brotli".parse::<Compression>().unwrap_err().to_string().contains("brotli"));
}
