"""Measure a search's metric, and its noise, on any of the search's rows."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from fairipm._data.groups import EncodedGroups
from fairipm._data.people import people_among, read_clusters
from fairipm._data.problem import Data
from fairipm._grouping import for_subset
from fairipm._input.weights import check_weights
from fairipm._measure.cdfs import NobodySelected
from fairipm._measure.comparison import Comparison, compare_rows
from fairipm._measure.models import call_own_metric, take_columns
from fairipm._measure.predictions import read_predictions
from fairipm._measure.rule import Rule
from fairipm._measure.statistics import unfairness
from fairipm._selection.effects import effects_on_people
from fairipm.metrics._resampling import bootstrap_draws, fair_draws, noise_floor

# The number of random draws behind each estimate.
_DRAWS_FOR_FLOOR = 200
_DRAWS_FOR_ERROR = 100
_DRAWS_FOR_MEAN = 16
_DRAWS_FOR_FOLD = 8

Scored = tuple[np.ndarray, np.ndarray]  # some rows, and a model's scores for them


class Evaluator:
    """The search's metric, with the groups of all its rows encoded once.

    Every array of unfairness has an entry for each attribute in `names`. Those in `free_names`
    take no part in the search.
    """

    def __init__(
        self, rule: Rule, data: Data, declined: Collection[str] = (), free: Collection[Any] = ()
    ) -> None:
        """`declined` names metadata that the scorer does not want, and `free` names attributes."""
        self.rule = rule
        self._y = data.y
        n_rows = len(data.y)
        # A scorer that names columns of X decides for itself what is measured.
        columns = {name: take_columns(data.X, keys, name) for name, keys in rule.columns.items()}
        self.metadata = replace(data.metadata.without(declined), **columns).as_tables(n_rows)
        self.weights = check_weights(self.metadata.sample_weight, n_rows)
        encoded = self.metadata.encoded(for_subset(rule.grouping, n_rows), n_rows)

        names = [rule.metric_name] if callable(rule.metric) else encoded.names
        budgets = rule.budgets(names)
        is_limited = _is_limited(names, budgets, free)
        self.names = list(compress(names, is_limited))
        self.free_names = list(compress(names, ~is_limited))
        self.budgets = budgets[is_limited]

        limited = [each for each in encoded.attributes if each.name not in self.free_names]
        people = people_among(read_clusters(data.clusters, n_rows), encoded)
        self.encoded = encoded._replace(attributes=limited, people=people)
        self._encoded_with_free = encoded

    def weights_of(self, rows: np.ndarray) -> np.ndarray | None:
        return None if self.weights is None else self.weights[rows]

    def effects(
        self, rows: np.ndarray, y_preds: Sequence[np.ndarray], ordinary: int | None
    ) -> dict[str, np.ndarray]:
        """Say what some models' scores for these rows do to people, in free attributes too."""
        rule = self.rule
        predictions = [read_predictions(self._y[rows], each, rule, rule.needs) for each in y_preds]
        encoded = self._encoded_with_free.take(rows)
        return effects_on_people(predictions, ordinary, rule, encoded, self.weights_of(rows))

    def compare(self, rows: np.ndarray, y_pred: np.ndarray) -> Comparison:
        """Compare the groups in a model's scores for these rows."""
        encoded = self.encoded.take(rows)
        return compare_rows(self._y[rows], y_pred, encoded, self.weights_of(rows), self.rule)

    def compare_unweighted(
        self, rows: np.ndarray, y_pred: np.ndarray, encoded: EncodedGroups
    ) -> Comparison:
        """Compare without weights, and with the groups `encoded` in place of the rows' own."""
        return compare_rows(self._y[rows], y_pred, encoded, None, self.rule)

    def unfairness(self, rows: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
        """Return each attribute's unfairness, which is NaN if nobody is selected."""
        try:
            return unfairness(self.compare(rows, y_pred))
        except NobodySelected:
            return np.full(len(self.names), np.nan)

    def beyond_noise(self, folds: list[Scored]) -> np.ndarray:
        """Return the folds' mean unfairness less a fair model's, which errs on the low side.

        Pooling the folds blurs a gap when each fold's model puts tied or nearly constant scores in
        another place. Within a fold nothing is blurred.
        """
        values = []
        for seed, (rows, y_pred) in enumerate(folds):
            with suppress(ValueError):  # a fold with no two groups to compare
                comparison = self.compare(rows, y_pred)
                noise = fair_draws(comparison, _DRAWS_FOR_FOLD, seed).mean(axis=1)
                values.append(unfairness(comparison) - noise)
        if not values:
            return np.zeros(len(self.names))
        return np.mean(values, axis=0)

    def noise_floors(self, rows: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
        """Return the floor of each attribute, and then that of the worst."""
        draws = fair_draws(self.compare(rows, y_pred), _DRAWS_FOR_FLOOR)
        return noise_floor(np.vstack([draws, draws.max(axis=0)]).T)

    def standard_errors(self, rows: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
        """Return the bootstrap's standard error of each attribute's unfairness."""
        draws = bootstrap_draws(self.compare(rows, y_pred), _DRAWS_FOR_ERROR)
        return np.nan_to_num(np.nanstd(draws, axis=1))

    def by_chance(self, rows: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
        """Return what a fair model shows on average."""
        return fair_draws(self.compare(rows, y_pred), _DRAWS_FOR_MEAN).mean(axis=1)


def _is_limited(names: Sequence[Any], budgets: np.ndarray, free: Collection[Any]) -> np.ndarray:
    """Flag the attributes that have a finite budget and are not `free`.

    Either test is skipped if it would by itself leave no attribute.
    """
    is_limited = np.ones(len(names), dtype=bool)
    if not np.isinf(budgets).all():
        is_limited &= np.isfinite(budgets)
    if len(free) != len(names):
        is_limited &= np.array([name not in free for name in names])
    return is_limited


class FunctionEvaluator(Evaluator):
    """Measures a user's own function, which gives one number, and whose noise is unknown."""

    def unfairness(self, rows: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
        metadata = self.metadata.take(rows)
        return np.array([call_own_metric(self._y[rows], y_pred, metadata, self.rule)])

    def beyond_noise(self, folds: list[Scored]) -> np.ndarray:
        return np.zeros(1)

    def noise_floors(self, rows: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
        return np.full(2, np.nan)

    def standard_errors(self, rows: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
        return np.zeros(1)

    def by_chance(self, rows: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
        return np.zeros(1)
