"""Data as people really save it is read without a guess that could do harm."""

import io
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import sparse, special
from sklearn.base import clone
from sklearn.linear_model import LinearRegression
from sklearn.metrics import roc_auc_score

from fairipm import (
    FairBoostingClassifier,
    FairBoostingRegressor,
    FairClassifier,
    FairnessWarning,
    FairRegressor,
    FairSearchCV,
    Grouping,
)
from fairipm.metrics import group_report, mean_unfairness

RNG = np.random.default_rng(0)
N = 4000
AMOUNT, OTHER = RNG.uniform(0, 100, N), RNG.normal(size=N)
LOGIT = (AMOUNT - 50) / 20
Y, GROUP = RNG.random(N) < special.expit(LOGIT), RNG.integers(2, size=N)
LINEAR = FairClassifier(0, hidden_layer_sizes=(), max_iter=3, random_state=0)
CARD = clone(LINEAR).set_params(max_bins=8)
NETWORK = FairClassifier(0, random_state=0)
TREES = FairBoostingClassifier(0, max_iter=40, n_jobs=1, random_state=0)
every_model = pytest.mark.parametrize(
    "model", [LINEAR, CARD, NETWORK, TREES], ids=["linear", "card", "network", "trees"]
)


def auc(model, X, y=Y):
    return roc_auc_score(y, model.decision_function(X))


@pytest.mark.parametrize("n_far", [1, 4, 1800])
def test_far_values_do_not_flatten_a_networks_column(n_far):
    far = np.geomspace(1e6, 1e12, n_far) if n_far < 10 else np.full(n_far, -9999)
    X = np.c_[np.append(far, AMOUNT[n_far:]), OTHER]
    model = clone(NETWORK).fit(X, Y)
    assert auc(model, X[n_far:], Y[n_far:]) > roc_auc_score(Y[n_far:], AMOUNT[n_far:]) - 0.01


def test_a_network_still_tells_real_far_values_apart():
    term = RNG.choice([12, 24, 36, 360], N)
    X = np.c_[term, np.where(GROUP, 1000 + 10 * AMOUNT, OTHER)]
    y = (term == 24) + 2.0 * (term == 360) + GROUP * AMOUNT / 50
    assert FairRegressor(0, random_state=0).fit(X, y).score(X, y) > 0.9


def test_a_linear_model_stays_scikit_learns_and_names_every_far_column():
    X = pd.DataFrame({"a": AMOUNT, "b": OTHER, "c": OTHER**2})
    X.loc[0, "a"], X.loc[1, "b"] = 999_999, -9999
    model = FairRegressor(0, hidden_layer_sizes=(), alpha=0, max_iter=2)
    with pytest.warns(
        FairnessWarning, match="leverage.*'a' .such as 999,999., 'b'.*special_values"
    ):
        model.fit(X, LOGIT)
    np.testing.assert_allclose(
        model.predict(X), LinearRegression().fit(X, LOGIT).predict(X), 0, 1e-4
    )


@every_model
@pytest.mark.parametrize("codes", [[-9, 999_999_999], {"months": [-9, 999_999_999, -7]}], ids=str)
def test_a_special_value_is_outside_the_slope_the_bands_and_the_constraint(model, codes):
    months = np.select([OTHER > 1, OTHER < -1], [-9, 999_999_999], AMOUNT)
    logit = np.where(np.abs(OTHER) > 1, 2, LOGIT)
    y, X = RNG.random(N) < special.expit(logit), pd.DataFrame({"months": months})
    signs = None if model is NETWORK else {"months": 1}
    model = clone(model).set_params(special_values=codes, monotonic_cst=signs).fit(X, y)
    assert auc(model, X, y) > roc_auc_score(y, logit) - 0.01
    coded = X[months == -9]
    assert model.predict_proba(coded)[0, 1] == pytest.approx(y[months == -9].mean(), abs=0.04)
    np.testing.assert_allclose(model.predict_proba(X.astype("f4")), model.predict_proba(X), 0, 0.02)


def test_special_values_in_the_table_in_sparse_rows_and_among_ordered_grades():
    grade = pd.Categorical.from_codes(np.digitize(AMOUNT, [30, 60, 90]), ["new", *"CBA"], True)
    X = pd.DataFrame({"grade": grade, "count": np.where(GROUP, 0, AMOUNT)})
    y = (grade == "new") | Y
    codes = {"grade": "new", "count": [0, -1]}
    model = clone(LINEAR).set_params(special_values=codes, monotonic_cst={"grade": 1}).fit(X, y)
    effects = model.effects_.set_index("level")
    assert effects.index.tolist()[1:] == [
        *"CBA",
        "new",
        "(missing)",
        "(slope)",
        "x = 0",
        "(missing)",
    ]
    assert effects["effect"]["new"] > effects["effect"]["A"]
    assert effects["share"]["x = 0"] == pytest.approx(GROUP.mean())
    with pytest.warns(FairnessWarning, match="new special value"):
        assert model.contributions(X[:1].assign(count=-1))["count"].item() == pytest.approx(0)

    numbers = np.c_[X["count"], np.where(OTHER > 1, -9, OTHER)]
    for each in LINEAR, TREES:
        each = clone(each).set_params(special_values=[0, -9])
        expected = each.fit(numbers, Y).predict_proba(numbers)
        stored = sparse.csr_array(numbers)
        np.testing.assert_allclose(each.fit(stored, Y).predict_proba(stored), expected, atol=1e-4)


@pytest.mark.parametrize("wrong", [{"absent": [1]}, [[1, 2]], {0: None}], ids=str)
def test_special_values_are_checked(wrong):
    with pytest.raises(ValueError, match="special_values"):
        clone(TREES).set_params(special_values=wrong).fit(OTHER[:, None], Y)


def test_new_levels_draw_a_warning_only_if_training_made_them_unlikely():
    X = pd.DataFrame({"shop": RNG.choice([*"abc"], N), "place": RNG.integers(3000, size=N)})
    X["place"] = "p" + X["place"].astype(str)
    model = clone(TREES).fit(X[:3000], Y[:3000])
    model.predict(X[3000:])
    with pytest.warns(FairnessWarning, match="'shop' holds a category that fit never saw in 200"):
        model.predict(X[3000:].assign(shop=np.where(np.arange(1000) % 5, "a", "d")))


@pytest.mark.parametrize("dtype", [object, "category"])
def test_genotypes_stay_apart(dtype):
    X = pd.DataFrame({"gene": np.take(["AA", "Aa", "aa"], np.digitize(AMOUNT, [60, 99]))})
    model = clone(LINEAR).fit(X.astype(dtype), Y)
    assert model.effects_["level"].tolist()[1:4] == ["AA", "Aa", "aa"]
    np.testing.assert_array_equal(model.predict_proba(X + " "), model.predict_proba(X))


def test_codes_that_differ_in_case_are_refused_as_groups_and_words_are_merged():
    codes, scores = np.take(["a", "A"], GROUP), 4.0 * GROUP + OTHER
    with pytest.raises(ValueError, match="differ only in case.*pass a categorical"):
        mean_unfairness(None, scores, sensitive_features=codes)
    with pytest.raises(ValueError, match="differ only in case"):
        clone(TREES).fit(OTHER[:, None], codes)
    expected = mean_unfairness(None, scores, sensitive_features=GROUP)
    words = np.take(["Male", "Female", "MALE", "female "], GROUP + 2 * Y)
    strays = np.take(["M", "F", "m", "f"], GROUP + 2 * (AMOUNT < 1))
    for groups in pd.Categorical(codes), words, strays:
        assert mean_unfairness(None, scores, sensitive_features=groups) == pytest.approx(expected)


@pytest.mark.parametrize("has_nan", [False, True])
@pytest.mark.parametrize("missing", ["error", "ignore"])
def test_the_group_minus_one_is_ambiguous(missing, has_nan):
    groups = pd.Series(np.arange(N) % 3 - 1).mask(has_nan & (AMOUNT < 1))
    grouping = Grouping(missing=missing)
    with pytest.raises(ValueError, match="code -1.*replace it with NaN.*text or a categorical"):
        mean_unfairness(None, OTHER, sensitive_features=groups, grouping=grouping)
    options = {"grouping": Grouping(missing="ignore"), "n_resamples": 1}
    table = group_report(None, OTHER, sensitive_features=groups.astype("category"), **options)
    assert table["group"].tolist()[:3] == [-1, 0, 1]


def test_a_true_offset_passes_however_noisy_the_rows():
    for seed in range(40):
        rng = np.random.default_rng(seed)
        logit, days = 3 + rng.uniform(-1, 1, 400), np.minimum(rng.integers(90, 900, 2000), 365)
        y = rng.random(400) < special.expit(logit)
        FairBoostingClassifier(0, offset=1, max_iter=1).fit(np.c_[OTHER[:400], logit], y)
        cost = (rng.random(2000) < days / 10_000) * rng.lognormal(8, 1.5, 2000)
        model = FairBoostingRegressor(0, loss="tweedie", offset=1, max_iter=1)
        model.fit(np.c_[OTHER[:2000], np.log(days)], cost)


def test_a_probability_is_no_offset_even_with_many_zeros():
    chance = np.where(AMOUNT < 30, 0, special.expit(LOGIT))
    with pytest.raises(ValueError, match="looks like a probability"):
        clone(TREES).set_params(offset=1).fit(np.c_[OTHER, chance], Y)
    loading = 0.5 * (OTHER > 1)
    y = RNG.random(N) < special.expit(LOGIT + loading)
    clone(TREES).set_params(offset=1).fit(np.c_[AMOUNT, loading], y)


def test_a_null_in_an_arrow_dictionary_is_missing():
    sex = np.where(AMOUNT < 20, None, np.take(["f", "m"], GROUP))
    table = pa.table({"sex": pa.array(sex).dictionary_encode()})
    options = {"grouping": Grouping(missing="ignore"), "n_resamples": 1}
    for groups in table, table["sex"], table.to_pandas(types_mapper=pd.ArrowDtype):
        report = group_report(None, OTHER, sensitive_features=groups, **options)
        assert report["n"].iloc[-1] == (AMOUNT < 20).sum()
    shares = clone(LINEAR).fit(table, Y).effects_.set_index("level")["share"]
    assert shares["(missing)"] == pytest.approx(np.mean(AMOUNT < 20))


@pytest.mark.parametrize(
    "form",
    ["%B %d, %Y", "%d%b%Y", "%Y-%m-%d", "%m/%d/%Y", "%d.%m.%Y", "%d-%b-%y", "%Y-%m-%d %H:%M"],
)
def test_one_error_names_every_column_of_dates_or_amounts_as_text(form):
    dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(AMOUNT.round(), "D")
    amounts = [f"${1000 * each:,.0f}" for each in AMOUNT]
    text = pd.DataFrame({"opened": dates.strftime(form), "pay": amounts, "debt": amounts}).to_csv()
    with pytest.raises(ValueError, match="dates, but as text.*'opened'.*numbers.*'pay'.*'debt'"):
        clone(TREES).fit(pd.read_csv(io.StringIO(text)), Y)


def test_a_target_of_percentages_is_told_how_to_become_numbers():
    with pytest.raises(ValueError, match="Strip signs such as %"):
        FairBoostingRegressor(0).fit(OTHER[:, None], [f"{each:.2f}%" for each in AMOUNT])


def test_bands_as_text_match_whether_or_not_a_batch_has_a_gap():
    def banded(values):
        return pd.DataFrame({"band": pd.cut(pd.Series(values), range(0, 101, 20)).astype(str)})

    model = clone(LINEAR).fit(banded(np.append(AMOUNT, [np.nan] * 50)), np.append(Y, Y[:50]))
    incomplete = model.predict_proba(banded(np.append(AMOUNT, np.nan)))[:-1]
    np.testing.assert_array_equal(incomplete, model.predict_proba(banded(AMOUNT)))


def test_zip_codes_are_categories_and_filled_decimals_are_numbers():
    decimals = pd.Series([Decimal(f"{each:.2f}") for each in AMOUNT]).mask(OTHER > 2).fillna(0)
    X = pd.DataFrame({"zip": [f"{each:05d}" for each in 300 * RNG.integers(50, size=N)]})
    model = clone(TREES).fit(X.assign(debt=decimals), Y)
    expected = clone(TREES).fit(X.astype("category").assign(debt=decimals.astype(float)), Y)
    np.testing.assert_array_equal(
        *(k.predict_proba(X.assign(debt=decimals)) for k in (model, expected))
    )


@pytest.mark.parametrize("kind", [pa.table, pa.record_batch])
@pytest.mark.parametrize("text", [pa.string(), pa.string_view()], ids=str)
def test_a_search_takes_any_arrow_table(kind, text):
    sex = np.take(["f", "m"], GROUP).tolist()
    table = kind({"amount": AMOUNT, "shop": pa.array(sex[::-1], text)})
    search = FairSearchCV(TREES, max_unfairness=0.5, fairness_weights=[0], cv=2)
    expected = search.fit(table.to_pandas(), Y, sensitive_features=sex).predict_proba(table)
    search.fit(table, Y, sensitive_features=pa.array(sex, text))
    np.testing.assert_array_equal(search.predict_proba(table), expected)


def test_lists_are_no_groups():
    with pytest.raises(ValueError, match="sensitive_features must hold one label in each row"):
        mean_unfairness(None, OTHER, sensitive_features=pd.Series([["a"], ["a", "b"]] * 2000))


@pytest.mark.parametrize("kind", [FairClassifier, FairRegressor])
def test_a_budget_offers_no_partial_fit(kind):
    assert hasattr(kind(), "partial_fit")
    assert not hasattr(kind(max_unfairness=0.1), "partial_fit")


def test_a_special_value_may_be_given_as_text():
    amounts = np.where(np.arange(len(AMOUNT)) % 10, AMOUNT, -9)[:, None]
    by_text, by_number = (
        FairRegressor(0, hidden_layer_sizes=(), special_values=codes, random_state=0)
        .fit(amounts, AMOUNT)
        .effects_
        for codes in (["-9", "never"], [-9])
    )
    pd.testing.assert_frame_equal(by_text, by_number)
