"""What an audit is given, checked and in one form, whether it came from a model or from a log."""

import calendar
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fairipm._core.warnings import held_warnings
from fairipm._data.balance import Unbalanced
from fairipm._data.groups import as_table
from fairipm._data.problem import Metadata, drop_weightless
from fairipm._input.checks import as_array, check_length, count_rows, quoted, reject_rows
from fairipm._input.labels import label_text, read_labels
from fairipm._measure.cdfs import Cuts, NobodySelected
from fairipm._measure.comparison import Comparison, compare
from fairipm._measure.models import with_all_classes
from fairipm._measure.rule import Needs, Rule
from fairipm._measure.statistics import unfairness
from fairipm.metrics._reports import compare_for_table

_MOST_PERIODS = 400
_FEWEST_ROWS = 10  # in a period, on average
_YEAR_FIRST_AND_LAST = r"(19|20)\d{2,}", r"\d+(19|20)\d\d"
_NAMED_MONTHS = *enumerate(calendar.month_name), *enumerate(calendar.month_abbr)
_MONTHS = {name.lower(): number for number, name in _NAMED_MONTHS if number}


class Evidence:
    """The audited rows. `columns` holds the further arguments that have a value for each."""

    def __init__(self, y_true: ArrayLike | None, metadata: Metadata, **columns: Any) -> None:
        """The first of `columns` is never None."""
        n_given = count_rows(next(iter(columns.values())))
        self.metadata, (*values, y_true) = drop_weightless(metadata, **columns, y_true=y_true)
        self.columns, self.n_rows = dict(zip(columns, values, strict=True)), count_rows(values[0])
        for name, each in (self.columns | {"y_true": y_true}).items():
            if each is not None:
                check_length(name, count_rows(each), self.n_rows)
        known = np.ones(self.n_rows, dtype=bool)
        if y_true is not None:
            known = ~pd.isna(as_array(y_true)).reshape(self.n_rows, -1).any(axis=1)
        self.with_outcome = known
        self.n_weightless, self.n_unknown = n_given - self.n_rows, int((~known).sum())
        self.y_true = y_true if known.any() else None
        # The same flags, unless they are all alike. The other rows get a stand-in.
        self.known = known if known.any() and not known.all() else None
        if self.known is not None:
            stand_ins = np.where(known, np.arange(self.n_rows), known.argmax())
            self.y_true = as_array(as_array(y_true)[stand_ins])


class Outputs:
    """One model's outputs, as the comparisons that the page makes of them."""

    def __init__(
        self, scores: Any, decisions: Any, evidence: Evidence, rule: Rule, threshold: Any = None
    ) -> None:
        """A classifier gives `decisions` if the rule has no cut-off, or a rate's `threshold`."""
        self.threshold = threshold
        # The share that is selected, if it must match another model's and is not the rule's own.
        self.share: float | None = None
        self.served: Comparison | None = None
        # The same, if the rule is the model's own and these decisions lie outside its cut-offs.
        self.decisions_outside: Comparison | None = None
        self._evidence = evidence
        y_true, metadata, known = evidence.y_true, evidence.metadata, evidence.known
        scores, self.rule = with_all_classes(y_true, scores, rule)
        if len(rule.classes or []) == 2 < len(self.rule.classes or []):
            raise ValueError(
                f"The outcomes are {quoted(self.rule.classes or [])}, but the model's classes are "
                f"{quoted(rule.classes or [])}. Make an outcome that is not known NaN."
            )
        rule, needs = self.rule, self.rule.needs
        self.scores = compare_for_table(y_true, scores, metadata, rule, known)  # of any named class
        self.decisions, self.all_class_scores = None, self.scores
        if decisions is not None and self.scores.quantity == "Score":
            self.decisions = compare_for_table(y_true, decisions, metadata, rule, known)
        has_many_classes = len(self.scores.predictions.classes or []) > 2
        if has_many_classes and rule.pos_label is not None:
            self.all_class_scores = compare(y_true, scores, metadata, rule, Needs(True), known)
        self.metric_input = self.all_class_scores
        if rule.metric == "mean" and self.scores.encoded.is_adjusted:
            self.metric_input = compare(y_true, scores, metadata, rule, known=known)
        if needs.labels or (needs.direction and has_many_classes):
            read = decisions if needs.labels and decisions is not None else scores
            self.metric_input = compare(y_true, read, metadata, rule, known=known)

    def selected(self) -> np.ndarray | None:
        """Flag the rows that get the favourable outcome; of a range of rates, at its middle."""
        if (outside := self.decisions_outside) is not None:
            return outside.cuts().selects(outside.values[:, 0])
        comparison, rule = self.decisions or self.scores, self.rule
        selects_people = comparison.quantity != "Loss" and len(comparison.column_names) == 1
        if not (comparison.has_decision and selects_people):
            return None
        if self.threshold is not None:
            rule = rule.but(selection_rate=None, threshold=self.threshold)
        elif rule.selection_rate is not None:
            rule = rule.but(selection_rate=self.share or sum(rule.rate_range) / 2)
        return replace(comparison, rule=rule).cuts().selects(comparison.values[:, 0])

    def add_served(self, decisions: Any, is_rule_inherited: bool) -> None:
        """Take a classifier's own decisions, which need not be those of the rule's cut-off."""
        evidence, rule = self._evidence, self.rule.but(threshold=None, selection_rate=None)
        with held_warnings():  # which the scores have given
            self.served = compare(
                evidence.y_true, decisions, evidence.metadata, rule, known=evidence.known
            )
        if is_rule_inherited and (served := self.as_served()) and served.is_outside_rule:
            self.decisions_outside = self.served

    def as_served(self) -> "Served | None":
        if self.served is None:
            return None
        share, value = _share_selected(self.served, self.served.cuts()), np.nan
        with held_warnings():
            with suppress(NobodySelected, Unbalanced):
                value = unfairness(self.served).max()
            cuts = self.metric_input.cuts()
        ends = [_share_selected(self.metric_input, cuts.only(cut)) for cut in (cuts.low, cuts.high)]
        # A cut-off for a share of the population selects a little more or less of a sample.
        noise = 0.0
        if self.rule.selection_rate is not None:
            noise = 2 * np.sqrt(share * (1 - share) / len(self.served.values))
        return Served(share, value, not min(ends) - noise <= share <= max(ends) + noise)


class Served(NamedTuple):
    """What a classifier's `predict` does."""

    share: float  # of the rows that it selects
    unfairness: float
    is_outside_rule: bool  # it selects another share than the rule speaks of


def _share_selected(comparison: Comparison, cut: Cuts) -> float:
    return float(np.average(cut.selects(comparison.values[:, 0]), weights=comparison.weights))


def read_periods(period: Any) -> tuple[np.ndarray, list[Any]]:
    """Return each row's position among the periods, and those in order."""
    table = as_table(period, "period")
    if table.shape[1] > 1:
        raise ValueError("period must be one column. Join a year and a month into one date.")
    column = table.iloc[:, 0].infer_objects()
    codes, labels, *_ = read_labels(column, "merged")
    reject_rows("period", codes < 0, "missing values", "Drop those rows.")
    if len(labels) > min(_MOST_PERIODS, len(column) / _FEWEST_ROWS):
        raise ValueError(
            f"period makes {len(labels):,} periods out of {len(column):,} rows, which leaves too "
            f"few rows in each, or is over the limit of {_MOST_PERIODS}. Use longer periods, e.g. "
            "months with pandas.to_datetime(dates).dt.to_period('M')."
        )
    order: tuple[int, ...] | None
    if isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered:
        order = _sorting(column.cat.categories.get_indexer(labels).tolist())
    elif len(labels) == 1:
        order = (0,)
    elif all(isinstance(label, str) for label in labels):
        order = _order_of_text(labels)
    elif any(isinstance(label, str) for label in labels):
        raise ValueError(f"period mixes text with other values: {quoted(labels)}. Use one type.")
    elif all(isinstance(label, int | float) for label in labels):
        order = _sorting(labels) if _rise_with_time(np.array(labels, dtype=float)) else None
    else:
        order = _sorting(labels)
    if order is None:
        raise ValueError(
            f"The labels of period, such as {quoted(labels, 3)}, do not show their order in time. "
            "Pass dates, as from pandas.to_datetime(..., format=...), or an ordered categorical."
        )
    return np.argsort(order)[codes], [labels[index] for index in order]


def _sorting(keys: Sequence[Any]) -> tuple[int, ...]:
    return tuple(sorted(range(len(keys)), key=keys.__getitem__))


def _rise_with_time(numbers: np.ndarray) -> bool:
    """A spreadsheet turns "11.2025" into a fraction, and "112025" has its year at the end."""
    texts = [f"{number:.0f}" for number in numbers]
    starts, ends = (all(re.fullmatch(form, t) for t in texts) for form in _YEAR_FIRST_AND_LAST)
    # "0126" may be January 2026, and as a number it has lost its leading zero.
    is_short_date = numbers.min() > 100 and numbers.max() < 1300 and np.ptp(numbers) > 100
    return not (numbers % 1).any() and (starts or not (ends or is_short_date or _may_wrap(numbers)))


def _may_wrap(numbers: ArrayLike) -> bool:
    """With no year, 11, 12 and 1 cannot be told from 1, 11 and 12, but 1, 2 and 3 are safe."""
    return bool(np.min(numbers) == 1 and (np.diff(np.sort(numbers)) > 1).any())


def _order_of_text(labels: list[str]) -> tuple[int, ...] | None:
    """Order "2026-3", "Q1 2026", "Mar 2026" or "week 7", if every reading gives one order."""
    words, years, fields = zip(*map(_parts, labels), strict=True)
    n_fields = len(fields[0])
    are_alike = all(len(set(each)) == 1 for each in (words, map(len, years), map(len, fields)))
    if not (are_alike and 0 < n_fields + len(years[0]) <= 6):
        return None
    if not years[0] and n_fields == 1 and not _rise_with_time(np.ravel(fields)):
        return None
    # In "01/02/2026" either number could be the month, and in "Mar 26" 26 could be the year.
    readings = list(permutations(range(n_fields)))
    has_month_name = any(token in _MONTHS for token in re.findall("[a-z]+", labels[0].lower()))
    if years[0] and (has_month_name or re.match(r"\D*\d{4}", labels[0])):
        readings = readings[:1]
    elif years[0] and n_fields > 1:
        readings = [each for each in readings if all(own[each[0]] <= 12 for own in fields)]
    orders = {
        _sorting([(year, [own[k] for k in each]) for year, own in zip(years, fields, strict=True)])
        for each in readings
    }
    return orders.pop() if len(orders) == 1 else None


def _parts(label: str) -> tuple[tuple[str, ...], list[int], list[int]]:
    """Return a label's words, its year, and its other numbers, a named month's first."""
    tokens = re.findall(r"\d+|[^\W\d_]+", label.lower())
    words = tuple(token for token in tokens if not token.isdigit() and token not in _MONTHS)
    months = [_MONTHS[token] for token in tokens if token in _MONTHS]
    digits = [token for token in tokens if token.isdigit()]
    years = [int(token) for token in digits if re.fullmatch(r"(19|20)\d\d", token)]
    return words, years, months + [int(token) for token in digits if int(token) not in years]


def period_text(label: Any) -> str:
    is_day = isinstance(label, pd.Timestamp) and label == label.normalize()
    return str(label.date()) if is_day else label_text(label)
