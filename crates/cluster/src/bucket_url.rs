//! Where a cluster keeps its backup: the value of `remote.storage.url`.

use std::fmt;
use std::str::FromStr;

use anabranch_api::{Error, ErrorCode, Result};

const SCHEMES: [&str; 6] = ["s3", "gs", "az", "abfs", "abfss", "file"];

/// A bucket, and a prefix in it. The prefix is taken as it is written, with no percent-decoding.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BucketUrl {
    /// As `s3://bucket` or `file://`.
    root: String,
    /// With no slash at either end.
    prefix: String,
}

impl BucketUrl {
    pub fn root(&self) -> &str {
        &self.root
    }

    /// An object's name within the whole bucket.
    pub fn path_of(&self, name: &str) -> String {
        if self.prefix.is_empty() { name.to_owned() } else { format!("{}/{name}", self.prefix) }
    }

    /// Whether removing all that is under this prefix would remove what is under the other.
    pub fn contains(&self, other: &Self) -> bool {
        self.root == other.root && other.path_of("").starts_with(&self.path_of(""))
    }

    /// A prefix beside this one, or inside it if this is a whole bucket.
    pub fn beside(&self, suffix: &str) -> Self {
        let dash = if self.prefix.is_empty() { "" } else { "-" };
        Self { root: self.root.clone(), prefix: format!("{}{dash}{suffix}", self.prefix) }
    }
}

impl FromStr for BucketUrl {
    type Err = Error;

    /// An error does not repeat the text, which may have a secret in it.
    fn from_str(text: &str) -> Result<Self> {
        let invalid =
            |fault: &str| Err(Error::new(ErrorCode::InvalidConfig, format!("a bucket's URL {fault}")));
        let Some((scheme, rest)) =
            text.trim().split_once("://").filter(|(scheme, _)| SCHEMES.contains(scheme))
        else {
            return invalid("begins with s3://, gs://, az://, abfss:// or file:///");
        };
        let (host, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let prefix = prefix.trim_end_matches('/');
        let is_name = |one: char| {
            one.is_ascii_alphanumeric() || "-._".contains(one) || one == '@' && scheme.starts_with("abfs")
        };
        if scheme == "file" && (!host.is_empty() || prefix.is_empty()) {
            return invalid("for a directory is file:// and an absolute path, as in file:///mnt/backup");
        }
        if !host.chars().all(is_name) || rest.contains(['?', '#']) {
            return invalid("has no credentials, port or options; brokers take those from their environment");
        }
        if scheme != "file" && host.is_empty() {
            return invalid("names a bucket, as in s3://bucket/prefix");
        }
        let is_odd = |part: &str| matches!(part, "" | "." | "..") || part.contains(char::is_control);
        if !prefix.is_empty() && prefix.split('/').any(is_odd) {
            return invalid("has no empty part in its path, and no . or ..");
        }
        Ok(Self { root: format!("{scheme}://{host}"), prefix: prefix.to_owned() })
    }
}

impl fmt::Display for BucketUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let slash = if self.prefix.is_empty() { "" } else { "/" };
        write!(f, "{}{slash}{}", self.root, self.prefix)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_place_has_one_spelling() {
        for (text, spelled, object, beside) in [
            (" s3://b/x/y/ ", "s3://b/x/y", "x/y/o", "s3://b/x/y-new"),
            ("gs://b/", "gs://b", "o", "gs://b/new"),
            (
                "abfss://c@a.dfs.core.windows.net/x",
                "abfss://c@a.dfs.core.windows.net/x",
                "x/o",
                "abfss://c@a.dfs.core.windows.net/x-new",
            ),
            (
                "file:///mnt/my backup",
                "file:///mnt/my backup",
                "mnt/my backup/o",
                "file:///mnt/my backup-new",
            ),
        ] {
            let url: BucketUrl = text.parse().unwrap();
            assert_eq!(
                [url.to_string(), url.path_of("o"), url.beside("new").to_string()],
                [spelled, object, beside]
            );
        }
    }

    #[test]
    fn a_bad_url_is_refused_with_the_cause_and_without_its_secret() {
        for (text, cause) in [
            ("/mnt/backup", "begins with"),
            ("https://host/b", "begins with"),
            ("file://backup", "absolute path"),
            ("file:///", "absolute path"),
            ("s3://key:secret@b/x", "credentials"),
            ("s3://b/x?key=secret", "credentials"),
            ("s3://minio:9000/b", "port"),
            ("s3:///x", "names a bucket"),
            ("s3://b/x/../y", ".."),
        ] {
            let message = text.parse::<BucketUrl>().unwrap_err().to_string();
            assert!(message.contains(cause) && !message.contains("secret"), "{text}: {message}");
        }
    }
}
