//! A group that switches widths: no key's record is skipped or handed out again, and no key has two owners.

use anabranch_cluster::PartitionId;
use anabranch_cluster::image::Topic;
use anabranch_record::{Lanes, Offset};

use super::reads::records_of;
use super::{Checks, Step};
use crate::cases::Case;
use crate::net::Net;

/// The most lanes that the group is given. Each lane of a lower width is some of these.
const FINEST: usize = 8;

/// How far members have come in each of a partition's finest lanes.
type Handled = [i64; FINEST];

#[derive(Debug)]
pub(crate) struct Switches {
    topic: Topic,
    /// By stored partition.
    handled: Vec<Handled>,
    /// In the order of the shard's log.
    steps: Vec<Noted>,
}

#[derive(Debug)]
struct Noted {
    end: Offset,
    index: i32,
    step: Step,
    /// In its partition, when the step was let out.
    handled: Handled,
}

impl Switches {
    pub(crate) fn new(topic: &Topic) -> Self {
        Self { topic: topic.clone(), handled: vec![[0; FINEST]; topic.partitions.len()], steps: Vec::new() }
    }

    /// Notes that a member has handled a lane's records below `offset`.
    pub(crate) fn handle(&mut self, index: i32, offset: i64) {
        let (partition, width, lane) = self.locate(index);
        let handled = self.handled[partition.index as usize].iter_mut().skip(lane).step_by(width);
        handled.for_each(|handled| *handled = offset.max(*handled));
    }

    /// The stored partition, the width and the lane that an index stands for.
    pub(crate) fn locate(&self, index: i32) -> (PartitionId, usize, usize) {
        let partitions = self.topic.partitions.len() as i32;
        let place = (index / partitions + 1) as usize;
        let width = 1 << place.ilog2();
        (PartitionId::new(self.topic.id, index % partitions), width, place - width)
    }
}

impl Checks {
    /// `end` is where the shard's log ended when the step became durable.
    pub(crate) fn note_step(&mut self, net: &mut Net, index: i32, end: Offset, step: Step) {
        let Some(switches) = &mut self.switches else { return self.commits.note(index, end, step) };
        let (partition, width, _) = switches.locate(index);
        let place = switches.steps.partition_point(|earlier| earlier.end <= end);
        match switches.steps[..place].last().map(|last| switches.locate(last.index).1) {
            Some(before) if before < width => net.reach(Case::GroupWidened),
            Some(before) if before > width => net.reach(Case::GroupNarrowed),
            _ => {}
        }
        *self.commits.acknowledged.entry(partition.index).or_default() +=
            u64::from(matches!(step, Step::Committed { .. }));
        let handled = switches.handled[partition.index as usize];
        switches.steps.insert(place, Noted { end, index, step, handled });
    }

    /// Call it at the end of a run, when a deposed coordinator has no more to say.
    pub(crate) fn check_switches(&self) {
        let Some(switches) = &self.switches else { return };
        for (stored, _) in switches.topic.indexed() {
            (0..FINEST).for_each(|slice| {
                self.check_slice(switches, PartitionId::new(switches.topic.id, stored), slice)
            });
        }
    }

    fn check_slice(&self, switches: &Switches, partition: PartitionId, slice: usize) {
        let finest = Lanes::new(FINEST).expect("it is a width");
        let stored = self.logs.committed(partition, self.logs.deleted_before(partition)..Offset::MAX);
        // Whether a transaction's record is passed over depends on how that ends.
        let plain = stored.iter().filter(|(header, _)| !header.is_transactional());
        let records = plain.flat_map(|(_, batch)| records_of(batch, self.logs.deleted_before(partition)));
        let own = records
            .filter(|record| usize::from(finest.slice_of(record.key.as_deref(), record.offset)) == slice);
        let offsets: Vec<_> = own.map(|record| record.offset.0).collect();
        let before = |offset: i64| offsets.partition_point(|own| *own < offset);

        // How many of its records are known to be committed.
        let mut committed = 0;
        let mut owners = Vec::new();
        for Noted { end, index, step, handled } in &switches.steps {
            let (of, width, lane) = switches.locate(*index);
            if of != partition || slice % width != lane {
                continue;
            }
            let place =
                format_args!("lane {slice} of {FINEST} in partition {}, by index {index} at {end}", of.index);
            match step {
                Step::Shown { offset } => {
                    assert!(before(*offset) >= committed, "records come again in {place}");
                    assert!(before(*offset) <= before(handled[slice]), "records are skipped in {place}");
                }
                Step::Committed { owner, offset } => {
                    assert!(before(*offset) >= committed, "a commit went backwards in {place}");
                    committed = before(*offset);
                    if owners.last() != Some(&owner) {
                        assert!(!owners.contains(&owner), "two members committed for {place}");
                        owners.push(owner);
                    }
                }
            }
        }
    }
}
