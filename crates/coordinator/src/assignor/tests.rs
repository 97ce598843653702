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
    for (member, share) in result.iter().enumerate() {
        for topic in &wants[member % wants.len()] {
            let least = least.entry(topic).or_insert(usize::MAX);
            *least = share.len().min(*least);
        }
    }
    for (member, share) in result.iter().enumerate() {
        assert!(share.is_sorted() && share.iter().all(|p| wants[member % wants.len()].contains(&p.topic)));
        assert!(share.iter().all(|p| share.len() <= least[&p.topic] + 1), "a lighter member could take one");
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
        let mut shares = Vec::new();
        for _ in 0..10 {
            if wants.len() > 1 && rng.u8(..3) == 0 {
                let leaver = rng.usize(..wants.len());
                wants.remove(leaver);
                shares.remove(leaver);
            } else {
                wants.push(counts.keys().copied().filter(|_| rng.bool()).collect());
                shares.push(Vec::new());
            }
            shares = run(&counts, &wants, &shares);
            assert_eq!(run(&counts, &wants, &shares), shares, "seed {seed}");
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
        let mut shares = run(&counts, &wants, &[Vec::new()]);
        for _ in 0..12 {
            let joins = shares.len() == 1 || rng.bool();
            if joins {
                shares.push(Vec::new());
            } else {
                shares.remove(rng.usize(..shares.len()));
            }
            let next = run(&counts, &wants, &shares);
            assert_eq!(moved(&shares, &next), if joins { total / shares.len() } else { 0 }, "seed {seed}");
            shares = next;
        }
    }
}

#[test]
fn each_topic_is_spread_over_members_as_they_join() {
    let counts = topics([12, 12, 12]);
    let wants = [counts.keys().copied().collect()];
    let mut shares = Vec::new();
    for members in 1..=4 {
        shares.push(Vec::new());
        shares = run(&counts, &wants, &shares);
        for (share, topic) in shares.iter().flat_map(|share| counts.keys().map(move |topic| (share, topic))) {
            assert_eq!(share.iter().filter(|p| p.topic == *topic).count(), 12 / members);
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
        assert!(uniform::assign(&counts, &[&wants[0]], &candidates).iter().all(|share| share.len() == 10));
    }
}

#[test]
fn range_splits_topics_of_one_size_alike_in_the_order_of_instance_ids() {
    let counts = topics([5, 5, 1]);
    let all = counts.keys().copied().collect();
    let last = counts.keys().copied().skip(2).collect();
    let candidates = [(0, ("b", "m1")), (0, ("a", "m2")), (1, ("", "m3"))]
        .map(|(subscription, rank)| Candidate { subscription, rank, previous: vec![] });
    let shares = Assignor::Range.assign(&counts, &[&all, &last], &candidates);
    let indexes: Vec<Vec<_>> = shares.iter().map(|share| share.iter().map(|p| p.index).collect()).collect();
    assert_eq!(indexes, [vec![3, 4, 3, 4], vec![0, 1, 2, 0, 1, 2], vec![0]]);
}
