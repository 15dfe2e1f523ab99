"""The audit page, read as its reader would, against figures worked out without the library."""

import pickle
import re
from copy import deepcopy

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy.stats import ks_2samp, wasserstein_distance
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV, PredefinedSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from fairipm import (
    FairBoostingClassifier,
    FairnessWarning,
    FairSearchCV,
    Grouping,
    __version__,
    best_within_budget,
)
from fairipm.audit import _figures
from fairipm.metrics import make_fairness_scorer
from tests.audit.pages import (
    AGE,
    BOOSTING,
    GROUP,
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
    decisions,
    rates_sentence,
)


def test_a_plain_classifier_in_order():
    page, chosen = audit_model(MODEL), MODEL.predict(X)
    assert list(page.sections) == [
        *("Summary", "What was measured", "Results by group"),
        "Can the scores be used as probabilities?",
        *("What drives the gap?", "How each group’s scores are spread"),
        "The impact ratio at each cut-off",
        *("Other distances between groups", "Settings and versions"),
    ]
    gap, rates = ks_2samp(PROBA[F], PROBA[M]).statistic, [chosen[F].mean(), chosen[M].mean()]
    assert "differ by more than chance" in page.found
    assert page.rows[0] == ["Attribute", "Rule", "Value", "95% interval", "Verdict"]
    assert page.row("group")[:2] == ["Largest gap, at any cut-off", f"{gap:.3f}"]
    assert rates_sentence(rates[0], "f", rates[1], "m") in page.found
    assert page.row("f")[-1] == f"{-gap:.3f}"
    assert page.row("f")[:3] == [str(F.sum()), f"{PROBA[F].mean():.3f}", f"{rates[0]:.1%}"]
    shift = wasserstein_distance(PROBA[F], PROBA[M])
    assert page.row("Average shift (Wasserstein)")[0] == f"{shift:.3f}"
    assert f"fairipm {__version__}, numpy {np.__version__}" in page.text


def test_low_scores_as_favourable_with_weights(drawn):
    weights = np.arange(len(Y)) % 3
    page = audit(VALUE, threshold=0.25, favorable="low", sample_weight=weights)
    m, f = (np.average(VALUE[rows] < 0.25, weights=weights[rows]) for rows in (M, F))
    assert "if its score is below 0.25" in page.text
    assert rates_sentence(m, "m", f, "f") in page.found
    assert "A high score is bad for a person" in page.found
    assert "on 800 rows" in page.text
    assert "weight of zero: 400 rows" in page.text

    scores, is_m = np.repeat(VALUE, weights), np.repeat(M, weights)
    (_, (grid, cdf)), (_, (shares, ratios)) = drawn.values()
    np.testing.assert_allclose(cdf, (scores[is_m] <= grid[:, None]).mean(axis=1), atol=1e-12)
    selected = scores <= np.sort(scores)[np.rint(shares * len(scores)).astype(int) - 1, None]
    np.testing.assert_allclose(ratios, selected[:, is_m].mean(1) / selected[:, ~is_m].mean(1))


@pytest.mark.parametrize(
    ("n_selected", "verdict"), [(120, "fails"), (160, "undecided"), (199, "holds")]
)
def test_logged_decisions_are_judged_by_the_four_fifths_rule(n_selected, verdict):
    page = audit(*decisions(a=(n_selected, 400), b=(200, 400)), metric="ratio", max_unfairness=0.2)
    rule, value, _, shown = page.row("group")
    assert (rule, value) == ("Lowest impact ratio at least 0.8", f"{n_selected / 200:.3f}")
    assert shown == verdict == page.report.budget["verdict"].item()
    assert not re.search(r"illegal|lawful|complian|violat|discriminat|\bpasses\b", page.text)


def test_a_reassuring_pair_does_not_speak_for_a_smaller_group():
    counts = decisions(a=(950, 2000), b=(1000, 2000), c=(29, 60))
    assert audit(*counts, metric="ratio", max_unfairness=0.2).row("group")[-1] == "undecided"


def test_a_reference_that_is_worst_off_is_not_a_clean_result():
    page = audit(*decisions(a=(30, 100), b=(60, 100)), grouping=Grouping(reference="a"))
    assert rates_sentence(0.6, "b", 0.3, "a") in page.found
    assert "“b” is the most favoured group, and not the reference, “a”" in page.found
    assert "their ratio is 0.500" in page.found


def test_a_baseline_with_nobody_selected_has_no_ratio():
    page = audit(*decisions(a=(0, 100), b=(60, 100)), grouping=Grouping(reference="a"))
    assert "have no impact ratio" in page.found
    assert "0.0% of “a” are selected, against 60.0% of “b”" in page.found


def test_too_few_resamples_to_see_any_difference_are_refused():
    with pytest.raises(ValueError, match="n_resamples of at least 1000; got 200"):
        audit(PROBA, confidence_level=0.999, n_resamples=200)


def test_regression_within_controls():
    model, job = LinearRegression().fit(X, VALUE), pd.Series(AGE, name="band")
    scores = model.predict(X)
    gaps = job.groupby(job).apply(
        lambda rows: ks_2samp(*(scores[g & (job == rows.name)] for g in (F, M))).statistic
    )
    worst = audit_model(model, y=VALUE, control_features=job)
    assert "2 levels of “band”" in worst.text
    assert worst.row("group")[1] == f"{gaps.max():.3f}"
    assert f"Where control = {gaps.idxmax()}, " in worst.found
    assert "are selected, against" not in worst.found
    mean = audit(scores, control_features=job, grouping=Grouping(over_controls="mean"))
    assert mean.row("group")[1] == f"{job.map(gaps).mean():.3f}"


def test_many_control_levels_keep_the_one_that_the_summary_names():
    level = np.arange(1200) // 20
    selected = np.where(level == 41, np.arange(1200) % 2, np.arange(1200) // 2 % 2)
    page = audit(selected, np.arange(1200) % 2, control_features=level)
    assert "Where control = 41, 0.0% of “0” are selected" in page.found
    assert ["control = 41"] in page.rows
    assert "Of 60 sets of rows" in page.text


def test_no_class_of_several_is_called_favourable_unless_named():
    y = np.take(["low", "mid", "top"], np.digitize(VALUE, [-1, 1]))
    model = LogisticRegression().fit(X, y)
    each, named = (audit_model(model, y=y, pos_label=label) for label in (None, "top"))
    is_top = model.predict(X) == "top"
    assert rates_sentence(is_top[F].mean(), "f", is_top[M].mean(), "m") in named.found
    assert "is good for a person" in named.found
    assert "is good for a person" not in each.found
    assert "None of the 3 classes was named as the favourable one" in each.text
    assert all([f"class = '{label}'"] in each.rows for label in model.classes_)


def test_equal_opportunity_and_risk_parity():
    chosen = MODEL.predict(X)
    page = audit(chosen, y=Y, criterion="equal_opportunity")
    f, m = (chosen[rows & (Y == 1)].mean() for rows in (F, M))
    assert f"“f” has a sensitivity of {f:.1%}, against {m:.1%} for “m”." in page.found
    assert "y = 1" not in page.text
    assert "Rows whose true outcome is not “1” are not compared" in page.text
    page, loss = audit_model(MODEL, criterion="risk_parity"), np.abs(Y - PROBA)
    assert page.row("group")[1] == f"{ks_2samp(loss[F], loss[M]).statistic:.3f}"
    assert "good for a person" not in page.text
    page = audit(chosen, y=Y, criterion="risk_parity")
    rate, group = min(((chosen != Y)[each == SEX].mean(), each) for each in "fm")
    assert f"{rate:.1%} of “{group}” get the wrong decision" in page.found


def test_estimated_missing_and_small_groups():
    chance, age = 1 / (1 + np.exp(-2 * X[:, 0])), AGE.astype(object)
    age[:30], age[30:42] = None, "child"
    grouping = Grouping(
        {"age": "age", "race": {"A": "a", "B": "b"}},
        reference={"race": "A"},
        missing="ignore",
        min_size=20,
        proxy="weighted",
    )
    page = audit(Y, {"age": age, "a": chance, "b": 1 - chance}, grouping=grouping)
    b, a = (np.average(Y, weights=each) for each in (1 - chance, chance))
    assert rates_sentence(b, "B", a, "A") in page.found
    assert "“race” are not known, but estimated" in page.text
    aside = page.sections["What was left out"]
    assert "for a missing group: 30 rows" in aside
    assert "12 rows of “child”" in aside
    assert "child" not in page.found
    assert "Read this with the list of what was left out" in page.found


def test_the_saved_page_is_self_contained_and_labels_stay_text(tmp_path):
    names = ["$5-$9", "<b>", "Māori", "_other", r"$\bad{$", "</td><script>", "&amp;"]
    groups = pd.Series(np.take(names, np.arange(1200) % 7), name="<i>")
    first, second = (audit(PROBA, groups, threshold=0.5, title="<u>") for _ in range(2))
    assert all(first.row(name)[0] in ("171", "172") for name in names)
    assert all(name in first.sections["The impact ratio at each cut-off"] for name in names)
    assert not first.tags & {"b", "i", "u", "script", "link", "iframe", "a"}
    assert len(first.figures) == 2
    for markup in first.html, *first.figures:
        assert not re.search(r"//|@import|url\((?!#)", re.sub(r'(xmlns\S*|src)=".*?"', "", markup))
    assert not plt.get_fignums()
    with plt.style.context("ggplot"):
        second.report.save(tmp_path / "audit.html")
    saved = (tmp_path / "audit.html").read_text("utf-8")
    assert saved.startswith('<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">')
    assert saved.count("<table>") == saved.count("<caption>") == saved.count("<thead>")
    assert not re.search(r"<tr[^>]*>\s*<td", saved)  # every row starts with a header
    assert first.html in saved


@pytest.mark.parametrize("pay", [123456.0, -123456.0], ids=["as the baseline", "as the worst off"])
def test_one_persons_figures_cannot_be_read_or_worked_out(pay, drawn):
    with pytest.warns(FairnessWarning, match="Very few rows for group 'alone'"):
        page = audit(np.append(VALUE, pay), np.append(SEX, "alone"), threshold=0)
    assert page.row("alone") == ["1", "too few rows to show"]
    assert not re.search(r"123,?45\d", page.text)
    assert (page.row("f")[-1] == "reference too small") == (pay > 0)
    f, m = ((VALUE[rows] >= 0).mean() for rows in (F, M))
    assert f"{f:.1%} of “f” are selected, against {m:.1%} of “m”" in page.found
    assert "has only 1 row where it is compared" in page.found
    assert "Very few rows for group 'alone'" in page.sections["Warnings"]
    (chart, cdfs), (_, ratios) = drawn.items()
    assert len(cdfs) == 2
    assert max(-chart.x.low, chart.x.high) < 10
    np.testing.assert_array_equal(ratios[1][1], 1)


def test_curves_bins_and_the_report_itself_hold_no_rows(drawn):
    page = audit(PROBA, y=VALUE, criterion="equalized_odds", n_strata=2)
    median = np.sort(VALUE)[599]
    assert [f"y ≤ {median:.4g}"] in page.rows
    assert f"{median:.10g}" not in page.text
    for grid, _ in next(iter(drawn.values())):
        assert len(grid) < 45
        assert not np.isin(grid, PROBA).any()
    saved = pickle.dumps(page.report)
    assert not any(value.tobytes() in saved for value in [*PROBA, *VALUE])


def test_data_among_a_models_parameters_is_not_printed():
    table = {"frame": pd.DataFrame({"name": ["Ada Secret"]}), "ids": [987654] * 50, "x": X[:2]}
    lookup = FunctionTransformer(lambda X, **_: X, kw_args=table)
    grid = {"logisticregression__C": [0.5], "functiontransformer__kw_args": [table]}
    folds = PredefinedSplit(np.arange(1200) % 2)
    search = GridSearchCV(make_pipeline(lookup, LogisticRegression(tol=0.01)), grid, cv=folds)
    page = audit_model(search.fit(X, Y))
    assert not re.search(rf"Secret|987654|{str(X[0, 1])[:6]}|0, 1, 0|0x", page.text)
    assert "{'frame': <DataFrame>, 'ids': <list of 50>, 'x': <ndarray>}" in page.text
    assert "LogisticRegression(tol=0.01)" in page.row("model")[0]
    assert "No fairness budget took part" in page.text


@pytest.mark.parametrize(
    ("margin", "verdict"),
    [
        (0.2, "holds"),
        (0.01, "undecided"),
        (-0.01, "undecided"),
        (-0.2, "fails"),
    ],
)
def test_a_budget_is_judged_with_its_uncertainty(margin, verdict):
    chosen = MODEL.predict(X)
    budget = round(chosen[M].mean() - chosen[F].mean() + margin, 3)
    page = audit_model(MODEL, max_unfairness=budget, response_method="predict")
    assert page.row("group")[::3] == [f"Largest gap at most {budget:g}", verdict]


def test_a_search_with_a_ratio_budget_for_each_attribute():
    people = {"sex": SEX, "age": AGE}
    search = FairSearchCV(
        FairBoostingClassifier(grouping=Grouping("separate"), **BOOSTING),
        metric=make_fairness_scorer("ratio", selection_rate=(0.5, 0.8), favorable="low"),
        max_unfairness={"sex": 0.6, "age": 0.9},
        fairness_weights=[0, 3, 30],
        cv=2,
    ).fit(X, Y, sensitive_features=people)
    page, results = audit_model(search, people), search.cv_results_
    for index, weight in enumerate(["0", "3", "30"]):
        keys = "mean_test_score", "unfairness", "unfairness_sex", "unfairness_age"
        figures = [f"{results[key][index]:.3f}" for key in keys]
        assert (page.row(weight)[:4], page.row(weight)[-1]) == (figures, results["outcome"][index])
    assert "at most 0.6 by sex and 0.9 by age" in page.text
    assert "differs from" not in page.found

    scores = search.predict_proba(X)[:, 1]
    selected = scores <= np.sort(scores)[599:960, None]
    for row, is_in in zip(page.report.budget.itertuples(), [F, AGE == "old"], strict=True):
        rates = np.sort([selected[:, is_in].mean(1), selected[:, ~is_in].mean(1)], axis=0)
        expected = 1 - (rates[0] / rates[1]).min()
        assert row.ci_low < expected < row.ci_high
        assert page.row(row.attribute)[:2] == [
            f"Lowest impact ratio at least {1 - row.budget:g}, with 50% to 80% selected",
            f"{1 - expected:.3f}",
        ]
    assert (
        "differs from it in selection_rate and threshold"
        in audit_model(search, people, threshold=0.5).found
    )


def fit_search(budget, groups=SEX, controls=None, **params):
    model = FairBoostingClassifier(**BOOSTING)
    search = FairSearchCV(model, max_unfairness=budget, fairness_weights=[0, 20], cv=2, **params)
    return search.fit(X, Y, sensitive_features=groups, control_features=controls)


@pytest.fixture(scope="module")
def certified():
    return fit_search(0.45, confidence_level=0.9)


def test_a_certificate_names_what_it_covers(certified):
    page = audit_model(certified)
    assert "certified its budget of 0.45 at 90% confidence, for “f” and “m” by group." in page.found
    assert "gets a certificate is at most 10%" in page.text


def test_parameters_that_were_set_after_the_fit_do_not_reach_the_page(certified):
    changed = deepcopy(certified).set_params(
        max_unfairness=0.02, confidence_level=0.999, metric="mean", scoring="roc_auc"
    )
    changed.set_params(estimator__criterion="equalized_odds", certify_size=0.5)
    assert audit_model(changed).html == audit_model(certified).html


@pytest.mark.parametrize(
    ("fitted", "audited", "said"),
    [
        (
            {"male": M},
            {"disabled": AGE == "old"},
            "differs from its search in the attribute “disabled”",
        ),
        (M, AGE == "old", "cannot confirm that it is for these groups"),
    ],
)
def test_a_certificate_does_not_cover_another_column_with_the_same_labels(fitted, audited, said):
    page = audit_model(fit_search(0.45, fitted, confidence_level=0.9), audited)
    assert said in page.found
    assert "certified its budget" not in page.text


def test_a_certificate_does_not_cover_other_controls():
    shift, site = (
        pd.Series(np.arange(1200) // k % 2, name=n) for k, n in [(1, "shift"), (2, "site")]
    )
    search = fit_search(0.6, controls=shift, confidence_level=0.9)
    assert "certified its budget" in audit_model(search, control_features=shift).found
    assert "in the controls" in audit_model(search, control_features=site).found
    assert "in the control levels" in audit_model(search, control_features=shift + 1).found


def test_a_certificate_does_not_cover_a_group_that_was_set_aside():
    few, many = (np.where(np.arange(1200) < n, "x", SEX) for n in (20, 300))
    model = FairBoostingClassifier(grouping=Grouping(min_size=50), **BOOSTING)
    search = FairSearchCV(model, max_unfairness=0.6, fairness_weights=[20], cv=2)
    search.set_params(confidence_level=0.9).fit(X, Y, sensitive_features=few)
    assert "certified its budget" in audit_model(search, few).found
    assert "differs from its search in the group “x”" in audit_model(search, many).found


@pytest.mark.parametrize(
    ("params", "named"),
    [
        ({"groups": AGE}, "the group “old”"),
        ({"metric": "wasserstein"}, "the metric"),
        ({"criterion": "equal_opportunity"}, "criterion"),
        ({"response_method": "predict"}, "response_method"),
    ],
)
def test_a_certificate_does_not_cover_another_question(certified, params, named):
    assert f"differs from its search in {named}" in audit_model(certified, **params).found


def test_a_certificate_does_not_cover_a_wrapper(certified):
    wrapped = FixedThresholdClassifier(certified, threshold=0.45)
    wrapped.estimator_ = certified
    assert "differs from its search in the model" in audit_model(wrapped).found


@pytest.mark.parametrize("level", [None, 0.9])
def test_a_search_that_fails_says_so_at_the_top(level):
    with pytest.warns(FairnessWarning) as caught:
        search = fit_search(0.01, confidence_level=level)
    page = audit_model(search)
    assert "The search missed its budget of 0.01" in page.found
    assert ("could not certify" in page.found) == bool(level)
    assert "certified its budget" not in page.found
    assert f"During the search: {caught[-1].message}" in page.sections["Warnings"]


def test_a_grid_search_is_audited_on_its_own_question():
    table = pd.DataFrame(X).add_prefix("x").assign(group=GROUP)
    columns = [["x0", "x1"], ["x1"], ["x1", "x2", "x3"], ["x2"]]
    keep = FunctionTransformer(lambda X, names: X[names])
    search = GridSearchCV(
        make_pipeline(keep, LogisticRegression()),
        {"functiontransformer__kw_args": [{"names": names} for names in columns]},
        scoring={"auc": "roc_auc", "ks": make_fairness_scorer(sensitive_columns="group")},
        refit=best_within_budget(score="auc", unfairness="ks", max_unfairness=0.2),
        cv=2,
    ).fit(table, Y)
    page, results = audit_model(search, None, X=table), search.cv_results_
    expected = ["over the budget in validation", *["lower score"] * 3]
    expected[1 + results["mean_test_auc"][1:].argmax()] = "chosen"
    for names, auc, ks, outcome in zip(
        columns, results["mean_test_auc"], results["mean_test_ks"], expected, strict=True
    ):
        row = page.row(f"functiontransformer__kw_args={ {'names': names} }")
        assert row == [f"{auc:.3f}", f"{-ks:.3f}", outcome]
    scores = search.predict_proba(table)[:, 1]
    assert page.row("group")[1] == f"{ks_2samp(scores[F], scores[M]).statistic:.3f}"


def test_a_grid_search_and_its_model_are_audited_under_the_models_criterion():
    table, model = np.c_[X, GROUP], FairBoostingClassifier(criterion="equalized_odds", **BOOSTING)
    search = GridSearchCV(
        model,
        {"fairness_weight": [0]},
        scoring={"auc": "roc_auc", "ks": make_fairness_scorer(sensitive_columns=4)},
        refit=best_within_budget(score="auc", unfairness="ks", max_unfairness=0.9),
        cv=2,
    ).fit(table, Y)
    for estimator in search, search.best_estimator_:
        page = audit_model(estimator, X=table, response_method="predict")
        assert "This is called equalized" in page.text


def test_a_search_whose_scores_come_from_one_function():
    search = GridSearchCV(
        LogisticRegression(),
        {"C": [0.1, 1]},
        scoring=lambda model, X, y: {"gain": model.C, "gap": -model.C / 2},
        refit=best_within_budget(score="gain", unfairness="gap", max_unfairness=0.2),
        cv=2,
    ).fit(X, Y)
    page = audit_model(search, response_method="predict")
    assert page.row("C=0.1") == ["0.100", "0.050", "chosen"]
    assert page.row("C=1") == ["1.000", "0.500", "over the budget in validation"]


def test_mistaken_arguments():
    with pytest.raises(TypeError, match="treshold"):
        audit_model(MODEL, treshold=0.5)
    with pytest.raises(ValueError, match="got no sensitive_features"):
        audit_model(MODEL, None)


def test_one_figure_has_one_value_and_one_interval():
    y = np.take(["low", "mid", "top"], np.digitize(VALUE, [-1, 1]))
    model = LogisticRegression().fit(X, y)
    page = audit_model(model, y=y, pos_label="mid", max_unfairness=0.3)
    proba = model.predict_proba(X)
    gaps = [ks_2samp(proba[F, k], proba[M, k]).statistic for k in range(3)]
    figures = ["value", "ci_low", "ci_high"]
    budget, distance = page.report.budget.loc[0, figures], page.report.distances.loc["kolmogorov"]
    assert budget.tolist() == distance[figures].tolist()
    assert budget["value"] == pytest.approx(max(gaps))
    assert page.text.count(f"{max(gaps):.3f}") == 1
    assert "for the class “mid”" in page.sections["Results by group"]


def test_each_table_states_its_own_cut_off():
    people, separate = {"sex": SEX, "age": AGE}, Grouping("separate")
    page = audit(PROBA, people, grouping=separate, selection_rate=(0.2, 0.7))
    shares = re.findall(r"At the cut-off that selects ([\d.]+)% of all rows", page.text)
    for share, (_, own) in zip(
        shares, page.report.groups.groupby("attribute", sort=False), strict=True
    ):
        assert float(share) == pytest.approx(
            100 * own["selection_rate"] @ own["n"] / 1200, abs=0.06
        )


def test_names_are_printed_as_given_and_narrow_bins_stay_apart():
    level = np.where(np.arange(len(AGE)) % 2, "band y ≤ 12345", "other")
    page = audit(PROBA, y=2015 + VALUE / 10, criterion="equalized_odds", control_features=level)
    edges = re.findall(r"control = band y ≤ 12345, ([\d,.]+) < y ≤ ([\d,.]+)", page.text)
    assert edges
    assert all(low != high for low, high in edges)


def test_twenty_curves_differ_in_more_than_colour():
    assert len({_figures.line_style(k)[1:] for k in range(20)}) == 20


def test_a_scorer_gives_logged_scores_their_rule():
    rule = make_fairness_scorer("ratio", threshold=0.3, favorable="low")
    rates = sorted((PROBA[rows] < 0.3).mean() for rows in (F, M))
    for page in (
        audit(PROBA, metric=rule, max_unfairness=0.2),
        audit_model(MODEL, metric=rule, max_unfairness=0.2),
    ):
        assert page.report.budget["value"].item() == pytest.approx(1 - rates[0] / rates[1])


@pytest.mark.filterwarnings("ignore:The rule costs")
def test_a_search_over_budgets_shows_the_ordinary_model():
    search = FairSearchCV(FairBoostingClassifier(max_unfairness=0.2, **BOOSTING), cv=2)
    page = audit_model(search.fit(X, Y, sensitive_features=SEX))
    assert page.row("group")[0] == "Largest gap at most 0.2, at any cut-off"
    assert page.row("none")[-1] == "over the budget in validation"
    assert page.row(f"{search.best_params_['max_unfairness']:g}")[-1] == "chosen"
