//! An operator's calls. The gateway has checked the caller's rights.

use std::time::Duration;

use anabranch_api::internal::mirror_edit::Edit;
use anabranch_api::internal::{AuditRecord, MirrorDefinition, MirrorEdit, MirrorInfo};
use anabranch_api::{Error, ErrorCode, Result, v1};
use anabranch_cluster::image::Mirror;
use anabranch_server::unique_id;
use tokio::time::timeout;

use crate::Mirrors;
use crate::probe::probe;
use crate::status::summary;

/// How long a call that creates or alters a mirror goes on to create its topics. The supervisor does the rest.
const FIRST_FOLLOW_TIMEOUT: Duration = Duration::from_secs(5);

/// A change is committed with its `audit_records`.
impl Mirrors {
    pub async fn create(
        &self,
        request: v1::CreateMirrorRequest,
        audit_records: Vec<AuditRecord>,
    ) -> Result<v1::Mirror> {
        let v1::CreateMirrorRequest { name, source, settings, request_id } = request;
        let image = self.cluster.image();
        if !image.completed_requests.contains(&request_id) {
            let info = MirrorInfo { name: name.clone(), source, settings, ..MirrorInfo::default() };
            let mirror = Mirror::new(info)?;
            if image.mirrors.contains_key(&name) {
                return Err(Error::new(
                    ErrorCode::MirrorExists,
                    format!("the mirror {name:?} already exists"),
                ));
            }
            let source_cluster_id = probe(&image, &mirror).await?;
            let MirrorInfo { source, settings, .. } = mirror.info;
            let edit = Some(Edit::Create(MirrorDefinition { source, settings }));
            let request_id = id_or_new(request_id);
            self.cluster
                .edit(MirrorEdit { request_id, name: name.clone(), source_cluster_id, edit }, audit_records)
                .await?;
        }
        self.follow_at_once(&name).await
    }

    pub async fn alter(
        &self,
        request: v1::AlterMirrorRequest,
        audit_records: Vec<AuditRecord>,
    ) -> Result<v1::Mirror> {
        let v1::AlterMirrorRequest { name, source, settings } = request;
        let image = self.cluster.image();
        let changes = settings.clone().unwrap_or_default();
        // The rest can be changed while the source is down.
        let needs_source = source.is_some() || changes.topics.is_some() || changes.acls();
        let altered = image.require_mirror(&name)?.altered(source.clone(), changes)?;
        if needs_source {
            probe(&image, &altered).await?;
        }
        self.link(&name)?
            .edit_for_operator(Edit::Alter(MirrorDefinition { source, settings }), audit_records)
            .await?;
        if needs_source { self.follow_at_once(&name).await } else { self.summary(&name) }
    }

    async fn follow_at_once(&self, name: &str) -> Result<v1::Mirror> {
        let link = self.link(name)?;
        if !link.current()?.1.info.paused {
            let follow = async {
                link.follow_topics(&link.source.catalog(None).await?).await?;
                link.follow_acls().await
            };
            // The mirror's status shows what fails here.
            let _ = timeout(FIRST_FOLLOW_TIMEOUT, follow).await;
        }
        self.summary(name)
    }

    fn summary(&self, name: &str) -> Result<v1::Mirror> {
        let image = self.cluster.image();
        Ok(summary(&image, image.require_mirror(name)?))
    }

    pub fn list(&self) -> Vec<v1::Mirror> {
        let image = self.cluster.image();
        image.mirrors.values().map(|mirror| summary(&image, mirror)).collect()
    }

    pub async fn describe(&self, request: &v1::DescribeMirrorRequest) -> Result<v1::DescribeMirrorResponse> {
        self.link(&request.name)?.describe(request.with_partitions).await
    }

    pub async fn pause(&self, name: &str, audit_records: Vec<AuditRecord>) -> Result<()> {
        self.link(name)?.edit_for_operator(Edit::Pause(true), audit_records).await
    }

    pub async fn resume(&self, name: &str, audit_records: Vec<AuditRecord>) -> Result<()> {
        self.link(name)?.edit_for_operator(Edit::Resume(self.cluster.broker.now_ms()), audit_records).await
    }

    pub async fn promote(
        &self,
        request: &v1::PromoteMirrorRequest,
        audit_records: Vec<AuditRecord>,
    ) -> Result<v1::PromoteMirrorResponse> {
        self.link(&request.name)?.promote(request, audit_records).await
    }

    pub async fn return_group(&self, request: &v1::ReturnGroupRequest) -> Result<v1::ReturnGroupResponse> {
        self.link(&request.name)?.return_group(&request.group).await
    }

    pub async fn delete(
        &self,
        request: v1::DeleteMirrorRequest,
        audit_records: Vec<AuditRecord>,
    ) -> Result<()> {
        let v1::DeleteMirrorRequest { name, delete_topics, request_id } = request;
        let edit = Some(Edit::Delete(delete_topics));
        self.cluster
            .edit(
                MirrorEdit { request_id: id_or_new(request_id), name, edit, ..MirrorEdit::default() },
                audit_records,
            )
            .await
    }
}

/// Our own retries need one, even if the client makes none.
fn id_or_new(request_id: String) -> String {
    if request_id.is_empty() { unique_id() } else { request_id }
}
