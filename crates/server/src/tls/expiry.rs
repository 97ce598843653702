//! When the certificates that are in use expire, as a metric.

use std::path::Path;

use anabranch_transport::tls::Certificate;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use rustls::pki_types::CertificateDer;

use super::{Tls, subject};
use crate::metrics::{Collecting, Collector, Scrape};

#[derive(Debug)]
pub(super) struct CertificateExpiry {
    file: String,
    subject: String,
    /// In seconds since 1970.
    time: i64,
}

impl CertificateExpiry {
    /// Soonest first, so that of two with one subject the metric has the later, as when an authority is renewed.
    pub(super) fn of_each(file: &Path, certificates: &[CertificateDer<'_>]) -> Vec<Self> {
        let of_one = |certificate: &CertificateDer<'_>| {
            let time = parse_time(Certificate::parse(certificate).ok()?.not_after()?)?;
            Some(Self {
                file: file.display().to_string(),
                subject: subject::of(certificate).unwrap_or_default(),
                time,
            })
        };
        let mut all: Vec<_> = certificates.iter().filter_map(of_one).collect();
        all.sort_by_key(|one| one.time);
        all
    }
}

/// RFC 5280, section 4.1.2.5.
fn parse_time(encoded: &[u8]) -> Option<i64> {
    let text = str::from_utf8(encoded).ok()?;
    let century = match text.len() {
        13 if text < "50" => "20",
        13 => "19",
        _ => "",
    };
    let time = DateTime::strptime("%Y%m%d%H%M%SZ", format!("{century}{text}")).ok()?;
    // The last second of 9999 stands for no expiry, and is past the last timestamp.
    Some(TimeZone::UTC.to_timestamp(time).unwrap_or(jiff::Timestamp::MAX).as_second())
}

impl Collector for Tls {
    fn collect<'a>(&'a self, scrape: &'a Scrape) -> Collecting<'a> {
        let series =
            scrape.gauge("certificate_expiry_timestamp_seconds", "When a certificate that is in use expires");
        for CertificateExpiry { file, subject, time } in &self.0.read().expiries {
            series.set(&[("file", file), ("subject", subject)], *time as f64);
        }
        Box::pin(std::future::ready(()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_of_a_time_are_read() {
        assert_eq!(parse_time(b"700101000100Z"), Some(60));
        assert_eq!(parse_time(b"491231235959Z"), Some(2_524_607_999));
        assert_eq!(parse_time(b"20500101000000Z"), Some(2_524_608_000));
        assert!(parse_time(b"99991231235959Z") > Some(2_524_608_000));
    }
}
