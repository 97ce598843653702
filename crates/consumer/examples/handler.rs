//! Handles the topic `numbers` 500 records at a time, as a member of the group `handler`, until Ctrl-C. A record
//! that is not a number goes to `numbers.dead`. Its argument is the broker, if not `localhost:9092`.

use std::time::Duration;

use anabranch_consumer::{Client, Consumer, HandlerError, Record, Result, StartFrom};

async fn handle(record: Record) -> Result<(), HandlerError> {
    let text = String::from_utf8_lossy(record.value().unwrap_or_default());
    let number: u64 = text.parse().map_err(HandlerError::permanent)?;
    // Stands for a call to a database or another service.
    tokio::time::sleep(Duration::from_millis(10)).await;
    println!("{} offset {}: {number}", record.topic_partition(), record.offset());
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let servers = std::env::args().nth(1).unwrap_or("localhost:9092".into());
    let builder = Consumer::builder(&Client::connect(servers).await?).start_from(StartFrom::Earliest);
    let consumer = builder.group("handler").subscribe(["numbers"]).await?;
    consumer
        .run(handle)
        .concurrency(500)
        .dead_letter_topic("numbers.dead")
        .until(tokio::signal::ctrl_c())
        .await
}
