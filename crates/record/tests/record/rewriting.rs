//! The batches that are stored in another form than they came in, and the frames that are refused.

use std::io::Write;

use anabranch_record::*;
use bytes::Bytes;
use lz4_flex::frame::{BlockMode, FrameEncoder, FrameInfo};

use crate::forge;

const STAMP: ProducerStamp = ProducerStamp { id: ProducerId(7), epoch: ProducerEpoch(1), base_sequence: 40 };

/// Records that compress well, and better with more effort. Every third has no key.
fn batch(codec: Compression) -> Bytes {
    let mut builder = BatchBuilder::with_capacity(0);
    builder.set_transactional();
    for number in 0..3000_i64 {
        let value =
            format!(r#"{{"page": "/item/{}", "user": {}}}"#, number * number % 97, number * 31 % 1009);
        let key = (number % 3 > 0).then_some(&b"k"[..]);
        builder.push(1000 + number, key, Some(value.as_bytes()), &[Header { key: "h".into(), value: None }]);
    }
    builder.finish(codec, Some(STAMP))
}

fn stored_as(codec: Compression, level: Option<i32>) -> Limits {
    Limits { compression: Some(TargetCompression { codec, level }), ..Limits::default() }
}

/// The same batch with this in place of its records.
fn with_body(codec: Compression, body: &[u8]) -> Bytes {
    forge(&batch(codec), Some(body), |_| {})
}

/// One frame of these bytes, which need not be records.
fn frame(codec: Compression, bytes: &[u8]) -> Vec<u8> {
    match codec {
        Compression::Gzip => {
            let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
            encoder.write_all(bytes).unwrap();
            encoder.finish().unwrap()
        }
        Compression::Snappy => {
            let block = snap::raw::Encoder::new().compress_vec(bytes).unwrap();
            [&b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01"[..], &(block.len() as u32).to_be_bytes(), &block].concat()
        }
        Compression::Lz4 => lz4_frame(FrameInfo::new(), bytes),
        Compression::Zstd => zstd::bulk::compress(bytes, 3).unwrap(),
        Compression::None => bytes.to_vec(),
    }
}

fn lz4_frame(info: FrameInfo, bytes: &[u8]) -> Vec<u8> {
    let mut encoder = FrameEncoder::with_frame_info(info, Vec::new());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn records() -> Bytes {
    batch(Compression::None).slice(HEADER_LEN..)
}

#[test]
fn a_batch_is_stored_in_the_topics_codec_with_all_else_as_it_was() {
    for sent in Compression::ALL {
        for stored in Compression::ALL {
            let valid = validate(batch(sent), &stored_as(stored, None)).unwrap();
            assert_eq!(valid.bytes(), &batch(stored), "{sent} to {stored}");
            assert_eq!(valid.header(), &BatchHeader::parse(&batch(stored)).unwrap());
        }
    }
}

#[test]
fn a_batch_that_has_the_topics_codec_is_not_copied_whatever_the_level() {
    let sent = batch(Compression::Zstd);
    let valid = validate(sent.clone(), &stored_as(Compression::Zstd, Some(19))).unwrap();
    assert_eq!(valid.bytes().as_ptr(), sent.as_ptr());
}

#[test]
fn a_higher_level_stores_fewer_bytes() {
    let mut levels = vec![(Compression::Gzip, 1, 9), (Compression::Zstd, -5, 19)];
    levels.extend(cfg!(feature = "lz4-levels").then_some((Compression::Lz4, 9, 17)));
    for (codec, low, high) in levels {
        let [low, high] = [low, high].map(|level| {
            let stored =
                validate(batch(Compression::None), &stored_as(codec, Some(level))).unwrap().into_bytes();
            let again = validate(stored.clone(), &stored_as(Compression::None, None)).unwrap();
            assert_eq!(again.bytes(), &batch(Compression::None));
            stored.len()
        });
        assert!(high < low, "{codec}: {high} against {low}");
    }
}

#[test]
fn the_size_is_checked_again_after_recompression() {
    let sent = batch(Compression::Zstd);
    let limits = Limits { max_batch_bytes: sent.len(), ..stored_as(Compression::None, None) };
    let expected =
        BatchError::TooLargeRecompressed { size: batch(Compression::None).len(), limit: sent.len() };
    assert_eq!(validate(sent, &limits).unwrap_err(), expected);
}

#[test]
fn several_frames_and_bytes_after_the_last_become_one_frame() {
    let records = records();
    let (first, second) = records.split_at(1000);
    let halves = |codec| [frame(codec, first), frame(codec, second)].concat();
    let padded = |codec| [frame(codec, &records), vec![0; 3]].concat();
    for (codec, body) in [
        (Compression::Gzip, halves(Compression::Gzip)),
        (Compression::Gzip, padded(Compression::Gzip)),
        (Compression::Snappy, halves(Compression::Snappy)),
        (Compression::Snappy, padded(Compression::Snappy)),
        (Compression::Lz4, padded(Compression::Lz4)),
        (Compression::Zstd, halves(Compression::Zstd)),
    ] {
        assert_eq!(validate(with_body(codec, &body), &Limits::default()).unwrap().bytes(), &batch(codec));
    }
}

#[test]
fn lz4_frames_with_checksums_and_a_size_are_stored_as_they_came() {
    let info = FrameInfo::new().block_checksums(true).content_checksum(true);
    let body = lz4_frame(info.content_size(Some(records().len() as u64)), &records());
    let sent = with_body(Compression::Lz4, &body);
    assert_eq!(validate(sent.clone(), &Limits::default()).unwrap().bytes(), &sent);
}

#[test]
fn frames_that_java_cannot_read_are_refused_and_still_read_if_they_were_stored() {
    let linked = lz4_frame(FrameInfo::new().block_mode(BlockMode::Linked), &records());
    let whole = frame(Compression::Lz4, &records());
    let mut unversioned = frame(Compression::Snappy, &records());
    unversioned[8..12].fill(0);
    for (codec, body, cause) in [
        (Compression::Lz4, &linked[..], "linked"),
        (Compression::Lz4, &whole[..whole.len() - 4], "end mark"),
        (Compression::Snappy, &unversioned, "version"),
    ] {
        let sent = with_body(codec, body);
        let refusal = validate(sent.clone(), &Limits::default()).unwrap_err();
        assert!(matches!(refusal, BatchError::Invalid(fault) if fault.contains(cause)), "{refusal}");
        assert_eq!(Records::decode(sent, 1 << 20).unwrap().bytes(), &records());
    }
}

#[test]
fn offsets_that_are_not_consecutive_are_numbered_again() {
    let mut one = BatchBuilder::with_capacity(0);
    one.push(5, None, Some(b"same"), &[]);
    let mut three = one.clone();
    (0..2).for_each(|_| three.push(5, None, Some(b"same"), &[]));
    let all_at_zero = one.finish(Compression::None, None)[HEADER_LEN..].repeat(3);
    for codec in Compression::ALL {
        let right = three.clone().finish(codec, None);
        let sent = forge(&right, Some(&frame(codec, &all_at_zero)), |_| {});
        assert_eq!(validate(sent, &Limits::default()).unwrap().bytes(), &right, "{codec}");
    }
}

#[test]
fn flags_that_only_a_broker_sets_are_cleared() {
    for flag in [BatchHeader::LOG_APPEND_TIME, BatchHeader::DELETE_HORIZON] {
        let sent = forge(&batch(Compression::Gzip), None, |header| header.attributes |= flag);
        assert_eq!(validate(sent, &Limits::default()).unwrap().bytes(), &batch(Compression::Gzip));
    }
}

#[test]
fn each_bad_record_is_named_and_a_bad_timestamp_decides_the_error() {
    let limits = Limits { require_keys: true, max_timestamp: 3998, ..Limits::default() };
    let sent = batch(Compression::Snappy);
    assert!(matches!(validate(sent.clone(), &limits), Err(BatchError::BadTimestamp { index: 2999, .. })));
    let without_keys =
        (0..3000).step_by(3).map(|index| RecordError { index, fault: RecordFault::MissingKey });
    let late = RecordError { index: 2999, fault: RecordFault::BadTimestamp };
    assert_eq!(record_errors(&sent, &limits, None).unwrap(), Vec::from_iter(without_keys.chain([late])));
}
