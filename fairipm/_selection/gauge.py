"""Measure a search's unfairness on any of its rows."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.model_selection import check_cv

from fairipm._data.checks import check_weights
from fairipm._data.people import People, encode_people
from fairipm._data.problem import Metadata, count_rows
from fairipm._data.strata import Strata
from fairipm._grouping import Grouping, check_grouping
from fairipm._selection.splits import Data
from fairipm._wrappers import declined
from fairipm.metrics._comparison import Comparison, compare_rows
from fairipm.metrics._measures import unfairness_by_attribute
from fairipm.metrics._resampling import fair_draws, noise_floor
from fairipm.metrics._responses import describe, respond
from fairipm.metrics._scorers import FairnessScorer


def measured_as(fair: Any) -> dict[str, Any]:
    """Return the metric arguments that a search takes from its fair estimator."""
    names = "criterion", "grouping", "n_strata"
    return {name: getattr(fair, name) for name in names if hasattr(fair, name)}


class Gauge:
    """The search's metric, with the groups of all its rows encoded once."""

    def __init__(
        self, scorer: FairnessScorer, defaults: dict[str, Any], estimator: Any, data: Data
    ) -> None:
        self.scorer, self._y = scorer, data.y
        self._classes = np.unique(data.y) if is_classifier(estimator) else None
        defaults = {**defaults, **describe(estimator, self._classes)}
        self.options = scorer.options(None, None, defaults)[1]
        # A scorer that names columns of X decides for itself what is measured.
        from_columns = Metadata(scorer.sensitive_columns, scorer.control_columns).given()
        ignored = dict.fromkeys([*from_columns, *declined(scorer, "score")])
        sensitive, controls, weights = scorer.metadata(data.X, data.metadata._replace(**ignored))
        self.weights = check_weights(weights, len(data.y))
        self.counted = np.flatnonzero(
            np.ones(len(data.y)) if self.weights is None else self.weights
        )
        self.people = encode_people(
            sensitive, controls, self.for_folds(self.options.grouping), len(data.y)
        )

    def for_folds(self, grouping: Grouping | None) -> Grouping:
        """Turn a `min_size` in rows into a share, so that a fold sets the same cells aside."""
        grouping = check_grouping(grouping)
        if grouping.min_size < 1:
            return grouping
        return replace(grouping, min_size=min(grouping.min_size / len(self.counted), 0.999))

    def respond(self, model: Any, X: Any, metadata: Metadata) -> np.ndarray:
        """Return a model's scores, with 0 for a class that its training rows lacked."""
        y_pred, described = respond(model, X, self.scorer.method, metadata)
        y_pred = self.scorer.as_measured(y_pred)
        if self._classes is None or y_pred.ndim == 1:
            return y_pred
        filled = np.zeros((len(y_pred), len(self._classes)))
        filled[:, np.searchsorted(self._classes, described["labels"])] = y_pred
        return filled

    def compare(
        self,
        rows: np.ndarray,
        y_pred: np.ndarray,
        *,
        people: People | None = None,
        strata: Strata | None = None,
    ) -> Comparison:
        """`people`, if given, stands for the rows' own groups, and the rows are then unweighted."""
        weights = None if self.weights is None or people else self.weights[rows]
        counted = count_rows(people or self.people.take(rows), weights)
        needs = self.scorer.measure.needs
        return compare_rows(self._y[rows], y_pred, counted, self.options, needs, strata)

    def unfairness(self, comparison: Comparison) -> np.ndarray:
        return unfairness_by_attribute(comparison, self.scorer.measure)

    def beyond_noise(self, folds: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
        """Return the folds' mean unfairness less a fair model's, which errs on the low side.

        Pooling the folds blurs a gap when each fold's model puts tied or nearly constant scores in
        another place. Within a fold nothing is blurred.
        """
        values = []
        for seed, (rows, y_pred) in enumerate(folds):
            with suppress(ValueError):  # a fold with no two groups to compare
                comparison = self.compare(rows, y_pred)
                noise = fair_draws(comparison, self.scorer.measure, 8, seed).mean(axis=1)
                values.append(self.unfairness(comparison) - noise)
        return np.mean(values or [np.zeros(len(self.people.attributes))], axis=0)


def mean_fold_noise_floor(
    search: Any, scorer: FairnessScorer, X: Any, y: Any, metadata: Metadata, clusters: Any
) -> float:
    """Return the noise floor of a scikit-learn search's unfairness, which is a mean over folds."""
    data = Data.checked(X, y, scorer.metadata(X, metadata), clusters)
    gauge = Gauge(scorer, {}, search.best_estimator_, data)
    y_pred = gauge.respond(search.best_estimator_, data.X, data.metadata)
    splitter = check_cv(search.cv, data.y, classifier=is_classifier(search))
    draws = [
        fair_draws(gauge.compare(test, y_pred[test]), scorer.measure, 200, seed).max(axis=0)
        for seed, (_, test) in enumerate(splitter.split(data.X, data.y, data.clusters))
    ]
    return noise_floor(np.mean(draws, axis=0)).item()
