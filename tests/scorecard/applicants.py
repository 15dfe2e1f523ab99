"""Applicants with every kind of column, and models of them."""

import numpy as np
import pandas as pd

from fairipm import FairClassifier
from fairipm.metrics import make_fairness_scorer

ODD_NAME = 'debt "ratio"; --'


def applicants(n_rows, seed):
    rng = np.random.default_rng(seed)
    sex = rng.integers(2, size=n_rows)
    jobs = ["Office", "o'clock \\ shift", "Élève", "Aa", "AA", "x'); DROP TABLE t; --", None]
    X = pd.DataFrame(
        {
            "income": rng.lognormal(10 + 0.3 * sex, 0.5).round(-3),
            ODD_NAME: rng.beta(2, 5, n_rows).round(2),
            "months": rng.choice([-9, *range(30)], n_rows),
            "job": pd.Series(rng.choice(jobs, n_rows), dtype=object),
            "owns": rng.random(n_rows) < 0.4,
            "branch": pd.Categorical(rng.choice([10, 20, 35], n_rows)),
            "age": pd.cut(rng.integers(18, 90, n_rows), [17, 25, 60, 120]),
        }
    )
    risk = 4 * X[ODD_NAME] - 2 * np.log(X["income"] / 9000) - X["months"].abs() / 20 - X["owns"]
    risk += pd.factorize(X["job"], sort=True)[0] / 5 + X["branch"].cat.codes / 3
    risk += X["age"].cat.codes == 0
    X.loc[::17, "income"] = np.nan
    return X, np.where(risk + rng.logistic(size=n_rows) > 0, "default", "repaid"), sex


X, Y, SEX = applicants(12_000, 0)
NEW, Y_NEW, SEX_NEW = applicants(6000, 1)
LINEAR = {"hidden_layer_sizes": (), "special_values": {"months": [-9, -7]}, "max_iter": 3}


def to_a_rule(y=Y, pos_label="default", favorable="low"):
    rule = make_fairness_scorer("ratio", selection_rate=0.7, favorable=favorable)
    model = FairClassifier(max_unfairness=0.2, metric=rule, pos_label=pos_label, max_bins=6)
    return model.set_params(**LINEAR).fit(X, y, sensitive_features=SEX)


MODEL = to_a_rule()
