//! When a follower may serve consumers (KIP-392).

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::config::TopicConfig;
use anabranch_record::{LeaderEpoch, Offset};

use super::{Partition, Role, State};
use crate::inbox::Wakers;

/// A partition as a replica that serves consumers sees it at one moment.
pub(crate) struct Readable {
    pub(crate) epoch: LeaderEpoch,
    pub(crate) high_watermark: Offset,
    pub(crate) config: Arc<TopicConfig>,
    pub(crate) is_follower: bool,
}

/// The subscription whose last shipment left a follower with every committed record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CaughtUp {
    pub(crate) subscription: u64,
    pub(crate) epoch: LeaderEpoch,
}

impl Partition {
    /// Fails unless this broker may serve as the leader.
    pub(crate) fn readable_as_leader(&self) -> Result<Readable> {
        let leading = self.serving()?;
        Ok(Readable {
            epoch: leading.epoch,
            high_watermark: leading.high_watermark,
            config: leading.config,
            is_follower: false,
        })
    }

    /// Fails unless this broker may serve as the leader, or as a follower.
    pub(crate) fn readable(&self) -> Result<Readable> {
        let state = self.state.lock();
        if !matches!(state.role, Role::Follower { .. }) {
            drop(state);
            return self.readable_as_leader();
        }
        let epoch = self.follower_epoch(&state).map_err(|cause| self.refer_to_leader(cause))?;
        let high_watermark = self.log.high_watermark();
        let config = state.config.clone();
        drop(state);
        if self.log.offline_reason().is_some() {
            return Err(self.refer_to_leader("its log is offline"));
        }
        if !self.has_follower_reads.load(Relaxed) {
            self.has_follower_reads.store(true, Relaxed);
        }
        Ok(Readable { epoch, high_watermark, config, is_follower: true })
    }

    /// The leader epoch in which this broker serves, in either role.
    pub(crate) fn serving_epoch(&self) -> Result<LeaderEpoch> {
        let as_follower = self.follower_epoch(&self.state.lock());
        as_follower.or_else(|_| Ok(self.leading()?.epoch))
    }

    /// The leader epoch in which this broker may serve as a follower, or why it may not.
    pub(super) fn follower_epoch(&self, state: &State) -> Result<LeaderEpoch, &'static str> {
        let Role::Follower { epoch, is_in_sync, .. } = state.role else { return Err("it is no follower") };
        if !is_in_sync {
            Err("it is not in sync")
        } else if state.caught_up.is_none_or(|caught_up| caught_up.epoch != epoch) {
            Err("it is behind its leader, or does not hear from it")
        } else if !self.leader_lease.reaches_metadata() {
            Err("it does not reach the metadata service")
        } else if state.config.mirrored().is_some() {
            // A follower cannot tell records that the source deleted from a gap.
            Err("only the leader serves a mirrored topic")
        } else {
            Ok(epoch)
        }
    }

    /// A follower's only error. It may be behind in anything, so whatever would make a consumer reset its offset
    /// or give up is for the leader to say.
    pub(crate) fn refer_to_leader(&self, cause: impl std::fmt::Display) -> Error {
        let message = format!("broker {} cannot serve {self} as a follower: {cause}", self.broker);
        Error::new(ErrorCode::NotLeader, message)
    }

    /// Takes the outcome of a shipment, and has the waiting readers look again if that is news to them.
    pub(crate) fn note_shipment(
        &self,
        caught_up: Option<CaughtUp>,
        has_committed: bool,
        wakers: &mut Wakers,
    ) {
        let mut state = self.state.lock();
        if std::mem::replace(&mut state.caught_up, caught_up) != caught_up || has_committed {
            state.readers.notify(wakers);
        }
    }

    /// No more high watermarks will come on this subscription.
    pub(crate) fn note_unsubscribed(&self, subscription: u64, wakers: &mut Wakers) {
        let mut state = self.state.lock();
        if state.caught_up.take_if(|caught_up| caught_up.subscription == subscription).is_some() {
            state.readers.notify(wakers);
            state.downloading.notify(wakers);
        }
    }

    /// Has this leader send its followers each new high watermark at once, and not with the next batch or tick.
    pub(crate) fn note_consumers_on_followers(&self, wakers: &mut Wakers) {
        if !self.has_follower_reads.swap(true, Relaxed) {
            self.notify_feeds(wakers);
        }
    }
}
