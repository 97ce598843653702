//! Decides where a consumer with a rack opens each cursor (KIP-392).
//!
//! Every cursor begins at the leader, which tells where the partition ends, and may name a follower. If that one fails,
//! the leader serves for a while: longer each time, so that a follower which cannot be reached costs little.

use std::collections::BTreeMap;

use anabranch_api::NodeId;
use tokio::time::{Duration, Instant};

use crate::buffer::SlotId;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// A failure that comes this long after the last pause is a new trouble.
const CALM: Duration = Duration::from_secs(60);

/// Where to open a cursor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Target {
    /// It may name a follower.
    Leader,
    LeaderOnly,
    Follower(NodeId),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    AtLeader,
    /// The leader has named this follower for this offset.
    Redirected(NodeId, i64),
    AtFollower,
    /// Until the pause ends.
    AvoidingFollowers,
}

#[derive(Debug, Default)]
struct State {
    stage: Stage,
    /// The last pause's length and end.
    pause: Option<(Duration, Instant)>,
}

/// It knows only the partitions that have been redirected.
#[derive(Debug, Default)]
pub(crate) struct ReadReplicas(BTreeMap<SlotId, State>);

impl ReadReplicas {
    pub(crate) fn redirect(&mut self, slot: SlotId, follower: NodeId, offset: i64) {
        self.0.entry(slot).or_default().stage = Stage::Redirected(follower, offset);
    }

    /// Says where the slot's next cursor goes, and takes it to be opened there.
    pub(crate) fn open(&mut self, slot: SlotId, offset: i64) -> Target {
        let Some(state) = self.0.get_mut(&slot) else { return Target::Leader };
        let target;
        (state.stage, target) = match state.stage {
            Stage::AvoidingFollowers => (Stage::AvoidingFollowers, Target::LeaderOnly),
            Stage::Redirected(follower, at) if at == offset => {
                (Stage::AtFollower, Target::Follower(follower))
            }
            _ => (Stage::AtLeader, Target::Leader),
        };
        target
    }

    /// Takes the failure of the slot's cursor. Returns whether that was at a follower.
    pub(crate) fn fail(&mut self, slot: SlotId, now: Instant) -> bool {
        let Some(state) = self.0.get_mut(&slot).filter(|state| state.stage == Stage::AtFollower) else {
            return false;
        };
        let recent = state.pause.filter(|(_, end)| now < *end + CALM);
        let length = recent.map_or(FIRST_PAUSE, |(length, _)| (2 * length).min(LONGEST_PAUSE));
        *state = State { stage: Stage::AvoidingFollowers, pause: Some((length, now + length)) };
        true
    }

    /// When [`end_pauses`](Self::end_pauses) has something to do.
    pub(crate) fn next_deadline(&self) -> Option<Instant> {
        self.0.values().filter_map(State::avoids_until).min()
    }

    /// Returns the slots whose cursors are to be opened again, so that the leader may name a follower.
    pub(crate) fn end_pauses(&mut self, now: Instant) -> Vec<SlotId> {
        let mut ended = Vec::new();
        for (slot, state) in &mut self.0 {
            if state.avoids_until().is_some_and(|end| end <= now) {
                state.stage = Stage::AtLeader;
                ended.push(*slot);
            }
        }
        ended
    }

    pub(crate) fn retain(&mut self, is_assigned: impl Fn(&SlotId) -> bool) {
        self.0.retain(|slot, _| is_assigned(slot));
    }
}

impl State {
    fn avoids_until(&self) -> Option<Instant> {
        self.pause.filter(|_| self.stage == Stage::AvoidingFollowers).map(|(_, end)| end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FOLLOWER: NodeId = NodeId(2);

    #[test]
    fn a_redirect_holds_for_one_cursor_at_its_offset() {
        let mut replicas = ReadReplicas::default();
        let slot = SlotId::next();
        replicas.redirect(slot, FOLLOWER, 5);
        assert_eq!(replicas.open(slot, 5), Target::Follower(FOLLOWER));
        assert_eq!(replicas.open(slot, 5), Target::Leader);
        replicas.redirect(slot, FOLLOWER, 5);
        assert_eq!(replicas.open(slot, 0), Target::Leader);
        assert!(!replicas.fail(slot, Instant::now()));
    }

    #[test]
    fn a_follower_that_keeps_failing_is_avoided_for_longer_each_time() {
        let mut replicas = ReadReplicas::default();
        let slot = SlotId::next();
        let mut now = Instant::now();
        let mut fail_after = |served: Duration| {
            replicas.redirect(slot, FOLLOWER, 0);
            replicas.open(slot, 0);
            now += served;
            assert!(replicas.fail(slot, now));
            assert_eq!(replicas.open(slot, 0), Target::LeaderOnly);
            assert_eq!(replicas.end_pauses(now), []);
            let pause = replicas.next_deadline().unwrap() - now;
            now += pause;
            assert_eq!(replicas.end_pauses(now), [slot]);
            assert_eq!(replicas.open(slot, 0), Target::Leader);
            pause.as_secs()
        };
        assert_eq!([Duration::ZERO; 8].map(&mut fail_after), [1, 2, 4, 8, 16, 32, 60, 60]);
        assert_eq!(fail_after(CALM), 1);
    }
}
