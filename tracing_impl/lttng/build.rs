//! Compiles the provider, with one tracepoint for each name in the table of events.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    println!("cargo::rustc-check-cfg=cfg(lttng)");
    println!("cargo::rerun-if-changed=src");

    let mut search = pkg_config::Config::new();
    search.atleast_version("2.13");
    if search
        .clone()
        .cargo_metadata(false)
        .probe("lttng-ust")
        .is_err()
    {
        println!("cargo::warning=no lttng-ust 2.13 headers: the LTTng provider will be empty");
        // A path that never exists makes the next build look again.
        println!("cargo::rerun-if-changed={}", out.join("absent").display());
        return Ok(());
    }

    let lines: Vec<String> = ofi_tracing_events::EVENTS
        .iter()
        .flat_map(|event| event.tracepoints)
        .map(|name| format!("OFI_EVENT({name})\n"))
        .collect();
    fs::write(out.join("events.def"), lines.concat())?;
    cc::Build::new()
        .file("src/provider.c")
        .includes(["src".into(), out])
        .includes(search.probe("lttng-ust")?.include_paths)
        .try_compile("provider")?;
    // LTTng finds its tracepoints by their section's bounds, which lld does not count as a use.
    println!("cargo::rustc-link-arg=-Wl,--no-gc-sections");
    println!("cargo::rustc-cfg=lttng");
    Ok(())
}
