"""Each feature's part in a row's raw score, and so in the gap between a group and the reference."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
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
from fairipm._input.checks import check_values, make_rng, take_rows, to_pandas
from fairipm._measure.cdfs import Panel, take
from fairipm._measure.comparison import Comparison
from fairipm._measure.models import regression_loss_of
from fairipm._measure.predictions import Predictions
from fairipm._measure.statistics import Estimate, GroupMeans, interval
from fairipm._objective.losses import has_log_link
from fairipm._train.trees import backend
from fairipm.audit._findings import Findings
from fairipm.scorecard._card import Scorecard

_MOST_VALUES = 10**8
# SHAP takes about this many steps in a third of a second. A row takes its leaves times depth².
_SHAP_STEPS = 4 * 10**7
_FEWEST_EXPLAINED = 1000
_KEYS = ["attribute", "group", "reference", "feature"]


def as_frame(contributions: Any) -> Any:
    """Take the values and their names out of a `shap.Explanation`."""
    if not hasattr(contributions, "base_values"):
        return contributions
    values = contributions.values
    return pd.DataFrame(values, columns=contributions.feature_names) if values.ndim == 2 else values


def read_contributions(
    contributions: Any, comparison: Comparison, margins: np.ndarray | None = None, X: Any = None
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
    if cards := [step for step in outer if isinstance(step, Scorecard)]:
        outer, model = outer[: outer.index(cards[0])], cards[0]
    is_ours = bool(cards) or (is_fair(model) and hasattr(model, "contributions"))
    if not (is_ours or _is_linear(model)):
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

    if np.prod(np.shape(X)) > _MOST_VALUES:
        return None
    if is_ours:
        values = _of_own_model(model, X, output, comparison, seed)
    else:
        coefs = np.atleast_2d(dense(model.coef_))[output]
        values = np.asarray(dense(to_pandas(X)), dtype=float) * coefs
    of_offset = [OFFSET] if is_ours and hasattr(model, "offset_") else []
    n_columns = values.shape[1] - len(of_offset)
    if names is None or len(names) != n_columns:
        names = [f"transformed {name}" for name in _unnamed(n_columns)]
    names = [*names, *of_offset]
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
    is_search = "best_estimator_" in vars(step)
    return is_search or isinstance(step, (*THRESHOLD_WRAPPERS, FrozenEstimator))


def _is_linear(model: BaseEstimator) -> bool:
    """Another library's `coef_` may weigh splines or its own encoding, and not the columns."""
    module = type(model).__module__
    if not (module.startswith("sklearn.") and hasattr(model, "coef_")):
        return False
    has_many_classes = is_classifier(model) and len(model.classes_) > 2
    return not has_many_classes or not module.startswith("sklearn.svm")  # a row for each pair


def _of_own_model(model: Any, X: Any, output: int, comparison: Comparison, seed: int) -> np.ndarray:
    """SHAP values take so long that only a sample of many rows is explained."""
    affordable = np.inf
    if isinstance(model, BoostingEstimator):
        n_leaves = backend.count_leaves(model.booster_)
        steps = n_leaves * np.log2(2 + n_leaves / model.booster_.num_trees()) ** 2
        affordable = max(_SHAP_STEPS / steps, _FEWEST_EXPLAINED)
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
    codes = [attribute.codes + 1 for attribute in comparison.encoded.attributes]
    rarity = np.max([1 / np.bincount(each)[each] for each in codes], axis=0)
    return np.minimum(affordable * rarity / rarity.sum(), 1)


def _extended(
    values: np.ndarray, rows: np.ndarray, chances: np.ndarray, known: np.ndarray
) -> np.ndarray:
    """Stand in for all rows' contributions, given a sample's.

    Each row gets what `known` predicts, and a sampled row also its residual over its chance. Any
    mean of these is unbiased, its interval shows the added noise, and a row's still add up.
    """
    result = known @ np.linalg.lstsq(known[rows], values)[0]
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


def driver_table(
    found: Findings, contributions: pd.DataFrame | None, of_baseline: pd.DataFrame | None
) -> pd.DataFrame | None:
    if contributions is None:
        return None
    own = dict(_drivers(found, contributions))
    if of_baseline is None:
        rows = [(*key, *estimate) for key, estimate in own.items()]
        return pd.DataFrame(rows, columns=[*_KEYS, "contribution", "low", "high"])
    old = dict(_drivers(found, of_baseline))
    unused = Estimate(0, 0, 0)
    rows = [(*key, *own.get(key, unused), *old.get(key, unused)) for key in own | old]
    figures = ["contribution", "low", "high", "baseline", "baseline_low", "baseline_high"]
    return pd.DataFrame(rows, columns=[*_KEYS, *figures])


def _drivers(findings: Findings, contributions: pd.DataFrame) -> Iterator[tuple[Any, Estimate]]:
    comparison, level = findings.model.scores, findings.level
    for index, attribute in enumerate(findings.attributes):
        label = attribute.usual_reference
        reference = attribute.labels.index(label)
        own = comparison.of_attribute(index).whole_panels()
        panels = [panel for panel in own if panel.column == 0 and reference in panel.groups]
        groups = sorted({int(group) for panel in panels for group in panel.groups} - {reference})
        found = {}
        for feature, column in contributions.items():
            means = [GroupMeans(panel, take(column.to_numpy(), panel.rows)) for panel in panels]
            for group in groups:
                found[group, feature] = _gap(panels, means, group, reference, level)
        for group, feature in product(groups, contributions.columns):
            yield (attribute.name, attribute.labels[group], label, feature), found[group, feature]


def _gap(
    panels: list[Panel], means: list[GroupMeans], group: int, reference: int, level: float
) -> Estimate:
    """Average the signed gap over the strata that hold both groups, as training weighs them."""
    total, value, influences = 0.0, 0.0, []
    for panel, own in zip(panels, means, strict=True):
        if group in panel.groups:
            first, second = np.searchsorted(panel.groups, [group, reference])
            share = panel.terms.share[panel.stratum]
            total, value = total + share, value + share * (own.means[first] - own.means[second])
            influences.append(share * own.influence(first, second))
    # A person can have rows in several strata.
    influence = np.concatenate(influences) if panels[0].people is None else np.sum(influences, 0)
    return interval(value / total, influence / total, (1 - level) / 2)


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
    if (position := offset_column(model)) is None:
        return None
    names = getattr(model, "feature_names_in_", None)
    return f"x{position}" if names is None else names[position]
