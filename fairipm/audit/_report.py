"""The public class: it gathers the numbers, and hands them to the page."""

import os
from collections.abc import Hashable, Mapping
from numbers import Integral
from pathlib import Path
from typing import Self

import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from fairipm._data.problem import Metadata
from fairipm._grouping import Grouping
from fairipm._types import (
    Columns,
    Criterion,
    Favorable,
    Label,
    MatrixLike,
    ResponseMethod,
    RowLoss,
    Seed,
    SelectionRate,
    TargetType,
)
from fairipm._warnings import held_warnings, warn
from fairipm.audit._budget import budget_table
from fairipm.audit._numbers import Resampling, measure
from fairipm.audit._page import Contents, document, fragment
from fairipm.audit._questions import Question
from fairipm.audit._searches import read_search
from fairipm.audit._settings import installed_versions, keywords_text, setting_text
from fairipm.metrics._comparison import Options
from fairipm.metrics._group_report import compare_for_table
from fairipm.metrics._ratios import Decision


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
        For each `attribute` with a `budget`: the `metric`, its `value` on the audited rows, and its
        interval `ci_low`, `ci_high`.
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
        self._contents, self.title = contents, contents.title
        self.groups, self.distances = contents.findings.groups, contents.findings.distances
        self.budget, self.warnings = contents.budget, contents.warnings
        self.alternatives = None if contents.search is None else contents.search.alternatives
        self.settings, self.versions = contents.settings, contents.versions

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
        loss: RowLoss = "auto",
        power: float = 1.5,
        threshold: float | None = None,
        selection_rate: SelectionRate = None,
        favorable: Favorable = "high",
        n_resamples: int = 200,
        confidence_level: float = 0.95,
        random_state: Seed = None,
        title: str = "Fairness audit",
    ) -> Self:
        """Audit any model's decisions or scores.

        The other arguments are those of `group_report`.

        Parameters
        ----------
        random_state : int, RandomState or None, default=None
            Seeds the resampling. The same int gives the same page, byte for byte.
        title : str, default="Fairness audit"
            The page's heading.

        Returns
        -------
        report : AuditReport
        """
        metadata = Metadata(sensitive_features, control_features, sample_weight)
        options = Options(
            criterion, grouping, pos_label, labels, target_type, n_strata, loss, power
        )
        resampling = Resampling(n_resamples, confidence_level, random_state)
        resampling.check()
        decision = Decision(threshold, selection_rate, favorable)
        with held_warnings() as messages:
            comparison = compare_for_table(y_true, y_pred, metadata, options, decision)
            findings = measure(comparison, None, metadata, options, decision, resampling)
        warn(*messages)
        settings = _settings(options, decision, resampling)
        return cls(Contents(str(title), findings, messages, settings, installed_versions()))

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
        max_unfairness: float | Mapping[Hashable, float] | None = None,
        n_resamples: int = 200,
        confidence_level: float = 0.95,
        random_state: Seed = None,
        title: str = "Fairness audit",
        **params: object,
    ) -> Self:
        """Audit a fitted model, pipeline or search, preferably on rows that it never saw.

        What you leave out comes from the model. A fair estimator gives its `criterion`, `grouping`
        and `n_strata`. A search with a budget gives that, and its fairness scorer's arguments and
        columns. If a classifier is left with no cut-off, its `predict` gives the selection rates.

        Parameters
        ----------
        estimator : fitted estimator
            For a `FairSearchCV`, `GridSearchCV` or `RandomizedSearchCV`, the page also lists every
            alternative that was tried.
        X : array, data frame or sparse matrix of shape (n_samples, n_features)
        y : array of shape (n_samples,), default=None
            The true outcomes. Every criterion but statistical parity needs them.
        sensitive_features : array or data frame, default=None
            Each row's group. Required, unless the search's scorer has `sensitive_columns`.
        control_features : array or data frame, default=None
            Groups are compared within each level. A model does not remember those that it was
            trained with, so pass them again to ask the same question.
        sample_weight : array of shape (n_samples,), default=None
        response_method : {"auto", "predict_proba", "decision_function", "predict"}, default=None
            By default the search's, or else "auto": probabilities, if the model has them.
        max_unfairness : float or dict, default=None
            The budget to check, by default the search's. Without a search it is a Kolmogorov gap.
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
        resampling = Resampling(n_resamples, confidence_level, random_state)
        resampling.check()
        given, budget = Metadata(sensitive_features, control_features, sample_weight), None
        with held_warnings() as messages:
            question = Question(estimator, X, y, given, response_method, params)
            scorer, search, decision = question.scorer, question.search, question.decision
            scores, options = question.scores()
            budgets = question.budgets(max_unfairness, scores.people.names)
            decided = question.decisions(scores)
            findings = measure(scores, decided, question.metadata, options, decision, resampling)
            if budgets:
                budget = budget_table(question.for_budget(), scorer, budgets, resampling)
        warn(*messages)
        settings = {"model": setting_text(estimator)}
        if search is not None:
            settings["chosen"] = keywords_text(search.best_params_)
        if budgets:
            settings["metric"] = f"{scorer.metric}({keywords_text(scorer.own_params)})"
        settings["response_method"] = repr(scorer.response_method)
        settings |= _settings(options, decision, resampling)
        record = None if search is None else read_search(search, question.changed(scores))
        versions = installed_versions()
        return cls(Contents(str(title), findings, messages, settings, versions, budget, record))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page as one UTF-8 file.

        Parameters
        ----------
        path : str or Path
        """
        Path(path).write_bytes(document(self._contents).encode("utf-8", "backslashreplace"))

    def _repr_html_(self) -> str:
        return fragment(self._contents)

    def __repr__(self) -> str:
        return f"<AuditReport {self.title!r}, of {self._contents.findings.scope.n_rows:,} rows>"


def _settings(options: Options, decision: Decision, resampling: Resampling) -> dict[str, str]:
    settings = options._asdict() | vars(decision) | resampling._asdict()
    if options.labels is not None:
        settings["labels"] = pd.Index(options.labels).tolist()
    shown = {name: setting_text(value) for name, value in settings.items() if value is not None}
    if not isinstance(resampling.random_state, Integral):
        shown["random_state"] = "no fixed seed, so the ranges can differ a little between runs"
    return shown
