"""When two labels are one, and when a label stands for nothing. All readers of labels ask here."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import compress
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

# A missing value turns into one of these when it is cast to text. The case must match, since
# "Nan" and "NAT" are also names.
_MISSING_AS_TEXT = {"nan", "NaN", "<NA>", "NaT"}
# People and other programs write these for a missing value, and they could be nobody's name.
_MISSING_MARKS = {"", "?", "--", ".", "n/a", "n.a.", "#n/a", "null", "\\n"}
# Unicode files these under letters, marks and symbols, but they show as nothing.
_BLANKS = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0"
    "\U000e0100-\U000e01ef]"
)
_NUMBER = r"(-?(?:inf|\d+(?:\.\d+)?(?:e[-+]?\d+)?))"
_INTERVAL = re.compile(rf"[(\[]{_NUMBER}, {_NUMBER}[)\]]")
# A code in another case is a slip if it has less than this share of the code's rows.
_STRAY_SHARE = 0.05
# These are the ways to treat codes that differ only in case, such as "Aa" and "AA".
Cases = Literal["apart", "refused", "merged"]


class Labelled(NamedTuple):
    """A column of labels, as integer codes."""

    codes: np.ndarray  # a row's position in `labels`, or -1 if its label is missing
    labels: list[Any]
    merged: tuple[tuple[Any, Any], ...] = ()  # each rarer spelling, and the label that took it
    columns: tuple[str, ...] = ()  # the names of those of its columns that have one


def tidy(label: Any) -> Any:
    """Return what is left of a label without its type, outer spaces and invisible marks."""
    if isinstance(label, tuple):
        return tuple(map(tidy, label))
    if isinstance(label, float) and label.is_integer():
        label = int(label)
    text = label.decode(errors="replace") if isinstance(label, bytes) else str(label)
    if not (text.isascii() and text.isprintable()):
        text = " ".join(unicodedata.normalize("NFKC", _BLANKS.sub("", text)).split())
        text = "".join(c for c in text if not unicodedata.category(c).startswith("C"))
    text = " ".join(text.split())
    # With a NaN in the column, pandas writes the band (80, 100] as (80.0, 100.0].
    return re.sub(r"\.0\b", "", text) if _INTERVAL.fullmatch(text) else text


def spelling(label: Any) -> Any:
    """Return the tidy label without its case."""
    if isinstance(label, tuple):
        return tuple(map(spelling, label))
    return tidy(label).casefold()


def ends_of_band(label: Any) -> tuple[float, float] | None:
    """Return the ends of a band from `pandas.cut`, or None if the label is no such band."""
    match = _INTERVAL.fullmatch(str(label))
    if match is None:
        return None
    return float(match[1]), float(match[2])


def _are_one_word(texts: list[Any]) -> bool:
    """Tell "Male" and "MALE" from codes such as "a" and "A", "Aa" and "AA", or "aB" and "Ab"."""
    words = re.findall(r"[^\W\d_]+", " ".join(map(label_text, texts)))
    is_plain = all(word.islower() or word.isupper() or word.istitle() for word in words)
    letters = set("".join(words).casefold())
    return is_plain and len(letters) > 1


def is_missing(label: Any) -> bool:
    if isinstance(label, tuple):
        return any(map(is_missing, label))
    if isinstance(label, str | bytes):
        return label.strip() in _MISSING_AS_TEXT or spelling(label) in _MISSING_MARKS
    return bool(pd.isna(label))


def read_labels(column: Any, cases: Cases = "refused") -> Labelled:
    """Encode a column, in the order of appearance. A label keeps its commonest spelling."""
    codes, uniques = pd.factorize(column)
    found = pd.Index(uniques, tupleize_cols=False).tolist()
    if uniques.dtype.kind in "biufmM":
        return Labelled(codes, found)
    counts = np.bincount(codes + 1, minlength=len(found) + 1)[1:]

    def commonest_then_shortest(code: int) -> tuple[int, int, str]:
        text = str(found[code])
        return -counts[code], len(text), text

    new_codes = np.full(len(found) + 1, -1)  # the last entry serves code -1
    labels: list[Any] = []
    merged = []
    for by_case in _codes_by_spelling(found).values():
        for alike in _codes_of_each_label(by_case, counts, cases):
            kept, *rarer = sorted(alike, key=commonest_then_shortest)
            new_codes[alike] = len(labels)
            labels.append(found[kept])
            merged += [(found[code], found[kept]) for code in rarer]
    return Labelled(new_codes[codes], labels, tuple(merged))


def _codes_by_spelling(found: list[Any]) -> dict[Any, dict[Any, list[int]]]:
    """Return the positions of the values that are not missing, by spelling and then by case."""
    by_spelling: dict[Any, dict[Any, list[int]]] = {}
    for code, label in enumerate(found):
        if not is_missing(label):
            by_case = by_spelling.setdefault(spelling(label), {})
            by_case.setdefault(tidy(label), []).append(code)
    return by_spelling


def _codes_of_each_label(
    by_case: dict[Any, list[int]], counts: np.ndarray, cases: Cases
) -> list[list[int]]:
    """Divide values that differ only in case into labels, and return each label's codes."""
    together = [[code for own in by_case.values() for code in own]]
    if len(by_case) == 1 or cases == "merged" or _are_one_word(list(by_case)):
        return together
    if cases == "apart":
        return list(by_case.values())
    sizes = sorted(counts[own].sum() for own in by_case.values())
    second_largest = sizes[-2]
    if second_largest < _STRAY_SHARE * sum(sizes):
        return together
    raise ValueError(
        f"The labels {', '.join(map(repr, by_case))} differ only in case, and could be one label "
        "or several. If they are one, spell them alike, as with .str.upper(). Otherwise give them "
        "names that differ in more than case or, for groups and controls, pass a categorical."
    )


def respelled(values: np.ndarray) -> np.ndarray:
    """Return a column of text with one spelling for each label, and None for what is missing."""
    codes, labels, merged, _ = read_labels(values)
    if not merged and (codes >= 0).all():
        return values
    return np.fromiter([*labels, None], dtype=object)[codes]


class KnownLabels:
    """Some labels, with tables that find others among them. A table is made when first needed."""

    def __init__(self, labels: Sequence[Any]) -> None:
        self.labels = labels
        self._exact = {label: position for position, label in enumerate(labels)}

    @cached_property
    def kinds(self) -> set[str]:
        return kinds_of(self.labels)

    @cached_property
    def _by_case(self) -> dict[Any, int]:
        return {tidy(label): position for position, label in enumerate(self.labels)}

    @cached_property
    def _by_spelling(self) -> dict[Any, int]:
        return unique_spellings(self.labels)

    def positions(self, labels: Sequence[Any]) -> np.ndarray:
        """Find each label, however it is spelled, or give it -1.

        Where known labels differ only in case, the case must match.
        """
        return np.fromiter(map(self._position, labels), dtype=int)

    def _position(self, label: Any) -> int:
        if label in self._exact:
            return self._exact[label]
        if tidy(label) in self._by_case:
            return self._by_case[tidy(label)]
        return self._by_spelling.get(spelling(label), -1)


def kinds_of(labels: Sequence[Any]) -> set[str]:
    """Return which of "text" and "numbers" are among the labels."""
    return {"text" if isinstance(label, str) else "numbers" for label in labels}


def positions_among(labels: Sequence[Any], known: Sequence[Any]) -> np.ndarray:
    """Return each label's position among the known ones, however it is spelled, or else -1."""
    return KnownLabels(known).positions(labels)


def unique_spellings(known: Sequence[Any]) -> dict[Any, int]:
    """Return the position of each spelling that only one of the labels has."""
    spellings = list(map(spelling, known))
    counts = Counter(spellings)
    return {each: position for position, each in enumerate(spellings) if counts[each] == 1}


def absent_from(labels: Sequence[Any], known: Sequence[Any]) -> list[Any]:
    """Return those of the labels that are not among the known ones."""
    return list(compress(labels, positions_among(labels, known) < 0))


def spelled_as(values: np.ndarray, known: Sequence[Any]) -> np.ndarray:
    """Give a column the spellings of the known labels, such as a model's classes."""
    found = read_labels(values)
    positions = positions_among(found.labels, known)
    labels = [
        label if position < 0 else known[position]
        for label, position in zip(found.labels, positions, strict=True)
    ]
    if labels == found.labels:
        return values
    return pd.Series(labels).to_numpy()[found.codes]


def plain(label: Any) -> Any:
    """Reduce a label to built-in types, so that a saved model needs no pandas object."""
    if isinstance(label, tuple):
        return tuple(map(plain, label))
    if isinstance(label, np.generic):
        label = label.item()
    return label if type(label) in (str, int, float, bool) else str(label)


def sorted_order(values: Sequence[Any]) -> list[int]:
    """Return the positions that sort the values, even if their types are mixed."""
    try:
        return sorted(range(len(values)), key=values.__getitem__)
    except TypeError:
        return sorted(range(len(values)), key=lambda index: repr(plain(values[index])))


def label_array(labels: Sequence[Any]) -> np.ndarray:
    """Return the labels as a flat array, even if they are tuples or of mixed types."""
    if len({type(label) for label in labels}) == 1 and not isinstance(labels[0], tuple):
        return np.array(labels)
    return np.fromiter(labels, dtype=object, count=len(labels))


def label_text(label: Any) -> str:
    """Return a label as a reader should see it."""
    return ", ".join(map(str, label)) if isinstance(label, tuple) else str(label)
