use anabranch_api::internal::RecordCount;
use anabranch_api::{NodeId, TopicId};
use anabranch_cluster::Image;
use anabranch_cluster::image::Topic;
use anabranch_log::{AppendContext, LogConfig, MemoryDisk, Store, StoreOptions};
use anabranch_record::{
    BatchBuilder, Compression, Header, Limits, Offset, ProducerEpoch, ProducerId, ProducerStamp, Records,
    batches, validate,
};

use super::cache::CACHE_BYTES;
use super::*;
use crate::log_ids::log_id;
use crate::read::Effort;
use crate::read::stored::{self, StoredRead};

const CODECS: [Compression; 5] =
    [Compression::None, Compression::Gzip, Compression::Snappy, Compression::Lz4, Compression::Zstd];

/// All that a reader can tell of a record.
#[derive(Clone, Debug, PartialEq)]
struct Seen {
    offset: i64,
    timestamp: i64,
    log_append_time: bool,
    leader_epoch: i32,
    key: Option<Vec<u8>>,
    value: Option<Vec<u8>>,
    headers: Vec<Header>,
}

struct Fixture {
    partition: Arc<Partition>,
    views: LaneViews,
    _store: Arc<Store>,
}

fn open(bytes: &bytes::Bytes) -> Vec<Seen> {
    let mut seen = Vec::new();
    for batch in batches(bytes).map(Result::unwrap) {
        batch.verify_crc().unwrap();
        let records = Records::decode(bytes.slice_ref(batch.as_bytes()), usize::MAX).unwrap();
        seen.extend(records.iter().map(Result::unwrap).map(|record| Seen {
            offset: record.offset.0,
            timestamp: record.timestamp,
            log_append_time: batch.header().is_log_append_time(),
            leader_epoch: batch.header().leader_epoch.0,
            key: record.key.map(Vec::from),
            value: record.value.map(Vec::from),
            headers: record.headers().map(|header| header.share(&records)).collect(),
        }));
    }
    seen
}

fn unbounded() -> Effort {
    Effort::blocking(usize::MAX)
}

impl Fixture {
    fn new() -> Self {
        let store = Store::open(Arc::new(MemoryDisk::new()), "/logs", StoreOptions::default()).unwrap();
        let id = PartitionId { topic: TopicId([1; 16]), index: 0 };
        let topic = Topic::new(id.topic, "t");
        let log = store.log(log_id(id), "t", LogConfig::default());
        let config = Arc::new(Image::default().topic_config(&topic));
        let leader_lease = Arc::new(crate::leader_lease::LeaderLease::new(Arc::default()));
        let partition = Arc::new(Partition::new(
            id,
            &topic,
            NodeId(1),
            log,
            config,
            leader_lease,
            Arc::new(crate::remote::Cache::new(Arc::default())),
        ));
        Self { partition, views: LaneViews::default(), _store: store }
    }

    fn append(&self, batch: bytes::Bytes, epoch: i32, now_ms: i64) {
        let log = &self.partition.log;
        let batch = validate(batch, &Limits { max_batch_bytes: usize::MAX, ..Limits::default() }).unwrap();
        log.append(&[batch], AppendContext { leader_epoch: LeaderEpoch(epoch), now_ms, writer_epoch: None })
            .remove(0)
            .unwrap();
        log.set_high_watermark(log.log_end_offset());
    }

    /// Appends this many megabytes under one key.
    fn fill(&self, key: &str, megabytes: usize) {
        let mut builder = BatchBuilder::with_capacity(0);
        (0..250).for_each(|_| builder.push(0, Some(key.as_bytes()), Some(&[7; 1000]), &[]));
        let batch = builder.finish(Compression::None, None);
        (0..4 * megabytes).for_each(|_| self.append(batch.clone(), 0, 0));
    }

    fn lanes(&self, count: usize) -> Vec<Lane> {
        let lanes = Lanes::new(count).unwrap();
        let view = Arc::new(View::new(
            &self.views,
            self.partition.clone(),
            LeaderEpoch(0),
            lanes,
            crate::read::Isolation::Uncommitted,
        ));
        (0..count).map(|slice| Lane { view: view.clone(), slice: slice as u8, keeps_codec: true }).collect()
    }

    fn end(&self) -> Offset {
        self.partition.log.log_end_offset()
    }

    fn source(&self) -> Vec<Seen> {
        let request = StoredRead {
            offsets: Offset::ZERO..self.end(),
            max_bytes: usize::MAX,
            min_one_batch: true,
            isolation: Isolation::Uncommitted,
            is_read_once: false,
            reads_ahead: false,
        };
        open(&stored::read(&self.partition, request).unwrap().0.bytes)
    }

    fn read(&self, lane: &Lane, mut at: Offset, max_bytes: usize, effort: &mut Effort) -> Vec<Seen> {
        let mut seen = Vec::new();
        while at < self.end() {
            let read = lane.read(at..self.end(), max_bytes, true, effort).unwrap();
            assert!(read.next_offset > at, "it stalled at {at}");
            for batch in batches(&read.batches).map(Result::unwrap) {
                let header = batch.header();
                assert!(header.record_count > 0 && header.producer().is_none() && header.base_offset >= at);
            }
            let records = open(&read.batches);
            assert!(read.batches.len() <= max_bytes || records.len() == 1);
            seen.extend(records);
            at = read.next_offset;
        }
        seen
    }

    fn write_at_random(&self, random: &mut fastrand::Rng) {
        let mut epoch = 0;
        let mut sequence = 0;
        for round in 0..random.i64(1..40) {
            let mut builder = BatchBuilder::with_capacity(0);
            for _ in 0..random.usize(1..30) {
                let key = match random.u8(..20) {
                    0..3 => None,
                    3 => Some(String::new()),
                    number => Some(format!("key-{number}")),
                };
                let value = (random.u8(..8) > 0).then(|| vec![random.u8(..); random.usize(..200)]);
                let header = Header { key: "h".into(), value: random.bool().then(|| "v".into()) };
                let timestamp = [round, -1, 1 << 40][random.usize(..20).saturating_sub(17)];
                builder.push(
                    timestamp,
                    key.as_deref().map(str::as_bytes),
                    value.as_deref(),
                    &vec![header; random.usize(..3)],
                );
            }
            let stamp = ProducerStamp { id: ProducerId(9), epoch: ProducerEpoch(0), base_sequence: sequence };
            sequence += builder.record_count() as i32;
            epoch += i32::from(random.u8(..6) == 0);
            let log = &self.partition.log;
            log.set_config(LogConfig { log_append_time: random.u8(..4) == 0, ..log.config() });
            self.append(builder.finish(CODECS[random.usize(..5)], Some(stamp)), epoch, round / 2);
        }
    }
}

fn slice_of(record: &Seen, lanes: usize) -> usize {
    Lanes::new(lanes).unwrap().slice_of(record.key.as_deref(), Offset(record.offset)).into()
}

#[test]
fn every_record_is_in_one_lane_unchanged_from_any_offset() {
    for seed in 0..40 {
        let fixture = Fixture::new();
        let random = &mut fastrand::Rng::with_seed(seed);
        fixture.write_at_random(random);
        let source = fixture.source();
        let count = [1, 2, 7, 16, 256][seed as usize % 5];
        let lanes = fixture.lanes(count);
        // Later passes go by the runs and gaps that earlier ones left.
        for from in [random.i64(0..=fixture.end().0), random.i64(0..=fixture.end().0), 0] {
            for (slice, lane) in lanes.iter().enumerate() {
                let max_bytes = [1, 700, 1 << 20][random.usize(..3)];
                let expected =
                    source.iter().filter(|one| one.offset >= from && slice_of(one, count) == slice);
                let found = fixture.read(lane, Offset(from), max_bytes, &mut unbounded());
                assert_eq!(
                    found,
                    Vec::from_iter(expected.cloned()),
                    "seed {seed}, lane {slice}, from {from}"
                );
            }
        }
    }
}

#[test]
fn lanes_that_read_together_decode_once_and_the_cache_is_bounded() {
    let fixture = Fixture::new();
    (0..8).for_each(|key| fixture.fill(&format!("key-{key}"), 1));
    let lanes = fixture.lanes(4);
    let first = fixture.read(&lanes[0], Offset::ZERO, 1 << 20, &mut unbounded()).len();
    let others =
        lanes[1..].iter().map(|lane| fixture.read(lane, Offset::ZERO, 1 << 20, &mut Effort::blocking(0)));
    assert_eq!(first + others.map(|records| records.len()).sum::<usize>(), 8000);

    fixture.fill("key-0", 80);
    lanes[0].count(Offset::ZERO..fixture.end(), &mut unbounded()).unwrap();
    assert_eq!(lanes[0].find(Offset::ZERO..fixture.end(), 1, &mut unbounded()).unwrap(), None);
    assert!((CACHE_BYTES / 2..=CACHE_BYTES).contains(&fixture.views.cache.bytes()));
    (0..50).for_each(|_| fixture.views.cache.tick());
    assert_eq!(fixture.views.cache.bytes(), 0);
}

#[test]
fn a_long_gap_is_scanned_once_for_all_the_lanes_that_it_is_in() {
    let fixture = Fixture::new();
    fixture.fill("hot", 20);
    let lanes = fixture.lanes(4);
    let everything = Offset::ZERO..fixture.end();
    let hot = usize::from(Lanes::new(4).unwrap().slice_of(Some(b"hot"), Offset::ZERO));
    let idle = &lanes[(hot + 1) % 4];
    let other = &lanes[(hot + 2) % 4];

    let mut reached = Vec::new();
    while let Some((offset, _)) =
        idle.find(everything.clone(), i64::MIN, &mut Effort::blocking(5 << 20)).unwrap()
    {
        reached.push(offset);
        (0..50).for_each(|_| fixture.views.cache.tick());
        assert!(reached.len() < 8 && reached.is_sorted_by(|a, b| a < b), "{reached:?}");
    }
    assert!(!reached.is_empty());
    (0..50).for_each(|_| fixture.views.cache.tick());
    // All that is left to scan are the short runs with which each search began.
    assert_eq!(other.find(everything, i64::MIN, &mut Effort::blocking(12 << 20)).unwrap(), None);
}

#[test]
fn a_record_that_only_fits_compressed_stays_compressed() {
    let fixture = Fixture::new();
    let mut builder = BatchBuilder::with_capacity(0);
    [10, 5 << 20, 10].into_iter().for_each(|size| builder.push(0, Some(b"k"), Some(&vec![0; size]), &[]));
    fixture.append(builder.finish(Compression::Lz4, None), 0, 0);
    let lane = fixture.lanes(1).remove(0);
    let read = lane.read(Offset::ZERO..fixture.end(), 16 << 20, true, &mut unbounded()).unwrap();
    assert!(read.batches.len() < 100_000 && open(&read.batches) == fixture.source());
    let read = lane.read(Offset::ZERO..fixture.end(), 16 << 20, true, &mut Effort::quick()).unwrap();
    assert_eq!((read.next_offset, read.stop), (Offset(0), ScanStop::NeedsDisk));
}

fn repeats_between(fixture: &Fixture, old: &[i64], new: &[i64], effort: &mut Effort) -> RecordCount {
    let places = |offsets| translate::Places { offsets, lanes: Lanes::new(offsets.len()).unwrap() };
    translate::count_repeats(&fixture.partition, &places(old), &places(new), fixture.end(), i64::MAX, effort)
        .unwrap()
}

#[test]
fn the_records_that_a_move_repeats_are_counted_or_estimated() {
    for seed in 0..20 {
        let fixture = Fixture::new();
        let random = &mut fastrand::Rng::with_seed(seed);
        fixture.write_at_random(random);
        let old = random.usize(1..7);
        let new = random.usize(1..7);
        let end = fixture.end();
        let mut places = |count| Vec::from_iter((0..count).map(|_| random.i64(0..=end.0)));
        let old_offsets = places(old);
        let new_offsets = places(new);
        let repeats = |one: &&Seen| {
            (new_offsets[slice_of(one, new)]..old_offsets[slice_of(one, old)]).contains(&one.offset)
        };
        let counted = repeats_between(&fixture, &old_offsets, &new_offsets, &mut unbounded());
        assert_eq!(
            (counted.records as usize, counted.estimated),
            (fixture.source().iter().filter(repeats).count(), false)
        );
    }
    let fixture = Fixture::new();
    fixture.fill("k", 1);
    let guess = repeats_between(&fixture, &[200, 1000], &[200], &mut Effort::blocking(0));
    assert_eq!((guess.records, guess.estimated), (400, true));
}

#[test]
fn the_readers_of_a_partition_end_their_pauses_together() {
    let fixture = Fixture::new();
    let lanes = fixture.lanes(2);
    let set_interval = |ms| fixture.views.fetch_interval_ms.store(ms, Ordering::Relaxed);
    set_interval(3_600_000);
    let end = lanes[0].join_pause().unwrap();
    assert_eq!(lanes[1].join_pause(), Some(end));
    set_interval(1000);
    assert!(lanes[1].join_pause().unwrap() < end);
    set_interval(0);
    assert_eq!(lanes[0].join_pause(), None);
}
