"""Compilation, progress, threads and interruption."""

import inspect
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from sklearn.model_selection import GridSearchCV

from fairipm import FairBoostingRegressor, FairClassifier, FairRegressor
from fairipm._train.network import engine
from tests.helpers import compilations, toy


def test_a_grid_compiles_once():
    X, _, y, group = toy(1003)
    model = FairClassifier(hidden_layer_sizes=(11,), max_iter=20, random_state=0)
    with compilations() as seen:
        grid = {"fairness_weight": [0, 1, 3], "alpha": [0, 0.01]}
        GridSearchCV(model, grid, cv=5).fit(X, y, sensitive_features=group)
        model.fit(X[:200, :3], y[:200], sensitive_features=group[:200], sample_weight=1.0 + y[:200])
    assert len(seen) == 1


@pytest.mark.slow
def test_a_stream_costs_few_compilations_and_few_calls(monkeypatch):
    X, y, _, group = toy(40_000, shares=(0.95, 0.05))
    calls, run_chunk = [], engine._run_chunk
    monkeypatch.setattr(engine, "_run_chunk", lambda *args: calls.append(1) or run_chunk(*args))
    model = FairRegressor(hidden_layer_sizes=(13,), batch_size=4, random_state=0)
    with compilations() as seen:
        for rows in np.array_split(np.arange(40_000), 3):
            model.partial_fit(X[rows], y[rows], sensitive_features=group[rows])
    assert 1 <= len(seen) <= 4
    assert len(calls) < model.n_iter_ / 30


def test_full_and_partial_chunks_of_a_stream_share_a_compilation():
    X, y, _, group = toy(40_000)
    model = FairRegressor(hidden_layer_sizes=(14,), random_state=0)
    with compilations() as seen:
        model.partial_fit(X, y, sensitive_features=group)
    assert len(seen) == 1


@pytest.mark.slow
def test_strict_and_64_bit_jax_settings_give_the_same_model():
    X, value, _, group = toy()
    y, model = np.digitize(value, [0, 1]), FairClassifier(max_iter=5, random_state=0)
    expected = model.fit(X, y, sensitive_features=group).predict_proba(X)
    with jax.enable_x64(True), jax.numpy_rank_promotion("raise"):
        actual = model.fit(X, y, sensitive_features=group).predict_proba(X)
        model.partial_fit(X, y, sensitive_features=group)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert jax.config.jax_default_matmul_precision is None


def test_two_fits_at_once_in_threads():
    X, y, _, group = toy()

    def fit(seed):
        return FairRegressor(random_state=seed).fit(X, y, sensitive_features=group).predict(X)

    with ThreadPoolExecutor(2) as pool:
        np.testing.assert_array_equal(list(pool.map(fit, range(4))), [fit(s) for s in range(4)])


@pytest.fixture
def _interruptible():
    """A shell's background job starts with Ctrl-C ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("_interruptible")
def test_ctrl_c_stops_a_fit_and_keeps_the_previous_model(monkeypatch):
    X, y, _, group = toy()
    model = FairRegressor(random_state=0).fit(X, y, sensitive_features=group)
    before, calls, run_chunk = model.predict(X), [], engine._run_chunk

    def interrupted(*args):
        calls.append(1)
        if len(calls) == 3:
            threading.Thread(target=signal.raise_signal, args=[signal.SIGINT]).start()
        return run_chunk(*args)

    monkeypatch.setattr(engine, "_run_chunk", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.set_params(max_iter=10**6).fit(X[:, :2], -y, sensitive_features=group)
    assert len(calls) < 10
    np.testing.assert_array_equal(model.predict(X), before)


@pytest.mark.parametrize("kind", [FairRegressor, FairBoostingRegressor])
def test_verbose_shows_a_bar(kind, capsys):
    X, y, _, group = toy()
    kind(random_state=0).fit(X, y, sensitive_features=group)
    assert capsys.readouterr() == ("", "")
    kind(random_state=0, verbose=True).fit(X, y, sensitive_features=group)
    assert capsys.readouterr().err.endswith("] 100%\n")


class Watcher:
    def __init__(self, stop_after=None):
        self.stop_after, self.epochs = stop_after, []

    def setup(self, estimator, context):
        pass

    teardown = on_fit_task_begin = setup

    def on_fit_task_end(self, estimator, context, *, fitted_estimator=None):
        if context.task_name == "epoch":
            self.epochs.append(fitted_estimator.n_iter_)
        return len(self.epochs) == self.stop_after


def test_callbacks_watch_and_stop_without_changing_the_model():
    callback = pytest.importorskip("sklearn.callback", reason="callbacks need scikit-learn 1.9")
    X, y, _, group = toy()

    class Watching(Watcher, callback.FitCallback):
        pass

    def fit(*callbacks):
        model = FairRegressor(max_iter=20, random_state=0).set_callbacks(*callbacks)
        return model.fit(X, y, sensitive_features=group)

    def logged(estimator, X, y):
        scores.append(estimator.score(X, y))
        return {"r2": scores[-1]}

    scoring = next(iter(inspect.signature(callback.ScoringMonitor).parameters))  # renamed in 1.10
    watcher, monitor, scores = Watching(), callback.ScoringMonitor(**{scoring: logged}), []
    watched = fit(watcher, monitor, callback.ProgressBar())
    np.testing.assert_array_equal(watched.predict(X), fit().predict(X))
    assert watcher.epochs == list(range(1, 21))
    assert scores[-1] == watched.score(X, y)
    assert fit(Watching(stop_after=15)).n_iter_ == 15
