"""Move predictions toward the groups' Wasserstein barycenter. It needs the group to predict."""

import numpy as np

from benchmarks.peers import base_model


def frontier(train, test, regression, trees):
    base = base_model(trees, regression).fit(train.X, train.y)
    seen, raw = base.predict(train.X), base.predict(test.X)
    levels = np.linspace(0, 1, 1001)
    quantiles = np.array([np.quantile(seen[train.group == g], levels) for g in (0, 1)])
    barycenter = np.bincount(train.group) / len(seen) @ quantiles
    matched = np.choose(test.group, [np.interp(raw, own, barycenter) for own in quantiles])
    for share in np.linspace(0, 1, 11):
        yield raw + share * (matched - raw), None
