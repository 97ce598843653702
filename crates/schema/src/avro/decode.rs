//! Shows a value as JSON.

use super::types::Type;
use super::walk::Sink;
use crate::tree::write_quoted;

#[derive(Default)]
pub(super) struct JsonWriter(String);

impl JsonWriter {
    pub(super) fn finish(self) -> String {
        self.0
    }

    fn quote(&mut self, text: impl Iterator<Item = char>) {
        write_quoted(&mut self.0, text).expect("a String takes any text");
    }
}

impl Sink for JsonWriter {
    fn token(&mut self, token: &str) {
        self.0.push_str(token);
    }

    fn integer(&mut self, value: i64) {
        self.token(&value.to_string());
    }

    fn float(&mut self, value: f32) {
        // Widened to a double, 0.1 would be shown as 0.10000000149011612.
        if value.is_finite() { self.token(&format!("{value:?}")) } else { self.double(value.into()) }
    }

    fn double(&mut self, value: f64) {
        match value {
            f64::INFINITY => self.string("Infinity"),
            f64::NEG_INFINITY => self.string("-Infinity"),
            _ if value.is_nan() => self.string("NaN"),
            _ => self.token(&format!("{value:?}")),
        }
    }

    fn string(&mut self, text: &str) {
        self.quote(text.chars());
    }

    fn bytes(&mut self, bytes: &[u8], of: &Type) {
        match of.decimal() {
            Some(decimal) => self.string(&decimal.format(bytes)),
            // As in Avro's own JSON, each byte is the character with its number.
            None => self.quote(bytes.iter().copied().map(char::from)),
        }
    }

    fn size(&self) -> usize {
        self.0.len()
    }
}
