//! A record, and its form in the drivers' line protocol.

use std::time::{SystemTime, UNIX_EPOCH};

type Field = Option<Vec<u8>>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Record {
    /// `None` leaves it to the producer.
    pub(crate) partition: Option<i32>,
    pub(crate) timestamp_ms: i64,
    pub(crate) key: Field,
    pub(crate) value: Field,
    pub(crate) headers: Vec<(String, Field)>,
}

impl Record {
    pub(crate) fn new(key: Option<&[u8]>, value: Option<&[u8]>) -> Self {
        Self {
            partition: None,
            timestamp_ms: SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() as i64,
            key: key.map(Vec::from),
            value: value.map(Vec::from),
            headers: Vec::new(),
        }
    }

    /// Each number as text, for the partition that is its remainder by `partitions`.
    pub(crate) fn numbered(numbers: impl IntoIterator<Item = i32>, partitions: i32) -> Vec<Self> {
        let record = |number: i32| Self {
            partition: Some(number % partitions),
            ..Self::new(None, Some(number.to_string().as_bytes()))
        };
        numbers.into_iter().map(record).collect()
    }

    pub(crate) fn number(&self) -> i32 {
        str::from_utf8(self.value.as_ref().unwrap()).unwrap().parse().unwrap()
    }

    pub(crate) fn encode(&self) -> String {
        let hex = |field: Option<&[u8]>| match field {
            Some(bytes) => bytes.iter().map(|byte| format!("{byte:02x}")).collect(),
            None => "-".to_owned(),
        };
        let partition = self.partition.map_or("-".to_owned(), |partition| partition.to_string());
        let headers = self.headers.iter().flat_map(|(name, value)| [Some(name.as_bytes()), value.as_deref()]);
        let fields: Vec<_> =
            [self.key.as_deref(), self.value.as_deref()].into_iter().chain(headers).map(hex).collect();
        format!("{partition},{},{}", self.timestamp_ms, fields.join(","))
    }

    pub(crate) fn decode(text: &str) -> Self {
        let bytes = |hex: &str| -> Field {
            let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
            (hex != "-").then(|| (0..hex.len()).step_by(2).map(byte).collect())
        };
        let items: Vec<_> = text.split(',').collect();
        let header = |pair: &[&str]| (String::from_utf8(bytes(pair[0]).unwrap()).unwrap(), bytes(pair[1]));
        Self {
            partition: Some(items[0].parse().unwrap()),
            timestamp_ms: items[1].parse().unwrap(),
            key: bytes(items[2]),
            value: bytes(items[3]),
            headers: items[4..].chunks(2).map(header).collect(),
        }
    }
}
