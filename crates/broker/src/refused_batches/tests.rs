use anabranch_api::TopicId;

use super::*;

const PARTITION: PartitionId = PartitionId { topic: TopicId([1; 16]), index: 0 };
const OUT_OF_ORDER: Result<(), ErrorCode> = Err(ErrorCode::OutOfOrderSequence);

fn stamp(epoch: i16, base_sequence: i32) -> ProducerStamp {
    ProducerStamp { id: ProducerId(7), epoch: ProducerEpoch(epoch), base_sequence }
}

/// Checks a batch of a producer that the log does not know.
fn check(refused: &RefusedBatches, stamp: ProducerStamp, now: Instant) -> Result<(), ErrorCode> {
    refused.check(PARTITION, stamp, || now, || false).map_err(|error| error.code())
}

fn having_refused(sequences: &[i32], now: Instant) -> RefusedBatches {
    let refused = RefusedBatches::default();
    for sequence in sequences {
        refused.remember(PARTITION, stamp(0, *sequence), now);
    }
    refused
}

fn image_with(name: &str, topic: TopicId) -> Image {
    let mut image = Image::default();
    image.topic_ids.insert(name.to_owned(), topic);
    image
}

#[test]
fn higher_sequences_wait_for_the_lowest_that_was_refused() {
    let now = Instant::now();
    let refused = having_refused(&[6, 5, 7], now);
    assert_eq!(check(&refused, stamp(0, 6), now), OUT_OF_ORDER);
    assert_eq!(check(&refused, ProducerStamp { id: ProducerId(8), ..stamp(0, 6) }, now), Ok(()));
    assert_eq!(check(&refused, stamp(0, 5), now), Ok(()));
    assert_eq!(check(&refused, stamp(0, 6), now), Ok(()));
    assert!(!refused.is_in_use.load(Ordering::Acquire));
}

#[test]
fn a_sequence_that_has_wrapped_is_the_higher_one() {
    let now = Instant::now();
    let refused = having_refused(&[i32::MAX, 0], now);
    assert_eq!(check(&refused, stamp(0, 0), now), OUT_OF_ORDER);
    assert_eq!(check(&refused, stamp(0, i32::MAX), now), Ok(()));
}

#[test]
fn the_wait_ends_once_the_log_knows_the_producer() {
    let now = Instant::now();
    assert_eq!(having_refused(&[5], now).check(PARTITION, stamp(0, 9), || now, || true), Ok(()));
}

#[test]
fn the_wait_ends_at_a_higher_epoch_and_a_lower_one_does_not_end_it() {
    let now = Instant::now();
    let refused = having_refused(&[5], now);
    assert_eq!(check(&refused, stamp(1, 9), now), Ok(()));

    refused.remember(PARTITION, stamp(2, 0), now);
    assert_eq!(check(&refused, stamp(1, 0), now), Err(ErrorCode::ProducerFenced));
    assert_eq!(check(&refused, stamp(2, 1), now), OUT_OF_ORDER);
}

#[test]
fn the_wait_ends_when_that_very_batch_is_refused_for_good() {
    let now = Instant::now();
    let refused = having_refused(&[5], now);
    refused.forget(PARTITION, stamp(0, 6));
    assert_eq!(check(&refused, stamp(0, 6), now), OUT_OF_ORDER);
    refused.forget(PARTITION, stamp(0, 5));
    assert_eq!(check(&refused, stamp(0, 6), now), Ok(()));
}

#[test]
fn the_wait_ends_five_minutes_after_the_last_try() {
    let start = Instant::now();
    let refused = having_refused(&[5], start);
    let retried = start + EXPIRY / 2;
    refused.remember(PARTITION, stamp(0, 5), retried);
    assert_eq!(check(&refused, stamp(0, 6), start + EXPIRY), OUT_OF_ORDER);
    assert_eq!(check(&refused, stamp(0, 6), retried + EXPIRY), Ok(()));
}

#[test]
fn a_refusal_for_an_unknown_name_holds_for_the_first_topic_to_take_that_name() {
    let now = Instant::now();
    let refused = RefusedBatches::default();
    refused.remember_by_name("t", 0, stamp(0, 5), now, Arc::default);
    refused.resolve_names(&image_with("t", PARTITION.topic));
    assert_eq!(check(&refused, stamp(0, 6), now), OUT_OF_ORDER);

    let successor = PartitionId { topic: TopicId([2; 16]), index: 0 };
    refused.resolve_names(&image_with("t", successor.topic));
    assert_eq!(refused.check(successor, stamp(0, 6), || now, || false), Ok(()));
}

#[test]
fn past_the_bound_only_a_very_first_batch_is_safe_to_take() {
    let now = Instant::now();
    let refused = RefusedBatches::default();
    for index in 1..=MAX_REFUSALS as i32 {
        refused.remember(PartitionId { index, ..PARTITION }, stamp(0, 0), now);
    }
    refused.remember(PARTITION, stamp(0, 0), now);
    assert_eq!(check(&refused, stamp(0, 1), now), Err(ErrorCode::Unavailable));
    assert_eq!(check(&refused, stamp(0, 0), now), Ok(()));
    assert_eq!(check(&refused, stamp(0, 1), now + EXPIRY), Ok(()));
    assert!(!refused.is_in_use.load(Ordering::Acquire));
}
