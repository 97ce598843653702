//! A Java program that is set up by a file of properties: Kafka Streams, Kafka Connect or MirrorMaker.

use std::fs;
use std::path::Path;

use anabranch_testkit::{Process, in_repository};

use super::libraries::java;

/// Starts `class` from a folder of `target/clients`. Its properties and its log are `NAME.*` in `dir`.
pub(super) fn start(
    folder: &str,
    class: &str,
    dir: &Path,
    name: &str,
    properties: &str,
    rest: &[&str],
) -> Process {
    let installed = in_repository("target/clients").join(folder);
    let file = dir.join(format!("{name}.properties"));
    fs::write(&file, properties).unwrap();
    let mut command = java(&format!("{0}/classes:{0}/libs/*", installed.display()));
    // A JVM that is killed leaves behind the native libraries that it unpacked.
    command.arg(format!("-Djava.io.tmpdir={}", dir.display()));
    command.args(["-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", class]).arg(file).args(rest);
    Process::spawn(&mut command, &dir.join(format!("{name}.log")))
}
