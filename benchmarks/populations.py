"""Populations to draw training rows from, and the rules that are kept on them."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from benchmarks import tasks
from benchmarks.measure import auc, own_score, poisson_d2
from benchmarks.tasks import Rows
from fairipm import Grouping
from fairipm.metrics import make_fairness_scorer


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


@cache
def weak_proxies(n_rows=300_000):
    """Two of six features lean a little with the group, so parity must turn the whole score."""
    rng = np.random.default_rng(0)
    group = rng.integers(2, size=n_rows)
    X = rng.normal(size=(n_rows, 6)) - np.outer(group, [0.6, 0.3, 0, 0, 0, 0])
    return Rows(X, X[:, :4] @ [1.5, 1, 0.5, 0.3] + rng.logistic(size=n_rows) > 0, group)


@cache
def thin_records(n_rows=400_000):
    """One group has 29 columns of noise to be memorised by, and the other has none."""
    rng = np.random.default_rng(0)
    group, X = rng.integers(2, size=n_rows), rng.normal(size=(n_rows, 30)).astype(np.float32)
    X[group == 0, 1:] = 0
    return Rows(X, X[:, 0] + rng.logistic(size=n_rows) > 3.4, group)


@cache
def coarse_grades(n_rows=300_000):
    """Three features of four values each, so that thousands of people share a score."""
    rng = np.random.default_rng(0)
    group = rng.integers(2, size=n_rows)
    X = np.digitize(rng.normal(size=(n_rows, 3)) + np.outer(group, [0.5, 0, 0.9]), [-0.5, 0.3, 1])
    return Rows(X, X @ [0.7, 0.6, 0.1] + rng.logistic(size=n_rows) > 2.5, group)


@cache
def postcodes(n_rows=300_000):
    """Six hundred segregated places, each with an effect of its own."""
    rng = np.random.default_rng(0)
    place, mix = rng.integers(600, size=n_rows), rng.beta(0.7, 0.7, 600)
    group = (rng.random(n_rows) < mix[place]).astype(int)
    income, debt = rng.normal(size=n_rows) + 0.5 * group, rng.normal(size=n_rows)
    merit = income - debt + (mix + 0.5 * rng.normal(size=600))[place]
    X = pd.DataFrame({"income": income, "debt": debt, "place": pd.Categorical(place)})
    return Rows(X, merit + rng.logistic(size=n_rows) > 1, group)


@cache
def patients(n_people=30_000, n_visits=10):
    """Ten visits of each patient, which nearly repeat each other."""
    rng = np.random.default_rng(0)
    group = rng.integers(2, size=n_people)
    traits = rng.normal(size=(n_people, 8)) + np.outer(group, [0.6, 0, 0.8, 0, 0, 0, 0, 0])
    is_ill = traits[:, 0] + traits[:, 1] + rng.logistic(size=n_people) > 1
    person = np.arange(n_people).repeat(n_visits)
    X = traits[person] + 0.1 * rng.normal(size=(len(person), 8))
    return Rows(X, is_ill[person], group[person], person=person)


@cache
def unequal_spreads(n_rows=300_000):
    """The groups have the same mean in every feature, but one is twice as spread in the best."""
    rng = np.random.default_rng(0)
    group, X = rng.integers(2, size=n_rows), rng.normal(size=(n_rows, 5))
    X[:, 0] *= 1 + group
    return Rows(X, X[:, :3] @ [1, 0.8, 0.6] + rng.normal(size=n_rows), group)


@cache
def many_groups(n_rows=300_000):
    """Eight groups, from 30% of the rows down to 4%, which differ in two features."""
    rng = np.random.default_rng(0)
    group = rng.choice(8, n_rows, p=[0.3, 0.2, 0.15, 0.1, 0.09, 0.07, 0.05, 0.04])
    X = rng.normal(size=(n_rows, 8))
    X[:, :2] += 0.5 * rng.normal(size=(8, 2))[group]
    return Rows(X, X[:, :5] @ [1, 0.3, 1, 0.7, 0.5] + rng.logistic(size=n_rows) > 0, group)


class Setting(NamedTuple):
    population: Callable
    budget: float
    rule: dict  # the keywords of its scorer
    score: Callable = auc
    params: dict = {}  # of the estimator
    sizes: tuple = (3000, 10_000, 30_000)
    chance: Callable | None = None  # of the outcome, given X


def ratio(rate, **more):
    return {"metric": "ratio", "selection_rate": rate, **more}


APART, LOW = {"grouping": Grouping("separate")}, {"favorable": "low"}
CHANCE = {"criterion": "equal_opportunity"}
credit, mortgages, motor, census = map(
    cache, (tasks.credit, tasks.mortgages, tasks.motor, tasks.census)
)
# The method's constants were chosen on these, the monotone card, and the tasks of `budgets`.
TUNED = {
    "weak proxies, ratio, top 30%": Setting(weak_proxies, 0.2, ratio(0.3), sizes=(5000, 20_000)),
    "thin records, equal opportunity, top 3% to 10%": Setting(
        thin_records,
        0.06,
        {"selection_rate": (0.03, 0.1), **CHANCE},
        sizes=(50_000,),
        chance=lambda X: special.expit(X[:, 0] - 3.4),
    ),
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
    "coarse grades, ratio, top 40%": Setting(coarse_grades, 0.2, ratio(0.4), sizes=(10_000,)),
    "postcodes, ratio, top 30%": Setting(postcodes, 0.2, ratio(0.3), sizes=(10_000,)),
    "patients, equal opportunity, top 30%": Setting(
        patients, 0.1, {"selection_rate": 0.3, **CHANCE}, sizes=(30_000,)
    ),
    "unequal spreads, KS": Setting(unequal_spreads, 0.06, {}, own_score, sizes=(10_000,)),
    "eight groups, ratio, top 50%": Setting(many_groups, 0.2, ratio(0.5), sizes=(10_000,)),
}


MONOTONE_CARD = {
    "hidden_layer_sizes": (),
    "max_bins": 6,
    "monotonic_cst": dict.fromkeys(["Loan-to-Value Ratio", "Debt-to-Income Ratio"], 1)
    | dict.fromkeys(["Income", "Property Value", "Loan Amount"], -1),
    "max_unfairness": 0.2,
    "metric": make_fairness_scorer(
        **ratio((0.75, 0.85), **LOW), grouping=Grouping("separate", missing="ignore", min_size=0.02)
    ),
}


def draw(setting, n_rows, seed):
    """Return some training rows, and up to 100,000 of the rest."""
    rows = setting.population()
    if getattr(setting.rule.get("grouping"), "over_controls", None) != "adjusted":
        rows = rows._replace(control=None)
    order = np.random.default_rng([seed, n_rows]).permutation(len(rows.y))
    if rows.person is not None:  # a sample takes all of a person's rows
        order = np.argsort(order[rows.person], kind="stable")
    train, new = rows.take(order[:n_rows]), rows.take(order[n_rows : n_rows + 100_000])
    if setting.chance is not None:
        # Too few new rows have a rare outcome to measure a rule. So each row stands for both
        # outcomes, weighted by their true chances.
        chance, both = setting.chance(new.X), new.take(np.tile(np.arange(len(new.y)), 2))
        outcomes = np.repeat([True, False], len(chance))
        new = both._replace(y=outcomes, weight=np.append(chance, 1 - chance))
    return train, new
