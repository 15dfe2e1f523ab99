"""The parameter `special_values`: codes that stand in a column, and are no amounts."""

from collections.abc import Hashable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from fairipm._data.features import dense
from fairipm._data.groups import column_position
from fairipm._input.containers import as_mapping
from fairipm._input.labels import plain, positions_among

Special = list[list[Any]]  # as [column, codes]. A category is given by its position.


def read_special(given: Any, names: Sequence[Hashable]) -> list[list[Any]]:
    """Return each column's codes."""
    given = as_mapping(given)
    if not isinstance(given, Mapping):
        shared = [] if given is None else _as_codes(given)
        return [shared] * len(names)
    codes: list[list[Any]] = [[] for _ in names]
    for key, own in given.items():
        codes[column_position(names, key, "special_values", "X")] += _as_codes(own)
    return codes


def _as_codes(given: Any) -> list[Any]:
    is_list = np.iterable(given) and not isinstance(given, str)
    codes = list(given) if is_list else [given]
    if not all(isinstance(each, Real | str) for each in codes):
        raise ValueError(
            "special_values must be a list of codes, such as [-9, 999], or a dict of them, such as "
            f"{{'months': [-9]}}; got {given!r}."
        )
    return list(map(plain, codes))


def split_special(
    X: Any, declared: list[list[Any]], categories: list[list[Any] | None]
) -> tuple[Special, Special]:
    """Return the codes that occur in these rows, and those that do not."""
    seen: Special = []
    unseen: Special = []
    by_column = X.tocsc() if sparse.issparse(X) and any(declared) else X
    for column, (codes, labels) in enumerate(zip(declared, categories, strict=True)):
        numbers = _as_encoded(codes, labels)
        if not numbers:
            continue
        values = dense(by_column[:, [column]])
        found = {code for code in numbers if is_special_value(values, [code]).any()}
        absent = numbers - found
        if found:
            seen.append([column, sorted(found)])
        if absent:
            unseen.append([column, sorted(absent)])
    return seen, unseen


def _as_encoded(codes: list[Any], labels: list[Any] | None) -> set[float]:
    """Return the numbers that stand for the codes in a column, which has these labels, if any."""
    if labels is None:
        # A code may be text, as from a file of settings. Other text is for other columns.
        numbers = pd.to_numeric(pd.Series(codes, dtype=object), errors="coerce") if codes else []
        return {float(number) for number in numbers if not np.isnan(number)}
    return {float(position) for position in positions_among(codes, labels) if position >= 0}


def is_special_value(values: Any, codes: Sequence[float]) -> np.ndarray:
    """Flag the values that are one of the codes, even if float32 has rounded it."""
    return np.isin(values, with_rounded(codes))


def with_rounded(codes: Sequence[float]) -> np.ndarray:
    """Return the codes together with what float32 rounds them to."""
    return np.union1d(codes, np.array(codes, dtype=np.float32))


def blanked(X: Any, special: Special) -> Any:
    """Return `X` with NaN in place of these codes."""
    if not special:
        return X
    has_zero = any(0 in codes for _, codes in special)
    if sparse.issparse(X) and not has_zero:
        X = X.tocsc(copy=True)
        for column, codes in special:
            values = X.data[X.indptr[column] : X.indptr[column + 1]]
            values[is_special_value(values, codes)] = np.nan
        return X.tocsr()
    X = np.array(dense(X))
    for column, codes in special:
        X[is_special_value(X[:, column], codes), column] = np.nan
    return X
