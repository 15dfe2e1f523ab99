"""The package's one warning class."""

import os
import sys
import warnings
from types import FrameType

_PACKAGE = os.path.dirname(__file__) + os.sep


class FairnessWarning(UserWarning):
    """A fairness result was produced, but may not mean what it appears to."""


def warn(message: str) -> None:
    """Issue a `FairnessWarning` that points at the first caller outside this package."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FairnessWarning, stacklevel=level)
