"""One fit meets its budget: on new rows by default, and on the rows given with no margin."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fairipm import (
    FairBoostingClassifier,
    FairBoostingRegressor,
    FairnessWarning,
    FairSearchCV,
    Grouping,
    fairness_path,
)
from fairipm.datasets import make_hiring
from fairipm.metrics import make_fairness_scorer
from fairipm.plot import FrontierDisplay
from tests.helpers import toy


def population(n, seed):
    rng = np.random.default_rng(seed)
    sex, band, level = rng.integers(2, size=n), rng.integers(4, size=n), rng.integers(3, size=n)
    small = rng.random(n) < 150 / 8000
    X = rng.normal(size=(n, 4)) + np.c_[sex, -0.8 * small, 1.2 * sex, 0.5 * band]
    merit = X @ [1, 1, 0, 0.5] + 0.3 * level - 1.2
    chance = 1 / (1 + np.exp(-1.5 * (rng.normal(size=n) + 1.5 * sex - 0.75)))
    return {
        "X": np.c_[X, level],
        "tied": X[:, :3].clip(-1, 2).round(),
        "label": merit + rng.logistic(size=n) > 0,
        "rare": merit + rng.logistic(size=n) > 4.5,
        "three": np.digitize(merit + rng.normal(size=n), [-1, 1]),
        "number": merit + rng.normal(size=n),
        "count": rng.poisson(np.exp(0.4 * merit - 1)),
        "sex": sex,
        "band": band,
        "level": level,
        "weight": rng.uniform(0.1, 2, n),
        "proxy": np.c_[1 - chance, chance],
        "both": pd.DataFrame({"sex": sex, "small": small}),
        "pay controls": pd.DataFrame({"level": level.astype(str), "x": X[:, 1]}),
        None: None,
    }


TRAIN, NEW = population(8000, 0), population(30_000, 1)
QUICK = {"n_jobs": 1, "random_state": 0}
SEPARATE = Grouping("separate")


def rule(metric="kolmogorov", **params):
    return make_fairness_scorer(metric, **params)


CASES = {
    "kolmogorov": (0.08, rule(), {}),
    "a threshold": (0.2, rule("ratio", threshold=0.3, favorable="low"), {}),
    "a range of rates": (0.2, rule("ratio", selection_rate=(0.2, 0.6)), {}),
    "decisions": (0.1, rule("ratio"), {}),
    "the first class": (0.1, rule("ratio", threshold=0.5), {"pos_label": False}),
    "mean probability": (0.04, rule("mean"), {}),
    "a rare outcome": (0.08, rule(), {"y": "rare"}),
    "tied scores": (0.12, rule(), {"X": "tied", "least": 0.6}),
    "three classes": (0.1, rule(), {"y": "three"}),
    "equalized odds": (0.08, rule(criterion="equalized_odds"), {}),
    "risk parity": (0.06, rule(criterion="risk_parity"), {"y": "rare"}),
    "a reference": (
        0.15,
        rule("ratio", selection_rate=0.4, grouping=Grouping(reference=3)),
        {"groups": "band"},
    ),
    "four groups": (0.1, rule(), {"groups": "band"}),
    "probabilities": (0.1, rule(grouping=Grouping({"sex": {"f": 0, "m": 1}})), {"groups": "proxy"}),
    "weights": (0.08, rule(), {"weights": "weight"}),
    "controls": (0.1, rule(), {"y": "number", "controls": "level"}),
    "a mean over controls": (
        0.1,
        rule(grouping=Grouping(over_controls="mean")),
        {"y": "number", "controls": "level"},
    ),
    "adjusted": (
        0.3,
        rule("mean", grouping=Grouping(over_controls="adjusted")),
        {"y": "number", "controls": "level"},
    ),
    "a log link": (0.1, rule("mean", relative=True), {"y": "count", "loss": "poisson"}),
    "a price cap": (
        0.1,
        rule("ratio", threshold=0.4, favorable="low"),
        {"y": "count", "loss": "poisson"},
    ),
    "an offset": (0.08, rule(), {"offset": 0}),
    "constraints": (
        0.08,
        rule(),
        {"monotonic_cst": [1, 1, 0, 1, 0], "interaction_cst": "pairwise"},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("margin", ["auto", 0])
@pytest.mark.parametrize("name", CASES)
def test_a_budget_is_met_and_used(name, margin):
    kinds = FairBoostingClassifier, FairBoostingRegressor
    check_budget(kinds, *CASES[name], margin=margin, n_jobs=1)


def check_budget(kinds, budget, metric, params, **settings):
    keys = {
        "X": "X",
        "y": "label",
        "groups": "sex",
        "controls": None,
        "weights": None,
        "least": 0.85,
    }
    keys, params = keys | params, {k: value for k, value in params.items() if k not in keys}

    def arguments(rows):
        X, y, groups, controls, weights = (rows[keys[k]] for k in list(keys)[:5])
        return (X, y), {
            "sensitive_features": groups,
            "control_features": controls,
            "sample_weight": weights,
        }

    is_number = keys["y"] in ("number", "count")
    data, metadata = arguments(TRAIN)
    model = kinds[is_number](max_unfairness=budget, metric=metric, random_state=0)
    model.set_params(**params | settings).fit(*data, **metadata)
    predicted = model.predict(data[0]) if is_number else model.predict_proba(data[0])
    observed = data[1] if is_number else data[1][:, None] == model.classes_
    means = (np.average(each, 0, metadata["sample_weight"]) for each in (predicted, observed))
    np.testing.assert_allclose(*means, rtol=0.01)
    assert model.training_unfairness_ == pytest.approx(-metric(model, *data, **metadata), abs=1e-5)
    assert set(model.binding_["direction"]) == {"raised", "lowered"}
    if settings["margin"] == 0:
        assert keys["least"] * budget <= model.training_unfairness_ <= budget
        assert model.expected_unfairness_ == model.training_unfairness_
    else:
        data, metadata = arguments(population(120_000, 1))
        assert -metric(model, *data, **metadata) <= 1.02 * budget  # the new rows are a sample too
        assert model.expected_unfairness_ >= 0.25 * budget


def fit(groups="sex", **params):
    model = FairBoostingClassifier(**QUICK, **params)
    return model.fit(TRAIN["X"], TRAIN["label"], sensitive_features=TRAIN[groups])


def auc(model):
    return roc_auc_score(NEW["label"], model.predict_proba(NEW["X"])[:, 1])


def test_a_model_within_its_budget_is_the_ordinary_one():
    ordinary = fit(fairness_weight=0)
    gap = -rule()(ordinary, TRAIN["X"], sensitive_features=TRAIN["sex"])
    model = fit(max_unfairness=gap + 0.001, margin=0)
    # All that differs is the constant that makes the mean exact.
    assert np.ptp(model.decision_function(NEW["X"]) - ordinary.decision_function(NEW["X"])) < 1e-6
    assert model.binding_.empty
    assert not hasattr(
        model.set_params(max_unfairness=None, margin="auto").fit(
            TRAIN["X"], TRAIN["label"], sensitive_features=TRAIN["sex"]
        ),
        "binding_",
    )


def test_an_attribute_within_its_budget_is_left_alone():
    model = fit("both", max_unfairness={"sex": 0.08, "small": 0.9}, grouping=SEPARATE)
    assert set(model.binding_["attribute"]) == {"sex"}
    assert auc(model) == pytest.approx(auc(fit(max_unfairness=0.08)), abs=0.004)


def test_a_small_group_spoils_neither_the_model_nor_the_other_budget():
    with pytest.warns(FairnessWarning, match="0.05 for 'small'.*group True has 146,") as caught:
        model = fit("both", max_unfairness=0.05, grouping=SEPARATE)
    assert len(caught) == 1
    assert -rule()(model, NEW["X"], sensitive_features=NEW["sex"]) <= 0.05
    # Its gap of 0.25 is real, and is closed until it is within the noise of 146 rows.
    assert -rule()(model, NEW["X"], sensitive_features=NEW["both"]["small"]) < 0.15
    assert auc(model) > auc(fit(max_unfairness=0.05)) - 0.05


def test_a_narrow_rule_costs_less_than_the_penalty_and_binds_only_in_its_range():
    metric = rule("ratio", selection_rate=(0.1, 0.2))
    model = fit(max_unfairness=0.2, metric=metric, margin=0)
    assert model.binding_[["rate_low", "rate_high"]].stack().between(0.09, 0.21).all()
    rows = TRAIN["X"], TRAIN["label"]
    path = fairness_path(
        FairBoostingClassifier(**QUICK),
        *rows,
        sensitive_features=TRAIN["sex"],
        fairness_weights=[2, 5, 12],
    )
    within = [
        each for each in path if -metric(each, *rows, sensitive_features=TRAIN["sex"]) <= 0.25
    ]
    assert auc(model) > max(map(auc, within)) + 0.005


@pytest.mark.filterwarnings("ignore:The rule costs")
def test_an_offset_that_no_feature_can_cancel_is_named():
    X = np.c_[TRAIN["X"][:, 1], 2 * TRAIN["sex"] - 1.0]
    with pytest.warns(FairnessWarning, match="The offset alone has an unfairness of 1"):
        FairBoostingClassifier(max_unfairness=0.05, offset=1).fit(
            X, TRAIN["label"], sensitive_features=TRAIN["sex"]
        )


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"metric": "wasserstein"}, "takes the metrics"),
        ({"metric": lambda y, p, *, sensitive_features: 0}, "your own function"),
        ({"fairness_weight": 3}, "replaces the penalty and its fairness_weight"),
        ({"max_unfairness": None, "metric": "ratio"}, "would be ignored"),
        ({"max_unfairness": {"age": 0.1}}, "needs a budget for each"),
        ({"max_unfairness": 0}, "above 0"),
        ({"margin": -1}, "margin must be"),
        ({"max_unfairness": None, "margin": 1}, "margin goes with max_unfairness"),
        ({"metric": rule(sensitive_columns=0)}, "pass the groups to fit"),
        ({"metric": rule(criterion="risk_parity", loss="zero_one")}, "another loss"),
    ],
)
def test_what_cannot_work_is_refused(params, message):
    with pytest.raises(ValueError, match=message):
        fit(**{"max_unfairness": 0.1} | params)


def test_a_budget_needs_groups_and_has_no_path():
    model, rows = FairBoostingClassifier(max_unfairness=0.1), (TRAIN["X"], TRAIN["label"])
    with pytest.raises(ValueError, match="needs sensitive_features"):
        model.fit(*rows)
    with pytest.raises(ValueError, match="fairness_path varies λ"):
        fairness_path(model, *rows, sensitive_features=TRAIN["sex"], fairness_weights=2)
    with pytest.raises(ValueError, match="takes its metric"):
        FairSearchCV(model, metric="mean").fit(*rows, sensitive_features=TRAIN["sex"])


@pytest.mark.slow
@pytest.mark.parametrize("level", [None, 0.9])
def test_a_search_tightens_the_budget_until_it_holds_on_new_rows(level):
    metric = rule("ratio", selection_rate=(0.4, 0.7))
    model = FairBoostingClassifier(max_unfairness=0.2, metric=metric, **QUICK)
    search = FairSearchCV(
        make_pipeline(StandardScaler(), model),
        scoring="roc_auc",
        cv=3,
        confidence_level=level,
        random_state=0,
    )
    results = search.fit(TRAIN["X"], TRAIN["label"], sensitive_features=TRAIN["sex"]).cv_results_
    assert results["max_unfairness"][0] == np.inf
    # A certificate's first candidate must be far inside the budget, which may take two more.
    assert 2 <= len(results["params"]) <= (6 if level else 4)
    assert search.best_params_["fairboostingclassifier__max_unfairness"] <= 0.2
    assert search.certified_ == bool(level)
    assert -metric(search, NEW["X"], sensitive_features=NEW["sex"]) < 0.2
    legend = FrontierDisplay.from_estimator(search).ax_.get_legend()
    assert {"Ordinary model", "Budget, 0.2", "Chosen"} <= {text.get_text() for text in legend.texts}


@pytest.mark.filterwarnings("ignore:The (budget of|rule costs)")
@pytest.mark.parametrize("seed", range(4))
def test_the_reported_unfairness_is_the_boosters_when_rounds_find_no_split(seed):
    rng = np.random.default_rng(seed)
    group = rng.integers(2, size=1500)
    X = rng.normal(size=(1500, 3)) + np.outer(group, [0.8, 0.3, 0])
    y = X.sum(axis=1) + rng.logistic(size=1500) > 0
    model = FairBoostingClassifier(max_unfairness=0.08, monotonic_cst=[1, 1, 1], random_state=0)
    scores = model.fit(X, y, sensitive_features=group).predict_proba(X)[:, 1]
    expected = stats.ks_2samp(scores[group == 0], scores[group == 1]).statistic
    assert model.training_unfairness_ == pytest.approx(expected)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"max_unfairness": 5}, "For 5%, pass 0.05"),
        ({"max_unfairness": 5, "metric": "mean"}, "For 5%, pass 0.05"),
        ({"max_unfairness": 0.2, "metric": make_fairness_scorer("ratio", threshold=50)}, "0.5 for"),
    ],
)
def test_percents_are_not_taken_for_fractions(params, message):
    X, _, y, group = toy()
    with pytest.raises(ValueError, match=message):
        FairBoostingClassifier(**params).fit(X, y, sensitive_features=group)


def test_a_group_of_60_rows_leaves_the_large_groups_within_their_budget():
    rng = np.random.default_rng(0)
    group = rng.permutation(np.repeat(["a", "b", "c"], [2470, 2470, 60]))
    X = rng.normal(size=(5000, 4)) + (group[:, None] == np.array(["b", "c", "", ""]))
    y = X.sum(axis=1) + rng.logistic(size=5000) > 1
    model = FairBoostingClassifier(max_unfairness=0.05, margin=0, **QUICK)
    with pytest.warns(FairnessWarning, match=r"group 'c' has 60,.*would need about"):
        scores = model.fit(X, y, sensitive_features=group).predict_proba(X)[:, 1]
    assert stats.ks_2samp(scores[group == "a"], scores[group == "b"]).statistic <= 0.05
    assert roc_auc_score(y, scores) > 0.82


@pytest.mark.filterwarnings("ignore:The rule costs")
def test_trees_that_do_without_a_column_say_so():
    X, y, group = make_hiring(5000, random_state=0)
    model = FairBoostingClassifier(max_unfairness=0.1, **QUICK)
    with pytest.warns(FairnessWarning, match=r"does not use these columns: 1\."):
        model.fit(X, y > 0.5, sensitive_features=group)
    X, y, group = make_hiring(20_000, random_state=1)
    scores = model.predict_proba(X)[:, 1]
    assert stats.ks_2samp(scores[group == 0], scores[group == 1]).statistic <= 0.1
    assert roc_auc_score(y > 0.5, scores) > 0.73  # no fair model can pass 0.75


@pytest.mark.filterwarnings("ignore:The rule costs")
def test_a_budget_that_only_a_useless_model_meets_is_said_to_be_so():
    X = TRAIN["sex"][:, None]
    with pytest.warns(FairnessWarning, match="No model of these features.*worth having") as caught:
        FairBoostingClassifier(max_unfairness=0.1, **QUICK).fit(
            X, TRAIN["label"], sensitive_features=TRAIN["sex"]
        )
    assert "aise the budget" not in " ".join(str(each.message) for each in caught)


def test_the_served_trees_meet_the_budget_on_a_column_of_small_levels():
    rng = np.random.default_rng(0)
    place = rng.integers(400, size=6000)
    group = rng.random(6000) < rng.beta(1, 1, 400)[place]
    X = pd.DataFrame({"x": rng.normal(size=6000) + group, "place": pd.Categorical(place)})
    X["skill"] = rng.normal(size=6000)
    y = X["x"] + 2 * X["skill"] + group + rng.logistic(size=6000) > 1
    model = FairBoostingClassifier(max_unfairness=0.05, margin=0, **QUICK)
    scores = model.fit(X, y, sensitive_features=group).booster_.predict(model.booster_input(X))
    gap = stats.ks_2samp(scores[group], scores[~group]).statistic
    assert model.training_unfairness_ == pytest.approx(gap)
    assert gap <= 0.05


def test_scores_do_not_bunch_at_the_cut_off_and_the_ratio_has_no_cliff_beside_it():
    model = fit(max_unfairness=0.2, metric=rule("ratio", selection_rate=0.3))
    ordinary, rows = fit(fairness_weight=0), {"sensitive_features": NEW["sex"]}

    def width(model):
        logits = model.decision_function(NEW["X"])
        return np.ptp(np.quantile(logits, [0.67, 0.73])) / logits.std()

    assert width(model) > 0.6 * width(ordinary)
    for rate in 0.25, 0.35:
        assert -rule("ratio", selection_rate=rate)(model, NEW["X"], **rows) < 0.25


@pytest.mark.filterwarnings("ignore:The budget of")
def test_many_small_groups_cost_neither_the_model_nor_its_mean():
    X, y, groups = TRAIN["X"][:2000], TRAIN["label"][:2000], np.arange(2000) % 20
    model = FairBoostingClassifier(max_unfairness=0.1, max_iter=40, **QUICK)
    scores = model.fit(X, y, sensitive_features=groups).predict_proba(X)[:, 1]
    assert scores.mean() == pytest.approx(y.mean(), rel=0.01)
    assert auc(model) > 0.78  # the ordinary model has 0.81


def test_a_budget_far_below_the_noise_is_still_met_on_the_rows_given():
    X, y, sex = (TRAIN[name][:2000] for name in ("X", "label", "sex"))
    metric = rule("ratio", selection_rate=0.7, favorable="low")
    model = FairBoostingClassifier(max_unfairness=0.007, metric=metric, margin=0, **QUICK)
    assert model.fit(X, y, sensitive_features=sex).training_unfairness_ <= 0.007


def test_a_slack_budget_keeps_the_mean_of_a_rare_outcome():
    X, y, sex = (TRAIN[name][:1000] for name in ("X", "rare", "sex"))
    model = FairBoostingClassifier(max_unfairness=0.9, **QUICK).fit(X, y, sensitive_features=sex)
    assert model.predict_proba(X)[:, 1].mean() == pytest.approx(y.mean(), rel=0.01)
