//! The rows of the benchmark. Each can run alone, and gives a table.

mod bucket;
mod cluster;
mod defaults;
mod growth;
mod isolation;
mod lanes;
mod latency;
mod mirror;
mod partitions;
mod producers;
mod queues;
mod rebalance;
mod scaling;
mod schemas;
mod soak;
mod starting;
mod throughput;
mod transactions;

use crate::Result;
use crate::bench::Bench;

/// What a topic has unless its row says otherwise.
const PARTITIONS: u64 = 12;
/// It runs only when it is named.
const SOAK: &str = "soak";

#[derive(Debug)]
pub(crate) struct Row {
    pub(crate) name: &'static str,
    pub(crate) about: &'static str,
    pub(crate) run: fn(&mut Bench) -> Result<()>,
    /// Whether `--case` picks among its cases.
    pub(crate) has_cases: bool,
}

const fn row(name: &'static str, run: fn(&mut Bench) -> Result<()>, about: &'static str) -> Row {
    Row { name, about, run, has_cases: false }
}

const fn with_cases(row: Row) -> Row {
    Row { has_cases: true, ..row }
}

/// Those that need the same servers are together, since a quick run passes them on.
#[rustfmt::skip]
pub(crate) static ALL: &[Row] = &[
    row("start", starting::empty, "time to the first acknowledgement, and idle memory"),
    row("defaults-tools", defaults::tools_on_one_broker, "Kafka's perf tools, with defaults on both"),
    row("defaults-json", defaults::json, "keyed, compressed JSON from Java and librdkafka, with defaults on both"),
    row("defaults-latency", defaults::latency, "Java's end-to-end p99, with defaults on both"),
    with_cases(row("throughput", throughput::one_broker, "one broker: throughput, CPU, memory under load, and the share of the limit")),
    row("latency", latency::at_half_peak, "end-to-end p99 at half of Kafka's peak rate"),
    row("history", latency::beside_history, "p99 at the tail while another group reads evicted history"),
    row("isolation", isolation::run, "a synced topic's p99 beside other writes, and beside compaction"),
    row("producers", producers::run, "200 producers that send single records"),
    row("rebalance", rebalance::run, "a member joins a busy group of 50"),
    row("transactions", transactions::run, "commits a second"),
    row("queues", queues::run, "a share group's records a second, and what order by key costs"),
    row("schemas", schemas::run, "what schema.validation costs"),
    row("lanes-auto", scaling::gain, "48 members against 3, on 3 partitions"),
    row("lanes-switch", scaling::switch, "a busy group's pause as it widens"),
    row("lanes-handler", lanes::slow_handler, "a 10 ms handler on 3 partitions"),
    row("lanes-tail", lanes::tailing, "the broker's CPU for groups that tail lanes"),
    row("lanes-history", lanes::cold_history, "groups that read evicted history on lanes"),
    row("mirror", mirror::run, "a first copy from Kafka against MirrorMaker 2's, and a mirror's steady lag"),
    row("bucket", bucket::run, "with MinIO: reading history, p99 while uploading, a new replica, and memory"),
    row("partitions", partitions::beside_kafka, "creating 10,000 partitions, and restarting with them after kill -9"),
    row("tls", throughput::tls, "one broker's throughput and CPU over TLS"),
    row("defaults-replicas", defaults::tools_on_three_brokers, "three brokers: Kafka's perf tools, with defaults on both"),
    with_cases(row("replicas", throughput::three_brokers, "three brokers: throughput, CPU, and memory under load")),
    row("failover", starting::failover, "three brokers: idle memory, and the pause after a leader is killed or hangs"),
    row("growth-partitions", growth::partitions, "10,000 partitions against 1,000, and an idle broker's CPU"),
    row("growth-members", growth::members, "a group of 1,000 members against one of 100"),
    row("growth-log", growth::log, "10 GB of log against 1 GB"),
    row("growth-synced", growth::synced, "synced throughput over 1,000 partitions against 12"),
    row("cluster", cluster::run, "the controller in the simulator, with 100 brokers and 200,000 partitions"),
    row(SOAK, soak::run, "memory, file handles and disk under retention and compaction; it runs only when named"),
];

/// The rows whose names start with any of `names`, in their own order.
pub(crate) fn choose(names: &[String]) -> Result<Vec<&'static Row>> {
    if let Some(name) = names.iter().find(|name| !ALL.iter().any(|row| row.name.starts_with(*name))) {
        return Err(format!("there is no row {name:?}; --list shows them").into());
    }
    let is_chosen = |row: &&Row| {
        if names.is_empty() { row.name != SOAK } else { names.iter().any(|name| row.name.starts_with(name)) }
    };
    Ok(ALL.iter().filter(is_chosen).collect())
}

fn durability(synced: bool) -> &'static str {
    if synced { "synced" } else { "cached" }
}

/// Fails unless a system gave what it must have.
fn check<T: PartialEq + std::fmt::Debug>(what: impl std::fmt::Display, found: T, expected: T) -> Result<()> {
    if found == expected { Ok(()) } else { Err(format!("{what}: {found:?}, and not {expected:?}").into()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(names: &[&str]) -> Result<Vec<&'static str>> {
        let names: Vec<_> = names.iter().map(ToString::to_string).collect();
        Ok(choose(&names)?.iter().map(|row| row.name).collect())
    }

    #[test]
    fn rows_are_chosen_by_the_starts_of_their_names_and_the_soak_only_so() {
        assert_eq!(chosen(&["soak", "lanes-h"]).unwrap(), ["lanes-handler", "lanes-history", "soak"]);
        assert!(!chosen(&[]).unwrap().contains(&SOAK) && chosen(&[]).unwrap().len() == ALL.len() - 1);
        assert!(chosen(&["start", "speed"]).unwrap_err().to_string().contains("no row \"speed\""));
    }

    #[test]
    fn the_manual_has_a_place_for_every_row() {
        let page =
            std::fs::read_to_string(anabranch_testkit::in_repository("docs/reference/benchmark.md")).unwrap();
        for row in ALL {
            assert!(page.contains(&format!("<!-- {} -->\n", row.name)), "{}", row.name);
        }
    }
}
