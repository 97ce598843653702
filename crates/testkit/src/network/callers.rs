//! Tells which node made a connection.
//!
//! A node advertises one internal address to all the others, and every caller comes from 127.0.0.1. So the proxy
//! asks Linux: `/proc/net/tcp` gives each socket's ports and inode, and `/proc/PID/fd` a process's inodes.

use std::collections::{BTreeMap, HashMap};
use std::fs;

use crate::Node;

/// A socket's own port and its peer's.
type Ports = (u16, u16);

/// A survey can skip a socket while others open and close.
const SURVEYS: usize = 3;

#[derive(Debug, Default)]
pub(super) struct Callers {
    processes: BTreeMap<Node, u32>,
    /// The last survey, since a cut raises the question for many connections at once.
    sockets: HashMap<Ports, Node>,
}

impl Callers {
    pub(super) fn note_process(&mut self, node: Node, process_id: u32) {
        self.processes.insert(node, process_id);
        self.sockets.clear();
    }

    /// The node that has this socket open, if any has. It blocks.
    pub(super) fn take(&mut self, ports: Ports) -> Option<Node> {
        for _ in 0..SURVEYS {
            if self.sockets.contains_key(&ports) {
                break;
            }
            self.survey();
        }
        self.sockets.remove(&ports)
    }

    fn survey(&mut self) {
        let mut owners = HashMap::new();
        for (node, process_id) in &self.processes {
            let descriptors = fs::read_dir(format!("/proc/{process_id}/fd")).into_iter().flatten().flatten();
            let targets = descriptors.filter_map(|descriptor| fs::read_link(descriptor.path()).ok());
            owners.extend(targets.map(|target| (target.to_string_lossy().into_owned(), *node)));
        }
        let table = fs::read_to_string("/proc/net/tcp").expect("cuts between nodes need Linux's /proc");
        let socket = |line: &str| {
            let fields: Vec<_> = line.split_whitespace().collect();
            let port = |index: usize| u16::from_str_radix(fields.get(index)?.split_once(':')?.1, 16).ok();
            Some(((port(1)?, port(2)?), *owners.get(&format!("socket:[{}]", fields.get(9)?))?))
        };
        self.sockets = table.lines().filter_map(socket).collect();
    }
}
