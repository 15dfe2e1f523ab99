"""Search over λ on the Adult census data, and test the chosen model.

Usage: python docs/examples/adult.py FOLDER

FOLDER holds adult.data and adult.test, as published by Becker and Kohavi in the UCI Machine
Learning Repository.
"""

import argparse
from pathlib import Path

import pandas as pd
import sklearn
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from fairipm import FairClassifier, best_within_budget
from fairipm.metrics import kolmogorov_scorer

NUMERIC = ["age", "fnlwgt", "education-num", "capital-gain", "capital-loss", "hours-per-week"]
COLUMNS = [
    *("age", "workclass", "fnlwgt", "education", "education-num", "marital-status"),
    *("occupation", "relationship", "race", "sex", "capital-gain", "capital-loss"),
    *("hours-per-week", "native-country", "income"),
]
INCOME = {"<=50K": 0, "<=50K.": 0, ">50K": 1, ">50K.": 1}  # adult.test adds the full stop


def read_adult(path):
    """Return the features without sex, whether income is above 50K, and sex."""
    rows = pd.read_csv(path, header=None, comment="|", skipinitialspace=True).dropna(how="all")
    if rows.shape[1] != len(COLUMNS):
        raise ValueError(f"{path} must have {len(COLUMNS)} comma-separated columns, as published.")
    rows.columns = COLUMNS
    text = rows.columns.difference(NUMERIC)
    rows[text] = rows[text].replace(r"^\s+|\s+$", "", regex=True)
    rows[NUMERIC] = rows[NUMERIC].apply(pd.to_numeric, errors="coerce")
    rows["income"] = rows["income"].map(INCOME)
    if rows.isna().any(axis=None):
        row, column = rows.isna().stack().idxmax()
        raise ValueError(f"{path}: row {row + 1} has no valid {column}. Use the published file.")
    return rows.drop(columns=["fnlwgt", "education", "sex", "income"]), rows["income"], rows["sex"]


def main(folder):
    X, y, sex = read_adult(folder / "adult.data")
    X_test, y_test, sex_test = read_adult(folder / "adult.test")

    sklearn.set_config(enable_metadata_routing=True)
    one_hot = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    encoder = make_column_transformer(
        (one_hot, make_column_selector(dtype_exclude="number")), remainder="passthrough"
    )
    search = GridSearchCV(
        make_pipeline(encoder, FairClassifier(random_state=0)),
        {"fairclassifier__fairness_weight": [0, 1, 3, 10]},
        scoring={"accuracy": "accuracy", "kolmogorov": kolmogorov_scorer},
        refit=best_within_budget(score="accuracy", unfairness="kolmogorov", max_unfairness=0.05),
    ).fit(X, y, sensitive_features=sex)

    results = search.cv_results_
    table = {
        "fairness_weight": results["param_fairclassifier__fairness_weight"],
        "accuracy": results["mean_test_accuracy"],
        "unfairness": -results["mean_test_kolmogorov"],
    }
    print(pd.DataFrame(table).round(3).to_string(index=False))
    unfairness = -kolmogorov_scorer(search, X_test, y_test, sensitive_features=sex_test)
    print(f"Chosen: {search.best_params_}")
    print(f"Test accuracy {search.score(X_test, y_test):.3f}, unfairness {unfairness:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder with adult.data and adult.test")
    main(parser.parse_args().folder)
