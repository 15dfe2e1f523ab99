import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.colors import to_hex
from scipy.stats import ks_2samp
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV

from fairipm import (
    FairBoostingClassifier,
    FairBoostingRegressor,
    FairClassifier,
    FairSearchCV,
    Grouping,
    best_within_budget,
)
from fairipm.metrics import kolmogorov_scorer, kolmogorov_unfairness, make_fairness_scorer
from fairipm.plot import FrontierDisplay, GroupCDFDisplay
from tests.helpers import toy

X, VALUE, Y, GROUP = toy(900)
MODEL = FairClassifier(max_iter=40, random_state=0)
BOOSTING = {"max_iter": 10, "n_jobs": 1, "random_state": 0}
PEOPLE = {
    "sex": np.take(["Other", "male"], GROUP),
    "race": np.take(["Black", "Other", "White"], np.digitize(X[:, 1], [-0.5, 0.5])),
}


def legend(ax):
    return ax.get_legend().get_texts()


def test_curves_and_gap_in_each_stratum():
    model = LogisticRegression().fit(X, Y)
    display = GroupCDFDisplay.from_estimator(
        model, X, Y, sensitive_features=GROUP, criterion="equalized_odds"
    )
    proba = model.predict_proba(X)[:, 1]
    for label, ax in zip((0, 1), display.ax_, strict=True):
        rows = label == Y
        gap = kolmogorov_unfairness(None, proba[rows], sensitive_features=GROUP[rows])
        assert np.ptp(ax.lines[-1].get_ydata()) == pytest.approx(gap)
        values, cdf = ax.lines[0].get_xydata()[1:].T
        np.testing.assert_allclose(
            cdf, (proba[rows & (GROUP == 0)] <= values[:, None]).mean(axis=1)
        )
    with pytest.raises(ValueError, match="2 Axes"):
        display.plot(ax=plt.gca())


def test_labels_appear_as_typed():
    names = sorted(["$50k-$75k", "_other", r"$\bad{$", "a_b^c", *"uvwxyz"])
    y = np.take(["$1-$2", r"$\oops$"], Y)
    display = GroupCDFDisplay.from_predictions(
        y, VALUE, sensitive_features=np.take(names, np.arange(900) % 10), criterion="equalized_odds"
    )
    display.figure_.canvas.draw()  # the bad formulas would raise if they were parsed
    assert [text.get_text() for text in legend(display.ax_[-1])] == names
    assert "between " in display.ax_[0].get_title()
    assert len({line.get_color() for line in display.ax_[0].lines[:10]}) == 10


def test_each_attribute_has_its_own_legend_although_they_share_a_label():
    job = X[:, 2] > 0
    model = FairBoostingRegressor(**BOOSTING).fit(X, VALUE, sensitive_features=GROUP)
    axes = GroupCDFDisplay.from_estimator(
        model, X, sensitive_features=PEOPLE, control_features=job, grouping=Grouping("separate")
    ).ax_
    legends = [[text.get_text() for text in legend(ax)] for ax in axes if ax.get_legend()]
    assert legends == [["Other", "male"], ["Black", "Other", "White"]]
    gap = ks_2samp(*(model.predict(X)[job & (each == GROUP)] for each in (0, 1))).statistic
    assert axes[1].get_title() == f"sex: control = True\nlargest gap {gap:.3f}"


def test_curves_of_estimated_groups_are_weighted_by_their_probabilities():
    chance = 1 / (1 + np.exp(-2 * X[:, 0]))
    display = GroupCDFDisplay.from_predictions(
        None,
        VALUE,
        sensitive_features={"a": chance, "b": 1 - chance},
        grouping=Grouping({"race": {"A": "a", "B": "b"}}, proxy="weighted"),
    )
    values, cdf = display.ax_.lines[0].get_xydata()[1:].T
    np.testing.assert_allclose(cdf, (values[:, None] >= VALUE) @ chance / chance.sum())


@pytest.mark.parametrize(
    ("style", "n_groups"),
    [
        ("ggplot", 8),
        ("ggplot", 30),
        ({"axes.prop_cycle": plt.cycler(color=plt.get_cmap("Paired").colors)}, 12),
        ({"axes.prop_cycle": plt.cycler(color="rb") * plt.cycler(linewidth=[1, 2])}, 4),
    ],
)
def test_no_two_groups_look_alike_in_any_style(style, n_groups):
    with plt.style.context(style):
        first = to_hex("C0")
        groups = np.arange(900) % n_groups
        lines = GroupCDFDisplay.from_predictions(None, VALUE, sensitive_features=groups).ax_.lines
    looks = [(to_hex(line.get_color()), str(line._unscaled_dash_pattern)) for line in lines[:-1]]
    assert len(set(looks)) == n_groups
    assert looks[0][0] == first


def test_frontier_of_ratios_with_a_budget_for_each_attribute():
    search = FairSearchCV(
        FairBoostingClassifier(grouping=Grouping("separate"), **BOOSTING),
        metric=make_fairness_scorer("ratio", selection_rate=0.7),
        max_unfairness={"sex": 0.5, "race": 0.8},
        fairness_weights=[0, 10],
        cv=2,
    ).fit(X, Y, sensitive_features=PEOPLE)
    ax, results = FrontierDisplay.from_estimator(search).ax_, search.cv_results_
    candidates, budget, _ = ax.lines
    expected = np.maximum(results["unfairness_sex"] / 0.5, results["unfairness_race"] / 0.8)
    np.testing.assert_allclose(candidates.get_xdata(), expected)
    assert budget.get_xdata()[0] == 1
    assert ax.get_xlabel().endswith("unfairness (1 − impact ratio), as a multiple of its budget")


def test_frontier_of_a_certified_search_shows_the_bounds():
    search = FairSearchCV(
        FairBoostingRegressor(**BOOSTING),
        max_unfairness=0.6,
        confidence_level=0.9,
        fairness_weights=[0, 10],
        cv=2,
    ).fit(X, VALUE, sensitive_features=GROUP)
    lines = {line.get_label(): line for line in FrontierDisplay.from_estimator(search).ax_.lines}
    assert lines["Upper bound"].get_xdata()[search.best_index_] == search.unfairness_bound_


@pytest.mark.slow
def test_frontier_of_a_fair_search():
    search = FairSearchCV(MODEL, max_unfairness=0.25, fairness_weights=[0, 10], cv=3)
    ax = FrontierDisplay.from_estimator(search.fit(X, Y, sensitive_features=GROUP)).ax_
    candidates, budget, chosen = ax.lines
    np.testing.assert_array_equal(candidates.get_xdata(), search.cv_results_["unfairness"])
    assert budget.get_xdata()[0] == 0.25
    assert chosen.get_xydata().tolist() == [[search.best_unfairness_, search.best_score_]]
    assert f"Noise floor, {search.noise_floor_:.2g}" in [text.get_text() for text in legend(ax)]


@pytest.mark.usefixtures("routing")
def test_frontier_of_a_grid_search():
    search = GridSearchCV(
        MODEL,
        {"fairness_weight": [0, 10]},
        scoring={r"$\gain$": "accuracy", "ks": kolmogorov_scorer},
        refit=best_within_budget(score=r"$\gain$", unfairness="ks", max_unfairness=0.3),
    ).fit(X, Y, sensitive_features=GROUP)
    display = FrontierDisplay.from_estimator(search, X, Y, sensitive_features=GROUP)
    display.figure_.canvas.draw()
    np.testing.assert_array_equal(display.unfairness, -search.cv_results_["mean_test_ks"])
    assert (display.max_unfairness, display.best_index) == (0.3, 1)
    fold_noise = np.sqrt((5 / np.bincount(GROUP)).sum())
    assert 0.87 * fold_noise < display.noise_floor < 1.36 * fold_noise
