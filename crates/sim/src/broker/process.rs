//! A broker's process: the real replicas and logs, driven as the broker's shell drives them.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, Waker};

use anabranch_api::internal::{ReplicateRequest, Shipment};
use anabranch_api::{ErrorCode, NodeId, Result};
use anabranch_broker::{
    Appender, Effort, Feed, Follow, Isolation, Locality, ReadSource, ReadStop, Replicas, log_id,
};
use anabranch_cluster::{PartitionId, image};
use anabranch_log::{LogConfig, LogId, MemoryDisk, Store, StoreOptions};
use anabranch_record::Offset;
use bytes::Bytes;

use super::copying::Copying;
use crate::bucket::{Reply, Tasks};
use crate::cases::Case;
use crate::net::{Address, Call, Message, Net, Outcome, Stream};
use crate::queue::Leaders;
use crate::reader::{Fetch, Fetched};
use crate::session::Session;

#[derive(Debug)]
pub(crate) struct Process {
    address: Address,
    pub(crate) store: Arc<Store>,
    pub(crate) replicas: Arc<Replicas>,
    pub(crate) session: Session,
    feeds: BTreeMap<Stream, Feed>,
    /// By leader, with the epochs of the two sessions.
    follows: BTreeMap<NodeId, (Stream, (u64, u64), Follow)>,
    /// Each with its partition, if that is a coordinator's log.
    appends: Vec<(Address, Call, Answer, Appender, Option<PartitionId>)>,
    /// Each is kept until it fails, as a stream keeps its cursors.
    sources: BTreeMap<(PartitionId, Isolation), ReadSource>,
    copying: Copying,
    share_partitions: Leaders,
    /// Present once the cluster has a bucket.
    tasks: Option<Tasks>,
    sync_is_due: bool,
    /// The version of the metadata that it has recorded in its directory.
    pub(super) stored_version: u64,
    ticks: u64,
}

/// The size of what a log with no producers knows of them.
static EMPTY_PRODUCER_SNAPSHOT_BYTES: LazyLock<usize> = LazyLock::new(|| {
    let store =
        Store::open(Arc::new(MemoryDisk::new()), "/logs", StoreOptions::default()).expect("the store opens");
    store
        .log(LogId { topic: [0; 16], partition: 0 }, "empty", LogConfig::default())
        .producer_snapshot()
        .1
        .len()
});

/// Makes the message that answers an append.
type Answer = fn(Call, Result<Offset>) -> Message;

impl Process {
    pub(super) fn new(
        address: Address,
        store: Arc<Store>,
        replicas: Arc<Replicas>,
        session: Session,
    ) -> Self {
        Self {
            address,
            store,
            replicas,
            session,
            feeds: Default::default(),
            follows: Default::default(),
            appends: Default::default(),
            sources: BTreeMap::new(),
            copying: Copying::default(),
            share_partitions: Leaders::default(),
            tasks: None,
            sync_is_due: false,
            stored_version: 0,
            ticks: 0,
        }
    }

    /// The partition as this broker's metadata has it, if that makes it the leader.
    pub(crate) fn led(&self, id: PartitionId) -> Option<image::Partition> {
        self.replicas.session()?;
        let image = self.replicas.image();
        let state = image.topics.get(&id.topic)?.partition(id.index).ok()?;
        (state.leader == Some(self.replicas.id())).then(|| state.clone())
    }

    pub(super) fn handle(&mut self, net: &mut Net, from: Address, message: Message) {
        if matches!(message, Message::Tick | Message::ShareFetch(..) | Message::Done(..)) {
            self.share_partitions.handle(net, &self.replicas, from, &message);
            if !matches!(message, Message::Tick) {
                return;
            }
        }
        let may_write = !matches!(
            message,
            Message::Sync
                | Message::Replicate(..)
                | Message::Read(..)
                | Message::Fetch(..)
                | Message::Inspect(..)
                | Message::Cut(..)
                | Message::Replied(..)
        );
        let concerns_tasks =
            matches!(message, Message::Tick | Message::Image(..) | Message::Cut(..) | Message::Replied(..));
        match message {
            Message::Tick => self.tick(net),
            Message::Sync => {
                self.sync_is_due = false;
                self.sync();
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
                    self.replicas.record_confirmation(NodeId(peer as i32), sent_ms, response);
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
                        !one.producer_snapshot.is_empty() && one.batches.is_empty() && one.high_watermark == 0
                    };
                    if response.shipments.iter().any(|one| {
                        is_bare(one) && one.producer_snapshot.len() > *EMPTY_PRODUCER_SNAPSHOT_BYTES
                    }) {
                        net.reach(Case::ProducersWithoutRecords);
                    }
                    follow.receive(response);
                }
            }
            Message::Append(call, request) => {
                let partition = request.partition.clone().try_into().ok();
                self.append((from, call, Message::Appended), partition, |appender| {
                    appender.submit_request(request)
                })
            }
            Message::Mark(call, request) => {
                let answer = |call, marked: Result<_>| Message::Done(call, marked.map(|_| Outcome::Nothing));
                self.append((from, call, answer), None, |appender| {
                    appender.submit_markers(request, net.wall_ms())
                })
            }
            Message::Read(call, request) => {
                net.send(self.address, from, Message::Batches(call, self.replicas.read(request)))
            }
            Message::Inspect(call, inspection) => {
                let index = inspection.partition.as_ref().map_or(0, |key| key.partition);
                net.send(
                    self.address,
                    from,
                    Message::Inspected(call, index, self.replicas.inspect(inspection)),
                )
            }
            Message::Told(call, told) => self.copying.take(net, self.address, call, told),
            Message::Fetch(call, fetch) => {
                let fetched = self.fetch(fetch);
                self.check_fetch(net, fetch, &fetched);
                net.send(self.address, from, Message::Fetched(call, fetched));
            }
            Message::Cut(call, request) => net.send(
                self.address,
                from,
                Message::Replied(call, self.replicas.cut(request).map(Reply::Cut)),
            ),
            Message::Replied(call, reply) => {
                if let Some(tasks) = &mut self.tasks {
                    tasks.take_reply(call, reply);
                }
            }
            message => {
                self.session.handle(net, message);
                self.replicas.apply(self.session.image.clone());
                self.replicas.delete_data().expect("logs can be deleted");
                self.feeds.values_mut().for_each(Feed::retry);
                self.connect(net);
            }
        }
        if concerns_tasks && self.replicas.image().bucket.is_some() {
            self.tasks.get_or_insert_with(|| Tasks::start(net, &self.replicas)).poll(net, self.address);
        }
        if may_write && !std::mem::replace(&mut self.sync_is_due, true) {
            let after_ms =
                if net.happens(net.weather.delayed) { net.random.u64(..1500) } else { net.random.u64(..15) };
            net.remind(self.address, after_ms, Message::Sync);
        }
        self.pump(net);
    }

    /// Only a leader may give an answer on which a consumer resets its offset or gives up.
    fn check_fetch(&self, net: &mut Net, fetch: Fetch, fetched: &Result<Fetched>) {
        let image = self.replicas.image();
        let topic = image.topics.get(&fetch.partition.topic);
        let Some(located) = topic.and_then(|topic| image.locate(topic, fetch.partition.index).ok()) else {
            return;
        };
        let stored = PartitionId::new(located.source.id, located.index);
        let leads = self.led(stored).is_some();
        match fetched {
            Err(error) => assert!(leads || error.code() == ErrorCode::NotLeader, "a follower says: {error}"),
            Ok(fetched) if fetched.batches.is_empty() => {}
            Ok(_) => {
                let is_in_sync = located.state.in_sync_replicas.contains(&self.replicas.id());
                assert!(is_in_sync, "broker {} serves {stored:?}, and is not in sync", self.replicas.id());
                let log = self.store.get(log_id(fetch.partition));
                if log.is_some_and(|log| fetch.params.offset < log.log_start_offset()) {
                    net.reach(if leads { Case::ReadFromBucket } else { Case::HistoryReadFromFollower });
                }
                if !leads && stored != fetch.partition {
                    net.reach(Case::LaneReadFromFollower);
                }
            }
        }
    }

    /// Reads as the broker's schedulers do: from memory first, and from the disk if that gives nothing.
    fn fetch(
        &mut self,
        Fetch { partition, isolation, params, rack, effort_bytes }: Fetch,
    ) -> Result<Fetched> {
        let source = match self.sources.remove(&(partition, isolation)) {
            Some(source) => source,
            None => ReadSource::open(&self.replicas, partition, isolation)?,
        };
        let image = self.replicas.image();
        let source = source.with_locality(Locality::of(&image, self.replicas.id(), rack));
        if let Some((follower, _)) = source.preferred_read_replica(&image, params.offset) {
            let next_offset = params.offset;
            return Ok(Fetched {
                batches: Bytes::new(),
                next_offset,
                preferred_read_replica: Some(follower),
            });
        }
        let mut result = source.read(params, &mut Effort::quick())?;
        if result.stop == ReadStop::WouldBlock && result.next_offset == params.offset {
            result = source.read(params, &mut Effort::blocking(effort_bytes))?;
        }
        self.sources.insert((partition, isolation), source);
        Ok(Fetched {
            batches: result.batches.expect_memory(),
            next_offset: result.next_offset,
            preferred_read_replica: None,
        })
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
                && self.store.get(log_id(id)).is_some_and(|log| log.high_watermark() > Offset::ZERO)
            {
                net.reach(Case::EmptyFollowerInSync);
            }
        }
    }

    /// `submit` is for one partition.
    fn append(
        &mut self,
        (from, call, answer): (Address, Call, Answer),
        partition: Option<PartitionId>,
        submit: impl FnOnce(&mut Appender) -> Result<()>,
    ) {
        let mut appender = Appender::new(self.replicas.clone());
        submit(&mut appender).expect("the request is well formed");
        self.replicas.write_queued(0);
        self.appends.push((from, call, answer, appender, partition));
    }

    pub(super) fn sync(&self) {
        for kind in anabranch_broker::SyncKind::ALL {
            self.replicas.sync_queued(kind, drop);
        }
    }

    fn tick(&mut self, net: &mut Net) {
        self.ticks += 1;
        if self.ticks.is_multiple_of(2) {
            self.session.tick(net);
            self.replicas.maintain();
            self.replicas.clean();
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
        self.copying.tick(net, self.address, &self.replicas);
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
        let session = self.replicas.session();
        let image = self.replicas.image();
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
        let cx = Context::from_waker(Waker::noop());
        let address = self.address;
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
        self.appends.retain_mut(|(from, call, answer, appender, partition)| {
            if partition.is_some_and(|partition| self.replicas.holds_answers(partition)) {
                net.reach(Case::CoordinatorHeld);
                return true;
            }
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
