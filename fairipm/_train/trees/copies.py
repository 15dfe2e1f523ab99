"""A forest that is grown in runs on some of the rows, and predicts them all."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fairipm._train.trees import backend, export
from fairipm._train.trees.context import TreeContext
from fairipm._train.trees.forest import check_not_diverged
from fairipm._train.trees.levels import Table

if TYPE_CHECKING:
    from lightgbm import Dataset


class Rows(NamedTuple):
    """The rows that a copy learns from, and those that it predicts as it would predict new ones."""

    seen: np.ndarray | slice
    predicted: np.ndarray | slice
    table: Table
    training: "Dataset"
    predicting: "Dataset | None"  # the predicted rows, unless training already sees them that way


def rows_of_copies(context: TreeContext, folds: np.ndarray, sees_groups: bool) -> list[Rows]:
    """Return the rows of each fold's copy, and then those of the copy that sees them all."""
    splits = [(np.flatnonzero(folds != k), np.flatnonzero(folds == k)) for k in np.unique(folds)]
    everyone = slice(None)
    if context.smoother.small_levels:
        copies = [_encoded_apart(context, seen, unseen, sees_groups) for seen, unseen in splits]
        return [*copies, _encoded_apart(context, everyone, everyone, sees_groups)]
    table = context.smoother.table(sees_groups)
    whole = context.shared_dataset(sees_groups)
    copies = [
        Rows(seen, unseen, table, backend.subset(whole, seen), backend.subset(whole, unseen))
        for seen, unseen in splits
    ]
    return [*copies, Rows(everyone, everyone, table, whole, None)]


def _encoded_apart(
    context: TreeContext, seen: np.ndarray | slice, predicted: np.ndarray | slice, sees_groups: bool
) -> Rows:
    """Describe small levels by the rows that the copy sees, so that no others leak into it."""
    table = context.smoother.table_of(seen, sees_groups)
    training = context.dataset(table)
    predicting = backend.like(training, table.as_served(context.problem.X[predicted]))
    return Rows(seen, predicted, table, training, predicting)


class Copy:
    """A forest whose output is `context.start`, an intercept and a weighted sum of its runs."""

    def __init__(self, context: TreeContext, rows: Rows) -> None:
        self._context = context
        self.rows = rows
        self._target = context.target[rows.seen]
        # These turn each row's loss into its weighted negative log-likelihood.
        self._factors = np.float32(1 / context.objective.loss.multiple)
        if context.weights is not None:
            self._factors = self._factors * context.weights[rows.seen]
        # What each finished run adds to the output of all rows, as training sees them.
        self.parts: list[np.ndarray] = []

    def output(self, weights: np.ndarray) -> np.ndarray:
        """Return the output of the finished runs on all the rows.

        `weights` has a column for each finished run, and a last one for the intercept.
        """
        raw = self._context.start + weights[:, -1:].astype(np.float32)
        for part, weight in zip(self.parts, weights.T.astype(np.float32), strict=False):
            raw += weight[:, None] * part
        return raw

    def begin_run(self, raw: np.ndarray, slopes: np.ndarray, **overrides: float) -> None:
        """Go on from this output, with these slopes added to those of the mean loss.

        `overrides` replace some of LightGBM's parameters for this run.
        """
        seen = self.rows.seen
        self._start = raw[:, seen]
        self._raw = self._start
        self._slopes = (raw.shape[1] * slopes[:, seen]).astype(np.float32)
        params = self._context.params_for(self.rows.table, run=len(self.parts)) | overrides
        self._grower = backend.Grower(self.rows.training, params, self.rows.predicting)

    def grow(self) -> None:
        first, second = self._context.objective.loss.derivatives(self._raw, self._target)
        gradient = first * self._factors + self._slopes
        hessian = second * self._factors
        self._grower.grow(gradient.astype(np.float32), hessian.astype(np.float32))
        self._raw = self._grower.output(self._start)

    def grow_without_rule(self, n_rounds: int, **overrides: float) -> list[float]:
        """Grow a first run on the loss alone, and return the loss after each round."""
        start = self._context.start
        self.begin_run(start, np.zeros(start.shape), **overrides)
        losses = []
        for _ in range(n_rounds):
            self.grow()
            losses.append(self.loss())
        return losses

    def loss(self) -> float:
        """Return the mean loss of the rows that the copy sees, or raise if it has diverged."""
        loss = self._context.objective.loss
        with np.errstate(over="ignore", invalid="ignore"):
            _, losses, _, _ = loss.expand(self._raw, self._target)
            mean = float((losses * self._factors).mean())
        check_not_diverged(mean)
        return mean * loss.multiple

    def run_output(self, as_served: bool = False) -> np.ndarray:
        """Return what the present run adds to the output of all rows.

        With `as_served`, the copy of all the rows reads their small levels as it would new rows'.
        """
        part = np.zeros(self._context.start.shape, np.float32)
        part[:, self.rows.seen] = self._grower.output(np.zeros_like(self._start))
        sees_all_rows = isinstance(self.rows.seen, slice)
        if self.rows.predicting is not None and (as_served or not sees_all_rows):
            part[:, self.rows.predicted] = self._grower.predicted_output()
        return part

    def run_trees(self) -> list[str]:
        return export.trees_of(self._grower.text())

    def header(self) -> str:
        return self._grower.header()
