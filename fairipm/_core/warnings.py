"""The package's one warning class, and a way to hold its warnings back."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType

# The frames of these libraries lie between the user's line and ours.
_GO_BETWEENS = ("fairipm", "sklearn", "joblib", "contextlib")
_held: ContextVar[list[str] | None] = ContextVar("held_warnings", default=None)


class FairnessWarning(UserWarning):
    """A fairness result was produced, but may not mean what it appears to."""


def warn(*messages: str, category: type[Warning] = FairnessWarning) -> None:
    """Issue each message so that it points at the user's own line.

    Within `held_warnings`, a `FairnessWarning` is collected instead.
    """
    held = _held.get()
    if held is not None and category is FairnessWarning:
        held += [message for message in dict.fromkeys(messages) if message not in held]
        return
    frame: FrameType = sys._getframe()
    level = 1
    while frame.f_back and _library_of(frame) in _GO_BETWEENS:
        frame = frame.f_back
        level += 1
    for message in messages:
        warnings.warn(message, category, stacklevel=level)


def _library_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").split(".")[0]


@contextmanager
def held_warnings() -> Iterator[list[str]]:
    """Collect the block's distinct messages instead of issuing them.

    Unlike `warnings.catch_warnings`, this leaves other threads and the user's filters alone.
    """
    messages: list[str] = []
    token = _held.set(messages)
    try:
        yield messages
    finally:
        _held.reset(token)
