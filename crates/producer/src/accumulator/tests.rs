use anabranch_api::{NodeId, TopicId};
use anabranch_client::routing::{BrokerAddress, Leader};

use super::*;

fn accumulator(batch_bytes: usize, buffer_bytes: usize) -> Accumulator {
    let mut accumulator = Accumulator::new(Settings { batch_bytes, buffer_bytes, ..Settings::default() });
    let leader = Leader { broker: BrokerAddress { id: NodeId(1), address: String::new() }, epoch: 0 };
    let route = Route {
        id: TopicId([1; 16]),
        max_batch_bytes: 10_000,
        leaders: vec![Some(leader); 3],
        brokers: Vec::new(),
    };
    accumulator.set_route("t", route);
    accumulator
}

#[test]
fn keyless_records_fill_a_batch_and_then_move_to_the_next_partition() {
    let mut accumulator = accumulator(2000, 1 << 20);
    for _ in 0..100 {
        accumulator.append(&Record::new("t").value(&[0; 100]), 0).unwrap();
    }
    let closed = &accumulator.closed;
    assert_eq!(closed.len(), 5);
    assert!(closed.iter().all(|batch| (1891..=2000).contains(&batch.builder.len())));
    assert!(closed.windows(2).all(|pair| pair[1].key.partition == (pair[0].key.partition + 1) % 3));
}

#[test]
fn a_full_batch_still_fits_the_topic_in_any_codec() {
    let mut random = fastrand::Rng::with_seed(1);
    for codec in Compression::ALL {
        let mut accumulator = accumulator(10_000, 1 << 20);
        while accumulator.closed.is_empty() {
            let value: Vec<u8> = (0..1095).map(|_| random.u8(..)).collect();
            accumulator.append(&Record::new("t").value(&value), 0).unwrap();
        }
        let batch = accumulator.closed.remove(0).builder;
        assert!(batch.len() <= 8750 && batch.finish(codec, None).len() <= 10_000, "{codec:?}");
    }
}

#[test]
fn keyless_records_avoid_partitions_with_no_leader() {
    for led in 0..3 {
        let mut accumulator = accumulator(1, 1 << 20);
        let mut route = (*accumulator.topics[0].route).clone();
        (0..3).filter(|partition| *partition != led).for_each(|partition| route.leaders[partition] = None);
        accumulator.topics[0].turn = 0;
        accumulator.set_route("t", route);
        (0..3).for_each(|_| drop(accumulator.append(&Record::new("t"), 0).unwrap()));
        assert!(
            accumulator.closed.len() == 3
                && accumulator.closed.iter().all(|batch| batch.key.partition == led)
        );
    }
}

#[test]
fn records_past_the_memory_limit_wait_until_some_is_released() {
    let mut accumulator = accumulator(1000, 4000);
    let record = Record::new("t").value(&[0; 900]);
    let taken = std::iter::repeat_with(|| accumulator.append(&record, 0)).take_while(Result::is_ok).count();
    assert_eq!(taken, 4);
    assert!(matches!(accumulator.append(&record, 0), Err(Refusal::NoMemory)));
    accumulator.release(1000, &mut BufferPool::default());
    assert!(accumulator.append(&record, 0).is_ok());
}

#[test]
fn full_batches_wake_an_idle_driver_at_once_and_a_busy_one_when_they_fill_a_request() {
    let mut accumulator = accumulator(4000, 1 << 20);
    let batches_until_news = |accumulator: &mut Accumulator, in_pipeline| {
        accumulator.take_closed(in_pipeline);
        accumulator.take_closed(in_pipeline);
        accumulator.news = false;
        while !accumulator.news {
            accumulator.append(&Record::new("t").value(&[0; 4096 - HEADER_LEN - 9]), 0).unwrap();
        }
        accumulator.closed.len()
    };
    assert_eq!(batches_until_news(&mut accumulator, 0), 1);
    assert_eq!(batches_until_news(&mut accumulator, 1), 64);
    assert_eq!(batches_until_news(&mut accumulator, 0), 1);
}

#[test]
fn buffers_are_used_again_within_the_memory_limit_and_an_idle_producer_keeps_none() {
    const BATCH: usize = 128 << 10;
    let mut accumulator = accumulator(BATCH, 3 * BATCH);
    let route = Route { max_batch_bytes: 1 << 20, ..(*accumulator.topics[0].route).clone() };
    accumulator.set_route("t", route);
    let value = vec![0; BATCH - 200];
    let deliver = |accumulator: &mut Accumulator, partition| {
        accumulator.close(Key { topic: 0, partition });
        let batch = accumulator.take_closed(0).remove(0);
        let mut buffer_pool = BufferPool::default();
        let bytes = batch.builder.finish(Compression::None, None);
        let address = bytes.as_ptr();
        buffer_pool.keep(bytes);
        accumulator.release(batch.charged_bytes, &mut buffer_pool);
        address
    };
    let append = |accumulator: &mut Accumulator, partition, value: &[u8]| {
        drop(accumulator.append(&Record::new("t").partition(partition).value(value), 0).unwrap())
    };
    (0..3).for_each(|partition| append(&mut accumulator, partition, &value));
    let first = deliver(&mut accumulator, 0);
    assert_eq!(accumulator.buffer_pool.bytes(), BATCH);
    append(&mut accumulator, 0, &value);
    assert_eq!(accumulator.buffer_pool.bytes(), 0);
    assert_eq!(deliver(&mut accumulator, 0), first);

    accumulator.topics[0].partitions[0].last_bytes = 0;
    append(&mut accumulator, 0, &[0]);
    assert_eq!(accumulator.buffer_pool.bytes(), 0, "the small batch took part of the spare's room");
    let held =
        [0, 1, 2].map(|partition| (deliver(&mut accumulator, partition), accumulator.buffer_pool.bytes()).1);
    assert_eq!(held, [0, BATCH, 0]);
}

#[test]
fn a_record_that_can_never_be_sent_is_refused_with_the_limit() {
    let mut accumulator = accumulator(1000, 4000);
    let mut refusal = |record: Record| match accumulator.append(&record, 0) {
        Err(Refusal::OffRoute(error) | Refusal::Invalid(error)) => error.to_string(),
        other => panic!("{other:?}"),
    };
    assert!(refusal(Record::new("t").value(&[0; 10_000])).contains("max.message.bytes (10000)"));
    assert!(refusal(Record::new("t").value(&[0; 5000])).contains("buffer_bytes (4000)"));
    assert!(refusal(Record::new("t").partition(3)).contains("no partition 3"));
}
