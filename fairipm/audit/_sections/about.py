"""What was compared, in the terms that all sections share."""

from collections.abc import Hashable

from fairipm._data.strata import CONDITIONAL_CRITERIA
from fairipm._measure.rule import Rule
from fairipm._measure.statistics import Estimate
from fairipm._objective.losses import has_log_link
from fairipm.audit._attributes import FEWEST_ROWS, AttributeFindings
from fairipm.audit._baseline import has_rate_range
from fairipm.audit._findings import Findings
from fairipm.audit._sections.rows import Row


class About:
    """The facts that choose between the page's wordings."""

    def __init__(self, found: Findings) -> None:
        rule = found.rule
        scores = found.model.scores
        encoded = scores.encoded
        self._rule = rule

        # The rows, and their groups.
        self.is_weighted = scores.weights is not None
        self.n_people = None if encoded.people is None else int(encoded.people.max()) + 1
        self.unit = "rows" if encoded.people is None else "people"  # of a small group's size
        self.has_many_attributes = len(found.attributes) > 1
        self.has_tiny_group = bool((found.groups["n_people"] < FEWEST_ROWS).any())
        self.estimated_attributes = [each.name for each in found.attributes if each.is_estimated]
        self.proxy = encoded.grouping.proxy
        self.merged_spellings = [pair for each in encoded.attributes for pair in each.merged]

        # The controls.
        self.controls = encoded.controls
        self.over_controls = encoded.over_controls
        self.is_adjusted = encoded.is_adjusted
        self.has_covariates = encoded.covariates is not None
        if encoded.controls is not None:
            self.merged_spellings += encoded.controls.merged

        # What the model gives.
        self.quantity = scores.quantity.lower()  # "score", "decision" or "loss"
        self.is_loss = self.quantity == "loss"
        self.things = "errors" if self.is_loss else f"{self.quantity}s"
        self.are_labels = scores.predictions.hard
        self.classes = scores.predictions.classes
        self.positive = _positive_class(found)
        self.loss = _loss_name(rule, bool(self.classes), self.are_labels)
        self.scores_many_classes = len(self.classes or []) > 2 and not self.is_loss
        self.is_one_of_many_classes = self.scores_many_classes and self.positive is not None
        # To be selected is a benefit, unless it means an error, or is asked of every class in turn.
        has_side = not self.classes or self.positive is not None
        self.is_favourable = has_side and not self.is_loss
        self.has_own_decisions = self.are_labels or found.model.decisions is not None
        self.covers_served = found.model.decisions_outside is not None

        # The rule.
        self.criterion = rule.criterion.replace("_", " ")
        self.is_within_outcomes = rule.criterion in CONDITIONAL_CRITERIA
        self.has_budget = bool(found.verdicts["budget"].notna().any())
        self.is_high = rule.favorable == "high"
        self.cut_off = _kind_of_cut_off(rule)
        self.has_rate_range = has_rate_range(rule)
        self.is_ratio = rule.metric == "ratio"
        self.is_relative_mean = rule.metric == "mean" and rule.is_relative
        self.is_of_rates = rule.needs.direction
        self.is_selection = rule.metric != "mean" or rule.has_cut_off
        self.is_sensitivity = found.selects_cases and rule.metric != "mean"
        self.measures_sensitivity = self.is_sensitivity and rule.metric in ("ratio", "kolmogorov")
        self.metric_title = self._metric_title()
        # A move in scores is given as a percentage if the model or the rule works in proportions.
        has_relative_gap = rule.is_relative and not self.is_ratio
        self.is_proportional = has_log_link(rule.loss) or has_relative_gap

    def _metric_title(self) -> str:
        if self.measures_sensitivity:
            if self.is_ratio:
                return "lowest ratio of sensitivities"
            return "gap in sensitivity" if self.is_of_rates else "largest gap in sensitivity"
        title = self._rule.kind().title
        if self.is_of_rates and not self.is_ratio:
            title = "gap in shares selected"
        if self.is_adjusted and self._rule.metric == "mean":
            title = f"adjusted {title}"
        if self._rule.metric_params.get("relative"):
            title = f"relative {title}"
        return title

    def shown_value(self, unfairness: float) -> float:
        """Return the figure that the page shows, which for a ratio is 1 minus the unfairness."""
        return 1 - unfairness if self.is_ratio else unfairness

    def shown_estimate(self, verdict: Row) -> Estimate:
        """Return the figure and the interval that the page shows for a row with a verdict."""
        if self.is_ratio:
            return Estimate(1 - verdict["value"], 1 - verdict["ci_high"], 1 - verdict["ci_low"])
        return Estimate(verdict["value"], verdict["ci_low"], verdict["ci_high"])

    def would_reveal_scores(self, attribute: AttributeFindings) -> bool:
        """Tell whether the metric, being in the scores' units, would give a tiny group's away."""
        return self._rule.needs.units and attribute.smallest_cell < FEWEST_ROWS


def _positive_class(found: Findings) -> Hashable | None:
    """Return the class that the tables speak for, unless each class is compared."""
    scores = found.model.scores
    classes = scores.predictions.classes
    if not classes or len(scores.column_names) != 1:
        return None
    if len(classes) == 2 or found.rule.pos_label is not None:
        return classes[scores.predictions.positive]
    return None


def _loss_name(rule: Rule, has_classes: bool, are_labels: bool) -> str:
    """Return the loss that risk parity compares."""
    if rule.loss != "auto":
        return rule.loss
    if not has_classes:
        return "squared_error"
    return "zero_one" if are_labels else "log_loss"


def _kind_of_cut_off(rule: Rule) -> str | None:
    if rule.fixed_threshold is not None:
        return "threshold"
    if rule.threshold is not None:
        return "median"
    if rule.selection_rate is not None:
        return "rate"
    return None
