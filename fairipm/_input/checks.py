"""Check the arguments that estimators, metrics and searches share, in any library's container."""

import math
import re
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from decimal import Decimal
from itertools import combinations
from numbers import Integral, Real
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype
from scipy import sparse, stats
from sklearn.utils.validation import column_or_1d

from fairipm._core.sklearn import indexed
from fairipm._input.labels import absent_from, positions_among, respelled, spelled_as

# More distinct whole numbers than this are taken for a count or a score, not for class labels.
MOST_CLASSES = 20
# `runs_against` thins the rows to about the first number, and gives no verdict under the second.
_MOST_RANKED_ROWS = 50_000
_FEWEST_RANKED_ROWS = 10
# A slope of ranks counts as falling if it is below this by so many standard errors.
_FALLING_SLOPE = -0.05
_STANDARD_ERRORS = 3
# Scores give themselves away in so many rows, which saves a pass over all the others.
_FIRST_ROWS = 1000
# pandas gives these names to the contents of a column of dates or times.
_TIMES = ("date", "datetime", "datetime64", "time", "timedelta", "timedelta64", "period")
_NUMBER_AS_TEXT = re.compile(r"\s*[-+(]?[$€£]?\s*[-+]?\.?\d[\d,. ]*([eE][-+]?\d+)?\s*[%)$€£]?\s*")
# Each size argument has a largest value. These lie above real use, and turn a slip of the finger
# into an error before it fills the memory or runs for days. docs/inputs.md lists them.
LARGEST_SIZES = {
    "batch_size": 10**7,
    "bins": 10**6,
    "cv": 1000,
    "fairness_weights": 500,
    "hidden_layer_sizes": 2**15,
    "max_bins": 10**4,
    "max_iter": 10**7,
    "max_leaf_nodes": 2**17,
    "n_groups": 10**4,
    "n_resamples": 10**5,
    "n_samples": 10**8,
    "n_strata": 1000,
}


def to_pandas(values: Any) -> Any:
    """Convert any library's frame or series to pandas, and return anything else as it is.

    The names, each column's own type and the order of categories are kept.
    """
    if isinstance(values, pd.Series):
        return _decoded(values)
    if isinstance(values, pd.DataFrame):
        if not any(isinstance(dtype, pd.ArrowDtype) for dtype in values.dtypes):
            return values
        return pd.concat([_decoded(column) for _, column in values.items()], axis=1)
    wrapped = nw.from_native(values, allow_series=True, pass_through=True)
    if isinstance(wrapped, nw.LazyFrame):
        raise ValueError("A lazy frame holds no rows yet. Collect it first.")
    if isinstance(wrapped, nw.DataFrame):
        # This goes column by column, since polars needs pyarrow to convert a whole frame.
        return pd.DataFrame({column.name: _values_of(column) for column in wrapped.iter_columns()})
    if isinstance(wrapped, nw.Series):
        return pd.Series(_values_of(wrapped), name=wrapped.name or None)
    # narwhals does not wrap Arrow's record batches and plain arrays.
    return values.to_pandas() if hasattr(values, "to_pandas") else values


def _decoded(column: pd.Series) -> pd.Series:
    """Turn a column that holds an Arrow dictionary into a categorical."""
    if not isinstance(column.dtype, pd.ArrowDtype):
        return column
    wrapped = nw.from_native(column.rename(None), series_only=True)
    if wrapped.dtype != nw.Categorical:
        return column
    return pd.Series(wrapped.to_arrow().to_pandas().array, column.index, name=column.name)


def _values_of(column: nw.Series) -> Any:
    """Return the values of another library's column, in a container that pandas takes."""
    if isinstance(column.dtype, nw.Enum):
        return pd.Categorical(column.to_list(), column.dtype.categories, ordered=True)
    if column.implementation.is_pyarrow():  # narwhals would read a dictionary's null as a category
        return column.to_arrow().to_pandas().array
    if not column.implementation.is_polars():
        return column.to_pandas().array
    if column.dtype == nw.Categorical:
        return pd.Categorical(column.to_list())
    if column.dtype.is_nested():
        return pd.Series(column.to_list(), dtype=object)
    return column.to_numpy()


def count_rows(values: Any) -> int:
    if hasattr(values, "shape"):
        return values.shape[0]
    return len(values if hasattr(values, "__len__") else np.asarray(values))


def take_rows(values: Any, rows: np.ndarray) -> Any:
    """Return the rows at these positions in the same kind of container, which a model may need."""
    if values is None:
        return None
    if type(values).__module__.startswith("pyarrow"):  # Arrow cannot take rows of every type
        values = to_pandas(values)
    if not isinstance(values, pd.DataFrame | pd.Series):
        wrapped = nw.from_native(values, allow_series=True, pass_through=True)
        if isinstance(wrapped, nw.DataFrame | nw.Series):
            return wrapped[rows].to_native()
    if sparse.issparse(values):
        values = values.tocsr()
    return indexed(values, rows)


def column_names(table: Any) -> list[Hashable]:
    """Return the names of a pandas frame's columns, or the positions of a matrix's."""
    return list(table.columns if isinstance(table, pd.DataFrame) else range(table.shape[1]))


def as_mapping(value: Any) -> Any:
    """Read a series by its index, as a dict is read, and never by position."""
    return value.to_dict() if isinstance(value, pd.Series) else value


def check_option(name: str, value: Any, options: Collection[Any]) -> None:
    if value not in list(options):
        raise ValueError(f"{name} must be one of {list(options)}; got {value!r}.")


def check_number(
    name: str, value: object, *, low: float = 0, strict: bool = False, also: str | None = None
) -> None:
    """Require a finite number from `low` up (above it if `strict`), or the string `also`."""
    if isinstance(value, str) and value == also:
        return
    number = float(value) if isinstance(value, Real) else math.nan
    if not math.isfinite(number) or number < low or (strict and number == low):
        bound = f"above {low}" if strict else f"of at least {low}"
        other = f" or {also!r}" if also else ""
        raise ValueError(f"{name} must be a finite number {bound}{other}; got {value!r}.")


def check_share(name: str, value: object) -> None:
    """Require a number strictly between 0 and 1."""
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise ValueError(f"{name} must be a number above 0 and below 1; got {value!r}.")


def check_count(name: str, value: object, *, low: int = 1, also: str | None = None) -> None:
    """Require an integer from `low` up to its limit, or the string `also`."""
    if isinstance(value, str) and value == also:
        return
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < low:
        other = f" or {also!r}" if also else ""
        raise ValueError(f"{name} must be an integer of at least {low}{other}; got {value!r}.")
    if int(value) > LARGEST_SIZES.get(name, math.inf):
        raise ValueError(f"{name} must be at most {LARGEST_SIZES[name]:,}; got {int(value):,}.")


def check_length(name: str, length: int, n_rows: int) -> None:
    if length != n_rows:
        raise ValueError(
            f"{name} has {length} rows, but the data has {n_rows}: the lengths are inconsistent. "
            f"Pass one value a row, and split or filter {name} together with the data."
        )


def reject_rows(name: str, bad: np.ndarray, cause: str, remedy: str) -> None:
    """Raise if any row is flagged in `bad`, saying how many are and where the first is."""
    if bad.any():
        rows = np.flatnonzero(bad.reshape(len(bad), -1).any(axis=1))
        raise ValueError(
            f"{name} contains {cause} in {len(rows)} row(s), the first at position {rows[0]}. "
            f"{remedy}"
        )


def as_array(values: Any) -> np.ndarray:
    """Convert to NumPy, with numbers numeric, each label spelled one way, and blanks missing."""
    if isinstance(values, list | tuple):
        # Left to infer the type, NumPy would spell the NaN in ["a", nan] as "nan".
        array = np.array(values, dtype=object)
    elif isinstance(values, np.ma.MaskedArray):
        array = np.ma.filled(values.astype(object), np.nan)
    else:
        array = np.asarray(to_pandas(values))
    if array.dtype.kind == "T":  # NumPy's variable-width text, which pandas does not know
        array = array.astype(object)
    if _is_column_with_text(array):
        array = respelled(array.ravel()).reshape(array.shape)
    if array.dtype == object and not pd.isna(array).any():
        kind = infer_dtype(array.ravel())
        if kind in ("integer", "boolean"):
            return np.array(array.tolist())
        if array.size and are_numbers(array.ravel()):
            return array.astype(float)
    return array


def _is_column_with_text(array: np.ndarray) -> bool:
    is_column = array.ndim > 0 and array.shape[1:] in ((), (1,))
    if not is_column or array.dtype.kind not in "OU":
        return False
    return any(isinstance(value, str) for value in array.flat)


def check_values(name: str, values: Any) -> np.ndarray:
    """Return labels, targets, scores or weights as an array with nothing missing or infinite."""
    array = as_array(values)
    if array.ndim == 0 or len(array) == 0:
        raise ValueError(f"{name} must be an array with at least one row; got {values!r}.")
    bad = ~np.isfinite(array) if array.dtype.kind == "f" else pd.isna(array)
    cause = "NaN, infinity, blanks or missing values"
    reject_rows(name, bad, cause, "Drop those rows or fill them in.")
    return array[:, 0] if array.shape[1:] == (1,) else array


def check_target(y: Any, n_rows: int, owner: str) -> np.ndarray:
    if y is None:
        raise ValueError(f"{owner} requires y to be passed, but the target y is None.")
    y = check_values("y", column_or_1d(as_array(y), warn=True))
    check_length("y", len(y), n_rows)
    return y


def as_classes(y: Any, classes: list[Any]) -> np.ndarray:
    """Spell outcomes as a model's classes are. They may add a class, but not replace one."""
    y = spelled_as(check_values("y_true", y).ravel(), classes)
    found = pd.unique(y).tolist()
    if absent_from(found, classes) and absent_from(classes, found):
        raise ValueError(
            f"The outcomes are {quoted(found)}, but the model's classes are {quoted(classes)}. "
            "Code the outcomes as they were for training."
        )
    return y


def check_weights(sample_weight: Any, n_rows: int | None) -> np.ndarray | None:
    """Return the weights as floats, or None if they are absent or all equal."""
    if sample_weight is None:
        return None
    weights = check_values("sample_weight", sample_weight)
    if weights.ndim != 1 or weights.dtype.kind not in "biuf":
        raise ValueError(
            "sample_weight must hold one number a row; "
            f"got shape {weights.shape} and dtype {weights.dtype}."
        )
    if n_rows is not None:
        check_length("sample_weight", len(weights), n_rows)
    reject_rows("sample_weight", weights < 0, "negative values", "Use 0 to leave a row out.")
    if not weights.any():
        raise ValueError("sample_weight is all zero. Give some rows a weight above zero.")
    if (weights == weights[0]).all():
        return None
    # Scaling by a power of two rules out overflow and keeps sums of whole weights exact.
    weights = weights.astype(float)
    _, exponent = np.frexp(weights.max())
    return np.ldexp(weights, -exponent)


def with_class_weights(
    class_weight: Any, classes: list[Any], target: np.ndarray, weights: np.ndarray | None
) -> np.ndarray | None:
    """Multiply each row's weight by its class's. `target` holds positions among the classes."""
    if class_weight is None:
        return weights
    class_weight = as_mapping(class_weight)
    if isinstance(class_weight, Mapping):
        factors = _factors_of_classes(class_weight, classes)
    elif isinstance(class_weight, str) and class_weight == "balanced":
        factors = 1 / np.maximum(np.bincount(target, weights), 1e-300)
    else:
        raise ValueError(f"class_weight must be a dict, 'balanced' or None; got {class_weight!r}.")
    products = factors[target] if weights is None else factors[target] * weights
    return check_weights(products, None)


def _factors_of_classes(class_weight: Mapping[Any, Any], classes: list[Any]) -> np.ndarray:
    """Return each class's weight, which is 1 if the mapping leaves the class out."""
    positions = positions_among(list(class_weight), classes)
    names_another_class = (positions < 0).any()
    leaves_a_class_out = len(set(positions) - {-1}) < len(classes)
    if names_another_class and leaves_a_class_out:
        raise ValueError(
            f"class_weight names {quoted(class_weight)}, but the classes are {quoted(classes)}."
        )
    factors = np.ones(len(classes))
    for position, factor in zip(positions, class_weight.values(), strict=True):
        check_number("Each class_weight", factor, strict=True)
        if position >= 0:
            factors[position] = factor
    return factors


def check_no_times(X: Any) -> None:
    """Refuse dates and durations, which would convert to counts of an arbitrary unit."""
    remedy = "Drop them, or encode them as numbers, like age in days."
    if isinstance(X, np.ndarray) and X.dtype.kind in "mM":
        raise ValueError(f"X has dates or times. {remedy}")
    if isinstance(X, pd.DataFrame):
        names = [name for name, column in X.items() if _holds_times(column)]
        if names:
            raise ValueError(
                f"X has the non-numeric column(s) {quoted(names)}, of dates or times. {remedy}"
            )


def _holds_times(column: pd.Series) -> bool:
    return column.dtype.kind in "mM" or infer_dtype(column) in _TIMES


def effective_size(weights: np.ndarray | None, n_rows: int) -> float:
    """Return the number of equally weighted rows that carry as much information (Kish's)."""
    return n_rows if weights is None else float(weights.sum() ** 2 / (weights @ weights))


def as_shares(weights: np.ndarray | None, n_rows: int) -> np.ndarray:
    """Return each row's share of the total weight."""
    return np.full(n_rows, 1 / n_rows) if weights is None else weights / weights.sum()


def check_alignment(**arguments: Any) -> None:
    """Refuse pandas arguments that would pair up differently by label and by position."""
    for name, value in list(arguments.items()):
        if isinstance(value, Mapping):
            arguments |= {f"{name}[{key!r}]": column for key, column in value.items()}
    indexes = [
        (name, value.index)
        for name, value in arguments.items()
        if isinstance(value, pd.Series | pd.DataFrame)
    ]
    for (name_a, a), (name_b, b) in combinations(indexes, 2):
        if _seem_reordered(a, b):
            raise ValueError(
                f"{name_a} and {name_b} have index labels in common, but in another order, so one "
                f"may have been re-sorted. Use {name_b}.loc[{name_a}.index] to match rows by "
                f"label, or {name_b}.to_numpy() to match them by position."
            )


def _seem_reordered(a: pd.Index, b: pd.Index) -> bool:
    """Tell whether two indexes seem to label the same rows, but in different orders."""
    if len(a) != len(b) or a.nlevels != b.nlevels or a.equals(b):
        return False
    is_shared = a.isin(b)
    if is_shared.all() and b.isin(a).all():
        return True
    # A fold cut from re-sorted data shares only some labels. So does a reset index, which says
    # nothing about its rows.
    positions = pd.RangeIndex(len(a))
    is_reset = a.equals(positions) or b.equals(positions)
    return is_shared.any() and not is_reset


def runs_against(scores: np.ndarray, other: np.ndarray) -> bool:
    """Tell whether scores fall as the other values rise, clearly and by more than a little."""
    step = 1 + len(scores) // _MOST_RANKED_ROWS
    other_ranks = stats.rankdata(other[::step])
    score_ranks = stats.rankdata(scores[::step])
    n_rows = len(other_ranks)
    if n_rows < _FEWEST_RANKED_ROWS or np.ptp(other_ranks) == 0:
        return False
    # Against two classes, this slope is 2 AUC - 1, however rare one of them is.
    slope = np.cov(other_ranks, score_ranks)[0, 1] / other_ranks.var(ddof=1)
    noise = _STANDARD_ERRORS * score_ranks.std() / other_ranks.std() / np.sqrt(n_rows)
    return bool(slope + noise < _FALLING_SLOPE)


def few_whole_numbers(values: np.ndarray) -> set[float] | None:
    """Return the distinct numbers in `values` if they could be class labels."""
    for part in values[:_FIRST_ROWS], values:
        distinct = pd.unique(part).astype(float)
        if len(distinct) > MOST_CLASSES or (distinct % 1).any():
            return None
    return set(distinct)


def make_rng(random_state: Any) -> np.random.Generator:
    """Accept what scikit-learn accepts as `random_state`, and a NumPy Generator."""
    if random_state is None or isinstance(random_state, np.random.RandomState):
        # None follows numpy.random.seed, as in scikit-learn.
        source = np.random if random_state is None else random_state
        random_state = source.randint(2**31 - 1)
    elif not isinstance(random_state, np.random.Generator):
        check_count("random_state", random_state, low=0)
    return np.random.default_rng(random_state)


def listed(items: Sequence[Any], most: int = 6, total: int | None = None) -> str:
    """Join the first few items for a message. `total` counts them, if only some are given."""
    total = len(items) if total is None else total
    rest = f" and {total - most} more" if total > most else ""
    return ", ".join(map(str, items[:most])) + rest


def quoted(items: Iterable[Any], most: int = 6) -> str:
    """Join the first few labels for a message, as they would be typed."""
    if not isinstance(items, list):
        items = list(items)
    return listed([repr(item) for item in items[:most]], most, total=len(items))


def numeric_columns(table: pd.DataFrame) -> list[tuple[Hashable, np.ndarray]]:
    """Return the name and the floats of each column of numbers, whatever type holds them."""
    return [
        (name, column.to_numpy(float, na_value=np.nan))
        for name, column in table.items()
        if are_numbers(column)
    ]


def are_numbers(values: pd.Series | np.ndarray) -> bool:
    """Tell whether all the values that are not missing are numbers, even of several types.

    A column of True and False does not count as numbers.
    """
    kind = infer_dtype(values)
    if kind.startswith("mixed"):
        return all(isinstance(each, Real | Decimal) for each in values[pd.notna(values)])
    return kind in ("integer", "floating", "decimal")


def looks_like_number(label: object) -> bool:
    """Tell whether text is a number as people write one, such as "$67,349" or "14.65%"."""
    return _NUMBER_AS_TEXT.fullmatch(str(label)) is not None


def has_fractions(numbers: np.ndarray) -> bool:
    return bool((numbers > np.floor(numbers)).any())
