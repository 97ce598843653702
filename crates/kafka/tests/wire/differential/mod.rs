//! Sends the same seeded sequences of requests to Apache Kafka and to Anabranch, and compares the answers field by field.
//!
//! `step` is what can be asked, `generate` chooses the steps, and a `Side` puts them to one server. `allowed` lists every
//! difference that is meant. `SEEDS` sets how many seeds run, and `SEED` the first.

mod allowed;
mod batches;
mod generate;
mod groups;
mod records;
mod share;
mod side;
mod step;
mod topics;
mod transactions;

use std::collections::{BTreeMap, BTreeSet};

use anabranch_testkit::wire::requests::now_ms;
use futures_util::{StreamExt, stream};

use self::allowed::Allowed;
use self::side::{Names, Side};
use self::step::Step;
use crate::cluster::Target;

const SEEDS_AT_ONCE: usize = 6;

/// One field in which the answers to a step differ.
#[derive(Debug)]
struct Mismatch<'a> {
    step: &'a Step,
    /// Each with Kafka's error code.
    earlier: &'a [(&'a Step, String)],
    field: &'a str,
    kafka: &'a str,
    ours: &'a str,
}

#[derive(Debug, Default)]
struct Outcome {
    compared_steps: usize,
    /// The names of the allowed differences that occurred.
    allowed: BTreeSet<&'static str>,
    /// The kind of the first difference that is not allowed, and its story.
    unlisted: Option<(String, String)>,
}

struct Servers {
    kafka: Target,
    ours: Target,
}

impl Servers {
    async fn start() -> Self {
        let (kafka, ours) = tokio::join!(Target::kafka(1), Target::anabranch(1));
        Self { kafka, ours }
    }

    /// Stops at a difference that is not allowed, and at one after which the servers' states differ.
    async fn compare(&self, steps: &[Step]) -> Outcome {
        let names = Names { prefix: self.ours.name("diff"), started_ms: now_ms() };
        let mut kafka = Side::new(&self.kafka, &names).await;
        let mut ours = Side::new(&self.ours, &names).await;
        let mut outcome = Outcome::default();
        let mut earlier = Vec::new();
        for step in steps {
            let (kafkas_answer, our_answer) = tokio::join!(kafka.run(step), ours.run(step));
            outcome.compared_steps += 1;
            // The other fields say nothing if only one server has refused.
            let mut fields: BTreeSet<_> = kafkas_answer.keys().chain(our_answer.keys()).collect();
            if kafkas_answer.get("error") != our_answer.get("error") {
                fields.retain(|field| *field == "error");
            }
            let mut has_diverged = false;
            for field in fields {
                let [kafka, ours] = [&kafkas_answer, &our_answer]
                    .map(|answer| answer.get(field).map_or("absent", String::as_str));
                if kafka == ours {
                    continue;
                }
                let mismatch = Mismatch { step, earlier: &earlier, field, kafka, ours };
                match allowed::all().find(|allowed| (allowed.explains)(&mismatch)) {
                    Some(allowed) => {
                        outcome.allowed.insert(allowed.name);
                        has_diverged |= allowed.diverges;
                    }
                    None => _ = outcome.unlisted.get_or_insert_with(|| mismatch.report()),
                }
            }
            if has_diverged || outcome.unlisted.is_some() {
                break;
            }
            earlier.push((step, kafkas_answer.get("error").cloned().unwrap_or_default()));
        }
        tokio::join!(kafka.clean_up(), ours.clean_up());
        outcome
    }
}

impl Mismatch<'_> {
    fn report(&self) -> (String, String) {
        let Self { step, earlier, field, kafka, ours } = self;
        let step = format!("{step:?}");
        let request = step.split(|c: char| !c.is_alphanumeric()).next().unwrap_or_default();
        let values = if *field == "error" { format!(" {kafka} against {ours}") } else { String::new() };
        let changes = earlier.iter().filter(|(step, _)| !step.only_reads());
        let earlier: String = changes.map(|(step, error)| format!("\n    {error:>3} {step:?}")).collect();
        (
            format!("{request}: {field}{values}"),
            format!("{earlier}\n  > {step:.600}\n  Kafka: {kafka:.1500}\n  ours:  {ours:.1500}"),
        )
    }
}

fn variable(name: &str, default: u64) -> u64 {
    std::env::var(name).ok().filter(|value| !value.is_empty()).map_or(default, |value| value.parse().unwrap())
}

#[tokio::test]
#[ignore = "needs Apache Kafka, which `make test-compat` installs"]
async fn generated_requests_get_kafkas_answers() {
    let servers = &Servers::start().await;
    let first = variable("SEED", 0);
    let seeds = first..first + variable("SEEDS", 1000);
    let compare = |seed| async move { (seed, servers.compare(&generate::steps(seed)).await) };
    let outcomes: Vec<_> = stream::iter(seeds).map(compare).buffered(SEEDS_AT_ONCE).collect().await;

    let steps: usize = outcomes.iter().map(|(_, outcome)| outcome.compared_steps).sum();
    println!("compared {steps} steps of {} seeds", outcomes.len());
    let mut by_kind = BTreeMap::<_, Vec<_>>::new();
    for (seed, outcome) in outcomes {
        if let Some((kind, story)) = outcome.unlisted {
            by_kind.entry(kind).or_default().push((story.len(), seed, story));
        }
    }
    for (kind, found) in &by_kind {
        let (_, seed, story) = found.iter().min().unwrap();
        println!("\n{kind}, in {} seeds. SEED={seed} SEEDS=1 is the shortest:{story}", found.len());
    }
    assert!(by_kind.is_empty(), "differences that are not listed: {:#?}", by_kind.keys());
}

#[tokio::test]
#[ignore = "needs Apache Kafka, which `make test-compat` installs"]
async fn every_allowed_difference_still_occurs() {
    let servers = &Servers::start().await;
    let mut failures = Vec::new();
    for Allowed { name, reason, example, .. } in allowed::all() {
        let outcome = servers.compare(&example()).await;
        if let Some((kind, story)) = outcome.unlisted {
            failures.push(format!("the example of {name:?} shows another difference, {kind}:{story}"));
        } else if !outcome.allowed.contains(name) {
            failures.push(format!(
                "{name:?} no longer occurs, so take it off the list. Its reason was: {reason}"
            ));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}
