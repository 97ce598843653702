//! The calls that a bucket must take, and the real ones that take them.

use std::collections::BTreeMap;
use std::fmt::{Debug, Write};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anabranch_api::{Error, ErrorCode, Result};
use anabranch_cluster::BucketUrl;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{ClientConfigKey, GetOptions, ObjectStore, ObjectStoreExt, RetryConfig};
use parking_lot::Mutex;

use crate::Bucket;

/// For a whole request. The largest objects then need about 300 KB/s.
const REQUEST_TIMEOUT: &str = "120s";

/// A whole bucket. A call that fails may have taken effect, or may yet.
pub trait Objects: Debug + Send + Sync {
    fn put(&self, path: String, content: Vec<Bytes>) -> BoxFuture<'_, Result<()>>;

    /// Absent if there is no such object. It may be short, if the object is.
    fn get(&self, path: String, range: Option<Range<u64>>) -> BoxFuture<'_, Result<Option<Bytes>>>;

    /// The paths of all the objects below a directory, in any order.
    fn list(&self, dir: String) -> BoxStream<'_, Result<String>>;

    /// One that is not there counts as deleted.
    fn delete(&self, paths: Vec<String>) -> BoxFuture<'_, Result<()>>;

    /// Returns whether `from` is there.
    fn copy(&self, from: String, to: String) -> BoxFuture<'_, Result<bool>>;
}

/// Opens buckets with the credentials that their own tools would find, and keeps their connections.
#[derive(Debug, Default)]
pub struct Stores(Mutex<BTreeMap<String, Arc<dyn Objects>>>);

impl Stores {
    /// It makes no request.
    pub fn open(&self, url: &BucketUrl) -> Result<Bucket> {
        let mut open = self.0.lock();
        if !open.contains_key(url.root()) {
            let store =
                build(url.root()).map_err(|error| failed(error).context(format_args!("cannot use {url}")))?;
            open.insert(url.root().to_owned(), Arc::new(Store(store)));
        }
        Ok(Bucket::new(url.clone(), open[url.root()].clone()))
    }
}

fn build(root: &str) -> object_store::Result<Box<dyn ObjectStore>> {
    // It fails if there is one already.
    let _ = Arc::unwrap_or_clone(anabranch_transport::tls::provider()).install_default();
    // Callers try again themselves, and meanwhile say what is wrong.
    let retry =
        RetryConfig { max_retries: 2, retry_timeout: Duration::from_secs(10), ..RetryConfig::default() };
    let timeout = ClientConfigKey::Timeout;
    Ok(match root.split_once("://").map_or("", |(scheme, _)| scheme) {
        "file" => Box::new(LocalFileSystem::new().with_fsync(true)),
        "s3" => {
            let builder = AmazonS3Builder::from_env().with_url(root).with_retry(retry);
            Box::new(builder.with_config(AmazonS3ConfigKey::Client(timeout), REQUEST_TIMEOUT).build()?)
        }
        "gs" => {
            let builder = GoogleCloudStorageBuilder::from_env().with_url(root).with_retry(retry);
            Box::new(builder.with_config(GoogleConfigKey::Client(timeout), REQUEST_TIMEOUT).build()?)
        }
        _ => {
            let builder = MicrosoftAzureBuilder::from_env().with_url(root).with_retry(retry);
            Box::new(builder.with_config(AzureConfigKey::Client(timeout), REQUEST_TIMEOUT).build()?)
        }
    })
}

#[derive(Debug)]
struct Store(Box<dyn ObjectStore>);

/// With the innermost cause, such as a refused connection, which the library's own message leaves out.
fn failed(error: impl Into<object_store::Error>) -> Error {
    let error = error.into();
    let mut message = error.to_string();
    let causes = std::iter::successors(std::error::Error::source(&error), |cause| cause.source());
    if let Some(cause) = causes.last().map(ToString::to_string).filter(|cause| !message.contains(cause)) {
        let _ = write!(message, ": {cause}");
    }
    Error::new(ErrorCode::Unavailable, message.split_whitespace().collect::<Vec<_>>().join(" "))
}

fn parse(path: &str) -> Result<Path> {
    Path::parse(path).map_err(failed)
}

fn unless_missing<T>(outcome: object_store::Result<T>) -> Result<Option<T>> {
    match outcome {
        Ok(value) => Ok(Some(value)),
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        Err(error) => Err(failed(error)),
    }
}

impl Objects for Store {
    fn put(&self, path: String, content: Vec<Bytes>) -> BoxFuture<'_, Result<()>> {
        async move { self.0.put(&parse(&path)?, content.into_iter().collect()).await.map(drop).map_err(failed) }.boxed()
    }

    fn get(&self, path: String, range: Option<Range<u64>>) -> BoxFuture<'_, Result<Option<Bytes>>> {
        async move {
            let path = parse(&path)?;
            let start = range.as_ref().map(|range| range.start);
            let options = GetOptions { range: range.map(Into::into), ..GetOptions::default() };
            match unless_missing(self.0.get_opts(&path, options).await) {
                Ok(Some(found)) => found.bytes().await.map(Some).map_err(failed),
                Ok(None) => Ok(None),
                // Each store has its own error for a range that begins beyond the end.
                Err(error) => match (start, self.0.head(&path).await) {
                    (Some(start), Ok(object)) if object.size <= start => Ok(Some(Bytes::new())),
                    _ => Err(error),
                },
            }
        }
        .boxed()
    }

    fn list(&self, dir: String) -> BoxStream<'_, Result<String>> {
        match parse(&dir) {
            Ok(dir) => {
                self.0.list(Some(&dir)).map_ok(|object| object.location.into()).map_err(failed).boxed()
            }
            Err(error) => stream::iter([Err(error)]).boxed(),
        }
    }

    fn delete(&self, paths: Vec<String>) -> BoxFuture<'_, Result<()>> {
        async move {
            let paths = paths.iter().map(|path| parse(path)).collect::<Result<Vec<_>>>()?;
            let mut outcomes = self.0.delete_stream(stream::iter(paths).map(Ok).boxed());
            while let Some(outcome) = outcomes.next().await {
                unless_missing(outcome)?;
            }
            Ok(())
        }
        .boxed()
    }

    fn copy(&self, from: String, to: String) -> BoxFuture<'_, Result<bool>> {
        async move { Ok(unless_missing(self.0.copy(&parse(&from)?, &parse(&to)?).await)?.is_some()) }.boxed()
    }
}
