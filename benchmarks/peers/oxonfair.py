"""OxonFair: boosted trees with a threshold for each inferred group, so it predicts blind.

It needs `pip install oxonfair==0.3`. Its score is the trees' margin plus the inferred group's
offset, which is chosen for the cut-off at 0 alone.
"""

from oxonfair import DataDict, FairPredictor
from oxonfair.utils.group_metrics import accuracy, demographic_parity, disparate_impact

from benchmarks.peers import base_model
from benchmarks.tasks import split


def frontier(train, test, regression, bounds=(0.005, 0.02, 0.04, 0.06, 0.1)):
    seen, held_out = split(train, seed=0)
    model = FairPredictor(
        base_model(trees=True, regression=False).fit(seen.X, seen.y),
        DataDict(held_out.y, held_out.X, held_out.group),
        inferred_groups=base_model(trees=True, regression=False).fit(seen.X, seen.group),
    )
    for bound in bounds:
        model.fit(accuracy, demographic_parity, bound, recompute=False)
        negative, positive = model.predict_proba(test.X).T
        yield positive - negative, positive > negative


def corrected(in_use, train, test, ratio):
    """Return a given model's test decisions, once they keep a ratio on rows that it never saw."""
    seen, held_out = split(train, seed=0)
    model = FairPredictor(
        in_use,
        DataDict(held_out.y, held_out.X, held_out.group),
        inferred_groups=base_model(trees=True, regression=False).fit(seen.X, seen.group),
    )
    model.fit(accuracy, disparate_impact, ratio)
    negative, positive = model.predict_proba(test.X).T
    return positive > negative
