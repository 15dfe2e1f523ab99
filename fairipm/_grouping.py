"""Who is compared with whom."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any, Literal, get_args

import numpy as np

from fairipm._core.migrations import unpacked_grouping
from fairipm._input.containers import as_mapping
from fairipm._input.parameters import check_number, check_option

_Source = Hashable | Sequence[Hashable] | Mapping[Hashable, Hashable]
OverControls = Literal["worst", "mean", "adjusted", "regression"]
MAX_ATTRIBUTES = 64
# A `min_size` of 1 or more is read as a number of rows, so a share must stay below 1.
_LARGEST_SHARE = 0.999


@dataclass(frozen=True, repr=False)
class Grouping:
    """Say how the columns of `sensitive_features` form groups, and which groups are compared.

    Estimators, metrics, scorers, reports and plots all take one as `grouping=`. Metrics report the
    worst attribute, and training penalises the mean over attributes.

    Parameters
    ----------
    attributes : None, "separate" or dict, default=None
        None crosses all columns into one attribute, and "separate" compares each column by itself.
        A dict maps each attribute's name to one column, to a list of columns (which are crossed),
        or to `{group: column}` for columns of membership probabilities. A column is a name or a
        position.
    reference : group or dict, default=None
        The group that every other is compared with, or `{attribute: group}`. By default, and for
        an attribute that the dict leaves out, every pair is compared.
    missing : {"error", "ignore"}, default="error"
        With "ignore", a row whose group is missing counts in the loss and in its other attributes,
        but is in no group of this one. It still counts wherever all rows do: in a selection rate's
        cut-off, a control level's size and the bins of a numeric target.
    min_size : int or float, default=0
        A number of rows or, if below 1, a share of all rows, whatever their positive weights.
        Smaller cells (a group within a stratum and a control level) are set aside: they are
        never compared, and always listed in `group_report`.
    over_controls : {"worst", "mean", "adjusted", "regression"}, default="worst"
        Metrics take the worst level of `control_features`, or the levels' mean weighted by size;
        under either, the penalty takes the mean. "adjusted" pools the levels, in metrics and in
        training, by a regression with a constant for each. That suits many small levels, but gaps
        of opposite sign in different levels cancel. "regression" does the same without crossing
        the columns: a numeric one gets a slope, and any other a constant for each level.
    proxy : {"linear", "weighted"}, default="linear"
        How probabilities are read. "linear" is right when they are calibrated and say nothing about
        the score (or the control, or a criterion's target) beyond the group. "weighted" is right
        when they were estimated from everything that the model sees. If neither holds, the true
        gap need not lie between the two readings.

    Examples
    --------
    >>> race = {"White": "p_white", "Black": "p_black"}
    >>> Grouping({"sex": "sex", "race": race}, reference={"race": "White"}).reference
    {'race': 'White'}
    >>> Grouping("separate", min_size=30)
    Grouping('separate', min_size=30)
    """

    attributes: Literal["separate"] | Mapping[Hashable, _Source] | None = None
    _: KW_ONLY
    reference: Hashable | Mapping[Hashable, Hashable] = None
    missing: Literal["error", "ignore"] = "error"
    min_size: float = 0
    over_controls: OverControls = "worst"
    proxy: Literal["linear", "weighted"] = "linear"

    def __post_init__(self) -> None:
        # These are copied, so that changing the caller's dict later does not change this value.
        for name in "attributes", "reference":
            object.__setattr__(self, name, _copied(getattr(self, name)))
        if isinstance(self.attributes, dict):
            _check_attributes(self.attributes)
        elif self.attributes not in (None, "separate"):
            raise ValueError(
                "attributes must be None, 'separate', or a dict from each attribute's name to its "
                f"column or columns, such as {{'sex': 'sex'}}; got {self.attributes!r}."
            )
        check_option("missing", self.missing, ("error", "ignore"))
        check_number("min_size", self.min_size)
        check_option("over_controls", self.over_controls, get_args(OverControls))
        check_option("proxy", self.proxy, ("linear", "weighted"))

    def __getstate__(self) -> dict[str, Any]:
        # skops writes a dict's keys as text, and cannot read back those that were booleans.
        return {"packed": _packed(vars(self))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        values = unpacked_grouping(state)
        if values is None:
            values = _unpacked(state["packed"])
        vars(self).update(values)

    def __hash__(self) -> int:
        return hash((self.missing, self.min_size, self.over_controls, self.proxy))

    def __repr__(self) -> str:
        shown = [] if self.attributes is None else [repr(self.attributes)]
        for field in fields(self)[1:]:
            value = getattr(self, field.name)
            if value != field.default:
                shown.append(f"{field.name}={value!r}")
        return f"Grouping({', '.join(shown)})"


def check_grouping(grouping: object) -> Grouping:
    """Return the grouping, or the default one for None."""
    if grouping is None:
        return Grouping()
    if not isinstance(grouping, Grouping):
        raise ValueError(
            f"grouping must be a Grouping or None; got {grouping!r}. Use Grouping({grouping!r})."
        )
    return grouping


def for_subset(grouping: Grouping | None, n_all_rows: int | None) -> Grouping:
    """Turn a `min_size` in rows into a share, so that some of the rows set the same cells aside."""
    grouping = check_grouping(grouping)
    if n_all_rows is None or grouping.min_size < 1:
        return grouping
    return replace(grouping, min_size=min(grouping.min_size / n_all_rows, _LARGEST_SHARE))


def _packed(value: Any) -> Any:
    """Return the value with each dict, however nested, as a list of keys and one of values."""
    if not isinstance(value, dict):
        return value
    return {"keys": list(value), "values": [_packed(item) for item in value.values()]}


def _unpacked(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return dict(zip(value["keys"], map(_unpacked, value["values"]), strict=True))


def _copied(value: Any) -> Any:
    """Return a deep copy in built-in dicts, lists and scalars. A tuple is a label, and is kept."""
    value = as_mapping(value)
    if isinstance(value, Mapping):
        return {key: _copied(item) for key, item in value.items()}
    if isinstance(value, np.generic):
        return value.item()
    is_list = np.iterable(value) and not isinstance(value, str | tuple)
    return [_copied(item) for item in value] if is_list else value


def _check_attributes(attributes: dict[Hashable, Any]) -> None:
    if not 0 < len(attributes) <= MAX_ATTRIBUTES:
        raise ValueError(
            f"attributes must name from 1 to {MAX_ATTRIBUTES} attributes; got {len(attributes)}."
        )
    for name, source in attributes.items():
        if isinstance(source, list | tuple) and not source:
            raise ValueError(f"The attribute {name!r} names no column.")
        if isinstance(source, dict) and len(source) < 2:
            raise ValueError(
                f"The attribute {name!r} needs a column of probabilities for each of at least two "
                f"groups; got {source!r}. For two groups, add the column `1 - p`."
            )
