fn main() {
    println!("cargo::rerun-if-changed=src/log.c");
    cc::Build::new()
        .file("src/log.c")
        .compile("nccl_net_host_log");
}
