//! The faults. Each starts from a cluster that has recovered, and leaves one.

use std::ops::Range;
use std::time::Duration;

use anabranch_testkit::{Cut, Held, Node, Party};
use fastrand::Rng;
use rustix::process::Signal;
use tokio::time::sleep;

use super::damage;
use super::rig::{BROKERS, Rig};

/// How long our SDKs may stand still while one node is out. Fencing it takes 3 seconds, and the rest is slack for a
/// busy machine. A client that waits for its connection's pings to fail takes 15, and a broker
/// gives a silent coordinator 12.
pub(super) const LONGEST_FAILOVER: Duration = Duration::from_secs(10);
/// Kafka's clients stay with a stranded broker until it closes their connections.
const LONGEST_KAFKA_FAILOVER: Duration = Duration::from_secs(15);
const ELECTION: Duration = Duration::from_secs(4);
/// From a blip to well past the session timeout.
const HOLD_MS: Range<u64> = 200..6000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fault {
    // One node is out, and clients must carry on before it is back.
    Kill,
    Terminate,
    Freeze,
    /// From everybody.
    Isolate,
    /// From the other services. Clients still reach it, and it still believes in its roles.
    Strand,
    /// The same for a broker, which Kafka's clients too must leave.
    StrandBroker,
    /// The metadata leader, a broker and the group's coordinator, each in one of those ways.
    OneOfEach,
    // Clients must carry on once these are over.
    /// A kill, and a start before anybody has noticed.
    Bounce,
    KillAll,
    FreezeAll,
    /// Kills, freezes and cuts of several nodes, on top of each other.
    Overlap,
    /// Between one node and some others, in both directions.
    CutLinks,
    CutOneWay,
    CutClients,
    // A node comes back wrong.
    Wipe,
    FullDisk,
    FailedSync,
    FlipInSegment,
    /// In the newest segment, where it might be taken for a torn tail.
    FlipAfterCrash,
    FlipInOtherFile,
    /// A broker's directory, from a copy that was taken while it was stopped or while it ran.
    PutBackBroker,
    PutBackMetadata,
    ClockJump,
}

impl Fault {
    pub(super) const ALL: [Self; 23] = [
        Self::Kill,
        Self::Terminate,
        Self::Freeze,
        Self::Isolate,
        Self::Strand,
        Self::StrandBroker,
        Self::OneOfEach,
        Self::Bounce,
        Self::KillAll,
        Self::FreezeAll,
        Self::Overlap,
        Self::CutLinks,
        Self::CutOneWay,
        Self::CutClients,
        Self::Wipe,
        Self::FullDisk,
        Self::FailedSync,
        Self::FlipInSegment,
        Self::FlipAfterCrash,
        Self::FlipInOtherFile,
        Self::PutBackBroker,
        Self::PutBackMetadata,
        Self::ClockJump,
    ];

    /// Those that need root or libfaketime.
    pub(super) const NEED_SET_UP: [Self; 3] = [Self::FullDisk, Self::FailedSync, Self::ClockJump];
}

/// Inflicts one fault.
pub(super) struct Nemesis<'a> {
    pub(super) rig: &'a mut Rig,
    pub(super) random: Rng,
    frozen: Vec<Node>,
}

impl<'a> Nemesis<'a> {
    pub(super) fn new(rig: &'a mut Rig, random: Rng) -> Self {
        Self { rig, random, frozen: Vec::new() }
    }

    /// Returns the longest wait for our SDKs to make progress, during the fault or after it.
    pub(super) async fn inflict(mut self, fault: Fault) -> Duration {
        self.hold(0..300).await;
        self.rig.say(format!("{fault:?}"));
        let mut pause = Duration::ZERO;
        let victims = self.victims().await;
        let nodes = self.rig.cluster.nodes();
        let victim = victims[0];
        match fault {
            Fault::Kill | Fault::Terminate | Fault::Freeze | Fault::Isolate | Fault::Strand => {
                self.take_out(victim, fault).await;
                pause = self.rig.expect_progress(LONGEST_FAILOVER, Some(Rig::KAFKA_SITE)).await;
                // Nothing waits for the metadata service, so give its other nodes time to elect a leader.
                self.hold(if matches!(victim, Node::Metadata(_)) { 1000..4000 } else { 0..500 }).await;
            }
            Fault::StrandBroker => {
                let broker = self.any_broker();
                self.isolate(broker, false);
                pause = self.rig.expect_progress(LONGEST_KAFKA_FAILOVER, None).await;
            }
            Fault::OneOfEach => {
                let mut chosen =
                    vec![self.rig.metadata_leader().await, self.any_broker(), self.rig.coordinator().await];
                self.random.shuffle(&mut chosen);
                for node in chosen {
                    let way = self.random.choice([Fault::Kill, Fault::Freeze, Fault::Isolate, Fault::Strand]);
                    self.take_out(node, way.unwrap()).await;
                    self.hold(0..500).await;
                }
                // The new metadata leader has to be elected first, and then gives every node a whole session.
                pause = self.rig.expect_progress(LONGEST_FAILOVER + ELECTION, Some(Rig::KAFKA_SITE)).await;
            }
            Fault::Bounce => self.kill(victim),
            Fault::KillAll => nodes.into_iter().for_each(|node| self.kill(node)),
            Fault::FreezeAll => {
                nodes.into_iter().for_each(|node| self.freeze(node));
                self.hold(HOLD_MS).await;
            }
            Fault::Overlap => self.overlap(victims).await,
            Fault::CutLinks | Fault::CutOneWay => {
                self.cut_links(victim, fault == Fault::CutOneWay);
                self.hold(HOLD_MS).await;
            }
            Fault::CutClients => {
                self.cut_clients();
                self.hold(HOLD_MS).await;
            }
            Fault::Wipe => damage::wipe(&mut self),
            Fault::FullDisk => damage::fill_disk(&mut self).await,
            Fault::FailedSync => damage::fail_sync(&mut self).await,
            Fault::FlipInSegment => damage::flip_in_segment(&mut self).await,
            Fault::FlipAfterCrash => damage::flip_after_crash(&mut self).await,
            Fault::FlipInOtherFile => damage::flip_in_other_file(&mut self).await,
            Fault::PutBackBroker => damage::put_back_broker(&mut self).await,
            Fault::PutBackMetadata => damage::put_back_metadata(&mut self).await,
            Fault::ClockJump => damage::jump_clock(&mut self, victim).await,
        }
        self.heal().await;
        pause.max(self.rig.expect_recovery().await)
    }

    pub(super) async fn hold(&mut self, ms: Range<u64>) {
        sleep(Duration::from_millis(self.random.u64(ms))).await;
    }

    pub(super) fn any_broker(&mut self) -> Node {
        Node::Broker(self.random.u32(1..=BROKERS))
    }

    /// Different nodes in a random order. Most have a role that will be missed.
    async fn victims(&mut self) -> Vec<Node> {
        let mut victims = vec![self.rig.metadata_leader().await, self.rig.coordinator().await];
        for _ in 0..2 {
            let partitions = self.rig.describe(self.random.choice(&self.rig.topics).unwrap()).await;
            let leader = self.random.choice(partitions).unwrap().leader;
            victims.push(Node::Broker(leader.unwrap_or(1) as u32));
        }
        victims.extend([self.any_broker(), self.random.choice(self.rig.cluster.nodes()).unwrap()]);
        self.random.shuffle(&mut victims);
        let mut seen = std::collections::BTreeSet::new();
        victims.retain(|victim| seen.insert(*victim));
        victims
    }

    async fn take_out(&mut self, node: Node, way: Fault) {
        match way {
            Fault::Kill => self.kill(node),
            Fault::Terminate => self.terminate(node).await,
            Fault::Freeze => self.freeze(node),
            _ => self.isolate(node, way == Fault::Isolate),
        }
    }

    pub(super) fn kill(&mut self, node: Node) {
        self.rig.say(format!("  kill -9 {node:?}"));
        self.rig.cluster.kill(node);
        self.rig.down.insert(node);
    }

    pub(super) fn start(&mut self, node: Node) {
        self.rig.say(format!("  start {node:?}"));
        self.rig.cluster.spawn(node);
        self.rig.down.remove(&node);
    }

    pub(super) async fn terminate(&mut self, node: Node) {
        self.rig.say(format!("  SIGTERM {node:?}"));
        assert!(self.rig.cluster.process(node).terminate().await.success(), "{node:?} did not stop cleanly");
        self.rig.down.insert(node);
    }

    pub(super) async fn stop_either_way(&mut self, node: Node) {
        if self.random.bool() { self.kill(node) } else { self.terminate(node).await }
    }

    pub(super) fn freeze(&mut self, node: Node) {
        self.rig.say(format!("  SIGSTOP {node:?}"));
        self.rig.cluster.process(node).signal(Signal::STOP);
        self.frozen.push(node);
    }

    fn isolate(&mut self, node: Node, from_clients_too: bool) {
        self.rig.say(format!(
            "  cut {node:?} off from {}",
            if from_clients_too { "all" } else { "the services" }
        ));
        let sites = (1..=Rig::KAFKA_SITE).map(Party::Clients).filter(|_| from_clients_too);
        let others = self.rig.cluster.nodes().into_iter().filter(|other| *other != node).map(Party::Node);
        self.rig
            .cluster
            .network()
            .cut(others.chain(sites).flat_map(|other| Cut::both_ways(Party::Node(node), other)));
    }

    /// Cuts `one` from each of `others`, all in the same way.
    fn cut(&mut self, one: Party, others: Vec<Node>, one_way: bool) {
        let way = self.random.u8(..4);
        let mut cuts = Vec::new();
        for other in others.into_iter().map(Party::Node).filter(|other| *other != one) {
            match way {
                _ if !one_way => cuts.extend(Cut::both_ways(one, other)),
                0 => cuts.push(Cut::Bytes(one, other)),
                1 => cuts.push(Cut::Bytes(other, one)),
                // Nobody calls a client.
                2 if matches!(one, Party::Node(_)) => cuts.push(Cut::Calls(other, one)),
                _ => cuts.push(Cut::Calls(one, other)),
            }
        }
        self.rig.say(format!("  cut {cuts:?}"));
        self.rig.cluster.network().cut(cuts);
    }

    fn cut_links(&mut self, node: Node, one_way: bool) {
        let mut others = self.rig.cluster.nodes();
        match self.random.u8(..4) {
            0 => others.retain(|other| matches!(other, Node::Metadata(_))),
            1 => others.retain(|other| matches!(other, Node::Broker(_))),
            2 => others.retain(|_| self.random.bool()),
            _ => {}
        }
        self.cut(Party::Node(node), others, one_way);
    }

    fn cut_clients(&mut self) {
        // Site 2 has the member whose session a cut can outlast.
        let site = self.random.choice([1, 2, 2, Rig::KAFKA_SITE]).unwrap();
        let all = (1..=BROKERS).map(Node::Broker).collect();
        let brokers = if self.random.bool() { all } else { vec![self.any_broker()] };
        let one_way = self.random.bool();
        self.cut(Party::Clients(site), brokers, one_way);
    }

    async fn overlap(&mut self, victims: Vec<Node>) {
        for victim in victims.into_iter().take(self.random.usize(2..=4)) {
            match self.random.u8(..6) {
                0 | 1 => self.kill(victim),
                2 => self.freeze(victim),
                3 => self.isolate(victim, false),
                4 => self.cut_links(victim, true),
                _ => {
                    self.kill(victim);
                    self.start(victim);
                }
            }
            self.hold(0..2000).await;
        }
        self.hold(0..2000).await;
    }

    pub(super) async fn heal(&mut self) {
        let held = if self.random.bool() { Held::ArriveLate } else { Held::AreLost };
        self.rig.say(format!("  heal; held bytes {held:?}"));
        self.rig.cluster.network().heal(held);
        for node in std::mem::take(&mut self.frozen) {
            self.rig.cluster.process(node).signal(Signal::CONT);
        }
        let mut down = Vec::from_iter(std::mem::take(&mut self.rig.down));
        self.random.shuffle(&mut down);
        down.into_iter().for_each(|node| self.rig.cluster.spawn(node));
        for node in self.rig.cluster.nodes() {
            self.rig.cluster.process(node).wait_for_line(" is ready").await;
        }
    }
}
