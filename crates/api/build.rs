//! Generates the gRPC code from `proto/` with a compiler written in Rust, so nobody needs `protoc`.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::{env, fs};

use prost::Message;

/// Outside Anabranch's own servers, generated types may gain fields and variants without a break.
const MAY_GROW: &str = r#"#[cfg_attr(not(feature = "internal"), non_exhaustive)]"#;

/// Messages that hold passwords, keys or verifiers. `secrets.rs` gives them a `Debug` that leaves those out.
const SECRET: [&str; 5] = [
    ".anabranch.v1.CreateUserRequest",
    ".anabranch.v1.MirrorLogin",
    ".anabranch.v1.MirrorTls",
    ".anabranch.v1.SetPasswordRequest",
    ".anabranch.internal.v1.Verifier",
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let out = PathBuf::from(env::var("OUT_DIR")?);

    let mut files = protos_in("proto/anabranch/v1")?;
    fs::write(out.join("public.bin"), protox::compile(&files, ["proto"])?.encode_to_vec())?;
    if env::var_os("CARGO_FEATURE_INTERNAL").is_some() {
        files.extend(protos_in("proto/anabranch/internal/v1")?);
    }
    let all = protox::compile(&files, ["proto"])?;
    fs::write(out.join("all.bin"), all.encode_to_vec())?;

    tonic_prost_build::configure()
        .bytes(".")
        .btree_map(".")
        .build_transport(false)
        .emit_rerun_if_changed(false)
        .type_attribute(".anabranch.v1", MAY_GROW)
        .skip_debug(SECRET)
        .compile_fds(all)?;
    Ok(())
}

fn protos_in(dir: impl AsRef<Path>) -> std::io::Result<Vec<PathBuf>> {
    let mut files = fs::read_dir(dir)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    files.retain(|path| path.extension().is_some_and(|extension| extension == "proto"));
    files.sort();
    Ok(files)
}
