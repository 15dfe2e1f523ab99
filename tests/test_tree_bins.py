from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from fairipm import TreeBinEncoder
from tests.helpers import toy

X, VALUE, LABEL, _ = toy()


@pytest.mark.parametrize(
    ("y", "tree"), [(LABEL, DecisionTreeClassifier), (VALUE, DecisionTreeRegressor)]
)
def test_columns_are_the_scaled_value_and_a_trees_splits(y, tree):
    column = X[:, :1]
    nodes = tree(max_leaf_nodes=6).fit(column, y).tree_
    steps = column > np.sort(nodes.threshold[nodes.feature == 0])
    expected = np.c_[(column - column.mean()) / column.std(), steps]
    np.testing.assert_allclose(TreeBinEncoder(6).fit_transform(column, y), expected, atol=1e-12)


def test_names_large_offsets_and_constant_columns():
    frame = pd.DataFrame({"time": 1.7e9 + np.arange(100), "flat": 3}, index=range(100, 0, -1))
    out = TreeBinEncoder().set_output(transform="pandas").fit_transform(frame, np.arange(100) > 41)
    assert list(out) == ["time", "time>1700000041.5", "flat"]
    assert out.index.equals(frame.index)
    assert not out["flat"].any()


@pytest.mark.parametrize("y", [LABEL, VALUE])
@pytest.mark.parametrize("weights", [np.ones(len(X)), np.arange(len(X)) % 3])
def test_missing_rows_get_an_indicator_and_count_nowhere_else(y, weights):
    absent = X[:, 1] > 0.5
    incomplete = np.c_[np.where(absent, np.nan, X[:, 0]), X[:, 2]]
    encoder = TreeBinEncoder(4).fit(incomplete, y, weights)
    known = TreeBinEncoder(4).fit(X[~absent, :1], y[~absent], weights[~absent])
    complete = TreeBinEncoder(4).fit(X[:, 2:3], y, weights)
    first = known.transform(X[:, :1]) * ~absent[:, None]
    expected = np.c_[first, absent, complete.transform(X[:, 2:3])]
    np.testing.assert_allclose(encoder.transform(incomplete), expected, atol=1e-12)
    assert encoder.has_missing_.tolist() == [True, False]


COLUMNS = {"age": [20, 40, None], "owner": [True, None, True], "void": [None] * 3}


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame(COLUMNS),
        pd.DataFrame(COLUMNS, dtype=float),
        pd.DataFrame(COLUMNS).astype({"age": "Int64", "owner": "boolean", "void": "Float64"}),
        pd.DataFrame(COLUMNS).convert_dtypes(dtype_backend="pyarrow"),
        pl.DataFrame(COLUMNS),
    ],
    ids=["objects", "floats", "nullable", "arrow", "polars"],
)
def test_every_kind_of_null_and_a_column_of_nothing_else(frame):
    encoder = TreeBinEncoder().fit(frame, [0, 1, 1])
    columns = encoder.transform(frame).T.tolist()
    assert list(zip(encoder.get_feature_names_out(list(COLUMNS)), columns, strict=True)) == [
        ("age", [-1, 1, 0]),
        ("age>30", [0, 1, 0]),
        ("age is missing", [0, 0, 1]),
        ("owner", [0, 0, 0]),
        ("owner is missing", [0, 1, 0]),
        ("void", [0, 0, 0]),
        ("void is missing", [1, 1, 1]),
    ]


def test_a_missing_value_in_a_row_of_weight_zero_can_be_transformed():
    out = TreeBinEncoder().fit_transform([[1], [3], [np.nan]], [0, 1, 1], sample_weight=[1, 1, 0])
    assert out.tolist() == [[-1, 0, 0], [1, 1, 0], [0, 0, 1]]


@pytest.mark.parametrize(("form", "name"), [(pd.DataFrame, "'debt'"), (np.asarray, "1")])
def test_a_new_missing_value_is_refused_by_column(form, name):
    frame = pd.DataFrame({"age": [1, np.nan, 3], "debt": [1, 2, 3]})
    encoder = TreeBinEncoder().fit(form(frame), [0, 1, 1])
    with pytest.raises(ValueError, match=rf"column\(s\) {name}, which had none in fit"):
        encoder.transform(form(frame.assign(debt=[1, 2, np.nan])))


def test_infinity_is_refused():
    encoder = TreeBinEncoder().fit([[1], [np.nan]], [0, 1])
    with pytest.raises(ValueError, match="infinity"):
        encoder.transform([[np.inf]])
    with pytest.raises(ValueError, match="infinity"):
        encoder.fit([[-np.inf], [np.nan]], [0, 1])


@pytest.mark.parametrize(
    "y",
    [
        VALUE.astype(object),
        [Decimal(value) for value in VALUE],
        [Decimal(VALUE[0]), *VALUE[1:]],
        pd.Series(VALUE, dtype="Float64"),
        pd.Series(VALUE, dtype="float64[pyarrow]"),
    ],
    ids=["objects", "decimals", "mixed", "nullable", "arrow"],
)
def test_numbers_in_y_are_numbers_whatever_holds_them(y):
    expected = TreeBinEncoder(6).fit_transform(X, VALUE)
    np.testing.assert_array_equal(TreeBinEncoder(6).fit_transform(X, y), expected)


@pytest.mark.parametrize("form", [np.asarray, np.ndarray.tolist, pd.Series, pd.Categorical])
def test_many_numbers_as_text_in_y_are_refused(form):
    codes = np.arange(len(X))
    with pytest.raises(ValueError, match="21 distinct numbers as text"):
        TreeBinEncoder().fit(X, form((codes % 21).astype(str)))
    for labels in (codes % 20).astype(str), np.char.add("class ", (codes % 21).astype(str)):
        out = TreeBinEncoder(2).fit_transform(codes[:, None], form(labels))
        assert out.shape == (len(X), 2)
