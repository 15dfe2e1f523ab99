"""What describes the rows beside `X` and `y`: their groups, controls and weights."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fairipm._data.attributes import EncodedGroups, encode_groups
from fairipm._data.checks import check_alignment, check_length, check_values, check_weights
from fairipm._data.frames import count_rows, take_rows
from fairipm._data.groups import as_table
from fairipm._grouping import Grouping, check_grouping
from fairipm._types import Columns


@dataclass(frozen=True, kw_only=True)
class Metadata:
    """The arguments of these names, as the caller gave them."""

    sensitive_features: Columns | None = None
    control_features: Columns | None = None
    sample_weight: ArrayLike | None = None

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def without(self, names: Iterable[str]) -> "Metadata":
        return replace(self, **dict.fromkeys(names))

    def require_groups(self) -> None:
        if self.sensitive_features is None:
            raise ValueError("sensitive_features is None. Pass each row's group.")

    def encoded(self, grouping: Grouping | None, n_rows: int) -> EncodedGroups:
        self.require_groups()
        grouping = check_grouping(grouping)
        return encode_groups(self.sensitive_features, self.control_features, grouping, n_rows)

    def as_tables(self, n_rows: int) -> "Metadata":
        """Return the same values in containers whose rows can be taken by position."""
        given = self.given()
        for name in given.keys() - {"sample_weight"}:
            table = as_table(given[name], name, n_rows)
            if table.shape[1] > 1:
                given[name] = table
            else:  # a column that had no name is called 0, which fairlearn's scorers refuse
                given[name] = table.iloc[:, 0].rename(table.columns[0] or None)
        if "sample_weight" in given:
            check_weights(self.sample_weight, n_rows)
            given["sample_weight"] = check_values("sample_weight", self.sample_weight)
        return Metadata(**given)

    def take(self, rows: np.ndarray) -> "Metadata":
        """Call `as_tables` first."""
        return Metadata(**{name: take_rows(each, rows) for name, each in self.given().items()})

    def counted_rows(self) -> np.ndarray | None:
        """Return the positions of the rows of positive weight, or None if that is all of them."""
        weights = check_weights(self.sample_weight, None)
        return None if weights is None or weights.all() else np.flatnonzero(weights)


def drop_weightless(metadata: Metadata, **arrays: Any) -> tuple[Metadata, list[Any]]:
    """Check that the arguments line up, and leave out the rows of weight zero.

    This comes before any other check, since such a row often holds 0 / 0, or no group.
    """
    check_alignment(**arrays, **metadata.given())
    rows = metadata.counted_rows()
    if rows is None:
        return metadata, list(arrays.values())
    n_rows = count_rows(metadata.sample_weight)
    for name, values in arrays.items():
        if values is not None:
            check_length(name, count_rows(values), n_rows)
    taken = [take_rows(values, rows) for values in arrays.values()]
    return metadata.as_tables(n_rows).take(rows), taken


_fitting: ContextVar[tuple[Any, Metadata] | None] = ContextVar("fitting", default=None)


@contextmanager
def fit_in_progress(X: Any, metadata: Metadata) -> Iterator[None]:
    """Let a scorer that a callback calls on this very `X` find the rows' groups."""
    token = _fitting.set((X, metadata))
    try:
        yield
    finally:
        _fitting.reset(token)


def metadata_of_fit(X: Any) -> Metadata | None:
    fitting = _fitting.get()
    return fitting[1] if fitting is not None and fitting[0] is X else None
