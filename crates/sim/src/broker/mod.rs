//! A broker's machine: its disk in memory, its clock, and what can go wrong with them.

mod copying;
mod process;

use std::sync::Arc;

use anabranch_api::NodeId;
use anabranch_broker::{Replicas, Setup, TICK};
use anabranch_log::{MemoryDisk, Store, StoreOptions};
use anabranch_record::Offset;
use anabranch_server::SessionListener;

pub(crate) use self::process::Process;
use crate::cases::Case;
use crate::clock::MachineClock;
use crate::net::{Address, Message, Net};
use crate::session::Session;

/// Clients' writes are refused with less than this free.
pub(crate) const MIN_FREE_BYTES: u64 = 1 << 20;

#[derive(Debug)]
pub(crate) struct Broker {
    pub(crate) id: usize,
    pub(crate) directory: Directory,
    /// A copy of the directory, and the epoch of the session in which it was taken, or 0.
    snapshot: Option<(Directory, u64)>,
    /// The snapshot has been put back, and the broker has not registered since.
    pub(crate) restored_from_epoch: Option<u64>,
    pub(crate) clock: MachineClock,
    pub(crate) has_full_disk: bool,
    /// The next sync that has anything to write fails, and the process then ends.
    pub(crate) fails_next_sync: bool,
    pub(crate) process: Option<Process>,
}

/// A broker's data directory.
#[derive(Debug)]
pub(crate) struct Directory {
    id: u64,
    pub(crate) disk: MemoryDisk,
    clean_stop_epoch: u64,
    stored_version: u64,
}

impl Directory {
    fn new(net: &mut Net) -> Self {
        Self { id: net.unique(), disk: MemoryDisk::new(), clean_stop_epoch: 0, stored_version: 0 }
    }
}

impl Broker {
    pub(crate) fn new(net: &mut Net, id: usize) -> Self {
        let after_ms = net.random.u64(..TICK.as_millis() as u64);
        net.remind(Address::Broker(id), after_ms, Message::Tick);
        Self {
            id,
            directory: Directory::new(net),
            snapshot: None,
            restored_from_epoch: None,
            clock: net.clock.of_another_machine(),
            has_full_disk: false,
            fails_next_sync: false,
            process: None,
        }
    }

    pub(crate) fn start(&mut self, net: &mut Net) {
        if self.process.is_some() {
            return;
        }
        let options = StoreOptions {
            checkpoint_interval_ms: net.random.i64(1000..20_000),
            journal_min_logs: net.random.usize(1..3),
            write_behind_bytes: 2000,
            journal_file_bytes: 40_000,
            scrub_bytes_per_second: 0,
            aborted_per_page: 1,
            ..StoreOptions::default()
        };
        let Directory { id: directory_id, ref disk, clean_stop_epoch, stored_version } = self.directory;
        let store = Store::open(Arc::new(disk.clone()), "/logs", options).expect("the store opens");
        let address = Address::Broker(self.id);
        let clock = self.clock.for_process(net.unique());
        let setup = Setup {
            writers: 1,
            clock: clock.clone(),
            min_free_bytes: MIN_FREE_BYTES,
            reserve: None,
            stored_version: Some(stored_version),
            journal_salt: self.id as u64,
        };
        let replicas = Arc::new(Replicas::new(NodeId(self.id as i32), store.clone(), setup));
        // As the scrub would in time.
        store
            .logs()
            .iter()
            .for_each(|log| crate::checks::read_all(log, Offset::ZERO, Offset::MAX, |_, _| ()));
        let session =
            Session::new(net, address, directory_id, clean_stop_epoch, Some(replicas.clone()), clock);
        self.process = Some(Process::new(address, store, replicas, session));
    }

    /// Ends the process, and keeps the page cache.
    pub(crate) fn kill(&mut self, net: &mut Net) {
        self.process = None;
        net.close_all_of(Address::Broker(self.id));
    }

    pub(crate) fn cut_power(&mut self, net: &mut Net) {
        self.kill(net);
        let disk = &self.directory.disk;
        self.directory.disk = match net.random.bool() {
            true => disk.after_power_loss(),
            false => disk.after_partial_power_loss(|choices| net.random.usize(..choices)),
        };
        self.free_disk();
    }

    pub(crate) fn wipe(&mut self, net: &mut Net) {
        self.kill(net);
        self.directory = Directory::new(net);
        self.snapshot = None;
        self.has_full_disk = false;
    }

    /// Copies the directory, as a snapshot of the file system or of the device beneath it would.
    pub(crate) fn take_snapshot(&mut self, net: &mut Net) {
        let disk = &self.directory.disk;
        let disk = if net.random.bool() { disk.snapshot() } else { disk.after_power_loss() };
        let epoch = self.process.as_ref().map_or(0, |process| process.session.epoch);
        self.snapshot = Some((Directory { disk, ..self.directory }, epoch));
    }

    pub(crate) fn has_snapshot(&self) -> bool {
        self.snapshot.is_some()
    }

    /// The broker is stopped, either way, and its directory is put back from the snapshot.
    pub(crate) fn put_snapshot_back(&mut self, net: &mut Net) {
        if net.random.bool() {
            self.stop(net)
        } else {
            self.kill(net)
        }
        let (directory, epoch) = self.snapshot.take().expect("there is a snapshot");
        self.directory = directory;
        self.restored_from_epoch = Some(epoch);
        self.free_disk();
    }

    /// Leaves room only for the cluster's own writes.
    pub(crate) fn fill_disk(&mut self) {
        let disk = &self.directory.disk;
        disk.set_capacity(Some(disk.used_bytes() + MIN_FREE_BYTES / 2));
        self.has_full_disk = true;
    }

    pub(crate) fn free_disk(&mut self) {
        self.directory.disk.set_capacity(None);
        self.has_full_disk = false;
    }

    pub(crate) fn stop(&mut self, net: &mut Net) {
        if let Some(Process { store, replicas, session, .. }) = &self.process {
            session.beat(net, true);
            replicas.end_session();
            self.directory.clean_stop_epoch = if store.close().is_ok() { replicas.last_epoch() } else { 0 };
        }
        self.kill(net);
    }

    fn fail_sync(&mut self, net: &mut Net) {
        let Some(process) = &self.process else { return };
        let count_offline =
            || process.store.logs().iter().filter(|log| log.offline_reason().is_some()).count();
        let offline_before = count_offline();
        self.directory.disk.fail_next_sync("");
        process.sync();
        self.directory.disk.fail_next_sync("no such file");
        if count_offline() > offline_before {
            net.reach(Case::SyncFailed);
            self.fails_next_sync = false;
            self.kill(net);
        }
    }

    pub(crate) fn handle(&mut self, net: &mut Net, from: Address, message: Message) {
        if let Message::Tick = message {
            net.remind(Address::Broker(self.id), TICK.as_millis() as u64, Message::Tick);
        }
        if self.fails_next_sync && matches!(message, Message::Sync) {
            self.fail_sync(net);
        }
        match (&mut self.process, message) {
            (Some(process), message) => {
                process.handle(net, from, message);
                if process.stored_version > 0 {
                    self.directory.stored_version = process.stored_version;
                }
            }
            (None, Message::Replicate(stream, _)) => net.close(stream),
            (None, _) => {}
        }
    }
}
