//! One producer's throughput with `schema.validation`, against the same values without it.

use super::PARTITIONS;
use crate::Result;
use crate::bench::{Bench, clear_the_way};
use crate::report::Measure;
use crate::servers::Shape;
use crate::subject::Pairing;

const LEVELS: [&str; 3] = ["none", "id", "full"];
const CASES: [(&str, &str); 4] = [("Avro", "none"), ("Avro", "lz4"), ("Protobuf", "none"), ("JSON", "none")];
/// The target is a few percent, and one run differs from the next by more.
const ROUNDS_PER_RUN: usize = 3;

const ID: Measure = Measure::new("With id, MB/s").between("Validated", "Not validated").at_least(0.95);
const FULL: Measure = Measure::new("With full, MB/s").between("Validated", "Not validated");
const ID_CPU: Measure = Measure::new("Server CPU with id, s/GB").between("Validated", "Not validated");
const FULL_CPU: Measure = Measure::new("Server CPU with full, s/GB").between("Validated", "Not validated");

pub(super) fn run(bench: &mut Bench) -> Result<()> {
    let time_ms = bench.either(700, 50);
    for index in bench.serve(Shape::ONE, Pairing::is_ours)? {
        for (format, codec) in CASES {
            let case = if codec == "none" { format.to_owned() } else { format!("{format}, {codec}") };
            for round in 0..bench.either(bench.runs() * ROUNDS_PER_RUN, 1) {
                let mut rates = [0.0; LEVELS.len()];
                let mut cpu = [0.0; LEVELS.len()];
                for level in (round..).take(LEVELS.len()).map(|step| step % LEVELS.len()) {
                    let topic = bench.name("orders");
                    let bytes = bench.scaled(1 << 30);
                    let subject = &mut bench.subjects[index];
                    subject.order(
                        "create",
                        &format!("{topic} {PARTITIONS} schema.validation={}", LEVELS[level]),
                    )?;
                    clear_the_way(bytes);
                    let sent =
                        subject.order("produce-orders", &format!("{topic} {format} {codec} {time_ms}"))?;
                    subject.order("delete", &topic)?;
                    let gigabytes = sent.answer.detail as f64 / 1e9;
                    rates[level] = 1e3 * gigabytes / sent.answer.elapsed.as_secs_f64();
                    cpu[level] = sent.server_cpu_seconds / gigabytes;
                }
                let [none, id, full] = rates;
                bench.tell(format_args!("{case}: {none:.0} MB/s, {id:.0} with id, and {full:.0} with full"));
                bench.section.line(ID, &case).add(id, none);
                bench.section.line(FULL, &case).add(full, none);
                bench.section.line(ID_CPU, &case).add(cpu[1], cpu[0]);
                bench.section.line(FULL_CPU, &case).add(cpu[2], cpu[0]);
            }
        }
    }
    Ok(())
}
