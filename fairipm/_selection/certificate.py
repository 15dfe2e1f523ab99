"""Certify a budget on rows that no model has seen. docs/method.md derives the guarantee."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fairipm._data.checks import listed
from fairipm._data.people import People
from fairipm._data.strata import Strata
from fairipm._data.terms import NothingToCompare, Terms
from fairipm._selection.gauge import Gauge
from fairipm._warnings import held_warnings
from fairipm.metrics._bounds import upper_bounds
from fairipm.metrics._comparison import Comparison
from fairipm.metrics._ratios import Decision, NobodySelected


class Certifier:
    """Splits the rows, and bounds a model's unfairness on the part that is held out."""

    def __init__(
        self, gauge: Gauge, clusters: np.ndarray | None, share: float, level: float
    ) -> None:
        _check_provable(gauge)
        self._gauge, self._share, self._level = gauge, share, level
        is_ratio = gauge.scorer.metric == "ratio"
        self._decision = Decision(**gauge.scorer.own_params) if is_ratio else None
        n_rows, rng = len(gauge.people.attributes[0].codes), np.random.default_rng(0)
        clusters = np.arange(n_rows) if clusters is None else pd.factorize(clusters)[0]
        n_clusters = clusters.max() + 1
        is_held = (rng.permutation(n_clusters) < round(share * n_clusters))[clusters]
        if is_held.all() or not is_held.any():
            raise ValueError(
                f"certify_size={share} of {n_clusters} rows or groups leaves one part empty."
            )
        self.held_rows, self.training_rows = np.flatnonzero(is_held), np.flatnonzero(~is_held)
        self._is_drawn = _independent_rows(clusters, gauge.weights, rng)
        self._lottery = rng.random(n_rows)
        self.uncovered: list[str] = []  # the cells that the last bound could not cover

    def expected_slack(self, rows: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
        """Foresee, from validation rows alone, how far above the unfairness the bound will lie."""
        unknown = np.ones(len(self._gauge.people.attributes))
        ratio = self._share / (1 - self._share) * len(self.training_rows) / len(rows)
        drawn = self._is_drawn[rows] & (self._lottery[rows] < ratio)
        if not drawn.any():
            return unknown
        try:
            with held_warnings():
                people = self._gauge.people.take(rows[drawn])
                comparison = self._gauge.compare(rows[drawn], y_pred[drawn], people=people)
                slack = self._bounds(comparison) - self._gauge.unfairness(comparison)
        except (NothingToCompare, NobodySelected):
            return unknown
        return slack / np.sqrt(max(ratio, 1))

    def bound(self, y_pred: np.ndarray, strata: Strata) -> tuple[np.ndarray, np.ndarray]:
        """Return each attribute's bound and the value that it bounds, given all rows' scores."""
        gauge, rows = self._gauge, self.held_rows[self._is_drawn[self.held_rows]]
        n_attributes, self.uncovered = len(gauge.people.attributes), []
        unknown = np.ones(n_attributes), np.full(n_attributes, np.nan)
        if not len(rows):
            return unknown
        with held_warnings():
            everyone = gauge.compare(gauge.counted, y_pred[gauge.counted], strata=strata)
            people = _without_cells_set_aside(everyone.terms, everyone.people)
            people = people.take(np.searchsorted(gauge.counted, rows))
            try:
                comparison = gauge.compare(rows, y_pred[rows], people=people, strata=strata)
                bounds, values = self._bounds(comparison), gauge.unfairness(comparison)
            except (NothingToCompare, NobodySelected):
                return unknown
        for index, (whole, held) in enumerate(zip(everyone.terms, comparison.terms, strict=True)):
            if len(cells := np.argwhere(_needed(whole) & (held.size == 0))):
                self.uncovered += [whole.cell_name(*cell) for cell in cells]
                bounds[index] = 1
        return bounds, values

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

    def _bounds(self, comparison: Comparison) -> np.ndarray:
        return upper_bounds(comparison, self._decision, self._level)


def _check_provable(gauge: Gauge) -> None:
    people, metric = gauge.people, gauge.scorer.metric
    refused = {
        f"the metric {metric!r}: only 'kolmogorov' and 'ratio' have a bound": metric
        not in ("kolmogorov", "ratio"),
        "estimated groups, whose reading rests on an assumption": any(
            attribute.probabilities is not None for attribute in people.attributes
        ),
        "over_controls='mean': only the worst level has a bound": people.controls is not None
        and people.grouping.over_controls == "mean",
    }
    for what, is_used in refused.items():
        if is_used:
            raise ValueError(f"confidence_level cannot certify {what}. Set confidence_level=None.")


def _independent_rows(clusters: np.ndarray, weights: np.ndarray | None, rng: Any) -> np.ndarray:
    """Flag rows that are independent, unweighted draws from the weighted population.

    This is rejection sampling: each cluster gives at most one row, with a chance of that row's
    weight over the heaviest cluster's.
    """
    weights = np.ones(len(clusters)) if weights is None else weights
    totals = np.bincount(clusters, weights)
    mark = (rng.random(len(totals)) * totals.max())[clusters]
    ends = pd.Series(weights).groupby(clusters).cumsum().to_numpy()
    return (ends - weights <= mark) & (mark < ends)


def _without_cells_set_aside(all_terms: list[Terms], people: People) -> People:
    """Let all the rows, and not the few held out, decide which cells are too small."""
    attributes = []
    for terms in all_terms:
        is_aside = np.append(terms.set_aside, False)[terms.cells]
        attributes.append(
            terms.attribute._replace(codes=np.where(is_aside, -1, terms.attribute.codes))
        )
    return People(attributes, people.controls, replace(people.grouping, min_size=0))


def _needed(terms: Terms) -> np.ndarray:
    """Flag the cells that the population may hold and compare, even if the data has no such row."""
    cells = ~terms.set_aside & terms.size.any(axis=1, keepdims=True)
    if terms.attribute.reference is not None:
        cells = cells & cells[:, [terms.attribute.reference]]
    return cells & (cells.sum(axis=1, keepdims=True) > 1)
