"""Lay the findings out with the templates, which escape every string that they are given."""

from collections.abc import Hashable, Iterable, Mapping
from functools import cache

import jinja2
import numpy as np
import pandas as pd

from fairipm._core import Budget
from fairipm._data.terms import SMALL_CELL
from fairipm._input.labels import label_text
from fairipm._measure.rule import METRICS
from fairipm.audit import _figures
from fairipm.audit._evidence import period_text
from fairipm.audit._findings import FEWEST_ROWS, Findings, of_attribute


def render(template: str, **variables: object) -> str:
    if isinstance(found := variables.get("found"), Findings):
        variables |= {"rule": found.rule, "baseline": found.baseline}
    return _environment().get_template(template).render(variables)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fairipm.audit"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters = number, signed, percent, whole, quote, joined, budget, rows, of_attribute, largest
    environment.filters |= {function.__name__: function for function in filters}
    environment.filters |= {"label": label_text, "period": period_text, "short": "{:,.6g}".format}
    environment.tests["known"] = lambda value: isinstance(value, tuple) or pd.notna(value)
    environment.globals |= {"figures": _figures, "METRICS": METRICS}
    environment.globals |= {"FEWEST_ROWS": FEWEST_ROWS, "SMALL_CELL": SMALL_CELL}
    return environment


def number(value: float) -> str:
    """Return three decimals, unless the value's size calls for fewer or more."""
    if np.isnan(value):
        return "–"
    if np.isinf(value):
        return "∞" if value > 0 else "-∞"
    if abs(value) >= 1000:
        return f"{value:,.0f}"
    return f"{value:#.2g}" if 1e-12 < abs(value) < 0.001 else f"{value:z.3f}"


def signed(value: float) -> str:
    return f"+{number(value)}" if value > 1e-12 else number(value)


def percent(share: float) -> str:
    if np.isnan(share):
        return "–"
    return f"{100 * share:.2g}%" if 1e-6 < abs(share) < 0.01 else f"{share:z.1%}"


def whole(count: float) -> str:
    return "–" if np.isnan(count) else f"{count:,.0f}"


def quote(label: Hashable) -> str:
    return f"“{label_text(label)}”"


def joined(texts: Iterable[str], most: int = 20) -> str:
    items = list(texts)
    if len(items) > most:
        items = [*items[:most], f"{len(items) - most} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def budget(value: Budget) -> str:
    if isinstance(value, Mapping):
        return joined(f"{budget(each)} by {label_text(name)}" for name, each in value.items())
    return "none" if np.isinf(value) else f"{value:,.5g}"


def rows(table: pd.DataFrame) -> list[dict[str, object]]:
    return table.to_dict("records")


def largest(records: list[dict[str, float]], *keys: str) -> list[dict[str, float]]:
    """Sort by the largest size among those of the keys that the records have."""
    return sorted(records, key=lambda row: -max(np.nan_to_num(abs(row.get(k, 0))) for k in keys))
