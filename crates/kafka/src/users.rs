//! Users, as SCRAM credentials.

use std::collections::BTreeMap;

use anabranch_api::internal::UserEdit;
use anabranch_api::internal::alter_request::Request as Alteration;
use anabranch_api::v1::ScramMechanism;
use anabranch_cluster::security::{self, Operation, scram};
use futures_util::{StreamExt, stream};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::alter_user_scram_credentials_request::ScramCredentialUpsertion;
use kafka_protocol::messages::alter_user_scram_credentials_response::AlterUserScramCredentialsResult;
use kafka_protocol::messages::describe_user_scram_credentials_response::{
    CredentialInfo, DescribeUserScramCredentialsResult,
};
use kafka_protocol::messages::{
    AlterUserScramCredentialsRequest, AlterUserScramCredentialsResponse, DescribeUserScramCredentialsRequest,
    DescribeUserScramCredentialsResponse,
};
use kafka_protocol::protocol::StrBytes;

use crate::apis::{Api, api};
use crate::call::{Call, text};
use crate::errors::Refusal;
use crate::shape::Shape::{self, Blob, FewRows, Text};
use crate::shape::{I8, I32};
use crate::topics::AT_ONCE;

const ALTER: &[Shape] = &[FewRows(&[Text, I8]), FewRows(&[Text, I8, I32, Blob, Blob])];

pub(crate) const APIS: &[Api] = &[
    api!(
        DescribeUserScramCredentials,
        DescribeUserScramCredentialsRequest,
        0..=0,
        &[FewRows(&[Text])],
        describe
    ),
    api!(AlterUserScramCredentials, AlterUserScramCredentialsRequest, 0..=0, ALTER, alter),
];

async fn describe(
    call: &Call,
    request: DescribeUserScramCredentialsRequest,
) -> DescribeUserScramCredentialsResponse {
    let response = DescribeUserScramCredentialsResponse::default().with_error_message(None);
    let users = match call.gateway.list_users(&call.caller).map_err(Refusal::from) {
        Ok(users) => users,
        Err(refusal) => return response.with_error_code(refusal.code).with_error_message(refusal.message),
    };
    let mut times_named = BTreeMap::<&str, usize>::new();
    request.users.iter().flatten().for_each(|user| *times_named.entry(&user.name).or_default() += 1);
    if times_named.is_empty() {
        times_named.extend(users.iter().map(|user| (user.name.as_str(), 1)));
    }
    let results = times_named.into_iter().map(|(name, times)| {
        let found = match users.binary_search_by(|user| user.name.as_str().cmp(name)) {
            _ if times > 1 => Err(named_twice()),
            Ok(place) => Ok(&users[place].credentials),
            Err(_) => Err(Refusal::new(ResponseError::ResourceNotFound, "the user does not exist")),
        };
        let (code, message) = Refusal::of(&found);
        let credentials = found.into_iter().flatten().map(|credential| {
            CredentialInfo::default()
                .with_mechanism(credential.mechanism as i8)
                .with_iterations(credential.iterations)
        });
        let result =
            DescribeUserScramCredentialsResult::default().with_user(text(name)).with_error_code(code);
        result.with_error_message(message).with_credential_infos(credentials.collect())
    });
    response.with_results(results.collect())
}

fn named_twice() -> Refusal {
    Refusal::new(ResponseError::DuplicateResource, "the request names this user more than once")
}

/// A mechanism, with its new credential unless it is to go.
type Changes = Vec<(i8, Option<ScramCredentialUpsertion>)>;

async fn alter(call: &Call, request: AlterUserScramCredentialsRequest) -> AlterUserScramCredentialsResponse {
    let mut by_user = BTreeMap::<StrBytes, Changes>::new();
    request
        .deletions
        .into_iter()
        .for_each(|one| by_user.entry(one.name).or_default().push((one.mechanism, None)));
    for one in request.upsertions {
        by_user.entry(one.name.clone()).or_default().push((one.mechanism, Some(one)));
    }
    let results = stream::iter(by_user).map(|(name, changes)| async move {
        let (code, message) = Refusal::of(&alter_user(call, &name, changes).await);
        AlterUserScramCredentialsResult::default()
            .with_user(name)
            .with_error_code(code)
            .with_error_message(message)
    });
    AlterUserScramCredentialsResponse::default().with_results(results.buffered(AT_ONCE).collect().await)
}

async fn alter_user(call: &Call, name: &str, changes: Changes) -> Result<(), Refusal> {
    call.check_cluster(Operation::Alter)?;
    let unacceptable =
        |error: anabranch_api::Error| Refusal::new(ResponseError::UnacceptableCredential, error.message());
    security::check_user(name).map_err(unacceptable)?;
    let mut edit = UserEdit { name: name.to_owned(), ..UserEdit::default() };
    let mut seen = Vec::<ScramMechanism>::new();
    for (code, credential) in changes {
        let mechanism = scram::MECHANISMS.into_iter().find(|known| *known as i8 == code);
        let unknown = || Refusal::new(ResponseError::UnsupportedSaslMechanism, "that is no SCRAM mechanism");
        let mechanism = mechanism.ok_or_else(unknown)?;
        if seen.contains(&mechanism) {
            return Err(named_twice());
        }
        seen.push(mechanism);
        match credential {
            Some(new) => edit.set.push(
                scram::verifier_of_salted(mechanism, &new.salted_password, &new.salt, new.iterations as u32)
                    .map_err(unacceptable)?,
            ),
            None => edit.unset.push(mechanism.into()),
        }
    }
    Ok(call.gateway.alter(&call.caller, Alteration::EditUser(edit)).await.map(drop)?)
}
