"""Whose predictions move when the model replaces the one in use, and which effects turn round."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import pandas as pd

from fairipm._data.edges import band_names, even_edges
from fairipm._input.checks import numeric_columns, runs_against
from fairipm._input.containers import to_pandas
from fairipm._input.labels import read_labels
from fairipm._input.parameters import make_rng
from fairipm._input.weights import as_shares
from fairipm.audit._attributes import FEWEST_ROWS
from fairipm.audit._baseline import Baseline
from fairipm.audit._outputs import Outputs
from fairipm.metrics._contrasts import MISSING

_MOST_FEATURES = 200
_N_BANDS = 10
# A level is large if its effective size is a hundredth of all rows, kept within this range.
_LARGE_LEVEL_RANGE = 30, 500
_PROBED_ROWS = 500
# A feature matters if swapping it moves the scores by more than this share of their spread.
_LEAST_EFFECT = 0.05
_COLUMNS = ["feature", "level", "n", "baseline", "model", "change", "gained", "lost", "is_large"]

# It takes a table and the audited rows that the table stands for, and returns a score for each.
ScoresOf = Callable[[Any, np.ndarray], np.ndarray]


def as_columns(X: Any) -> pd.DataFrame | None:
    """Return `X` as a data frame, if it has few enough columns to go through one by one."""
    table = to_pandas(X)
    if not (isinstance(table, pd.DataFrame | np.ndarray) and table.ndim == 2):
        return None
    return pd.DataFrame(table) if table.shape[1] <= _MOST_FEATURES else None


def mover_table(table: pd.DataFrame, model: Outputs, baseline: Baseline) -> pd.DataFrame | None:
    """Return the report's `movers`, and `is_large` for the levels that may lead the list."""
    if not baseline.has_change_in_scores and baseline.gained_and_lost() is None:
        return None
    summands = _summands(model, baseline, len(table))
    people = model.scores.encoded.people
    person = pd.Series(summands.index if people is None else people)
    by_feature = [_sum_by_level(summands, person, name, column) for name, column in table.items()]

    movers = pd.concat(by_feature, ignore_index=True)
    movers["baseline"] /= movers["mass"]
    movers["model"] /= movers["mass"]
    movers["change"] = movers["model"] - movers["baseline"]
    effective_size = movers["mass"] ** 2 / movers["squares"]
    movers["is_large"] = effective_size >= np.clip(len(table) / 100, *_LARGE_LEVEL_RANGE)
    if baseline.has_change_in_scores:
        move = movers["change"]
    else:
        move = (movers["gained"] - movers["lost"]) / movers["n"]
    order = np.lexsort([-move.abs(), ~movers["is_large"]])
    return movers[_COLUMNS].iloc[order].reset_index(drop=True)


def _summands(model: Outputs, baseline: Baseline, n_rows: int) -> pd.DataFrame:
    """Return what each row adds to the sums of its level. What cannot be compared is NaN."""
    unknown = np.full(n_rows, np.nan)
    old = unknown
    new = unknown
    if baseline.has_change_in_scores:
        positive = model.scores.predictions.positive
        old = baseline.outputs.scores.predictions.scores_of(positive)
        new = model.scores.predictions.scores_of(positive)
    gained, lost = baseline.gained_and_lost() or (unknown, unknown)
    mass = as_shares(model.scores.weights, n_rows)
    return pd.DataFrame(
        {
            "n": 1,
            "mass": mass,
            "squares": mass**2,
            "gained": gained,
            "lost": lost,
            "baseline": mass * old,
            "model": mass * new,
        }
    )


def _sum_by_level(
    summands: pd.DataFrame, person: pd.Series, name: Hashable, column: pd.Series
) -> pd.DataFrame:
    """Return the sums of each level of a feature that has enough people to be shown."""
    codes, labels = _levels(column)
    sums = summands.groupby(codes).sum(min_count=1)
    sums = sums[person.groupby(codes).nunique() >= FEWEST_ROWS]
    return sums.assign(feature=[name] * len(sums), level=[labels[code] for code in sums.index])


def _levels(column: pd.Series) -> tuple[np.ndarray, list[Any]]:
    """Return a column's categories or, if it has many numbers, its bands. Missing comes last."""
    numbers = dict(numeric_columns(column.to_frame(0))).get(0)
    finite = np.zeros(0) if numbers is None else numbers[np.isfinite(numbers)]
    if numbers is not None and len(np.unique(finite)) > _N_BANDS:
        edges = even_edges(finite, _N_BANDS)
        labels = band_names(edges)
        codes = np.where(np.isnan(numbers), -1, np.searchsorted(edges, numbers))
    else:
        if numbers is None and not isinstance(column.dtype, pd.CategoricalDtype):
            column = column.map(str, na_action="ignore")
        codes, labels, *_ = read_labels(column, "apart")
    labels = [*labels, MISSING]
    return codes % len(labels), labels  # The code -1 becomes that of the last label.


def reversed_features(
    X: Any, table: pd.DataFrame, new_scores_of: ScoresOf, old_scores_of: ScoresOf, seed: int
) -> list[Hashable]:
    """Return the features that move the two models' scores opposite ways when they are swapped."""
    rows, donors = make_rng(seed).integers(len(table), size=(2, _PROBED_ROWS))
    probes = _probes(table, rows, donors)
    given = probes.to_numpy() if isinstance(X, np.ndarray) else probes
    n_blocks = table.shape[1] + 1
    new = new_scores_of(given, np.tile(rows, n_blocks)).reshape(-1, len(rows))
    old = old_scores_of(given, np.tile(rows, n_blocks)).reshape(-1, len(rows))
    names = []
    for position, name in enumerate(table.columns):
        new_moves = new[position] - new[-1]
        old_moves = old[position] - old[-1]
        matters_now = new_moves.std() > _LEAST_EFFECT * new[-1].std()
        mattered_before = old_moves.std() > _LEAST_EFFECT * old[-1].std()
        if matters_now and mattered_before and runs_against(new_moves, old_moves):
            names.append(name)
    return names


def _probes(table: pd.DataFrame, rows: np.ndarray, donors: np.ndarray) -> pd.DataFrame:
    """Return a block of the rows for each feature, which has the donors' values of that feature.

    One more block, the last, holds the rows as they are.
    """
    n_blocks = table.shape[1] + 1
    probes = table.iloc[np.tile(rows, n_blocks)].reset_index(drop=True)
    for position in range(table.shape[1]):
        sources = np.tile(rows, (n_blocks, 1))
        sources[position] = donors
        probes.isetitem(position, table.iloc[sources.ravel(), position].array)
    return probes
