//! `compression.type`, the limits on a batch's size, and the records that a refusal names.

use anabranch_record::{BatchBuilder, Compression, MAX_BATCH_BYTES};
use anabranch_testkit::wire::requests::*;

use crate::cluster::{Target, start};

#[tokio::test]
async fn every_batch_is_stored_in_the_topics_codec() {
    let target = Target::start(1).await;
    let mut wire = target.wire().await;
    let value = "a value that repeats ".repeat(100);
    for stored in Compression::ALL {
        let name = if stored == Compression::None { "uncompressed" } else { stored.name() };
        let configs = [("compression.type", name), ("compression.lz4.level", "12")];
        let topic = Topic::create(&target, creatable(&target.name("codec"), 1, &configs)).await;
        for sent in Compression::ALL {
            assert_eq!(topic.write(&mut wire, 0, builder(&[&value]).finish(sent, None)).await.error_code, 0);
        }
        let read = topic.read(&mut wire, 0, 0).await;
        assert!(decoded(&read).iter().all(|batch| batch.header().compression() == Ok(stored)));
        assert_eq!(values(&read), [value.as_str(); 5]);
    }
}

#[tokio::test]
async fn a_batch_must_also_fit_once_it_is_in_the_topics_codec() {
    let (_target, mut wire, topic) =
        start(1, &[("compression.type", "uncompressed"), ("max.message.bytes", "1000")]).await;
    for (bytes, code) in [(900, 0), (1000, 10)] {
        let sent = builder(&[&"x".repeat(bytes)]).finish(Compression::Zstd, None);
        assert_eq!(topic.write(&mut wire, 0, sent).await.error_code, code);
    }
}

#[tokio::test]
async fn no_config_lets_in_a_batch_that_is_too_large_to_replicate() {
    let target = Target::anabranch(1).await;
    let configs = [("compression.type", "uncompressed"), ("max.message.bytes", "2147483647")];
    let topic = Topic::create(&target, creatable("large", 1, &configs)).await;
    let sent = builder(&[&"x".repeat(MAX_BATCH_BYTES)]).finish(Compression::Zstd, None);
    let refused = topic.write(&mut target.wire().await, 0, sent).await;
    assert!(
        refused.error_code == 10 && refused.error_message.unwrap().contains("whatever max.message.bytes")
    );
}

#[tokio::test]
async fn a_refusal_names_the_records_that_caused_it() {
    let (_target, mut wire, topic) = start(1, &[("cleanup.policy", "compact")]).await;
    for (codec, late, code) in [(Compression::None, None, 87), (Compression::Lz4, Some(55), 32)] {
        let mut builder = BatchBuilder::with_capacity(0);
        for index in 0..100 {
            let timestamp = now_ms() + if late == Some(index) { 31_536_000_000 } else { 0 };
            builder.push(timestamp, (index % 10 > 0).then_some(b"k"), Some(b"v"), &[]);
        }
        let refused = topic.write(&mut wire, 0, builder.finish(codec, None)).await;
        let blamed: Vec<_> = refused.record_errors.iter().map(|error| error.batch_index).collect();
        let expected = (0..100).filter(|index| index % 10 == 0 || late == Some(*index));
        assert_eq!((refused.error_code, blamed), (code, expected.collect()));
    }
}
