//! The users, and changes to them.

use anabranch_client::{ScramMechanism, User};
use askama::Template;
use axum::Extension;

use super::{PAGE_ROWS, page};
use crate::format;
use crate::lists::{Column, Key, Pager, Search, Sorting};
use crate::page::{Answer, Failure, Page, invalid};
use crate::params::{Link, Params};
use crate::sessions::Visitor;

const COLUMNS: [Column<User>; 1] = [("name", |user| Key::name(&user.name))];

#[derive(Template)]
#[template(path = "access/users.html")]
struct Users<'a> {
    params: &'a Params,
    users: Vec<User>,
    sorting: Sorting,
    pager: Pager,
}

impl Users<'_> {
    fn mechanisms(&self, user: &User) -> String {
        format::list(user.credentials.iter().map(|credential| match credential.mechanism() {
            ScramMechanism::Sha256 => "SCRAM-SHA-256",
            ScramMechanism::Sha512 => "SCRAM-SHA-512",
            _ => format::UNKNOWN,
        }))
    }
}

pub(crate) async fn list(Extension(visitor): Extension<Visitor>, params: Params) -> Answer {
    let search = Search::of(&params);
    let mut users = visitor.client.list_users().await?;
    users.retain(|user| search.matches(&user.name));
    let link = Link::to("/users").keeping(&params, &["search"]);
    let sorting = Sorting::apply(&mut users, &COLUMNS, &params, &link)?;
    let pager = Pager::cut(&mut users, ("users", PAGE_ROWS), (&params, "page"), &sorting.link())?;
    page(&visitor, "Users", &Users { params: &params, users, sorting, pager }).after(&params).answer()
}

#[derive(Template)]
#[template(path = "access/password.html")]
struct PasswordForm<'a> {
    name: &'a str,
    is_new: bool,
    is_own: bool,
}

fn password_page(visitor: &Visitor, params: &Params, is_new: bool) -> Page {
    let name = params.text("name");
    page(visitor, "Users", &PasswordForm { name, is_new, is_own: visitor.user.as_deref() == Some(name) })
}

fn password(params: &Params) -> Result<&str, Failure> {
    if !params.is("password-again", params.text("password")) {
        return Err(invalid("Nothing was changed, since the two passwords differ."));
    }
    Ok(params.text("password"))
}

pub(crate) async fn create_form(Extension(visitor): Extension<Visitor>, params: Params) -> Answer {
    password_page(&visitor, &params, true).answer()
}

pub(crate) async fn create(Extension(visitor): Extension<Visitor>, params: Params) -> Answer {
    let create = async {
        visitor.client.create_user(params.text("name").trim(), password(&params)?).await?;
        Ok(Link::to("/users").with("done", "user-created"))
    };
    let outcome = create.await;
    password_page(&visitor, &params, true).unless(outcome)
}

pub(crate) async fn password_form(Extension(visitor): Extension<Visitor>, params: Params) -> Answer {
    password_page(&visitor, &params, false).answer()
}

pub(crate) async fn set_password(Extension(visitor): Extension<Visitor>, params: Params) -> Answer {
    let set = async {
        visitor.client.set_password(params.text("name"), password(&params)?).await?;
        Ok(Link::to("/users").with("done", "password-set"))
    };
    let outcome = set.await;
    password_page(&visitor, &params, false).unless(outcome)
}

#[derive(Template)]
#[template(path = "access/delete-user.html")]
struct Delete<'a> {
    name: &'a str,
}

fn delete_page(visitor: &Visitor, params: &Params) -> Page {
    page(visitor, "Users", &Delete { name: params.text("name") })
}

pub(crate) async fn delete_form(Extension(visitor): Extension<Visitor>, params: Params) -> Answer {
    delete_page(&visitor, &params).answer()
}

pub(crate) async fn delete(Extension(visitor): Extension<Visitor>, params: Params) -> Answer {
    let delete = async {
        params.confirm(params.text("name").trim())?;
        visitor.client.delete_user(params.text("name")).await?;
        Ok(Link::to("/users").with("done", "user-deleted"))
    };
    let outcome = delete.await;
    delete_page(&visitor, &params).unless(outcome)
}
