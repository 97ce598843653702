//! A broker's share-partitions: the real state machine and reads, driven as the broker's shell drives them.

use std::collections::BTreeMap;

use anabranch_api::internal::{LoadShareStateRequest, WriteShareStateRequest};
use anabranch_api::{Error, Result};
use anabranch_broker::Replicas;
use anabranch_broker::share::{Progress, ShareSource};
use anabranch_cluster::PartitionId;
use anabranch_share::{Acquisition, PendingDeadLetter, SharePartition};

use super::{ShareFetch, ShareFetched};
use crate::cases::Case;
use crate::net::{Address, Call, Message, Net, Outcome, coordinator_of};

const RETRY_MS: u64 = 500;

#[derive(Debug, Default)]
pub(crate) struct Leaders {
    /// Looked up at the first fetch.
    group: String,
    loads: BTreeMap<PartitionId, Load>,
}

#[derive(Debug)]
enum Load {
    /// The call is also the writer's id.
    Asked {
        call: Call,
        at_ms: u64,
        source: ShareSource,
    },
    Serving(Box<Serving>),
}

#[derive(Debug)]
struct Serving {
    source: ShareSource,
    machine: SharePartition,
    /// The last write, and while it has no answer its call and when it was sent.
    write: WriteShareStateRequest,
    writing: Option<(Call, u64)>,
    /// What waits for the next write, and for the one in flight.
    waiting: Vec<Waiter>,
    held: Vec<Waiter>,
    /// The dead letters that are on their way.
    letters: Option<(Call, u64, Vec<PendingDeadLetter>)>,
}

#[derive(Debug)]
enum Waiter {
    Fetch {
        from: Address,
        call: Call,
        fetch: ShareFetch,
        acknowledged: Result<()>,
        acquisition: Option<Acquisition>,
    },
    DeadLetters(Vec<PendingDeadLetter>),
}

/// Where a share-partition is.
struct Place<'a> {
    net: &'a mut Net,
    replicas: &'a Replicas,
    group: &'a str,
    partition: PartitionId,
}

impl Place<'_> {
    fn send(&mut self, to: Address, message: Message) {
        self.net.send(Address::Broker(self.replicas.id().0 as usize), to, message);
    }

    fn tell_coordinator(&mut self, message: Message) {
        let image = self.replicas.image();
        if let Some(coordinator) = coordinator_of(&image, image.shard_of_group(self.group)) {
            self.send(coordinator, message);
        }
    }
}

impl Leaders {
    pub(crate) fn handle(&mut self, net: &mut Net, replicas: &Replicas, from: Address, message: &Message) {
        if let Message::ShareFetch(_, ShareFetch { partition, .. }) = *message
            && !self.loads.contains_key(&partition)
        {
            self.group = super::group(&replicas.image());
            let load = Load::ask(&mut Place { net, replicas, group: &self.group, partition });
            self.loads.extend(load.ok().map(|load| (partition, load)));
        }
        self.loads.retain(|&partition, load| {
            load.handle(&mut Place { net, replicas, group: &self.group, partition }, from, message).is_ok()
        });
    }
}

impl Load {
    fn ask(at: &mut Place<'_>) -> Result<Self> {
        let config = at.replicas.image().share_config(at.group);
        let source = ShareSource::open(at.replicas, at.partition, &config)?;
        let call = at.net.unique();
        let request = LoadShareStateRequest {
            group: at.group.to_owned(),
            partition: Some(at.partition.into()),
            leader_epoch: source.leader_epoch().0,
            writer_id: call,
        };
        // A broker that has yet to hear of the group's configs would read by the wrong ones.
        if config.dead_letters.is_some() {
            at.tell_coordinator(Message::LoadShareState(call, request));
        }
        Ok(Self::Asked { call, at_ms: at.net.now_ms, source })
    }

    /// After an error the share-partition is unloaded.
    fn handle(&mut self, at: &mut Place<'_>, from: Address, message: &Message) -> Result<()> {
        match (&mut *self, message) {
            (Self::Serving(serving), _) => serving.handle(at, from, message),
            (Self::Asked { call, source, .. }, Message::Done(answered, outcome)) if answered == call => {
                let Outcome::ShareState(stored) = outcome.clone()? else {
                    unreachable!("a load gets a state")
                };
                if !stored.chunks.is_empty() {
                    at.net.reach(Case::QueueResumed);
                }
                let machine =
                    source.resume(at.replicas, at.replicas.image().share_config(at.group), *stored)?;
                let write = WriteShareStateRequest {
                    group: at.group.to_owned(),
                    partition: Some(at.partition.into()),
                    writer_id: *call,
                    ..Default::default()
                };
                *self = Self::Serving(Box::new(Serving {
                    source: source.clone(),
                    machine,
                    write,
                    writing: None,
                    waiting: Vec::new(),
                    held: Vec::new(),
                    letters: None,
                }));
                Ok(())
            }
            (Self::Asked { at_ms, .. }, _) if at.net.now_ms > *at_ms + 3 * RETRY_MS => {
                Err(Error::new(anabranch_api::ErrorCode::TimedOut, "the coordinator gave no answer"))
            }
            _ => Ok(()),
        }
    }
}

impl Serving {
    fn handle(&mut self, at: &mut Place<'_>, from: Address, message: &Message) -> Result<()> {
        match message {
            Message::Tick => self.tick(at)?,
            Message::ShareFetch(call, fetch) if fetch.partition == at.partition => {
                self.source.offsets()?;
                let now = self.source.now();
                let acknowledged = self.machine.acknowledge(&fetch.member, &fetch.acknowledgements, now);
                let acquisition = self.machine.acquire(&fetch.member, fetch.limits, now);
                if acquisition.is_some() || !fetch.acknowledgements.is_empty() {
                    self.waiting.push(Waiter::Fetch {
                        from,
                        call: *call,
                        fetch: fetch.clone(),
                        acknowledged,
                        acquisition,
                    });
                }
            }
            Message::Done(call, outcome) if self.writing.is_some_and(|(awaited, _)| awaited == *call) => {
                match outcome {
                    Ok(_) => self.release(at)?,
                    Err(error) if error.is_retriable() => {}
                    Err(error) => return Err(error.clone()),
                }
            }
            Message::Done(call, _) => {
                if let Some((.., letters)) = self.letters.take_if(|(awaited, ..)| awaited == call) {
                    self.machine.finish_dead_letters(&letters, true, self.source.now());
                }
            }
            _ => {}
        }
        let lingers = matches!(message, Message::Tick) && self.machine.has_changes();
        if self.writing.is_none() && (lingers || !self.waiting.is_empty()) {
            let changes = self.source.take_changes(&mut self.machine)?;
            self.write.sequence += 1;
            self.write.summary = Some(changes.summary);
            self.write.chunks = changes.chunks;
            self.held = std::mem::take(&mut self.waiting);
            let call = at.net.unique();
            self.send_write(at, call);
        }
        Ok(())
    }

    fn send_write(&mut self, at: &mut Place<'_>, call: Call) {
        self.writing = Some((call, at.net.now_ms));
        at.tell_coordinator(Message::WriteShareState(call, self.write.clone()));
    }

    fn tick(&mut self, at: &mut Place<'_>) -> Result<()> {
        let offsets = self.source.offsets()?;
        let now = self.source.now();
        if self.machine.expire_before(offsets.log_start_offset.0, now) > 0 {
            at.net.reach(Case::QueueOvertaken);
        }
        self.machine.tick(now);
        while let Some(request) = self.machine.next_scan(self.source.visible_end(offsets), true) {
            match self.source.scan(request)? {
                Progress::Done(scan) if scan.next_offset > request.from => self.machine.add_scan(scan, now),
                _ => break,
            }
        }
        if let Some((call, _)) = self.writing.filter(|(_, at_ms)| at.net.now_ms > at_ms + RETRY_MS) {
            self.send_write(at, call);
        }
        let is_letters = |waiter: &Waiter| matches!(waiter, Waiter::DeadLetters(_));
        self.letters.take_if(|(_, at_ms, _)| at.net.now_ms > *at_ms + RETRY_MS);
        let letters: Vec<_> = self.machine.dead_letters().collect();
        if !letters.is_empty()
            && self.letters.is_none()
            && !self.waiting.iter().chain(&self.held).any(is_letters)
        {
            self.waiting.push(Waiter::DeadLetters(letters));
        }
        Ok(())
    }

    /// The write in flight is committed.
    fn release(&mut self, at: &mut Place<'_>) -> Result<()> {
        self.writing = None;
        for waiter in std::mem::take(&mut self.held) {
            match waiter {
                Waiter::Fetch { from, call, fetch, acknowledged, acquisition } => {
                    let mut fetched = ShareFetched {
                        acknowledged,
                        batches: Default::default(),
                        records: Vec::new(),
                        writer_id: self.write.writer_id,
                        granted_ms: at.net.now_ms,
                    };
                    if let Some(mut acquisition) = acquisition {
                        let now = self.source.now();
                        let picked = self.source.pick(&acquisition.records)?;
                        picked.removed.iter().for_each(|offset| self.machine.forget(*offset, now));
                        self.machine.take_back(&picked.unread);
                        acquisition.records = picked.found;
                        self.machine.grant(&acquisition, &fetch.member, now);
                        fetched.batches = picked.batches.concat().into();
                        fetched.records = acquisition.records;
                    }
                    at.send(from, Message::ShareFetched(call, fetched));
                }
                Waiter::DeadLetters(letters) => {
                    let call = at.net.unique();
                    let offsets = letters.iter().map(|letter| letter.offset).collect();
                    at.send(Address::DeadLetterTopic, Message::DeadLetters(call, at.partition, offsets));
                    self.letters = Some((call, at.net.now_ms, letters));
                }
            }
        }
        Ok(())
    }
}
