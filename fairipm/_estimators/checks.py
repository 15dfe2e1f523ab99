"""The errors and warnings about fairness that all four estimators give."""

from typing import Any

from fairipm._core.sklearn import is_routing_on
from fairipm._core.warnings import warn
from fairipm._data.strata import CRITERIA
from fairipm._grouping import check_grouping
from fairipm._input.parameters import check_number, check_option
from fairipm._measure.rule import Rule
from fairipm._objective.kernels import KERNELS
from fairipm._train.budget.gaps import read_margin

# Scores that vary less than this, relative to the target, are as good as constant.
_COLLAPSED = 0.05


def check_fairness_parameters(estimator: Any) -> None:
    """Refuse an invalid parameter of the budget or the penalty, and one that would be ignored."""
    check_number("fairness_weight", estimator.fairness_weight, also="auto")
    check_option("criterion", estimator.criterion, CRITERIA)
    check_grouping(estimator.grouping)
    check_option("kernel", estimator.kernel, KERNELS)
    check_number("bandwidth", estimator.bandwidth, strict=True)
    # These two raise an error if they cannot read their argument.
    Rule.of_metric(estimator.metric)
    read_margin(estimator.margin)

    if estimator.max_unfairness is None:
        for name in "metric", "margin":
            if _differs_from_default(estimator, name):
                raise ValueError(
                    f"{name} goes with max_unfairness, but that is None, so the {name} would be "
                    f"ignored. Pass max_unfairness too, or give the {name} to FairSearchCV."
                )
    else:
        for name in "fairness_weight", "kernel", "bandwidth":
            if _differs_from_default(estimator, name):
                raise ValueError(
                    f"max_unfairness replaces the penalty and its {name}, so pass only one of "
                    f"them; got {name}={getattr(estimator, name)!r}."
                )


def _differs_from_default(estimator: Any, name: str) -> bool:
    return getattr(estimator, name) != getattr(type(estimator), name)


def report_missing_groups(class_name: str, method: str, fairness_weight: float) -> None:
    """Say that a model with a penalty got no groups. At the default λ this is only a warning."""
    how = f"Call {method}(X, y, sensitive_features=...)"
    if is_routing_on():
        how += ", with that same name on a pipeline or a search"
    else:
        how += (
            f"; on a pipeline, spell it {class_name.lower()}__sensitive_features=..., "
            "with the step's name before the underscores"
        )
    message = (
        f"{class_name} got no sensitive_features, so it has no fairness penalty. "
        f"{how}. Set fairness_weight=0 if no penalty is wanted."
    )
    if fairness_weight != 1:  # scikit-learn's checks fit the default with no groups
        raise ValueError(message)
    warn(message)


def warn_of_small_spread(spread: float, fairness_weight: float) -> None:
    """Warn if the scores' spread, as a share of the target's, shows that they have collapsed."""
    if spread < _COLLAPSED:
        warn(
            f"With fairness_weight={fairness_weight!r} the scores have collapsed: their spread is "
            f"{spread:.1%} of the target's, so the model is nearly constant, and useless; a "
            "threshold may still separate the groups. Ask for less. If an ordinary model's spread "
            "is as small, the features do not predict the target."
        )
