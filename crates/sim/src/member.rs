//! A group member that commits rising offsets for whatever it believes that it owns.

use std::collections::BTreeMap;

use anabranch_api::ErrorCode;
use anabranch_api::v1::join_group_request::{Acknowledgement, Heartbeat, Join, Leave, Request};
use anabranch_api::v1::{Assignment, CommitOffsetsRequest, CommittedOffset, Subscription};
use anabranch_cluster::Image;
use anabranch_coordinator::machine::Notice;

use crate::checks::Checks;
use crate::net::{Address, Message, Net, Stream, coordinator_of};
use crate::world::LOG_TOPIC;

pub(crate) const GROUP: &str = "group";
const TICK_MS: u64 = 400;

#[derive(Debug)]
pub(crate) struct Member {
    address: Address,
    id: String,
    epoch: i32,
    /// With the coordinator that it leads to.
    stream: Option<(Stream, Address)>,
    /// Each partition's assigned epoch and position.
    owned: BTreeMap<i32, (i32, i64)>,
    sequence: u64,
    pub(crate) commits: bool,
}

impl Member {
    pub(crate) fn new(net: &mut Net, index: usize) -> Self {
        let address = Address::Member(index);
        let after_ms = net.random.u64(..3000);
        net.remind(address, after_ms, Message::Tick);
        Self {
            address,
            id: net.unique().to_string(),
            epoch: 0,
            stream: None,
            owned: BTreeMap::new(),
            sequence: 0,
            commits: true,
        }
    }

    /// Comes back as a new member, having said goodbye or not.
    pub(crate) fn restart(&mut self, net: &mut Net, leaves: bool) {
        if leaves {
            self.say(net, Request::Leave(Leave::default()));
        }
        self.stream.take().into_iter().for_each(|(stream, _)| net.close(stream));
        self.id = net.unique().to_string();
        self.epoch = 0;
        self.owned.clear();
    }

    fn say(&self, net: &mut Net, request: Request) {
        if let Some((stream, _)) = self.stream {
            net.write(stream, self.address, Message::Say(stream, request));
        }
    }

    pub(crate) fn handle(&mut self, net: &mut Net, image: &Image, checks: &mut Checks, message: Message) {
        match message {
            Message::Tick => self.tick(net, image, checks),
            Message::Notice(stream, _) if self.stream.is_none_or(|(open, _)| open != stream) => {}
            Message::Notice(_, Notice::Assign(assignment)) => self.take(net, &assignment),
            Message::Notice(_, Notice::End(Err(error))) if error.code() == ErrorCode::MemberFenced => {
                self.restart(net, false)
            }
            Message::Notice(stream, Notice::End(_)) => net.close(stream),
            other => unreachable!("a member got {other:?}"),
        }
    }

    fn tick(&mut self, net: &mut Net, image: &Image, checks: &mut Checks) {
        net.remind(self.address, TICK_MS, Message::Tick);
        let coordinator = coordinator_of(image, image.shard_of_group(GROUP));
        // It is slow to hear of a new coordinator, and goes on with the old one meanwhile.
        let ended = self.stream.take_if(|(stream, to)| {
            net.notices_break(*stream) || Some(*to) != coordinator && net.happens(200)
        });
        ended.into_iter().for_each(|(stream, _)| net.close(stream));
        match (self.stream, coordinator) {
            (Some((_, to)), _) => {
                self.say(net, Request::Heartbeat(Heartbeat::default()));
                self.commit(net, checks, to);
            }
            (None, Some(to)) => {
                self.stream = Some((net.open(self.address, to), to));
                let join = Join {
                    group: GROUP.to_owned(),
                    member_id: self.id.clone(),
                    member_epoch: self.epoch,
                    subscription: Some(Subscription {
                        topics: vec![LOG_TOPIC.to_owned()],
                        ..Subscription::default()
                    }),
                    session_timeout_ms: 3000,
                    ..Join::default()
                };
                self.say(net, Request::Join(join));
            }
            (None, None) => {}
        }
    }

    fn commit(&mut self, net: &mut Net, checks: &mut Checks, to: Address) {
        if self.owned.is_empty() || !self.commits {
            return;
        }
        self.sequence += 1;
        let offsets = self.owned.iter_mut().map(|(&partition, (_, position))| {
            match &mut checks.switches {
                // A switch looks at the log, so these offsets must be real. Now and then a lane falls behind.
                Some(switches) => {
                    let end = checks.logs.end(switches.locate(partition).0).0;
                    *position = if net.happens(900) { end } else { end.min(*position + 1) }.max(*position);
                    switches.handle(partition, *position);
                }
                None => *position += 1,
            }
            CommittedOffset {
                topic: LOG_TOPIC.to_owned(),
                partition,
                offset: *position,
                ..CommittedOffset::default()
            }
        });
        let request = CommitOffsetsRequest {
            group: GROUP.to_owned(),
            member_id: self.id.clone(),
            member_epoch: self.epoch,
            offsets: offsets.collect(),
            sequence: self.sequence,
        };
        net.send(
            self.address,
            to,
            Message::Commit(request, self.owned.values().map(|(epoch, _)| *epoch).collect()),
        );
    }

    fn take(&mut self, net: &mut Net, assignment: &Assignment) {
        let owned = assignment.topics.iter().flat_map(|topic| &topic.partitions).map(|assigned| {
            let kept =
                self.owned.get(&assigned.partition).filter(|(epoch, _)| *epoch == assigned.assigned_epoch);
            (
                assigned.partition,
                kept.copied().unwrap_or((assigned.assigned_epoch, assigned.committed_offset.unwrap_or(0))),
            )
        });
        self.owned = owned.collect();
        self.epoch = assignment.member_epoch;
        self.say(net, Request::Acknowledgement(Acknowledgement { member_epoch: self.epoch }));
    }
}
