"""PyTorch DDP trains to the same weights as a single process, and how long its steps take."""

import sys
from collections.abc import Iterator
from statistics import median

from . import build, mps
from .job import Job, ask_all, launch
from .options import Options
from .report import Row, alternate, print_line

STEPS = 5
# Of the distance that training moved the weights. Sums taken in another order round differently.
TOLERANCE = 1e-4


def check(jobs: list[Job]) -> list[float]:
    deviations = []
    for job, replies in zip(jobs, ask_all(jobs, f"check {STEPS}"), strict=True):
        for reply in replies:
            # Written so that NaN fails.
            if not (
                reply["deviation"] < TOLERANCE
                and reply["last_loss"] < reply["first_loss"]
            ):
                raise job.failure(f"training went astray: {reply}")
        deviations.append(max(reply["deviation"] for reply in replies))
    return deviations


def compare(jobs: list[Job], rounds: int) -> Iterator[Row]:
    deviations = check(jobs)
    mps.require_in_use()
    samples = alternate(
        len(jobs),
        rounds,
        lambda i: max(r["seconds"] for r in jobs[i].ask(f"time {STEPS}")),
    )
    print_line(["ms/step", "time/ours", "deviation"], f"{jobs[0].size} ranks")
    for job, times, deviation in zip(jobs, samples, deviations, strict=True):
        seconds = median(times)
        ratio = seconds / median(samples[0])
        print_line(
            [f"{seconds * 1e3:.1f}", f"{ratio:.2f}", f"{deviation:.0e}"],
            job.contender.name,
        )
        yield {
            "contender": job.contender.name,
            "ranks": job.size,
            "seconds": seconds,
            "time_over_ours": ratio,
            "deviation": deviation,
        }


def run(options: Options) -> Iterator[Row]:
    program = [sys.executable, str(build.SOURCES / "ddp.py")]
    for size in options.ranks or [2]:
        with launch(options, program, [(c, size) for c in options.contenders]) as jobs:
            yield from compare(jobs, options.rounds)
