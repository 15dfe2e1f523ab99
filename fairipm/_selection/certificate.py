"""Certify a budget on rows that no model has seen. docs/method.md derives the guarantee."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from fairipm._core.hashing import hash_values
from fairipm._core.warnings import held_warnings, warn
from fairipm._data.groups import EncodedGroups
from fairipm._data.problem import Data
from fairipm._data.terms import NothingToCompare, Terms
from fairipm._input.containers import to_pandas
from fairipm._input.messages import listed
from fairipm._input.parameters import check_share
from fairipm._measure.cdfs import NobodySelected
from fairipm._measure.comparison import Comparison, strata_of
from fairipm._measure.models import coverage_of
from fairipm._measure.rule import METRICS
from fairipm._measure.statistics import unfairness
from fairipm._selection.evaluator import Evaluator
from fairipm._selection.folds import within
from fairipm.metrics._bounds import upper_bounds

# A refusal says how many rows would certify the model itself only if its unfairness is at most
# this share of the budget.
_NEAR_BUDGET = 0.8
_LEAST_GROWTH = 1.25  # a refusal asks for at least the square of this times the rows
_HASH_MULTIPLIER = np.uint64(1_000_003)  # mixes each further column into a row's fingerprint


class Certifier:
    """Splits the rows, and bounds a model's unfairness on the part that is held out."""

    def __init__(
        self, evaluator: Evaluator, data: Data, settings: Any, seed: int, holds_last_rows: bool
    ) -> None:
        """`settings` has the parameters of `FairSearchCV`."""
        check_share("confidence_level", settings.confidence_level)
        _check_provable(evaluator)
        self._share = settings.certify_size
        self._level = settings.confidence_level
        self._evaluator = evaluator
        self._holds_last_rows = holds_last_rows

        ranks, rng = _random_ranks(data, seed)
        unit = "rows" if data.clusters is None else "groups"
        if holds_last_rows:
            order = np.arange(len(ranks))
            clusters = _numbered_clusters(data, order)
            self._description = f"last {unit}"
        else:
            order = np.argsort(ranks)
            clusters = _numbered_clusters(data, order)
            # A large cluster tends to appear early, so the order of appearance is not random.
            clusters = rng.permutation(clusters.max() + 1)[clusters]
            self._description = f"random {unit}"
        is_held = _is_held_out(clusters, self._share)
        self.held_rows = np.flatnonzero(is_held)
        self.training_rows = np.flatnonzero(~is_held)
        self._warn_if_trained_on_later_rows()

        # A bound uses only the rows that are drawn, since those are independent.
        self._is_drawn = np.empty(len(order), dtype=bool)
        self._is_drawn[order] = independent_rows(clusters[order], evaluator.weights_of(order), rng)
        self._lottery = rng.random(len(ranks))[ranks]  # thins the rows in `expected_slack`
        self.uncovered: list[str] = []  # the cells that the last bound could not cover
        self._everyone: Comparison | None = None
        self._fix_bins(data.y)

    def _warn_if_trained_on_later_rows(self) -> None:
        if self._holds_last_rows and self.training_rows[-1] > self.held_rows[0]:
            warn(
                "cv only looks forward, but groups keeps each one's rows together, so the groups "
                "that appear last are held out, and the model trains on rows later than some of "
                "theirs. The certificate is then no test on later rows."
            )

    def _fix_bins(self, y: np.ndarray) -> None:
        """Put any bins of a numeric `y` in the evaluator's rule, so no held-out row moves them."""
        rule = self._evaluator.rule
        if rule.target_type != "regression":
            return
        rows = self.training_rows
        strata = strata_of(rule, y[rows].astype(float), self._evaluator.weights_of(rows), None)
        if strata.is_binned:
            self._evaluator.rule = rule.but(bin_edges=strata.edges.tolist())

    def for_training_rows(self, cv: Any) -> Any:
        """Return a `cv` for the rows that are not held out."""
        n_rows = len(self._is_drawn)
        rows = self.training_rows
        if self._holds_last_rows:
            # Splits over time are scaled down, or they would have little or nothing to validate.
            rows = np.arange(len(rows)) * n_rows // len(rows)
        return within(cv, n_rows, rows)

    def expected_slack(self, rows: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
        """Foresee, from validation rows alone, how far above the unfairness the bound will lie."""
        held_per_row = self._share / (1 - self._share) * len(self.training_rows) / len(rows)
        # Use as many rows as are held out. If there are fewer, scale the slack, which is 1 / √n.
        drawn = self._is_drawn[rows] & (self._lottery[rows] < held_per_row)
        found = self._bounded(rows[drawn], y_pred[drawn], self._evaluator.encoded)
        if found is None:
            return np.ones(len(self._evaluator.names))
        _, bounds, values = found
        return (bounds - values) / np.sqrt(max(held_per_row, 1))

    def bound(self, y_pred: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each attribute's bound and the value that it bounds, given all rows' scores."""
        if self._everyone is None:  # for its cells, which are the same for any scores
            with held_warnings():
                self._everyone = self._evaluator.compare(np.arange(len(y_pred)), y_pred)
        everyone = self._everyone
        rows = self.held_rows[self._is_drawn[self.held_rows]]
        self.uncovered = []
        found = self._bounded(rows, y_pred[rows], _without_cells_set_aside(everyone))
        if found is None:
            return np.ones(len(everyone.terms)), np.full(len(everyone.terms), np.nan)
        comparison, bounds, values = found
        for index, (whole, held) in enumerate(zip(everyone.terms, comparison.terms, strict=True)):
            cells = np.argwhere(_needed(whole) & (held.size == 0))
            if len(cells):
                self.uncovered += [whole.cell_name(*cell) for cell in cells]
                bounds[index] = 1
        return bounds, values

    def _bounded(
        self, rows: np.ndarray, y_pred: np.ndarray, encoded: EncodedGroups
    ) -> tuple[Comparison, np.ndarray, np.ndarray] | None:
        """Return the comparison, its bounds and its values, or None if nothing can be compared."""
        if not len(rows):
            return None
        try:
            with held_warnings():
                comparison = self._evaluator.compare_unweighted(rows, y_pred, encoded.take(rows))
                values = unfairness(comparison)
                return comparison, upper_bounds(comparison, self._level), values
        except (NothingToCompare, NobodySelected):
            return None

    def certificate(self) -> dict[str, Any]:
        """Return what a certificate from these rows covers, in plain containers."""
        assert self._everyone is not None
        return certified_coverage(self._everyone) | {
            "confidence_level": self._level,
            "certify_size": self._share,
            "held_out": self._description,
        }

    def refusal(self, bounds: np.ndarray, values: np.ndarray, budgets: np.ndarray) -> str:
        """Say why the first candidate failed, and what it would take."""
        worst = int((bounds / budgets).argmax())
        bound = bounds[worst]
        budget = budgets[worst]
        n_drawn = self._is_drawn[self.held_rows].sum()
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
        return f"{text} {_rows_needed(len(self._is_drawn), bound, values[worst], budget)}"


def _rows_needed(n_rows: int, bound: float, value: float, budget: float) -> str:
    """Say how many rows would bring a bound that failed within the budget."""
    if value <= _NEAR_BUDGET * budget:
        room = budget - value
        model = "this model"
    else:
        room = budget / 2
        model = "a model whose true unfairness is half the budget"
    # The bound's slack falls as 1 / √n. Room for twice the slack makes success likely.
    slack = bound - np.nan_to_num(value)
    needed = n_rows * max(2 * slack / room, _LEAST_GROWTH) ** 2
    roughly = float(f"{needed:.2g}")
    return (
        f"It would take about {roughly:,.0f} rows in all, in place of {n_rows:,}, to certify "
        f"{model}. Or raise max_unfairness or certify_size."
    )


def certified_coverage(comparison: Comparison) -> dict[str, Any]:
    """Narrow a fit's coverage to the groups, cells and bins that a comparison compares."""
    coverage = coverage_of(comparison.encoded, comparison.weights)
    strata = comparison.strata
    for attribute, terms in zip(coverage["attributes"], comparison.terms, strict=True):
        labels = terms.attribute.labels
        cells = np.argwhere(terms.compared)  # a stratum and a group in each row
        attribute["groups"] = [labels[group] for group in np.unique(cells[:, 1])]
        attribute["cells"] = [[terms.stratum_names[k], labels[group]] for k, group in cells]
    return coverage | {"bin_edges": strata.edges.tolist() if strata.is_binned else None}


def _check_provable(evaluator: Evaluator) -> None:
    """Refuse a rule or groups for which there is no bound."""
    encoded = evaluator.encoded
    rule = evaluator.rule
    if not rule.kind("confidence_level").can_certify:
        provable = " and ".join(repr(name) for name, each in METRICS.items() if each.can_certify)
        what = f"the metric {rule.metric!r}: only {provable} have a bound"
    elif any(attribute.probabilities is not None for attribute in encoded.attributes):
        what = "estimated groups, whose reading rests on an assumption"
    elif encoded.over_controls not in (None, "worst"):
        what = f"over_controls={encoded.over_controls!r}: only the worst level has a bound"
    else:
        return
    raise ValueError(f"confidence_level cannot certify {what}. Set confidence_level=None.")


def _without_cells_set_aside(everyone: Comparison) -> EncodedGroups:
    """Return the groups, with the rows of cells that are too small put in no group.

    In this way all the rows, and not the few held out, decide which cells are too small.
    """
    encoded = everyone.encoded
    attributes = []
    for terms in everyone.terms:
        # The appended flag is that of the rows in no cell, whose code is -1.
        is_set_aside = np.append(terms.set_aside, False)[terms.cells]
        codes = np.where(is_set_aside, -1, terms.attribute.codes)
        attributes.append(terms.attribute._replace(codes=codes))
    return EncodedGroups(attributes, encoded.controls, replace(encoded.grouping, min_size=0))


def _needed(terms: Terms) -> np.ndarray:
    """Flag the cells that the population may hold and compare, even if the data has no such row."""
    cells = ~terms.set_aside & terms.size.any(axis=1, keepdims=True)
    if terms.attribute.reference is not None:
        cells = cells & cells[:, [terms.attribute.reference]]
    return cells & (cells.sum(axis=1, keepdims=True) > 1)


def _random_ranks(data: Data, seed: int) -> tuple[np.ndarray, np.random.Generator]:
    """Return a random rank for each row, and a generator. Neither depends on the rows' order.

    Fixed positions would hold out a biased part of every table that is sorted in the same way. So
    the rows are first ordered by their contents, which also seed the shuffle.
    """
    keys = _fingerprints(data)
    rng = np.random.default_rng([seed, int(keys.sum())])
    ranks = np.empty(len(keys), dtype=int)
    ranks[np.argsort(keys, kind="stable")] = rng.permutation(len(keys))
    return ranks, rng


def _fingerprints(data: Data) -> np.ndarray:
    """Return a hash of each row's features, target and metadata."""
    X = to_pandas(data.X)
    if sparse.issparse(X):
        X = X @ np.random.default_rng(0).random(X.shape[1])
    elif not isinstance(X, pd.DataFrame | pd.Series):
        dtype = None if hasattr(X, "dtype") else object  # a list may mix numbers and text
        X = np.asarray(X, dtype=dtype).reshape(len(data.y), -1)
    keys = np.zeros(len(data.y), np.uint64)
    for part in X, data.y, *data.metadata.given().values():
        for _, column in pd.DataFrame(part).infer_objects().items():
            # Numbers are widened, and the rest is text, so that the container does not matter.
            if column.dtype.kind in "biuf":
                values = column.astype(float)
            else:
                values = column.astype(object).map(str, na_action="ignore").astype(object)
            keys = keys * _HASH_MULTIPLIER + hash_values(values.to_numpy())
    return keys


def _is_held_out(clusters: np.ndarray, share: float) -> np.ndarray:
    """Flag the rows of the last clusters, which are numbered from 0."""
    n_clusters = clusters.max() + 1
    is_held = clusters >= n_clusters - round(share * n_clusters)
    if is_held.all() or not is_held.any():
        raise ValueError(f"certify_size={share} of {n_clusters} rows or groups empties a part.")
    return is_held


def independent_rows(
    clusters: np.ndarray, weights: np.ndarray | None, rng: np.random.Generator
) -> np.ndarray:
    """Flag rows that are independent, unweighted draws from the weighted population.

    This is rejection sampling: each cluster gives at most one row, with a chance of that row's
    weight over the heaviest cluster's.
    """
    if weights is None:
        weights = np.ones(len(clusters))
    totals = np.bincount(clusters, weights)
    # Lay each cluster's weights end to end, and take the row on which a random mark falls.
    mark = (rng.random(len(totals)) * totals.max())[clusters]
    ends = pd.Series(weights).groupby(clusters).cumsum().to_numpy()
    return (ends - weights <= mark) & (mark < ends)


def _numbered_clusters(data: Data, order: np.ndarray) -> np.ndarray:
    """Number the clusters, or else the rows, as they first appear in `order`."""
    names = order if data.clusters is None else data.clusters[order]
    codes, _ = pd.factorize(names)
    clusters = np.empty(len(order), dtype=int)
    clusters[order] = codes
    return clusters
