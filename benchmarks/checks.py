"""How often the checks of the input fire on valid data, and on data that they are meant for."""

import numpy as np
import pandas as pd
from scipy import special

from benchmarks import tasks
from fairipm._core.warnings import held_warnings
from fairipm._data.far import find_bulks, warn_of_leverage
from fairipm._data.table import Declared, encode, learn_schema
from fairipm._objective.losses import CrossEntropy, Deviance
from fairipm._objective.offset_scale import find_fault

N_ROWS = 2000


def learn(table):
    names = list(table)
    return learn_schema(table, Declared(names, np.zeros(len(names)), [[]] * len(names), True))


def of_tables(table, rng):
    """Read some rows as `fit` does, and as many others as `predict` does."""
    rows = rng.choice(len(table), 2 * N_ROWS, replace=False)
    old, new = table.iloc[rows[:N_ROWS]], table.iloc[rows[N_ROWS:]]
    try:
        X, schema = learn(old)
    except ValueError:
        return True, False, False
    with held_warnings() as messages:
        numbers = np.flatnonzero([labels is None for labels in schema.categories])
        warn_of_leverage(X, find_bulks(X, numbers), list(table))
        encode(new, schema, schema.known_labels(), list(table))
    return False, *(any(word in each for each in messages) for word in ("leverage", "never saw"))


def offsets(motor):
    days, injuries = motor["Exppdays"].to_numpy(float), motor["Indtpbi"].to_numpy(float)
    claims = motor["Numtppd"].to_numpy(float)

    def of_motor(loss, offset, target):
        def draw(rng):
            rows = rng.choice(len(days), N_ROWS, replace=False)
            return find_fault(loss, offset[rows], target[rows], None)

        return draw

    def of_classes(mean, spread, link):
        def draw(rng):
            logit = mean + spread * rng.uniform(-1, 1, N_ROWS)
            target = (rng.random(N_ROWS) < special.expit(logit)).astype(np.int32)
            return find_fault(CrossEntropy(2), link(logit), target, None)

        return draw

    return {
        "Valid: log days, Tweedie, injury claims": of_motor(Deviance(1.5), np.log(days), injuries),
        "Valid: log days, Poisson, damage claims": of_motor(Deviance(1.0), np.log(days), claims),
        "Valid: log-odds at a base rate of 95%": of_classes(3, 1, np.asarray),
        "Valid: log-odds between 0 and 1": of_classes(0.5, 0.5, np.asarray),
        "Wrong: a probability": of_classes(-1, 2, special.expit),
        "Wrong: odds": of_classes(-1, 2, np.exp),
        "Wrong: days, with no logarithm": of_motor(Deviance(1.0), days, claims),
        "Wrong: years, with no logarithm": of_motor(Deviance(1.0), days / 365, claims),
    }


def run(output):
    n_trials, rng, rows = 2 if output.quick else 1000, np.random.default_rng(0), []
    for name in ["mortgages", "credit", "motor", "census"][: 1 if output.quick else None]:
        table = getattr(tasks, name)().X
        counts = np.sum([of_tables(table, rng) for _ in range(n_trials)], axis=0)
        titles = "Refused", "Warned of leverage", "Warned of new categories"
        rows.append({"Table": name, **dict(zip(titles, counts, strict=True))})
    output.table("checks of tables", rows)
    rows = [
        {"Offset": name, "Refused": sum(draw(rng) is not None for _ in range(n_trials))}
        for name, draw in offsets(tasks.read_rda("pg15training")).items()
    ]
    output.table("checks of offsets", pd.DataFrame(rows))
