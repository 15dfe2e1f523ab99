"""Certify a budget on rows that no model has seen. docs/method.md derives the guarantee."""

from dataclasses import replace
from typing import Any

import numpy as np

from fairipm._data.attributes import EncodedGroups
from fairipm._data.cell_checks import NothingToCompare
from fairipm._data.checks import listed
from fairipm._data.terms import Terms
from fairipm._selection import holdout
from fairipm._selection.coverage import covered
from fairipm._selection.evaluator import Evaluator
from fairipm._selection.splits import Data
from fairipm._warnings import held_warnings, warn
from fairipm.metrics._bounds import upper_bounds
from fairipm.metrics._comparison import Comparison, strata_of
from fairipm.metrics._decision import NobodySelected
from fairipm.metrics._measures import unfairness_by_attribute
from fairipm.metrics._registry import METRICS, measure_of, metric_of


class Certifier:
    """Splits the rows, and bounds a model's unfairness on the part that is held out."""

    def __init__(
        self,
        evaluator: Evaluator,
        data: Data,
        *,
        share: float,
        level: float,
        seed: int,
        holds_last_rows: bool,
    ) -> None:
        _check_provable(evaluator)
        self._evaluator, self._share, self._level = evaluator, share, level
        self.holds_last_rows = holds_last_rows
        ranks, rng = holdout.lottery(data, seed)
        order = np.arange(len(ranks)) if holds_last_rows else np.argsort(ranks)
        clusters = holdout.numbered_clusters(
            data, order, at_random=None if holds_last_rows else rng
        )
        is_held = holdout.held_out(clusters, share)
        self.held_rows, self.training_rows = np.flatnonzero(is_held), np.flatnonzero(~is_held)
        unit = "rows" if data.clusters is None else "groups"
        self._held_out = f"last {unit}" if holds_last_rows else f"random {unit}"
        if holds_last_rows and self.training_rows[-1] > self.held_rows[0]:
            warn(
                "cv only looks forward, but groups keeps each one's rows together, so the groups "
                "that appear last are held out, and the model trains on rows later than some of "
                "theirs. The certificate is then no test on later rows."
            )
        weights = None if evaluator.weights is None else evaluator.weights[order]
        self._is_drawn = np.empty(len(order), dtype=bool)
        self._is_drawn[order] = holdout.independent_rows(clusters[order], weights, rng)
        self._lottery = rng.random(len(ranks))[ranks]
        self.uncovered: list[str] = []  # the cells that the last bound could not cover
        self._everyone: Comparison | None = None

        specification, rows = evaluator.specification, self.training_rows
        if specification.target_type == "regression":  # bins of y, which no held-out row may move
            weights = None if evaluator.weights is None else evaluator.weights[rows]
            strata = strata_of(specification, data.y[rows].astype(float), weights, None)
            if strata.is_binned:
                evaluator.specification = replace(specification, bin_edges=strata.edges.tolist())

    def expected_slack(self, rows: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
        """Foresee, from validation rows alone, how far above the unfairness the bound will lie."""
        ratio = self._share / (1 - self._share) * len(self.training_rows) / len(rows)
        drawn = self._is_drawn[rows] & (self._lottery[rows] < ratio)
        found = self._bounded(rows[drawn], y_pred[drawn], self._evaluator.encoded)
        if found is None:
            return np.ones(len(self._evaluator.names))
        _, bounds, values = found
        return (bounds - values) / np.sqrt(max(ratio, 1))

    def bound(self, y_pred: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each attribute's bound and the value that it bounds, given all rows' scores."""
        if self._everyone is None:  # for its cells, which are the same for any scores
            with held_warnings():
                self._everyone = self._evaluator.compare(np.arange(len(y_pred)), y_pred)
        everyone, rows = self._everyone, self.held_rows[self._is_drawn[self.held_rows]]
        self.uncovered = []
        found = self._bounded(rows, y_pred[rows], _without_cells_set_aside(everyone))
        if found is None:
            return np.ones(len(everyone.terms)), np.full(len(everyone.terms), np.nan)
        comparison, bounds, values = found
        for index, (whole, held) in enumerate(zip(everyone.terms, comparison.terms, strict=True)):
            if len(cells := np.argwhere(_needed(whole) & (held.size == 0))):
                self.uncovered += [whole.cell_name(*cell) for cell in cells]
                bounds[index] = 1
        return bounds, values

    def _bounded(
        self, rows: np.ndarray, y_pred: np.ndarray, encoded: EncodedGroups
    ) -> tuple[Comparison, np.ndarray, np.ndarray] | None:
        if not len(rows):
            return None
        specification = self._evaluator.specification
        decision = specification.decision if specification.metric == "ratio" else None
        try:
            with held_warnings():
                comparison = self._evaluator.compare(rows, y_pred, encoded.take(rows))
                values = unfairness_by_attribute(comparison, measure_of(specification))
                return comparison, upper_bounds(comparison, decision, self._level), values
        except (NothingToCompare, NobodySelected):
            return None

    def terms(self) -> dict[str, Any]:
        """Return what a certificate from these rows covers, in plain containers."""
        assert self._everyone is not None
        return covered(self._everyone) | {
            "confidence_level": self._level,
            "certify_size": self._share,
            "held_out": self._held_out,
        }

    def refusal(self, bounds: np.ndarray, values: np.ndarray, budgets: np.ndarray) -> str:
        """Say why the first candidate failed, and what it would take."""
        worst = int((bounds / budgets).argmax())
        bound, value, budget = bounds[worst], values[worst], budgets[worst]
        n_rows, n_drawn = len(self._is_drawn), self._is_drawn[self.held_rows].sum()
        text = (
            f"No model could be certified: on the {len(self.held_rows):,} rows held out, the bound "
            f"is {bound:.3g}, and the budget is {budget:g}."
        )
        if n_drawn < len(self.held_rows):
            text += f" Unequal weights, or groups, leave {n_drawn:,} independent rows of those."
        if self.uncovered:
            text += (
                f" They hold no row of {listed(self.uncovered)}, about which nothing can be proved;"
                " merge it, or set it aside with Grouping(min_size=...)."
            )
        has_room = value <= 0.8 * budget
        room = budget - value if has_room else budget / 2
        # The bound's slack falls as 1 / √n. Room for twice the slack makes success likely.
        needed = n_rows * max(2 * (bound - np.nan_to_num(value)) / room, 1.25) ** 2
        model = "this model" if has_room else "a model whose true unfairness is half the budget"
        return (
            f"{text} It would take about {float(f'{needed:.2g}'):,.0f} rows in all, in place of "
            f"{n_rows:,}, to certify {model}. Or raise max_unfairness or certify_size."
        )


def _check_provable(evaluator: Evaluator) -> None:
    encoded, specification = evaluator.encoded, evaluator.specification
    provable = " and ".join(repr(name) for name, each in METRICS.items() if each.can_certify)
    can_certify = metric_of(specification, "confidence_level").can_certify
    refused = {
        f"the metric {specification.metric!r}: only {provable} have a bound": not can_certify,
        "estimated groups, whose reading rests on an assumption": any(
            attribute.probabilities is not None for attribute in encoded.attributes
        ),
        f"over_controls={encoded.over_controls!r}: only the worst level has a bound": (
            encoded.over_controls not in (None, "worst")
        ),
    }
    for what, is_used in refused.items():
        if is_used:
            raise ValueError(f"confidence_level cannot certify {what}. Set confidence_level=None.")


def _without_cells_set_aside(everyone: Comparison) -> EncodedGroups:
    """Let all the rows, and not the few held out, decide which cells are too small."""
    attributes, encoded = [], everyone.encoded
    for terms in everyone.terms:
        is_aside = np.append(terms.set_aside, False)[terms.cells]
        attributes.append(
            terms.attribute._replace(codes=np.where(is_aside, -1, terms.attribute.codes))
        )
    return EncodedGroups(attributes, encoded.controls, replace(encoded.grouping, min_size=0))


def _needed(terms: Terms) -> np.ndarray:
    """Flag the cells that the population may hold and compare, even if the data has no such row."""
    cells = ~terms.set_aside & terms.size.any(axis=1, keepdims=True)
    if terms.attribute.reference is not None:
        cells = cells & cells[:, [terms.attribute.reference]]
    return cells & (cells.sum(axis=1, keepdims=True) > 1)
