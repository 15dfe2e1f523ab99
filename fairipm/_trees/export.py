"""Turn the text of trees that were grown from our gradients into a model that stands alone."""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

_LEAF = "{}\nnum_leaves=1\nnum_cat=0\nleaf_value=0\nshrinkage=1\n\n"


def standalone(
    text: str,
    objective: str,
    scale: float,
    intercepts: np.ndarray,
    categories: Sequence[list[Any]],
) -> str:
    """Return a model whose raw output is `scale * trees + intercepts`, with the objective's link.

    `categories` lists the labels of each column of categories, in the order of their codes.
    """
    body, footer = text.split("\nend of trees\n", 1)
    header, *trees = body.split("\nTree=")
    # The first round has one tree for each output. A callback can ask for a model before it.
    trees = trees or [_LEAF.format(index) for index in range(len(intercepts))]
    shifts = [*intercepts.tolist(), *[0.0] * (len(trees) - len(intercepts))]
    trees = [_rescaled(tree, scale, shift) for tree, shift in zip(trees, shifts, strict=True)]
    header = header.replace("\nfeature_names=", f"\nobjective={objective}\nfeature_names=", 1)
    footer = re.sub(r"(?m)^\[objective: .*", f"[objective: {objective.split()[0]}]", footer)
    # Whoever serves the model should not inherit the threads that trained it.
    footer = re.sub(r"(?m)^\[num_threads: .*", "[num_threads: 0]", footer)
    footer = footer[: footer.rindex("pandas_categorical:")]
    body = "\nTree=".join([header, *trees])
    return f"{body}\nend of trees\n{footer}pandas_categorical:{json.dumps(list(categories))}\n"


def feature_names(names: Sequence[str]) -> list[str]:
    """Replace the characters that the text cannot hold, and keep the names distinct."""
    result: dict[str, None] = {}
    for position, name in enumerate(names):
        name = re.sub(r'[\s\x00-\x1f",:\[\]{}\\=]', "_", name)
        while not name or name in result:
            name += f"_{position}"
        result[name] = None
    return list(result)


def _rescaled(tree: str, scale: float, shift: float) -> str:
    def line(match: re.Match[str]) -> str:
        return match[1] + " ".join(repr(float(v) * scale + shift) for v in match[2].split())

    if scale == 1 and shift == 0:
        return tree
    return re.sub(r"(?m)^(leaf_value=|internal_value=)(.*)", line, tree)
