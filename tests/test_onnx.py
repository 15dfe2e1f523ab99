"""Converted models, run on onnxruntime against their own predictions."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn import ensemble
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, TunedThresholdClassifierCV
from sklearn.multiclass import OneVsOneClassifier, OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import fairipm.onnx
from fairipm import (
    FairBoostingClassifier,
    FairBoostingRegressor,
    FairClassifier,
    FairnessWarning,
    FairRegressor,
    FairSearchCV,
    TreeBinEncoder,
)
from tests.data.test_design import applicants
from tests.helpers import toy

to_onnx = pytest.importorskip("skl2onnx").to_onnx
onnxmltools = pytest.importorskip("onnxmltools")
check_model = pytest.importorskip("onnx.checker").check_model
InferenceSession = pytest.importorskip("onnxruntime").InferenceSession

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


@pytest.mark.slow
@pytest.mark.parametrize("in_pipeline", [False, True])
@pytest.mark.parametrize("kind", [FairClassifier, FairRegressor])
def test_search(kind, in_pipeline):
    model = make_pipeline(TreeBinEncoder(4), kind(**SMALL)) if in_pipeline else kind(**SMALL)
    search = FairSearchCV(model, max_unfairness=0.9, fairness_weights=[0, 1], cv=2)
    search.fit(X, LABEL, sensitive_features=GROUP)
    assert_close(run(search, X)[0].ravel(), search.predict(X), np.float64)
    if kind is FairClassifier:
        assert_close(run(search, X, zipmap=False)[1], search.predict_proba(X), np.float64)


@pytest.mark.slow
def test_importing_leaves_skl2onnx_alone():
    code = "import sys, fairipm.onnx; print({'onnx', 'skl2onnx'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_without_skl2onnx_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "skl2onnx", None)
    with pytest.raises(ImportError, match=r"fairipm\[onnx\]"):
        fairipm.onnx.register()


WRAPPERS = {
    "calibrated": lambda m: CalibratedClassifierCV(m, cv=2),
    "calibrated pipeline": lambda m: CalibratedClassifierCV(
        make_pipeline(StandardScaler(), m), cv=2
    ),
    "calibrated search": lambda m: CalibratedClassifierCV(
        GridSearchCV(m, {"alpha": [0]}, cv=2), cv=2
    ),
    "one calibrator": lambda m: CalibratedClassifierCV(m, cv=2, ensemble=False),
    "voting": lambda m: ensemble.VotingClassifier(
        [("a", m), ("b", LogisticRegression())], voting="soft", flatten_transform=False
    ),
    "bagging": lambda m: ensemble.BaggingClassifier(m, 2, random_state=0),
    "boosting": lambda m: ensemble.AdaBoostClassifier(m, n_estimators=2, random_state=0),
    "stacking": lambda m: ensemble.StackingClassifier([("a", m)], cv=2),
    "one against the rest": OneVsRestClassifier,
    "one against one": OneVsOneClassifier,
}


@pytest.mark.parametrize("y", [LABEL, THIRD], ids=["two classes", "three"])
@pytest.mark.parametrize("name", WRAPPERS)
def test_wrappers_are_served_as_they_predict(name, y):
    rows = X.astype(np.float32)
    model = WRAPPERS[name](FairClassifier(hidden_layer_sizes=(8, 4), **SMALL)).fit(rows, y)
    graph = to_onnx(model, rows[:1], options={"zipmap": False}).SerializeToString()
    labels, probabilities = InferenceSession(graph).run(None, {"X": rows})
    np.testing.assert_array_equal(labels.ravel(), model.predict(rows))
    if hasattr(model, "predict_proba"):
        np.testing.assert_allclose(probabilities, model.predict_proba(rows), atol=1e-5)


def test_wrappers_that_skl2onnx_converts_wrongly_are_refused():
    rows, model = X.astype(np.float32), FairClassifier(hidden_layer_sizes=(8, 4), **SMALL)
    for inner in model, CalibratedClassifierCV(model, cv=2):
        with pytest.raises(ValueError, match="Convert its estimator_, and apply the threshold"):
            to_onnx(TunedThresholdClassifierCV(inner, cv=2).fit(rows, LABEL), rows[:1])
    calibrated = CalibratedClassifierCV(model, cv=2).fit(rows, LABEL)
    for method in "isotonic", "temperature":
        with pytest.raises(ValueError, match="only with method='sigmoid'"):
            to_onnx(make_pipeline(calibrated.set_params(method=method)), rows[:1])


@pytest.mark.parametrize("labels", LABELS)
def test_a_sigmoid_calibrator_agrees_in_float32_and_is_refused_in_float64(labels):
    rows = X.astype(np.float32)
    model = CalibratedClassifierCV(FairClassifier(**SMALL), cv=2).fit(rows, LABELS[labels])
    graph = to_onnx(model, rows[:1], options={"zipmap": False}).SerializeToString()
    served, probabilities = InferenceSession(graph).run(None, {"X": rows})
    np.testing.assert_array_equal(served.ravel(), model.predict(rows))
    np.testing.assert_allclose(probabilities, model.predict_proba(rows), atol=1e-5)
    with pytest.raises(ValueError, match="only for float32"):
        to_onnx(model, X[:1])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda m: m,
        lambda m: make_pipeline(StandardScaler(), m),
        lambda m: GridSearchCV(make_pipeline(TreeBinEncoder(4), m), {}, cv=2),
    ],
)
def test_a_sample_with_its_columns_in_another_order(wrap):
    table = pd.DataFrame(X, columns=["a", "b c", "d-e", "f"])
    model = wrap(FairClassifier(**SMALL)).fit(table, LABEL)
    runtime = InferenceSession(to_onnx(model, table.iloc[:1, ::-1]).SerializeToString())
    names = [each.name for each in runtime.get_inputs()]
    served = runtime.run(None, dict(zip(names, X.T[::-1, :, None], strict=True)))[0]
    np.testing.assert_array_equal(served, model.predict(table))
    with pytest.raises(ValueError, match="The sample has the columns 'g'"):
        to_onnx(model, table[:1].rename(columns={"f": "g"}))


def test_trees_on_thousands_of_levels_are_sent_to_the_lightgbm_file():
    table = pd.DataFrame({"postcode": [f"P{k % 2000}" for k in range(6000)]})
    model = FairBoostingRegressor(0, max_iter=2).fit(table, np.arange(6000) % 2.0)
    with pytest.raises(ValueError, match="save_model"):
        to_onnx(model, table[:1])


@depths
def test_an_offset_is_part_of_the_graph(hidden):
    table = pd.DataFrame(X).add_prefix("x")
    model = FairRegressor(loss="poisson", offset="x1", hidden_layer_sizes=hidden, **SMALL)
    model.fit(table, np.exp(VALUE / 4))
    assert_close(run(model, table)[0][:, 0], model.predict(table), np.float64)


@pytest.mark.parametrize("kind", [FairBoostingClassifier, FairBoostingRegressor])
@pytest.mark.filterwarnings("ignore:.*a category that fit never saw")
def test_trees_are_converted_through_their_booster(kind):
    table = (
        pd.DataFrame(GAPPY.astype(np.float32))
        .add_prefix("x")
        .assign(job=np.take(list("abc"), THIRD))
    )
    params = {"loss": "poisson"} if kind is FairBoostingRegressor else {}
    model = kind(0, max_iter=20, **params).fit(table, LABEL)
    with pytest.raises(ValueError, match="onnxmltools.convert_lightgbm"):
        to_onnx(model, X[:1])
    new = table.assign(job=table["job"].mask(np.arange(len(table)) % 9 == 0, "new"))
    rows = model.booster_input(new).astype(np.float32)
    shape = [("X", onnxmltools.convert.common.data_types.FloatTensorType([None, rows.shape[1]]))]
    graph = onnxmltools.convert_lightgbm(model.booster_, initial_types=shape, zipmap=False)
    served = InferenceSession(graph.SerializeToString()).run(None, {"X": rows})[-1]
    expected = model.predict(new)[:, None] if params else model.predict_proba(new)
    np.testing.assert_allclose(served, expected, atol=1e-5)


@pytest.mark.parametrize("max_bins", [None, 6])
@depths
def test_a_raw_table(hidden, max_bins):
    table, risk, y, _ = applicants(600)
    table = table.assign(base=risk / 4 - 0.2, job=table["job"].fillna(""))
    model = FairClassifier(hidden_layer_sizes=hidden, max_bins=max_bins, offset="base", **SMALL)
    model.fit(table, y)
    rows = table.astype({"job": object, "grade": object, "branch": int, "debt": np.float32})
    rows.loc[3, "job"], rows.loc[4, "branch"], rows.loc[5, "debt"] = "pilot", 11, np.nan
    with pytest.warns(FairnessWarning, match="had none in fit"):
        expected = model.predict_proba(rows.assign(debt=table["debt"].mask(rows["debt"].isna())))
    assert_close(run(model, rows, zipmap=False)[1], expected, np.float32)
    with pytest.raises(ValueError, match="reads text in the columns .3, 4."):
        to_onnx(model, np.zeros((1, 7)))


def test_every_spelling_that_fit_merged_is_served():
    jobs = pd.DataFrame({"job": np.array(["art", "art", "Art ", "trade"] * 25, dtype=object)})
    model = FairRegressor(0, hidden_layer_sizes=()).fit(jobs, [1.0, 1, 1, 5] * 25)
    (served,) = run(model, jobs)
    np.testing.assert_allclose(served[:, 0], model.predict(jobs), atol=1e-5)


def served(model, table):
    """Run a regressor's graph on a data frame."""
    session = InferenceSession(to_onnx(model, table[:1]).SerializeToString())
    feeds = {each.name: table[[each.name]].to_numpy() for each in session.get_inputs()}
    return session.run(None, feeds)[0][:, 0]


@pytest.mark.filterwarnings("ignore::fairipm.FairnessWarning")
@pytest.mark.parametrize("max_bins", [None, 4])
@pytest.mark.parametrize("hidden", [(), (4,)])
def test_special_and_far_values_and_missing_text(hidden, max_bins):
    rows = np.arange(len(X))
    table = pd.DataFrame(
        {
            "months": np.where(rows % 5, X[:, 0], -9.0),
            "amount": np.where(rows % 50, X[:, 1], 1e6),
            "job": pd.Series(np.take(["a", "b", ""], THIRD), dtype=object),
        }
    )
    model = FairRegressor(0, hidden_layer_sizes=hidden, max_bins=max_bins, max_iter=3)
    model.set_params(special_values={"months": [-9, -7]}).fit(table, X[:, 0] + X[:, 1] + THIRD)
    table.loc[:3, "months"], table.loc[4:6, "amount"] = -7, [1e9, 50, np.nan]
    np.testing.assert_allclose(served(model, table), model.predict(table), rtol=1e-6, atol=1e-6)


def test_a_category_called_none_is_refused():
    table = pd.DataFrame(
        {"cover": pd.Series(np.take(["None", "Full", "Part"], THIRD), dtype=object)}
    )
    model = FairRegressor(0, hidden_layer_sizes=(), max_iter=1).fit(table, X[:, 0])
    with pytest.raises(ValueError, match="'cover' have a category 'None'.*Rename"):
        to_onnx(model, table[:1])
