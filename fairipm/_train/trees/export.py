"""Turn the text of trees that were grown from our gradients into a model that stands alone."""

import json
import re
import struct
from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from fairipm._train.trees.settings import TreeColumns

# The bits of a split's `decision_type`.
_IS_CATEGORICAL, _NAN_GOES_LEFT, _KNOWS_NAN = 1, 2, 8
_LEAF = "num_leaves=1\nnum_cat=0\nleaf_value=0\nshrinkage=1"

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
    body = text[: text.index("\nend of trees\n")]
    return [tree.split("\n", 1)[1].strip() for tree in body.split("\nTree=")[1:]]


def standalone(text: str, trees: list[str], served: Served, scales: Any, shifts: np.ndarray) -> str:
    """Return a model whose raw output is `scales @ trees + shifts`, with the objective's link.

    `text` is any model that was grown on these columns, and lends its header and parameters.
    """
    # The first round has one tree for each output. A callback can ask for a model before it.
    trees = trees or [_LEAF] * len(shifts)
    parts = [_header(re.split("\nTree=|\nend of trees\n", text, maxsplit=1)[0], served)]
    schema, objective = served.columns.schema, served.objective
    complete = set(schema.complete)
    for index, scale in enumerate(np.broadcast_to(scales, len(trees)).tolist()):
        tree = _parsed(trees[index])
        _rescale(tree, scale, float(shifts[index]) if index < len(shifts) else 0.0)
        if tree["num_leaves"] != "1":
            _reroute(tree, served, complete)
        parts.append(f"Tree={index}\n" + "".join(f"{k}={v}\n" for k, v in tree.items()) + "\n")
    parameters = text[text.rindex("\nparameters:\n") : text.rindex("pandas_categorical:")]
    parameters = re.sub(r"(?m)^\[objective: .*", f"[objective: {objective.split()[0]}]", parameters)
    # Whoever serves the model should not inherit the threads that trained it.
    parameters = re.sub(r"(?m)^\[num_threads: .*", "[num_threads: 0]", parameters)
    if served.encodings:  # these speak of the columns that the trees saw
        stale = r"(?m)^\[(\w+_constraints|categorical_feature): .*\n"
        parameters = re.sub(stale, "", parameters)
    categories = json.dumps([labels for labels in schema.categories if labels is not None])
    return "\n".join([*parts, "end of trees", f"{parameters}pandas_categorical:{categories}\n"])


def _feature_names(names: Sequence[Hashable]) -> list[str]:
    """Replace the characters that the text cannot hold, and keep the names distinct."""
    result: dict[str, None] = {}
    for position, given in enumerate(names):
        name = given if isinstance(given, str) else f"Column_{given}"
        name = re.sub(r'[\s\x00-\x1f",:\[\]{}\\=]', "_", name)
        while not name or name in result:
            name += f"_{position}"
        result[name] = None
    return list(result)


def _header(text: str, served: Served) -> str:
    title, lines = text.strip().split("\n", 1)
    header, n_columns = _parsed(lines), len(served.columns.names)
    ranges = header["feature_infos"].split()[:n_columns]
    for column, values in served.encodings.values():
        ranges[column] = ":".join(map(str, range(-1, len(values) - 1)))
    header |= {
        "objective": served.objective,
        "max_feature_idx": str(n_columns - 1),
        "feature_names": " ".join(_feature_names(served.columns.names)),
        "feature_infos": " ".join(ranges),
    }
    if signs := header.get("monotone_constraints"):
        header["monotone_constraints"] = " ".join(signs.split()[:n_columns])
    return title + "\n" + "".join(f"{name}={value}\n" for name, value in header.items())


def _parsed(lines: str) -> Tree:
    return dict(line.split("=", 1) for line in lines.split("\n"))


def _integers(tree: Tree, name: str) -> list[int]:
    return list(map(int, tree.get(name, "").split()))


def _rescale(tree: Tree, scale: float, shift: float) -> None:
    if scale != 1 or shift != 0:
        for name in {"leaf_value", "internal_value"} & tree.keys():
            tree[name] = " ".join(repr(float(v) * scale + shift) for v in tree[name].split())


def _reroute(tree: Tree, served: Served, complete: set[int]) -> None:
    """Split on the levels in place of their encodings, and give NaN a way where it has none.

    LightGBM would read that NaN as 0. As in scikit-learn, it goes to the child with more rows.
    """
    feature, kind = _integers(tree, "split_feature"), _integers(tree, "decision_type")
    left, right = _integers(tree, "left_child"), _integers(tree, "right_child")
    # A child is a split's position, or ~position for a leaf.
    counts = _integers(tree, "internal_count") + _integers(tree, "leaf_count")[::-1]
    thresholds, sets = tree["threshold"].split(), list[list[int]]()
    bounds, words = _integers(tree, "cat_boundaries"), _integers(tree, "cat_threshold")

    for split, column in enumerate(feature):
        is_larger = counts[left[split]] >= counts[right[split]]
        nan_goes_left = column in complete and is_larger
        if column in served.encodings:
            feature[split], values = served.encodings[column]
            goes_left = values <= float(thresholds[split])
            levels = int.from_bytes(np.packbits(goes_left[:-1], bitorder="little").data, "little")
            nan_goes_left = bool(goes_left[-1])
        elif kind[split] & _IS_CATEGORICAL:
            own = words[bounds[int(thresholds[split])] : bounds[int(thresholds[split]) + 1]]
            levels = sum(word << 32 * place for place, word in enumerate(own))
        else:
            if not kind[split] & _KNOWS_NAN:  # LightGBM looks for NaN only in a sample of rows
                kind[split] = _KNOWS_NAN | (_NAN_GOES_LEFT if is_larger else 0)
            continue
        # `levels` has a bit for each level that goes left. LightGBM sends a missing one right.
        n_levels = len(served.columns.schema.categories[feature[split]] or [])
        if nan_goes_left:
            left[split], right[split] = right[split], left[split]
            levels ^= (1 << n_levels) - 1
        kind[split], thresholds[split] = _IS_CATEGORICAL | _KNOWS_NAN, str(len(sets))
        n_words = n_levels // 32 + 1
        sets.append(list(struct.unpack(f"<{n_words}I", levels.to_bytes(4 * n_words, "little"))))

    lists = {"split_feature": feature, "decision_type": kind}
    lists |= {"left_child": left, "right_child": right}
    if sets:
        lists["cat_boundaries"] = [0, *accumulate(map(len, sets))]
        lists["cat_threshold"] = [word for each in sets for word in each]
    tree |= {name: " ".join(map(str, values)) for name, values in lists.items()}
    tree |= {"threshold": " ".join(thresholds), "num_cat": str(len(sets))}
