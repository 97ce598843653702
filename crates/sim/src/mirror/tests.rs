//! What a copier makes of a source that no seed has: one that is old, damaged, or long out of reach.

use anabranch_api::internal::{RememberSource, SourcePosition};
use anabranch_broker::{Copier, CopyError, Want};
use anabranch_record::ProducerId;

use super::*;
use crate::world::World;

/// A copier at the leader, beside a source that only the test changes. Time stands still.
struct Bench {
    world: World,
    source: Source,
    copier: Copier,
    leader: usize,
    log: Arc<Log>,
}

impl Bench {
    fn new() -> Self {
        let mut world = World::new(0, false, false);
        world.set_up();
        let mut mirror = Mirror::create(&mut world.net, &mut world.metadata, 3);
        mirror.is_busy = false;
        mirror.forced_at_ms = Some(u64::MAX);
        world.mirror = Some(mirror);
        let (copier, leader, log) = Self::open(&mut world);
        Self { world, source: Source::new(), copier, leader, log }
    }

    /// Waits for a leader, whose own copier gets no answers.
    fn open(world: &mut World) -> (Copier, usize, Arc<Log>) {
        world.net.cuts.extend((0..world.brokers.len()).map(|id| (Address::Broker(id), Address::Mirror)));
        world.pass(5000);
        let partition = world.mirror.as_ref().unwrap().partition;
        let Some(Address::Broker(leader)) = leader_of(&world.metadata.image, partition) else {
            panic!("no leader")
        };
        let process = world.brokers[leader].process.as_ref().unwrap();
        let log = process.store.get(log_id(partition)).unwrap();
        (Copier::open(&process.replicas, partition).unwrap(), leader, log)
    }

    /// The leader hands over, and leaves word that it last had all of the source so long ago.
    fn hand_over(&mut self, behind_ms: i64) {
        let World { net, metadata, mirror: Some(mirror), .. } = &mut self.world else { unreachable!() };
        let heard_ms = net.wall_ms() - behind_ms;
        // The log has long outgrown it.
        let position = SourcePosition { heard_ms, caught_up_ms: heard_ms, ..SourcePosition::default() };
        let topic_id = mirror.partition.topic.to_bytes();
        metadata.alter(
            net,
            request(Edit::Remember(RememberSource { topic_id, partitions: [(0, position)].into() })),
        );
        mirror.source = self.source.clone();
        self.world.pass(1000);
        self.world.brokers[self.leader].stop(&mut self.world.net);
        (self.copier, self.leader, self.log) = Self::open(&mut self.world);
    }

    fn write(&mut self, producer: ProducerId) {
        self.source.write(&mut self.world.net, producer);
    }

    /// Starts afresh, as after a failure, and copies all that it can. `spoil` has each response's bytes.
    fn copy(&mut self, spoil: impl Fn(&mut Vec<u8>)) -> Result<(), CopyError> {
        self.copier.restart();
        for _ in 0..5 {
            match self.source.answer(self.copier.want(), usize::MAX) {
                Told::Ends(start, end) => self.copier.take_ends(start, end)?,
                Told::OutOfRange => self.copier.out_of_range(),
                Told::Records(mut records) => {
                    let mut bytes = records.batches.to_vec();
                    spoil(&mut bytes);
                    records.batches = bytes.into();
                    self.copier.take_records(records)?;
                }
            }
        }
        assert_eq!(self.copier.want(), Want::Records(self.log.log_end_offset()));
        Ok(())
    }

    #[track_caller]
    fn stops(&mut self, spoil: impl Fn(&mut Vec<u8>), cause: &str) {
        let end = self.log.log_end_offset();
        let outcome = self.copy(spoil);
        assert!(matches!(&outcome, Err(CopyError::Stop(reason)) if reason.contains(cause)), "{outcome:?}");
        assert_eq!(self.log.log_end_offset(), end);
    }
}

#[test]
fn old_formats_and_huge_batches_are_refused_by_name_and_damage_is_fetched_again() {
    const LENGTH_AT: usize = 8;
    const FORMAT_AT: usize = 16;
    let mut bench = Bench::new();
    bench.write(PLAIN_PRODUCER);
    bench.stops(|bytes| bytes[FORMAT_AT] = 0, "in message format 0");
    bench.stops(|bytes| bytes[FORMAT_AT] = 1, "in message format 1");
    bench.stops(|bytes| bytes[LENGTH_AT] = 3, "none may have over 32 MiB");
    let outcome = bench.copy(|bytes| *bytes.last_mut().unwrap() ^= 1);
    assert!(matches!(&outcome, Err(CopyError::Failed(error)) if error.code() == ErrorCode::CorruptBatch));
    assert_eq!(bench.log.log_end_offset(), Offset::ZERO);
    bench.copy(|_| ()).unwrap();
    assert_eq!(bench.log.log_end_offset(), bench.source.end);
}

#[test]
fn a_source_that_is_shorter_or_has_another_last_batch_has_diverged() {
    let mut bench = Bench::new();
    bench.write(PLAIN_PRODUCER);
    bench.copy(|_| ()).unwrap();
    bench.source = Source::new();
    bench.stops(|_| (), "ends at offset 0 there");
    (0..4).for_each(|_| bench.write(PLAIN_PRODUCER));
    bench.stops(|_| (), "is not the one that was copied");
}

/// A partition's old fetcher and its new one overlap when the source's leaders move.
#[test]
fn an_end_that_another_copier_has_passed_since_it_was_asked_for_is_no_divergence() {
    let mut bench = Bench::new();
    bench.write(PLAIN_PRODUCER);
    let replicas = &bench.world.brokers[bench.leader].process.as_ref().unwrap().replicas;
    let mut late = Copier::open(replicas, bench.world.mirror.as_ref().unwrap().partition).unwrap();
    assert_eq!(late.want(), Want::Ends);
    let old_end = bench.source.end;

    bench.write(PLAIN_PRODUCER);
    bench.copy(|_| ()).unwrap();
    assert_eq!(late.want(), Want::Ends);
    assert_eq!(late.take_ends(Offset::ZERO, old_end), Ok(()));
    assert_eq!(late.want(), Want::Ends);
    assert!(matches!(late.take_ends(Offset::ZERO, old_end), Err(CopyError::Stop(_))));
}

#[test]
fn a_gap_costs_no_checkpoint_and_stops_a_copy_that_may_have_missed_tombstones() {
    let mut bench = Bench::new();
    for _ in 0..3 {
        bench.write(PLAIN_PRODUCER);
        bench.source.end += 10;
    }
    bench.write(PLAIN_PRODUCER);
    bench.copy(|_| ()).unwrap();
    assert_eq!((bench.log.log_end_offset(), bench.log.awaits_checkpoint()), (bench.source.end, false));

    bench.hand_over(101 * 86_400_000);
    bench.source.end += 10;
    bench.write(PLAIN_PRODUCER);
    bench.stops(|_| (), "behind for longer than delete.retention.ms");
}

#[test]
fn an_open_transaction_that_compaction_has_removed_with_its_marker_is_aborted() {
    let mut bench = Bench::new();
    bench.write(ProducerId(8));
    let marker_offset = bench.source.end;
    bench.source.end_transactions(&mut bench.world.net);
    bench.write(PLAIN_PRODUCER);
    let first_size = bench.source.batches.first_key_value().unwrap().1.1.len();
    let cut_before_marker = |bytes: &mut Vec<u8>| bytes.truncate(if bytes[7] == 0 { first_size } else { 0 });
    bench.copy(cut_before_marker).unwrap();
    assert!(bench.log.has_open_transaction());

    bench.source.batches.retain(|last, _| *last > marker_offset);
    bench.copy(|_| ()).unwrap();
    assert_eq!((bench.log.log_end_offset(), bench.log.has_open_transaction()), (bench.source.end, false));
}
