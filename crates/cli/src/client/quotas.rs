//! The part of `anabranch configs` that is about users and clients: their quotas.

use anabranch_client::{Quota, QuotaChange};
use serde_json::{Value, json};

use super::connection::Common;
use super::failure::{Context, Result, fail};
use super::output::{joined, printable};
use super::properties::Pair;

/// One part of an entity: absent, or present with a name if one was given. An empty name is the default.
pub(super) type Part = Option<Option<String>>;

#[derive(Debug, Default)]
pub(super) struct Entity {
    pub(super) user: Part,
    pub(super) client_id: Part,
}

impl Entity {
    pub(super) async fn alter(&self, common: &Common, set: Vec<Pair>, unset: Vec<&str>) -> Result<()> {
        if self.user == Some(None) || self.client_id == Some(None) {
            return fail("--alter needs --entity-name or --entity-default for each --entity-type");
        }
        let user = self.user.clone().flatten();
        let client_id = self.client_id.clone().flatten();
        let change = client_id
            .iter()
            .fold(user.iter().fold(QuotaChange::new(), QuotaChange::user), QuotaChange::client_id);
        let mut change = unset.iter().fold(change, |change, name| change.unset(*name));
        for (name, value) in &set {
            change = change
                .set(name, value.parse().context(format_args!("{name} must be a number of bytes a second"))?);
        }
        common.connect_admin().await?.alter_quota(change).await?;
        let text = format!("Completed updating config for {}.", title(&user, &client_id));
        let set: Value = set.into_iter().collect();
        common.output.print(
            printable(&text) + "\n",
            json!({ "user": user, "client_id": client_id, "set": set, "deleted": unset }),
        )
    }

    pub(super) async fn describe(&self, common: &Common) -> Result<()> {
        let matches = |wanted: &Part, found: &Option<String>| match wanted {
            Some(None) => found.is_some(),
            wanted => wanted.clone().flatten() == *found,
        };
        let mut text = String::new();
        let mut json = Vec::new();
        for Quota { entity, values, .. } in common.connect_admin().await?.list_quotas().await? {
            let entity = entity.unwrap_or_default();
            if matches(&self.user, &entity.user) && matches(&self.client_id, &entity.client_id) {
                let rates = joined(values.iter().map(|(name, rate)| format!("{name}={rate:.1}")), ", ");
                text += &printable(&format!(
                    "Quota configs for {} are {rates}",
                    title(&entity.user, &entity.client_id)
                ));
                text.push('\n');
                json.push(json!({ "user": entity.user, "client_id": entity.client_id, "quotas": values }));
            }
        }
        common.output.print(text, json)
    }
}

fn title(user: &Option<String>, client_id: &Option<String>) -> String {
    let parts =
        [("user-principal", user), ("client-id", client_id)].into_iter().filter_map(|(kind, name)| {
            name.as_ref().map(|name| {
                if name.is_empty() { format!("the default {kind}") } else { format!("{kind} '{name}'") }
            })
        });
    joined(parts, ", ")
}
