//! The load from franz-go: an idempotent producer, a group of two, and a consumer of each partition. It checks the
//! CRC of every batch that it fetches.

use std::collections::BTreeMap;
use std::sync::Arc;

use anabranch_testkit::history::{Event, Partition, Reader, RecordId};
use tokio::time::sleep;

use super::ledger::{Duty, Ledger, PARTITIONS, decode, encode, partitions};
use super::load::{POLL_INTERVAL, WRITE_INTERVAL};
use super::rig::Rig;
use crate::compat::driver::{Driver, EARLIEST, Handle};
use crate::compat::libraries::Client;
use crate::compat::record::Record;

const TOPIC: &str = "kafka";
/// How franz-go tells an application that it has lost its group for now, as when no broker is up.
const REJOINING: &str = "unable to join group session";
/// For each partition.
const RECORDS_PER_ROUND: u64 = 4;
const GROUP: &str = "kafka-members";
/// Otherwise franz-go takes a broker that dies before its first answer for one that wants SASL, and gives up.
const RETRY_EOF: &str = "always.retry.eof=true";
/// Kafka's default. franz-go queues a commit at each interval, however long the last one takes, and sends them all
/// before it joins again, so a short interval keeps a member out of its group long after an outage.
const COMMIT_INTERVAL: &str = "auto.commit.interval.ms=5000";

/// Kafka's clients find a silent broker out by their own long timeouts, so the rig lets them wait for the healing.
pub(super) async fn start(rig: &mut Rig) {
    rig.create_topic(TOPIC, false).await;
    let client = Client::franz_go_cooperative();
    let bootstrap = rig.cluster.site_bootstrap(Rig::KAFKA_SITE);
    let driver = Driver::start(client, bootstrap, client.library.command());
    driver.keep_log_as(&rig.cluster.dir().join("franz-go.log"));
    let duty = |name| Duty { name, site: Some(Rig::KAFKA_SITE) };
    let writes = duty("franz-go's writer");
    let reads = duty("franz-go's lone reader");
    let group = duty(GROUP);
    let producer = driver.producer(&[RETRY_EOF]).await;
    for member in 1..=2 {
        let consumer = driver
            .subscribe(
                TOPIC,
                GROUP,
                &[&[EARLIEST, RETRY_EOF, COMMIT_INTERVAL], client.short_session()].concat(),
            )
            .await;
        rig.spawn(group, &[TOPIC], read(rig.ledger.clone(), consumer, group, Some(member)));
    }
    for partition in 0..PARTITIONS {
        let consumer = driver.assign(TOPIC, partition, &[RETRY_EOF]).await;
        rig.spawn(reads, &[TOPIC], read(rig.ledger.clone(), consumer, reads, None));
    }
    rig.spawn(writes, &[TOPIC], write(rig.ledger.clone(), producer, writes));
}

async fn write(ledger: Arc<Ledger>, producer: Handle, duty: Duty) {
    ledger.begin_writes(duty);
    for round in (0..).take_while(|_| !ledger.writes_have_ended()) {
        let sequences = round * RECORDS_PER_ROUND..(round + 1) * RECORDS_PER_ROUND;
        let ids = sequences.clone().map(|sequence| RecordId { writer: 0, sequence });
        let sent: Vec<_> =
            ids.flat_map(|id| partitions(TOPIC).map(move |partition| (partition, id))).collect();
        let record = |&(partition, id): &(Partition, RecordId)| {
            ledger.add(partition, Event::Sent(id));
            Record { partition: Some(partition.index), ..Record::new(None, Some(encode(id).as_bytes())) }
        };
        producer.send(TOPIC, &sent.iter().map(record).collect::<Vec<_>>()).await;
        for (partition, id) in sent {
            ledger.add(partition, Event::Acknowledged { id, offset: None });
            ledger.advance(duty, partition, sequences.end as i64);
        }
        sleep(WRITE_INTERVAL * 3).await;
    }
    ledger.retire(duty);
}

/// The driver does not say between which records an assignment came, so any break begins a `member`'s next turn.
async fn read(ledger: Arc<Ledger>, consumer: Handle, duty: Duty, member: Option<u32>) {
    let mut positions = BTreeMap::<Partition, (i64, u32)>::new();
    loop {
        let (records, error) = consumer.take_news();
        assert_eq!(error.filter(|error| !error.starts_with(REJOINING)), None, "{} failed", duty.name);
        for (offset, record) in records {
            let partition = Partition { topic: TOPIC, index: record.partition.unwrap() };
            let (next, turn) = positions.entry(partition).or_default();
            *turn += u32::from(member.is_some() && offset != *next);
            *next = offset + 1;
            let reader = Reader { group: duty.name, member: member.unwrap_or(0), turn: *turn };
            ledger.add(partition, Event::Read { reader, offset, id: decode(record.value.as_deref()) });
            ledger.advance(duty, partition, offset + 1);
        }
        sleep(POLL_INTERVAL).await;
    }
}
