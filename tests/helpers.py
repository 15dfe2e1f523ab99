"""Small data sets, and naive implementations to test against."""

import itertools
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np

from fairipm import FairClassifier, FairRegressor, metrics

ESTIMATORS = [FairClassifier, FairRegressor]
METRICS = {
    name: getattr(metrics, f"{name}_unfairness")
    for name in ("kolmogorov", "wasserstein", "lp", "kernel", "total_variation")
}


def toy(n=400, seed=0, shares=(0.6, 0.4)):
    """Return X, a real target, a 0/1 target and groups. The first column gives the group away."""
    rng = np.random.default_rng(seed)
    group = rng.choice(len(shares), n, p=shares)
    X = rng.normal(size=(n, 4))
    X[:, 0] += 1.5 * (group - group.mean())
    value = X[:, 0] + X[:, 1] + 0.5 * rng.normal(size=n)
    return X, value, (value > 0).astype(int), group


def toy_for(kind, **options):
    X, value, label, group = toy(**options)
    return X, label if kind is FairClassifier else value, group


def scores(model, X):
    return model.predict_proba(X)[:, 1] if hasattr(model, "predict_proba") else model.predict(X)


def gram(a, b, kernel, bandwidth, xp=np):
    gap = xp.abs(a[:, None] - b[None, :])
    if kernel == "linear":
        return a[:, None] * b[None, :]
    if kernel == "energy":
        return xp.abs(a)[:, None] + xp.abs(b)[None, :] - gap
    return xp.exp(-gap / bandwidth if kernel == "laplacian" else -(gap**2) / (2 * bandwidth**2))


def plug_in(a, b, kernel, bandwidth, wa=None, wb=None, xp=np):
    """The squared kernel distance between two weighted samples."""
    wa, wb = (np.ones(len(s)) if w is None else w for s, w in [(a, wa), (b, wb)])
    signed, both = np.concatenate([wa / wa.sum(), -wb / wb.sum()]), xp.concatenate([a, b])
    return signed @ gram(both, both, kernel, bandwidth, xp) @ signed


def full_objective(w, X, y, cells, n_groups, weights, kernel, by_loss, lam):
    """A linear regressor's objective on a whole weighted data set."""
    prediction = X @ w
    loss = (prediction - y) ** 2
    quantity = loss if by_loss else prediction
    strata = []
    for stratum in np.unique(cells[cells >= 0] // n_groups):
        members = [cells == c for c in np.unique(cells) if c // n_groups == stratum]
        pairs = [
            plug_in(quantity[a], quantity[b], kernel, 0.7, weights[a], weights[b], jnp)
            for a, b in itertools.combinations(members, 2)
        ]
        strata += [sum(pairs) / len(pairs)] if pairs else []
    return loss @ weights / weights.sum() + lam * sum(strata) / len(strata)


@contextmanager
def compilations():
    """Collect an entry for each program that XLA compiles."""
    seen = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
