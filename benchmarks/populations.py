"""Populations to draw training rows from, and the rules that are kept on them."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks import tasks
from benchmarks.measure import auc, own_score, poisson_d2
from benchmarks.tasks import Rows
from fairipm import Grouping


@cache
def census_income():
    """Whether a salary is in the top quarter, by sex and by the three largest races."""
    table = tasks.read_rda("gov_census").query("race in ['white', 'black', 'asian']")
    y = table["salary"] > table["salary"].quantile(0.75)
    groups = table[["sex", "race"]].astype(str)
    return Rows(table.drop(columns=["sex", "race", "salary"]), y.to_numpy(), groups)


@cache
def adult():
    parts = tasks.splits("adult_sex_white")[0]
    X, groups = (
        pd.concat([getattr(p, k) for p in parts], ignore_index=True) for k in ("X", "group")
    )
    return Rows(X, np.concatenate([part.y for part in parts]), groups)


@cache
def clinic(n_rows=300_000):
    """An outcome of 8%, a group of 5% whose signs of it are weaker, and whole-number features."""
    rng = np.random.default_rng(0)
    group = rng.choice(["a", "b", "c"], n_rows, p=[0.6, 0.35, 0.05])
    illness, access = rng.normal(size=n_rows), np.select([group == "b", group == "c"], [-0.4, -0.7])
    X = pd.DataFrame(
        {
            "visits": rng.poisson(np.exp(0.8 + 0.5 * illness + access)),
            "test": np.round(2 * illness + 2 * rng.normal(size=n_rows)),
            "distance": np.round(rng.gamma(2, np.exp(1 - access))),
        }
    )
    return Rows(X, 1.5 * illness + rng.logistic(size=n_rows) > 3.2, group)


@cache
def lending():
    return tasks.lending(300_000)


class Setting(NamedTuple):
    population: Callable
    budget: float
    rule: dict  # the keywords of its scorer
    score: Callable = auc
    params: dict = {}  # of the estimator
    sizes: tuple = (3000, 10_000, 30_000)


def ratio(rate, **more):
    return {"metric": "ratio", "selection_rate": rate, **more}


APART, LOW = {"grouping": Grouping("separate")}, {"favorable": "low"}
CHANCE = {"criterion": "equal_opportunity"}
credit, mortgages, motor, census = map(
    cache, (tasks.credit, tasks.mortgages, tasks.motor, tasks.census)
)
# margin="auto" was chosen on these.
TUNED = {
    "census, ratio, top 20%": Setting(census_income, 0.2, ratio(0.2, **APART)),
    "census, ratio, 30% to 60%": Setting(census_income, 0.2, ratio((0.3, 0.6), **APART)),
    "census pay, KS": Setting(census, 0.05, {}, own_score),
    "lending, ratio, 30% to 90%": Setting(lending, 0.2, ratio((0.3, 0.9), **APART, **LOW)),
    "lending, equal opportunity, KS": Setting(lending, 0.1, APART | CHANCE),
    "motor, weighted, relative mean": Setting(
        motor, 0.1, {"metric": "mean", "relative": True}, poisson_d2, {"loss": "poisson"}
    ),
}
HELD_BACK = {
    "mortgages, ratio, 70%": Setting(mortgages, 0.2, ratio(0.7, **LOW), sizes=(3000, 10_000)),
    "credit, ratio, 30% to 90%": Setting(
        credit, 0.1, ratio((0.3, 0.9), **APART, **LOW), sizes=(3000, 10_000)
    ),
    "adult, ratio, 10% to 30%": Setting(
        adult, 0.2, ratio((0.1, 0.3), **APART), sizes=(3000, 10_000)
    ),
    "adult, equal opportunity, ratio, top 20%": Setting(
        adult, 0.1, ratio(0.2, **APART, **CHANCE), sizes=(3000, 10_000)
    ),
    "census pay, adjusted mean": Setting(
        census, 0.055, {"metric": "mean", "grouping": Grouping(over_controls="adjusted")}, own_score
    ),
    "motor, weighted, KS": Setting(motor, 0.1, {}, poisson_d2, {"loss": "poisson"}),
    "clinic, ratio at a threshold": Setting(clinic, 0.3, {"metric": "ratio", "threshold": 0.1}),
    "clinic, equal opportunity, KS": Setting(clinic, 0.15, CHANCE),
}


def draw(setting, n_rows, seed):
    """Return some training rows, and up to 100,000 of the rest."""
    rows = setting.population()
    if getattr(setting.rule.get("grouping"), "over_controls", None) != "adjusted":
        rows = rows._replace(control=None)
    order = np.random.default_rng([seed, n_rows]).permutation(len(rows.y))
    return rows.take(order[:n_rows]), rows.take(order[n_rows : n_rows + 100_000])
