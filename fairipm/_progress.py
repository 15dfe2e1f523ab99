"""A progress bar for `verbose`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from fairipm._trainer import Tick


@contextmanager
def progress_bar(label: str, shown: bool) -> Iterator[Tick]:
    """Yield a function that advances a one-line bar on standard error by a share of its length."""
    done, drawn = 0.0, -1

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
