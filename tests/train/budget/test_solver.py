"""The solver and its parts, against finite differences, SLSQP and refits that leave rows out."""

import numpy as np
import pytest
from scipy import optimize, sparse, special

from fairipm import FairBoostingClassifier, FairBoostingRegressor
from fairipm._data.problem import Data, Metadata
from fairipm._measure.models import complete_rule
from fairipm._train.budget import curvature
from fairipm._train.budget.constraint import Constraint
from fairipm._train.budget.program import nearest_within
from fairipm._train.budget.reading import Reader
from fairipm._train.budget.solver import MOST_STEPS, Scores, Solver, Status
from fairipm.metrics import make_fairness_scorer
from tests.train.trees.test_budget import population

ROWS = population(1500, 3)


def constraint_of(y, budget, raw, groups="sex", params=None, **rule):
    kind = FairBoostingRegressor if y in ("number", "count") else FairBoostingClassifier
    model = kind(max_unfairness=budget, metric=make_fairness_scorer(**rule), **params or {})
    data = Data(ROWS["X"], ROWS[y], Metadata(ROWS[groups], None, ROWS["weight"]))
    reader = Reader(model._prepare(data, None), model._loss(), complete_rule(model), 0.0, 1.0)
    return Constraint(reader, np.array([budget]), 0, raw)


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
def test_the_slopes_are_those_of_the_smoothed_rates(y, rule):
    rng, n_outputs = np.random.default_rng(0), 3 if y == "three" else 1
    signs = np.linspace(1, -1, n_outputs)[:, None]
    raw = rng.uniform(0.2, 0.6, (n_outputs, 5)) @ ROWS["X"].T * signs
    constraint = constraint_of(y, 0.01, raw, **rule)
    reader, pool = constraint.reader, constraint.cut_offs.pool
    pulls = np.zeros(constraint.shape)
    pulls[:2, -1] = 0.8, -1
    width = 0.2 * constraint.spreads[-1]

    def above(values, cut):
        return special.expit((values - cut) / width)

    def smoothed(moved):
        values, _, cut = reader.read(moved)
        if reader.compares_means:
            return pulls[:, -1] @ (constraint.pairs.shares @ values[-1])
        if cut is None:  # it moves so as to keep the smoothed share that it selects
            start = reader.read(raw).values[-1]
            share = pool @ above(start, constraint.cut_offs.among(start, None)[1][-1])
            cut = optimize.brentq(
                lambda k: pool @ above(values[-1], k) - share, -99, 99, xtol=1e-14
            )
        widening = np.hypot(1, 0.2 * np.sqrt(2 * np.pi / 3))
        return widening * pulls[:, -1] @ (constraint.pairs.shares @ above(values[-1], cut))

    step = 1e-5 * rng.normal(size=(n_outputs, 5)) @ ROWS["X"].T
    change = smoothed(raw + step) - smoothed(raw - step)
    assert abs(change) > 1e-9
    assert change == pytest.approx(2 * (constraint.at(raw).slopes(pulls) * step).sum(), rel=2e-3)


def test_the_nearest_point_is_that_of_slsqp():
    rng = np.random.default_rng(0)
    target, matrix, values = 3 * rng.normal(size=6), rng.normal(size=(9, 6)), -rng.random(9)
    x, prices = nearest_within(target, matrix, values)
    within = {"type": "ineq", "fun": lambda x: -values - matrix @ x}
    best = optimize.minimize(
        lambda x: ((x - target) ** 2).sum(), 0 * target, constraints=within, tol=1e-12
    )
    np.testing.assert_allclose(x, best.x, atol=1e-4)
    np.testing.assert_allclose(prices * (values + matrix @ x), 0, atol=1e-9)


@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
@pytest.mark.parametrize("rows_each", [1, 3])
def test_the_drift_is_what_a_refit_without_that_person_gives(container, rows_each):
    rng = np.random.default_rng(0)
    people = np.arange(60).repeat(rows_each)
    X, y = rng.normal(size=(60, 8))[people] + 3, rng.normal(size=len(people))
    ridge, whole = np.full(8, 2.0), np.c_[X, np.ones(len(X))]

    def fitted(rows):
        own = whole[rows]
        return whole @ np.linalg.solve(own.T @ own + np.diag([*ridge, 0]), own.T @ y[rows])

    scores = fitted(slice(None))
    unseen = np.concatenate([fitted(people != k)[people == k] for k in range(60)])
    given = None if rows_each == 1 else people
    drift = curvature.Curvature(container(X), np.ones(len(X)), ridge, given).drift(scores - y)
    np.testing.assert_allclose(scores + drift, unseen)


def solved(budget, most_steps=MOST_STEPS):
    X = ROWS["X"]
    scores = Scores(np.zeros((1, len(X))), [X])
    start = np.array([[1, 1, 0, 0.5, 0.3, -1.2]])
    constraint = constraint_of("label", budget, scores.at(start), metric="mean")
    none = np.zeros(X.shape[1])
    solver = Solver(constraint, scores, none, none, constraint.highest_price)
    return solver.solve(start, np.zeros(constraint.shape), most_steps)


def test_the_status_tells_a_solver_that_ran_out_of_steps():
    assert solved(0.05).status is Status.CONVERGED
    assert solved(0.05, most_steps=1).status is Status.UNSETTLED


def test_a_logistic_regression_under_a_gap_in_means_reaches_the_optimum():
    X, y, weight, sex = (ROWS[k] for k in ("X", "label", "weight", "sex"))
    raw = solved(0.05).best.raw[0]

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
        constraints={"type": "ineq", "fun": lambda w: gap(raw) - gap(X @ w[1:] + w[0])},
    )
    assert 0.048 <= gap(raw) <= 0.05
    assert loss(raw) == pytest.approx(best.fun, abs=1e-4)


@pytest.mark.parametrize(
    "rule",
    [
        {},
        {"groups": "band"},
        {"criterion": "equalized_odds"},
        {"metric": "ratio", "selection_rate": (0.2, 0.6)},
        {"metric": "ratio", "selection_rate": (0.1, 0.9), "favorable": "low"},
    ],
    ids=str,
)
def test_with_no_margin_no_gap_hides_among_light_rows(rule):
    for raw in np.random.default_rng(0).normal(size=(30, 1, len(ROWS["X"]))):
        constraint = constraint_of("label", 0.01, raw, **rule)
        measured = constraint.at(raw).measure().unfairness
        assert measured == pytest.approx(constraint.reader.unfairness(raw), abs=1e-9)
