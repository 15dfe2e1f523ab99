"""Train a fair credit model on made-up applicants, and save its audit in the current folder."""

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

from fairipm import FairClassifier
from fairipm.audit import AuditReport
from fairipm.metrics import make_fairness_scorer

# Made-up applicants. The model never sees sex, but income and job give it away.
rng, n = np.random.default_rng(0), 40_000
sex = pd.Series(rng.choice(["female", "male"], n), name="sex")
income, debt = rng.lognormal(10.4 + 0.3 * (sex == "male"), 0.4), rng.beta(2, 5, n)
job = np.where(rng.random(n) < 0.25 + 0.5 * (sex == "male"), "trade", "office")
repaid = 3 * (np.log(income) - 10) - 6 * debt + rng.logistic(size=n) > 0
X = pd.DataFrame({"income": income, "debt": debt, "job": job})
parts = train_test_split(X, repaid, sex, test_size=0.75, random_state=0)
X, X_test, y, y_test, sex, sex_test = parts

# The four-fifths rule, when 50% to 70% are approved, is a budget of 0.2.
rule = make_fairness_scorer("ratio", selection_rate=(0.5, 0.7))
fair = FairClassifier(max_unfairness=0.2, metric=rule, random_state=0)
fair.fit(X, y, sensitive_features=sex)

in_use = FairClassifier(fairness_weight=0, random_state=0).fit(X, y)
report = AuditReport.from_estimator(
    fair, X_test, y_test, sensitive_features=sex_test, baseline=in_use, random_state=0
)
report.save("audit.html")
print(report.comparison[["measure", "baseline", "model"]].round(3).to_string(index=False))
print("The rule", report.budget["verdict"].item())
