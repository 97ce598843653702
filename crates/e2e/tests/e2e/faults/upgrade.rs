//! A loaded cluster is rolled from the first release to this code, back, and forward again. `make test-upgrade`
//! builds that release.

use std::path::Path;

use anabranch_testkit::history::Event;
use anabranch_testkit::{Node, in_repository};
use fastrand::Rng;

use super::kafka_load;
use super::nemesis::{Fault, Nemesis};
use super::rig::{Rig, Setup};
use crate::support::binary;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_cluster_is_upgraded_rolled_back_and_upgraded_again_with_nothing_lost() {
    let first_release = in_repository("target/first-release/anabranch");
    assert!(first_release.exists(), "the first release is not built; run this test with `make test-upgrade`");
    let mut rig = Rig::start(Setup { binary: Some(first_release.clone()), ..Setup::default() }).await;
    kafka_load::start(&mut rig).await;
    rig.expect_recovery().await;
    rig.admins[0].raise_cluster_version(2).await.expect_err("the first release cannot run at version 2");

    let forward = upgrade_order(&mut rig).await;
    let back: Vec<_> = forward.iter().rev().copied().collect();
    roll(&mut rig, &forward, &binary()).await;
    // The first release must also take what this one leaves behind when it crashes.
    Nemesis::new(&mut rig, Rng::with_seed(1)).inflict(Fault::KillAll).await;
    roll(&mut rig, &back, &first_release).await;
    let (last, others) = forward.split_last().unwrap();
    roll(&mut rig, others, &binary()).await;
    let refusal = rig.admins[0].raise_cluster_version(2).await.unwrap_err();
    assert!(refusal.message().contains("broker 4"), "{refusal}");
    let refusal = rig.admins[0].remove_metadata_nodes(&[2, 3]).await.unwrap_err();
    assert!(refusal.message().contains("raise-version 2"), "{refusal}");
    roll(&mut rig, &[*last], &binary()).await;

    rig.admins[0].raise_cluster_version(2).await.unwrap();
    assert_eq!(rig.admins[0].cluster_status().await.unwrap().cluster_version, 2);
    for (seed, fault) in [(2, Fault::PutBackBroker), (3, Fault::KillAll)] {
        Nemesis::new(&mut rig, Rng::with_seed(seed)).inflict(fault).await;
    }
    let records = rig.finish().await.count(|event| matches!(event, Event::Acknowledged { .. }));
    println!("checked {records} records");
}

/// As docs/operate/upgrades.md has it: the metadata nodes with their leader last, the coordinators, and the brokers.
async fn upgrade_order(rig: &mut Rig) -> Vec<Node> {
    let leader = rig.metadata_leader().await;
    let mut nodes = rig.cluster.nodes();
    nodes.sort_by_key(|node| match node {
        Node::Metadata(_) => u8::from(*node == leader),
        Node::Coordinator(_) => 2,
        Node::Broker(_) => 3,
    });
    nodes
}

async fn roll(rig: &mut Rig, nodes: &[Node], binary: &Path) {
    for &node in nodes {
        rig.say(format!("restart {node:?} as {}", binary.display()));
        assert!(rig.cluster.process(node).terminate().await.success(), "{node:?} did not stop cleanly");
        rig.cluster.set_binary(node, binary);
        rig.cluster.restart(node).await;
        rig.expect_recovery().await;
        rig.expect_health().await;
    }
}
