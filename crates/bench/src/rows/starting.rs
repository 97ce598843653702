//! Servers that have just started: how soon they answer, what they hold, and how soon they replace a leader.

use std::time::Duration;

use rustix::process::Signal;

use crate::bench::Bench;
use crate::report::Measure;
use crate::servers::Shape;
use crate::subject::Pairing;
use crate::{Result, usage};

const PAUSE_BEFORE_IDLE_MEMORY: Duration = Duration::from_secs(5);
/// A pulse lasts twice this long, and its leader fails halfway.
const HALF_PULSE: Duration = Duration::from_millis(1500);

const START: Measure = Measure::new("Start to first ack, s");
const IDLE_MEMORY: Measure = Measure::new("Idle memory, MB").at_most(0.1);
const PAUSE: Measure = Measure::new("Pause in writes, s");

fn note_idle_memory(bench: &mut Bench, index: usize, case: &str) -> Result<()> {
    bench.pause(PAUSE_BEFORE_IDLE_MEMORY);
    let megabytes = bench.subjects[index].total(usage::resident_megabytes)?;
    let pairing = bench.subjects[index].pairing;
    bench.tell(format_args!("{pairing} holds {megabytes:.0} MB"));
    bench.record(IDLE_MEMORY, case, pairing, megabytes);
    Ok(())
}

pub(super) fn empty(bench: &mut Bench) -> Result<()> {
    for index in bench.turns(&bench.those(Pairing::is_native)) {
        let elapsed = bench.subjects[index].replace_servers(Shape::ONE)?;
        let pairing = bench.subjects[index].pairing;
        bench.tell(format_args!("{pairing} acknowledged after {elapsed:.2?}"));
        bench.record(START, "one node", pairing, elapsed.as_secs_f64());
        note_idle_memory(bench, index, "one node")?;
        bench.release(index);
    }
    Ok(())
}

pub(super) fn failover(bench: &mut Bench) -> Result<()> {
    for (case, hangs) in [("kill -9 of a leader", false), ("a leader hangs", true)] {
        for index in bench.turns(&bench.those(Pairing::is_native)) {
            let pairing = bench.subjects[index].pairing;
            bench.serve(Shape::THREE, |other| other == pairing)?;
            if !hangs {
                note_idle_memory(bench, index, "three brokers")?;
            }
            let subject = &mut bench.subjects[index];
            subject.create("pulse", 1, false)?;
            let leader = subject.order("leader", "pulse")?.answer.count as usize;
            subject.send("pulse", &format!("pulse {}", 2 * HALF_PULSE.as_millis()))?;
            std::thread::sleep(HALF_PULSE);
            let leader = subject.servers()?.processes.get_mut(leader.wrapping_sub(1));
            let leader = leader.ok_or("the partition has no leader")?;
            if hangs {
                leader.signal(Signal::STOP);
            } else {
                leader.kill();
            }
            let pause = subject.answer()?.elapsed;
            subject.stop();
            bench.tell(format_args!("{case}: {pairing} paused for {pause:.2?}"));
            bench.record(PAUSE, case, pairing, pause.as_secs_f64());
        }
    }
    Ok(())
}
