"""Verdicts within numeric controls, and on people who have several rows."""

import numpy as np
import pandas as pd
from scipy import stats

from benchmarks import tasks
from fairipm import Grouping
from fairipm._data.problem import MetadataOfPeople
from fairipm._measure.comparison import compare
from fairipm._measure.rule import Rule
from fairipm._measure.statistics import GroupMeans
from fairipm.metrics._intervals import summarise, unfairness_interval
from fairipm.metrics._resampling import Resampling

REGRESSION = Grouping(over_controls="regression")
SHIFT, CUT = 0.3, 0.8


def spread(rng):
    """One group's control is half as spread again, and the score is that control plus noise."""
    group = rng.integers(2, size=3000)
    control = rng.normal(size=3000) * (1 + 0.5 * group)
    return control + 0.3 * rng.normal(size=3000), MetadataOfPeople(group, control)


def spread_rate(shift):
    control = np.linspace(-8, 8, 4001)
    narrow, wide = stats.norm.pdf(control), stats.norm.pdf(control, scale=1.5)
    overlap = narrow * wide / (narrow + wide)
    return np.average(stats.norm.sf(CUT, control - shift, 0.3), weights=overlap)


def visits(sizes, alike):
    def draw(rng):
        person = np.arange(sum(sizes)).repeat(12)
        own, noise = rng.normal(size=sum(sizes))[person], rng.normal(size=len(person))
        scores = np.sqrt(alike) * own + np.sqrt(1 - alike) * noise
        return scores, MetadataOfPeople(np.repeat([0, 1], sizes)[person], groups=person)

    return draw, lambda shift: stats.norm.sf(CUT + shift)


CASES = {
    "3,000 rows, within a control of unequal spreads": (spread, spread_rate),
    "600 people of 12 rows, correlated by 0.8": visits([300, 300], 0.8),
    "The same, uncorrelated": visits([300, 300], 0.0),
    "300 and 15 people, correlated by 0.5": visits([300, 15], 0.5),
}


def trial(draw, rate, seed):
    scores, rows = draw(np.random.default_rng(seed))
    resampling, rule = Resampling(random_state=seed), Rule.of(grouping=REGRESSION)
    fair = summarise(compare(None, scores, rows, rule), [rule], resampling)
    shifted = scores - SHIFT * rows.sensitive_features
    result = {"False alarms": fair.p_value.item() <= 0.05}
    truths = {
        "ratio": (1 - rate(SHIFT) / rate(0), {"metric": "ratio", "threshold": CUT}),
        "gap in means": (SHIFT, {"metric": "mean"}),
    }
    for name, (truth, settings) in truths.items():
        found = unfairness_interval(compare(None, shifted, rows, rule.but(**settings)), resampling)
        result[f"Coverage of the {name}"] = found.low <= truth <= found.high
    return result


def within_jobs(sex, job, pay):
    """Return least squares' gap with a constant for each job, and its HC1 standard error."""
    table = pd.DataFrame({"sex": sex, "pay": pay})
    sex, pay = (table - table.groupby(job).transform("mean")).to_numpy().T
    gap, n_free = sex @ pay / (sex @ sex), len(pay) - len(set(job)) - 1
    return gap, np.linalg.norm(sex * (pay - gap * sex)) / (sex @ sex) * np.sqrt(len(pay) / n_free)


def payrolls(n_trials):
    table, rng = tasks.read_rda("gov_census"), np.random.default_rng(0)
    sex, job = (table["sex"] == "female").to_numpy(float), table["occupation"].to_numpy(str)
    salary = table["salary"].to_numpy(float)
    is_executive = rng.random(len(salary)) < 0.004
    rule = Rule.of(metric="mean", grouping=Grouping(over_controls="adjusted"))
    kinds = {"Logarithms": np.log(salary), "Money": salary}
    kinds["Money, with 0.4% paid 30 times as much"] = np.where(is_executive, 30, 1) * salary
    for name, pay in kinds.items():
        truth, results = within_jobs(sex, job, pay)[0], []
        for _ in range(n_trials):
            rows = rng.choice(len(pay), 1000)
            (panel,) = compare(None, pay[rows], MetadataOfPeople(sex[rows], job[rows]), rule).panels
            ours = GroupMeans(panel, panel.values).gap(1, 0, 0.025)
            gap, error = within_jobs(sex[rows], job[rows], pay[rows])
            covers = ours.low <= truth <= ours.high, abs(gap - truth) <= 1.96 * error
            results.append([*covers, (ours.high - ours.low) / (2 * 1.96 * error)])
        ours, theirs, width = np.mean(results, axis=0)
        yield {
            "Pay": name,
            "Coverage": f"{ours:.1%}",
            "HC1's coverage": f"{theirs:.1%}",
            "Width, over HC1's": f"{width:.2f}",
        }


def run(output):
    n_trials, rows = 2 if output.quick else 400, []
    for name, case in CASES.items():
        rates = pd.DataFrame([trial(*case, seed) for seed in range(n_trials)]).mean()
        rows.append({"Case": name} | rates.map("{:.1%}".format).to_dict())
    output.table("people", rows)
    output.table("payrolls", list(payrolls(2 * n_trials)))
