//! A request's fields, and the links that carry them.

use std::fmt::{self, Display};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::str::FromStr;

use axum::body::Bytes;
use axum::extract::{FromRequest, Request};
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Redirect, Response};

use crate::page::{Failure, invalid};

const MAX_FIELDS: usize = 1000;

/// The query of a `GET`, or the form of a `POST`. It may hold a password, so it has no `Debug`.
#[derive(Clone, Default, Hash)]
pub(crate) struct Params(Vec<(String, String)>);

impl<S: Send + Sync> FromRequest<S> for Params {
    type Rejection = Failure;

    async fn from_request(mut request: Request, state: &S) -> Result<Self, Failure> {
        // A form is read before its handler runs, and one that was held stands in for a query.
        if let Some(params) = request.extensions_mut().remove() {
            return Ok(params);
        }
        let encoded = if request.method() == Method::POST {
            let body = Bytes::from_request(request, state).await;
            body.map_err(|refusal| {
                Failure::new(refusal.status(), "The form is too large, or was cut short.")
            })?
        } else {
            request.uri().query().unwrap_or_default().to_owned().into()
        };
        let fields = Vec::from_iter(form_urlencoded::parse(&encoded).into_owned().take(MAX_FIELDS + 1));
        if fields.len() > MAX_FIELDS {
            return Err(invalid(format!("A request may have {MAX_FIELDS} fields.")));
        }
        Ok(Self(fields))
    }
}

impl Params {
    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.0.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    /// Every value of a field that repeats, as check boxes do.
    pub(crate) fn all(&self, name: &str) -> Vec<&str> {
        self.0.iter().filter(|(key, _)| key == name).map(|(_, value)| value.as_str()).collect()
    }

    pub(crate) fn without(mut self, name: &str) -> Self {
        self.0.retain(|(key, _)| key != name);
        self
    }

    /// About how much memory it takes.
    pub(crate) fn bytes(&self) -> usize {
        self.0.iter().map(|field| size_of_val(field) + field.0.len() + field.1.len()).sum()
    }

    /// Empty if it is missing.
    pub(crate) fn text(&self, name: &str) -> &str {
        self.get(name).unwrap_or_default()
    }

    pub(crate) fn is(&self, name: &str, value: &str) -> bool {
        self.text(name) == value
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        !self.text(name).is_empty()
    }

    /// `None` if it is missing or blank.
    pub(crate) fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>, Failure> {
        let text = self.text(name).trim();
        let refuse =
            |_| invalid(format!("The {name} must be a whole number within range, and {text:?} is not."));
        (!text.is_empty()).then(|| crate::format::without_commas(text).parse().map_err(refuse)).transpose()
    }

    pub(crate) fn required<T: FromStr>(&self, name: &str) -> Result<T, Failure> {
        self.number(name)?.ok_or_else(|| invalid(format!("Give the {name}.")))
    }

    /// The fields of a text area that has one `NAME=VALUE` on each line.
    pub(crate) fn pairs(&self, name: &str) -> Result<Vec<(&str, &str)>, Failure> {
        let lines = self.text(name).lines().filter(|line| !line.trim().is_empty());
        let pairs = lines.map(|line| match line.split_once('=') {
            Some((name, value)) => Ok((name.trim(), value)),
            None => Err(invalid(format!("Each line of the {name} is NAME=VALUE, and {line:?} is not."))),
        });
        pairs.collect()
    }

    /// A destructive change is made only with what its confirmation page asks for.
    pub(crate) fn confirm(&self, wanted: &str) -> Result<(), Failure> {
        if self.text("confirm").trim() == wanted {
            return Ok(());
        }
        Err(invalid(format!("Nothing was changed, since the confirmation was not {wanted:?}.")))
    }

    /// A change is made only while what its page showed still holds. `present` is the [`digest`] of that.
    pub(crate) fn check_shown(&self, present: &str, what: &str) -> Result<(), Failure> {
        if self.is("shown", present) {
            return Ok(());
        }
        let message =
            format!("Nothing was changed, since {what} changed after the page was made. Look again.");
        Err(Failure::new(StatusCode::CONFLICT, message))
    }
}

/// Stands for a value in a form.
pub(crate) fn digest(value: impl Hash) -> String {
    format!("{:x}", BuildHasherDefault::<DefaultHasher>::new().hash_one(value))
}

/// An address within the console.
#[derive(Clone, Debug)]
pub(crate) struct Link(String);

impl Link {
    pub(crate) fn to(path: &'static str) -> Self {
        Self(path.to_owned())
    }

    /// The path of a request that one of the console's routes matched.
    pub(crate) fn at(path: &str) -> Self {
        Self(path.to_owned())
    }

    /// A group's name may be anything, `..` too, so it is never part of a path.
    pub(crate) fn group(name: &str) -> Self {
        Self::to("/group").with("name", name)
    }

    pub(crate) fn mirror(name: &str) -> Self {
        Self::to("/mirror").with("name", name)
    }

    pub(crate) fn subject(name: &str) -> Self {
        Self::to("/subject").with("name", name)
    }

    pub(crate) fn topic(name: &str) -> Self {
        Self::to("/topics").then(name)
    }

    /// Adds to the path, before there are fields.
    pub(crate) fn then(mut self, segment: impl Display) -> Self {
        self.0.push('/');
        self.0.extend(form_urlencoded::byte_serialize(segment.to_string().as_bytes()));
        self
    }

    /// Adds a field, unless it is empty.
    pub(crate) fn with(mut self, name: &str, value: impl Display) -> Self {
        let value = value.to_string();
        if !value.is_empty() {
            self.0.push(if self.0.contains('?') { '&' } else { '?' });
            self.0 += &form_urlencoded::Serializer::new(String::new()).append_pair(name, &value).finish();
        }
        self
    }

    pub(crate) fn keeping(self, params: &Params, names: &[&str]) -> Self {
        names.iter().fold(self, |link, name| link.with(name, params.text(name)))
    }

    pub(crate) fn redirect(&self) -> Response {
        Redirect::to(&self.0).into_response()
    }
}

impl Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
