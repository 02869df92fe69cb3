//! What the library needs in order to load, and what it says when something is missing.

use std::fs;
use std::process::Command;

use ofi_blackbox::*;

use crate::common::*;

scenarios! {
    plain_tcp: [
        only_the_c_library_is_linked,
        a_missing_libfabric_is_named,
        an_old_libfabric_is_named,
        having_no_device_is_one_warning,
        shm_is_refused_before_libfabric_2_6,
        host_memory_never_enters_cuda,
    ],
}

/// Debian's libc6 depends on libgcc-s1, so that is there wherever the C library is.
fn only_the_c_library_is_linked(job: &Job) {
    const ALLOWED: [&str; 6] = [
        "libc.",
        "libm.",
        "libdl.",
        "libpthread.",
        "ld-linux",
        "libgcc_s.",
    ];
    let dynamic = output_of(Command::new("readelf").arg("--dynamic").arg(library()));
    let names = |tag: &str| -> Vec<_> {
        let lines = dynamic.lines().filter(|line| line.contains(tag));
        lines
            .filter_map(|line| line.split(['[', ']']).nth(1))
            .collect()
    };
    let needed = names("(NEEDED)");
    assert!(needed.contains(&"libc.so.6"), "{dynamic}");
    assert!(
        needed
            .iter()
            .all(|name| ALLOWED.iter().any(|it| name.starts_with(it))),
        "{needed:?}"
    );
    assert_eq!(names("(SONAME)"), ["libnccl-net.so"]);
    assert!(dynamic.contains("NODELETE"), "{dynamic}");
    job.run(|rank| {
        let _plugin = rank.load(None);
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        assert!(
            !maps.contains("libfabric.so") && !maps.contains("libcuda"),
            "{maps}"
        );
    });
}

/// Puts a library compiled from `source` ahead of the real one. Functions named as libfabric's get
/// its symbol versions.
fn shadow(job: &Job, name: &str, source: &str) {
    let versions = "FABRIC_1.0 { fi_version; fi_strerror; }; FABRIC_1.1 { fi_fabric; };
        FABRIC_1.3 { fi_getinfo; fi_freeinfo; fi_dupinfo; };";
    fs::write(job.directory().join("shadow.c"), source).unwrap();
    fs::write(job.directory().join("shadow.map"), versions).unwrap();
    let options = "-shared -fPIC -Wl,--version-script=shadow.map shadow.c -o".split(' ');
    output_of(
        Command::new("cc")
            .current_dir(job.directory())
            .args(options)
            .arg(name),
    );
    search_first_in_job(job);
}

fn search_first_in_job(job: &Job) {
    let mut search = job.directory().as_os_str().to_owned();
    search.push(":");
    search.push(std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default());
    job.set("LD_LIBRARY_PATH", search);
}

/// Known fault: without libfabric the plugin cannot even be loaded, and says nothing.
fn a_missing_libfabric_is_named(job: &Job) {
    fs::write(job.directory().join("libfabric.so.1"), "").unwrap();
    search_first_in_job(job);
    assert_init_fails(job, &["libfabric.so.1", "LD_LIBRARY_PATH"]);
}

/// Known fault: the same with a release that is too old.
fn an_old_libfabric_is_named(job: &Job) {
    let source = "#include <stdlib.h>
        unsigned fi_version(void) { return 1 << 16 | 11; }
        void fi_getinfo(void) { abort(); }
        void fi_freeinfo(void) { abort(); }
        void fi_dupinfo(void) { abort(); }
        void fi_fabric(void) { abort(); }
        void fi_strerror(void) { abort(); }";
    shadow(job, "libfabric.so.1", source);
    assert_init_fails(job, &["libfabric", "1.11", "1.17"]);
}

/// Known fault: a host with no usable device crashes a job that needs no network.
fn having_no_device_is_one_warning(job: &Job) {
    job.set("FI_PROVIDER", "absent");
    assert_init_fails(job, &["FI_PROVIDER"]);
    job.unset("FI_PROVIDER");
    job.set("NCCL_SOCKET_IFNAME", "absent0");
    assert_init_fails(job, &["NCCL_SOCKET_IFNAME", "absent0"]);
}

fn shm_is_refused_before_libfabric_2_6(job: &Job) {
    job.set("FI_PROVIDER", "shm");
    if has_libfabric(2, 6) {
        job.run(|rank| talk_to_self(rank.context()));
    } else {
        assert_init_fails(job, &["shm", "2.6", "FI_PROVIDER"]);
    }
}

/// Known faults: the plugin cannot start without CUDA, or its lazy set-up breaks a graph capture.
/// A plugin that never loads the driver can do neither. `tests/gpu` captures a real graph.
fn host_memory_never_enters_cuda(job: &Job) {
    let source = "#include <stdlib.h>
        __attribute__((constructor)) static void loaded(void) { abort(); }";
    for name in ["libcuda.so", "libcuda.so.1"] {
        shadow(job, name, source);
    }
    for log in job.pair(send_briefly, receive_briefly) {
        log.assert_no_warning(&[]);
    }
}
