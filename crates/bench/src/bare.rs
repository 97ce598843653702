//! The least that any log must do: read a socket, checksum what came, and append it to a file.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::Instant;

use anabranch_record::crc32c;

use crate::Result;
use crate::payloads::payloads;

/// Returns the MB/s at which `bytes` reached `file`, in batches that the sender has ready. If they are to be `synced`,
/// a thread syncs whatever has been appended while the loop goes on, and the time ends with its last sync.
pub(crate) fn run(file: &File, bytes: u64, batch_bytes: usize, synced: bool) -> Result<f64> {
    let batch = &payloads(1024).concat()[..batch_bytes];
    let batches = bytes.div_ceil(batch_bytes as u64);
    let checksum = crc32c(batch);
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let mut sender = TcpStream::connect(listener.local_addr()?)?;
    let socket = listener.accept()?.0;
    let start = Instant::now();
    thread::scope(|scope| -> Result<()> {
        // Owned here, so that a failure closes it and ends the sender.
        let mut socket = socket;
        let mut file = file;
        let mut buffer = vec![0; batch_bytes];
        let (appended, unsynced) = mpsc::sync_channel(1);
        scope.spawn(move || (0..batches).try_for_each(|_| sender.write_all(batch)));
        let syncer = scope.spawn(move || unsynced.iter().try_for_each(|()| file.sync_data()));
        for _ in 0..batches {
            socket.read_exact(&mut buffer)?;
            if crc32c(&buffer) != checksum {
                return Err("the bare loop read a damaged batch".into());
            }
            file.write_all(&buffer)?;
            if synced {
                // If it is full, the sync that is waiting covers this batch too.
                let _ = appended.try_send(());
            }
        }
        drop(appended);
        Ok(syncer.join().map_err(|_| "the bare loop's sync failed")??)
    })?;
    Ok((batches * batch_bytes as u64) as f64 / 1e6 / start.elapsed().as_secs_f64())
}
