"""scikit-learn estimators that make the groups' score distributions match."""

from importlib import import_module
from types import ModuleType

from fairipm import datasets, metrics
from fairipm._boosting import FairBoostingClassifier, FairBoostingRegressor
from fairipm._budget import best_within_budget
from fairipm._classifier import FairClassifier
from fairipm._core.warnings import FairnessWarning
from fairipm._grouping import Grouping
from fairipm._regressor import FairRegressor
from fairipm._search import FairSearchCV
from fairipm._selection.path import fairness_path
from fairipm._tree_bins import TreeBinEncoder

__version__ = "0.5.0"

__all__ = [
    "FairBoostingClassifier",
    "FairBoostingRegressor",
    "FairClassifier",
    "FairRegressor",
    "FairSearchCV",
    "FairnessWarning",
    "Grouping",
    "TreeBinEncoder",
    "best_within_budget",
    "datasets",
    "fairness_path",
    "metrics",
    "penalty",
]


def __getattr__(name: str) -> ModuleType:
    # These need libraries that are slow to load, so they are imported on first use.
    if name in ("audit", "onnx", "penalty", "plot", "scorecard"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
