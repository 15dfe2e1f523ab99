"""Raw tables, bands and effects of linear models and networks."""

import re
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, sparse, stats
from scipy.sparse import issparse
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression, PoissonRegressor, RidgeCV
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline

from fairipm import (
    FairBoostingClassifier,
    FairClassifier,
    FairnessWarning,
    FairRegressor,
    TreeBinEncoder,
)
from fairipm._estimators.network import design_of


def applicants(n=3000, seed=0):
    rng = np.random.default_rng(seed)
    sex = rng.integers(2, size=n)
    X = pd.DataFrame(
        {
            "income": rng.lognormal(10 + 0.3 * sex, 0.5),
            "debt": rng.beta(2, 5, n).round(2),
            "late": rng.poisson(0.7, n),
            "job": rng.choice(["office", "trade", "none of these"], n),
            "grade": pd.Categorical.from_codes(rng.integers(3, size=n), [*"CBA"], ordered=True),
            "branch": pd.Categorical(rng.choice([10, 20, 35], n)),
        }
    )
    risk = (
        4 * X["debt"] + np.sin(2 * X["late"]) - np.log(X["income"] / 9000) + (X["job"] == "trade")
    )
    X.loc[risk > 1.8, "income"] = np.nan
    X.loc[::17, "job"] = None
    return X, risk.to_numpy(), (risk + rng.logistic(size=n) > 0.8).to_numpy(), sex


X, RISK, Y, SEX = applicants()
LINEAR = {"hidden_layer_sizes": (), "random_state": 0}
MONOTONE = {"debt": 1, "late": 1, "income": -1, "grade": -1}


def by_hand(effects, row):
    """Add up a row's entries of the table, from their printed levels alone."""
    total = effects["effect"].iloc[0]
    for feature, level, effect in effects.iloc[1:][["feature", "level", "effect"]].to_numpy():
        x = row[feature]
        if pd.isna(x) or level == "(missing)":
            total += effect * (pd.isna(x) and level == "(missing)")
        elif level == "(slope)":
            total += effect * x
        elif "x" in str(level).split():
            total += effect * eval(level.replace("≤", "<="), {"x": x})
        else:
            total += effect * (x == level)
    return total


@pytest.mark.parametrize("max_bins", [None, 6])
def test_the_table_is_the_model(max_bins):
    model = FairClassifier(2, max_bins=max_bins, **LINEAR).fit(X, Y, sensitive_features=SEX)
    effects, rows = model.effects_, X.iloc[::40]
    logits = model.decision_function(rows)
    np.testing.assert_allclose(
        [by_hand(effects, row) for _, row in rows.iterrows()], logits, atol=1e-9
    )
    np.testing.assert_allclose(effects.groupby("feature")["share"].sum(), 1)
    missing = effects.set_index(["feature", "level"]).loc["income", "(missing)"]
    assert missing["share"] == pytest.approx(X["income"].isna().mean())
    parts = model.contributions(X)
    assert parts.columns.equals(X.columns)
    np.testing.assert_allclose(parts.mean(), 0, atol=1e-9)
    assert np.ptp(model.decision_function(X) - parts.sum(axis=1)) < 1e-9
    with pytest.raises(AttributeError, match="Use effects_"):
        _ = model.coef_
    if max_bins:
        bands = effects["level"][effects["feature"] == "income"]
        assert 3 < len(bands) <= max_bins + 1
        assert all(len(edge.rstrip("0")) <= 4 for edge in re.findall(r"[\d.]+", " ".join(bands)))


def test_a_rating_table_is_the_glm_and_balances():
    rng = np.random.default_rng(0)
    years, table = rng.uniform(0.2, 1, len(X)), X[["job", "grade", "debt"]].assign(scale=RISK / 9)
    rate = rng.poisson(years * np.exp(RISK / 2 - 1)) / years
    model = FairRegressor(0, loss="poisson", alpha=0, **LINEAR).fit(
        table, rate, sample_weight=years
    )
    coded = pd.get_dummies(table, dummy_na=True, drop_first=True, dtype=float).drop(
        columns="grade_nan"
    )
    glm = PoissonRegressor(alpha=0, solver="newton-cholesky", tol=1e-10).fit(coded, rate, years)
    np.testing.assert_allclose(model.predict(table), glm.predict(coded), rtol=1e-4)

    model.set_params(
        alpha="auto", max_bins=4, offset="scale", fairness_weight="auto", max_unfairness=0.1
    )
    effects = model.fit(table, rate, sample_weight=years, sensitive_features=SEX).effects_
    assert model.predict(table) @ years == pytest.approx(rate @ years)
    assert np.exp(by_hand(effects, table.iloc[5])) == pytest.approx(model.predict(table)[5])
    np.testing.assert_allclose(np.log(effects["relativity"]), effects["effect"], atol=1e-12)
    np.testing.assert_array_equal(model.contributions(table)["scale"], table["scale"])


@pytest.mark.parametrize(
    "params",
    [
        {"fairness_weight": 5},
        {"fairness_weight": 5, "solver": "adam"},
        {"fairness_weight": 5, "max_bins": None},
        {"max_unfairness": 0.12},
        {"max_unfairness": 0.12, "pos_label": False},
    ],
)
def test_monotone_effects_hold_exactly(params):
    sign = -1 if "pos_label" in params else 1
    signs = {name: sign * each for name, each in MONOTONE.items()}
    model = FairClassifier(monotonic_cst=signs, **{"max_bins": 8} | LINEAR | params)
    model.fit(X, Y, sensitive_features=SEX)
    for name, direction in MONOTONE.items():
        swept = X.iloc[[1] * X[name].count()].assign(**{name: X[name].dropna().sort_values().array})
        assert (direction * np.diff(model.decision_function(swept)) >= 0).all()
    income = model.effects_.query("feature == 'income'")["effect"]
    assert income.idxmax() == income.index[-1]  # the missing band is free


def test_the_bounded_optimum_is_scipys():
    table = X[["debt", "late"]].assign(noise=np.sin(np.arange(len(X))))
    model = FairRegressor(0, alpha=0, monotonic_cst=[1, 1, 0], **LINEAR).fit(table, RISK)
    bounds = [0, 0, -np.inf, -np.inf], np.inf
    oracle = optimize.lsq_linear(table.assign(one=1).to_numpy(), RISK, bounds, tol=1e-12).x
    np.testing.assert_allclose([*model.coef_, model.intercept_], oracle, atol=1e-5)
    assert model.coef_[1] == 0


def test_hidden_layers_have_no_table():
    with pytest.raises(ValueError, match="needs a linear model"):
        FairClassifier(0, monotonic_cst=MONOTONE).fit(X, Y)
    model = FairClassifier(0, max_iter=2).fit(X, Y)
    assert not hasattr(model, "effects_")
    assert not hasattr(model, "contributions")


@pytest.mark.parametrize("kind", [FairBoostingClassifier, partial(FairClassifier, **LINEAR)])
def test_contributions_of_several_classes(kind):
    y = np.take(["low", "mid", "high"], np.digitize(RISK, [0, 1]))
    model, rows = kind(0, max_iter=10).fit(X, y), X.iloc[::30]
    parts = model.contributions(rows)
    assert parts.index.equals(rows.index)
    for label, logits in zip(model.classes_, model.decision_function(rows).T, strict=True):
        assert np.ptp(logits - parts[label].sum(axis=1)) < 1e-9


@pytest.mark.parametrize("code", [999_999_999, -9999, 999])
def test_an_undeclared_code_does_not_spoil_bands_or_steps(code):
    rng = np.random.default_rng(0)
    age = rng.integers(18, 80, 4000)
    y, is_coded = (age - 50) / 10 + rng.logistic(size=4000) > 0, rng.random(4000) < 0.03
    table = pd.DataFrame({"age": np.where(is_coded, code, age), "other": rng.normal(size=4000)})
    card = FairClassifier(0, max_bins=8, **LINEAR).fit(table, y)
    encoded = make_pipeline(TreeBinEncoder(), FairClassifier(0, random_state=0)).fit(table, y)
    for model in card, encoded:
        assert roc_auc_score(y, model.predict_proba(table)[:, 1]) > roc_auc_score(y, age) - 0.02


@pytest.mark.slow
@pytest.mark.parametrize("hidden", [(), (32,)])
@pytest.mark.parametrize("spread", [0, 1])
def test_a_postcode_is_sparse_and_shrunk(spread, hidden):
    rng = np.random.default_rng(0)
    place, x = rng.integers(3000, size=30_000), rng.normal(size=30_000)
    effect = rng.normal(0, spread, 3000)[place]
    table = pd.DataFrame({"postcode": np.char.add("P", place.astype(str)), "x": x})
    y = x + effect + rng.normal(size=30_000)
    model = FairRegressor(0, hidden_layer_sizes=hidden, random_state=0).fit(
        table[:15_000], y[:15_000]
    )
    assert issparse(design_of(model).inputs(np.zeros((5, 2))))
    # Bayes's error is 1 if the levels have no effect, and else 1.2. To ignore them gives 2.
    assert (
        np.mean((y - model.predict(table))[15_000:] ** 2)
        < 1.03 + (0.4 if hidden else 0.25) * spread
    )


def test_containers_spellings_and_new_values():
    model = FairClassifier(0, max_bins=4, **LINEAR).fit(X, Y)
    typed = X.assign(job=X["job"].str.upper() + " ")
    np.testing.assert_array_equal(model.predict_proba(typed), model.predict_proba(X))
    with pytest.warns(FairnessWarning, match="never saw in 5 row"):
        unseen = model.predict_proba(X[:5].assign(job="pilot"))
    np.testing.assert_array_equal(unseen, model.predict_proba(X[:5].assign(job=None)))
    numbers = X[["debt", "late"]].to_numpy()
    plain = FairClassifier(0, **LINEAR).fit(numbers, Y)
    with pytest.warns(FairnessWarning, match="had none in fit"):
        filled = plain.predict_proba([[np.nan, 1]])
    np.testing.assert_allclose(filled, plain.predict_proba([[numbers[:, 0].mean(), 1]]))
    incomplete = X[["income", "late"]].to_numpy()
    dense, stored = (
        clone(plain).fit(k, Y).predict_proba(k) for k in (incomplete, sparse.csr_array(incomplete))
    )
    np.testing.assert_allclose(dense, stored, atol=1e-5)


def test_a_stream_continues_a_raw_table():
    model = FairClassifier(0, max_bins=4, **LINEAR).fit(X[:2000], Y[:2000])
    before = model.effects_
    after = model.partial_fit(X[2000:], Y[2000:]).effects_
    assert after["level"].equals(before["level"])
    assert 0 < (after["effect"] - before["effect"]).abs().max() < 1


@pytest.mark.slow
def test_the_default_network_is_level_with_ridge_on_few_noisy_rows():
    behind = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        table = rng.normal(size=(5400, 30))
        y = table @ rng.normal(0, 0.12, 30) + rng.normal(size=5400)
        models = RidgeCV(np.geomspace(1, 1000, 7)), FairRegressor(0, random_state=seed)
        behind.append([m.fit(table[:400], y[:400]).score(table[400:], y[400:]) for m in models])
    assert np.mean(behind, axis=0) @ [1, -1] < 0.03


@pytest.mark.parametrize("weights", ["balanced", {True: 4, False: 1}])
def test_class_weights_are_scikit_learns(weights):
    numbers = X[["debt", "late"]]
    model = FairClassifier(0, class_weight=weights, alpha=0, **LINEAR).fit(numbers, Y)
    oracle = LogisticRegression(C=1e12, class_weight=weights, tol=1e-10).fit(numbers, Y)
    np.testing.assert_allclose(
        model.predict_proba(numbers), oracle.predict_proba(numbers), atol=1e-5
    )
    skops = pytest.importorskip("skops.io")
    loaded = skops.loads(skops.dumps(model), trusted=["fairipm._classifier.FairClassifier"])
    assert loaded.class_weight == weights


@pytest.mark.parametrize("kind", [FairBoostingClassifier, partial(FairClassifier, **LINEAR)])
def test_class_weights_leave_the_groups_as_they_are(kind):
    y = RISK + np.random.default_rng(0).logistic(size=len(X)) > 4
    model = kind(max_unfairness=0.06, margin=0, class_weight="balanced", random_state=0)
    risk = model.fit(X, y, sensitive_features=SEX).predict_proba(X)[:, 1]
    gap = stats.ks_2samp(risk[SEX == 0], risk[SEX == 1]).statistic
    assert gap == pytest.approx(model.training_unfairness_)
    assert gap <= 0.06
    assert risk[y].mean() + risk[~y].mean() == pytest.approx(1, abs=0.02)
    for wrong in {"yes": 2}, {True: 0}, "equal":
        with pytest.raises(ValueError, match="class_weight"):
            kind(0, class_weight=wrong).fit(X, y)


def test_bands_follow_what_an_offset_leaves():
    rng = np.random.default_rng(0)
    age = rng.integers(18, 80, 8000)
    years = 0.02 * (age - 15)
    claims = rng.poisson(years * np.where(age < 25, 3, 1))
    model = FairRegressor(0, loss="poisson", offset="years", hidden_layer_sizes=(), max_bins=2)
    table = model.fit(pd.DataFrame({"age": age, "years": np.log(years)}), claims).effects_
    assert table["level"][1] == "x ≤ 24"
    assert table["relativity"][1] / table["relativity"][2] == pytest.approx(3, rel=0.15)


def test_few_bands_leave_no_slivers():
    rng = np.random.default_rng(0)
    model = FairRegressor(0, hidden_layer_sizes=(), max_bins=8, max_iter=2)
    shares = model.fit(rng.random((10_000, 1)), rng.normal(size=10_000)).effects_["share"]
    assert shares[shares > 0].min() > 0.014
