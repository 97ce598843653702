//! The lag of this coordinator's groups, worked out at each scrape.

use std::sync::atomic::AtomicU64;
use std::time::Duration;

use anabranch_api::v1::DescribeGroupResponse;
use anabranch_service::metrics::Survey;
use futures_util::future::BoxFuture;
use futures_util::{StreamExt, stream};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::Coordinator;
use super::driver::ShardHandle;

/// Half of Prometheus's default timeout. Groups that take longer are left out, as are those whose leaders are down.
const PATIENCE: Duration = Duration::from_secs(5);
const GROUPS_AT_ONCE: usize = 4;

type ByPartition = Family<[(&'static str, String); 3], Gauge<f64, AtomicU64>>;

#[derive(Default)]
struct Lags {
    offsets: ByPartition,
    records: ByPartition,
    seconds: ByPartition,
}

impl Lags {
    fn add(&self, group: DescribeGroupResponse) {
        for row in group.partitions {
            let labels = [
                ("group", group.group.clone()),
                ("topic", row.topic),
                ("partition", row.partition.to_string()),
            ];
            let lags = [
                (&self.offsets, row.lag, 1.0),
                (&self.records, row.lag_records, 1.0),
                (&self.seconds, row.lag_ms, 1000.0),
            ];
            for (gauges, lag, per_unit) in lags {
                if let Some(lag) = lag {
                    gauges.get_or_create(&labels).set(lag as f64 / per_unit);
                }
            }
        }
    }
}

impl Coordinator {
    async fn survey_shard(&self, shard: ShardHandle, lags: &Lags) {
        let groups = shard.call(|shard, _| Ok(shard.list())).await.unwrap_or_default();
        let described = stream::iter(groups).map(|summary| self.describe_with_lag(&shard, summary.group));
        let mut described = described.buffer_unordered(GROUPS_AT_ONCE);
        while let Some(group) = described.next().await {
            group.into_iter().for_each(|group| lags.add(group));
        }
    }
}

impl Survey for Coordinator {
    fn register<'a>(&'a self, registry: &'a mut Registry) -> BoxFuture<'a, ()> {
        Box::pin(async move {
            let lags = Lags::default();
            let shards: Vec<_> = self.views.borrow().shards.values().cloned().collect();
            let all = futures_util::future::join_all(
                shards.into_iter().map(|shard| self.survey_shard(shard, &lags)),
            );
            let _ = tokio::time::timeout(PATIENCE, all).await;
            registry.register(
                "group_lag_offsets",
                "The partition's end less the committed offset",
                lags.offsets,
            );
            registry.register(
                "group_lag_records",
                "Records not yet committed; a lane's may be an estimate",
                lags.records,
            );
            registry.register(
                "group_lag_seconds",
                "The age of the oldest record not yet committed",
                lags.seconds,
            );
        })
    }
}
