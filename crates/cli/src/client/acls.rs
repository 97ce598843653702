//! `anabranch acls`, after `kafka-acls.sh`.

use std::collections::BTreeMap;
use std::io::{IsTerminal, Write};

use anabranch_client::{
    Acl, AclOperation, AclSelection, Client, NewAcl, PatternType, Permission, ResourceType,
};
use anabranch_tasks::acls::{CLUSTER_NAME, check_operation};
use clap::ArgGroup;
use serde_json::{Value, json};

use super::connection::Common;
use super::failure::{Context, Result, fail};
use super::output::printable;
use super::secret;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Pattern {
    Literal,
    Prefixed,
    /// ACLs that give this name, as a literal or as a prefix
    Any,
    /// ACLs that apply to the resource of this name
    Match,
}

#[derive(Debug, clap::Args)]
#[command(group(ArgGroup::new("action").required(true)), group(ArgGroup::new("rule").multiple(true).conflicts_with("list")))]
pub(crate) struct Acls {
    /// Add ACLs
    #[arg(long, group = "action")]
    add: bool,
    /// Remove ACLs: those described or, with no principal, all on the resources
    #[arg(long, group = "action")]
    remove: bool,
    /// List ACLs: all, or those on the resources given
    #[arg(long, group = "action")]
    list: bool,

    /// A topic, or * for all; may repeat
    #[arg(long)]
    topic: Vec<String>,
    /// A group, or * for all; may repeat
    #[arg(long)]
    group: Vec<String>,
    /// A transactional id, or * for all; may repeat
    #[arg(long, value_name = "ID")]
    transactional_id: Vec<String>,
    /// The cluster
    #[arg(long)]
    cluster: bool,
    /// How the names are meant
    #[arg(long, value_enum, value_name = "TYPE", default_value = "literal", ignore_case = true)]
    resource_pattern_type: Pattern,

    /// Whom to allow, as User:NAME, User:* or Group:NAME; may repeat
    #[arg(long, group = "rule", value_name = "PRINCIPAL")]
    allow_principal: Vec<String>,
    /// Whom to deny, whatever else allows; may repeat
    #[arg(long, group = "rule", value_name = "PRINCIPAL")]
    deny_principal: Vec<String>,
    /// The IP address from which they are allowed; may repeat [default: *]
    #[arg(long, group = "rule", value_name = "HOST", requires = "allow_principal")]
    allow_host: Vec<String>,
    /// The IP address from which they are denied; may repeat [default: *]
    #[arg(long, group = "rule", value_name = "HOST", requires = "deny_principal")]
    deny_host: Vec<String>,
    /// Read, Write, Create, Delete, Alter, Describe, DescribeConfigs, AlterConfigs, IdempotentWrite or All; may repeat
    /// [default: All]
    #[arg(long, group = "rule", value_parser = parse_operation, conflicts_with_all = ["producer", "consumer"])]
    operation: Vec<AclOperation>,
    /// What a producer needs: Write, Describe and Create on the topics, and Write and Describe on the transactional ids
    #[arg(long, group = "rule", requires = "topic")]
    producer: bool,
    /// With --producer, IdempotentWrite on the cluster too, which clients no longer need
    #[arg(long, group = "rule", requires = "producer")]
    idempotent: bool,
    /// What a consumer needs: Read and Describe on the topics, and Read on the groups
    #[arg(long, group = "rule", requires_all = ["topic", "group"])]
    consumer: bool,
    /// With --list, only this principal's ACLs; may repeat
    #[arg(long, conflicts_with_all = ["add", "remove"])]
    principal: Vec<String>,
    /// Remove without asking
    #[arg(long)]
    force: bool,

    #[command(flatten)]
    common: Common,
}

fn parse_operation(text: &str) -> Result<AclOperation, &'static str> {
    let mut known = (1..=i8::MAX).filter_map(|number| AclOperation::try_from(i32::from(number)).ok());
    known.find(|known| format!("{known:?}").eq_ignore_ascii_case(&text.replace('_', ""))).ok_or(
        "expected Read, Write, Create, Delete, Alter, Describe, DescribeConfigs, AlterConfigs, IdempotentWrite or All",
    )
}

type Resource<'a> = (ResourceType, &'a str);

/// One ACL that the flags describe.
struct Rule<'a> {
    resource: Resource<'a>,
    permission: Permission,
    principal: &'a str,
    host: &'a str,
    operation: AclOperation,
}

impl Acls {
    pub(super) async fn run(self) -> Result<()> {
        if !self.list && self.resources().is_empty() {
            return fail("name a resource: --topic, --group, --transactional-id or --cluster");
        }
        let rules = self.rules()?;
        if self.add && rules.is_empty() {
            return fail("--add needs --allow-principal or --deny-principal");
        }
        if self.add && matches!(self.resource_pattern_type, Pattern::Any | Pattern::Match) {
            return fail("--add takes --resource-pattern-type literal or prefixed");
        }
        let client = self.common.connect_admin().await?;
        let (heading, acls) = if self.add {
            let acls: Vec<_> = rules.iter().map(|rule| self.new_acl(rule)).collect();
            client.create_acls(acls.clone()).await?;
            ("Adding ACLs", acls.into_iter().map(Acl::from).collect())
        } else if self.remove {
            ("Removed ACLs", self.remove(&client, &rules).await?)
        } else {
            let mut acls = list(&client, self.selections()).await?;
            acls.retain(|acl| self.principal.is_empty() || self.principal.contains(&acl.principal));
            ("Current ACLs", acls)
        };
        self.common.output.print(render(heading, &acls), acls.iter().map(to_json).collect::<Value>())
    }

    fn resources(&self) -> Vec<Resource<'_>> {
        let named = [
            (ResourceType::Topic, &self.topic),
            (ResourceType::Group, &self.group),
            (ResourceType::TransactionalId, &self.transactional_id),
        ];
        let named =
            named.into_iter().flat_map(|(kind, names)| names.iter().map(move |name| (kind, name.trim())));
        named
            .chain((self.cluster || self.idempotent).then_some((ResourceType::Cluster, CLUSTER_NAME)))
            .collect()
    }

    fn operations(&self, kind: ResourceType) -> Result<Vec<AclOperation>> {
        use AclOperation::*;
        let (producing, consuming): (&[_], &[_]) = match kind {
            ResourceType::Topic => (&[Write, Describe, Create], &[Read, Describe]),
            ResourceType::Group => (&[], &[Read]),
            ResourceType::TransactionalId => (&[Write, Describe], &[]),
            _ => (&[IdempotentWrite], &[]),
        };
        self.operation.iter().try_for_each(|operation| check_operation(kind, *operation)).or_else(fail)?;
        let mut operations = self.operation.clone();
        operations.extend(
            producing.iter().filter(|_| self.producer).chain(consuming.iter().filter(|_| self.consumer)),
        );
        operations.extend((operations.is_empty() && !self.producer && !self.consumer).then_some(All));
        operations.sort_unstable();
        operations.dedup();
        Ok(operations)
    }

    fn rules(&self) -> Result<Vec<Rule<'_>>> {
        let sides = [
            (Permission::Allow, &self.allow_principal, &self.allow_host),
            (Permission::Deny, &self.deny_principal, &self.deny_host),
        ];
        let mut rules = Vec::new();
        for resource in self.resources() {
            let operations = self.operations(resource.0)?;
            for (permission, principals, hosts) in sides {
                let hosts = hosts.iter().map(String::as_str).chain(hosts.is_empty().then_some("*"));
                for (principal, host) in
                    hosts.flat_map(|host| principals.iter().map(move |one| (one.trim(), host)))
                {
                    rules.extend(operations.iter().map(|&operation| Rule {
                        resource,
                        permission,
                        principal,
                        host,
                        operation,
                    }));
                }
            }
        }
        Ok(rules)
    }

    fn new_acl(&self, rule: &Rule<'_>) -> NewAcl {
        let acl = match rule.permission {
            Permission::Allow => NewAcl::allow(rule.principal, rule.operation),
            _ => NewAcl::deny(rule.principal, rule.operation),
        };
        let acl = match rule.resource {
            (ResourceType::Topic, name) => acl.topic(name),
            (ResourceType::Group, name) => acl.group(name),
            (ResourceType::TransactionalId, id) => acl.transactional_id(id),
            _ => return acl.host(rule.host),
        };
        if self.resource_pattern_type == Pattern::Prefixed { acl.prefixed() } else { acl }.host(rule.host)
    }

    fn select(&self, (kind, name): Resource<'_>) -> AclSelection {
        let pattern = match self.resource_pattern_type {
            Pattern::Prefixed if kind != ResourceType::Cluster => PatternType::Prefixed,
            Pattern::Literal | Pattern::Prefixed => PatternType::Literal,
            Pattern::Any => PatternType::Unspecified,
            Pattern::Match => PatternType::Match,
        };
        AclSelection::all().resource(kind, name, pattern)
    }

    /// All that is on the resources, or with none all that there is.
    fn selections(&self) -> Vec<AclSelection> {
        let selections: Vec<_> = self.resources().into_iter().map(|resource| self.select(resource)).collect();
        if selections.is_empty() { vec![AclSelection::all()] } else { selections }
    }

    async fn remove(&self, client: &Client, rules: &[Rule<'_>]) -> Result<Vec<Acl>> {
        let narrowed = |rule: &Rule<'_>| {
            let selection = self.select(rule.resource).principal(rule.principal).host(rule.host);
            selection.operation(rule.operation).permission(rule.permission)
        };
        let selections = match rules {
            [] if !self.operation.is_empty() || self.producer || self.consumer => {
                return fail("say whose ACLs to remove, with --allow-principal or --deny-principal");
            }
            [] => self.selections(),
            rules => rules.iter().map(narrowed).collect(),
        };
        if !self.force {
            let found = list(client, selections.clone()).await?;
            if !found.is_empty() && !confirm(&render("ACLs to remove", &found))? {
                return fail("nothing was removed");
            }
        }
        let removed = client.delete_acls(selections).await?;
        if removed.is_empty() {
            super::note("no ACL matches; see `anabranch acls --list`");
        }
        Ok(removed)
    }
}

async fn list(client: &Client, selections: Vec<AclSelection>) -> Result<Vec<Acl>> {
    let mut acls = Vec::new();
    let mut seen = std::collections::HashSet::new();
    for selection in selections {
        acls.extend(client.list_acls(selection).await?.into_iter().filter(|acl| seen.insert(acl.clone())));
    }
    Ok(acls)
}

fn confirm(listing: &str) -> Result<bool> {
    if !std::io::stdin().is_terminal() {
        return fail("--remove asks before it removes, and there is no terminal; give --force");
    }
    let asked = write!(std::io::stderr(), "{listing}Remove these? (y/n) ");
    Ok(asked
        .and_then(|()| secret::first_line(std::io::stdin()))
        .context("cannot ask")?
        .trim()
        .eq_ignore_ascii_case("y"))
}

/// The resource type, pattern type, operation and permission, as Kafka's tool writes them.
fn words(acl: &Acl) -> [&'static str; 4] {
    [
        acl.resource_type().as_str_name().trim_start_matches("RESOURCE_TYPE_"),
        acl.pattern_type().as_str_name().trim_start_matches("PATTERN_TYPE_"),
        acl.operation().as_str_name().trim_start_matches("ACL_OPERATION_"),
        acl.permission().as_str_name().trim_start_matches("PERMISSION_"),
    ]
}

fn render(heading: &str, acls: &[Acl]) -> String {
    let mut by_resource = BTreeMap::<_, String>::new();
    for acl @ Acl { resource_name, principal, host, .. } in acls {
        let [kind, pattern, operation, permission] = words(acl);
        let resource =
            format!("ResourcePattern(resourceType={kind}, name={resource_name}, patternType={pattern})");
        let entry = format!(
            "(principal={principal}, host={host}, operation={operation}, permissionType={permission})"
        );
        *by_resource.entry(printable(&resource)).or_default() += &format!("\t{}\n", printable(&entry));
    }
    by_resource
        .into_iter()
        .map(|(resource, entries)| format!("{heading} for resource `{resource}`:\n{entries}\n"))
        .collect()
}

fn to_json(acl: &Acl) -> Value {
    let [kind, pattern, operation, permission] = words(acl);
    json!({
        "resource_type": kind,
        "resource_name": acl.resource_name,
        "pattern_type": pattern,
        "principal": acl.principal,
        "host": acl.host,
        "operation": operation,
        "permission": permission,
    })
}
