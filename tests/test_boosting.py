"""The boosted-tree estimators."""

import pickle
import subprocess
import sys
from datetime import date

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pytest
import skops.io
from scipy import sparse, special, stats
from sklearn.base import clone, is_classifier
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.exceptions import NotFittedError
from threadpoolctl import threadpool_limits

from fairipm import (
    FairBoostingClassifier,
    FairBoostingRegressor,
    FairnessWarning,
    Grouping,
    fairness_path,
)
from fairipm._data.problem import Data, Metadata
from fairipm._estimators.base import PreparedEstimator
from fairipm._train.trees import backend
from fairipm._train.trees.smoothing import Smoother

TASKS = ["binary", "multiclass", "squared_error", "poisson", "gamma", "tweedie"]
every_task = pytest.mark.parametrize("task", TASKS)
quiet = pytest.mark.filterwarnings("ignore::fairipm.FairnessWarning")


def data(task="binary", n=600, seed=0):
    """Return X, y and groups. The first column gives the group away, and the last is noise."""
    rng = np.random.default_rng(seed)
    group = (rng.random(n) < 0.4).astype(int)
    X = rng.normal(size=(n, 4))
    X[:, 0] += 1.5 * group - 0.6
    value = X[:, 0] + X[:, 1] + 0.5 * X[:, 1] * X[:, 2] + 0.5 * rng.normal(size=n)
    mean = np.exp(value / 2)
    y = {
        "binary": (value > 0).astype(int),
        "multiclass": np.digitize(value, [-0.7, 0.7]),
        "squared_error": 1000 + 50 * value,
        "poisson": rng.poisson(3 * mean),
        "gamma": 200 * mean * rng.gamma(5, size=n),
        "tweedie": 100 * rng.gamma(rng.poisson(2 * mean)),
    }[task]
    return X, y, group


def table(task="binary", n=600):
    X, y, group = data(task, n)
    frame = pd.DataFrame(
        {
            "debt ratio": np.where(X[:, 3] > 1, np.nan, X[:, 0]),
            'job: {"kind"}': np.array(["nurse", "clerk", "smith"])[np.digitize(X[:, 1], [-1, 0])],
            "debt_ratio": X[:, 2] > 0,
            "années, [n]": (3 * X[:, 2]).astype(int),
        }
    )
    frame.iloc[::17, 1] = None
    return frame, y, group


def make(task="binary", fairness_weight=3, **params):
    params = {"max_iter": 25, "learning_rate": 0.2, "random_state": 0, **params}
    if task in ("binary", "multiclass"):
        return FairBoostingClassifier(fairness_weight, **params)
    return FairBoostingRegressor(fairness_weight, loss=task, **params)


def fit(model, X, y, group, **metadata):
    return model.fit(X, y, sensitive_features=group, **metadata)


def scores(model, X):
    if not is_classifier(model):
        return model.predict(X)
    proba = model.predict_proba(X)
    return proba[:, 1] if proba.shape[1] == 2 else proba


def ks(values, group):
    return stats.ks_2samp(values[group == 0], values[group == 1], method="asymp").statistic


def with_categories(frame):
    return frame.astype({frame.columns[1]: "category"})


def run_python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout


# What is learnt.


@pytest.mark.parametrize("task", ["binary", "squared_error"])
def test_parameters_mean_what_they_do_in_scikit_learn(task):
    X, y, _ = data(task)
    X = X.round()  # so that both find the same bins
    params = {"max_iter": 10, "learning_rate": 0.3, "max_leaf_nodes": 4, "min_samples_leaf": 1}
    params["l2_regularization"] = 30
    peer = HistGradientBoostingClassifier if task == "binary" else HistGradientBoostingRegressor
    with threadpool_limits(1):
        expected = scores(peer(**params).fit(X, y), X)
    np.testing.assert_allclose(scores(make(task, 0, **params).fit(X, y), X), expected, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "criterion"),
    [("binary", "equal_opportunity")]
    + [(t, c) for t in TASKS for c in ("statistical_parity", "equalized_odds", "risk_parity")],
)
@quiet
def test_training_neither_oscillates_nor_collapses(task, criterion):
    X, y, group = data(task, 1500)
    model = make(task, criterion=criterion, max_iter="auto", learning_rate="auto")
    path = fairness_path(model, X, y, sensitive_features=group, fairness_weights=[0, 10, 150])
    free = path[0]
    for fair in path[1:]:
        losses, penalties = np.array(fair.loss_curve_), np.array(fair.penalty_curve_)
        objective = losses + fair.fairness_weight * penalties
        unpenalised = free.loss_curve_[-1] + fair.fairness_weight * free.penalty_curve_[-1]
        # Under risk parity the unpenalised model is already near the best.
        assert objective[-1] < unpenalised or criterion == "risk_parity"
        at_full_strength = objective[fair.n_iter_ // 2 :]
        assert (at_full_strength < 1.03 * np.minimum.accumulate(at_full_strength)).all()
        assert losses[-1] < 0.9 * losses[0]
    assert path[1].penalty_curve_[-1] < 0.5 * free.penalty_curve_[-1]
    assert path[2].penalty_curve_[-1] < free.penalty_curve_[-1]


@pytest.mark.parametrize("kernel", ["energy", "gaussian", "laplacian"])
@pytest.mark.parametrize("fairness_weight", [30, 150])
def test_new_rows_are_treated_fairly(kernel, fairness_weight):
    model = FairBoostingClassifier(fairness_weight, kernel=kernel, random_state=0)
    fit(model, *data(n=3000))
    X, y, group = data(n=5000, seed=1)
    assert ks(scores(model, X), group) < 0.09  # 0.38 with no penalty
    assert model.score(X, y) > 0.68


@pytest.mark.parametrize("how", ["few known", "probabilities", "controls", "separate", "crossed"])
def test_every_grouping_lowers_the_true_gap(how):
    X, y, group = data(n=3000)
    rng = np.random.default_rng(1)
    p = special.expit(2 * (2 * group + rng.normal(size=3000)) - 2 + special.logit(0.4))
    other = rng.integers(3, size=3000)
    groups, grouping = {
        "few known": (np.where(p[::-1] < 0.03, group, np.nan), Grouping(missing="ignore")),
        "probabilities": (np.c_[1 - p, p], Grouping({"group": {"a": 0, "b": 1}})),
        "controls": (group, None),
        "separate": (np.c_[other, group], Grouping("separate")),
        "crossed": (np.c_[other, group], None),
    }[how]
    model = make("binary", 20, grouping=grouping, max_iter=50)
    fit(model, X, y, groups, control_features=other if how == "controls" else None)
    X, y, group = data(n=5000, seed=1)
    assert ks(scores(model, X), group) < 0.12  # 0.38 with no penalty
    assert model.score(X, y) > 0.68


def test_smoothing_keeps_trees_from_memorising_a_small_group():
    def sample(n, seed):
        rng = np.random.default_rng(seed)
        group, X = rng.random(n) < 0.08, rng.normal(size=(n, 12))
        X[:, 0] += group
        return X, X[:, 0] + X[:, 1] + rng.normal(size=n) > 0, group

    X, _, group = sample(30_000, 1)
    gaps = {}
    for smooth in False, True:
        model = make("binary", 30, smooth_groups=smooth, max_iter=100, max_leaf_nodes=16)
        gaps[smooth] = ks(scores(fit(model, *sample(4000, 0)), X), group)
    assert gaps[True] < 0.6 * gaps[False]


@quiet
def test_an_attribute_of_many_groups_is_not_smoothed():
    X, y, _ = data()
    group = np.arange(len(y)) % 33
    a, b = (fit(make(smooth_groups=smooth), X, y, group) for smooth in (True, False))
    np.testing.assert_array_equal(scores(a, X), scores(b, X))


@pytest.mark.parametrize("task", ["poisson", "gamma", "tweedie"])
def test_weighted_totals_match_under_a_log_link(task):
    X, y, group = data(task)
    weights = np.random.default_rng(0).exponential(size=len(y))
    prediction = fit(make(task, 20), X, y, group, sample_weight=weights).predict(X)
    assert prediction.min() > 0
    assert prediction @ weights == pytest.approx(y @ weights, rel=1e-4)


@pytest.mark.parametrize("task", ["squared_error", "gamma"])
def test_units_of_the_target_and_the_weights_do_not_matter(task):
    X, y, group = data(task)
    weights = np.random.default_rng(0).integers(1, 4, len(y))
    small = fit(make(task), X, y, group, sample_weight=weights)
    large = fit(make(task), X, 2.0**40 * y, group, sample_weight=1024 * weights)
    np.testing.assert_allclose(large.predict(X), 2.0**40 * small.predict(X), rtol=1e-5)


@every_task
@quiet
def test_constant_features_and_tiny_data_give_the_best_constant(task):
    X, y, group = data(task)
    for rows, features in (slice(None), np.ones_like(X)), (slice(12), X):
        model = fit(make(task), features[rows], y[rows], group[rows])
        best = np.bincount(y[rows]) / len(y[rows]) if task == "multiclass" else y[rows].mean()
        np.testing.assert_allclose(scores(model, X) / best, 1, rtol=1e-5)
        assert not model.feature_importances_.any()


def test_curves_and_importances():
    X, y, group = data()
    with pytest.raises(NotFittedError):
        _ = make().feature_importances_
    model = fit(make(), X, y, group)
    proba = scores(model, X)
    assert len(model.loss_curve_) == len(model.penalty_curve_) == model.n_iter_ == 25
    assert model.loss_curve_[-1] == pytest.approx(-np.log(np.where(y, proba, 1 - proba)).mean())
    distance = stats.energy_distance(proba[group == 0], proba[group == 1])
    assert model.penalty_curve_[-1] == pytest.approx(distance**2, rel=0.01)
    assert model.feature_importances_.sum() == pytest.approx(1)
    assert model.feature_importances_.argmin() == 3  # the noise


# Constraints.


@pytest.mark.parametrize("fairness_weight", [0, 100])
@pytest.mark.parametrize("task", ["binary", "squared_error", "poisson"])
def test_monotonic_constraints_hold_exactly(task, fairness_weight):
    X, y, group = table(task)
    signs = {"debt ratio": 1, "années, [n]": -1}
    model = fit(make(task, fairness_weight, monotonic_cst=signs), X, y, group)
    for name, sign in signs.items():
        sweep = [scores(model, X[:60].assign(**{name: v})) for v in np.linspace(-4, 4, 12)]
        assert (sign * np.diff(sweep, axis=0)).min() >= 0
    assert np.ptp(scores(model, X)) > 0.1


def test_monotonic_refers_to_the_positive_class():
    X, y, group = data()
    model = make(monotonic_cst=[0, 1, 0, 0], pos_label="approved")
    fit(model, X, np.where(y, "approved", "refused"), group)
    proba = model.predict_proba(np.linspace(-3, 3, 30)[:, None] * [0, 1, 0, 0])[:, 0]
    assert np.diff(proba).min() >= 0
    assert proba[-1] > proba[0] + 0.5


def test_an_ordered_categorical_is_ranked_only_under_a_constraint():
    levels = ["low", "middle", "high", "top"]
    codes = np.arange(400) % 4
    X = pd.DataFrame({"grade": pd.Categorical.from_codes(codes, levels, ordered=True)})
    y = np.array([0.0, 2, 1, 3])[codes]
    free = make("squared_error", 0).fit(X, y)
    np.testing.assert_allclose(free.predict(X[:4]), [0, 2, 1, 3], atol=0.05)
    for frame in X, pl.DataFrame({"grade": X["grade"].tolist()}, {"grade": pl.Enum(levels)}):
        ranked = make("squared_error", 0, monotonic_cst={"grade": 1}).fit(frame, y)
        np.testing.assert_allclose(ranked.predict(X[:4].astype(str)), [0, 1.5, 1.5, 3], atol=0.05)
        np.testing.assert_array_equal(ranked.booster_.predict(X), ranked.predict(frame))


@pytest.mark.parametrize(
    ("constraint", "allowed"),
    [
        ("no_interactions", [{0}, {1}, {2}, {3}]),
        ("pairwise", [{a, b} for a in range(4) for b in range(a)]),
        ([["a", 2]], [{0, 2}, {1, 3}]),
    ],
)
def test_interaction_constraints_hold_exactly(constraint, allowed):
    def branches(node, above):
        if "split_feature" not in node:
            return [above]
        above = above | {node["split_feature"]}
        return branches(node["left_child"], above) + branches(node["right_child"], above)

    X, y, group = data()
    X = pd.DataFrame(X, columns=list("abcd"))
    model = fit(make("binary", 30, interaction_cst=constraint, max_leaf_nodes=12), X, y, group)
    trees = model.booster_.dump_model()["tree_info"]
    found = [branch for tree in trees for branch in branches(tree["tree_structure"], set())]
    assert all(any(branch <= each for each in allowed) for branch in found)
    assert max(map(len, found)) == len(allowed[0])
    assert {0, 1} <= set().union(*found)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"monotonic_cst": {"age": 1}}, "monotonic_cst holds 'age'"),
        ({"monotonic_cst": [1, 0]}, "each of the 4 columns"),
        ({"monotonic_cst": [2, 0, 0, 0]}, "only 1 .increasing"),
        ({"monotonic_cst": [0, 1, 0, 0]}, "job.*no order"),
        ({"monotonic_cst": [1, 0, 0, 0]}, "needs two classes"),
        ({"interaction_cst": "none"}, "interaction_cst must be"),
        ({"interaction_cst": ["debt ratio"]}, "list of lists"),
        ({"interaction_cst": [[0, 9]]}, "interaction_cst holds 9"),
        ({"smooth_groups": "yes"}, "smooth_groups"),
        ({"learning_rate": 0}, "learning_rate"),
        ({"max_iter": 10**9}, "max_iter must be at most"),
        ({"max_leaf_nodes": 1}, "max_leaf_nodes"),
        ({"max_depth": 0}, "max_depth"),
        ({"min_samples_leaf": 0.5}, "min_samples_leaf"),
        ({"l2_regularization": -1}, "l2_regularization"),
        ({"max_features": 2}, "max_features"),
        ({"n_jobs": 0}, "n_jobs"),
    ],
)
def test_bad_parameters_are_named(params, message):
    with pytest.raises(ValueError, match=message):
        fit(make(**params), *table("multiclass"))


def test_depth_alone_can_limit_the_trees():
    model = fit(make(max_leaf_nodes=None, max_depth=3, min_samples_leaf=2), *data())
    assert max(tree["num_leaves"] for tree in model.booster_.dump_model()["tree_info"]) == 8


def test_divergence_is_an_error():
    with pytest.raises(ValueError, match="diverged.*learning_rate"):
        make("squared_error", 0, learning_rate=50).fit(*data("squared_error")[:2])


# Tables.

CONTAINERS = {
    "category": with_categories,
    "reordered": lambda X: X.astype(
        {X.columns[1]: pd.CategoricalDtype(["smith", "unused", "nurse", "clerk"], ordered=True)}
    ),
    "objects": lambda X: X.astype(object),
    "nullable": lambda X: X.convert_dtypes(),
    "nullable objects": lambda X: X.convert_dtypes().to_numpy(),
    "arrow": lambda X: X.convert_dtypes(dtype_backend="pyarrow"),
    "dictionary": lambda X: (
        pl.from_pandas(with_categories(X)).to_arrow().to_pandas(types_mapper=pd.ArrowDtype)
    ),
    "polars": pl.from_pandas,
    "polars categorical": lambda X: pl.from_pandas(with_categories(X)),
    "array": lambda X: X.to_numpy(),
    "lists": lambda X: X.to_numpy().tolist(),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_gives_the_same_model(container):
    X, y, group = table()
    other, reference = CONTAINERS[container](X), fit(make(), X, y, group)
    assert reference.feature_importances_.all()
    np.testing.assert_array_equal(scores(fit(make(), other, y, group), other), scores(reference, X))


@pytest.mark.parametrize("form", [sparse.csr_array, sparse.csc_matrix, sparse.coo_array])
def test_sparse_matrices_give_the_same_model(form):
    X, y, group = data()
    X[np.abs(X) < 0.7], X[::30, 1] = 0, np.nan
    dense, other = (fit(make(criterion="equalized_odds"), each, y, group) for each in (X, form(X)))
    np.testing.assert_allclose(scores(other, form(X)), scores(dense, X))


@quiet
def test_an_unseen_category_counts_as_missing():
    X, y, group = table()
    model, job = fit(make(), X, y, group), X.columns[1]
    unseen, *missing = (scores(model, X.assign(**{job: v})) for v in ("pilot", None, np.nan))
    np.testing.assert_array_equal(missing, [unseen, unseen])


def test_categories_that_are_numbers_are_matched_by_value():
    X = pd.DataFrame({"zip": pd.Categorical(np.tile([90210, -5, 10001], 100))})
    y = np.tile([0.0, 1, 2], 100)
    model = make("squared_error", 0).fit(X, y)
    np.testing.assert_allclose(model.predict(X.astype(float)), y, atol=0.05)
    np.testing.assert_array_equal(model.booster_.predict(X), model.predict(X))


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        (0, "high", "held numbers in fit, but now holds text.*'debt ratio'"),
        (1, 2.0, "job.*held text in fit.*now holds numbers"),
        (0, np.inf, "infinity in the column.s. 'debt ratio'"),
        (0, pd.Timestamp("2020-01-01"), "'debt ratio', of dates"),
        (0, date(2020, 1, 1), "'debt ratio', of dates"),
        (1, date(2020, 1, 1), "job.*of dates"),
    ],
)
def test_bad_columns_are_named(column, value, message):
    X, y, group = table()
    model, bad = fit(make(), X, y, group), X.assign(**{X.columns[column]: value})
    with pytest.raises(ValueError, match=message):
        model.predict(bad)
    if "held" not in message:
        with pytest.raises(ValueError, match=message):
            fit(model, bad, y, group)


@pytest.mark.parametrize("values", ["1,2{:02}", "{}.5", "${}"])
def test_numbers_held_as_text_are_refused_unless_they_are_a_few_bands(values):
    X, y = pd.DataFrame({"income": [*map(values.format, range(89)), "?"]}), np.arange(90) % 2
    make("binary", 0).fit(pd.DataFrame({"children": ["1", "2", "3+"] * 30}), y)
    with pytest.raises(ValueError, match="holds mostly numbers.*'income'"):
        make("binary", 0).fit(X, y)
    make("binary", 0).fit(X.astype("category").assign(other=y), y)
    with pytest.raises(ValueError, match="no column to split on"):
        make("binary", 0).fit(X.astype("category"), y)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_floats_are_not_copied(dtype, monkeypatch):
    X, y, _ = data()
    X, seen, original = X.astype(dtype), [], backend.make_dataset
    monkeypatch.setattr(
        backend, "make_dataset", lambda X, *a, **k: seen.append(X) or original(X, *a, **k)
    )
    for each in X, pd.DataFrame(X, copy=False):
        make("binary", 0).fit(each, y)
        assert np.shares_memory(seen.pop(), X)


# The model outside fairipm.


@every_task
def test_shap_explains_the_booster(task):
    shap = pytest.importorskip("shap")
    X, y, group = table(task)
    model, X = fit(make(task), X, y, group), with_categories(X)[:50]
    np.testing.assert_allclose(model.booster_.predict(X), scores(model, X), rtol=1e-12)
    explanation = shap.TreeExplainer(model.booster_)(X)
    raw = model.decision_function(X) if is_classifier(model) else model.predict(X)
    raw = np.log(raw) if task in ("poisson", "gamma", "tweedie") else raw
    np.testing.assert_allclose(explanation.values.sum(1) + explanation.base_values, raw, atol=1e-8)


def test_the_booster_predicts_without_fairipm(tmp_path):
    for task in TASKS:
        X, y, group = table(task)
        model = fit(make(task), X, y, group)
        model.booster_.save_model(tmp_path / f"{task}.txt")
        np.save(tmp_path / f"{task}.npy", scores(model, X))
    CONTAINERS["reordered"](X).to_pickle(tmp_path / "X.pkl")
    code = """if True:
        import pathlib, sys
        sys.modules["fairipm"] = sys.modules["sklearn"] = None
        import lightgbm, numpy, pandas
        folder = pathlib.Path(sys.argv[1])
        X = pandas.read_pickle(folder / "X.pkl")
        for path in folder.glob("*.txt"):
            ours = numpy.load(path.with_suffix(".npy"))
            print(abs(lightgbm.Booster(model_file=path).predict(X) / ours - 1).max())
    """
    errors = np.array(run_python(code, tmp_path).split()[-len(TASKS) :], float)
    np.testing.assert_allclose(errors, np.zeros(len(TASKS)), atol=1e-12)


@pytest.mark.parametrize("task", ["multiclass", "poisson"])
def test_pickle_and_skops(task):
    X, y, group = table(task)
    model = fit(make(task, interaction_cst="pairwise"), X, y, group)
    before, saved = dict(vars(model)), skops.io.dumps(model)
    trusted = [f"fairipm._boosting.{type(model).__name__}"]
    assert skops.io.get_untrusted_types(data=saved) == trusted
    for loaded in pickle.loads(pickle.dumps(model)), skops.io.loads(saved, trusted=trusted):
        assert isinstance(loaded.booster_, lightgbm.Booster)
        np.testing.assert_array_equal(scores(loaded, X), scores(model, X))
        np.testing.assert_array_equal(loaded.feature_importances_, model.feature_importances_)
    assert all(vars(model)[name] is before[name] for name in {*before, *vars(model)})


# Running.


def test_a_path_bins_and_smooths_once_and_can_be_pickled(monkeypatch):
    X, y, group = table()
    single = [scores(fit(make("binary", value), X, y, group), X) for value in (0, 2, 9, 30)]
    calls, make_dataset, memberships = [], backend.make_dataset, Smoother._memberships

    def binned(X, *arguments, **fields):
        calls.extend(["bin"] * (len(X) == len(y)))
        return make_dataset(X, *arguments, **fields)

    monkeypatch.setattr(backend, "make_dataset", binned)
    monkeypatch.setattr(
        Smoother, "_memberships", lambda *given: calls.append("smooth") or memberships(*given)
    )
    path = PreparedEstimator(make(), Data(X, y, Metadata(group)), None)
    models = path.fit([0])
    assert calls == ["bin"]
    models += path.fit([2, 9])
    assert calls == ["bin", "smooth"]
    models += pickle.loads(pickle.dumps(path)).fit([30])
    assert calls == ["bin", "smooth", "bin"]
    np.testing.assert_array_equal([scores(model, X) for model in models], single)


@pytest.mark.parametrize("task", ["multiclass", "poisson"])
def test_callbacks_see_the_model_of_each_round_and_can_stop_it(task):
    callback = pytest.importorskip("sklearn.callback")
    X, y, group = data(task)
    seen = []

    class Watch(callback.FitCallback):
        def setup(self, estimator, context):
            pass

        teardown = setup

        def on_fit_task_begin(self, estimator, context, *, fitted_estimator=None):
            seen.append(scores(fitted_estimator, X))

        def on_fit_task_end(self, estimator, context):
            return len(seen) == 5

    model = fit(make(task).set_callbacks(Watch()), X, y, group)
    best = np.bincount(y) / len(y) if task == "multiclass" else y.mean()
    np.testing.assert_allclose(seen[0] / best, 1, rtol=1e-5)
    assert 0 < seen[2].var(axis=0).sum() < seen[4].var(axis=0).sum()
    assert model.n_iter_ == model.booster_.current_iteration() == 4


def test_an_interrupted_fit_keeps_the_previous_model(monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    X, y, group = data()
    model = fit(make(), X, y, group)
    before = scores(model, X)
    monkeypatch.setattr(backend.Grower, "grow", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit(model, *table())
    np.testing.assert_array_equal(scores(model, X), before)


def test_the_seed_and_not_the_threads_decides_the_model():
    X, y, group = table(n=5000)
    model = make(max_features=0.7, max_iter=10)
    one, two, reseeded = (
        fit(clone(model).set_params(**params), X, y, group).booster_.model_to_string()
        for params in ({"n_jobs": 1}, {"n_jobs": 2}, {"n_jobs": 1, "random_state": 1})
    )
    assert one == two
    assert one.split("end of trees")[0] != reseeded.split("end of trees")[0]


def test_threads_respect_threadpoolctl():
    X = np.empty((100_000, 1))
    assert backend.count_threads(-1, X) >= backend.count_threads(None, X) >= 1
    with threadpool_limits(1):
        assert backend.count_threads(None, X) == 1


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forking is safe only on Linux")
def test_a_forked_process_does_not_hang():
    code = """if True:
        import os, pickle, signal, sys, numpy
        from fairipm import FairBoostingRegressor
        assert not {"jax", "lightgbm"} & set(sys.modules)
        X = numpy.random.default_rng(0).normal(size=(3000, 4))
        def fit():
            model = FairBoostingRegressor(max_iter=3, n_jobs=2, random_state=0)
            return model.fit(X, X[:, 0], sensitive_features=X[:, 1] > 0)
        model = fit()
        expected = model.predict(X)
        if os.fork() == 0:
            signal.alarm(60)
            models = pickle.loads(pickle.dumps(model)), model, fit()
            os._exit(int(any((each.predict(X) != expected).any() for each in models)))
        print(os.wait()[1], "jax" in sys.modules)
    """
    assert run_python(code).split() == ["0", "False"]


def test_a_missing_lightgbm_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "lightgbm", None)
    with pytest.raises(ImportError, match=r"pip install lightgbm.*OpenMP"):
        fit(make(), *data())


@pytest.mark.slow
def test_adult_from_raw_columns(data_folder):
    from docs.examples.adult import read_adult

    train, (X, y, sex) = (read_adult(f"{data_folder}/adult.{part}") for part in ("data", "test"))
    model = fit(FairBoostingClassifier(5, random_state=0), *train)
    assert ks(scores(model, X), np.asarray(sex == "Male")) < 0.05
    assert model.score(X, y) > 0.85


def test_a_column_of_mostly_unseen_categories_gets_a_warning():
    X, y, group = table()
    model, job = fit(make(), X, y, group), X.columns[1]
    with pytest.warns(FairnessWarning, match="never saw, such as 'a smith|'a clerk|'a nurse"):
        model.predict(X.assign(**{job: "a " + X[job]}))
