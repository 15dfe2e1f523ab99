"""Split each row's raw score among the features, for the models that allow it."""

import re
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from scipy import special
from sklearn.base import BaseEstimator, is_classifier
from sklearn.pipeline import Pipeline

from fairipm._base import offset_column, raw_output
from fairipm._boosting_base import BoostingEstimator
from fairipm._data.checks import check_values, make_rng
from fairipm._data.features import dense
from fairipm._data.frames import to_pandas
from fairipm._data.metadata import Metadata
from fairipm._data.offsets import split_offset
from fairipm._selection.pipelines import transformed_once
from fairipm._trees import backend
from fairipm._trees.table import as_features
from fairipm._wrappers import nested
from fairipm.metrics._comparison import Comparison
from fairipm.metrics._predictions import Predictions

_MOST_VALUES = 10**8
# SHAP takes about this many steps in ten seconds. A row takes its trees' leaves times their depth².
_SHAP_STEPS = 6 * 10**8
_FEWEST_EXPLAINED = 2000


def as_frame(contributions: Any) -> Any:
    """Take the values and their names out of a `shap.Explanation`."""
    if not hasattr(contributions, "base_values"):
        return contributions
    values = contributions.values
    return pd.DataFrame(values, columns=contributions.feature_names) if values.ndim == 2 else values


def read_contributions(
    contributions: Any, comparison: Comparison, margins: np.ndarray | None = None
) -> pd.DataFrame:
    """`margins` is the model's `decision_function`, if it has one."""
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
            "is audited. Of two classes, the other one's are the same, negated."
        )
    names = table.columns if isinstance(table, pd.DataFrame) else _unnamed(values.shape[1])
    return _summed_by_name(values, list(names))


def _add_up(totals: np.ndarray, predictions: Predictions, margins: np.ndarray | None) -> bool:
    """Tell whether the totals differ from the model's output only by a constant, and rounding."""
    scores = predictions.scores_of(predictions.positive)
    if predictions.hard:  # whose output shows only in the order
        return totals[scores == 0].max(initial=-np.inf) <= totals[scores == 1].min(initial=np.inf)
    with np.errstate(all="ignore"):
        outputs = [scores, special.logit(scores), np.log(scores)]
    if margins is not None:
        by_class = np.column_stack([-margins, margins]) if margins.ndim == 1 else margins
        outputs.append(by_class[:, predictions.positive])
    for output in outputs:
        is_finite = np.isfinite(output)
        if is_finite.mean() > 0.5:
            misses = output[is_finite] - totals[is_finite]
            if np.abs(misses - np.median(misses)).mean() <= 0.05 * totals.std():
                return True
    return False


def contributions_of(
    estimator: BaseEstimator, X: Any, metadata: Metadata, comparison: Comparison, seed: int
) -> pd.DataFrame | None:
    """Return None unless the model is boosted trees or linear, perhaps in a pipeline or search."""
    *outer, model = nested(estimator)
    if not (isinstance(model, BoostingEstimator) or _is_linear(model)):
        return None
    table, sources = to_pandas(X), _raw_names(X)
    names: list[str] | None = sources
    for step in outer:
        if isinstance(step, Pipeline):
            X, names = transformed_once(step, X, metadata), _names_after(step, names)
        elif not _only_selects(step):
            return None
    output, sign = 0, 1
    if is_classifier(model) and len(model.classes_) == 2:
        sign = 1 if comparison.predictions.positive == 1 else -1
    elif is_classifier(model):
        if len(comparison.column_names) > 1:  # no class was named
            return None
        output = comparison.predictions.positive

    if isinstance(model, BoostingEstimator):
        values = _of_trees(model, X, output, comparison, seed)
    elif np.prod(np.shape(X)) <= _MOST_VALUES:
        coefs = np.atleast_2d(dense(model.coef_))[output]
        values = np.asarray(dense(to_pandas(X)), dtype=float) * coefs
    else:
        return None
    if names is None or len(names) != values.shape[1]:
        names = [f"transformed {name}" for name in _unnamed(values.shape[1])]
    return _summed_by_name(sign * values, [_source(name, sources, table) for name in names])


def are_of_columns(contributions: pd.DataFrame | None, X: Any) -> bool:
    """Only then does a feature that one model lacks have no part in that model's scores."""
    return contributions is not None and set(contributions) <= set(_raw_names(X))


def _raw_names(X: Any) -> list[str]:
    """Name the columns as scikit-learn does, which ignores labels that are not text."""
    table = to_pandas(X)
    if isinstance(table, pd.DataFrame) and all(isinstance(name, str) for name in table.columns):
        return list(table.columns)
    shape = table.shape if hasattr(table, "shape") else np.array(table, dtype=object).shape
    return _unnamed(shape[1]) if len(shape) == 2 else []  # documents have no columns


def _only_selects(step: BaseEstimator) -> bool:
    """Tell whether a wrapper passes its model's scores on unchanged."""
    kinds = "FixedThresholdClassifier", "TunedThresholdClassifierCV", "FrozenEstimator"
    return "best_estimator_" in vars(step) or type(step).__name__ in kinds


def _is_linear(model: BaseEstimator) -> bool:
    """Another library's `coef_` may weigh splines or its own encoding, and not the columns."""
    module = type(model).__module__
    if not (module.startswith(("sklearn.", "fairipm.")) and hasattr(model, "coef_")):
        return False
    has_many_classes = is_classifier(model) and len(model.classes_) > 2
    return not has_many_classes or not module.startswith("sklearn.svm")  # a row for each pair


def _of_trees(
    model: BoostingEstimator, X: Any, output: int, comparison: Comparison, seed: int
) -> np.ndarray:
    table = model.booster_input(X)
    booster, threads = model.booster_, backend.count_threads(model.n_jobs, table)
    n_leaves = backend.count_leaves(booster)
    steps = n_leaves * np.log2(2 + n_leaves / booster.num_trees()) ** 2
    chances = _chances(comparison, max(_SHAP_STEPS / steps, _FEWEST_EXPLAINED))
    rows = np.flatnonzero(make_rng(seed).random(len(chances)) < chances)
    values = backend.shap_values(booster, table[rows], threads)[:, output]
    offset, position = None, offset_column(model)
    if position is not None:
        offset = split_offset(as_features(to_pandas(X)), position, position).offset
    if len(rows) < len(chances):
        of_trees = raw_output(model, X)[output] - (0 if offset is None else offset)
        values = _extended(values, rows, chances[rows], of_trees)
    if position is None or offset is None:
        return values
    return np.insert(values, position, offset, axis=1)


def _chances(comparison: Comparison, affordable: float) -> np.ndarray:
    """Return each row's chance to be explained, which is higher in a smaller group."""
    n_rows = len(comparison.values)
    if n_rows <= affordable:
        return np.ones(n_rows)
    codes = [attribute.codes + 1 for attribute in comparison.encoded.attributes]
    rarity = np.max([1 / np.bincount(each)[each] for each in codes], axis=0)
    return np.minimum(affordable * rarity / rarity.sum(), 1)


def _extended(
    values: np.ndarray, rows: np.ndarray, chances: np.ndarray, raw: np.ndarray
) -> np.ndarray:
    """Stand in for all rows' contributions, given a sample's.

    Each row gets what its score predicts, and a sampled row also its residual over its chance. Any
    mean of these is unbiased, its interval shows the added noise, and a row's still add up.
    """
    design = np.column_stack([np.ones(len(raw)), raw])
    result = design @ np.linalg.lstsq(design[rows], values)[0]
    result[rows] += (values - result[rows]) / chances[:, None]
    return result


def _names_after(pipeline: Pipeline, names: list[str] | None) -> list[str] | None:
    if len(pipeline) == 1:
        return names
    with suppress(AttributeError, ValueError):  # a transformer that does not name its output
        after = pipeline[:-1].get_feature_names_out()
        return names if after is None else list(after)  # None if every step passes X through
    return None


def _source(name: str, columns: list[str], table: Any) -> str:
    """Return the column that a transformer's output, such as "encoder__job_clerk", comes from."""
    own = name if name in columns else name.split("__", 1)[-1]
    if own in columns:
        return own
    matches = [column for column in columns if re.match(re.escape(column) + "([_>]| is )", own)]
    if len(matches) > 1:  # "job_level_2" may be a level of "job", or of "job_level"
        matches = [c for c in matches if _has_level(table, c, own[len(c) + 1 :])] or matches
    return max(matches, key=len, default=name)


def _has_level(table: pd.DataFrame, column: str, level: str) -> bool:
    return level in map(str, table[column].unique())


def _unnamed(n_columns: int) -> list[str]:
    return [f"x{index}" for index in range(n_columns)]


def _summed_by_name(values: np.ndarray, names: list[Any]) -> pd.DataFrame:
    columns: dict[Any, np.ndarray] = {}
    for name, column in zip(names, values.T, strict=True):
        columns[name] = columns.get(name, 0) + column
    return pd.DataFrame(columns)
