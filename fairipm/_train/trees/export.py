"""Turn the text of trees that were grown from our gradients into a model that stands alone."""

import json
import re
import struct
from collections.abc import Hashable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from fairipm._train.trees.settings import TreeColumns

# The bits of a split's `decision_type`.
_IS_CATEGORICAL = 1
_NAN_GOES_LEFT = 2
_KNOWS_NAN = 8
_WORD_BITS = 32  # a split's set of levels is stored as words of so many bits
_EMPTY_TREE = "num_leaves=1\nnum_cat=0\nleaf_value=0\nshrinkage=1"

Tree = dict[str, str]


class Encoding(NamedTuple):
    """A number for each level of a column, which the trees saw in place of the levels."""

    column: int
    values: np.ndarray  # the last is for a level that is missing or new


class Stage(NamedTuple):
    """A forest as it stood after some rounds."""

    trees: list[str]
    raw: np.ndarray  # on the training rows, with the offset
    losses: list[float]
    penalties: list[float]
    factors: np.ndarray | float = 1.0  # on each tree
    shifts: np.ndarray | float = 0.0  # of each output


class Served(NamedTuple):
    """What the finished model must know besides its trees."""

    columns: TreeColumns
    encodings: dict[int, Encoding]  # by the position at which the trees saw them
    objective: str


def trees_of(text: str) -> list[str]:
    """Return the text of each tree of a model, without the line that numbers it."""
    body = text[: text.index("\nend of trees\n")]
    return [tree.split("\n", 1)[1].strip() for tree in body.split("\nTree=")[1:]]


def standalone(text: str, trees: list[str], served: Served, scales: Any, shifts: np.ndarray) -> str:
    """Return a model whose raw output is `scales @ trees + shifts`, with the objective's link.

    `text` is any model that was grown on these columns, and lends its header and parameters.
    """
    # The first round has one tree for each output. A callback can ask for a model before it.
    if not trees:
        trees = [_EMPTY_TREE] * len(shifts)
    schema = served.columns.schema
    complete = set(schema.complete)
    header = re.split("\nTree=|\nend of trees\n", text, maxsplit=1)[0]
    sections = [_header(header, served)]
    for index, scale in enumerate(np.broadcast_to(scales, len(trees)).tolist()):
        tree = _parsed(trees[index])
        shift = float(shifts[index]) if index < len(shifts) else 0.0
        _rescale(tree, scale, shift)
        if tree["num_leaves"] != "1":
            _reroute(tree, served, complete)
        sections.append(f"Tree={index}\n{_written(tree)}\n")
    categories = json.dumps([labels for labels in schema.categories if labels is not None])
    footer = f"{_parameters(text, served)}pandas_categorical:{categories}\n"
    return "\n".join([*sections, "end of trees", footer])


def _parameters(text: str, served: Served) -> str:
    """Return a model's section of parameters, as it applies to the finished model."""
    parameters = text[text.rindex("\nparameters:\n") : text.rindex("pandas_categorical:")]
    objective = served.objective.split()[0]
    parameters = re.sub(r"(?m)^\[objective: .*", f"[objective: {objective}]", parameters)
    # Whoever serves the model should not inherit the threads that trained it.
    parameters = re.sub(r"(?m)^\[num_threads: .*", "[num_threads: 0]", parameters)
    if served.encodings:  # the lines below speak of the columns that the trees saw
        stale = r"(?m)^\[(\w+_constraints|categorical_feature): .*\n"
        parameters = re.sub(stale, "", parameters)
    return parameters


def _feature_names(names: Sequence[Hashable]) -> list[str]:
    """Replace the characters that the text cannot hold, and keep the names distinct."""
    result: list[str] = []
    taken: set[str] = set()
    for position, given in enumerate(names):
        name = given if isinstance(given, str) else f"Column_{given}"
        name = re.sub(r'[\s\x00-\x1f",:\[\]{}\\=]', "_", name)
        while not name or name in taken:
            name += f"_{position}"
        result.append(name)
        taken.add(name)
    return result


def _header(text: str, served: Served) -> str:
    """Rewrite a model's header for the user's columns and the loss's link."""
    title, lines = text.strip().split("\n", 1)
    header = _parsed(lines)
    n_columns = len(served.columns.names)
    ranges = header["feature_infos"].split()[:n_columns]
    for column, values in served.encodings.values():
        ranges[column] = ":".join(map(str, range(-1, len(values) - 1)))
    header |= {
        "objective": served.objective,
        "max_feature_idx": str(n_columns - 1),
        "feature_names": " ".join(_feature_names(served.columns.names)),
        "feature_infos": " ".join(ranges),
    }
    signs = header.get("monotone_constraints")
    if signs:
        header["monotone_constraints"] = " ".join(signs.split()[:n_columns])
    return f"{title}\n{_written(header)}"


def _parsed(lines: str) -> dict[str, str]:
    return dict(line.split("=", 1) for line in lines.split("\n"))


def _written(fields: dict[str, str]) -> str:
    return "".join(f"{name}={value}\n" for name, value in fields.items())


def _integers(tree: Tree, name: str) -> list[int]:
    return list(map(int, tree.get(name, "").split()))


def _joined(integers: list[int]) -> str:
    return " ".join(map(str, integers))


def _rescale(tree: Tree, scale: float, shift: float) -> None:
    """Multiply a tree's values by `scale`, and add `shift`, in place."""
    if scale != 1 or shift != 0:
        for name in {"leaf_value", "internal_value"} & tree.keys():
            tree[name] = " ".join(repr(float(v) * scale + shift) for v in tree[name].split())


def _reroute(tree: Tree, served: Served, complete: set[int]) -> None:
    """Split on the levels in place of their encodings, and give NaN a way where it has none.

    LightGBM would read that NaN as 0. As in scikit-learn, it goes to the child with more rows.
    `complete` has the columns that had no missing value in training.
    """
    feature = _integers(tree, "split_feature")
    kind = _integers(tree, "decision_type")
    left = _integers(tree, "left_child")
    right = _integers(tree, "right_child")
    thresholds = tree["threshold"].split()
    # A child is a split's position, or ~position for a leaf.
    counts = _integers(tree, "internal_count") + _integers(tree, "leaf_count")[::-1]
    old_sets = _sets_of_levels(tree)
    new_sets: list[list[int]] = []

    for split, column in enumerate(feature):
        left_is_larger = counts[left[split]] >= counts[right[split]]
        if column in served.encodings:
            feature[split], values = served.encodings[column]
            goes_left = values <= float(thresholds[split])
            levels = int.from_bytes(np.packbits(goes_left[:-1], bitorder="little").data, "little")
            nan_goes_left = bool(goes_left[-1])
        elif kind[split] & _IS_CATEGORICAL:
            levels = _from_words(old_sets[int(thresholds[split])])
            nan_goes_left = column in complete and left_is_larger
        else:
            if not kind[split] & _KNOWS_NAN:  # LightGBM looks for NaN only in a sample of rows
                kind[split] = _KNOWS_NAN | (_NAN_GOES_LEFT if left_is_larger else 0)
            continue
        # `levels` has a bit for each level that goes left. LightGBM sends a missing one right.
        n_levels = len(served.columns.schema.categories[feature[split]] or [])
        if nan_goes_left:
            left[split], right[split] = right[split], left[split]
            levels ^= (1 << n_levels) - 1
        kind[split] = _IS_CATEGORICAL | _KNOWS_NAN
        thresholds[split] = str(len(new_sets))
        new_sets.append(_to_words(levels, n_levels))

    tree["split_feature"] = _joined(feature)
    tree["decision_type"] = _joined(kind)
    tree["left_child"] = _joined(left)
    tree["right_child"] = _joined(right)
    if new_sets:
        tree["cat_boundaries"] = _joined([0, *accumulate(map(len, new_sets))])
        tree["cat_threshold"] = _joined([word for words in new_sets for word in words])
    tree["threshold"] = " ".join(thresholds)
    tree["num_cat"] = str(len(new_sets))


def _sets_of_levels(tree: Tree) -> list[list[int]]:
    """Return the words of each set of levels. A categorical split's threshold names its set."""
    words = _integers(tree, "cat_threshold")
    return [words[start:stop] for start, stop in pairwise(_integers(tree, "cat_boundaries"))]


def _from_words(words: list[int]) -> int:
    return sum(word << (_WORD_BITS * position) for position, word in enumerate(words))


def _to_words(levels: int, n_levels: int) -> list[int]:
    n_words = n_levels // _WORD_BITS + 1
    data = levels.to_bytes(_WORD_BITS // 8 * n_words, "little")
    return list(struct.unpack(f"<{n_words}I", data))
