"""Starting from what an insurer has: an offset, a GLM, and a postcode."""

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.linear_model import PoissonRegressor, TweedieRegressor

from benchmarks import tasks
from benchmarks.measure import score_at_budget
from benchmarks.peers import ours
from benchmarks.rules import auc, poisson_d2
from fairipm import FairRegressor, FairSearchCV, fairness_path
from fairipm.metrics import kolmogorov_scorer


def with_offset(train, test, quick):
    """The bonus-malus scale is fixed, and parity is asked of the final prediction."""
    scales = [np.log1p(rows.X["Bonus"].to_numpy() / 100) for rows in (train, test)]
    raw = [rows._replace(X=rows.X.drop(columns="Bonus")) for rows in (train, test)]
    encoded = [rows._replace(X=pd.DataFrame(rows.X).add_prefix("x")) for rows in tasks.encode(*raw)]
    for name, parts, params in [
        ("Boosting", raw, {"trees": True}),
        ("Linear", encoded, {"trees": False, "hidden_layer_sizes": ()}),
    ]:
        seen, new = (r._replace(X=r.X.assign(scale=s)) for r, s in zip(parts, scales, strict=True))
        path = fairness_path(
            ours.estimator(True, loss="poisson", offset="scale", **params),
            seen.X,
            seen.y,
            fairness_weights=2 if quick else 16,
            sensitive_features=seen.group,
            sample_weight=seen.weight,
        )
        options = {"sensitive_features": new.group, "sample_weight": new.weight}
        unfairness = [-kolmogorov_scorer(each, new.X, **options) for each in path]
        scores = [poisson_d2(each, new) for each in path]
        yield {
            "Model": name,
            "No penalty": f"{scores[0]:.3f} at {unfairness[0]:.2f}",
            "At KS 0.05": f"{score_at_budget(unfairness, scores, 0.05):.3f}",
        }


def agreement(train, test):
    train, test = tasks.encode(train, test)
    exact = {"alpha": 0, "solver": "lbfgs", "tol": 1e-10, "max_iter": 5000}
    linear = FairRegressor(0, loss="poisson", hidden_layer_sizes=(), alpha=0, random_state=0)
    tweedie = clone(linear).set_params(loss="tweedie")
    fair = clone(linear).set_params(fairness_weight=30)
    pairs = {
        "Poisson at λ = 0, and scikit-learn's GLM": (linear, PoissonRegressor(**exact)),
        "Tweedie at λ = 0, and scikit-learn's GLM": (tweedie, TweedieRegressor(power=1.5, **exact)),
        "Poisson at λ = 30, with two seeds": (fair, clone(fair).set_params(random_state=1)),
    }

    def prices(model, solver):
        if not isinstance(model, FairRegressor):
            return model.fit(train.X, train.y, sample_weight=train.weight).predict(test.X)
        model = clone(model).set_params(solver=solver)
        model.fit(train.X, train.y, sample_weight=train.weight, sensitive_features=train.group)
        return model.predict(test.X)

    for name, (first, second) in pairs.items():
        row = {"Two models": name}
        for solver in "auto", "adam":
            apart = np.abs(prices(first, solver) / prices(second, solver) - 1).max()
            row[f'`solver="{solver}"`'] = f"{apart:.2%}"
        yield row


def postcodes(n_levels, skew, sizes):
    """A postcode tells the share of a group, and also has an effect of its own."""
    rng = np.random.default_rng(0)
    share = rng.beta(0.7, 0.7, n_levels)
    effect = 0.3 * rng.normal(size=n_levels) + 1.2 * (share - 0.5)
    frequency = np.arange(1.0, n_levels + 1) ** -skew
    for n_rows in sizes:
        level = rng.choice(n_levels, n_rows, p=frequency / frequency.sum())
        group, x = rng.random(n_rows) < share[level], rng.normal(size=n_rows)
        y = 0.9 * x + effect[level] + 0.5 * group - 0.3 + rng.logistic(size=n_rows) > 0
        yield tasks.Rows(
            pd.DataFrame({"x": x, "postcode": np.char.add("p", level.astype(str))}), y, group
        )


def postcode_search(n_levels, skew, n_rows):
    row = {"Postcodes": f"{n_levels:,}, {'skewed' if skew else 'even'} in size"}
    for name, columns in ("Without the column", ["x"]), ("With it", ["x", "postcode"]):
        parts = postcodes(n_levels, skew, [n_rows, 60_000])
        train, new = (rows._replace(X=rows.X[columns]) for rows in parts)
        search = FairSearchCV(ours.estimator(False, True), max_unfairness=0.05, scoring="roc_auc")
        search.fit(train.X, train.y, sensitive_features=train.group)
        gap = -kolmogorov_scorer(search, new.X, sensitive_features=new.group)
        row[name] = f"{auc(search, new):.3f} at {gap:.3f}"
    return row | {"The search's estimate": f"{search.best_unfairness_:.3f}"}


def run(output):
    ((train, test),) = tasks.splits("motor")
    train = train.take(slice(3000 if output.quick else None))
    output.table("offset", list(with_offset(train, test, output.quick)))
    if not output.quick:
        output.table("glm", list(agreement(train, test)))
        cases = (600, 0), (600, 1), (1500, 0), (1500, 1)
        output.table("postcodes", [postcode_search(*case, 8000) for case in cases])
