"""Certified searches on fresh draws from a known population: errors, successes and cost."""

import sys
import warnings
from typing import NamedTuple

import numpy as np
from joblib import Parallel, delayed

from fairipm import FairnessWarning, FairRegressor, FairSearchCV
from fairipm.metrics import kolmogorov_scorer, make_fairness_scorer

POPULATION = 400_000
FOUR_FIFTHS = make_fairness_scorer("ratio", selection_rate=(0.3, 0.9))


class Case(NamedTuple):
    n_rows: int
    budget: float
    minority: float = 0.5
    tied: bool = False
    weighted: bool = False
    metric: object = kolmogorov_scorer


CASES = {
    "40,000 rows, equal groups, KS 0.08": Case(40_000, 0.08),
    "4,000 rows, equal groups, KS 0.08": Case(4_000, 0.08),
    "10,000 rows, tied scores, KS 0.2": Case(10_000, 0.2, tied=True),
    "10,000 rows, tied scores, KS 0.11, just out of reach": Case(10_000, 0.11, tied=True),
    "20,000 rows, a 3% group, KS 0.2": Case(20_000, 0.2, minority=0.03),
    "10,000 rows, weights from 0.1 to 1, KS 0.15": Case(10_000, 0.15, weighted=True),
    "10,000 rows, ratio 0.8 at rates of 30% to 90%": Case(10_000, 0.2, metric=FOUR_FIFTHS),
}


def population(case):
    """The first feature gives the group away. With `tied`, there are only 18 distinct rows."""
    rng = np.random.default_rng(0)
    group = rng.random(POPULATION) < case.minority
    X = rng.normal(size=(POPULATION, 2)) + np.outer(group, [1, 0])
    if case.tied:
        X = np.column_stack([np.digitize(X[:, 0], [0, 1]), np.clip(X[:, 1], -3, 2.9) // 1])
    y = X.sum(axis=1) + rng.normal(size=POPULATION)
    weights = np.clip(0.55 + 0.3 * X[:, 0], 0.1, 1) if case.weighted else None
    return X, y, group, weights


def trial(case, everyone, seed, confidence_level):
    """Return whether the search certified, and its model's true unfairness and R²."""
    rows = np.random.default_rng(seed).integers(POPULATION, size=case.n_rows)
    X, y, group, weights = (part if part is None else part[rows] for part in everyone)
    search = FairSearchCV(
        FairRegressor(
            hidden_layer_sizes=(), solver="adam", max_iter=20, batch_size=512, random_state=seed
        ),
        max_unfairness=case.budget,
        metric=case.metric,
        cv=2,
        confidence_level=confidence_level,
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FairnessWarning)
        search.fit(X, y, sensitive_features=group, sample_weight=weights)
    X, y, group, weights = everyone
    truth = -case.metric(search, X, y, sensitive_features=group, sample_weight=weights)
    return search.certified_, truth, search.score(X, y, weights)


def trials(case, seeds, confidence_level):
    everyone = population(case)
    return [trial(case, everyone, seed, confidence_level) for seed in seeds]


def run(output):
    rows, n_draws = [], 2 if output.quick else 100
    for name, case in list(CASES.items())[1:2] if output.quick else CASES.items():
        print(name, file=sys.stderr, flush=True)
        (certified, truth, score), (*_, plain_score) = (
            np.concatenate(
                Parallel(1 if output.quick else 2)(
                    delayed(trials)(case, range(half, n, 2), level) for half in (0, 1)
                )
            ).T
            for level, n in [(0.95, n_draws), (None, max(n_draws // 4, 2))]
        )
        rows.append(
            {
                "Data and budget": name,
                "Certified": f"{certified.mean():.1%}",
                "Certified falsely": f"{(certified * (truth > case.budget)).mean():.1%}",
                "True R²": f"{score.mean():.3f}",
                "Plain search: true R²": f"{plain_score.mean():.3f}",
            }
        )
    output.table("certificate", rows)
