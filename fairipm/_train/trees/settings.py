"""The trees' parameters and constraints, and what "auto" means, which never depends on `X`."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, fields
from itertools import combinations
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from fairipm._core import Auto, Seed
from fairipm._data.groups import column_position
from fairipm._data.table import Schema, is_collection
from fairipm._input.parameters import LARGEST_SIZES, check_count, check_number, check_option
from fairipm._input.weights import effective_size
from fairipm._objective.losses import Loss, RowWeights

# Each setting at some numbers of informative rows. Between them it is linear in the log.
_ROWS = (1000, 10_000, 30_000, 150_000, 1_000_000)
_RATE = (0.05, 0.08, 0.12, 0.12, 0.12)
_ROUNDS = (100, 130, 150, 220, 300)
_LEAVES = (5, 8, 16, 48, 64)
_DEEPEST = 30  # a deeper tree has room for more leaves than are ever allowed


@dataclass(eq=False, repr=False, kw_only=True)
class TreeSettings:
    """The boosting estimators' parameters of these names.

    Parameters
    ----------
    smooth_groups : bool, default=True
        Steer the trees by each row's chance of being in each group, as small cross-fitted models
        estimate it from `X`. Without this, trees can reach parity on the training rows by
        memorising a small group. The estimates serve training only, and are not kept. An
        attribute of over 32 groups is never smoothed, and a budget needs no smoothing.
    learning_rate : float or "auto", default="auto"
        The factor on each tree's leaves. Steps are shortened further whenever the penalty would
        make them overshoot. "auto" grows with the data, from 0.05 to 0.12.
    max_iter : int or "auto", default="auto"
        The number of rounds, with no early stopping: the first trees alone are not a fair model.
        "auto" grows with the data, from 100 to 300.
    max_leaf_nodes : int, "auto" or None, default="auto"
        The most leaves in a tree. "auto" grows from 5 to 64, and None sets no limit.
    max_depth : int or None, default=None
        The most splits from a tree's root to a leaf.
    min_samples_leaf : int, default=20
        The fewest rows in a leaf. LightGBM estimates their number from the hessians.
    l2_regularization : float or "auto", default="auto"
        The L2 penalty on the leaves' values, with sample weights rescaled to a mean of 1. "auto"
        is 1, or more for a noisy target under a log link.
    max_features : float, default=1.0
        The share of the columns, drawn at random, that each split may choose from.
    n_jobs : int or None, default=None
        The number of threads; -1 means all cores. None uses the physical cores that joblib and
        threadpoolctl allow, or one for small data. A forked process uses one.
    random_state : int, RandomState or None, default=None
        Seeds the smoothing and `max_features`. The same integer gives the same model, on any
        number of threads.
    """

    smooth_groups: bool = True
    learning_rate: float | Auto = "auto"
    max_iter: int | Auto = "auto"
    max_leaf_nodes: int | Auto | None = "auto"
    max_depth: int | None = None
    min_samples_leaf: int = 20
    l2_regularization: float | Auto = "auto"
    max_features: float = 1.0
    n_jobs: int | None = None
    random_state: Seed = None


def tree_settings(parameters: dict[str, Any]) -> TreeSettings:
    """Return a checked copy of an estimator's settings."""
    settings = TreeSettings(**{each.name: parameters[each.name] for each in fields(TreeSettings)})
    check_option("smooth_groups", settings.smooth_groups, (True, False))
    check_number("learning_rate", settings.learning_rate, strict=True, also="auto")
    check_count("max_iter", settings.max_iter, also="auto")
    if settings.max_leaf_nodes is not None:
        check_count("max_leaf_nodes", settings.max_leaf_nodes, low=2, also="auto")
    if settings.max_depth is not None:
        check_count("max_depth", settings.max_depth)
    check_count("min_samples_leaf", settings.min_samples_leaf)
    check_number("l2_regularization", settings.l2_regularization, also="auto")
    check_number("max_features", settings.max_features, strict=True)
    if settings.max_features > 1:
        raise ValueError(f"max_features is a share, at most 1; got {settings.max_features!r}.")
    n_jobs = settings.n_jobs
    if n_jobs == 0 or not isinstance(n_jobs, Integral | None):
        raise ValueError(f"n_jobs must be None or an integer other than 0; got {n_jobs!r}.")
    return settings


def lightgbm_settings(
    settings: TreeSettings, loss: Loss, target: np.ndarray, weights: RowWeights
) -> tuple[int, dict[str, Any]]:
    """Return the number of rounds and LightGBM's parameters, given the rescaled target."""
    n_rows = len(target)
    noise = loss.dispersion(target, weights)
    log_size = np.log(effective_size(weights, n_rows) / noise)

    def by_size(values: tuple[float, ...]) -> float:
        return np.interp(log_size, np.log(_ROWS), values)

    n_rounds = int(_unless_given(settings.max_iter, round(by_size(_ROUNDS))))
    n_leaves = _unless_given(settings.max_leaf_nodes, round(by_size(_LEAVES)))
    if n_leaves is None:
        n_leaves = LARGEST_SIZES["max_leaf_nodes"]
    depth = n_rows if settings.max_depth is None else min(settings.max_depth, n_rows)
    # LightGBM reserves memory for every leaf that is allowed, even if no tree can have so many.
    leaves_by_rows = max(n_rows // settings.min_samples_leaf, 2)
    leaves_by_depth = 2 ** min(depth, _DEEPEST)
    return n_rounds, {
        "learning_rate": float(_unless_given(settings.learning_rate, by_size(_RATE))),
        "num_leaves": int(min(n_leaves, leaves_by_rows, leaves_by_depth)),
        "max_depth": -1 if settings.max_depth is None else int(depth),
        "min_data_in_leaf": int(min(settings.min_samples_leaf, n_rows)),
        # Otherwise a split of categories needs 100 rows a side, whatever the line above says.
        "min_data_per_group": int(min(settings.min_samples_leaf, n_rows)),
        "lambda_l2": float(_unless_given(settings.l2_regularization, noise)),
        "feature_fraction_bynode": float(settings.max_features),
        # The default of 32 makes a column of hundreds of categories cost many more splits.
        "max_cat_threshold": 128,
    }


def _unless_given(setting: Any, automatic: float) -> Any:
    """Return the automatic value if the setting is "auto", and otherwise the setting."""
    return automatic if isinstance(setting, str) else setting


class TreeColumns(NamedTuple):
    """What the trees must know of the user's columns, apart from any offset's."""

    names: list[Hashable]
    schema: Schema
    monotonic: np.ndarray  # -1, 0 or 1 for each column, as it acts on the raw output
    interactions: list[list[int]]  # the sets of columns that may share a branch; empty for any

    def constraints(self, sources: list[int]) -> dict[str, Any]:
        """Return LightGBM's parameters for columns that come from these of the user's."""
        params: dict[str, Any] = {}
        if self.monotonic.any():
            params["monotone_constraints"] = self.monotonic[sources].tolist()
        if self.interactions:
            params["interaction_constraints"] = [
                np.flatnonzero(np.isin(sources, each)).tolist() for each in self.interactions
            ]
        return params


def read_interactions(given: Any, names: list[Hashable], offset: int | None) -> list[list[int]]:
    """Return the sets by their positions among the columns that are not the offset's."""
    if given is None:
        return []
    columns = range(len(names))
    if isinstance(given, str) and given in ("no_interactions", "pairwise"):
        size = 2 if given == "pairwise" else 1
        sets = [set(each) for each in combinations(columns, size)]
    elif is_collection(given) and all(map(is_collection, given)):
        sets = [{column_position(names, k, "interaction_cst", "X") for k in keys} for keys in given]
        sets.append(set(columns).difference(*sets))  # LightGBM never uses a column that is in none
    else:
        raise ValueError(
            "interaction_cst must be 'pairwise', 'no_interactions', or a list of lists of columns, "
            f"such as [['age', 'debt'], ['income']]; got {given!r}."
        )
    features = [column for column in columns if column != offset]
    positions = {column: position for position, column in enumerate(features)}
    renumbered = [sorted(positions[k] for k in each if k != offset) for each in sets]
    return [each for each in renumbered if each]
