//! The moves that the cluster makes by itself: a new broker's share, and the replicas of a broker that stays down.
//! `docs/internals/metadata.md` has the rules and their reasons.
//!
//! Which brokers are concerned is in the image. The delays and the loads are only in the leader's memory, so a new
//! leader waits and measures afresh.

mod loads;
mod plan;
mod states;
mod survey;

use std::collections::BTreeMap;
use std::time::Duration;

use anabranch_api::NodeId;
use anabranch_api::internal::{AutoMoveState, LoadReport, Node};
use anabranch_api::v1::{AutomaticMoves, MoveReason, PlannedMove};
use anabranch_cluster::Image;

use self::loads::Loads;
use self::plan::{Move, Plan, Planner};
pub(super) use self::states::{on_registration, stop_balancing, yield_to_operator};
use self::survey::Survey;
use super::moves::{self, Origin};
use super::operations::partition_at;
use super::replica_index::ReplicaIndex;
use super::reports::Reports;
use super::{Controller, Draft};

/// A review may read every partition, so a larger cluster gets fewer.
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);
const PARTITIONS_PER_INTERVAL: usize = 20_000;
/// A broker that is down for less than this part of the delay is taken to be restarting, and nothing is planned.
const RESTART_SHARE_OF_DELAY: u32 = 30;
const MAX_LISTED: usize = 100;

#[derive(Debug, Default)]
pub(super) struct AutoMoves {
    next_review: Duration,
    /// The epoch of the latest session of any broker.
    newest_epoch: u64,
    /// By broker and the epoch of its last session: since when no other broker with replicas has been down.
    down_since: BTreeMap<(NodeId, u64), Duration>,
    /// Since when the cluster has been healthy, with no broker starting.
    healthy_since: Option<Duration>,
    silent_metadata_node: Option<NodeId>,
    /// Present while something is being planned.
    loads: Option<Loads>,
    status: Vec<AutomaticMoves>,
}

/// What one review goes by.
pub(super) struct Context<'a> {
    pub(super) replica_index: &'a ReplicaIndex,
    pub(super) reports: &'a Reports,
    /// In the time for which this leader was awake.
    pub(super) now: Duration,
}

impl Controller {
    /// Names a metadata node that does not answer this leader, if there is one. No automatic move starts meanwhile.
    pub fn set_silent_metadata_node(&mut self, node: Option<NodeId>) {
        self.auto_moves.silent_metadata_node = node;
    }

    /// What the cluster is moving by itself, or is about to, as of the last review.
    pub fn automatic_moves(&self) -> &[AutomaticMoves] {
        &self.auto_moves.status
    }
}

impl AutoMoves {
    /// Takes a heartbeat's report, and returns whether brokers are to go on sending them.
    pub(super) fn hear(&mut self, broker: NodeId, report: Option<LoadReport>) -> bool {
        if let Some((loads, report)) = self.loads.as_mut().zip(report) {
            loads.add(broker, report);
        }
        self.loads.is_some()
    }

    /// The replica index must be up to date with the draft.
    pub(super) fn review(&mut self, draft: &mut Draft, context: &Context<'_>) {
        let Context { replica_index, now, .. } = *context;
        if now < self.next_review || draft.image().cluster_version() < 2 {
            return;
        }
        self.next_review =
            now + REVIEW_INTERVAL * (1 + replica_index.partitions() / PARTITIONS_PER_INTERVAL) as u32;
        let image = draft.image().clone();
        let is_missed = |broker: &Node| {
            !broker.live && (!broker.draining || replica_index.load(NodeId(broker.id)).replicas > 0)
        };
        let down: Vec<&Node> =
            image.brokers.values().map(|broker| &**broker).filter(|one| is_missed(one)).collect();
        self.down_since.retain(|key, _| down.iter().any(|broker| *key == (NodeId(broker.id), broker.epoch)));
        let newest_epoch = image.brokers.values().map(|broker| broker.epoch).max().unwrap_or(0);
        if std::mem::replace(&mut self.newest_epoch, newest_epoch) != newest_epoch {
            self.healthy_since = None;
        }

        let mut review = Review { draft, context, down: &down, survey: None };
        let rebuilds = down.iter().filter(|broker| !broker.draining);
        let mut status: Vec<_> = rebuilds.filter_map(|broker| self.rebuild(&mut review, broker)).collect();
        status.extend(self.balance(&mut review));
        self.status = status;
        if review.survey.is_none() {
            self.loads = None;
        }
    }

    fn rebuild(&mut self, review: &mut Review<'_>, broker: &Node) -> Option<AutomaticMoves> {
        let Context { replica_index, now, .. } = *review.context;
        let id = NodeId(broker.id);
        let mut status = job(MoveReason::Rebuild, &[id]);
        let has_replicas = |id: NodeId| replica_index.load(id).replicas > 0;
        let other = review
            .down
            .iter()
            .map(|other| NodeId(other.id))
            .find(|other| *other != id && has_replicas(*other));
        let since = self.down_since.entry((id, broker.epoch)).or_insert(now);
        if other.is_some() {
            *since = now;
        }
        let down_for = now - *since;
        let Some(delay) = review.draft.image().auto_move_settings().rebuild_delay else {
            return Some(waiting(status, "auto.replica.rebuild.enable=true".into()));
        };
        if broker.auto_move_state() == AutoMoveState::LeftAlone {
            return Some(waiting(
                status,
                format!("`anabranch cluster remove {id}`, since an operator stopped it"),
            ));
        }
        if let Some(other) = other {
            return Some(waiting(status, format!("broker {other}, which is down too")));
        }
        let has_begun = broker.auto_move_state() == AutoMoveState::Rebuilding;
        let left = if has_begun { Duration::ZERO } else { delay.saturating_sub(down_for) };
        status.starts_in_ms = countdown(left);
        if !has_replicas(id) && left.is_zero() {
            states::retire(review.draft, id);
            return None;
        }
        if !has_begun && down_for < delay / RESTART_SHARE_OF_DELAY {
            return Some(status);
        }

        let (survey, plan) = self.plan(review, |planner| planner.rebuild(replica_index, id));
        status.moving_count = survey.count(MoveReason::Rebuild) as i32;
        let Some(plan) = plan else { return Some(waiting(status, LOADS.into())) };
        if let Some(trouble) = &survey.trouble {
            status.waits_for.clone_from(trouble);
        } else if left.is_zero() {
            survey.withdraw_moves_to(review.draft, id);
            if !plan.moves.is_empty() {
                states::set(review.draft, id, AutoMoveState::Rebuilding);
            }
        }
        if plan.moves.is_empty() && status.moving_count == 0 && status.waits_for.is_empty() {
            status.waits_for = plan.obstacle.clone().unwrap_or_default();
        }
        Some(carry_out(review.draft, &plan, status))
    }

    fn balance(&mut self, review: &mut Review<'_>) -> Option<AutomaticMoves> {
        let image = review.draft.image();
        let newcomers = states::awaiting_shares(image);
        let healthy_since = self.healthy_since.take();
        if newcomers.is_empty() {
            return None;
        }
        let mut status = job(MoveReason::Balance, &newcomers);
        let Some(delay) = image.auto_move_settings().balance_delay else {
            return Some(waiting(status, "auto.replica.balance.enable=true".into()));
        };
        if let Some(broker) = review.down.first() {
            return Some(waiting(status, format!("broker {}, which is down", broker.id)));
        }
        let has_rack = |id: &&NodeId| !image.rack_of(**id).is_empty();
        if let Some(id) = newcomers.iter().find(|id| !has_rack(id))
            && image.brokers.keys().any(|id| has_rack(&id))
        {
            return Some(waiting(status, format!("broker {id} to be given a rack, as others have")));
        }

        let (survey, plan) = self.plan(review, |planner| planner.share(&newcomers));
        status.moving_count = survey.count(MoveReason::Balance) as i32;
        if let Some(trouble) = survey.trouble.clone().or_else(|| survey.other_moves()) {
            status.waits_for = trouble;
        } else {
            let now = review.context.now;
            let since = *self.healthy_since.insert(healthy_since.unwrap_or(now));
            status.starts_in_ms = countdown(delay.saturating_sub(now - since));
        }
        let Some(plan) = plan else { return Some(waiting(status, LOADS.into())) };
        if may_start(&status) && plan.moves.is_empty() && status.moving_count == 0 {
            tracing::info!("there is no more to move to the new brokers, {:?}", status.brokers);
            stop_balancing(review.draft);
            return None;
        }
        Some(carry_out(review.draft, &plan, status))
    }

    /// The plan is absent until every live broker has reported its loads.
    fn plan(
        &mut self,
        review: &mut Review<'_>,
        plan: impl FnOnce(Planner<'_>) -> Plan,
    ) -> (Survey, Option<Plan>) {
        let Context { reports, now, .. } = *review.context;
        let survey = review.survey.get_or_insert_with(|| {
            let survey = Survey::of(review.draft.image(), reports, self.silent_metadata_node);
            for broker in reports.brokers_with_full_disks() {
                survey.withdraw_moves_to(review.draft, broker);
            }
            survey
        });
        let image = review.draft.image();
        let loads = self.loads.get_or_insert_with(|| Loads::new(now));
        loads.forget_deleted(image);
        (survey.clone(), loads.is_complete(image).then(|| plan(Planner::new(image, loads, now))))
    }
}

const LOADS: &str = "the brokers to report their loads";

/// One pass over the brokers.
struct Review<'a> {
    draft: &'a mut Draft,
    context: &'a Context<'a>,
    /// The brokers that make the cluster unhealthy by being down.
    down: &'a [&'a Node],
    /// It is made when first needed.
    survey: Option<Survey>,
}

fn job(reason: MoveReason, brokers: &[NodeId]) -> AutomaticMoves {
    AutomaticMoves {
        reason: reason.into(),
        brokers: brokers.iter().map(|id| id.0).collect(),
        ..Default::default()
    }
}

/// An earlier cause stands.
fn waiting(mut status: AutomaticMoves, cause: String) -> AutomaticMoves {
    if status.waits_for.is_empty() {
        status.waits_for = cause;
    }
    status
}

fn countdown(left: Duration) -> Option<i64> {
    (!left.is_zero()).then(|| left.as_millis().try_into().unwrap_or(i64::MAX))
}

fn may_start(status: &AutomaticMoves) -> bool {
    status.waits_for.is_empty() && status.starts_in_ms.is_none()
}

/// Starts as many of the moves as `status` allows, and lists the rest in it.
fn carry_out(draft: &mut Draft, plan: &Plan, mut status: AutomaticMoves) -> AutomaticMoves {
    let room = draft.image().auto_move_settings().max_moves.saturating_sub(status.moving_count as usize);
    let (now, later) = plan.moves.split_at(if may_start(&status) { room.min(plan.moves.len()) } else { 0 });
    for one in now {
        let PlannedMove { topic, partition, .. } = describe(draft.image(), one);
        let Move { from, to, .. } = *one;
        let cause =
            if status.reason() == MoveReason::Rebuild { "the first is down" } else { "the second is new" };
        let detail = format!("moving {topic}-{partition} from broker {from} to broker {to}, since {cause}");
        super::audit::commit_own(draft, "MoveReplicas", vec![detail]);
        let present = partition_at(draft.image(), one.partition).target_replicas();
        let target: Vec<_> = present.map(|id| if id == from { to } else { id }).collect();
        moves::start_as(draft, one.partition, &target, Origin::Automatic(status.reason()))
            .expect("the planner chooses known brokers, each once");
    }
    status.moving_count += now.len() as i32;
    status.planned_count = later.len() as i32;
    status.planned_bytes =
        later.iter().fold(0, |bytes: i64, one| bytes.saturating_add_unsigned(one.size_bytes));
    status.planned = later.iter().take(MAX_LISTED).map(|one| describe(draft.image(), one)).collect();
    status
}

fn describe(image: &Image, one: &Move) -> PlannedMove {
    PlannedMove {
        topic: image.topics[&one.partition.topic].name.clone(),
        partition: one.partition.index,
        from_broker: one.from.0,
        to_broker: one.to.0,
        size_bytes: one.size_bytes.try_into().unwrap_or(i64::MAX),
    }
}
