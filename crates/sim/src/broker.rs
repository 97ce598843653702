//! A broker: the real replicas and logs, on a disk in memory.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, Waker};

use anabranch_api::internal::{ReplicateRequest, Shipment};
use anabranch_api::{NodeId, Result};
use anabranch_broker::{Appender, Feed, Follow, PartitionId, Replicas, Setup, TICK};
use anabranch_log::{LogConfig, LogId, MemoryDisk, Store, StoreOptions};
use anabranch_record::Offset;
use anabranch_service::{Holder, image};

use crate::cases::Case;
use crate::clock::MachineClock;
use crate::net::{Address, Call, Message, Net, Outcome, Stream};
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

#[derive(Debug)]
pub(crate) struct Process {
    address: Address,
    pub(crate) store: Arc<Store>,
    pub(crate) replicas: Arc<Replicas>,
    pub(crate) session: Session,
    feeds: BTreeMap<Stream, Feed>,
    /// By leader, with the epochs of the two sessions.
    follows: BTreeMap<NodeId, (Stream, (u64, u64), Follow)>,
    appends: Vec<(Address, Call, Answer, Appender)>,
    sync_is_due: bool,
    /// The version of the metadata that it has recorded in its directory.
    stored_version: u64,
    ticks: u64,
}

/// The size of what a log with no producers knows of them.
static EMPTY_MEMORY_BYTES: LazyLock<usize> = LazyLock::new(|| {
    let store =
        Store::open(Arc::new(MemoryDisk::new()), "/logs", StoreOptions::default()).expect("the store opens");
    store.log(LogId { topic: [0; 16], partition: 0 }, "empty", LogConfig::default()).memory().1.len()
});

/// Makes the message that answers an append.
type Answer = fn(Call, Result<Offset>) -> Message;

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
        };
        let replicas = Arc::new(Replicas::new(NodeId(self.id as i32), store.clone(), setup));
        // As the scrub would in time.
        store
            .logs()
            .iter()
            .for_each(|log| crate::checks::read_all(log, Offset::ZERO, Offset::MAX, |_, _| ()));
        let session =
            Session::new(net, address, directory_id, clean_stop_epoch, Some(replicas.clone()), clock);
        let (feeds, follows, appends) = Default::default();
        self.process = Some(Process {
            address,
            store,
            replicas,
            session,
            feeds,
            follows,
            appends,
            sync_is_due: false,
            stored_version: 0,
            ticks: 0,
        });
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
        process.replicas.sync_queued();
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

impl Process {
    /// The partition as this broker's metadata has it, if that makes it the leader.
    pub(crate) fn led(&self, id: PartitionId) -> Option<image::Partition> {
        self.replicas.session()?;
        let image = self.replicas.image();
        let state = image.topics.get(&id.topic)?.partition(id.index).ok()?;
        (state.leader == Some(self.replicas.id())).then(|| state.clone())
    }

    fn handle(&mut self, net: &mut Net, from: Address, message: Message) {
        let may_write = !matches!(message, Message::Sync | Message::Replicate(..) | Message::Read(..));
        match message {
            Message::Tick => self.tick(net),
            Message::Sync => {
                self.sync_is_due = false;
                self.replicas.sync_queued();
                self.store_version(net);
            }
            Message::Confirm(sent_ms, request) => {
                // A broker serves its internal port once it has joined.
                if let Ok(response) = self.replicas.confirm_leadership(&request) {
                    net.send(self.address, from, Message::Confirmed(request.broker_epoch, sent_ms, response));
                }
            }
            Message::Confirmed(epoch, sent_ms, response) => {
                if let Address::Broker(peer) = from
                    && epoch == self.session.epoch
                {
                    self.replicas.hear_confirmation(NodeId(peer as i32), sent_ms, response);
                }
            }
            Message::Heard(..) => self.session.handle(net, message),
            Message::Replicate(stream, request) => {
                self.note_empty_followers(net, from, &request);
                if let Some(follower) = request.follower {
                    self.feeds.insert(stream, Feed::new(self.replicas.clone(), follower));
                }
                if let Some(feed) = self.feeds.get_mut(&stream) {
                    feed.receive(request).expect("a follower's request is well formed");
                }
            }
            Message::Ship(stream, response) => {
                if let Some((.., follow)) = self.follows.values_mut().find(|(open, ..)| *open == stream) {
                    let is_bare = |one: &Shipment| {
                        !one.memory.is_empty() && one.batches.is_empty() && one.high_watermark == 0
                    };
                    if response
                        .shipments
                        .iter()
                        .any(|one| is_bare(one) && one.memory.len() > *EMPTY_MEMORY_BYTES)
                    {
                        net.reach(Case::ProducersWithoutRecords);
                    }
                    follow.receive(response);
                }
            }
            Message::Append(call, request) => {
                self.append((from, call, Message::Appended), |appender| appender.submit_request(request))
            }
            Message::Mark(call, request) => {
                let answer = |call, marked: Result<_>| Message::Done(call, marked.map(|_| Outcome::Nothing));
                self.append((from, call, answer), |appender| appender.submit_markers(request, net.wall_ms()))
            }
            Message::Read(call, request) => {
                net.send(self.address, from, Message::Batches(call, self.replicas.read(request)))
            }
            message => {
                self.session.handle(net, message);
                self.replicas.apply(self.session.image.clone());
                self.replicas.delete_data().expect("logs can be deleted");
                self.feeds.values_mut().for_each(Feed::retry);
                self.connect(net);
            }
        }
        if may_write && !std::mem::replace(&mut self.sync_is_due, true) {
            let after_ms =
                if net.happens(net.weather.delayed) { net.random.u64(..1500) } else { net.random.u64(..15) };
            net.remind(self.address, after_ms, Message::Sync);
        }
        self.pump(net);
    }

    fn store_version(&mut self, net: &mut Net) {
        let version = self.replicas.image().version;
        if self.replicas.last_epoch() > 0
            && version >= self.replicas.last_epoch()
            && version > self.stored_version
        {
            self.stored_version = version;
            if let Some(request) = self.replicas.note_stored_version(version, true) {
                net.send(self.address, Address::Metadata, Message::Propose(request));
            }
        }
    }

    fn note_empty_followers(&self, net: &mut Net, from: Address, request: &ReplicateRequest) {
        let Address::Broker(follower) = from else { return };
        let image = self.replicas.image();
        for subscription in request.subscriptions.iter().filter(|one| one.end_offset == 0) {
            let Ok(id) = PartitionId::try_from(subscription.partition.clone()) else { continue };
            let state = image.topics.get(&id.topic).and_then(|topic| topic.partition(id.index).ok());
            if state.is_some_and(|state| state.in_sync_replicas.contains(&NodeId(follower as i32)))
                && self.store.get(id.into()).is_some_and(|log| log.high_watermark() > Offset::ZERO)
            {
                net.reach(Case::EmptyFollowerInSync);
            }
        }
    }

    /// `submit` is for one partition.
    fn append(
        &mut self,
        (from, call, answer): (Address, Call, Answer),
        submit: impl FnOnce(&mut Appender) -> Result<()>,
    ) {
        let mut appender = Appender::new(self.replicas.clone());
        submit(&mut appender).expect("the request is well formed");
        self.replicas.write_queued(0);
        self.appends.push((from, call, answer, appender));
    }

    fn tick(&mut self, net: &mut Net) {
        self.ticks += 1;
        if self.ticks.is_multiple_of(2) {
            self.session.tick(net);
            self.replicas.maintain();
            if let Some((request, peers)) = self.replicas.confirmations_to_ask() {
                let sent_ms = self.session.clock.steady_ms();
                for peer in peers {
                    let question = Message::Confirm(sent_ms, request.clone());
                    net.send(self.address, Address::Broker(peer.0 as usize), question);
                }
            }
        }
        if let Some(request) = self.replicas.tick() {
            net.send(self.address, Address::Metadata, Message::Propose(request));
        }
        self.feeds.retain(|stream, _| !net.notices_break(*stream));
        self.feeds.values_mut().for_each(Feed::retry);
        let count = self.follows.len();
        self.follows.retain(|_, (stream, ..)| !net.notices_break(*stream));
        self.follows.values_mut().for_each(|(.., follow)| follow.tick());
        if self.follows.len() < count {
            self.connect(net);
        }
    }

    /// Keeps one stream to each leader.
    fn connect(&mut self, net: &mut Net) {
        let (session, image) = (self.replicas.session(), self.replicas.image());
        let epochs = |leader| Some((session?, image.brokers.get(&leader).filter(|node| node.live)?.epoch));
        for (_, (stream, ..)) in
            self.follows.extract_if(.., |leader, (_, old, _)| epochs(*leader) != Some(*old))
        {
            net.close(stream);
        }
        for leader in self.replicas.leaders() {
            if let Some(epochs) = epochs(leader).filter(|_| !self.follows.contains_key(&leader)) {
                let stream = net.open(self.address, Address::Broker(leader.0 as usize));
                self.follows
                    .insert(leader, (stream, epochs, Follow::new(self.replicas.clone(), leader, epochs.0)));
            }
        }
    }

    /// Sends whatever has become ready.
    fn pump(&mut self, net: &mut Net) {
        let (cx, address) = (Context::from_waker(Waker::noop()), self.address);
        if let Poll::Ready(partitions) = self.replicas.poll_reviews(&cx)
            && let Some(request) = self.replicas.review(&partitions)
        {
            net.send(address, Address::Metadata, Message::Propose(request));
        }
        for (&stream, feed) in &mut self.feeds {
            while feed.poll_ready(&cx).is_ready() {
                feed.ship()
                    .into_iter()
                    .for_each(|response| net.write(stream, address, Message::Ship(stream, response)));
            }
        }
        for (stream, _, follow) in self.follows.values_mut() {
            if let Some(request) = follow.poll_ready(&cx).is_ready().then(|| follow.request()).flatten() {
                net.write(*stream, address, Message::Replicate(*stream, request));
            }
        }
        self.appends.retain_mut(|(from, call, answer, appender)| {
            let Poll::Ready(mut outcomes) = appender.poll_outcomes(&cx) else { return true };
            net.send(
                address,
                *from,
                answer(*call, outcomes.remove(0).result.map(|stored| stored.base_offset)),
            );
            false
        });
    }
}
