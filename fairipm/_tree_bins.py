"""Supervised step features for numeric columns."""

from typing import Any, Self

import numpy as np
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from sklearn.utils.validation import check_is_fitted, validate_data

from fairipm._data.checks import check_alignment, check_count, check_weights, few_whole_numbers
from fairipm._data.features import describe_columns
from fairipm._state import VersionedEstimator, unchanged_on_failure


class TreeBinEncoder(TransformerMixin, VersionedEstimator):
    """Give each numeric column step indicators at the splits of a tree fitted on it alone.

    A column becomes its standardised value followed by one 0/1 column `x > threshold` a split.
    This lets a small network pick up sharp effects that boosted trees find easily. It uses `y`,
    so keep it inside the cross-validated pipeline. It pays from several thousand rows up; on
    less, the splits mostly fit noise.

    Parameters
    ----------
    max_bins : int
        The most leaves a tree may have, so at most `max_bins - 1` indicators a column.

    Attributes
    ----------
    thresholds_ : list of arrays
        Each column's sorted splits.
    mean_, scale_ : arrays of shape (n_features,)
        What standardises each column.

    Examples
    --------
    >>> encoder = TreeBinEncoder().fit([[1], [2], [3], [4]], ["no", "no", "yes", "yes"])
    >>> encoder.get_feature_names_out(["age"]).tolist()
    ['age', 'age>2.5']
    """

    def __init__(self, max_bins: int = 32) -> None:
        self.max_bins = max_bins

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Find the splits. Text, or up to 20 whole numbers, in `y` are taken as class labels."""
        check_count("max_bins", self.max_bins, low=2)
        check_alignment(X=X, y=y, sample_weight=sample_weight)
        with unchanged_on_failure(self):
            X, y = validate_data(self, X, y, dtype=(np.float64, np.float32))
            weights = check_weights(sample_weight, len(y))
            if weights is not None:
                X, y, weights = X[weights > 0], y[weights > 0], weights[weights > 0]
            self.mean_, self.scale_, _, _ = describe_columns("X", X, weights)
            if y.dtype.kind not in "iuf" or few_whole_numbers(y):
                kind, target = DecisionTreeClassifier, np.unique(y, return_inverse=True)[1]
            else:  # standardised, because a tree's sums of squares lose a spread under an offset
                kind, target = DecisionTreeRegressor, (y - y.mean()) / (y.std() or 1)
            tree = kind(max_leaf_nodes=self.max_bins, random_state=0)
            self.thresholds_ = [_splits(tree, column, target, weights) for column in X.T]
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Return, for each column in turn, its standardised value and its indicators."""
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, dtype=(np.float64, np.float32))
        parts = []
        for index, thresholds in enumerate(self.thresholds_):
            column = X[:, [index]].astype(float)
            parts += [(column - self.mean_[index]) / self.scale_[index], column > thresholds]
        return np.hstack(parts, dtype=X.dtype)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the output names, such as `age` and `age>27.5`."""
        names = OneToOneFeatureMixin.get_feature_names_out(self, input_features)
        out = []
        for name, thresholds in zip(names, self.thresholds_, strict=True):
            texts = [f"{threshold:.12g}" for threshold in thresholds]
            if len(set(texts)) < len(texts):
                texts = list(map(repr, thresholds.tolist()))
            out += [name, *(f"{name}>{text}" for text in texts)]
        return np.array(out, dtype=object)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _splits(
    tree: Any, column: np.ndarray, target: np.ndarray, weights: np.ndarray | None
) -> np.ndarray:
    # Trees work in float32, which would merge close values such as timestamps. Ranks survive it.
    values, ranks = np.unique(column.astype(float), return_inverse=True)
    nodes = tree.fit(ranks[:, None], target, sample_weight=weights).tree_
    below = np.unique(nodes.threshold[nodes.feature == 0].astype(int))
    return (values[below] + values[below + 1]) / 2
