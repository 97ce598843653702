//! Registration, heartbeats and fencing of brokers and coordinators.

use std::collections::BTreeMap;
use std::time::Duration;

use anabranch_api::internal::change::Change as Kind;
use anabranch_api::internal::{
    ClusterInfo, HeartbeatRequest, LogReport, Node, NodeDetails, NodeKey, RegisterRequest, RegisterResponse,
    Role,
};
use anabranch_api::{Error, ErrorCode, NodeId, Result, TopicId};
use anabranch_cluster::{Image, PartitionId};
use prost::Message;

use super::leaders::Loss;
use super::sessions::{Member, live};
use super::{Controller, Draft, auto_moves, brokers, invalid, restore, rollbacks, shards};

/// Ids that are given out start here, clear of those that people choose.
pub(super) const FIRST_GIVEN_ID: i32 = 1_000_000;
const MAX_NODES_PER_ROLE: usize = 10_000;
const MAX_DETAILS_BYTES: usize = 64 << 10;

impl Controller {
    /// Starts a node's session under a new epoch, and gives it what it is to lead or own.
    pub fn register(&mut self, draft: &mut Draft, request: RegisterRequest) -> Result<RegisterResponse> {
        self.replica_index.catch_up(draft.image());
        let role = request.role();
        let details = check_request(&request)?;
        let cluster_id = check_cluster(draft.image(), &request, details)?.cluster_id.clone();
        let heartbeat_interval_ms =
            self.settings.heartbeat_interval().as_millis().try_into().unwrap_or(u32::MAX);
        let granted =
            |id, epoch| RegisterResponse { cluster_id, id, epoch, heartbeat_interval_ms, wants_copy: false };

        let repeat = live(draft.image()).find(|node| {
            node.role() == role
                && request.id.is_none_or(|id| id == node.id)
                && incarnation(node) == details.incarnation
        });
        if let Some(node) = repeat {
            return Ok(granted(node.id, node.epoch));
        }

        let id = match request.id {
            Some(id) => NodeId(id),
            None => give_coordinator_id(draft)?,
        };
        let mut log_reports = BTreeMap::new();
        for log_report in &request.log_reports {
            let key = log_report.partition.as_ref().ok_or_else(|| invalid("a holding names no partition"))?;
            log_reports
                .insert(PartitionId::new(TopicId::try_from(&key.topic_id)?, key.partition), log_report);
        }
        let member = Member { role, id };
        self.check_admission(draft.image(), member, details, &log_reports)?;
        self.auth_flags.admit(draft.image(), id, draft.version(), request.authenticates)?;
        let known = member.find(draft.image());
        let loss = match known {
            Some(known) => assess_loss(known, &request, details)?,
            None => Loss::Unknown,
        };
        let rack = if request.keeps_rack { draft.image().rack_of(id) } else { &details.rack }.to_owned();
        let epoch = draft.version();
        let node = Node {
            role: role.into(),
            id: id.0,
            epoch,
            live: true,
            details: Some(NodeDetails { rack, ..details.clone() }),
            draining: known.is_some_and(|known| known.draining),
            stored_version: known.map_or(0, |known| known.stored_version.min(request.stored_version())),
            ..Node::default()
        };
        draft.push(Kind::Node(auto_moves::on_registration(draft.image(), known.map(|known| &**known), node)));
        if role == Role::Broker {
            self.handle_broker_registered(draft, id, loss, &log_reports);
            if draft.image().is_restoring() {
                restore::adopt(draft, id, &log_reports);
            }
        } else {
            shards::renew(draft, id);
        }
        self.reconcile_cluster(draft);
        Ok(granted(id.0, epoch))
    }

    fn check_admission(
        &self,
        image: &Image,
        member: Member,
        details: &NodeDetails,
        log_reports: &BTreeMap<PartitionId, &LogReport>,
    ) -> Result<()> {
        let Some(known) = member.find(image) else {
            let nodes = if member.role == Role::Broker { &image.brokers } else { &image.coordinators };
            if nodes.len() >= MAX_NODES_PER_ROLE {
                return Err(refused(format!(
                    "{member} is over the limit of {MAX_NODES_PER_ROLE} of its kind"
                )));
            }
            return Ok(());
        };
        let other = known.details.as_ref().filter(|known| known.directory_id != details.directory_id);
        let Some(other) = other.filter(|_| member.role == Role::Broker) else { return Ok(()) };
        if known.live {
            let address = &other.internal_address;
            return Err(Error::new(
                ErrorCode::NodeFenced,
                format!(
                    "{member} is running at {address} with another data directory; give this one another --id"
                ),
            ));
        }
        let sole_copy = self.replica_index.of(member.id).find_map(|id| {
            let topic = image.topics.get(&id.topic)?;
            // A backup may predate this directory. At other times a log in it is older than the one that counts.
            let is_vouched_for = image.is_restoring() && log_reports.contains_key(&id);
            (topic.partition(id.index).ok()?.leader_candidates().eq([member.id]) && !is_vouched_for)
                .then_some((&topic.name, id.index))
        });
        match sole_copy.filter(|_| !brokers::is_disk_loss_accepted(known)) {
            Some((topic, index)) => Err(refused(format!(
                "{member} has the only whole replica of {topic}-{index} in another data directory; \
                 start it with that directory, give this one another --id, or give up those records with \
                 `anabranch cluster accept-disk-loss {}`",
                member.id
            ))),
            None => Ok(()),
        }
    }

    /// Keeps a session alive, and returns whether the node has applied more than it had.
    pub fn heartbeat(&mut self, image: &Image, request: &HeartbeatRequest, now: Duration) -> Result<bool> {
        let node = session_of(image, request)?;
        self.auth_flags.admit(image, NodeId(node.id), node.epoch, request.authenticates)?;
        Ok(self.sessions.heard(node, request.applied_version.min(image.version), now))
    }

    /// Ends the session of a node that is stopping, unless it has ended already.
    pub fn end_session(&mut self, draft: &mut Draft, request: &HeartbeatRequest) -> Result<()> {
        self.replica_index.catch_up(draft.image());
        match session_of(draft.image(), request).map(Member::of) {
            Ok(member) => self.fence(draft, &[member]),
            Err(error) if error.code() == ErrorCode::NodeFenced => return Ok(()),
            Err(error) => return Err(error),
        }
        self.reconcile_cluster(draft);
        Ok(())
    }

    /// A live node that has not yet reported `version` as applied, if there is one.
    pub fn lagging_node(&self, image: &Image, version: u64) -> Option<Member> {
        live(image).find(|node| !self.sessions.has_applied(node, version)).map(Member::of)
    }

    /// Ends sessions. A broker stays in the image for the sake of its data; a coordinator has none.
    pub(super) fn fence(&self, draft: &mut Draft, members: &[Member]) {
        let mut brokers = Vec::new();
        for member in members {
            let Some(node) = member.find(draft.image()) else { continue };
            if member.role == Role::Broker {
                brokers.push(member.id);
                draft.push(Kind::Node(Node { live: false, ..Node::clone(node) }));
            } else {
                draft.push(Kind::NodeRemoved(NodeKey { role: node.role, id: node.id }));
            }
        }
        self.handle_brokers_fenced(draft, &brokers);
    }
}

/// What a node that the cluster knows may have lost since its last session.
fn assess_loss(known: &Node, request: &RegisterRequest, details: &NodeDetails) -> Result<Loss> {
    if directory(known) != details.directory_id {
        return Ok(Loss::Anything);
    }
    if !rollbacks::is_older_copy(known, request) {
        return Ok(if known.epoch == request.intact_since_epoch { Loss::Nothing } else { Loss::Unknown });
    }
    if incarnation(known) == details.incarnation {
        let message = format!("{} has registered again since it sent this", Member::of(known));
        return Err(Error::new(ErrorCode::Unavailable, message));
    }
    Ok(Loss::RolledBack)
}

fn check_request(request: &RegisterRequest) -> Result<&NodeDetails> {
    let details =
        request.details.as_ref().ok_or_else(|| invalid("a registration needs the node's details"))?;
    let broker = request.role() == Role::Broker;
    let fault = if request.role() == Role::Unspecified {
        "a registration needs the node's role"
    } else if request.id.is_some_and(|id| id < 0) {
        "a node's id may not be negative"
    } else if broker && (request.id.is_none() || details.directory_id.is_empty()) {
        "a broker needs an id and a directory id"
    } else if details.incarnation.is_empty() || details.internal_address.is_empty() {
        "a registration needs an incarnation and an internal address"
    } else if details.encoded_len() > MAX_DETAILS_BYTES {
        "a node's addresses and other details may take at most 64 KiB"
    } else {
        return Ok(details);
    };
    Err(invalid(fault))
}

fn check_cluster<'a>(
    image: &'a Image,
    request: &RegisterRequest,
    details: &NodeDetails,
) -> Result<&'a ClusterInfo> {
    let unfounded = || Error::new(ErrorCode::Unavailable, "the cluster has not been founded yet");
    let cluster = image.cluster.as_ref().ok_or_else(unfounded)?;
    if !request.cluster_id.is_empty() && request.cluster_id != cluster.cluster_id {
        return Err(refused(format!(
            "this node belongs to cluster {}, but --metadata leads to cluster {}",
            request.cluster_id, cluster.cluster_id
        )));
    }
    if !(details.min_version..=details.max_version).contains(&cluster.cluster_version) {
        return Err(refused(format!(
            "the cluster is at version {}, and this node runs at {} to {}; use another release",
            cluster.cluster_version, details.min_version, details.max_version
        )));
    }
    Ok(cluster)
}

/// An id is never given twice, so a coordinator that comes back finds its own still free.
fn give_coordinator_id(draft: &mut Draft) -> Result<NodeId> {
    let image = draft.image();
    let mut ids = (image.next_coordinator_id.max(FIRST_GIVEN_ID)..i32::MAX).map(NodeId);
    let id = ids.find(|id| !image.coordinators.contains_key(id));
    let id = id.ok_or_else(|| refused("no coordinator id is left to give; choose one with --id"))?;
    draft.push(Kind::NextCoordinatorId(id.0 + 1));
    Ok(id)
}

/// The live registration that a heartbeat belongs to.
fn session_of<'a>(image: &'a Image, request: &HeartbeatRequest) -> Result<&'a Node> {
    let member = request.node.as_ref().map(Member::from).filter(|member| member.role != Role::Unspecified);
    let member = member.ok_or_else(|| invalid("a heartbeat needs the node's role and id"))?;
    match member.find(image).filter(|node| node.live) {
        Some(node) if node.epoch == request.epoch && incarnation(node) == request.incarnation => Ok(node),
        // This ends the caller, so it needs a later registration: an earlier one may be a stale image's.
        Some(node) if node.epoch > request.epoch && incarnation(node) != request.incarnation => {
            let address = node.details.as_ref().map_or("", |details| &details.internal_address);
            Err(refused(format!("another process, at {address}, has registered as {member}")))
        }
        _ => Err(Error::new(ErrorCode::NodeFenced, format!("the session of {member} has ended"))),
    }
}

fn directory(node: &Node) -> &str {
    node.details.as_ref().map_or("", |details| &details.directory_id)
}

fn incarnation(node: &Node) -> &str {
    node.details.as_ref().map_or("", |details| &details.incarnation)
}

fn refused(message: impl Into<String>) -> Error {
    Error::new(ErrorCode::NodeRefused, message)
}
