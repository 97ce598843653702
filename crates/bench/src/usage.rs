//! What a process uses, by `/proc`, and what is in a directory.

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::Result;

/// The user and system time of all of a process's threads.
pub(crate) fn cpu_seconds(process: u32) -> Result<f64> {
    let stat = fs::read_to_string(format!("/proc/{process}/stat"))?;
    let after_name = stat.rsplit(')').next().unwrap_or_default();
    let ticks =
        after_name.split_whitespace().skip(11).take(2).map(str::parse::<u64>).sum::<Result<u64, _>>()?;
    Ok(ticks as f64 / rustix::param::clock_ticks_per_second() as f64)
}

pub(crate) fn resident_megabytes(process: u32) -> Result<f64> {
    status_megabytes(process, "VmRSS:")
}

/// The largest resident set since the last call, or since the process began.
pub(crate) fn take_peak_megabytes(process: u32) -> Result<f64> {
    let peak = status_megabytes(process, "VmHWM:")?;
    fs::write(format!("/proc/{process}/clear_refs"), "5")?;
    Ok(peak)
}

fn status_megabytes(process: u32, field: &str) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{process}/status"))?;
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_suffix("kB"));
    Ok(value.ok_or("a server has ended")?.trim().parse::<f64>()? * 1024.0 / 1e6)
}

pub(crate) fn open_files(process: u32) -> Result<f64> {
    Ok(fs::read_dir(format!("/proc/{process}/fd"))?.count() as f64)
}

/// A running server may delete any of them meanwhile.
fn files(dir: &Path) -> Vec<PathBuf> {
    let mut paths = vec![dir.to_owned()];
    let mut files = Vec::new();
    while let Some(path) = paths.pop() {
        match path.read_dir() {
            Ok(entries) => paths.extend(entries.flatten().map(|entry| entry.path())),
            Err(_) => files.push(path),
        }
    }
    files
}

pub(crate) fn disk_megabytes(dir: &Path) -> f64 {
    files(dir).iter().filter_map(|file| Some(file.metadata().ok()?.blocks() as f64 * 512.0 / 1e6)).sum()
}

/// Both systems name a directory for the topic.
fn files_of(dir: &Path, topic: &str) -> impl Iterator<Item = PathBuf> {
    files(dir).into_iter().filter(move |file| {
        file.parent().and_then(Path::file_name).is_some_and(|name| name.to_string_lossy().contains(topic))
    })
}

pub(crate) fn file_names(dir: &Path, topic: &str) -> Vec<OsString> {
    files_of(dir, topic).filter_map(|file| Some(file.file_name()?.to_owned())).collect()
}

/// Drops a topic's files from the page cache, if they have been synced.
pub(crate) fn evict(dir: &Path, topic: &str) -> Result<()> {
    let opened: Vec<_> = files_of(dir, topic).flat_map(fs::File::open).collect();
    if opened.is_empty() {
        return Err(format!("{} has no files of {topic} to evict", dir.display()).into());
    }
    Ok(opened.iter().try_for_each(|file| rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed))?)
}
