from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from fairipm import FairClassifier, FairRegressor
from fairipm.metrics import kernel_unfairness, kolmogorov_unfairness
from tests.helpers import METRICS, scores

pytestmark = pytest.mark.filterwarnings("ignore::fairipm.FairnessWarning")
ALL = {**METRICS, **{k: partial(kernel_unfairness, kernel=k) for k in ("gaussian", "laplacian")}}
every_metric = pytest.mark.parametrize("metric", ALL.values(), ids=ALL)
values = st.one_of(st.integers(-3, 3), st.integers(-800, 800).map(lambda k: k / 8))
sample = st.lists(values, min_size=1, max_size=30)
samples = st.lists(sample, min_size=2, max_size=4)
seeds = st.integers(0, 1000).map(np.random.default_rng)


def flatten(by_group):
    sizes = [len(group) for group in by_group]
    return np.concatenate(by_group, dtype=float), np.repeat(range(len(sizes)), sizes)


def close(value):
    return pytest.approx(value, rel=1e-9, abs=1e-6)


@every_metric
@given(a=sample, b=sample)
def test_symmetric_and_not_negative(metric, a, b):
    y_pred, groups = flatten([a, b])
    value = metric(None, y_pred, sensitive_features=groups)
    assert value >= 0
    assert value == close(metric(None, y_pred, sensitive_features=1 - groups))


@every_metric
@given(a=sample)
def test_zero_on_equal_samples(metric, a):
    y_pred, groups = flatten([a, a[::-1], a * 3])
    assert metric(None, y_pred, sensitive_features=groups) == 0


@every_metric
@given(by_group=samples, rng=seeds)
def test_row_order_and_group_names_do_not_matter(metric, by_group, rng):
    y_pred, groups = flatten(by_group)
    order, names = rng.permutation(len(groups)), rng.permutation([*"wxyz"])
    shuffled = metric(None, y_pred[order], sensitive_features=names[groups[order]])
    assert shuffled == close(metric(None, y_pred, sensitive_features=groups))


@every_metric
@given(by_group=samples, rng=seeds, criterion=st.sampled_from(["risk_parity", "equalized_odds"]))
def test_whole_weights_are_repeated_rows(metric, by_group, rng, criterion):
    y_pred, groups = flatten(by_group)
    y_true, weights = rng.normal(size=len(groups)), rng.integers(0, 4, len(groups))
    firsts = np.unique(groups, return_index=True)[1]
    y_true[firsts], weights[firsts] = 0.5, 1  # so that some stratum has groups to compare
    metric = partial(metric, criterion=criterion, target_type="regression")
    rows = np.repeat(range(len(groups)), weights)
    weighted = metric(y_true, y_pred, sensitive_features=groups, sample_weight=weights)
    assert weighted == close(metric(y_true[rows], y_pred[rows], sensitive_features=groups[rows]))


@given(by_group=samples)
def test_kolmogorov_ignores_an_increasing_map(by_group):
    y_pred, groups = flatten(by_group)
    mapped = kolmogorov_unfairness(None, np.exp(y_pred / 9), sensitive_features=groups)
    assert mapped == kolmogorov_unfairness(None, y_pred, sensitive_features=groups)


@pytest.mark.parametrize("kind", [FairClassifier, FairRegressor])
@settings(max_examples=60)
@given(
    table=arrays(
        float, st.tuples(st.integers(2, 20), st.just(4)), elements=st.floats(-1e150, 1e150)
    )
)
def test_accepted_data_gives_finite_predictions(kind, table):
    X, parity = table[:, :3], np.arange(len(table)) % 2
    y = parity if kind is FairClassifier else table[:, 3]
    model = kind(max_iter=20, random_state=0).fit(X, y, sensitive_features=parity)
    assert np.isfinite(scores(model, X)).all()
