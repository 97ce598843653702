//! A group's members that have nothing to read, and the lanes that would give them work.

use anabranch_client::{GroupDescription, GroupState, TopicSummary};

const USUAL_LANES: usize = 16;
const MAX_LANES: usize = 256;
/// Keys do not spread evenly, so each member should have a few lanes.
const LANES_PER_MEMBER: usize = 4;

/// None is idle during a rebalance, or in a group that is not for reading topics.
pub fn idle_members(group: &GroupDescription) -> usize {
    if group.state() != GroupState::Stable || group.protocol_type != "consumer" {
        return 0;
    }
    let members = group.members.iter();
    members.filter(|member| member.assignment.iter().all(|topic| topic.partitions.is_empty())).count()
}

/// Of the topics that members read, the one with the partition that is furthest behind.
pub fn furthest_behind(group: &GroupDescription) -> Option<&str> {
    let owned = group.partitions.iter().filter(|lag| !lag.member_id.is_empty());
    owned.max_by_key(|lag| lag.lag).map(|lag| lag.topic.as_str())
}

/// The lane topic that a group should move to.
#[derive(Debug, PartialEq, Eq)]
pub struct Remedy {
    pub topic: String,
    pub source: String,
    pub partitions: usize,
    /// The lanes per partition to create it with. Absent if it exists.
    pub lanes: Option<usize>,
}

/// `None` if no lanes would have work for all the `members` that now read `old`.
pub fn remedy(topics: &[TopicSummary], old: &str, members: usize) -> Option<Remedy> {
    let named = |name: &str| topics.iter().find(|topic| topic.name == name);
    let old = named(old)?;
    let source = named(old.lanes.as_ref().map_or(&old.name, |view| &view.source))?;
    let serves = |partitions: usize| partitions >= members && partitions > old.partitions as usize;
    let existing = topics.iter().filter(|topic| {
        topic.lanes.as_ref().is_some_and(|view| view.source == source.name)
            && serves(topic.partitions as usize)
    });
    let (topic, partitions, lanes) = match existing.min_by_key(|topic| topic.partitions) {
        Some(topic) => (topic.name.clone(), topic.partitions as usize, None),
        None => {
            let wanted = (LANES_PER_MEMBER * members).div_ceil(source.partitions.max(1) as usize);
            let lanes = wanted.next_power_of_two().clamp(USUAL_LANES, MAX_LANES);
            let names = [format!("lanes.{}", source.name), format!("lanes.{}.{lanes}", source.name)];
            let name = names.into_iter().find(|name| named(name).is_none())?;
            (name, lanes * source.partitions as usize, Some(lanes))
        }
    };
    serves(partitions).then(|| Remedy { topic, source: source.name.clone(), partitions, lanes })
}
