//! A cluster larger than any machine here, in the simulator, which runs the real controller and times it.

use std::process::Command;

use crate::Result;
use crate::bench::Bench;
use crate::report::Measure;
use crate::subject::Pairing;

const BROKERS: u64 = 100;
const COLUMNS: Measure = Measure::new("").between("200,000 partitions", "20,000 partitions");

/// Each line of its output is a step, a measure and a value, with tabs between.
fn simulate(partitions: u64) -> Result<Vec<(String, String, f64)>> {
    let program = crate::servers::program("anabranch-sim");
    let arguments = format!("--scale --brokers {BROKERS} --partitions {partitions}");
    let output = Command::new(&program).args(arguments.split(' ')).output();
    let output = output.map_err(|error| format!("cannot run {}: {error}", program.display()))?;
    if !output.status.success() {
        return Err(format!("the simulator failed: {}", String::from_utf8_lossy(&output.stderr)).into());
    }
    let parse = |line: &str| match line.split('\t').collect::<Vec<_>>()[..] {
        [step, measure, value] => Ok((step.to_owned(), measure.to_owned(), value.parse()?)),
        _ => Err(format!("the simulator printed {line:?}").into()),
    };
    String::from_utf8(output.stdout)?.lines().map(parse).collect()
}

pub(super) fn run(bench: &mut Bench) -> Result<()> {
    let partitions = bench.either(200_000, 10_000);
    for _ in bench.turns(&bench.those(Pairing::is_ours)) {
        for ((step, name, large), (_, _, small)) in
            simulate(partitions)?.into_iter().zip(simulate(partitions / 10)?)
        {
            bench.section.line(Measure { name: &name, ..COLUMNS }, &step).add(large, small);
        }
        bench.tell(format_args!(
            "simulated {BROKERS} brokers with {partitions} partitions, and with a tenth of them"
        ));
    }
    Ok(())
}
