"""Train a fair credit model on synthetic applicants, and save two plots in the current folder."""

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from fairipm import FairClassifier, FairSearchCV
from fairipm.metrics import unfairness_report
from fairipm.plot import FrontierDisplay, GroupCDFDisplay

# The model never sees sex, but income and job give it away.
rng, n = np.random.default_rng(0), 12_000
sex = rng.choice(["female", "male"], n)
X = pd.DataFrame(
    {
        "income": rng.lognormal(10.4 + 0.3 * (sex == "male"), 0.4),
        "debt_ratio": rng.beta(2, 5, n),
        "job": np.where(rng.random(n) < 0.25 + 0.5 * (sex == "male"), "trade", "office"),
    }
)
repaid = 3 * (np.log(X["income"]) - 10) - 6 * X["debt_ratio"] + rng.logistic(size=n) > 0
X, X_test, y, y_test, sex, sex_test = train_test_split(X, repaid, sex, random_state=0)

encoder = make_column_transformer((OneHotEncoder(), ["job"]), remainder="passthrough")
pipeline = make_pipeline(encoder, FairClassifier(random_state=0))
search = FairSearchCV(pipeline, max_unfairness=0.05, fairness_weights=[0, 0.3, 1, 3, 10, 30])
search.fit(X, y, sensitive_features=sex)

table = pd.DataFrame(search.cv_results_).rename(columns={"mean_test_score": "accuracy"})
print(table[["fairness_weight", "accuracy", "unfairness"]].round(3).to_string(index=False))
print(f"\nChosen: {search.best_params_}. Test accuracy: {search.score(X_test, y_test):.3f}\n")
report = unfairness_report(
    y_test, search.predict_proba(X_test), sensitive_features=sex_test, random_state=0
)
print(report.round(3).to_string())

GroupCDFDisplay.from_estimator(search, X_test, sensitive_features=sex_test).figure_.savefig(
    "distributions.png"
)
FrontierDisplay.from_estimator(search).figure_.savefig("frontier.png")
print("\nSaved distributions.png and frontier.png")
