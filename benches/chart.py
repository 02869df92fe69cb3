#!/usr/bin/env python3
"""Draws time against size from the results.json of tests/gpu/run. Needs matplotlib."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

# By the start of a contender's name.
LINES = {
    "ours": ("ofi-nccl", "#1f5fa8", "o"),
    "baseline": ("aws-ofi-nccl", "#d9730d", "s"),
    "Socket": ("NCCL Socket", "#8a8a8a", "^"),
    "best": ("NCCL Socket, best setting", "#222222", "v"),
}
SIZES = {
    8: "8 B",
    1 << 10: "1 KiB",
    1 << 16: "64 KiB",
    1 << 22: "4 MiB",
    1 << 28: "256 MiB",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("image", type=Path)
    arguments = parser.parse_args()
    rows = [
        row
        for row in json.loads(arguments.results.read_text())["speed"]
        if row["ranks"] == 2
    ]
    figure, panels = plt.subplots(
        1, 2, figsize=(10, 4), sharey=True, layout="constrained"
    )
    for panel, collective in zip(panels, ["all_reduce", "all_to_all"], strict=True):
        for prefix, (label, colour, marker) in LINES.items():
            points = sorted(
                (row["bytes"], row["seconds"] * 1e6)
                for row in rows
                if row["collective"] == collective
                and row["contender"].startswith(prefix)
            )
            panel.loglog(
                *zip(*points, strict=True),
                label=label,
                color=colour,
                marker=marker,
                markersize=4,
            )
        panel.set_title(f"{collective.replace('_', '-')}, 2 ranks")
        panel.set_xticks(list(SIZES), list(SIZES.values()))
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("µs (lower is better)")
    panels[0].legend()
    figure.savefig(arguments.image, dpi=90)


if __name__ == "__main__":
    main()
