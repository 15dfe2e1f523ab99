"""Train a fair credit model on made-up applicants, and save its audit in the current folder."""

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split

from fairipm import FairBoostingClassifier, FairSearchCV
from fairipm.audit import AuditReport
from fairipm.metrics import kolmogorov_unfairness

# Made-up applicants. The model never sees sex, but income and job give it away.
rng, n = np.random.default_rng(0), 20_000
sex = rng.choice(["female", "male"], n)
income, debt = rng.lognormal(10.4 + 0.3 * (sex == "male"), 0.4), rng.beta(2, 5, n)
job = np.where(rng.random(n) < 0.25 + 0.5 * (sex == "male"), "trade", "office")
repaid = 3 * (np.log(income) - 10) - 6 * debt + rng.logistic(size=n) > 0
X = pd.DataFrame({"income": income, "debt": debt, "job": job})
X, X_test, y, y_test, sex, sex_test = train_test_split(X, repaid, sex, random_state=0)

ordinary = FairBoostingClassifier(fairness_weight=0).fit(X, y)
search = FairSearchCV(FairBoostingClassifier(random_state=0), max_unfairness=0.05, cv=3)
search.fit(X, y, sensitive_features=sex)

for name, model in {"ordinary": ordinary, "fair": search}.items():
    gap = kolmogorov_unfairness(y_test, model.predict_proba(X_test), sensitive_features=sex_test)
    print(f"{name}: test accuracy {model.score(X_test, y_test):.3f}, unfairness {gap:.3f}")

AuditReport.from_estimator(search, X_test, y_test, sensitive_features=sex_test).save("audit.html")
print("Saved audit.html")
