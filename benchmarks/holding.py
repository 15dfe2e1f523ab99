"""Does the rule hold? Train on a sample of a population, and measure on the rest of it."""

import sys
import warnings

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

from benchmarks.measure import auc, metadata
from benchmarks.peers import ours, reductions
from benchmarks.populations import HELD_BACK, TUNED, draw
from fairipm import FairnessWarning, FairSearchCV
from fairipm.metrics import make_fairness_scorer

SETTINGS = TUNED | HELD_BACK
MODELS = {"Trees": {"n_jobs": 1}, "Scorecard": {"hidden_layer_sizes": (), "max_bins": 8}, "MLP": {}}
EXACT, SEARCHES = "Trees, `margin=0`", ("Trees, search of the budget", "Trees, search of λ")
# The number of samples of every size, and of the size 10,000 alone.
AT_EVERY_SIZE = {"Trees": 5, "Scorecard": 5, "MLP": 3}
AT_ONE_SIZE = {EXACT: 2, SEARCHES[0]: 1, SEARCHES[1]: 1, "fairlearn": 2}
# Five samples say little of one setting, so the hardest get more, with other seeds.
THIN = "thin records, equal opportunity, top 3% to 10%"
FURTHER = [
    ("Trees", THIN, 50_000),
    ("Scorecard", THIN, 50_000),
    ("MLP", "weak proxies, ratio, top 30%", 5000),
    ("MLP", "census, ratio, top 20%", 3000),
]
FURTHER_SEEDS = range(100, 120)


def make_model(method, setting, seed):
    name, rule = method.split(",")[0], make_fairness_scorer(**setting.rule)
    model = ours.estimator(setting.score is not auc, name == "Trees", **MODELS[name])
    model.set_params(random_state=seed, **setting.params)
    stated = {"max_unfairness": setting.budget, "metric": rule}
    search = {"scoring": "roc_auc" if setting.score is auc else None, "cv": 3, "random_state": seed}
    if method == SEARCHES[1]:
        return FairSearchCV(model, **stated, **search)
    model.set_params(**stated, margin=0 if method == EXACT else "auto")
    return FairSearchCV(model, **search) if method == SEARCHES[0] else model


def fitted(model, train):
    return model.fit(train.X, train.y, **metadata(train), groups=train.person)


def trial(method, name, n_rows, seed):
    """Unfairness is given as a multiple of the budget."""
    setting = SETTINGS[name]
    train, test = draw(setting, n_rows, seed)
    rule = make_fairness_scorer(**setting.rule)

    def on_new_rows(model):
        return -rule(model, test.X, test.y, **metadata(test)) / setting.budget

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FairnessWarning)
        if method == "fairlearn":
            model, rule = reductions.within_ratio(setting, train, seed)
        else:
            model = fitted(make_model(method, setting, seed), train)
        messages = " ".join(str(each.message) for each in caught)
        new, ordinary = on_new_rows(model), np.inf
        if new > 1 and method in MODELS:
            free = {"max_unfairness": None, "metric": "kolmogorov", "fairness_weight": 0}
            ordinary = on_new_rows(
                fitted(make_model(method, setting, seed).set_params(**free), train)
            )
    cut_off = setting.rule.get("selection_rate", setting.rule.get("threshold", ()))
    return {
        "method": method,
        "name": name,
        "rows": n_rows,
        "seed": seed,
        "new": new,
        "held": new <= 1,
        "worse": new > ordinary + 0.01,  # and not just the same model
        "one cut-off": np.ndim(cut_off) == 0,
        "too few": "too few to resolve" in messages or "noise floor" in messages,
        "warned": "budget" in messages or "max_unfairness" in messages,
        "expected less new": getattr(model, "expected_unfairness_", np.nan) / setting.budget - new,
    }


def plan(setting):
    for method, n_samples in AT_EVERY_SIZE.items():
        yield from ((method, n, seed) for n in setting.sizes for seed in range(n_samples))
    for method, n_samples in AT_ONE_SIZE.items():
        if 10_000 in setting.sizes and (method != "fairlearn" or reductions.can_state(setting)):
            yield from ((method, 10_000, seed) for seed in range(n_samples))


def trials(quick):
    if quick:
        yield from (trial(method, next(iter(SETTINGS)), 3000, 0) for method in [*MODELS, EXACT])
        return
    jobs = [(m, name, n, k) for name, setting in SETTINGS.items() for m, n, k in plan(setting)]
    for fit in Parallel(-1, return_as="generator")(delayed(trial)(*job) for job in jobs):
        print(*fit.values(), sep=";", file=sys.stderr, flush=True)
        yield fit


def count(flags):
    return f"{flags.sum()} of {len(flags)}" if len(flags) else ""


def share(flags):
    return f"{flags.mean():.0%} of {len(flags)}" if len(flags) else ""


def summary(fits):
    for method, own in fits.groupby("method", sort=False):
        resolved = own[~own["too few"]]
        yield {
            "Method": method,
            "Held, of all fits": share(own["held"]),
            "Held, held-back settings": share(own["held"][own["name"].isin(HELD_BACK)]),
            "Held, with enough rows": share(resolved["held"]),
            "The same, at one cut-off": share(resolved["held"][resolved["one cut-off"]]),
            "Over, with no warning": share(~own["held"] & ~own["warned"]),
            "Over by half, with no warning": share((own["new"] > 1.5) & ~own["warned"]),
            "Over, and worse than no rule": share(own["worse"]) if method in MODELS else "",
        }


def by_setting(fits):
    for name, own in fits[fits["method"].isin(MODELS)].groupby("name", sort=False):
        by_method = own.groupby("method")
        yield {
            "Population and rule": name,
            **{method: count(by_method.get_group(method)["held"]) for method in MODELS},
            "All three, with enough rows": count(own["held"][~own["too few"]]),
            "Expected less true, in budgets": f"{own['expected less new'].mean():+.2f}",
        }


def further(quick):
    for method, name, n_rows in FURTHER[-1:] if quick else FURTHER:
        seeds = FURTHER_SEEDS[:1] if quick else FURTHER_SEEDS
        jobs = (delayed(trial)(method, name, n_rows, seed) for seed in seeds)
        fits = pd.DataFrame(Parallel(1 if quick else -1)(jobs))
        yield {
            "Population and rule": name,
            "Rows": f"{n_rows:,}",
            "Method": method,
            "Held": count(fits["held"]),
            "Misses that warned": count(fits["warned"][~fits["held"]]),
            "Median unfairness, in budgets": f"{fits['new'].median():.2f}",
        }


def run(output):
    fits = pd.DataFrame(trials(output.quick))
    output.table("holding", list(summary(fits)))
    output.table("holding by setting", list(by_setting(fits)))
    output.table("holding on further samples", list(further(output.quick)))
