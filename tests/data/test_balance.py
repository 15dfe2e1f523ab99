"""Rates and distances at equal controls, against populations whose truth is known."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from fairipm import FairBoostingRegressor, FairClassifier, FairnessWarning, FairRegressor, Grouping
from fairipm.metrics import (
    group_report,
    kolmogorov_unfairness,
    make_fairness_scorer,
    mean_unfairness,
    ratio_unfairness,
    unfairness_report,
)
from tests.audit.pages import audit

REGRESSION = Grouping(over_controls="regression")
TOP_FIFTH = make_fairness_scorer("ratio", selection_rate=0.2)


def within(group, controls, grouping=REGRESSION):
    return {"sensitive_features": group, "control_features": controls, "grouping": grouping}


def unequal_spreads(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    group = rng.integers(2, size=n_rows)
    control = rng.normal(size=n_rows) * (1 + 0.5 * group)
    return group, control, control + 0.3 * rng.normal(size=n_rows)


def true_ratio(shift, cut):
    """Integrate over the controls where both groups are, by their overlap."""
    control = np.linspace(-8, 8, 4001)
    narrow, wide = stats.norm.pdf(control), stats.norm.pdf(control, scale=1.5)
    overlap = narrow * wide / (narrow + wide)
    rates = [overlap @ stats.norm.sf(cut, control - each, 0.3) for each in (shift, 0)]
    return rates[0] / rates[1]


@pytest.mark.parametrize(("shift", "verdict"), [(0, "holds"), (0.45, "fails")])
def test_a_control_that_is_more_spread_in_one_group_neither_makes_nor_hides_a_gap(shift, verdict):
    group, control, score = unequal_spreads(20_000)
    score = score - shift * group
    options = {"control_features": control, "grouping": REGRESSION}
    budget = audit(score, group, metric=TOP_FIFTH, max_unfairness=0.2, **options).report.budget
    truth = 1 - true_ratio(shift, np.quantile(score, 0.8))
    assert budget["value"].item() == pytest.approx(truth, abs=0.03)
    assert budget["ci_low"].item() <= truth <= budget["ci_high"].item()
    assert budget["verdict"].item() == verdict


def test_groups_that_differ_only_in_how_two_controls_go_together():
    rng = np.random.default_rng(0)
    group, first, noise = rng.integers(2, size=20_000), *rng.normal(size=(2, 20_000))
    second = np.where(group, 0.6, -0.6) * first + 0.8 * noise
    score = first + second + 0.3 * rng.normal(size=20_000)
    rows = within(group, np.c_[first, second])
    assert ratio_unfairness(None, score, selection_rate=0.2, **rows) < 0.05


def test_three_groups_and_a_job():
    rng = np.random.default_rng(0)
    group, job = rng.choice(3, 20_000, p=[0.6, 0.3, 0.1]), rng.integers(40, size=20_000)
    age = rng.normal(40 + 3 * group, 5 + 2 * group)
    score = age / 5 + job / 20 + 0.3 * rng.normal(size=20_000)
    controls = pd.DataFrame({"age": age, "job": job.astype(str)})
    assert kolmogorov_unfairness(None, score, **within(group, controls)) < 0.03


def test_a_level_that_holds_one_group_does_not_dilute_a_ratio():
    level = np.repeat(["mixed", "mixed", "board"], 1000)
    group, rates = np.repeat([0, 1, 1], 1000), np.repeat([0.05, 0.1, 0.9], 1000)
    selected = (np.arange(3000) % 1000 < 1000 * rates).astype(int)
    rows = within(group, level, Grouping(over_controls="adjusted"))
    assert ratio_unfairness(None, selected, **rows) == pytest.approx(0.5)


def test_the_gap_in_means_is_that_of_least_squares_beside_balanced_rates():
    group, control, score = unequal_spreads(2000)
    score = score + 0.5 * control**2
    expected = np.linalg.lstsq(np.c_[group, control, np.ones(2000)], score)[0][0]
    rows = within(group, control, Grouping(over_controls="regression", reference=0))
    assert mean_unfairness(None, score, **rows) == pytest.approx(expected)
    assert group_report(None, score, **rows)["mean_gap"][1] == pytest.approx(expected)


def test_the_result_does_not_depend_on_the_order_of_the_rows():
    group, control, score = unequal_spreads(2000)
    forward = kolmogorov_unfairness(None, score, **within(group, control))
    backward = kolmogorov_unfairness(None, score[::-1], **within(group[::-1], control[::-1]))
    assert forward == pytest.approx(backward)


@pytest.mark.slow
def test_a_fair_score_seldom_draws_an_alarm():
    p_values = []
    for seed in range(60):
        group, control, score = unequal_spreads(1000, seed)
        report = unfairness_report(None, score, **within(group, control), n_resamples=39)
        p_values.append(report["p_value"]["kolmogorov"])
    assert np.mean(np.array(p_values) <= 0.05) <= 0.15


def beyond_balance(kind):
    rng = np.random.default_rng(0)
    controls = rng.uniform(-1, 1, size=(8000, 3))
    if kind == "no counterparts":
        return (np.abs(controls[:, 0]) > 0.5).astype(int), controls, controls[:, 0] ** 2
    sign = np.sign(controls.prod(axis=1))
    return (rng.random(8000) < 0.5 + 0.3 * sign).astype(int), controls, sign + controls[:, 0]


@pytest.mark.parametrize("kind", ["no counterparts", "three controls act together"])
def test_controls_that_cannot_be_balanced_get_no_figure_verdict_or_model(kind):
    group, controls, score = beyond_balance(kind)
    with pytest.raises(ValueError, match="cannot be balanced"):
        kolmogorov_unfairness(None, score, **within(group, controls))
    with pytest.raises(ValueError, match="cannot be balanced"):
        FairBoostingRegressor(grouping=REGRESSION).fit(
            controls, score, sensitive_features=group, control_features=controls
        )
    options = {"control_features": controls, "grouping": REGRESSION, "max_unfairness": 0.2}
    with pytest.warns(FairnessWarning, match="cannot be balanced"):
        page = audit(score, group, metric=TOP_FIFTH, **options)
    assert page.report.budget["verdict"].item() == "undecided"
    assert page.report.groups[["gap", "selection_rate"]].iloc[1].isna().any()
    assert "the controls cannot be balanced" in page.found
    assert "chance" not in page.found
    assert np.isfinite(mean_unfairness(None, score, **within(group, controls)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        FairRegressor(hidden_layer_sizes=(), random_state=0),
        FairRegressor(hidden_layer_sizes=(), max_unfairness=0.1),
        FairBoostingRegressor(n_jobs=1, random_state=0),
        FairBoostingRegressor(max_unfairness=0.1, n_jobs=1),
    ],
    ids=repr,
)
def test_training_adds_no_bias_to_cancel_a_difference_in_age(model):
    rng = np.random.default_rng(0)
    group, skill, noise, other = rng.integers(2, size=8000), *rng.normal(size=(3, 8000))
    age = rng.normal(40 + 8 * group, 5 + 5 * group)
    X = np.c_[age, skill, group + 0.5 * noise]
    model.set_params(grouping=REGRESSION)
    model.fit(X, age / 5 + skill + 0.3 * other, sensitive_features=group, control_features=age)
    at_48 = [model.predict(np.c_[np.full(8000, 48), skill, k + 0.5 * noise]) for k in (0, 1)]
    assert stats.ks_2samp(*at_48).statistic < 0.05


@pytest.mark.parametrize("over_controls", ["adjusted", "regression"])
def test_levels_of_one_person_change_nothing(over_controls):
    rng = np.random.default_rng(0)
    job = np.append(np.arange(30).repeat(10), 30 + np.arange(500)).astype(str)
    group, pay = rng.integers(2, size=800), rng.normal(size=800)
    grouping = Grouping(over_controls=over_controls, reference=0)
    whole = group_report(None, pay, **within(group, job, grouping))
    shared = group_report(None, pay[:300], **within(group[:300], job[:300], grouping))
    for name in "mean_gap", "mean_gap_low", "gap":
        assert whole[name][1] == pytest.approx(shared[name][1], abs=0.002)


def test_high_pay_in_jobs_of_one_sex_does_not_widen_the_interval():
    rng = np.random.default_rng(0)
    job, group = rng.integers(50, size=1000), rng.integers(2, size=1000)
    pay = rng.normal(50, 5, 1000)
    rows = within(np.append(group, [0] * 9), np.append(job, [99] * 9).astype(str))
    row = group_report(None, np.append(pay, rng.lognormal(6, 1, 9)), **rows).set_index("group")
    width = (row["mean_gap_high"] - row["mean_gap_low"]).max()
    assert width == pytest.approx(2 * 1.96 * 5 * np.sqrt(4 / 950), rel=0.1)


def hires(*cells):
    """Each cell has its group, its job, its number of rows, and how many of them were hired."""
    group, job, sizes, _ = zip(*cells, strict=True)
    hired = np.concatenate([np.arange(size) < n_hired for *_, size, n_hired in cells])
    return hired.astype(int), np.repeat(group, sizes), np.repeat(job, sizes)


@pytest.mark.parametrize(
    ("job", "n_hired", "ratio"), [("clerk", 100, 0.5), ("driver", 2000, 5 / 6)]
)
def test_a_third_group_is_compared_in_the_jobs_that_it_holds(job, n_hired, ratio):
    others = [(k, *each) for k in "AB" for each in [("clerk", 4000, 200), ("driver", 4000, 2400)]]
    hired, group, jobs = hires(*others, ("C", job, 4000, n_hired))
    options = {"control_features": jobs, "grouping": Grouping(over_controls="adjusted")}
    page = audit(hired, group, metric="ratio", max_unfairness=0.2, **options)
    assert page.report.budget["value"].item() == pytest.approx(1 - ratio)
    assert page.report.groups["impact_ratio"].tolist() == pytest.approx([1, 1, ratio])
    rate = n_hired / 4000
    assert f"{rate:.1%} of “C” are selected, against {rate / ratio:.1%} of" in page.found


@pytest.mark.parametrize("criterion", ["statistical_parity", "equal_opportunity"])
def test_a_budget_holds_for_a_third_group_in_the_job_that_it_holds(criterion):
    rng = np.random.default_rng(0)
    group, noise = rng.integers(3, size=24_000), rng.normal(size=(3, 24_000))
    is_driver = (group < 2) & (noise[0] > 0)
    X = np.c_[is_driver, noise[1] - 0.5 * (group == 2), noise[2]]
    y = X @ [3, 1, 1] + rng.logistic(size=24_000) > 3
    grouping = Grouping(over_controls="adjusted")
    rule = make_fairness_scorer("ratio", selection_rate=0.4, grouping=grouping, criterion=criterion)
    model = FairClassifier(hidden_layer_sizes=(), max_unfairness=0.2, metric=rule)
    model.fit(X, y, sensitive_features=group, control_features=is_driver)
    counted = ~is_driver & (y | (criterion == "statistical_parity"))
    rates = [model.predict(X)[counted & (group == k)].mean() for k in range(3)]
    assert min(rates) / max(rates) > 0.8
