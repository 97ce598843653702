//! Mistakes in the variables that stand for flags.

use clap::CommandFactory;
use clap::error::{ContextKind, ContextValue};

const PREFIX: &str = "ANABRANCH_";

/// What is wrong, if `error` is about a value that came from a variable. clap would name only the flag, which the
/// user never typed.
pub(crate) fn blame(subcommand: &str, arguments: &[String], error: &clap::Error) -> Option<String> {
    let Some(ContextValue::String(shown)) = error.get(ContextKind::InvalidArg) else { return None };
    let flag = shown.split(' ').next()?;
    let root = crate::Command::command();
    let mut known = root.find_subcommand(subcommand)?.get_arguments();
    let variable = known.find(|known| known.get_long() == flag.strip_prefix("--"))?.get_env()?;
    let is_typed = arguments.iter().any(|word| word.split('=').next() == Some(flag));
    if is_typed || std::env::var_os(variable).is_none() {
        return None;
    }
    let text = error.render().to_string();
    let cause = text.trim_start_matches("error: ").split("\n\n").next()?;
    let cause = cause.lines().map(str::trim).collect::<Vec<_>>().join(" ");
    Some(format!("{}: {cause}", variable.display()))
}

/// A variable that we do not know may be another program's, so it stops nothing.
pub(super) fn warn_of_misspellings() {
    let root = crate::Command::command();
    let arguments = root.get_subcommands().flat_map(clap::Command::get_arguments);
    let known: Vec<_> = arguments.filter_map(|argument| argument.get_env()?.to_str()).collect();
    for name in std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
        let Some(suffix) = name.strip_prefix(PREFIX) else { continue };
        let nearest = known.iter().map(|known| (strsim::damerau_levenshtein(known, &name), known)).min();
        if let Some((_, meant)) = nearest.filter(|(edits, _)| (1..=suffix.len() / 4).contains(edits)) {
            tracing::warn!("the variable {name:?} is not known, and is ignored; did you mean {meant}?");
        }
    }
}
