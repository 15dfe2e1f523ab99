"""Whose predictions move when the model replaces the one in use, and which effects turn round."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import pandas as pd

from fairipm._data.edges import band_names, even_edges
from fairipm._input.checks import as_shares, make_rng, numeric_columns, runs_against, to_pandas
from fairipm._input.labels import read_labels
from fairipm.audit._baseline import Baseline
from fairipm.audit._evidence import Outputs
from fairipm.audit._findings import FEWEST_ROWS
from fairipm.metrics._contrasts import MISSING

_MOST_COLUMNS, _N_BANDS = 200, 10
_PROBED_ROWS = 500
_COLUMNS = ["feature", "level", "n", "baseline", "model", "change", "gained", "lost", "is_large"]
ScoresOf = Callable[[Any, np.ndarray], np.ndarray]  # takes a table, and the rows that it stands for


def as_columns(X: Any) -> pd.DataFrame | None:
    """Return `X` as a data frame, if it has few enough columns to go through one by one."""
    table = to_pandas(X)
    if not (isinstance(table, pd.DataFrame | np.ndarray) and table.ndim == 2):
        return None
    return pd.DataFrame(table) if table.shape[1] <= _MOST_COLUMNS else None


def mover_table(table: pd.DataFrame, model: Outputs, baseline: Baseline) -> pd.DataFrame | None:
    """`is_large` flags the levels whose rows are enough to lead the list."""
    scores, parts = model.scores, []
    has_change = baseline.is_same_scale and len(scores.column_names) == 1
    positive, of_baseline = scores.predictions.positive, baseline.outputs.scores.predictions
    old, new = of_baseline.scores_of(positive), scores.predictions.scores_of(positive)
    if not has_change:
        old = new = np.full(len(table), np.nan)
    gained = lost = np.full(len(table), np.nan)
    if baseline.before is not None and baseline.after is not None:
        gained, lost = baseline.after & ~baseline.before, baseline.before & ~baseline.after
    elif not has_change:
        return None
    mass = as_shares(scores.weights, len(table))
    rows = pd.DataFrame({"n": 1, "mass": mass, "squares": mass**2, "gained": gained, "lost": lost})
    rows = rows.assign(baseline=mass * old, model=mass * new)
    people = pd.Series(rows.index if scores.encoded.people is None else scores.encoded.people)
    for name, column in table.items():
        codes, labels = _levels(column)
        sums = rows.groupby(codes).sum(min_count=1).assign(n_people=people.groupby(codes).nunique())
        sums = sums.query(f"n_people >= {FEWEST_ROWS}")
        parts.append(sums.assign(feature=[name] * len(sums), level=[labels[k] for k in sums.index]))
    movers = pd.concat(parts, ignore_index=True)
    movers[["baseline", "model"]] /= movers[["mass"]].to_numpy()
    movers["change"] = movers["model"] - movers["baseline"]
    movers["is_large"] = movers.eval("mass ** 2 / squares") >= np.clip(len(table) / 100, 30, 500)
    movers = movers[_COLUMNS]
    size = movers["change"] if has_change else (movers["gained"] - movers["lost"]) / movers["n"]
    return movers.iloc[np.lexsort([-size.abs(), ~movers["is_large"]])].reset_index(drop=True)


def _levels(column: pd.Series) -> tuple[np.ndarray, list[Any]]:
    """Return a column's categories or, if it has many numbers, its bands. Missing comes last."""
    numbers = dict(numeric_columns(column.to_frame(0))).get(0)
    known = np.zeros(0) if numbers is None else numbers[np.isfinite(numbers)]
    if numbers is not None and len(np.unique(known)) > _N_BANDS:
        edges = even_edges(known, _N_BANDS)
        labels = band_names(edges)
        codes = np.where(np.isnan(numbers), -1, np.searchsorted(edges, numbers))
    else:
        is_plain = numbers is not None or isinstance(column.dtype, pd.CategoricalDtype)
        codes, labels, *_ = read_labels(
            column if is_plain else column.map(str, na_action="ignore"), "apart"
        )
    return codes % (len(labels) + 1), [*labels, MISSING]


def reversed_features(X: Any, table: pd.DataFrame, *models: ScoresOf, seed: int) -> list[Hashable]:
    """Swap one column's values between rows, and see whether the two scores move opposite ways."""
    rng, found = make_rng(seed), []
    rows, donors = rng.integers(len(table), size=(2, _PROBED_ROWS))
    probes = table.iloc[np.tile(rows, table.shape[1] + 1)].reset_index(drop=True)
    for position in range(table.shape[1]):
        sources = np.tile(rows, (table.shape[1] + 1, 1))
        sources[position] = donors
        probes.isetitem(position, table.iloc[sources.ravel(), position].array)
    given = probes.to_numpy() if isinstance(X, np.ndarray) else probes
    scores = [k(given, np.tile(rows, table.shape[1] + 1)).reshape(-1, len(rows)) for k in models]
    for position, name in enumerate(table.columns):
        moves = [each[position] - each[-1] for each in scores]
        matters = all(moves[k].std() > 0.05 * each[-1].std() for k, each in enumerate(scores))
        if matters and runs_against(*moves):
            found.append(name)
    return found
