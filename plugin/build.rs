fn main() {
    // The keeper and the exit handler outlive NCCL's `dlclose`, so the code must too.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    // NCCL 2.27 to 2.29 forget NCCL_NET_PLUGIN with their last communicator, and next look for
    // this name. The loader then finds the copy that is still in memory.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libnccl-net.so");
    // Panics are caught at the boundary, and this unwinds them without needing libgcc_s.
    println!("cargo::rustc-link-lib=static:-bundle=gcc_eh");
}
