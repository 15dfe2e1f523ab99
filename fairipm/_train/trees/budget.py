"""Boost to a budget: the ordinary model if that is within it, or else one that is pulled back."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fairipm._core import Budget
from fairipm._measure.rule import Rule
from fairipm._train import Fitted, Tick
from fairipm._train.penalty import Cells
from fairipm._train.trees.context import TreeContext
from fairipm._train.trees.forest import Forest, Stage
from fairipm._train.trees.pulls import Histogram, Pull, Reader, Reading

# The first trees give few distinct scores, which no pull can part. They stay the ordinary model's.
_SHARED_ROUNDS = 0.1
# A model that is this many times over its budget by then is taken to stay over it.
_FAR_OVER = 2.0
# The model wavers around its budget, so it may give up this share of its rounds to end within it.
_SPARE_ROUNDS = 0.1


class Ordinary(NamedTuple):
    stage: Stage
    unfairness: np.ndarray


class _Best(NamedTuple):
    misses: tuple[int, float]
    n_rounds: int
    n_trees: int
    raw: np.ndarray


class BudgetTrainer:
    stacks = False

    def __init__(self, context: TreeContext, rule: Rule) -> None:
        if not context.problem.terms:
            raise ValueError(
                "max_unfairness needs sensitive_features: the groups to compare. Pass them to fit; "
                "on a pipeline, turn metadata routing on, or prefix the step's name."
            )
        self.context, self.reader = context, Reader(context, rule)

    def start(self, values: Sequence[Budget]) -> "BudgetRun":
        (budget,) = values
        names = [terms.attribute.name for terms in self.context.problem.terms]
        budgets, reader = self.reader.rule.but(max_unfairness=budget).budgets(names), self.reader
        span, is_finite = np.ptp(self.context.problem.target), np.isfinite(budgets)
        is_gap_in_y = reader.compares_means and not (
            reader.is_ratio or self.context.objective.penalise_loss
        )
        if is_gap_in_y and (budgets[is_finite] > span).any():
            raise ValueError(
                f"max_unfairness={budget!r} limits nothing, because y spans only {span:.3g}. The "
                "budget is in the units of the y that this estimator gets, after any transform."
            )
        return BudgetRun(self, budgets)

    @cached_property
    def early(self) -> Ordinary:
        return self._ordinary(int(_SHARED_ROUNDS * self.context.n_rounds))

    @cached_property
    def final(self) -> Ordinary:
        return self._ordinary(self.context.n_rounds)

    def _ordinary(self, n_rounds: int) -> Ordinary:
        forest = Forest(self.context, sees_groups=False)
        while forest.size < n_rounds:
            forest.grow(forest.point.loss_gradient)
        return Ordinary(forest.stage(), self.reader.unfairness(forest.point.raw))


class BudgetRun:
    def __init__(self, trainer: BudgetTrainer, budgets: np.ndarray) -> None:
        self._trainer, self._budgets = trainer, budgets
        self._context, self._reader = trainer.context, trainer.reader
        self._is_over = np.zeros(len(budgets), dtype=bool)
        if np.isfinite(budgets).any():
            self._is_over = trainer.early.unfairness > _FAR_OVER * budgets
        if not self._is_over.any():
            self._is_over = trainer.final.unfairness > budgets
        self._is_needed = bool(self._is_over.any())
        start = trainer.early if self._is_needed else trainer.final
        self._forest = Forest(self._context, sees_groups=self._is_needed, start=start.stage)
        self.n_rounds, self._done = max(self._context.n_rounds - self._forest.size, 1), 0
        self._pulls: dict[int, list[Pull]] = {}  # by attribute, one for each reading
        self._best: _Best | None = None

    def advance(self, n_rounds: int, tick: Tick) -> None:
        for _ in range(n_rounds):
            if self._is_needed:
                self._forest.grow(self._gradient())
            self._done += 1
            tick(1 / self.n_rounds)

    def _gradient(self) -> np.ndarray:
        context, point = self._context, self._forest.point
        readings, gradient = self._reader.readings(point.raw), point.loss_gradient.copy()
        self._start_pulls(readings, point.raw)
        for index, reading in enumerate(readings):
            pulls, histogram = np.zeros(gradient.shape[1], np.float32), None
            if not self._reader.compares_means:
                histogram = Histogram(reading, point.hessian, context.weights, self._n_bins)
            for own in self._pulls.values():
                own[index].add(reading, histogram, point.hessian, pulls)
            gradient[reading.outputs] += pulls * reading.slopes
        self._keep_if_best()
        return gradient

    @cached_property
    def _n_bins(self) -> int:
        terms = self._context.problem.terms
        n_cells = max(int(each.compared.sum()) for each in terms)
        return int(np.clip(max(len(terms[0].stratum), 2**17) // n_cells, 128, 1024))

    def _start_pulls(self, readings: list[Reading], raw: np.ndarray) -> None:
        """Take on the attributes that are over their budgets. Others' pulls can put one there."""
        context, is_over = self._context, self._is_over
        is_idle = [k not in self._pulls and np.isfinite(b) for k, b in enumerate(self._budgets)]
        if any(is_idle) and self._done in {self.n_rounds * k // 5 for k in (1, 2, 3, 4)} - {0}:
            is_over = self._reader.unfairness(raw) > 0.9 * self._budgets
        for index in np.flatnonzero(is_over & is_idle).tolist():
            cells = Cells(context.problem.terms[index], context.expected(index))
            self._pulls[index] = [
                Pull(
                    self._reader,
                    cells,
                    self._budgets[index],
                    context.learning_rate,
                    each.threshold is not None,
                    self.n_rounds - self._done,
                )
                for each in readings
            ]

    def _keep_if_best(self) -> None:
        if self._done < (1 - _SPARE_ROUNDS) * self.n_rounds:
            return
        worst = [max(pull.unfairness for pull in own) for own in self._pulls.values()]
        # The bins hide a little of the gap.
        misses = _misses(np.array(worst), 0.99 * self._budgets[list(self._pulls)])
        if self._best is None or misses <= self._best.misses:
            forest = self._forest
            self._best = _Best(misses, forest.size, forest.count_trees(), forest.point.raw)

    def fitted(self, model: int) -> Fitted:
        forest, stage, binding = self._forest, self._forest.stage(), self._binding()
        unfairness = self._reader.unfairness(stage.raw)
        if self._done < self.n_rounds:
            pass  # a callback asks for the model as it stands
        elif not binding["group"] and (self._trainer.final.unfairness <= self._budgets).all():
            forest = Forest(self._context, sees_groups=False)
            stage = self._trainer.final.stage
        elif self._best is not None and (unfairness > self._budgets).any():
            earlier = self._reader.unfairness(self._best.raw)
            if _misses(earlier, self._budgets) < _misses(unfairness, self._budgets):
                stage = stage.cut_to(*self._best[1:])
        fitted, context = forest.fitted(stage), self._context
        raw = (context.output_of(fitted["booster_"]) - context.center) / context.scale
        unfairness = self._reader.unfairness(raw)
        limited = unfairness[np.isfinite(self._budgets) | np.isinf(self._budgets).all()]
        fitted |= {"training_unfairness_": float(limited.max()), "_binding": binding}
        return Fitted(fitted, list(self._misses(unfairness)) if self._done == self.n_rounds else [])

    def _misses(self, unfairness: np.ndarray) -> Iterator[str]:
        problem = self._context.problem
        for index, terms in enumerate(problem.terms):
            name, value, budget = terms.attribute.name, unfairness[index], self._budgets[index]
            if np.isnan(value) and np.isfinite(budget):
                yield (
                    f"Nobody is selected among the training rows of {name!r}, so its budget could "
                    "not be checked. Check the metric's threshold, pos_label and favorable."
                )
            elif value > budget:
                smallest = terms.size[terms.compared].min()
                advice = (
                    f"Its smallest cell has {smallest:,.0f} rows. Raise the budget or max_iter, "
                    "merge small groups, or add features that tell tied rows apart."
                )
                if problem.offset is not None:
                    alone = self._reader.unfairness(self._context.start)[index]
                    advice = offset_is_unfair(alone) if alone > budget else advice
                yield (
                    f"The training rows do not meet the budget of {budget:g} for {name!r}: the "
                    f"unfairness is {value:.4g}. {advice}"
                )

    def _binding(self) -> dict[str, list[Any]]:
        names = "attribute", "stratum", "group", "direction", "rate_low", "rate_high"
        rows = []
        for pull in (pull for own in self._pulls.values() for pull in own):
            cells, values = pull.cells, pull.multipliers.values
            for direction, is_active in ("raised", values < -1e-9), ("lowered", values > 1e-9):
                for cell in np.flatnonzero(is_active.any(axis=1)):
                    attribute, rates = cells.terms.attribute, pull.selected[is_active[cell]]
                    place = (
                        cells.terms.stratum_names[cells.stratum[cell]],
                        attribute.labels[cells.group[cell]],
                    )
                    rows.append(
                        (attribute.name, *place, direction, float(rates.min()), float(rates.max()))
                    )
        return {name: [row[index] for row in rows] for index, name in enumerate(names)}


def _misses(unfairness: np.ndarray, budgets: np.ndarray) -> tuple[int, float]:
    ratios = unfairness / budgets
    return int((ratios > 1).sum()), float(np.maximum(ratios, 1).sum())


def offset_is_unfair(unfairness: float) -> str:
    return (
        f"The offset alone has an unfairness of {unfairness:.3g}. The model cannot see it, and so "
        "can cancel it only through features that predict the groups. Raise the budget, or pass a "
        "copy of the offset as a feature."
    )
