"""Training. A trainer sees a problem, an objective and settings, and never an estimator."""

import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from fairipm._objective.losses import Back, Loss

# Takes the share of the training that has just been done.
Tick = Callable[[float], None]


class SelfCheck(NamedTuple):
    """What a fit to a budget measured of itself, which a search can use."""

    unfairness: Mapping[Hashable, float] = {}  # the value that each budget was held to
    unseen: np.ndarray | None = None  # the raw output that this was measured on


class Fitted(NamedTuple):
    """One trained model, and what its training has to tell."""

    attributes: dict[str, Any]  # by their names on the estimator, which are their saved keys
    misses: Sequence[str] = ()  # a sentence for each budget that was not met
    raw: np.ndarray | None = None  # the output on the training rows, if it is at hand
    cautions: Sequence[str] = ()  # what else the user must know, whoever set the budget
    self_check: SelfCheck = SelfCheck()


class Run(Protocol):
    """Models in training, one for each λ, or each budget."""

    n_rounds: int  # epochs, or rounds of boosting

    def advance(self, n_rounds: int, tick: Tick) -> None:
        """Train for some more rounds."""

    def fitted(self, model: int) -> Fitted:
        """Return one model as it now stands."""


class Trainer(Protocol):
    """Holds the work that all values share. It can be pickled between runs."""

    # Whether a run of many values costs much less than a run for each.
    stacks: bool

    def start(self, values: Sequence[Any], /) -> Run:
        """Begin to train a model for each value of λ, or each budget."""


@dataclass(frozen=True)
class Objective:
    """`loss + λ D²`, apart from λ and the terms."""

    loss: Loss
    kernel: str
    bandwidth: float
    penalise_loss: bool  # compare the rows' losses instead of their scores

    def compared(
        self, scores: np.ndarray, losses: np.ndarray, first: np.ndarray
    ) -> tuple[np.ndarray, Back]:
        """Return what the penalty compares, and what turns slopes in that into the raw output's.

        `first` has the first derivative of each row's loss.
        """
        if self.penalise_loss:
            return losses[None], lambda slopes: slopes * first
        return scores, lambda slopes: self.loss.pull_back(scores, slopes)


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
