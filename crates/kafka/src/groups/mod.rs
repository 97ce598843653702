//! Groups and their offsets.

use crate::apis::Api;

pub(crate) const APIS: &[Api] = &[];
