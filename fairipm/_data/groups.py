"""`sensitive_features` and `control_features` as integer codes, encoded as a `Grouping` says."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fairipm._core.warnings import warn
from fairipm._data.covariates import Covariates
from fairipm._data.proxies import check_not_probabilities, read_probabilities
from fairipm._data.strata import ALL_ROWS
from fairipm._grouping import MAX_ATTRIBUTES, Grouping
from fairipm._input.checks import check_length, has_fractions, numeric_columns, reject_rows
from fairipm._input.containers import to_pandas
from fairipm._input.labels import (
    Cases,
    Labelled,
    label_array,
    plain,
    positions_among,
    read_labels,
    sorted_order,
    spelling,
)
from fairipm._input.messages import listed, quoted

MAX_GROUPS = 256
MAX_LEVELS = 10_000
MAX_COVARIATES = 3000
# A column of this many labels or fewer is never taken for a continuous one.
_FEW_LABELS = 10
# A control that has fractions is taken for a continuous one if it has more values than this.
_MOST_FRACTIONAL_LEVELS = 20
_OWN_LEVEL = "Drop those rows, or give them a level of their own, such as 'unknown'."
# Any of these could stand for a missing value, or be a real group.
_PLACEHOLDERS = {"-", "na", "nan", "none"}


class Role(NamedTuple):
    """What the labels are for, which decides their limit and the wording of errors."""

    argument: str
    noun: str = "groups"
    most: int = MAX_GROUPS
    if_missing: str = (
        "Drop those rows, give them a group of their own, such as 'unknown', or pass "
        "grouping=Grouping(missing='ignore')."
    )
    cases: Cases = "refused"


SENSITIVE = Role("sensitive_features")
CONTROL = Role("control_features", noun="levels", most=MAX_LEVELS, if_missing=_OWN_LEVEL)


def as_table(values: Any, name: str, n_rows: int | None = None) -> pd.DataFrame:
    """Return one or several columns as a data frame, each with its own type."""
    values = to_pandas(values)
    if isinstance(values, pd.MultiIndex):
        table = values.to_frame(index=False, allow_duplicates=True)
    elif isinstance(values, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        table = pd.Series(values).to_frame()
    elif isinstance(values, pd.DataFrame):
        table = values
    elif isinstance(values, Mapping):
        table = pd.DataFrame({key: _one_column(values[key], key, name, n_rows) for key in values})
    else:
        is_list = isinstance(values, list | tuple)
        array = np.array(values, dtype=object) if is_list else np.asanyarray(values)
        if array.ndim not in (1, 2):
            raise ValueError(
                f"{name} must hold the values themselves, one or several a row, not a column's "
                f"name or a scalar; got {values!r}."
            )
        if array.dtype.kind == "T":  # NumPy's variable-width text, which pandas does not know
            array = array.astype(object)
        table = pd.DataFrame(array)
    if table.empty:
        raise ValueError(f"{name} is empty; it must hold one value or several a row.")
    if n_rows is not None:
        check_length(name, len(table), n_rows)
    return table


def _one_column(values: Any, key: Hashable, name: str, n_rows: int | None) -> Any:
    """Return the values under one key of a mapping, which must be a single column."""
    table = as_table(values, name, n_rows)
    if table.shape[1] > 1:
        raise ValueError(
            f"{name}[{key!r}] must be one column, but holds {table.shape[1]} columns. "
            "Give each its own key."
        )
    return table.iloc[:, 0].array


def column_position(names: Sequence[Hashable], key: Hashable, wanted_by: str, of: str) -> int:
    """Find a column by its name or, failing that, by its position."""
    if list(names).count(key) == 1:
        return list(names).index(key)
    if isinstance(key, int | np.integer) and -len(names) <= key < len(names):
        return int(key) % len(names)
    unnamed = list(names) == list(range(len(names)))
    has = f"{len(names)} unnamed columns" if unnamed else f"the columns {listed(names, 20)}"
    raise ValueError(f"{wanted_by} holds {key!r}, but {of} has {has}.")


def factorize(table: pd.DataFrame, role: Role, allow_missing: bool = False) -> Labelled:
    """Encode the intersections of the columns, for any rows however few."""
    first, *others = [_factorize_column(column, role, allow_missing) for _, column in table.items()]
    names = named_columns(table)
    if not others:
        return first._replace(columns=names)
    codes = first.codes
    labels = [(label,) for label in first.labels]
    merged = first.merged
    for other in others:
        width = len(other.labels)
        known = (codes >= 0) & (other.codes >= 0)
        codes = np.where(known, codes * width + other.codes, -1)
        codes[known], present = pd.factorize(codes[known], sort=True)
        if len(present) > role.most:
            raise _too_many(role, len(present), len(codes))
        labels = [(*labels[code // width], other.labels[code % width]) for code in present]
        merged += other.merged
    return Labelled(codes, labels, merged, names)


def named_columns(table: pd.DataFrame) -> tuple[str, ...]:
    return tuple(str(name) for name in table.columns if isinstance(name, str) and name)


def check_not_continuous(attribute: "Attribute") -> None:
    if _is_continuous(attribute.codes, len(attribute.labels)):
        raise _too_many(SENSITIVE, len(attribute.labels), int((attribute.codes >= 0).sum()))


def _is_continuous(codes: np.ndarray, n_labels: int) -> bool:
    """Tell whether about every row of a whole sample has a label of its own."""
    return n_labels > max(_FEW_LABELS, np.count_nonzero(codes >= 0) / 2)


def _factorize_column(column: pd.Series, role: Role, allow_missing: bool) -> Labelled:
    """Encode one column, with its labels sorted."""
    is_categorical = isinstance(column.dtype, pd.CategoricalDtype)
    try:
        codes, found, merged, _ = read_labels(column, "apart" if is_categorical else role.cases)
    except TypeError as error:
        raise ValueError(
            f"{role.argument} must hold one label in each row and column, but holds a list or the "
            f"like ({error}). Give each attribute a column, or join each list into one text."
        ) from None
    if len(found) > role.most:
        raise _too_many(role, len(found), len(column))
    order = sorted_order(found)
    if role is SENSITIVE and _may_mark_missing(column, found):
        raise ValueError(
            "sensitive_features holds the code -1, which pandas gives to a missing value, but "
            "which may be a real group. If it is missing, replace it with NaN, and pass "
            "Grouping(missing='ignore'). If it is a group, pass it as text or a categorical."
        )
    new_codes = np.full(len(found) + 1, -1)  # the last entry serves code -1
    new_codes[order] = np.arange(len(order))
    codes = new_codes[codes]
    labels = [plain(found[code]) for code in order]
    if not allow_missing:
        cause = "missing values (NaN, None, blank or a mark such as '?')"
        reject_rows(role.argument, codes < 0, cause, role.if_missing)
    _warn_of_placeholders(labels, role)
    return Labelled(codes, labels, merged)


def _warn_of_placeholders(labels: list[Any], role: Role) -> None:
    placeholders = [label for label in labels if spelling(label) in _PLACEHOLDERS]
    if placeholders:
        warn(
            f"{role.argument} holds {quoted(placeholders)}, which may stand for a missing value, "
            f"but is taken as one of the {role.noun}. Replace it with NaN if the value is missing, "
            "or with a name such as 'unknown' to keep it."
        )


def _may_mark_missing(column: pd.Series, labels: list[Any]) -> bool:
    """Tell whether the labels could be pandas's codes, among which -1 is a missing value.

    If the only labels are -1 and 1, they are taken as two groups.
    """
    are_numbers = column.dropna().infer_objects().dtype.kind in "if"
    return are_numbers and min(labels, default=0) == -1 and not set(labels) <= {-1, 1}


def _too_many(role: Role, n_labels: int, n_rows: int) -> ValueError:
    """Return the error for an argument that has too many labels to compare."""
    message = (
        f"{role.argument} makes {n_labels} {role.noun} out of {n_rows} rows; at most {role.most} "
        f"{role.noun}, of several rows each, can be compared. If it is continuous, such as age, "
        "bin it, e.g. with pandas.qcut(values, 4) or pandas.cut(values, edges)."
    )
    if role is CONTROL:
        message += " Or give it a slope, with Grouping(over_controls='regression')."
    return ValueError(message)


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
        probabilities = None if self.probabilities is None else self.probabilities[rows]
        return self._replace(codes=self.codes[rows], probabilities=probabilities)


class EncodedGroups(NamedTuple):
    """Each row's groups and controls as codes, and the `Grouping` that says how to compare them."""

    attributes: list[Attribute]
    controls: Labelled | None
    grouping: Grouping
    covariates: Covariates | None = None  # under "regression", any controls besides those levels
    people: np.ndarray | None = None  # whose row each is, as codes, if some have several

    @property
    def is_adjusted(self) -> bool:
        return self.over_controls in ("adjusted", "regression")

    @property
    def names(self) -> list[Hashable]:
        return [attribute.name for attribute in self.attributes]

    @property
    def over_controls(self) -> str | None:
        """How the control levels are combined, or None if there are none."""
        return None if self.controls is None else self.grouping.over_controls

    def take(self, rows: np.ndarray) -> "EncodedGroups":
        attributes = [attribute.take(rows) for attribute in self.attributes]
        controls = self.controls
        if controls is not None:
            controls = controls._replace(codes=controls.codes[rows])
        covariates = None if self.covariates is None else self.covariates.take(rows)
        people = None if self.people is None else self.people[rows]
        return EncodedGroups(attributes, controls, self.grouping, covariates, people)

    def group_labels(self) -> np.ndarray | dict[Hashable, np.ndarray]:
        """Return an estimator's `group_labels_`."""
        by_name = {attribute.name: label_array(attribute.labels) for attribute in self.attributes}
        if len(by_name) > 1:
            return by_name
        (labels,) = by_name.values()
        return labels


def encode_groups(
    sensitive_features: Any, control_features: Any, grouping: Grouping, n_rows: int
) -> EncodedGroups:
    """Encode a whole sample, in which every attribute must have groups to compare."""
    attributes = read_attributes(sensitive_features, grouping, n_rows)
    for attribute in attributes:
        check_not_continuous(attribute)
        if len(attribute.labels) < 2:
            of = f" ({attribute.name!r})" if len(attributes) > 1 else ""
            has = f"only one group, {quoted(attribute.labels)}" if attribute.labels else "no group"
            raise ValueError(
                f"sensitive_features{of} holds {has}, so there is nothing to compare. Pass rows "
                "from at least two groups; in cross-validation, stratify the folds by group."
            )
    encoded = EncodedGroups(with_references(attributes, grouping), None, grouping)
    if control_features is None:
        return encoded
    table = as_table(control_features, "control_features", n_rows)
    if grouping.over_controls != "regression":
        return encoded._replace(controls=_read_controls(table))
    levels, covariates = _read_covariates(table)
    return encoded._replace(controls=levels, covariates=covariates)


def read_attributes(sensitive_features: Any, grouping: Grouping, n_rows: int) -> list[Attribute]:
    """Encode any rows, however few, such as a chunk of a stream."""
    table = as_table(sensitive_features, "sensitive_features", n_rows)
    allow_missing = grouping.missing == "ignore"
    attributes = []
    for name, columns, estimated_groups in _sources(table, grouping):
        if estimated_groups is None:
            check_not_probabilities(columns if isinstance(grouping.attributes, dict) else table)
            found = factorize(columns, SENSITIVE, allow_missing)
            attribute = Attribute(name, found.labels, found.codes, merged=found.merged)
        else:
            attribute = _estimated_attribute(name, columns, estimated_groups, allow_missing)
        attributes.append(attribute._replace(columns=named_columns(columns)))
    return attributes


def with_references(attributes: list[Attribute], grouping: Grouping) -> list[Attribute]:
    """Return the attributes, each with the position of its reference group if it has one."""
    names = [attribute.name for attribute in attributes]
    references: Any = grouping.reference
    if not isinstance(references, dict):
        references = dict.fromkeys(names, references)
    unknown = [name for name in references if name not in names]
    if unknown:
        raise ValueError(f"reference names {quoted(unknown)}; the attributes are {quoted(names)}.")
    return [
        _with_reference(attribute, references.get(attribute.name), len(attributes))
        for attribute in attributes
    ]


def _with_reference(attribute: Attribute, group: Any, n_attributes: int) -> Attribute:
    if group is None:
        return attribute
    group = plain(tuple(group) if isinstance(group, list) else group)
    position = positions_among([group], attribute.labels).item()
    if position < 0:
        hint = " With several attributes, pass {attribute: group}." if n_attributes > 1 else ""
        raise ValueError(
            f"The reference {group!r} is not a group of {attribute.name!r}, which has "
            f"{quoted(attribute.labels, 12)}.{hint}"
        )
    return attribute._replace(reference=position)


def _sources(
    table: pd.DataFrame, grouping: Grouping
) -> Iterator[tuple[Hashable, pd.DataFrame, list[Any] | None]]:
    """Yield each attribute's name, its columns and, if they are probabilities, their groups."""
    names = [plain(name) for name in table.columns]
    if grouping.attributes is None:
        unnamed = names == list(range(len(names)))
        crossed_name = "group" if unnamed else " × ".join(map(str, names))
        yield crossed_name, table, None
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
            positions = [
                column_position(names, key, f"The attribute {name!r}", "sensitive_features")
                for key in _column_keys(source, names)
            ]
            estimated_groups = list(source) if isinstance(source, dict) else None
            yield name, table.iloc[:, positions], estimated_groups


def _column_keys(source: Any, names: list[Hashable]) -> list[Any]:
    """Return the columns that one entry of `Grouping.attributes` names."""
    if isinstance(source, dict):
        return list(source.values())
    if isinstance(source, list | tuple) and source not in names:  # a tuple can be a column's name
        return list(source)
    return [source]


def _estimated_attribute(
    name: Hashable, columns: pd.DataFrame, groups: list[Any], allow_missing: bool
) -> Attribute:
    """Return the attribute whose columns hold the probabilities of these groups."""
    if len(groups) > MAX_GROUPS:
        raise ValueError(f"The attribute {name!r} has {len(groups)} groups; at most {MAX_GROUPS}.")
    probabilities = read_probabilities(columns, name, allow_missing)
    # A group that no row can belong to is like a categorical's unused level.
    order = [k for k in sorted_order(groups) if probabilities[:, k].any()]
    if not order:
        return Attribute(name, [], np.full(len(columns), -1))
    probabilities = probabilities[:, order]
    labels = [plain(groups[k]) for k in order]
    codes = np.where(probabilities.any(axis=1), probabilities.argmax(axis=1), -1)
    is_certain = ((probabilities == 0) | (probabilities == 1)).all()
    return Attribute(name, labels, codes, None if is_certain else probabilities)


def _read_covariates(table: pd.DataFrame) -> tuple[Labelled, Covariates | None]:
    """Return the column that has the most levels, and the other controls."""
    n_rows = len(table)
    positions = range(table.shape[1])
    numbers = dict(numeric_columns(table.set_axis(positions, axis=1)))
    for values in numbers.values():
        is_bad = ~np.isfinite(values)
        reject_rows(CONTROL.argument, is_bad, "missing or infinite values", "Drop those rows.")
    factors = [_read_controls(table.iloc[:, [k]]) for k in positions if k not in numbers]
    if not factors:
        factors = [Labelled(np.zeros(n_rows, dtype=int), [ALL_ROWS])]
    levels, *others = sorted(factors, key=lambda each: -len(each.labels))
    n_columns = len(numbers) + sum(len(each.labels) for each in others)
    if n_columns > MAX_COVARIATES:
        raise ValueError(
            f"Besides its largest column, control_features has {n_columns:,} levels and "
            f"slopes, and a regression can take {MAX_COVARIATES:,}. Merge rare levels."
        )
    covariates = Covariates(
        np.array(list(numbers.values()), dtype=float).reshape(-1, n_rows).T,
        np.array([each.codes for each in others], dtype=int).reshape(-1, n_rows).T,
    )
    merged = tuple(pair for factor in factors for pair in factor.merged)
    columns = tuple(dict.fromkeys(levels.columns + named_columns(table)))
    levels = levels._replace(merged=merged, columns=columns)
    if n_columns == 0:
        return levels, None
    return levels, covariates


def _read_controls(table: pd.DataFrame) -> Labelled:
    """Encode the crossed levels of these controls, and refuse a column that looks continuous.

    A level of one row is no fault: it is compared with nobody, and so counts for nothing.
    """
    for name, column in numeric_columns(table):
        codes, distinct = pd.factorize(column)
        has_many_fractions = has_fractions(column) and len(distinct) > _MOST_FRACTIONAL_LEVELS
        if _is_continuous(codes, len(distinct)) or has_many_fractions:
            raise ValueError(
                f"The column {name!r} of control_features looks continuous: it holds "
                f"{len(distinct)} distinct numbers. Groups are compared within each level, so bin "
                "it, or pass Grouping(over_controls='regression'). If these are codes, convert "
                "them to text."
            )
    return factorize(table, CONTROL)
