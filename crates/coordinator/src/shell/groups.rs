//! A shard of groups as its task holds it: the state machine, its members' streams, and the calls that wait on it.

use std::collections::HashMap;
use std::sync::Arc;

use anabranch_api::Result;
use anabranch_api::v1::join_group_request::Request;
use anabranch_cluster::{Image, names};
use tokio::sync::oneshot;

use super::driver::{Command, Handle, Host, Queue, Reply};
use super::errands::Errands;
use super::log::ShardLog;
use super::stream::Outlet;
use crate::model::{CallId, Settings, StreamId, Time};
use crate::shard::{Answer, Errand, Joiner, Notice, Replay, Shard};
use crate::store::Record;

pub(super) type ShardHandle = Handle<Groups>;
type Wait = Box<dyn FnOnce(&mut Shard, CallId, Time) -> Result<()> + Send>;

pub(super) enum GroupRequest {
    Wait(Wait, oneshot::Sender<Result<Answer>>),
    Join(StreamId, Box<Joiner>, Outlet, oneshot::Sender<Result<()>>),
    Hear(StreamId, Request),
    Disconnect(StreamId),
}

impl From<GroupRequest> for Command<Groups> {
    fn from(request: GroupRequest) -> Self {
        Self::Request(request)
    }
}

impl ShardHandle {
    /// Runs a handler that reads offsets. It answers only if no other coordinator has taken over the shard.
    pub(super) async fn read_latest<T: Send + 'static>(
        &self,
        handler: impl FnOnce(&mut Shard, Time) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.call(|shard, now| {
            shard.confirm_ownership();
            handler(shard, now)
        })
        .await
    }

    /// Runs a handler whose answer the shard may give much later. It has no deadline of its own.
    pub(super) async fn wait(
        &self,
        handler: impl FnOnce(&mut Shard, CallId, Time) -> Result<()> + Send + 'static,
    ) -> Result<Answer> {
        self.ask(|reply| GroupRequest::Wait(Box::new(handler), reply).into()).await
    }
}

#[derive(Debug)]
pub(super) struct Groups {
    shard: Shard,
    outlets: HashMap<StreamId, Outlet>,
    /// The calls that the shard has yet to answer: at most a join and a sync for each classic member.
    waiting: HashMap<CallId, oneshot::Sender<Result<Answer>>>,
    next_call_id: u64,
    errands: Errands,
}

impl Groups {
    fn answer(&mut self, call_id: CallId, answer: Result<Answer>, replies: &mut Vec<Reply>) {
        if let Some(reply) = self.waiting.remove(&call_id) {
            replies.push(Box::new(move || drop(reply.send(answer))));
        }
    }
}

impl Host for Groups {
    type Machine = Shard;
    type Replay = Replay;
    type Request = GroupRequest;
    type Held = (Vec<(StreamId, Notice)>, Vec<Errand>);
    const TOPIC: &str = names::OFFSETS_TOPIC;
    const CONTENTS: &str = "groups";

    fn new(replay: Replay, log: &ShardLog, settings: Settings, queue: &Queue<Self>, now: Time) -> Self {
        let image = log.images.borrow().clone();
        Self {
            shard: replay.finish(log.id(), image, settings, now),
            outlets: HashMap::new(),
            waiting: HashMap::new(),
            next_call_id: 0,
            errands: Errands::new(log, queue),
        }
    }

    fn machine(&mut self) -> &mut Shard {
        &mut self.shard
    }

    fn set_image(&mut self, image: Arc<Image>, now: Time) {
        self.shard.set_image(image, now);
    }

    fn handle(&mut self, request: GroupRequest, now: Time, replies: &mut Vec<Reply>) {
        match request {
            GroupRequest::Wait(handler, reply) => {
                let call_id = CallId(self.next_call_id);
                self.next_call_id += 1;
                self.waiting.insert(call_id, reply);
                if let Err(error) = handler(&mut self.shard, call_id, now) {
                    self.answer(call_id, Err(error), replies);
                }
            }
            GroupRequest::Join(stream, joiner, outlet, reply) => {
                // The assignment carries offsets, and a member that only reconnects changes nothing.
                self.shard.confirm_ownership();
                let outcome = self.shard.join(stream, *joiner, now);
                if outcome.is_ok() {
                    self.outlets.insert(stream, outlet);
                }
                replies.push(Box::new(move || drop(reply.send(outcome))));
            }
            GroupRequest::Hear(stream, request) => {
                let is_heartbeat = matches!(request, Request::Heartbeat(_));
                // The answer tells of nothing stored, so a slow disk need not make the member doubt us.
                if self.shard.hear(stream, request, now)
                    && is_heartbeat
                    && let Some(outlet) = self.outlets.get(&stream)
                {
                    outlet.answer_heartbeat();
                }
            }
            GroupRequest::Disconnect(stream) => self.shard.disconnect(stream, now),
        }
    }

    fn next_deadline_ms(&self) -> Option<i64> {
        self.shard.next_deadline_ms()
    }

    fn tick(&mut self, now: Time, _: &mut Vec<Reply>) {
        self.shard.tick(now);
    }

    fn prepare_write(&mut self, now: Time) {
        self.shard.prepare_write(now);
    }

    fn take_records(&mut self) -> Vec<Record> {
        self.shard.take_records()
    }

    fn hold(&mut self, replies: &mut Vec<Reply>) -> Self::Held {
        self.shard
            .take_answers()
            .into_iter()
            .for_each(|(call_id, answer)| self.answer(call_id, answer, replies));
        (self.shard.take_notices(), self.shard.take_errands())
    }

    fn release(&mut self, (notices, errands): Self::Held) {
        self.errands.start(errands);
        for (stream, notice) in notices {
            let is_last = matches!(notice, Notice::End(_));
            if let Some(outlet) = self.outlets.get(&stream) {
                outlet.tell(notice);
            }
            if is_last {
                self.outlets.remove(&stream);
            }
        }
    }
}
