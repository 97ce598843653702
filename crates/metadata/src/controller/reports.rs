//! What the nodes say of themselves in their heartbeats: their clocks, their disks and their problems. It is kept only
//! in the leader's memory.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anabranch_api::NodeId;
use anabranch_api::internal::heartbeat_response::ClockVerdict;
use anabranch_api::internal::{ClockReading, HeartbeatRequest, HeartbeatResponse, Node};
use anabranch_cluster::Image;
use anabranch_server::clock::MAX_SKEW_MS;

use super::{Controller, Member};

const MAX_PROBLEMS_LISTED: usize = 100;

#[derive(Debug)]
struct Report {
    epoch: u64,
    clock: Option<Vote>,
    disk_is_full: bool,
    problems: Vec<String>,
    bucket_problems: Vec<String>,
}

/// One process's wall clock.
#[derive(Debug)]
struct Vote {
    process_id: String,
    /// From the controller's time to that clock's.
    offset_ms: i64,
}

impl Vote {
    fn new(reading: ClockReading, now: Duration) -> Self {
        Self {
            process_id: reading.process_id,
            offset_ms: reading.wall_ms.saturating_sub(now.as_millis() as i64),
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
enum Consensus {
    /// The nodes that have not been heard from could decide it either way.
    #[default]
    Undecided,
    Majority {
        offset_ms: i64,
    },
    NoMajority,
    LoneClock,
}

#[derive(Debug, Default)]
pub(super) struct Reports {
    by_node: BTreeMap<Member, Report>,
    own_clock: Option<Vote>,
    /// These two are worked out at each tick, so that a heartbeat takes the same time in a cluster of any size.
    consensus: Consensus,
    brokers_with_full_disks: Vec<i32>,
}

impl Reports {
    pub(super) fn review(&mut self, image: &Image) {
        self.by_node.retain(|member, report| {
            member.find(image).is_some_and(|node| node.live && node.epoch == report.epoch)
        });
        let full = self.by_node.iter().filter(|(_, report)| report.disk_is_full);
        self.brokers_with_full_disks = full.map(|(member, _)| member.id.0).collect();
        self.consensus = self.compare_clocks(image);
    }

    pub(super) fn brokers_with_full_disks(&self) -> impl Iterator<Item = NodeId> {
        self.brokers_with_full_disks.iter().copied().map(NodeId)
    }

    /// Without those of the bucket.
    pub(super) fn problems(&self) -> impl Iterator<Item = String> {
        self.named(|report| &report.problems)
    }

    /// Each begins with its node's name.
    fn named(&self, problems_of: fn(&Report) -> &[String]) -> impl Iterator<Item = String> {
        self.by_node.iter().flat_map(move |(member, report)| {
            problems_of(report).iter().map(move |problem| format!("{member}: {problem}"))
        })
    }

    /// A broker that is down has a vote too, or the nodes on one machine with a wrong clock could be a majority. For
    /// the same reason most brokers must be in the majority: one machine may run most of the other processes.
    fn compare_clocks(&self, image: &Image) -> Consensus {
        let brokers = self.poll(image.brokers.values(), None);
        let all =
            self.poll(image.brokers.values().chain(image.coordinators.values()), self.own_clock.as_ref());
        // Any majority includes the median.
        let Some(&median) = all.offsets.get(all.offsets.len() / 2) else { return Consensus::Undecided };
        if all.voters() == 1 {
            Consensus::LoneClock
        } else if all.agrees_with(median) && (brokers.voters() <= 1 || brokers.agrees_with(median)) {
            Consensus::Majority { offset_ms: median }
        } else if all.silent > 0 {
            Consensus::Undecided
        } else {
            Consensus::NoMajority
        }
    }

    fn poll<'a>(&self, nodes: impl Iterator<Item = &'a Arc<Node>>, further: Option<&Vote>) -> Poll {
        let mut votes = Vec::from_iter(further);
        let mut silent = 0;
        for node in nodes {
            match self.by_node.get(&Member::of(node)) {
                Some(report) => votes.extend(&report.clock),
                None => silent += usize::from(node.live || !node.draining),
            }
        }
        let by_process: BTreeMap<_, _> =
            votes.iter().map(|vote| (&vote.process_id, vote.offset_ms)).collect();
        let mut offsets: Vec<_> = by_process.into_values().collect();
        offsets.sort_unstable();
        Poll { offsets, silent }
    }
}

/// The clocks of some nodes.
struct Poll {
    /// One for each process, in order.
    offsets: Vec<i64>,
    /// How many nodes have not been heard from.
    silent: usize,
}

impl Poll {
    fn voters(&self) -> usize {
        self.offsets.len() + self.silent
    }

    /// Whether a majority does.
    fn agrees_with(&self, offset_ms: i64) -> bool {
        let agreeing = self.offsets.iter().filter(|one| one.abs_diff(offset_ms) <= MAX_SKEW_MS as u64);
        2 * agreeing.count() > self.voters()
    }
}

impl Controller {
    /// Answers a heartbeat that [`heartbeat`](Self::heartbeat) has accepted. `own_clock` is this node's, at `now`.
    pub fn answer(
        &mut self,
        request: HeartbeatRequest,
        own_clock: ClockReading,
        now: Duration,
    ) -> HeartbeatResponse {
        let reports = &mut self.reports;
        let clock = request.clock.map(|reading| Vote::new(reading, now));
        let clock_verdict = match reports.consensus {
            Consensus::Undecided => None,
            Consensus::Majority { offset_ms } => {
                clock.as_ref().map(|vote| ClockVerdict::SkewMs(vote.offset_ms.saturating_sub(offset_ms)))
            }
            Consensus::NoMajority => Some(ClockVerdict::ClocksDisagree(true)),
            Consensus::LoneClock => Some(ClockVerdict::LoneClock(true)),
        };
        let mut wants_loads = false;
        if let Some(node) = &request.node {
            let HeartbeatRequest { epoch, disk_is_full, problems, bucket_problems, loads, .. } = request;
            wants_loads = self.auto_moves.hear(NodeId(node.id), loads);
            reports
                .by_node
                .insert(node.into(), Report { epoch, clock, disk_is_full, problems, bucket_problems });
        }
        reports.own_clock = Some(Vote::new(own_clock, now));
        HeartbeatResponse {
            brokers_with_full_disks: reports.brokers_with_full_disks.clone(),
            clock_verdict,
            wants_loads,
            ..Default::default()
        }
    }

    /// What the live nodes say is wrong with them.
    pub fn node_problems(&self) -> Vec<String> {
        let of_bucket = self.reports.named(|report| &report.bucket_problems);
        self.reports.problems().chain(of_bucket).take(MAX_PROBLEMS_LISTED).collect()
    }
}
