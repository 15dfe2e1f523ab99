"""Saved objects other than our estimators: scorers, and a budget rule inside a fitted search."""

from sklearn.model_selection import GridSearchCV

from fairipm import FairRegressor, best_within_budget
from fairipm.metrics import kolmogorov_scorer, make_fairness_scorer
from tests.saved_models import GROUP, VALUE, X

AWARE = X.copy()
AWARE[:, 2] = GROUP == "m"


def make_scorers():
    odds = {"criterion": "equalized_odds", "n_strata": 2}
    return {
        "default": kolmogorov_scorer,
        "options": make_fairness_scorer("lp", response_method="predict", p=3, **odds),
        "columns": make_fairness_scorer("wasserstein", sensitive_columns=2),
        "unweighted": make_fairness_scorer().set_score_request(sample_weight=False),
    }


def scored(scorers, model):
    return {
        name: scorer(model, AWARE, VALUE, sensitive_features=None if name == "columns" else GROUP)
        for name, scorer in scorers.items()
    }


def make_grid_search():
    return GridSearchCV(
        FairRegressor(hidden_layer_sizes=(3,), max_iter=200, random_state=0),
        {"fairness_weight": [0, 10]},
        scoring={"r2": "r2", "ks": make_fairness_scorer(sensitive_columns=2)},
        refit=best_within_budget(score="r2", unfairness="ks", max_unfairness=0.25),
        cv=2,
    ).fit(AWARE, VALUE, sensitive_features=GROUP)
