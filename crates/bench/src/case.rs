//! The throughput cases, one run of one, and the rows that it gives.

use crate::report::Report;
use crate::subject::{Measured, Pairing, Subject, System};
use crate::{Result, payloads};

const PARTITIONS: u32 = 12;
const LINGER_MS: u32 = 5;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Case {
    /// Every partition has a replica on each.
    pub(crate) brokers: usize,
    record_bytes: usize,
    batch_bytes: usize,
    synced: bool,
    /// Clients reach the one broker over TLS 1.3, with AES-128-GCM.
    pub(crate) tls: bool,
}

impl Case {
    pub(crate) fn all() -> Vec<Self> {
        let (small, large) = (16 << 10, 256 << 10);
        let single = [(100, small), (100, large), (1024, small), (1024, large)];
        let mut cases = Vec::new();
        for (brokers, sizes) in [(1, &single[..]), (3, &[(100, small), (1024, large)])] {
            for synced in [false, true] {
                cases.extend(sizes.iter().map(|&(record_bytes, batch_bytes)| Self {
                    brokers,
                    record_bytes,
                    batch_bytes,
                    synced,
                    tls: false,
                }));
            }
        }
        cases.push(Self { brokers: 1, record_bytes: 1024, batch_bytes: large, synced: false, tls: true });
        cases
    }

    pub(crate) fn name(self) -> String {
        let durability = if self.synced { "synced" } else { "cached" };
        let replicas = if self.brokers > 1 { format!(", {} replicas", self.brokers) } else { String::new() };
        let tls = if self.tls { ", TLS" } else { "" };
        format!(
            "{} B, {} KiB batches, {durability}{replicas}{tls}",
            self.record_bytes,
            self.batch_bytes >> 10
        )
    }

    pub(crate) fn records(self) -> u64 {
        let records = if self.record_bytes == 100 { 5_000_000 } else { 1_000_000 };
        records / if self.synced { 2 } else { 1 } / if self.brokers > 1 { 3 } else { 1 }
    }
}

/// A topic that was written and read back.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Run {
    gigabytes: f64,
    pub(crate) produced: Measured,
    pub(crate) consumed: Measured,
}

impl Run {
    pub(crate) fn rate(self, measured: Measured) -> f64 {
        1e3 * self.gigabytes / measured.answer.elapsed.as_secs_f64()
    }

    pub(crate) fn report(self, report: &mut Report, pairing: Pairing, case: Case) {
        let Self { gigabytes, produced, consumed } = self;
        let mut add = |throughput, cpu: Option<(&'static str, f64)>, measured: Measured| {
            let seconds = measured.answer.elapsed.as_secs_f64();
            let figure = report.figure(throughput, &case.name(), pairing.server);
            figure.add(self.rate(measured));
            figure.note_cores(measured.client_cpu_seconds / seconds, measured.server_cpu_seconds / seconds);
            if let Some((measure, seconds)) = cpu {
                report.figure(measure, &case.name(), pairing.server).add(seconds / gigabytes);
            }
        };
        let (to_produce, to_consume) = (produced.server_cpu_seconds, consumed.server_cpu_seconds);
        // How a record was written makes no difference to reading it, so those rows are given once.
        let reports_reading = !case.synced && case.brokers == 1;
        if pairing.is_native() {
            add("Produce, MB/s", Some(("Server CPU to produce, s/GB", to_produce)), produced);
            if reports_reading {
                add("Consume, MB/s", Some(("Server CPU to consume, s/GB", to_consume)), consumed);
            }
        }
        if pairing.client == System::Kafka && case.brokers == 1 {
            add(
                "Java client: produce, MB/s",
                Some(("Java client: server CPU, s/GB", to_produce + to_consume)),
                produced,
            );
            if reports_reading {
                add("Java client: consume, MB/s", None, consumed);
            }
        }
    }
}

/// Writes a new topic and reads it back, which must give exactly what was written.
pub(crate) fn run(subject: &mut Subject, topic: &str, case: Case, records: u64) -> Result<Run> {
    let Case { record_bytes, batch_bytes, synced, .. } = case;
    subject.order("create", &format!("{topic} {PARTITIONS} {}", subject.pairing.durability(synced)))?;
    // Nobody's run pays for writing back the pages of the one before.
    rustix::fs::sync();
    let produced =
        subject.order("produce", &format!("{topic} {records} {record_bytes} {batch_bytes} {LINGER_MS}"))?;
    rustix::fs::sync();
    let consumed = subject.order("consume", &format!("{topic} {records}"))?;
    let (found, expected) = (
        (consumed.answer.count, consumed.answer.checksum),
        (records, payloads::checksum(record_bytes, records)),
    );
    if found != expected {
        return Err(format!(
            "{} gave back the count and checksum {found:?}, not {expected:?}",
            subject.pairing
        )
        .into());
    }
    Ok(Run { gigabytes: (records * record_bytes as u64) as f64 / 1e9, produced, consumed })
}
