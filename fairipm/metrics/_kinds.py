"""Decide whether predictions are scores or labels, and say so wherever that is a guess."""

import re
from typing import Any

import numpy as np
import pandas as pd

from fairipm._data.checks import MOST_CLASSES, check_values, few_whole_numbers, quoted
from fairipm._warnings import warn

# Text that is mostly digits, such as "68%", "0,68", "$1,200", "1e-3" or "12 EUR".
_NUMBER_AS_TEXT = re.compile(r"\W*\d[\d\W]*(e[-+]?\d+)?[^\d]{0,4}", re.IGNORECASE)
_CHOICE = "Pass target_type='classification' for class labels, or 'regression' for ordered values."


def use_container_hints(
    y_true: Any, y_pred: Any, labels: Any, pos_label: Any, target_type: str
) -> tuple[Any, Any, Any]:
    """Return `y_true`, `y_pred` and `labels`, using what column names or ordered categories say."""
    columns, bands = list(getattr(y_pred, "columns", [])), _ordered(y_pred)
    if labels is not None or (bands is None and len(columns) < 2):
        return y_true, y_pred, labels
    truth = None if y_true is None else check_values("y_true", y_true)
    true = set() if truth is None else set(pd.unique(truth.ravel()))
    if bands is None:
        named = true or {pos_label} - {None}
        are_labels = len(set(columns)) == len(columns) and named <= set(columns)
        are_labels &= bool(true) or all(isinstance(name, str | int) for name in columns)
        return y_true, y_pred, columns if are_labels else None
    if true and true <= set(bands.categories):  # the classes of an ordinal target
        if target_type == "regression":
            return _ranks(pd.Categorical(truth, dtype=bands.dtype)), _ranks(bands), None
        if target_type == "auto" and len(bands.categories) > 2 and not is_numeric(truth):
            warn(
                "y_pred is ordered, but its categories are the classes of y_true, so each class's "
                f"rate is compared and the order is ignored. {_CHOICE}"
            )
        return y_true, y_pred, None
    return y_true, y_pred if pos_label in list(bands.categories) else _ranks(bands), None


def is_numeric(values: Any) -> bool:
    return values.dtype.kind in "biuf"


def looks_like_classification(
    y_true: np.ndarray | None, y_pred: np.ndarray, in_units: bool
) -> bool:
    """`in_units` says that the result depends on how far apart the values are."""
    if y_pred.ndim > 1 or not is_numeric(y_pred):
        return True
    if y_true is not None and not is_numeric(y_true):
        return True
    predicted = few_whole_numbers(y_pred)
    if y_true is None:
        if predicted and len(predicted) > 2 and y_pred.dtype.kind in "iu":
            _warn_of_guess("y_pred holds", len(predicted), classify=False)
        return False
    true = few_whole_numbers(y_true)
    if true is None or predicted is None or (len(true) <= 2 and len(true | predicted) > 2):
        return true is not None and len(true) <= 2
    values = true | predicted
    are_codes = min(values) >= -1 and max(values) <= MOST_CLASSES
    # Without units, reading two values or three codes as classes never understates the gap.
    if len(values) <= 2 * (are_codes or not in_units) + (are_codes and not in_units):
        return True
    classify = are_codes and len(values) <= 10
    _warn_of_guess("y_true and y_pred hold", len(values), classify)
    return classify


def check_labels(name: str, labels: list[Any], n_rows: int, declared: bool) -> None:
    """Refuse values that are about to be read as classes, but look like scores of another type.

    `declared` says that the caller named the classes, or said that this is classification.
    """
    text = [label for label in labels if isinstance(label, str)]
    numbers = [label for label in text if _NUMBER_AS_TEXT.fullmatch(label)]
    is_numbers = len(numbers) > len(labels) / 2
    has_fractions = (pd.to_numeric(pd.Series(numbers), errors="coerce").fillna(0) % 1).any()
    is_foreign = any(not isinstance(label, str | int | float) for label in labels)
    is_many = len(labels) > MOST_CLASSES and (
        len(labels) > n_rows / 2 or (is_numbers and not declared)
    )
    if is_many or has_fractions or (is_foreign and not declared):
        raise ValueError(
            f"{name} is read as class labels, but its {len(labels)} distinct values, such as "
            f"{labels[0]!r}, look like scores, numbers or identifiers. Convert them to numbers, "
            "e.g. with .astype(float), or to an ordered categorical, and pass "
            "target_type='regression' for a numeric target."
        )
    if is_numbers and len(labels) > 2 and not declared:
        warn(
            f"{name} holds numbers as text, such as {quoted(numbers, 3)}, which are read as "
            "unordered classes. Convert them to numbers, or pass target_type='classification'."
        )


def check_unconfirmed_labels(labels: list[Any]) -> None:
    """Object to text in `y_pred` that nothing else shows to be classes."""
    if len(labels) <= 2:
        return
    with_digits = sum(isinstance(label, str) and bool(re.search(r"\d", label)) for label in labels)
    problem = f"y_pred holds {len(labels)} distinct values, such as {quoted(labels, 3)}"
    remedy = (
        "Convert scores to numbers, make ranked bands an ordered categorical, or pass "
        "target_type='classification' for class labels."
    )
    if with_digits > MOST_CLASSES:
        raise ValueError(f"{problem}, which look like scores. {remedy}")
    warn(f"{problem}, which are read as unordered classes. {remedy}")


def _warn_of_guess(subject: str, count: int, classify: bool) -> None:
    reading = "unordered classes" if classify else "ordered scores"
    warn(f"{subject} {count} distinct whole numbers, which are read as {reading}. {_CHOICE}")


def _ordered(values: Any) -> pd.Categorical | None:
    """Return the values as a pandas categorical if their type gives them an order."""
    if len(getattr(values, "columns", [])) == 1:
        values = values[values.columns[0]]
    dtype = getattr(values, "dtype", None)
    if isinstance(dtype, pd.ArrowDtype):
        values = values.array.__arrow_array__()
    if getattr(getattr(values, "type", None), "ordered", False):  # an Arrow dictionary
        return pd.Categorical(values.to_pandas())
    if isinstance(dtype, pd.CategoricalDtype):
        return pd.Categorical(values) if dtype.ordered else None
    if hasattr(dtype, "is_temporal") and type(dtype).__name__ == "Enum":  # of polars
        return pd.Categorical(np.asarray(values), list(values.dtype.categories), ordered=True)
    return None


def _ranks(bands: pd.Categorical) -> np.ndarray:
    """Return each band's rank or, if the bands are increasing numbers, the numbers themselves."""
    categories = bands.categories
    are_amounts = is_numeric(categories) and categories.is_monotonic_increasing
    values = categories.to_numpy(float) if are_amounts else np.arange(len(categories))
    return np.append(values, np.nan)[bands.codes]
