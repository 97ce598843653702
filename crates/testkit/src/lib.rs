//! Starts Anabranch clusters as real processes on loopback, for tests and benchmarks, and Apache Kafka as their
//! reference. It can cut a cluster's network, and check the history of a run. It panics on any failure.

mod certificates;
mod cluster;
pub mod history;
mod issuer;
mod kafka;
mod minio;
mod network;
mod ports;
mod process;
mod target;
pub mod wire;

use std::fmt::Debug;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use certificates::{Authority, Issued};
pub use cluster::{Cluster, ClusterBuilder, Node};
pub use issuer::Issuer;
pub use kafka::ReplicatedKafka;
pub use minio::Minio;
pub use network::{Cut, Held, Network, Party};
pub use ports::Port;
pub use process::Process;
pub use target::{Backend, Target};
pub use wire::{Pending, Wire};

/// How long any wait may take before it fails its test. It is far above what a passing test needs.
pub const DEADLINE: Duration = Duration::from_secs(60);

/// A path that is given from the top of the repository.
pub fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

/// The whole response to a request, with its status line and headers.
pub async fn http_get(address: &str, path: &str) -> String {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let get = async {
        let mut socket = tokio::net::TcpStream::connect(address).await?;
        let mut response = String::new();
        socket.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await?;
        socket.read_to_string(&mut response).await.map(|_| response)
    };
    within_deadline(path, get).await.unwrap_or_else(|error| panic!("cannot get {path}: {error}"))
}

/// Waits for a future, and fails the test if it takes longer than [`DEADLINE`].
pub async fn within_deadline<T>(what: &str, future: impl Future<Output = T>) -> T {
    tokio::time::timeout(DEADLINE, future).await.unwrap_or_else(|_| panic!("timed out waiting for {what}"))
}

/// Observes until what is seen is `wanted`, and returns it. At the deadline it fails with the last observation.
pub async fn eventually<T: Debug>(
    what: &str,
    mut observe: impl AsyncFnMut() -> T,
    wanted: impl Fn(&T) -> bool,
) -> T {
    let deadline = tokio::time::Instant::now() + DEADLINE;
    loop {
        let seen = within_deadline(what, observe()).await;
        if wanted(&seen) {
            return seen;
        }
        assert!(tokio::time::Instant::now() < deadline, "timed out waiting for {what}; last saw {seen:#?}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}
