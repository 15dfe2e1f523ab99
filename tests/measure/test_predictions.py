"""Predictions and features that could be taken for something they are not."""

from datetime import timedelta
from fractions import Fraction

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import stats
from sklearn.calibration import CalibratedClassifierCV
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import (
    FixedThresholdClassifier,
    KFold,
    TunedThresholdClassifierCV,
    cross_val_score,
)
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

from fairipm import (
    FairBoostingClassifier,
    FairBoostingRegressor,
    FairClassifier,
    FairnessWarning,
    FairRegressor,
    FairSearchCV,
    TreeBinEncoder,
    fairness_path,
)
from fairipm.datasets import make_hiring
from fairipm.metrics import (
    group_report,
    kolmogorov_unfairness,
    make_fairness_scorer,
    mean_unfairness,
    ratio_unfairness,
    total_variation_unfairness,
    unfairness_report,
    wasserstein_unfairness,
)
from fairipm.penalty import kernel_penalty
from tests.helpers import toy

X, VALUE, Y, GROUP = toy(900)
BY = {"sensitive_features": GROUP}
PERCENT = np.rint(100 * stats.norm.cdf(VALUE / 2)).astype(int)
QUICK = {"max_iter": 30, "random_state": 0}


def ks(values, rows=slice(None)):
    values, group = np.asarray(values, float)[rows], GROUP[rows]
    return stats.ks_2samp(values[group == 0], values[group == 1]).statistic


@pytest.mark.parametrize("y_true", [None, Y, "the same"])
@pytest.mark.parametrize(
    "spell",
    [
        "{}%".format,
        "0,{:02}".format,
        "${},000".format,
        " {} ".format,
        lambda k: str(k).encode(),
        lambda k: timedelta(days=int(k)),
        lambda k: np.datetime64(int(k), "D"),
        lambda k: pd.Interval(k, k + 1),
    ],
)
def test_scores_of_another_type_are_refused(spell, y_true):
    y_pred = pd.Series([spell(k) for k in PERCENT])
    with pytest.raises(ValueError, match="Convert"):
        kolmogorov_unfairness(y_pred if isinstance(y_true, str) else y_true, y_pred, **BY)


def test_scores_inside_other_text_are_refused_and_so_are_a_few_texts():
    with pytest.raises(ValueError, match="could be scores"):
        kolmogorov_unfairness(None, [f"score of {k}" for k in PERCENT], **BY)
    for names in ["10%", "50%", "90%"], ["low", "medium", "high"]:
        with pytest.raises(ValueError, match="target_type='classification'"):
            kolmogorov_unfairness(None, np.take(names, PERCENT // 34), **BY)


def test_fractions_are_numbers():
    fractions = [Fraction(int(k), 100) for k in PERCENT]
    assert kolmogorov_unfairness(Y, fractions, **BY) == pytest.approx(ks(PERCENT))


@pytest.mark.parametrize("limits", [[500, 2000, 10_000], [500, 10_000]])
def test_amounts_on_both_sides_keep_their_units(limits):
    amounts = np.take(limits, PERCENT * len(limits) // 101)
    expected = stats.wasserstein_distance(amounts[GROUP == 0], amounts[GROUP == 1])
    with pytest.raises(ValueError, match="target_type"):
        wasserstein_unfairness(amounts, amounts, **BY)
    report = unfairness_report(amounts, amounts, n_resamples=5, target_type="regression", **BY)
    assert report.loc["wasserstein", "value"] == pytest.approx(expected)


@pytest.mark.parametrize("metric", [mean_unfairness, kolmogorov_unfairness, group_report])
@pytest.mark.parametrize("n_grades", [3, 7, 15])
def test_grades_on_both_sides_are_not_guessed_at(metric, n_grades):
    grades = 1 + PERCENT * n_grades // 101
    with pytest.raises(ValueError, match="unordered classes, or ordered.*target_type"):
        metric(grades, grades, **BY)
    gap = grades[GROUP == 1].mean() - grades[GROUP == 0].mean()
    assert mean_unfairness(grades, grades, target_type="regression", **BY) == pytest.approx(gap)
    rates = pd.Series(grades >= 2).groupby(GROUP).mean()  # only scores can have a cut-off
    actual = ratio_unfairness(grades, grades, threshold=2, **BY)
    assert actual == pytest.approx(1 - rates.min() / rates.max())


BANDS = ["low", "fair", "good", "high", "best"]
RANKS = PERCENT // 21
ORDERED = pd.Series(pd.Categorical.from_codes(RANKS, BANDS, ordered=True))


@pytest.mark.parametrize(
    "bands",
    [
        ORDERED.to_frame(),
        pl.Series(np.take(BANDS, RANKS), dtype=pl.Enum(BANDS)),
        pl.Series("band", np.take(BANDS, RANKS), dtype=pl.Enum(BANDS)).to_frame(),
        pa.array(ORDERED),
        pd.Series(pd.arrays.ArrowExtensionArray(pa.array(ORDERED))),
    ],
    ids=["frame", "polars", "polars frame", "Arrow", "Arrow in pandas"],
)
def test_every_ordered_container_keeps_its_order(bands):
    assert kolmogorov_unfairness(Y, bands, **BY) == pytest.approx(ks(RANKS))


def test_ordered_bands_that_are_also_the_classes_or_are_amounts():
    with pytest.raises(ValueError, match="whether their order counts"):
        kolmogorov_unfairness(ORDERED, ORDERED, **BY)
    actual = kolmogorov_unfairness(ORDERED, ORDERED, target_type="regression", **BY)
    assert actual == pytest.approx(ks(RANKS))
    amounts = 10**RANKS
    expected = stats.wasserstein_distance(amounts[GROUP == 0], amounts[GROUP == 1])
    actual = wasserstein_unfairness(None, pd.Categorical(amounts, ordered=True), **BY)
    assert actual == pytest.approx(expected)


WORDS = np.take(["denied", "approved"], Y)
DECIDED = np.take(["denied", "approved"], (PERCENT > 70).astype(int))
OPPORTUNITY = {"criterion": "equal_opportunity"}


@pytest.mark.parametrize(
    "call",
    [
        lambda **p: kolmogorov_unfairness(WORDS, DECIDED, **OPPORTUNITY, **BY, **p),
        lambda **p: kolmogorov_unfairness(WORDS, PERCENT / 101, criterion="risk_parity", **BY, **p),
        lambda **p: ratio_unfairness(None, DECIDED, **BY, **p),
        lambda **p: group_report(WORDS, DECIDED, **BY, **p),
        lambda **p: make_fairness_scorer(**OPPORTUNITY, **p)(
            LogisticRegression().fit(X, WORDS), X, WORDS, **BY
        ),
        lambda **p: FairClassifier(**OPPORTUNITY, **QUICK, **p).fit(X, WORDS, **BY),
        lambda **p: FairClassifier(**OPPORTUNITY, **p).partial_fit(X, WORDS, **BY),
        lambda **p: FairBoostingClassifier(**OPPORTUNITY, **QUICK, **p).fit(X, WORDS, **BY),
    ],
)
def test_a_positive_class_is_never_guessed(call):
    with pytest.raises(ValueError, match="pos_label must name the positive class"):
        call()
    call(pos_label="approved")


def test_no_warning_where_the_positive_class_does_not_matter():
    expected = ks(DECIDED == "approved")
    assert kolmogorov_unfairness(WORDS, DECIDED, **BY) == pytest.approx(expected)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: CalibratedClassifierCV(model, cv=2),
        lambda model: TunedThresholdClassifierCV(model, cv=2),
        FixedThresholdClassifier,
        lambda model: make_pipeline(CalibratedClassifierCV(make_pipeline(model), cv=2)),
    ],
)
def test_pos_label_is_found_behind_wrappers(wrap):
    model = wrap(FairClassifier(0, pos_label=0, **QUICK)).fit(X, Y)
    actual = make_fairness_scorer(**OPPORTUNITY)(model, X, Y, **BY)
    assert -actual == pytest.approx(ks(model.predict_proba(X)[:, 0], Y == 0))


@pytest.mark.usefixtures("routing")
def test_a_threshold_tuner_hides_pos_label_so_the_scorer_must_have_it():
    model = FairClassifier(0, pos_label=0, **QUICK).fit(X, Y)
    options = {"cv": "prefit", "refit": False, "thresholds": np.array([0.4, 0.6])}
    tuner = TunedThresholdClassifierCV(model, **options)
    with pytest.raises(ValueError, match="hides the estimator's pos_label"):
        tuner.set_params(scoring=make_fairness_scorer(**OPPORTUNITY)).fit(X, Y, **BY)
    tuner.set_params(scoring=make_fairness_scorer(pos_label=0, **OPPORTUNITY)).fit(X, Y, **BY)
    assert -tuner.best_score_ == pytest.approx(ks(tuner.predict(X), Y == 0))


def test_a_margin_speaks_for_the_positive_class():
    model = LinearSVC().fit(X, Y)
    options = {"response_method": "decision_function", "selection_rate": 0.2}
    actual = make_fairness_scorer("ratio", pos_label=0, **options)(model, X, Y, **BY)
    margin = model.decision_function(X)
    rates = pd.Series(margin <= np.sort(margin)[179]).groupby(GROUP).mean()
    assert -actual == pytest.approx(1 - rates.min() / rates.max())


@pytest.mark.parametrize("method", ["predict_proba", "predict", "decision_function"])
@pytest.mark.parametrize("criterion", ["statistical_parity", "equalized_odds"])
def test_a_fold_with_a_class_that_the_model_never_saw(method, criterion):
    y = np.where(np.arange(900) < 100, 2, Y)
    scorer = make_fairness_scorer(response_method=method, criterion=criterion, sensitive_columns=4)
    aware = np.c_[X, GROUP]
    first = cross_val_score(LogisticRegression(), aware, y, scoring=scorer, cv=KFold(3))[0]
    model = LogisticRegression().fit(aware[300:], y[300:])
    scores = getattr(model, method)(aware).reshape(900, -1)[:, -1]
    strata = [y == k for k in range(3)] if criterion == "equalized_odds" else [y >= 0]
    assert -first == pytest.approx(max(ks(scores, s & (np.arange(900) < 300)) for s in strata))


def test_the_remedy_for_an_unseen_class_works():
    y, proba = np.where(np.arange(900) < 100, 2, Y), np.c_[101 - PERCENT, PERCENT] / 101
    with pytest.raises(ValueError, match="column of zeros"):
        kolmogorov_unfairness(y, proba, labels=[0, 1], **BY)
    actual = kolmogorov_unfairness(y, np.c_[proba, 0 * y], labels=[0, 1, 2], **BY)
    assert actual == pytest.approx(ks(PERCENT))


def test_constant_decisions_are_named():
    with pytest.warns(FairnessWarning, match="same decision"):
        assert kolmogorov_unfairness(Y, 0 * Y, **BY) == 0


DATES = pd.Series(pd.date_range("2020", periods=900)).mask(Y == 1)


@pytest.mark.parametrize("kind", [FairRegressor, FairBoostingRegressor, TreeBinEncoder])
@pytest.mark.parametrize(
    "times",
    [
        DATES.to_frame("when"),
        (DATES - DATES.min()).to_frame("when"),
        DATES.dt.tz_localize("UTC").to_frame("when"),
        DATES.to_numpy()[:, None],
        pl.DataFrame({"when": DATES.to_numpy(), "x": VALUE}),
    ],
    ids=["dates", "durations", "zoned", "NumPy", "polars"],
)
def test_dates_are_not_numbers(kind, times):
    with pytest.raises(ValueError, match="dates or times"):
        kind().fit(times, VALUE)


@pytest.mark.parametrize("chunk", [3000, 100])
def test_a_stream_that_trains_no_step_says_so(chunk):
    X, _, y, group = toy(3000)
    model = FairClassifier(criterion="equalized_odds")

    def feed():
        for rows in np.split(np.arange(3000), 3000 // chunk):
            model.partial_fit(X[rows], y[rows], sensitive_features=(group * y)[rows])

    with pytest.warns(FairnessWarning, match="two rows of group 1 where y = 0") as caught:
        feed()
    assert (model.n_iter_, len(caught)) == (0, 1)


@pytest.mark.parametrize("wrap", [lambda model: model, make_pipeline])
def test_a_warning_points_at_the_users_line(wrap):
    with pytest.warns(FairnessWarning) as caught:
        wrap(FairRegressor(max_iter=1)).fit(X, VALUE)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.slow
def test_the_penalty_on_no_rows_a_zero_bandwidth_and_strict_types():
    assert kernel_penalty(np.zeros(0), np.zeros(0, int)) == kernel_penalty([], []) == 0
    for zero in np.float32(0), np.zeros(()), jax.numpy.zeros(()):
        with pytest.raises(ValueError, match="bandwidth"):
            kernel_penalty(VALUE, GROUP, kernel="gaussian", bandwidth=zero)
    with jax.numpy_dtype_promotion("strict"):
        strict = jax.grad(kernel_penalty)(VALUE[:20], GROUP[:20], kernel="laplacian")
    expected = jax.grad(kernel_penalty)(VALUE[:20], GROUP[:20], kernel="laplacian")
    np.testing.assert_array_equal(strict, expected)


def fit(model):
    return model.fit(X, VALUE, **BY)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        (
            "fairness_weights",
            lambda n: fairness_path(FairRegressor(), X, Y, fairness_weights=n, **BY),
        ),
        (
            "fairness_weights",
            lambda n: fit(
                FairSearchCV(FairRegressor(), max_unfairness=1, fairness_weights=[1] * 501)
            ),
        ),
        ("cv", lambda n: fit(FairSearchCV(FairRegressor(), max_unfairness=1, cv=n))),
        ("n_resamples", lambda n: unfairness_report(Y, VALUE, n_resamples=n, **BY)),
        ("n_resamples", lambda n: group_report(Y, VALUE, n_resamples=n, **BY)),
        ("n_strata", lambda n: kolmogorov_unfairness(VALUE, VALUE, n_strata=n, **BY)),
        ("n_strata", lambda n: fit(FairRegressor(n_strata=n))),
        ("bins", lambda n: total_variation_unfairness(Y, VALUE, bins=n, **BY)),
        ("batch_size", lambda n: fit(FairRegressor(batch_size=n))),
        ("max_iter", lambda n: fit(FairRegressor(max_iter=n))),
        ("max_iter", lambda n: fit(FairBoostingRegressor(max_iter=n))),
        ("max_leaf_nodes", lambda n: fit(FairBoostingRegressor(max_leaf_nodes=n))),
        ("hidden_layer_sizes", lambda n: fit(FairRegressor(hidden_layer_sizes=n))),
        ("max_bins", lambda n: TreeBinEncoder(n).fit(X, Y)),
        ("n_samples", make_hiring),
        ("n_groups", lambda n: kernel_penalty(VALUE, GROUP, n_groups=n)),
    ],
)
def test_each_size_has_a_limit(name, call):
    with pytest.raises(ValueError, match=f"{name} must be at most"):
        call(10**9)
