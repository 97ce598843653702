//! The stores against openraft's own suite, and across reopening and damage, which it leaves out.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use anabranch_api::NodeId;
use openraft::impls::leader_id_adv::LeaderId;
use openraft::testing::log::{StoreBuilder, Suite};
use openraft::{EntryPayload, StorageError};
use tempfile::TempDir;

use super::disk::{self, Disk};
use super::types::{Entry, LogId, Vote};
use super::*;

fn roomy() -> Space {
    Space::new(|_| Ok(u64::MAX))
}

fn log_id(index: u64) -> LogId {
    LogId::new(LeaderId { term: 1, node_id: 1 }, index)
}

fn entry(index: u64, bytes: usize) -> Entry {
    Entry { log_id: log_id(index), payload: EntryPayload::Normal(Proposal(vec![b'x'; bytes].into())) }
}

fn filled(entries: u64) -> TempDir {
    let dir = TempDir::new().unwrap();
    let mut disk = Disk::open(dir.path()).unwrap();
    for index in 0..entries {
        disk.append(vec![entry(index, 100)]).unwrap();
    }
    dir
}

fn open_sled(dir: &Path) -> sled::Db {
    disk::open_sled(&dir.join("log"), &dir.join("log/db")).unwrap()
}

fn refusal(dir: &Path) -> String {
    let message = Disk::open(dir).err().expect("the store is refused").to_string();
    assert!(message.starts_with(&format!("{} is damaged", dir.join("log/db").display())), "{message}");
    message
}

struct Stores;

impl StoreBuilder<Types, LogStore, Machine, TempDir> for Stores {
    async fn build(&self) -> Result<(TempDir, LogStore, Machine), StorageError<Types>> {
        let dir = TempDir::new().unwrap();
        let log = LogStore::open(dir.path().to_owned(), roomy()).await.unwrap();
        let machine = Machine::open(dir.path(), roomy()).await.unwrap();
        Ok((dir, log, machine))
    }
}

#[tokio::test]
async fn the_stores_pass_openrafts_suite() {
    Suite::test_all(Stores).await.unwrap();
}

#[test]
fn the_vote_entries_and_cuts_survive_reopening() {
    let dir = filled(10);
    let vote = Vote::new_committed(7, 2);
    let large = entry(8, 1 << 20);
    let mut disk = Disk::open(dir.path()).unwrap();
    let store = disk.store();
    disk.save_vote(vote).unwrap();
    disk.purge(log_id(5)).unwrap();
    disk.truncate(8).unwrap();
    disk.append(vec![large.clone()]).unwrap();
    drop(disk);

    let disk = Disk::open(dir.path()).unwrap();
    assert_eq!((disk.store(), disk.vote(), disk.purged()), (store, Some(vote), Some(log_id(5))));
    assert_eq!(disk.read(0..100, usize::MAX).unwrap(), [entry(6, 100), entry(7, 100), large]);
}

#[test]
fn a_read_stops_at_its_byte_limit_but_returns_at_least_one_entry() {
    let dir = filled(10);
    let disk = Disk::open(dir.path()).unwrap();
    assert_eq!(disk.read(0..10, 400).unwrap().len(), 3);
    assert_eq!(disk.read(4..10, 1).unwrap(), [entry(4, 100)]);
}

#[test]
fn purged_entries_give_their_space_back() {
    let dir = filled(0);
    let mut disk = Disk::open(dir.path()).unwrap();
    for index in 0..160 {
        disk.append(vec![entry(index, 200 << 10)]).unwrap();
        if index % 4 == 3 {
            disk.purge(log_id(index - 1)).unwrap();
        }
    }
    assert_eq!(fs::read_dir(dir.path().join("log/blobs")).unwrap().count(), 0);
    let bytes = fs::metadata(dir.path().join("log/db")).unwrap().len();
    assert!(bytes < 12 << 20, "31 MiB were written, and {bytes} bytes remain");
}

#[test]
fn an_entry_that_fails_its_checksum_is_refused_by_name() {
    let dir = filled(5);
    let db = open_sled(dir.path());
    let mut value = db.get(disk::entry_key(3)).unwrap().unwrap().to_vec();
    value[50] ^= 1;
    db.insert(disk::entry_key(3), value).unwrap();
    db.flush().unwrap();
    drop(db);
    assert!(refusal(dir.path()).contains("log entry 3 fails its checksum"));
}

#[test]
fn a_missing_entry_is_refused_by_name() {
    let dir = filled(5);
    let db = open_sled(dir.path());
    db.remove(disk::entry_key(2)).unwrap();
    db.flush().unwrap();
    drop(db);
    assert!(refusal(dir.path()).contains("log entry 2 is missing"));
}

#[test]
fn damage_that_sled_takes_for_a_torn_tail_is_refused_unless_it_was_never_synced() {
    let dir = filled(5);
    let marker = dir.path().join("log.synced");
    let before_the_last_write = fs::read(&marker).unwrap();
    let last = Entry { log_id: log_id(5), payload: EntryPayload::Normal(Proposal("the last write".into())) };
    Disk::open(dir.path()).unwrap().append(vec![last]).unwrap();

    let path = dir.path().join("log/db");
    let mut bytes = fs::read(&path).unwrap();
    let position = bytes.windows(14).position(|window| window == b"the last write").unwrap();
    bytes[position] ^= 1;
    fs::write(&path, bytes).unwrap();
    assert!(refusal(dir.path()).contains("6 of the 7 writes"));

    fs::write(&marker, before_the_last_write).unwrap();
    assert_eq!(Disk::open(dir.path()).unwrap().last_log_id().unwrap(), Some(log_id(4)));
}

/// After a failed sync, only writing a page again gets it to the disk.
#[test]
fn opening_writes_sleds_files_again() {
    let dir = filled(2);
    // sled itself never changes this one.
    let file = fs::File::open(dir.path().join("log/conf")).unwrap();
    file.set_modified(std::time::UNIX_EPOCH).unwrap();
    assert_eq!(Disk::open(dir.path()).unwrap().last_log_id().unwrap(), Some(log_id(1)));
    assert!(file.metadata().unwrap().modified().unwrap() > std::time::UNIX_EPOCH);
}

#[test]
fn a_torn_marker_is_rebuilt() {
    let dir = filled(2);
    fs::write(dir.path().join("log.synced"), [7; 100]).unwrap();
    assert_eq!(Disk::open(dir.path()).unwrap().last_log_id().unwrap(), Some(log_id(1)));
    assert_eq!(frame::open(b"", &fs::read(dir.path().join("log.synced")).unwrap()), Ok(3_u64));
}

async fn lone_leader(dir: &Path, space: Space) -> (Node, Term) {
    let config = Config::new(NodeId(1), dir, [(NodeId(1), "127.0.0.1:0".to_owned())].into());
    let node = Node::start(&config, space, None, 0).await.unwrap();
    node.found_or_join().await;
    let term = node.elected().await;
    node.barrier(term).await.unwrap();
    (node, term)
}

fn delta(version: u64, next_producer_id: i64) -> pb::Delta {
    let change = pb::Change { change: Some(pb::change::Change::NextProducerId(next_producer_id)) };
    pb::Delta { version, changes: vec![change] }
}

#[tokio::test]
async fn a_delta_from_a_stale_image_changes_nothing_then_or_on_replay() {
    let dir = TempDir::new().unwrap();
    let (node, _) = lone_leader(dir.path(), roomy()).await;
    node.commit(&delta(1, 10)).await.unwrap();
    assert!(node.commit(&delta(1, 20)).await.unwrap_err().is_retriable());
    assert_eq!(node.applied().image().next_producer_id, 10);
    node.stop().await;

    let (node, _) = lone_leader(dir.path(), roomy()).await;
    assert_eq!(node.applied().image().next_producer_id, 10);
}

#[tokio::test]
async fn without_room_a_node_starts_refuses_changes_and_recovers() {
    let dir = TempDir::new().unwrap();
    let free = Arc::new(AtomicU64::new(1000));
    let gauge = free.clone();
    let (node, term) = lone_leader(dir.path(), Space::new(move |_| Ok(gauge.load(Ordering::Relaxed)))).await;
    assert_eq!(node.commit(&delta(1, 10)).await.unwrap_err().code(), ErrorCode::DiskFull);
    node.barrier(term).await.unwrap();

    free.store(2 << 20, Ordering::Relaxed);
    node.commit(&delta(1, 10)).await.unwrap();
}

#[tokio::test]
async fn a_snapshot_that_cannot_be_written_leaves_raft_running() {
    let dir = TempDir::new().unwrap();
    fs::create_dir(dir.path().join("snapshot.tmp")).unwrap();
    let (node, _) = lone_leader(dir.path(), roomy()).await;
    for version in 1..=3 {
        node.raft.trigger().snapshot().await.unwrap();
        node.commit(&delta(version, 10)).await.unwrap();
    }
    assert!(!dir.path().join("snapshot").exists());
}
