//! Generates raft-proto's code without protoc.
//!
//! The real protobuf-build runs a bundled protoc, which fails on Apple silicon and whenever `$PROTOC` names a
//! modern one. This offers just the calls that raft-proto's build script makes.

use std::{env, error::Error, fs, path::PathBuf};

use protobuf::{Message, descriptor::FileDescriptorSet};

/// Declares the one option that `eraftpb.proto` imports.
const RUSTPROTO: &str = r#"syntax = "proto2";
package rustproto;
import "google/protobuf/descriptor.proto";
extend google.protobuf.FileOptions { optional bool carllerche_bytes_for_bytes_all = 17011; }
"#;

#[derive(Default)]
pub struct Builder {
    proto_dir: PathBuf,
}

impl Builder {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn search_dir_for_protos(&mut self, dir: &str) -> &mut Self {
        self.proto_dir = dir.into();
        self
    }

    pub fn includes(&mut self, _: &[String]) -> &mut Self {
        self
    }

    pub fn include_google_protos(&mut self) -> &mut Self {
        self
    }

    pub fn generate(&self) {
        self.try_generate().expect("cannot generate code for eraftpb.proto");
    }

    fn try_generate(&self) -> Result<(), Box<dyn Error>> {
        let out = PathBuf::from(env::var("OUT_DIR")?).join("protos");
        fs::create_dir_all(&out)?;
        fs::write(out.join("rustproto.proto"), RUSTPROTO)?;

        let mut compiler = protox::Compiler::new([&self.proto_dir, &out])?;
        compiler.include_imports(true).open_file("eraftpb.proto")?;
        let files = FileDescriptorSet::parse_from_bytes(&compiler.encode_file_descriptor_set())?;
        protobuf_codegen::gen_and_write(&files.file, &["eraftpb.proto".into()], &out, &Default::default())?;

        let code = fs::read_to_string(out.join("eraftpb.rs"))?;
        fs::write(out.join("eraftpb.rs"), code.lines().map(refuse_unknown_enum_values).collect::<String>())?;
        Ok(fs::write(out.join("mod.rs"), "pub mod eraftpb;\n")?)
    }
}

/// By default an unknown message type would decode as type 0, `MsgHup`, which starts an election.
fn refuse_unknown_enum_values(line: &str) -> String {
    let field = line
        .split_once("read_proto3_enum_with_unknown_fields_into(wire_type, is, &mut ")
        .and_then(|(_, arguments)| arguments.split(',').next());
    match field {
        Some(field) => format!(
            "if wire_type != ::protobuf::wire_format::WireTypeVarint {{ \
             return Err(::protobuf::rt::unexpected_wire_type(wire_type)); }} {field} = is.read_enum()?;\n"
        ),
        None => format!("{line}\n"),
    }
}
