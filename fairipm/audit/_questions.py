"""Settle what to ask of an estimator: the caller's word, else its search's, else its own."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from sklearn.base import is_classifier

from fairipm._data.checks import check_alignment, check_option
from fairipm._data.problem import Metadata
from fairipm._grouping import Grouping
from fairipm._search import FairSearchCV
from fairipm._selection.candidates import read_budgets
from fairipm._selection.gauge import measured_as
from fairipm._selection.pipelines import last_step, transformed
from fairipm._wrappers import inner_value, nested
from fairipm.audit._searches import Budget, budget_of, find_search
from fairipm.metrics._comparison import Comparison, Options, compare
from fairipm.metrics._group_report import compare_for_table
from fairipm.metrics._ratios import Decision
from fairipm.metrics._responses import describe, respond, warn_of_absent_groups
from fairipm.metrics._scorers import FairnessScorer, make_fairness_scorer

_CUT_OFFS = "threshold", "selection_rate"
_OF_DECISION = (*_CUT_OFFS, "favorable")


class Question:
    """An estimator, some rows, and the arguments under which they are compared."""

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
        self._estimator, self._X, self._y = estimator, X, y
        self._responses: dict[str, tuple[Any, dict[str, Any]]] = {}
        self.search = find_search(estimator)
        searched, self._budget = budget_of(self.search)
        self._searched = scorer = searched or make_fairness_scorer()

        fair = next((step for step in nested(estimator) if hasattr(step, "__fair_path__")), None)
        # scikit-learn's searches tell their scorer nothing about the estimator's criterion.
        is_told = searched is None or isinstance(self.search, FairSearchCV)
        self._inherited = _present(measured_as(fair) if is_told else {}) | _present(scorer.params)
        params = _present(params)
        has_labels = response_method == "predict" and is_classifier(estimator)
        replaced = dict.fromkeys(_CUT_OFFS if has_labels or params.keys() & _CUT_OFFS else ())
        params = _present(self._inherited | replaced | params)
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

    def scores(self) -> tuple[Comparison, Options]:
        y_pred, options = self._respond(self.scorer.response_method)
        comparison = compare_for_table(self._y, y_pred, self.metadata, options, self.decision)
        warn_of_absent_groups(inner_value(self._estimator, "group_labels_"), comparison)
        return comparison, options

    def decisions(self, scores: Comparison) -> Comparison | None:
        """Return a classifier's own decisions, if its scores give no selection rates."""
        is_open = scores.quantity == "Score" and not self.decision.applies_to(scores)
        if not (is_open and is_classifier(self._estimator)):
            return None
        y_pred, options = self._respond("predict")
        decided = compare_for_table(self._y, y_pred, self.metadata, options, self.decision)
        return decided if decided.column_names == scores.column_names else None

    def budgets(self, given: Budget | None, names: list[Hashable]) -> dict[Hashable, float]:
        """Return the caller's budgets, or else the search's for the attributes that it knows."""
        budget = self._budget if given is None else given
        if budget is None:
            return {}
        if given is None and isinstance(budget, Mapping):
            return {name: budget[name] for name in names if name in budget}
        return dict(zip(names, read_budgets(budget, names).tolist(), strict=True))

    def for_budget(self) -> Comparison:
        y_pred, options = self._respond(self.scorer.method)
        return compare(self._y, y_pred, self.metadata, options, self.scorer.measure.needs)

    def changed(self, scores: Comparison) -> list[str]:
        """Name what differs from the question to which the search's budget applied."""
        if self._budget is None:
            return []
        before, now = self._searched, self.scorer
        defaults = Options(grouping=Grouping())._asdict() | vars(Decision())
        used = defaults | describe(self._estimator) | self._inherited
        differs = {name: repr(value) != repr(used.get(name)) for name, value in now.params.items()}
        given = self.metadata.given()
        fitted_with = getattr(self.search, "fit_metadata_", None) or given
        only_one = set(fitted_with) ^ set(given)
        differs |= {
            "response_method": now.response_method != before.response_method,
            "the groups": now.sensitive_columns is not before.sensitive_columns
            or self._has_new_groups(scores),
            "the controls": now.control_columns is not before.control_columns
            or (before.control_columns is None and "control_features" in only_one),
            "the weights": "sample_weight" in only_one,
            "the model, which wraps the search": last_step(self._estimator) is not self.search,
        }
        return [name for name, is_different in differs.items() if is_different]

    def _has_new_groups(self, scores: Comparison) -> bool:
        if isinstance(self._budget, Mapping) and set(self._budget) != set(scores.people.names):
            return True
        known, scorer = inner_value(self._estimator, "group_labels_"), self._searched
        has_own = scorer.sensitive_columns is not None or scorer.params.get("grouping") is not None
        if known is None or has_own or not isinstance(self.search, FairSearchCV):
            return False  # nothing records the groups that the search compared
        arrays = known.values() if isinstance(known, dict) else [known]
        labels = {label for each in arrays for label in np.asarray(each).tolist()}
        return any(set(each.labels) - labels for each in scores.people.attributes)

    def _respond(self, method: str) -> tuple[Any, Options]:
        if method not in self._responses:
            self._responses[method] = respond(self._estimator, self._X, method, self.metadata)
        return self.scorer.options(self._y, *self._responses[method])


def _present(params: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in params.items() if value is not None}
