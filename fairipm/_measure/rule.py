"""The rule: what is measured, of whom, at which cut-off, and within what budget.

A caller, a scorer, a search and an estimator can each state a part of it. `merged` settles who
wins, and `models.complete_rule` finds what a fitted model states.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np
from numpy.typing import ArrayLike

from fairipm._core import (
    Budget,
    ColumnKeys,
    Criterion,
    Favorable,
    Label,
    ResponseMethod,
    SelectionRate,
    TargetType,
)
from fairipm._core.sklearn import accepts
from fairipm._data.strata import CRITERIA, usual_positive
from fairipm._grouping import Grouping, check_grouping
from fairipm._input.containers import as_mapping
from fairipm._input.messages import quoted
from fairipm._input.parameters import check_count, check_number, check_option
from fairipm._objective.losses import REGRESSION_LOSSES

MetricLike: TypeAlias = str | Callable[..., float]  # a name, a metric function, or our scorer

# The keywords that every metric takes, and those that say who gets the favourable outcome.
SHARED = "criterion", "grouping", "pos_label", "labels", "target_type", "n_strata", "loss", "power"
CUT_OFF = "threshold", "selection_rate"
OF_DECISION = *CUT_OFF, "favorable"
ABOVE_MEDIAN = "above_median"
_OF_BINS = "criterion", "n_strata"  # These decide the bins of a numeric target.
LOSSES = ("auto", *REGRESSION_LOSSES, "absolute_error", "log_loss", "zero_one")


class Metric(NamedTuple):
    """What the package knows of one of its own metrics."""

    title: str  # for a reader who is not a statistician
    keywords: Mapping[str, Any] = {}  # that only it takes, with their defaults
    has_units: bool = True  # those of the scores. Otherwise it is a share, from 0 to 1.
    is_distance: bool = True  # between whole distributions, so `unfairness_report` lists it
    can_certify: bool = False
    can_train: bool = False  # as an estimator's budget


METRICS = {
    "kolmogorov": Metric("largest gap", has_units=False, can_certify=True, can_train=True),
    "wasserstein": Metric("average shift (Wasserstein)"),
    "lp": Metric("Lp distance", {"p": 2}),
    "kernel": Metric("kernel distance", {"kernel": "energy", "bandwidth": "scale"}),
    "total_variation": Metric("total variation", {"bins": "auto"}, has_units=False),
    "ratio": Metric(
        "lowest impact ratio", has_units=False, is_distance=False, can_certify=True, can_train=True
    ),
    "mean": Metric("gap between averages", {"relative": False}, is_distance=False, can_train=True),
}


class Needs(NamedTuple):
    """What a measurement asks of the predictions, which decides how they may be read."""

    units: bool = False  # its value depends on how far apart the scores are
    direction: bool = False  # it must know which class the scores speak for, and takes only that
    labels: bool = False  # it has no cut-off, so whole numbers must be decisions


@dataclass(frozen=True, kw_only=True)
class Rule:
    """Most fields are the public keywords of the same names. `given` says which were stated.

    Parameters
    ----------
    response_method : {"auto", "predict_proba", "decision_function", "predict"}, default="auto"
        "auto" uses probabilities if the estimator has them, and `predict` otherwise. For the ratio
        without a cut-off it uses `predict`.
    grouping : Grouping, default=None
        Which groups are compared. By default, every pair of the columns' intersections.
    criterion : str, default="statistical_parity"
        Compare the scores of all rows ("statistical_parity"), of the positives
        ("equal_opportunity") or within each class or bin of the target ("equalized_odds"), or the
        rows' losses ("risk_parity").
    pos_label : label, default=None
        The positive class, for which one column of scores speaks. A usual pair, such as 0 and 1 or
        "no" and "yes", needs none.
    labels : list, default=None
        The classes, in the order of the columns of `y_pred`. By default, the classes that its
        column names contain, or else those seen, sorted.
    target_type : {"auto", "classification", "regression"}, default="auto"
        "auto" means classification if either argument holds text, `y_pred` has several columns,
        or `y_true` holds two whole numbers. It refuses a few whole numbers on both sides, which
        could be classes or grades.
    n_strata : int, default=4
        The number of quantile bins of a numeric target, for equalized odds.
    loss : str, default="auto"
        For risk parity: "squared_error", "absolute_error", "poisson", "gamma", "tweedie",
        "log_loss" or "zero_one". "auto" is the squared error for regression, the log loss for
        probabilities, and the 0/1 loss for labels.
    power : float, default=1.5
        The power of the Tweedie loss, from 1 (Poisson) to 2 (Gamma).
    threshold : float or "above_median", default=None
        A score at or above it is high, and a score below it is low. Hard labels need no cut-off.
        "above_median" selects the rows strictly above the median of all scores, and is not for
        scorers or training.
    selection_rate : float or (float, float), default=None
        The share of all rows that get the favourable outcome, or a range of shares, for the worst
        of every cut-off in it. Tied rows stay together, so a share stands for the strictest
        cut-off that selects at least that much.
    favorable : {"high", "low"}, default="high"
        Which side of the cut-off is the good one. For labels, "high" is the positive class. Under
        risk parity the cut-off applies to the loss, where "low" is the natural choice.
    """

    metric: str | Callable[..., float] = "kolmogorov"
    metric_params: dict[str, Any] = field(default_factory=dict)  # such as the `p` of "lp"
    max_unfairness: Budget | None = None
    response_method: ResponseMethod = "auto"
    sensitive_columns: ColumnKeys = None
    control_columns: ColumnKeys = None

    grouping: Grouping | None = None
    criterion: Criterion = "statistical_parity"
    pos_label: Label = None
    labels: ArrayLike | None = None
    target_type: TargetType = "auto"
    n_strata: int = 4
    bin_edges: list[float] | None = None  # of a numeric target, in place of `n_strata` quantiles
    loss: str = "auto"
    power: float = 1.5

    threshold: float | Literal["above_median"] | None = None
    selection_rate: SelectionRate = None
    favorable: Favorable = "high"
    # A Kolmogorov gap heeds only a cut-off that came with it. Any other serves a page's tables.
    is_gap_at_cut_offs: bool = False

    given: frozenset[str] = field(default=frozenset(), compare=False)

    @classmethod
    def of(cls, **settings: Any) -> Rule:
        """State some settings. None counts as left out."""
        settings = {name: value for name, value in settings.items() if value is not None}
        return cls(**settings, given=frozenset(settings))

    @classmethod
    def of_metric(cls, metric: MetricLike | None, **params: Any) -> Rule:
        """Read a `metric` argument, which may be a scorer with a rule of its own."""
        own = getattr(metric, "rule", None)
        if isinstance(own, Rule):
            return own
        if getattr(metric, "__module__", None) == "fairipm.metrics._unfairness":
            metric = metric.__name__.removesuffix("_unfairness")  # type: ignore[union-attr]
        shared = {name: params.pop(name) for name in (*SHARED, *OF_DECISION) if name in params}
        return cls.of(metric=metric, metric_params=params or None, **shared).at_its_cut_offs()

    def at_its_cut_offs(self) -> Rule:
        """If this rule states both the Kolmogorov metric and cut-offs, measure only at those."""
        is_narrowed = self.stated.get("metric") == "kolmogorov" and self.has_cut_off
        return self.but(is_gap_at_cut_offs=True) if is_narrowed else self

    def of_whole_distributions(self) -> Rule:
        """Measure the Kolmogorov gap at every cut-off, whatever the rule's own are."""
        return self.but(metric="kolmogorov", is_gap_at_cut_offs=False)

    def __post_init__(self) -> None:
        if not callable(self.metric):
            check_option("metric", self.metric, METRICS)
        elif not accepts(self.metric, "sensitive_features"):
            raise ValueError(
                f"metric must be one of {list(METRICS)}, or a function of y_true and y_pred that "
                f"takes the keyword sensitive_features; got {self.metric!r}."
            )
        check_option("response_method", self.response_method, get_args(ResponseMethod))
        check_option("criterion", self.criterion, CRITERIA)
        check_grouping(self.grouping)
        check_option("target_type", self.target_type, get_args(TargetType))
        check_count("n_strata", self.n_strata)
        check_option("loss", self.loss, LOSSES)
        check_option("favorable", self.favorable, ("high", "low"))
        self._check_cut_off()

    def _check_cut_off(self) -> None:
        if self.threshold is not None and self.selection_rate is not None:
            raise ValueError("Pass one of threshold and selection_rate, not both.")
        is_median = isinstance(self.threshold, str) and self.threshold == ABOVE_MEDIAN
        if self.threshold is not None and not (is_median or _is_number(self.threshold)):
            raise ValueError(
                f"threshold must be a finite number or {ABOVE_MEDIAN!r}; got {self.threshold!r}."
            )
        if self.selection_rate is not None:
            rates = np.ravel(np.asarray(self.selection_rate, dtype=object))
            are_numbers = len(rates) in (1, 2) and all(map(_is_number, rates))
            if not (are_numbers and 0 < rates[0] <= rates[-1] <= 1):
                raise ValueError(
                    "selection_rate must be a share above 0 and at most 1, or a (low, high) pair "
                    f"of them, such as (0.3, 0.9); got {self.selection_rate!r}."
                )

    @property
    def stated(self) -> dict[str, Any]:
        """The settings that were given. A saved search keeps them, under these public names."""
        return {name: value for name, value in vars(self).items() if name in self.given}

    def but(self, **settings: Any) -> Rule:
        """State these settings too. Here None is a value, such as "no threshold"."""
        return replace(self, **settings, given=self.given | settings.keys())

    def kind(self, purpose: str = "This") -> Metric:
        """Return what is known of the metric, and refuse a user's own function.

        `purpose` starts the sentence of that refusal.
        """
        if callable(self.metric):
            raise ValueError(
                f"{purpose} needs one of the metrics {list(METRICS)}, because nothing is known of "
                f"how your own function {self.metric_name!r} behaves. Pass one of those as metric."
            )
        return METRICS[self.metric]

    @property
    def metric_name(self) -> str:
        if isinstance(self.metric, str):
            return self.metric
        return getattr(self.metric, "__name__", type(self.metric).__name__)

    @property
    def metric_text(self) -> str:
        """The metric and its keywords, which two rules must share for their budgets to compare."""
        defaults = {} if callable(self.metric) else self.kind().keywords
        return repr((self.metric, {**defaults, **self.metric_params}))

    @property
    def own_keywords(self) -> dict[str, Any]:
        """The arguments that only this metric takes, as far as they are set."""
        own = dict(self.metric_params)
        if self.needs.direction:
            own |= {name: getattr(self, name) for name in OF_DECISION}
        return {name: value for name, value in own.items() if value is not None}

    @property
    def needs(self) -> Needs:
        if callable(self.metric):
            return Needs(units=True)
        units = self.kind().has_units and self.metric_params.get("p") != np.inf
        of_rates = self.metric == "ratio" or self.is_gap_at_cut_offs
        return Needs(units, direction=of_rates, labels=of_rates and not self.has_cut_off)

    @property
    def needs_positive_class(self) -> bool:
        return self.needs.direction or self.criterion == "equal_opportunity"

    @property
    def is_relative(self) -> bool:
        """Whether a gap is divided by one group's rate or mean."""
        return self.metric == "ratio" or bool(self.metric_params.get("relative"))

    @property
    def ceiling(self) -> float:
        """The largest value that the metric can have."""
        return np.inf if self.needs.units else 1.0

    @property
    def depends_on_scale(self) -> bool:
        """Whether rescaling the scores would change what the rule says."""
        has_threshold = self.fixed_threshold is not None
        return self.needs.units or has_threshold or self.criterion == "risk_parity"

    @property
    def fixed_threshold(self) -> float | None:
        """The threshold, unless it depends on the scores."""
        return None if isinstance(self.threshold, str) else self.threshold

    @property
    def has_cut_off(self) -> bool:
        return self.threshold is not None or self.selection_rate is not None

    @property
    def rate_range(self) -> tuple[float, float]:
        """The lowest and the highest selection rate, which are equal if there is only one."""
        rates = np.ravel(np.asarray(self.selection_rate))
        return float(rates[0]), float(rates[-1])

    @property
    def classes(self) -> list[Any] | None:
        """`labels` as a list of plain values."""
        return None if self.labels is None else np.asarray(self.labels).tolist()

    @property
    def positive_label(self) -> Label:
        """`pos_label` or, of two classes, the one for which a single score speaks."""
        classes = self.classes or []
        if self.pos_label is not None or len(classes) != 2:
            return self.pos_label
        usual = usual_positive(classes)
        return classes[-1] if usual is None else classes[usual]

    def for_other_class(self) -> Rule:
        """State the same decisions by the score of the other of two classes."""
        if not self.has_cut_off:
            return self
        rule = self.but(favorable="low" if self.favorable == "high" else "high")
        threshold = self.fixed_threshold
        if threshold is None:
            return rule
        if self.response_method == "decision_function":
            return rule.but(threshold=-threshold)
        return rule.but(threshold=round(1 - threshold, 15))  # In floats, 1 - 0.7 is not 0.3.

    @property
    def columns(self) -> dict[str, ColumnKeys]:
        """The columns of `X` that stand in for each argument."""
        both = {
            "sensitive_features": self.sensitive_columns,
            "control_features": self.control_columns,
        }
        return {name: keys for name, keys in both.items() if keys is not None}

    def budgets(self, names: Sequence[Hashable]) -> np.ndarray:
        """Return the budget of each of these attributes. Infinity leaves one free."""
        budgets = as_mapping(self.max_unfairness)
        if not isinstance(budgets, Mapping):
            budgets = dict.fromkeys(names, budgets)
        if set(budgets) != set(names):
            raise ValueError(
                f"max_unfairness names {quoted(budgets)}, but needs a budget for each of the "
                f"attributes {quoted(names)}. The grouping defines them."
            )
        of_probabilities = (
            self.target_type == "classification"
            and self.response_method != "decision_function"
            and self.criterion != "risk_parity"
        )
        is_share = of_probabilities or self.is_relative or not self.needs.units
        for budget in budgets.values():
            if budget == np.inf:
                continue
            check_number("max_unfairness", budget, strict=True)
            if budget > 1 and is_share and not callable(self.metric):
                raise ValueError(
                    f"max_unfairness={budget!r} limits nothing, because this metric is a share, "
                    "from 0 to 1. For 5%, pass 0.05."
                )
        return np.array([budgets[name] for name in names], dtype=float)


def merged(*rules: Rule) -> Rule:
    """Take each setting from the first rule that states it, together with those that go with it.

    So a cut-off replaces any other cut-off, a budget lapses with its metric, a threshold with the
    scale of its scores, and the bins of y with their criterion.
    """
    result = Rule()
    for rule in rules:
        lapsed = _lapsed_settings(rule, result)
        kept = {name: value for name, value in rule.stated.items() if name not in lapsed}
        result = Rule().but(**(kept | result.stated))
    return result


def _lapsed_settings(rule: Rule, winner: Rule) -> set[str]:
    """Return the names of a rule's settings that lapse because `winner` takes precedence."""
    lapsed: set[str] = set()
    if winner.given.intersection(CUT_OFF):
        lapsed.update(CUT_OFF)

    settings = rule.stated | winner.stated
    of_metric = {name: settings[name] for name in ("metric", "metric_params") if name in settings}
    measured = Rule(**of_metric)
    if "metric" in rule.given and measured.metric_text != rule.metric_text:
        lapsed |= {"metric_params", "max_unfairness", "response_method", "is_gap_at_cut_offs"}

    if "response_method" in lapsed or "response_method" in winner.given:
        winner_has_logits = winner.response_method == "decision_function"
        rule_has_logits = rule.response_method == "decision_function"
        if winner_has_logits != rule_has_logits:
            lapsed.add("threshold")

    if any(name in settings and settings[name] != getattr(rule, name) for name in _OF_BINS):
        lapsed.add("bin_edges")
    return lapsed


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and bool(np.isfinite(float(value)))
