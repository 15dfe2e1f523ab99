import numpy as np
import pandas as pd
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
