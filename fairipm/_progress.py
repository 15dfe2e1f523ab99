"""A progress bar for `verbose`, and scikit-learn's callbacks where it has them (from 1.9)."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

try:
    from sklearn.callback import CallbackSupportMixin, with_callbacks
except ImportError:

    class CallbackSupportMixin:  # type: ignore[no-redef]
        pass

    def with_callbacks(method: Any) -> Any:
        return method


__all__ = ["CallbackSupportMixin", "progress_bar", "with_callbacks"]


@contextmanager
def progress_bar(label: str, total: int, shown: bool) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a one-line bar on standard error."""
    done, drawn = 0, -1

    def advance(amount: int) -> None:
        nonlocal done, drawn
        done += amount
        percent = 100 * done // max(total, 1)
        if shown and percent > drawn:
            drawn = percent
            bar = "#" * (percent // 4)
            print(f"\r{label} [{bar:-<25}] {percent:3d}%", end="", file=sys.stderr, flush=True)

    advance(0)
    try:
        yield advance
    finally:
        if shown:
            print(file=sys.stderr)
