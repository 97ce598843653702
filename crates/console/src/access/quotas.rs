//! The quotas, and changes to them.

use anabranch_client::{Quota, QuotaChange};
use askama::Template;
use axum::Extension;
use axum::http::StatusCode;

use super::{PAGE_ROWS, page};
use crate::format;
use crate::lists::{Column, Key, Pager, Search, Sorting};
use crate::page::{Answer, Failure, Page, invalid};
use crate::params::{Link, Params, digest};
use crate::sessions::Visitor;

/// The field for each part of an entity, that of its check box for the default, and its title.
const PARTS: [(&str, &str, &str); 2] =
    [("user", "default-user", "User"), ("client", "default-client", "Client id")];
const RATES: [(&str, &str); 2] = [("producer_byte_rate", "Produce"), ("consumer_byte_rate", "Consume")];
const COLUMNS: [Column<Row>; 4] = [
    ("user", |row| Key::name(row.entity[0].clone().unwrap_or_default())),
    ("client", |row| Key::name(row.entity[1].clone().unwrap_or_default())),
    ("produce", |row| Key::figure(row.rates[0].map(|rate| rate as i64))),
    ("consume", |row| Key::figure(row.rates[1].map(|rate| rate as i64))),
];

/// A name for each of [`PARTS`] that a quota goes by. An empty one is the default.
type Entity = [Option<String>; 2];
/// For each of [`RATES`].
type Rates = [Option<f64>; 2];

struct Row {
    entity: Entity,
    rates: Rates,
}

impl From<Quota> for Row {
    fn from(quota: Quota) -> Self {
        let rates = RATES.map(|(name, _)| quota.values.get(name).copied());
        let entity = quota.entity.unwrap_or_default();
        Self { entity: [entity.user, entity.client_id], rates }
    }
}

impl Row {
    fn edit_link(&self) -> Link {
        let parts = PARTS.into_iter().zip(&self.entity);
        parts.fold(Link::to("/quotas/set"), |link, ((field, default, _), name)| match name.as_deref() {
            Some("") => link.with(default, "yes"),
            name => link.with(field, name.unwrap_or_default()),
        })
    }
}

fn shown_rate(rate: &Option<f64>) -> String {
    rate.map_or_else(|| "Not set".to_owned(), |rate| format::count(rate as i64))
}

async fn rows(visitor: &Visitor) -> Result<Vec<Row>, Failure> {
    Ok(visitor.client.list_quotas().await?.into_iter().map(Row::from).collect())
}

#[derive(Template)]
#[template(path = "access/quotas.html")]
struct Quotas<'a> {
    params: &'a Params,
    rows: Vec<Row>,
    sorting: Sorting,
    pager: Pager,
}

pub(crate) async fn list(Extension(visitor): Extension<Visitor>, params: Params) -> Answer {
    let search = Search::of(&params);
    let mut rows = rows(&visitor).await?;
    rows.retain(|row| row.entity.iter().flatten().any(|name| search.matches(name)));
    let link = Link::to("/quotas").keeping(&params, &["search"]);
    let sorting = Sorting::apply(&mut rows, &COLUMNS, &params, &link)?;
    let pager = Pager::cut(&mut rows, ("quotas", PAGE_ROWS), (&params, "page"), &sorting.link())?;
    page(&visitor, "Quotas", &Quotas { params: &params, rows, sorting, pager }).after(&params).answer()
}

#[derive(Template)]
#[template(path = "access/quota.html")]
struct Form<'a> {
    params: &'a Params,
    present: Rates,
}

impl Form<'_> {
    /// What was typed, or else what the quota has.
    fn value(&self, place: usize) -> String {
        let present = || self.present[place].map(|rate| rate.to_string()).unwrap_or_default();
        // An empty field lifts a limit only if the form had shown that limit.
        let has_shown_present = self.params.is("shown", &self.shown());
        let typed = self.params.get(RATES[place].0).filter(|typed| has_shown_present || !typed.is_empty());
        typed.map_or_else(present, str::to_owned)
    }

    fn shown(&self) -> String {
        digest(self.present.map(|rate| rate.map(f64::to_bits)))
    }

    fn page(&self, visitor: &Visitor) -> Page {
        page(visitor, "Quotas", self)
    }
}

fn entity(params: &Params) -> Result<Entity, Failure> {
    let part = |(field, default, title): (&str, &str, &str)| match (params.has(field), params.has(default)) {
        (true, true) => Err(invalid(format!("{title}: give a name or choose the default, but not both."))),
        (false, false) => Ok(None),
        _ => Ok(Some(params.text(field).to_owned())),
    };
    Ok([part(PARTS[0])?, part(PARTS[1])?])
}

async fn form_for<'a>(visitor: &Visitor, params: &'a Params) -> Result<Form<'a>, Failure> {
    let entity = entity(params).ok();
    let row = rows(visitor).await?.into_iter().find(|row| Some(&row.entity) == entity.as_ref());
    Ok(Form { params, present: row.map(|row| row.rates).unwrap_or_default() })
}

pub(crate) async fn form(Extension(visitor): Extension<Visitor>, params: Params) -> Answer {
    form_for(&visitor, &params).await?.page(&visitor).answer()
}

pub(crate) async fn set(Extension(visitor): Extension<Visitor>, params: Params) -> Answer {
    let form = form_for(&visitor, &params).await?;
    let set = async {
        let change = change(&params)?;
        let has_stray_space = entity(&params)?.iter().flatten().any(|name| name.trim() != name);
        if has_stray_space && form.present == Rates::default() {
            return Err(invalid(
                "A name has a space at its start or its end, so the quota would limit nobody.",
            ));
        }
        if !params.is("shown", &form.shown()) {
            let message = "Nothing was changed, since this would replace a quota that the form did not show. It is below now.";
            return Err(Failure::new(StatusCode::CONFLICT, message));
        }
        visitor.client.alter_quota(change).await?;
        Ok(Link::to("/quotas").with("done", "quota-set"))
    };
    let outcome = set.await;
    form.page(&visitor).unless(outcome)
}

fn change(params: &Params) -> Result<QuotaChange, Failure> {
    let [user, client_id] = entity(params)?;
    if user.is_none() && client_id.is_none() {
        return Err(invalid("A quota is for a user, a client id, or both."));
    }
    let change = user.into_iter().fold(QuotaChange::new(), QuotaChange::user);
    let mut change = client_id.into_iter().fold(change, QuotaChange::client_id);
    for (name, _) in RATES {
        change = match params.number(name)? {
            Some(rate) => change.set(name, rate),
            None => change.unset(name),
        };
    }
    Ok(change)
}
