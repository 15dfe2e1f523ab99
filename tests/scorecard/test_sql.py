"""Each query runs on real databases, and gives what `predict` does.

PostgreSQL joins in if FAIRIPM_POSTGRES holds a connection string, and psycopg is installed.
"""

import os
import sqlite3
from contextlib import closing

import duckdb
import numpy as np
import pandas as pd
import pytest
from sklearn.pipeline import make_pipeline

from fairipm import FairClassifier, FairRegressor
from fairipm.scorecard import Scorecard, to_sql
from tests.scorecard.applicants import LINEAR, MODEL, NEW, ODD_NAME, X, Y, to_a_rule

pytestmark = pytest.mark.filterwarnings("ignore::fairipm.FairnessWarning")
CONNECT = {"sqlite": lambda: sqlite3.connect(":memory:"), "duckdb": duckdb.connect}
if address := os.environ.get("FAIRIPM_POSTGRES"):
    import psycopg

    CONNECT["postgres"] = lambda: psycopg.connect(address)
TYPES = {"b": "BOOLEAN", "i": "INTEGER", "f": "DOUBLE PRECISION"}
every_database = pytest.mark.parametrize("dialect", CONNECT)


def run(model, rows, dialect):
    """Return the query's rows, in the order of these."""
    age = rows["age"] if rows["age"].dtype.kind in "if" else rows["age"].astype(str)
    rows = rows.astype({"branch": int}).assign(age=age, id=range(len(rows)))
    types = [TYPES.get(dtype.kind, "TEXT") for dtype in rows.dtypes]
    columns = ('"' + name.replace('"', '""') + '"' for name in rows)
    marks = ", ".join(["%s" if dialect == "postgres" else "?"] * rows.shape[1])
    values = rows.astype(object).where(rows.notna(), None).to_numpy().tolist()
    with closing(CONNECT[dialect]()) as connection:
        cursor = connection.cursor()
        cursor.execute(f"CREATE TEMP TABLE t ({', '.join(map('{} {}'.format, columns, types))})")
        cursor.executemany(f"INSERT INTO t VALUES ({marks})", values)
        cursor.execute(to_sql(model, table="t", dialect=dialect))
        names = [each[0] for each in cursor.description]
        result = pd.DataFrame(cursor.fetchall(), columns=names).sort_values("id")
    assert names[: rows.shape[1]] == list(rows)
    return result


def hard_rows(model):
    """Some usual rows, every edge and its neighbours, and values that `fit` never saw."""
    parts, one = [NEW[:100]], NEW[1:2]
    for line in model.effects_.query("feature in ['income', @ODD_NAME, 'months']").itertuples():
        if np.isfinite(line.high):
            near = np.nextafter(line.high, [-np.inf, line.high, np.inf])
            parts += [one.assign(**{line.feature: value}) for value in near]
    parts += [one.assign(job=job) for job in ("pilot", " OFFICE ", "aa", "Aa ", "", "?")]
    parts += [one.assign(months=value) for value in (-9, -7, np.nan, 1e6, -1e6)]
    return pd.concat([*parts, one.assign(branch=99)], ignore_index=True)


@every_database
def test_a_scorecard(dialect):
    card, rows = Scorecard.from_estimator(MODEL), hard_rows(MODEL)
    result = run(card, rows, dialect)
    np.testing.assert_array_equal(result["score"], card.points(rows))
    np.testing.assert_array_equal(result["decision"], card.predict(rows))


@every_database
@pytest.mark.parametrize("ages", [[18, 25, 26, 60, 61, 120], [17, 25, 25.5, 60, np.nan, 121]])
def test_a_column_that_was_cut_may_hold_its_numbers(ages, dialect):
    card, rows = Scorecard.from_estimator(MODEL), NEW[:6].assign(age=ages)
    expected = card.points(rows.assign(age=pd.cut(ages, [17, 25, 60, 120])))
    np.testing.assert_array_equal(run(card, rows, dialect)["score"], expected)


@every_database
@pytest.mark.parametrize("kind", ["the first class", "the second class", "slopes"])
def test_a_classifier(kind, dialect):
    model, positive = MODEL, 0
    if kind == "the second class":
        model, positive = to_a_rule(Y == "default", None), 1
    if kind == "slopes":
        model, positive = FairClassifier(0, **LINEAR).fit(X, (Y == "default") * 1), 1
    rows = hard_rows(MODEL)
    result, expected = run(model, rows, dialect), model.predict_proba(rows)[:, positive]
    np.testing.assert_allclose(result["score"], expected, rtol=1e-9, atol=1e-15)
    np.testing.assert_array_equal(result["decision"], model.predict(rows))


@every_database
@pytest.mark.parametrize("max_bins", [None, 5])
@pytest.mark.parametrize("loss", ["squared_error", "tweedie"])
def test_a_regressor_with_an_offset(loss, max_bins, dialect):
    scale = np.sin(np.arange(len(X))) / 5
    model = FairRegressor(0, loss=loss, offset="log scale", max_bins=max_bins, **LINEAR)
    model.fit(X.assign(**{"log scale": scale}), (Y == "default") * np.exp(scale))
    rows = hard_rows(model if max_bins else MODEL).assign(**{"log scale": -0.25})
    np.testing.assert_allclose(run(model, rows, dialect)["score"], model.predict(rows), rtol=1e-9)
    assert run(model, rows[:1].assign(**{"log scale": np.nan}), dialect)["score"].isna().all()


def test_what_cannot_be_exported_is_refused_with_the_way_that_works():
    numbers = X[["months", ODD_NAME]]
    linear = FairClassifier(0, hidden_layer_sizes=(), max_iter=1)
    refused = [
        (linear, numbers.to_numpy(), Y, "Fit the model on a data frame"),
        (linear, numbers, X["branch"].to_numpy(int), "one class against the rest"),
        (linear, numbers.rename(columns={"months": "Score"}), Y, "rename the column 'Score'"),
        (make_pipeline("passthrough", linear), numbers, Y, "the Pipeline around the model"),
        (FairClassifier(0, max_iter=1), numbers, Y, "fairipm.onnx"),
    ]
    for model, table, y, message in refused:
        with pytest.raises(ValueError, match=message):
            to_sql(model.fit(table, y), table="t")
