"""Each feature's contribution to a row's raw score, as the user gives it or a model tells it."""

import re
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from scipy import special
from sklearn.base import BaseEstimator, is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import GammaRegressor, PoissonRegressor, TweedieRegressor
from sklearn.pipeline import Pipeline

from fairipm._boosting import BoostingEstimator
from fairipm._core.sklearn import THRESHOLD_WRAPPERS, innermost, nested, transformed_once
from fairipm._core.state import fitted_parameters, is_fair
from fairipm._data.features import dense
from fairipm._data.problem import Metadata
from fairipm._estimators.base import features_of, offset_column, raw_scores
from fairipm._estimators.offset import OFFSET
from fairipm._input.checks import check_values
from fairipm._input.containers import take_rows, to_pandas
from fairipm._input.parameters import make_rng
from fairipm._measure.comparison import Comparison
from fairipm._measure.models import regression_loss_of
from fairipm._measure.predictions import Predictions
from fairipm._objective.losses import has_log_link
from fairipm._train.trees import backend
from fairipm.scorecard._card import Scorecard

# The contributions of a larger `X` are not computed, since they would take too much memory.
_MOST_VALUES = 10**8
# SHAP takes about this many steps in a third of a second. A row takes its leaves times depth².
_SHAP_STEPS = 4 * 10**7
_FEWEST_EXPLAINED = 1000
# Contributions add up if, on average, they miss by no more than this share of their spread.
_MOST_MISSED = 0.05


def as_frame(contributions: Any) -> Any:
    """Take the values and their names out of a `shap.Explanation`."""
    if not hasattr(contributions, "base_values"):
        return contributions
    values = contributions.values
    return pd.DataFrame(values, columns=contributions.feature_names) if values.ndim == 2 else values


def read_contributions(
    contributions: Any, comparison: Comparison, margins: np.ndarray | None = None, X: Any = None
) -> pd.DataFrame:
    """Check the user's contributions, and name their columns.

    `margins` holds the output of the model's `decision_function`, if it has one.
    """
    table = to_pandas(contributions)
    values = check_values("contributions", table)
    if values.ndim > 2 or values.dtype.kind not in "biuf":
        raise ValueError(
            "contributions must be a table of numbers, with a column for each feature; got shape "
            f"{values.shape} and dtype {values.dtype}. For several classes, pass those of one."
        )
    values = values.reshape(len(values), -1).astype(float)
    if not _add_up(values.sum(axis=1), comparison.predictions, margins):
        raise ValueError(
            "contributions do not add up to the model's scores, their log-odds or their logarithm, "
            "so they are not its drivers. Pass those of this model, these rows and the class that "
            "is audited, with a column for any offset. The other class's values are their "
            "negatives."
        )
    names = list(table.columns) if isinstance(table, pd.DataFrame) else _unnamed(values.shape[1])
    is_unnamed = names in (_unnamed(len(names)), list(range(len(names))))
    if is_unnamed and X is not None and len(_raw_names(X)) == len(names):
        names = _raw_names(X)
    return _summed_by_name(values, names)


def _add_up(totals: np.ndarray, predictions: Predictions, margins: np.ndarray | None) -> bool:
    """Tell whether the totals differ from the model's output only by a constant, and rounding."""
    scores = predictions.scores_of(predictions.positive)
    if predictions.hard:  # Decisions show only the order of the outputs behind them.
        highest_negative = totals[scores == 0].max(initial=-np.inf)
        lowest_positive = totals[scores == 1].min(initial=np.inf)
        return highest_negative <= lowest_positive
    with np.errstate(all="ignore"):
        outputs = [scores, special.logit(scores), np.log(scores)]
    if margins is not None:
        by_class = np.column_stack([-margins, margins]) if margins.ndim == 1 else margins
        outputs.append(by_class[:, predictions.positive])
    for output in outputs:
        is_finite = np.isfinite(output)
        if is_finite.mean() > 0.5:  # Otherwise the scores are not of this kind.
            misses = output[is_finite] - totals[is_finite]
            if np.abs(misses - np.median(misses)).mean() <= _MOST_MISSED * totals.std():
                return True
    return False


def contributions_of(
    estimator: BaseEstimator, X: Any, metadata: Metadata, comparison: Comparison, seed: int
) -> pd.DataFrame | None:
    """Return a model's contributions, if it is boosted trees or linear.

    The model may be inside a pipeline or a search.
    """
    wrappers, model = _wrappers_and_model(estimator)
    is_ours = isinstance(model, Scorecard) or (is_fair(model) and hasattr(model, "contributions"))
    if not (is_ours or _is_linear(model)):
        return None
    table = to_pandas(X)
    raw_names = _raw_names(X)
    names: list[str] | None = raw_names
    for wrapper in wrappers:
        if isinstance(wrapper, Pipeline):
            X = transformed_once(wrapper, X, metadata)
            names = _names_after(wrapper, names)
        elif not _keeps_scores(wrapper):
            return None
    audited = _audited_output(model, comparison)
    if audited is None or np.prod(np.shape(X)) > _MOST_VALUES:
        return None
    output, sign = audited

    if is_ours:
        values = _of_own_model(model, X, output, comparison, seed)
    else:
        coefs = np.atleast_2d(dense(model.coef_))[output]
        values = np.asarray(dense(to_pandas(X)), dtype=float) * coefs
    offset_names = [OFFSET] if is_ours and hasattr(model, "offset_") else []
    n_features = values.shape[1] - len(offset_names)
    if names is None or len(names) != n_features:
        names = [f"transformed {name}" for name in _unnamed(n_features)]
    sources = [_source(name, raw_names, table) for name in [*names, *offset_names]]
    return _summed_by_name(sign * values, sources)


def _wrappers_and_model(estimator: BaseEstimator) -> tuple[list[Any], Any]:
    """Return the model that scores, and what wraps it. A scorecard scores by its own points."""
    *wrappers, model = nested(estimator)
    for position, wrapper in enumerate(wrappers):
        if isinstance(wrapper, Scorecard):
            return wrappers[:position], wrapper
    return wrappers, model


def _audited_output(model: Any, comparison: Comparison) -> tuple[int, int] | None:
    """Return which raw output is audited, and the sign with which it raises the audited score."""
    if not is_classifier(model):
        return 0, 1
    positive = comparison.predictions.positive
    if len(model.classes_) == 2:
        sign = 1 if positive == 1 else -1
        return 0, sign
    if len(comparison.column_names) > 1:  # No class was named.
        return None
    return positive, 1


def are_of_columns(contributions: pd.DataFrame | None, X: Any) -> bool:
    """Tell whether each contribution is that of a column of `X`.

    Only then does a feature that one model lacks have no part in that model's scores.
    """
    return contributions is not None and set(contributions) <= set(_raw_names(X))


def _raw_names(X: Any) -> list[str]:
    """Name the columns as scikit-learn does, which ignores labels that are not text."""
    table = to_pandas(X)
    if isinstance(table, pd.DataFrame) and all(isinstance(name, str) for name in table.columns):
        return list(table.columns)
    shape = table.shape if hasattr(table, "shape") else np.array(table, dtype=object).shape
    return _unnamed(shape[1]) if len(shape) == 2 else []  # Documents have no columns.


def _keeps_scores(wrapper: BaseEstimator) -> bool:
    """Tell whether a wrapper passes its model's scores on unchanged."""
    is_search = "best_estimator_" in vars(wrapper)
    return is_search or isinstance(wrapper, (*THRESHOLD_WRAPPERS, FrozenEstimator))


def _is_linear(model: BaseEstimator) -> bool:
    """Tell whether the model is one of scikit-learn's, with a coefficient for each column.

    Another library's `coef_` may weigh splines or its own encoding, and not the columns.
    """
    module = type(model).__module__
    if not (module.startswith("sklearn.") and hasattr(model, "coef_")):
        return False
    has_many_classes = is_classifier(model) and len(model.classes_) > 2
    has_row_for_each_pair = has_many_classes and module.startswith("sklearn.svm")
    return not has_row_for_each_pair


def _of_own_model(model: Any, X: Any, output: int, comparison: Comparison, seed: int) -> np.ndarray:
    """Return the contributions that one of our models gives to a raw output.

    SHAP values take so long that, of many rows, only a sample is explained.
    """
    affordable = np.inf
    if isinstance(model, BoostingEstimator):
        n_leaves = backend.count_leaves(model.booster_)
        depth = np.log2(2 + n_leaves / model.booster_.num_trees())
        steps_per_row = n_leaves * depth**2
        affordable = max(_SHAP_STEPS / steps_per_row, _FEWEST_EXPLAINED)
    chances = _chances(comparison, affordable)
    rows = np.flatnonzero(make_rng(seed).random(len(chances)) < chances)
    table = model.contributions(take_rows(X, rows))
    n_outputs = len(model.classes_) if table.columns.nlevels > 1 else 1
    values = table.to_numpy().reshape(len(rows), n_outputs, -1)[:, output]
    if len(rows) == len(chances):
        return values
    known = [np.ones(len(chances)), raw_scores(model, X)[output]]
    if fitted_parameters(model)["offset"] is not None:
        known.append(features_of(model, X).offset)
    return _extended(values, rows, chances[rows], np.column_stack(known))


def _chances(comparison: Comparison, affordable: float) -> np.ndarray:
    """Return each row's chance to be explained, which is higher in a smaller group."""
    n_rows = len(comparison.values)
    if n_rows <= affordable:
        return np.ones(n_rows)
    rarities = []
    for attribute in comparison.encoded.attributes:
        codes = attribute.codes + 1  # The code of a missing group is -1.
        rarities.append(1 / np.bincount(codes)[codes])
    rarity = np.max(rarities, axis=0)
    return np.minimum(affordable * rarity / rarity.sum(), 1)


def _extended(
    values: np.ndarray, rows: np.ndarray, chances: np.ndarray, known: np.ndarray
) -> np.ndarray:
    """Return stand-ins for all rows' contributions, given a sample's.

    Each row gets what `known` predicts, and a sampled row also its residual over its chance. Any
    mean of these is unbiased, its interval shows the added noise, and a row's still add up.
    """
    result = known @ np.linalg.lstsq(known[rows], values)[0]
    result[rows] += (values - result[rows]) / chances[:, None]
    return result


def _names_after(pipeline: Pipeline, names: list[str] | None) -> list[str] | None:
    if len(pipeline) == 1:
        return names
    with suppress(AttributeError, ValueError):  # A transformer need not name its output.
        after = pipeline[:-1].get_feature_names_out()
        if after is None:  # Every step passes X through.
            return names
        return list(after)
    return None


def _source(name: str, columns: list[str], table: Any) -> str:
    """Return the column that a transformer's output, such as "encoder__job_clerk", comes from."""
    own = name if name in columns else name.split("__", 1)[-1]
    if own in columns:
        return own
    matches = [column for column in columns if re.match(re.escape(column) + "([_>]| is )", own)]
    if len(matches) > 1:  # "job_level_2" may be a level of "job", or of "job_level"
        with_level = [column for column in matches if _is_level_of(own, column, table)]
        if with_level:
            matches = with_level
    return max(matches, key=len, default=name)


def _is_level_of(name: str, column: str, table: pd.DataFrame) -> bool:
    """Tell whether a name is that of a column, then a separator, then one of its values."""
    level = name[len(column) + 1 :]
    return level in map(str, table[column].unique())


def _unnamed(n_columns: int) -> list[str]:
    return [f"x{index}" for index in range(n_columns)]


def _summed_by_name(values: np.ndarray, names: list[Any]) -> pd.DataFrame:
    columns: dict[Any, np.ndarray] = {}
    for name, column in zip(names, values.T, strict=True):
        columns[name] = columns.get(name, 0) + column
    return pd.DataFrame(columns)


def link_of(estimator: BaseEstimator) -> str:
    """Name the units of a model's raw scores."""
    model = innermost(estimator)
    if is_classifier(model):
        return "logit" if hasattr(model, "predict_proba") else "margin"
    if isinstance(model, TweedieRegressor):
        is_log = model.link == "log" or (model.link == "auto" and model.power > 0)
    else:
        is_glm = isinstance(model, PoissonRegressor | GammaRegressor)
        is_log = is_glm or has_log_link(regression_loss_of(model)[0])
    return "log" if is_log else "identity"


def offset_name(estimator: BaseEstimator) -> str | None:
    """Return what the table of drivers calls the model's offset."""
    model = innermost(estimator)
    if is_fair(model) and hasattr(model, "offset_"):
        return OFFSET
    position = offset_column(model)
    if position is None:
        return None
    names = getattr(model, "feature_names_in_", None)
    return f"x{position}" if names is None else names[position]
