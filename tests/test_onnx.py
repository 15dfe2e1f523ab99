"""Converted models, run on onnxruntime against their own predictions."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from onnx.checker import check_model
from onnxruntime import InferenceSession
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import fairipm.onnx
from fairipm import FairClassifier, FairRegressor, FairSearchCV, TreeBinEncoder
from tests.helpers import toy

X, VALUE, LABEL, GROUP = toy()
GAPPY = np.where(np.arange(X.size).reshape(X.shape) % 12 < 2, np.nan, X)  # in two columns of four
THIRD = np.digitize(VALUE, [-1, 1])
LABELS = {
    "two integers": 10 * LABEL - 3,
    "booleans": LABEL == 1,
    "two strings": np.take(["no", "sí"], LABEL),
    "three integers": 2 * THIRD + 1,
    "three strings": np.take(["low", "mid", "high"], THIRD).astype(object),
}
SMALL = {"fairness_weight": 0, "max_iter": 20, "random_state": 0}
TOLERANCE = {np.float32: 1e-6, np.float64: 1e-12}

dtypes = pytest.mark.parametrize("dtype", [np.float32, np.float64])
depths = pytest.mark.parametrize("hidden", [(), (8, 4)])


@pytest.fixture(autouse=True)
def _register():
    fairipm.onnx.register()


def run(model, rows, **options):
    graph = to_onnx(model, rows[:1], options=options or None)
    check_model(graph, full_check=True)
    is_frame = isinstance(rows, pd.DataFrame)
    feed = {name: rows[[name]].to_numpy() for name in rows} if is_frame else {"X": rows}
    return InferenceSession(graph.SerializeToString()).run(None, feed)


def assert_close(actual, expected, dtype):
    np.testing.assert_allclose(actual, expected, rtol=TOLERANCE[dtype], atol=TOLERANCE[dtype])


@dtypes
@depths
@pytest.mark.parametrize("labels", LABELS)
def test_classifier(labels, hidden, dtype):
    rows = GAPPY.astype(dtype)
    model = make_pipeline(TreeBinEncoder(4), FairClassifier(hidden_layer_sizes=hidden, **SMALL))
    model.fit(rows, LABELS[labels])

    predicted, probabilities = run(model, rows, zipmap=False)
    np.testing.assert_array_equal(predicted, model.predict(rows))
    assert probabilities.dtype == dtype
    assert_close(probabilities, model.predict_proba(rows), dtype)

    predicted, maps = run(model, rows)
    np.testing.assert_array_equal(predicted, model.predict(rows))
    probabilities = [[row[label] for label in model.classes_.tolist()] for row in maps]
    assert_close(probabilities, model.predict_proba(rows), np.float32)  # all that ZipMap holds


def test_the_other_layouts_of_a_classifiers_output():
    model, rows = FairClassifier(**SMALL).fit(X, LABELS["three strings"]), X.astype(np.float32)
    _, *columns = run(model, rows, zipmap="columns")
    assert_close(np.transpose(columns), model.predict_proba(rows), np.float32)
    *_, classes = run(model, rows, zipmap=False, output_class_labels=True)
    np.testing.assert_array_equal(classes, model.classes_)


@dtypes
@depths
def test_regressor_with_a_large_offset(hidden, dtype):
    rows = (X + np.array([1e6, 0, 0, 0])).astype(dtype)
    model = FairRegressor(hidden_layer_sizes=hidden, **SMALL).fit(rows, VALUE)
    (predicted,) = run(model, rows)
    assert predicted.dtype == dtype
    np.testing.assert_allclose(predicted, model.predict(rows)[:, None], atol=1e-6)


def test_a_loss_with_a_log_link():
    model = FairRegressor(loss="poisson", hidden_layer_sizes=(), **SMALL).fit(X, np.exp(VALUE / 4))
    model.loss = "squared_error"  # which changes nothing until the next fit
    expected = np.exp(X @ model.coefs_[0] + model.intercepts_[0])
    assert_close(run(model, X)[0], expected, np.float64)


@dtypes
@pytest.mark.parametrize(
    "rows",
    [X, GAPPY, X[:, :1], np.ones((len(X), 1)), np.c_[np.full(len(X), np.nan), X]],
    ids=["complete", "gaps", "one column", "no splits", "all missing"],
)
def test_encoder(rows, dtype):
    encoder, rows = TreeBinEncoder(5).fit(rows, VALUE), rows.astype(dtype)
    np.testing.assert_array_equal(run(encoder, rows)[0], encoder.transform(rows), strict=True)


def test_a_threshold_between_neighbouring_float32_values():
    rows = np.float32([[2**23 + 1], [2**23 + 2]])
    encoder = TreeBinEncoder().fit(rows, [0, 1])
    assert np.float32(encoder.thresholds_[0][0]) == rows[1, 0]
    assert run(encoder, rows)[0].tolist() == [[-1, 0], [1, 1]]


@dtypes
def test_encoder_between_other_steps(dtype):
    steps = StandardScaler(), TreeBinEncoder(4), StandardScaler(), FairRegressor(**SMALL)
    rows = GAPPY.astype(dtype)
    model = make_pipeline(*steps).fit(rows, VALUE)
    np.testing.assert_allclose(run(model, rows)[0][:, 0], model.predict(rows), atol=1e-5)


@dtypes
@pytest.mark.parametrize("with_text", [False, True])
def test_data_frames(with_text, dtype):
    frame, encoder = pd.DataFrame(GAPPY.astype(dtype), columns=list("abcd")), TreeBinEncoder(4)
    if with_text:
        frame["job"] = pd.Series(np.take(["cook", "nurse"], GROUP), dtype=object)
        encoder = make_column_transformer((OneHotEncoder(), ["job"]), (encoder, list("abcd")))
    model = make_pipeline(encoder, FairClassifier(**SMALL)).fit(frame, LABEL)
    assert_close(run(model, frame, zipmap=False)[1], model.predict_proba(frame), np.float32)


@depths
@pytest.mark.parametrize("kind", [FairClassifier, FairRegressor])
def test_a_row_that_python_refuses_gives_nan(kind, hidden):
    model = make_pipeline(TreeBinEncoder(4), kind(hidden_layer_sizes=hidden, **SMALL)).fit(X, LABEL)
    options = {"zipmap": False} if kind is FairClassifier else {}
    out = run(model, GAPPY, **options)[-1]
    np.testing.assert_array_equal(np.isnan(out).all(axis=1), np.isnan(GAPPY).any(axis=1))


@pytest.mark.parametrize("in_pipeline", [False, True])
@pytest.mark.parametrize("kind", [FairClassifier, FairRegressor])
def test_search(kind, in_pipeline):
    model = make_pipeline(TreeBinEncoder(4), kind(**SMALL)) if in_pipeline else kind(**SMALL)
    search = FairSearchCV(model, max_unfairness=0.9, fairness_weights=[0, 1], cv=2)
    search.fit(X, LABEL, sensitive_features=GROUP)
    assert_close(run(search, X)[0].ravel(), search.predict(X), np.float64)
    if kind is FairClassifier:
        assert_close(run(search, X, zipmap=False)[1], search.predict_proba(X), np.float64)


def test_importing_leaves_skl2onnx_alone():
    code = "import sys, fairipm.onnx; print({'onnx', 'skl2onnx'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_without_skl2onnx_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "skl2onnx", None)
    with pytest.raises(ImportError, match=r"fairipm\[onnx\]"):
        fairipm.onnx.register()
