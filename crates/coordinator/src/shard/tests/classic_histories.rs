//! Seeded random histories of a classic group: a generation has one leader and one set of assignments, no call is
//! left waiting, replay gives the same state, and the group converges.

use anabranch_api::internal::{JoinClassicRequest, JoinClassicResponse};
use anabranch_api::v1::GroupState;
use bytes::Bytes;
use fastrand::Rng;

use super::classic::{REBALANCE_MS, SESSION_MS, request};
use super::*;

#[derive(Debug, Default)]
enum Stage {
    #[default]
    Outside,
    Joining(CallId),
    Joined,
    Syncing(CallId),
    Working,
}

/// Behaves as Kafka's clients do.
#[derive(Debug, Default)]
struct Client {
    instance: String,
    protocols: &'static [&'static str],
    is_modern: bool,
    last: JoinClassicResponse,
    stage: Stage,
}

struct History {
    rig: Rig,
    rng: Rng,
    clients: Vec<Client>,
    /// Each generation's protocol, and whether a member has been told to assign for it.
    generations: BTreeMap<i32, (String, Option<String>)>,
    /// The calls made to the present coordinator.
    call_ids: Vec<CallId>,
}

impl History {
    fn start_client(&mut self) {
        let instance = if self.rng.u8(..3) == 0 { format!("i{}", self.rng.u8(..2)) } else { String::new() };
        let protocols = [&["x"][..], &["x", "y"], &["y", "x"], &["z", "y", "x", "x"]][self.rng.usize(..4)];
        self.clients.retain(|client| instance.is_empty() || client.instance != instance);
        self.clients.push(Client { instance, protocols, is_modern: self.rng.bool(), ..Client::default() });
    }

    /// Takes a client's next step.
    fn act(&mut self, index: usize) {
        let client = &mut self.clients[index];
        let rig = &mut self.rig;
        let outcome = match client.stage {
            Stage::Outside => {
                let call_id = rig.join_classic(JoinClassicRequest {
                    takes_id_first: client.is_modern,
                    can_skip_assignment: client.is_modern,
                    ..request(&client.last.member_id, &client.instance, client.protocols)
                });
                self.call_ids.push(call_id);
                Ok(Stage::Joining(call_id))
            }
            Stage::Joined => {
                let call_id = rig.sync(&client.last, |_| client.last.generation.to_string().into());
                self.call_ids.push(call_id);
                Ok(Stage::Syncing(call_id))
            }
            Stage::Working => rig.beat_classic(&client.last).map(|()| Stage::Working),
            Stage::Joining(call_id) | Stage::Syncing(call_id) => match rig.answers.get(&call_id).cloned() {
                None => return,
                Some(Err(error)) => Err(error.code()),
                Some(Ok(Answer::Synced(synced))) => {
                    assert_eq!(synced.assignment, Bytes::from(client.last.generation.to_string()));
                    Ok(Stage::Working)
                }
                Some(Ok(Answer::Joined(joined))) if joined.id_only => {
                    client.last = joined;
                    Ok(Stage::Outside)
                }
                Some(Ok(Answer::Joined(joined))) => {
                    let (protocol, assigner) =
                        self.generations.entry(joined.generation).or_insert((joined.protocol.clone(), None));
                    assert!(*protocol == joined.protocol && client.protocols.contains(&&**protocol));
                    if joined.leader == joined.member_id && !joined.skip_assignment {
                        assert_eq!(*assigner.get_or_insert(joined.leader.clone()), joined.leader);
                    }
                    client.last = joined;
                    Ok(Stage::Joined)
                }
            },
        };
        match outcome {
            Ok(stage) => client.stage = stage,
            Err(ErrorCode::RebalanceInProgress | ErrorCode::StaleGeneration) => client.stage = Stage::Outside,
            Err(ErrorCode::MemberFenced | ErrorCode::InstanceFenced) => {
                (client.last, client.stage) = Default::default()
            }
            Err(other) => panic!("{client:?} got {other:?}"),
        }
    }

    fn step(&mut self) {
        let index = self.rng.choice(0..self.clients.len());
        match (self.rng.u8(..40), index) {
            (0..=2, _) | (_, None) => self.start_client(),
            (3, Some(index)) => self.rig.leave_classic(&self.clients.remove(index).last.member_id),
            (4, Some(index)) => drop(self.clients.remove(index)),
            // It gives up on its call, or has a reason of its own to join again.
            (5, Some(index)) => self.clients[index].stage = Stage::Outside,
            (6 | 7, _) => self.rig.pass(self.rng.i64(0..SESSION_MS)),
            (8, _) => {
                self.rig.fail_over();
                let moved = Error::new(ErrorCode::RebalanceInProgress, "the coordinator changed");
                self.call_ids
                    .drain(..)
                    .for_each(|call_id| _ = self.rig.answers.entry(call_id).or_insert(Err(moved.clone())));
            }
            (_, Some(index)) => self.act(index),
        }
    }

    fn check_that_it_converges(&mut self) {
        for _ in 0..2 * REBALANCE_MS / 500 {
            (0..self.clients.len()).for_each(|index| self.act(index));
            self.rig.pass(500);
        }
        assert!(self.call_ids.iter().all(|call_id| self.rig.answers.contains_key(call_id)));
        if !self.clients.is_empty() {
            let group = self.rig.describe();
            assert_eq!((group.state(), group.members.len()), (GroupState::Stable, self.clients.len()));
            let is_current = |client: &Client| {
                matches!(client.stage, Stage::Working) && client.last.generation == group.epoch
            };
            assert!(self.clients.iter().all(is_current));
        }
        self.rig.pass(SESSION_MS + self.rig.shard.context.retention_ms + 1000);
        assert!(self.rig.shard.groups.is_empty() && self.rig.shard.next_deadline_ms().is_none());
    }
}

#[test]
fn any_history_agrees_on_each_generation_replays_alike_and_converges() {
    for seed in 0..200 {
        println!("seed {seed}");
        let mut rig = Rig::new(&[("t", 2)]);
        let rng = Rng::with_seed(seed);
        rig.settings.initial_rebalance_delay_ms = if seed % 2 == 0 { 0 } else { 3000 };
        rig.fail_over();
        let mut history =
            History { rig, rng, clients: vec![], generations: BTreeMap::new(), call_ids: vec![] };
        for number in 1..=300 {
            history.step();
            if number % 50 == 0 {
                history.rig.check_replay(&mut history.rng);
            }
        }
        history.check_that_it_converges();
    }
}
