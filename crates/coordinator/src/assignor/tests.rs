//! Seeded properties of the assignor: complete, even, spread and sticky.

use fastrand::Rng;

use anabranch_cluster::PartitionId;

use super::*;

type Counts = BTreeMap<TopicId, usize>;

fn topics(counts: impl IntoIterator<Item = usize>) -> Counts {
    (0_u128..).zip(counts).map(|(id, count)| (TopicId(id.to_be_bytes()), count)).collect()
}

/// Assigns to members that each have a subscription of their own, or all the same one, and checks the result.
fn run(counts: &Counts, wants: &[BTreeSet<TopicId>], previous: &[Vec<PartitionId>]) -> Vec<Vec<PartitionId>> {
    let candidate = |(member, previous): (usize, &Vec<_>)| Candidate {
        subscription: member % wants.len(),
        previous: previous.clone(),
        ..Candidate::default()
    };
    let candidates: Vec<_> = previous.iter().enumerate().map(candidate).collect();
    let result = Assignor::Uniform.assign(counts, &wants.iter().collect::<Vec<_>>(), &candidates);

    let wanted: BTreeSet<_> = wants.iter().flatten().collect();
    let all: BTreeSet<_> = result.iter().flatten().collect();
    assert_eq!(all.len(), wanted.iter().map(|id| counts[id]).sum::<usize>(), "every partition has an owner");
    assert_eq!(all.len(), result.iter().map(Vec::len).sum::<usize>(), "none has two");
    let mut least = BTreeMap::new();
    for (member, assignment) in result.iter().enumerate() {
        for topic in &wants[member % wants.len()] {
            let least = least.entry(topic).or_insert(usize::MAX);
            *least = assignment.len().min(*least);
        }
    }
    for (member, assignment) in result.iter().enumerate() {
        assert!(
            assignment.is_sorted()
                && assignment.iter().all(|p| wants[member % wants.len()].contains(&p.topic))
        );
        assert!(
            assignment.iter().all(|p| assignment.len() <= least[&p.topic] + 1),
            "a lighter member could take one"
        );
    }
    result
}

fn moved(before: &[Vec<PartitionId>], after: &[Vec<PartitionId>]) -> usize {
    before.iter().zip(after).map(|(old, new)| old.iter().filter(|p| !new.contains(p)).count()).sum()
}

#[test]
fn differing_subscriptions_get_an_even_assignment_that_then_stays_put() {
    for seed in 0..300 {
        let rng = &mut Rng::with_seed(seed);
        let counts = topics((0..rng.usize(1..6)).map(|_| rng.usize(1..20)));
        let mut wants = Vec::new();
        let mut assignments = Vec::new();
        for _ in 0..10 {
            if wants.len() > 1 && rng.u8(..3) == 0 {
                let leaver = rng.usize(..wants.len());
                wants.remove(leaver);
                assignments.remove(leaver);
            } else {
                wants.push(counts.keys().copied().filter(|_| rng.bool()).collect());
                assignments.push(Vec::new());
            }
            assignments = run(&counts, &wants, &assignments);
            assert_eq!(run(&counts, &wants, &assignments), assignments, "seed {seed}");
        }
    }
}

#[test]
fn with_one_subscription_only_what_must_move_does() {
    for seed in 0..300 {
        let rng = &mut Rng::with_seed(seed);
        let counts = topics((0..rng.usize(1..5)).map(|_| rng.usize(1..30)));
        let wants = [counts.keys().copied().collect()];
        let total = counts.values().sum::<usize>();
        let mut assignments = run(&counts, &wants, &[Vec::new()]);
        for _ in 0..12 {
            let joins = assignments.len() == 1 || rng.bool();
            if joins {
                assignments.push(Vec::new());
            } else {
                assignments.remove(rng.usize(..assignments.len()));
            }
            let next = run(&counts, &wants, &assignments);
            assert_eq!(
                moved(&assignments, &next),
                if joins { total / assignments.len() } else { 0 },
                "seed {seed}"
            );
            assignments = next;
        }
    }
}

#[test]
fn each_topic_is_spread_over_members_as_they_join() {
    let counts = topics([12, 12, 12]);
    let wants = [counts.keys().copied().collect()];
    let mut assignments = Vec::new();
    for members in 1..=4 {
        assignments.push(Vec::new());
        assignments = run(&counts, &wants, &assignments);
        for (assignment, topic) in
            assignments.iter().flat_map(|assignment| counts.keys().map(move |topic| (assignment, topic)))
        {
            assert_eq!(assignment.iter().filter(|p| p.topic == *topic).count(), 12 / members);
        }
    }
}

#[test]
fn a_thousand_members_take_over_ten_thousand_partitions_from_one() {
    for counts in [topics([10_000]), topics([1; 10_000])] {
        let wants = [counts.keys().copied().collect()];
        let mut previous = run(&counts, &wants, &[Vec::new()]);
        previous.resize(1000, Vec::new());
        let candidates: Vec<_> =
            previous.into_iter().map(|previous| Candidate { previous, ..Candidate::default() }).collect();
        assert!(
            uniform::assign(&counts, &[&wants[0]], &candidates)
                .iter()
                .all(|assignment| assignment.len() == 10)
        );
    }
}

#[test]
fn range_splits_topics_of_one_size_alike_in_the_order_of_instance_ids() {
    let counts = topics([5, 5, 1]);
    let all = counts.keys().copied().collect();
    let last = counts.keys().copied().skip(2).collect();
    let candidates = [(0, ("b", "m1")), (0, ("a", "m2")), (1, ("", "m3"))]
        .map(|(subscription, rank)| Candidate { subscription, rank, previous: vec![] });
    let assignments = Assignor::Range.assign(&counts, &[&all, &last], &candidates);
    let indexes: Vec<Vec<_>> =
        assignments.iter().map(|assignment| assignment.iter().map(|p| p.index).collect()).collect();
    assert_eq!(indexes, [vec![3, 4, 3, 4], vec![0, 1, 2, 0, 1, 2], vec![0]]);
}
