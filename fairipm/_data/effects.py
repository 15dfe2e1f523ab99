"""A linear model as a table that a person can read, with a line for each level."""

from collections.abc import Hashable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fairipm._data.design import Design
from fairipm._data.edges import band_names
from fairipm._input.labels import ends_of_band, plain, tidy

SLOPE = "(slope)"
MISSING = "(missing)"


class Line(NamedTuple):
    label: Any
    levels: list[int]  # several, if neighbouring bands have one value
    low: float = np.nan
    high: float = np.nan


def lines_of(design: Design, column: int, values: np.ndarray) -> Iterator[Line]:
    """Yield a column's lines: its usual levels, then its special values, and last "missing"."""
    labels = design.schema.categories[column]
    if column in design.edges:
        span = design.levels[column]
        levels = np.arange(span.start, span.stop)
        if labels is None:
            yield from _bands(design.edges[column], levels, values)
        else:
            yield from _categories(labels, levels)
    else:
        yield Line(SLOPE, [column])
    for code, level in design.special.get(column, {}).items():
        label = f"x = {tidy(plain(code))}" if labels is None else labels[int(code)]
        yield Line(label, [level])
    yield Line(MISSING, [design.width + column])


def _categories(labels: list[Any], levels: np.ndarray) -> Iterator[Line]:
    """Yield a line for each usual category. Any labels beyond the levels are special values."""
    for label, level in zip(labels, levels.tolist(), strict=False):
        low, high = ends_of_band(label) or (np.nan, np.nan)
        yield Line(label, [level], low, high)


def _bands(edges: np.ndarray, levels: np.ndarray, values: np.ndarray) -> Iterator[Line]:
    """Yield a line for each run of neighbouring bands that have the same value."""
    steps = np.flatnonzero(np.diff(values[levels]))
    names = band_names(edges[steps])
    runs = np.split(levels, steps + 1)
    ends = np.r_[-np.inf, edges[steps], np.inf].tolist()
    for name, run, (low, high) in zip(names, runs, pairwise(ends), strict=True):
        yield Line(name, run.tolist(), low, high)


def centred_effects(design: Design, weights: np.ndarray) -> tuple[np.ndarray, float]:
    """Return each level's effect, and what that adds to the intercept.

    Bands and categories are centred, so that each one's effect is its contribution.
    """
    effects, means = design.effects(weights)
    means[design.slopes] = 0
    return effects - means[design.sources], float(means.sum())


def shares_of_levels(design: Design) -> np.ndarray:
    """Return each level's share of the training rows."""
    shares = design.totals.copy()
    width = design.width
    # A slope has the rows that none of its column's other levels has.
    shares[:width] = 1 - np.bincount(design.sources[width:], shares[width:], width)
    return shares


def effects_table(
    design: Design,
    weights: np.ndarray,
    intercept: float,
    errors: np.ndarray | None,
    names: list[Hashable],
) -> pd.DataFrame:
    """Return a linear model's `effects_`. `errors` holds each level's standard error, if known."""
    effects, shift = centred_effects(design, weights)
    shares = shares_of_levels(design)
    if errors is None:
        errors = np.full(len(effects), np.nan)
    rows: list[tuple[Any, ...]] = [
        ("(intercept)", "", intercept + shift, 1.0, np.nan, np.nan, np.nan)
    ]
    for column, name in enumerate(names):
        for label, levels, low, high in lines_of(design, column, effects):
            first = levels[0]
            share = shares[levels].sum()
            rows.append((name, label, effects[first], share, low, high, errors[first]))
    columns = ["feature", "level", "effect", "share", "low", "high", "std_error"]
    return pd.DataFrame(rows, columns=columns)
