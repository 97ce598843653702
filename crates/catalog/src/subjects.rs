//! What a subject may be called, and which topic it belongs to.

use crate::{Code, Refusal};

pub const MAX_SUBJECT_BYTES: usize = 512;
/// Clients may put the name of Confluent's default context before a subject's.
const DEFAULT_CONTEXT: &str = ":.:";

/// The subject's own name.
pub fn parse(name: &str) -> Result<&str, Refusal> {
    let name = name.strip_prefix(DEFAULT_CONTEXT).unwrap_or(name);
    let fault = if name.is_empty() {
        "A subject's name may not be empty.".to_owned()
    } else if name.len() > MAX_SUBJECT_BYTES {
        format!("A subject's name may have at most {MAX_SUBJECT_BYTES} bytes, and this has {}.", name.len())
    } else if name.chars().any(char::is_control) {
        format!("A subject's name may hold no control character, and {name:?} does.")
    } else if matches!(name, "." | ".." | "*") {
        format!("A subject may not be called {name:?}.")
    } else if name.starts_with(":.") {
        format!("The subject {name:?} names a context, and only the default context is supported.")
    } else {
        return Ok(name);
    };
    Err(Code::InvalidSubject.because(fault))
}

pub fn for_values(topic: &str) -> String {
    format!("{topic}-value")
}

pub fn for_keys(topic: &str) -> String {
    format!("{topic}-key")
}

/// The topic whose ACLs apply to a subject. A subject that is not named after a topic counts as a topic of its own name.
pub fn topic_of(subject: &str) -> &str {
    let topic = subject.strip_suffix("-value").or_else(|| subject.strip_suffix("-key"));
    topic.filter(|topic| !topic.is_empty()).unwrap_or(subject)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subject_follows_its_topic_or_its_own_name() {
        let subjects = ["orders-value", "orders-key", "a-key-value", "shop.Order", "-value"];
        assert_eq!(subjects.map(topic_of), ["orders", "orders", "a-key", "shop.Order", "-value"]);
    }

    #[test]
    fn only_the_default_context_is_taken() {
        assert_eq!(parse(":.:orders-value"), Ok("orders-value"));
        assert_eq!(parse("shop/customer.proto"), Ok("shop/customer.proto"));
        for name in ["", ":.:", ":.eu:orders-value", "a\nb", "..", &"a".repeat(513)] {
            assert_eq!(parse(name).unwrap_err().code, Code::InvalidSubject, "{name:?}");
        }
    }
}
