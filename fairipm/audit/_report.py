"""The public class: it gathers the evidence, from a log or a model, and keeps the findings."""

from __future__ import annotations

import math
import os
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from fairipm._core import Budget, Columns, MatrixLike
from fairipm._core.docs import takes
from fairipm._core.warnings import held_warnings, warn
from fairipm._data.problem import Metadata, MetadataOfPeople
from fairipm._input.containers import as_mapping
from fairipm._measure import models
from fairipm._measure.comparison import compare
from fairipm._measure.rule import MetricLike, Rule, merged
from fairipm.audit import _fitted
from fairipm.audit._baseline import Baseline
from fairipm.audit._context import Context
from fairipm.audit._contributions import as_frame, offset_name, read_contributions
from fairipm.audit._differences import differences_from_training
from fairipm.audit._drivers import driver_table
from fairipm.audit._evidence import Evidence
from fairipm.audit._findings import Findings
from fairipm.audit._movers import as_columns, mover_table
from fairipm.audit._outputs import Outputs
from fairipm.audit._page import render_document, render_page
from fairipm.audit._searches import SearchRecord, find_search
from fairipm.audit._settings import audit_settings, installed_versions, model_settings
from fairipm.metrics._reports import DISTANCES_FOR_PAGES, FOR_PAGES
from fairipm.metrics._resampling import REPORT_KEYWORDS, Resampling, sorted_keywords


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
        given = Context(**context)
        self.groups = found.groups.drop(columns=[*FOR_PAGES, "is_ratio_reference"])
        self.distances = found.distances.drop(columns=DISTANCES_FOR_PAGES)
        budget = found.verdicts.dropna(subset="budget").reset_index(drop=True)
        self.budget = None if budget.empty else budget
        self.comparison = found.comparison
        self.swaps = None if found.swaps is None else found.swaps.drop(columns="n_people")
        self.drivers = drivers
        self.periods = found.periods
        self.movers = None if given.movers is None else given.movers.drop(columns="is_large")
        self.alternatives = None if given.search is None else given.search.alternatives
        self.title = given.title
        self.warnings = given.warnings
        self.settings = given.settings
        self.versions = installed_versions()
        self._page = render_page(found, drivers, given, self.versions)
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
        rule = _stated_rule(metric, max_unfairness, settings)
        _check_question(rule, resampling)
        if rule.control_columns is not None and metadata.control_features is None:
            raise ValueError("The metric reads control_columns. Pass them as control_features.")
        with held_warnings() as messages:
            evidence = Evidence(
                y_true,
                metadata,
                y_pred=y_pred,
                baseline=baseline,
                contributions=as_frame(contributions),
                period=period,
            )
            model = Outputs(evidence.columns["y_pred"], None, evidence, rule)
            old = None
            if baseline is not None:
                old = Baseline(model, evidence.columns["baseline"], None, evidence)
            parts = None
            if contributions is not None:
                parts = read_contributions(evidence.columns["contributions"], model.scores)
            budgets = _budgets(model, is_inherited=False)
            found = Findings(evidence, model, budgets, resampling, old)
        drivers = driver_table(found, parts, None)
        messages = _with_warnings_of_baseline(messages, old)
        warn(*messages)
        return cls(
            found,
            drivers,
            title=str(title),
            warnings=messages,
            settings=audit_settings(rule, resampling),
        )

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
        stated = _stated_rule(metric, max_unfairness, settings)
        rule = models.complete_rule(estimator, stated)
        coverage = models.fitted_coverage(estimator) or {}
        _check_question(rule, resampling)
        _check_people(estimator, given)
        rule = _without_replaced_columns(rule, given)
        with held_warnings() as messages:
            metadata = models.metadata_for(estimator, X, given, rule, stated)
            if metadata.control_features is None and coverage.get("control_levels") is not None:
                # The model's own budget holds within the controls, so it is not inherited.
                rule = rule.but(max_unfairness=max_unfairness)
            evidence = Evidence(
                y, metadata, X=X, contributions=as_frame(contributions), period=period
            )
            seed = resampling.seed
            model = _fitted.predict_model(estimator, evidence, rule, stated)
            parts = _fitted.model_contributions(estimator, model, evidence, seed)

            old = None
            old_parts = None
            movers = None
            reversals = []
            if baseline is not None:
                old = _fitted.predict_baseline(baseline, model, evidence, stated)
                table = as_columns(evidence.columns["X"])
                if table is not None:
                    movers = mover_table(table, model, old)
                    reversals = _fitted.reversals(estimator, baseline, model, evidence, table, seed)
                if old.is_same_scale:
                    old_parts = _fitted.baseline_contributions(
                        estimator, baseline, model, evidence, parts, seed
                    )

            budgets = _budgets(model, is_inherited=max_unfairness is None)
            incomplete = models.absent_groups(estimator, model.scores)
            found = Findings(evidence, model, budgets, resampling, old, incomplete)

            search = find_search(estimator)
            of_models = model_settings(estimator, search, baseline, rule)
            search_record = None if search is None else SearchRecord(search)
            differences = differences_from_training(estimator, search, model.metric_input)
        drivers = driver_table(found, parts, old_parts)
        messages = _with_warnings_of_baseline(messages, old)
        warn(*messages)
        return cls(
            found,
            drivers,
            title=str(title),
            warnings=messages,
            settings=of_models | audit_settings(rule, resampling),
            search=search_record,
            differences=differences,
            offset=offset_name(estimator),
            movers=movers,
            reversals=reversals,
            is_reweighted=_fitted.is_reweighted(estimator),
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page to this path, as one UTF-8 file."""
        document = render_document(self.title, self._page)
        Path(path).write_bytes(document.encode("utf-8", "backslashreplace"))

    def _repr_html_(self) -> str:
        return self._page

    def __repr__(self) -> str:
        return f"<AuditReport {self.title!r}, of {self._n_rows:,} rows>"


def _stated_rule(
    metric: MetricLike | None, budget: Budget | None, settings: dict[str, Any]
) -> Rule:
    """Return what the caller said of the rule, in the arguments or through a scorer."""
    arguments = Rule.of(max_unfairness=budget, **settings)
    return merged(arguments, Rule.of_metric(metric)).at_its_cut_offs()


def _without_replaced_columns(rule: Rule, given: Metadata) -> Rule:
    """Drop those of a scorer's columns of `X` for which the caller passed the values."""
    if given.sensitive_features is not None:
        rule = rule.but(sensitive_columns=None)
    if given.control_features is not None:
        rule = rule.but(control_columns=None)
    return rule


def _check_question(rule: Rule, resampling: Resampling) -> None:
    """Refuse a metric that has no interval, and too few resamples to show any gap."""
    rule.kind("An audit's interval")
    # With fewer, no p-value is small enough, and the page would put any gap down to chance. The
    # small term keeps a rounding error from asking for one more.
    fewest = math.ceil(1 / (1 - resampling.confidence_level) - 1e-6)
    if resampling.n_resamples < fewest:
        raise ValueError(
            f"confidence_level={resampling.confidence_level} needs n_resamples of at least "
            f"{fewest}; got {resampling.n_resamples}."
        )


def _check_people(estimator: BaseEstimator, given: MetadataOfPeople) -> None:
    if given.groups is None and models.was_fitted_on_people(estimator):
        raise ValueError(
            "The model was fitted with groups, because people have several rows. Without them "
            "the audit would count each row as a person, and its intervals would be too "
            "narrow. Pass groups here too, even if each of these rows is a different person."
        )


def _budgets(model: Outputs, is_inherited: bool) -> dict[Hashable, float]:
    """Return the budget of each attribute that has one.

    A model's own budgets apply to the attributes that it knows, and the caller's to all.
    """
    given = as_mapping(model.rule.max_unfairness)
    if given is None:
        return {}
    names = model.scores.encoded.names
    if is_inherited and isinstance(given, Mapping):
        given = {name: given.get(name, np.inf) for name in names}
    target_type = "classification" if model.metric_input.predictions.are_shares else "regression"
    rule = model.rule.but(max_unfairness=given, target_type=target_type)
    budgets = rule.budgets(names).tolist()
    return {name: budget for name, budget in zip(names, budgets, strict=True) if budget != np.inf}


def _with_warnings_of_baseline(messages: list[str], baseline: Baseline | None) -> list[str]:
    """Return the audit's warnings, and those of the baseline that the model has not drawn too."""
    if baseline is None:
        return messages
    own = [f"Of the baseline: {text}" for text in baseline.warnings if text not in messages]
    return messages + own
