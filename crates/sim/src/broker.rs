//! A broker: the real replicas and logs, on a disk in memory.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use anabranch_api::{NodeId, Result};
use anabranch_broker::{Appender, Feed, Follow, Replicas, TICK};
use anabranch_log::{MemoryDisk, Store, StoreOptions};
use anabranch_record::Offset;
use anabranch_service::Holder;

use crate::net::{Address, Call, Message, Net, Outcome, Stream};
use crate::session::Session;

#[derive(Debug)]
pub(crate) struct Broker {
    pub(crate) id: usize,
    pub(crate) disk: MemoryDisk,
    directory: u64,
    /// What a clean stop leaves in the directory.
    clean_stop_epoch: u64,
    pub(crate) process: Option<Process>,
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
    ticks: u64,
}

/// Makes the message that answers an append.
type Answer = fn(Call, Result<Offset>) -> Message;

impl Broker {
    pub(crate) fn new(net: &mut Net, id: usize) -> Self {
        let after_ms = net.random.u64(..TICK.as_millis() as u64);
        net.remind(Address::Broker(id), after_ms, Message::Tick);
        Self { id, disk: MemoryDisk::new(), directory: net.unique(), clean_stop_epoch: 0, process: None }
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
        let store = Store::open(Arc::new(self.disk.clone()), "/logs", options).expect("the store opens");
        let (address, replicas) =
            (Address::Broker(self.id), Arc::new(Replicas::new(NodeId(self.id as i32), store.clone(), 1)));
        // As the scrub would in time.
        store
            .logs()
            .iter()
            .for_each(|log| crate::checks::read_all(log, Offset::ZERO, Offset::MAX, |_, _| ()));
        let session =
            Session::new(net, address, self.directory, self.clean_stop_epoch, Some(replicas.clone()));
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
        self.disk = match net.random.bool() {
            true => self.disk.after_power_loss(),
            false => self.disk.after_partial_power_loss(|choices| net.random.usize(..choices)),
        };
    }

    pub(crate) fn wipe(&mut self, net: &mut Net) {
        self.kill(net);
        (self.disk, self.directory, self.clean_stop_epoch) = (MemoryDisk::new(), net.unique(), 0);
    }

    pub(crate) fn stop(&mut self, net: &mut Net) {
        if let Some(Process { store, replicas, session, .. }) = &self.process {
            session.beat(net, true);
            replicas.end_session();
            self.clean_stop_epoch = if store.close().is_ok() { replicas.last_epoch() } else { 0 };
        }
        self.kill(net);
    }

    pub(crate) fn handle(&mut self, net: &mut Net, from: Address, message: Message) {
        if let Message::Tick = message {
            net.remind(Address::Broker(self.id), TICK.as_millis() as u64, Message::Tick);
        }
        match (&mut self.process, message) {
            (Some(process), message) => process.handle(net, from, message),
            (None, Message::Replicate(stream, _)) => net.close(stream),
            (None, _) => {}
        }
    }
}

impl Process {
    fn handle(&mut self, net: &mut Net, from: Address, message: Message) {
        let may_write = !matches!(message, Message::Sync | Message::Replicate(..) | Message::Read(..));
        match message {
            Message::Tick => self.tick(net),
            Message::Sync => {
                self.sync_is_due = false;
                self.replicas.sync_queued();
            }
            Message::Replicate(stream, request) => {
                if let Some(follower) = request.follower {
                    self.feeds.insert(stream, Feed::new(self.replicas.clone(), follower));
                }
                if let Some(feed) = self.feeds.get_mut(&stream) {
                    feed.receive(request).expect("a follower's request is well formed");
                }
            }
            Message::Ship(stream, response) => {
                if let Some((.., follow)) = self.follows.values_mut().find(|(open, ..)| *open == stream) {
                    follow.receive(response, net.wall_ms());
                }
            }
            Message::Append(call, request) => {
                self.append(net, (from, call, Message::Appended), |appender| appender.submit_request(request))
            }
            Message::Mark(call, request) => {
                let answer = |call, marked: Result<_>| Message::Done(call, marked.map(|_| Outcome::Nothing));
                self.append(net, (from, call, answer), |appender| {
                    appender.submit_markers(request, net.wall_ms())
                })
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

    /// `submit` is for one partition.
    fn append(
        &mut self,
        net: &Net,
        (from, call, answer): (Address, Call, Answer),
        submit: impl FnOnce(&mut Appender) -> Result<()>,
    ) {
        let mut appender = Appender::new(self.replicas.clone());
        submit(&mut appender).expect("the request is well formed");
        self.replicas.write_queued(0, net.wall_ms());
        self.appends.push((from, call, answer, appender));
    }

    fn tick(&mut self, net: &mut Net) {
        self.ticks += 1;
        if self.ticks.is_multiple_of(2) {
            self.session.tick(net);
            self.store.maintain(net.wall_ms());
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
