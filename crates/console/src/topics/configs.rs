//! A topic's configs. A change is shown before it is made, since one to retention deletes records.

use anabranch_client::{ConfigChange, ConfigEntry, ConfigScope, ConfigSource};
use askama::Template;

use super::Subject;
use crate::page::{Answer, Failure};
use crate::params::{Link, Params, digest};

/// An empty field follows the default, so a topic's own empty list needs another spelling.
const EMPTY_LIST: &str = "[]";

#[derive(Template)]
#[template(path = "topic/configs.html")]
struct Configs<'a> {
    link: Link,
    rows: &'a [Row<'a>],
    /// It asks whether to make the changes.
    is_review: bool,
    /// The digest of the changes, with their old values.
    shown: &'a str,
}

struct Row<'a> {
    name: &'a str,
    /// What holds unless the topic has a value of its own.
    inherited: &'a str,
    /// The topic's own value when the form was shown, so that saving does not undo what others have changed since.
    was: &'a str,
    /// The topic's own value now.
    own: &'a str,
    /// Empty for none.
    typed: &'a str,
}

impl<'a> Row<'a> {
    fn new(entry: &'a ConfigEntry, params: &'a Params) -> Self {
        let own = match (entry.source(), entry.value.as_str()) {
            (ConfigSource::Topic, "") => EMPTY_LIST,
            (ConfigSource::Topic, value) => value,
            _ => "",
        };
        let inherited = entry.synonyms.iter().find(|synonym| synonym.source() != ConfigSource::Topic);
        let typed = params.get(&format!("set.{}", entry.name)).map(str::trim);
        Self {
            name: &entry.name,
            inherited: inherited.map_or(&entry.value, |synonym| &synonym.value),
            was: typed.and(params.get(&format!("was.{}", entry.name))).unwrap_or(own),
            own,
            typed: typed.unwrap_or(own),
        }
    }

    fn is_changed(&self) -> bool {
        self.typed != self.was
    }

    fn or_inherited(&self, value: &str) -> String {
        if value.is_empty() { format!("{} (default)", self.inherited) } else { value.to_owned() }
    }
}

fn scope(subject: &Subject) -> ConfigScope {
    ConfigScope::Topic(subject.topic.name.clone())
}

pub(crate) async fn show(subject: Subject, params: Params) -> Answer {
    let entries = subject.client.describe_configs(scope(&subject)).await?;
    let rows = Vec::from_iter(entries.iter().map(|entry| Row::new(entry, &params)));
    let body = Configs { link: subject.link().then("configs"), rows: &rows, is_review: false, shown: "" };
    subject.page("Configs", &body).after(&params).answer()
}

pub(crate) async fn save(subject: Subject, params: Params) -> Answer {
    let entries = subject.client.describe_configs(scope(&subject)).await?;
    let rows = Vec::from_iter(entries.iter().map(|entry| Row::new(entry, &params)));
    let link = subject.link().then("configs");
    let changes = rows.iter().filter(|row| row.is_changed());
    let changes =
        Vec::from_iter(changes.map(|row| (row.name, row.or_inherited(row.own), row.or_inherited(row.typed))));
    let shown = &digest((&subject.topic.id, changes));
    let page =
        |is_review| subject.page("Configs", &Configs { link: link.clone(), rows: &rows, is_review, shown });
    if !rows.iter().any(Row::is_changed) {
        return Ok(link.redirect());
    }
    if !params.is("confirm", "yes") {
        return page(!params.is("confirm", "no")).answer();
    }
    if let Err(failure) = params.check_shown(shown, "these configs") {
        return page(true).refuse(failure);
    }
    let change =
        rows.iter().filter(|row| row.is_changed()).fold(ConfigChange::new(scope(&subject)), |change, row| {
            match row.typed {
                "" => change.unset(row.name),
                EMPTY_LIST => change.set(row.name, ""),
                value => change.set(row.name, value),
            }
        });
    let outcome = subject.client.alter_configs(change).await.map_err(Failure::from);
    page(false).unless(outcome.map(|()| link.clone().with("done", "saved")))
}
