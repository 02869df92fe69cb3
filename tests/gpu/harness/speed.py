"""Times the contenders in turn, and holds the plugin to its requirements against the baseline."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from statistics import median

from . import mps
from .contenders import SOCKET, TUNED_SOCKETS
from .job import Job, communicators
from .options import MIB, Options
from .process import Failure
from .report import Row, alternate, print_line, size_text

MIN_REPEATS = 2


@dataclass(frozen=True)
class Case:
    ranks: int
    collective: str
    size: int

    def __str__(self) -> str:
        return f"{self.collective} {size_text(self.size)}, {self.ranks} ranks"

    @property
    def bus_gigabytes(self) -> float:
        """What one rank sends, by nccl-tests' definition of bus bandwidth."""
        others = (self.ranks - 1) / self.ranks
        factor = {"all_reduce": 2 * others, "broadcast": 1}.get(self.collective, others)
        return self.size * factor / 1e9


# How many times as fast as the baseline the plugin must be.
REQUIRED = {Case(2, "all_reduce", 64): 2.0, Case(2, "all_reduce", 128 * MIB): 2.0}


@dataclass(frozen=True)
class Timing:
    name: str
    samples: list[float]
    cpu_seconds: float

    @property
    def seconds(self) -> float:
        return median(self.samples)


def sample(job: Job, case: Case, repeats: int) -> tuple[float, float]:
    """The slowest rank's time, and a rank's mean CPU time, for one collective."""
    replies = job.ask(f"time {case.collective} {case.size} {repeats}")
    return max(r["seconds"] for r in replies), sum(r["cpu"] for r in replies) / job.size


def repeats_to_fill(job: Job, case: Case, seconds: float) -> int:
    trial = 20 if case.size <= MIB else 1
    return max(MIN_REPEATS, round(seconds / sample(job, case, trial)[0]))


def measure(jobs: list[Job], case: Case, options: Options) -> list[Timing]:
    repeats = [repeats_to_fill(job, case, options.sample_ms / 1e3) for job in jobs]
    samples = alternate(
        len(jobs), options.rounds, lambda i: sample(jobs[i], case, repeats[i])
    )
    return [
        Timing(
            job.contender.name, [s for s, _ in taken], median(cpu for _, cpu in taken)
        )
        for job, taken in zip(jobs, samples, strict=True)
    ]


def with_best_socket(timings: list[Timing]) -> list[Timing]:
    """Replaces the tuned Socket settings by the fastest Socket, which may be the default."""
    tuned = {contender.name for contender in TUNED_SOCKETS}
    sockets = [t for t in timings if t.name in tuned or t.name == SOCKET.name]
    if len(sockets) == 1:
        return timings
    best = min(sockets, key=lambda timing: timing.seconds)
    return [t for t in timings if t.name not in tuned] + [
        replace(best, name=f"best {best.name}")
    ]


def report(case: Case, timings: list[Timing]) -> Iterator[Row]:
    print_line(["us", "bus GB/s", "CPU s/GB", "time/ours"], f"-- {case}")
    for timing in with_best_socket(timings):
        figures = {
            "bus_gb_per_second": case.bus_gigabytes / timing.seconds,
            "cpu_seconds_per_gb": timing.cpu_seconds / case.bus_gigabytes,
            "time_over_ours": timing.seconds / timings[0].seconds,
        }
        cells = [
            f"{timing.seconds * 1e6:.1f}",
            *(f"{value:.2f}" for value in figures.values()),
        ]
        print_line(cells, timing.name)
        yield {
            "contender": timing.name,
            "ranks": case.ranks,
            "collective": case.collective,
            "bytes": case.size,
            "seconds": timing.seconds,
            "samples": timing.samples,
            **figures,
        }


def plan(options: Options) -> dict[int, list[Case]]:
    """The cases for each rank count. With a baseline they include those it is needed for."""
    chosen = product(options.ranks or [2], options.collectives, options.sizes)
    cases = [Case(*case) for case in chosen] + (
        list(REQUIRED) if options.baseline else []
    )
    by_ranks: dict[int, list[Case]] = {}
    for case in dict.fromkeys(cases):
        by_ranks.setdefault(case.ranks, []).append(case)
    return by_ranks


def pooled(starts: tuple[Timing, ...]) -> Timing:
    samples = [seconds for timing in starts for seconds in timing.samples]
    return Timing(starts[0].name, samples, median(t.cpu_seconds for t in starts))


def measure_afresh(options: Options, cases: list[Case]) -> list[list[Timing]]:
    ranks = [(contender, cases[0].ranks) for contender in options.contenders]
    with communicators(options, ranks) as jobs:
        mps.require_in_use()
        return [measure(jobs, case, options) for case in cases]


def run(options: Options) -> Iterator[Row]:
    misses = []
    for cases in plan(options).values():
        # Where a job's threads and memory land sways its small messages by a tenth.
        starts = [measure_afresh(options, cases) for _ in range(options.starts)]
        for case, *each_start in zip(cases, *starts, strict=True):
            timings = [pooled(same) for same in zip(*each_start, strict=True)]
            yield from report(case, timings)
            if options.baseline and case in REQUIRED:
                baseline = timings[options.contenders.index(options.baseline)]
                ratio = baseline.seconds / timings[0].seconds
                if ratio < REQUIRED[case]:
                    misses.append(
                        f"{case}: {ratio:.2f}x the baseline, not {REQUIRED[case]}x"
                    )
    if misses:
        raise Failure("; ".join(misses))
