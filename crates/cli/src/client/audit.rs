//! `anabranch audit`.

use anabranch_tasks::audit::{AuditFilter, AuditSearch, OUTCOMES};
use anabranch_tasks::time::datetime_ms;
use serde_json::json;

use super::connection::Common;
use super::failure::Result;
use super::output::{Table, note, or_dash};

#[derive(Debug, clap::Args)]
pub(crate) struct Audit {
    /// Only events from this time on, in UTC unless it has an offset, or from this long ago, such as 90m or 24h
    #[arg(long, value_name = "TIME", value_parser = time_ms)]
    since: Option<i64>,
    /// Only events before this time
    #[arg(long, value_name = "TIME", value_parser = time_ms)]
    until: Option<i64>,
    /// Only events whose principal has this text
    #[arg(long, value_name = "TEXT")]
    principal: Option<String>,
    /// Only events whose action has this text, such as DeleteTopic, Acls or Login
    #[arg(long, value_name = "TEXT")]
    action: Option<String>,
    /// Only events whose resource has this text, such as Topic:orders
    #[arg(long, value_name = "TEXT")]
    resource: Option<String>,
    /// Only events with this outcome
    #[arg(long, value_parser = OUTCOMES)]
    outcome: Option<String>,
    /// Only events that have this text in any field, such as an address
    #[arg(long, value_name = "TEXT")]
    search: Option<String>,
    /// Show the newest this many
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..))]
    max_events: u32,
    #[command(flatten)]
    common: Common,
}

fn time_ms(text: &str) -> Result<i64, String> {
    let ago = || anabranch_cluster::duration_ms(text).map(|ms| anabranch_server::now_ms().saturating_sub(ms));
    datetime_ms(text)
        .ok()
        .or_else(ago)
        .ok_or_else(|| "expected a time such as 2025-01-31T09:00, or how long ago, such as 24h".to_owned())
}

impl Audit {
    pub(super) async fn run(self) -> Result<()> {
        let client = self.common.connect_admin().await?;
        let filter = AuditFilter {
            since_ms: self.since,
            until_ms: self.until,
            principal: self.principal.unwrap_or_default(),
            action: self.action.unwrap_or_default(),
            resource: self.resource.unwrap_or_default(),
            outcome: self.outcome.unwrap_or_default(),
            text: self.search.unwrap_or_default(),
        };
        let limit = self.max_events as usize;
        let mut search = AuditSearch::begin(&client, &filter, None).await?;
        let mut events = Vec::new();
        while events.len() < limit && search.rest().is_some() {
            events.extend(search.step(limit - events.len()).await?);
        }
        events.reverse();
        events.sort_by_cached_key(|event| event.time_ms());

        let mut table =
            Table::new(&["TIME", "OUTCOME", "PRINCIPAL", "ADDRESS", "ACTION", "RESOURCE", "DETAILS"])
                .narrow();
        for event in &events {
            let [address, resource] = [&event.address, &event.resource]
                .map(|text| or_dash(Some(text).filter(|text| !text.is_empty())));
            table.row(&[
                &event.time,
                &event.outcome,
                &event.principal,
                &address,
                &event.action,
                &resource,
                &event.summary(),
            ]);
        }
        self.common.output.print(table.render(), json!(events))?;
        if search.rest().is_some() {
            note(format_args!("These are the newest {limit}. For older ones, give --max-events or --until."));
        }
        Ok(())
    }
}
