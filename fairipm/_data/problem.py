"""The one route from a call's arguments to validated rows, shared by training and metrics."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fairipm._data.checks import check_weights
from fairipm._data.people import People, encode_people
from fairipm._data.terms import Terms
from fairipm._grouping import check_grouping


class Metadata(NamedTuple):
    """What describes the rows beside `X` and `y`, as the caller gave it."""

    sensitive_features: Any = None
    control_features: Any = None
    sample_weight: Any = None

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}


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


class Counted(NamedTuple):
    """The rows that count, which are those of positive weight."""

    keep: np.ndarray | None  # None if that is all of them
    people: People | None
    weights: np.ndarray | None

    def of(self, values: Any) -> Any:
        return values if self.keep is None or values is None else values[self.keep]


def read_metadata(metadata: Metadata, grouping: object, n_rows: int) -> Counted:
    sensitive_features, control_features, sample_weight = metadata
    weights, grouping, people = check_weights(sample_weight, n_rows), check_grouping(grouping), None
    if sensitive_features is not None:
        people = encode_people(sensitive_features, control_features, grouping, n_rows)
    elif control_features is not None:
        raise ValueError("control_features needs sensitive_features: the groups to compare.")
    return count_rows(people, weights)


def count_rows(people: People | None, weights: np.ndarray | None) -> Counted:
    if weights is None or weights.all():
        return Counted(None, people, weights)
    keep = weights > 0
    return Counted(keep, people and people.take(keep), check_weights(weights[keep], keep.sum()))


@dataclass(frozen=True)
class Problem:
    """What a trainer learns from. Every row has a positive weight."""

    X: Any  # a numeric array or CSR matrix
    target: np.ndarray  # numbers in the user's units, or each label's position among the classes
    weights: np.ndarray | None
    terms: list[Terms]  # for each attribute; empty if there are no groups
