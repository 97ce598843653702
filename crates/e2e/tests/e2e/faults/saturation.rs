//! A machine with no CPU to spare is slow, and must not be taken for one that has failed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anabranch_api::v1;
use anabranch_testkit::DEADLINE;

use super::rig::{OFFSETS_TOPIC, Rig, Setup};

/// Ten session timeouts, and three times as long as a follower may lag.
const SATURATED_FOR: Duration = Duration::from_secs(30);
const LOOPS_PER_CORE: usize = 2;

/// Threads that spin until this is dropped.
struct BusyLoops(Arc<AtomicBool>);

impl BusyLoops {
    fn start() -> Self {
        let loops = Self(Arc::default());
        for _ in 0..std::thread::available_parallelism().unwrap().get() * LOOPS_PER_CORE {
            let ended = loops.0.clone();
            std::thread::spawn(move || {
                while !ended.load(Ordering::Relaxed) {
                    std::hint::spin_loop();
                }
            });
        }
        loops
    }
}

impl Drop for BusyLoops {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

async fn all_partitions(rig: &Rig) -> Vec<v1::Partition> {
    let mut all = Vec::new();
    for topic in rig.topics.iter().chain([&OFFSETS_TOPIC]) {
        all.extend(rig.describe(topic).await);
    }
    all
}

/// What the nodes have said of elections and of sessions that they lost.
fn upheavals(rig: &mut Rig) -> Vec<String> {
    let signs = ["leads the metadata service", "no longer leading", "registering again"];
    let outputs: String =
        rig.cluster.nodes().into_iter().map(|node| rig.cluster.process(node).output()).collect();
    outputs.lines().filter(|line| signs.iter().any(|sign| line.contains(sign))).map(str::to_owned).collect()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn with_every_core_saturated_the_default_timeouts_cause_no_failover() {
    let mut rig = Rig::start(Setup::default()).await;
    rig.expect_recovery().await;
    let before = (all_partitions(&rig).await, upheavals(&mut rig));
    assert!(!before.1.is_empty(), "the first election went unnoticed");
    let loops = BusyLoops::start();
    let began = Instant::now();
    while began.elapsed() < SATURATED_FOR {
        rig.expect_progress(DEADLINE, None).await;
        assert_eq!((all_partitions(&rig).await, upheavals(&mut rig)), before);
    }
    drop(loops);
    rig.finish().await;
}
