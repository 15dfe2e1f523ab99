"""Our models against ordinary ones when there is no rule, and boosting against FairGBM."""

import lightgbm
import numpy as np
from sklearn import ensemble
from sklearn.linear_model import Ridge
from sklearn.metrics import d2_tweedie_score, r2_score, roc_auc_score
from sklearn.pipeline import make_pipeline

from benchmarks import tasks
from benchmarks.peers import ours
from fairipm import FairBoostingClassifier, FairRegressor, fairness_path
from fairipm.metrics import kolmogorov_unfairness


def contenders(task):
    if task not in tasks.REGRESSION:
        peers = lightgbm.LGBMClassifier(), ensemble.HistGradientBoostingClassifier()
        model = ours.estimator(regression=False, trees=True)
    else:
        loss, objective = ("poisson", "poisson") if task == "motor" else ("squared_error", "l2")
        peers = (
            lightgbm.LGBMRegressor(objective=objective),
            ensemble.HistGradientBoostingRegressor(loss=loss),
        )
        model = ours.estimator(regression=True, trees=True, loss=loss)
    return {
        "fairipm at λ = 0": model.set_params(fairness_weight=0),
        "LightGBM": peers[0].set_params(random_state=0, verbose=-1),
        "`HistGradientBoosting*`": peers[1].set_params(random_state=0),
    }


def fitted_score(task, model, train, test):
    # The peers need text as categoricals, and scikit-learn takes at most 255 levels as such.
    text = train.X.select_dtypes(exclude="number")
    most = 255 if type(model).__module__.startswith("sklearn") else np.inf
    types = {name: column.astype("category").dtype for name, column in text.items()}

    def features(rows):
        X = rows.X.assign(**{k: rows.X[k].where(rows.X[k].isin(types[k].categories)) for k in text})
        X = X.astype(types)
        return X.assign(**{k: X[k].cat.codes for k in text if len(types[k].categories) > most})

    model.fit(features(train), train.y, sample_weight=train.weight)
    if task not in tasks.REGRESSION:
        return roc_auc_score(test.y, model.predict_proba(features(test))[:, 1])
    if task == "motor":
        prediction = model.predict(features(test))
        return d2_tweedie_score(test.y, prediction, sample_weight=test.weight, power=1)
    return r2_score(test.y, model.predict(features(test)))


def unpenalised(names):
    for task in names:
        splits = tasks.splits(task)
        score = "Poisson D²" if task == "motor" else "R²" if task in tasks.REGRESSION else "AUC"
        row = {"Task": f"{task}, {score}"}
        for name, model in contenders(task).items():
            row[name] = f"{np.mean([fitted_score(task, model, *split) for split in splits]):.3f}"
        yield row


def equalized_odds(quick):
    ((train, test),) = tasks.splits("adult")
    model = FairBoostingClassifier(criterion="equalized_odds", random_state=0)
    values = [0] if quick else [0, 10]
    path = fairness_path(
        model, train.X, train.y, sensitive_features=train.group, fairness_weights=values
    )
    outputs = {
        f"fairipm boosting, λ = {each.fairness_weight}": each.predict_proba(test.X)[:, 1]
        for each in path
    }
    if not quick:
        from benchmarks.peers import fairgbm

        tolerances = 0.01, 0.05
        points = fairgbm.frontier(*tasks.encode(train, test), False, tolerances)
        for tolerance, (scores, _) in zip(tolerances, points, strict=True):
            outputs[f"FairGBM, tolerance {tolerance}"] = scores
    options = {"sensitive_features": test.group, "criterion": "equalized_odds"}
    for name, scores in outputs.items():
        decisions = (scores > 0.5).astype(int)
        gap, worst = (kolmogorov_unfairness(test.y, v, **options) for v in (decisions, scores))
        yield {
            "Model": name,
            "Accuracy": f"{np.mean(decisions == test.y):.3f}",
            "Gap in error rates at 0.5": f"{gap:.3f}",
            "Worst gap at any threshold": f"{worst:.3f}",
        }


def on_few_rows(quick):
    """Portuguese grades, without the two earlier grades that give the last away."""
    rows, scores = tasks.student("por"), []
    for seed in range(1 if quick else 8):
        train, test = tasks.split(rows._replace(X=rows.X.drop(columns=["G1", "G2"])), seed)
        ridge = make_pipeline(tasks.make_encoder(), Ridge())
        models = FairRegressor(0, random_state=seed), ridge
        scores.append([each.fit(train.X, train.y).score(test.X, test.y) for each in models])
    names = "`FairRegressor` at λ = 0", "`Ridge`"
    return {name: f"{score:.3f}" for name, score in zip(names, np.mean(scores, 0), strict=True)}


def run(output):
    names = ["compas"] if output.quick else ["adult", "compas", "credit", "motor", "census"]
    output.table("unpenalised", list(unpenalised(names)))
    output.table("odds", list(equalized_odds(output.quick)))
    output.table("small", [on_few_rows(output.quick)])
