"""What each criterion costs on Adult: test unfairness under it, and test accuracy."""

from benchmarks import tasks
from fairipm import FairClassifier, fairness_path
from fairipm.metrics import make_fairness_scorer, unfairness_report

CRITERIA = "statistical_parity", "equal_opportunity", "equalized_odds", "risk_parity"


def run(output):
    train, test = tasks.encode(*tasks.splits("adult")[0])
    rows = []
    for criterion in CRITERIA[: 1 if output.quick else None]:
        model = FairClassifier(criterion=criterion, random_state=0)
        path = fairness_path(
            model,
            train.X,
            train.y,
            sensitive_features=train.group,
            fairness_weights=[0, 1, 3, 10, 30],
        )
        scorer, row = make_fairness_scorer(criterion=criterion), {"Criterion": f"`{criterion}`"}
        for fitted in path:
            unfairness = -scorer(fitted, test.X, test.y, sensitive_features=test.group)
            row[f"λ = {fitted.fairness_weight}"] = (
                f"{unfairness:.3f} / {fitted.score(test.X, test.y):.3f}"
            )
        report = unfairness_report(
            test.y,
            path[0].predict_proba(test.X),
            sensitive_features=test.group,
            criterion=criterion,
            random_state=0,
        )
        rows.append(row | {"Noise floor": f"{report.loc['kolmogorov', 'noise_floor']:.3f}"})
    output.table("criteria", rows)
