//! Compiles the `.proto` files with protox, so that no protoc is needed.

use std::{env, error::Error, fs, path::PathBuf};

const PUBLIC: &[&str] = &["fleetcap/v1/limit.proto", "fleetcap/v1/lease.proto", "fleetcap/v1/cluster.proto"];
const INTERNAL: &[&str] =
    &["fleetcap/internal/v1/log.proto", "fleetcap/internal/v1/peer.proto", "fleetcap/internal/v1/disk.proto"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=fleetcap");
    let public = protox::compile(PUBLIC, ["."])?;
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("public.bin"), prost::Message::encode_to_vec(&public))?;

    for files in [public, protox::compile(INTERNAL, ["."])?] {
        let mut config = tonic_prost_build::Config::new();
        config.enable_type_names();
        tonic_prost_build::configure()
            // Ordered maps keep replicas and simulations deterministic.
            .btree_map(".")
            .codec_path("crate::codec::SmallBufferCodec")
            .compile_fds_with_config(files, config)?;
    }
    Ok(())
}
