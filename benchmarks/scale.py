"""Time and peak memory as the data grows. Each case runs in a process of its own, on Linux."""

import json
import re
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import lightgbm
import numpy as np
from scipy import sparse

from benchmarks.measure import timed
from fairipm import FairBoostingClassifier, FairClassifier, FairnessWarning
from fairipm.metrics import make_fairness_scorer

RULE = {"max_unfairness": 0.2, "metric": make_fairness_scorer("ratio", selection_rate=(0.3, 0.6))}
TREES = {"max_iter": 100, "max_leaf_nodes": 31}
MODELS = {
    "LightGBM": lightgbm.LGBMClassifier(verbose=-1),
    "Trees, by λ": FairBoostingClassifier(3, **TREES),
    "Trees, to a rule": FairBoostingClassifier(**RULE, **TREES),
    "Scorecard, to a rule": FairClassifier(**RULE, hidden_layer_sizes=(), max_bins=8),
    "MLP, by λ": FairClassifier(3),
    "MLP, by λ, 100,000 sparse columns": FairClassifier(3),
}
SIZES = (30_000, 2), (300_000, 2), (300_000, 64)  # rows and groups


def make_data(n_rows, n_groups, is_sparse):
    """A row has 20 values, and its group follows one of them."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_rows, 20), dtype=np.float32)
    y = X[:, :5].sum(axis=1) + rng.logistic(size=n_rows) > 0
    groups = (X[:, 0] + rng.normal(size=n_rows)).argsort().argsort() * n_groups // n_rows
    if is_sparse:
        columns = rng.integers(5000, size=X.shape) + np.arange(0, 10**5, 5000)
        X = sparse.csr_array((X.ravel(), columns.ravel(), np.arange(0, X.size + 1, 20)))
    return X, y, groups


def peak_memory():
    # Not getrusage, whose peak a new process inherits from its parent.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def measure(name, n_rows, n_groups):
    X, y, groups = make_data(n_rows, n_groups, "sparse" in name)
    metadata = {} if name == "LightGBM" else {"sensitive_features": groups}
    with warnings.catch_warnings(action="ignore", category=FairnessWarning):
        seconds = timed(partial(MODELS[name].set_params(random_state=0).fit, X, y, **metadata))
    return f"{seconds:.1f} s, {peak_memory() / 1e9:.2f} GB"


def run(output):
    rows = []
    for name in list(MODELS)[: 2 if output.quick else None]:
        rows.append({"Model": name})
        for size in [(3000, 2)] if output.quick else SIZES:
            command = [sys.executable, "-m", __name__, json.dumps([name, *size])]
            rows[-1]["{:,} rows, {} groups".format(*size)] = subprocess.check_output(
                command, text=True
            ).strip()
    output.table("scale", rows, timed=True)


if __name__ == "__main__":
    print(measure(*json.loads(sys.argv[1])))
