"""`group_report` against pandas, fairlearn, SciPy and known truths."""

import numpy as np
import pandas as pd
import pytest
from fairlearn import metrics as fairlearn
from scipy import stats
from scipy.special import expit
from sklearn.metrics import mean_absolute_error, precision_score, roc_auc_score

from fairipm import FairnessWarning, Grouping
from fairipm.metrics import group_report, ratio_unfairness
from tests.helpers import toy

X, VALUE, Y, CODE = toy(1200, shares=(0.3, 0.45, 0.25))
GROUP, LEVEL = np.take([*"abc"], CODE), np.where(X[:, 3] > 0, "x", "y")
PREDICTION = VALUE / 3 + X[:, 2]
SCORE = expit(PREDICTION).round(2)
DECIDED = 1 * (SCORE >= 0.6)
WEIGHT = np.random.default_rng(0).uniform(0.2, 3, 1200)
PLAIN = "attribute stratum group n set_aside mean_score gap gap_low gap_high"
RATIOS = "n_selected selection_rate impact_ratio impact_ratio_low impact_ratio_high"
weighted_or_not = pytest.mark.parametrize("weights", [None, WEIGHT], ids=["unweighted", "weighted"])


def report(y_true, y_pred, groups=GROUP, **options):
    options = {"n_resamples": 39, "random_state": 0} | options
    return group_report(y_true, y_pred, sensitive_features=groups, **options)


def by_group(metrics, y_true, y_pred, weights):
    return fairlearn.MetricFrame(
        metrics=metrics,
        y_true=y_true,
        y_pred=y_pred,
        sensitive_features=GROUP,
        control_features=LEVEL,
        sample_params={name: {"sample_weight": weights} for name in metrics},
    ).by_group


@pytest.mark.parametrize(
    ("y_true", "y_pred", "options", "columns"),
    [
        (None, SCORE, {}, ""),
        (None, DECIDED, {}, RATIOS),
        (Y, SCORE, {}, "mean_target auc"),
        (Y, DECIDED, {}, f"{RATIOS} mean_target tpr fpr precision"),
        (Y, SCORE, {"selection_rate": 0.5}, f"{RATIOS} mean_target auc tpr fpr precision"),
        (VALUE, PREDICTION, {"threshold": 0}, f"{RATIOS} mean_target mae"),
    ],
)
def test_the_columns_follow_what_is_given(y_true, y_pred, options, columns):
    means = "reference mean_gap mean_gap_low mean_gap_high relative_gap standardized_gap"
    means += " median_gap median_gap_low median_gap_high"
    if y_true is not None and y_pred is not DECIDED:
        means += " calibration_gap calibration_gap_low calibration_gap_high"
    assert list(report(y_true, y_pred, **options)) == f"{PLAIN} {columns} {means}".split()


@weighted_or_not
def test_a_classifier_against_metric_frame(weights):
    of_decisions = {
        "selection_rate": fairlearn.selection_rate,
        "tpr": fairlearn.true_positive_rate,
        "fpr": fairlearn.false_positive_rate,
        "precision": precision_score,
    }
    of_scores = {"auc": roc_auc_score, "mean_score": fairlearn.mean_prediction}
    expected = by_group(of_decisions, Y, DECIDED, weights)
    expected = expected.join(by_group(of_scores, Y, SCORE, weights))
    expected = expected.join(by_group({"mean_target": fairlearn.mean_prediction}, Y, Y, weights))
    rates = expected["selection_rate"]
    expected["impact_ratio"] = rates / rates.groupby(level=0).transform("max")
    expected["n"] = pd.crosstab(LEVEL, GROUP).to_numpy().ravel()
    shared = {"control_features": LEVEL, "sample_weight": weights}
    words = np.array(["rejected", "hired"])
    for table, without in [
        (report(Y, SCORE, threshold=0.6, **shared), []),
        (report(words[Y], np.c_[SCORE, 1 - SCORE], threshold=0.6, pos_label="hired", **shared), []),
        (report(words[Y], words[DECIDED], pos_label="hired", **shared), [*of_scores]),
    ]:
        assert table["stratum"].tolist() == [f"control = {level}" for level in "xxxyyy"]
        assert table["group"].tolist() == [*"abcabc"]
        columns = expected.columns.drop(without)
        np.testing.assert_allclose(table[columns], expected[columns])


@weighted_or_not
def test_a_regressor_against_metric_frame(weights):
    metrics = {"mae": mean_absolute_error, "mean_score": fairlearn.mean_prediction}
    table = report(VALUE, PREDICTION, control_features=LEVEL, sample_weight=weights)
    np.testing.assert_allclose(table[[*metrics]], by_group(metrics, VALUE, PREDICTION, weights))
    means = by_group({"mean": fairlearn.mean_prediction}, VALUE, VALUE, weights)
    np.testing.assert_allclose(table["mean_target"], means["mean"])


def test_a_low_score_is_favourable_but_the_positive_class_stays():
    high, low = (report(Y, SCORE, threshold=0.6, favorable=side) for side in ("high", "low"))
    rates = pd.Series(SCORE < 0.6).groupby(GROUP).mean()
    np.testing.assert_allclose(low["selection_rate"], rates)
    np.testing.assert_allclose(low["impact_ratio"], rates / rates.max())
    pd.testing.assert_frame_equal(
        low.loc[:, "mean_target":"precision"], high.loc[:, "mean_target":"precision"]
    )


@pytest.mark.parametrize(
    ("reference", "favorable", "base"),
    [(None, "high", "c"), (None, "low", "a"), ("b", "high", "b"), ("b", "low", "b")],
)
def test_the_gap_is_scipys_signed_statistic(reference, favorable, base):
    table = report(None, SCORE, favorable=favorable, grouping=Grouping(reference=reference))
    tests = [stats.ks_2samp(SCORE[base == GROUP], SCORE[group == GROUP]) for group in "abc"]
    sign = 1 if favorable == "high" else -1
    np.testing.assert_allclose(table["gap"], [sign * t.statistic_sign * t.statistic for t in tests])
    others = table[table["group"] != base]
    assert (others["gap"] - others["gap_low"]).between(0.05, 0.15).all()
    assert (others["gap_high"] - others["gap"]).between(0.05, 0.15).all()


def test_where_the_cdfs_cross_the_sign_is_in_doubt():
    spread = stats.norm.ppf(np.arange(1, 1000) / 1000)
    table = report(None, np.r_[spread, 4 * spread + 0.01], np.repeat([0, 1], 999))
    assert abs(table.loc[0, "gap"]) > 0.25
    assert table.loc[0, "gap_low"] < -0.25 < 0.25 < table.loc[0, "gap_high"]


def test_a_row_for_each_attribute_stratum_and_group():
    frame = pd.DataFrame({"kind": GROUP, "level": LEVEL})
    grouping = Grouping("separate", reference={"kind": "a"})
    table = report(Y, SCORE, frame, grouping=grouping, criterion="equalized_odds", threshold=0.6)
    long = frame.assign(y=Y, score=SCORE, decided=DECIDED).melt(["y", "score", "decided"])
    cells = long.groupby(["variable", "y", "value"])
    keys = [(name, f"y = {y}", group) for name, y, group in cells.size().index]
    assert list(zip(table["attribute"], table["stratum"], table["group"], strict=True)) == keys
    np.testing.assert_allclose(table["n"], cells.size())
    np.testing.assert_allclose(
        table[["mean_score", "selection_rate"]], cells[["score", "decided"]].mean()
    )
    rates = cells["decided"].mean()["kind"].unstack()
    np.testing.assert_allclose(table["impact_ratio"][:6], rates.div(rates["a"], axis=0).stack())


def test_each_class_of_three_has_its_rows():
    truth, decided = np.digitize(VALUE, [-1, 1]), np.digitize(PREDICTION, [-0.5, 0.5])
    table = report(truth, decided, target_type="classification")
    rates = pd.crosstab(decided, GROUP, normalize="columns")
    np.testing.assert_allclose(table["selection_rate"], rates.to_numpy().ravel())
    recall = pd.Series(truth == decided).groupby([truth, GROUP]).mean()
    np.testing.assert_allclose(table["tpr"], recall)
    one = report(truth, decided, pos_label=1).drop(columns="stratum")
    pd.testing.assert_frame_equal(one, table[3:6].drop(columns="stratum").reset_index(drop=True))


def test_risk_parity_compares_losses_and_describes_scores():
    options = {"criterion": "risk_parity", "grouping": Grouping(reference="b"), "favorable": "low"}
    table = report(Y, DECIDED, **options)
    accuracy = pd.Series(Y == DECIDED).groupby(GROUP).mean()
    np.testing.assert_allclose(table["gap"], accuracy - accuracy["b"], atol=1e-12)
    np.testing.assert_allclose(table["mean_score"], pd.Series(DECIDED).groupby(GROUP).mean())
    with pytest.raises(ValueError, match="highest loss as the most favoured"):
        report(Y, DECIDED, criterion="risk_parity")


@weighted_or_not
@pytest.mark.parametrize("favorable", ["high", "low"])
@pytest.mark.parametrize("reference", [None, "b"])
def test_a_range_shows_the_metrics_worst_cut_off(reference, favorable, weights):
    options = {"selection_rate": (0.3, 0.9), "favorable": favorable, "sample_weight": weights}
    options |= {"grouping": Grouping(reference=reference), "control_features": LEVEL}
    worst = ratio_unfairness(None, SCORE, sensitive_features=GROUP, **options)
    assert report(None, SCORE, **options)["impact_ratio"].min() == pytest.approx(1 - worst)


@pytest.mark.parametrize("proxy", ["linear", "weighted"])
def test_estimated_groups_against_least_squares_and_weighted_means(proxy):
    p = expit(2 * X[:, 0])
    shares, columns = np.c_[1 - p, p], np.c_[SCORE, DECIDED, Y]
    grouping = Grouping({"g": {"a": 0, "b": 1}}, proxy=proxy)
    table = report(Y, SCORE, shares, grouping=grouping, threshold=0.6, sample_weight=WEIGHT)
    expected = [np.average(columns, axis=0, weights=WEIGHT * share) for share in shares.T]
    if proxy == "linear":
        root = np.sqrt(WEIGHT)[:, None]
        expected = np.linalg.lstsq(root * shares, root * columns, rcond=None)[0]
    np.testing.assert_allclose(table[["mean_score", "selection_rate", "mean_target"]], expected)
    np.testing.assert_allclose(table["n"], shares.sum(axis=0))


def counts(selected, sizes, **options):
    decided = np.concatenate([np.arange(n) < k for k, n in zip(selected, sizes, strict=True)])
    weights = np.where(decided, options.pop("selected_weight", 1), 1)
    return report(None, 1 * decided, np.repeat([0, 1], sizes), sample_weight=weights, **options)


def test_a_rate_of_zero_has_an_interval_and_gives_no_ratio():
    table = counts((100, 0), (200, 20))
    assert table.loc[1, ["impact_ratio", "impact_ratio_low"]].tolist() == [0, 0]
    exact = stats.binomtest(0, 20).proportion_ci().high
    assert table.loc[1, "impact_ratio_high"] == pytest.approx(exact / 0.5, rel=0.02)
    to_nobody = counts((100, 0), (200, 20), grouping=Grouping(reference=1))
    assert to_nobody["impact_ratio"].isna().all()
    with pytest.warns(FairnessWarning, match="same decision"):
        nobody = counts((0, 0), (200, 20), grouping=Grouping(reference=0))
    assert nobody.loc[1, "gap_high"] == pytest.approx(exact)
    assert nobody["impact_ratio"].isna().all()


@pytest.mark.parametrize("level", [0.8, 0.95])
def test_large_groups_get_the_textbook_intervals(level):
    row = counts((8000, 3000), (20_000, 10_000), confidence_level=level).loc[1]
    z = stats.norm.ppf([(1 - level) / 2, (1 + level) / 2])
    gap = -0.1 + z * np.sqrt(0.24 / 20_000 + 0.21 / 10_000)
    assert row[["gap_low", "gap_high"]].tolist() == pytest.approx(gap, abs=2e-4)
    ratio = stats.contingency.relative_risk(3000, 10_000, 8000, 20_000).confidence_interval(level)
    assert row[["impact_ratio_low", "impact_ratio_high"]].tolist() == pytest.approx(ratio, abs=5e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rates", "sizes", "weight"),
    [((0.03, 0.01), (200, 100), 1), ((0.02, 0.15), (100, 12), 1), ((0.3, 0.2), (200, 100), 10)],
    ids=["rare", "a tiny group", "the selected are few and heavy"],
)
@pytest.mark.filterwarnings("ignore:Every row gets the same")
def test_coverage_summed_over_the_likely_counts(rates, sizes, weight):
    laws = [stats.binom(n, p / (p + weight * (1 - p))) for n, p in zip(sizes, rates, strict=True)]
    first, second = (np.arange(law.ppf(0.002), law.ppf(0.998) + 1) for law in laws)
    truth, covered = np.array([rates[1] - rates[0], rates[1] / rates[0]]), 0
    for a in first:
        for b in second:
            table = counts((a, b), sizes, selected_weight=weight, grouping=Grouping(reference=0))
            low, high = (
                table.loc[1, [f"gap_{end}", f"impact_ratio_{end}"]] for end in ("low", "high")
            )
            holds = (low.to_numpy() <= truth) & (truth <= high.to_numpy())
            covered += laws[0].pmf(a) * laws[1].pmf(b) * holds
    assert covered.min() >= 0.95


def test_the_worst_cut_off_of_a_range_does_not_make_a_fair_model_look_unfair():
    rng, groups = np.random.default_rng(0), np.arange(1000) % 2
    rule = {"selection_rate": (0.1, 0.9), "n_resamples": 1}
    tables = [report(None, rng.normal(size=1000), groups, **rule) for _ in range(80)]
    assert np.mean([table["impact_ratio_high"].min() >= 1 for table in tables]) >= 0.95
    unfair = report(None, rng.normal(size=1000) + groups / 2, groups, **rule)
    assert unfair["impact_ratio_high"].min() < 0.9
