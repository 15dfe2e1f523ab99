"""The networks on JAX's default device. Run it again with JAX_PLATFORMS=cpu, to compare."""

from functools import partial

from sklearn.metrics import roc_auc_score

from benchmarks import tasks
from benchmarks.measure import race
from fairipm import FairClassifier, Grouping
from fairipm.metrics import make_fairness_scorer

APART = Grouping("separate")
RULE = make_fairness_scorer("ratio", selection_rate=(0.6, 0.8), favorable="low", grouping=APART)
MODELS = {
    "MLP, by λ": FairClassifier(3, grouping=APART),
    "MLP, to a rule": FairClassifier(max_unfairness=0.2, metric=RULE),
    "Scorecard, to a rule": FairClassifier(
        max_unfairness=0.2, metric=RULE, hidden_layer_sizes=(), max_bins=8
    ),
    "Two layers of 512, by λ": FairClassifier(3, grouping=APART, hidden_layer_sizes=(512, 512)),
}


if __name__ == "__main__":
    train, test = tasks.split(tasks.lending(100_000), 0)
    for name, model in MODELS.items():
        model.set_params(random_state=0)
        fit = partial(model.fit, train.X, train.y, sensitive_features=train.group)
        seconds = race({name: fit}, 1)[name]
        auc = roc_auc_score(test.y, model.predict_proba(test.X)[:, 1])
        unfairness = -RULE(model, test.X, sensitive_features=test.group)
        print(f"{name}: {seconds:.1f} s, AUC {auc:.4f}, unfairness {unfairness:.3f}")
