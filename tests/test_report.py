import numpy as np
import pandas as pd
import pytest
from scipy import stats

from fairipm import FairnessWarning
from fairipm.metrics import unfairness_report
from tests.helpers import METRICS, toy


def test_values_and_worst_pair():
    _, value, label, group = toy(900, shares=(0.3, 0.5, 0.2))
    shared = {"sensitive_features": np.take([*"abc"], group), "criterion": "equal_opportunity"}
    report = unfairness_report(label, value, random_state=0, **shared)
    columns = "value ci_low ci_high noise_floor p_value group_a group_b n_a n_b"
    assert list(report) == columns.split()
    assert report["value"].to_dict() == {k: f(label, value, **shared) for k, f in METRICS.items()}
    sizes = np.bincount(group[label == 1])
    assert report.loc["wasserstein", "group_a":].tolist() == ["a", "c", sizes[0], sizes[2]]
    assert (report["p_value"] == 1 / 201).all()
    pd.testing.assert_frame_equal(report, unfairness_report(label, value, random_state=0, **shared))


def test_noise_floor_follows_the_kolmogorov_law():
    scores, groups = np.random.default_rng(0).random(2000), np.arange(2000) < 400
    report = unfairness_report(
        None, scores, sensitive_features=groups, n_resamples=600, random_state=0
    )
    law = 1.36 * np.sqrt(1 / 400 + 1 / 1600)
    assert report.loc["kolmogorov", "noise_floor"] == pytest.approx(law, rel=0.1)
    exact = stats.ks_2samp(scores[groups], scores[~groups]).pvalue
    assert report.loc["kolmogorov", "p_value"] == pytest.approx(exact, abs=0.07)


def test_groups_are_shuffled_within_strata():
    _, _, label, group = toy(1000)
    scores = label + np.random.default_rng(1).random(1000)  # fair given the label, and only then
    options = {"sensitive_features": group, "random_state": 0}
    assert unfairness_report(label, scores, **options)["p_value"].max() < 0.01
    assert (
        unfairness_report(label, scores, criterion="equalized_odds", **options)["p_value"].min()
        > 0.05
    )


@pytest.mark.parametrize("shift", [0, 0.1, 1])
def test_coverage_and_false_alarms(shift):
    rng, groups = np.random.default_rng(0), np.arange(200) < 60
    truth = pd.Series({"kolmogorov": 2 * stats.norm.cdf(shift / 2) - 1, "wasserstein": shift})
    reports = pd.concat(
        unfairness_report(
            None,
            rng.normal(size=200) + shift * groups,
            sensitive_features=groups,
            n_resamples=39,
            random_state=k,
        ).loc[truth.index]
        for k in range(200)
    )
    truth = truth[reports.index]
    assert ((reports["ci_low"] <= truth) & (truth <= reports["ci_high"])).mean() > 0.92
    if shift == 0:
        assert 0.015 < (reports["p_value"] <= 0.05).mean() < 0.09
    if shift == 1:
        assert (reports["ci_low"] > 0).mean() > 0.9


def test_a_constant_tiny_cell_does_not_narrow_the_interval():
    decisions, groups = np.r_[0.0, 0, np.arange(200) % 5 == 0], np.arange(202) < 2
    with pytest.warns(FairnessWarning, match="2 rows"):
        report = unfairness_report(None, decisions, sensitive_features=groups, random_state=0)
    assert report.loc["kolmogorov", "ci_low"] == 0


def test_weights_that_depend_on_the_group():
    rng, small = np.random.default_rng(0), np.arange(400) < 40
    options = {"sensitive_features": small, "n_resamples": 39, "random_state": 0}
    scores = rng.normal(size=400) + 0.5 * small
    balanced = unfairness_report(None, scores, sample_weight=1 + 8 * small, **options)
    plain = unfairness_report(None, scores, **options)
    pd.testing.assert_frame_equal(balanced[:4], plain[:4])  # total variation's bins do move
    weights = np.where(small, rng.lognormal(sigma=1.5, size=400), 1)
    fair = [
        unfairness_report(None, rng.normal(size=400), sample_weight=weights, **options)
        for _ in range(60)
    ]
    assert (pd.concat(fair)["p_value"] <= 0.05).mean() < 0.12
