//! The cases on transactions, and the load that our SDK makes for them.

use std::time::{Duration, Instant};

use anabranch_client::Client;
use anabranch_consumer::{Consumer, StartFrom};
use anabranch_producer::{Producer, Record};
use tokio::task::JoinSet;

use crate::subject::{Answer, Subject, System};
use crate::{Bench, JVM_WARM_UP_RUNS, Result};

pub(crate) const CASES: &str = "transactions";
/// A transaction writes one record to each.
const PARTITIONS: i32 = 4;
const VALUE: [u8; 100] = [b'.'; 100];
const RUN: Duration = Duration::from_secs(3);
const QUICK_RUN: Duration = Duration::from_millis(200);

impl Bench {
    pub(crate) fn measure_transactions(&mut self) -> Result<()> {
        let (subjects, time) = (self.taking_part(1), if self.options.quick { QUICK_RUN } else { RUN });
        self.subjects.iter_mut().for_each(Subject::stop);
        for subject in &mut self.subjects {
            subject.restart(1)?;
            let is_jvm = subject.pairing.client == System::Kafka && !self.options.quick;
            for round in 0..if is_jvm { JVM_WARM_UP_RUNS } else { 1 } {
                run(subject, &format!("warm-{round}"), 16, false, time)?;
            }
        }
        for (synced, producers, case) in [
            (false, 1, "1 producer, cached"),
            (false, 16, "16 producers, cached"),
            (true, 1, "1 producer, synced"),
            (true, 16, "16 producers, synced"),
        ] {
            for (turn, index) in self.turns(&subjects).into_iter().enumerate() {
                let subject = &mut self.subjects[index];
                let pairing = subject.pairing;
                if pairing.server == System::Kafka {
                    // Ours is synced in every case.
                    subject
                        .order("configure", &format!("__transaction_state {}", pairing.durability(synced)))?;
                }
                let rate =
                    run(subject, &format!("txn-{synced}-{producers}-{turn}"), producers, synced, time)?;
                eprintln!("{CASES}, {case}: {pairing} committed {rate:.0} a second");
                if pairing.is_native() {
                    self.report.figure("Commits/s", case, pairing.server).add(rate);
                }
                if pairing.client == System::Kafka {
                    self.report.figure("Java client: commits/s", case, pairing.server).add(rate);
                }
            }
        }
        self.subjects.iter_mut().for_each(Subject::stop);
        Ok(())
    }
}

/// Gives the commits a second. A `read_committed` consumer must then find all of their records.
fn run(subject: &mut Subject, topic: &str, producers: usize, synced: bool, time: Duration) -> Result<f64> {
    subject.order("create", &format!("{topic} {PARTITIONS} {}", subject.pairing.durability(synced)))?;
    rustix::fs::sync();
    let Answer { elapsed, count, checksum: found } =
        subject.order("transact", &format!("{topic} {producers} {}", time.as_millis()))?.answer;
    if found != count * PARTITIONS as u64 {
        return Err(format!("{} gave back {found} records for {count} commits", subject.pairing).into());
    }
    Ok(count as f64 / elapsed.as_secs_f64())
}

/// Each producer has its own connections, and commits one transaction after another.
pub(crate) async fn transact(address: &str, topic: &str, producers: usize, time: Duration) -> Result<Answer> {
    let mut ready = Vec::new();
    for number in 0..producers {
        let builder = Producer::builder(&Client::connect(address).await?).linger(Duration::from_millis(5));
        ready.push(builder.transactional(&format!("{topic}-{number}")).await?);
    }
    let (start, mut running) = (Instant::now(), JoinSet::<Result<u64>>::new());
    for mut producer in ready {
        let topic = topic.to_owned();
        running.spawn(async move {
            let mut commits = 0;
            while start.elapsed() < time {
                let transaction = producer.begin().await?;
                for partition in 0..PARTITIONS {
                    transaction.send(Record::new(&topic).partition(partition).value(&VALUE)).await?;
                }
                transaction.commit().await?;
                commits += 1;
            }
            Ok(commits)
        });
    }
    let count = running.join_all().await.into_iter().sum::<Result<u64>>()?;
    let elapsed = start.elapsed();

    let builder =
        Consumer::builder(&Client::connect(address).await?).group(topic).start_from(StartFrom::Earliest);
    let (mut consumer, mut found) = (builder.subscribe([topic]).await?, 0);
    while found < count * PARTITIONS as u64 {
        found +=
            tokio::time::timeout(anabranch_testkit::DEADLINE, consumer.recv_batch(1000)).await??.len() as u64;
    }
    consumer.close().await?;
    Ok(Answer { elapsed, count, checksum: found })
}
