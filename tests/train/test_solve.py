"""The solver and its constraint, on a plain matrix, against finite differences and SLSQP."""

import numpy as np
import pytest
from scipy import optimize, special

from fairipm import FairBoostingClassifier, FairBoostingRegressor
from fairipm._data.problem import Metadata
from fairipm._measure.binding import bind
from fairipm._train.constraint import Constraint
from fairipm._train.linear import Linear, Weights
from fairipm._train.reading import Reader
from fairipm._train.solve import Solver
from fairipm.metrics import make_fairness_scorer
from tests.train.trees.test_budget import population

ROWS = population(1500, 3)


def constraint_of(y, budget, groups="sex", params=None, **rule):
    kind = FairBoostingRegressor if y in ("number", "count") else FairBoostingClassifier
    model = kind(max_unfairness=budget, metric=make_fairness_scorer(**rule), **params or {})
    problem = model._prepare(ROWS["X"], ROWS[y], Metadata(ROWS[groups], None, ROWS["weight"]), None)
    return Constraint(Reader(problem, model._loss(), bind(model), 0.0, 1.0), np.array([budget]), 0)


@pytest.mark.parametrize(
    ("y", "rule"),
    [
        ("label", {"groups": "band"}),
        ("label", {"metric": "ratio", "selection_rate": (0.2, 0.6), "favorable": "low"}),
        ("label", {"metric": "ratio", "threshold": 0.4, "pos_label": False}),
        ("label", {"metric": "mean", "criterion": "equalized_odds"}),
        ("label", {"criterion": "risk_parity"}),
        ("three", {}),
        ("count", {"metric": "mean", "relative": True, "params": {"loss": "poisson"}}),
    ],
)
def test_the_slopes_are_those_of_the_value(y, rule):
    constraint, rng = constraint_of(y, 0.01, **rule), np.random.default_rng(0)
    n_outputs = constraint.reader.loss.n_outputs
    raw = (
        rng.uniform(0.2, 0.6, (n_outputs, 5)) @ ROWS["X"].T * np.linspace(1, -1, n_outputs)[:, None]
    )
    constraint.observe(raw)
    constraint.tune(lambda slopes: 1500 * (slopes**2).sum())
    slopes, step = constraint(raw)[1], 1e-6 * rng.normal(size=(n_outputs, 5)) @ ROWS["X"].T
    change = constraint(raw + step)[0] - constraint(raw - step)[0]
    assert abs(change) > 1e-12
    assert change == pytest.approx(2 * (slopes * step).sum(), rel=2e-3)


def test_a_logistic_regression_under_a_gap_in_means_reaches_the_optimum():
    constraint = constraint_of("label", 0.05, metric="mean")
    X, y, weight, sex = (ROWS[k] for k in ("X", "label", "weight", "sex"))
    start = np.zeros((1, len(y))) + 0.1 * X[:, 0]
    model = Linear(constraint.reader.fit, start, [X], Weights(np.zeros((1, 5)), np.zeros(5)))
    raw = Solver(constraint, model).solve().raw[0]

    def loss(raw):
        return np.average(np.logaddexp(0, raw) - y * raw, weights=weight)

    def gap(raw):
        return np.diff(
            [np.average(special.expit(raw), weights=weight * (sex == k)) for k in (0, 1)]
        )

    best = optimize.minimize(
        lambda w: loss(X @ w[1:] + w[0]),
        np.zeros(6),
        method="SLSQP",
        constraints={"type": "ineq", "fun": lambda w: 0.05 - gap(X @ w[1:] + w[0])},
    )
    assert gap(raw) <= 0.05
    assert loss(raw) == pytest.approx(best.fun, abs=5e-4)
