"""Decide whether predictions are scores or labels, and refuse where the data cannot tell."""

import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fairipm._data.checks import check_values, few_whole_numbers, quoted
from fairipm._data.frames import to_pandas
from fairipm._objective.losses import has_log_link
from fairipm.metrics._predictions import is_numeric
from fairipm.metrics._specification import Specification

_CHOICE = "Pass target_type='classification' for class labels, or 'regression' for ordered values."


class Needs(NamedTuple):
    """What a metric asks of the predictions, which decides when a guess about them matters."""

    units: bool = False  # its value depends on how far apart the scores are
    direction: bool = False  # it must know which class the scores speak for, and takes only that
    labels: bool = False  # it has no cut-off, so whole numbers must be decisions


def is_classification(
    y_true: np.ndarray | None, y_pred: np.ndarray, specification: Specification, needs: Needs
) -> bool:
    """The first case that applies decides."""
    if specification.target_type != "auto":
        return specification.target_type == "classification"
    if specification.labels is not None or specification.pos_label is not None:
        return True
    if has_log_link(specification.loss):
        return False
    if y_pred.ndim > 1 or not is_numeric(y_pred):
        return True
    predicted, has_cut_off = few_whole_numbers(y_pred), specification.decision.has_cut_off
    if needs.labels and needs.direction:  # a ratio with no cut-off can only be of decisions
        return predicted is not None
    if y_true is None:
        if predicted and len(predicted) > 2 and y_pred.dtype.kind in "iu" and not has_cut_off:
            raise _undecidable("y_pred holds", len(predicted))
        return needs.labels and predicted is not None and len(predicted) <= 2
    if not is_numeric(y_true):
        return True
    true = few_whole_numbers(y_true)
    if true is None:
        return False
    if predicted is None or (len(true) <= 2 and len(true | predicted) > 2):
        return len(true) <= 2  # scores, or deciles, of a binary outcome
    values = true | predicted
    if specification.criterion == "equal_opportunity":  # which exists only for classes
        return True
    spacing_matters = needs.units or specification.criterion == "risk_parity"
    are_flags = max(values) - min(values) <= 1 or values == {-1, 1}
    if len(values) <= 2 and (are_flags or not spacing_matters):
        return True
    if has_cut_off:  # which only scores can have
        return False
    raise _undecidable("y_true and y_pred hold", len(values))


def use_container_hints(
    y_true: Any, y_pred: Any, specification: Specification
) -> tuple[Any, Any, Any]:
    """Return `y_true`, `y_pred` and `labels`, using what column names or ordered categories say."""
    y_pred = to_pandas(y_pred)
    if isinstance(y_pred, pd.DataFrame) and y_pred.shape[1] == 1:
        y_pred = y_pred.iloc[:, 0]
    if isinstance(y_pred, pd.DataFrame):
        return y_true, y_pred, _labels_of_columns(list(y_pred.columns), y_true, specification)
    dtype = getattr(y_pred, "dtype", None)
    if specification.labels is None and isinstance(dtype, pd.CategoricalDtype) and dtype.ordered:
        return *_read_bands(y_true, pd.Categorical(y_pred), specification), None
    return y_true, y_pred, specification.labels


def _distinct(y_true: Any) -> list[Any]:
    return [] if y_true is None else pd.unique(check_values("y_true", y_true).ravel()).tolist()


def _read_bands(
    y_true: Any, bands: pd.Categorical, specification: Specification
) -> tuple[Any, Any]:
    true = _distinct(y_true)
    if not true or not set(true) <= set(bands.categories):
        are_classes = specification.pos_label in list(bands.categories)
        return y_true, bands if are_classes else _ranks(bands)
    truth = check_values("y_true", y_true)  # the bands are the classes of an ordinal target
    if specification.target_type == "regression":
        return _ranks(pd.Categorical(truth, dtype=bands.dtype)), _ranks(bands)
    if specification.target_type == "auto" and len(bands.categories) > 2 and not is_numeric(truth):
        raise ValueError(
            "y_pred is ordered, but its categories are also the classes of y_true, so it is "
            f"unclear whether their order counts. {_CHOICE}"
        )
    return y_true, bands


def _labels_of_columns(columns: list[Any], y_true: Any, specification: Specification) -> Any:
    """Return the class of each column of scores, or None to take them in sorted order."""
    if specification.labels is not None:
        labels = check_values("labels", specification.labels).tolist()
        named = _named_classes(columns, labels)
        if named not in (None, labels) and columns != list(range(len(columns))):
            raise ValueError(
                f"labels gives the columns of y_pred as {quoted(labels)}, but they are named "
                f"{quoted(columns)}. Put labels in the order of the columns, or leave it out."
            )
        return labels
    true, pos_label = _distinct(y_true), specification.pos_label
    known = true or ([] if pos_label is None else [pos_label])
    are_plain = all(isinstance(name, str | int) for name in columns)
    if len(set(columns)) == len(columns) and set(known) <= set(columns) and (true or are_plain):
        return columns
    if not all(isinstance(name, str) for name in columns):
        return None
    if named := _named_classes(columns, true):
        return named
    # Without the classes, only the names' own order can contradict the sorted one.
    if true or columns != sorted(columns):
        raise ValueError(
            f"The columns of y_pred are named {quoted(columns)}, which do not each name a class. "
            "Pass labels= to say which class each column is."
        )
    return None


def _named_classes(columns: list[Any], classes: list[Any]) -> list[Any] | None:
    """Match names such as "1", "p1" or ".pred_good" to the classes, if each names just one."""
    named = []
    for column in columns:
        # The longest wins, so that "p_not_paid" names "not_paid" and not "paid".
        matches = [label for label in classes if _mentions(str(column), label)]
        if not matches:
            return None
        named.append(max(matches, key=lambda label: len(str(label))))
    return named if len(set(named)) == len(named) == len(classes) else None


def _mentions(name: str, label: Any) -> bool:
    if isinstance(label, str):
        spelling, other = re.escape(label), "[^\\W_]"
    else:
        whole = f"{label:g}" if isinstance(label, float | int) else str(label)
        spelling, other = rf"({re.escape(str(label))}|{re.escape(whole)}(\.0)?)", r"\d"
    return re.search(rf"(?<!{other}){spelling}(?!{other})", name, re.IGNORECASE) is not None


def _undecidable(subject: str, count: int) -> ValueError:
    return ValueError(
        f"{subject} {count} distinct whole numbers, which could be unordered classes, or ordered "
        f"values such as grades. {_CHOICE}"
    )


def _ranks(bands: pd.Categorical) -> np.ndarray:
    """Return each band's rank or, if the bands are increasing numbers, the numbers themselves."""
    categories = bands.categories
    are_amounts = is_numeric(categories) and categories.is_monotonic_increasing
    values = categories.to_numpy(float) if are_amounts else np.arange(len(categories))
    return np.append(values, np.nan)[bands.codes]
