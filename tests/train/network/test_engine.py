"""Sparse rows, the store of compiled programs, forks, and the user's JAX settings."""

import gc
import subprocess
import sys
from functools import lru_cache

import jax
import numpy as np
import pytest
from jax.extend.backend import get_backend
from scipy import sparse

from fairipm import FairClassifier, FairRegressor, fairness_path
from fairipm._train.network import engine, rows
from tests.helpers import compilations, toy

FORK = """
import multiprocessing
import numpy as np
from fairipm import FairRegressor

X = np.random.default_rng(0).normal(size=(100, 2))

def work(method):
    try:
        getattr(FairRegressor(0, max_iter=1), method)(X, X[:, 0])
        print("trained", flush=True)
    except RuntimeError as error:
        print(error, flush=True)

def fork(method):
    child = multiprocessing.get_context("fork").Process(target=work, args=[method])
    child.start()
    child.join(30)
    child.kill()

fork("fit")
work("fit")
fork("fit")
fork("partial_fit")
"""


def one_hot(n_rows, levels):
    rng = np.random.default_rng(0)
    return sparse.csr_array(np.hstack([np.eye(n)[rng.integers(n, size=n_rows)] for n in levels]))


@pytest.mark.parametrize(
    ("levels", "revisited", "expected"),
    [
        ([2, 5, 300, 500], True, rows.SplitRows),
        ([2, 5, 300, 500], False, rows.DenseRows),
        ([4] * 200, True, rows.ResidentRows),
        ([40], True, rows.ResidentRows),
        ([2, 1100], False, rows.SplitRows),
    ],
)
def test_density_decides_whether_rows_are_expanded(levels, revisited, expected):
    X, width = one_hot(200, levels), sum(levels)
    served = rows.make_rows(X, np.zeros(width), np.ones(width), width, revisited=revisited)
    assert type(served) is expected


@pytest.mark.slow
@pytest.mark.parametrize("hidden", [(), (5, 5)])
def test_split_rows_give_the_dense_path(hidden):
    X, value, _, group = toy()
    X = sparse.hstack([X + np.array([0, 1e7, 0, 0]), one_hot(len(X), [3, 400])], format="csr")
    model = FairClassifier(hidden_layer_sizes=hidden, solver="sgd", max_iter=10, random_state=0)
    y, arguments = np.digitize(value, [0, 1]), {"sensitive_features": group, "fairness_weights": 2}
    split, dense = (fairness_path(model, form, y, **arguments) for form in (X, X.toarray()))
    for actual, expected in zip(split, dense, strict=True):
        np.testing.assert_allclose(actual.predict_proba(X), expected.predict_proba(X), atol=1e-4)


@pytest.mark.slow
def test_old_programs_are_freed_and_the_users_are_kept(monkeypatch):
    X, y, _, _ = toy()
    users = jax.jit(lambda x: x + 1)
    users(1.0)
    monkeypatch.setattr(engine, "_program", lru_cache(1)(engine._program.__wrapped__))
    alive = []
    for size in 17, 18, 19:
        FairRegressor(0, hidden_layer_sizes=(size,), max_iter=1).fit(X, y)
        gc.collect()
        alive.append(len(get_backend().live_executables()))
    assert alive[-1] <= alive[0]
    with compilations() as seen:
        users(1.0)
    assert not seen


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forking is only safe on Linux")
def test_a_fork_trains_unless_its_parent_has():
    output = subprocess.check_output([sys.executable, "-c", FORK], text=True, timeout=120)
    fresh_fork, parent, fit, partial_fit = output.splitlines()
    assert fresh_fork == parent == "trained"
    assert fit == partial_fit
    assert all(remedy in fit for remedy in ("spawn", "forkserver", "joblib"))


@pytest.mark.slow
def test_strict_dtype_promotion_gives_the_same_model():
    X, value, _, group = toy()
    y = np.digitize(value, [0, 1])

    def predictions():
        model = FairClassifier(max_iter=5, random_state=0).fit(X, y, sensitive_features=group)
        return model.partial_fit(X, y, sensitive_features=group).predict_proba(X)

    with jax.numpy_dtype_promotion("strict"):
        actual = predictions()
        assert jax.config.jax_numpy_dtype_promotion == "strict"
    np.testing.assert_array_equal(actual, predictions())
