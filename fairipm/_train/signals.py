"""What a column can say of the groups, in the form in which it says something of the outcome."""

from collections.abc import Iterator

import numpy as np

from fairipm._data.terms import Terms
from fairipm._objective.losses import Signal

_MOST_GROUP_SIGNALS = 8  # only so many of an attribute's groups get a signal


def group_signals(terms: Terms) -> Iterator[Signal]:
    """Yield for the largest groups each row's membership, less what is usual in its block."""
    plain = terms if terms.unadjusted is None else terms.unadjusted
    is_known = (terms.attribute.codes >= 0) & (terms.stratum >= 0)
    weights = 1.0 if terms.weights is None else terms.weights / terms.weights.mean()
    masses = is_known * weights
    block = terms.block
    n_signals = 1 if terms.n_groups == 2 else _MOST_GROUP_SIGNALS  # one of two implies the other
    largest_first = np.argsort(-plain.size.sum(axis=0), kind="stable")
    for group in largest_first[:n_signals]:
        members = terms.chance_of(group)
        usual = np.bincount(block, masses * members) / np.bincount(block, masses).clip(1e-300)
        yield Signal(masses * (members - usual[block]), masses)
