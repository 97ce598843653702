//! A new broker's share, and the rebuilding of one that stays down.

mod fleet;

use anabranch_api::internal::operate_request::Operation;
use anabranch_api::internal::{AutoMoveState, Node, PartitionInfo};
use anabranch_api::v1::{self, MoveReason};
use prost::Message;

use self::fleet::{BALANCE_DELAY, Fleet, REBUILD_DELAY};
use super::*;

const GIB: u64 = 1 << 30;
/// Enough for every batch of moves.
const TO_FINISH: u64 = 15;

fn cancel_all() -> Operation {
    Operation::CancelMoves(v1::CancelMovesRequest { all: true, ..Default::default() })
}

impl Fleet {
    fn is_quiet(&self) -> bool {
        self.controller.automatic_moves().is_empty() && self.moving() == 0
    }

    /// Nothing moves, however long it takes, and the status names the cause.
    fn expect_wait_for(&mut self, cause: &str) {
        self.wait(REBUILD_DELAY + 5);
        assert_eq!((self.moving(), self.finished), (0, 0));
        let all = self.controller.automatic_moves();
        assert!(all.iter().any(|moves| moves.waits_for.contains(cause)), "{all:?}");
    }

    fn spans_three_racks(&self) -> bool {
        self.partitions().iter().all(|(_, one)| {
            let racks = one.replicas.iter().map(|id| self.image.rack_of(*id));
            std::collections::BTreeSet::from_iter(racks).len() == 3
        })
    }
}

#[test]
fn a_new_broker_is_shown_its_share_and_then_gets_it_by_count_bytes_and_traffic() {
    let mut fleet = Fleet::new(&[""; 3]);
    fleet.create_replicated("u", 40, 3);
    // Counts alone could leave out every large partition, or every busy one.
    fleet.weigh = |topic, index| match (topic, index) {
        ("u", 0..8) => (10 * GIB, 0),
        ("u", 8..16) => (0, 1 << 20),
        _ => (0, 0),
    };
    fleet.set("auto.replica.max.moves", 10);
    fleet.start(4, "");
    fleet.wait(BALANCE_DELAY - 1);
    let shown = fleet.status();
    assert_eq!((shown.reason(), &shown.brokers[..], fleet.moving()), (MoveReason::Balance, &[4][..], 0));
    assert!(shown.starts_in_ms.is_some_and(|ms| ms <= 2000) && shown.waits_for.is_empty(), "{shown:?}");
    assert_eq!((shown.planned_count, shown.planned_bytes as u64), (63, 60 * GIB));

    fleet.replicates = false;
    fleet.wait(5);
    assert_eq!((fleet.moving(), fleet.status().moving_count), (10, 10));
    fleet.replicates = true;
    fleet.wait(TO_FINISH);
    assert!(fleet.is_quiet());
    let [replicas, leaders, bytes, traffic] = fleet.load(4);
    assert_eq!((replicas, bytes, traffic), (63, 60 * GIB, 6 << 20));
    assert!((20..=22).contains(&leaders), "{leaders} of 84");
    assert_eq!(fleet.finished, 63, "no replica moved twice");
    for id in 1..=3 {
        assert_eq!(fleet.load(id)[2..], [60 * GIB, 6 << 20]);
    }

    fleet.weigh = |_, index| (index as u64 * GIB, 0);
    fleet.wait(REBUILD_DELAY);
    assert_eq!(fleet.finished, 63, "only a new broker sets off moves");
}

#[test]
fn a_new_broker_takes_only_from_its_own_rack_and_only_what_its_disk_has_room_for() {
    let mut fleet = Fleet::new(&["a", "b", "c"]);
    fleet.start(4, "a");
    fleet.wait(BALANCE_DELAY + TO_FINISH);
    assert_eq!([1, 2, 3, 4].map(|id| fleet.load(id)[0]), [23, 45, 45, 22]);
    assert!(fleet.is_quiet() && fleet.spans_three_racks());

    fleet.weigh = |topic, _| (if topic == "t" { GIB } else { 0 }, 0);
    fleet.capacity_bytes = 3 * GIB;
    fleet.start(5, "b");
    fleet.wait(BALANCE_DELAY + TO_FINISH);
    assert!(fleet.is_quiet());
    assert_eq!(fleet.load(5)[2], 2 * GIB);
}

#[test]
fn nothing_moves_while_a_broker_with_replicas_has_lost_its_rack() {
    let mut fleet = Fleet::new(&["a", "b", "c"]);
    fleet.start(2, "");
    fleet.start(4, "b");
    fleet.expect_wait_for("broker 2 to be given a rack");
    assert_eq!(fleet.load(4)[0], 0);
    fleet.start(2, "b");
    fleet.wait(BALANCE_DELAY + TO_FINISH);
    assert!(fleet.load(4)[0] > 0 && fleet.is_quiet() && fleet.spans_three_racks());
}

#[test]
fn a_broker_with_no_rack_is_given_nothing_of_those_that_have_one() {
    let mut fleet = Fleet::new(&["a", "b", "c"]);
    fleet.start(4, "");
    fleet.expect_wait_for("broker 4 to be given a rack");
    fleet.kill(1);
    fleet.expect_wait_for("in as many racks");
    fleet.start(4, "a");
    fleet.wait(TO_FINISH);
    assert_eq!(fleet.load(4)[0], 45);
}

#[test]
fn a_rolling_restart_moves_nothing_and_holds_back_a_new_brokers_share() {
    let mut fleet = Fleet::new(&[""; 4]);
    fleet.start(5, "");
    for id in 1..=5 {
        fleet.wait(BALANCE_DELAY - 2);
        fleet.kill(id);
        fleet.wait(if id == 2 { 0 } else { REBUILD_DELAY - 2 });
        fleet.start(id, "");
    }
    assert_eq!((fleet.moving(), fleet.finished), (0, 0));
    fleet.wait(BALANCE_DELAY + TO_FINISH);
    assert!(fleet.is_quiet() && fleet.load(5)[0] > 20);
}

#[test]
fn a_broker_that_stays_down_is_rebuilt_in_its_rack_and_gets_a_share_again_if_it_returns() {
    let mut fleet = Fleet::new(&["a", "b", "c", "a"]);
    let held = fleet.load(1)[0];
    fleet.kill(1);
    fleet.wait(REBUILD_DELAY - 1);
    let shown = fleet.status();
    assert_eq!((shown.reason(), shown.planned_count as u64, fleet.moving()), (MoveReason::Rebuild, held, 0));

    fleet.replicates = false;
    fleet.wait(5);
    assert_eq!(
        (fleet.moving(), fleet.load(1)[0]),
        (20, held),
        "no replica goes before its successor is in sync"
    );
    // A new leader of the metadata goes on with no second delay.
    fleet.fail_over();
    fleet.replicates = true;
    fleet.wait(TO_FINISH);
    assert!(fleet.is_quiet() && fleet.spans_three_racks());
    assert_eq!(fleet.load(1)[0], 0);
    assert!(fleet.image.brokers[&NodeId(1)].draining);

    fleet.start(1, "a");
    fleet.wait(BALANCE_DELAY + TO_FINISH);
    assert_eq!([1, 4].map(|id| fleet.load(id)[0]), [22, 23]);
}

#[test]
fn a_zone_that_is_down_is_not_rebuilt_and_its_last_broker_gets_the_whole_delay() {
    let mut lone = Fleet::new(&["a", "b", "c", "a"]);
    lone.kill(3);
    lone.expect_wait_for("keeps its replicas in as many racks");

    let mut fleet = Fleet::new(&["a", "b", "c", "a", "b", "c"]);
    fleet.kill(1);
    fleet.kill(4);
    fleet.expect_wait_for("broker 4, which is down too");
    fleet.start(1, "a");
    fleet.wait(REBUILD_DELAY - 2);
    assert_eq!((fleet.moving(), fleet.finished), (0, 0));
    fleet.wait(TO_FINISH);
    assert_eq!(fleet.load(4)[0], 0);
}

#[test]
fn nothing_starts_while_it_is_turned_off_or_the_cluster_is_unwell() {
    type Fault = fn(&mut Fleet);
    let faults: [(Fault, &str); 4] = [
        (
            |fleet| fleet.sessions.get_mut(&2).unwrap().problems.push("its clock is wrong".into()),
            "broker 2: its clock",
        ),
        (|fleet| fleet.controller.set_silent_metadata_node(Some(NodeId(3))), "metadata node 3"),
        (
            |fleet| {
                fleet.replicates = false;
                fleet.start(2, "");
            },
            "broker 2 to be in sync",
        ),
        (
            |fleet| {
                fleet.set("auto.replica.balance.enable", false);
                fleet.set("auto.replica.rebuild.enable", false);
            },
            ".enable=true",
        ),
    ];
    let events: [Fault; 2] = [|fleet| fleet.start(5, ""), |fleet| fleet.kill(4)];
    for ((fault, cause), event) in faults.into_iter().flat_map(|fault| events.map(|event| (fault, event))) {
        let mut fleet = Fleet::new(&[""; 4]);
        fault(&mut fleet);
        event(&mut fleet);
        fleet.expect_wait_for(cause);
    }
}

#[test]
fn a_failing_bucket_is_a_problem_that_holds_up_no_rebuild() {
    let mut fleet = Fleet::new(&[""; 4]);
    fleet.sessions.get_mut(&2).unwrap().bucket_problems.push("uploading fails".into());
    assert!(fleet.load(4)[0] > 0);
    fleet.kill(4);
    fleet.wait(REBUILD_DELAY + TO_FINISH);
    assert_eq!((fleet.load(4)[0], fleet.moving()), (0, 0));
    assert_eq!(fleet.controller.node_problems(), ["broker 2: uploading fails"]);
}

#[test]
fn a_partition_whose_only_copy_is_down_keeps_it_while_the_others_are_rebuilt() {
    let mut fleet = Fleet::new(&[""; 4]);
    fleet.create_replicated("lone", 4, 1);
    fleet.kill(4);
    fleet.wait(REBUILD_DELAY + TO_FINISH);
    assert_eq!((fleet.load(4)[0], fleet.moving()), (1, 0));
    assert!(fleet.status().waits_for.starts_with("a leader of lone-"));
    assert!(!fleet.image.brokers[&NodeId(4)].draining);
}

#[test]
fn moves_to_a_broker_that_stays_down_or_fills_up_are_withdrawn() {
    for dies in [true, false] {
        let mut fleet = Fleet::new(&[""; 3]);
        fleet.replicates = false;
        fleet.start(4, "");
        fleet.wait(BALANCE_DELAY + 2);
        assert_eq!(fleet.moving(), 20);
        if dies {
            fleet.kill(4);
        } else {
            let session = fleet.sessions.get_mut(&4).unwrap();
            session.disk_is_full = true;
            session.problems.push("its disk is full".into());
        }
        fleet.wait(REBUILD_DELAY + 5);
        assert_eq!((fleet.moving(), fleet.load(4)[0], fleet.is_quiet()), (0, 0, dies));
    }
}

#[test]
fn what_an_operator_cancels_does_not_start_again_even_under_a_new_leader() {
    for is_rebuild in [false, true] {
        let mut fleet = Fleet::new(&[""; 4]);
        fleet.replicates = false;
        if is_rebuild {
            fleet.kill(4)
        } else {
            fleet.start(5, "")
        }
        fleet.wait(REBUILD_DELAY + 2);
        assert_eq!(fleet.operate(cancel_all()).unwrap().changed_count, 20);
        fleet.fail_over();
        fleet.wait(2 * REBUILD_DELAY);
        assert_eq!((fleet.moving(), fleet.is_quiet()), (0, !is_rebuild));
    }
}

#[test]
fn replicas_that_an_operator_placed_stay_until_balance_is_run() {
    let mut fleet = Fleet::new(&[""; 3]);
    let one = |partition| v1::ReplicaMove { topic: "t".into(), partition, replicas: vec![1, 2] };
    let request = v1::MoveReplicasRequest { moves: (0..12).map(one).collect(), ..Default::default() };
    fleet.operate(Operation::MoveReplicas(request)).unwrap();
    let placements = vec![v1::Placement { replicas: vec![1, 2] }; 12];
    fleet.create(CreateTopicRequest { name: "t2".into(), placements, ..Default::default() }).unwrap();
    fleet.start(4, "");
    fleet.wait(BALANCE_DELAY + TO_FINISH);
    assert!(fleet.is_quiet() && fleet.load(4)[0] > 0);
    assert_eq!(fleet.targets("t"), vec![[1, 2]; 24]);

    fleet.operate(Operation::BalanceReplicas(Default::default())).unwrap();
    assert!(fleet.partitions().iter().all(|(_, one)| !one.is_pinned));
}

#[test]
fn at_version_1_nothing_is_stored_and_nothing_moves() {
    let mut fleet = Fleet::new(&[""; 3]);
    fleet.image.cluster.as_mut().unwrap().cluster_version = 1;
    fleet.start(4, "");
    let moves = vec![v1::ReplicaMove { topic: "t".into(), partition: 0, replicas: vec![4, 2, 3] }];
    fleet.operate(Operation::MoveReplicas(v1::MoveReplicasRequest { moves, ..Default::default() })).unwrap();
    fleet.wait(2);
    fleet.kill(1);
    fleet.wait(REBUILD_DELAY + 5);
    assert!(fleet.is_quiet() && fleet.partitions().iter().all(|(_, one)| !one.is_pinned));
    assert!(fleet.image.brokers.values().all(|broker| broker.auto_move_state == 0));
    assert_eq!(fleet.finished, 1);
}

#[test]
fn records_as_version_2_stored_them_keep_their_meaning() {
    let node = Node::decode(&b"\x10\x01\x90\x03\x02"[..]).unwrap();
    assert_eq!((node.id, node.auto_move_state()), (1, AutoMoveState::Rebuilding));
    let partition = PartitionInfo::decode(&b"\x90\x03\x01\x98\x03\x01"[..]).unwrap();
    assert_eq!((partition.move_reason(), partition.is_pinned), (MoveReason::Balance, true));
}
