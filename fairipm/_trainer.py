"""What an estimator asks of a trainer, which sees a problem and settings, never an estimator."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

# Takes the share of a run that has just been done.
Tick = Callable[[float], None]


class Run(Protocol):
    """Models in training, one for each λ, or each budget."""

    n_rounds: int  # epochs, or rounds of boosting

    def advance(self, n_rounds: int, tick: Tick) -> None:
        """Train for some more rounds."""

    def fitted(self, model: int) -> dict[str, Any]:
        """Return one model's fitted attributes as they now stand."""


class Trainer(Protocol):
    """Holds the work that all values share. It can be pickled between runs."""

    # Whether a run of many values costs much less than a run for each.
    stacks: bool

    def start(self, values: Sequence[Any], /) -> Run: ...
