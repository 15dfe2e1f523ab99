"""What both estimators, and both ways to train them, share: validation and prediction."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn import get_config
from sklearn.base import is_classifier
from sklearn.utils import assert_all_finite, column_or_1d
from sklearn.utils.validation import check_is_fitted, validate_data

from fairipm._data.checks import (
    as_array,
    check_count,
    check_length,
    check_number,
    check_option,
    check_values,
    listed,
)
from fairipm._data.features import describe_columns, row_slices
from fairipm._data.groups import label_array
from fairipm._data.strata import CRITERIA, Strata
from fairipm._network import defaults
from fairipm._network.engine.loop import SOLVERS
from fairipm._network.engine.objective import Spec
from fairipm._network.layers import Scaling
from fairipm._objective.kernels import KERNELS
from fairipm._state import VersionedEstimator
from fairipm._warnings import warn

# partial_fit cannot continue a model after a change to one of these.
_STRUCTURAL = ("criterion", "standardize", "solver", "n_strata", "pos_label")
# Scores that vary less than this, relative to the target, are as good as constant.
_COLLAPSED = 0.05


def spaced_rows(X: Any, target: np.ndarray) -> tuple[Any, np.ndarray]:
    """Take enough rows to judge the spread of the scores by."""
    rows = np.linspace(0, len(target) - 1, min(len(target), 2000)).astype(int)
    return X[rows], target[rows]


def _non_numeric_columns(X: pd.DataFrame) -> list[str]:
    return [
        repr(name)
        for name, column in X.items()
        if not pd.api.types.is_numeric_dtype(column.infer_objects())
    ]


class BaseFairEstimator(VersionedEstimator):
    fairness_weight: float
    criterion: str
    kernel: str
    bandwidth: float
    hidden_layer_sizes: Any
    standardize: bool
    alpha: Any
    solver: str
    learning_rate: Any
    batch_size: Any
    max_iter: Any
    unbiased: bool
    random_state: Any
    verbose: bool

    coefs_: list[np.ndarray]
    intercepts_: list[np.ndarray]
    group_labels_: np.ndarray | None
    n_features_in_: int
    n_iter_: int
    _seen: dict[str, int]  # the steps and rows trained on

    def _learn_target(self, y: np.ndarray) -> None:
        """Record what a fresh model must know of `y` before it can encode it."""

    def _encode_target(self, y: np.ndarray) -> np.ndarray:
        """Return `y` as numbers: itself, or each label's position in `classes_`."""
        raise NotImplementedError

    def _make_strata(self, target: np.ndarray, weights: np.ndarray | None) -> Strata:
        raise NotImplementedError

    def _best_constant(
        self, target: np.ndarray, weights: np.ndarray | None
    ) -> tuple[np.ndarray, float]:
        """Return the raw output of the best constant model, and its loss."""
        raise NotImplementedError

    def _relative_spread(self, X: Any, target: np.ndarray) -> float:
        """Return the spread of the scores as a share of the target's."""
        raise NotImplementedError

    @property
    def _n_outputs(self) -> int:
        return 1

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coefs_")

    def _check_params(self) -> None:
        check_number("fairness_weight", self.fairness_weight)
        check_option("criterion", self.criterion, CRITERIA)
        check_option("kernel", self.kernel, KERNELS)
        check_number("bandwidth", self.bandwidth, strict=True)
        for size in self._hidden_sizes():
            check_count("Each entry of hidden_layer_sizes", size)
        check_option("standardize", self.standardize, (True, False))
        check_number("alpha", self.alpha, also="auto")
        check_option("solver", self.solver, SOLVERS)
        check_number("learning_rate", self.learning_rate, strict=True, also="auto")
        check_count("batch_size", self.batch_size, also="auto")
        check_count("max_iter", self.max_iter, also="auto")
        check_option("unbiased", self.unbiased, (True, False))

    def _hidden_sizes(self) -> list[int]:
        sizes = self.hidden_layer_sizes
        return list(sizes) if np.iterable(sizes) else [sizes]

    def _structure(self) -> dict[str, Any]:
        params = {name: getattr(self, name) for name in _STRUCTURAL if hasattr(self, name)}
        return {**params, "hidden_layer_sizes": self._hidden_sizes()}

    def _spec(self) -> Spec:
        by_loss = self.criterion == "risk_parity"
        return Spec(is_classifier(self), by_loss, self.kernel, bool(self.unbiased), self.solver)

    def _check_X(self, X: Any, *, reset: bool) -> Any:
        try:
            X = validate_data(
                self,
                X,
                reset=reset,
                accept_sparse="csr",
                dtype=(np.float64, np.float32),
                ensure_all_finite=False,
            )
        except (TypeError, ValueError) as error:
            if isinstance(X, pd.DataFrame) and (names := _non_numeric_columns(X)):
                raise ValueError(
                    f"X has the non-numeric column(s) {listed(names)}. Drop them, or encode them "
                    f"ahead of {type(self).__name__} in a pipeline, e.g. with a OneHotEncoder."
                ) from error
            raise
        try:
            assert_all_finite(X, input_name="X")
        except ValueError as error:
            raise ValueError(
                f"{error} Replace NaN and infinity in X, e.g. with a SimpleImputer ahead of "
                f"{type(self).__name__} in a pipeline, or drop those rows."
            ) from None
        if sparse.issparse(X) and not X.has_canonical_format:
            X = X.copy()
            X.sum_duplicates()
        return X

    def _check_y(self, y: Any, n_rows: int) -> np.ndarray:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        y = check_values("y", column_or_1d(as_array(y), warn=True))
        check_length("y", len(y), n_rows)
        return y

    def _set_up(
        self, X: Any, target: np.ndarray, weights: np.ndarray | None, labels: list[Any] | None
    ) -> np.ndarray:
        """Fix the groups, strata and scaling. Flag each column that is not constant."""
        n_features = X.shape[1]
        scaling = Scaling(np.zeros(n_features), np.ones(n_features))
        varies = np.ones(n_features, dtype=bool)
        variance = defaults.assumed_variance(n_features)
        if self.standardize:
            center, std, scale, varies = describe_columns("X", X, weights)
            variance = max(float(((std / scale)[varies] ** 2).sum()), 1)
            scaling = Scaling(center, scale)
            if not is_classifier(self):
                y = describe_columns("y", target[:, None], weights)
                scaling = Scaling(center, scale, y.mean.item(), y.std.item())
        self.group_labels_ = None if labels is None else label_array(labels)
        # Plain containers, so that a saved model names no class but the estimator's own.
        self._scaling = scaling._asdict()
        self._strata = self._make_strata(target, weights)._asdict()
        self._variance = variance
        self._trained_as = self._structure()
        return varies

    def _peak_rate(self) -> float:
        if not isinstance(self.learning_rate, str):
            return self.learning_rate
        linear = not self._hidden_sizes()
        return defaults.learning_rate(self.solver, self._variance, is_classifier(self), linear)

    def _l2_weight(self, n_rows: np.ndarray | float) -> np.ndarray | float:
        if not isinstance(self.alpha, str):
            return self.alpha
        return defaults.alpha(n_rows, self._variance, is_classifier(self))

    def _scale_target(self, target: np.ndarray) -> np.ndarray:
        scaling = Scaling(**self._scaling)
        return ((target - scaling.y_center) / scaling.y_scale).astype(np.float32)

    def _warn_of_no_groups(self, method: str) -> None:
        how = f"Call {method}(X, y, sensitive_features=...)"
        if get_config()["enable_metadata_routing"]:
            how += ", with that same name on a pipeline or a search"
        else:
            how += (
                f"; on a pipeline, spell it {type(self).__name__.lower()}__sensitive_features=..., "
                "with the step's name before the underscores"
            )
        warn(
            f"{type(self).__name__} got no sensitive_features, so it trains with no fairness "
            f"penalty. {how}. Set fairness_weight=0 if no penalty is wanted."
        )

    def _warn_if_collapsed(self, X: Any, target: np.ndarray) -> None:
        # Every model starts out constant, so a short run proves nothing.
        if self.group_labels_ is None or self.fairness_weight == 0 or self._seen["steps"] < 100:
            return
        spread = self._relative_spread(X, target)
        if spread < _COLLAPSED:
            warn(
                f"With fairness_weight={self.fairness_weight:g} the scores have collapsed: their "
                f"spread is {spread:.1%} of the target's, so the model is nearly constant, and "
                "fair only because it is useless; a threshold may still separate the groups. Lower "
                "fairness_weight. If the spread stays this small at 0, the features do not predict "
                "the target."
            )

    def _raw_output(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self._forward(self._check_X(X, reset=False))

    def _forward(self, X: Any) -> np.ndarray:
        """Run the network in NumPy float64, a few rows at a time."""
        result = np.empty((X.shape[0], len(self.intercepts_[-1])))
        widest = max(1 if sparse.issparse(X) else X.shape[1], *map(len, self.intercepts_))
        for rows in row_slices(X.shape[0], min(widest, 256)):
            out = X[rows] @ self.coefs_[0] + self.intercepts_[0]
            for coef, intercept in zip(self.coefs_[1:], self.intercepts_[1:], strict=True):
                out = np.maximum(out, 0) @ coef + intercept
            result[rows] = out
        return result

    def _linear_layer(self) -> tuple[np.ndarray, np.ndarray]:
        check_is_fitted(self)
        if len(self.coefs_) > 1:
            raise AttributeError(
                "coef_ and intercept_ exist only for a linear model, hidden_layer_sizes=(). "
                "Use coefs_ and intercepts_."
            )
        return self.coefs_[0].T, self.intercepts_[0]
