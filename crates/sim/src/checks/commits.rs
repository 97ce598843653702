//! A group's offsets: none that was acknowledged is lost or undone, and no two members commit for one partition.

use std::collections::BTreeMap;

use anabranch_record::Offset;

/// Something that a coordinator has told a member about one partition.
#[derive(Debug)]
pub(crate) enum Step {
    /// The owner is a member, and the epoch at which it got the partition.
    Committed { owner: (String, i32), offset: i64 },
    /// An assignment gave this as the committed offset.
    Shown { offset: i64 },
}

/// Each partition's steps, in the order of the shard's log: a deposed coordinator may speak late.
#[derive(Debug, Default)]
pub(crate) struct Commits {
    steps: BTreeMap<i32, Vec<(Offset, Step)>>,
    pub(crate) acknowledged: BTreeMap<i32, u64>,
}

impl Commits {
    /// `end` is where the shard's log ended when the step became durable.
    pub(crate) fn note(&mut self, partition: i32, end: Offset, step: Step) {
        *self.acknowledged.entry(partition).or_default() += u64::from(matches!(step, Step::Committed { .. }));
        let steps = self.steps.entry(partition).or_default();
        steps.insert(steps.partition_point(|(earlier, _)| *earlier <= end), (end, step));

        let mut committed = 0;
        let mut owners = Vec::new();
        for (end, step) in steps {
            match step {
                Step::Shown { offset } => {
                    assert!(
                        *offset >= committed,
                        "a commit was lost: partition {partition} went from {committed} to {offset} at {end}"
                    );
                }
                Step::Committed { owner, offset } => {
                    assert!(
                        *offset >= committed,
                        "a commit went backwards: partition {partition}, {committed} to {offset} at {end}"
                    );
                    committed = *offset;
                    if owners.last() != Some(&&*owner) {
                        assert!(
                            !owners.contains(&&*owner),
                            "two members committed for partition {partition}: {owners:?}, then {owner:?}"
                        );
                        owners.push(&*owner);
                    }
                }
            }
        }
    }
}
