"""What a column can say of the groups, in the form in which it says something of the outcome."""

from collections.abc import Iterator

import numpy as np

from fairipm._data.terms import Terms
from fairipm._objective.losses import Signal

_MOST_GROUP_SIGNALS = 8  # of one attribute whose shares are given, the largest first


def group_signals(terms: Terms) -> Iterator[Signal]:
    plain = terms.unadjusted or terms
    is_known = (terms.attribute.codes >= 0) & (terms.stratum >= 0)
    masses = is_known * (1.0 if terms.weights is None else terms.weights / terms.weights.mean())
    block = terms.block
    n_given = 1 if terms.n_groups == 2 else _MOST_GROUP_SIGNALS
    for group in np.argsort(-plain.size.sum(axis=0), kind="stable")[:n_given]:
        members = terms.chance_of(group)
        usual = np.bincount(block, masses * members) / np.bincount(block, masses).clip(1e-300)
        yield Signal(masses * (members - usual[block]), masses)
