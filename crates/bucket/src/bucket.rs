//! One prefix of a bucket. Objects are named without it, so that a restore can copy them to another.

use std::ops::Range;
use std::sync::Arc;

use anabranch_api::internal::Location;
use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::BucketUrl;
use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};

use crate::{Objects, damaged, names};

/// Clones are cheap.
#[derive(Clone, Debug)]
pub struct Bucket {
    url: BucketUrl,
    objects: Arc<dyn Objects>,
    /// Where a restored cluster reads what it has yet to copy. Nothing is ever written or deleted there.
    origin: Option<Arc<Bucket>>,
}

impl Bucket {
    pub fn new(url: BucketUrl, objects: Arc<dyn Objects>) -> Self {
        Self { url, objects, origin: None }
    }

    #[must_use]
    pub fn restored_from(self, origin: Self) -> Self {
        Self { origin: Some(Arc::new(origin)), ..self }
    }

    pub fn url(&self) -> &BucketUrl {
        &self.url
    }

    fn cannot(&self, action: &'static str) -> impl Fn(Error) -> Error + use<'_> {
        move |error| error.context(format_args!("cannot {action} {}", self.url))
    }

    pub async fn put(&self, name: &str, content: Vec<Bytes>) -> Result<()> {
        self.objects.put(self.url.path_of(name), content).await.map_err(self.cannot("write to"))
    }

    async fn get_own(&self, name: &str, range: Option<Range<u64>>) -> Result<Option<Bytes>> {
        self.objects.get(self.url.path_of(name), range).await.map_err(self.cannot("read"))
    }

    async fn get_range(&self, name: &str, range: Option<Range<u64>>) -> Result<Bytes> {
        let own = self.get_own(name, range.clone()).await;
        match (own, &self.origin) {
            (Ok(Some(content)), _) => Ok(content),
            (own, None) => own?.ok_or_else(|| self.missing(name)),
            // A restore serves even while its new prefix does not work.
            (own, Some(origin)) => match origin.get_own(name, range).await? {
                Some(content) => Ok(content),
                None => own.and_then(|_| Err(origin.swept(name))),
            },
        }
    }

    pub(crate) fn missing(&self, name: &str) -> Error {
        Error::new(ErrorCode::StorageFailed, format!("the object {}/{name} is missing", self.url))
    }

    /// As [`missing`](Self::missing), for the prefix that a cluster is restored from.
    fn swept(&self, name: &str) -> Error {
        let advice =
            "if the old cluster still runs, it may have removed this restore point, so restore again";
        Error::new(ErrorCode::StorageFailed, format!("{}; {advice}", self.missing(name).message()))
    }

    pub async fn get(&self, name: &str) -> Result<Bytes> {
        self.get_range(name, None).await
    }

    /// Part of an object, checked. If that is missing or damaged, the error is not retriable.
    pub async fn read(&self, location: &Location) -> Result<Bytes> {
        let Location { object, position, length, crc32c } = location;
        // Stores refuse an empty range. A block is empty if all its offsets are gaps.
        if *length == 0 {
            return Ok(Bytes::new());
        }
        let part = self.get_range(object, Some(*position..position.saturating_add((*length).into()))).await?;
        if part.len() != *length as usize || crc_fast::crc32_iscsi(&part) != *crc32c {
            let fault = format_args!("the {length} bytes at {position} fail their checksum");
            return Err(damaged(&format!("{}/{object}", self.url), fault));
        }
        Ok(part)
    }

    /// The names of all the objects below a directory, in any order.
    pub fn list(&self, dir: &str) -> BoxStream<'_, Result<String>> {
        let prefix_bytes = self.url.path_of("").len();
        let paths = self.objects.list(self.url.path_of(dir)).map_err(self.cannot("list"));
        paths.map_ok(move |path| path.get(prefix_bytes..).unwrap_or_default().to_owned()).boxed()
    }

    pub async fn delete(&self, names: &[String]) -> Result<()> {
        if names.is_empty() {
            return Ok(());
        }
        let paths = names.iter().map(|name| self.url.path_of(name)).collect();
        self.objects.delete(paths).await.map_err(self.cannot("delete from"))
    }

    /// Copies an object from the prefix that this one is restored from. Within one bucket, the store does that itself.
    pub async fn adopt(&self, name: &str) -> Result<()> {
        let origin = self.origin.as_ref().ok_or_else(|| self.missing(name))?;
        if origin.url.root() != self.url.root() {
            return self.put(name, vec![origin.get(name).await?]).await;
        }
        let copied = self.objects.copy(origin.url.path_of(name), self.url.path_of(name)).await;
        if copied.map_err(self.cannot("copy to"))? { Ok(()) } else { Err(origin.swept(name)) }
    }

    /// Fails if any cluster has claimed the prefix, other than with `own_id`.
    pub async fn check_unowned(&self, own_id: Option<&str>) -> Result<()> {
        let own = own_id.map(names::owner);
        let owners: Vec<_> = self.list(names::OWNERS).try_collect().await?;
        if owners.iter().all(|owner| Some(owner) == own.as_ref()) {
            return Ok(());
        }
        let message = format!(
            "{} holds another cluster's backup, or an earlier one of this cluster; choose an empty prefix",
            self.url
        );
        Err(Error::new(ErrorCode::InvalidConfig, message))
    }

    /// Makes `id` the only owner. Of two that try at once, at least one sees the other, so no conditional write is needed.
    pub async fn claim(&self, id: &str, cluster_id: &str) -> Result<()> {
        let own = names::owner(id);
        let claimed = async {
            self.check_unowned(Some(id)).await?;
            self.put(&own, vec![format!("cluster.id={cluster_id}\n").into()]).await?;
            self.check_unowned(Some(id)).await
        };
        let claimed = claimed.await;
        if claimed.as_ref().is_err_and(|error| !error.is_retriable()) {
            self.delete(&[own]).await?;
        }
        claimed
    }

    /// Fails unless this is the place that was claimed, as when a shared directory is not mounted here.
    pub async fn check_claim(&self, id: &str) -> Result<()> {
        if self.get_own(&names::owner(id), None).await?.is_some() {
            return Ok(());
        }
        let message = format!(
            "{} lacks {}, so it is not the place that the cluster claimed; every broker must reach the same one",
            self.url,
            names::owner(id)
        );
        Err(Error::new(ErrorCode::Unavailable, message))
    }
}
