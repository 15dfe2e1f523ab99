"""Read the outputs of the model in use, which need not be of the model's own kind or scale."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from fairipm._data.checks import check_values
from fairipm._data.frames import to_pandas
from fairipm.audit._evidence import Compared, Rows
from fairipm.metrics._predictions import Predictions
from fairipm.metrics._specification import Specification
from fairipm.metrics._target_type import use_container_hints


@dataclass(frozen=True, kw_only=True)
class Baseline:
    compared: Compared
    is_decided: bool  # it gave only decisions, and no scores
    is_same_scale: bool
    is_reversed: bool


def read_baseline(model: Compared, scores: Any, decisions: Any, rows: Rows) -> Baseline:
    own, specification = model.table.predictions, model.specification
    ranks = _ranks_of_bands(scores, rows, specification)
    if ranks is not None and specification.threshold is not None:
        raise ValueError(
            "The baseline's bands have only an order, so no threshold can be shared with them. "
            "Use selection_rate, or pass the baseline's decisions."
        )
    scores = scores if ranks is None else ranks
    values = check_values("baseline", scores)
    distinct = set(pd.unique(values.ravel()))
    is_decided = values.ndim == 1 and (distinct <= {0, 1} or distinct <= set(own.classes or []))
    if own.hard and not is_decided and specification.metric == "ratio" and decisions is None:
        raise ValueError(
            "The model gave decisions, so there is no cut-off for the baseline's scores. Pass the "
            "baseline's decisions, as the model's are spelled, or both models' scores."
        )
    if is_decided:
        scores, specification = _as_decisions(values, own, specification)
    elif own.classes is None and values.ndim == 1:
        specification = replace(specification, target_type="regression")
    else:
        labels = specification.labels if values.ndim > 1 else own.classes
        specification = replace(specification, target_type="classification", labels=labels)
    try:
        compared = Compared.of(scores, decisions, rows, specification)
    except ValueError as error:
        raise ValueError(f"The baseline cannot be read in place of y_pred. {error}") from None

    old = compared.table.predictions
    if is_decided or own.hard or old.hard:
        is_same_scale = own.hard and old.hard
    else:
        is_same_scale = ranks is None and _is_same_scale(own, old)
    if specification.threshold is not None and not (is_same_scale or is_decided):
        raise ValueError(
            f"The baseline's scores run from {old.scores.min():.3g} to {old.scores.max():.3g}, "
            f"and the model's from {own.scores.min():.3g} to {own.scores.max():.3g}, so one "
            "threshold cannot serve both. Use selection_rate, which gives each its own "
            "cut-off, or pass the baseline's decisions, with 1 for a high score."
        )
    return Baseline(
        compared=compared,
        is_decided=is_decided,
        is_same_scale=is_same_scale,
        is_reversed=_runs_the_other_way(own, old),
    )


def _ranks_of_bands(scores: Any, rows: Rows, specification: Specification) -> np.ndarray | None:
    if not isinstance(getattr(to_pandas(scores), "dtype", None), pd.CategoricalDtype):
        return None
    read = use_container_hints(rows.y_true, scores, replace(specification, labels=None))[1]
    # Whole ranks could pass for classes.
    return read + 0.5 if isinstance(read, np.ndarray) else None


def _as_decisions(
    values: np.ndarray, own: Predictions, specification: Specification
) -> tuple[np.ndarray, Specification]:
    """Unless it is itself a class, 1 stands for the positive class, or for a high score."""
    specification = replace(specification, threshold=None, selection_rate=None)
    if own.classes is None and own.target is not None:
        return values.astype(float), replace(specification, target_type="regression", threshold=0.5)
    classes = own.classes
    if values.dtype == bool and len(classes or []) > 2:
        raise ValueError(
            f"The baseline holds True and False, but there are {len(classes or [])} classes. Pass "
            "the class that it predicted for each row."
        )
    if classes is not None and len(classes) == 2 and not set(pd.unique(values)) <= set(classes):
        values = np.where(values, classes[own.positive], classes[1 - own.positive])
    return values, replace(specification, target_type="classification", labels=classes)


def _is_same_scale(own: Predictions, old: Predictions) -> bool:
    """The first case that applies decides."""
    outside = sorted(((each.scores < 0) | (each.scores > 1 + 1e-6)).mean() for each in (own, old))
    if outside[1] == 0:  # both hold probabilities
        return True
    if outside[0] == 0 and (outside[1] > 0.2 or own.classes is not None):  # only one does
        return False
    narrow, wide = sorted([own.scores.std(), old.scores.std()])
    means = own.scores.mean(), old.scores.mean()
    apart, level = abs(means[0] - means[1]), min(map(abs, means))
    if own.classes is not None or own.target is None:  # points, which no target ties to a scale
        return bool(apart <= 0.5 * narrow and wide <= 2 * narrow)
    if apart <= 0.1 * level:  # a weak model has little spread, but the right mean
        return True
    return bool(apart <= max(2 * narrow, 0.5 * level) and (wide <= 10 * narrow or narrow == 0))


def _runs_the_other_way(own: Predictions, old: Predictions) -> bool:
    step = 1 + len(own.scores) // 50_000
    first, second = (each.scores_of(own.positive)[::step] for each in (own, old))
    if not (np.ptp(first) and np.ptp(second)):
        return False
    return bool(stats.spearmanr(first, second).statistic < -3 / np.sqrt(len(first)))
