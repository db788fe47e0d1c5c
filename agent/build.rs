fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    tonic_prost_build::configure()
        .build_server(false)
        .compile_fds(protox::compile(["cri.proto", "etcd.proto"], ["proto"])?)?;
    Ok(())
}
