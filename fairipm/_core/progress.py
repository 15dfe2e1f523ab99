"""The progress bar of a fit or a search."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Takes the share of the training that has just been done.
Tick = Callable[[float], None]


@contextmanager
def progress_bar(label: str, shown: bool) -> Iterator[Tick]:
    """Yield a function that advances a one-line bar on standard error by a share of its length."""
    done = 0.0
    drawn = -1  # the percentage that the bar last showed

    def tick(share: float) -> None:
        nonlocal done, drawn
        done += share
        percent = min(int(100 * done + 1e-6), 100)
        if shown and percent > drawn:
            drawn = percent
            bar = "#" * (percent // 4)
            print(f"\r{label} [{bar:-<25}] {percent:3d}%", end="", file=sys.stderr, flush=True)

    tick(0)
    try:
        yield tick
        tick(1)
    finally:
        if shown:
            print(file=sys.stderr)
