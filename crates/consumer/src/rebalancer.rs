//! The task that carries out a member's assignments: revoke, commit, acknowledge, and start what is new.

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::time::Duration;

use anabranch_api::TopicId;
use anabranch_api::v1::{AssignedPartition, Assignment};
use anabranch_client::OffsetSpec;
use futures_util::FutureExt;
use tokio::sync::{oneshot, watch};

use crate::buffer::{Buffer, Identity, Position, Slot, SlotId};
use crate::hooks::{BoxedHooks, Change};
use crate::session::{Intent, MemberState};
use crate::{Error, ErrorCode, Handle, Result, TopicPartition};

const START_TIMEOUT: Duration = Duration::from_secs(2);
const POSITION_TIMEOUT: Duration = Duration::from_millis(500);

type Target<'a> = BTreeMap<TopicPartition, (TopicId, &'a AssignedPartition)>;

pub(crate) struct Rebalancer {
    pub(crate) handle: Handle,
    pub(crate) hooks: Option<Box<dyn BoxedHooks>>,
    pub(crate) member_state: watch::Receiver<MemberState>,
    pub(crate) intent: watch::Sender<Intent>,
    /// The term in which the partitions that we have were assigned.
    pub(crate) term: u64,
    /// Told when the first assignment has been carried out.
    pub(crate) joined: Option<oneshot::Sender<()>>,
}

impl Rebalancer {
    /// Runs until `stop` is dropped or the session ends. Returns the outcome of the last commit.
    pub(crate) async fn run(mut self, mut stop: oneshot::Receiver<()>) -> Result<()> {
        loop {
            let session_lives = tokio::select! {
                biased;
                _ = &mut stop => break,
                changed = self.member_state.changed() => changed.is_ok(),
            };
            let member_state = self.member_state.borrow_and_update().clone();
            self.lose_if_term_ended().await;
            if !session_lives {
                let why = member_state
                    .last_error
                    .unwrap_or_else(|| Error::new(ErrorCode::Closed, "the member has left"));
                self.end(why);
                return Ok(());
            }
            if let Some(assignment) = member_state.assignment.filter(|_| member_state.term == self.term) {
                self.reconcile(member_state.member_id, &assignment).await;
            }
        }
        let all = self.handle.0.with(|buffer| buffer.slots.keys().copied().collect());
        let committed = self.revoke(all).await;
        self.intent.send_modify(|intent| intent.leave = true);
        committed
    }

    fn end(&self, why: Error) {
        self.handle.0.with(|buffer| {
            buffer.ended = true;
            buffer.report(why);
        });
    }

    async fn call(&mut self, change: Change, mut partitions: Vec<TopicPartition>) {
        let Some(hooks) = self.hooks.as_mut().filter(|_| !partitions.is_empty()) else { return };
        partitions.sort();
        if AssertUnwindSafe(hooks.call(change, &self.handle, &partitions)).catch_unwind().await.is_err() {
            let error = Error::new(ErrorCode::Internal, format!("the {change:?} hook panicked"));
            self.handle.0.with(|buffer| buffer.report(error));
        }
    }

    async fn lose_if_term_ended(&mut self) {
        let term = self.member_state.borrow().term;
        if std::mem::replace(&mut self.term, term) != term {
            self.lose(|_| true).await;
        }
    }

    async fn lose(&mut self, is_lost: impl Fn(&Slot) -> bool) {
        let lost = self.handle.0.with(|buffer| {
            let ids = select(buffer, is_lost);
            buffer.assignment_is_complete &= ids.is_empty();
            ids.into_iter().filter_map(|id| buffer.remove(id)).collect()
        });
        self.call(Change::Lost, lost).await;
    }

    async fn reconcile(&mut self, member_id: String, assignment: &Assignment) {
        let shared = self.handle.0.clone();
        let mut target = Target::new();
        for topic in &assignment.topics {
            let Ok(id) = TopicId::try_from(&topic.topic_id) else { continue };
            target.extend(
                topic.partitions.iter().map(|p| (TopicPartition::new(&topic.topic, p.partition), (id, p))),
            );
        }
        let term = self.term;
        // What has been away since we got it, or belongs to a topic that was replaced, is not ours to commit.
        let replaced = |slot: &Slot| {
            let given = target.get(&slot.partition);
            given.is_some_and(|(id, given)| {
                *id != slot.topic_id || given.assigned_epoch != slot.assigned_epoch
            })
        };
        self.lose(replaced).await;

        let revoked = shared.with(|buffer| {
            buffer.identity = Identity { member_id, member_epoch: assignment.member_epoch };
            buffer.assignment_is_complete = false;
            select(buffer, |slot| !target.contains_key(&slot.partition))
        });
        if let Err(error) = self.revoke(revoked).await {
            tracing::warn!("the next owner will repeat some records, because a commit failed: {error}");
        }
        if self.term != term {
            return;
        }
        self.intent.send_modify(|intent| intent.acknowledged = Some((term, assignment.member_epoch)));

        let (ids, added): (Vec<_>, _) = shared.with(|buffer| {
            target.retain(|partition, _| !buffer.ids.contains_key(partition));
            let add = |(partition, (topic_id, given)): (TopicPartition, (TopicId, &AssignedPartition))| {
                let is_new = given.added_later && given.committed_offset.is_none();
                let position =
                    if is_new { Position::Seeking(OffsetSpec::Earliest) } else { Position::Nowhere };
                let mut slot = Slot::new(partition.clone(), topic_id, position);
                slot.stored_partition = given.stored_partition.unwrap_or(given.partition);
                slot.assigned_epoch = given.assigned_epoch;
                slot.committed = given.committed_offset;
                slot.suspended = true;
                slot.unanchored = is_new && shared.settings.anchors_starts();
                (buffer.start(slot, &shared.settings), partition)
            };
            target.into_iter().map(add).unzip()
        });
        // What is written after the hook has run should be read, so the starts are chosen first.
        if self.hooks.is_some() && !ids.is_empty() {
            let _ = tokio::time::timeout(START_TIMEOUT, shared.until(Buffer::knows_positions)).await;
        }
        self.call(Change::Assigned, added).await;
        shared.with(|buffer| {
            ids.into_iter().for_each(|id| buffer.restart(id, |slot| slot.suspended = false));
            buffer.assignment_is_complete = !assignment.more_to_come;
            buffer.wake();
        });
        if let Some(joined) = self.joined.take() {
            let _ = joined.send(());
        }
    }

    /// Stops these partitions, waits for their records to be finished, and commits them.
    async fn revoke(&mut self, ids: Vec<SlotId>) -> Result<()> {
        let shared = self.handle.0.clone();
        if ids.is_empty() {
            return Ok(());
        }
        shared.with(|buffer| ids.iter().for_each(|id| buffer.restart(*id, |slot| slot.suspended = true)));
        let finished =
            shared.until(|buffer| ids.iter().all(|id| buffer.slots.get(id).is_none_or(|slot| !slot.held)));
        let mut member_state = self.member_state.clone();
        let term = self.term;
        let term_ended =
            async { member_state.wait_for(|member_state| member_state.term != term).await.map(drop) };
        tokio::select! {
            biased;
            Ok(()) = term_ended => {
                self.lose_if_term_ended().await;
                return Err(Error::new(ErrorCode::MemberFenced, "the member lost its partitions before it could commit"));
            }
            () = finished => {}
        }
        // A start that is still being looked up is worth a moment, or the next owner would choose a later one.
        let _ = tokio::time::timeout(POSITION_TIMEOUT, shared.until(Buffer::knows_positions)).await;
        let partitions = shared.with(|buffer| {
            ids.iter().filter_map(|id| Some(buffer.slots.get(id)?.partition.clone())).collect()
        });
        self.call(Change::Revoked, partitions).await;
        let committed = shared.commit_on_leaving().await;
        shared.with(|buffer| ids.into_iter().for_each(|id| drop(buffer.remove(id))));
        // A deleted topic has no offsets to keep.
        committed.or_else(|error| if error.code() == ErrorCode::UnknownTopic { Ok(()) } else { Err(error) })
    }
}

fn select(buffer: &Buffer, wanted: impl Fn(&Slot) -> bool) -> Vec<SlotId> {
    buffer.slots.iter().filter(|(_, slot)| wanted(slot)).map(|(id, _)| *id).collect()
}
