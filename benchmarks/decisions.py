"""How good are the decisions within a rule at a cut-off, and do they come out the same?"""

import warnings

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from sklearn.base import clone
from sklearn.metrics import roc_auc_score

from benchmarks import tasks
from benchmarks.holding import SETTINGS, make_model
from benchmarks.measure import precision
from benchmarks.peers import plug_in
from benchmarks.populations import APART, MONOTONE_CARD, Setting, adult, draw, ratio
from fairipm import FairBoostingClassifier, FairClassifier, FairnessWarning
from fairipm.metrics import ratio_unfairness

CASES = {
    "weak proxies, top 30%": SETTINGS["weak proxies, ratio, top 30%"],
    "census, top 20%": SETTINGS["census, ratio, top 20%"],
    "adult, top 20%": Setting(adult, 0.2, ratio(0.2, **APART)),
    "mortgages, 70% approved": SETTINGS["mortgages, ratio, 70%"],
}
BUDGETS = [0.03, 0.08, 0.13, 0.18, 0.25, 0.35]  # of the plug-in rule


def judged(scores, rows, rule):
    """Return the unfairness and the precision."""
    keywords = {name: value for name, value in rule.items() if name != "metric"}
    unfairness = ratio_unfairness(None, scores, sensitive_features=rows.group, **keywords)
    return unfairness, precision(scores, rows.y, rule)


def one_sample(name, n_rows, seed):
    """Judge the trees with no rule, the trees and the scorecard within it, and the plug-in rule."""
    warnings.simplefilter("ignore", FairnessWarning)
    setting = CASES[name]
    train, test = draw(setting, n_rows, seed)
    models = [make_model(method, setting, seed) for method in ("Trees", "Scorecard")]
    scores = [
        model.fit(train.X, train.y, sensitive_features=train.group).decision_function(test.X)
        for model in (FairBoostingClassifier(0, n_jobs=1, grouping=APART["grouping"]), *models)
    ]
    scores += plug_in.frontier(train, test, setting.rule, BUDGETS)
    return [judged(each, test, setting.rule) for each in scores]


def against_plug_in(quick):
    n_rows, n_samples = (3000, 1) if quick else (10_000, 6)
    for name in list(CASES)[: 1 if quick else None]:
        jobs = (delayed(one_sample)(name, n_rows, seed) for seed in range(n_samples))
        ordinary, trees, card, *frontier = np.mean(Parallel(1 if quick else -1)(jobs), axis=0)
        yardstick = np.interp(trees[0], *np.transpose(sorted(map(tuple, frontier))))
        loss_over_its = (ordinary[1] - trees[1]) / (ordinary[1] - yardstick)
        models = {"No rule": ordinary, "Scorecard": card, "Trees": trees}
        yield {
            "Population and rule": name,
            **{model: f"{own[1]:.3f} at {own[0]:.2f}" for model, own in models.items()},
            "Plug-in, at the trees' unfairness": f"{yardstick:.3f}",
            "The trees' loss over its": f"{loss_over_its:.2f}",
        }


def monotone_card(quick):
    per_logit, rule = 20 / np.log(2), MONOTONE_CARD["metric"].params
    for split in range(1 if quick else 6):
        train, test = tasks.split(tasks.mortgages_for_card(), split)
        card = FairClassifier(**MONOTONE_CARD).fit(train.X, train.y, sensitive_features=train.group)
        points = per_logit * card.decision_function(test.X)
        whole_points = (per_logit * card.contributions(test.X)).round().sum(axis=1)
        yield {
            "Split": split,
            "AUC": f"{roc_auc_score(test.y, points):.3f}",
            "Points from 75% to 85%": f"{np.ptp(np.quantile(points, [0.75, 0.85])):.1f}",
            "Unfairness": f"{judged(points, test, rule)[0]:.3f}",
            "In whole points": f"{judged(whole_points, test, rule)[0]:.3f}",
        }


def stability_on(split):
    """Return a row of figures for the trees with no rule, and one for the trees within it."""
    warnings.simplefilter("ignore", FairnessWarning)
    setting = SETTINGS["mortgages, ratio, 70%"]
    train, test = tasks.split(tasks.mortgages(), split)

    def risks(model, seed, rows):
        fresh = clone(model).set_params(random_state=seed)
        return fresh.fit(rows.X, rows.y, sensitive_features=rows.group).decision_function(test.X)

    def changed(first, second):
        declined, others = (each > np.quantile(each, 0.7) for each in (first, second))
        return (declined & ~others).sum() / declined.sum()

    for model in FairBoostingClassifier(0, n_jobs=1), make_model("Trees", setting, 0):
        own, fewer = risks(model, 0, train), train.take(slice(len(train.y) // 100, None))
        ratios = {
            f"Ratio at {rate:.0%}": 1 - judged(own, test, setting.rule | ratio(rate))[0]
            for rate in (0.6, 0.7, 0.8)
        }
        yield {
            "AUC": roc_auc_score(test.y, own),
            "Declines that change with the seed": changed(own, risks(model, 1, train)),
            "With 1% fewer rows": changed(own, risks(model, 0, fewer)),
            **ratios,
        }


def stability(quick):
    jobs = (delayed(lambda k: list(stability_on(k)))(split) for split in range(1 if quick else 6))
    by_model = zip(*Parallel(1 if quick else -1)(jobs), strict=True)
    for name, rows in zip(["No rule", "Four fifths at 70%"], by_model, strict=True):
        yield {"Model": name, **pd.DataFrame(rows).mean().map("{:.3f}".format)}


def run(output):
    output.table("plug-in", list(against_plug_in(output.quick)))
    output.table("monotone card", list(monotone_card(output.quick)))
    output.table("mortgages", list(stability(output.quick)))
