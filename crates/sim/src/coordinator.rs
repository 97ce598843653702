//! A coordinator: the real state machine for the one shard in use, claimed, replayed and written as its shell does.

use std::collections::BTreeSet;

use anabranch_api::internal::{AppendRequest, PartitionKey, ReadRequest};
use anabranch_api::v1::CommitOffsetsRequest;
use anabranch_api::v1::join_group_request::Request;
use anabranch_api::{ErrorCode, NodeId};
use anabranch_broker::PartitionId;
use anabranch_coordinator::machine::{
    self, Backlog, Joiner, Notice, Replay, Settings, Shard, StreamId, Time,
};
use anabranch_record::{Compression, Offset};
use bytes::Bytes;

use crate::checks::{Commits, Step};
use crate::member::GROUP;
use crate::net::{Address, Call, Message, Net, Stream};
use crate::session::Session;

const TICK_MS: u64 = 250;
const CALL_PATIENCE_MS: u64 = 1500;

#[derive(Debug)]
pub(crate) struct Coordinator {
    id: usize,
    pub(crate) session: Option<Session>,
    load: Option<Load>,
}

/// One claim on the shard, and what follows it.
#[derive(Debug)]
struct Load {
    address: Address,
    shard: PartitionId,
    epoch: i32,
    /// The call that has no answer yet, and when it was made.
    call: Option<(Call, u64)>,
    stage: Stage,
    /// Where to read on, or to write.
    next: Offset,
}

#[derive(Debug)]
enum Stage {
    Claiming,
    Replaying(Replay, Offset),
    Serving(Box<Serving>),
}

#[derive(Debug)]
struct Serving {
    shard: Shard,
    streams: BTreeSet<Stream>,
    backlog: Backlog,
    accepted: Vec<(i32, Step)>,
    /// These wait for the write in flight, of so many records.
    held: Held,
}

type Held = (Vec<(i32, Step)>, Vec<(StreamId, Notice)>, i64);

fn time(net: &Net) -> Time {
    Time { wall_ms: net.wall_ms(), steady_ms: net.now_ms as i64 }
}

impl Coordinator {
    pub(crate) fn new(net: &mut Net, id: usize) -> Self {
        net.remind(Address::Coordinator(id), 0, Message::Tick);
        Self { id, session: None, load: None }
    }

    pub(crate) fn start(&mut self, net: &mut Net) {
        self.session.get_or_insert_with(|| Session::new(net, Address::Coordinator(self.id), 0, 0, None));
    }

    pub(crate) fn kill(&mut self, net: &mut Net) {
        (self.session, self.load) = (None, None);
        net.close_all_of(Address::Coordinator(self.id));
    }

    pub(crate) fn handle(&mut self, net: &mut Net, commits: &mut Commits, message: Message) {
        let (address, is_tick) = (Address::Coordinator(self.id), matches!(message, Message::Tick));
        if is_tick {
            net.remind(address, TICK_MS, Message::Tick);
        }
        let goes_on = match (&mut self.session, &mut self.load, message) {
            (Some(session), load, Message::Tick) => {
                session.tick(net);
                load.as_mut().is_none_or(|load| load.tick(net))
            }
            (
                Some(session),
                _,
                message @ (Message::Registered(..) | Message::Fenced(_) | Message::Image(..)),
            ) => {
                session.handle(net, message);
                true
            }
            (Some(session), Some(load), message) => load.handle(net, session, commits, message),
            (.., Message::Say(stream, _)) => return net.close(stream),
            _ => return,
        };
        let Some(session) = &self.session else { return };
        let image = &session.image;
        let is_live =
            image.coordinators.get(&NodeId(self.id as i32)).is_some_and(|node| node.epoch == session.epoch);
        let owned = image.shard_of_group(GROUP).ok().filter(|_| is_live).and_then(|key| {
            let shard =
                image.shards.get(&key).filter(|shard| shard.coordinator == Some(NodeId(self.id as i32)))?;
            Some((PartitionId { topic: key.0, index: key.1 }, shard.epoch))
        });
        if let Some(Load { stage: Stage::Serving(serving), .. }) =
            self.load.take_if(|load| !goes_on || owned != Some((load.shard, load.epoch)))
        {
            serving.streams.iter().for_each(|stream| net.close(*stream));
        }
        match (&mut self.load, owned) {
            (Some(load), _) => load.write(net, session, commits),
            (None, Some((shard, epoch))) if is_tick => {
                let mut load =
                    Load { address, shard, epoch, call: None, stage: Stage::Claiming, next: Offset::ZERO };
                load.append(net, session, machine::claim(epoch, net.wall_ms()), None);
                self.load = Some(load);
            }
            _ => {}
        }
    }
}

impl Load {
    fn call(
        &mut self,
        net: &mut Net,
        session: &Session,
        message: impl FnOnce(Call, Option<PartitionKey>) -> Message,
    ) {
        let call = net.unique();
        self.call = Some((call, net.now_ms));
        if let Some(leader) =
            session.image.topics[&self.shard.topic].partitions[self.shard.index as usize].leader
        {
            net.send(
                self.address,
                Address::Broker(leader.0 as usize),
                message(call, Some(self.shard.into())),
            );
        }
    }

    fn append(&mut self, net: &mut Net, session: &Session, batch: Bytes, expected: Option<Offset>) {
        let (writer_epoch, expected_offset) = (Some(self.epoch), expected.map(|offset| offset.0));
        self.call(net, session, |call, partition| {
            Message::Append(call, AppendRequest { partition, batch, writer_epoch, expected_offset })
        });
    }

    /// Says whether this load goes on.
    fn tick(&mut self, net: &mut Net) -> bool {
        if let Stage::Serving(serving) = &mut self.stage {
            for stream in
                serving.streams.extract_if(.., |stream| net.notices_break(*stream)).collect::<Vec<_>>()
            {
                serving.shard.disconnect(StreamId(stream as u64), time(net));
            }
            serving.shard.tick(time(net));
        }
        self.call.is_none_or(|(_, at_ms)| net.now_ms < at_ms + CALL_PATIENCE_MS)
    }

    /// Says whether this load goes on.
    fn handle(&mut self, net: &mut Net, session: &Session, commits: &mut Commits, message: Message) -> bool {
        if let Message::Appended(call, _) | Message::Batches(call, _) = &message
            && self.call.take_if(|(awaited, _)| awaited == call).is_none()
        {
            return true;
        }
        match (&mut self.stage, message) {
            (_, Message::Appended(_, Err(_)) | Message::Batches(_, Err(_))) => return false,
            (Stage::Claiming, Message::Appended(_, Ok(claimed))) => {
                self.stage = Stage::Replaying(Replay::default(), claimed)
            }
            (Stage::Replaying(replay, claimed), Message::Batches(_, Ok(read))) => {
                if read.next_offset <= self.next.0 {
                    return false;
                }
                machine::replay_batches(replay, &read.batches, self.next..*claimed)
                    .expect("the shard's log is readable");
                self.next = Offset(read.next_offset);
            }
            (Stage::Serving(serving), Message::Appended(_, Ok(base_offset))) => {
                self.next = base_offset + serving.held.2;
                serving.release(net, self.address, commits, self.next);
            }
            (Stage::Serving(serving), Message::Say(stream, request)) => {
                serving.hear(net, self.address, stream, request)
            }
            (Stage::Serving(serving), Message::Commit(request, epochs)) => {
                serving.commit(net, &request, &epochs)
            }
            (_, Message::Say(stream, _)) => net.close(stream),
            _ => {}
        }
        match &mut self.stage {
            Stage::Replaying(replay, claimed) if self.next >= *claimed => {
                self.next = *claimed + 1;
                let shard =
                    std::mem::take(replay).finish(session.image.clone(), Settings::default(), time(net));
                let (streams, backlog, accepted, held) = Default::default();
                self.stage = Stage::Serving(Box::new(Serving { shard, streams, backlog, accepted, held }));
            }
            Stage::Replaying(..) if self.call.is_none() => {
                let offset = self.next.0;
                self.call(net, session, |call, partition| {
                    Message::Read(call, ReadRequest { partition, offset, max_bytes: 20_000 })
                });
            }
            _ => {}
        }
        true
    }

    fn write(&mut self, net: &mut Net, session: &Session, commits: &mut Commits) {
        let Stage::Serving(serving) = &mut self.stage else { return };
        serving.shard.set_image(session.image.clone(), time(net));
        serving.backlog.push(&serving.shard.take_records(), net.wall_ms());
        if self.call.is_some() {
            return;
        }
        // A run is too short for more than one batch to build up.
        let batch = std::mem::take(&mut serving.backlog).batches.pop();
        let count = batch.as_ref().map_or(0, |batch| batch.record_count() as i64);
        serving.held = (std::mem::take(&mut serving.accepted), serving.shard.take_notices(), count);
        match batch {
            Some(batch) => self.append(net, session, batch.finish(Compression::None, None), Some(self.next)),
            None => serving.release(net, self.address, commits, self.next),
        }
    }
}

impl Serving {
    fn hear(&mut self, net: &mut Net, address: Address, stream: Stream, request: Request) {
        let Request::Join(join) = request else {
            self.shard.hear(StreamId(stream as u64), request, time(net));
            return;
        };
        let joiner = Joiner::checked(join, "sim", String::new()).expect("the join is well formed");
        match self.shard.join(StreamId(stream as u64), joiner, time(net)) {
            Ok(()) => _ = self.streams.insert(stream),
            Err(error) => {
                assert_eq!(error.code(), ErrorCode::MemberFenced, "{error}");
                net.write(stream, address, Message::Notice(stream, Notice::End(Err(error))));
            }
        }
    }

    fn commit(&mut self, net: &Net, request: &CommitOffsetsRequest, epochs: &[i32]) {
        let Ok(response) = self.shard.commit(request.clone(), time(net)) else { return };
        for (offset, epoch) in request.offsets.iter().zip(epochs) {
            if !response.refused.iter().any(|refused| refused.partition == offset.partition) {
                let owner = (request.member_id.clone(), *epoch);
                self.accepted.push((offset.partition, Step::Committed { owner, offset: offset.offset }));
            }
        }
    }

    /// Lets out what waited for the log to reach `end`.
    fn release(&mut self, net: &mut Net, address: Address, commits: &mut Commits, end: Offset) {
        let (accepted, notices, _) = std::mem::take(&mut self.held);
        accepted.into_iter().for_each(|(partition, step)| commits.note(partition, end, step));
        for (StreamId(stream), notice) in notices {
            if let Notice::Assign(assignment) = &notice {
                for assigned in assignment.topics.iter().flat_map(|topic| &topic.partitions) {
                    commits.note(
                        assigned.partition,
                        end,
                        Step::Shown { offset: assigned.committed_offset.unwrap_or(0) },
                    );
                }
            }
            net.write(stream as Stream, address, Message::Notice(stream as Stream, notice));
        }
    }
}
