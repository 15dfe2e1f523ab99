"""The public class: it gathers the numbers, and hands them to the page."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Self

import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from fairipm._data.metadata import Metadata
from fairipm._grouping import Grouping
from fairipm._types import (
    Budget,
    Columns,
    Criterion,
    Favorable,
    Label,
    MatrixLike,
    ResponseMethod,
    Seed,
    SelectionRate,
    TargetType,
)
from fairipm._warnings import held_warnings, warn
from fairipm.audit import _models
from fairipm.audit._changes import Changes
from fairipm.audit._contributions import (
    are_of_columns,
    as_frame,
    contributions_of,
    read_contributions,
)
from fairipm.audit._evidence import Compared, Rows
from fairipm.audit._findings import find
from fairipm.audit._page import Contents, render
from fairipm.audit._searches import read_search
from fairipm.audit._settings import audit_settings, installed_versions
from fairipm.metrics._group_report import FOR_PAGES
from fairipm.metrics._registry import metric_of
from fairipm.metrics._resampling import Resampling
from fairipm.metrics._responses import absent_groups
from fairipm.metrics._scorers import MetricLike, metric_settings
from fairipm.metrics._specification import Specification, resolve


class AuditReport:
    """How a model treats each group, as one HTML page for a reader who is not a statistician.

    Build one with `from_predictions` or `from_estimator`. Then `save` it, or leave it as the last
    line of a notebook's cell. The page needs no network or script, and gives no legal verdict.

    The page holds no row of data. Its curves are drawn on a coarse grid, and only for groups of 10
    rows or more. Of a group of under 5 rows it gives the name and size, and withholds the figures,
    although the overall gap and the budget still count it. `groups` and `distances` have them all.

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

    def __init__(self, contents: Contents) -> None:
        findings, self._contents, self.title = contents.findings, contents, contents.title
        self.groups = findings.groups.drop(columns=[*FOR_PAGES, "is_ratio_reference"])
        self.distances = findings.distances.drop(columns="place")
        budget = findings.summary.dropna(subset="budget").reset_index(drop=True)
        self.budget = budget if len(budget) else None
        replacement = findings.replacement
        self.comparison = None if replacement is None else replacement.comparison
        self.swaps = None if replacement is None else replacement.swaps
        self.drivers, self.periods = findings.drivers, findings.periods
        self.alternatives = None if contents.search is None else contents.search.alternatives
        self.warnings, self.settings = contents.warnings, contents.settings
        self.versions = contents.versions

    @classmethod
    def from_predictions(
        cls,
        y_true: ArrayLike | None,
        y_pred: ArrayLike,
        *,
        sensitive_features: Columns,
        control_features: Columns | None = None,
        grouping: Grouping | None = None,
        criterion: Criterion = "statistical_parity",
        sample_weight: ArrayLike | None = None,
        pos_label: Label = None,
        labels: ArrayLike | None = None,
        target_type: TargetType = "auto",
        n_strata: int = 4,
        loss: str = "auto",
        power: float = 1.5,
        threshold: float | None = None,
        selection_rate: SelectionRate = None,
        favorable: Favorable = "high",
        metric: MetricLike | None = None,
        max_unfairness: Budget | None = None,
        baseline: ArrayLike | None = None,
        contributions: ArrayLike | None = None,
        period: ArrayLike | None = None,
        n_resamples: int = 200,
        confidence_level: float = 0.95,
        random_state: Seed = None,
        title: str = "Fairness audit",
    ) -> Self:
        """Audit any model's decisions or scores.

        The other arguments are those of `group_report`. `y_true` may be missing for some rows.

        Parameters
        ----------
        metric : str or fairness scorer, default="kolmogorov"
            What the summary measures. A scorer also gives its cut-off, criterion and grouping.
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
        random_state : int, RandomState or None, default=None
            Seeds the resampling. The same int gives the same page, byte for byte.
        title : str, default="Fairness audit"
            The page's heading.

        Returns
        -------
        report : AuditReport
        """
        resampling = _resampling(n_resamples, confidence_level, random_state)
        given = Specification(
            criterion=criterion,
            grouping=grouping,
            pos_label=pos_label,
            labels=labels,
            target_type=target_type,
            n_strata=n_strata,
            loss=loss,
            power=power,
            threshold=threshold,
            selection_rate=selection_rate,
            favorable=favorable,
            max_unfairness=max_unfairness,
        )
        specification = resolve(metric_settings(metric), given.changed())
        metric_of(specification, "An audit's interval")
        if specification.control_columns is not None and control_features is None:
            raise ValueError(
                "The metric reads control_columns of X. Pass them as control_features."
            )
        metadata = Metadata(
            sensitive_features=sensitive_features,
            control_features=control_features,
            sample_weight=sample_weight,
        )
        with held_warnings() as messages:
            contributions = as_frame(contributions)
            others = {"baseline": baseline, "contributions": contributions, "period": period}
            rows = Rows.checked(y_true, metadata, y_pred=y_pred, **others)
            model = Compared.of(rows.others["y_pred"], None, rows, specification)
            changes = parts = None
            if baseline is not None:
                changes = Changes(model, rows.others["baseline"], None, rows)
            if contributions is not None:
                parts = read_contributions(rows.others["contributions"], model.table)
            findings = find(
                model,
                rows,
                resampling,
                is_budget_inherited=False,
                changes=changes,
                contributions=parts,
            )
            if changes is not None:
                changes.warn_beyond(messages)
        warn(*messages)
        settings = audit_settings(
            specification,
            n_resamples=n_resamples,
            confidence_level=confidence_level,
            random_state=random_state,
        )
        return cls(
            Contents(
                title=str(title),
                findings=findings,
                search=None,
                offset=None,
                warnings=messages,
                settings=settings,
                versions=installed_versions(),
            )
        )

    @classmethod
    def from_estimator(
        cls,
        estimator: BaseEstimator,
        X: MatrixLike,
        y: ArrayLike | None = None,
        *,
        sensitive_features: Columns | None = None,
        control_features: Columns | None = None,
        sample_weight: ArrayLike | None = None,
        response_method: ResponseMethod | None = None,
        metric: MetricLike | None = None,
        max_unfairness: Budget | None = None,
        baseline: BaseEstimator | None = None,
        contributions: ArrayLike | None = None,
        period: ArrayLike | None = None,
        n_resamples: int = 200,
        confidence_level: float = 0.95,
        random_state: Seed = None,
        title: str = "Fairness audit",
        **params: object,
    ) -> Self:
        """Audit a fitted model, pipeline or search, preferably on rows that it never saw.

        What you leave out comes from the model. A fair estimator gives its `criterion`, `grouping`
        and `n_strata`. An estimator or search with a budget gives that, and its metric's arguments
        and columns. If a classifier is left with no cut-off, its `predict` gives the rates.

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
            Groups are compared within each level. A model does not remember those that it was
            trained with, so pass them again to ask the same question.
        sample_weight : array of shape (n_samples,), default=None
        response_method : {"auto", "predict_proba", "decision_function", "predict"}, default=None
            By default the search's, or else "auto": probabilities, if the model has them.
        metric, max_unfairness, period
            As in `from_predictions`. Another metric than the model's does not inherit its budget.
        baseline : fitted estimator, default=None
            The model in use. It gets those columns of `X` that it was fitted on.
        contributions : array or data frame of shape (n_samples, n_features), default=None
            By default they come from our trees, or from a linear model of ours or scikit-learn's.
        n_resamples : int, default=200
        confidence_level : float, default=0.95
        random_state : int, RandomState or None, default=None
        title : str, default="Fairness audit"
        **params
            Any other argument of `group_report`, such as `criterion`, `grouping` or `threshold`.
            None counts as left out, so pass `Grouping()` to undo the model's grouping.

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
        resampling = _resampling(n_resamples, confidence_level, random_state)
        given = Metadata(
            sensitive_features=sensitive_features,
            control_features=control_features,
            sample_weight=sample_weight,
        )
        arguments = metric_settings(metric) | {"max_unfairness": max_unfairness}
        if response_method is not None:
            arguments["response_method"] = response_method
        specification = _models.specify(estimator, given, arguments, params)
        metric_of(specification, "An audit's interval")
        with held_warnings() as messages:
            metadata = _models.with_searched_columns(estimator, X, given, specification)
            others = {"contributions": as_frame(contributions), "period": period}
            rows = Rows.checked(y, metadata, X=X, **others)
            X, metadata = rows.others["X"], rows.metadata
            with _models.predicting_once(estimator):
                outputs = _models.outputs(estimator, X, metadata, specification)
                model = Compared.of(*outputs, rows, specification)
                if contributions is None:
                    parts = contributions_of(estimator, X, metadata, model.table, resampling.seed)
                else:
                    margins = getattr(estimator, "decision_function", lambda X: None)(X)
                    parts = read_contributions(rows.others["contributions"], model.table, margins)
            changes = old_parts = None
            if baseline is not None:
                changes, old_parts = _against(
                    baseline, estimator, specification, model, parts, rows, resampling.seed
                )
            findings = find(
                model,
                rows,
                resampling,
                is_budget_inherited=max_unfairness is None,
                incomplete=absent_groups(estimator, model.table),
                changes=changes,
                contributions=parts,
                baseline_contributions=old_parts,
            )
            if changes is not None:
                changes.warn_beyond(messages)
            search = read_search(estimator, model, metadata)
        warn(*messages)
        settings = _models.model_settings_text(estimator, baseline)
        settings["response_method"] = repr(specification.response_method)
        settings |= audit_settings(
            specification,
            n_resamples=n_resamples,
            confidence_level=confidence_level,
            random_state=random_state,
        )
        return cls(
            Contents(
                title=str(title),
                findings=findings,
                search=search,
                offset=_models.offset_name(estimator),
                warnings=messages,
                settings=settings,
                versions=installed_versions(),
            )
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page as one UTF-8 file.

        Parameters
        ----------
        path : str or Path
        """
        page = render(self._contents, "document.html")
        Path(path).write_bytes(page.encode("utf-8", "backslashreplace"))

    def _repr_html_(self) -> str:
        return render(self._contents, "page.html")

    def __repr__(self) -> str:
        return f"<AuditReport {self.title!r}, of {self._contents.findings.scope.n_rows:,} rows>"


def _against(
    baseline: BaseEstimator,
    estimator: BaseEstimator,
    specification: Specification,
    model: Compared,
    parts: pd.DataFrame | None,
    rows: Rows,
    seed: int,
) -> tuple[Changes, pd.DataFrame | None]:
    """Return what changes from the model in use, and its contributions if they are comparable."""
    whole, metadata, old_parts = rows.others["X"], rows.metadata, None
    X = _models.columns_for(baseline, whole)
    with _models.predicting_once(baseline):
        outputs = _models.baseline_outputs(baseline, X, metadata, specification)
        changes = Changes(model, *outputs, rows)
        is_alike = changes.baseline.is_same_scale and _models.has_same_link(estimator, baseline)
        if is_alike and are_of_columns(parts, whole):
            old_parts = contributions_of(baseline, X, metadata, model.table, seed)
    return changes, old_parts if are_of_columns(old_parts, whole) else None


def _resampling(n_resamples: int, confidence_level: float, random_state: Seed) -> Resampling:
    resampling = Resampling.of(n_resamples, confidence_level, random_state)
    # With fewer, no p-value is small enough, and the page would put any gap down to chance.
    fewest = math.ceil(1 / (1 - confidence_level) - 1e-6)
    if n_resamples < fewest:
        raise ValueError(
            f"confidence_level={confidence_level} needs n_resamples of at least {fewest}; "
            f"got {n_resamples}."
        )
    return resampling
