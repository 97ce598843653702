//! Fences a node whose process has died without waiting for its session to time out.
//!
//! The kernel closes a dead process's connections and refuses new ones. A node that is only slow, or cut off, refuses
//! nothing, so this causes no false failover. Safety never depends on it.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use anabranch_api::internal::{HeartbeatRequest, WatchRequest};
use anabranch_cluster::Image;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::controller::Member;
use crate::leader::Leadership;

/// A dying process may close its watch before its listener.
const PAUSES: [Duration; 3] = [Duration::ZERO, Duration::from_millis(20), Duration::from_millis(200)];
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);

/// Looks at the node whose watch has just ended.
pub(crate) async fn check(leadership: Arc<Leadership>, image: &Image, watcher: WatchRequest) {
    let node = watcher.node.as_ref().and_then(|key| Member::from(key).find(image)).filter(|node| node.live);
    let Some((node, details)) = node.and_then(|node| Some((node, node.details.as_ref()?))) else { return };
    if details.incarnation != watcher.incarnation {
        return;
    }
    for pause in PAUSES {
        sleep(pause).await;
        let connected = timeout(CONNECT_TIMEOUT, TcpStream::connect(&details.internal_address)).await;
        if matches!(connected, Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused) {
            let WatchRequest { node: key, incarnation, .. } = watcher;
            let session =
                HeartbeatRequest { node: key, epoch: node.epoch, incarnation, ..HeartbeatRequest::default() };
            // If this fails, the session times out as usual.
            let _ = leadership.submit(move |controller, draft| controller.end_session(draft, &session)).await;
            return;
        }
    }
}
