//! Decides which member of a consumer group should own each partition, and which members of a share group read it.

mod lanes;
mod racks;
mod range;
pub(crate) mod simple;
#[cfg(test)]
mod tests;
mod uniform;

use std::collections::{BTreeMap, BTreeSet};

use anabranch_api::{Error, ErrorCode, Result, TopicId};
use anabranch_cluster::PartitionId;

pub(crate) use self::lanes::{assign_lanes, prefer_racks_for_lanes};
pub(crate) use self::racks::Racks;
use self::racks::Terms;

/// Between assignors that equally many members ask for, the later one here wins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Assignor {
    #[default]
    Uniform,
    Range,
}

/// One member, as an assignor sees it.
#[derive(Debug, Default)]
pub(crate) struct Candidate<'a> {
    /// An index into the subscriptions.
    pub(crate) subscription: usize,
    /// What it was meant to own before. Within a topic, the later ones are the first to move.
    pub(crate) previous: Vec<PartitionId>,
    /// Its instance id and member id. In that order, a static member keeps its place when it restarts.
    pub(crate) rank: (&'a str, &'a str),
}

impl Assignor {
    pub(crate) fn named(name: &str) -> Result<Self> {
        [Self::Uniform, Self::Range].into_iter().find(|assignor| assignor.name() == name).ok_or_else(|| {
            let message = format!("there is no assignor {name:?}; use uniform or range");
            Error::new(ErrorCode::UnsupportedAssignor, message)
        })
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Uniform => "uniform",
            Self::Range => "range",
        }
    }

    /// Each candidate's partitions, sorted. `counts` holds the partition count of every topic subscribed to.
    pub(crate) fn assign(
        self,
        counts: &BTreeMap<TopicId, usize>,
        subscriptions: &[&BTreeSet<TopicId>],
        candidates: &[Candidate<'_>],
    ) -> Vec<Vec<PartitionId>> {
        match self {
            Self::Uniform => uniform::assign(counts, subscriptions, candidates),
            Self::Range => range::assign(counts, subscriptions, candidates),
        }
    }

    /// Brings the result of [`assign`](Self::assign) nearer to the members' racks, and keeps what this assignor promises.
    pub(crate) fn prefer_racks(
        self,
        racks: &Racks<'_>,
        counts: &BTreeMap<TopicId, usize>,
        subscriptions: &[&BTreeSet<TopicId>],
        candidates: &[Candidate<'_>],
        targets: &mut [Vec<PartitionId>],
    ) {
        match self {
            // Within a topic first, which keeps each topic spread over the members.
            Self::Uniform => {
                let previous: Vec<_> =
                    candidates.iter().map(|candidate| candidate.previous.iter().copied().collect()).collect();
                let of_topic = |_, id: PartitionId| Terms { class: id.topic, key: id, stored: id };
                let of_subscription =
                    |owner: usize, id| Terms { class: candidates[owner].subscription, key: id, stored: id };
                racks.trade(targets, &previous, of_topic);
                while racks.trade(targets, &previous, of_subscription)
                    && racks.trade(targets, &previous, of_topic)
                {}
            }
            // Topics that are split alike stay so. The result depends on nothing that members had before.
            Self::Range => {
                let split = |(topic, count): (&TopicId, &usize)| {
                    let readers: Vec<_> = subscriptions.iter().map(|topics| topics.contains(topic)).collect();
                    (*topic, (*count, readers))
                };
                let splits: BTreeMap<_, _> = counts.iter().map(split).collect();
                let of_split =
                    |_, id: PartitionId| Terms { class: &splits[&id.topic], key: id.index, stored: id };
                racks.trade(targets, &vec![BTreeSet::new(); candidates.len()], of_split);
            }
        }
    }
}
