"""A linear model as a table that a person can read, with a line for each level."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fairipm._data.design import Design
from fairipm._data.edges import band_names
from fairipm._input.labels import ends_of_band, plain, tidy

SLOPE, MISSING = "(slope)", "(missing)"


class Line(NamedTuple):
    label: Any
    levels: list[int]  # several, if neighbouring bands have one value
    low: float = np.nan
    high: float = np.nan


def lines_of(design: Design, column: int, values: np.ndarray) -> Iterator[Line]:
    """Yield a column's lines: its usual levels, then its special values, and last "missing"."""
    labels = design.schema.categories[column]
    if column not in design.edges:
        yield Line(SLOPE, [column])
    elif labels is None:
        yield from _bands(design.edges[column], np.r_[design.levels[column]], values)
    else:
        for label, level in zip(labels, np.r_[design.levels[column]].tolist(), strict=False):
            yield Line(label, [level], *(ends_of_band(label) or ()))
    for code, level in design.special.get(column, {}).items():
        yield Line(f"x = {tidy(plain(code))}" if labels is None else labels[int(code)], [level])
    yield Line(MISSING, [design.width + column])


def _bands(edges: np.ndarray, levels: np.ndarray, values: np.ndarray) -> Iterator[Line]:
    steps = np.flatnonzero(np.diff(values[levels]))
    ends = np.r_[-np.inf, edges[steps], np.inf].tolist()
    bands = zip(band_names(edges[steps]), np.split(levels, steps + 1), ends, ends[1:], strict=False)
    return (Line(name, own.tolist(), low, high) for name, own, low, high in bands)


def centred_effects(design: Design, weights: np.ndarray) -> tuple[np.ndarray, float]:
    """Return each level's effect, and what that adds to the intercept.

    Bands and categories are centred, so that each one's effect is its contribution.
    """
    effects, means = design.effects(weights)
    means[design.slopes] = 0
    return effects - means[design.sources], float(means.sum())


def shares_of_levels(design: Design) -> np.ndarray:
    """Return each level's share of the training rows."""
    shares, width = design.totals.copy(), design.width
    shares[:width] = 1 - np.bincount(design.sources[width:], shares[width:], width)
    return shares


def effects_table(
    design: Design,
    weights: np.ndarray,
    intercept: float,
    errors: np.ndarray | None,
    names: list[Hashable],
) -> pd.DataFrame:
    (effects, shift), shares = centred_effects(design, weights), shares_of_levels(design)
    errors = np.full(len(effects), np.nan) if errors is None else errors
    rows: list[tuple[Any, ...]] = [("(intercept)", "", intercept + shift, 1.0, *[np.nan] * 3)]
    for column, name in enumerate(names):
        for label, levels, low, high in lines_of(design, column, effects):
            first, share = levels[0], shares[levels].sum()
            rows.append((name, label, effects[first], share, low, high, errors[first]))
    columns = ["feature", "level", "effect", "share", "low", "high", "std_error"]
    return pd.DataFrame(rows, columns=columns)
