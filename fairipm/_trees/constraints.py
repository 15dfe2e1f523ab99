"""Read `monotonic_cst` and `interaction_cst` as scikit-learn's histogram boosting does."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import combinations
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fairipm._data.checks import quoted
from fairipm._data.frames import as_mapping
from fairipm._data.groups import column_position


class Constraints(NamedTuple):
    monotonic: np.ndarray  # -1, 0 or 1 for each column, as it acts on the raw output
    interactions: list[list[int]]  # the sets of columns that may share a branch; empty for any

    def without(self, column: int | None) -> "Constraints":
        """Return the constraints on the other columns, once the offset's is taken out."""
        if column is None:
            return self
        if self.monotonic[column] < 0:
            raise ValueError(
                "monotonic_cst asks the raw output to fall with the offset, whose coefficient is "
                "1. Leave that column free, or negate it."
            )
        sets = ([k - (k > column) for k in each if k != column] for each in self.interactions)
        return Constraints(np.delete(self.monotonic, column), [each for each in sets if each])

    def as_params(self, sources: list[int]) -> dict[str, Any]:
        """Return LightGBM's parameters for columns that come from these of the user's."""
        params: dict[str, Any] = {}
        if self.monotonic.any():
            params["monotone_constraints"] = self.monotonic[sources].tolist()
        if self.interactions:
            params["interaction_constraints"] = [
                np.flatnonzero(np.isin(sources, each)).tolist() for each in self.interactions
            ]
        return params


def read_monotonic(constraint: Any, names: Sequence[Hashable]) -> np.ndarray:
    signs: list[Any] = [0] * len(names)
    is_unlabelled = isinstance(constraint, pd.Series) and isinstance(
        constraint.index, pd.RangeIndex
    )
    constraint = list(constraint) if is_unlabelled else as_mapping(constraint)
    if isinstance(constraint, Mapping):
        for key, sign in constraint.items():
            signs[column_position(names, key, "monotonic_cst", "X")] = sign
    elif constraint is not None:
        if not _is_collection(constraint) or len(constraint) != len(names):
            raise ValueError(
                f"monotonic_cst must hold one value for each of the {len(names)} columns of X, or "
                f"be a dict such as {{'debt': 1}}; got {constraint!r}."
            )
        signs = list(constraint)
    if wrong := [sign for sign in signs if not isinstance(sign, Real) or sign not in (-1, 0, 1)]:
        raise ValueError(
            "monotonic_cst must hold only 1 (increasing), -1 (decreasing) and 0 (free); "
            f"got {quoted(wrong)}."
        )
    return np.array(signs, dtype=int)


def read_interactions(constraint: Any, names: Sequence[Hashable]) -> list[list[int]]:
    columns = range(len(names))
    if constraint is None:
        return []
    if isinstance(constraint, str) and constraint in ("no_interactions", "pairwise"):
        return [list(each) for each in combinations(columns, 2 if constraint == "pairwise" else 1)]
    if not _is_collection(constraint) or not all(map(_is_collection, constraint)):
        raise ValueError(
            "interaction_cst must be 'pairwise', 'no_interactions', or a list of lists of columns, "
            f"such as [['age', 'debt'], ['income']]; got {constraint!r}."
        )
    sets = [
        {column_position(names, k, "interaction_cst", "X") for k in keys} for keys in constraint
    ]
    # LightGBM would never use a column that is in no set.
    sets.append(set(columns).difference(*sets))
    return [sorted(each) for each in sets if each]


def named_in(monotonic: Any, interactions: Any) -> list[Any]:
    """Return the columns that the two constraints mention, which need not be valid."""
    monotonic = as_mapping(monotonic)
    keys = list(monotonic) if isinstance(monotonic, Mapping) else []
    if _is_collection(interactions):
        keys += [key for each in interactions if _is_collection(each) for key in each]
    return keys


def _is_collection(value: Any) -> bool:
    return np.iterable(value) and hasattr(value, "__len__") and not isinstance(value, str)
