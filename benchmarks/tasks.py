"""The real data sets, read from the folder that FAIRIPM_DATA names, in their published layout."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from docs.examples.adult import read_adult
from fairipm import TreeBinEncoder

REGRESSION = ("crime_reg", "student_por", "student_mat")
TASKS = ("adult", "compas", "drug", "crime", *REGRESSION)


class Rows(NamedTuple):
    X: pd.DataFrame | np.ndarray
    y: np.ndarray
    group: np.ndarray  # 0 or 1


def data_file(name):
    if "FAIRIPM_DATA" not in os.environ:
        raise SystemExit("Set FAIRIPM_DATA to the folder with the data; see docs/benchmarks.md.")
    return Path(os.environ["FAIRIPM_DATA"]) / name


def adult(name):
    X, y, sex = read_adult(data_file(name))
    return _rows(X, y, sex == "Male")


def compas_table():
    table = pd.read_csv(data_file("compas-scores-two-years.csv"))
    return table[table["days_b_screening_arrest"].between(-30, 30)]


def compas():
    table = compas_table().query("race in ['African-American', 'Caucasian']")
    counts = ["juv_fel_count", "juv_misd_count", "juv_other_count", "priors_count"]
    X = table[["sex", "age", "age_cat", *counts, "c_charge_degree"]]
    return _rows(X, table["two_year_recid"], table["race"] == "Caucasian")


def drug(substance="cannabis"):
    table = pd.read_csv(data_file("drug_consumption.data"), header=None)
    used = table[{"cannabis": 18, "heroin": 23}[substance]] != "CL0"
    X = table.loc[:, 1:12].drop(columns=5).add_prefix("x")
    return _rows(X, used.astype(int), np.isclose(table[5], -0.31685))


def crime(regression):
    table = pd.read_csv(data_file("communities.data"), header=None, na_values="?")
    rate, black = table[127], table[7]  # ViolentCrimesPerPop, racepctblack
    X = table.loc[:, 5:126].drop(columns=7).dropna(axis=1).add_prefix("x")
    return _rows(X, rate if regression else (rate >= rate.mean()) * 1, black > black.median())


def student(subject):
    table = pd.read_csv(data_file(f"student-{subject}.csv"), sep=";")
    return _rows(table.drop(columns=["sex", "G3"]), table["G3"].astype(float), table["sex"] == "M")


def splits(task, seeds=range(5)):
    """Return (train, test) pairs: Adult's published split, or a random one for each seed."""
    if task == "adult":
        return [(adult("adult.data"), adult("adult.test"))]
    if task.startswith("student"):
        rows = student(task[-3:])
    elif task.startswith("crime"):
        rows = crime(regression=task in REGRESSION)
    else:
        rows = {"compas": compas, "drug": drug}[task]()
    return [split(rows, seed) for seed in seeds]


def split(rows, seed):
    parts = train_test_split(*rows, random_state=seed)
    return Rows(*parts[::2]), Rows(*parts[1::2])


def make_encoder(tree_bins=False):
    return make_column_transformer(
        (
            OneHotEncoder(handle_unknown="ignore", sparse_output=False),
            make_column_selector(dtype_exclude="number"),
        ),
        remainder=TreeBinEncoder() if tree_bins else StandardScaler(),
    )


def encode(train, test, *, aware=False, tree_bins=False):
    """Encode both parts by the training rows. `aware` adds the group as a column."""
    encoder = make_encoder(tree_bins).fit(train.X, train.y)

    def encoded(rows):
        X = encoder.transform(rows.X)
        return rows._replace(X=np.column_stack([X, rows.group]) if aware else X)

    return encoded(train), encoded(test)


def _rows(X, y, group):
    return Rows(X, np.asarray(y), np.asarray(group, dtype=int))
