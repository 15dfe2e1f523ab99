"""Trees in training, and the objective at their output."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fairipm._objective.penalty import Penalty
from fairipm._trees import backend, export
from fairipm._trees.context import TreeContext
from fairipm._trees.gradient import Gradient


@dataclass(frozen=True, kw_only=True)
class Stage:
    """A forest as it stood after some rounds. It can be pickled, and grown further."""

    trees: list[str]
    raw: np.ndarray  # on the training rows, with the offset
    losses: list[float]
    penalties: list[float]

    def cut_to(self, n_rounds: int, n_trees: int, raw: np.ndarray) -> "Stage":
        """Return an earlier stage, given its output."""
        return Stage(
            trees=self.trees[:n_trees],
            raw=raw,
            losses=self.losses[:n_rounds],
            penalties=self.penalties[:n_rounds],
        )


class Forest:
    """`sees_groups` lets the trees split a column of small levels by the groups' shares."""

    def __init__(
        self,
        context: TreeContext,
        *,
        sees_groups: bool,
        penalty: Penalty | None = None,
        start: Stage | None = None,
    ) -> None:
        self._context, self._sees_groups = context, sees_groups
        self._start = start or Stage(trees=[], raw=context.start, losses=[], penalties=[])
        self._gradient = Gradient(context.objective, context.target, context.weights, penalty)
        self.point = self._gradient.at(self._start.raw)
        self._losses, self._penalties = list(self._start.losses), list(self._start.penalties)

    @cached_property
    def _grower(self) -> backend.Grower:
        return self._context.grower(self._sees_groups)

    @property
    def size(self) -> int:
        """The number of rounds so far."""
        return len(self._losses)

    def count_trees(self) -> int:
        return len(self._start.trees) + self._grower.count_trees()

    def grow(self, gradient: np.ndarray, damping: float = 1.0) -> None:
        hessian = self.point.hessian if damping == 1 else self.point.hessian * damping
        self._grower.grow(gradient, hessian)
        del self.point, hessian  # frees their arrays before the next are made
        self.point = self._gradient.at(self._grower.output(self._start.raw))
        self._losses.append(self.point.loss)
        self._penalties.append(self.point.penalty)

    def stage(self) -> Stage:
        grown = export.trees_of(self._grower.text())
        return Stage(
            trees=self._start.trees + grown,
            raw=self.point.raw,
            losses=list(self._losses),
            penalties=list(self._penalties),
        )

    def fitted(self, stage: Stage) -> dict[str, Any]:
        """Return the fitted attributes of this forest at one of its stages."""
        context, header = self._context, self._grower.header()
        return {
            "booster_": context.to_booster(header, stage.trees, stage.raw, self._sees_groups),
            "loss_curve_": list(stage.losses),
            "penalty_curve_": list(stage.penalties),
            "n_iter_": len(stage.losses),
        }
