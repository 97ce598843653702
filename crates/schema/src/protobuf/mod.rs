use crate::{Incompatibility, InvalidSchema, InvalidValue, Payload, Referenced};

#[derive(Debug)]
pub(crate) struct ProtobufSchema {
    text: String,
}

impl ProtobufSchema {
    pub(crate) fn parse(_: &str, _: &[Referenced<'_>]) -> Result<Self, InvalidSchema> {
        Err(InvalidSchema("this format is not supported yet".to_owned()))
    }
    pub(crate) fn text(&self) -> &str {
        &self.text
    }
    pub(crate) fn normalized(&self) -> String {
        unreachable!()
    }
    pub(crate) fn incompatibilities(&self, _: &Self) -> Vec<Incompatibility> {
        unreachable!()
    }
    pub(crate) fn check(&self, _: Payload<'_>) -> Result<(), InvalidValue> {
        unreachable!()
    }
    pub(crate) fn decode(&self, _: Payload<'_>) -> Result<String, InvalidValue> {
        unreachable!()
    }
    pub(crate) fn encode(&self, _: &str, _: &[i32]) -> Result<Vec<u8>, InvalidValue> {
        unreachable!()
    }
    pub(crate) fn serialized(&self) -> String {
        unreachable!()
    }
    pub(crate) fn find_message(&self, _: &str) -> Result<Vec<i32>, InvalidValue> {
        unreachable!()
    }
}
