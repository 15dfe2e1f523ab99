"""The figures that the project promises on real data. They need FAIRIPM_DATA."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from sklearn.pipeline import make_pipeline

from benchmarks import tasks
from fairipm import FairClassifier, FairnessWarning, FairRegressor, FairSearchCV, fairness_path
from fairipm.metrics import kolmogorov_unfairness, make_fairness_scorer, unfairness_report

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("data_folder")]


@pytest.fixture(scope="module")
def adult(data_folder):
    return tasks.splits("adult")[0]


def path_on(train, estimator, weights):
    pipeline = make_pipeline(tasks.make_encoder(), estimator)
    return fairness_path(
        pipeline, train.X, train.y, sensitive_features=train.group, fairness_weights=weights
    )


def unfairness(model, rows, criterion="statistical_parity"):
    return -make_fairness_scorer(criterion=criterion)(
        model, rows.X, rows.y, sensitive_features=rows.group
    )


def test_adult_within_a_budget(adult):
    train, test = adult
    pipeline = make_pipeline(tasks.make_encoder(), FairClassifier(random_state=0))
    search = FairSearchCV(
        pipeline, max_unfairness=0.05, margin=0, fairness_weights=[0, 2, 7, 25], cv=3
    )
    search.fit(train.X, train.y, sensitive_features=train.group)
    assert search.score(test.X, test.y) >= 0.835
    assert unfairness(search, test) <= 0.06


def test_adult_at_both_ends(adult):
    train, test = adult
    free, fair = path_on(train, FairClassifier(random_state=0), [0, 7])
    assert free.score(test.X, test.y) >= 0.85
    assert fair.score(test.X, test.y) >= 0.835
    assert unfairness(fair, test) <= 0.055  # 0.043 to 0.050, by the seed


@pytest.mark.parametrize("criterion", ["equal_opportunity", "equalized_odds", "risk_parity"])
def test_adult_criteria_halve_or_reach_the_noise_floor(adult, criterion):
    train, test = adult
    train, validation = tasks.split(train, seed=0)
    free, *fair = path_on(train, FairClassifier(criterion=criterion, random_state=0), [0, 3, 20])
    chosen = min(fair, key=lambda model: unfairness(model, validation, criterion))
    report = unfairness_report(
        test.y,
        free.predict_proba(test.X),
        sensitive_features=test.group,
        criterion=criterion,
        random_state=0,
    ).loc["kolmogorov"]
    floor = 1.1 * report["noise_floor"]  # the seed alone moves the result by a tenth of it
    assert unfairness(chosen, test, criterion) <= max(report["value"] / 2, floor)


@pytest.mark.parametrize("task", ["student_mat", "student_por"])
@pytest.mark.parametrize("hidden", [(32,), ()])
def test_a_huge_weight_does_not_spread_the_predictions(task, hidden):
    ratios = []
    for train, test in tasks.splits(task):
        free, fair = path_on(
            train, FairRegressor(hidden_layer_sizes=hidden, random_state=0), [0, 100]
        )
        ratios.append(fair.predict(test.X).std() / free.predict(test.X).std())
    assert np.mean(ratios) <= 1
    assert max(ratios) < 1.1  # one small split can go a few percent either way


def test_compas_race_by_sex():
    table = tasks.compas_table()
    groups, deciles = table[["race", "sex"]], table["decile_score"]
    cells = [scores for _, scores in deciles.groupby([table["race"], table["sex"]])]
    expected = max(
        stats.ks_2samp(a, b, method="asymp").statistic for a in cells for b in cells if a is not b
    )
    two_rows = r"\('Native American', 'Female'\) \(2 rows\)"
    with pytest.warns(FairnessWarning, match=two_rows):
        actual = kolmogorov_unfairness(table["two_year_recid"], deciles, sensitive_features=groups)
    assert actual == pytest.approx(expected)
    X, y = table[["age", "priors_count"]], table["two_year_recid"]
    with pytest.warns(FairnessWarning, match=two_rows):
        model = FairClassifier(random_state=0).fit(X, y, sensitive_features=groups)
    assert model.score(X, y) > np.mean(y == 0) + 0.05


def test_the_adult_example(data_folder):
    script = Path(__file__).parents[1] / "docs/examples/adult.py"
    output = subprocess.check_output([sys.executable, script, data_folder], text=True)
    accuracy, unfairness = (float(word.strip(",")) for word in output.split()[-3::2])
    assert accuracy > 0.83
    assert unfairness < 0.06
