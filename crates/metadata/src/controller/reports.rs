//! What the nodes say of themselves in their heartbeats: their clocks, their disks and their problems. It is kept only
//! in the leader's memory.

use std::collections::BTreeMap;
use std::time::Duration;

use anabranch_api::internal::heartbeat_response::ClockVerdict;
use anabranch_api::internal::{ClockReading, HeartbeatRequest, HeartbeatResponse, Node};
use anabranch_service::Image;
use anabranch_service::clock::MAX_SKEW_MS;

use super::{Controller, Member};

const MAX_PROBLEMS_LISTED: usize = 100;

#[derive(Debug)]
struct Report {
    epoch: u64,
    clock: Option<Vote>,
    disk_is_full: bool,
    problems: Vec<String>,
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

    /// A broker that is down has a vote too, or the nodes on one machine with a wrong clock could be a majority.
    fn compare_clocks(&self, image: &Image) -> Consensus {
        let mut offsets_by_process = BTreeMap::new();
        let votes = self.by_node.values().filter_map(|report| report.clock.as_ref());
        for vote in votes.chain(&self.own_clock) {
            offsets_by_process.insert(&vote.process_id, vote.offset_ms);
        }
        let is_silent = |node: &Node| match self.by_node.get(&Member::of(node)) {
            Some(_) => false,
            None => node.live || !node.draining,
        };
        let nodes = image.brokers.values().chain(image.coordinators.values());
        let silent = nodes.filter(|node| is_silent(node)).count();

        let mut offsets: Vec<_> = offsets_by_process.into_values().collect();
        offsets.sort_unstable();
        let voters = offsets.len() + silent;
        // Any majority includes the median.
        let Some(&median) = offsets.get(offsets.len() / 2) else { return Consensus::Undecided };
        let agreeing = offsets.iter().filter(|offset| offset.abs_diff(median) <= MAX_SKEW_MS as u64).count();
        if voters == 1 {
            Consensus::LoneClock
        } else if 2 * agreeing > voters {
            Consensus::Majority { offset_ms: median }
        } else if silent > 0 {
            Consensus::Undecided
        } else {
            Consensus::NoMajority
        }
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
        if let Some(node) = &request.node {
            let HeartbeatRequest { epoch, disk_is_full, problems, .. } = request;
            reports.by_node.insert(node.into(), Report { epoch, clock, disk_is_full, problems });
        }
        reports.own_clock = Some(Vote::new(own_clock, now));
        HeartbeatResponse { brokers_with_full_disks: reports.brokers_with_full_disks.clone(), clock_verdict }
    }

    /// What the live nodes say is wrong with them.
    pub fn node_problems(&self) -> Vec<String> {
        let problems = self.reports.by_node.iter().flat_map(|(member, report)| {
            report.problems.iter().map(move |problem| format!("{member}: {problem}"))
        });
        problems.take(MAX_PROBLEMS_LISTED).collect()
    }
}
