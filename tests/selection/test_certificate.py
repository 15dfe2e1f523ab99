"""Certified budgets: the bound by exact enumeration, and the search on a known population."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import PredefinedSplit, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from benchmarks import certificate
from fairipm import (
    FairBoostingClassifier,
    FairBoostingRegressor,
    FairClassifier,
    FairnessWarning,
    FairRegressor,
    FairSearchCV,
    Grouping,
)
from fairipm._selection.certificate import independent_rows
from fairipm.audit import AuditReport
from fairipm.metrics import make_fairness_scorer
from fairipm.metrics._bounds import _pair_limits
from tests.helpers import toy

LINEAR = {"hidden_layer_sizes": (), "max_iter": 20, "random_state": 0}


def certifying(model, budget, **options):
    options = {"cv": 2, "confidence_level": 0.95, "fairness_weights": [0, 1, 3, 10, 40], **options}
    return FairSearchCV(model, max_unfairness=budget, **options)


@pytest.mark.parametrize("sizes", [(1, 1), (3, 40), (25, 25), (12, 300)], ids=str)
@pytest.mark.parametrize("is_fine", [True, False])
def test_the_bounds_on_two_rates_fail_at_most_as_often_as_allowed(sizes, is_fine):
    counts = [np.arange(size + 1) for size in sizes]
    a, b = _pair_limits(*sizes, 0.05, is_fine)
    high, low = a.upper(counts[0])[:, :, None], b.lower(counts[1])[:, None, :]
    gap, shortfall = (high - low).max(axis=0), (1 - low / high).max(axis=0)
    rates, worst = np.append(np.linspace(0.001, 1, 40), 1e-6), 0
    for p in rates:
        for q in rates:
            chance = np.outer(*map(stats.binom.pmf, counts, sizes, (p, q)))
            failures = gap < p - q - 1e-12, shortfall < 1 - q / p - 1e-12
            worst = max(worst, *(chance[failed].sum() for failed in failures))
    assert worst <= 0.05
    assert worst > 0.01 or min(sizes) < 10  # and it is not vacuous


def test_the_bound_is_tighter_than_hoeffdings():
    a, b = _pair_limits(5000, 5000, 0.05, True)
    slack = (a.upper(np.array([2500])) - b.lower(np.array([2500]))).max()
    assert 0.82 < slack / np.sqrt(2 / 5000) < 0.95  # the normal limit is 0.82, Hoeffding's 1.22


def test_drawn_rows_follow_the_weights_and_come_one_a_cluster():
    rng = np.random.default_rng(0)
    clusters, weights = rng.integers(40_000, size=90_000), rng.choice([0, 1, 3], 90_000)
    drawn = independent_rows(clusters, weights, rng)
    assert np.bincount(clusters[drawn]).max() == 1
    np.testing.assert_allclose(
        np.bincount(weights[drawn]) / drawn.sum(), [0, 0.25, 0, 0.75], atol=0.02
    )


class Spy(TransformerMixin, BaseEstimator):
    """Notes the last column of the rows that it is fitted on, and drops it."""

    seen = set()

    def fit(self, X, y=None):
        self.seen.update(X[:, -1])
        return self

    def transform(self, X):
        return X[:, :-1]


@pytest.mark.parametrize("rows_a_customer", [1, 3])
def test_no_model_trains_on_the_rows_held_out(rows_a_customer):
    X, y, _, group = toy(6000)
    customer = np.arange(6000) // rows_a_customer
    Spy.seen.clear()
    search = certifying(make_pipeline(Spy(), FairRegressor(**LINEAR)), 0.3, certify_size=0.4)
    groups = customer if rows_a_customer > 1 else None
    search.fit(np.c_[X, customer], y, sensitive_features=group, groups=groups)
    assert search.certified_
    assert len(Spy.seen) == 0.6 * 6000 / rows_a_customer
    if groups is None:
        held = ~np.isin(customer, list(Spy.seen))
        scores = search.predict(np.c_[X, customer])
        gap = stats.ks_2samp(*(scores[held & (group == g)] for g in (0, 1))).statistic
        assert search.best_unfairness_ == pytest.approx(gap)
        assert gap < search.unfairness_bound_ < gap + 0.045


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "criterion", "metric", "budget"),
    [
        (FairClassifier, "equal_opportunity", {}, 0.15),
        (FairClassifier, "risk_parity", {}, 0.15),
        (FairBoostingClassifier, "equalized_odds", {}, 0.2),
        (FairBoostingClassifier, "statistical_parity", {"metric": "ratio", "threshold": 0.5}, 0.2),
        (
            FairClassifier,
            "statistical_parity",
            {"metric": "ratio", "selection_rate": (0.3, 0.9)},
            0.3,
        ),
    ],
)
def test_a_certified_bound_holds_on_fresh_weighted_rows(kind, criterion, metric, budget):
    def sample(n, seed):
        X, _, y, group = toy(n, seed)
        return X, y, {"sensitive_features": group, "sample_weight": 1 + (X[:, 0] > 0)}

    scorer = make_fairness_scorer(criterion=criterion, **metric)
    model = kind(criterion=criterion, **(LINEAR if kind is FairClassifier else {"random_state": 0}))
    # Equal opportunity counts only the rows with the outcome, so its bound needs more rows.
    X, y, metadata = sample(80_000 if criterion == "equal_opportunity" else 16_000, 0)
    search = certifying(model, budget, metric=scorer, scoring="neg_log_loss").fit(X, y, **metadata)
    X, y, metadata = sample(200_000, 1)
    assert search.certified_
    assert -scorer(search, X, y, **metadata) <= search.unfairness_bound_ <= budget


def test_too_few_rows_say_how_many_it_would_take():
    def search(n):
        X, y, _, group = toy(n)
        return certifying(FairRegressor(**LINEAR), 0.1).fit(X, y, sensitive_features=group)

    with pytest.warns(FairnessWarning, match="No model could be certified") as caught:
        failed = search(1000)
    assert not failed.certified_
    assert failed.unfairness_bound_ > 0.1
    needed = int(str(caught[-1].message).split("about ")[1].split()[0].replace(",", ""))
    assert 5000 < needed < 100_000
    assert search(needed).certified_


def test_a_group_with_no_row_held_out_is_never_certified():
    X, y, _, group = toy(4000)
    group[:12] = 2
    customer = np.where(group == 2, 0, np.arange(4000))
    search = certifying(FairRegressor(**LINEAR), 0.9, certify_size=0.1)
    with pytest.warns(FairnessWarning) as caught:
        search.fit(X, y, sensitive_features=group, groups=customer)
    assert any("hold no row of group 2" in str(each.message) for each in caught)
    assert not search.certified_


def test_what_cannot_be_proved_is_refused_by_name():
    X, y, _, group = toy()
    chance = pd.DataFrame({"a": 0.1 + 0.8 * group, "b": 0.9 - 0.8 * group})
    estimated = FairRegressor(grouping=Grouping({"race": {"a": "a", "b": "b"}}))
    averaged = FairRegressor(grouping=Grouping(over_controls="mean"))
    for message, search, metadata in [
        ("'wasserstein'", certifying(FairRegressor(), 0.1, metric="wasserstein"), {}),
        ("estimated groups", certifying(estimated, 0.1), {"sensitive_features": chance}),
        ("over_controls", certifying(averaged, 0.1), {"control_features": X[:, 3] > 0}),
    ]:
        with pytest.raises(ValueError, match=f"cannot certify.*{message}"):
            search.fit(X, y, **{"sensitive_features": group, **metadata})


@pytest.mark.slow
def test_a_search_on_a_known_population_certifies_often_and_rarely_falsely():
    case = certificate.Case(4000, 0.2)
    certified, truth, _ = np.transpose(certificate.trials(case, range(30), 0.95))
    assert certified.mean() >= 0.85
    assert (certified * (truth > case.budget)).sum() <= 3
    assert np.median(truth) > 0.09  # it uses a good part of its budget


def test_rows_of_no_weight_do_not_push_a_group_out_of_the_certificate():
    rng = np.random.default_rng(0)
    group = rng.choice(3, 20_000, p=[0.48, 0.48, 0.04])
    x = rng.normal(size=20_000) + 3 * (group == 2)
    weights = (group == 2) | (rng.random(20_000) < 0.5)
    model = FairRegressor(grouping=Grouping(min_size=0.05), **LINEAR)
    search = certifying(model, 0.15, fairness_weights=[0])
    with pytest.warns(FairnessWarning, match="No model could be certified"):
        search.fit(x[:, None], x, sensitive_features=group, sample_weight=1.0 * weights)
    assert search.unfairness_bound_ > 0.85


def test_splits_given_as_positions_lose_the_rows_held_out():
    X, y, _, group = toy(4000)
    folds = PredefinedSplit(np.arange(4000) % 2)
    a, b = (
        certifying(FairRegressor(**LINEAR), 0.3, cv=cv).fit(X, y, sensitive_features=group)
        for cv in (folds, list(folds.split()))
    )
    assert a.certified_
    assert a.best_score_ == b.best_score_ > 0.4


@pytest.mark.parametrize("n_rows", [12, 40])
def test_tiny_or_lopsided_data_is_not_certified(n_rows):
    X, y, _, group = toy(n_rows)
    weights = np.append(1e6, np.ones(n_rows - 1)) if n_rows == 40 else None
    search = certifying(FairRegressor(**LINEAR), 0.3)
    with pytest.warns(FairnessWarning):
        search.fit(X, y, sensitive_features=group, sample_weight=weights)
    assert not search.certified_


def rows_trained_on(X, y, group, **params):
    """Return the first column of the rows that the returned model saw."""
    seen = []

    class Spy(FunctionTransformer):
        def fit(self, X, y=None):
            seen.append(set(X[:, 0]))
            return super().fit(X, y)

    model = make_pipeline(Spy(), FairBoostingRegressor(max_iter=3))
    options = {"max_unfairness": 0.99, "fairness_weights": [0], "confidence_level": 0.9, "cv": 2}
    FairSearchCV(model, **options | params).fit(X, y, sensitive_features=group)
    return set().union(*seen)


def test_the_seed_and_not_the_order_decides_which_rows_are_held_out():
    X, y, _, group = toy(400)
    order = np.argsort(X[:, 0])
    for seed in None, 1:
        kept = rows_trained_on(X, y, group, random_state=seed)
        assert kept == rows_trained_on(X[order], y[order], group[order], random_state=seed)
    assert kept != rows_trained_on(X, y, group, random_state=2)


def test_the_last_digits_do_not_decide_which_rows_are_held_out():
    X, y, _, group = toy(400)
    saved = np.char.mod("%.15g", y).astype(float)  # as a spreadsheet keeps them
    assert (saved != y).any()
    assert rows_trained_on(X, y, group) == rows_trained_on(X, saved, group)


def test_a_column_that_the_model_drops_may_hold_anything():
    X, y, _, group = toy(400)
    table = pd.DataFrame({"x": X[:, 0], "id": [b"\xff" * k for k in range(400)], "note": None})
    table["tags"] = [[k] for k in range(400)]
    model = make_pipeline(make_column_transformer(("passthrough", ["x"])), FairBoostingRegressor())
    search = certifying(model, 0.99, fairness_weights=[0])
    assert search.fit(table, y, sensitive_features=group).certified_


def test_sorted_tables_do_not_all_lose_the_same_positions():
    masks = []
    for seed in 0, 1:
        X, y, _, group = toy(400, seed)
        order = np.argsort(X[:, 0])
        kept = rows_trained_on(X[order], y[order], group[order], random_state=0)
        masks.append(np.isin(X[order, 0], list(kept)))
    assert abs(np.corrcoef(masks)[0, 1]) < 0.2


@pytest.mark.parametrize("as_list", [False, True])
def test_a_time_series_is_certified_on_its_last_rows(as_list):
    X, y, _, group = toy(400)
    cv = list(TimeSeriesSplit(4).split(X)) if as_list else TimeSeriesSplit(2)
    assert rows_trained_on(X, y, group, cv=cv) == set(X[:300, 0])


def test_one_split_that_validates_on_the_last_rows_is_scaled_down_to_the_earlier_ones():
    X, y, _, group = toy(4000)
    model = FairRegressor(hidden_layer_sizes=(), alpha=0, random_state=0)
    last_fifth = PredefinedSplit(np.where(np.arange(4000) < 3200, -1, 0))
    search = certifying(model, 0.9, cv=last_fifth, fairness_weights=[0])
    search.fit(X, y, sensitive_features=group)
    by_hand = LinearRegression().fit(X[:2400], y[:2400]).score(X[2400:3000], y[2400:3000])
    assert search.certified_
    assert search.certificate_["held_out"] == "last rows"
    assert search.best_score_ == pytest.approx(by_hand, abs=2e-4)


def test_customers_that_span_a_time_series_are_no_test_on_later_rows():
    X, y, _, group = toy(1200)
    customers = np.random.default_rng(0).integers(500, size=1200)
    search = certifying(FairRegressor(**LINEAR), 0.99, cv=TimeSeriesSplit(2), fairness_weights=[0])
    with pytest.warns(FairnessWarning, match="no test on later rows"):
        search.fit(X, y, sensitive_features=group, groups=customers)
    rows = {"sensitive_features": group, "groups": customers}
    page = AuditReport.from_estimator(search, X, y, **rows, n_resamples=20)
    assert "on the 25% of the clusters of rows" in page._repr_html_()


def test_naming_the_class_that_is_already_positive_keeps_the_certificate():
    X, _, y, group = toy(1200)
    group = pd.Series(group, name="sex")
    search = certifying(FairBoostingClassifier(max_iter=5), 0.99, fairness_weights=[0])
    search.fit(X, y, sensitive_features=group)
    for pos_label, applies in (1, True), (0, False):
        options = {"sensitive_features": group, "pos_label": pos_label, "n_resamples": 20}
        page = AuditReport.from_estimator(search, X, y, **options)._repr_html_()
        assert ("the search certified its budget" in page) == applies


def test_splits_whose_validation_rows_all_weigh_nothing_are_refused():
    X, y, _, group = toy(400)
    search = certifying(FairRegressor(**LINEAR), 0.9, cv=[(np.arange(300), np.arange(300, 400))])
    with pytest.raises(ValueError, match="No split of cv has both"):
        search.fit(X, y, sensitive_features=group, sample_weight=1.0 * (np.arange(400) < 300))


def test_an_audit_reuses_the_bins_that_were_certified():
    X, y, _, group = toy(2000)
    model = FairBoostingRegressor(criterion="equalized_odds", n_strata=2, max_iter=10)
    search = FairSearchCV(model, max_unfairness=0.9, fairness_weights=[0], confidence_level=0.9)
    (edge,) = search.fit(X, y, sensitive_features=group).certificate_["bin_edges"]
    X, y, _, group = toy(1000, seed=1)
    y, groups = y + 0.7, pd.Series(group)
    report = AuditReport.from_estimator(search, X, y, sensitive_features=groups, n_resamples=20)
    scores = search.predict(X)
    gaps = [
        stats.ks_2samp(scores[rows & (group == 0)], scores[rows & (group == 1)]).statistic
        for rows in (y <= edge, y > edge)
    ]
    assert report.budget["value"].item() == pytest.approx(max(gaps))
