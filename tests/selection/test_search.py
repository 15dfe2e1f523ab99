"""`fairness_path` and `FairSearchCV`."""

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone, is_classifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import make_scorer, r2_score
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    RepeatedKFold,
    ShuffleSplit,
    TimeSeriesSplit,
    check_cv,
    cross_val_predict,
    cross_val_score,
    cross_validate,
)
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from fairipm import (
    FairBoostingClassifier,
    FairBoostingRegressor,
    FairClassifier,
    FairnessWarning,
    FairRegressor,
    FairSearchCV,
    Grouping,
    TreeBinEncoder,
    fairness_path,
)
from fairipm.metrics import kolmogorov_scorer, make_fairness_scorer, wasserstein_unfairness
from tests.helpers import toy

X, VALUE, Y, GROUP = toy(900)
QUICK = {"max_iter": 40, "random_state": 0}


def search_over(estimator, **options):
    defaults = {"max_unfairness": 0.25, "fairness_weights": [0, 10], "cv": 3}
    return FairSearchCV(estimator, **{**defaults, **options})


class Spy(StandardScaler):
    fits = []

    def fit(self, X, y=None, sample_weight=None):
        Spy.fits.append((set(X[:, -1]), sample_weight))
        return super().fit(X, y, sample_weight)


@pytest.fixture
def fits():
    Spy.fits.clear()
    return Spy.fits


def test_a_path_agrees_with_separate_fits(fits, tmp_path):
    inner = Pipeline([("skip", "passthrough"), ("fair", FairClassifier(**QUICK))])
    pipeline = make_pipeline(Spy(), inner, memory=str(tmp_path))
    path = fairness_path(pipeline, X, Y, sensitive_features=GROUP, fairness_weights=[10, 0])
    assert len(fits) == 1
    assert not hasattr(pipeline[0], "mean_")
    for model in path:
        alone = clone(model).fit(X, Y, pipeline__fair__sensitive_features=GROUP)
        np.testing.assert_allclose(model.predict_proba(X), alone.predict_proba(X), atol=0.02)
    before = path[1].predict_proba(X)
    path[0].set_params(memory=None).fit(X * 9, Y, pipeline__fair__sensitive_features=GROUP)
    np.testing.assert_array_equal(path[1].predict_proba(X), before)


@pytest.mark.usefixtures("routing")
def test_a_transformer_gets_the_weights_it_requests(fits):
    pipeline = make_pipeline(Spy().set_fit_request(sample_weight=True), FairClassifier(**QUICK))
    fairness_path(pipeline, X, Y, sensitive_features=GROUP, fairness_weights=2, sample_weight=1 + Y)
    np.testing.assert_array_equal(fits[0][1], 1 + Y)


@pytest.mark.slow
def test_results_match_scikit_learns_cross_validation():
    model, cv = FairRegressor(criterion="equalized_odds", n_strata=2, **QUICK), KFold(3)
    search = search_over(model, metric="wasserstein", max_unfairness=5, cv=cv)
    results = pd.DataFrame(search.fit(X, VALUE, sensitive_features=GROUP).cv_results_)
    for row in results.itertuples():
        arguments = clone(model).set_params(**row.params), X, VALUE
        options = {"cv": cv, "params": {"sensitive_features": GROUP}}
        pooled = cross_val_predict(*arguments, **options)
        expected = wasserstein_unfairness(
            VALUE, pooled, sensitive_features=GROUP, criterion="equalized_odds", n_strata=2
        )
        assert row.unfairness == pytest.approx(expected, abs=0.005)
        assert row.mean_test_score == pytest.approx(
            cross_val_score(*arguments, **options).mean(), abs=0.005
        )


def test_it_chooses_within_the_budget_and_refits(either_routing, capsys):
    pipeline = make_pipeline(TreeBinEncoder(2), FairClassifier(**QUICK))
    y = np.take(["no", "yes"], Y)
    search = search_over(pipeline, scoring="roc_auc", verbose=True).fit(
        X, y, sensitive_features=GROUP
    )
    assert capsys.readouterr().err.endswith("100%\n")
    assert search.best_params_ == {"fairclassifier__fairness_weight": 10}
    assert search.noise_floor_ == pytest.approx(
        1.36 * np.sqrt((1 / np.bincount(GROUP)).sum()), rel=0.15
    )
    assert search.best_unfairness_ < 0.25 < search.cv_results_["unfairness"][0]
    name = "sensitive_features" if either_routing else "fairclassifier__sensitive_features"
    pipeline.set_params(**search.best_params_).fit(X, y, **{name: GROUP})
    np.testing.assert_array_equal(search.predict_proba(X), pipeline.predict_proba(X))
    assert is_classifier(search)
    assert search.score(X, y) > 0.7


def test_no_validation_row_reaches_a_transformer(fits):
    ids = np.arange(900) // 10
    search = search_over(make_pipeline(Spy(), FairClassifier(**QUICK)))
    search.fit(np.c_[X, ids], Y, sensitive_features=GROUP, groups=ids)
    held_out = [set(ids) - seen for seen, _ in fits]
    assert sorted(i for fold in held_out[1:] for i in fold) == list(range(90))
    assert held_out[0] == set()  # the refit's transformers


@pytest.mark.parametrize(
    "cv",
    [
        ShuffleSplit(2, test_size=0.5, random_state=0),
        TimeSeriesSplit(2),
        GroupKFold(2),
        [(X[:, 3] > 0, X[:, 3] <= 0)],
    ],
)
def test_any_splitter(cv):
    groups = np.arange(900) % 7 if isinstance(cv, GroupKFold) else None
    search = search_over(FairRegressor(**QUICK), cv=cv, scoring=make_scorer(r2_score))
    search.fit(X, VALUE, sensitive_features=GROUP, groups=groups, sample_weight=1 + Y)
    assert search.best_index_ == 1
    assert not hasattr(search, "predict_proba")


@pytest.mark.parametrize(
    "cv",
    [
        ShuffleSplit(2, train_size=700, test_size=200, random_state=0),
        TimeSeriesSplit(2, test_size=400),
        GroupKFold(2),
        [(np.arange(900) % 200, np.arange(600, 900))],
    ],
    ids=["sizes", "time series", "clusters", "repeated rows"],
)
def test_splits_count_the_rows_of_weight_zero_and_then_lose_them(cv):
    counts = np.arange(900) % 7 > 0
    y, clusters = np.where(counts, VALUE, np.nan), None
    if isinstance(cv, GroupKFold):
        clusters = np.arange(900) // 7
    model = FairBoostingRegressor(0, max_iter=10)
    search = search_over(model, cv=cv, fairness_weights=[0], max_unfairness=1)
    search.fit(X, y, sensitive_features=GROUP, sample_weight=1.0 * counts, groups=clusters)
    for index, split in enumerate(check_cv(cv).split(X, groups=clusters)):
        train, test = (part[counts[part]] for part in split)
        by_hand = clone(model).fit(X[train], y[train]).score(X[test], y[test])
        assert search.cv_results_[f"split{index}_test_score"] == pytest.approx([by_hand])


def test_repeated_folds_do_not_lower_the_noise_floor():
    once, repeated = (
        search_over(
            FairRegressor(**QUICK), cv=RepeatedKFold(n_splits=2, n_repeats=n, random_state=0)
        )
        .fit(X, VALUE, sensitive_features=GROUP)
        .noise_floor_
        for n in (1, 4)
    )
    assert repeated == pytest.approx(once, rel=0.1)


@pytest.mark.slow
def test_a_class_absent_from_a_training_fold():
    y = np.where(np.arange(900) < 30, -1, Y)
    search = search_over(FairClassifier(**QUICK), cv=KFold(3), max_unfairness=0.4)
    assert search.fit(X, y, sensitive_features=GROUP).predict_proba(X).shape == (900, 3)


def test_a_scorer_as_the_metric():
    def unfairness(metric):
        search = search_over(FairClassifier(**QUICK), metric=metric, max_unfairness=1)
        return search.fit(X, Y, sensitive_features=GROUP).cv_results_["unfairness"]

    on_scores = unfairness("kolmogorov")
    np.testing.assert_array_equal(unfairness(kolmogorov_scorer), on_scores)
    assert (unfairness(make_fairness_scorer(response_method="predict")) < on_scores).all()


def test_a_budget_below_the_noise_floor():
    search = search_over(
        FairClassifier(**QUICK), max_unfairness=0.001, fairness_weights=[0, 10, 11]
    )
    with pytest.warns(FairnessWarning, match=r"No candidate.*below the noise floor, 0\.\d+"):
        search.fit(X, Y, sensitive_features=GROUP)
    assert search.best_index_ in (1, 2)  # whose scores tie within noise


@pytest.mark.slow
def test_nested(either_routing):
    search = search_over(make_pipeline(StandardScaler(), FairClassifier(**QUICK)), n_jobs=2)
    nested = cross_validate(
        search, X, Y, cv=3, params={"sensitive_features": GROUP}, return_estimator=True
    )
    assert nested["test_score"].min() > 0.6
    assert [inner.best_index_ for inner in nested["estimator"]] == [1, 1, 1]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"estimator": LogisticRegression()}, TypeError, "must be a FairClassifier"),
        ({"max_unfairness": -0.05}, ValueError, "max_unfairness"),
        ({"fairness_weights": 0.5}, ValueError, "fairness_weights"),
        ({"fairness_weights": [0, -1]}, ValueError, "fairness_weights"),
        ({"metric": "gap"}, ValueError, "metric must be"),
    ],
)
def test_bad_parameters(options, error, message):
    with pytest.raises(error, match=message):
        search_over(FairClassifier()).set_params(**options).fit(X, Y, sensitive_features=GROUP)


@pytest.mark.slow
@pytest.mark.usefixtures("routing")
def test_searches_run_on_dask():
    from dask.distributed import Client, LocalCluster

    model = FairClassifier(**QUICK)
    grid = GridSearchCV(model, {"fairness_weight": [0, 10]}, scoring=kolmogorov_scorer, cv=2)
    trees = FairBoostingClassifier(max_iter=20, random_state=0)
    searches = [search_over(model), grid, FairSearchCV(trees, max_unfairness=0.3, cv=2)]

    def fit_all(**options):
        fitted = [
            clone(s).set_params(**options).fit(X, Y, sensitive_features=GROUP) for s in searches
        ]
        return np.concatenate([search.cv_results_["mean_test_score"] for search in fitted])

    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        Client(cluster) as client,
        joblib.parallel_config(backend="dask"),
    ):
        remote = fit_all(n_jobs=-1)
        assert sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values()) > 1
    np.testing.assert_allclose(remote, fit_all(), atol=0.01)


def test_pooling_does_not_hide_the_gap_of_a_nearly_constant_model():
    rng = np.random.default_rng(0)
    x = 2 * GROUP + rng.normal(size=900)
    model = FairRegressor(hidden_layer_sizes=(), random_state=0)
    search = FairSearchCV(model, max_unfairness=0.3, fairness_weights=[0, 10, 50])
    with pytest.warns(FairnessWarning, match="No candidate meets"):
        search.fit(x[:, None], x + rng.normal(size=900), sensitive_features=GROUP)
    assert search.cv_results_["unfairness"].min() > 0.6  # any slope gives the gap in x itself


def test_a_scorers_columns_decide_the_groups_that_are_measured():
    search = search_over(
        FairClassifier(**QUICK), fairness_weights=[0], max_unfairness=1, cv=KFold(3)
    )
    aware = np.c_[X, X[:, 1] > 0]
    expected = clone(search).fit(aware, Y, sensitive_features=aware[:, 4]).best_unfairness_
    search.set_params(metric=make_fairness_scorer(sensitive_columns=4))
    search.fit(aware, Y, sensitive_features=X[:, 3] > 0)
    assert search.best_unfairness_ == pytest.approx(expected, abs=0.03)


@pytest.mark.slow
def test_a_group_in_no_validation_fold_is_named():
    search = search_over(FairClassifier(**QUICK), cv=TimeSeriesSplit(2), max_unfairness=1)
    with pytest.warns(FairnessWarning, match="No rows for group 2"):
        search.fit(X, Y, sensitive_features=np.where(np.arange(900) < 100, 2, GROUP))


def test_resorted_splitter_groups_are_refused():
    ids = pd.Series(np.arange(900) % 9).sort_values()
    with pytest.raises(ValueError, match="another order"):
        search_over(FairClassifier()).fit(X, pd.Series(Y), sensitive_features=GROUP, groups=ids)


def test_lambda_trains_for_the_criterion_and_grouping_that_the_search_measures():
    X, _, y, group = toy(1200)
    people = {"first": group, "second": X[:, 1] > 0}
    stated = {"criterion": "equal_opportunity", "grouping": Grouping("separate")}
    model = FairBoostingClassifier(max_iter=15, n_jobs=1, random_state=0)
    options = {"max_unfairness": 0.9, "fairness_weights": [3], "cv": 2}
    search = FairSearchCV(model, metric=make_fairness_scorer(**stated), **options)
    search.fit(X, y, sensitive_features=people)
    direct = clone(model).set_params(fairness_weight=3, **stated)
    direct.fit(X, y, sensitive_features=people)
    np.testing.assert_array_equal(search.predict_proba(X), direct.predict_proba(X))

    model.set_params(criterion="equalized_odds")
    assert search.fit(X, y, sensitive_features=people).best_estimator_.criterion == "equalized_odds"


def test_a_missed_budget_compares_two_figures_of_one_kind():
    X, _, y, group = toy(1200)
    model = FairBoostingClassifier(max_iter=15, n_jobs=1, random_state=0)
    search = FairSearchCV(model, max_unfairness=0.15, fairness_weights=[0], cv=2)
    with pytest.warns(FairnessWarning, match="the lowest unfairness is") as caught:
        search.fit(X, y, sensitive_features=group)
    lowest, chosen = search.cv_results_["unfairness"].min(), search.best_unfairness_
    assert f"is {lowest:.3g}. " in str(caught[0].message)
    assert f"at {chosen:.3g}." in str(caught[0].message)
