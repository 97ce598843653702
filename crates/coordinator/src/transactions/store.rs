//! The records of `__transaction_state`: one for each transactional id, which holds all that is known of it.

use std::collections::BTreeMap;

use anabranch_api::internal::{StoredTransaction, TransactionKey, TransactionValue};
use anabranch_api::{Error, ErrorCode, Result};
use prost::Message;

use super::Id;
use crate::batches::Replayed;
use crate::store::{Record, unreadable};

/// The format that this build writes, and the newest that it reads.
const FORMAT: u32 = 1;

/// A shard's transactional ids while its log is being read.
#[derive(Debug, Default)]
pub struct TransactionReplay(pub(super) BTreeMap<Id, StoredTransaction>);

/// With no transaction, the record that removes the id.
pub(super) fn encode(id: &str, transaction: Option<&StoredTransaction>) -> Record {
    let value =
        transaction.map(|stored| TransactionValue { format: FORMAT, transaction: Some(stored.clone()) });
    Record { key: key(id), value: value.map(|value| value.encode_to_vec()) }
}

fn key(id: &str) -> Vec<u8> {
    TransactionKey { transactional_id: id.to_owned(), present: true }.encode_to_vec()
}

impl Replayed for TransactionReplay {
    fn claim() -> Record {
        Record {
            key: key(""),
            value: Some(TransactionValue { format: FORMAT, transaction: None }.encode_to_vec()),
        }
    }

    fn apply(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<()> {
        let value = value.map(TransactionValue::decode).transpose().map_err(unreadable)?;
        if let Some(TransactionValue { format, .. }) = value.as_ref().filter(|value| value.format > FORMAT) {
            let message = format!(
                "a transaction's record has format {format}, and this build reads up to format {FORMAT}; \
                 upgrade the coordinator"
            );
            return Err(Error::new(ErrorCode::Unsupported, message));
        }
        let id = TransactionKey::decode(key).map_err(unreadable)?.transactional_id;
        match value.and_then(|value| value.transaction) {
            Some(transaction) => self.0.insert(id.into(), transaction),
            None => self.0.remove(id.as_str()),
        };
        Ok(())
    }
}
