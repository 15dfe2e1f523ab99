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
from fairipm._input.checks import (
    check_length,
    has_fractions,
    listed,
    numeric_columns,
    quoted,
    reject_rows,
    to_pandas,
)
from fairipm._input.labels import (
    Codes,
    Labelled,
    label_array,
    plain,
    positions_among,
    read_labels,
    sorted_order,
    spelling,
)

MAX_GROUPS = 256
MAX_LEVELS, MAX_COVARIATES = 10_000, 3000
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
    cases: Codes = "refused"


SENSITIVE = Role("sensitive_features")
CONTROL = Role("control_features", "levels", MAX_LEVELS, _OWN_LEVEL)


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
        array = array.astype(object) if array.dtype.kind == "T" else array
        table = pd.DataFrame(array)
    if table.empty:
        raise ValueError(f"{name} is empty; it must hold one value or several a row.")
    if n_rows is not None:
        check_length(name, len(table), n_rows)
    return table


def _one_column(values: Any, key: Hashable, name: str, n_rows: int | None) -> Any:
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
    first, *others = (_factorize_column(c, role, allow_missing) for _, c in table.items())
    names = named_columns(table)
    if not others:
        return first._replace(columns=names)
    codes, labels = first.codes, [(label,) for label in first.labels]
    for other in others:
        width, known = len(other.labels), (codes >= 0) & (other.codes >= 0)
        codes = np.where(known, codes * width + other.codes, -1)
        codes[known], present = pd.factorize(codes[known], sort=True)
        if len(present) > role.most:
            raise _too_many(role, len(present), len(codes))
        labels = [(*labels[code // width], other.labels[code % width]) for code in present]
    return Labelled(codes, labels, sum((each.merged for each in others), first.merged), names)


def named_columns(table: pd.DataFrame) -> tuple[str, ...]:
    return tuple(str(name) for name in table.columns if isinstance(name, str) and name)


def check_not_continuous(attribute: "Attribute") -> None:
    if _is_continuous(attribute.codes, len(attribute.labels)):
        raise _too_many(SENSITIVE, len(attribute.labels), int((attribute.codes >= 0).sum()))


def _is_continuous(codes: np.ndarray, n_labels: int) -> bool:
    """Tell whether about every row of a whole sample has a label of its own."""
    return n_labels > max(10, np.count_nonzero(codes >= 0) / 2)


def _factorize_column(column: pd.Series, role: Role, allow_missing: bool) -> Labelled:
    is_declared = isinstance(column.dtype, pd.CategoricalDtype)
    try:
        codes, found, merged, _ = read_labels(column, "apart" if is_declared else role.cases)
    except TypeError as error:
        raise ValueError(
            f"{role.argument} must hold one label in each row and column, but holds a list or the "
            f"like ({error}). Give each attribute a column, or join each list into one text."
        ) from None
    if len(found) > role.most:
        raise _too_many(role, len(found), len(column))
    order, cause = sorted_order(found), "missing values (NaN, None, blank or a mark such as '?')"
    if role is SENSITIVE and _may_mark_missing(column, found):
        raise ValueError(
            "sensitive_features holds the code -1, which pandas gives to a missing value, but "
            "which may be a real group. If it is missing, replace it with NaN, and pass "
            "Grouping(missing='ignore'). If it is a group, pass it as text or a categorical."
        )
    new_codes = np.full(len(found) + 1, -1)  # the last entry serves code -1
    new_codes[order] = np.arange(len(order))
    codes, labels = new_codes[codes], [plain(found[code]) for code in order]
    if not allow_missing:
        reject_rows(role.argument, codes < 0, cause, role.if_missing)
    if odd := [label for label in labels if spelling(label) in _PLACEHOLDERS]:
        warn(
            f"{role.argument} holds {quoted(odd)}, which may stand for a missing value, but is "
            f"taken as one of the {role.noun}. Replace it with NaN if the value is missing, or "
            "with a name such as 'unknown' to keep it."
        )
    return Labelled(codes, labels, merged)


def _may_mark_missing(column: pd.Series, labels: list[Any]) -> bool:
    """pandas counts its codes from 0, and gives -1 to a missing value. -1 and 1 are two groups."""
    are_numbers = column.dropna().infer_objects().dtype.kind in "if"
    return are_numbers and min(labels, default=0) == -1 and not set(labels) <= {-1, 1}


def _too_many(role: Role, n_labels: int, n_rows: int) -> ValueError:
    return ValueError(
        f"{role.argument} makes {n_labels} {role.noun} out of {n_rows} rows; at most {role.most} "
        f"{role.noun}, of several rows each, can be compared. If it is continuous, such as age, "
        "bin it, e.g. with pandas.qcut(values, 4) or pandas.cut(values, edges)."
        + " Or give it a slope, with Grouping(over_controls='regression')."
        * (role is CONTROL)
    )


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
        controls = self.controls and self.controls._replace(codes=self.controls.codes[rows])
        attributes = [attribute.take(rows) for attribute in self.attributes]
        covariates = self.covariates and self.covariates.take(rows)
        people = None if self.people is None else self.people[rows]
        return EncodedGroups(attributes, controls, self.grouping, covariates, people)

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
    for name, columns, estimated in _sources(table, grouping):
        if estimated is None:
            check_not_probabilities(columns if isinstance(grouping.attributes, dict) else table)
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
        raise ValueError(f"reference names {quoted(unknown)}; the attributes are {quoted(names)}.")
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
    probabilities = read_probabilities(columns, name, allow_missing)
    # A group that no row can belong to is like a categorical's unused level.
    order = [k for k in sorted_order(groups) if probabilities[:, k].any()]
    probabilities, labels = probabilities[:, order], [plain(groups[k]) for k in order]
    if not order:
        return Attribute(name, [], np.full(len(columns), -1))
    codes = np.where(probabilities.any(axis=1), probabilities.argmax(axis=1), -1)
    is_certain = ((probabilities == 0) | (probabilities == 1)).all()
    return Attribute(name, labels, codes, None if is_certain else probabilities)


def _read_covariates(table: pd.DataFrame) -> tuple[Labelled, Covariates | None]:
    """Return the column that has the most levels, and the other controls."""
    n_rows, positions = len(table), range(table.shape[1])
    numbers = dict(numeric_columns(table.set_axis(positions, axis=1)))
    for values in numbers.values():
        is_bad = ~np.isfinite(values)
        reject_rows(CONTROL.argument, is_bad, "missing or infinite values", "Drop those rows.")
    factors = [_read_controls(table.iloc[:, [k]]) for k in positions if k not in numbers]
    by_size = sorted(factors, key=lambda each: -len(each.labels))
    levels, *others = by_size or [Labelled(np.zeros(n_rows, dtype=int), [ALL_ROWS])]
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
    merged = sum((each.merged for each in factors), ())
    columns = tuple(dict.fromkeys(levels.columns + named_columns(table)))
    return levels._replace(merged=merged, columns=columns), covariates if n_columns else None


def _read_controls(table: pd.DataFrame) -> Labelled:
    """Levels of one row are no fault: they are compared with nobody, and so count for nothing."""
    for name, column in numeric_columns(table):
        codes, distinct = pd.factorize(column)
        if _is_continuous(codes, len(distinct)) or (has_fractions(column) and len(distinct) > 20):
            raise ValueError(
                f"The column {name!r} of control_features looks continuous: it holds "
                f"{len(distinct)} distinct numbers. Groups are compared within each level, so bin "
                "it, or pass Grouping(over_controls='regression'). If these are codes, convert "
                "them to text."
            )
    return factorize(table, CONTROL)
