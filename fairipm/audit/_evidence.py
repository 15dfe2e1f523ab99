"""What an audit is given, checked and in one form, whether it came from a model or from a log."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fairipm._data.checks import as_array, check_length
from fairipm._data.frames import count_rows
from fairipm._data.metadata import Metadata, drop_weightless
from fairipm.metrics._comparison import Comparison, compare
from fairipm.metrics._group_report import compare_for_table
from fairipm.metrics._registry import measure_of
from fairipm.metrics._responses import with_all_classes
from fairipm.metrics._specification import Specification
from fairipm.metrics._target_type import Needs


@dataclass(frozen=True, kw_only=True)
class Rows:
    """The audited rows. `others` holds the further arguments that have a value for each."""

    y_true: Any  # with a stand-in where the outcome is missing
    known: np.ndarray | None  # flags the rows that have an outcome, unless that is all or none
    metadata: Metadata
    others: dict[str, Any]
    n_weightless: int
    n_unknown: int
    outcome: str | None  # the name of `y_true`

    @classmethod
    def checked(cls, y_true: ArrayLike | None, metadata: Metadata, **others: Any) -> "Rows":
        """The first of `others` is never None."""
        n_given = count_rows(next(iter(others.values())))
        metadata, (*values, y_true) = drop_weightless(metadata, **others, y_true=y_true)
        others, n_rows = dict(zip(others, values, strict=True)), count_rows(values[0])
        for name, each in (others | {"y_true": y_true}).items():
            if each is not None:
                check_length(name, count_rows(each), n_rows)
        known = np.ones(n_rows, dtype=bool)
        if y_true is not None:
            known = ~pd.isna(as_array(y_true)).reshape(n_rows, -1).any(axis=1)
        title = getattr(y_true, "name", None)
        facts: dict[str, Any] = {"outcome": title if isinstance(title, str) else None}
        facts |= {"n_weightless": n_given - n_rows, "n_unknown": int((~known).sum())}
        if not known.any():
            y_true = None
        if known.all() or not known.any():
            return cls(y_true=y_true, known=None, metadata=metadata, others=others, **facts)
        filled = as_array(y_true)[np.where(known, np.arange(n_rows), known.argmax())]
        return cls(y_true=as_array(filled), known=known, metadata=metadata, others=others, **facts)


@dataclass(frozen=True, kw_only=True)
class Compared:
    """One model's outputs, split into what the page compares."""

    specification: Specification
    table: Comparison  # of its scores, for the positive class if one was named
    decided: Comparison | None  # of a classifier's own decisions, if its scores have no cut-off
    whole: Comparison  # of its scores, for every class
    ruled: Comparison  # as the metric reads them

    @classmethod
    def of(
        cls, scores: Any, decisions: Any, rows: Rows, specification: Specification
    ) -> "Compared":
        y_true, metadata, known = rows.y_true, rows.metadata, rows.known
        scores, specification = with_all_classes(y_true, scores, specification)
        whole = table = compare_for_table(y_true, scores, metadata, specification, known)
        decided = None
        if decisions is not None and table.quantity == "Score":
            decided = compare_for_table(y_true, decisions, metadata, specification, known)
        has_many_classes = len(table.predictions.classes or []) > 2
        if has_many_classes and specification.pos_label is not None:
            whole = compare(y_true, scores, metadata, specification, Needs(units=True), known)

        needs, ruled = measure_of(specification).needs, whole
        if needs.labels and decisions is not None:
            ruled = compare(y_true, decisions, metadata, specification, needs, known)
        elif needs.direction and (has_many_classes or needs.labels):
            ruled = compare(y_true, scores, metadata, specification, needs, known)
        return cls(
            specification=specification, table=table, decided=decided, whole=whole, ruled=ruled
        )
