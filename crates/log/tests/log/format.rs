//! The files of format 1, as committed in `tests/format-1`. They never change: a new format gets a new
//! directory, which this test writes when `WRITE_FORMAT_SAMPLE` names it.

use std::collections::BTreeMap;
use std::io::{self, IoSlice};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anabranch_log::*;
use anabranch_record::*;

use crate::support::*;

type Tree = BTreeMap<PathBuf, Vec<u8>>;

fn read_tree(disk: &dyn Disk, dir: &Path) -> io::Result<Tree> {
    let mut tree = Tree::new();
    for DirEntry { name, size } in disk.list(dir)? {
        let path = dir.join(&name);
        match size {
            Some(size) => {
                tree.insert(name.into(), disk.open(&path)?.read_at(0, size as usize)?);
            }
            None => tree.extend(
                read_tree(disk, &path)?.into_iter().map(|(p, bytes)| (Path::new(&name).join(p), bytes)),
            ),
        }
    }
    Ok(tree)
}

fn write_tree(disk: &dyn Disk, dir: &Path, tree: &Tree) -> io::Result<()> {
    disk.create_dir(dir)?;
    for (name, bytes) in tree {
        let path = dir.join(name);
        disk.create_dir(path.parent().unwrap_or(dir))?;
        disk.create(&path)?.write_at(0, &mut [IoSlice::new(bytes)])?;
    }
    Ok(())
}

fn committed() -> Tree {
    read_tree(&RealDisk, &Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/format-1")).expect("the sample")
}

#[test]
fn this_build_writes_format_1() {
    let disk = MemoryDisk::new();
    let store = open(&disk);
    let plain = store.log(id(0), "plain", segments_of(1 << 20));
    let table = store.log(id(1), "table", LogConfig { compact: true, ..segments_of(250) });
    fill(&plain, 3, 4096);
    plain.delete_records_before(Offset(1)).unwrap();
    append(&table, keyed("a", Some(b"1"), Some(ProducerStamp::writer_claim(3))));
    append(&table, keyed("a", None, stamp(9, 1, 0)));
    fill(&table, 2, 1);
    maintain(&store, 1000);
    store.logs().iter().for_each(|log| fill(log, 1, 2));
    sync_all(&store);

    disk.open(&files(&disk, plain.dir(), ".index")[0]).unwrap().sync().unwrap();
    disk.sync_dir(plain.dir()).unwrap();

    // The last record of each log is now only in the journal.
    let mut tree = read_tree(&disk.after_power_loss(), Path::new(DIR)).unwrap();
    // The sync marks have a version and a sample of their own.
    tree.remove(Path::new("synced"));
    if let Some(dir) = std::env::var_os("WRITE_FORMAT_SAMPLE") {
        write_tree(&RealDisk, Path::new(&dir), &tree).unwrap();
    }
    assert!(tree == committed(), "the files differ from format 1's, so FORMAT_VERSION must go up");
}

#[test]
fn this_build_reads_format_1() {
    let disk = MemoryDisk::new();
    write_tree(&disk, Path::new(DIR), &committed()).unwrap();
    let logs = open(&disk).logs();
    assert_eq!((offsets(&logs[0]), offsets(&logs[1])), (vec![1, 2, 3], vec![1, 2, 3, 4]));
    assert_eq!(logs[1].writer_claim(), Some(3));
    assert!(try_append(&logs[1], keyed("a", None, stamp(9, 1, 0))).unwrap().duplicate);
}

#[test]
fn a_newer_format_is_refused() {
    for (name, version) in [("checkpoint.b", FORMAT_VERSION), ("0000000000.journal", JOURNAL_VERSION)] {
        let mut tree = committed();
        let header = &mut tree.get_mut(Path::new(name)).unwrap()[..32];
        header[4..8].copy_from_slice(&(version + 1).to_be_bytes());
        let crc = crc32c(&header[..28]);
        header[28..].copy_from_slice(&crc.to_be_bytes());
        let disk = MemoryDisk::new();
        write_tree(&disk, Path::new(DIR), &tree).unwrap();

        let error = Store::open(Arc::new(disk.clone()), DIR, StoreOptions::default()).unwrap_err();
        assert!(matches!(error, StoreError::NewerFormat { .. }), "{error}");
        assert!(read_tree(&disk, Path::new(DIR)).unwrap() == tree);
    }
}
