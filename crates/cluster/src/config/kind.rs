//! The sorts of value that configs take.

use std::fmt;

use super::ShareOffsetReset;
use crate::BucketUrl;

pub(super) enum Kind {
    Int(i32, i32),
    /// A 64-bit number from this one up.
    Long(i64),
    /// A count from 1 up, or -1 to leave the choice to the cluster.
    CountOrAutomatic,
    Ratio,
    Boolean,
    OneOf(&'static [&'static str]),
    ListOf(&'static [&'static str]),
    /// A list of anything.
    List,
    /// A bucket's URL, or nothing.
    Url,
    /// Any short text.
    Text,
    /// A [`ShareOffsetReset`].
    OffsetReset,
}

/// What sort of value a config takes, as Kafka's protocol tells them apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValueType {
    Boolean,
    String,
    Int,
    Long,
    Double,
    /// Items with commas between them.
    List,
}

impl Kind {
    pub(super) fn accepts(&self, value: &str) -> bool {
        let max_bytes = if matches!(self, Self::List) { 32_000 } else { 256 };
        if value.len() > max_bytes || value.trim().chars().any(char::is_control) {
            return false;
        }
        let value = value.trim();
        match self {
            Self::Int(min, max) => value.parse().is_ok_and(|number| (*min..=*max).contains(&number)),
            Self::Long(min) => value.parse::<i64>().is_ok_and(|number| number >= *min),
            Self::CountOrAutomatic => value.parse::<i16>().is_ok_and(|count| count == -1 || count >= 1),
            Self::Ratio => value.parse::<f64>().is_ok_and(|ratio| (0.0..=1.0).contains(&ratio)),
            Self::Boolean => value.eq_ignore_ascii_case("true") || value.eq_ignore_ascii_case("false"),
            Self::OneOf(choices) => choices.contains(&value),
            Self::ListOf(choices) => {
                value.is_empty() || value.split(',').all(|item| choices.contains(&item.trim()))
            }
            Self::List | Self::Text => true,
            Self::OffsetReset => value.parse::<ShareOffsetReset>().is_ok(),
            Self::Url => value.is_empty() || value.parse::<BucketUrl>().is_ok(),
        }
    }

    /// An accepted value as Kafka describes it, however it was spelled.
    pub(super) fn canonical(&self, value: &str) -> String {
        let value = value.trim();
        let parsed = match self.value_type() {
            ValueType::Int | ValueType::Long => value.parse::<i64>().ok().map(|number| number.to_string()),
            // Like Java, `Debug` keeps the point in a whole number.
            ValueType::Double => value.parse::<f64>().ok().map(|number| format!("{number:?}")),
            ValueType::Boolean => Some(value.to_lowercase()),
            ValueType::List => Some(value.split(',').map(str::trim).collect::<Vec<_>>().join(",")),
            ValueType::String => None,
        };
        parsed.unwrap_or_else(|| value.to_owned())
    }

    pub(super) fn value_type(&self) -> ValueType {
        match self {
            Self::Long(_) => ValueType::Long,
            Self::Int(..) | Self::CountOrAutomatic => ValueType::Int,
            Self::Ratio => ValueType::Double,
            Self::Boolean => ValueType::Boolean,
            Self::OneOf(_) | Self::Url | Self::Text | Self::OffsetReset => ValueType::String,
            Self::ListOf(_) | Self::List => ValueType::List,
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Long(i64::MIN) => f.write_str("a whole number"),
            Self::Long(min) => write!(f, "a whole number of at least {min}"),
            Self::Int(min, max) => write!(f, "a whole number from {min} to {max}"),
            Self::CountOrAutomatic => write!(f, "a whole number from 1 to {}, or -1", i16::MAX),
            Self::Ratio => f.write_str("a number from 0 to 1"),
            Self::Boolean => f.write_str("true or false"),
            Self::OneOf(choices) => f.write_str(&choices.join(" or ")),
            Self::ListOf(choices) => write!(f, "a list of {}", choices.join(" and/or ")),
            Self::List => f.write_str("a list of at most 32,000 bytes"),
            Self::Text => f.write_str("text of at most 256 bytes"),
            Self::OffsetReset => f.write_str("latest, earliest, or by_duration:PnDTnHnMn.nS"),
            Self::Url => f.write_str("a bucket's URL of at most 256 bytes"),
        }
    }
}
