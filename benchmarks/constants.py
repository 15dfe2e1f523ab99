"""Does the result hinge on a constant of the method? Halve and double each, and see what moves."""

import sys
import warnings
from contextlib import ExitStack
from unittest import mock

import numpy as np
from joblib import Parallel, delayed

from benchmarks.holding import SETTINGS, make_model
from benchmarks.measure import auc, metadata
from benchmarks.populations import draw
from fairipm import FairnessWarning
from fairipm.metrics import make_fairness_scorer

CONSTANTS = [
    *("NARROWEST", "WIDEST", "SHARP", "N_SEGMENTS", "CUT_OFFS_IN_SEGMENT"),
    *("HIGHEST_PRICE", "PRICE_OF_NOISE", "FULL_SIZE", "LEAST_KEPT"),
    *("MOST_STEPS", "TOLERANCE", "LONGEST_STEP", "INSIDE", "WORKING_SET", "STALE"),
    *("N_FOLDS", "LESS_MEMORISED", "QUIRK_NOISE"),
    *("N_RUNS", "STEPS_BETWEEN_RUNS", "RENEWED", "FIRST_BOUND", "GROWTH"),
]
CASES = {
    "weak proxies, ratio, top 30%": 5000,
    "lending, ratio, 30% to 90%": 10_000,
    "lending, equal opportunity, KS": 10_000,
}


def fits(constant, factor, quick):
    """Return each fit's AUC and its unfairness in budgets, by model and case and then by sample."""
    warnings.simplefilter("ignore", FairnessWarning)
    figures = []
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("fairipm._train.") and constant in vars(module):
                value = getattr(module, constant)
                scaled = factor * value if isinstance(value, float) else round(factor * value)
                stack.enter_context(mock.patch.object(module, constant, scaled))
        for method in "Trees", "Scorecard":
            for name, n_rows in list(CASES.items())[: 1 if quick else None]:
                figures.append([one_fit(method, name, n_rows, k) for k in range(2 - quick)])
    return np.mean(figures, axis=1)


def one_fit(method, name, n_rows, seed):
    setting = SETTINGS[name]
    train, test = draw(setting, n_rows, seed)
    test, rule = test.take(slice(40_000)), make_fairness_scorer(**setting.rule)
    model = make_model(method, setting, seed).fit(train.X, train.y, **metadata(train))
    return auc(model, test), -rule(model, test.X, test.y, **metadata(test)) / setting.budget


def run(output):
    names = CONSTANTS[: 1 if output.quick else None]
    variants = [(None, 1), *((name, factor) for name in names for factor in (0.5, 2))]
    jobs = (delayed(fits)(*variant, output.quick) for variant in variants)
    usual, *others = Parallel(1 if output.quick else -1)(jobs)
    rows = {name: {"Constant": f"`{name}`"} for name in names}
    for (name, factor), figures in zip(variants[1:], others, strict=True):
        change, title = (figures - usual).mean(axis=0), "Halved" if factor < 1 else "Doubled"
        rows[name][f"{title}: AUC"] = f"{change[0]:+.3f}"
        rows[name][f"{title}: unfairness"] = f"{change[1]:+.2f} ({figures[:, 1].max():.2f})"
    output.table("constants", list(rows.values()))
