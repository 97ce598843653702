//! Connections to other services' internal ports, one for each address.

use std::collections::HashMap;
use std::sync::Arc;

use anabranch_api::Result;
use parking_lot::Mutex;
use tonic::transport::Channel;

/// Addresses come and go with restarts, so past this many the pool starts afresh. Calls in flight go on.
const MAX_CHANNELS: usize = 1024;

#[derive(Clone, Debug, Default)]
pub struct Peers(Arc<Mutex<HashMap<String, Channel>>>);

impl Peers {
    pub fn channel(&self, address: &str) -> Result<Channel> {
        let mut channels = self.0.lock();
        if let Some(channel) = channels.get(address) {
            return Ok(channel.clone());
        }
        if channels.len() >= MAX_CHANNELS {
            channels.clear();
        }
        let channel = anabranch_transport::channel(address)?;
        channels.insert(address.to_owned(), channel.clone());
        Ok(channel)
    }
}
