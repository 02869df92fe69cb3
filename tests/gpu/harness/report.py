"""Results, as rows for results.json and as tables."""

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
Row = dict[str, str | float | list[float] | list[str]]


def size_text(size: int) -> str:
    for unit, shift in [("GiB", 30), ("MiB", 20), ("KiB", 10)]:
        if size and size % (1 << shift) == 0:
            return f"{size >> shift} {unit}"
    return f"{size} B"


def alternate(count: int, rounds: int, sample: Callable[[int], T]) -> list[list[T]]:
    """Samples `count` contenders in turn, a different one leading each round."""
    samples: list[list[T]] = [[] for _ in range(count)]
    for round_number in range(rounds):
        for turn in range(count):
            index = (round_number + turn) % count
            samples[index].append(sample(index))
    return samples


def print_line(cells: Sequence[str], label: str) -> None:
    print(*(cell.rjust(9) for cell in cells), f" {label}")
