"""The public class: it gathers the evidence, from a log or a model, and keeps the findings."""

from __future__ import annotations

import math
import os
from collections.abc import Hashable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, is_classifier

from fairipm._core import Budget, Columns, MatrixLike
from fairipm._core.docs import takes
from fairipm._core.sklearn import innermost, is_calibrated
from fairipm._core.warnings import held_warnings, warn
from fairipm._data.problem import Metadata
from fairipm._input.checks import as_mapping, to_pandas
from fairipm._measure import models
from fairipm._measure.comparison import compare
from fairipm._measure.rule import CUT_OFF, MetricLike, Rule, merged
from fairipm.audit import _drivers, _searches
from fairipm.audit._baseline import Baseline
from fairipm.audit._evidence import Evidence, Outputs
from fairipm.audit._findings import Findings
from fairipm.audit._movers import as_columns, mover_table, reversed_features
from fairipm.audit._page import render
from fairipm.metrics._reports import DISTANCES_FOR_PAGES, FOR_PAGES
from fairipm.metrics._resampling import REPORT_KEYWORDS, Resampling, sorted_keywords

_OF_MODEL = "search", "differences", "offset", "movers", "reversals", "is_reweighted"


class AuditReport:
    """How a model treats each group, as one HTML page for a reader who is not a statistician.

    Build one with `from_predictions` or `from_estimator`. Then `save` it, or leave it as the last
    line of a notebook's cell. The page needs no network or script, and gives no legal verdict.

    The page holds no row of data. Its curves are drawn on a coarse grid, and only for groups of 10
    rows or more. Of a group of under 5 rows it gives the name and size, and withholds the figures,
    although the overall gap and the budget still count it. The tables `groups` and `distances` have
    them all. If you say whose rows they are, these limits count people.

    Attributes
    ----------
    title : str
    groups : DataFrame
        The table of `group_report`.
    distances : DataFrame
        The table of `unfairness_report`, with all of its columns.
    budget : DataFrame or None
        For each `attribute` with a `budget`: the `metric`, its `value` on the audited rows, its
        interval `ci_low`, `ci_high`, and the `verdict`. That is "holds" if the interval lies within
        the budget, "fails" if it lies beyond it, and otherwise "undecided".
    comparison : DataFrame or None
        With a baseline, a row for each `measure` of accuracy, and for the metric at each
        `attribute`: the `baseline`, the `model`, and the `change`, `change_low`, `change_high`.
    swaps : DataFrame or None
        With a baseline, a row for each `attribute` and `group`: the rows that `gained` and `lost`
        the favourable outcome, the `mean_change` of the score, and the columns of `comparison` for
        the group's own accuracy.
    movers : DataFrame or None
        With a baseline and `X`, a row for each `feature` and `level` or band of 5 rows or more:
        `n`, the weighted mean score of the `baseline` and the `model`, their `change`, and the rows
        that `gained` and `lost`. The largest moves come first, and levels of few rows last.
    drivers : DataFrame or None
        For each `attribute`, `group` and `feature`: its `contribution`, from `low` to `high`, to
        the gap in mean raw score to the `reference`; and the `baseline`'s, if it can be had.
    periods : DataFrame or None
        With `period`, for each `period` and `attribute`: `n`, and the columns of `budget`.
    alternatives : DataFrame or None
        A row for each candidate of the search, with its `outcome`.
    warnings : list of str
        The fairness warnings that the audit raised.
    settings, versions : dict of str
        The arguments that were used, and the libraries that were installed.

    See Also
    --------
    fairipm.metrics.group_report : The table by group, without the page.

    Examples
    --------
    >>> hired, sex = [1] * 40 + [0] * 60 + [1] * 20 + [0] * 80, ["m"] * 100 + ["f"] * 100
    >>> report = AuditReport.from_predictions(None, hired, sensitive_features=sex, random_state=0)
    >>> report.groups[["group", "selection_rate", "impact_ratio"]].round(2)
      group  selection_rate  impact_ratio
    0     f             0.2           0.5
    1     m             0.4           1.0
    >>> report.save("audit.html")  # doctest: +SKIP
    """

    def __init__(self, found: Findings, drivers: pd.DataFrame | None, **context: Any) -> None:
        """The page is written now, so that the report keeps no row."""
        context = dict.fromkeys(_OF_MODEL) | context
        self.groups = found.groups.drop(columns=[*FOR_PAGES, "is_ratio_reference"])
        self.distances = found.distances.drop(columns=DISTANCES_FOR_PAGES)
        budget = found.summary.dropna(subset="budget").reset_index(drop=True)
        self.budget = budget if len(budget) else None
        self.comparison = found.comparison
        self.swaps = None if found.swaps is None else found.swaps.drop(columns="n_people")
        self.drivers, self.periods, movers = drivers, found.periods, context["movers"]
        self.movers = None if movers is None else movers.drop(columns="is_large")
        self.alternatives = context["search"] and context["search"].alternatives
        self.title, self.warnings = context["title"], context["warnings"]
        self.settings, self.versions = context["settings"], _searches.installed_versions()
        context |= {"found": found, "drivers": drivers, "versions": self.versions}
        self._page = render("page.html", **context)
        self._n_rows = found.evidence.n_rows

    @classmethod
    @takes(*REPORT_KEYWORDS, like=compare)
    def from_predictions(
        cls,
        y_true: ArrayLike | None,
        y_pred: ArrayLike,
        *,
        sensitive_features: Columns,
        metric: MetricLike | None = None,
        max_unfairness: Budget | None = None,
        baseline: ArrayLike | None = None,
        contributions: ArrayLike | None = None,
        period: ArrayLike | None = None,
        title: str = "Fairness audit",
        **params: Any,
    ) -> Self:
        """Audit any model's decisions or scores. `y_true` may be missing for some rows.

        Parameters
        ----------
        metric : str or fairness scorer, default="kolmogorov"
            What the summary measures. A scorer also gives what you leave out of its cut-off,
            criterion and grouping. Left out, it is the largest gap at any cut-off, and a cut-off
            serves only the tables.
        max_unfairness : float or dict, default=None
            The budget to check.
        baseline : array of shape (n_samples,) or (n_samples, n_classes), default=None
            The scores or decisions of the model in use, on the same rows. They may be on another
            scale, but then cannot share a `threshold`.
        contributions : array or data frame of shape (n_samples, n_features), default=None
            Parts that, with a constant, add up to each row's score, its log-odds or its logarithm,
            such as SHAP values.
        period : array of shape (n_samples,), default=None
            Each row's month or other period, as dates, periods or labels.
        title : str, default="Fairness audit"
            The page's heading.

        Returns
        -------
        report : AuditReport
        """
        metadata, resampling, settings = sorted_keywords(sensitive_features, params)
        rule = _stated(metric, max_unfairness, settings)
        _check_question(rule, resampling)
        if rule.control_columns is not None and metadata.control_features is None:
            raise ValueError("The metric reads control_columns. Pass them as control_features.")
        with held_warnings() as messages:
            columns = {"contributions": _drivers.as_frame(contributions), "period": period}
            evidence = Evidence(y_true, metadata, y_pred=y_pred, baseline=baseline, **columns)
            model = Outputs(evidence.columns["y_pred"], None, evidence, rule)
            old = parts = None
            if baseline is not None:
                old = Baseline(model, evidence.columns["baseline"], None, evidence)
            if contributions is not None:
                parts = _drivers.read_contributions(evidence.columns["contributions"], model.scores)
            found = Findings(evidence, model, _budgets(model, False), resampling, old)
        shown = {"title": str(title), "settings": _searches.audit_settings(rule, resampling)}
        drivers = _drivers.driver_table(found, parts, None)
        return cls(found, drivers, warnings=_warned(messages, old), **shown)

    @classmethod
    @takes(*REPORT_KEYWORDS, (Rule, ("response_method",)), like=from_predictions)
    def from_estimator(
        cls,
        estimator: BaseEstimator,
        X: MatrixLike,
        y: ArrayLike | None = None,
        *,
        sensitive_features: Columns | None = None,
        metric: MetricLike | None = None,
        max_unfairness: Budget | None = None,
        baseline: BaseEstimator | None = None,
        contributions: ArrayLike | None = None,
        period: ArrayLike | None = None,
        title: str = "Fairness audit",
        **params: Any,
    ) -> Self:
        """Audit a fitted model, pipeline or search, preferably on rows that it never saw.

        What you leave out, or pass as None, comes from `metric` if that is a scorer, and then from
        the model's own rule. Another metric than the model's does not inherit its budget. If a
        classifier is left with no cut-off, or is wrapped in its own, its `predict` gives the rates.
        If its cut-off is inherited, and its `predict` selects another share than that cut-off does,
        the verdict covers both.

        Parameters
        ----------
        estimator : fitted estimator
            For a `FairSearchCV`, `GridSearchCV` or `RandomizedSearchCV`, the page also lists every
            alternative that was tried.
        X : array, data frame or sparse matrix of shape (n_samples, n_features)
        y : array of shape (n_samples,), default=None
            The true outcomes. Every criterion but statistical parity needs them. Some may be
            missing.
        sensitive_features : array or data frame, default=None
            Each row's group. Required, unless the search's scorer has `sensitive_columns`.
        control_features : array or data frame, default=None
            Groups are compared within each level. A model that was fitted with controls needs them
            again, unless you ask for the overall gap with `grouping=Grouping()`.
        groups : array of shape (n_samples,), default=None
            Whose row it is, such as a patient's ID. Every interval and verdict then counts people.
            A model that was fitted with `groups` needs them again.
        baseline : fitted estimator, default=None
            The model in use. It gets those columns of `X` that it was fitted on, and keeps its own
            cut-off if it has one and you name none.
        contributions : array or data frame of shape (n_samples, n_features), default=None
            By default they come from our trees, or from a linear model of ours or scikit-learn's.

        Returns
        -------
        report : AuditReport

        Examples
        --------
        >>> from sklearn.linear_model import LinearRegression
        >>> from fairipm.datasets import make_hiring
        >>> X, y, group = make_hiring(1000, random_state=0)
        >>> model = LinearRegression().fit(X[:500], y[:500])
        >>> report = AuditReport.from_estimator(
        ...     model, X[500:], y[500:], sensitive_features=group[500:], max_unfairness=0.05
        ... )
        >>> report.budget["value"].round(2).tolist()
        [0.11]
        """
        given, resampling, settings = sorted_keywords(sensitive_features, params)
        stated = _stated(metric, max_unfairness, settings)
        rule, fitted_for = (
            models.complete_rule(estimator, stated),
            models.fitted_coverage(estimator) or {},
        )
        _check_question(rule, resampling)
        if given.sensitive_features is not None:  # which then stand in for a scorer's columns
            rule = rule.but(sensitive_columns=None)
        if given.control_features is not None:
            rule = rule.but(control_columns=None)
        if given.groups is None and models.was_fitted_on_people(estimator):
            raise ValueError(
                "The model was fitted with groups, because people have several rows. Without them "
                "the audit would count each row as a person, and its intervals would be too "
                "narrow. Pass groups here too, even if each of these rows is a different person."
            )
        with held_warnings() as messages:
            metadata = models.metadata_for(estimator, X, given, rule, stated)
            if metadata.control_features is None and fitted_for.get("control_levels") is not None:
                rule = rule.but(max_unfairness=max_unfairness)  # its own is within the controls
            columns = {"contributions": _drivers.as_frame(contributions), "period": period}
            evidence = Evidence(y, metadata, X=X, **columns)
            X, metadata, seed = evidence.columns["X"], evidence.metadata, resampling.seed
            outputs = _predictions(estimator, X, metadata, rule)
            model = Outputs(*outputs, evidence, rule, models.served_threshold(estimator, rule))
            if _decides_by_itself(estimator, model, stated):
                by_labels = rule.but(threshold=None, response_method="predict")
                decisions = models.respond(estimator, X, by_labels, metadata)
                model.add_served(decisions, is_rule_inherited=not stated.has_cut_off)
            if (parts := evidence.columns["contributions"]) is None:
                parts = _drivers.contributions_of(estimator, X, metadata, model.scores, seed)
            else:
                margins = getattr(estimator, "decision_function", lambda X: None)(X)
                parts = _drivers.read_contributions(parts, model.scores, margins, X)
            old, old_parts, shown = None, None, dict[str, Any]()
            if baseline is not None:
                old = _predict_baseline(baseline, estimator, model, evidence, stated)
                if (table := as_columns(X)) is not None:
                    shown["movers"] = mover_table(table, model, old)
                if table is not None and len(model.scores.column_names) == 1:
                    scorers = (partial(_scores, k, model, metadata) for k in (estimator, baseline))
                    shown["reversals"] = reversed_features(X, table, *scorers, seed=seed)
                has_same_link = _drivers.link_of(estimator) == _drivers.link_of(baseline)
                if old.is_same_scale and has_same_link and _drivers.are_of_columns(parts, X):
                    rows = _columns_for(baseline, X), metadata, model.scores
                    old_parts = _drivers.contributions_of(baseline, *rows, seed)
                    old_parts = old_parts if _drivers.are_of_columns(old_parts, X) else None
            budgets = _budgets(model, is_inherited=max_unfairness is None)
            absent = models.absent_groups(estimator, model.scores)
            found = Findings(evidence, model, budgets, resampling, old, absent)
            shown |= _searches.history(estimator, baseline, model.metric_input, rule, resampling)
        shown |= {"title": str(title), "offset": _drivers.offset_name(estimator)}
        shown["is_reweighted"] = _class_weight(estimator) is not None
        drivers = _drivers.driver_table(found, parts, old_parts)
        return cls(found, drivers, warnings=_warned(messages, old), **shown)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page to this path, as one UTF-8 file."""
        document = render("document.html", title=self.title, page=self._page)
        Path(path).write_bytes(document.encode("utf-8", "backslashreplace"))

    def _repr_html_(self) -> str:
        return self._page

    def __repr__(self) -> str:
        return f"<AuditReport {self.title!r}, of {self._n_rows:,} rows>"


def _stated(metric: MetricLike | None, budget: Budget | None, settings: dict[str, Any]) -> Rule:
    arguments = Rule.of(max_unfairness=budget, **settings)
    return merged(arguments, Rule.of_metric(metric)).at_its_cut_offs()


def _check_question(rule: Rule, resampling: Resampling) -> None:
    rule.kind("An audit's interval")
    # With fewer, no p-value is small enough, and the page would put any gap down to chance.
    fewest = math.ceil(1 / (1 - resampling.confidence_level) - 1e-6)
    if resampling.n_resamples < fewest:
        raise ValueError(
            f"confidence_level={resampling.confidence_level} needs n_resamples of at least "
            f"{fewest}; got {resampling.n_resamples}."
        )


def _budgets(model: Outputs, is_inherited: bool) -> dict[Hashable, float]:
    """A model's own budgets apply to the attributes that it knows, and the caller's to all."""
    rule, names = model.rule, model.scores.encoded.names
    if (given := as_mapping(rule.max_unfairness)) is None:
        return {}
    if is_inherited and isinstance(given, Mapping):
        given = {name: given.get(name, np.inf) for name in names}
    scale = "classification" if model.metric_input.predictions.are_shares else "regression"
    budgets = rule.but(max_unfairness=given, target_type=scale).budgets(names).tolist()
    return {name: each for name, each in zip(names, budgets, strict=True) if each != np.inf}


def _warned(messages: list[str], baseline: Baseline | None) -> list[str]:
    """Issue the audit's warnings, and those of the baseline that the model has not drawn too."""
    own = [text for text in baseline.warnings if text not in messages] if baseline else []
    messages = [*messages, *(f"Of the baseline: {text}" for text in own)]
    warn(*messages)
    return messages


def _decides_by_itself(estimator: BaseEstimator, model: Outputs, stated: Rule) -> bool:
    """Tell whether the rule is at a classifier's own cut-offs, which its `predict` may not keep."""
    rule = model.rule
    is_own = not stated.has_cut_off or model.threshold is not None
    selects_people = rule.needs.direction and rule.criterion != "risk_parity"
    return is_classifier(estimator) and rule.has_cut_off and is_own and selects_people


def _predictions(model: BaseEstimator, X: Any, metadata: Metadata, rule: Rule) -> tuple[Any, Any]:
    """Return a model's scores and, if no cut-off turns those into decisions, a classifier's own."""
    scores = models.respond(model, X, rule.of_whole_distributions(), metadata)
    if rule.has_cut_off or not is_classifier(model) or np.ndim(scores) == 1:
        return scores, None
    return scores, models.respond(model, X, rule.but(response_method="predict"), metadata)


def _predict_baseline(
    baseline: Any, estimator: BaseEstimator, model: Outputs, evidence: Evidence, stated: Rule
) -> Baseline:
    if not hasattr(baseline, "predict"):
        raise ValueError(
            "In from_estimator, baseline must be a fitted model. If you have only its scores, pass "
            "both models' scores to from_predictions."
        )
    rule, scores = model.rule, model.scores.predictions
    if (
        scores.classes and len(scores.classes) == 2
    ):  # a cut-off of its own may be on the other class's score
        stated = stated.but(pos_label=scores.classes[scores.positive])
    own = models.complete_rule(baseline, stated)
    if None not in (own.classes, rule.classes) and own.classes != rule.classes:
        raise ValueError(
            f"The baseline's classes are {own.classes}, but the model's are {rule.classes}. Pass "
            "both models' scores for the same class to from_predictions."
        )
    cut_off = {name: getattr(own, name) for name in (*CUT_OFF, "response_method")}
    threshold = models.served_threshold(baseline, own)
    if own.selection_rate is not None and own.favorable != rule.favorable:
        # The same cut-offs, counted from the other end.
        cut_off["selection_rate"] = tuple(round(1 - rate, 12) for rate in own.rate_range[::-1])
    has_own = own.given.intersection(CUT_OFF) and rule.but(**cut_off) != rule
    rule = rule.but(**cut_off) if has_own else rule
    X = _columns_for(baseline, evidence.columns["X"])
    outputs = _predictions(baseline, X, evidence.metadata, _as_offered(baseline, rule))
    return Baseline(model, *outputs, evidence, rule if has_own else None, threshold)


def _class_weight(model: BaseEstimator) -> Any:
    """Return what moves a model's probabilities, unless a calibrator moves them back."""
    weights = as_mapping(getattr(innermost(model), "class_weight", None))
    return None if is_calibrated(model) else weights


def _as_offered(model: BaseEstimator, rule: Rule) -> Rule:
    """A baseline may give other kinds of score than its challenger."""
    methods = [rule.response_method, "predict_proba", "decision_function", "predict"]
    return rule.but(response_method=next(name for name in methods if hasattr(model, name)))


def _scores(
    model: BaseEstimator, like: Outputs, metadata: Metadata, X: Any, rows: np.ndarray
) -> np.ndarray:
    """Return one number a row, which rises with the audited score."""
    rule, own = _as_offered(model, like.rule).but(threshold=None), like.scores.predictions
    with held_warnings():
        metadata = metadata.as_tables(len(own.scores)).take(rows)
        scores = np.asarray(models.respond(model, _columns_for(model, X), rule, metadata))
    if scores.shape[1:] not in ((), (1,)):
        return scores[:, own.positive]
    if is_classifier(model) and own.classes:
        return 1.0 * (scores == own.classes[own.positive])
    return scores.ravel()


def _columns_for(baseline: BaseEstimator, X: Any) -> Any:
    """Return the columns that the model in use was fitted on, since a challenger may have more."""
    names, table = getattr(baseline, "feature_names_in_", None), to_pandas(X)
    if names is None or not isinstance(table, pd.DataFrame) or list(names) == list(table.columns):
        return X
    return table[list(names)] if set(names) <= set(table.columns) else X
