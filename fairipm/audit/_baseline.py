"""Read the outputs of the model in use, which need not be of the model's own kind or scale."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from fairipm._data.checks import check_values, runs_against
from fairipm._data.frames import to_pandas
from fairipm._data.labels import spelled_as
from fairipm.audit._evidence import Compared, Rows
from fairipm.metrics._predictions import Predictions
from fairipm.metrics._specification import Specification
from fairipm.metrics._target_type import use_container_hints


@dataclass(frozen=True, kw_only=True)
class Baseline:
    compared: Compared
    is_decided: bool  # it gave only decisions, and no scores
    is_same_scale: bool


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
    if values.ndim == 1 and values.dtype.kind in "OU":
        values = spelled_as(values, own.classes or [])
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
    if not is_decided and values.ndim == 1 and values.dtype.kind in "iuf":
        _check_direction(own, values, rows)  # before it is taken for the other class's score
    try:
        compared = Compared.of(scores, decisions, rows, specification)
    except ValueError as error:
        shared = "" if specification.threshold is None else " Or use selection_rate."
        raise ValueError(f"The baseline cannot be read like y_pred. {error}{shared}") from None

    old = compared.table.predictions
    _check_direction(own, old.scores_of(own.positive), rows)
    if is_decided or own.hard or old.hard:
        is_same_scale = own.hard and old.hard
    else:
        is_same_scale = ranks is None and all(_is_on_scale(each, rows) for each in (own, old))
    if specification.threshold is not None and not (is_same_scale or is_decided):
        raise ValueError(
            f"The baseline's scores run from {old.scores.min():.3g} to {old.scores.max():.3g}, "
            f"and the model's from {own.scores.min():.3g} to {own.scores.max():.3g}, and nothing "
            "shows that one threshold serves both. Use selection_rate, which gives each its own "
            "cut-off, or pass the baseline's decisions, with 1 for a high score."
        )
    return Baseline(
        compared=compared,
        is_decided=is_decided,
        is_same_scale=is_same_scale,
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


def _is_on_scale(predictions: Predictions, rows: Rows) -> bool:
    """Tell whether scores are probabilities or predict the outcome. Points share no scale."""
    scores, target = predictions.scores, predictions.target
    if predictions.classes is not None or target is None:
        return bool(scores.min() >= 0 and scores.max() <= 1 + 1e-6)
    known = slice(None) if rows.known is None else rows.known
    scores, target = scores[known, 0], target[known]
    allowed = 3 * target.std() / np.sqrt(len(target)) + scores.std() + 0.1 * abs(target.mean())
    return bool(abs(scores.mean() - target.mean()) <= allowed and scores.std() <= 2 * target.std())


def _check_direction(own: Predictions, old: np.ndarray, rows: Rows) -> None:
    """The outcomes decide if they can, since a fair model may itself disagree with a baseline."""
    is_reversed = runs_against(old, own.scores_of(own.positive))
    if own.target is not None:
        known = slice(None) if rows.known is None else rows.known
        old, truth = old[known], own.truth_of(own.positive)[known]
        is_reversed = runs_against(old, truth) or (is_reversed and not runs_against(-old, truth))
    if is_reversed:
        raise ValueError(
            "The baseline runs the other way from the model's scores, as a scorecard's points do "
            "beside a risk. Negate its scores or swap its decisions, so that a high value means "
            "the same for both."
        )
