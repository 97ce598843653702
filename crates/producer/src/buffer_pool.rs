//! The buffers of delivered batches, kept for the next ones. An allocator gives large blocks back to the kernel, and
//! faulting them in again took about a sixth of a busy producer's time.

use bytes::Bytes;

/// A smaller buffer is cheap to allocate.
const MIN_BYTES: usize = 64 << 10;

#[derive(Debug, Default)]
pub(crate) struct BufferPool {
    buffers: Vec<Vec<u8>>,
    bytes: usize,
}

impl BufferPool {
    /// Keeps a batch's buffer, unless it is small or still on its way out.
    pub(crate) fn keep(&mut self, batch: Bytes) {
        if let Some(buffer) = batch.try_into_mut().ok().filter(|buffer| buffer.capacity() >= MIN_BYTES) {
            self.bytes += buffer.capacity();
            self.buffers.push(buffer.into());
        }
    }

    pub(crate) fn absorb(&mut self, other: &mut Self) {
        self.bytes += std::mem::take(&mut other.bytes);
        self.buffers.append(&mut other.buffers);
    }

    /// A buffer of just this capacity. The latest is the likeliest to be in the processor's cache.
    pub(crate) fn take(&mut self, capacity: usize) -> Vec<u8> {
        let spare = self.buffers.pop_if(|buffer| buffer.capacity() == capacity);
        spare.inspect(|_| self.bytes -= capacity).unwrap_or_else(|| Vec::with_capacity(capacity))
    }

    pub(crate) fn shrink_to(&mut self, max_bytes: usize) {
        while let Some(buffer) = self.buffers.pop_if(|_| self.bytes > max_bytes) {
            self.bytes -= buffer.capacity();
        }
    }

    #[cfg(test)]
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }
}
