//! The latest values, up to a number and a size.

use std::collections::VecDeque;

const MAX_ENTRIES: usize = 1024;
const MAX_BYTES: usize = 16 << 20;

pub(super) struct Recent<K, V> {
    /// Oldest first, each with its size.
    entries: VecDeque<(K, V, usize)>,
    bytes: usize,
}

impl<K, V> Default for Recent<K, V> {
    fn default() -> Self {
        Self { entries: VecDeque::new(), bytes: 0 }
    }
}

impl<K: PartialEq, V> Recent<K, V> {
    pub(super) fn get(&self, key: &K) -> Option<&V> {
        self.entries.iter().find(|entry| entry.0 == *key).map(|entry| &entry.1)
    }

    /// Returns the keys that were dropped to make room.
    pub(super) fn insert(&mut self, key: K, value: V, bytes: usize) -> Vec<K> {
        let mut dropped = Vec::new();
        self.bytes += bytes;
        while (self.entries.len() >= MAX_ENTRIES || self.bytes > MAX_BYTES)
            && let Some((old_key, _, old_bytes)) = self.entries.pop_front()
        {
            self.bytes -= old_bytes;
            dropped.push(old_key);
        }
        self.entries.push_back((key, value, bytes));
        dropped
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_go_when_there_are_too_many_or_they_are_too_large() {
        let mut recent = Recent::default();
        let dropped = Vec::from_iter((0..MAX_ENTRIES + 2).flat_map(|key| recent.insert(key, (), 1)));
        assert_eq!(dropped, [0, 1]);
        assert_eq!(recent.insert(0, (), MAX_BYTES - 1).len(), MAX_ENTRIES - 1);
        assert!(recent.get(&0).is_some() && recent.get(&(MAX_ENTRIES + 1)).is_some());
    }
}
