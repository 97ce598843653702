//! Several registries over one log that loses requests and answers, delays writes, changes leaders and is compacted.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anabranch_api::v1::SchemaEntry;
use anabranch_api::{Error, ErrorCode, Result, message};
use anabranch_catalog::{Catalog, Change, Chunk, Code, Log, Store, StoredEntry, WritableLog, rules};
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::proposal;

#[derive(Debug, Default)]
struct Topic {
    random: fastrand::Rng,
    entries: BTreeMap<i64, String>,
    end_offset: i64,
    leader_epoch: u32,
    /// Every entry, applied as it was appended.
    uncompacted: Catalog,
    /// Writes whose senders were told that they failed.
    delayed: Vec<Change>,
    is_calm: bool,
    lost_races: usize,
    late_writes: usize,
}

impl Topic {
    fn happens(&mut self, percent: u8) -> bool {
        !self.is_calm && self.random.u8(..100) < percent
    }

    fn append(&mut self, change: &Change) -> Result<()> {
        if change.expected_offset != self.end_offset {
            self.lost_races += 1;
            return Err(Error::new(ErrorCode::UnexpectedOffset, "another write was first"));
        }
        for json in &change.entries {
            self.uncompacted.apply(StoredEntry::decode(json).unwrap().entry);
            self.entries.insert(self.end_offset, json.clone());
            self.end_offset += 1;
        }
        Ok(())
    }

    fn compact(&mut self) {
        let key = |json: &str| StoredEntry::decode(json).unwrap().entry.key();
        let last: HashMap<_, _> = self.entries.iter().map(|(offset, json)| (key(json), *offset)).collect();
        self.entries.retain(|offset, json| last[&key(json)] == *offset);
    }
}

#[derive(Clone, Debug)]
struct Network(Arc<Mutex<Topic>>);

impl Network {
    /// One way of a call.
    async fn cross(&self) -> Result<()> {
        let delay_ms = self.0.lock().random.u64(1..20);
        sleep(Duration::from_millis(delay_ms)).await;
        let mut topic = self.0.lock();
        if topic.happens(20)
            && let Some(late) = topic.delayed.pop()
        {
            topic.late_writes += usize::from(topic.append(&late).is_ok());
        }
        if topic.happens(3) {
            topic.compact();
        }
        topic.leader_epoch += u32::from(topic.happens(1));
        if topic.happens(3) { Err(Error::new(ErrorCode::TimedOut, "it was lost")) } else { Ok(()) }
    }
}

impl Log for Network {
    async fn read(&self, offset: i64) -> Result<Chunk> {
        self.cross().await?;
        let chunk = {
            let topic = self.0.lock();
            let entries = topic.entries.range(offset..).take(16);
            let entries = Vec::from_iter(
                entries.map(|(offset, json)| message!(SchemaEntry { offset: *offset, json: json.clone() })),
            );
            let next_offset = entries.last().map_or(offset, |last| last.offset + 1);
            message!(Chunk {
                entries,
                next_offset,
                end_offset: topic.end_offset,
                generation: topic.leader_epoch.to_string()
            })
        };
        self.cross().await.map(|()| chunk)
    }
}

impl WritableLog for Network {
    async fn append(&self, change: &Change) -> Result<()> {
        self.cross().await?;
        let appended = {
            let mut topic = self.0.lock();
            if topic.happens(15) {
                topic.delayed.push(change.clone());
                return Err(Error::new(ErrorCode::TimedOut, "it is delayed"));
            }
            topic.append(change)
        };
        self.cross().await.and(appended)
    }
}

/// What clients were told.
#[derive(Default)]
struct Told {
    schemas: HashMap<i32, String>,
    versions: HashMap<(String, i32), i32>,
}

async fn act(stores: &[Store<Network>], mut random: fastrand::Rng, told: &Mutex<Told>) {
    for _ in 0..12 {
        let store = random.choice(stores).unwrap();
        let is_kept = random.bool();
        let subject = format!("{}-{}", if is_kept { "kept" } else { "deleted" }, random.u8(..2));
        if !is_kept && random.bool() {
            let is_permanent = random.bool();
            let _ =
                store.change("", move |catalog| rules::delete_subject(catalog, &subject, is_permanent)).await;
            continue;
        }
        let sent = proposal(
            &subject,
            &format!(r#"{{"name": "f{}", "type": "int", "default": 0}}"#, random.u8(..20)),
        );
        let registered = match store.change("", move |catalog| rules::register(catalog, &sent, None)).await {
            Err(refusal) if matches!(refusal.code, Code::StoreFailed | Code::TimedOut) => continue,
            registered => registered.unwrap(),
        };
        let id = registered.schema.id;
        let text = &registered.schema.definition.text;
        assert_eq!(
            told.lock().schemas.entry(id).or_insert_with(|| text.clone()),
            text,
            "id {id} was given twice"
        );
        let place = (subject, registered.version.number);
        assert_eq!(*told.lock().versions.entry(place.clone()).or_insert(id), id, "{place:?} was given twice");
        if let (true, Ok(other)) = (is_kept, random.choice(stores).unwrap().refresh().await) {
            assert_eq!(
                other.catalog.schema(id),
                Some(&registered.schema),
                "another registry lacks what was answered"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn registries_that_race_over_a_faulty_log_agree_and_give_nothing_twice() {
    let mut lost_races = 0;
    let mut late_writes = 0;
    for seed in 0..60 {
        println!("seed {seed}");
        let mut random = fastrand::Rng::with_seed(seed);
        let network = Network(Arc::new(Mutex::new(Topic { random: random.fork(), ..Topic::default() })));
        let stores = [(); 3].map(|()| Store::new(network.clone()));
        let told = Mutex::default();
        join_all((0..6).map(|_| act(&stores, random.fork(), &told))).await;

        network.0.lock().is_calm = true;
        network.0.lock().compact();
        let expected = network.0.lock().uncompacted.clone();
        sleep(Duration::from_millis(1)).await;
        for store in stores.iter().chain([&Store::new(network.clone())]) {
            assert_eq!(store.refresh().await.unwrap().catalog, expected);
        }
        for ((subject, number), id) in
            told.lock().versions.iter().filter(|((subject, _), _)| subject.starts_with("kept"))
        {
            assert!(
                expected.uses_in(*id, subject).any(|version| version.number == *number),
                "{subject} lost {number}"
            );
        }
        lost_races += network.0.lock().lost_races;
        late_writes += network.0.lock().late_writes;
    }
    assert!(
        lost_races > 100 && late_writes > 20,
        "{lost_races} races were lost, and {late_writes} writes came late"
    );
}
