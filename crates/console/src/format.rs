//! Figures as people read them. Templates pass their arguments by reference.

use std::borrow::Borrow;
use std::fmt::Display;

/// For a figure that is not known.
pub(crate) const UNKNOWN: &str = "–";

/// With commas between the thousands.
pub(crate) fn count(number: impl Display) -> String {
    let mut text = number.to_string();
    let sign = usize::from(text.starts_with('-'));
    for place in (sign + 1..text.len().saturating_sub(2)).rev().step_by(3) {
        text.insert(place, ',');
    }
    text
}

/// Undoes [`count`]. Commas elsewhere stay, so that `1,2` is no number.
pub(crate) fn without_commas(text: &str) -> String {
    let plain = text.replace(',', "");
    if plain.is_ascii() && count(&plain) == text { plain } else { text.to_owned() }
}

pub(crate) fn counted(number: impl Display, noun: &str) -> String {
    let number = count(number);
    format!("{number} {noun}{}", if number == "1" { "" } else { "s" })
}

pub(crate) fn known<T>(figure: Option<T>, show: impl FnOnce(T) -> String) -> String {
    figure.map_or_else(|| UNKNOWN.to_owned(), show)
}

pub(crate) fn number(number: &Option<impl Display>) -> String {
    known(number.as_ref(), count)
}

pub(crate) fn duration(ms: impl Borrow<i64>) -> String {
    let ms = *ms.borrow();
    match ms.max(0) / 1000 {
        0 if ms > 0 => "under 1 s".to_owned(),
        seconds @ ..60 => format!("{seconds} s"),
        seconds @ ..3600 => format!("{} min {} s", seconds / 60, seconds % 60),
        seconds @ ..86_400 => format!("{} h {} min", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{} d {} h", count(seconds / 86_400), seconds / 3600 % 24),
    }
}

pub(crate) fn ago(ms: impl Borrow<i64>) -> String {
    if *ms.borrow() < 1000 { "just now".to_owned() } else { format!("{} ago", duration(ms)) }
}

pub(crate) fn bytes(bytes: impl Borrow<i64>) -> String {
    let mut size = *bytes.borrow() as f64;
    let mut unit = "B";
    for larger in ["KiB", "MiB", "GiB", "TiB"] {
        if size >= 1024.0 {
            size /= 1024.0;
            unit = larger;
        }
    }
    format!("{size:.*} {unit}", usize::from(unit != "B"))
}

pub(crate) fn rate(per_second: f64) -> String {
    match per_second.abs() {
        ..0.05 => "0/s".to_owned(),
        ..10.0 => format!("{per_second:.1}/s"),
        _ => format!("{}/s", count(per_second.round() as i64)),
    }
}

/// In UTC. A producer may give any number as a timestamp.
pub(crate) fn time(ms: impl Borrow<i64>) -> String {
    let ms = *ms.borrow();
    let time = jiff::Timestamp::from_millisecond(ms).ok().filter(|_| ms >= 0);
    time.map_or_else(|| ms.to_string(), |time| time.strftime("%F %T%.3f").to_string())
}

pub(crate) fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(", ")
}

/// Cuts each UUID that ends a word to its first 8 digits, which are enough to tell members apart.
pub(crate) fn brief(text: &str) -> String {
    let length = uuid::fmt::Hyphenated::LENGTH;
    let kept = 8;
    let words = text.split(' ').map(|word| match word.len().checked_sub(length) {
        Some(start) if word.get(start..).is_some_and(|id| uuid::Uuid::try_parse(id).is_ok()) => {
            &word[..start + kept]
        }
        _ => word,
    });
    Vec::from_iter(words).join(" ")
}

/// The cluster's messages are clauses. One that begins with a name keeps its case.
pub(crate) fn sentence(clause: &str) -> String {
    let mut text = clause.trim_end_matches('.').to_owned();
    let is_word =
        text.split(' ').next().is_some_and(|word| word.bytes().all(|byte| byte.is_ascii_lowercase()));
    if let Some(first) = text.get_mut(..1).filter(|_| is_word) {
        first.make_ascii_uppercase();
    }
    if text.ends_with('?') { text } else { text + "." }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_read_well_at_their_edges() {
        assert_eq!([0, 999, -100, -1000, 1_234_567].map(count), ["0", "999", "-100", "-1,000", "1,234,567"]);
        assert_eq!(["-1,200", "1200", "1,2", "é,ééé"].map(without_commas), ["-1200", "1200", "1,2", "é,ééé"]);
        assert_eq!([-1, 1, 61_000, 90_060_000].map(duration), ["0 s", "under 1 s", "1 min 1 s", "1 d 1 h"]);
        assert_eq!([1023, 1536, 1 << 30].map(bytes), ["1023 B", "1.5 KiB", "1.0 GiB"]);
        assert_eq!([1, i64::MAX].map(time), ["1970-01-01 00:00:00.001", "9223372036854775807"]);
        assert_eq!(brief("app-67f0aaaa-7885-408e-8be0-240ed33ec730 left"), "app-67f0aaaa left");
        assert_eq!(brief(&"€".repeat(20)), "€".repeat(20));
        assert_eq!(["no such", "orders-1 is", "é"].map(sentence), ["No such.", "orders-1 is.", "é."]);
    }
}
