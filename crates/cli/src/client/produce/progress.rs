//! Shows on a terminal how far long input has got.

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use indicatif::{HumanCount, ProgressBar, ProgressFinish, ProgressStyle};
use rustix::fs::{FileType, fstat};

/// Input that is done within this shows nothing.
const QUIET_FOR: Duration = Duration::from_millis(500);

/// The bar is cleared when this is dropped.
#[derive(Debug)]
pub(super) struct Progress {
    /// Absent if there is to be no bar.
    show_at: Option<Instant>,
    bar: Option<ProgressBar>,
    bytes: u64,
}

impl Progress {
    pub(super) fn new() -> Self {
        let wanted = io::stderr().is_terminal() && !io::stdin().is_terminal();
        Self { show_at: wanted.then(|| Instant::now() + QUIET_FOR), bar: None, bytes: 0 }
    }

    pub(super) fn advance(&mut self, bytes: usize, records: u64) {
        self.bytes += bytes as u64;
        if self.show_at.is_some_and(|show_at| Instant::now() >= show_at) {
            let bar = self.bar.get_or_insert_with(|| new_bar(self.bytes));
            bar.set_message(HumanCount(records).to_string());
            bar.set_position(self.bytes);
        }
    }
}

fn new_bar(bytes: u64) -> ProgressBar {
    let file = fstat(io::stdin()).ok().filter(|stat| FileType::from_raw_mode(stat.st_mode).is_file());
    let (bar, template) = match file {
        Some(stat) => (
            ProgressBar::new(stat.st_size as u64),
            "{wide_bar} {bytes}/{total_bytes}, {msg} records, {eta} left",
        ),
        None => (ProgressBar::no_length(), "{bytes}, {msg} records, {bytes_per_sec}"),
    };
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    let bar = bar.with_style(style).with_finish(ProgressFinish::AndClear).with_position(bytes);
    bar.reset_eta();
    bar
}
