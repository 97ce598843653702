//! Which of the batches that have lingered are closed now. One that could not be sent yet goes on filling, since
//! fewer and larger batches cost both sides less.

use tokio::time::Instant;

use super::{Driver, broker_of};
use crate::accumulator::Accumulator;

/// A partition with this many batches undelivered is busy.
const BUSY_BATCHES: usize = 4;

impl Driver {
    /// Closes them oldest first, for as long as their brokers have room, or else `everything`.
    pub(super) fn close_overdue(&mut self, accumulator: &mut Accumulator, now: Instant, everything: bool) {
        if self.overdue.is_empty() {
            return;
        }
        // With nothing undelivered, no answer will make room.
        let links = self.links.iter().filter(|_| self.held_bytes > 0);
        let mut rooms = Vec::from_iter(links.map(|(broker, link)| (broker, link.room_bytes())));
        // Only a closed batch can time out.
        let time_limit = self.shared.settings.delivery_timeout / 2;
        self.overdue.retain(|&(opened_at, key)| {
            let Some(bytes) = accumulator.open_len(key, opened_at) else { return false };
            let topic = self.topics.get(key.topic);
            let slot = topic.and_then(|topic| *topic.slots.get(key.partition)?);
            let pipeline = slot.map(|slot| &self.partitions[slot].pipeline);
            let is_busy =
                pipeline.is_some_and(|pipeline| pipeline.len() >= BUSY_BATCHES || pipeline.has_unsent());
            let leader = topic.and_then(|topic| broker_of(&topic.route, key));
            let room = rooms.iter_mut().find_map(|(broker, room)| (Some(*broker) == leader).then_some(room));
            let lacks_room = room.as_ref().is_some_and(|room| **room == 0) && now < opened_at + time_limit;
            if !everything && (is_busy || lacks_room) {
                return true;
            }
            if let Some(room) = room {
                *room = room.saturating_sub(bytes);
            }
            accumulator.close(key);
            false
        });
    }
}
