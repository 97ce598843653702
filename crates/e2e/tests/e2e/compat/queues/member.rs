//! A share group's member in a driver. It polls and acknowledges only when the test tells it to.

use anabranch_testkit::eventually;

use crate::compat::driver::Handle;
use crate::compat::record::Record;

#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    Accept,
    Release,
    Reject,
    Renew,
}

#[derive(Clone, Debug)]
pub(super) struct Delivery {
    pub(super) offset: i64,
    pub(super) count: u16,
    pub(super) record: Record,
}

impl Delivery {
    fn decode(text: &str) -> Self {
        let fields: Vec<_> = text.splitn(3, ',').collect();
        Self {
            offset: fields[0].parse().unwrap(),
            count: fields[1].parse().unwrap(),
            record: Record::decode(fields[2]),
        }
    }

    pub(super) fn number(&self) -> i32 {
        self.record.number()
    }
}

pub(super) struct Member(Handle);

impl Member {
    pub(super) fn new(handle: Handle) -> Self {
        Self(handle)
    }

    /// It must hold no records.
    pub(super) async fn poll(&self) -> Vec<Delivery> {
        self.0.call("poll", &[]).await.iter().map(|text| Delivery::decode(text)).collect()
    }

    /// Polls until it has some records, and holds them.
    pub(super) async fn take(&self) -> Vec<Delivery> {
        eventually("a delivery", async || self.poll().await, |found| !found.is_empty()).await
    }

    /// Returns once the broker has answered.
    pub(super) async fn try_acknowledge(
        &self,
        deliveries: &[Delivery],
        decide: impl Fn(&Delivery) -> Kind,
    ) -> Result<(), String> {
        if deliveries.is_empty() {
            return Ok(());
        }
        let encode = |each: &Delivery| {
            format!("{}:{}={:?}", each.record.partition.unwrap(), each.offset, decide(each)).to_lowercase()
        };
        let encoded: Vec<_> = deliveries.iter().map(encode).collect();
        let arguments: Vec<_> = encoded.iter().map(String::as_str).collect();
        self.0.try_call("acknowledge", &arguments).await.map(drop)
    }

    pub(super) async fn acknowledge(&self, deliveries: &[Delivery], kind: Kind) {
        self.try_acknowledge(deliveries, |_| kind).await.unwrap();
    }

    pub(super) async fn close(&self) {
        self.0.close().await;
    }
}
