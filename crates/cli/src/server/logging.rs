//! A server's log, as text or as one JSON object a line.

use std::io::{IsTerminal, Write};
use std::sync::OnceLock;

use anabranch_api::Error;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// The target of the ready line in JSON, which no level hides.
const READY: &str = "ready";

static FORMAT: OnceLock<Format> = OnceLock::new();

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Level {
    Error,
    Warn,
    Info,
    Debug,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, clap::Args)]
pub(super) struct Logging {
    /// The least severe messages to log, on standard error [default: info; warn for dev]
    #[arg(long, env = "ANABRANCH_LOG_LEVEL", value_name = "LEVEL")]
    log_level: Option<Level>,

    /// The form of the log
    #[arg(long, env = "ANABRANCH_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    log_format: Format,
}

impl Logging {
    pub(super) fn start(self, default: LevelFilter) {
        let ours = self.log_level.map_or(default, |level| match level {
            Level::Error => LevelFilter::ERROR,
            Level::Warn => LevelFilter::WARN,
            Level::Info => LevelFilter::INFO,
            Level::Debug => LevelFilter::DEBUG,
        });
        // Libraries report as errors what we handle, such as a peer that is down.
        let libraries = if ours == LevelFilter::DEBUG { LevelFilter::INFO } else { LevelFilter::OFF };
        let filter = Targets::new().with_default(libraries).with_target("anabranch", ours);
        let output = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
        let output = match FORMAT.get_or_init(|| self.log_format) {
            Format::Text => output.with_ansi(std::io::stderr().is_terminal()).boxed(),
            Format::Json => output.json().flatten_event(true).boxed(),
        };
        tracing_subscriber::registry().with(output).with(filter.with_target(READY, LevelFilter::INFO)).init();
        super::variables::warn_of_misspellings();
    }
}

/// Prints the ready line. A collector of JSON reads both streams as one, so there it is an entry of the log.
pub(super) fn announce(line: &str) {
    if FORMAT.get() == Some(&Format::Json) {
        tracing::info!(target: READY, "{line}");
    } else {
        // A server outlives whoever was reading its output.
        let _ = writeln!(std::io::stdout(), "{line}");
    }
}

/// The same for the error that ends a server.
pub(super) fn exit_if_json(error: &Error) {
    if FORMAT.get() == Some(&Format::Json) {
        tracing::error!("{}", error.message());
        std::process::exit(1);
    }
}
