//! `Debug` for the generated messages that hold secrets.

use std::fmt::{Debug, Formatter, Result};

use crate::v1::{CreateUserRequest, MirrorLogin, MirrorTls, SetPasswordRequest};

impl Debug for MirrorLogin {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        f.debug_struct("MirrorLogin").field("scram", &self.scram()).finish_non_exhaustive()
    }
}

impl Debug for MirrorTls {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        f.debug_struct("MirrorTls").finish_non_exhaustive()
    }
}

impl Debug for CreateUserRequest {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        f.debug_struct("CreateUserRequest").field("name", &self.name).finish_non_exhaustive()
    }
}

impl Debug for SetPasswordRequest {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        f.debug_struct("SetPasswordRequest").field("name", &self.name).finish_non_exhaustive()
    }
}

#[cfg(feature = "internal")]
impl Debug for crate::internal::Verifier {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        f.debug_struct("Verifier").field("mechanism", &self.mechanism()).finish_non_exhaustive()
    }
}
