//! The metadata service: the real controller, with every delta committed at once.

use std::sync::Arc;
use std::time::Duration;

use anabranch_api::internal::alter_request::Request;
use anabranch_api::internal::change::Change;
use anabranch_api::internal::operate_request::Operation;
use anabranch_api::internal::{AlterRequest, ClockReading, OperateRequest, PartitionInfo};
use anabranch_api::v1::{ElectLeadersRequest, ElectionType, MoveReplicasRequest, ReplicaMove};
use anabranch_api::{ErrorCode, Result, TopicId};
use anabranch_cluster::Image;
use anabranch_metadata::controller::{Controller, Draft, Settings};

use crate::bucket::Reply;
use crate::cases::Case;
use crate::net::{Address, Message, Net, Stream};

const SETTINGS: Settings = Settings { min_brokers: 3, session_timeout: Duration::from_secs(3) };

#[derive(Debug)]
pub(crate) struct Metadata {
    /// Absent while there is no quorum.
    controller: Option<(Controller, u64)>,
    pub(crate) image: Arc<Image>,
    watches: Vec<Stream>,
    pub(crate) elections: u64,
}

impl Metadata {
    pub(crate) fn new(net: &mut Net) -> Self {
        net.remind(Address::Metadata, 0, Message::Tick);
        Self {
            controller: Some((Controller::new(SETTINGS), 0)),
            image: Arc::default(),
            watches: Vec::new(),
            elections: 0,
        }
    }

    pub(crate) fn stop(&mut self, net: &mut Net) {
        self.controller = None;
        self.watches.clear();
        net.close_all_of(Address::Metadata);
    }

    /// A new leader, which knows only the image.
    pub(crate) fn start(&mut self, net: &Net) {
        self.controller.get_or_insert_with(|| (Controller::new(SETTINGS), net.now_ms));
    }

    pub(crate) fn has_quorum(&self) -> bool {
        self.controller.is_some()
    }

    pub(crate) fn alter(&mut self, net: &mut Net, request: Request) -> Option<Result<()>> {
        let altered = self.change(net, |controller, draft| {
            controller.alter(draft, AlterRequest { request: Some(request), ..AlterRequest::default() })
        });
        Some(altered?.map(drop))
    }

    /// The move may be refused, as an operator's may.
    pub(crate) fn move_replicas(&mut self, net: &mut Net, wanted: ReplicaMove) {
        net.note(format_args!("asking for {wanted:?}"));
        let moves = MoveReplicasRequest { moves: vec![wanted], ..Default::default() };
        self.operate(net, Operation::MoveReplicas(moves));
    }

    pub(crate) fn elect_preferred_leaders(&mut self, net: &mut Net) {
        net.note(format_args!("asking for the preferred leaders"));
        let election =
            ElectLeadersRequest { r#type: ElectionType::Preferred.into(), all: true, ..Default::default() };
        self.operate(net, Operation::ElectLeaders(election));
    }

    fn operate(&mut self, net: &mut Net, operation: Operation) {
        let request = OperateRequest { operation: Some(operation), ..Default::default() };
        self.change(net, |controller, draft| controller.operate(draft, request));
    }

    fn change<T>(
        &mut self,
        net: &mut Net,
        handler: impl FnOnce(&mut Controller, &mut Draft) -> Result<T>,
    ) -> Option<Result<T>> {
        let (controller, _) = self.controller.as_mut()?;
        let mut draft = Draft::new(&self.image, net.random.u128(..));
        let reply = handler(controller, &mut draft);
        if let Some(delta) = draft.finish().filter(|_| reply.is_ok()) {
            let before = self.image.clone();
            Arc::make_mut(&mut self.image).apply(&delta).expect("a delta applies");
            controller.committed(&before, &delta);
            for change in delta.changes.iter().filter_map(|change| change.change.as_ref()) {
                match change {
                    Change::Partition(info) => self.note_partition(net, &before, info),
                    Change::Node(node) if !node.live || node.epoch == delta.version => {
                        net.note(format_args!(
                            "{:?} {}: live {}, epoch {}",
                            node.role(),
                            node.id,
                            node.live,
                            node.epoch
                        ))
                    }
                    _ => {}
                }
            }
            for &watch in &self.watches {
                net.write(watch, Address::Metadata, Message::Image(watch, self.image.clone()));
            }
        }
        Some(reply)
    }

    fn note_partition(&mut self, net: &mut Net, before: &Image, info: &PartitionInfo) {
        let topic = TopicId::try_from(&info.topic_id).ok().and_then(|id| before.topics.get(&id));
        let Some(topic) = topic.filter(|topic| crate::checks::is_used(topic, info.index)) else { return };
        let now = &self.image.topics[&topic.id].partitions[info.index as usize];
        let old = &topic.partitions[info.index as usize];
        self.elections += u64::from(now.leader.is_some() && now.leader != old.leader);
        net.note(format_args!("{}-{}: {now:?}", topic.name, info.index));
        // No fault here destroys the only whole replica, so this would be a false alarm.
        assert_eq!(now.rolled_back_replica, None, "{}-{} waits for an operator", topic.name, info.index);

        crate::auto_moves::check_change(net, before, old, now);
        if old.former_replicas.iter().any(|id| now.replicas.contains(id)) {
            net.reach(Case::ReplicaMovedBack);
        }
        if old.successor.is_some()
            && old.successor == now.leader
            && now.in_sync_replicas == old.in_sync_replicas
        {
            net.reach(Case::ElectionHandedOver);
        }
        if !old.eligible_replicas.is_empty()
            && now.in_sync_replicas.len() == 1
            && now.leader_candidates().count() == 1
        {
            net.reach(Case::EligibleReplicaReleased);
        }
    }

    pub(crate) fn handle(&mut self, net: &mut Net, from: Address, message: Message) {
        let since_ms = self.controller.as_ref().map_or(0, |(_, since_ms)| *since_ms);
        let now = Duration::from_millis(net.now_ms - since_ms);
        match message {
            Message::Tick => {
                net.remind(Address::Metadata, SETTINGS.tick_interval().as_millis() as u64, Message::Tick);
                self.watches.retain(|watch| !net.notices_break(*watch));
                self.change(net, |controller, draft| controller.tick(draft, now));
            }
            Message::Watch(stream) if self.controller.is_none() => net.close(stream),
            Message::Watch(stream) => {
                self.watches.push(stream);
                net.write(stream, Address::Metadata, Message::Image(stream, self.image.clone()));
            }
            Message::Register(call, request) => {
                if let Some(answer) =
                    self.change(net, |controller, draft| controller.register(draft, request))
                {
                    net.send(Address::Metadata, from, Message::Registered(call, answer));
                }
            }
            Message::Heartbeat(_, request) if request.stopping => {
                self.change(net, |controller, draft| controller.end_session(draft, &request));
            }
            Message::Heartbeat(sent, request) => {
                let Some((controller, _)) = &mut self.controller else { return };
                let epoch = request.epoch;
                match controller.heartbeat(&self.image, &request, now) {
                    Ok(_) => {
                        let own_clock =
                            ClockReading { process_id: "metadata".into(), wall_ms: net.wall_ms() };
                        let response = controller.answer(request, own_clock, now);
                        net.send(Address::Metadata, from, Message::Heard(epoch, sent, response));
                    }
                    Err(error) if error.code() == ErrorCode::NodeFenced => {
                        net.send(Address::Metadata, from, Message::Fenced(epoch))
                    }
                    Err(_) => {}
                }
            }
            Message::Show(call, request) => {
                if let Some(shown) =
                    self.change(net, |controller, draft| controller.show_lanes(draft, request))
                {
                    net.send(Address::Metadata, from, Message::Shown(call, shown.map(drop)));
                }
            }
            Message::EditBucket(call, request) => {
                if let Some(edited) =
                    self.change(net, |controller, draft| controller.edit_bucket(draft, request))
                {
                    let reply = edited.map(|edited| Reply::Edited(edited.version));
                    net.send(Address::Metadata, from, Message::Replied(call, reply));
                }
            }
            // It may be late, and is then refused.
            Message::EditMirror(edit) => drop(self.alter(net, crate::mirror::request(edit))),
            Message::Propose(request) => {
                drop(self.change(net, |controller, draft| controller.propose(draft, request)))
            }
            other => unreachable!("the metadata service got {other:?}"),
        }
    }
}
