fn main() {
    // libfabric unloads providers at exit, when the NIC thread may still be running this code.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
