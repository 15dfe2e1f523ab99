"""Each comparison's margin is its own sampling error, and makes the budget hold on new rows."""

import numpy as np
import pandas as pd
import pytest

from fairipm import FairBoostingClassifier, FairBoostingRegressor, FairnessWarning, Grouping
from fairipm.metrics import make_fairness_scorer
from tests.train.trees.test_budget import NEW, QUICK, TRAIN, population


def margins(model):
    return model.binding_.groupby("attribute")["margin"].max()


def test_the_margin_of_a_gap_in_means_is_welchs_standard_error():
    sex = TRAIN["sex"]
    model = FairBoostingRegressor(max_unfairness=0.3, metric="mean", margin=3, **QUICK)
    scores = model.fit(TRAIN["X"], TRAIN["number"], sensitive_features=sex).predict(TRAIN["X"])
    error = np.sqrt(sum(scores[sex == k].var() / (sex == k).sum() for k in (0, 1)))
    assert margins(model).item() == pytest.approx(3 * error, rel=0.02)
    assert model.expected_unfairness_ == pytest.approx(0.3 - 3 * error, abs=0.01)


@pytest.mark.parametrize("weights", [None, "weight"])
def test_the_margin_of_a_ratio_is_its_bootstrap_error(weights):
    rule = make_fairness_scorer("ratio", selection_rate=0.3)
    model = FairBoostingClassifier(max_unfairness=0.2, metric=rule, margin=1, **QUICK)
    X, sex, weight = TRAIN["X"], TRAIN["sex"], TRAIN[weights]
    selected = model.fit(X, TRAIN["label"], sensitive_features=sex, sample_weight=weight).predict(X)
    draws = np.random.default_rng(0).poisson(size=(400, len(X))) * (1 if weight is None else weight)
    low, high = (draws @ (selected & (sex == k)) / (draws @ (sex == k)) for k in (0, 1))
    error = ((0.8 * high - low) / high.mean()).std()
    assert margins(model).item() == pytest.approx(error, rel=0.12)


def test_a_pair_of_large_groups_pays_less_than_a_small_one():
    groups = pd.DataFrame({"sex": TRAIN["sex"], "few": TRAIN["X"][:, 1] + TRAIN["weight"] > 2.8})
    model = FairBoostingClassifier(max_unfairness=0.1, grouping=Grouping("separate"), **QUICK)
    found = margins(model.fit(TRAIN["X"], TRAIN["label"], sensitive_features=groups))
    assert found["few"] > 1.5 * found["sex"]


def test_a_rare_outcome_is_said_to_have_too_few_rows():
    rows = population(5000, 2)
    rule = make_fairness_scorer("ratio", selection_rate=0.03, criterion="equal_opportunity")
    n_rare = (rows["rare"] & (rows["sex"] == 0)).sum()
    with pytest.warns(
        FairnessWarning, match=f"too few to resolve it: group 0 where .* has {n_rare},"
    ):
        FairBoostingClassifier(max_unfairness=0.2, metric=rule, **QUICK).fit(
            rows["X"], rows["rare"], sensitive_features=rows["sex"]
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("budget", "rule", "X", "y"),
    [
        (0.2, {"metric": "ratio", "selection_rate": 0.3}, "X", "label"),
        (0.2, {"metric": "ratio", "selection_rate": (0.4, 0.7), "favorable": "low"}, "X", "rare"),
        (0.15, {}, "tied", "label"),
    ],
)
def test_the_default_margin_holds_on_new_rows_and_none_does_not(budget, rule, X, y):
    rule, held = make_fairness_scorer(**rule), {"auto": 0, 0: 0}
    for seed in range(2, 14):
        rows = population(3000, seed)
        for margin in held:
            model = FairBoostingClassifier(
                max_unfairness=budget, metric=rule, margin=margin, **QUICK
            )
            model.fit(rows[X], rows[y], sensitive_features=rows["sex"])
            held[margin] += -rule(model, NEW[X], sensitive_features=NEW["sex"]) <= budget
    assert held["auto"] >= 10
    assert held["auto"] > held[0]
