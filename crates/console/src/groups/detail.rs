//! One group: its lag, its members with their partitions, and what to do about it.

use std::cmp::Reverse;
use std::sync::Arc;

use anabranch_client::{ConfigChange, ConfigScope, GroupDescription, GroupType, PartitionLag};
use anabranch_tasks::lag::deleted_unread;
use anabranch_tasks::lanes;
use anabranch_tasks::queue::{self, Totals};
use askama::Template;
use axum::Extension;
use axum::extract::State;

use super::findings::{Finding, findings};
use super::lag::{Lag, LagStatus};
use super::owners::{self, Card};
use crate::lists::{Column, Key, Pager, Sorting};
use crate::page::{Answer, Badge, Page, Section, invalid};
use crate::params::{Link, Params, digest};
use crate::sessions::Visitor;
use crate::{Console, format};

const MEMBERS: (&str, usize) = ("members", 48);
const PARTITIONS: (&str, usize) = ("partitions", 25);

#[derive(Template)]
#[template(path = "group.html")]
struct Group<'a> {
    group: &'a GroupDescription,
    state: Badge,
    lag_status: LagStatus,
    /// Present for a share group.
    queue: Option<Totals>,
    findings: Vec<Finding>,
    idle: usize,
    offers_lanes: bool,
    /// The value of `lanes.client.ids` that would let the members which it now leaves out have lanes.
    offered_rule: Option<String>,
    cards: Vec<Card<'a>>,
    card_pager: Pager,
    /// With the most lag first, unless another order was chosen.
    partitions: Vec<&'a PartitionLag>,
    sorting: Sorting,
    partition_pager: Pager,
    most_records: i64,
}

pub(crate) async fn show(
    State(console): State<Arc<Console>>,
    Extension(visitor): Extension<Visitor>,
    params: Params,
) -> Answer {
    let group = &visitor.client.describe_group_with_history(params.text("name")).await?;
    let lag_status = LagStatus::observe(&console.trends, &visitor, group);
    let idle = lanes::idle_members(group);
    let offered_rule = if lanes::unmatched_client_ids(group).is_empty() {
        None
    } else {
        // Not every visitor may read the group's configs.
        lanes::rule_for_all(&visitor.client, group).await.ok()
    };
    let link = |kept| Link::group(&group.group).keeping(&params, kept);
    let mut cards = owners::cards(group, MEMBERS.1);
    let card_pager = Pager::cut(&mut cards, MEMBERS, (&params, "members"), &link(&["partitions", "sort"]))?;
    let mut partitions = Vec::from_iter(&group.partitions);
    partitions.sort_by_key(|lag| Reverse((lag.error.is_some(), lag.lag_records)));
    let most_records = partitions.iter().filter_map(|lag| lag.lag_records).fold(1, i64::max);
    let columns: [Column<&PartitionLag>; 4] = [
        ("partition", |lag| Key::Name(lag.topic.clone(), lag.partition)),
        ("lag", |lag| Key::figure(lag.lag_records)),
        ("age", |lag| Key::figure(lag.lag_ms)),
        ("owner", |lag| Key::name(&lag.member_id)),
    ];
    let sorting = Sorting::apply(&mut partitions, &columns, &params, &link(&["members"]))?;
    let partition_pager = Pager::cut(&mut partitions, PARTITIONS, (&params, "partitions"), &sorting.link())?;
    let body = Group {
        group,
        state: super::state(group),
        lag_status,
        queue: (group.r#type() == GroupType::Share).then(|| queue::totals(group)),
        findings: findings(group),
        idle,
        offers_lanes: lanes::would_gain_from_auto(group),
        offered_rule,
        cards,
        card_pager,
        partitions,
        sorting,
        partition_pager,
        most_records,
    };
    Page::new(&group.group, Section::Groups, &body).live().after(&params).answer()
}

impl Group<'_> {
    fn last_rebalance(&self) -> Option<String> {
        let last = self.group.last_rebalance.as_ref()?;
        let age_ms = jiff::Timestamp::now().as_millisecond().saturating_sub(last.time_ms);
        Some(format!("Rebalanced {}: {}", format::ago(age_ms), format::brief(&last.cause)))
    }

    fn deleted_unread(&self) -> i64 {
        deleted_unread(&self.group.partitions)
    }

    fn oldest(&self, totals: &Totals) -> String {
        format::known(totals.oldest_ms, format::duration)
    }

    fn reset_link(&self) -> Link {
        Link::to("/group/reset").with("name", &self.group.group)
    }

    fn lag(&self, partition: &PartitionLag) -> Lag {
        Lag::of([partition])
    }

    /// The records from where the group stands.
    fn records_link(&self, lag: &PartitionLag) -> Link {
        let link = Link::topic(&lag.topic)
            .then("records")
            .with("partition", lag.stored_partition.unwrap_or(lag.partition));
        lag.committed_offset.into_iter().fold(link, |link, at| link.with("from", "offset").with("at", at))
    }

    /// Of the widest bar, which is 100.
    fn bar_width(&self, lag: &PartitionLag) -> f64 {
        (100.0 * lag.lag_records.unwrap_or(0) as f64 / self.most_records as f64).ceil()
    }
}

pub(crate) async fn turn_on_lanes(Extension(visitor): Extension<Visitor>, params: Params) -> Answer {
    lanes::set_lanes(&visitor.client, params.text("name"), "auto").await?;
    Ok(Link::group(params.text("name")).with("done", "lanes").redirect())
}

pub(crate) async fn admit_clients(Extension(visitor): Extension<Visitor>, params: Params) -> Answer {
    let group = visitor.client.describe_group(params.text("name")).await?;
    let rule = lanes::rule_for_all(&visitor.client, &group).await?;
    params.check_shown(&digest(&rule), "the group's clients")?;
    let change = ConfigChange::new(ConfigScope::Group(group.group.clone())).set(lanes::RULE, rule);
    visitor.client.alter_configs(change).await?;
    Ok(Link::group(&group.group).with("done", "admitted").redirect())
}

pub(crate) async fn pause(Extension(visitor): Extension<Visitor>, params: Params) -> Answer {
    let group = params.text("name");
    match params.text("state") {
        "paused" => visitor.client.pause_group(group).await?,
        "resumed" => visitor.client.resume_group(group).await?,
        _ => return Err(invalid("A group is paused or resumed.")),
    }
    Ok(Link::group(group).with("done", params.text("state")).redirect())
}
