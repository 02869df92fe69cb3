//! What the tracing tests and the cost benchmark share.

use std::path::{Path, PathBuf};
use std::process::Command;

const NSYS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../.cache/nsys/bin/nsys");

/// nsys, writing `run.*` in `directory`, and ready for more options and then the program.
pub fn nsys(directory: &Path) -> Command {
    assert!(Path::new(NSYS).exists(), "no nsys: run ci/tools-tracing");
    let mut command = Command::new(NSYS);
    command.args("profile -t nvtx -s none --cpuctxsw=none -o".split(' '));
    command.arg(directory.join("run")).env("TMPDIR", directory);
    command
}

/// The product of the workspace called `name`, which is in the same directory as `program`.
pub fn built_beside(program: &Path, name: &str) -> PathBuf {
    let path = program.with_file_name(name);
    assert!(
        path.exists(),
        "no {}: build the workspace first",
        path.display()
    );
    path
}
