//! A cluster of real processes under load, through faults that a seed chooses. `docs/internals/testing.md` describes it.

#[cfg(feature = "faults")]
mod auto_moves;
#[cfg(feature = "faults")]
mod bucket;
mod damage;
pub(crate) mod disks;
#[cfg(feature = "faults")]
mod kafka_load;
mod ledger;
mod load;
mod mirrors;
mod nemesis;
mod queue;
mod rig;
#[cfg(feature = "faults")]
mod saturation;
mod silence;
mod transactions;
#[cfg(feature = "faults")]
mod upgrade;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anabranch_testkit::history::Event;
use fastrand::Rng;

use self::nemesis::{Fault, Nemesis};
use self::rig::{Rig, Setup};

/// A number from the environment.
fn setting(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok().filter(|text| !text.is_empty())?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} must be a whole number, not {text:?}")))
}

/// Says how to repeat a run that fails. The faults will be the same, though not their timing.
struct Seed(u64);

impl Drop for Seed {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("this run had SEED={}", self.0);
        }
    }
}

/// Injects faults for as long as `goes_on` says, given how many there have been, and then checks the history.
async fn run(mut rig: Rig, kinds: &[Fault], goes_on: impl Fn(u64) -> bool) {
    let seed = Seed(setting("SEED").unwrap_or_else(|| fastrand::u32(..).into()));
    println!("SEED={}", seed.0);
    let mut random = Rng::with_seed(seed.0);
    let mut deck = Vec::new();
    let mut tally = BTreeMap::<Fault, (u32, Duration)>::new();
    rig.other_site = Some(mirrors::OtherSite::start(&mut rig).await);
    rig.queue = Some(queue::start(&mut rig).await);
    rig.expect_recovery().await;
    for _ in (0..).take_while(|done| goes_on(*done)) {
        // Every kind comes once before any comes again.
        if deck.is_empty() {
            deck = kinds.to_vec();
            random.shuffle(&mut deck);
        }
        let fault = deck.pop().unwrap();
        let pause = Nemesis::new(&mut rig, random.fork()).inflict(fault).await;
        let (count, longest) = tally.entry(fault).or_default();
        *count += 1;
        *longest = pause.max(*longest);
    }
    assert!(rig.book.switches() > 0, "no group changed its width");
    let history = rig.finish().await;
    for (fault, (count, longest)) in tally {
        println!("{count:4} {fault:?}: clients carried on within {longest:.1?}");
    }
    let records = history.count(|event| matches!(event, Event::Acknowledged { .. }));
    let commits = history.count(|event| matches!(event, Event::Committed { .. }));
    println!("checked {records} records and {commits} commits");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[cfg_attr(feature = "faults", ignore = "the long run does all that it does")]
async fn a_short_run_of_faults_loses_nothing_and_clients_carry_on() {
    let until = Instant::now() + Duration::from_secs(25);
    let kinds: Vec<_> = Fault::ALL.into_iter().filter(|fault| !Fault::NEED_SET_UP.contains(fault)).collect();
    run(Rig::start(Setup::default()).await, &kinds, |done| done < 3 || Instant::now() < until).await;
}

#[cfg(feature = "faults")]
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_long_run_of_faults_with_a_kafka_client_too_loses_nothing_and_clients_carry_on() {
    use anabranch_testkit::Node;

    let until = Instant::now() + Duration::from_secs(230);
    let faults = setting("FAULTS");
    let small_disks = vec![Node::Broker(1), Node::Broker(2), Node::Metadata(1)];
    let mut rig =
        Rig::start(Setup { small_disks, thin_disks: vec![Node::Broker(3)], ..Setup::default() }).await;
    kafka_load::start(&mut rig).await;
    let only = std::env::var("KIND").unwrap_or_default();
    let kinds: Vec<_> =
        Fault::ALL.into_iter().filter(|kind| only.is_empty() || only == format!("{kind:?}")).collect();
    assert!(!kinds.is_empty(), "KIND must be one of {:?}", Fault::ALL);
    run(rig, &kinds, |done| faults.map_or(Instant::now() < until, |faults| done < faults)).await;
}
