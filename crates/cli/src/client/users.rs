//! `anabranch users`.

use std::io::IsTerminal;
use std::path::PathBuf;

use anabranch_client::{Credential, ScramMechanism};
use clap::ArgGroup;
use serde_json::{Value, json};

use super::connection::Common;
use super::failure::{Context, Result, fail};
use super::output::{Table, joined, printable};
use super::secret;

#[derive(Debug, clap::Args)]
#[command(group(ArgGroup::new("action").required(true)))]
pub(crate) struct Users {
    /// List the users, with the mechanisms that each has a credential for
    #[arg(long, group = "action")]
    list: bool,
    /// Create a user, who may do nothing until `anabranch acls` allows it
    #[arg(long, group = "action", value_name = "NAME")]
    create: Option<String>,
    /// Change a user's password
    #[arg(long, group = "action", value_name = "NAME")]
    set_password: Option<String>,
    /// Delete a user, and end its connections
    #[arg(long, group = "action", value_name = "NAME")]
    delete: Option<String>,
    /// Show who the cluster takes you for
    #[arg(long, group = "action")]
    whoami: bool,
    /// A file that holds the new password [default: the first line of standard input, or ask at a terminal]
    #[arg(long, value_name = "FILE", conflicts_with_all = ["list", "delete", "whoami"])]
    new_password_file: Option<PathBuf>,

    #[command(flatten)]
    common: Common,
}

impl Users {
    pub(super) async fn run(self) -> Result<()> {
        let client = self.common.connect_admin().await?;
        let output = self.common.output;
        let done = |what: &str, name: &str| {
            output.print(format!("{what} user {}.\n", printable(name)), json!({ "user": name }))
        };
        if let Some(name) = &self.create {
            client.create_user(name, &self.new_password(name)?).await?;
            done("Created", name)
        } else if let Some(name) = &self.set_password {
            client.set_password(name, &self.new_password(name)?).await?;
            done("Changed the password of", name)
        } else if let Some(name) = &self.delete {
            client.delete_user(name).await?;
            done("Deleted", name)
        } else if self.whoami {
            let caller = client.describe_caller().await?;
            let json = json!({ "principal": caller.principal, "authenticated": caller.authenticated, "groups": caller.groups });
            let principals = [&caller.principal].into_iter().chain(&caller.groups);
            output.print(principals.map(|principal| printable(principal) + "\n").collect::<String>(), json)
        } else {
            let mut table = Table::new(&["USER", "MECHANISMS"]).narrow();
            let mut json = Vec::new();
            for user in client.list_users().await? {
                table.row(&[&user.name, &joined(user.credentials.iter().map(mechanism), ",")]);
                let credentials = user
                    .credentials
                    .iter()
                    .map(|one| json!({ "mechanism": mechanism(one), "iterations": one.iterations }));
                json.push(json!({ "user": user.name, "credentials": credentials.collect::<Value>() }));
            }
            output.print(table.render(), json)
        }
    }

    fn new_password(&self, name: &str) -> Result<String> {
        if let Some(path) = &self.new_password_file {
            return secret::from_file(path);
        }
        if !std::io::stdin().is_terminal() {
            return secret::first_line(std::io::stdin()).context("cannot read the new password");
        }
        let ask = |prompt: &str| secret::ask(prompt).context("cannot read the new password");
        let password = ask(&format!("New password for {}: ", printable(name)))?;
        if ask("The same again: ")? == password { Ok(password) } else { fail("the two passwords differ") }
    }
}

fn mechanism(credential: &Credential) -> &'static str {
    match credential.mechanism() {
        ScramMechanism::Sha256 => "SCRAM-SHA-256",
        ScramMechanism::Sha512 => "SCRAM-SHA-512",
        _ => "UNKNOWN",
    }
}
