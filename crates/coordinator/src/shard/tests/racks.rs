//! Members get the partitions and lanes that have a replica in their own rack.

use anabranch_api::NodeId;
use anabranch_api::internal::{Node, NodeDetails};

use super::*;
use crate::assignor::{Assignor, Candidate, Racks};

const RACKS: [&str; 3] = ["a", "b", "c"];

/// Broker N is in the Nth rack.
fn add_brokers(image: &mut Image) {
    for (id, rack) in (0..).zip(RACKS) {
        let details = Some(NodeDetails { rack: rack.into(), ..NodeDetails::default() });
        image.brokers.insert(NodeId(id), Arc::new(Node { id, details, ..Node::default() }));
    }
}

fn place(image: &mut Image, topic: &str, mut replicas: impl FnMut(usize) -> Vec<i32>) {
    let topic = Arc::make_mut(&mut image.topics[&image.topic_ids[topic]]);
    for index in 0..topic.partitions.len() {
        topic.partitions[index].replicas = replicas(index).into_iter().map(NodeId).collect();
    }
}

impl Rig {
    /// Partition N of `t` is only in the Nth rack, and each rack has a member that is named after it.
    fn in_three_racks() -> Self {
        let mut rig = Self::at_version_2(3);
        add_brokers(&mut rig.image);
        place(&mut rig.image, "t", |index| vec![index as i32]);
        rig.publish();
        for rack in ["c", "a", "b"] {
            rig.join(Join { rack: rack.into(), ..join(rack, &["t"]) }).unwrap();
        }
        rig
    }

    /// The stored partition of all that each member reads, once every revocation is acknowledged.
    fn stored_partitions(&mut self) -> [Vec<i32>; 3] {
        for _ in 0..5 {
            self.show_lanes();
            RACKS.iter().for_each(|member| self.acknowledge(member));
        }
        RACKS.map(|member| {
            let partitions = self.assignments[member].topics.iter().flat_map(|topic| &topic.partitions);
            partitions.map(|one| one.stored_partition.unwrap_or(one.partition)).collect()
        })
    }
}

#[test]
fn members_read_in_their_own_racks_and_follow_replicas_that_move() {
    let mut rig = Rig::in_three_racks();
    assert_eq!(rig.stored_partitions(), [[0], [1], [2]]);
    rig.check_replay(&mut fastrand::Rng::with_seed(1));

    place(&mut rig.image, "t", |index| vec![(index as i32 + 1) % 3]);
    rig.publish();
    assert_eq!(rig.stored_partitions(), [[2], [0], [1]]);
    assert_eq!(rig.cause(), "replicas moved to other racks");

    let epochs = RACKS.map(|member| rig.epoch(member));
    place(&mut rig.image, "t", |_| vec![0, 1, 2]);
    rig.publish();
    assert_eq!(RACKS.map(|member| rig.epoch(member)), epochs, "nobody could gain");
}

#[test]
fn lanes_go_to_the_members_in_their_partitions_racks() {
    let mut rig = Rig::in_three_racks();
    rig.stored_partitions();
    place(&mut rig.image, "t", |index| vec![2 - index as i32]);
    rig.set_lanes("4");
    assert_eq!(rig.stored_partitions(), [[2; 4], [1; 4], [0; 4]]);
}

#[test]
fn racks_change_no_members_count_keep_ranges_alike_and_leave_an_assignment_that_stays_put() {
    for (seed, assignor) in (0..200).zip([Assignor::Uniform, Assignor::Range].into_iter().cycle()) {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut image = Image::default();
        add_brokers(&mut image);
        let count = random.usize(1..30);
        let topics = BTreeSet::from(["t", "u"].map(|name| put_topic(&mut image, name, count)));
        let factor = random.i32(1..3);
        for name in ["t", "u"] {
            place(&mut image, name, |index| (0..factor).map(|place| (index as i32 + place) % 3).collect());
        }
        let of_members = Vec::from_iter((0..random.usize(1..8)).map(|place| ["a", "b", "c", ""][place % 4]));
        let racks = Racks::new(&image, &of_members).unwrap();
        let counts = topics.iter().map(|topic| (*topic, count)).collect();
        let assign = |previous: &[Vec<PartitionId>]| {
            let candidate =
                |previous: &Vec<_>| Candidate { previous: previous.clone(), ..Candidate::default() };
            let candidates = Vec::from_iter(previous.iter().map(candidate));
            let plain = assignor.assign(&counts, &[&topics], &candidates);
            let mut near = plain.clone();
            assignor.prefer_racks(&racks, &counts, &[&topics], &candidates, &mut near);
            (plain, near)
        };
        let (plain, near) = assign(&vec![Vec::new(); of_members.len()]);

        assert!(plain.iter().map(Vec::len).eq(near.iter().map(Vec::len)), "seed {seed}");
        assert_eq!(BTreeSet::from_iter(near.concat()).len(), 2 * count, "seed {seed}");
        let is_near = |member: usize, id: &PartitionId| {
            let replicas = &image.topics[&id.topic].partitions[id.index as usize].replicas;
            usize::from(replicas.iter().any(|broker| image.rack_of(*broker) == of_members[member]))
        };
        let owned =
            || near.iter().enumerate().flat_map(|(member, ids)| ids.iter().map(move |id| (member, id)));
        for ((one, its), (other, theirs)) in owned().flat_map(|one| owned().map(move |other| (one, other))) {
            let as_is = is_near(one, its) + is_near(other, theirs);
            assert!(as_is >= is_near(one, theirs) + is_near(other, its), "seed {seed}: a trade would gain");
            let are_split_alike = assignor == Assignor::Range && its.index == theirs.index;
            assert!(!are_split_alike || one == other, "seed {seed}");
        }
        assert_eq!(assign(&near).1, near, "seed {seed}");
    }
}
