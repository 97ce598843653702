//! The limit for any log on this machine: read sockets, checksum what came, and append it durably to files.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::Path;
use std::thread;
use std::time::Instant;

use anabranch_record::crc32c;

use crate::Result;
use crate::bench::clear_the_way;
use crate::payloads::payloads;

const ALIGNMENT: usize = 4096;

/// One way to do it. Which is the fastest depends on the disk.
#[derive(Clone, Copy, Debug)]
struct Way {
    /// With two or more, every core has one to read while the disk has the others' writes.
    streams_per_core: usize,
    write_bytes: usize,
    is_direct: bool,
}

const WAYS: [Way; 4] = [
    Way { streams_per_core: 2, write_bytes: 4 << 20, is_direct: true },
    Way { streams_per_core: 2, write_bytes: 1 << 20, is_direct: true },
    Way { streams_per_core: 6, write_bytes: 1 << 20, is_direct: true },
    Way { streams_per_core: 2, write_bytes: 4 << 20, is_direct: false },
];

/// Returns the most MB/s at which any way synced `bytes` in `dir`, in batches that the senders have ready. The space is
/// allocated beforehand.
pub(crate) fn run(dir: &Path, bytes: u64, batch_bytes: usize) -> Result<f64> {
    WAYS.iter().try_fold(0.0, |best: f64, way| {
        clear_the_way(bytes);
        let rate = run_one(dir, bytes, batch_bytes, *way)?;
        Ok(best.max(rate))
    })
}

fn run_one(dir: &Path, bytes: u64, batch_bytes: usize, way: Way) -> Result<f64> {
    let write_bytes = way.write_bytes;
    let batch = &payloads(1024).concat()[..batch_bytes];
    let streams = way.streams_per_core * thread::available_parallelism()?.get();
    let writes = (bytes as usize).div_ceil(streams * write_bytes);
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let prepare = |_| -> Result<_> {
        let file = tempfile::tempfile_in(dir)?;
        #[cfg(target_os = "linux")]
        {
            use rustix::fs::{FallocateFlags, OFlags, fallocate, fcntl_setfl};
            if way.is_direct {
                let _ = fcntl_setfl(&file, OFlags::DIRECT);
            }
            let _ = fallocate(&file, FallocateFlags::empty(), 0, (writes * write_bytes) as u64);
        }
        Ok((TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0, file))
    };
    let (ends, files): (Vec<_>, Vec<_>) = (0..streams)
        .map(|stream| prepare(stream).map(|(sender, socket, file)| ((sender, socket), file)))
        .collect::<Result<_>>()?;
    let start = Instant::now();
    thread::scope(|scope| {
        let mut receivers = Vec::new();
        for ((mut sender, socket), file) in ends.into_iter().zip(&files) {
            scope.spawn(move || {
                (0..writes * write_bytes / batch_bytes).try_for_each(|_| sender.write_all(batch))
            });
            receivers.push(scope.spawn(move || receive(socket, file, batch, writes, write_bytes)));
        }
        receivers
            .into_iter()
            .try_for_each(|receiver| receiver.join().map_err(|_| "the limit's thread failed")?)
    })?;
    Ok((streams * writes * write_bytes) as f64 / 1e6 / start.elapsed().as_secs_f64())
}

/// It owns the socket, so that a failure closes that and ends the sender.
fn receive(
    mut socket: TcpStream,
    mut file: &File,
    batch: &[u8],
    writes: usize,
    write_bytes: usize,
) -> Result<()> {
    let checksum = crc32c(batch);
    let mut memory = vec![0; write_bytes + ALIGNMENT];
    let padding = memory.as_ptr().addr().wrapping_neg() % ALIGNMENT;
    let buffer = &mut memory[padding..][..write_bytes];
    for _ in 0..writes {
        for received in buffer.chunks_mut(batch.len()) {
            socket.read_exact(received)?;
            if crc32c(received) != checksum {
                return Err("a batch was damaged on its way to the limit's loop".into());
            }
        }
        file.write_all(buffer)?;
        file.sync_data()?;
    }
    Ok(())
}
