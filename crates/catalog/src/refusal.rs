//! Why the registry refuses a request, by the codes of Confluent's REST API.

/// An `error_code`. Its first three digits are the HTTP status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    BadRequest = 400,
    Unauthenticated = 401,
    Forbidden = 40301,
    SubjectNotFound = 40401,
    VersionNotFound = 40402,
    SchemaNotFound = 40403,
    SubjectSoftDeleted = 40404,
    SubjectNotSoftDeleted = 40405,
    VersionSoftDeleted = 40406,
    VersionNotSoftDeleted = 40407,
    SubjectHasNoConfig = 40408,
    SubjectHasNoMode = 40409,
    Incompatible = 409,
    InvalidSchema = 42201,
    InvalidVersion = 42202,
    InvalidCompatibility = 42203,
    InvalidMode = 42204,
    NotPermitted = 42205,
    ReferenceExists = 42206,
    InvalidSubject = 42208,
    SchemaTooLarge = 42209,
    StoreFailed = 50001,
    TimedOut = 50002,
}

impl Code {
    pub fn http_status(self) -> u16 {
        let code = self as u16;
        if code < 1000 { code } else { code / 100 }
    }

    pub fn because(self, message: impl Into<String>) -> Refusal {
        Refusal { code: self, message: message.into() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub code: Code,
    pub message: String,
}
