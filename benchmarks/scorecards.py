"""The plain card beside optbinning's, the plain tariff beside glum's, and the bands' errors."""

import time
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special
from sklearn.metrics import d2_tweedie_score, roc_auc_score

from benchmarks import tasks
from fairipm import FairClassifier, FairRegressor
from fairipm.metrics import make_fairness_scorer

MAX_BINS = 8
BANDED = {"hidden_layer_sizes": (), "max_bins": MAX_BINS, "random_state": 0}


class Fitted(NamedTuple):
    raw_output: object  # takes X
    n_bands: int  # in all the numeric columns


def numeric(X):
    return list(X.select_dtypes("number"))


def ours(rows):
    kind = FairClassifier if rows.weight is None else FairRegressor
    model = kind(0, **BANDED, **({} if rows.weight is None else {"loss": "poisson"}))
    model.fit(rows.X, rows.y, sample_weight=rows.weight)
    n_bands = model.effects_["high"].notna().sum()
    if rows.weight is None:
        return Fitted(model.decision_function, n_bands)
    return Fitted(lambda X: np.log(model.predict(X)), n_bands)


def optbinning_card(rows):
    """Its defaults, with the same limit on the bands, and a logistic regression on their WoE."""
    from optbinning import BinningProcess, Scorecard
    from sklearn.linear_model import LogisticRegression

    texts = [name for name in rows.X if name not in numeric(rows.X)]
    as_objects = dict.fromkeys(texts, object)
    binning = BinningProcess(list(rows.X), max_n_bins=MAX_BINS, categorical_variables=texts)
    card = Scorecard(binning, LogisticRegression(max_iter=1000))
    card.fit(rows.X.astype(as_objects), rows.y)
    binned = map(card.binning_process_.get_binned_variable, numeric(rows.X))
    n_bands = sum(len(each.splits) + 1 for each in binned)
    return Fitted(lambda X: card.decision_function(X.astype(as_objects)), n_bands)


def glum_tariff(rows):
    """glum makes no bands, so it gets quantiles, and a ridge that is too small to matter."""
    from glum import GeneralizedLinearRegressor

    shares = np.arange(1, MAX_BINS) / MAX_BINS
    edges = {name: np.unique(rows.X[name].quantile(shares)) for name in numeric(rows.X)}

    def banded(X):
        bands = {name: np.searchsorted(own, X[name]) for name, own in edges.items()}
        return X.assign(**bands).astype("category")

    model = GeneralizedLinearRegressor(family="poisson", alpha=1e-6, l1_ratio=0)
    model.fit(banded(rows.X), rows.y, sample_weight=rows.weight)
    n_bands = banded(rows.X)[list(edges)].nunique().sum()
    return Fitted(lambda X: model.linear_predictor(banded(X)), n_bands)


def score(raw, rows):
    if rows.weight is None:
        return roc_auc_score(rows.y, raw)
    return d2_tweedie_score(rows.y, np.exp(raw), sample_weight=rows.weight, power=1)


def on_halves(fit, rows, seed):
    """Fit each half, and score it on the other."""
    order = np.random.default_rng(seed).permutation(len(rows.y))
    halves, start = list(map(rows.take, np.array_split(order, 2))), time.perf_counter()
    models = list(map(fit, halves))
    seconds = (time.perf_counter() - start) / 2
    scores = [score(k.raw_output(own.X), own) for k, own in zip(models, halves[::-1], strict=True)]
    apart = np.std(np.subtract(*(each.raw_output(rows.X) for each in models)))
    return np.mean(scores), np.mean([each.n_bands for each in models]), apart, seconds


def beside_peers(quick):
    cases = {
        "Mortgages, AUC": (tasks.mortgages, "optbinning", optbinning_card),
        "Credit, AUC": (tasks.credit, "optbinning", optbinning_card),
        "Motor claims, deviance explained": (tasks.motor, "glum", glum_tariff),
    }
    for name, (load, peer, of_peer) in list(cases.items())[: 1 if quick else None]:
        rows = load()
        for method, fit in {"fairipm": ours, **({} if quick else {peer: of_peer})}.items():
            results = [on_halves(fit, rows, seed) for seed in range(1 if quick else 3)]
            value, n_bands, apart, seconds = np.median(results, axis=0)
            yield {
                "Data and score": name,
                "Method": method,
                "Score": f"{value:.3f}",
                "Numeric bands": f"{n_bands:.0f}",
                "Halves differ by": f"{apart:.3f}",
                "Seconds": f"{seconds:.1f}",
            }


def simulated(n_rows, rng):
    group = rng.integers(2, size=n_rows)
    X = pd.DataFrame(rng.normal(size=(n_rows, 4)), columns=["line", "curve", "step", "noise"])
    X["line"] += 0.4 * group
    truth = pd.DataFrame({"line": 0.7 * X["line"], "curve": 0.5 * np.sin(2 * X["curve"])})
    truth = truth.assign(step=0.8 * (X["step"] > 1), noise=0.0)
    return X, rng.random(n_rows) < special.expit(truth.sum(axis=1) - 1), group, truth - truth.mean()


def known_effects(n_trials):
    rule = {"max_unfairness": 0.2, "metric": make_fairness_scorer("ratio", selection_rate=0.3)}
    for n_rows in 2000, 20_000:
        rng, hits, spans = np.random.default_rng(0), [], []
        for _ in range(n_trials):
            X, y, group, truth = simulated(n_rows, rng)
            effects = FairClassifier(0, **BANDED, max_iter=2).fit(X, y).effects_.dropna()
            for name in "line", "curve", "step":
                own = effects[effects["feature"] == name]
                means = truth[name].groupby(np.searchsorted(own["high"], X[name])).mean()
                is_hit = np.abs(own["effect"] - means.to_numpy()) <= 1.96 * own["std_error"] + 1e-9
                hits += [(name, each) for each in is_hit]
            fair = FairClassifier(**BANDED, **rule).fit(X, y, sensitive_features=group).effects_
            spans.append([np.ptp(k.query("feature == 'noise'")["effect"]) for k in (effects, fair)])
        coverage = pd.DataFrame(hits).groupby(0, sort=False)[1].mean()
        yield {
            "Rows": f"{n_rows:,}",
            **{f"Coverage, of a {name}": f"{value:.0%}" for name, value in coverage.items()},
            "Span of noise": f"{np.mean(spans, axis=0)[0]:.3f}",
            "The same, under a budget": f"{np.mean(spans, axis=0)[1]:.3f}",
        }


def run(output):
    output.table("scorecards", list(beside_peers(output.quick)), timed=True)
    output.table("known effects", list(known_effects(1 if output.quick else 60)))
