"""scikit-learn estimators that make the groups' score distributions match."""

from fairipm import datasets, metrics, penalty
from fairipm._budget import best_within_budget
from fairipm._classifier import FairClassifier
from fairipm._regressor import FairRegressor
from fairipm._search import FairSearchCV
from fairipm._selection.path import fairness_path
from fairipm._tree_bins import TreeBinEncoder
from fairipm._warnings import FairnessWarning

__version__ = "0.1.0"

__all__ = [
    "FairClassifier",
    "FairRegressor",
    "FairSearchCV",
    "FairnessWarning",
    "TreeBinEncoder",
    "best_within_budget",
    "datasets",
    "fairness_path",
    "metrics",
    "penalty",
]
