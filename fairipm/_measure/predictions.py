"""Reduce `y_true` and `y_pred` to numbers, and refuse where the data cannot tell how."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fairipm._data.strata import positive_class, usual_positive
from fairipm._input.checks import (
    MOST_CLASSES,
    check_values,
    few_whole_numbers,
    reject_rows,
    runs_against,
)
from fairipm._input.containers import to_pandas
from fairipm._input.labels import absent_from, positions_among, spelled_as
from fairipm._input.messages import quoted
from fairipm._measure.rule import Needs, Rule
from fairipm._objective.losses import REGRESSION_LOSSES, has_log_link, regression_loss

# Text that is mostly digits, such as "68%", "0,68", "$1,200", "1e-3" or "12 EUR".
_NUMBER_AS_TEXT = re.compile(r"\W*\d[\d\W]*(e[-+]?\d+)?[^\d]{0,4}", re.IGNORECASE)
_CHOICE = "Pass target_type='classification' for class labels, or 'regression' for ordered values."
_MOST_PROBABILITY = 1 + 1e-6  # Rounding can take a probability just above 1.
_SUM_TOLERANCE = 1e-2  # how much the sum of two classes' probabilities may vary between rows
_FIRST_ROWS = (
    1000  # A fraction among these shows that y_pred holds scores, with no look at the rest.
)


@dataclass(frozen=True)
class Predictions:
    """`y_pred` and `y_true` as numbers."""

    scores: np.ndarray  # (rows, columns): one column, or with over two classes one a class
    target: np.ndarray | None  # y_true, or each label's position in `classes`
    classes: list[Any] | None  # None for regression
    positive: int = 1  # the class that a single column speaks for
    hard: bool = False  # the scores are indicators of predicted labels

    def take(self, rows: np.ndarray) -> "Predictions":
        target = None if self.target is None else self.target[rows]
        return replace(self, scores=self.scores[rows], target=target)

    def scores_of(self, label: int) -> np.ndarray:
        """Return the scores for the class at this position or, if there is one column, that."""
        return self.scores[:, label] if self.scores.shape[1] > 1 else self.scores[:, 0]

    def truth_of(self, label: int) -> np.ndarray:
        """Return what those scores estimate: the target, or whether it is that class."""
        assert self.target is not None
        return self.target if self.classes is None else self.target == label

    @cached_property
    def estimates_target(self) -> bool:
        """Whether the scores are predictions or probabilities, and not labels or points."""
        return self.classes is None or (not self.hard and self.are_shares)

    @cached_property
    def are_shares(self) -> bool:
        return bool(self.scores.min() >= 0 and self.scores.max() <= _MOST_PROBABILITY)


class _Factorized(NamedTuple):
    codes: np.ndarray  # each row's position in `labels`
    labels: list[Any]  # in the order in which they appear


def read_predictions(
    y_true: np.ndarray | None, y_pred: np.ndarray, rule: Rule, needs: Needs
) -> Predictions:
    """Read checked arrays as a regression or as a classification, whichever they are."""
    if y_pred.ndim > 2 or (y_true is not None and y_true.ndim > 1):
        raise ValueError(
            "y_true must have one column, and y_pred one column or one a class. "
            "Measure several outputs one at a time."
        )
    if not is_classification(y_true, y_pred, rule, needs):
        return read_regression(y_true, y_pred)
    names_decision = needs.labels and needs.direction and rule.pos_label is not None
    declared = rule.target_type == "classification" or rule.labels is not None or names_decision
    predictions = read_classification(y_true, y_pred, rule.labels, rule.pos_label, declared)
    # One column of scores speaks for the positive class, whichever that is. Its loss depends on
    # which, and so does the choice among several columns.
    is_one_column = y_pred.ndim == 1 and not predictions.hard
    if rule.criterion == "risk_parity":
        class_matters = is_one_column
    else:
        class_matters = needs.direction and not is_one_column
    if class_matters:
        positive_class(predictions.classes or [], rule.pos_label)  # This refuses to guess.
    return predictions


def read_regression(y_true: np.ndarray | None, y_pred: np.ndarray) -> Predictions:
    if y_pred.ndim > 1:
        raise ValueError(f"For regression y_pred must have one column; got shape {y_pred.shape}.")
    target = None if y_true is None else _numbers("y_true", y_true)
    return Predictions(_numbers("y_pred", y_pred)[:, None], target, None)


def read_classification(
    y_true: np.ndarray | None, y_pred: np.ndarray, labels: Any, pos_label: Any, declared: bool
) -> Predictions:
    """Find the classes, and read `y_pred` as their scores or as predicted labels.

    `declared` says that classification is the caller's word, and not our guess.
    """
    true = None if y_true is None else _factorize("y_true", y_true, declared)
    if labels is not None:
        classes, y_pred = _in_sorted_order(labels, y_pred)
    elif true is not None:
        classes = sorted_labels(true.labels)
    else:
        classes = []

    if y_pred.ndim == 1 and not is_numeric(y_pred):
        y_pred = spelled_as(y_pred, classes)
    predicted = None
    if y_pred.ndim == 1 and _holds_labels(y_pred, classes, declared=labels is not None):
        predicted = _factorize("y_pred", y_pred, declared)
        if not classes and not declared and pos_label is None:
            _check_unconfirmed_labels(predicted.labels)
        if labels is None:
            classes = _merge_classes(classes, predicted.labels)
    elif y_pred.ndim > 1 and not classes:
        classes = list(range(y_pred.shape[1]))
    if labels is None and len(classes) < 2 and set(classes) <= {0, 1}:
        classes = [0, 1]

    are_known = true is not None or labels is not None or predicted is not None
    positive = _positive_position(classes, pos_label, are_known)
    target = None if true is None else _positions("y_true", true, classes)
    if predicted is None:
        return Predictions(_class_scores(y_pred, classes, positive), target, classes, positive)
    indicators = _class_indicators(predicted, classes, positive)
    return Predictions(indicators, target, classes, positive, hard=True)


def _in_sorted_order(labels: Any, y_pred: np.ndarray) -> tuple[list[Any], np.ndarray]:
    """Sort the classes and their columns, so that their order never moves the positive class."""
    named = check_values("labels", labels).tolist()
    classes = sorted_labels(named)
    if y_pred.shape[1:] == (len(named),):
        y_pred = y_pred[:, [named.index(label) for label in classes]]
    if len(classes) < 2 or len(set(classes)) < len(classes):
        raise ValueError(f"labels must list two or more classes, each once; got {classes}.")
    return classes, y_pred


def _positive_position(classes: list[Any], pos_label: Any, are_known: bool) -> int:
    """Return the position of `pos_label`, or else of the usual positive class, or else the last.

    `are_known` is false if the classes are mere numbers that stand in for unknown labels.
    """
    if pos_label is not None and (are_known or pos_label in classes):
        return positive_class(classes, pos_label)
    usual = usual_positive(classes)
    return len(classes) - 1 if usual is None else usual


def _class_indicators(predicted: _Factorized, classes: list[Any], positive: int) -> np.ndarray:
    """Turn labels into a column of 0 and 1 for each class or, of two, for the positive one."""
    columns = np.arange(len(classes)) if len(classes) > 2 else np.array([positive])
    return (_positions("y_pred", predicted, classes)[:, None] == columns).astype(float)


def _class_scores(y_pred: np.ndarray, classes: list[Any], positive: int) -> np.ndarray:
    """Return a column of scores for each class or, of two, for the positive one."""
    scores = _numbers("y_pred", y_pred).reshape(len(y_pred), -1)
    if scores.shape[1] != len(classes) and (y_pred.ndim > 1 or len(classes) > 2):
        raise ValueError(
            f"y_pred has {scores.shape[1]} column(s) of scores, but there are {len(classes)} "
            f"classes: {quoted(classes)}. Pass one column a class, of zeros if the model never saw "
            "it, named in order by labels=; or, for a numeric target, target_type='regression'."
        )
    if scores.shape[1] != 2:
        return scores
    if np.ptp(scores.sum(axis=1)) > _SUM_TOLERANCE:
        raise ValueError(
            "y_pred has two columns that do not sum to 1, so they are not the probabilities "
            "of two classes. Measure each column on its own."
        )
    return scores[:, [positive]]


def check_direction(
    predictions: Predictions, y_pred: Any, rule: Rule, known: np.ndarray | None
) -> None:
    """Refuse predictions that the outcomes contradict, unless they name their classes."""
    classes = predictions.classes or []
    positive = predictions.positive
    is_named = rule.labels is not None and (np.ndim(y_pred) > 1 or predictions.hard)
    if predictions.target is None or len(classes) != 2 or is_named:
        return
    rows = slice(None) if known is None else known
    if runs_against(predictions.scores[rows, 0], predictions.truth_of(positive)[rows]):
        raise ValueError(
            f"y_pred is read as speaking for the class {classes[positive]!r}, but it clearly rises "
            f"with the other one. Pass pos_label={classes[1 - positive]!r} if one column is that "
            "class's score, or else reverse y_pred, or name its columns with labels=."
        )


def row_losses(predictions: Predictions, loss: str, power: float) -> np.ndarray:
    """Return each row's loss, which is what risk parity compares."""
    if predictions.classes is None:
        return _regression_losses(predictions, loss, power)
    return _classification_losses(predictions, loss)


def log_losses(of_truth: np.ndarray) -> np.ndarray:
    """Return each row's log loss, given the probability of its true class."""
    return -np.log(np.maximum(of_truth, np.finfo(float).eps))


def _regression_losses(predictions: Predictions, name: str, power: float) -> np.ndarray:
    scores = predictions.scores
    target = predictions.target
    assert target is not None
    if name == "auto":
        name = "squared_error"
    if name in ("log_loss", "zero_one"):
        raise ValueError(
            f"loss={name!r} needs class labels, but the target is read as regression. "
            "Choose another loss, or pass target_type='classification'."
        )
    if name not in REGRESSION_LOSSES:  # Only the absolute error is left.
        return np.abs(scores - target[:, None]).sum(axis=1)
    loss = regression_loss(name, power)
    loss.check_target(target)
    raw = scores.T
    if loss.link == "log":
        remedy = f"loss={name!r} refuses them."
        reject_rows("y_pred", scores <= 0, "zero or negative values", remedy)
        raw = np.log(raw)
    _, losses = loss.evaluate(raw, target)
    return losses


def _classification_losses(predictions: Predictions, name: str) -> np.ndarray:
    scores = predictions.scores
    target = predictions.target
    classes = predictions.classes
    assert target is not None
    assert classes is not None
    if name == "auto":
        name = "zero_one" if predictions.hard else "log_loss"
    if name in REGRESSION_LOSSES and name != "squared_error":
        raise ValueError(f"loss={name!r} needs numbers. Pass target_type='regression'.")
    remedy = "Risk parity needs probabilities or labels; or pass target_type='regression'."
    is_outside = (scores < 0) | (scores > _MOST_PROBABILITY)
    reject_rows("y_pred", is_outside, "values outside [0, 1]", remedy)
    if len(classes) > 2:
        truth = target[:, None] == np.arange(len(classes))
        of_truth = scores[truth]
        correct = scores.argmax(axis=1) == target
    else:
        truth = target[:, None] == predictions.positive
        of_truth = np.where(truth, scores, 1 - scores)[:, 0]
        correct = ((scores > 0.5) == truth)[:, 0]
    if name == "zero_one":
        return 1.0 - correct
    if name == "log_loss":
        return log_losses(of_truth)
    if name == "squared_error":
        return ((scores - truth) ** 2).sum(axis=1)
    return np.abs(scores - truth).sum(axis=1)


def _numbers(name: str, values: np.ndarray) -> np.ndarray:
    if not is_numeric(values):
        raise ValueError(
            f"{name} must be numeric here, but holds values such as {values.flat[0]!r}. Convert "
            "it with .astype(float) or, if it holds labels, pass target_type='classification'."
        )
    return values.astype(float, copy=False)


def _holds_labels(y_pred: np.ndarray, classes: list[Any], declared: bool) -> bool:
    """Tell predicted labels from the scores of a binary problem."""
    if not is_numeric(y_pred):
        return True
    if (y_pred[:_FIRST_ROWS].astype(float) % 1).any():
        return False
    predicted = set(pd.unique(y_pred).tolist())
    if predicted <= set(classes):
        return True
    if declared or any(isinstance(label, str) for label in classes):
        return False
    if not all(float(value).is_integer() for value in predicted):
        return False
    if len(classes) not in (1, 2):
        return True
    # Against a binary truth, other integers are scores, such as risk deciles or 0/1 decisions.
    return len(predicted | set(classes)) == 2


def _merge_classes(true: list[Any], predicted: list[Any]) -> list[Any]:
    if len(true) > 1 and not set(true) & set(predicted):
        raise ValueError(
            f"y_pred holds {quoted(predicted)}, but y_true holds "
            f"{quoted(true)}. Spell the labels the same way in both "
            "or, if y_pred holds ranked bands, make it an ordered categorical."
        )
    return sorted_labels(list({*true, *predicted}))


def sorted_labels(labels: list[Any]) -> list[Any]:
    """Sort labels of mixed types, with numbers before text."""
    return sorted(labels, key=lambda label: (isinstance(label, str), label))


def _factorize(name: str, values: np.ndarray, declared: bool) -> _Factorized:
    codes, uniques = pd.factorize(values)
    labels = pd.Index(uniques, tupleize_cols=False).tolist()
    _check_labels(name, labels, len(values), declared)
    return _Factorized(codes, labels)


def _positions(name: str, factorized: _Factorized, classes: list[Any]) -> np.ndarray:
    """Return each row's position among the classes."""
    codes, labels = factorized
    if unknown := absent_from(labels, classes):
        raise ValueError(
            f"{name} holds {quoted(unknown)}, which is not among labels, {classes}. "
            "List every class in labels, spelled as in the data, and give y_pred a column of "
            "zeros for a class that the model never saw."
        )
    return positions_among(labels, classes)[codes]


def is_numeric(values: Any) -> bool:
    return values.dtype.kind in "biuf"


def _check_labels(name: str, labels: list[Any], n_rows: int, declared: bool) -> None:
    """Refuse values that are about to be read as classes, but look like scores of another type.

    `declared` says that the caller named the classes, or said that this is classification.
    """
    text = [label for label in labels if isinstance(label, str)]
    numbers = [label for label in text if _NUMBER_AS_TEXT.fullmatch(label)]
    is_numbers = len(numbers) > len(labels) / 2
    has_fractions = (pd.to_numeric(pd.Series(numbers), errors="coerce").fillna(0) % 1).any()
    is_foreign = any(not isinstance(label, str | int | float) for label in labels)
    most_labels = MOST_CLASSES if is_numbers and not declared else max(MOST_CLASSES, n_rows / 2)
    if len(labels) > most_labels or has_fractions or (is_foreign and not declared):
        raise ValueError(
            f"{name} is read as class labels, but its {len(labels)} distinct values, such as "
            f"{labels[0]!r}, look like scores, numbers or identifiers. Convert them to numbers, "
            "e.g. with .astype(float), or to an ordered categorical, and pass "
            "target_type='regression' for a numeric target."
        )
    if is_numbers and len(labels) > 2 and not declared:
        raise ValueError(
            f"{name} holds numbers as text, such as {quoted(numbers, 3)}, which would be read as "
            "unordered classes. Convert them to numbers, or pass target_type='classification'."
        )


def _check_unconfirmed_labels(labels: list[Any]) -> None:
    """Refuse text in `y_pred` that nothing else shows to be unordered classes."""
    if len(labels) > 2:
        raise ValueError(
            f"y_pred holds {len(labels)} distinct values, such as {quoted(labels, 3)}, which could "
            "be scores, ranked bands or classes. Convert scores to numbers, make ranked bands an "
            "ordered categorical, or pass target_type='classification' for class labels."
        )


def is_classification(
    y_true: np.ndarray | None, y_pred: np.ndarray, rule: Rule, needs: Needs
) -> bool:
    """Tell whether the predictions are of classes. The first case that applies decides."""
    if rule.target_type != "auto":
        return rule.target_type == "classification"
    if rule.labels is not None or rule.pos_label is not None:
        return True
    if has_log_link(rule.loss):
        return False
    if y_pred.ndim > 1 or not is_numeric(y_pred):
        return True
    predicted = few_whole_numbers(y_pred)
    if needs.labels and needs.direction:  # A ratio with no cut-off can only be of decisions.
        return predicted is not None
    if y_true is None:
        if predicted is None:
            return False
        if len(predicted) > 2 and y_pred.dtype.kind in "iu" and not rule.has_cut_off:
            raise _undecidable("y_pred holds", len(predicted))
        return needs.labels and len(predicted) <= 2
    if not is_numeric(y_true):
        return True
    true = few_whole_numbers(y_true)
    if true is None:
        return False
    if predicted is None:
        return len(true) <= 2  # Then y_pred holds the scores of a binary outcome.
    if len(true) <= 2 and len(true | predicted) > 2:
        return True  # Here y_pred holds whole scores, such as deciles, of a binary outcome.
    return _are_classes(true | predicted, rule, needs)


def _are_classes(values: set[Any], rule: Rule, needs: Needs) -> bool:
    """Tell whether the few whole numbers that both `y_true` and `y_pred` hold are classes."""
    if rule.criterion == "equal_opportunity":  # This criterion exists only for classes.
        return True
    spacing_matters = needs.units or rule.criterion == "risk_parity"
    are_flags = max(values) - min(values) <= 1 or values == {-1, 1}
    if len(values) <= 2 and (are_flags or not spacing_matters):
        return True
    if rule.has_cut_off:  # Only scores can have one.
        return False
    raise _undecidable("y_true and y_pred hold", len(values))


def use_container_hints(y_true: Any, y_pred: Any, rule: Rule) -> tuple[Any, Any, Any]:
    """Return `y_true`, `y_pred` and `labels`, using what column names or ordered categories say."""
    y_pred = to_pandas(y_pred)
    if isinstance(y_pred, pd.DataFrame) and y_pred.shape[1] == 1:
        y_pred = y_pred.iloc[:, 0]
    if isinstance(y_pred, pd.DataFrame):
        return y_true, y_pred, _labels_of_columns(list(y_pred.columns), y_true, rule)
    dtype = getattr(y_pred, "dtype", None)
    if rule.labels is None and isinstance(dtype, pd.CategoricalDtype) and dtype.ordered:
        y_true, y_pred = _read_bands(y_true, pd.Categorical(y_pred), rule)
    return y_true, y_pred, rule.labels


def _distinct(y_true: Any) -> list[Any]:
    if y_true is None:
        return []
    return pd.unique(check_values("y_true", y_true).ravel()).tolist()


def _read_bands(y_true: Any, bands: pd.Categorical, rule: Rule) -> tuple[Any, Any]:
    """Return `y_true` and `y_pred`, with ordered categories read as ranks or as classes."""
    true = _distinct(y_true)
    if not true or not set(true) <= set(bands.categories):
        if rule.pos_label in list(bands.categories):
            return y_true, bands
        return y_true, _ranks(bands)
    # The bands are the classes of an ordinal target.
    truth = check_values("y_true", y_true)
    if rule.target_type == "regression":
        return _ranks(pd.Categorical(truth, dtype=bands.dtype)), _ranks(bands)
    if rule.target_type == "auto" and len(bands.categories) > 2 and not is_numeric(truth):
        raise ValueError(
            "y_pred is ordered, but its categories are also the classes of y_true, so it is "
            f"unclear whether their order counts. {_CHOICE}"
        )
    return y_true, bands


def _labels_of_columns(columns: list[Any], y_true: Any, rule: Rule) -> Any:
    """Return the class of each column of scores, or None to take them in sorted order."""
    if rule.labels is not None:
        labels = check_values("labels", rule.labels).tolist()
        named = _named_classes(columns, labels)
        if named not in (None, labels) and columns != list(range(len(columns))):
            raise ValueError(
                f"labels gives the columns of y_pred as {quoted(labels)}, but they are named "
                f"{quoted(columns)}. Put labels in the order of the columns, or leave it out."
            )
        return labels
    true = _distinct(y_true)
    if _are_class_names(columns, true, rule.pos_label):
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


def _are_class_names(columns: list[Any], true: list[Any], pos_label: Any) -> bool:
    """Tell whether the columns' names are the classes themselves, as far as any are known."""
    names = set(columns)
    if len(names) < len(columns):
        return False
    if true:
        return set(true) <= names
    if pos_label is not None and pos_label not in names:
        return False
    return all(isinstance(name, str | int) for name in columns)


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
    """Tell whether a name holds a label, and not merely as a part of a longer word or number."""
    if isinstance(label, str):
        spelling = re.escape(label)
        neighbour = r"[^\W_]"  # a letter or a digit
    else:
        short = f"{label:g}" if isinstance(label, float | int) else str(label)
        spelling = rf"({re.escape(str(label))}|{re.escape(short)}(\.0)?)"
        neighbour = r"\d"
    pattern = rf"(?<!{neighbour}){spelling}(?!{neighbour})"
    return re.search(pattern, name, re.IGNORECASE) is not None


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
