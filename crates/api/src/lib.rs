//! Anabranch API.
