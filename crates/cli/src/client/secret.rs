//! Reads a password from a file or from the terminal.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;

use rustix::termios::{LocalModes, OptionalActions, SpecialCodeIndex, tcgetattr, tcsetattr};

use super::failure::Result;
use super::text_file;

const MAX_LINE_BYTES: u64 = 64 << 10;
const INTERRUPT: u8 = 0x03;

/// The file's text, without the line ending that an editor adds.
pub(super) fn from_file(path: &Path) -> Result<String> {
    Ok(text_file::read(path)?.trim_end_matches('\n').to_owned())
}

pub(super) fn first_line(input: impl Read) -> io::Result<String> {
    let mut line = String::new();
    BufReader::new(input.take(MAX_LINE_BYTES)).read_line(&mut line)?;
    Ok(line.trim_end_matches(['\r', '\n']).to_owned())
}

/// Asks at the terminal, which does not show what is typed. Standard input stays free for records.
pub(super) fn ask(prompt: &str) -> io::Result<String> {
    let terminal = File::options().read(true).write(true).open("/dev/tty");
    let mut terminal = terminal.map_err(|_| io::Error::other("there is no terminal to ask at"))?;
    let usual = tcgetattr(&terminal)?;
    let mut hidden = usual.clone();
    // Ctrl-C ends the line and not the process, which would leave the terminal blind.
    hidden.local_modes.remove(LocalModes::ECHO | LocalModes::ISIG);
    hidden.special_codes[SpecialCodeIndex::VEOL] = INTERRUPT;
    tcsetattr(&terminal, OptionalActions::Now, &hidden)?;
    let mut line = [0; 4096];
    let read = terminal.write_all(prompt.as_bytes()).and_then(|()| terminal.read(&mut line));
    tcsetattr(&terminal, OptionalActions::Now, &usual)?;
    terminal.write_all(b"\n")?;
    match &line[..read?] {
        [.., INTERRUPT] => Err(io::Error::other("interrupted")),
        line => first_line(line),
    }
}
