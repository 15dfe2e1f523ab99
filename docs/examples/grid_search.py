"""Choose λ with scikit-learn's own search."""

import sklearn
from sklearn.model_selection import GridSearchCV

from fairipm import FairRegressor, best_within_budget
from fairipm.datasets import make_hiring
from fairipm.metrics import kolmogorov_scorer

sklearn.set_config(enable_metadata_routing=True)
X, y, group = make_hiring(5000, random_state=0)
grid = GridSearchCV(
    FairRegressor(random_state=0),
    {"fairness_weight": [0, 1, 10]},
    scoring={"r2": "r2", "fairness": kolmogorov_scorer},
    refit=best_within_budget(score="r2", unfairness="fairness", max_unfairness=0.1),
    cv=3,
)
print(grid.fit(X, y, sensitive_features=group).best_params_)
