"""How often the audit's verdicts and intervals are wrong, on populations whose truth is known."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special
from sklearn.metrics import roc_auc_score

from fairipm import Grouping
from fairipm._data.problem import Metadata
from fairipm._measure.comparison import compare
from fairipm._measure.statistics import unfairness
from fairipm.audit import AuditReport
from fairipm.metrics import group_report, make_fairness_scorer
from fairipm.metrics._intervals import unfairness_interval, verdict
from fairipm.metrics._resampling import Resampling

TIMES_LARGER = 500  # than a sample, is the population that stands for the truth


class Case(NamedTuple):
    sizes: list[int]
    draw: Callable  # takes a generator and each row's group
    metric: object = make_fairness_scorer()
    weighted: bool = False
    truth: float | None = None


def normal(*means, digits=9):
    return lambda rng, group: (rng.normal(size=len(group)) + np.take(means, group)).round(digits)


def rates(*chances):
    return lambda rng, group: (rng.random(len(group)) < np.take(chances, group)).astype(int)


def pay(rng, group):
    return np.exp(rng.normal(size=len(group)) * np.take([0.9, 0.4], group) + 0.8 * group)


RATIO, RANGE = (
    make_fairness_scorer("ratio"),
    make_fairness_scorer("ratio", selection_rate=(0.3, 0.8)),
)
BUDGETS = {
    "Ratio, rates 0.80, 0.66 and 0.83, groups of 10,000, 10,000 and 300": Case(
        [10_000, 10_000, 300], rates(0.8, 0.66, 0.83), RATIO, truth=1 - 0.66 / 0.83
    ),
    "Ratio, rates 0.5 and 0.4, four groups of 300 each": Case(
        [300] * 8, rates(*[0.5, 0.4] * 4), RATIO, truth=0.2
    ),
    "Ratio, rates 2% and 1.6%, groups of 3,000": Case(
        [3000] * 2, rates(0.02, 0.016), RATIO, truth=0.2
    ),
    "Ratio, weighted, rates 0.5 and 0.4": Case([1000, 300], rates(0.5, 0.4), RATIO, True, 0.2),
    "Ratio at rates of 30% to 80%": Case([1000, 500], normal(0, -0.2), RANGE),
    "The same, weighted": Case([1000, 500], normal(0, -0.2), RANGE, True),
    "Kolmogorov, groups of 1,000 and 40": Case([1000, 40], normal(0, 0.5)),
    "Kolmogorov, tied scores, six groups of 300": Case([300] * 6, normal(*[0, 0.3] * 3, digits=0)),
    "Kolmogorov, weighted": Case([1000, 300], normal(0, 0.3), weighted=True),
    "Mean, skewed pay, groups of 60 and 600": Case([60, 600], pay, make_fairness_scorer("mean")),
    "Wasserstein": Case([500, 200], normal(0, 0.3), make_fairness_scorer("wasserstein"), truth=0.3),
}


def sample(case, rng, times=1):
    group = np.repeat(np.arange(len(case.sizes)), np.multiply(case.sizes, times))
    weights = rng.lognormal(0, 0.7, len(group)) if case.weighted else None
    return case.draw(rng, group), Metadata(sensitive_features=group, sample_weight=weights)


def verdict_rates(case, n_trials, n_periods=1):
    """Set the budget to the truth, where either verdict is wrong by the slightest margin."""
    rng, truth = np.random.default_rng(0), case.truth
    if truth is None:
        truth = unfairness(compare(None, *sample(case, rng, TIMES_LARGER), case.metric.rule)).item()
    rule = case.metric.rule.but(max_unfairness=truth)
    words, covered = [], []
    for trial in range(n_trials * n_periods):
        comparison = compare(None, *sample(case, rng), rule)
        estimate = unfairness_interval(comparison, Resampling(200, 0.95, trial), n_periods)
        words.append(verdict(estimate, truth))
        covered.append(estimate.low <= truth <= estimate.high)
    words = np.reshape(words, (n_trials, n_periods))
    return np.mean(words == "holds"), np.mean((words == "fails").any(axis=1)), np.mean(covered)


class Change(NamedTuple):
    """Two models that weigh a merit, a proxy of the group and some noise differently."""

    old: tuple
    new: tuple
    sizes: tuple = (500, 300)
    weighted: bool = False
    digits: int = 9
    intercept: float = 0
    metric: object = make_fairness_scorer()


CHANGES = {
    "An unfair model, then a fairer one": Change((1, 1, 0), (1, 0.3, 0.2)),
    "An unfair model, then an exactly fair one": Change((1, 0.4, 0), (1, 0, 0.2)),
    "Two exactly fair models": Change((1, 0, 0), (1, 0, 0.7)),
    "Two identical models": Change((1, 0.5, 0), (1, 0.5, 0)),
    "Tied scores": Change((1, 0.6, 0), (1, 0, 0.2), digits=0),
    "Weights": Change((1, 1, 0), (1, 0.2, 0.2), weighted=True),
    "A group of 30": Change((1, 1, 0), (1, 0, 0.2), sizes=(800, 30)),
    "Outcomes of 4%": Change((1, 1, 0), (1, 0.2, 0.2), sizes=(1000, 300), intercept=-4),
    "A ratio at 30% to 80%, to an exactly fair model": Change(
        (1, 0.5, 0), (1, 0, 0.2), metric=RANGE
    ),
}


def two_models(case, rng, times=1):
    group = np.repeat([0, 1], np.multiply(case.sizes, times))
    X = rng.normal(size=(len(group), 3)) + np.outer(group, [0, 0.8, 0])
    y = X[:, 0] + 0.7 * X[:, 1] + case.intercept + rng.logistic(size=len(group)) > 0
    old, new = (
        special.expit((X @ w + case.intercept).round(case.digits)) for w in (case.old, case.new)
    )
    weights = rng.lognormal(0, 0.7, len(group)) if case.weighted else None
    return X, y, group, old, new, weights


def with_rounding(parts, scores):
    """Add a last part for what rounding adds to the log-odds."""
    return np.column_stack([parts, special.logit(scores) - parts.sum(axis=1)])


def change_coverage(case, n_trials):
    rng = np.random.default_rng(0)
    _, y, group, old, new, _ = two_models(case, rng, TIMES_LARGER)
    metadata, rule = Metadata(sensitive_features=group), case.metric.rule
    before, after = (
        unfairness(compare(None, scores, metadata, rule)).item() if weights[1] else 0
        for scores, weights in [(old, case.old), (new, case.new)]
    )
    truths = {
        "Change in unfairness": after - before,
        "Change in AUC": roc_auc_score(y, new) - roc_auc_score(y, old),
        "Driver": 0.8 * case.new[1],
        "Calibration gap": (new - y)[group == 1].mean(),
    }
    hits = []
    for trial in range(n_trials):
        X, y, group, old, new, weights = two_models(case, rng)
        report = AuditReport.from_predictions(
            y,
            new,
            sensitive_features=group,
            sample_weight=weights,
            grouping=Grouping(reference=0) if rule.metric != "ratio" else None,
            metric=case.metric,
            baseline=old,
            contributions=with_rounding(X * case.new, new),
            random_state=trial,
        )
        changes, driver = report.comparison[["change_low", "change_high"]], report.drivers.iloc[1]
        sign = 1 if driver["group"] == 1 else -1
        ranges = [
            changes.iloc[-1],
            changes.iloc[0],
            sorted(sign * driver[["low", "high"]]),
            report.groups.loc[1, ["calibration_gap_low", "calibration_gap_high"]],
        ]
        hits.append(
            [low <= t <= high for (low, high), t in zip(ranges, truths.values(), strict=True)]
        )
    return dict(zip(truths, np.mean(hits, axis=0), strict=True))


def adjusted_gap(n_rows, n_levels, share, noise, n_trials):
    """Return how often the interval holds a true gap of 0.04, and how often it excludes 0."""
    rng, hits = np.random.default_rng(0), []
    grouping = Grouping(reference=False, over_controls="adjusted")
    for _ in range(n_trials):
        level = rng.integers(n_levels, size=n_rows)
        is_woman = rng.random(n_rows) < 2 * share * (level + 0.5) / n_levels
        log_pay = level / n_levels - 0.04 * is_woman + noise(rng, is_woman)
        options = {"control_features": level, "grouping": grouping, "n_resamples": 1}
        row = group_report(None, log_pay, sensitive_features=is_woman, **options).iloc[1]
        hits.append(
            [row["mean_gap_low"] <= -0.04 <= row["mean_gap_high"], row["mean_gap_high"] < 0]
        )
    return np.mean(hits, axis=0)


def skewed(rng, is_woman):
    return (rng.lognormal(0, 0.8, len(is_woman)) - np.exp(0.32)) * np.where(is_woman, 0.4, 0.15)


ADJUSTED = {
    "10,000 rows, 200 occupations, noise of 0.3": (
        10_000,
        200,
        0.5,
        lambda rng, w: rng.normal(0, 0.3, len(w)),
    ),
    "10,000 rows, 200 occupations, skewed and unequal noise": (10_000, 200, 0.5, skewed),
    "600 rows, 100 occupations, 8% women, the same noise": (600, 100, 0.08, skewed),
}


def run(output):
    n_trials, first = (2, 1) if output.quick else (400, None)
    rows = []
    cases = [(name, case, n_trials, 1) for name, case in list(BUDGETS.items())[:first]]
    monthly = list(BUDGETS.values())[1]._replace(sizes=[500, 500])
    cases.append(("Ratio, rates 0.5 and 0.4, any of twelve periods", monthly, n_trials // 2, 12))
    for name, *arguments in cases:
        figures = (f"{rate:.1%}" for rate in verdict_rates(*arguments))
        rows.append(
            dict(zip(["Case", "Holds", "Fails", "Coverage"], [name, *figures], strict=True))
        )
    output.ranges("verdicts", rows)
    rows = [
        {"Case": name} | {k: f"{v:.1%}" for k, v in change_coverage(case, n_trials).items()}
        for name, case in list(CHANGES.items())[:first]
    ]
    output.ranges("changes", rows)
    rows = []
    for name, case in list(ADJUSTED.items())[:first]:
        covered, _ = adjusted_gap(*case, 2 * n_trials)
        rows.append({"Case": name, "Coverage": f"{covered:.1%}"})
    output.ranges("adjusted", rows)
