//! What members may be assigned, apart from what they subscribe to.

use std::collections::{BTreeMap, BTreeSet};

use anabranch_api::TopicId;
use anabranch_cluster::{Image, Layout, PartitionId};
use anabranch_record::Lanes;

use super::readers::Reader;
use crate::assignor::{Racks, assign_lanes, prefer_racks_for_lanes};
use crate::model::MemberId;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(in crate::shard) struct Steering {
    pub(in crate::shard) is_paused: bool,
    /// The group reads these topics' records through another topic.
    pub(super) closed: BTreeSet<TopicId>,
    /// These topics are revoked for a switch.
    pub(super) withheld: BTreeSet<TopicId>,
    /// These are revoked for a reset.
    pub(in crate::shard) restarting: BTreeSet<PartitionId>,
    /// The topics that are read in lanes.
    pub(in crate::shard) shared: BTreeMap<TopicId, Sharing>,
}

/// How one topic's lanes are shared.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(in crate::shard) struct Sharing {
    pub(super) layout: Layout,
    /// Below the layout's width while the group waits to narrow.
    pub(super) grain: Lanes,
    /// The subscribers that are not shown the lanes.
    pub(super) excluded: BTreeSet<MemberId>,
}

impl Steering {
    /// Whether no member is meant to have any of the topic.
    pub(in crate::shard) fn closes(&self, topic: TopicId) -> bool {
        self.is_paused || self.closed.contains(&topic)
    }

    pub(in crate::shard) fn withholds_a_topic(&self) -> bool {
        !self.withheld.is_empty()
    }

    /// Whether a member that is meant to have this must do without it for now.
    pub(in crate::shard) fn withholds(&self, id: &PartitionId) -> bool {
        self.withheld.contains(&id.topic) || self.restarting.contains(id)
    }
}

impl Sharing {
    pub(in crate::shard) fn of_partitions(layout: Layout) -> Self {
        Self { layout, grain: layout.width, excluded: BTreeSet::new() }
    }

    /// Each subscriber's indexes, given those that it has had.
    pub(in crate::shard) fn share<'a>(
        &self,
        image: &Image,
        topic: TopicId,
        mut readers: Vec<Reader<'a>>,
        previous: impl Fn(&MemberId) -> Vec<i32>,
    ) -> impl Iterator<Item = (&'a MemberId, Vec<i32>)> {
        readers.retain(|reader| !self.excluded.contains(reader.id));
        readers.sort_by_key(|reader| (reader.instance_id, reader.id));
        let previous: Vec<_> = readers.iter().map(|reader| previous(reader.id)).collect();
        let mut shares = assign_lanes(self.layout, self.grain, &previous);
        if let Some(racks) = Racks::new(image, &Vec::from_iter(readers.iter().map(|reader| reader.rack))) {
            prefer_racks_for_lanes(&racks, topic, (self.layout, self.grain), &previous, &mut shares);
        }
        readers.into_iter().map(|reader| reader.id).zip(shares)
    }
}
