//! One shard at one coordinator: claiming it, replaying it, and letting nothing out before its records are committed.

use std::fmt::Debug;

use anabranch_api::internal::{AppendRequest, PartitionKey, ReadRequest};
use anabranch_api::{NodeId, Result};
use anabranch_cluster::{Image, PartitionId};
use anabranch_coordinator::machine::{self, Backlog, Record, Replayed, Time};
use anabranch_record::{Compression, Offset};
use bytes::Bytes;

use crate::checks::Checks;
use crate::net::{Address, Call, Message, Net, Outcome};
use crate::session::Session;

const CALL_TIMEOUT_MS: u64 = 1500;

/// Where a state machine is, and when.
pub(super) struct Place<'a> {
    pub(super) net: &'a mut Net,
    pub(super) session: &'a Session,
    pub(super) checks: &'a mut Checks,
    pub(super) address: Address,
    pub(super) epoch: i32,
}

impl Place<'_> {
    pub(super) fn time(&self) -> Time {
        Time { wall_ms: self.net.wall_ms(), steady_ms: self.net.now_ms as i64, wall_is_doubted: false }
    }
}

/// An answer, and who waits for it.
pub(super) type Reply = (Address, Call, Result<Outcome>);

/// A loaded state machine.
pub(super) trait Served: Debug + Sized {
    type Replay: Replayed + Debug;

    fn shard(image: &Image) -> Result<PartitionId>;
    fn start(replay: Self::Replay, at: &Place<'_>) -> Self;
    fn tick(&mut self, at: &mut Place<'_>);
    fn handle(&mut self, at: &mut Place<'_>, message: &Message) -> Option<(Call, Result<Outcome>)>;
    /// Comes before each write.
    fn prepare_write(&mut self, _: &Place<'_>) {}
    fn take_records(&mut self, at: &Place<'_>) -> Vec<Record>;
    /// Sets aside what must wait for the records so far.
    fn hold(&mut self);
    /// Lets that out, now that the log has reached `end`.
    fn release(&mut self, at: &mut Place<'_>, end: Offset);

    /// Takes a message while the shard is not being served.
    fn turn_away(_: &mut Net, _: &Message) {}
    fn stop(&self, _: &mut Net) {}
}

#[derive(Debug)]
pub(super) struct Slot<S: Served> {
    id: usize,
    load: Option<Load<S>>,
}

/// One claim on the shard, and what follows it.
#[derive(Debug)]
struct Load<S: Served> {
    shard: PartitionId,
    epoch: i32,
    /// The call that has no answer yet, and when it was made.
    call: Option<(Call, u64)>,
    stage: Stage<S>,
    /// Where to read on, or to write.
    next: Offset,
    backlog: Backlog,
    replies: Vec<Reply>,
    /// These wait for the write in flight, of so many records.
    held: (Vec<Reply>, i64),
}

#[derive(Debug)]
enum Stage<S: Served> {
    Claiming,
    Replaying(S::Replay, Offset),
    Serving(S),
}

impl<S: Served> Slot<S> {
    pub(super) fn new(id: usize) -> Self {
        Self { id, load: None }
    }

    pub(super) fn handle(
        &mut self,
        net: &mut Net,
        session: &Session,
        checks: &mut Checks,
        from: Address,
        message: &Message,
    ) {
        let address = Address::Coordinator(self.id);
        let is_tick = matches!(message, Message::Tick);
        let at = &mut Place {
            net,
            session,
            checks,
            address,
            epoch: self.load.as_ref().map_or(0, |load| load.epoch),
        };
        let goes_on = match &mut self.load {
            Some(load) if is_tick => load.tick(at),
            Some(load) => load.handle(at, from, message),
            None => {
                S::turn_away(at.net, message);
                true
            }
        };
        let image = &session.image;
        let me = NodeId(self.id as i32);
        let is_live = image.coordinators.get(&me).is_some_and(|node| node.epoch == session.epoch);
        let owned = S::shard(image).ok().filter(|_| is_live).and_then(|key| {
            let shard = image.shards.get(&key).filter(|shard| shard.coordinator == Some(me))?;
            Some((key, shard.epoch))
        });
        if let Some(Load { stage: Stage::Serving(served), .. }) =
            self.load.take_if(|load| !goes_on || owned != Some((load.shard, load.epoch)))
        {
            served.stop(at.net);
        }
        match (&mut self.load, owned) {
            (Some(load), _) => load.write(at),
            (None, Some((shard, epoch))) if is_tick => {
                let mut load = Load {
                    shard,
                    epoch,
                    call: Default::default(),
                    stage: Stage::Claiming,
                    next: Offset::ZERO,
                    backlog: Default::default(),
                    replies: Default::default(),
                    held: Default::default(),
                };
                load.append(at, machine::claim::<S::Replay>(epoch, at.net.wall_ms()), None);
                self.load = Some(load);
            }
            _ => {}
        }
    }
}

impl<S: Served> Load<S> {
    fn call(&mut self, at: &mut Place<'_>, message: impl FnOnce(Call, Option<PartitionKey>) -> Message) {
        let call = at.net.unique();
        self.call = Some((call, at.net.now_ms));
        if let Some(leader) = crate::net::leader_of(&at.session.image, self.shard) {
            at.net.send(at.address, leader, message(call, Some(self.shard.into())));
        }
    }

    fn append(&mut self, at: &mut Place<'_>, batch: Bytes, expected: Option<Offset>) {
        let writer_epoch = Some(self.epoch);
        let expected_offset = expected.map(|offset| offset.0);
        self.call(at, |call, partition| {
            Message::Append(
                call,
                AppendRequest { partition, batch, writer_epoch, expected_offset, ..Default::default() },
            )
        });
    }

    /// Says whether this load goes on.
    fn tick(&mut self, at: &mut Place<'_>) -> bool {
        if let Stage::Serving(served) = &mut self.stage {
            served.tick(at);
        }
        self.call.is_none_or(|(_, at_ms)| at.net.now_ms < at_ms + CALL_TIMEOUT_MS)
    }

    /// Says whether this load goes on.
    fn handle(&mut self, at: &mut Place<'_>, from: Address, message: &Message) -> bool {
        if let Message::Appended(call, _) | Message::Batches(call, _) = message
            && self.call.take_if(|(awaited, _)| awaited == call).is_none()
        {
            return true;
        }
        match (&mut self.stage, message) {
            (_, Message::Appended(_, Err(_)) | Message::Batches(_, Err(_))) => return false,
            (Stage::Claiming, Message::Appended(_, Ok(claimed))) => {
                self.stage = Stage::Replaying(S::Replay::default(), *claimed)
            }
            (Stage::Replaying(replay, claimed), Message::Batches(_, Ok(read))) => {
                if read.next_offset <= self.next.0 {
                    return false;
                }
                machine::replay_batches(replay, &read.batches, self.next..*claimed)
                    .expect("the shard's log is readable");
                self.next = Offset(read.next_offset);
            }
            (Stage::Serving(_), Message::Appended(_, Ok(base_offset))) => {
                self.next = *base_offset + self.held.1;
                self.release(at);
            }
            (Stage::Serving(served), message) => {
                self.replies.extend(served.handle(at, message).map(|(call, outcome)| (from, call, outcome)))
            }
            (_, message) => S::turn_away(at.net, message),
        }
        match &mut self.stage {
            Stage::Replaying(replay, claimed) if self.next >= *claimed => {
                self.next = *claimed + 1;
                self.stage = Stage::Serving(S::start(std::mem::take(replay), at));
            }
            Stage::Replaying(..) if self.call.is_none() => {
                let offset = self.next.0;
                self.call(at, |call, partition| {
                    Message::Read(call, ReadRequest { partition, offset, max_bytes: 20_000 })
                });
            }
            _ => {}
        }
        true
    }

    fn write(&mut self, at: &mut Place<'_>) {
        let Stage::Serving(served) = &mut self.stage else { return };
        if self.call.is_none() {
            served.prepare_write(at);
        }
        self.backlog.push(&served.take_records(at), at.net.wall_ms());
        if self.call.is_some() {
            return;
        }
        // A run is too short for more than one batch to build up.
        let batch = std::mem::take(&mut self.backlog).batches.pop();
        served.hold();
        self.held = (
            std::mem::take(&mut self.replies),
            batch.as_ref().map_or(0, |batch| batch.record_count() as i64),
        );
        match batch {
            Some(batch) => self.append(at, batch.finish(Compression::None, None), Some(self.next)),
            None => self.release(at),
        }
    }

    fn release(&mut self, at: &mut Place<'_>) {
        if let Stage::Serving(served) = &mut self.stage {
            served.release(at, self.next);
        }
        for (caller, call, outcome) in std::mem::take(&mut self.held).0 {
            at.net.send(at.address, caller, Message::Done(call, outcome));
        }
    }
}
