//! Writes a response by hand, so that the batches in it are not copied.

use anabranch_gateway::fetch::Payload;
use bytes::{BufMut, BytesMut};

use crate::call::Endpoint;

#[derive(Debug)]
pub(crate) struct Encoder {
    /// Lengths are varints, and structures end with tagged fields.
    flexible: bool,
    payloads: Vec<Payload>,
    /// What comes after `payloads`.
    pub(crate) out: BytesMut,
}

impl Encoder {
    pub(crate) fn new(flexible: bool) -> Self {
        Self { flexible, payloads: Vec::new(), out: BytesMut::new() }
    }

    pub(crate) fn finish(mut self) -> Vec<Payload> {
        self.payloads.push(Payload::Memory(self.out.freeze()));
        self.payloads
    }

    pub(crate) fn records(&mut self, batches: &[Payload]) {
        self.length(Some(batches.iter().map(Payload::size).sum()));
        if !batches.is_empty() {
            self.payloads.push(Payload::Memory(self.out.split().freeze()));
            self.payloads.extend(batches.iter().cloned());
        }
    }

    pub(crate) fn endpoints(&mut self, brokers: &[Endpoint]) {
        self.length(Some(brokers.len()));
        for broker in brokers {
            self.out.put_i32(broker.id.0);
            self.text(Some(&broker.host));
            self.out.put_i32(broker.port);
            self.text(broker.rack.as_deref());
            self.tags([]);
        }
    }

    fn varint(&mut self, mut value: usize) {
        while value >= 0x80 {
            self.out.put_u8(value as u8 | 0x80);
            value >>= 7;
        }
        self.out.put_u8(value as u8);
    }

    /// Of a list or of bytes.
    pub(crate) fn length(&mut self, length: Option<usize>) {
        if self.flexible {
            self.varint(length.map_or(0, |length| length + 1));
        } else {
            self.out.put_i32(length.map_or(-1, |length| length as i32));
        }
    }

    pub(crate) fn text(&mut self, text: Option<&str>) {
        if self.flexible {
            self.length(text.map(str::len));
        } else {
            self.out.put_i16(text.map_or(-1, |text| text.len() as i16));
        }
        self.out.put_slice(text.unwrap_or_default().as_bytes());
    }

    /// Ends a structure. A field's tag is its place in `fields`.
    pub(crate) fn tags<const N: usize>(&mut self, fields: [Option<Vec<u8>>; N]) {
        if !self.flexible {
            return;
        }
        self.varint(fields.iter().flatten().count());
        for (tag, value) in fields.iter().enumerate().filter_map(|(tag, value)| Some((tag, value.as_ref()?)))
        {
            self.varint(tag);
            self.varint(value.len());
            self.out.put_slice(value);
        }
    }
}
