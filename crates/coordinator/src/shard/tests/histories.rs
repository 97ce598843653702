//! Seeded random histories: one owner at a time, replay gives the same state, and the group converges.

use anabranch_api::v1::GroupState;
use anabranch_cluster::PartitionId;
use fastrand::Rng;

use super::*;

const TOPICS: [&str; 3] = ["t", "u", "v"];

struct History {
    rig: Rig,
    rng: Rng,
    joins: BTreeMap<String, Join>,
    /// What each member may still be reading: all that it was given since it last acknowledged.
    reading: BTreeMap<String, BTreeSet<PartitionId>>,
}

impl History {
    fn subscription(&mut self) -> Subscription {
        let topics = TOPICS.iter().filter(|_| self.rng.bool()).map(|&topic| topic.to_owned()).collect();
        Subscription { topics, pattern: if self.rng.u8(..5) == 0 { "[uv]".into() } else { String::new() } }
    }

    fn members(&self) -> Vec<String> {
        self.rig
            .shard
            .groups
            .values()
            .flat_map(|group| group.members.keys())
            .map(|id| id.to_string())
            .collect()
    }

    fn rejoin(&mut self, member: &str) {
        let member_epoch = self.rig.epoch(member);
        let dropped_partitions = self.rng.bool();
        self.rig.join(Join { member_epoch, dropped_partitions, ..self.joins[member].clone() }).unwrap();
    }

    fn acknowledge(&mut self, member: &str) {
        self.reading.remove(member);
        self.rig.acknowledge(member);
    }

    fn step(&mut self, number: usize) {
        let members = self.members();
        let topic = TOPICS[self.rng.usize(..3)];
        match (self.rng.u8(..17), self.rng.choice(members)) {
            (0..=2, _) | (_, None) => {
                let instance_id =
                    if self.rng.u8(..3) == 0 { format!("i{}", self.rng.u8(..2)) } else { String::new() };
                let new = Join {
                    instance_id,
                    subscription: Some(self.subscription()),
                    ..join(&format!("m{number}"), &[])
                };
                self.joins.insert(new.member_id.clone(), new.clone());
                self.rig.join(new).unwrap();
            }
            (3..=6, Some(member)) => self.acknowledge(&member),
            (7, Some(member)) => {
                self.reading.remove(&member);
                self.rig.leave(&member, self.rng.bool());
                self.rig.assignments.get_mut(&member).unwrap().topics.clear();
            }
            (8, Some(member)) => self.rig.disconnect(&member),
            (9, Some(member)) => self.rejoin(&member),
            (10, Some(member)) => {
                self.joins.get_mut(&member).unwrap().subscription = Some(self.subscription());
                self.rejoin(&member);
            }
            (11, Some(member)) => {
                let request =
                    commit(&member, self.rig.epoch(&member), topic, self.rng.i32(0..3), number as i64);
                let outcome = self.rig.commit(request);
                assert_ne!(outcome, Err(ErrorCode::MemberFenced));
            }
            (12, _) => self.rig.pass(self.rng.i64(0..5000)),
            (13, _) => {
                let count = self.rig.image.topic(topic).map_or(0, |topic| topic.partitions.len());
                self.rig.put_topic(topic, count + self.rng.usize(1..4));
            }
            (14, _) => self.rig.delete_topic(topic),
            (15, _) => self.burst(number),
            _ => self.rig.fail_over(),
        }
    }

    /// Members come and go during one write, and the coordinator may fail before it has given them targets.
    fn burst(&mut self, number: usize) {
        self.rig.is_writing = true;
        for member in self.members() {
            match self.rng.u8(..4) {
                0 => self.rig.leave(&member, true),
                1 => self.acknowledge(&member),
                _ => {}
            }
        }
        let ids: Vec<_> = (0..self.rng.usize(..4)).map(|step| format!("m{number}-{step}")).collect();
        for id in &ids {
            let new = Join { subscription: Some(self.subscription()), ..join(id, &[]) };
            self.joins.insert(id.clone(), new.clone());
            self.rig.join(new).unwrap();
        }
        if self.rng.u8(..3) == 0 {
            self.rig.fail_over();
            ids.iter().for_each(|id| self.rig.join(self.joins[id].clone()).unwrap());
        }
        self.rig.finish_writing();
    }

    fn check_one_reader_each(&mut self) {
        let mut read = BTreeSet::new();
        for member in self.members() {
            let reading = self.reading.entry(member.clone()).or_default();
            for assigned in &self.rig.assignments[&member].topics {
                let topic = TopicId::try_from(&assigned.topic_id).unwrap();
                reading.extend(assigned.partitions.iter().map(|p| PartitionId { topic, index: p.partition }));
            }
            for partition in reading.iter().filter(|p| self.rig.image.topics.contains_key(&p.topic)) {
                assert!(read.insert(*partition), "{partition:?} has two readers");
            }
        }
    }

    fn check_that_it_converges(&mut self) {
        for member in self.members() {
            self.rejoin(&member);
            self.acknowledge(&member);
        }
        if let Some(group) = self.rig.shard.groups.get(GROUP).filter(|group| !group.members.is_empty()) {
            assert_eq!(self.rig.describe().state(), GroupState::Stable);
            assert_eq!(group.owners.len(), group.subscribed.values().sum::<usize>());
            assert!(
                group.members.keys().all(|id| group.native_assignment(id, &self.rig.image).as_ref()
                    == self.rig.assignments.get(&**id))
            );
        }
    }
}

#[test]
fn any_history_keeps_one_owner_replays_alike_and_converges() {
    for seed in 0..150 {
        println!("seed {seed}");
        let rig = Rig::new(&[("t", 5), ("u", 3)]);
        let rng = Rng::with_seed(seed);
        let mut history = History { rig, rng, joins: BTreeMap::new(), reading: BTreeMap::new() };
        for number in 1..=80 {
            history.step(number);
            history.check_one_reader_each();
            if number % 20 == 0 {
                history.rig.check_replay(&mut history.rng);
            }
        }
        history.check_that_it_converges();
    }
}
