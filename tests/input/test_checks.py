"""Input as people bring it, at every entry point."""

import pickle
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression

from fairipm import (
    FairBoostingClassifier,
    FairBoostingRegressor,
    FairClassifier,
    FairnessWarning,
    FairRegressor,
    FairSearchCV,
    fairness_path,
)
from fairipm.metrics import group_report, make_fairness_scorer, ratio_unfairness, unfairness_report
from fairipm.plot import GroupCDFDisplay
from tests.helpers import ESTIMATORS, METRICS, scores, toy

X, _, Y, GROUP = toy(240)
N = len(Y)
NAMES = np.take(["f", "m"], GROUP)
PEER = LogisticRegression().fit(X, Y)
QUICK = {"max_iter": 15, "random_state": 0}


def training(kind, method):
    def call(X, y, criterion, **metadata):
        return scores(getattr(kind(criterion=criterion, **QUICK), method)(X, y, **metadata), X)

    return call


def path(X, y, criterion, **metadata):
    model = FairClassifier(criterion=criterion, **QUICK)
    return scores(fairness_path(model, X, y, fairness_weights=[0, 1], **metadata)[1], X)


def search(X, y, criterion, **metadata):
    model = FairClassifier(criterion=criterion, **QUICK)
    search = FairSearchCV(model, max_unfairness=1, fairness_weights=[0, 1], cv=2)
    return search.fit(X, y, **metadata).cv_results_["unfairness"]


def measuring(function):
    return lambda X, y, **arguments: function(y, np.asarray(X)[:, 0], **arguments)


def scorer(X, y, criterion, **metadata):
    return make_fairness_scorer(criterion=criterion)(PEER, X, y, **metadata)


def report(*args, **kwargs):
    return unfairness_report(*args, n_resamples=5, random_state=0, **kwargs)["value"]


def plot(*args, **kwargs):
    return [gap[:3] for gap in GroupCDFDisplay.from_predictions(*args, **kwargs).gaps.values()]


def table(*args, **kwargs):
    return np.sort(group_report(*args, n_resamples=5, random_state=0, **kwargs)["mean_score"])


BOOSTING = {k.__name__: training(k, "fit") for k in (FairBoostingClassifier, FairBoostingRegressor)}
MEASURES = {
    **METRICS,
    "ratio": partial(ratio_unfairness, selection_rate=0.5),
    "report": report,
    "table": table,
    "plot": plot,
}
TRAINERS = {
    **BOOSTING,
    **{f"{k.__name__}.{m}": training(k, m) for k in ESTIMATORS for m in ("fit", "partial_fit")},
    "path": path,
    "search": search,
}
ENTRIES = {
    **TRAINERS,
    **{name: measuring(f) for name, f in MEASURES.items()},
    "scorer": scorer,
}
everywhere = pytest.mark.parametrize("entry", ENTRIES)
on_whole_samples = pytest.mark.parametrize("entry", [e for e in ENTRIES if "partial" not in e])


def run(entry, X=X, y=Y, groups=GROUP, criterion="statistical_parity", **metadata):
    return ENTRIES[entry](X, y, criterion=criterion, sensitive_features=groups, **metadata)


def spoiled(values, value):
    values = list(values)
    values[7] = value
    return values


@pytest.mark.slow
@pytest.mark.parametrize("entry", TRAINERS)
def test_every_container_of_X_gives_the_same_model(entry, tmp_path):
    np.save(tmp_path / "X.npy", X)
    forms = [
        X.tolist(),
        np.asfortranarray(X),
        np.load(tmp_path / "X.npy", mmap_mode="r"),
        *(pd.DataFrame(X, dtype=dtype) for dtype in (float, "Float64", "float64[pyarrow]")),
        pl.DataFrame(X),
        *(form(X) for form in (sparse.csr_matrix, sparse.csc_array, sparse.coo_array)),
    ]
    expected = run(entry)
    for form in forms:
        np.testing.assert_allclose(run(entry, X=form), expected, atol=1e-12)


@pytest.mark.slow
@everywhere
def test_every_form_of_groups_gives_the_same_result(entry):
    forms = [
        *(NAMES, NAMES.tolist(), NAMES[:, None], GROUP == 1, GROUP * 7.0 - 2),
        (GROUP * 127).astype(np.int8),
        *(pd.Series(NAMES, dtype=dtype) for dtype in (object, "string", "string[pyarrow]")),
        pd.Series(GROUP, dtype="Int8"),
        pd.Categorical(NAMES, categories=["m", "unused", "f"]),
        pd.cut(GROUP, [-1, 0, 1]),
        *(pl.Series(NAMES), pl.Series(NAMES, dtype=pl.Categorical)),
        *(make({"sex": NAMES, "one": np.ones(N)}) for make in (pd.DataFrame, pl.DataFrame, dict)),
    ]
    expected = run(entry)
    for form in forms:
        np.testing.assert_array_equal(run(entry, groups=form), expected)


@everywhere
def test_columns_intersect_without_colliding(entry):
    joined_alike = [[("a,b", "c"), ("a", "b,c")][1 - g] for g in GROUP]
    np.testing.assert_array_equal(run(entry, groups=joined_alike), run(entry))
    np.testing.assert_array_equal(run(entry, groups=pd.Series(joined_alike)), run(entry))


def test_narrow_codes_do_not_overflow_when_intersected():
    a, b = (np.arange(4500) % 15).astype(np.int8), (np.arange(4500) // 300).astype(np.int8)
    model = FairRegressor(0, max_iter=1).fit(b[:, None], a, sensitive_features=np.c_[a, b])
    assert len(model.group_labels_) == 225


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize("labels", [["no", "yes"], [False, True], [0, 2], [-1, 1]], ids=str)
@pytest.mark.parametrize("container", [list, pd.Series, pd.Categorical, pl.Series, pd.array])
def test_labels_come_back_as_given(method, labels, container):
    expected = getattr(FairClassifier(**QUICK), method)(X, Y, sensitive_features=GROUP).predict(X)
    y = container([labels[k] for k in Y])
    model = getattr(FairClassifier(**QUICK), method)(X, y, sensitive_features=GROUP)
    assert repr(model.classes_.tolist()) == repr(labels)
    assert model.predict(X).tolist() == [labels[k] for k in expected]


@everywhere
@pytest.mark.parametrize(
    "groups",
    [
        *(spoiled(NAMES, value) for value in (np.nan, None, pd.NA, " ")),
        np.array(spoiled(NAMES, np.nan)),
        np.ma.masked_array(GROUP, np.arange(N) == 7),
        pd.Categorical(spoiled(NAMES, None)),
        pd.DataFrame({"a": GROUP, "b": spoiled(GROUP, np.nan)}),
        pl.Series(spoiled(GROUP.tolist(), None)),
    ],
)
def test_a_missing_group(entry, groups):
    with pytest.raises(ValueError, match="sensitive_features contains missing.*position 7.*Drop"):
        run(entry, groups=groups)


@everywhere
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"groups": GROUP[:-1]}, "sensitive_features has 239 rows"),
        ({"groups": "sex"}, "not a column's name"),
        ({"groups": np.zeros(N)}, "only one group"),
        ({"groups": X[:, 1]}, "bin it"),
        ({"y": Y[:-1]}, "y(_true)? has 239 rows"),
        ({"y": spoiled(Y, np.nan)}, "y(_true)? contains NaN"),
        ({"y": spoiled(Y, np.inf)}, "y(_true)? contains NaN, infinity"),
        ({"X": np.array(spoiled(X, [np.inf] * 4))}, "(X|y_pred) contains.* infinity"),
        (
            {"y": pd.Series(Y, index=range(N, 0, -1)), "groups": pd.Series(GROUP, range(1, N + 1))},
            "another order",
        ),
    ],
)
def test_bad_input_is_named(entry, change, message):
    with pytest.raises(ValueError, match=message):
        run(entry, **change)


@pytest.mark.parametrize("entry", [e for e in ENTRIES if e not in TRAINERS])
def test_a_missing_score_is_refused(entry):
    with pytest.raises(ValueError, match="(X|y_pred) contains NaN"):
        run(entry, X=np.array(spoiled(X, [np.nan] * 4)))


@on_whole_samples
@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (spoiled(np.ones(N), -1), "sample_weight contains negative"),
        (spoiled(np.ones(N), np.nan), "sample_weight contains NaN"),
        (np.zeros(N), "sample_weight is all zero"),
        (np.ones(N + 1), "sample_weight has 241 rows"),
        (GROUP, "only one group"),
    ],
)
def test_bad_weights(entry, weights, message):
    with pytest.raises(ValueError, match=message):
        run(entry, sample_weight=weights)


@everywhere
def test_over_256_groups(entry):
    with pytest.raises(ValueError, match="257 groups.*bin it"):
        run(entry, np.tile(X, (10, 1)), np.tile(Y, 10), np.arange(10 * N) % 257)


@everywhere
def test_a_reset_index_is_matched_by_position_but_a_fold_of_resorted_rows_is_refused(entry):
    y = pd.Series(Y, index=np.arange(N)[::-1] * 2)
    np.testing.assert_array_equal(run(entry, y=y, groups=pd.Series(GROUP)), run(entry))
    with pytest.raises(ValueError, match="re-sorted"):
        run(entry, y=y, groups=pd.Series(GROUP, index=np.arange(N) * 3))


@everywhere
def test_spellings_of_a_group_are_one_group(entry):
    typed = np.where((NAMES == "m") & (X[:, 3] > 0.5), "m ", NAMES)
    typed[np.flatnonzero(NAMES == "m")[:2]] = "M"
    np.testing.assert_array_equal(run(entry, groups=typed), run(entry))


@on_whole_samples
def test_a_one_row_group_is_used_and_named(entry):
    with pytest.warns(FairnessWarning, match=r"group 'x' \(1 rows?\)"):
        assert np.isfinite(run(entry, groups=spoiled(NAMES, "x"))).all()


@on_whole_samples
@pytest.mark.filterwarnings("ignore:The score cannot tell")
def test_an_empty_cell_is_named(entry):
    groups = np.where((Y == 1) & (X[:, 3] > 0.3), "x", np.take(["f", "m"], np.arange(N) % 2))
    with pytest.warns(FairnessWarning, match="No rows for group 'x' where y"):
        assert np.isfinite(run(entry, groups=groups, criterion="equalized_odds")).all()


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_a_failed_fit_keeps_the_previous_model(kind):
    model = kind(**QUICK).fit(pd.DataFrame(X, columns=[*"abcd"]), Y, sensitive_features=NAMES)
    before = pickle.dumps(model.set_params(learning_rate=1e9))
    with pytest.raises(ValueError, match="learning_rate"):
        model.fit(X[:, :2], Y + 5, sensitive_features=GROUP)
    assert pickle.dumps(model) == before


@everywhere
def test_a_resorted_series_inside_a_dict(entry):
    with pytest.raises(ValueError, match="another order"):
        run(entry, y=pd.Series(Y), groups={"sex": pd.Series(GROUP).sort_values()})


@pytest.mark.parametrize("entry", TRAINERS)
def test_a_column_of_dates_is_named(entry):
    column = pd.date_range("2020", periods=N)
    with pytest.raises(ValueError, match="non-numeric column.*'odd'.*encode"):
        run(entry, X=pd.DataFrame(X, columns=[*"abcd"]).assign(odd=column))


@pytest.mark.parametrize("kind", [*ESTIMATORS, FairBoostingClassifier, FairBoostingRegressor])
def test_a_chosen_penalty_needs_groups(kind):
    with pytest.raises(ValueError, match="got no sensitive_features"):
        kind(5).fit(X, Y)
