//! The pages of mirrors.

use anabranch_client::{MirrorSettings, MirrorSource};
use anabranch_testkit::{Node, eventually};

use super::console;
use crate::mirrors::command::send_megabytes;
use crate::mirrors::{MIRROR, Sites};
use crate::support::*;

#[tokio::test]
async fn a_mirror_shows_its_progress_and_then_its_problem() {
    let mut sites = Sites::start(topic(1)).await;
    let (_console, visitor) = console(&sites.cluster, &[]).await;
    let shows = async |path: &str, text: &str| {
        eventually(text, async || visitor.get(path).await, |page| page.text().contains(text)).await
    };
    visitor.get("/mirrors").await.says(200, "No mirrors yet");
    visitor.get("/mirror?name=old").await.says(404, "There is no mirror");
    send_megabytes(&sites.there, 1).await;
    let from = sites.source.bootstrap();
    let settings = MirrorSettings::new().topics(TOPIC).max_bytes_per_second(1000);
    sites.here.create_mirror(MIRROR, MirrorSource::new(&from), settings).await.unwrap();
    let page = shows("/mirror?name=old", "orders Copying 9").await;
    assert_eq!(page.all("<progress ", " aria"), ["value=\"1\" max=\"10\""]);
    visitor.get("/topics/orders").await.says(200, "It is copied by the mirror old");

    sites.here.alter_mirror(MIRROR, None, MirrorSettings::new().max_bytes_per_second(0)).await.unwrap();
    shows("/mirrors", &format!("old {from} Caught up 1 0")).await;
    sites.source.kill(Node::Broker(1));
    shows("/mirror?name=old", "old Failing").await.says(200, &format!("The source at {from}"));
}
