//! Follows a stream of length-prefixed frames as it passes, and keeps none of it.

/// `N` is the size of a frame's header.
#[derive(Debug)]
pub(super) struct Framing<const N: usize> {
    length_of: fn(&[u8; N]) -> usize,
    header: [u8; N],
    header_bytes: usize,
    missing_bytes: usize,
    received_bytes: usize,
}

const HTTP2_PREFACE_BYTES: usize = 24;

impl Framing<9> {
    /// The frames of an HTTP/2 connection (RFC 9113, section 4.1). The preface passes as one of no known type.
    pub(super) fn http2() -> Self {
        let length_of = |header: &[u8; 9]| u32::from_be_bytes([0, header[0], header[1], header[2]]) as usize;
        Self { header: [u8::MAX; 9], missing_bytes: HTTP2_PREFACE_BYTES, ..Self::new(length_of) }
    }

    /// Returns how many of these bytes are the payload of DATA frames.
    pub(super) fn count_data(&mut self, bytes: &[u8]) -> usize {
        const DATA: u8 = 0;
        self.count_payload(bytes, |header| header[3] == DATA)
    }
}

impl Framing<5> {
    /// The messages of a gRPC call.
    pub(super) fn grpc() -> Self {
        Self::new(|header| u32::from_be_bytes([header[1], header[2], header[3], header[4]]) as usize)
    }

    pub(super) fn follow(&mut self, bytes: &[u8]) {
        self.count_payload(bytes, |_| true);
    }
}

impl<const N: usize> Framing<N> {
    fn new(length_of: fn(&[u8; N]) -> usize) -> Self {
        Self { length_of, header: [0; N], header_bytes: 0, missing_bytes: 0, received_bytes: 0 }
    }

    /// How much has come of the payload of a frame that is not yet whole.
    pub(super) fn unfinished_bytes(&self) -> usize {
        if self.missing_bytes > 0 { self.received_bytes } else { 0 }
    }

    fn count_payload(&mut self, mut bytes: &[u8], counts: impl Fn(&[u8; N]) -> bool) -> usize {
        let mut counted = 0;
        while !bytes.is_empty() {
            if self.missing_bytes > 0 {
                let taken = self.missing_bytes.min(bytes.len());
                self.missing_bytes -= taken;
                self.received_bytes += taken;
                if counts(&self.header) {
                    counted += taken;
                }
                bytes = &bytes[taken..];
                continue;
            }
            let taken = (N - self.header_bytes).min(bytes.len());
            self.header[self.header_bytes..][..taken].copy_from_slice(&bytes[..taken]);
            self.header_bytes += taken;
            bytes = &bytes[taken..];
            if self.header_bytes == N {
                self.header_bytes = 0;
                self.missing_bytes = (self.length_of)(&self.header);
                self.received_bytes = 0;
            }
        }
        counted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_payload_of_data_frames_counts_wherever_the_reads_end() {
        let parts: [&[u8]; 5] = [
            b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
            b"\0\0\0\x04\0\0\0\0\0",
            b"\0\0\x02\x01\x04\0\0\0\x01hh",
            b"\0\0\x03\0\0\0\0\0\x01abc",
            b"\0\x01\0\0\0\0\0\0\x01de",
        ];
        let bytes = parts.concat();
        for read_size in 1..=bytes.len() {
            let mut framing = Framing::http2();
            let data: usize = bytes.chunks(read_size).map(|read| framing.count_data(read)).sum();
            assert_eq!((data, framing.unfinished_bytes()), (5, 2), "in reads of {read_size}");
        }
    }
}
