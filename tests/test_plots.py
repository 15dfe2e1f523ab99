import sys

import matplotlib.pyplot as plt
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV

from fairipm import FairClassifier, FairSearchCV, best_within_budget
from fairipm.metrics import kolmogorov_scorer, kolmogorov_unfairness
from fairipm.plot import FrontierDisplay, GroupCDFDisplay
from tests.helpers import toy

X, VALUE, Y, GROUP = toy(900)
MODEL = FairClassifier(max_iter=40, random_state=0)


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


def test_without_matplotlib_the_error_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="pip install"):
        GroupCDFDisplay.from_predictions(None, VALUE, sensitive_features=GROUP)
    monkeypatch.undo()
