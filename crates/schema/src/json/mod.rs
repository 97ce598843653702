use crate::{Incompatibility, InvalidSchema, InvalidValue, Referenced};

#[derive(Debug)]
pub(crate) struct JsonSchema {
    text: String,
}

impl JsonSchema {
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
    pub(crate) fn check(&self, _: &[u8]) -> Result<(), InvalidValue> {
        unreachable!()
    }
    pub(crate) fn decode(&self, _: &[u8]) -> Result<String, InvalidValue> {
        unreachable!()
    }
    pub(crate) fn encode(&self, _: &str) -> Result<Vec<u8>, InvalidValue> {
        unreachable!()
    }
}
