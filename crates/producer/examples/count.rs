//! Writes 100 numbers under ten keys to the topic `numbers`. Its argument is the broker, if not `localhost:9092`.

use anabranch_producer::{Client, Producer, Record, Result};

#[tokio::main]
async fn main() -> Result<()> {
    let client = Client::connect(std::env::args().nth(1).unwrap_or("localhost:9092".into())).await?;
    let producer = Producer::builder(&client).build()?;

    let mut deliveries = Vec::new();
    for number in 0..100 {
        let key = format!("key-{}", number % 10);
        let value = number.to_string();
        deliveries.push(producer.send(Record::new("numbers").key(&key).value(&value)).await?);
    }
    for delivery in deliveries {
        println!("{:?}", delivery.await?);
    }
    producer.close().await
}
