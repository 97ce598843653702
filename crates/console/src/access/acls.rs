//! The ACLs, and changes to them. Forms and links name each choice as Kafka's tool does, such as `DescribeConfigs`.

use std::fmt::Debug;

use anabranch_client::{Acl, AclOperation, AclSelection, NewAcl, PatternType, Permission, ResourceType};
use anabranch_tasks::acls::{CLUSTER_NAME, check_operation};
use askama::Template;
use axum::Extension;
use axum::http::StatusCode;

use super::{PAGE_ROWS, page};
use crate::lists::{Column, Key, Pager, Search, Sorting};
use crate::page::{Answer, Failure, Page, invalid};
use crate::params::{Link, Params};
use crate::sessions::Visitor;

const PERMISSIONS: [Permission; 2] = [Permission::Allow, Permission::Deny];
const PATTERNS: [PatternType; 2] = [PatternType::Literal, PatternType::Prefixed];
const RESOURCES: [ResourceType; 4] =
    [ResourceType::Topic, ResourceType::Group, ResourceType::TransactionalId, ResourceType::Cluster];
const OPERATIONS: [AclOperation; 11] = {
    use AclOperation::*;
    [
        Read,
        Write,
        Create,
        Delete,
        Alter,
        Describe,
        DescribeConfigs,
        AlterConfigs,
        IdempotentWrite,
        ClusterAction,
        All,
    ]
};
const COLUMNS: [Column<Acl>; 4] = [
    ("principal", |acl| Key::name(&acl.principal)),
    ("permission", |acl| Key::name(word(acl.permission()))),
    ("operation", |acl| Key::name(word(acl.operation()))),
    ("resource", |acl| Key::name(resource(acl))),
];

fn word(choice: impl Debug) -> String {
    format!("{choice:?}")
}

fn choose<T: Debug + Copy>(choices: &[T], given: &str, what: &str) -> Result<T, Failure> {
    let found = choices.iter().find(|choice| word(choice) == given);
    found.copied().ok_or_else(|| invalid(format!("The {what} is one of {choices:?}, and {given:?} is not.")))
}

fn resource(acl: &Acl) -> String {
    let pattern = if acl.pattern_type() == PatternType::Prefixed { " names that begin with" } else { "" };
    format!("{:?}{pattern} {}", acl.resource_type(), acl.resource_name)
}

/// The fields that name an ACL in a link or a form.
fn fields(acl: &Acl) -> [(&'static str, String); 7] {
    [
        ("principal", acl.principal.clone()),
        ("permission", word(acl.permission())),
        ("operation", word(acl.operation())),
        ("resource", word(acl.resource_type())),
        ("pattern", word(acl.pattern_type())),
        ("name", acl.resource_name.clone()),
        ("host", acl.host.clone()),
    ]
}

#[derive(Template)]
#[template(path = "access/acls.html")]
struct Acls<'a> {
    params: &'a Params,
    acls: Vec<Acl>,
    sorting: Sorting,
    pager: Pager,
}

impl Acls<'_> {
    fn delete_link(&self, acl: &Acl) -> Link {
        fields(acl).into_iter().fold(Link::to("/acls/delete"), |link, (name, value)| link.with(name, value))
    }
}

pub(crate) async fn list(Extension(visitor): Extension<Visitor>, params: Params) -> Answer {
    let search = Search::of(&params);
    let mut acls = visitor.client.list_acls(AclSelection::all()).await?;
    let own = format!("User:{}", params.text("user"));
    acls.retain(|acl| !params.has("user") || acl.principal == own || acl.principal == "User:*");
    acls.retain(|acl| fields(acl).iter().any(|(_, value)| search.matches(value)));
    acls.sort_by_cached_key(|acl| (acl.principal.clone(), resource(acl)));
    let link = Link::to("/acls").keeping(&params, &["search", "user"]);
    let sorting = Sorting::apply(&mut acls, &COLUMNS, &params, &link)?;
    let pager = Pager::cut(&mut acls, ("ACLs", PAGE_ROWS), (&params, "page"), &sorting.link())?;
    page(&visitor, "ACLs", &Acls { params: &params, acls, sorting, pager }).after(&params).answer()
}

#[derive(Template)]
#[template(path = "access/create-acls.html")]
struct Create<'a> {
    params: &'a Params,
}

impl Create<'_> {
    fn is_chosen(&self, field: &str, choice: impl Debug) -> bool {
        self.params.all(field).contains(&word(choice).as_str())
    }
}

pub(crate) async fn create_form(Extension(visitor): Extension<Visitor>, params: Params) -> Answer {
    page(&visitor, "ACLs", &Create { params: &params }).answer()
}

pub(crate) async fn create(Extension(visitor): Extension<Visitor>, params: Params) -> Answer {
    let create = async {
        let acls = params.all("operation").into_iter().map(|operation| new_acl(&params, operation));
        let acls = acls.collect::<Result<Vec<_>, _>>()?;
        if acls.is_empty() {
            return Err(invalid("Choose at least one operation."));
        }
        visitor.client.create_acls(acls).await?;
        Ok(Link::to("/acls").with("search", params.text("principal").trim()).with("done", "acls-created"))
    };
    let outcome = create.await;
    page(&visitor, "ACLs", &Create { params: &params }).unless(outcome)
}

fn new_acl(params: &Params, operation: &str) -> Result<NewAcl, Failure> {
    let operation = choose(&OPERATIONS, operation, "operation")?;
    let kind = choose(&RESOURCES, params.text("resource"), "resource type")?;
    check_operation(kind, operation).map_err(|why| invalid(why + "."))?;
    let principal = params.text("principal").trim();
    if principal.starts_with("User: ") || principal.starts_with("Group: ") {
        return Err(invalid("The principal has a space after its colon, so the ACL would apply to nobody."));
    }
    let acl = match choose(&PERMISSIONS, params.text("permission"), "permission")? {
        Permission::Allow => NewAcl::allow(principal, operation),
        _ => NewAcl::deny(principal, operation),
    };
    let acl = match (kind, params.text("name").trim()) {
        (ResourceType::Topic, name) => acl.topic(name),
        (ResourceType::Group, name) => acl.group(name),
        (ResourceType::TransactionalId, name) => acl.transactional_id(name),
        (_, "" | CLUSTER_NAME) => acl,
        _ => return Err(invalid("An ACL on the cluster needs no name. Leave it empty.")),
    };
    let acl = match choose(&PATTERNS, params.text("pattern"), "pattern")? {
        PatternType::Prefixed if params.text("name").trim().ends_with('*') => {
            return Err(invalid("A prefix needs no * at its end, which would have to match as it stands."));
        }
        PatternType::Prefixed => acl.prefixed(),
        _ => acl,
    };
    Ok(if params.has("host") { acl.host(params.text("host").trim()) } else { acl })
}

#[derive(Template)]
#[template(path = "access/delete-acl.html")]
struct Delete<'a> {
    acl: &'a Acl,
}

/// The ACL that all of [`fields`] name.
async fn find(visitor: &Visitor, params: &Params) -> Result<Acl, Failure> {
    let candidates =
        visitor.client.list_acls(AclSelection::all().principal(params.text("principal"))).await?;
    let is_named = |acl: &Acl| fields(acl).iter().all(|(name, value)| params.is(name, value));
    let gone =
        || Failure::new(StatusCode::NOT_FOUND, "There is no such ACL. It may have been deleted already.");
    candidates.into_iter().find(is_named).ok_or_else(gone)
}

fn delete_page(visitor: &Visitor, acl: &Acl) -> Page {
    page(visitor, "ACLs", &Delete { acl })
}

pub(crate) async fn delete_form(Extension(visitor): Extension<Visitor>, params: Params) -> Answer {
    delete_page(&visitor, &find(&visitor, &params).await?).answer()
}

pub(crate) async fn delete(Extension(visitor): Extension<Visitor>, params: Params) -> Answer {
    let acl = find(&visitor, &params).await?;
    let delete = async {
        params.confirm("yes")?;
        visitor.client.delete_acls([AclSelection::exactly(acl.clone())]).await?;
        Ok(Link::to("/acls").with("done", "acl-deleted"))
    };
    let outcome = delete.await;
    delete_page(&visitor, &acl).unless(outcome)
}
