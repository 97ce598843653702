//! Kafka's own tools and clients on both servers, with nothing tuned. So Anabranch syncs every write, and Kafka none.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use super::throughput::{Case, PAUSE_FOR_FOLLOWERS, warm_up};
use super::{PARTITIONS, check};
use crate::bench::{Bench, clear_the_way};
use crate::report::Measure;
use crate::servers::{Shape, java};
use crate::subject::{Measured, Pairing, Subject};
use crate::{Result, payloads};

const RECORD_BYTES: u64 = 1024;
/// What `kafka-producer-perf-test.sh` and its sibling give the JVM.
const TOOL_JVM_FLAGS: &str = "-Xmx512M -server -XX:+UseG1GC -XX:MaxGCPauseMillis=20 \
    -XX:InitiatingHeapOccupancyPercent=35 -XX:+ExplicitGCInvokesConcurrent -XX:MaxInlineLevel=15";

const TOOL_PRODUCE: Measure = Measure::new("kafka-producer-perf-test, MB/s").at_least(1.2);
const TOOL_CONSUME: Measure = Measure::new("kafka-consumer-perf-test, MB/s");
const TOOL_CPU: Measure = Measure::new("Server CPU for both tools, s/GB").at_most(0.6);
const JSON_PRODUCE: Measure = Measure::new("Keyed JSON at defaults: produce, MB/s").at_least(1.0);
const JSON_CPU: Measure = Measure::new("Keyed JSON at defaults: server CPU, s/GB").at_most(0.6);
const P99: Measure = Measure::new("End-to-end p99 at defaults, ms").at_most(1.0);
const MEDIAN: Measure = Measure::new("End-to-end median at defaults, ms");

/// Gives both systems servers, and the JVMs time to compile.
fn serve(bench: &mut Bench, shape: Shape) -> Result<Vec<usize>> {
    let subjects = bench.serve(shape, Pairing::has_jvm)?;
    warm_up(
        bench,
        &bench.those(|pairing| pairing.has_jvm() && pairing.is_native()),
        Case::for_warming_up(shape),
    )?;
    Ok(subjects)
}

fn new_topic(bench: &mut Bench, subject: usize, bytes: u64) -> Result<String> {
    let topic = bench.name("defaults");
    bench.subjects[subject].create_with_defaults(&topic, PARTITIONS)?;
    let brokers = bench.subjects[subject].servers()?.shape.brokers as u64;
    bench.pause(if brokers > 1 { PAUSE_FOR_FOLLOWERS } else { Duration::ZERO });
    clear_the_way(bytes * brokers);
    Ok(topic)
}

/// Deletes a topic, which must hold exactly what was written.
fn finish(subject: &mut Subject, topic: &str, records: u64) -> Result<()> {
    let stored = subject.order("count", topic)?.answer.count;
    check(format_args!("the records that {} stored", subject.pairing), stored, records)?;
    subject.order("delete", topic).map(drop)
}

pub(super) fn tools_on_one_broker(bench: &mut Bench) -> Result<()> {
    tools(bench, Shape::ONE, "1 replica", 1_000_000)
}

pub(super) fn tools_on_three_brokers(bench: &mut Bench) -> Result<()> {
    tools(bench, Shape::THREE, "3 replicas", 500_000)
}

fn tools(bench: &mut Bench, shape: Shape, case: &str, records: u64) -> Result<()> {
    let records = bench.scaled(records);
    let payloads = tempfile::NamedTempFile::new_in(&bench.options.dir)?;
    std::fs::write(&payloads, payloads::lines(RECORD_BYTES as usize))?;
    let subjects = serve(bench, shape)?;
    for turn in bench.warmed_turns(&subjects, 1) {
        let topic = new_topic(bench, turn.subject, records * RECORD_BYTES)?;
        let subject = &mut bench.subjects[turn.subject];
        let bootstrap = subject.servers()?.bootstrap.clone();
        let tool = |class: &str| {
            let mut command = java(&bench.options.kafka_dir, TOOL_JVM_FLAGS);
            command.arg(format!("org.apache.kafka.tools.{class}"));
            command.args([
                "--bootstrap-server",
                &bootstrap,
                "--topic",
                &topic,
                "--num-records",
                &records.to_string(),
            ]);
            command
        };
        let mut producer = tool("ProducerPerformance");
        producer.args(["--throughput", "-1", "--payload-file"]).arg(payloads.path());
        let (produced, report) = subject.run_program(&mut producer)?;
        let wrote = producer_rate(&report).ok_or_else(|| format!("the producer's tool said: {report}"))?;
        let (consumed, report) = subject.run_program(&mut tool("ConsumerPerformance"))?;
        let (count, read) =
            consumer_rate(&report).ok_or_else(|| format!("the consumer's tool said: {report}"))?;
        check("the records that the tool read", count, records)?;
        finish(subject, &topic, records)?;

        let [wrote, read] = [wrote, read].map(|per_second| per_second * RECORD_BYTES as f64 / 1e6);
        let cpu = (produced.server_cpu_seconds + consumed.server_cpu_seconds) * 1e9
            / (records * RECORD_BYTES) as f64;
        let pairing = subject.pairing;
        bench.tell(format_args!("{pairing} wrote {wrote:.0} MB/s and read {read:.0} MB/s{}", turn.remark()));
        for (measure, value) in [(TOOL_PRODUCE, wrote), (TOOL_CONSUME, read), (TOOL_CPU, cpu)] {
            if turn.counts {
                bench.record(measure, case, pairing, value);
            }
        }
    }
    Ok(())
}

/// Records a second, from the tool's last line.
fn producer_rate(report: &str) -> Option<f64> {
    report.lines().last()?.split(", ").nth(1)?.split_once(" records/sec")?.0.parse().ok()
}

/// The count, and records a second without the time of joining the group.
fn consumer_rate(report: &str) -> Option<(u64, f64)> {
    let mut lines = report.lines().skip_while(|line| !line.starts_with("start.time"));
    let titles = lines.next()?;
    let values = lines.last()?;
    let cell =
        |title| titles.split(", ").zip(values.split(", ")).find(|cell| cell.0 == title).map(|cell| cell.1);
    Some((cell("data.consumed.in.nMsg")?.parse().ok()?, cell("fetch.nMsg.sec")?.parse().ok()?))
}

pub(super) fn json(bench: &mut Bench) -> Result<()> {
    let records = bench.scaled(1_000_000);
    let file = tempfile::NamedTempFile::new_in(std::path::absolute(&bench.options.dir)?)?;
    std::fs::write(&file, payloads::keyed_json(records))?;
    let bytes = file.as_file().metadata()?.len();
    let subjects = serve(bench, Shape::ONE)?;
    for (client, codec) in [("Java", "lz4"), ("Java", "zstd"), ("librdkafka", "lz4"), ("librdkafka", "zstd")]
    {
        let case = format!("{client}, {codec}");
        for turn in bench.warmed_turns(&subjects, if client == "Java" { 2 } else { 1 }) {
            let topic = new_topic(bench, turn.subject, bytes)?;
            let subject = &mut bench.subjects[turn.subject];
            let sent = match client {
                "Java" => {
                    subject.order("send-lines", &format!("{topic} {codec} {}", file.path().display()))?
                }
                _ => send_with_kcat(subject, &bench.options.kcat_dir, &topic, codec, file.path())?,
            };
            finish(subject, &topic, records)?;
            let rate = bytes as f64 / 1e6 / sent.answer.elapsed.as_secs_f64();
            let pairing = subject.pairing;
            bench.tell(format_args!("{case}: {pairing} wrote {rate:.0} MB/s{}", turn.remark()));
            if turn.counts {
                bench.record(JSON_PRODUCE, &case, pairing, rate);
                bench.record(JSON_CPU, &case, pairing, sent.server_cpu_seconds * 1e9 / bytes as f64);
            }
        }
    }
    Ok(())
}

fn send_with_kcat(
    subject: &mut Subject,
    kcat_dir: &Path,
    topic: &str,
    codec: &str,
    file: &Path,
) -> Result<Measured> {
    let mut kcat = Command::new(kcat_dir.join("usr/bin/kcat"));
    kcat.env("LD_LIBRARY_PATH", kcat_dir.join("lib"));
    kcat.args(["-P", "-b", &subject.servers()?.bootstrap, "-t", topic, "-z", codec, "-K", "\t", "-l"])
        .arg(file);
    subject.run_program(&mut kcat).map(|(measured, _)| measured)
}

pub(super) fn latency(bench: &mut Bench) -> Result<()> {
    let subjects = serve(bench, Shape::ONE)?;
    let (warm_up_ms, time_ms) = bench.either((1_000, 3_000), (100, 300));
    for (case, per_second, warm_ups) in [("20,000 records/s", 20_000, 3), ("1,000 records/s", 1_000, 1)] {
        for turn in bench.warmed_turns(&subjects, warm_ups) {
            let topic =
                new_topic(bench, turn.subject, per_second * RECORD_BYTES * (warm_up_ms + time_ms) / 1000)?;
            let subject = &mut bench.subjects[turn.subject];
            let arguments = format!("{topic} {per_second} {RECORD_BYTES} {warm_up_ms} {time_ms}");
            let timed = subject.order("latency-at-defaults", &arguments)?.answer;
            finish(subject, &topic, timed.count)?;
            let pairing = subject.pairing;
            bench.tell(format_args!(
                "{case}: {pairing} took {:.1} ms at p99{}",
                timed.milliseconds(),
                turn.remark()
            ));
            if turn.counts {
                bench.record(P99, case, pairing, timed.milliseconds());
                bench.record(MEDIAN, case, pairing, timed.detail as f64 / 1e6);
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tools_totals_are_read_from_their_reports() {
        let produced = "5 records sent, 1.0 records/sec (0.00 MB/sec)\n9 records sent, 2.5 records/sec (0.00 MB/sec), 1 ms\n";
        assert_eq!(producer_rate(produced), Some(2.5));
        let consumed =
            "a warning\nstart.time, data.consumed.in.nMsg, nMsg.sec, fetch.nMsg.sec\n12:00, 9, 1.5, 4.5\n";
        assert_eq!(consumer_rate(consumed), Some((9, 4.5)));
        assert_eq!((producer_rate(""), consumer_rate("")), (None, None));
    }
}
