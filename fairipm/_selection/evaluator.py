"""Measure a search's unfairness on any of its rows."""

from contextlib import suppress

import numpy as np
from sklearn.base import BaseEstimator, is_classifier
from sklearn.model_selection import GridSearchCV, check_cv

from fairipm._data.attributes import EncodedGroups
from fairipm._data.checks import check_weights
from fairipm._data.metadata import Metadata
from fairipm._grouping import check_grouping, for_part
from fairipm._selection.splits import Data
from fairipm.metrics._comparison import Comparison, compare_rows
from fairipm.metrics._decision import NobodySelected
from fairipm.metrics._measures import unfairness_by_attribute
from fairipm.metrics._own_metric import call_own_metric
from fairipm.metrics._registry import measure_of
from fairipm.metrics._resampling import bootstrap_draws, fair_draws, noise_floor
from fairipm.metrics._responses import describe, from_columns, respond, with_columns
from fairipm.metrics._scorers import FairnessScorer
from fairipm.metrics._specification import Specification, resolve

_N_RESAMPLES = 200
Fold = tuple[np.ndarray, np.ndarray]  # some rows, and a model's scores for them


class Evaluator:
    """The search's metric, with the groups of all its rows encoded once.

    Every array of unfairness has an entry for each attribute.
    """

    def __init__(self, specification: Specification, data: Data, declined: set[str]) -> None:
        """`declined` names the metadata that the metric's scorer has asked not to get."""
        self.specification, self._y = specification, data.y
        # A scorer that names columns of X decides for itself what is measured.
        given = data.metadata.without([*from_columns(specification), *declined])
        self.metadata = with_columns(data.X, given, specification).as_tables(len(data.y))
        self.weights = check_weights(self.metadata.sample_weight, len(data.y))
        grouping = for_part(check_grouping(specification.grouping), len(data.y))
        self.encoded = self.metadata.encoded(grouping, len(data.y))
        self.names = self.encoded.names

    def respond(self, model: BaseEstimator, X: object, metadata: Metadata) -> np.ndarray:
        """Return a model's scores, with 0 for a class that its training rows lacked."""
        y_pred = np.asarray(respond(model, X, self.specification, metadata))
        if not is_classifier(model) or y_pred.ndim == 1:
            return y_pred
        classes = np.asarray(self.specification.labels).tolist()
        filled = np.zeros((len(y_pred), len(classes)))
        filled[:, [classes.index(label) for label in model.classes_.tolist()]] = y_pred
        return filled

    def compare(
        self, rows: np.ndarray, y_pred: np.ndarray, encoded: EncodedGroups | None = None
    ) -> Comparison:
        """`encoded`, if given, replaces the rows' own groups, and they are then unweighted."""
        weights = None if self.weights is None or encoded else self.weights[rows]
        needs = measure_of(self.specification).needs
        groups = encoded or self.encoded.take(rows)
        return compare_rows(self._y[rows], y_pred, groups, weights, self.specification, needs)

    def unfairness(self, rows: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
        """It is NaN if nobody is selected."""
        try:
            return unfairness_by_attribute(
                self.compare(rows, y_pred), measure_of(self.specification)
            )
        except NobodySelected:
            return np.full(len(self.names), np.nan)

    def beyond_noise(self, folds: list[Fold]) -> np.ndarray:
        """Return the folds' mean unfairness less a fair model's, which errs on the low side.

        Pooling the folds blurs a gap when each fold's model puts tied or nearly constant scores in
        another place. Within a fold nothing is blurred.
        """
        values, measure = [], measure_of(self.specification)
        for seed, (rows, y_pred) in enumerate(folds):
            with suppress(ValueError):  # a fold with no two groups to compare
                comparison = self.compare(rows, y_pred)
                noise = fair_draws(comparison, measure, 8, seed).mean(axis=1)
                values.append(unfairness_by_attribute(comparison, measure) - noise)
        return np.mean(values or [np.zeros(len(self.names))], axis=0)

    def noise_floors(self, rows: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
        """Return the floor of each attribute, and then that of the worst."""
        draws = fair_draws(self.compare(rows, y_pred), measure_of(self.specification), _N_RESAMPLES)
        return noise_floor(np.vstack([draws, draws.max(axis=0)]).T)

    def standard_errors(self, rows: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
        comparison = self.compare(rows, y_pred)
        return bootstrap_draws(comparison, measure_of(self.specification), _N_RESAMPLES).std(axis=1)

    @property
    def has_fixed_floor(self) -> bool:
        """Whether the noise floor stays put when the scores shrink."""
        return not measure_of(self.specification).needs.units


class OwnEvaluator(Evaluator):
    """For a user's own function, which gives one number, and of whose noise nothing is known."""

    has_fixed_floor = False

    def __init__(self, specification: Specification, data: Data, declined: set[str]) -> None:
        super().__init__(specification, data, declined)
        self.names = [specification.metric_name]

    def unfairness(self, rows: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
        metadata = self.metadata.take(rows)
        return np.array([call_own_metric(self._y[rows], y_pred, metadata, self.specification)])

    def beyond_noise(self, folds: list[Fold]) -> np.ndarray:
        return np.zeros(1)

    def noise_floors(self, rows: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
        return np.full(2, np.nan)

    def standard_errors(self, rows: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
        return np.zeros(1)


def mean_fold_noise_floor(search: GridSearchCV, scorer: FairnessScorer, data: Data) -> float:
    """Return the noise floor of a scikit-learn search's unfairness, which is a mean over folds."""
    specification = resolve(describe(search.best_estimator_), scorer.settings)
    evaluator = Evaluator(specification, data, set())
    measure = measure_of(specification)
    y_pred = evaluator.respond(search.best_estimator_, data.X, data.metadata)
    splitter = check_cv(search.cv, data.y, classifier=is_classifier(search))
    draws = [
        fair_draws(evaluator.compare(test, y_pred[test]), measure, _N_RESAMPLES, seed).max(axis=0)
        for seed, (_, test) in enumerate(splitter.split(data.X, data.y, data.clusters))
    ]
    return noise_floor(np.mean(draws, axis=0)).item()
