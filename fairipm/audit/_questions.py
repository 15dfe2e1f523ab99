"""Settle what to ask of an estimator: the caller's word, else its search's, else its own."""

from collections.abc import Hashable, Mapping
from typing import Any

from sklearn.base import is_classifier

from fairipm._data.checks import check_alignment, check_option
from fairipm._data.problem import Metadata
from fairipm._grouping import check_grouping
from fairipm._search import FairSearchCV
from fairipm._selection.candidates import read_budgets
from fairipm._selection.gauge import measured_as
from fairipm._selection.pipelines import transformed
from fairipm._wrappers import inner_value, nested
from fairipm.audit._searches import Budget, budget_of, find_search
from fairipm.metrics._comparison import Comparison, Options, compare
from fairipm.metrics._group_report import compare_for_table
from fairipm.metrics._ratios import Decision
from fairipm.metrics._responses import respond, warn_of_absent_groups
from fairipm.metrics._scorers import FairnessScorer, make_fairness_scorer

_CUT_OFFS = "threshold", "selection_rate"
_OF_DECISION = (*_CUT_OFFS, "favorable")


class Question:
    """An estimator, some rows, and the arguments under which they are compared.

    `changed` names the arguments that differ from those with which the search measured its budget.
    """

    def __init__(
        self,
        estimator: Any,
        X: Any,
        y: Any,
        given: Metadata,
        response_method: str | None,
        params: dict[str, Any],
    ) -> None:
        for name in params:
            check_option("A parameter of from_estimator", name, [*Options._fields, *_OF_DECISION])
        params = {name: value for name, value in params.items() if value is not None}
        self._estimator, self._X, self._y = estimator, X, y
        self._responses: dict[str, tuple[Any, dict[str, Any]]] = {}
        self.search = find_search(estimator)
        scorer, self.budget = budget_of(self.search)
        scorer = scorer or make_fairness_scorer()

        fair = next((step for step in nested(estimator) if hasattr(step, "__fair_path__")), None)
        own = {name: value for name, value in scorer.params.items() if value is not None}
        inherited = measured_as(fair) | own
        if params.keys() & _CUT_OFFS:
            inherited |= dict.fromkeys(_CUT_OFFS)
        params = {name: value for name, value in (inherited | params).items() if value is not None}
        self.decision = Decision(**{name: params[name] for name in _OF_DECISION if name in params})
        if scorer.metric != "ratio":
            params = {name: value for name, value in params.items() if name not in _OF_DECISION}
        self.scorer = FairnessScorer(
            scorer.metric,
            response_method or scorer.response_method,
            scorer.sensitive_columns if given.sensitive_features is None else None,
            params,
            scorer.control_columns if given.control_features is None else None,
        )
        if given.sensitive_features is None and self.scorer.sensitive_columns is None:
            raise ValueError("sensitive_features is None. Pass each row's group.")
        has_columns = Metadata(self.scorer.sensitive_columns, self.scorer.control_columns).given()
        seen_by_search = transformed(estimator, X, given) if has_columns else X
        self.metadata = self.scorer.metadata(seen_by_search, given)
        check_alignment(X=X, y=y, **self.metadata.given())

        # scikit-learn's searches tell their scorer nothing about the estimator's criterion.
        searched = (measured_as(fair) if isinstance(self.search, FairSearchCV) else {}) | own
        before, now = _question(scorer, searched), _question(self.scorer, params)
        self.changed = [name for name in before if before[name] != now[name]]

    def scores(self) -> tuple[Comparison, Options]:
        y_pred, options = self._respond(self.scorer.response_method)
        comparison = compare_for_table(self._y, y_pred, self.metadata, options, self.decision)
        warn_of_absent_groups(inner_value(self._estimator, "group_labels_"), comparison)
        return comparison, options

    def decisions(self, scores: Comparison) -> Comparison | None:
        """Return a classifier's own decisions, if its scores give no selection rates."""
        if self.decision.applies_to(scores) or not is_classifier(self._estimator):
            return None
        y_pred, options = self._respond("predict")
        if options.criterion == "risk_parity":  # which would compare the decisions' losses
            options = options._replace(criterion="statistical_parity")
        decided = compare_for_table(self._y, y_pred, self.metadata, options, self.decision)
        return decided if decided.column_names == scores.column_names else None

    def budgets(self, given: Budget | None, names: list[Hashable]) -> dict[Hashable, float]:
        """Return the caller's budgets, or else the search's for the attributes that it knows."""
        budget = self.budget if given is None else given
        if budget is None:
            return {}
        if given is None and isinstance(budget, Mapping):
            return {name: budget[name] for name in names if name in budget}
        return dict(zip(names, read_budgets(budget, names).tolist(), strict=True))

    def for_budget(self) -> Comparison:
        y_pred, options = self._respond(self.scorer.method)
        return compare(self._y, y_pred, self.metadata, options, self.scorer.measure.needs)

    def _respond(self, method: str) -> tuple[Any, Options]:
        if method not in self._responses:
            self._responses[method] = respond(self._estimator, self._X, method, self.metadata)
        return self.scorer.options(self._y, *self._responses[method])


def _question(scorer: FairnessScorer, params: dict[str, Any]) -> dict[str, str]:
    """Return all that decides what a scorer measures, with its defaults, as text to compare."""
    arguments = {**Options()._asdict(), **vars(Decision()), **params}
    arguments["grouping"] = check_grouping(arguments["grouping"])
    if arguments["criterion"] != "equalized_odds":
        arguments["n_strata"] = None
    arguments["response_method"] = scorer.response_method
    arguments["sensitive_features"] = scorer.sensitive_columns
    arguments["control_features"] = scorer.control_columns
    return {name: repr(value) for name, value in arguments.items()}
