"""How all four estimators read `X`: its names, its offset, its categories and their directions."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import validate_data

from fairipm._core.state import VersionedEstimator, derived, fitted_parameters
from fairipm._data.features import Features, split_offset
from fairipm._data.groups import column_position
from fairipm._data.special import read_special
from fairipm._data.table import (
    Declared,
    Schema,
    as_features,
    encode,
    learn_schema,
    read_monotonic,
    unreadable_columns,
    without_values,
)
from fairipm._estimators.offset import is_model
from fairipm._input.checks import check_no_times
from fairipm._input.containers import to_pandas

Monotonic: TypeAlias = Mapping[str, int] | Mapping[int, int] | ArrayLike | None
# The parameters, apart from the offset, that can name a column.
_NAMING_COLUMNS = "monotonic_cst", "interaction_cst", "special_values"


@dataclass(eq=False, repr=False, kw_only=True)
class TableEstimator(VersionedEstimator):
    """An estimator whose `X` may be a raw table.

    Parameters
    ----------
    monotonic_cst : dict, array of shape (n_features,) or None, default=None
        1 if the prediction, or the probability of the positive one of two classes, may only rise
        with a column, -1 if it may only fall, and 0 if it is free; a dict names the columns. It
        holds exactly, and leaves a missing value free. A constrained categorical must be ordered,
        and is used by rank. It cannot be had with hidden layers.
    special_values : list, dict or None, default=None
        Codes that are no amounts, such as -9 for "never": a list for every column, or
        `{column: codes}`. For a linear model or a network each is a level of its own, outside any
        slope, band or monotone constraint. The trees read them as missing, and so does any model
        that never met the code in `fit`.

    Attributes
    ----------
    n_features_in_ : int
        The number of columns of `X`.
    feature_names_in_ : array of shape (n_features,)
        Their names, if all are strings.
    offset_ : estimator
        If `offset` is an estimator, the fitted one that predictions use.
    """

    offset: str | int | BaseEstimator | None = None
    monotonic_cst: Monotonic = None
    special_values: Sequence[Any] | Mapping[Any, Any] | None = None

    # Whether special values and ordered bands get levels of their own, as in `Declared`.
    _has_levels: ClassVar[bool]

    if TYPE_CHECKING:
        n_features_in_: int
        _offset_column: int | None
        _left_to_offset: list[int]  # the columns that only the model which is the offset reads
        _schema: dict[str, Any]

    def _read_X(self, X: Any) -> Features:
        """Return a numeric array or CSR matrix, with categories as codes, and any offset."""
        X = to_pandas(X)
        key = fitted_parameters(self)["offset"]
        if is_model(key):
            X = without_values(X, self._left_to_offset)
        check_no_times(X)
        if self._offset_column is not None and np.shape(X)[1:] == (self.n_features_in_ - 1,):
            raise ValueError(
                f"X has one column too few. The model was fitted with offset={key!r}, so it "
                "needs that column to predict too, in the same place."
            )
        table = validate_data(self, as_features(X), reset=False, skip_check_array=True)
        table, offset = split_offset(table, self._offset_column, key)
        schema = Schema.from_state(self._schema)
        known = derived(self, "_schema", schema.known_labels)
        return Features(encode(table, schema, known, self._feature_names()), offset)

    def _learn_X(self, X: Any) -> Features:
        """Record the columns, and return what `_read_X` would."""
        X = to_pandas(X)
        key: Any = self.offset
        if is_model(key):  # that model may need columns, such as dates, that we would refuse
            self._left_to_offset = unreadable_columns(X)
            X = without_values(X, self._left_to_offset)
            key = None
        check_no_times(X)
        _check_offset_key(key)
        parameters = [key, *(getattr(self, name, None) for name in _NAMING_COLUMNS)]
        if any(each is not None for each in parameters):
            _check_labels_are_unambiguous(X)
        table = validate_data(self, as_features(X), skip_check_array=True)
        names = self._column_names()
        self._offset_column = None
        if key is not None:
            self._offset_column = column_position(names, key, "offset", "X")
        table, offset = split_offset(table, self._offset_column, key)
        special = read_special(self.special_values, names)
        special = [codes for k, codes in enumerate(special) if k != self._offset_column]
        declared = Declared(self._feature_names(), self._directions(), special, self._has_levels)
        X, schema = learn_schema(table, declared)
        self._schema = schema.state()
        return Features(X, offset)

    def _column_names(self) -> list[Hashable]:
        """Return the names, or else the positions, of all the columns of `X`."""
        return list(getattr(self, "feature_names_in_", range(self.n_features_in_)))

    def _feature_names(self) -> list[Hashable]:
        """Return the names, or else the positions, of all the columns but the offset's."""
        return [name for k, name in enumerate(self._column_names()) if k != self._offset_column]

    def _directions(self) -> np.ndarray:
        """Return `monotonic_cst` for each column but the offset's."""
        signs = read_monotonic(self.monotonic_cst, self._column_names())
        return signs if self._offset_column is None else np.delete(signs, self._offset_column)

    def _with_offset_column(self, by_feature: np.ndarray, value: Any) -> np.ndarray:
        """Make room for the offset, so that the last axis runs over all the columns of `X`."""
        if self._offset_column is None:
            return by_feature
        return np.insert(by_feature, self._offset_column, value, axis=-1)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = True
        return tags


def _check_offset_key(key: object) -> None:
    """Refuse an offset that is not None, and can be neither a column's name nor its position."""
    is_key = isinstance(key, str | Integral | None) and not isinstance(key, bool)
    if not is_key:
        raise ValueError(
            "offset must be a scikit-learn estimator, or the name or the position of a column "
            f"of X; got a {type(key).__name__}. If it holds values, add them to X as a column."
        )


def _check_labels_are_unambiguous(X: Any) -> None:
    """Refuse a data frame in which one number could mean two different columns."""
    has_numbers = isinstance(X, pd.DataFrame) and pd.api.types.is_integer_dtype(X.columns)
    if has_numbers and list(X.columns) != list(range(X.shape[1])):
        raise ValueError(
            "The columns of X are labelled by numbers that are not their positions, so a "
            "parameter that names one is ambiguous. Use X.rename(columns=str), and names."
        )


def names_of(model: TableEstimator) -> list[Hashable]:
    """Return the columns' names or positions, without the offset's."""
    return model._feature_names()
