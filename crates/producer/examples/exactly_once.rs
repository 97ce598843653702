//! Copies one topic to another in upper case, each record exactly once, however often it is killed.
//!
//!     cargo run -p anabranch-producer --example exactly_once -- localhost:9092 words shouts shouter-1
//!
//! Run more of it, each with its own name, and they share the partitions.

use std::error::Error;
use std::time::Duration;

use anabranch_consumer::{Consumer, StartFrom};
use anabranch_producer::{
    Client, Outcome, Producer, Record, Remedy, TransactionError, TransactionalProducer,
};

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let Ok([servers, from, to, name]) = <[String; 4]>::try_from(std::env::args().skip(1).collect::<Vec<_>>())
    else {
        return Err("usage: exactly_once HOST:PORT FROM TO NAME".into());
    };
    let client = Client::connect(servers).await?;
    // This aborts whatever the last process with this name left open.
    let mut producer =
        Producer::builder(&client).transaction_timeout(Duration::from_secs(10)).transactional(&name).await?;
    let group = Consumer::builder(&client).group(format!("{from}-to-{to}")).instance_id(&name);
    let mut consumer = group.auto_commit(false).start_from(StartFrom::Earliest).subscribe([&from]).await?;

    loop {
        let records = consumer.recv_batch(100).await?;
        if records.is_empty() {
            return Ok(());
        }
        let mut outcome =
            copy(&mut producer, &mut consumer, &records, &to).await.map(|()| Outcome::Committed);
        while outcome.as_ref().is_err_and(|error| error.remedy() == Remedy::Resolve) {
            outcome = producer.resolve().await;
        }
        match outcome {
            Ok(Outcome::Committed) => continue,
            Err(error) if error.remedy() == Remedy::Stop => return Err(error.into()),
            Err(error) => eprintln!("{error}"),
            Ok(Outcome::Aborted) => eprintln!("the transaction was aborted"),
        }
        // Neither the copies nor the offsets count, so the same records must come again.
        while let Err(error) = consumer.rewind().await {
            if !error.is_retriable() {
                return Err(error.into());
            }
        }
    }
}

/// Any early return drops the transaction, which aborts it.
async fn copy(
    producer: &mut TransactionalProducer,
    consumer: &mut Consumer,
    records: &[anabranch_consumer::Record],
    to: &str,
) -> Result<(), TransactionError> {
    let mut transaction = producer.begin().await?;
    for record in records {
        let value = record.value().unwrap_or_default().to_ascii_uppercase();
        transaction.send(record.key().into_iter().fold(Record::new(to).value(&value), Record::key)).await?;
    }
    transaction.add_offsets(consumer.offsets()?).await?;
    transaction.commit().await
}
