"""`sensitive_features` and `control_features`, encoded as a `Grouping` says."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fairipm._data import proxies
from fairipm._data.checks import quoted
from fairipm._data.groups import (
    CONTROL,
    MAX_GROUPS,
    SENSITIVE,
    as_table,
    check_not_continuous,
    column_position,
    factorize,
    has_fractions,
    named_columns,
    numeric_columns,
)
from fairipm._data.labels import Labelled, label_array, plain, positions_among, sorted_order
from fairipm._grouping import MAX_ATTRIBUTES, Grouping


class Attribute(NamedTuple):
    """One way to divide the rows into groups, such as sex."""

    name: Hashable
    labels: list[Any]  # sorted
    codes: np.ndarray  # a row's position in `labels` (its likeliest, if estimated), or -1
    probabilities: np.ndarray | None = None  # (rows, groups), if the groups are only estimated
    reference: int | None = None
    columns: tuple[str, ...] = ()  # the names of those of its columns that have one
    merged: tuple[tuple[Any, Any], ...] = ()  # each rarer spelling, and the label that took it

    def take(self, rows: np.ndarray) -> "Attribute":
        estimated = None if self.probabilities is None else self.probabilities[rows]
        return self._replace(codes=self.codes[rows], probabilities=estimated)


class EncodedGroups(NamedTuple):
    attributes: list[Attribute]
    controls: Labelled | None
    grouping: Grouping

    @property
    def names(self) -> list[Hashable]:
        return [attribute.name for attribute in self.attributes]

    @property
    def over_controls(self) -> str | None:
        """How the control levels are combined, or None if there are none."""
        return None if self.controls is None else self.grouping.over_controls

    def take(self, rows: np.ndarray) -> "EncodedGroups":
        controls = self.controls and self.controls._replace(codes=self.controls.codes[rows])
        return EncodedGroups(
            [attribute.take(rows) for attribute in self.attributes], controls, self.grouping
        )

    def group_labels(self) -> np.ndarray | dict[Hashable, np.ndarray]:
        """Return an estimator's `group_labels_`."""
        by_name = {attribute.name: label_array(attribute.labels) for attribute in self.attributes}
        return by_name if len(by_name) > 1 else by_name.popitem()[1]


def encode_groups(
    sensitive_features: Any, control_features: Any, grouping: Grouping, n_rows: int
) -> EncodedGroups:
    """Encode a whole sample, in which every attribute must have groups to compare."""
    attributes = read_attributes(sensitive_features, grouping, n_rows)
    for attribute in attributes:
        check_not_continuous(Labelled(attribute.codes, attribute.labels), SENSITIVE)
        if len(attribute.labels) < 2:
            subject = "sensitive_features"
            if len(attributes) > 1:
                subject += f" ({attribute.name!r})"
            holds = (
                f"only one group, {quoted(attribute.labels)}" if attribute.labels else "no group"
            )
            raise ValueError(
                f"{subject} holds {holds}, so there is nothing to compare. Pass rows from at "
                "least two groups; in cross-validation, stratify the folds by group."
            )
    controls = None if control_features is None else _read_controls(control_features, n_rows)
    return EncodedGroups(with_references(attributes, grouping), controls, grouping)


def read_attributes(sensitive_features: Any, grouping: Grouping, n_rows: int) -> list[Attribute]:
    """Encode any rows, however few, such as a chunk of a stream."""
    table = as_table(sensitive_features, "sensitive_features", n_rows)
    allow_missing = grouping.missing == "ignore"
    if not isinstance(grouping.attributes, dict):
        proxies.check_not_probabilities(table)
    attributes = []
    for name, columns, estimated in _sources(table, grouping):
        if estimated is None:
            if isinstance(grouping.attributes, dict):
                proxies.check_not_probabilities(columns)
            found = factorize(columns, SENSITIVE, allow_missing)
            attribute = Attribute(name, found.labels, found.codes, merged=found.merged)
        else:
            attribute = _estimated(name, columns, estimated, allow_missing)
        attributes.append(attribute._replace(columns=named_columns(columns)))
    return attributes


def with_references(attributes: list[Attribute], grouping: Grouping) -> list[Attribute]:
    names = [attribute.name for attribute in attributes]
    wanted: Any = grouping.reference
    if not isinstance(wanted, dict):
        wanted = dict.fromkeys(names, wanted)
    if unknown := [name for name in wanted if name not in names]:
        raise ValueError(
            f"reference names {quoted(unknown)}, but the attributes are {quoted(names)}."
        )
    result = []
    for attribute in attributes:
        if (group := wanted.get(attribute.name)) is not None:
            group = plain(tuple(group) if isinstance(group, list) else group)
            if (position := positions_among([group], attribute.labels).item()) < 0:
                hint = " With several attributes, pass {attribute: group}." if names[1:] else ""
                raise ValueError(
                    f"The reference {group!r} is not a group of {attribute.name!r}, which has "
                    f"{quoted(attribute.labels, 12)}.{hint}"
                )
            attribute = attribute._replace(reference=position)
        result.append(attribute)
    return result


def _sources(
    table: pd.DataFrame, grouping: Grouping
) -> Iterator[tuple[Hashable, pd.DataFrame, list[Any] | None]]:
    """Yield each attribute's name, its columns and, if they are probabilities, their groups."""
    names = [plain(name) for name in table.columns]
    if grouping.attributes is None:
        unnamed = names == list(range(len(names)))
        yield "group" if unnamed else " × ".join(map(str, names)), table, None
    elif grouping.attributes == "separate":
        if len(set(names)) < len(names) or len(names) > MAX_ATTRIBUTES:
            raise ValueError(
                f"To be compared separately, sensitive_features needs at most {MAX_ATTRIBUTES} "
                f"columns, with distinct names; got {quoted(names)}."
            )
        for position, name in enumerate(names):
            yield name, table.iloc[:, [position]], None
    else:
        for name, source in grouping.attributes.items():
            estimated = list(source) if isinstance(source, dict) else None
            keys: Any = source.values() if isinstance(source, dict) else source
            if estimated is None and (not isinstance(source, list | tuple) or source in names):
                keys = [source]
            wanted_by = f"The attribute {name!r}"
            positions = [column_position(names, k, wanted_by, "sensitive_features") for k in keys]
            yield name, table.iloc[:, positions], estimated


def _estimated(
    name: Hashable, columns: pd.DataFrame, groups: list[Any], allow_missing: bool
) -> Attribute:
    if len(groups) > MAX_GROUPS:
        raise ValueError(f"The attribute {name!r} has {len(groups)} groups; at most {MAX_GROUPS}.")
    probabilities = proxies.read_probabilities(columns, name, allow_missing)
    # A group that no row can belong to is like a categorical's unused level.
    order = [k for k in sorted_order(groups) if probabilities[:, k].any()]
    probabilities, labels = probabilities[:, order], [plain(groups[k]) for k in order]
    if not order:
        return Attribute(name, [], np.full(len(columns), -1))
    codes = np.where(probabilities.any(axis=1), probabilities.argmax(axis=1), -1)
    is_certain = ((probabilities == 0) | (probabilities == 1)).all()
    return Attribute(name, labels, codes, None if is_certain else probabilities)


def _read_controls(control_features: Any, n_rows: int) -> Labelled:
    table = as_table(control_features, "control_features", n_rows)
    controls = factorize(table, CONTROL)
    check_not_continuous(controls, CONTROL)
    for name, column in numeric_columns(table):
        if has_fractions(column) and (count := len(pd.unique(column))) > 20:
            raise ValueError(
                f"The column {name!r} of control_features looks continuous: it holds {count} "
                "distinct numbers, with fractions. Groups are compared within each level, so bin "
                "it, e.g. with pandas.qcut(values, 4). If these are codes, convert them to text."
            )
    return controls
