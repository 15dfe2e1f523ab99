"""Does the rule hold? Train on a sample of a population, and measure on the rest of it."""

import sys
import warnings
from itertools import combinations

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from sklearn.metrics import roc_auc_score

from benchmarks import tasks
from benchmarks.budgets import metadata
from benchmarks.measure import auc
from benchmarks.peers import ours, reductions
from benchmarks.populations import HELD_BACK, TUNED, draw
from fairipm import FairBoostingClassifier, FairnessWarning, FairSearchCV
from fairipm.metrics import make_fairness_scorer, ratio_unfairness

SETTINGS = TUNED | HELD_BACK
N_FITS, N_NETWORKS, N_SEARCHES, SEARCH_ROWS = 10, 6, 3, 10_000
MODELS = {"Trees": {"n_jobs": 1}, "Scorecard": {"hidden_layer_sizes": (), "max_bins": 8}, "MLP": {}}
EXACT, SEARCHES = "Trees, `margin=0`", ("Trees, search of the budget", "Trees, search of λ")


def make_model(method, setting, seed):
    name, rule = method.split(",")[0], make_fairness_scorer(**setting.rule)
    model = ours.estimator(setting.score is not auc, name == "Trees", **MODELS[name])
    model.set_params(random_state=seed, **setting.params)
    stated = {"max_unfairness": setting.budget, "metric": rule}
    search = {"scoring": "roc_auc" if setting.score is auc else None, "cv": 3, "random_state": seed}
    if method == SEARCHES[1]:
        shared = {k: setting.rule[k] for k in ("criterion", "grouping") if k in setting.rule}
        return FairSearchCV(model.set_params(**shared), **stated, **search)
    model.set_params(**stated, margin=0 if method == EXACT else "auto")
    return FairSearchCV(model, **search) if method == SEARCHES[0] else model


def fitted(model, train):
    """A network refuses a far value, such as a mortgage's income, and names the remedy."""
    try:
        return model.fit(train.X, train.y, **metadata(train))
    except ValueError as error:
        if "pass max_bins" not in str(error):
            raise
        return model.set_params(max_bins=32).fit(train.X, train.y, **metadata(train))


def trial(method, name, n_rows, seed):
    """Unfairness is given as a multiple of the budget."""
    setting = SETTINGS[name]
    train, test = draw(setting, n_rows, seed)
    rule, found = make_fairness_scorer(**setting.rule), {"method": method, "name": name}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FairnessWarning)
        if method == "fairlearn":
            model, rule = reductions.within_ratio(setting, train, seed)
        else:
            model = fitted(make_model(method, setting, seed), train)
        messages = " ".join(str(each.message) for each in caught)
        own, new = (-rule(model, k.X, k.y, **metadata(k)) / setting.budget for k in (train, test))
    return found | {
        "rows": n_rows,
        "seed": seed,
        "met": own <= 1,
        "held": new <= 1,
        "far over": new > 1.5,
        "too few": "too few to resolve" in messages or "noise floor" in messages,
        "warned": "budget" in messages or "max_unfairness" in messages,
        "score": np.nan if method == "fairlearn" else setting.score(model, test),
    }


def trials(quick):
    for name, setting in list(SETTINGS.items())[: 1 if quick else None]:
        print(name, file=sys.stderr, flush=True)
        sizes, n_fits = ([3000], 1) if quick else (setting.sizes, N_FITS)
        counts = dict.fromkeys(MODELS, min(n_fits, N_NETWORKS)) | {"Trees": n_fits, EXACT: n_fits}
        plan = [(m, n, k) for m, count in counts.items() for n in sizes for k in range(count)]
        if not quick:
            plan += [(m, SEARCH_ROWS, k) for m in SEARCHES for k in range(N_SEARCHES)]
        if not quick and reductions.can_state(setting):
            plan += [("fairlearn", SEARCH_ROWS, k) for k in range(N_FITS // 2)]
        yield from Parallel(1 if quick else -1)(delayed(trial)(m, name, n, k) for m, n, k in plan)


def count(flags):
    return f"{flags.sum()} of {len(flags)}" if len(flags) else ""


def share(flags):
    return f"{flags.mean():.0%} of {len(flags)}" if len(flags) else ""


def summary(fits):
    for method, own in fits.groupby("method", sort=False):
        resolved = own[own["resolved"]]
        yield {
            "Method": method,
            "Met on the training rows": share(own["met"]),
            "Held on new rows": share(resolved["held"]),
            "The same, held-back settings": share(
                resolved["held"][resolved["name"].isin(HELD_BACK)]
            ),
            "Held where the rows are too few": share(own["held"][~own["resolved"]]),
            "Over by half, with no warning": share(own["far over"] & ~own["warned"]),
        }


def by_setting(fits):
    for name, own in fits.groupby("name", sort=False):
        resolved = own[own["resolved"]]
        held = {k: count(resolved["held"][resolved["method"] == k]) for k in MODELS}
        scores = own.groupby("method")["score"].mean()
        cost = {"Cost of the trees' margin": f"{scores[EXACT] - scores['Trees']:.3f}"}
        yield {"Population and rule": name} | held | cost


def mortgages(quick):
    """How many of the declined change with the seed, and what the ratio is beside the cut-off."""
    rule = SETTINGS["mortgages, ratio, 70%"].rule
    stated = {"max_unfairness": 0.2, "metric": make_fairness_scorer(**rule)}
    for name, params in ("No rule", {"fairness_weight": 0}), ("Four fifths at 70%", stated):
        rows = []
        for split in range(1 if quick else 6):
            train, test = tasks.split(tasks.mortgages(), split)
            models = [FairBoostingClassifier(random_state=k, **params) for k in range(3 - quick)]
            risks = [
                m.fit(train.X, train.y, **metadata(train)).predict_proba(test.X)[:, 1]
                for m in models
            ]
            declined = [risk > np.quantile(risk, 0.7) for risk in risks]
            row = {
                "AUC": np.mean([roc_auc_score(test.y, risk) for risk in risks]),
                "Declines that change with the seed": np.mean(
                    [(a & ~b).sum() / a.sum() for a, b in combinations(declined, 2)]
                ),
            }
            for rate in 0.6, 0.7, 0.8:
                at = {"selection_rate": rate, "favorable": "low", "sensitive_features": test.group}
                row[f"Ratio at {rate:.0%}"] = np.mean(
                    [1 - ratio_unfairness(None, k, **at) for k in risks]
                )
            rows.append(row)
        yield {"Model": name, **pd.DataFrame(rows).mean().map("{:.3f}".format)}


def run(output):
    fits = pd.DataFrame(trials(output.quick))
    # A model's default fit says whether a sample has enough rows. The trees' speaks for the rest.
    keys = ["name", "rows", "seed"]
    resolved = ~fits[fits["method"] == "Trees"].set_index(keys)["too few"]
    fits = fits.join(resolved.rename("resolved"), on=keys)
    fits["resolved"] = fits["resolved"].where(~fits["method"].isin(MODELS), ~fits["too few"])
    output.table("holding", list(summary(fits)))
    output.table("holding by setting", list(by_setting(fits)))
    output.table("mortgages", list(mortgages(output.quick)))
