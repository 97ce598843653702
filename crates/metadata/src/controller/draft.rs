//! The change records of one delta, and the image as they leave it.

use std::collections::BTreeMap;

use anabranch_api::internal::change::Change as Kind;
use anabranch_api::internal::{Change, Delta};
use anabranch_api::{NodeId, TopicId};
use anabranch_service::Image;

/// An odd constant with well-mixed bits, from PCG's 128-bit generator.
const ID_MULTIPLIER: u128 = 0x2360_ed05_1fc6_5da4_4385_df64_9fcc_f645;

/// A delta in the making. Each record goes through the code that replays it, so later decisions in
/// the same delta see it, and a record that could not be replayed is never proposed.
#[derive(Clone, Debug)]
pub struct Draft {
    image: Image,
    changes: Vec<Change>,
    seed: u128,
    /// How many replicas this draft has given to each broker.
    pub(super) placed: BTreeMap<NodeId, usize>,
}

impl Draft {
    /// An empty draft on top of `image`. New ids derive from `seed`, which must be random.
    pub fn new(image: &Image, seed: u128) -> Self {
        Self { image: image.clone(), changes: Vec::new(), seed, placed: BTreeMap::new() }
    }

    /// The delta to commit, if anything changed.
    pub fn finish(self) -> Option<Delta> {
        let version = self.version();
        (!self.changes.is_empty()).then_some(Delta { version, changes: self.changes })
    }

    /// The image with the changes so far. It keeps the version that the draft began from.
    pub(super) fn image(&self) -> &Image {
        &self.image
    }

    /// The version that this draft has once it is committed.
    pub(super) fn version(&self) -> u64 {
        self.image.version + 1
    }

    pub(super) fn push(&mut self, kind: Kind) {
        let change = Change { change: Some(kind) };
        let applied = self.image.load(self.image.version, std::slice::from_ref(&change));
        applied.expect("the controller writes only records that apply");
        self.changes.push(change);
    }

    /// A new id. Like Kafka's, it never prints with a leading `-`, which tools would take for a flag.
    pub(super) fn fresh_id(&mut self) -> TopicId {
        loop {
            self.seed = self.seed.wrapping_mul(ID_MULTIPLIER).wrapping_add(1);
            let id = TopicId(self.seed.to_be_bytes());
            if !id.to_string().starts_with('-') {
                return id;
            }
        }
    }
}
