"""Fills the wheel with the tree of `packaging/stage`, building it unless DIST_TREE names one."""

import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class TreeHook(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.scratch = tempfile.TemporaryDirectory()
        staged = os.environ.get("DIST_TREE")
        tree = Path(staged or self.scratch.name)
        if not staged:
            # cargo-zigbuild finds zig through the Python that has the ziglang package.
            environment = {**os.environ, "CARGO_ZIGBUILD_PYTHON_PATH": sys.executable}
            stage = Path(self.root, "packaging", "stage")
            subprocess.run([stage, tree], env=environment, check=True)
        build_data["tag"] = f"py3-none-manylinux_2_28_{platform.machine()}"
        build_data["pure_python"] = False
        build_data["shared_scripts"] = {str(tree / "bin" / "ofi-nccl"): "ofi-nccl"}
        # File by file, since bypass-selection excludes whatever is inside a directory.
        paths = [*tree.glob("lib/**/*"), *tree.glob("share/**/*")]
        build_data["shared_data"] = {
            str(path): str(path.relative_to(tree)) for path in paths if path.is_file()
        }

    def finalize(
        self, version: str, build_data: dict[str, Any], artifact_path: str
    ) -> None:
        self.scratch.cleanup()
