"""Mean gaps and adjusted gaps, against least squares with a column for each level."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from benchmarks import verdicts
from fairipm import FairBoostingRegressor, FairnessWarning, FairRegressor, Grouping
from fairipm.metrics import (
    group_report,
    kernel_unfairness,
    kolmogorov_unfairness,
    mean_scorer,
    mean_unfairness,
    ratio_unfairness,
    unfairness_report,
)

RNG, N = np.random.default_rng(0), 900
LEVEL = RNG.integers(30, size=N)
SEX, RACE = (RNG.random(N) < 0.2 + LEVEL / 50).astype(int), RNG.integers(2, size=N)
PAY = 10 + LEVEL / 10 - 0.3 * SEX + 0.1 * RACE + RNG.normal(0, 0.4, N)
WEIGHTS = RNG.uniform(0.2, 2, N)
ADJUSTED = {"control_features": LEVEL, "grouping": Grouping(over_controls="adjusted")}


def coefficients(outcome, indicators, weights=None, rows=slice(None)):
    root = np.sqrt(np.ones(N) if weights is None else weights)[rows, None]
    design = np.c_[indicators, np.eye(30)[LEVEL]][rows]
    solution = np.linalg.lstsq(design * root, np.c_[outcome][rows] * root)[0]
    return solution[: design.shape[1] - 30]


def test_plain_means():
    women, men = PAY[SEX == 1].mean(), PAY[SEX == 0].mean()
    gap = abs(women - men)
    assert mean_unfairness(None, PAY, sensitive_features=SEX) == pytest.approx(gap)
    assert kernel_unfairness(None, PAY, sensitive_features=SEX, kernel="linear") == pytest.approx(
        gap
    )
    for grouping, base in (None, max(women, men)), (Grouping(reference=0), men):
        value = mean_unfairness(None, PAY, sensitive_features=SEX, grouping=grouping, relative=True)
        assert value == pytest.approx(gap / base)
    with pytest.raises(ValueError, match="not above 0"):
        mean_unfairness(None, -PAY, sensitive_features=SEX, relative=True)

    truth = PAY + 0.2 * SEX + RNG.normal(size=N)
    row = group_report(truth, PAY, sensitive_features=SEX, grouping=Grouping(reference=0)).iloc[1]
    expected = [women - men, (women - men) / men, (women - men) / PAY.std()]
    assert row[["mean_gap", "relative_gap", "standardized_gap"]].tolist() == pytest.approx(expected)
    welch = stats.ttest_ind(PAY[SEX == 1], PAY[SEX == 0], equal_var=False).confidence_interval()
    assert row[["mean_gap_low", "mean_gap_high"]].tolist() == pytest.approx(welch, abs=0.005)
    student = stats.ttest_1samp((PAY - truth)[SEX == 1], 0).confidence_interval()
    assert row[["calibration_gap_low", "calibration_gap_high"]].tolist() == pytest.approx(
        student, abs=0.005
    )


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["unweighted", "weighted"])
def test_the_adjusted_gap_is_a_regressions_coefficient_for_crossed_groups(weights):
    expected = np.append(0, coefficients(PAY, np.eye(4)[2 * SEX + RACE][:, 1:], weights))
    grouping = Grouping(reference=(0, 0), over_controls="adjusted")
    options = {"sensitive_features": np.c_[SEX, RACE], "sample_weight": weights, **ADJUSTED}
    table = group_report(None, PAY, **options | {"grouping": grouping}, n_resamples=5)
    np.testing.assert_allclose(table["mean_gap"], expected, atol=1e-10)
    own = np.average(PAY, weights=(SEX + RACE == 0) * (1 if weights is None else weights))
    np.testing.assert_allclose(table["relative_gap"], expected / own, atol=1e-10)
    assert mean_unfairness(None, PAY, **options) == pytest.approx(np.ptp(expected))


def test_every_metric_takes_adjusted_terms():
    gaps = coefficients(PAY[:, None] <= PAY, SEX)
    assert kolmogorov_unfairness(None, PAY, sensitive_features=SEX, **ADJUSTED) == pytest.approx(
        np.abs(gaps).max()
    )
    selected = PAY >= 11.5
    share_of_women = pd.Series(SEX * 1.0).groupby(LEVEL).transform("mean").to_numpy()
    men = np.average(selected, weights=(1 - SEX) * share_of_women)
    women = np.average(selected, weights=SEX * (1 - share_of_women))
    value = ratio_unfairness(None, PAY, sensitive_features=SEX, threshold=11.5, **ADJUSTED)
    assert value == pytest.approx(1 - women / men)


def test_missing_small_and_estimated_groups_under_adjustment():
    groups = np.where(np.arange(N) < 60, np.nan, np.where(np.arange(N) < 80, 2, SEX))
    grouping = Grouping(over_controls="adjusted", missing="ignore", min_size=30)
    value = mean_unfairness(
        None, PAY, sensitive_features=groups, control_features=LEVEL, grouping=grouping
    )
    assert value == pytest.approx(-coefficients(PAY, SEX, rows=slice(80, None)).item())
    chance = 0.7 * SEX + 0.3 * RNG.random(N)
    grouping = Grouping({"sex": {"m": 0, "f": 1}}, over_controls="adjusted")
    value = mean_unfairness(
        None,
        PAY,
        sensitive_features=np.c_[1 - chance, chance],
        control_features=LEVEL,
        grouping=grouping,
    )
    assert value == pytest.approx(-coefficients(PAY, chance).item())


def test_a_group_that_shares_no_level_is_named():
    groups = np.where(LEVEL == 0, 2, SEX)
    with pytest.warns(FairnessWarning, match="No control level links group 2"):
        value = mean_unfairness(None, PAY, sensitive_features=groups, **ADJUSTED)
    assert value == pytest.approx(-coefficients(PAY, SEX, rows=LEVEL > 0).item())


@pytest.mark.slow
def test_adjusted_distances_find_a_gap_and_seldom_invent_one():
    rng, p_values = np.random.default_rng(1), []
    for seed in range(40):
        fair = LEVEL / 10 + rng.normal(0, 0.4, N)
        options = {"sensitive_features": SEX, "n_resamples": 39, "random_state": seed, **ADJUSTED}
        report = unfairness_report(None, fair, **options).loc["kolmogorov"]
        p_values.append(report["p_value"])
    assert np.sum(np.array(p_values) <= 0.05) <= 5
    assert unfairness_report(None, PAY, **options).loc["wasserstein", "ci_low"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", verdicts.ADJUSTED)
def test_the_adjusted_interval_covers_and_finds_a_gap_of_four_percent(name):
    covered, found = verdicts.adjusted_gap(*verdicts.ADJUSTED[name], 100)
    assert covered >= 0.91  # which a coverage of 96% misses one time in a hundred and fifty
    assert found >= 0.95 or name.startswith("600")


def test_a_mean_over_many_levels_that_is_mostly_noise_names_the_remedy():
    options = {"control_features": LEVEL % 15, "grouping": Grouping(over_controls="mean")}
    with pytest.warns(FairnessWarning, match="mostly noise.*'adjusted'"):
        mean_unfairness(None, RNG.normal(size=N), sensitive_features=RACE, **options)


@pytest.mark.parametrize("kind", [FairRegressor, FairBoostingRegressor])
def test_the_linear_kernel_closes_the_adjusted_gap_and_keeps_the_levels(kind):
    def draw(seed):
        rng = np.random.default_rng(seed)
        level = rng.integers(30, size=4000)
        sex = rng.random(4000) < 0.2 + level / 50
        X = pd.DataFrame(
            {"level": level, "grade": rng.normal(size=4000) - 1.5 * sex, "z": rng.normal(size=4000)}
        )
        return X, X @ [0.1, 0.3, 0.3], {"sensitive_features": sex, "control_features": level}

    X, y, rows = draw(0)
    model = kind(30, kernel="linear", grouping=ADJUSTED["grouping"], random_state=0).fit(
        X, y, **rows
    )
    X, y, rows = draw(1)
    assert mean_unfairness(None, model.predict(X), grouping=ADJUSTED["grouping"], **rows) < 0.1
    assert mean_unfairness(None, y, grouping=ADJUSTED["grouping"], **rows) > 0.4
    assert model.score(X, y) > 0.8
    adjusted = mean_unfairness(None, model.predict(X), grouping=ADJUSTED["grouping"], **rows)
    assert -mean_scorer(model, X, y, **rows) == adjusted
