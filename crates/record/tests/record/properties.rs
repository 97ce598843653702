//! Seeded properties: what is built reads back, and no bytes cause a panic.

use anabranch_record::*;
use bytes::Bytes;
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use crate::forge;

#[derive(Clone, Debug, PartialEq)]
struct Owned {
    timestamp: i64,
    key: Option<Bytes>,
    value: Option<Bytes>,
    headers: Vec<Header>,
}

fn bytes(max: usize) -> impl Strategy<Value = Bytes> {
    vec(0..4u8, 0..max).prop_map(Bytes::from)
}

fn records() -> impl Strategy<Value = Vec<Owned>> {
    let header = (bytes(2), option::of(bytes(4))).prop_map(|(key, value)| Header { key, value });
    let timestamp = prop_oneof![0..100_000i64, any::<i64>()];
    let record = (timestamp, option::of(bytes(8)), option::of(bytes(200)), vec(header, 0..4))
        .prop_map(|(timestamp, key, value, headers)| Owned { timestamp, key, value, headers });
    vec(record, 1..20)
}

fn build(records: &[Owned], codec: Compression) -> Bytes {
    let mut builder = BatchBuilder::with_capacity(0);
    for Owned { timestamp, key, value, headers } in records {
        let key = key.as_deref();
        let value = value.as_deref();
        let expected = builder.len() + builder.record_len(*timestamp, key, value, headers);
        assert!(!builder.try_push(expected - 1, *timestamp, key, value, headers));
        assert!(builder.try_push(expected, *timestamp, key, value, headers));
        assert_eq!(builder.len(), expected);
    }
    builder.finish(codec, None)
}

fn read(batch: Bytes) -> Result<Vec<(Offset, Owned)>, BatchError> {
    let records = Records::decode(batch, 1 << 20)?;
    let own = |record: RecordRef<'_>| {
        let share = |part| records.bytes().slice_ref(part);
        let headers = record.headers().map(|header| header.share(&records)).collect();
        let key = record.key.map(share);
        let value = record.value.map(share);
        (record.offset, Owned { timestamp: record.timestamp, key, value, headers })
    };
    records.iter().map(|record| record.map(own)).collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn records_read_back_as_built(records in records(), codec in select(&Compression::ALL[..])) {
        let built = build(&records, codec);
        let valid = validate(built.clone(), &Limits::default())?;
        prop_assert_eq!(valid.bytes().as_ptr(), built.as_ptr(), "a correct batch is not copied");
        prop_assert_eq!(valid.header().compression()?, codec);
        prop_assert_eq!(read(built)?, (0..).map(Offset).zip(records).collect::<Vec<_>>());
    }

    #[test]
    fn a_reader_resumes_at_any_record(records in records()) {
        let decoded = Records::decode(build(&records, Compression::None), 0)?;
        let mut position = 0;
        for index in 0..records.len() {
            prop_assert_eq!(decoded.iter_from(position).count(), records.len() - index);
            let (record, next) = decoded.read_at(position)?;
            prop_assert_eq!(record.offset, Offset(index as i64));
            position = next;
        }
        prop_assert_eq!(position, decoded.end_position());
        prop_assert!(decoded.read_at(position).is_err());
    }

    #[test]
    fn a_rewritten_batch_keeps_offsets_and_header_fields(
        records in records(),
        codec in select(&Compression::ALL[..]),
        keep: u32,
        horizon: Option<i64>,
    ) {
        let stamp = ProducerStamp { id: ProducerId(7), epoch: ProducerEpoch(3), base_sequence: 40 };
        let source = forge(&restamp(&build(&records, codec), Some(stamp))?, None, |header| {
            header.base_offset = Offset(1000);
            header.leader_epoch = LeaderEpoch(9);
        });
        let kept = |offset: Offset| keep >> (offset.0 - 1000) & 1 == 1;
        let decoded = Records::decode(source.clone(), 1 << 20)?;
        let mut header = *decoded.header();
        if let Some(horizon) = horizon {
            header.attributes |= BatchHeader::DELETE_HORIZON;
            header.base_timestamp = horizon;
        }
        let mut builder = BatchBuilder::rewriting(&header, 0);
        decoded.iter().flatten().filter(|record| kept(record.offset)).for_each(|r| builder.push_record(&r));
        let rewritten = builder.finish(codec, None);

        let batch = Batch::parse(&rewritten)?;
        batch.verify_crc()?;
        let fields = |h: &BatchHeader| (h.base_offset, h.last_offset(), h.leader_epoch, h.producer());
        prop_assert_eq!(fields(batch.header()), fields(&header));
        prop_assert_eq!(batch.header().delete_horizon(), horizon);
        let mut expected = read(source)?;
        expected.retain(|(offset, _)| kept(*offset));
        prop_assert_eq!(read(rewritten)?, expected);
    }

    #[test]
    fn whatever_passes_validation_can_be_read(
        records in records(),
        codec in select(&Compression::ALL[..]),
        mutations in vec(any::<(Index, u8)>(), 1..4),
        cut in option::weighted(0.2, any::<Index>()),
    ) {
        let original = build(&records, codec);
        let mut mutated = original.to_vec();
        for (at, byte) in mutations {
            *at.get_mut(&mut mutated) = byte;
        }
        mutated.truncate(cut.map_or(usize::MAX, |cut| cut.index(mutated.len())));
        if validate(mutated.clone().into(), &Limits::default()).is_ok() {
            prop_assert_eq!(&mutated[16..], &original[16..], "only unchecked fields may differ");
        }
        // With the checksum made right, the damage reaches the decoders.
        if BatchHeader::parse(&mutated).is_ok() {
            let forged = forge(&mutated, None, |_| ());
            let read = read(forged.clone());
            if let Ok(valid) = validate(forged, &Limits::default()) {
                prop_assert_eq!(read?.len(), valid.header().record_count as usize);
            }
        }
    }
}
