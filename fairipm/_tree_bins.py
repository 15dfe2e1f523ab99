"""Supervised step features for numeric columns."""

from __future__ import annotations

from numbers import Number
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from fairipm._core.state import VersionedEstimator, unchanged_on_failure
from fairipm._data.far import bulk_of
from fairipm._data.features import describe_columns
from fairipm._data.problem import Metadata, drop_weightless
from fairipm._input.checks import MOST_CLASSES, check_no_times, check_values, few_whole_numbers
from fairipm._input.containers import take_rows, to_pandas
from fairipm._input.messages import quoted
from fairipm._input.parameters import check_count
from fairipm._input.weights import check_weights

# How scikit-learn validates `X`.
_X_RULES = {"dtype": (np.float64, np.float32), "ensure_all_finite": "allow-nan"}


class TreeBinEncoder(TransformerMixin, VersionedEstimator):
    """Give each numeric column step indicators at the splits of a tree fitted on it alone.

    A column becomes its standardised value followed by one 0/1 column `x > threshold` a split.
    This lets a small network pick up sharp effects that boosted trees find easily. It uses `y`,
    so keep it inside the cross-validated pipeline. It pays from several thousand rows up; on
    less, the splits mostly fit noise.

    A column that has missing values (NaN or null) in `fit` ends with one more indicator, such as
    `age is missing`. Where that is 1, the column's value and its other indicators are 0. A missing
    value in any other column is an error in `transform`, because the model that follows has
    learned nothing about it.

    Parameters
    ----------
    max_bins : int, default=32
        The most leaves a tree may have, so at most `max_bins - 1` indicators a column.

    Attributes
    ----------
    thresholds_ : list of arrays
        Each column's sorted splits.
    mean_, scale_ : arrays of shape (n_features,)
        What standardises each column. Like the splits, they come from the rows that have a value.
    has_missing_ : bool array of shape (n_features,)
        Whether each column had a missing value in `fit`, in a row of any weight.

    Examples
    --------
    >>> encoder = TreeBinEncoder().fit([[1], [2], [3], [4]], ["no", "no", "yes", "yes"])
    >>> encoder.get_feature_names_out(["age"]).tolist()
    ['age', 'age>2.5']
    >>> encoder = TreeBinEncoder().fit([[20], [40], [np.nan]], ["no", "yes", "yes"])
    >>> encoder.get_feature_names_out(["age"]).tolist()
    ['age', 'age>30', 'age is missing']
    >>> encoder.transform([[50], [np.nan]])
    array([[2., 1., 0.],
           [0., 0., 1.]])
    """

    def __init__(self, max_bins: int = 32) -> None:
        self.max_bins = max_bins

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Find the splits. Text, or up to 20 whole numbers, in `y` are taken as class labels."""
        check_count("max_bins", self.max_bins, low=2)
        metadata, (counted, y) = drop_weightless(Metadata(sample_weight=sample_weight), X=X, y=y)
        with unchanged_on_failure(self):
            # Rows of weight zero count here alone, or fit_transform would refuse its own input.
            all_rows = validate_data(self, _check_X(X), **_X_RULES)
            self.has_missing_ = np.isnan(all_rows).any(axis=0)
            # scikit-learn's checks expect its own message for a y of None.
            given = None if y is None else _check_y(y)
            data, target = validate_data(self, _check_X(counted), given, **_X_RULES)
            weights = check_weights(metadata.sample_weight, len(target))
            tree, target = _make_tree(target)
            fitted = [_fit_column(tree, x, target, weights, self.max_bins) for x in data.T]
            means, scales, thresholds = zip(*fitted, strict=True)
            self.mean_ = np.array(means)
            self.scale_ = np.array(scales)
            self.thresholds_ = list(thresholds)
        return self

    def transform(self, X: ArrayLike) -> np.ndarray:
        """Return, for each column in turn, its standardised value and its indicators."""
        check_is_fitted(self)
        data = validate_data(self, _check_X(X), reset=False, **_X_RULES)
        missing = np.isnan(data)
        unexpected = missing.any(axis=0) & ~self.has_missing_
        if unexpected.any():
            names = getattr(self, "feature_names_in_", np.arange(self.n_features_in_))
            raise ValueError(
                f"X has missing values (NaN) in the column(s) {quoted(names[unexpected].tolist())},"
                " which had none in fit. Fill them in, e.g. with a SimpleImputer ahead of "
                "TreeBinEncoder in a pipeline, or fit on rows that include missing values there."
            )
        parts = []
        for index, thresholds in enumerate(self.thresholds_):
            column = data[:, [index]].astype(float)
            is_missing = missing[:, [index]]
            value = (column - self.mean_[index]) / self.scale_[index]
            parts += [np.where(is_missing, 0, value), column > thresholds]
            if self.has_missing_[index]:
                parts.append(is_missing)
        return np.hstack(parts, dtype=data.dtype)

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> np.ndarray:
        """Return the output names, such as `age`, `age>27.5` and `age is missing`."""
        names = OneToOneFeatureMixin.get_feature_names_out(self, input_features)
        out = []
        for index, (name, thresholds) in enumerate(zip(names, self.thresholds_, strict=True)):
            texts = [f"{threshold:.12g}" for threshold in thresholds]
            if len(set(texts)) < len(texts):  # rounding gave two splits the same name
                texts = list(map(repr, thresholds.tolist()))
            out += [name, *(f"{name}>{text}" for text in texts)]
            if self.has_missing_[index]:
                out.append(f"{name} is missing")
        return np.array(out, dtype=object)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.target_tags.required = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _check_X(X: ArrayLike) -> Any:
    X = to_pandas(X)
    check_no_times(X)
    return X


def _check_y(y: ArrayLike) -> np.ndarray:
    """Return `y` with numbers in a numeric type, so that they are not taken for class labels."""
    values = check_values("y", y)
    if values.dtype.kind not in "OSU":
        return values
    distinct = pd.unique(values.ravel().astype(object))
    if all(isinstance(value, Number) for value in distinct):  # such as Decimals among floats
        return values.astype(float)
    numbers = distinct[pd.notna(pd.to_numeric(distinct, errors="coerce"))]
    if len(numbers) > MOST_CLASSES:
        raise ValueError(
            f"y holds {len(numbers)} distinct numbers as text, such as {numbers[0]!r}, and each "
            "would be a class of its own. Convert y to numbers, e.g. with pandas.to_numeric. If "
            "they are class labels, give them names that are not numbers."
        )
    return values


def _fit_column(
    tree: Any, column: np.ndarray, target: np.ndarray, weights: np.ndarray | None, max_bins: int
) -> tuple[float, float, np.ndarray]:
    """Return the mean, scale and splits of the rows that have a value."""
    known = ~np.isnan(column)
    if not known.any():
        return 0.0, 1.0, np.empty(0)
    summary = describe_columns("X", column[known, None], take_rows(weights, known))
    values, below = _find_splits(tree, column, target, weights, max_bins)
    return summary.mean[0], summary.std[0], (values[below] + values[below + 1]) / 2


def _make_tree(target: np.ndarray) -> tuple[Any, np.ndarray]:
    """Return a tree that suits the target, and the target as that tree should get it."""
    has_classes = target.dtype.kind not in "iuf" or bool(few_whole_numbers(target))
    if has_classes:
        _, codes = np.unique(target, return_inverse=True)
        return DecisionTreeClassifier(random_state=0), codes
    # A tree's sums of squares lose a small spread around a large mean.
    standardised = (target - target.mean()) / (target.std() or 1)
    return DecisionTreeRegressor(random_state=0), standardised


def _find_splits(
    tree: Any, column: np.ndarray, target: np.ndarray, weights: np.ndarray | None, max_bins: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return a column's distinct values, and the position of the last in each band but the top."""
    known = np.flatnonzero(~np.isnan(column))
    # Trees work in float32, which would merge close values such as timestamps. Ranks survive it.
    values, ranks = np.unique(column[known].astype(float), return_inverse=True)
    first, last = 0, len(values) - 1  # the ranks between which the tree may split
    bulk = bulk_of(values)
    if bulk is not None:
        first, last = np.searchsorted(values, [bulk.low, bulk.high])
    # The far values at each end get one step.
    splits = [rank for rank in (first - 1, last) if 0 <= rank < len(values) - 1]
    splits = splits[: max_bins - 1]
    n_leaves = max_bins - len(splits)
    if first < last and n_leaves > 1:
        in_bulk = (first <= ranks) & (ranks <= last)
        rows = known[in_bulk]
        tree.set_params(max_leaf_nodes=n_leaves)
        tree.fit(ranks[in_bulk, None], target[rows], None if weights is None else weights[rows])
        is_split = tree.tree_.feature == 0  # a leaf has no feature
        splits += tree.tree_.threshold[is_split].tolist()
    return values, np.unique(np.array(splits, dtype=int))
