//! Improves an assignment by trades, so that members get partitions with a replica in their own rack (KIP-881).
//!
//! A trade is one for one, so every member keeps its count. None is made unless it brings a partition nearer, so with a
//! replica in every rack nothing moves.

use std::collections::{BTreeMap, BTreeSet};

use anabranch_cluster::{Image, PartitionId};

/// One bit for each rack that is told apart. A member in any further rack counts as having none.
type RackSet = u16;

/// Where a group's members and its partitions are.
#[derive(Debug)]
pub(crate) struct Racks<'a> {
    image: &'a Image,
    /// The racks that have both a member and a broker.
    names: Vec<&'a str>,
    of_members: Vec<RackSet>,
}

/// What a trade may do with one partition or lane.
pub(super) struct Terms<Class, Key> {
    /// It is traded only for one of the same class.
    pub(super) class: Class,
    /// Those with the same class and key have one owner, and stay together.
    pub(super) key: Key,
    /// The partition that has its replicas.
    pub(super) stored: PartitionId,
}

/// Partitions that stay together.
struct Unit {
    owner: usize,
    /// The racks in which all of them have a replica.
    racks: RackSet,
    /// Its owner was to have it before, so to trade it costs a revocation.
    is_kept: bool,
    partitions: Vec<PartitionId>,
}

impl<'a> Racks<'a> {
    /// Absent if no member is in a broker's rack.
    pub(crate) fn new(image: &'a Image, of_members: &[&str]) -> Option<Self> {
        let named: BTreeSet<_> = of_members.iter().copied().filter(|rack| !rack.is_empty()).collect();
        if named.is_empty() {
            return None;
        }
        let of_brokers: BTreeSet<_> = image.brokers.keys().map(|id| image.rack_of(*id)).collect();
        let names = of_brokers.into_iter().filter(|rack| named.contains(rack));
        let names: Vec<_> = names.take(RackSet::BITS as usize).collect();
        let of_members = of_members.iter().map(|rack| bit(&names, rack)).collect();
        (!names.is_empty()).then_some(Self { image, names, of_members })
    }

    fn of_partition(&self, id: PartitionId) -> RackSet {
        let located =
            self.image.topics.get(&id.topic).and_then(|topic| self.image.locate(topic, id.index).ok());
        let replicas = located.iter().flat_map(|located| located.state.target_replicas());
        replicas.fold(0, |racks, broker| racks | bit(&self.names, self.image.rack_of(broker)))
    }

    /// Trades until no two members can gain, and says whether anything moved. Each share is left sorted.
    pub(super) fn trade<Class: Ord, Key: Ord>(
        &self,
        shares: &mut [Vec<PartitionId>],
        previous: &[BTreeSet<PartitionId>],
        terms: impl Fn(usize, PartitionId) -> Terms<Class, Key>,
    ) -> bool {
        let mut classes = BTreeMap::<Class, BTreeMap<Key, Unit>>::new();
        for (owner, share) in shares.iter_mut().enumerate() {
            for id in std::mem::take(share) {
                let Terms { class, key, stored } = terms(owner, id);
                let new = || Unit { owner, racks: RackSet::MAX, is_kept: false, partitions: Vec::new() };
                let unit = classes.entry(class).or_default().entry(key).or_insert_with(new);
                unit.racks &= self.of_partition(stored);
                unit.is_kept |= previous[owner].contains(&id);
                unit.partitions.push(id);
            }
        }
        let mut has_traded = false;
        for class in classes.into_values() {
            let mut units: Vec<_> = class.into_values().collect();
            while self.trade_once_each(&mut units) {
                has_traded = true;
            }
            units.into_iter().for_each(|unit| shares[unit.owner].extend(unit.partitions));
        }
        shares.iter_mut().for_each(|share| share.sort_unstable());
        has_traded
    }

    /// Units that have the same racks, and whose owners have too, are alike. So it compares such kinds, which are few.
    fn trade_once_each(&self, units: &mut [Unit]) -> bool {
        let mut kinds = BTreeMap::<(RackSet, RackSet), Vec<usize>>::new();
        for (place, unit) in units.iter().enumerate() {
            kinds.entry((self.of_members[unit.owner], unit.racks)).or_default().push(place);
        }
        // The last go first.
        kinds.values_mut().for_each(|places| places.sort_by_key(|place| !units[*place].is_kept));
        let mut has_traded = false;
        for (far, other) in gainful_pairs(&kinds) {
            while !kinds[&far].is_empty() && !kinds[&other].is_empty() {
                let [one, another] = [far, other]
                    .map(|kind| kinds.get_mut(&kind).and_then(Vec::pop).expect("neither kind is used up"));
                (units[one].owner, units[another].owner) = (units[another].owner, units[one].owner);
                (units[one].is_kept, units[another].is_kept) = (false, false);
                has_traded = true;
            }
        }
        has_traded
    }
}

/// A unit's owner's rack, and its own racks.
type Kind = (RackSet, RackSet);

/// The trades that bring two units near their owners come before those that bring one.
fn gainful_pairs(kinds: &BTreeMap<Kind, Vec<usize>>) -> Vec<(Kind, Kind)> {
    let is_near = |owner: RackSet, racks: RackSet| owner & racks != 0;
    let mut pairs = Vec::new();
    for &(owner, racks) in kinds.keys().filter(|(owner, racks)| !is_near(*owner, *racks)) {
        for taker in (0..RackSet::BITS).map(|place| 1 << place).filter(|taker| is_near(*taker, racks)) {
            for &(_, offered) in kinds.range((taker, 0)..=(taker, RackSet::MAX)).map(|(kind, _)| kind) {
                let gain = 1 + i32::from(is_near(owner, offered)) - i32::from(is_near(taker, offered));
                pairs.extend((gain > 0).then_some((-gain, (owner, racks), (taker, offered))));
            }
        }
    }
    pairs.sort_unstable();
    pairs.into_iter().map(|(_, far, other)| (far, other)).collect()
}

fn bit(names: &[&str], rack: &str) -> RackSet {
    names.iter().position(|name| *name == rack).map_or(0, |place| 1 << place)
}
