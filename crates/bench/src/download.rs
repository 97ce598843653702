//! A bare download from a bucket: the most that reading history could reach on this machine.

use std::time::Instant;

use anabranch_bucket::{Stores, names};
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::Result;

const OBJECTS_AT_ONCE: usize = 4;

/// Gets every object of the topics, checks none, and prints the MB/s.
pub(crate) fn run(url: &str) -> Result<()> {
    tokio::runtime::Runtime::new()?.block_on(async {
        let bucket = Stores::default().open(&url.parse()?)?;
        let objects: Vec<_> = bucket.list(names::TOPICS).try_collect().await?;
        let started = Instant::now();
        let get = |name: String| {
            let bucket = bucket.clone();
            tokio::spawn(async move { bucket.get(&name).await.map(|content| content.len()) })
        };
        let mut sizes = stream::iter(objects).map(get).buffer_unordered(OBJECTS_AT_ONCE);
        let mut bytes = 0;
        while let Some(size) = sizes.next().await {
            bytes += size??;
        }
        println!("{}", bytes as f64 / 1e6 / started.elapsed().as_secs_f64());
        Ok(())
    })
}
