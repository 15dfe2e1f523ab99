"""Training. A trainer sees a problem, an objective and settings, and never an estimator."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from fairipm._core.progress import Tick
from fairipm._objective.losses import Back, Loss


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


class Training(Protocol):
    """Models in training, one for each λ, or each budget."""

    n_rounds: int  # epochs, or rounds of boosting

    def advance(self, n_rounds: int, tick: Tick) -> None:
        """Train for some more rounds."""

    def fitted(self, model: int) -> Fitted:
        """Return one model as it now stands."""


class Trainer(Protocol):
    """Holds the work that all values share. It can be pickled between trainings."""

    # Whether to train for many values at once costs much less than to train for each.
    stacks: bool

    def start(self, values: Sequence[Any], /) -> Training:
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
