//! Counts each key's records in the topic `numbers`, as a member of the group `tally`, until Ctrl-C. Its argument
//! is the broker, if not `localhost:9092`.

use std::collections::HashMap;

use anabranch_consumer::{Client, Consumer, Result, StartFrom};

#[tokio::main]
async fn main() -> Result<()> {
    let client = Client::connect(std::env::args().nth(1).unwrap_or("localhost:9092".into())).await?;
    let builder = Consumer::builder(&client).group("tally").start_from(StartFrom::Earliest);
    let mut consumer = builder.subscribe(["numbers"]).await?;

    let mut counts: HashMap<String, u64> = HashMap::new();
    let mut interrupted = std::pin::pin!(tokio::signal::ctrl_c());
    loop {
        let record = tokio::select! {
            record = consumer.recv() => record?,
            _ = &mut interrupted => None,
        };
        let Some(record) = record else { return consumer.close().await };
        let key = String::from_utf8_lossy(record.key().unwrap_or_default());
        let count = counts.entry(key.to_string()).or_default();
        *count += 1;
        println!("{} offset {}: {key:?} has {count}", record.topic_partition(), record.offset());
    }
}
