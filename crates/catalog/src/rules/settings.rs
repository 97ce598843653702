//! The config and the mode of a subject, or without one, of the whole registry.

use super::{Decision, Outcome, check_room, check_writable};
use crate::{Catalog, Code, Config, Entry, Mode, Refusal};

/// Settings that `change` lacks stay as they are. With `force`, as for an import, the mode may be read-only.
pub fn set_config(catalog: &Catalog, subject: Option<&str>, change: Config, force: bool) -> Outcome<()> {
    let present = catalog.own_config(subject);
    let config = change.or(present);
    if config == present {
        return Ok(Decision::unchanged(()));
    }
    if !force {
        check_writable(catalog, subject)?;
    }
    check_room_for(catalog, subject)?;
    Ok(Decision { entries: vec![Entry::Config { subject: subject.map(str::to_owned), config }], answer: () })
}

/// The answer is the config that was in force.
pub fn unset_config(catalog: &Catalog, subject: Option<&str>) -> Outcome<Config> {
    let answer = catalog.config(subject);
    if catalog.own_config(subject) == Config::default() {
        return subject.map_or(Ok(Decision::unchanged(answer)), |name| Err(has_none(name, "config")));
    }
    check_writable(catalog, subject)?;
    let entry = Entry::Config { subject: subject.map(str::to_owned), config: Config::default() };
    Ok(Decision { entries: vec![entry], answer })
}

pub fn set_mode(catalog: &Catalog, subject: Option<&str>, mode: Mode, force: bool) -> Outcome<()> {
    if catalog.own_mode(subject) == Some(mode) {
        return Ok(Decision::unchanged(()));
    }
    let has_versions = || match subject {
        Some(name) => catalog.require_subject(name, false).is_ok(),
        None => catalog.subjects().any(|(_, subject)| subject.has_versions(false)),
    };
    if mode == Mode::Import && !force && has_versions() {
        return Err(Code::NotPermitted
            .because("Cannot import, since there are schemas already. Set force=true to do so."));
    }
    check_room_for(catalog, subject)?;
    Ok(Decision {
        entries: vec![Entry::Mode { subject: subject.map(str::to_owned), mode: Some(mode) }],
        answer: (),
    })
}

/// The answer is the mode that was set.
pub fn unset_mode(catalog: &Catalog, subject: Option<&str>) -> Outcome<Mode> {
    let Some(answer) = catalog.own_mode(subject) else {
        return subject.map_or(Ok(Decision::unchanged(Mode::default())), |name| Err(has_none(name, "mode")));
    };
    Ok(Decision { entries: vec![Entry::Mode { subject: subject.map(str::to_owned), mode: None }], answer })
}

fn has_none(subject: &str, setting: &str) -> Refusal {
    Code::SubjectNotFound.because(format!("Subject '{subject}' has no {setting} of its own."))
}

/// Only a new subject takes room.
fn check_room_for(catalog: &Catalog, subject: Option<&str>) -> Result<(), Refusal> {
    if subject.is_some_and(|name| catalog.subject(name).is_none()) { check_room(catalog) } else { Ok(()) }
}
