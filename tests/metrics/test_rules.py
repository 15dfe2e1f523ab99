"""The gap at cut-offs, controls by regression, medians, and the table of a hiring audit."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from fairipm import (
    FairBoostingClassifier,
    FairBoostingRegressor,
    FairClassifier,
    FairRegressor,
    FairSearchCV,
    Grouping,
)
from fairipm.audit import AuditReport
from fairipm.metrics import (
    group_report,
    kolmogorov_scorer,
    kolmogorov_unfairness,
    make_fairness_scorer,
    mean_unfairness,
    unfairness_report,
)
from tests.audit.pages import audit, audit_model
from tests.train.trees.test_budget import NEW, TRAIN, check_budget

REGRESSION = Grouping(over_controls="regression")
QUICK = {"n_resamples": 20, "random_state": 0}


def patients(n, seed):
    rng = np.random.default_rng(seed)
    group, need = rng.random(n) < 0.3, rng.normal(size=n)
    return need + rng.logistic(size=n) > 2, np.round(need - 0.4 * group, 2), group


def sensitivity_gap(y, scores, group, low, high, weights=None):
    """Try every cut-off from the strictest that selects `low` to the one that selects `high`."""
    weights = np.ones(len(y)) if weights is None else weights
    cuts = np.unique(scores)[::-1]
    shares = np.array([np.average(scores >= cut, weights=weights) for cut in cuts])
    cuts = cuts[np.argmax(shares >= low - 1e-12) : np.argmax(shares >= high - 1e-12) + 1]
    rates = [
        [np.average(scores[k] >= cut, weights=weights[k]) for cut in cuts]
        for k in (y & group, y & ~group)
    ]
    return np.abs(np.diff(rates, axis=0)).max()


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("rates", [(0.03, 0.1), (0.2, 0.2)])
def test_the_gap_at_the_cut_offs_of_all_rows(rates, is_weighted):
    y, scores, group = patients(3000, 0)
    weights = np.arange(3000) % 3 + 1.0 if is_weighted else None
    given = {
        "sensitive_features": group,
        "sample_weight": weights,
        "selection_rate": rates,
        "criterion": "equal_opportunity",
    }
    expected = pytest.approx(sensitivity_gap(y, scores, group, *rates, weights))
    assert kolmogorov_unfairness(y, scores, **given) == expected
    assert unfairness_report(y, scores, **given, **QUICK)["value"]["kolmogorov"] == expected
    del given["sensitive_features"]
    page = audit(scores, group, y, metric="kolmogorov", max_unfairness=0.03, **given)
    assert page.report.budget["value"].item() == expected
    assert abs(page.report.groups["selection_rate"].diff().iloc[1]) == expected
    assert "Gap in sensitivity at most 0.03, with" in page.found
    assert "any cut-off" not in page.found


def test_a_cut_off_narrows_only_the_kolmogorov_gap_that_it_came_with():
    X, y, sex = TRAIN["X"][:2000], TRAIN["label"][:2000], TRAIN["sex"][:2000]
    for metric in "ratio", "kolmogorov":
        rule = make_fairness_scorer(metric, threshold=0.6, favorable="low")
        model = FairBoostingClassifier(max_unfairness=0.9, metric=rule, max_iter=20)
        risk = model.fit(X, y, sensitive_features=sex).predict_proba(X)[:, 1]
        everywhere = stats.ks_2samp(risk[sex == 0], risk[sex == 1]).statistic
        at_cut_off = abs(np.mean(risk[sex == 0] >= 0.6) - np.mean(risk[sex == 1] >= 0.6))
        expected = everywhere if metric == "ratio" else at_cut_off
        assert -kolmogorov_scorer(model, X, y, sensitive_features=sex) == pytest.approx(expected)
        assert model.threshold_ == 0.6
    wrapped = FixedThresholdClassifier(FrozenEstimator(model), threshold=0.3).fit(X, y)
    decided = abs(np.diff(pd.Series(risk >= 0.3).groupby(sex).mean())).item()
    assert audit_model(wrapped, sex, X, y).report.budget["value"].item() == pytest.approx(decided)
    unnamed = audit(risk, sex, threshold=0.6, max_unfairness=0.1)
    assert unnamed.report.budget["value"].item() == pytest.approx(everywhere)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kinds", [(FairClassifier, FairRegressor), (FairBoostingClassifier, FairBoostingRegressor)]
)
def test_both_rules_train(kinds):
    gap = make_fairness_scorer(criterion="equal_opportunity", selection_rate=(0.03, 0.1))
    check_budget(kinds, 0.03, gap, {"least": 0.7}, margin=0)
    pay = make_fairness_scorer("mean", grouping=REGRESSION)
    check_budget(kinds, 0.3, pay, {"y": "number", "controls": "pay controls"}, margin="auto")


@pytest.mark.slow
def test_the_bound_on_a_gap_at_cut_offs_holds_and_a_search_certifies_it():
    given = {"metric": "kolmogorov", "selection_rate": (0.1, 0.3), "criterion": "equal_opportunity"}
    truth, verdicts = sensitivity_gap(*patients(400_000, 0), 0.1, 0.3), []
    for seed in range(1, 81):
        y, scores, group = patients(3000, seed)
        report = AuditReport.from_predictions(
            y, scores, sensitive_features=group, max_unfairness=truth, **given, **QUICK
        )
        verdicts.append(report.budget["verdict"].item())
    assert max(verdicts.count("holds"), verdicts.count("fails")) <= 6
    model = FairBoostingClassifier(
        max_unfairness=0.08, metric=make_fairness_scorer(**given), n_jobs=1, random_state=0
    )
    search = FairSearchCV(model, confidence_level=0.9, cv=2).fit(
        NEW["X"], NEW["label"], sensitive_features=NEW["sex"]
    )
    assert search.certified_
    assert (
        -kolmogorov_scorer(search, TRAIN["X"], TRAIN["label"], sensitive_features=TRAIN["sex"])
        < 0.08
    )


def staff(n, seed, n_jobs=30, n_groups=2):
    """Pay is skewed, and twice as spread in the smallest group, whose gap is -0.1."""
    rng = np.random.default_rng(seed)
    job, age = rng.integers(n_jobs, size=n), rng.uniform(20, 65, n)
    group = np.where(rng.random(n) < 0.1 + 0.3 * job / n_jobs, 0, rng.integers(1, n_groups, n))
    grade = np.clip(job * 6 // n_jobs + rng.integers(-1, 2, n), 0, 5)
    noise = (rng.lognormal(0, 0.7, n) - np.exp(0.245)) * np.where(group == 0, 0.4, 0.2)
    controls = pd.DataFrame({"grade": grade.astype(str), "age": age, "job": pd.Categorical(job)})
    return job / n_jobs + 0.2 * grade + 0.01 * age - 0.1 * (group == 0) + noise, group, controls


@pytest.mark.parametrize("columns", [["age"], ["job"], ["grade", "age", "job", "months", "family"]])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_the_gap_is_the_coefficient_of_least_squares(columns, is_weighted):
    pay, group, controls = staff(1500, 0, n_groups=3)
    controls = controls.assign(
        months=12 * controls["age"] + 1e7, family=controls["job"].cat.codes // 5
    )
    weights = np.arange(1500) % 4 + 1.0 if is_weighted else np.ones(1500)
    design = pd.get_dummies(controls[columns].drop(columns="months", errors="ignore"), dtype=float)
    oracle = LinearRegression().fit(np.c_[group == 0, group == 1, design], pay, weights).coef_[:2]
    table = group_report(
        None,
        pay,
        sensitive_features=group,
        control_features=controls[columns],
        sample_weight=weights,
        grouping=Grouping(reference=2, over_controls="regression"),
        **QUICK,
    )
    np.testing.assert_allclose(table["mean_gap"], [*oracle, 0], atol=1e-7)


def test_controls_that_give_a_group_away_or_are_missing_are_refused():
    pay, group, controls = staff(500, 0, n_groups=3)
    for extra, message in (
        (3.0 * (group == 0), "group 0 perfectly"),
        (np.where(pay > 2, np.nan, 1), "missing"),
    ):
        with pytest.raises(ValueError, match=message):
            mean_unfairness(
                None,
                pay,
                sensitive_features=group,
                control_features=controls.assign(extra=extra),
                grouping=REGRESSION,
            )


@pytest.mark.slow
def test_the_intervals_of_a_regression_and_of_medians_cover():
    covered, (pay, group, _) = [], staff(1_000_000, 0)
    median_gap = np.median(pay[group == 0]) - np.median(pay[group == 1])
    for seed in range(1, 301):
        pay, group, controls = staff(400, seed)
        given = {"sensitive_features": group, "n_resamples": 1}
        adjusted = group_report(
            None,
            pay,
            **given,
            control_features=controls,
            grouping=Grouping(reference=1, over_controls="regression"),
        ).iloc[0]
        plain = group_report(None, pay, **given, grouping=Grouping(reference=1)).iloc[0]
        assert plain["median_gap"] == pytest.approx(
            np.median(pay[group == 0]) - np.median(pay[group == 1])
        )
        covered.append(
            [
                adjusted["mean_gap_low"] < -0.1 < adjusted["mean_gap_high"],
                plain["median_gap_low"] < median_gap < plain["median_gap_high"],
            ]
        )
    assert (np.mean(covered, axis=0) >= 0.93).all()


@pytest.mark.parametrize(
    "scores", [[1, 2, 2, 2, 2, 3], [1, 1, 2, 3, 4, 4], [5, 1, 4, 2, 3], [1, 1, 1, 2]]
)
def test_ties_at_the_median_are_not_above_it(scores):
    scores = np.repeat(scores, 21) + 0.5
    sex = np.resize(["f", "m", None], len(scores))
    table = group_report(
        None,
        scores,
        sensitive_features=sex,
        threshold="above_median",
        grouping=Grouping(missing="ignore"),
        **QUICK,
    )
    is_above = pd.Series(scores > np.median(scores)).groupby(pd.Series(sex).fillna("(missing)"))
    assert table.set_index("group")["n_selected"].to_dict() == is_above.sum().to_dict()
    page = audit(
        scores,
        sex,
        metric="ratio",
        threshold="above_median",
        max_unfairness=0.2,
        grouping=Grouping(missing="ignore"),
        baseline=2 * scores,
    )
    assert "strictly above the median" in page.text
    with pytest.raises(ValueError, match="selects the high scores"):
        audit(scores, sex == "f", threshold="above_median", favorable="low")
    with pytest.raises(ValueError, match="selection_rate=0.5"):
        make_fairness_scorer("ratio", threshold="above_median")


@pytest.mark.parametrize("over_controls", ["adjusted", "regression"])
def test_the_page_shows_the_levels_that_an_adjusted_gap_hides(over_controls):
    rng = np.random.default_rng(0)
    job, sex = (
        pd.Series(np.char.add("job ", rng.integers(9, size=4000).astype(str)), name="job"),
        rng.integers(2, size=4000),
    )
    pay = rng.normal(10, 0.1, 4000) + 0.2 * sex * (1 * (job == "job 1") - (job == "job 2"))
    page = audit(
        pay,
        sex,
        control_features=job,
        grouping=Grouping(over_controls=over_controls),
        metric="mean",
        max_unfairness=0.05,
    )
    assert page.report.budget["verdict"].item() == "holds"
    text = page.sections["Which control levels stand out?"]
    assert "9 of the 9 levels were looked at" in text
    assert "In 2 the gap is over" in text
    gap = pay[job == "job 2"].groupby(sex[job == "job 2"]).mean().diff().iloc[1]
    assert page.row("job 2")[:2] + page.row("job 2")[4:5] == ["1", "0", f"{-gap:.3f}"]


def test_movers_and_a_reversed_effect():
    rng, n = np.random.default_rng(0), 4000
    X = pd.DataFrame(
        {
            "age": rng.integers(18, 80, n),
            "claims": rng.poisson(0.5, n),
            "car": rng.choice(["van", "saloon", "rare"], n, p=[0.5, 0.497, 0.003]),
        }
    )
    exposure, encoder = rng.uniform(0.1, 1, n), (OneHotEncoder(), ["car"])
    old = 100 + 10 * X["claims"] + X["age"] / 2
    new = 100 - 10 * X["claims"] + X["age"] + 500 * (X["car"] == "rare")
    before, after = (
        make_pipeline(
            make_column_transformer(encoder, remainder="passthrough"), LinearRegression()
        ).fit(X, y)
        for y in (old, new)
    )
    page = audit_model(
        after,
        X.index % 2,
        X,
        old + rng.normal(0, 30, n),
        baseline=before,
        sample_weight=exposure,
        favorable="low",
    )
    movers = page.report.movers
    change = dict(zip(movers["level"], movers["change"], strict=True))
    is_van = X["car"] == "van"
    assert change["van"] == pytest.approx(np.average((new - old)[is_van], weights=exposure[is_van]))
    assert change["rare"] > 400
    assert movers["n"].iloc[0] >= 30
    assert (movers.query("feature == 'age'")["n"].sum()) == n
    assert "rare" not in page.sections["Whose scores move the most?"]
    assert "The effect of “claims” now runs the other way" in page.found
    assert audit_model(before, X.index % 2, X, old, baseline=before).found.count("Reversed") == 0
