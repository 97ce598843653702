//! Byte-rate quotas, and which of them binds a caller.

use std::collections::BTreeMap;

use anabranch_api::Result;
use anabranch_api::v1::{AlterQuotaRequest, Quota, QuotaEntity};
use imbl::OrdMap;

use super::invalid;
use crate::Caller;

const MAX_NAME_BYTES: usize = 1024;
const DEFAULT: &str = "";

/// A user and a client id, either of which may be absent.
pub type QuotaKey = (Option<String>, Option<String>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    Produce,
    Fetch,
}

impl Direction {
    fn name(self) -> &'static str {
        match self {
            Self::Produce => "producer_byte_rate",
            Self::Fetch => "consumer_byte_rate",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Quotas(OrdMap<QuotaKey, BTreeMap<String, f64>>);

impl Quotas {
    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = Quota> + '_ {
        self.0.iter().map(|((user, client_id), values)| Quota {
            entity: Some(QuotaEntity { user: user.clone(), client_id: client_id.clone() }),
            values: values.clone(),
        })
    }

    pub(crate) fn put(&mut self, quota: &Quota) {
        let QuotaEntity { user, client_id } = quota.entity.clone().unwrap_or_default();
        if quota.values.is_empty() {
            self.0.remove(&(user, client_id));
        } else {
            self.0.insert((user, client_id), quota.values.clone());
        }
    }

    /// The caller's bytes a second, from the most specific quota, and the key of those that it shares them with.
    pub fn rate_of(&self, caller: &Caller, direction: Direction) -> Option<(QuotaKey, f64)> {
        if self.0.is_empty() {
            return None;
        }
        let user = caller.user();
        let client_id = &*caller.client_id;
        let levels = [Some(user), Some(DEFAULT), None]
            .into_iter()
            .flat_map(|user| [Some(client_id), Some(DEFAULT), None].map(|client_id| (user, client_id)));
        levels.into_iter().find_map(|level| {
            let values = self.0.get(&(level.0.map(str::to_owned), level.1.map(str::to_owned)))?;
            let sharers = (level.0.map(|_| user.to_owned()), level.1.map(|_| client_id.to_owned()));
            Some((sharers, *values.get(direction.name())?))
        })
    }
}

/// The quota as a change leaves it.
pub fn edit_quota(quotas: &Quotas, change: AlterQuotaRequest) -> Result<Quota> {
    let AlterQuotaRequest { entity, set, unset, .. } = change;
    let entity = entity.filter(|entity| entity.user.is_some() || entity.client_id.is_some());
    let entity = entity.ok_or_else(|| invalid("a quota is for a user, a client id, or both"))?;
    let mut names = entity.user.iter().chain(&entity.client_id);
    if names.any(|name| name.len() > MAX_NAME_BYTES || name.chars().any(char::is_control)) {
        return Err(invalid(format!("a name has at most {MAX_NAME_BYTES} bytes, and no control character")));
    }
    let known = [Direction::Produce, Direction::Fetch].map(Direction::name);
    if let Some(name) = set.keys().chain(&unset).find(|name| !known.contains(&name.as_str())) {
        return Err(invalid(format!("{name:?} is not a supported quota; these are: {}", known.join(", "))));
    }
    if let Some((name, rate)) = set.iter().find(|(_, rate)| !(1.0..=i64::MAX as f64).contains(*rate)) {
        return Err(invalid(format!("{name} must be at least 1 byte a second, not {rate}")));
    }
    let mut values =
        quotas.0.get(&(entity.user.clone(), entity.client_id.clone())).cloned().unwrap_or_default();
    values.retain(|name, _| !unset.contains(name));
    values.extend(set);
    Ok(Quota { entity: Some(entity), values })
}
