"""The baseline, the drivers, calibration and periods, against calculations without the library."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn import metrics
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.svm import LinearSVC

from fairipm import FairBoostingClassifier, FairBoostingRegressor, FairnessWarning, Grouping
from fairipm.audit import AuditReport, _contributions
from fairipm.metrics import make_fairness_scorer
from tests.audit.pages import (
    AGE,
    BOOSTING,
    MODEL,
    PROBA,
    SEX,
    VALUE,
    F,
    M,
    X,
    Y,
    audit,
    audit_model,
)

OLD = special.expit(1.5 * X[:, 0] + 0.5 * X[:, 1])
WEIGHTS = 1.0 + np.arange(1200) % 3
TABLE = pd.DataFrame(X, columns=list("abcd")).assign(job=AGE)
RATIO = make_fairness_scorer("ratio", threshold=0.5)


def gap(scores, weights=None):
    repeats = 1 if weights is None else weights.astype(int)
    scores, is_f = np.repeat(scores, repeats), np.repeat(F, repeats)
    return stats.ks_2samp(scores[is_f], scores[~is_f]).statistic


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["unweighted", "weighted"])
def test_the_comparison_and_the_swaps(weights):
    page = audit(PROBA, y=Y, baseline=OLD, threshold=0.5, sample_weight=weights, max_unfairness=0.1)
    table, swaps = page.report.comparison.set_index("measure"), page.report.swaps.set_index("group")
    w = np.ones(1200) if weights is None else weights
    for column, scores in ("baseline", OLD), ("model", PROBA):
        assert table[column].to_dict() == pytest.approx(
            {
                "auc": metrics.roc_auc_score(Y, scores, sample_weight=w),
                "log_loss": metrics.log_loss(Y, scores, sample_weight=w),
                "positives_among_selected": np.average(Y, weights=w * (scores >= 0.5)),
                "kolmogorov": gap(scores, weights),
            }
        )
        own = metrics.roc_auc_score(Y[F], scores[F], sample_weight=w[F])
        assert swaps.loc["f", column] == pytest.approx(own)
    np.testing.assert_allclose(table["change"], table["model"] - table["baseline"])
    assert (
        (table["change_low"] < table["change"]) & (table["change"] < table["change_high"])
    ).all()
    before, after = OLD >= 0.5, PROBA >= 0.5
    assert swaps.loc["m", ["gained", "lost"]].tolist() == [
        (M & after & ~before).sum(),
        (M & before & ~after).sum(),
    ]
    assert swaps.loc["m", "mean_change"] == pytest.approx(np.average(PROBA - OLD, weights=w * M))
    assert "the model in use fails the rule" in page.found
    assert (
        f"AUC goes from {table['baseline']['auc']:.3f} to {table['model']['auc']:.3f} (better)"
        in page.found
    )


def test_a_regression_is_compared_by_r2():
    old, new = (LinearRegression().fit(TABLE[list(names)], VALUE) for names in ("a", "abcd"))
    table = audit_model(new, X=TABLE[list("abcd")], y=VALUE, baseline=old).report.comparison
    expected = [old.score(TABLE[["a"]], VALUE), new.score(TABLE[list("abcd")], VALUE)]
    assert table.set_index("measure").loc["r2", ["baseline", "model"]].tolist() == pytest.approx(
        expected
    )


def test_identical_models_do_not_differ():
    report = audit(PROBA, y=Y, baseline=PROBA, selection_rate=0.4, metric="ratio").report
    assert not report.comparison[["change", "change_low", "change_high"]].any(axis=None)
    assert not report.swaps[["gained", "lost", "mean_change"]].any(axis=None)


def test_points_are_compared_only_where_the_scale_does_not_matter():
    points = np.rint(600 + 50 * special.logit(OLD))
    page = audit(PROBA, y=Y, baseline=points, selection_rate=0.5)
    assert page.report.comparison["measure"].tolist() == [
        "auc",
        "positives_among_selected",
        "kolmogorov",
    ]
    assert page.report.swaps["mean_change"].isna().all()
    assert "not known to share a scale" in page.text
    for y in Y, None:
        with pytest.raises(ValueError, match="baseline cannot be read.*threshold=0.5 is beyond"):
            audit(PROBA, y=y, baseline=points, threshold=0.5)
        for reversed_ in 1200 - points, OLD < 0.5, 1 - OLD:
            with pytest.raises(ValueError, match="runs the other way.*Negate"):
                audit(PROBA, y=y, baseline=reversed_)


def test_logged_decisions_can_be_the_baseline():
    before = (OLD >= 0.5).astype(int)
    table = audit(PROBA, y=Y, baseline=before, metric=RATIO).report.comparison.set_index("measure")
    assert table.loc["ratio", "baseline"] == pytest.approx(1 - before[F].mean() / before[M].mean())


def lowest_ratio(selected):
    low, high = sorted([selected[F].mean(), selected[M].mean()])
    return low / high


@pytest.mark.parametrize("cut_off", [{"selection_rate": 0.7}, {"threshold": 0.5}], ids=str)
@pytest.mark.parametrize(
    ("y", "options"),
    [
        (np.where(Y, "yes", "no"), {}),
        (np.where(Y, "bad", "good"), {"pos_label": "bad"}),
        (2 * Y - 1, {}),
        (Y + 1, {"pos_label": 2}),
        (VALUE, {}),
        (None, {}),
    ],
    ids=["text", "the first class", "signs", "one and two", "numbers", "no outcomes"],
)
def test_true_and_false_are_decisions_however_the_outcome_is_spelled(y, options, cut_off):
    before = OLD >= 0.7
    page = audit(PROBA, y=y, baseline=before, metric="ratio", **options, **cut_off)
    table = page.report.comparison.set_index("measure")
    assert table.loc["ratio", "baseline"] == pytest.approx(1 - lowest_ratio(before))
    assert not {"log_loss", "r2"} & set(table.index)
    assert f"The share selected goes from {before.mean():.1%} to" in page.found
    assert "for the same share" not in page.text


def test_the_gap_in_decisions_is_not_compared_with_the_gap_in_scores():
    assert audit(VALUE, y=VALUE, baseline=OLD >= 0.7).report.comparison.empty


@pytest.mark.parametrize("y", [Y, VALUE, None], ids=["classes", "numbers", "no outcomes"])
def test_bands_count_by_rank_and_their_ties_are_reported(y):
    bands = pd.qcut(OLD, 4, labels=list("DCBA"))
    with pytest.warns(FairnessWarning, match="Of the baseline: Many rows share a score"):
        page = audit(PROBA, y=y, baseline=bands, metric="ratio", selection_rate=0.3)
    value = page.report.comparison.set_index("measure").loc["ratio", "baseline"]
    assert value == pytest.approx(1 - lowest_ratio(np.median(OLD) < OLD))
    assert "selects 50.0% of the rows, and this model 30.0%" in page.text
    assert "for the same share" not in page.text


def test_two_bands_run_toward_the_positive_class_whichever_that_is():
    bands = pd.qcut(OLD, 2, labels=["low", "high"])
    page = audit(PROBA, y=1 - Y, pos_label=0, baseline=bands, metric="ratio", selection_rate=0.5)
    value = page.report.comparison.set_index("measure").loc["ratio", "baseline"]
    assert value == pytest.approx(1 - lowest_ratio(np.median(OLD) < OLD))


def test_decisions_at_one_cut_off_are_not_judged_over_a_range():
    rule = {"metric": "ratio", "selection_rate": (0.1, 0.9), "max_unfairness": 0.9}
    page = audit(PROBA, y=Y, baseline=np.median(PROBA) < PROBA, **rule)
    assert "ratio" not in page.report.comparison["measure"].tolist()
    assert "cannot be judged over a range" in page.text
    assert "the model in use meets" not in page.found


def test_under_risk_parity_an_error_is_not_called_a_selection():
    page = audit(PROBA > 0.5, y=Y, baseline=OLD > 0.5, criterion="risk_parity")
    assert page.report.swaps[["gained", "lost"]].isna().all(axis=None)
    assert "share selected goes" not in page.found
    assert "counts as “selected” if it gets the wrong decision" in page.found
    results = page.sections["Results by group"]
    assert "Rows Wrong decision" in results
    assert f"f {F.sum():,} {((PROBA > 0.5) != Y)[F].mean():.1%}" in results


def test_both_columns_of_a_baselines_probabilities_need_no_outcomes():
    table = audit(PROBA, baseline=np.column_stack([1 - OLD, OLD])).report.comparison
    assert table["baseline"].item() == pytest.approx(gap(OLD))


@pytest.mark.parametrize(
    ("y_pred", "options", "message"),
    [
        (PROBA, {"baseline": pd.qcut(OLD, 3), "threshold": 0.5}, "only an order"),
        (PROBA > 0.5, {"baseline": OLD, "metric": "ratio"}, "no cut-off for the baseline's"),
        (np.arange(1200) % 3, {"baseline": OLD > 0.5, "pos_label": 2}, "there are 3 classes"),
    ],
)
def test_a_baseline_that_cannot_be_compared_says_why(y_pred, options, message):
    with pytest.raises(ValueError, match=message):
        audit(y_pred, **options)


def test_a_baseline_that_cannot_be_read_is_named():
    with pytest.raises(ValueError, match="The baseline cannot be read"):
        audit(PROBA, y=Y, baseline=np.where(OLD > 0.5, "approve", "refuse"))


def test_a_weak_regression_shares_the_scale_and_two_scorecards_do_not():
    target = 1000 + 100 * VALUE
    weak = target.mean() + 0.01 * (target - target.mean())
    table = audit(target, y=target, baseline=weak).report.comparison.set_index("measure")
    assert table.loc["r2", "baseline"] == pytest.approx(metrics.r2_score(target, weak))
    new, old = 600 + 40 * special.logit(PROBA), 605 + 42 * special.logit(OLD)
    with pytest.raises(ValueError, match="nothing shows that one threshold serves"):
        audit(new, y=Y, baseline=old, threshold=620)


@pytest.mark.parametrize("kind", [LogisticRegression(C=0.001), LinearSVC()], ids=str)
def test_a_ratio_with_no_cut_off_compares_both_models_own_decisions(kind):
    old = kind.fit(X, Y)
    table = audit_model(MODEL, baseline=old, metric="ratio").report.comparison.set_index("measure")
    expected = [1 - lowest_ratio(each.predict(X)) for each in (old, MODEL)]
    assert table.loc["ratio", ["baseline", "model"]].tolist() == pytest.approx(expected)


def test_the_baselines_drivers_are_left_out_unless_names_and_units_agree():
    table = TABLE[list("abcd")].clip(-0.3, 0.3)
    y = np.where(np.arange(1200) % 4 == 0, 1 - Y, Y)  # so that a line stays within 0 and 1
    model = LogisticRegression().fit(table, y)
    for old, is_shown in [
        (make_pipeline(StandardScaler(), LogisticRegression()), True),
        (make_pipeline(FunctionTransformer(np.arcsinh), LogisticRegression()), False),
        (make_pipeline(PCA(), LogisticRegression()), False),
        (LinearRegression(), False),
    ]:
        drivers = audit_model(model, X=table, y=y, baseline=old.fit(table, y)).report.drivers
        assert drivers["feature"].tolist() == list("abcd")
        assert ("baseline" in drivers) == is_shown


def test_a_level_is_traced_to_its_own_column_and_not_to_one_of_a_like_name():
    table = pd.DataFrame({"job": np.where(X[:, 0] > 0, "level_2", "level_1"), "job_level": X[:, 1]})
    encoder = make_column_transformer((OneHotEncoder(), ["job"]), remainder="passthrough")
    model = make_pipeline(encoder, LogisticRegression()).fit(table, Y)
    parts = model[0].transform(table) * model[1].coef_
    gaps = parts[F].mean(axis=0) - parts[M].mean(axis=0)
    drivers = audit_model(model, X=table).report.drivers.set_index("feature")["contribution"]
    assert drivers.to_dict() == pytest.approx({"job": gaps[:2].sum(), "job_level": gaps[2]})


def test_a_number_that_is_a_position_and_another_columns_label_is_refused():
    table, doubt = (
        pd.DataFrame(X, columns=[1, 2, 3, 4]),
        "numbers that are not their positions",
    )
    for params in {"monotonic_cst": {1: 1}}, {"interaction_cst": [[0, 1]]}, {"offset": 1}:
        with pytest.raises(ValueError, match=doubt):
            FairBoostingClassifier(0, **params, **BOOSTING).fit(table, Y)
    model = FairBoostingClassifier(0, offset=1, **BOOSTING).fit(X, Y)
    page, raw = audit_model(model), model.decision_function(X)
    drivers = page.report.drivers.set_index("feature")["contribution"]
    assert drivers.sum() == pytest.approx(raw[F].mean() - raw[M].mean())
    assert drivers["x1"] == pytest.approx(X[F, 1].mean() - X[M, 1].mean())
    assert "x1 (the offset)" in page.text


@pytest.mark.parametrize("kind", [RandomForestClassifier(5, random_state=0), LinearSVC()], ids=str)
def test_any_classifier_can_be_the_baseline(kind):
    old = kind.fit(X[::2], Y[::2])
    report = audit_model(MODEL, baseline=old).report
    accuracy = report.comparison.set_index("measure").loc["accuracy"]
    assert accuracy[["baseline", "model"]].tolist() == pytest.approx(
        [old.score(X, Y), MODEL.score(X, Y)]
    )
    assert report.swaps["gained"].sum() == (MODEL.predict(X) > old.predict(X)).sum()


def test_a_linear_models_drivers_are_its_weights_times_the_gaps_in_its_features():
    drivers = audit_model(MODEL, sample_weight=WEIGHTS).report.drivers
    means = [np.average(X, axis=0, weights=WEIGHTS * rows) for rows in (F, M)]
    np.testing.assert_allclose(drivers["contribution"], MODEL.coef_[0] * (means[0] - means[1]))
    welch = stats.ttest_ind(X[F, 1], X[M, 1], equal_var=False).confidence_interval()
    own = audit_model(MODEL).report.drivers.iloc[1]
    np.testing.assert_allclose(
        own[["low", "high"]].tolist(), MODEL.coef_[0, 1] * np.array(welch), rtol=0.05, atol=0.01
    )


@pytest.mark.parametrize("affordable", [10**9, 300], ids=["all rows", "a sample"])
def test_the_drivers_of_trees_add_up_with_the_offset_and_the_baselines(affordable, monkeypatch):
    monkeypatch.setattr(_contributions, "_SHAP_STEPS", 1)
    monkeypatch.setattr(_contributions, "_FEWEST_EXPLAINED", affordable)
    model = FairBoostingClassifier(3, offset="b", **BOOSTING).fit(TABLE, Y, sensitive_features=SEX)
    encoder = make_column_transformer((OneHotEncoder(), ["job"]), remainder=StandardScaler())
    old = make_pipeline(encoder, LogisticRegression()).fit(TABLE, Y)
    page = audit_model(model, X=TABLE, baseline=old, grouping=Grouping(reference="m"))
    drivers = page.report.drivers.set_index("feature")
    assert drivers.index.tolist() == [*"abcd", "job"]
    assert drivers.loc["b", "contribution"] == pytest.approx(X[F, 1].mean() - X[M, 1].mean())
    for column, each in ("contribution", model), ("baseline", old):
        raw = each.decision_function(TABLE)
        assert drivers[column].sum() == pytest.approx(raw[F].mean() - raw[M].mean())
    assert "b (the offset)" in page.text
    assert "A driver is not a cause" in page.text


@pytest.mark.parametrize(("table", "name"), [(X, "x1"), (TABLE, "b")], ids=["array", "frame"])
def test_an_offset_given_by_position_is_marked(table, name):
    model = FairBoostingClassifier(0, offset=1, **BOOSTING).fit(table, Y)
    assert f"{name} (the offset)" in audit_model(model, X=table).text


def test_a_page_on_means_gives_their_units_and_speaks_of_no_selection():
    model = FairBoostingRegressor(0, **BOOSTING).fit(X, VALUE)
    text = audit_model(model, y=VALUE, metric="mean", max_unfairness=0.1, baseline=model).text
    assert "The gap is in the units of the scores" in text
    assert "are selected" not in text
    assert "impact ratio at each cut-off" not in text


@pytest.mark.parametrize("resamples", [False, True])
def test_a_step_that_leaves_the_columns_alone_keeps_their_drivers(resamples):
    table = TABLE[list("abcd")]
    imblearn = pytest.importorskip("imblearn")
    step = (
        imblearn.under_sampling.RandomUnderSampler(random_state=0) if resamples else "passthrough"
    )
    model = imblearn.pipeline.Pipeline([("step", step), ("linear", LogisticRegression())]).fit(
        table, Y
    )
    drivers = AuditReport.from_estimator(model, table, sensitive_features=SEX).drivers
    gaps = model[-1].coef_[0] * (X[F].mean(axis=0) - X[M].mean(axis=0))
    assert drivers["feature"].tolist() == list("abcd")
    assert drivers["contribution"].abs().tolist() == pytest.approx(np.abs(gaps))


def test_the_drivers_of_a_model_of_documents_are_its_words():
    documents = [["loan", "late"] if is_late else ["loan"] for is_late in X[:, 0] > 0]
    model = make_pipeline(CountVectorizer(analyzer=list), LogisticRegression()).fit(documents, Y)
    assert audit_model(model, X=documents).report.drivers["feature"].tolist() == ["late", "loan"]


def test_the_coefficients_of_an_unknown_model_are_not_taken_for_drivers():
    class OfSquares(LinearRegression):
        def predict(self, X):
            return super().predict(X**2)

    model = OfSquares().fit(X**2, VALUE)
    assert AuditReport.from_estimator(model, X, sensitive_features=SEX).drivers is None


def test_adjusted_drivers_add_up_to_the_adjusted_gap():
    model, level = FairBoostingRegressor(0, **BOOSTING).fit(X, VALUE), np.arange(1200) % 30
    adjusted = {
        "control_features": level,
        "grouping": Grouping(reference="m", over_controls="adjusted"),
    }
    report = audit_model(model, y=VALUE, metric="mean", **adjusted).report
    coefficient = np.linalg.lstsq(np.c_[F, np.eye(30)[level]], model.predict(X))[0][0]
    assert report.drivers["contribution"].sum() == pytest.approx(coefficient)


def test_contributions_can_be_given_for_any_model():
    parts = pd.DataFrame({"<b>": X[:, 0], "other": X[:, 1]})
    page = audit(parts.sum(axis=1), contributions=parts)
    assert page.row("<b>")[0] == f"{X[F, 0].mean() - X[M, 0].mean():.3f}"
    assert audit_model(RandomForestClassifier(2).fit(X, Y)).report.drivers is None


def test_outcomes_may_be_missing_for_the_refused():
    known = PROBA > 0.3
    page = audit(
        PROBA, y=np.where(known, Y, np.nan), metric=RATIO, max_unfairness=0.2, baseline=OLD
    )
    whole = audit(PROBA, y=Y, metric=RATIO, max_unfairness=0.2).report
    pd.testing.assert_frame_equal(page.report.budget, whole.budget)
    own = page.report.groups.set_index("group").loc["f"]
    assert own["n"] == F.sum()
    assert own["calibration_gap"] == pytest.approx((PROBA - Y)[F & known].mean())
    assert page.report.comparison["model"][0] == pytest.approx(
        metrics.roc_auc_score(Y[known], PROBA[known])
    )
    assert f"{(~known).sum()} rows have no outcome" in page.text
    assert [
        "f",
        str((F & known).sum()),
        f"{PROBA[F & known].mean():.3f}",
        f"{Y[F & known].mean():.3f}",
    ] in [row[:4] for row in page.rows]


MONTH = (np.arange(1200) * 7 + 2) % 3
DATES = pd.to_datetime(["2025-09-01", "2025-10-01", "2026-01-01"])


@pytest.mark.parametrize(
    "labels",
    [
        DATES,
        DATES.to_period("M"),
        pd.Index(DATES.date),
        pd.Index(["2025-9", "2025-10", "2026-1"]),
        pd.Index(["Sep 2025", "Oct 2025", "Jan 2026"]),
        pd.Index(["Q3 2025", "Q4 2025", "Q1 2026"]),
        pd.Index(["week 2", "week 9", "week 10"]),
        pd.CategoricalIndex(
            ["pilot", "launch", "after"], ["pilot", "launch", "after"], ordered=True
        ),
        pd.Index([9, 10, 13]),
    ],
    ids=lambda labels: repr(labels[0]),
)
def test_periods_are_in_the_order_of_time_under_one_threshold(labels):
    table = audit(PROBA, metric=RATIO, max_unfairness=0.2, period=labels[MONTH]).report.periods
    rates = pd.Series(PROBA >= 0.5).groupby([MONTH, SEX]).mean().unstack()
    assert table["period"].tolist() == list(labels)
    assert table["n"].tolist() == [400] * 3
    np.testing.assert_allclose(table["value"], 1 - rates.min(axis=1) / rates.max(axis=1))


def test_periods_that_cannot_be_read_are_named():
    with pytest.raises(ValueError, match="1,200 periods.*to_period"):
        audit(PROBA, period=pd.date_range("2026", periods=1200, freq="h"))
    with pytest.raises(ValueError, match="do not show their order"):
        audit(PROBA, period=np.take(["01/02/2026", "02/01/2026", "03/01/2026"], MONTH))


def test_a_period_that_drifts_fails_and_one_without_a_group_does_not_hold():
    rng, month = np.random.default_rng(0), np.repeat([1, 2, 3], 3000)
    group = np.where(month == 3, rng.integers(2, size=9000), rng.integers(3, size=9000))
    scores = rng.normal(size=9000) + (month == 2) * group
    with pytest.warns(FairnessWarning, match="In the period 3: No rows for group 2"):
        page = audit(scores, group, max_unfairness=0.15, period=month)
    assert page.report.periods["verdict"].tolist() == ["holds", "fails", "undecided"]
    assert "fails in 2" in page.found


def test_a_users_own_metric_has_no_interval():
    with pytest.raises(ValueError, match="needs one of the metrics.*your own function"):
        audit(PROBA, metric=lambda y, p, *, sensitive_features: 0.0)
