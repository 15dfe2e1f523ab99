"""Estimate the served model's gaps on new rows, from copies of it that each left out a fold.

These are the method's "copies" and "quirks", which `measure(w)` needs for trees and networks.
"""

from collections.abc import Sequence

import numpy as np

from fairipm._train.budget.constraint import Constraint
from fairipm._train.budget.position import Position

# More folds would be more like the model that is served, and each costs nearly a whole fit.
N_FOLDS = 3
# The served model has more rows than a fold's copy, and may memorise this much less of each.
LESS_MEMORISED = 0.5


def unseen_and_seen(
    folds: np.ndarray, outputs: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Take each row's output from the copy that left it out, and from a copy that did not.

    `outputs` has the output of each fold's copy. Rows run along the last axis.
    """
    unseen = np.empty_like(outputs[0])
    seen = np.empty_like(outputs[0])
    for fold, output in enumerate(outputs):
        np.copyto(unseen, output, where=folds == fold)
        np.copyto(seen, output, where=folds == (fold + 1) % len(outputs))
    return unseen, seen


def served_quirks(
    constraint: Constraint, unseen: Position, seen: np.ndarray, served: np.ndarray
) -> np.ndarray:
    """Return what the served model adds to the gaps of the copies.

    Pooled copies average out the quirks of each, such as which tied rows fall above a cut-off. The
    served model's quirks show as a difference from the copies on rows that both have seen. But so
    does memorising less than they do, and only what that cannot explain is counted.
    """
    of_seen = constraint.at(seen)
    difference = unseen.gaps_like(constraint.at(served), of_seen)
    explained = -LESS_MEMORISED * unseen.gaps_like(of_seen, unseen)
    return difference - difference.clip(np.minimum(explained, 0), np.maximum(explained, 0))
