//! Where the metadata nodes are: the addresses of `--metadata`, and those that the leader has named since.
//!
//! A broker keeps the latter in a file, so that it finds a quorum that has changed also after a restart.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anabranch_api::Result;
use tokio::sync::watch;
use tokio::task::spawn_blocking;

use crate::Running;
use crate::data_dir::sealed;

const FILE_NAME: &str = "metadata-nodes";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct MetadataNodes {
    given: Vec<String>,
    /// Empty until a leader has named its quorum.
    learned: Vec<String>,
}

impl MetadataNodes {
    pub(crate) fn new(given: &[String]) -> Self {
        Self { given: given.to_vec(), learned: Vec::new() }
    }

    /// The likeliest come first. If the two lists share none, the leader's names may be of a network that only the
    /// metadata nodes are on.
    pub(crate) fn addresses(&self) -> Vec<String> {
        let shares_names = self.learned.iter().any(|address| self.given.contains(address));
        let (first, then) =
            if shares_names { (&self.learned, &self.given) } else { (&self.given, &self.learned) };
        first.iter().chain(then.iter().filter(|address| !first.contains(address))).cloned().collect()
    }

    /// Takes the quorum's addresses from its leader, and returns whether they are news.
    pub(crate) fn learn(&mut self, addresses: &[String]) -> bool {
        let is_news = !addresses.is_empty() && self.learned != addresses;
        if is_news {
            self.learned = addresses.to_vec();
        }
        is_news
    }

    fn header(&self) -> String {
        format!("format.version=1\ngiven={}\nlearned=", self.given.join(","))
    }

    fn encode(&self) -> String {
        sealed(&format!("{}{}\n", self.header(), self.learned.join(",")))
    }

    /// A file counts only with the `--metadata` that it was written under. A copy of a cluster is given other
    /// addresses, and must not find its way back to the original.
    fn decode(&self, text: &str) -> Option<Self> {
        let learned = text.strip_prefix(&self.header())?.lines().next()?;
        let stored =
            Self { given: self.given.clone(), learned: learned.split(',').map(str::to_owned).collect() };
        (stored.encode() == text).then_some(stored)
    }

    /// There is no file while `--metadata` names every node. It blocks.
    fn store(&self, dir: &Path) -> io::Result<()> {
        let path = dir.join(FILE_NAME);
        if self.learned.iter().all(|address| self.given.contains(address)) {
            return if path.try_exists()? { fs::remove_file(path) } else { Ok(()) };
        }
        let draft = path.with_extension("new");
        let mut file = File::create(&draft)?;
        file.write_all(self.encode().as_bytes())?;
        file.sync_all()?;
        fs::rename(draft, path)?;
        File::open(dir)?.sync_all()
    }
}

/// Reads the file in `dir` into `nodes`, and keeps the file up to date until shutdown.
pub(crate) async fn remember(nodes: &watch::Sender<MetadataNodes>, dir: PathBuf, running: &mut Running) {
    let path = dir.join(FILE_NAME);
    let text = spawn_blocking(move || fs::read_to_string(path)).await.ok().and_then(io::Result::ok);
    let stored = text.and_then(|text| nodes.borrow().decode(&text));
    if let Some(stored) = stored {
        nodes.send_replace(stored);
    }
    running.spawn_until_shutdown(keep_storing(nodes.subscribe(), dir));
}

async fn keep_storing(mut nodes: watch::Receiver<MetadataNodes>, dir: PathBuf) -> Result<()> {
    while nodes.changed().await.is_ok() {
        let latest = nodes.borrow_and_update().clone();
        let target = dir.clone();
        if let Ok(Err(error)) = spawn_blocking(move || latest.store(&target)).await {
            tracing::warn!("cannot keep {} up to date: {error}", dir.join(FILE_NAME).display());
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list(addresses: &str) -> Vec<String> {
        addresses.split(',').map(str::to_owned).collect()
    }

    #[test]
    fn a_file_of_format_1_is_read_only_if_it_is_whole_and_of_the_same_flag() {
        let sample = "format.version=1\ngiven=a:1\nlearned=b:1,c:1,a:1\ncrc32c=ee76e89d\n";
        let nodes = MetadataNodes::new(&list("a:1"));
        assert_eq!(MetadataNodes { learned: list("b:1,c:1,a:1"), ..nodes.clone() }.encode(), sample);
        assert_eq!(nodes.decode(sample).unwrap().addresses(), list("b:1,c:1,a:1"));
        assert_eq!(nodes.decode(&sample.replace("b:1", "d:1")), None);
        assert_eq!(MetadataNodes::new(&list("copy:1")).decode(sample), None);
    }

    #[test]
    fn there_is_a_file_only_while_the_flag_lacks_a_node() {
        let dir = tempfile::tempdir().unwrap();
        let mut nodes = MetadataNodes::new(&list("a:1,b:1"));
        for (quorum, is_stored) in [("a:1", false), ("a:1,b:1,c:1", true), ("b:1", false)] {
            assert!(nodes.learn(&list(quorum)));
            nodes.store(dir.path()).unwrap();
            assert_eq!(dir.path().join(FILE_NAME).exists(), is_stored);
        }
        assert!(!nodes.learn(&[]));
        assert_eq!(nodes.addresses(), list("b:1,a:1"));
    }
}
