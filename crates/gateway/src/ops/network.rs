//! Which of a broker's addresses a client is told.

use std::collections::HashMap;
use std::sync::Arc;

use anabranch_api::internal::NodeDetails;
use parking_lot::RwLock;

/// Whose addresses a client can reach: those of the listener that it came in on.
#[derive(Clone, Debug)]
pub enum Network {
    Listener(String, MappedAddresses),
    Internal,
}

impl Network {
    pub fn address_of(&self, broker: &NodeDetails) -> Option<String> {
        match self {
            Self::Listener(name, mapped) => broker.listeners.get(name).map(|address| mapped.get(address)),
            Self::Internal => Some(broker.internal_address.clone()),
        }
    }
}

/// Addresses that stand in for advertised ones, since they were learned after the start. Clones share them.
#[derive(Clone, Debug, Default)]
pub struct MappedAddresses(Arc<RwLock<HashMap<String, String>>>);

impl MappedAddresses {
    pub fn set(&self, advertised: &str, mapped: &str) {
        self.0.write().insert(advertised.to_owned(), mapped.to_owned());
    }

    fn get(&self, advertised: &str) -> String {
        self.0.read().get(advertised).map_or(advertised, String::as_str).to_owned()
    }
}
