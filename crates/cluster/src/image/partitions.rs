//! A topic's partitions, in chunks that images share. A change to one partition copies its chunk, and not the topic.

use std::fmt;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use super::partition::Partition;

const CHUNK: usize = 32;

/// Every chunk but the last is full, and none is empty.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Partitions(Vec<Arc<Vec<Partition>>>);

impl Partitions {
    pub fn len(&self) -> usize {
        self.0.last().map_or(0, |last| (self.0.len() - 1) * CHUNK + last.len())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, index: usize) -> Option<&Partition> {
        self.0.get(index / CHUNK)?.get(index % CHUNK)
    }

    pub fn first(&self) -> Option<&Partition> {
        self.get(0)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Partition> + Clone {
        self.0.iter().flat_map(|chunk| chunk.iter())
    }

    pub fn push(&mut self, partition: Partition) {
        match self.0.last_mut().filter(|last| last.len() < CHUNK) {
            Some(last) => Arc::make_mut(last).push(partition),
            None => self.0.push(Arc::new(vec![partition])),
        }
    }

    /// Those that `old` lacks or has otherwise, with their indexes. Chunks that the two share are not read.
    pub fn changed_since<'a>(&'a self, old: &'a Self) -> impl Iterator<Item = (i32, &'a Partition)> {
        let is_shared = |place: usize, chunk| old.0.get(place).is_some_and(|old| Arc::ptr_eq(old, chunk));
        (self.0.iter().enumerate())
            .filter(move |(place, chunk)| !is_shared(*place, chunk))
            .flat_map(|(place, chunk)| (place * CHUNK..).zip(chunk.iter()))
            .filter(|(index, partition)| old.get(*index) != Some(partition))
            .map(|(index, partition)| (index as i32, partition))
    }
}

impl Index<usize> for Partitions {
    type Output = Partition;

    fn index(&self, index: usize) -> &Partition {
        &self.0[index / CHUNK][index % CHUNK]
    }
}

impl IndexMut<usize> for Partitions {
    fn index_mut(&mut self, index: usize) -> &mut Partition {
        &mut Arc::make_mut(&mut self.0[index / CHUNK])[index % CHUNK]
    }
}

impl FromIterator<Partition> for Partitions {
    fn from_iter<I: IntoIterator<Item = Partition>>(partitions: I) -> Self {
        let mut all = Self::default();
        partitions.into_iter().for_each(|partition| all.push(partition));
        all
    }
}

impl fmt::Debug for Partitions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_copies_only_its_neighbours_and_is_all_that_differs() {
        for count in [1, CHUNK - 1, CHUNK, CHUNK + 1, 1000] {
            let numbered = |index| Partition { leader_epoch: index as i32, ..Partition::default() };
            let old: Partitions = (0..count).map(numbered).collect();
            let mut new = old.clone();
            new[count / 2].partition_epoch = 1;
            new.push(numbered(count));

            assert!(old.iter().cloned().eq((0..count).map(numbered)));
            assert_eq!(
                (old.len(), new.len(), old.get(count), &new[count]),
                (count, count + 1, None, &numbered(count))
            );
            let changed: Vec<_> = new.changed_since(&old).map(|(index, _)| index as usize).collect();
            assert_eq!(changed, [count / 2, count]);
            let copied = old.iter().zip(new.iter()).filter(|(old, new)| !std::ptr::eq(*old, *new));
            assert!(copied.count() <= 2 * CHUNK);
        }
    }
}
