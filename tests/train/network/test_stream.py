import pickle

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone

from fairipm import FairClassifier, FairnessWarning, FairRegressor, Grouping
from fairipm.datasets import make_max_affine
from fairipm.metrics import kernel_unfairness, kolmogorov_unfairness
from tests.helpers import ESTIMATORS, scores, toy, toy_for


def feed(model, X, y, group, cuts=(), reload=False, **declared):
    for rows in np.split(np.arange(len(y)), cuts):
        model.partial_fit(X[rows], y[rows], sensitive_features=group[rows], **declared)
        model = pickle.loads(pickle.dumps(model)) if reload else model
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "criterion", "solver"),
    [
        (FairRegressor, "statistical_parity", "adam"),
        (FairRegressor, "risk_parity", "sgd"),
        (FairClassifier, "equalized_odds", "adam"),
        (FairClassifier, "equal_opportunity", "adam"),
    ],
)
def test_cuts_and_reloads_do_not_change_the_model(kind, criterion, solver):
    X, y, group = toy_for(kind, n=500, shares=(0.4, 0.35, 0.25))
    declared = {
        "group_labels": [2, 1, 0],
        **({"classes": [0, 1]} if kind is FairClassifier else {}),
    }
    model = kind(
        criterion=criterion, solver=solver, standardize=False, batch_size=4, random_state=0
    )
    whole = feed(clone(model), X, y, group, **declared)
    assert whole.n_iter_ > 1
    for cuts in [3, 50, 51, 333], range(1, 500):
        cut = feed(clone(model), X, y, group, list(cuts), reload=True, **declared)
        np.testing.assert_array_equal(scores(cut, X), scores(whole, X))
        assert cut.loss_curve_ == whole.loss_curve_


@pytest.mark.slow
@pytest.mark.parametrize("width", [4, 1100])
def test_sparse_chunks_give_the_dense_model(width):
    X, y, _, group = toy(200)
    X = np.pad(X * (X > 0), [(0, 0), (0, width - 4)])
    model = FairRegressor(batch_size=16, solver="sgd", random_state=0)
    dense = feed(clone(model), X, y, group, [70, 71])
    np.testing.assert_allclose(
        feed(model, sparse.csr_array(X), y, group, [70, 71]).predict(X), dense.predict(X), atol=1e-5
    )


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_a_stream_learns_a_fair_model_in_constant_memory(kind):
    X, y, group = toy_for(kind, n=40_000)
    free, fair = (feed(kind(w, random_state=0), X, y, group, [20_000]) for w in (0, 10))
    assert free.score(X, y) > 0.85
    before, after = (
        kernel_unfairness(y, scores(m, X), sensitive_features=group) for m in (free, fair)
    )
    assert after < before / 4
    size = len(pickle.dumps(fair))
    assert len(pickle.dumps(feed(fair, X, y, group))) < size + 4000 < 20_000


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*collapsed")  # as the biased model does
def test_small_unbiased_batches_beat_biased_ones():
    objectives = np.zeros(2)
    for seed in range(10):
        X, y, group = make_max_affine(8000, random_state=seed)
        for unbiased in False, True:
            model = FairRegressor(
                2,
                hidden_layer_sizes=(20,),
                batch_size=4,
                learning_rate=0.01,
                alpha=0,
                unbiased=unbiased,
                random_state=seed,
            )
            prediction = feed(model, X[:4000], y[:4000], group[:4000]).predict(X[4000:])
            distance = kernel_unfairness(None, prediction, sensitive_features=group[4000:])
            objectives[int(unbiased)] += np.mean((prediction - y[4000:]) ** 2) + 2 * distance**2
    assert objectives[1] < objectives[0] / 2


def test_a_stream_continues_a_fit_and_a_fit_starts_afresh():
    X, y, _, group = toy()
    X, y = X * 50 + 1000, y * 9 + 77
    model = FairRegressor(random_state=0, learning_rate=0.01).fit(X, y, sensitive_features=group)
    fitted = model.predict(X)
    feed(model.set_params(learning_rate=1e-7), X, y, group)
    assert model.n_iter_ == 6
    np.testing.assert_allclose(model.predict(X), fitted, atol=1e-3)
    model.set_params(learning_rate=0.01).fit(X, y, sensitive_features=group)
    np.testing.assert_array_equal(model.predict(X), fitted)


def test_before_the_first_batch_closes():
    model = FairClassifier(standardize=False)
    model.partial_fit(
        [[1.0]],
        ["b"],
        sensitive_features=[("f", 1)],
        classes=["b", "a"],
        group_labels=[("f", 1), ("m", 1)],
    )
    assert model.n_iter_ == 0
    assert model.predict_proba([[3.0]]).tolist() == [[0.5, 0.5]]


@pytest.mark.parametrize(
    ("params", "declared", "message"),
    [
        ({}, {"group_labels": [0, 1]}, "classes="),
        ({}, {"classes": [0, 1]}, "group_labels="),
        ({}, {"classes": [0, 1], "group_labels": [0, 1]}, "standardize=False"),
    ],
)
def test_a_small_first_call_says_what_to_pass(params, declared, message):
    model = FairClassifier(**params)
    with pytest.raises(ValueError, match=message):
        model.partial_fit([[1.0]], [1], sensitive_features=[0], **declared)
    assert vars(model) == vars(FairClassifier(**params))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sensitive_features": np.arange(400) % 3}, "unseen group.* 2"),
        ({"sensitive_features": None}, "needs sensitive_features"),
        ({"y": np.arange(400) % 3}, "unseen label.* 2"),
        ({"X": np.ones((400, 3))}, "3 features"),
        ({"X": [[0, 1e30, 0, 0]], "y": [0], "sensitive_features": [0]}, "Column 1 of X.*too large"),
        ({"classes": [0, 1, 2]}, "classes differs"),
        ({"group_labels": [0, 5]}, "group_labels differs"),
    ],
)
def test_a_rejected_chunk_changes_nothing(change, message):
    X, _, y, group = toy()
    model = feed(FairClassifier(random_state=0), X, y, group)
    before = pickle.dumps(model)
    with pytest.raises(ValueError, match=message):
        model.partial_fit(**{"X": X, "y": y, "sensitive_features": group, **change})
    assert pickle.dumps(model) == before


def test_a_changed_network_is_refused():
    X, y, _, group = toy()
    model = feed(FairRegressor(), X, y, group).set_params(hidden_layer_sizes=(3,))
    with pytest.raises(ValueError, match="hidden_layer_sizes"):
        feed(model, X, y, group)


def test_a_group_that_stops_arriving():
    X, y, _, group = toy(30_000)
    model = feed(FairRegressor(random_state=0), X[:64], y[:64], group[:64])
    with pytest.warns(FairnessWarning, match="waiting for two rows of group 1"):
        feed(model, X, y, 0 * group)
    with pytest.raises(ValueError, match="group 1.*cap"):
        feed(model, X, y, 0 * group)
    assert feed(model, X[:50], y[:50], group[:50]).n_iter_ == 2


def test_a_column_that_outgrows_the_first_chunk():
    X, y, _, group = toy()
    model = feed(FairRegressor(random_state=0), X * [1, 1, 0, 1], y, group)
    with pytest.warns(FairnessWarning, match="Column 2 of X.*far beyond"):
        feed(model, X * [1, 1, 5e4, 1], y, group)


def test_an_outlier_is_survived_however_the_stream_is_cut():
    X, y, _, group = toy(320)
    X[200, 1] = 1e5
    model = FairRegressor(standardize=False, batch_size=16, random_state=0)
    whole, cut = (feed(clone(model), X, y, group, cuts) for cuts in ([], range(16, 320, 16)))
    np.testing.assert_array_equal(whole.predict(X), cut.predict(X))


@pytest.mark.parametrize(
    ("grouping", "controlled", "name"),
    [
        (None, True, "control_features"),
        (Grouping(min_size=5), False, "min_size"),
        (Grouping("separate"), False, "separate attributes"),
        (Grouping({"group": {"a": 0, "b": 1}}), False, "probabilities"),
    ],
)
def test_what_a_stream_cannot_train_without_bias_is_refused_by_name(grouping, controlled, name):
    X, y, _, group = toy()
    metadata = {"control_features": X[:, 3] > 0} if controlled else {}
    model = FairRegressor(grouping=grouping)
    with pytest.raises(ValueError, match=f"partial_fit.*{name}"):
        model.partial_fit(X, y, sensitive_features=np.c_[group, 1 - group], **metadata)


@pytest.mark.slow
def test_a_stream_takes_a_reference_and_missing_groups():
    X, y, _, group = toy(30_000, shares=(0.4, 0.3, 0.3))
    grouping = Grouping(reference=0, missing="ignore")
    model = FairRegressor(
        20, grouping=grouping, hidden_layer_sizes=(), batch_size=32, random_state=0
    )
    feed(model, X, y, np.where(X[:, 3] > 0, group, np.nan), cuts=[999, 20_000])
    X, y, _, group = toy(30_000, seed=1, shares=(0.4, 0.3, 0.3))
    assert kolmogorov_unfairness(y, model.predict(X), sensitive_features=group) < 0.1  # from 0.7
    assert model.score(X, y) > 0.2


def test_a_stream_does_not_continue_a_fit_that_had_controls():
    X, y, _, group = toy()
    model = FairRegressor(max_iter=2).fit(
        X, y, sensitive_features=group, control_features=X[:, 3] > 0
    )
    with pytest.raises(ValueError, match="had control_features"):
        model.partial_fit(X, y, sensitive_features=group)
