//! Builds the eBPF object, which the agent embeds.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::{env, fs};

use object::build::elf::{Builder, SectionData};

#[path = "../xtask/src/ebpf.rs"]
mod ebpf;

/// Set this to see source lines in the verifier's log.
const KEEP_LINES: &str = "EBPF_SOURCE_LINES";

fn main() {
    if let Err(message) = build() {
        println!("cargo::error={message}");
    }
}

fn build() -> Result<(), String> {
    for source in [
        "build.rs",
        "../proxy-ebpf/src",
        "../proxy-ebpf/Cargo.toml",
        "../proxy-common",
        "../xtask/src/ebpf.rs",
    ] {
        println!("cargo::rerun-if-changed={source}");
    }
    println!("cargo::rerun-if-env-changed={KEEP_LINES}");
    let tools = [
        (
            ebpf::has_rust_src(),
            "rust-src (`rustup component add rust-src`)",
        ),
        (
            ebpf::has_linker(),
            "bpf-linker (`cargo install bpf-linker`)",
        ),
    ];
    let missing: Vec<_> = tools
        .iter()
        .filter(|(found, _)| !found)
        .map(|(_, tool)| *tool)
        .collect();
    if !missing.is_empty() {
        return Err(format!(
            "building the eBPF programs needs {}. In a checkout, `cargo xtask build-ebpf` installs what is missing.",
            missing.join(" and ")
        ));
    }

    let directory = |name| {
        env::var_os(name)
            .map(PathBuf::from)
            .ok_or(format!("{name} is not set"))
    };
    let workspace = directory("CARGO_MANIFEST_DIR")?.join("..");
    // Beside the build scripts' own folders, so that `build`, `test` and `clippy` share the work.
    let target_dir = directory("OUT_DIR")?.join("../../ebpf");
    let status = ebpf::cargo("build", &workspace, &target_dir)
        .status()
        .map_err(|error| format!("cannot run cargo for the eBPF programs: {error}"))?;
    if !status.success() {
        return Err("the eBPF programs did not build; `cargo xtask build-ebpf` shows why".into());
    }
    let embedded = directory("OUT_DIR")?.join("proxy-ebpf");
    slim(&ebpf::object(&target_dir), &embedded)
        .map_err(|error| format!("cannot prepare the eBPF object: {error}"))?;
    println!("cargo::rustc-env=EBPF_OBJECT={}", embedded.display());
    Ok(())
}

/// Leaves out DWARF and the relocations of BTF's lines, which nothing reads, and the source lines, which aya copies for every
/// function: they would double the agent's peak memory.
fn slim(from: &Path, to: &Path) -> Result<(), Box<dyn Error>> {
    let bytes = fs::read(from)?;
    let mut object = Builder::read(&*bytes)?;
    for section in &mut object.sections {
        let name = section.name.strip_prefix(b".rel").unwrap_or(&section.name);
        section.delete = name.starts_with(b".debug_") || *section.name == *b".rel.BTF.ext";
        if let (b".BTF.ext", SectionData::Data(data)) = (name, &mut section.data)
            && env::var_os(KEEP_LINES).is_none()
        {
            cut_lines(data.to_mut()).ok_or("its BTF is cut short, or has CO-RE relocations")?;
        }
    }
    // LLVM keeps the sections' names among the symbols', and the writer wants them apart.
    let names = object.sections.add();
    (names.name, names.sh_type) = (".shstrtab".into(), object::elf::SHT_STRTAB);
    names.data = SectionData::SectionString;
    let mut slimmed = Vec::new();
    object.write(&mut slimmed)?;
    Ok(fs::write(to, slimmed)?)
}

/// `.BTF.ext` has a header, and then the functions, the lines and the CO-RE relocations.
fn cut_lines(section: &mut Vec<u8>) -> Option<()> {
    let word = |at: usize| Some(u32::from_le_bytes(*section.get(at..)?.first_chunk()?));
    let (header_len, lines_offset, relocations_len) = (word(4)?, word(16)?, word(28)?);
    // The lines' length, and the relocations' offset.
    section[20..28].fill(0);
    section.truncate((header_len + lines_offset) as usize);
    (relocations_len == 0).then_some(())
}
