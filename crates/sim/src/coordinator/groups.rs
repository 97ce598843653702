//! The shard of groups: the members' streams and commits, and the offsets of transactions.

use std::collections::BTreeSet;

use anabranch_api::internal::SettleOffsetsRequest;
use anabranch_api::v1::join_group_request::Request;
use anabranch_api::v1::{CommitOffsetsRequest, FetchOffsetsRequest};
use anabranch_api::{ErrorCode, Result};
use anabranch_cluster::{Image, PartitionId};
use anabranch_coordinator::machine::{Errand, Joiner, Notice, Record, Replay, Settings, Shard, StreamId};
use anabranch_record::Offset;

use super::errands::Errands;
use super::load::{Place, Served};
use crate::checks::{Completion, Step};
use crate::member::GROUP;
use crate::net::{Call, Message, Net, Outcome, Stream};

#[derive(Debug)]
pub(super) struct Groups {
    shard: Shard,
    streams: BTreeSet<Stream>,
    accepted: Accepted,
    held: (Accepted, Vec<(StreamId, Notice)>, Vec<Errand>),
    errands: Errands,
}

/// What the checks are to hear of once it is durable.
#[derive(Debug, Default)]
struct Accepted {
    commits: Vec<(i32, Step)>,
    completions: Vec<Completion>,
}

impl Served for Groups {
    type Replay = Replay;

    fn shard(image: &Image) -> Result<PartitionId> {
        image.shard_of_group(GROUP)
    }

    fn start(replay: Replay, at: &Place<'_>) -> Self {
        Self {
            shard: replay.finish(
                Self::shard(&at.session.image).expect("it was loaded from there"),
                at.session.image.clone(),
                Settings::default(),
                at.time(),
            ),
            streams: Default::default(),
            accepted: Default::default(),
            held: Default::default(),
            errands: Default::default(),
        }
    }

    fn tick(&mut self, at: &mut Place<'_>) {
        for stream in self.streams.extract_if(.., |stream| at.net.notices_break(*stream)).collect::<Vec<_>>()
        {
            self.shard.disconnect(StreamId(stream as u64), at.time());
        }
        self.errands.tick(at, &mut self.shard);
        self.shard.tick(at.time());
    }

    fn handle(&mut self, at: &mut Place<'_>, message: &Message) -> Option<(Call, Result<Outcome>)> {
        match message {
            Message::Say(stream, request) => self.hear(at, *stream, request.clone()),
            Message::Commit(request, epochs) => self.commit(at, request, epochs),
            Message::Hold(call, request) => {
                return Some((
                    *call,
                    self.shard
                        .commit_transactional_offsets(request.clone(), at.time())
                        .map(|_| Outcome::Nothing),
                ));
            }
            Message::CompleteOffsets(call, request) => {
                return Some((*call, self.complete_transaction(at, request)));
            }
            Message::ShareHeartbeat(request) => {
                self.shard.share_heartbeat(request.clone(), "sim", "", at.time()).expect("a member may join");
            }
            Message::LoadShareState(call, request) => {
                let loaded = self.shard.load_share_state(request, at.time());
                return Some((*call, loaded.map(|stored| Outcome::ShareState(Box::new(stored)))));
            }
            Message::WriteShareState(call, request) => {
                let written = self.shard.write_share_state(request.clone(), at.time());
                return Some((*call, written.map(|()| Outcome::Nothing)));
            }
            _ => self.errands.hear(at, &mut self.shard, message),
        }
        None
    }

    fn prepare_write(&mut self, at: &Place<'_>) {
        self.shard.prepare_write(at.time());
    }

    fn take_records(&mut self, at: &Place<'_>) -> Vec<Record> {
        self.shard.set_image(at.session.image.clone(), at.time());
        self.shard.take_records()
    }

    fn hold(&mut self) {
        self.held =
            (std::mem::take(&mut self.accepted), self.shard.take_notices(), self.shard.take_errands());
    }

    fn release(&mut self, at: &mut Place<'_>, end: Offset) {
        let (Accepted { commits, completions }, notices, errands) = std::mem::take(&mut self.held);
        errands.into_iter().for_each(|errand| self.errands.start(at, errand));
        commits.into_iter().for_each(|(partition, step)| at.checks.note_step(at.net, partition, end, step));
        completions.into_iter().for_each(|completion| at.checks.transactions.completed(&completion));
        for (StreamId(stream), notice) in notices {
            if let Notice::Assign(assignment) = &notice {
                for assigned in assignment.topics.iter().flat_map(|topic| &topic.partitions) {
                    let shown = Step::Shown { offset: assigned.committed_offset.unwrap_or(0) };
                    at.checks.note_step(at.net, assigned.partition, end, shown);
                }
            }
            at.net.write(stream as Stream, at.address, Message::Notice(stream as Stream, notice));
        }
    }

    fn turn_away(net: &mut Net, message: &Message) {
        if let Message::Say(stream, _) = message {
            net.close(*stream);
        }
    }

    fn stop(&self, net: &mut Net) {
        self.streams.iter().for_each(|stream| net.close(*stream));
    }
}

impl Groups {
    fn hear(&mut self, at: &mut Place<'_>, stream: Stream, request: Request) {
        let Request::Join(join) = request else {
            self.shard.hear(StreamId(stream as u64), request, at.time());
            return;
        };
        let joiner = Joiner::checked(join, "sim", String::new()).expect("the join is well formed");
        match self.shard.join(StreamId(stream as u64), joiner, at.time()) {
            Ok(()) => _ = self.streams.insert(stream),
            Err(error) => {
                assert_eq!(error.code(), ErrorCode::MemberFenced, "{error}");
                at.net.write(stream, at.address, Message::Notice(stream, Notice::End(Err(error))));
            }
        }
    }

    fn commit(&mut self, at: &Place<'_>, request: &CommitOffsetsRequest, epochs: &[i32]) {
        let Ok(response) = self.shard.commit(request.clone(), at.time()) else { return };
        for (offset, epoch) in request.offsets.iter().zip(epochs) {
            if !response.refused.iter().any(|refused| refused.partition == offset.partition) {
                let owner = (request.member_id.clone(), *epoch);
                self.accepted
                    .commits
                    .push((offset.partition, Step::Committed { owner, offset: offset.offset }));
            }
        }
    }

    fn complete_transaction(&mut self, at: &Place<'_>, request: &SettleOffsetsRequest) -> Result<Outcome> {
        self.shard.complete_transaction(request, at.time())?;
        let fetch = FetchOffsetsRequest { group: request.group.clone(), ..FetchOffsetsRequest::default() };
        let offsets =
            self.shard.fetch_offsets(&fetch)?.offsets.into_iter().map(|one| (one.partition, one.offset));
        self.accepted
            .completions
            .push(Completion { marker: request.marker.unwrap_or_default(), offsets: offsets.collect() });
        Ok(Outcome::Nothing)
    }
}
