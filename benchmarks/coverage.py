"""How often the reports' 95% intervals hold the truth, and how often the test cries wolf."""

import warnings

import numpy as np
import pandas as pd
from scipy import integrate, optimize, stats

from fairipm import FairnessWarning, Grouping
from fairipm.metrics import group_report, unfairness_report

N_RESAMPLES = 39  # the fewest whose 95th percentile is not their largest, to keep the runs short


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


def true_values_of_steps(a, b):
    """The metrics between two distributions on 0, 1, 2, ..., given as probabilities."""
    gap = np.abs(np.cumsum(a) - np.cumsum(b))
    l2 = np.linalg.norm(gap)
    return np.array([gap.max(), gap.sum(), l2, 2**0.5 * l2, np.abs(np.subtract(a, b)).sum() / 2])


# A case is a function that draws a report's arguments, and the five metrics' true values.


def scores(sizes, shift, weight_spread=0):
    groups = np.repeat(range(len(sizes)), sizes)

    def draw(rng):
        return {
            "y_pred": rng.normal(size=len(groups)) + shift * (groups == 1),
            "sensitive_features": groups,
            "sample_weight": rng.lognormal(sigma=weight_spread, size=len(groups)),
        }

    return draw, true_values(shift, np.mean(groups == 1))


def decisions(sizes, rates, selected_weight=1):
    """The selected are sampled `selected_weight` times too seldom, and weighted to undo that."""
    groups, rates = np.repeat(range(len(sizes)), sizes), np.array(rates)
    sampled = rates / (rates + selected_weight * (1 - rates))

    def draw(rng):
        selected = rng.random(len(groups)) < sampled[groups]
        weights = np.where(selected, selected_weight, 1)
        return {"y_pred": 1 * selected, "sensitive_features": groups, "sample_weight": weights}

    return draw, true_values_of_steps(*([1 - rate, rate] for rate in (rates.min(), rates.max())))


def tied_scores(sizes, a, b):
    def draw(rng):
        values = [rng.choice(len(p), size, p=p) for size, p in zip(sizes, (a, b), strict=True)]
        return {
            "y_pred": 1.0 * np.concatenate(values),
            "sensitive_features": np.repeat([0, 1], sizes),
        }

    return draw, true_values_of_steps(a, b)


def mean_over_levels(sizes, shifts):
    levels = np.repeat(range(len(sizes)), sizes)
    groups = np.arange(len(levels)) % 2

    def draw(rng):
        return {
            "y_pred": rng.normal(size=len(levels)) + levels + np.take(shifts, levels) * groups,
            "sensitive_features": groups,
            "control_features": levels,
            "grouping": Grouping(over_controls="mean"),
        }

    return draw, np.average([true_values(shift, 0.5) for shift in shifts], axis=0, weights=sizes)


def run(output):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FairnessWarning)  # small and constant cells are the point
        simulate(output)
        simulate_groups(output)


def simulate(output):
    tied = [0.7, 0.2, 0.1]
    cases = {
        "Fair scores, groups of 800 and 200": scores((800, 200), 0),
        "Scores 0.1 SD apart, groups of 800 and 200": scores((800, 200), 0.1),
        "Scores 0.5 SD apart, groups of 800 and 200": scores((800, 200), 0.5),
        "Fair scores, groups of 80 and 20": scores((80, 20), 0),
        "Scores 0.5 SD apart, groups of 80 and 20": scores((80, 20), 0.5),
        "Fair scores, groups of 500, 300, 150 and 50": scores((500, 300, 150, 50), 0),
        "Fair scores, groups of 1,000 and 10": scores((1000, 10), 0),
        "Scores 0.5 SD apart, groups of 1,000 and 10": scores((1000, 10), 0.5),
        "Fair scores of three values, groups of 400 and 100": tied_scores((400, 100), tied, tied),
        "Scores of three values, 0.2 apart, groups of 400 and 100": tied_scores(
            (400, 100), tied, [0.5, 0.3, 0.2]
        ),
        "Fair scores, log-normal weights, groups of 400 and 100": scores((400, 100), 0, 1),
        "Scores 0.5 SD apart, log-normal weights, groups of 400 and 100": scores(
            (400, 100), 0.5, 1
        ),
        "Nobody selected, groups of 200 and 20": decisions((200, 20), (0, 0)),
        "Selection rates 0 and 10%, groups of 200 and 20": decisions((200, 20), (0, 0.1)),
        "Selection rates 0 and 15%, groups of 200 and 20": decisions((200, 20), (0, 0.15)),
        "Selection rates both 1%, groups of 1,000 and 100": decisions((1000, 100), (0.01, 0.01)),
        "Selection rates 60%, 40% and 50%, groups of 2,000, 2,000 and 12": decisions(
            (2000, 2000, 12), (0.6, 0.4, 0.5)
        ),
        "Selection rates both 30%, the selected weighted 10, groups of 1,000": decisions(
            (1000, 1000), (0.3, 0.3), 10
        ),
        "Selection rates 30% and 20%, the selected weighted 10, groups of 1,000 and 300": decisions(
            (1000, 300), (0.3, 0.2), 10
        ),
        "Selection rates both 30%, the selected weighted 10, groups of 1,000 and 100": decisions(
            (1000, 100), (0.3, 0.3), 10
        ),
        "Fair scores, mean over control levels of 300, 100 and 40": mean_over_levels(
            (300, 100, 40), (0, 0, 0)
        ),
        "Scores 0, 0.5 and 1 SD apart, mean over control levels of 300, 100 and 40": (
            mean_over_levels((300, 100, 40), (0, 0.5, 1))
        ),
    }
    n_runs, rows, rng = 2 if output.quick else 200, [], np.random.default_rng(0)
    for name, (draw, truth) in cases.items():
        reports = pd.concat(
            unfairness_report(None, **draw(rng), n_resamples=N_RESAMPLES, random_state=seed)
            for seed in range(n_runs)
        )
        covered = holds(reports["ci_low"], np.tile(truth, n_runs), reports["ci_high"])
        row, is_fair = {"Case": name}, not np.any(truth)
        alarms = {"False alarms, of fair models": reports["p_value"] <= 0.05} if is_fair else {}
        for title, hits in {"Coverage": covered, **alarms}.items():
            by_metric = hits.groupby(level=0).mean()
            ends = dict.fromkeys(f"{end:.1%}" for end in (by_metric.min(), by_metric.max()))
            row[title] = " to ".join(ends)
        rows.append(row)
    output.ranges("coverage", rows)


def simulate_groups(output):
    """The true values are those against whichever group the report took as its reference."""
    cases = {
        "Selection rates 50% and 40%, groups of 500": ((500, 500), (0.5, 0.4), 1),
        "Selection rates 4% and 1%, groups of 500": ((500, 500), (0.04, 0.01), 1),
        "Selection rates both 1%, groups of 1,000 and 100": ((1000, 100), (0.01, 0.01), 1),
        "Selection rates 50% and 30%, groups of 1,000 and 12": ((1000, 12), (0.5, 0.3), 1),
        "Selection rates all 30%, ten groups of 100": ((100,) * 10, (0.3,) * 10, 1),
        "Selection rates 30% and 20%, the selected weighted 10, groups of 1,000 and 300": (
            (1000, 300),
            (0.3, 0.2),
            10,
        ),
        "Selection rates 30% and 20%, the selected weighted 10, groups of 1,000 and 100": (
            (1000, 100),
            (0.3, 0.2),
            10,
        ),
    }
    n_runs, rows, rng = 2 if output.quick else 400, [], np.random.default_rng(0)

    def add_row(name, draw, true_gap, rates):
        hits = []
        for seed in range(n_runs):
            report = group_report(None, **draw(rng), n_resamples=N_RESAMPLES, random_state=seed)
            others = report[report["gap_low"] < report["gap_high"]]
            (reference,) = report["group"].drop(others.index)
            own = others["group"].to_numpy(int)
            truths = {
                "gap": true_gap(own, reference),
                "impact_ratio": rates[own] / rates[reference],
            }
            hits.append(
                [holds(others[f"{k}_low"], v, others[f"{k}_high"]) for k, v in truths.items()]
            )
        gap, ratio = (f"{share:.1%}" for share in np.mean(hits, axis=(0, 2)))
        rows.append(
            {"Case": name, "Coverage of the gap": gap, "Coverage of the impact ratio": ratio}
        )

    for name, (sizes, rates, weight) in cases.items():
        rates = np.array(rates)
        draw, _ = decisions(sizes, rates, weight)
        add_row(name, draw, lambda own, other, rates=rates: rates[own] - rates[other], rates)
    for name, (sizes, shift) in {
        "Scores 0.5 SD apart, cut at 1, groups of 400 and 100": ((400, 100), 0.5),
        "Scores 0.5 SD apart, cut at 1, groups of 400 and 12": ((400, 12), 0.5),
        "Fair scores, cut at 1, ten groups of 50": ((50,) * 10, 0),
    }.items():
        (draw, _), means = scores(sizes, shift), shift * (np.arange(len(sizes)) == 1)
        add_row(
            name,
            lambda rng, draw=draw: {**draw(rng), "threshold": 1},
            lambda own, other, means=means: 2 * stats.norm.cdf((means[own] - means[other]) / 2) - 1,
            stats.norm.sf(1 - means),
        )
    groups, at = np.repeat([0, 1], 300), np.linspace(-5, 5, 10_001)
    crossing = (stats.norm.cdf(at) - stats.norm.cdf(at, 0.01, 2)).max()
    add_row(
        "Scores twice as spread in one group, so the CDFs cross, cut at 1, groups of 300",
        lambda rng: {
            "y_pred": rng.normal(0.01 * groups, 1 + groups),
            "sensitive_features": groups,
            "threshold": 1,
        },
        lambda own, other: crossing * (own - other),
        stats.norm.sf(1, [0, 0.01], [1, 2]),
    )
    draw, _ = scores((500, 500), 0)
    add_row(
        "Fair scores, the worst selection rate from 30% to 90%, groups of 500",
        lambda rng: {**draw(rng), "selection_rate": (0.3, 0.9)},
        lambda own, other: 0,
        np.ones(2),
    )
    output.ranges("group-coverage", rows)


def holds(low, truth, high):
    return (low <= truth + 1e-12) & (truth <= high + 1e-12)
