"""FairGBM: boosted trees under equalized odds, as bounds on the gaps in both error rates.

It needs `pip install fairgbm==0.9.14`, and Linux.
"""

import fairgbm


def frontier(train, test, regression, tolerances=(0, 0.01, 0.03, 0.05, 0.1)):
    for tolerance in tolerances:
        # These are FairGBMClassifier's defaults. That class passes force_all_finite to
        # scikit-learn, which no longer takes it.
        params = {
            "objective": "constrained_cross_entropy",
            "constraint_type": "FPR,FNR",
            "multiplier_learning_rate": 0.1,
            "constraint_fpr_tolerance": tolerance,
            "constraint_fnr_tolerance": tolerance,
            "seed": 0,
            "verbose": -1,
        }
        rows = fairgbm.Dataset(train.X, train.y, constraint_group=train.group)
        scores = fairgbm.train(params, rows, num_boost_round=100).predict(test.X)
        yield scores, scores > 0.5
