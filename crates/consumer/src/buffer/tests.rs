use anabranch_api::TopicId;
use anabranch_record::{BatchBuilder, BatchHeader, Compression, HEADER_LEN, Offset};

use super::*;
use crate::credit::Credit;

pub(crate) const CURSOR: u64 = 1;

pub(crate) fn add(buffer: &mut Buffer, partition: i32, offset: i64) -> SlotId {
    let mut slot =
        Slot::new(TopicPartition::new("t", partition), TopicId([0; 16]), Position::At(Place::new(offset)));
    slot.cursor = Some(CURSOR);
    buffer.add(slot)
}

pub(crate) fn at(base_offset: i64, batch: bytes::Bytes) -> bytes::Bytes {
    let header = BatchHeader { base_offset: Offset(base_offset), ..BatchHeader::parse(&batch).unwrap() };
    [&header.encode(), &batch[HEADER_LEN..]].concat().into()
}

/// Delivers one batch with these offsets, in a chunk that ends at `next_offset`.
fn deliver(
    buffer: &mut Buffer,
    id: SlotId,
    offsets: std::ops::Range<i64>,
    next_offset: i64,
    high_watermark: i64,
) {
    let mut builder = BatchBuilder::with_capacity(0);
    offsets.clone().for_each(|_| builder.push(0, None, Some(b""), &[]));
    let batches = at(offsets.start, builder.finish(Compression::None, None));
    let chunk = Chunk { batches, next_offset, loan: Credit::new(1).lend(0) };
    buffer.receive(id, CURSOR, chunk, high_watermark);
}

fn poll(buffer: &mut Buffer, max: usize) -> Vec<(i32, i64)> {
    let mut records = Vec::new();
    let _ = buffer.poll(max, Waker::noop(), &mut |record| records.push(record));
    assert!(records.iter().all(|record| record.key().is_none() && record.value() == Some(b"")));
    records.iter().map(|record| (record.partition(), record.offset())).collect()
}

pub(crate) fn finished(buffer: &Buffer, id: SlotId) -> i64 {
    buffer.slots[&id].finished.unwrap().offset
}

#[test]
fn a_record_is_finished_only_when_the_application_asks_for_more() {
    let mut buffer = Buffer::new(false);
    let id = add(&mut buffer, 0, 1);
    deliver(&mut buffer, id, 0..4, 9, 9);
    assert_eq!((poll(&mut buffer, 2), finished(&buffer, id)), (vec![(0, 1), (0, 2)], 1));
    assert_eq!((poll(&mut buffer, 2), finished(&buffer, id)), (vec![(0, 3)], 3));
    assert_eq!((poll(&mut buffer, 2), finished(&buffer, id)), (vec![], 9));
}

#[test]
fn abandoned_records_stay_unfinished() {
    let mut buffer = Buffer::new(false);
    let id = add(&mut buffer, 0, 0);
    deliver(&mut buffer, id, 0..4, 4, 4);
    poll(&mut buffer, 1);
    poll(&mut buffer, 2);
    buffer.abandon();
    buffer.restart(id, |slot| slot.suspended = true);
    assert_eq!(finished(&buffer, id), 1);
}

#[test]
fn taking_a_held_partitions_offset_once_does_not_account_for_its_records() {
    let mut buffer = Buffer::new(false);
    let id = add(&mut buffer, 0, 0);
    deliver(&mut buffer, id, 0..4, 4, 4);
    poll(&mut buffer, 1);
    buffer.restart(id, |slot| {
        slot.suspended = true;
        slot.unaccounted = false;
    });
    assert!(buffer.slots[&id].is_due());
    buffer.remove(id);
    assert!(buffer.must_rewind.is_some());
}

#[test]
fn one_call_expands_only_a_few_megabytes_of_compressed_batches() {
    let mut buffer = Buffer::new(false);
    let id = add(&mut buffer, 0, 0);
    for offset in 0..5 {
        let mut builder = BatchBuilder::with_capacity(0);
        builder.push(0, None, Some(&vec![0; 3 << 20]), &[]);
        let batches = at(offset, builder.finish(Compression::Lz4, None));
        buffer.receive(
            id,
            CURSOR,
            Chunk { batches, next_offset: offset + 1, loan: Credit::new(1).lend(0) },
            5,
        );
    }
    let mut taken = 0;
    while buffer.poll(100, Waker::noop(), &mut |_| taken += 1).is_ready() {
        assert!(buffer.slots[&id].place().unwrap().offset - finished(&buffer, id) <= 2);
    }
    assert_eq!(taken, 5);
}

#[test]
fn a_batch_that_expanded_far_is_used_up_before_another_is_opened() {
    let mut buffer = Buffer::new(false);
    for partition in 0..2 {
        let id = add(&mut buffer, partition, 0);
        let mut builder = BatchBuilder::with_capacity(0);
        (0..2).for_each(|_| builder.push(0, None, Some(&vec![0; 1 << 20]), &[]));
        let batches = builder.finish(Compression::Lz4, None);
        buffer.receive(id, CURSOR, Chunk { batches, next_offset: 2, loan: Credit::new(1).lend(0) }, 2);
    }
    let mut order = Vec::new();
    while buffer.poll(1, Waker::noop(), &mut |record| order.push(record.partition())).is_ready() {}
    assert_eq!(order, [0, 0, 1, 1]);
}

#[test]
fn partitions_take_turns() {
    let mut buffer = Buffer::new(false);
    for partition in 0..2 {
        let id = add(&mut buffer, partition, 0);
        deliver(&mut buffer, id, 0..2, 2, 2);
    }
    let order: Vec<_> = (0..4).flat_map(|_| poll(&mut buffer, 1)).collect();
    assert_eq!(order, [(0, 0), (1, 0), (0, 1), (1, 1)]);
}

#[test]
fn a_chunk_that_was_on_its_way_during_a_seek_is_dropped() {
    let mut buffer = Buffer::new(false);
    let id = add(&mut buffer, 0, 5);
    buffer.restart(id, |slot| slot.position = Position::At(Place::new(0)));
    deliver(&mut buffer, id, 5..7, 7, 7);
    assert_eq!((poll(&mut buffer, 9), buffer.slots[&id].wants_cursor_at()), (vec![], Some(0)));
}

#[test]
fn stopping_at_the_end_leaves_later_records_unread() {
    let mut buffer = Buffer::new(true);
    buffer.assignment_is_complete = true;
    let id = add(&mut buffer, 0, 0);
    deliver(&mut buffer, id, 0..2, 2, 2);
    deliver(&mut buffer, id, 2..4, 4, 4);
    assert_eq!(poll(&mut buffer, 9), [(0, 0), (0, 1)]);
    assert_eq!(buffer.poll(9, Waker::noop(), &mut drop), Poll::Ready(Ok(false)));
    assert_eq!(finished(&buffer, id), 2);
}
