//! Says on stderr what a command is waiting for.

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio::time::sleep;

use super::output::{note, printable};

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// The least time between two lines in a log.
const LINE_INTERVAL: Duration = Duration::from_secs(5);

/// One line that changes on a terminal, and elsewhere a new line now and then.
#[derive(Default)]
pub(super) struct Progress {
    spinner: Option<ProgressBar>,
    last: Option<(Instant, String)>,
}

impl Progress {
    pub(super) async fn show_and_pause(&mut self, line: String) {
        if io::stderr().is_terminal() {
            let style = || {
                ProgressStyle::with_template("{spinner} {elapsed} {wide_msg}").expect("the template is valid")
            };
            let new = || ProgressBar::new_spinner().with_style(style()).with_finish(ProgressFinish::AndClear);
            let spinner = self.spinner.get_or_insert_with(new);
            spinner.set_message(printable(&line));
            spinner.tick();
        } else if self.last.as_ref().is_none_or(|(at, last)| *last != line && at.elapsed() >= LINE_INTERVAL) {
            note(&line);
            self.last = Some((Instant::now(), line));
        }
        sleep(POLL_INTERVAL).await;
    }
}
