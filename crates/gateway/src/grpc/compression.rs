//! gRPC's compression of request messages (<https://github.com/grpc/grpc/blob/master/doc/compression.md>).
//!
//! It is undone here and not by tonic, so that a message counts against the budget before it expands.

use std::io::{self, Read};

use anabranch_api::{Error, ErrorCode, Result};
use bytes::{BufMut, Bytes};
use flate2::bufread::{MultiGzDecoder, ZlibDecoder};
use http::{HeaderMap, HeaderName, HeaderValue};

use super::invalid;

const ENCODING: HeaderName = HeaderName::from_static("grpc-encoding");
pub(super) const ACCEPT_ENCODING: HeaderName = HeaderName::from_static("grpc-accept-encoding");
pub(super) const ACCEPTED: HeaderValue = HeaderValue::from_static("gzip,deflate,identity");

#[derive(Clone, Copy, Debug)]
pub(super) enum Encoding {
    Gzip,
    Deflate,
}

impl Encoding {
    /// Takes a request's encoding out of its headers, since the services get its messages uncompressed.
    pub(super) fn take(headers: &mut HeaderMap) -> Result<Option<Self>> {
        let Some(name) = headers.remove(ENCODING) else { return Ok(None) };
        match name.as_bytes() {
            b"identity" => Ok(None),
            b"gzip" => Ok(Some(Self::Gzip)),
            b"deflate" => Ok(Some(Self::Deflate)),
            _ => Err(Error::new(
                ErrorCode::Unsupported,
                format!("the grpc-encoding {name:?} is not supported; use gzip or deflate"),
            )),
        }
    }

    /// The size that a message expands to, or `None` if that is over `limit`. It keeps none of the output.
    pub(super) fn measure(self, compressed: &[u8], limit: usize) -> Result<Option<usize>> {
        let mut limited = self.reader(compressed).take(limit as u64 + 1);
        let len = io::copy(&mut limited, &mut io::sink()).map_err(malformed)? as usize;
        Ok((len <= limit).then_some(len))
    }

    /// The message with the prefix of one that is not compressed. `len` is what it [measured](Self::measure).
    pub(super) fn expand(self, compressed: &[u8], len: usize) -> Result<Bytes> {
        let mut message = Vec::new();
        message.put_u8(0);
        message.put_u32(len as u32);
        message.reserve_exact(len);
        self.reader(compressed).take(len as u64).read_to_end(&mut message).map_err(malformed)?;
        Ok(message.into())
    }

    fn reader(self, compressed: &[u8]) -> Box<dyn Read + '_> {
        match self {
            Self::Gzip => Box::new(MultiGzDecoder::new(compressed)),
            Self::Deflate => Box::new(ZlibDecoder::new(compressed)),
        }
    }
}

fn malformed(error: io::Error) -> Error {
    invalid(&format!("a compressed message cannot be decompressed: {error}"))
}
