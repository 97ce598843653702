//! The guard that each request passes before it is decoded. The tests show that the guard and the decoder agree, for
//! every API and version.

#[cfg(test)]
mod tests;

pub(crate) use anabranch_shape::*;
