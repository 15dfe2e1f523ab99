"""A banded linear classifier in whole points."""

from __future__ import annotations

import math
from copy import deepcopy
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special
from sklearn.base import BaseEstimator, ClassifierMixin, clone, is_classifier
from sklearn.utils import Tags, get_tags
from sklearn.utils.validation import check_is_fitted

from fairipm._core import Columns, Label, MatrixLike
from fairipm._core.docs import documented
from fairipm._core.sklearn import innermost
from fairipm._core.state import (
    VersionedEstimator,
    cut_class,
    remember_parameters,
    unchanged_on_failure,
)
from fairipm._data.design import Design
from fairipm._data.effects import centred_effects, lines_of
from fairipm._data.problem import MetadataOfPeople
from fairipm._data.strata import positive_class
from fairipm._estimators.base import FairEstimator, features_of, offset_column
from fairipm._estimators.columns import names_of
from fairipm._estimators.network import NetworkEstimator, design_of, evidence_of
from fairipm._input.checks import as_classes
from fairipm._input.labels import positions_among
from fairipm._input.messages import quoted
from fairipm._input.parameters import check_count, check_number
from fairipm._measure.models import complete_rule
from fairipm.scorecard._linear import linear_model

# A threshold is kept this far from 0 and 1, whose log-odds are infinite.
_LEAST_PROBABILITY = 1e-15


@dataclass(eq=False, repr=False)
class Scorecard(ClassifierMixin, VersionedEstimator):
    """A classifier in whole points, of which more always mean a better applicant.

    Make one from a fitted model with `from_estimator`. Everything that it predicts comes from the
    whole points, so an audit of the card shows whether the model's rule survives rounding.

    Parameters
    ----------
    estimator : FairClassifier, or a search around one
        A linear model of two classes in which every column has bands or categories.
    base_points : float, default=600
        The points at which the odds of the favourable class are `base_odds` to 1.
    base_odds : float, default=50
    points_to_double : float, default=20
        The points that double those odds. With more, less is lost to rounding.
    favorable_label : label or None, default=None
        The class that is good for an applicant, such as "repaid". By default it follows from the
        positive class and the `favorable` of the model's rule, and it is needed if there is none.

    Attributes
    ----------
    table : DataFrame
        A row for each `feature` and `level`, with its `points`, a band's edges `low` and `high`,
        its number of training `rows`, and their `bad_rate`: the weighted share of them that is not
        in the favourable class. The first row has the points that everyone starts from.
    cut_off : int
        `predict` gives the favourable class from these points up.
    favorable_label_ : label
    classes_ : array
    estimator_ : estimator
        The fitted model, before rounding.

    See Also
    --------
    to_sql : The same card as one SQL query.

    Examples
    --------
    >>> from fairipm import FairClassifier
    >>> debts, defaulted = [[0]] * 500 + [[1]] * 500, [1] * 10 + [0] * 890 + [1] * 100
    >>> model = FairClassifier(0, hidden_layer_sizes=(), max_bins=4).fit(debts, defaulted)
    >>> Scorecard.from_estimator(model, favorable_label=0).points([[0], [1]])
    array([598, 528])
    """

    __metadata_request__fit = {"sensitive_features": True, "control_features": True, "groups": True}

    estimator: BaseEstimator
    _: KW_ONLY
    base_points: float = 600
    base_odds: float = 50
    points_to_double: float = 20
    favorable_label: Label = None

    @classmethod
    def from_estimator(
        cls,
        estimator: BaseEstimator,
        *,
        base_points: float = 600,
        base_odds: float = 50,
        points_to_double: float = 20,
        favorable_label: Label = None,
    ) -> Self:
        """Turn a fitted model into whole points. The parameters are those of the class."""
        linear_model(estimator, "A scorecard")  # refuses any other model before it is cloned
        card = cls(
            clone(estimator),
            base_points=base_points,
            base_odds=base_odds,
            points_to_double=points_to_double,
            favorable_label=favorable_label,
        )
        return card._round(deepcopy(estimator))

    @documented(FairEstimator.fit)
    def fit(
        self,
        X: MatrixLike,
        y: ArrayLike,
        *,
        sensitive_features: Columns | None = None,
        control_features: Columns | None = None,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Fit a copy of the estimator, and turn it into whole points.

        Returns
        -------
        self
        """
        metadata = MetadataOfPeople(sensitive_features, control_features, sample_weight, groups)
        with unchanged_on_failure(self):
            return self._round(clone(self.estimator).fit(X, y, **metadata.given()))

    def _round(self, fitted: BaseEstimator) -> Self:
        """Record a fitted model, with its points and its cut-off."""
        check_number("base_points", self.base_points)
        check_number("base_odds", self.base_odds, strict=True)
        check_number("points_to_double", self.points_to_double, strict=True)
        model = _banded_classifier(fitted)
        self.estimator_ = fitted
        self.classes_ = vars(model)["classes_"]
        self._favorable = _favorable_class(fitted, self.favorable_label)
        self.favorable_label_ = self.classes_.tolist()[self._favorable]

        # Points are `origin + factor * logit`, where the logit is that of the second class.
        per_log_odds = self.points_to_double / math.log(2)
        self._origin = self.base_points - per_log_odds * math.log(self.base_odds)
        self._factor = per_log_odds if self._favorable == 1 else -per_log_odds
        design = design_of(model)
        effects, shift = centred_effects(design, model.coefs_[0][:, 0])
        self._points = np.rint(self._factor * effects).astype(int)
        self._points[: design.width] = 0  # the slopes, of which there are none
        # The base makes up for what rounding adds to the average row.
        mean = self._origin + self._factor * (model.intercepts_[0].item() + shift)
        self._base = round(mean - design.totals @ self._points)

        threshold = np.clip(vars(model)["threshold_"], _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
        logit = special.logit(threshold)
        if cut_class(model) == 0:  # the threshold is on the probability of the first class
            logit = -logit
        self.cut_off = math.ceil(self._origin + self._factor * logit)
        remember_parameters(self)
        return self

    @property
    def table(self) -> pd.DataFrame:
        """Each level's points, and what its training rows showed."""
        model = self._model()
        design = design_of(model)
        evidence = evidence_of(model)
        unknown = np.full(len(design.totals), np.nan)  # an older release, or a stream, kept none
        n_rows = evidence.get("rows", unknown)
        # These are shares of all the training rows, by level.
        in_second_class = evidence.get("outcomes", unknown)
        bad = in_second_class if self._favorable == 0 else design.totals - in_second_class

        # Every row is in one level of each column, so a sum over the levels counts it that often.
        n_all_rows = n_rows.sum() / design.width
        overall_rate = bad.sum() / design.width
        rows: list[tuple[Any, ...]] = [
            ("(base)", "", self._base, np.nan, np.nan, n_all_rows, overall_rate)
        ]
        for column, name in enumerate(names_of(model)):
            for label, levels, low, high in lines_of(design, column, self._points):
                share = design.totals[levels].sum()
                rate = np.nan if share == 0 else bad[levels].sum() / share
                points = self._points[levels[0]]
                rows.append((name, label, points, low, high, n_rows[levels].sum(), rate))
        columns = ["feature", "level", "points", "low", "high", "rows", "bad_rate"]
        table = pd.DataFrame(rows, columns=columns)
        return table.assign(rows=table["rows"].astype("Int64"), bad_rate=table["bad_rate"].clip(0))

    def points(self, X: MatrixLike) -> np.ndarray:
        """Return each row's total, as whole numbers."""
        return self._base + self._by_feature(X).sum(axis=1)

    def reasons(self, X: MatrixLike, n: int = 4) -> pd.DataFrame:
        """Name, for each row that is declined, the features that cost it the most points.

        They are ranked by the points lost against the average training row. A feature in which the
        row has the best level is never a reason. Nor is one that costs under a point, unless no
        other costs more.

        Returns
        -------
        reasons : DataFrame of shape (n_samples, n)
            The columns `reason_1` and so on. They hold None where a row has no further reason.
        """
        check_count("n", n)
        model = self._model()
        design = design_of(model)
        own = self._by_feature(X)
        best = pd.Series(self._points).where(design.totals > 0).groupby(design.sources).max()
        is_declined = self._base + own.sum(axis=1, keepdims=True) < self.cut_off
        is_reason = is_declined & (own < best.to_numpy())
        lost = np.where(is_reason, self._average_points(design) - own, -np.inf)
        is_trivial = (lost < 1) & (lost < lost.max(axis=1, keepdims=True))
        lost[is_trivial] = -np.inf
        # The padding gives every row `n` entries, even if there are fewer features.
        lost = np.pad(lost, [(0, 0), (0, n)], constant_values=-np.inf)
        order = np.argsort(-lost, axis=1, kind="stable")[:, :n]
        is_blank = np.isinf(np.take_along_axis(lost, order, axis=1))
        order[is_blank] = -1  # the position of None among the names
        names = np.fromiter([*names_of(model), None], dtype=object)[order]
        columns = [f"reason_{number}" for number in range(1, n + 1)]
        return pd.DataFrame(names, _index(X), columns, dtype=object)

    def contributions(self, X: MatrixLike) -> pd.DataFrame:
        """Return each feature's part in `decision_function`, against the average training row."""
        model = self._model()
        averages = self._average_points(design_of(model))
        parts = (self._by_feature(X) - averages) / self._factor
        return pd.DataFrame(parts, _index(X), names_of(model))

    def predict(self, X: MatrixLike) -> np.ndarray:
        """Return the favourable class from `cut_off` up, and the other one below."""
        is_favoured = self.points(X) >= self.cut_off
        return self.classes_[np.where(is_favoured, self._favorable, 1 - self._favorable)]

    def decision_function(self, X: MatrixLike) -> np.ndarray:
        """Return the log-odds of `classes_[1]` that the points stand for."""
        return (self.points(X) - self._origin) / self._factor

    def predict_proba(self, X: MatrixLike) -> np.ndarray:
        """Return the probabilities that the points stand for, in the order of `classes_`."""
        logits = self.decision_function(X)
        return special.expit(np.column_stack([-logits, logits]))

    def score(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy of `predict`."""
        check_is_fitted(self)
        return super().score(X, as_classes(y, self.classes_.tolist()), sample_weight)

    @property
    def threshold_(self) -> float:
        """The probability of the positive class that lies between `cut_off` and a point less."""
        logit = (self.cut_off - 0.5 - self._origin) / self._factor
        if cut_class(self._model()) == 0:
            logit = -logit
        return float(special.expit(logit))

    @property
    def n_features_in_(self) -> int:
        """The number of columns of `X`."""
        return self._model().n_features_in_

    @property
    def feature_names_in_(self) -> np.ndarray:
        """Their names, if all are strings."""
        return innermost(self.estimator_).feature_names_in_

    def _model(self) -> NetworkEstimator:
        check_is_fitted(self)
        return innermost(self.estimator_)

    def _by_feature(self, X: MatrixLike) -> np.ndarray:
        """Return each row's points for each feature."""
        model = self._model()
        design = design_of(model)
        counts = design.counts(features_of(model, X).X)
        return (counts @ design.by_column(self._points)).toarray().astype(int)

    def _average_points(self, design: Design) -> np.ndarray:
        """Return the training rows' mean points for each feature."""
        return np.bincount(design.sources, design.totals * self._points)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "estimator_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags = get_tags(self.estimator).input_tags
        tags.classifier_tags.multi_class = False
        return tags


def points_of(card: Scorecard) -> tuple[int, np.ndarray]:
    """Return the points that everyone starts from, and those of each level."""
    return vars(card)["_base"], vars(card)["_points"]


def _index(X: Any) -> pd.Index | None:
    return X.index if isinstance(X, pd.DataFrame) else None


def _banded_classifier(fitted: BaseEstimator) -> NetworkEstimator:
    """Return the linear classifier in `fitted`, if each of its effects can be whole points."""
    model = linear_model(fitted, "A scorecard")
    if not is_classifier(model):
        raise ValueError("A scorecard needs a classifier. A regressor's table is its effects_.")
    if offset_column(model) is not None:
        raise ValueError(
            "An offset has no bands, and so no whole points. Pass that column as a feature, with "
            "offset=None, or give the model itself to to_sql."
        )
    slopes = design_of(model).slopes
    if len(slopes):
        raise ValueError(
            f"The column(s) {quoted(names_of(model)[k] for k in slopes)} have a slope, and so no "
            "whole points. Fit with max_bins, or pass them through pandas.cut."
        )
    return model


def _favorable_class(fitted: BaseEstimator, label: Label) -> int:
    """Return the favourable class's position, which `label` or the model's rule must state."""
    rule = complete_rule(fitted)
    classes = rule.classes or []
    by_rule = None
    if rule.needs.direction and rule.criterion != "risk_parity":
        positive = positive_class(classes, rule.pos_label)
        by_rule = positive if rule.favorable == "high" else 1 - positive
    if label is None and by_rule is not None:
        return by_rule
    position = -1 if label is None else positions_among([label], classes).item()
    if position < 0:
        raise ValueError(
            f"Pass favorable_label: the one of {quoted(classes)} that is good for an applicant, "
            f"and so earns points; got {label!r}. Only a rule with a cut-off says that by itself."
        )
    if by_rule is not None and by_rule != position:
        raise ValueError(
            f"favorable_label is {label!r}, but the model's rule has favorable={rule.favorable!r}, "
            "which makes the other class the good one. If the rule is wrong, correct it and fit "
            "again, since it protected the wrong decision."
        )
    return position
