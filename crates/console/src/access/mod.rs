//! Who may do what, and how fast: what the pages of users, ACLs, quotas and the audit trail share.

pub(crate) mod acls;
pub(crate) mod audit;
pub(crate) mod quotas;
pub(crate) mod users;

use askama::Template;

use crate::page::{Page, Section};
use crate::sessions::Visitor;

const TABS: [(&str, &str); 4] =
    [("/users", "Users"), ("/acls", "ACLs"), ("/quotas", "Quotas"), ("/audit", "Audit")];
const PAGE_ROWS: usize = 50;

#[derive(Template)]
#[template(path = "access/heading.html")]
struct Heading<'a, T: Template> {
    tab: &'a str,
    authenticates: bool,
    body: &'a T,
}

/// Puts the tabs above `body`.
fn page(visitor: &Visitor, tab: &str, body: &impl Template) -> Page {
    Page::new(tab, Section::Access, &Heading { tab, authenticates: visitor.user.is_some(), body })
}
