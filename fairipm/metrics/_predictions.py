"""Work out what `y_true` and `y_pred` hold, and reduce them to numbers."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fairipm._data.checks import (
    MOST_CLASSES,
    check_option,
    check_values,
    few_whole_numbers,
    listed,
    reject_rows,
)
from fairipm._data.groups import warn_of_lookalikes
from fairipm._data.strata import positive_class
from fairipm._warnings import warn

LOSSES = ("auto", "squared_error", "absolute_error", "log_loss", "zero_one")


class Predictions(NamedTuple):
    scores: np.ndarray  # (rows, columns): one column, or with over two classes one a class
    target: np.ndarray | None  # y_true, or each label's position in `classes`
    classes: list[Any] | None  # None for regression
    positive: int = 1  # the class that a single column speaks for
    hard: bool = False  # the scores are indicators of predicted labels


def use_pandas_hints(y_true: Any, y_pred: Any, labels: Any) -> tuple[Any, Any]:
    """Return `y_pred` and `labels`, using what column names or ordered categories say."""
    if labels is not None:
        return y_pred, labels
    dtype = getattr(y_pred, "dtype", None)
    is_banded = (
        isinstance(dtype, pd.CategoricalDtype) and dtype.ordered and len(dtype.categories) > 2
    )
    columns = list(getattr(y_pred, "columns", []))
    if not is_banded and len(columns) < 2:
        return y_pred, None
    true = set() if y_true is None else set(pd.unique(check_values("y_true", y_true).ravel()))
    if columns:
        return y_pred, columns if true and true <= set(columns) else None
    bands = pd.Categorical(y_pred)
    if true and true <= set(bands.categories):  # the classes of an ordinal target
        return y_pred, None
    return np.where(bands.codes < 0, np.nan, bands.codes), None


def read_predictions(
    y_true: np.ndarray | None, y_pred: np.ndarray, labels: Any, pos_label: Any, target_type: str
) -> Predictions:
    check_option("target_type", target_type, ("auto", "classification", "regression"))
    if y_pred.ndim > 2 or (y_true is not None and y_true.ndim > 1):
        raise ValueError(
            "y_true must have one column, and y_pred one column or one a class. "
            "Measure several outputs one at a time."
        )
    if target_type == "auto":
        named = labels is not None or pos_label is not None
        classify = named or _looks_like_classification(y_true, y_pred)
    else:
        classify = target_type == "classification"
    if classify:
        return _read_classification(y_true, y_pred, labels, pos_label)
    if y_pred.ndim > 1:
        raise ValueError(f"For regression y_pred must have one column; got shape {y_pred.shape}.")
    target = None if y_true is None else _numbers("y_true", y_true)
    return Predictions(_numbers("y_pred", y_pred)[:, None], target, None)


def row_losses(predictions: Predictions, loss: str) -> np.ndarray:
    scores, target, classes, positive, hard = predictions
    assert target is not None
    if loss == "auto":
        loss = "squared_error" if classes is None else "zero_one" if hard else "log_loss"
    if classes is None:
        if loss in ("log_loss", "zero_one"):
            raise ValueError(
                f"loss={loss!r} needs class labels, but the target is read as regression. "
                "Choose another loss, or pass target_type='classification'."
            )
        errors = scores - target[:, None]
    else:
        remedy = "Risk parity needs probabilities or labels; or pass target_type='regression'."
        reject_rows("y_pred", (scores < 0) | (scores > 1 + 1e-6), "values outside [0, 1]", remedy)
        if len(classes) > 2:
            truth = target[:, None] == np.arange(len(classes))
            of_truth, correct = scores[truth], scores.argmax(axis=1) == target
        else:
            truth = target[:, None] == positive
            of_truth = np.where(truth, scores, 1 - scores)[:, 0]
            correct = ((scores > 0.5) == truth)[:, 0]
        if loss == "zero_one":
            return 1.0 - correct
        if loss == "log_loss":
            return -np.log(np.maximum(of_truth, np.finfo(float).eps))
        errors = scores - truth
    return (errors**2 if loss == "squared_error" else np.abs(errors)).sum(axis=1)


def _is_numeric(values: np.ndarray) -> bool:
    return values.dtype.kind in "biuf"


def _numbers(name: str, values: np.ndarray) -> np.ndarray:
    if not _is_numeric(values):
        raise ValueError(
            f"{name} must be numeric here, but holds values such as {values.flat[0]!r}. Convert "
            "it with .astype(float) or, if it holds labels, pass target_type='classification'."
        )
    return values.astype(float, copy=False)


def _looks_like_classification(y_true: np.ndarray | None, y_pred: np.ndarray) -> bool:
    if y_pred.ndim > 1 or not _is_numeric(y_pred):
        return True
    if y_true is not None and not _is_numeric(y_true):
        return True
    predicted = few_whole_numbers(y_pred)
    if y_true is None:
        if predicted and len(predicted) > 2 and y_pred.dtype.kind in "iu":
            _warn_of_guess("y_pred holds", len(predicted), classify=False)
        return False
    true = few_whole_numbers(y_true)
    if true is None or len(true) <= 2 or predicted is None:
        return true is not None and len(true) <= 2
    count = len(true | predicted)
    if count > 3:  # up to three, both readings give about the same gap
        _warn_of_guess("y_true and y_pred hold", count, classify=count <= 10)
    return count <= 10


def _warn_of_guess(subject: str, count: int, classify: bool) -> None:
    warn(
        f"{subject} {count} distinct whole numbers, which are read as "
        f"{'unordered classes' if classify else 'ordered scores'}. Pass "
        "target_type='classification' for class labels, or 'regression' for grades or counts."
    )


def _read_classification(
    y_true: np.ndarray | None, y_pred: np.ndarray, labels: Any, pos_label: Any
) -> Predictions:
    true = None if y_true is None else _factorize("y_true", y_true)
    if labels is not None:
        named = check_values("labels", labels).tolist()
        classes = _sorted(named)  # so that the order of the columns never moves the positive class
        if y_pred.shape[1:] == (len(named),):
            y_pred = y_pred[:, [named.index(label) for label in classes]]
        if len(set(classes)) < max(len(classes), 2):
            raise ValueError(f"labels must list two or more classes, each once; got {classes}.")
    else:
        classes = [] if true is None else _sorted(true[1])
    hard = y_pred.ndim == 1 and _holds_labels(y_pred, classes, declared=labels is not None)
    if hard:
        predicted = _factorize("y_pred", y_pred)
        if labels is None:
            classes = _merge_classes(classes, predicted[1])
    elif y_pred.ndim > 1 and not classes:
        classes = list(range(y_pred.shape[1]))
    if labels is None and len(classes) < 2 and set(classes) <= {0, 1}:
        classes = [0, 1]
    warn_of_lookalikes("y_true or y_pred", classes)
    positive = len(classes) - 1
    if pos_label is not None and (true is not None or labels is not None or hard):
        positive = positive_class(classes, pos_label)
    target = None if true is None else _positions("y_true", true, classes)

    if hard:
        columns = np.arange(len(classes)) if len(classes) > 2 else np.array([positive])
        scores = (_positions("y_pred", predicted, classes)[:, None] == columns).astype(float)
        return Predictions(scores, target, classes, positive, hard=True)
    scores = _numbers("y_pred", y_pred).reshape(len(y_pred), -1)
    if scores.shape[1] != len(classes) and (y_pred.ndim > 1 or len(classes) > 2):
        raise ValueError(
            f"y_pred has {scores.shape[1]} column(s) of scores, but there are {len(classes)} "
            f"classes: {listed([repr(label) for label in classes])}. Pass one column a class, "
            "named in order by labels=; or, for a numeric target, target_type='regression'."
        )
    if scores.shape[1] == 2:
        if np.ptp(scores.sum(axis=1)) > 1e-2:
            raise ValueError(
                "y_pred has two columns that do not sum to 1, so they are not the probabilities "
                "of two classes. Measure each column on its own."
            )
        scores = scores[:, [positive]]
    return Predictions(scores, target, classes, positive)


def _holds_labels(y_pred: np.ndarray, classes: list[Any], declared: bool) -> bool:
    """Tell predicted labels from the scores of a binary problem."""
    if not _is_numeric(y_pred):
        return True
    if (y_pred[:1000].astype(float) % 1).any():
        return False
    predicted = set(pd.unique(y_pred).tolist())
    if predicted <= set(classes):
        return True
    if declared or any(isinstance(label, str) for label in classes):
        return False
    whole = all(float(value).is_integer() for value in predicted)
    # Against a binary truth, other integers are scores, such as risk deciles or 0/1 decisions.
    return whole and (len(classes) not in (1, 2) or len(predicted | {*classes}) == 2)


def _merge_classes(true: list[Any], predicted: list[Any]) -> list[Any]:
    if len(true) > 1 and not set(true) & set(predicted):
        raise ValueError(
            f"y_pred holds {listed([repr(label) for label in predicted])}, but y_true holds "
            f"{listed([repr(label) for label in true])}. Spell the labels the same way in both "
            "or, if y_pred holds ranked bands, make it an ordered categorical."
        )
    return _sorted(list({*true, *predicted}))


def _sorted(labels: list[Any]) -> list[Any]:
    return sorted(labels, key=lambda label: (isinstance(label, str), label))


def _factorize(name: str, values: np.ndarray) -> tuple[np.ndarray, list[Any]]:
    codes, uniques = pd.factorize(values)
    labels = uniques.tolist()
    text = [label for label in labels if isinstance(label, str)]
    numbers = pd.to_numeric(pd.Series(text, dtype=object), errors="coerce").dropna()
    if len(labels) > max(MOST_CLASSES, len(values) / 2) or (numbers % 1).any():
        raise ValueError(
            f"{name} is read as class labels, but its {len(labels)} distinct values, such as "
            f"{labels[0]!r}, look like numbers or identifiers. Convert text with .astype(float), "
            "and pass target_type='regression' for a numeric target."
        )
    return codes, labels


def _positions(name: str, coded: tuple[np.ndarray, list[Any]], classes: list[Any]) -> np.ndarray:
    codes, labels = coded
    if unknown := [repr(label) for label in labels if label not in classes]:
        raise ValueError(
            f"{name} holds {listed(unknown)}, which is not among labels, {classes}. "
            "List every class in labels, spelled as in the data."
        )
    return np.array([classes.index(label) for label in labels])[codes]
