"""What `FairClassifier` and `FairRegressor` share. JAX is imported only to train."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import is_regressor
from sklearn.utils import assert_all_finite
from sklearn.utils.validation import check_is_fitted, validate_data

from fairipm._base import FairEstimator, Part, as_attributes, attribute_name
from fairipm._data import chunks
from fairipm._data.attributes import Attribute
from fairipm._data.checks import check_alignment, quoted
from fairipm._data.labels import label_array
from fairipm._data.metadata import Metadata
from fairipm._data.offsets import Features
from fairipm._data.problem import Problem
from fairipm._data.strata import Strata
from fairipm._data.terms import cell_codes, cell_name
from fairipm._grouping import check_grouping
from fairipm._network.layers import raw_output
from fairipm._network.settings import NetworkSettings
from fairipm._progress import progress_bar
from fairipm._state import remember_parameters
from fairipm._trainer import Trainer

# partial_fit cannot continue a model after a change to one of these.
_STRUCTURAL = ("criterion", "standardize", "n_strata", "pos_label", "loss", "power", "offset")
_FEWEST_ROWS_TO_MEASURE = 10


class NetworkEstimator(FairEstimator):
    __metadata_request__partial_fit = {"sensitive_features": True, "control_features": True}

    hidden_layer_sizes: Any
    standardize: bool

    coefs_: list[np.ndarray]
    intercepts_: list[np.ndarray]
    _seen: dict[str, int]  # the steps and rows trained on

    def _settings(self) -> NetworkSettings:
        values = {name: getattr(self, name) for name in NetworkSettings._fields}
        sizes = self.hidden_layer_sizes
        values["hidden_layer_sizes"] = list(sizes) if np.iterable(sizes) else [sizes]
        return NetworkSettings(**values)

    def _check_params(self) -> None:
        super()._check_params()
        self._settings().check()

    def _structure(self) -> dict[str, Any]:
        params = {name: getattr(self, name) for name in _STRUCTURAL if hasattr(self, name)}
        settings = self._settings()
        return params | {
            "hidden_layer_sizes": settings.hidden_layer_sizes,
            "solver": settings.optimiser,
        }

    def _read_X(self, X: Any, *, reset: bool) -> Features:
        options = {"accept_sparse": "csr", "dtype": (np.float64, np.float32)}
        try:
            X = validate_data(self, X, reset=reset, ensure_all_finite=False, **options)
        except (TypeError, ValueError) as error:
            if isinstance(X, pd.DataFrame) and (names := _non_numeric_columns(X)):
                raise ValueError(
                    f"X has the non-numeric column(s) {quoted(names)}. Drop them, or encode them "
                    f"ahead of {type(self).__name__} in a pipeline, e.g. with a OneHotEncoder. "
                    "The boosting estimators take them as they are."
                ) from error
            raise
        X, offset = self._split_offset(X, reset=reset)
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
        return Features(X, offset)

    def _make_trainer(self, problem: Problem, part: Part | None) -> Trainer:
        from fairipm._network.fit import NetworkTrainer

        has_controls = any(len(t.level_mass) > 1 or t.adjustment is not None for t in problem.terms)
        self._trained_as |= {**self._structure(), "has_controls": has_controls}
        settings = self._settings()
        if part is not None and part.is_fold:  # the finish hardly moves a score or a gap
            settings = settings._replace(solver=settings.optimiser)
        return NetworkTrainer(problem, self._objective(), settings)

    def _forward(self, X: Any) -> np.ndarray:
        return raw_output(self.coefs_, self.intercepts_, X)

    def _has_left_the_start(self) -> bool:
        return self._seen["steps"] >= 100

    def _linear_layer(self) -> tuple[np.ndarray, np.ndarray]:
        check_is_fitted(self)
        if len(self.coefs_) > 1:
            raise AttributeError(
                "coef_ and intercept_ exist only for a linear model, hidden_layer_sizes=(). "
                "Use coefs_ and intercepts_."
            )
        return self._with_offset_column(self.coefs_[0].T, 1.0), self.intercepts_[0]

    def _learn_chunk(self, X: Any, y: Any, metadata: Metadata, group_labels: Any) -> None:
        """Do the work of `partial_fit`."""
        from fairipm._network.stream import Progress, Stream, StreamCells

        self._check_params()
        check_alignment(X=X, y=y, **metadata.given())
        fresh = not self.__sklearn_is_fitted__()
        grouping = check_grouping(self.grouping)
        if not fresh:
            self._check_unchanged(group_labels)
        self._trained_as = self._current_settings() | self._structure()
        remember_parameters(self)
        features = self._check_X(X, reset=fresh)
        target = self._encode_target(self._check_y(y, features.X.shape[0]))
        chunk = chunks.read_chunk(metadata, grouping, len(target))
        if fresh:
            self._check_offset(features.offset, target, None)
            self._start_stream(target, chunks.first_labels(chunk, group_labels))
        self._check_has_groups("partial_fit")

        labels, strata = self._labels(), Strata(**self._strata)
        if chunk is not None:
            chunk = chunks.recoded(chunk, labels, grouping)
        elif labels:
            raise ValueError(
                "This model has groups, so every call to partial_fit needs sensitive_features."
            )
        chunk = chunk or Attribute(None, [], np.full(len(target), -1))
        names = [cell_name(stratum, label) for stratum in strata.names for label in labels]
        cells = StreamCells((len(strata.names), len(labels)), names, chunk.reference)
        stream = Stream(self._objective(), self._settings(), cells)
        if fresh:
            progress = stream.start(features, target)
        else:
            progress = Progress(**{k: getattr(self, attribute_name(k)) for k in Progress._fields})
        codes = cell_codes(strata.of_rows(target, len(target)), chunk)
        with progress_bar(type(self).__name__, bool(self.verbose)) as tick:
            progress = stream.learn(progress, features, target, codes, self.fairness_weight, tick)
        self.__dict__.update(as_attributes(progress._asdict()))
        if len(target) >= _FEWEST_ROWS_TO_MEASURE:
            self._warn_if_collapsed(features, target)

    def _start_stream(self, target: np.ndarray, labels: list[Any] | None) -> None:
        needs = {
            "the scaling; or pass standardize=False and scale the data yourself": self.standardize,
            "the quantile bins of y": self.criterion == "equalized_odds" and is_regressor(self),
        }
        for what, needed in needs.items():
            if needed and len(target) < _FEWEST_ROWS_TO_MEASURE:
                raise ValueError(
                    f"The first call to partial_fit has {len(target)} sample(s). Pass at least "
                    f"{_FEWEST_ROWS_TO_MEASURE}, ideally hundreds, since it fixes {what}."
                )
        self.group_labels_ = None if labels is None else label_array(labels)
        self._learn_strata(target, None)

    def _check_unchanged(self, group_labels: Any) -> None:
        for name, value in self._structure().items():
            if value != self._trained_as[name]:
                raise ValueError(
                    f"{name} is {value!r}, but the model was trained with "
                    f"{self._trained_as[name]!r}. Restore it, or start again with a clone."
                )
        if self._trained_as.get("has_controls"):
            raise ValueError("partial_fit cannot continue a fit that had control_features.")
        if isinstance(self.group_labels_, dict):
            raise ValueError("partial_fit cannot continue a fit of several separate attributes.")
        labels = self._labels()
        if group_labels is not None and set(chunks.declared_labels(group_labels)) != set(labels):
            raise ValueError(
                f"group_labels differs from the groups that are already fixed, {labels}. "
                "Leave it out, or start again with a clone."
            )

    def _labels(self) -> list[Any]:
        return [] if self.group_labels_ is None else self.group_labels_.tolist()


def _non_numeric_columns(X: pd.DataFrame) -> list[Any]:
    is_numeric = pd.api.types.is_numeric_dtype
    return [name for name, column in X.items() if not is_numeric(column.infer_objects())]
