//! Members that poll for their assignment, alone and beside members on streams.

use anabranch_api::internal::{HeartbeatConsumerRequest, PartitionSet, PartitionsOfTopic, TopicNames};
use anabranch_api::v1::GroupState;
use anabranch_cluster::PartitionId;
use fastrand::Rng;

use super::*;
use crate::shard::Heartbeat;

/// Behaves as Kafka's clients do: it says what it owns only after that was to change, or after a failure.
#[derive(Debug, Default)]
struct KafkaMember {
    id: String,
    instance: Option<String>,
    assignor: Option<String>,
    pattern: Option<String>,
    epoch: i32,
    interval_ms: i32,
    told: BTreeSet<PartitionId>,
    owned: BTreeSet<PartitionId>,
    must_report: bool,
    has_failed: bool,
}

impl KafkaMember {
    fn new(id: &str) -> Self {
        Self { id: id.into(), ..Self::default() }
    }

    fn fixed(id: &str) -> Self {
        Self { instance: Some("host-1".into()), ..Self::new(id) }
    }

    fn send(&mut self, rig: &mut Rig, lose_answer: bool) -> Result<(), ErrorCode> {
        let is_full = self.epoch == 0 || self.has_failed;
        let one = |p: &PartitionId| PartitionsOfTopic {
            topic_id: p.topic.to_bytes(),
            partitions: vec![p.index],
            topic: String::new(),
        };
        let request = HeartbeatConsumerRequest {
            group: GROUP.into(),
            member_id: self.id.clone(),
            member_epoch: self.epoch,
            instance_id: self.instance.clone(),
            rebalance_timeout_ms: is_full.then_some(300_000),
            topics: is_full.then(|| TopicNames { names: vec!["t".into(), "u".into()] }),
            pattern: self.pattern.clone().filter(|_| is_full),
            assignor: self.assignor.clone().filter(|_| is_full),
            owned: (is_full || self.must_report)
                .then(|| PartitionSet { topics: self.owned.iter().map(one).collect() }),
            ..HeartbeatConsumerRequest::default()
        };
        let beat = Heartbeat::checked(request, rig.origin()).unwrap();
        let response =
            rig.with(|shard, now| shard.heartbeat_consumer(&beat, now)).map_err(|error| error.code())?;
        self.must_report = false;
        self.has_failed = lose_answer;
        if !lose_answer {
            self.epoch = response.member_epoch;
            self.interval_ms = response.heartbeat_interval_ms;
            if let Some(assignment) = response.assignment {
                self.told.clear();
                for listed in assignment.topics {
                    let topic = TopicId::try_from(&listed.topic_id).unwrap();
                    self.told.extend(listed.partitions.into_iter().map(|index| PartitionId { topic, index }));
                }
            }
        }
        Ok(())
    }

    fn reconcile(&mut self) {
        self.must_report |= self.owned != self.told;
        self.owned = self.told.clone();
    }

    /// Hears, acts and acknowledges, and gives how many partitions it then owns.
    fn poll(&mut self, rig: &mut Rig) -> usize {
        for _ in 0..2 {
            self.send(rig, false).unwrap();
            self.reconcile();
        }
        self.owned.len()
    }

    fn leave(&mut self, rig: &mut Rig, epoch: i32) {
        self.epoch = epoch;
        self.send(rig, false).unwrap();
    }
}

#[test]
fn a_partition_passes_between_a_stream_and_a_poller_only_once_it_is_let_go() {
    let mut rig = Rig::new(&[("t", 2)]);
    let mut k = KafkaMember::new("k");
    assert_eq!((k.poll(&mut rig), k.interval_ms), (2, 5000));
    rig.join(join("n", &["t"])).unwrap();
    k.send(&mut rig, false).unwrap();
    k.send(&mut rig, false).unwrap();
    assert_eq!((rig.reads("n").as_str(), rig.commit_kafka("k", k.epoch, "t", 1)), ("", Ok(())));
    k.poll(&mut rig);
    assert_eq!(rig.assignments["n"].topics[0].partitions[0].committed_offset, Some(5));
    assert_eq!(rig.commit_kafka("k", k.epoch, "t", 1), Err(ErrorCode::StaleMemberEpoch));

    k.leave(&mut rig, -1);
    let mut late = KafkaMember::new("late");
    assert_eq!((late.poll(&mut rig), late.interval_ms), (0, 50));
    rig.acknowledge("n");
    assert_eq!((late.poll(&mut rig), rig.describe().state()), (1, GroupState::Stable));
}

#[test]
fn a_partition_that_a_poller_never_heard_of_is_not_waited_for() {
    for lose_answer in [false, true] {
        let mut rig = Rig::new(&[("t", 1)]);
        let mut k = KafkaMember::new("k");
        k.poll(&mut rig);
        rig.put_topic("t", 2);
        if lose_answer {
            k.send(&mut rig, true).unwrap();
        }
        rig.join(join("n", &["t"])).unwrap();
        assert_eq!((k.poll(&mut rig), rig.reads("n").as_str()), (1, "t1*"));
    }
}

#[test]
fn a_poller_is_removed_when_it_is_silent_or_keeps_a_revoked_partition() {
    let mut rig = Rig::new(&[("t", 2)]);
    let mut a = KafkaMember::new("a");
    let mut b = KafkaMember::new("b");
    a.poll(&mut rig);
    for _ in 0..10 {
        assert_eq!((b.poll(&mut rig), a.send(&mut rig, false)), (0, Ok(())));
        rig.pass(30_000);
    }
    assert_eq!((b.poll(&mut rig), a.send(&mut rig, false)), (2, Err(ErrorCode::MemberFenced)));
    rig.pass(45_000);
    assert_eq!(rig.cause(), "member b was not heard from for 45000 ms");
}

#[test]
fn a_static_pollers_absence_outlives_the_coordinator() {
    let mut rig = Rig::new(&[("t", 2)]);
    let mut old = KafkaMember::fixed("old");
    let mut new = KafkaMember::fixed("new");
    old.poll(&mut rig);
    rig.fail_over();
    assert_eq!(new.send(&mut rig, false), Err(ErrorCode::InstanceInUse));
    old.leave(&mut rig, -2);
    rig.fail_over();
    rig.join(join("n", &["t"])).unwrap();
    let epoch = rig.describe().epoch;
    assert_eq!((rig.reads("n").as_str(), new.poll(&mut rig), rig.describe().epoch), ("t1", 1, epoch));
}

#[test]
fn the_assignor_is_the_one_that_most_members_ask_for() {
    let mut rig = Rig::new(&[("t", 2)]);
    rig.join(join("n", &["t"])).unwrap();
    for (id, asked, chosen) in
        [("a", "range", "range"), ("b", "uniform", "range"), ("c", "uniform", "uniform")]
    {
        KafkaMember { assignor: Some(asked.into()), ..KafkaMember::new(id) }.poll(&mut rig);
        assert_eq!(rig.describe().assignor, chosen);
    }
}

/// KIP-848 members, and one member on a stream that is slow to acknowledge.
struct History {
    rig: Rig,
    rng: Rng,
    kafka_members: Vec<KafkaMember>,
    native_reads: BTreeSet<PartitionId>,
}

impl History {
    fn step(&mut self, number: usize) {
        let rig = &mut self.rig;
        let topic = ["t", "u"][self.rng.usize(..2)];
        match (self.rng.u8(..30), self.rng.choice(0..self.kafka_members.len())) {
            (0..=2, _) | (_, None) => {
                let instance = Some(format!("i{}", self.rng.u8(..3))).filter(|id| {
                    self.rng.bool() && self.kafka_members.iter().all(|p| p.instance.as_ref() != Some(id))
                });
                let assignor =
                    [None, Some("range".into()), Some("uniform".into())][self.rng.usize(..3)].clone();
                let mut member =
                    KafkaMember { instance, assignor, ..KafkaMember::new(&format!("m{number}")) };
                member.send(rig, self.rng.bool()).unwrap();
                self.kafka_members.push(member);
            }
            (3 | 4, Some(index)) => {
                let mut member = self.kafka_members.remove(index);
                member.leave(rig, if member.instance.is_some() { -2 } else { -1 });
            }
            (5, _) => rig.put_topic(topic, rig.image.topic(topic).map_or(0, |t| t.partitions.len()) + 2),
            (6, _) => rig.delete_topic(topic),
            (7, _) => {
                rig.fail_over();
                rig.join(Join { member_epoch: rig.epoch("n"), ..join("n", &["t"]) }).unwrap();
            }
            (8..=10, _) => {
                self.native_reads.clear();
                rig.acknowledge("n");
            }
            (11..=14, Some(index)) => self.kafka_members[index].send(rig, true).unwrap(),
            (_, Some(index)) => {
                self.kafka_members[index].send(rig, false).unwrap();
                self.kafka_members[index].reconcile();
            }
        }
    }

    fn check_one_reader_each(&mut self) {
        for assigned in &self.rig.assignments["n"].topics {
            let topic = TopicId::try_from(&assigned.topic_id).unwrap();
            self.native_reads
                .extend(assigned.partitions.iter().map(|p| PartitionId { topic, index: p.partition }));
        }
        let mut read = BTreeSet::new();
        for partition in self.kafka_members.iter().flat_map(|member| &member.owned).chain(&self.native_reads)
        {
            let exists = self.rig.image.topics.contains_key(&partition.topic);
            assert!(read.insert(partition) || !exists, "{partition:?} has two readers");
        }
    }

    fn check_that_it_converges(&mut self) {
        for _ in 0..3 {
            self.kafka_members.iter_mut().for_each(|member| _ = member.poll(&mut self.rig));
            self.rig.acknowledge("n");
        }
        assert_eq!(self.rig.describe().state(), GroupState::Stable);
        let members = &self.rig.shard.groups[GROUP].members;
        assert!(
            self.kafka_members
                .iter()
                .all(|member| member.owned.iter().eq(&members[&*member.id].assignment.target))
        );
    }
}

#[test]
fn any_history_with_lost_answers_fences_nobody_keeps_one_reader_and_converges() {
    for seed in 0..150 {
        println!("seed {seed}");
        let mut rig = Rig::new(&[("t", 5), ("u", 3)]);
        rig.join(join("n", &["t"])).unwrap();
        let mut history =
            History { rig, rng: Rng::with_seed(seed), kafka_members: vec![], native_reads: BTreeSet::new() };
        for number in 1..=120 {
            history.step(number);
            history.check_one_reader_each();
            if number % 40 == 0 {
                history.rig.check_replay(&mut history.rng);
            }
        }
        history.check_that_it_converges();
    }
}

#[test]
fn a_pollers_pattern_matches_internal_topics_and_the_same_pattern_on_a_stream_does_not() {
    let mut rig = Rig::new(&[("__x", 2)]);
    let subscription = Some(Subscription { topics: vec![], pattern: ".*".into() });
    rig.join(Join { subscription, ..join("n", &[]) }).unwrap();
    let mut k = KafkaMember { pattern: Some(".*".into()), ..KafkaMember::new("k") };
    assert_eq!((k.poll(&mut rig), rig.reads("n").as_str()), (2, ""));
    let epoch = rig.describe().epoch;
    rig.put_topic("__y", 1);
    assert_eq!((k.poll(&mut rig), rig.reads("n").as_str(), rig.describe().epoch), (3, "", epoch + 1));
}

#[test]
fn a_poller_takes_on_the_clusters_session_timeout_at_its_next_heartbeat() {
    let mut rig = Rig::new(&[("t", 1)]);
    let mut k = KafkaMember::new("k");
    k.poll(&mut rig);
    rig.image.settings = Arc::new([("group.consumer.session.timeout.ms".into(), "1200".into())].into());
    rig.put_topic("other", 1);
    rig.pass(2000);
    assert_eq!((k.poll(&mut rig), k.interval_ms), (1, 200));
    rig.pass(1200);
    assert_eq!(rig.cause(), "member k was not heard from for 1200 ms");
}
