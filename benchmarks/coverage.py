"""How often the report's 95% interval holds the truth, and how often its test cries wolf."""

from functools import partial

import numpy as np
import pandas as pd
from scipy import integrate, optimize, stats

from benchmarks.measure import timed
from fairipm.metrics import unfairness_report


def true_values(shift, share):
    """The metrics between N(0, 1) and N(shift, 1), which holds `share` of the rows."""

    def gap(x):
        return stats.norm.cdf(x) - stats.norm.cdf(x - shift)

    l2 = integrate.quad(lambda x: gap(x) ** 2, -10, 10)[0] ** 0.5
    deciles = [
        optimize.brentq(lambda x, q=q: stats.norm.cdf(x) - share * gap(x) - q, -10, 10)
        for q in np.arange(1, 10) / 10
    ]
    variation = np.abs(np.diff(gap(np.array(deciles)), prepend=0, append=0)).sum() / 2
    return np.array([gap(shift / 2), shift, l2, 2**0.5 * l2, variation])


def run(output):
    simulate(output)
    time_reports(output)


def simulate(output):
    n_runs, rows, rng = 5 if output.quick else 500, [], np.random.default_rng(0)
    for sizes, shift in [
        *(((800, 200), shift) for shift in (0, 0.1, 0.5)),
        *(((80, 20), shift) for shift in (0, 0.5)),
        ((500, 300, 150, 50), 0),
    ]:
        groups = np.repeat(range(len(sizes)), sizes)
        reports = pd.concat(
            unfairness_report(
                None,
                rng.normal(size=len(groups)) + shift * (groups == 1),
                sensitive_features=groups,
                random_state=seed,
            )
            for seed in range(n_runs)
        )
        truth = np.tile(true_values(shift, np.mean(groups == 1)), n_runs)
        covered = (reports["ci_low"] <= truth) & (truth <= reports["ci_high"])
        row = {"Group sizes": ", ".join(map(str, sizes)), "Shift": f"{shift:g}"}
        for name, hits in {"Coverage": covered, "p < 0.05": reports["p_value"] < 0.05}.items():
            by_metric = hits.groupby(level=0).mean()
            row[name] = f"{by_metric.min():.1%} to {by_metric.max():.1%}"
        rows.append(row)
    output.table("coverage", rows)


def time_reports(output):
    n_rows, rows, rng = 2000 if output.quick else 100_000, [], np.random.default_rng(0)
    for n_groups in 2, 10:
        scores, groups = rng.random(n_rows), rng.integers(n_groups, size=n_rows)
        seconds = timed(partial(unfairness_report, None, scores, sensitive_features=groups))
        rows.append({"Rows": f"{n_rows:,}", "Groups": n_groups, "Seconds": f"{seconds:.1f}"})
    output.table("report-time", rows, timed=True)
