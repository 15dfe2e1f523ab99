import numpy as np
import pandas as pd
import pytest
from scipy import stats

from fairipm import FairnessWarning, Grouping
from fairipm.metrics import _resampling, unfairness_report
from fairipm.metrics._resampling import critical_value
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


@pytest.mark.slow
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


def decisions(*cells):
    """Return the arguments for groups that are each given as (selected, rows)."""
    y_pred = np.concatenate([np.arange(rows) < selected for selected, rows in cells])
    groups = np.repeat(range(len(cells)), [rows for _, rows in cells])
    return {"y_pred": 1 * y_pred, "sensitive_features": groups, "random_state": 0}


def test_a_small_cell_does_not_hide_a_certain_gap_between_large_ones():
    large = (1200, 2000), (800, 2000)
    alone, beside = (unfairness_report(None, **decisions(*large, *c)) for c in ([], [(6, 12)]))
    assert (beside["p_value"] == 1 / 201).all()
    assert beside.loc["kolmogorov", "ci_low"] > 0.15
    np.testing.assert_allclose(beside["ci_low"], alone["ci_low"], atol=0.02)
    assert beside.loc["kolmogorov", "ci_high"] > 0.35  # the small cell's own gap is still open


def test_nobody_selected_still_has_the_exact_upper_bound():
    with pytest.warns(FairnessWarning, match="same score"):
        report = unfairness_report(None, **decisions((0, 200), (0, 20)))
    exact = stats.binomtest(0, 20, alternative="less").proportion_ci().high
    np.testing.assert_allclose(report["ci_high"].drop("kernel"), exact, atol=0.002)


@pytest.mark.filterwarnings("ignore:Every row gets the same")
def test_rare_decisions_are_covered():
    """Sum over every count in a group of 20 whose true rate is 0.1, beside one whose rate is 0."""
    covered = 0
    for count in range(9):
        report = unfairness_report(None, **decisions((0, 200), (count, 20)))
        low, high = report.loc["kolmogorov", ["ci_low", "ci_high"]]
        covered += stats.binom.pmf(count, 20, 0.1) * (low <= 0.1 <= high)
    assert covered >= 0.95


def test_one_huge_weight_makes_a_small_cell():
    scores, weights = np.random.default_rng(0).random(2000), np.r_[1e6, np.ones(1999)]
    options = {"sensitive_features": np.arange(2000) % 2, "sample_weight": weights}
    with pytest.warns(FairnessWarning, match="1000 rows.*effective size of 1.0"):
        report = unfairness_report(None, scores, random_state=0, **options)
    assert report.loc["kolmogorov", "value"] > 0.5
    assert (report["ci_low"] == 0).all()
    assert (report["p_value"] > 0.05).all()


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("n_groups", [2, 12])
@pytest.mark.parametrize("constant", [0, 1, 0.3])
def test_constant_predictions_have_no_noise(constant, n_groups, weighted):
    options = {"sensitive_features": np.arange(700) % n_groups, "n_resamples": 20}
    options["sample_weight"] = 2 + np.sin(np.arange(700)) if weighted else None
    with pytest.warns(FairnessWarning, match="same score"):
        report = unfairness_report(None, np.full(700, constant), random_state=0, **options)
    assert (report[["value", "ci_low", "noise_floor"]] == 0).all(axis=None)
    assert (report["p_value"] == 1).all()


def test_a_few_heavy_rows_raise_no_false_alarm():
    """One selected row in 100, where a fair model gives four on average, is not rare."""
    arguments = decisions((41, 1000), (1, 100))
    report = unfairness_report(None, **arguments, sample_weight=1 + 9 * arguments["y_pred"])
    assert report.loc["kolmogorov", "value"] > 0.2
    assert report.loc["kolmogorov", "ci_low"] == 0
    assert report.loc["kolmogorov", "p_value"] > 0.05


@pytest.mark.parametrize("n_draws", [19, 21, 30, 39, 200])
def test_a_critical_value_holds_at_any_number_of_draws(n_draws):
    rank = critical_value(np.arange(n_draws, 0, -1)[None], 0.95)
    assert (rank - 1) / (n_draws + 1) < 0.95 <= rank / (n_draws + 1)


def test_the_mean_over_many_small_levels_is_not_mistaken_for_a_gap():
    rng, levels, groups = np.random.default_rng(0), np.arange(600) // 30, np.arange(600) % 2
    options = {"sensitive_features": groups, "control_features": levels, "n_resamples": 39}
    options |= {"grouping": Grouping(over_controls="mean"), "random_state": 0}
    noise = rng.normal(size=600) + levels
    with pytest.warns(FairnessWarning, match="mostly noise.*over_controls='adjusted'"):
        fair = unfairness_report(None, noise, **options)
    unfair = unfairness_report(None, noise + 1.5 * groups, **options)
    assert fair.loc["kolmogorov", "value"] > 0.2
    assert (fair["ci_low"] == 0).all()
    assert (fair["p_value"] > 0.05).all()
    low, high = unfair.loc["kolmogorov", ["ci_low", "ci_high"]]
    assert 0 < low < 2 * stats.norm.cdf(0.75) - 1 < high


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["smooth", "rare", "weighted"])
def test_draws_from_histograms_match_draws_from_rows(kind, monkeypatch):
    rng = np.random.default_rng(0)
    group, scores = rng.choice(3, 3000, p=[0.7, 0.28, 0.02]), rng.normal(size=3000)
    scores = (scores > 2.3) * 1 if kind == "rare" else scores + 0.3 * group
    options = {"sensitive_features": group, "n_resamples": 1000, "random_state": 0}
    options["sample_weight"] = rng.lognormal(0, 0.5, 3000) if kind == "weighted" else None
    by_rows = unfairness_report(None, scores, **options)
    monkeypatch.setattr(_resampling, "_MANY_ROWS", 1)
    by_histograms = unfairness_report(None, scores, **options)
    assert not by_rows.equals(by_histograms)
    for column in "ci_high", "noise_floor":
        np.testing.assert_allclose(by_histograms[column], by_rows[column], rtol=0.1)
    np.testing.assert_allclose(by_histograms["p_value"], by_rows["p_value"], atol=0.06)
