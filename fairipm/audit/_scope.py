"""What an audit compared, as the page must describe it."""

from collections.abc import Hashable
from dataclasses import dataclass

from fairipm._data.terms import Terms
from fairipm.audit._evidence import Compared, Rows
from fairipm.metrics._registry import measure_of, metric_of
from fairipm.metrics._specification import Specification


@dataclass(frozen=True, kw_only=True)
class AttributeScope:
    name: Hashable
    labels: list[Hashable]
    reference: Hashable  # a label, or None
    is_estimated: bool
    smallest_cell: float
    n_missing: int
    n_set_aside: float
    set_aside: list[Hashable]
    n_compared: float


@dataclass(frozen=True, kw_only=True)
class Scope:
    specification: Specification
    metric_title: str
    has_units: bool  # the metric is in the units of the scores
    rules_decisions: bool  # the metric is of labels, and not of scores
    confidence_level: float

    n_rows: int
    n_weightless: int
    n_unknown: int  # rows with no outcome
    is_weighted: bool
    attributes: list[AttributeScope]
    control_names: list[str]
    n_levels: int
    over_controls: str | None
    proxy: str
    merged: list[tuple[Hashable, Hashable]]  # each rarer spelling, and the label that took it

    quantity: str  # "score", "decision" or "loss"
    are_labels: bool
    has_own_decisions: bool  # the rates are those of the model's `predict`
    outcome: str | None  # the name of the column of true outcomes
    classes: list[Hashable] | None
    positive: Hashable  # the class that the tables speak for, or None if each is compared

    @property
    def things(self) -> str:
        """What is compared, in the plural."""
        return "errors" if self.quantity == "loss" else f"{self.quantity}s"

    @property
    def is_favourable(self) -> bool:
        """Whether to be selected is a benefit, as neither an error nor every class can be."""
        return self.quantity != "loss" and (self.classes is None or self.positive is not None)


def make_scope(model: Compared, rows: Rows, level: float) -> Scope:
    specification, table = model.specification, model.table
    predictions, controls = table.predictions, table.encoded.controls
    classes, positive = predictions.classes, None
    if classes and (len(classes) == 2 or specification.pos_label is not None):
        positive = classes[predictions.positive] if len(table.column_names) == 1 else None
    return Scope(
        specification=specification,
        metric_title=metric_of(specification).title,
        has_units=measure_of(specification).needs.units,
        rules_decisions=model.ruled.predictions.hard,
        confidence_level=level,
        n_rows=len(table.values),
        n_weightless=rows.n_weightless,
        n_unknown=rows.n_unknown,
        is_weighted=table.weights is not None,
        attributes=list(map(_describe, table.terms)),
        control_names=[] if controls is None else list(controls.columns),
        n_levels=0 if controls is None else len(controls.labels),
        over_controls=table.encoded.over_controls,
        proxy=table.encoded.grouping.proxy,
        merged=[
            pair for each in (*table.encoded.attributes, controls) if each for pair in each.merged
        ],
        quantity=table.quantity.lower(),
        are_labels=predictions.hard,
        has_own_decisions=model.decided is not None,
        outcome=rows.outcome,
        classes=classes,
        positive=positive,
    )


def _describe(terms: Terms) -> AttributeScope:
    attribute, aside = terms.attribute, terms.size - terms.n_compared
    return AttributeScope(
        name=attribute.name,
        labels=attribute.labels,
        reference=None if attribute.reference is None else attribute.labels[attribute.reference],
        is_estimated=attribute.probabilities is not None,
        smallest_cell=terms.size[terms.compared].min(),
        n_missing=int(((attribute.codes < 0) & (terms.stratum >= 0)).sum()),
        n_set_aside=round(aside.sum()),
        n_compared=terms.n_compared.sum(),
        set_aside=[
            label for label, n in zip(attribute.labels, aside.sum(0), strict=True) if n > 1e-6
        ],
    )
