//! Restore points. One is a line of text, a checksum and a `RestorePoint`.

use anabranch_api::internal::RestorePoint;
use anabranch_api::{Error, ErrorCode, Result};
use bytes::Bytes;
use futures_util::TryStreamExt;
use prost::Message;

use crate::names::{POINTS, PointObject};
use crate::object::decode;
use crate::{Bucket, check_format, damaged};

const MAGIC: &[u8] = b"anabranch restore point\n";

impl Bucket {
    /// From the oldest to the newest.
    pub async fn list_points(&self) -> Result<Vec<PointObject>> {
        let names: Vec<_> = self.list(POINTS).try_collect().await?;
        let mut points: Vec<_> = names.iter().filter_map(|name| PointObject::parse(name)).collect();
        points.sort_unstable();
        Ok(points)
    }

    pub async fn write_point(&self, name: &str, point: &RestorePoint) -> Result<()> {
        let encoded = point.encode_to_vec();
        let checksum = crc_fast::crc32_iscsi(&encoded).to_be_bytes();
        self.put(name, vec![Bytes::from_static(MAGIC), Bytes::copy_from_slice(&checksum), encoded.into()])
            .await
    }

    pub async fn read_point(&self, name: &str) -> Result<RestorePoint> {
        let content = self.get(name).await?;
        let object = &format!("{}/{name}", self.url());
        let parts = content.strip_prefix(MAGIC).and_then(<[u8]>::split_first_chunk);
        let checked =
            parts.filter(|(checksum, rest)| u32::from_be_bytes(**checksum) == crc_fast::crc32_iscsi(rest));
        let (_, encoded) = checked.ok_or_else(|| damaged(object, "it fails its checksum"))?;
        let point: RestorePoint = decode(object, content.slice_ref(encoded))?;
        check_format(object, point.format).map(|()| point)
    }

    /// The restore point with this number, or else the last.
    pub async fn choose_point(&self, number: Option<u64>) -> Result<RestorePoint> {
        let points = self.list_points().await?;
        let refused =
            |fault: String| Error::new(ErrorCode::InvalidRequest, format!("{} {fault}", self.url()));
        let (Some(first), Some(last)) = (points.first(), points.last()) else {
            return Err(refused("has no restore point; give the URL that remote.storage.url had".to_owned()));
        };
        let range = format!("has the restore points {} to {}", first.number, last.number);
        let chosen = points.iter().rfind(|point| number.is_none_or(|number| point.number == number));
        let chosen = chosen.ok_or_else(|| refused(format!("{range}, and no other")))?;
        self.read_point(&chosen.to_string()).await.map_err(|error| match error.code() {
            ErrorCode::StorageFailed => Error::new(error.code(), format!("{error}; the bucket {range}")),
            _ => error,
        })
    }
}
