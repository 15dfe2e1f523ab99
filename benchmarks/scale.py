"""Time and peak memory as the data grows. Each case runs in a process of its own, on Linux."""

import json
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
from scipy import sparse

from benchmarks.measure import timed
from fairipm import FairBoostingClassifier, FairClassifier


def make_data(n_rows, n_columns, n_groups):
    rng = np.random.default_rng(0)
    if n_columns <= 50:
        X = rng.standard_normal((n_rows, n_columns), dtype=np.float32)
        size = X.nbytes
    else:  # 20 values a row, one in each twentieth of the columns
        columns = rng.integers(n_columns // 20, size=(n_rows, 20), dtype=np.int32)
        columns += np.arange(0, n_columns, n_columns // 20, dtype=np.int32)
        starts = np.arange(0, columns.size + 1, 20, dtype=np.int32)
        values = rng.standard_normal(columns.size, dtype=np.float32)
        X = sparse.csr_array((values, columns.ravel(), starts), shape=(n_rows, n_columns))
        size = values.nbytes + columns.nbytes + starts.nbytes
    signal = X @ rng.standard_normal(n_columns, dtype=np.float32)
    return X, signal > 0, rng.integers(n_groups, size=n_rows), size


def peak_memory():
    # Not getrusage, whose peak a new process inherits from its parent.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def trees(n_rows, is_ours):
    """Both grow 100 trees of 31 leaves."""
    X, y, _, _ = make_data(n_rows, 20, 2)
    if is_ours:
        model = FairBoostingClassifier(3, max_iter=100, max_leaf_nodes=31, random_state=0)
        fit = partial(model.fit, X, y, sensitive_features=X[:, 0] + X[:, 1] > 0.5)
    else:
        import lightgbm

        fit = partial(lightgbm.LGBMClassifier(verbose=-1).fit, X, y)
    seconds = timed(fit)
    return {
        "Model": f"{'Fair boosting' if is_ours else 'LightGBM'}, {n_rows:,} rows",
        "Fit, s": f"{seconds:.1f}",
        "µs a row": f"{seconds / n_rows * 1e6:.1f}",
        "Peak, GB": f"{peak_memory() / 1e9:.2f}",
    }


def network(n_rows, n_columns, n_groups, batch_size, n_epochs):
    X, y, groups, size = make_data(n_rows, n_columns, n_groups)

    def fit(max_iter):
        model = FairClassifier(batch_size=batch_size, max_iter=max_iter, random_state=0)
        return model.fit(X, y, sensitive_features=groups)

    model = fit(1)  # also compiles
    short, long = (timed(partial(fit, max_iter)) for max_iter in (1, 1 + n_epochs))
    epoch = (long - short) / n_epochs
    predict = timed(partial(model.predict_proba, X))
    return {
        "Rows": f"{n_rows:,}",
        "Columns": f"{n_columns:,}" + (", sparse" if sparse.issparse(X) else ""),
        "Groups": n_groups,
        "Batch": batch_size,
        "Set-up, s": f"{max(short - epoch, 0):.1f}",
        "Epoch, s": f"{epoch:.3f}",
        "ns a row": f"{epoch / n_rows * 1e9:,.0f}",
        "Predict, s": f"{predict:.2f}",
        "Peak, GB": f"{peak_memory() / 1e9:.2f}",
        "X, GB": f"{size / 1e9:.2f}",
    }


def run(output):
    sizes = 10**5, 10**6, 10**7
    cases = [
        *((n, 50, 2, 1024, 6 * 10**7 // n) for n in sizes),
        *((n, 10**5, 2, 4096, 2 * 10**6 // n) for n in sizes[:2]),
        *((10**6, 50, n_groups, 2048, 40) for n_groups in (2, 16, 256)),
    ]
    if output.quick:
        cases = [(10**4, 2000, 16, 1024, 3)]
    output.table("scale", [in_new_process(network, case) for case in cases], timed=True)
    cases = [(n, is_ours) for n in ([10**4] if output.quick else sizes) for is_ours in (1, 0)]
    output.table("scale-trees", [in_new_process(trees, case) for case in cases], timed=True)


def in_new_process(function, arguments):
    command = [sys.executable, "-m", __name__, function.__name__, *map(str, arguments)]
    return json.loads(subprocess.check_output(command))


if __name__ == "__main__":
    function = {"network": network, "trees": trees}[sys.argv[1]]
    print(json.dumps(function(*map(int, sys.argv[2:]))))
