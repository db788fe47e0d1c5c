//! Compiles the contracts of the container runtime and etcd, and links the agent statically.

use std::error::Error;
use std::path::Path;
use std::{env, fs};

/// The C libraries that Rust's standard library asks for.
const C_LIBRARIES: [&str; 7] = ["c", "dl", "gcc_s", "m", "pthread", "rt", "util"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    tonic_prost_build::configure()
        .build_server(false)
        .compile_fds(protox::compile(["cri.proto", "etcd.proto"], ["proto"])?)?;
    if env::var("CARGO_CFG_TARGET_ENV")? == "gnu" {
        link_glibc_statically()?;
    }
    Ok(())
}

/// The agent is copied to hosts whose glibc is older than this machine's, so it must need none.
///
/// Cargo can turn `crt-static` on only for a whole build, through `RUSTFLAGS`. So the linker is shown, under the name
/// of each shared library, a script that leads to the static ones.
fn link_glibc_statically() -> Result<(), Box<dyn Error>> {
    let scripts = env::var("OUT_DIR")?;
    for library in C_LIBRARIES {
        let script = Path::new(&scripts).join(format!("lib{library}.so"));
        fs::write(script, "GROUP(-l:libc.a -l:libm.a -lgcc_eh -lgcc)")?;
    }
    println!("cargo::rerun-if-changed=nss.c");
    let nss = format!("{}/nss.c", env::var("CARGO_MANIFEST_DIR")?);
    for argument in [&format!("-L{scripts}"), "-static-pie", "-fPIE", &nss, "-lc"] {
        println!("cargo::rustc-link-arg-bins={argument}");
    }
    Ok(())
}
