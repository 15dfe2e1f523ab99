"""Each field of `Grouping`, and `control_features`, against a naive oracle."""

import itertools
import pickle
from contextlib import nullcontext
from decimal import Decimal
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest
from fairlearn.metrics import MetricFrame, selection_rate, true_positive_rate
from scipy import stats
from scipy.special import expit
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold, cross_validate
from sklearn.pipeline import make_pipeline

from fairipm import FairnessWarning, Grouping
from fairipm.metrics import (
    group_report,
    kolmogorov_unfairness,
    make_fairness_scorer,
    ratio_unfairness,
    unfairness_report,
)
from tests.helpers import METRICS

RNG, N = np.random.default_rng(0), 1200
SEX, RACE = RNG.integers(2, size=N), RNG.choice(3, N, p=[0.45, 0.35, 0.2])
JOB = RNG.choice(3, N, p=[0.45, 0.3, 0.25])
Y = RNG.integers(2, size=N)
# Every gap differs between jobs and classes, so a wrong choice of rows gives another number.
SCORE = expit(RNG.normal(size=N) + Y + SEX * (JOB - 0.6) + 0.4 * RACE * (1 + Y) - 1)
TIED = SCORE.round(1).clip(0.1, 0.9)
WEIGHT = RNG.uniform(0.5, 2, N) * (1 + JOB) * (RNG.random(N) > 0.03)
CLUE = np.eye(3)[RACE] * 2.5 + RNG.normal(size=(N, 3))
P = np.exp(CLUE) / np.exp(CLUE).sum(axis=1, keepdims=True)
UNKNOWN = RNG.random(N) < 0.1 + 0.1 * JOB
TABLE = pd.DataFrame(
    {"sex": np.take([*"fm"], SEX), "race": np.take([*"ABC"], RACE)}
    | {f"p{group}": column for group, column in zip("ABC", P.T, strict=True)}
)
BOTH, ESTIMATED = TABLE[["sex", "race"]], {"race": {"C": "pC", "A": "pA", "B": "pB"}}
CRITERIA = ["statistical_parity", "equal_opportunity", "equalized_odds", "risk_parity"]
ALL_METRICS = METRICS | {"ratio": partial(ratio_unfairness, threshold=0.6)}
IS_SEX, IS_RACE, IS_BOTH = np.eye(2)[SEX], np.eye(3)[RACE], np.eye(6)[3 * SEX + RACE]
KNOWN = ~UNKNOWN[:, None]
allow_small_cells = pytest.mark.filterwarnings("ignore:Very few rows")


def distances(values, a, b, weights, to_reference):
    """Every metric between two weightings of some values. `weights` places the deciles."""
    points, index = np.unique(values, return_inverse=True)
    a, b = a / a.sum(), b / b.sum()
    gap, edges = np.abs(np.cumsum(np.bincount(index, a - b))), points
    if len(points) > 20:
        tenths = 10 * np.cumsum(np.bincount(index, weights))
        edges = [points[np.argmax(tenths >= k * weights.sum())] for k in range(1, 10)]
    bins = np.digitize(values, edges, right=True)
    l2 = np.sqrt(gap[:-1] ** 2 @ np.diff(points))
    rate_a, rate_b = np.clip([a @ (values >= 0.6), b @ (values >= 0.6)], 0, 1)
    ratio = min(rate_a / rate_b, 1 if to_reference else rate_b / rate_a)
    return {
        "kolmogorov": min(gap.max(), 1),
        "wasserstein": gap[:-1] @ np.diff(points),
        "lp": l2,
        "kernel": 2**0.5 * l2,
        "total_variation": min(np.abs(np.bincount(bins, a - b)).sum() / 2, 1),
        "ratio": 1 - ratio,
    }


def oracle(scores, attributes, criterion, weights, levels, grouping):
    """`attributes` holds pairs of a membership matrix and the reference's column."""
    weights = np.ones(N) if weights is None else weights
    counts = weights > 0
    values = -np.log(np.where(Y, scores, 1 - scores)) if criterion == "risk_parity" else scores
    strata = {"equal_opportunity": [Y == 1], "equalized_odds": [Y == 0, Y == 1]}
    least = grouping.min_size * (counts.sum() if grouping.min_size < 1 else 1)
    by_attribute = []
    for member, reference in attributes:
        signed = member
        if grouping.proxy == "linear":
            signed = member @ np.linalg.inv(member.T @ (weights[:, None] * member))
        by_level, masses = [], []
        for level, stratum in itertools.product(np.unique(levels), strata.get(criterion, [True])):
            rows = (levels == level) & stratum & counts
            groups = np.flatnonzero(member[rows].sum(axis=0) >= max(least, 1e-9))
            rows &= member[:, groups].any(axis=1)
            for a, b in itertools.permutations(groups, 2):
                if b == reference or (reference is None and a < b):
                    w, to_reference = weights[rows], reference is not None
                    sides = w * signed[rows, a], w * signed[rows, b]
                    by_level.append(distances(values[rows], *sides, w, to_reference))
                    masses.append((level, weights[levels == level].sum()))
        level, mass = np.transpose(masses)
        worst = pd.DataFrame(by_level).assign(mass=mass).groupby(level).max()
        mass = worst.pop("mass")
        is_mean = grouping.over_controls == "mean"
        by_attribute.append(mass @ worst / mass.sum() if is_mean else worst.max())
    return pd.DataFrame(by_attribute).max().to_dict()


# Each case: sensitive_features, the grouping, and what that should mean.
CASES = {
    "crossed": (BOTH, Grouping(), [(IS_BOTH, None)]),
    "separate": (BOTH, Grouping("separate"), [(IS_SEX, None), (IS_RACE, None)]),
    "one column": (TABLE, Grouping({"s": "sex"}), [(IS_SEX, None)]),
    "positions": (
        TABLE.to_numpy(),
        Grouping({"s": 0, "both": [0, -4]}),
        [(IS_SEX, None), (IS_BOTH, None)],
    ),
    "reference": (TABLE["race"], Grouping(reference="B"), [(IS_RACE, 1)]),
    "crossed reference": (BOTH, Grouping(reference=("m", "A")), [(IS_BOTH, 3)]),
    "reference of one": (
        pl.DataFrame(BOTH.to_dict("list")),
        Grouping("separate", reference={"race": "B"}),
        [(IS_SEX, None), (IS_RACE, 1)],
    ),
    "missing in one": (
        BOTH.assign(race=BOTH["race"].mask(UNKNOWN)),
        Grouping("separate", missing="ignore"),
        [(IS_SEX, None), (IS_RACE * KNOWN, None)],
    ),
    "missing, crossed": (
        BOTH.assign(sex=BOTH["sex"].mask(UNKNOWN, " ")),
        Grouping(missing="ignore"),
        [(IS_BOTH * KNOWN, None)],
    ),
    "min_size count": (BOTH, Grouping(min_size=25), [(IS_BOTH, None)]),
    "min_size share": (TABLE["race"], Grouping(min_size=0.04), [(IS_RACE, None)]),
    "mean": (BOTH, Grouping("separate", over_controls="mean"), [(IS_SEX, None), (IS_RACE, None)]),
    "linear": (TABLE, Grouping(ESTIMATED), [(P, None)]),
    "weighted": (TABLE, Grouping(ESTIMATED, proxy="weighted"), [(P, None)]),
    "everything": (
        TABLE.assign(pA=TABLE["pA"].mask(UNKNOWN)),
        Grouping(
            {"sex": "sex", **ESTIMATED},
            reference={"race": "A"},
            missing="ignore",
            min_size=30,
            over_controls="mean",
        ),
        [(IS_SEX, None), (P * KNOWN, 0)],
    ),
}


@pytest.mark.slow
@allow_small_cells
@pytest.mark.filterwarnings("ignore:1 of the 3 control levels")
@pytest.mark.parametrize(
    ("scores", "weights", "controls"),
    [(SCORE, None, None), (SCORE, WEIGHT, JOB), (TIED, WEIGHT, None), (TIED, None, JOB)],
    ids=["plain", "weights and controls", "ties and weights", "ties and controls"],
)
@pytest.mark.parametrize("case", CASES)
def test_every_metric_equals_the_oracle(case, scores, weights, controls):
    features, grouping, attributes = CASES[case]
    levels = np.zeros(N) if controls is None else controls
    shared = {"grouping": grouping, "control_features": controls, "sample_weight": weights}
    for criterion in CRITERIA:
        measured = {
            name: metric(Y, scores, sensitive_features=features, criterion=criterion, **shared)
            for name, metric in ALL_METRICS.items()
        }
        expected = oracle(scores, attributes, criterion, weights, levels, grouping)
        assert measured == pytest.approx(expected), criterion


@pytest.mark.parametrize("case", ["reference of one", "mean", "everything"])
def test_the_report_equals_the_oracle(case):
    features, grouping, attributes = CASES[case]
    shared = {"grouping": grouping, "control_features": JOB, "sample_weight": WEIGHT}
    report = unfairness_report(Y, TIED, sensitive_features=features, n_resamples=20, **shared)
    expected = oracle(TIED, attributes, "statistical_parity", WEIGHT, JOB, grouping)
    assert report["value"].to_dict() == pytest.approx({name: expected[name] for name in METRICS})
    assert report["value"].between(report["ci_low"], report["ci_high"]).all()


def test_min_size_sets_aside_only_smaller_cells():
    groups, decisions = np.repeat([*"abc"], [56, 30, 14]), np.repeat([0, 1, 0, 1], [42, 14, 30, 14])
    for min_size, gap in (14, 1), (0.14, 1), (15, 0.25), (0.141, 0.25):
        options = {"sensitive_features": groups, "grouping": Grouping(min_size=min_size)}
        assert kolmogorov_unfairness(None, decisions, **options) == gap


def test_controls_cross_and_strata_of_a_real_target_span_them():
    target, controls = SCORE + np.sin(np.arange(N)), {"job": JOB, "late": np.arange(N) >= 500}
    cells = pd.DataFrame(controls | {"high": target > np.median(target), "sex": SEX, "s": SCORE})
    expected = max(
        stats.ks_2samp(*(part["s"] for _, part in cell.groupby("sex"))).statistic
        for _, cell in cells.groupby(["job", "late", "high"])
    )
    options = {"control_features": controls, "criterion": "equalized_odds", "n_strata": 2}
    measured = kolmogorov_unfairness(target, SCORE, sensitive_features=SEX, **options)
    assert measured == pytest.approx(expected)


@pytest.mark.parametrize("weights", [None, WEIGHT], ids=["unweighted", "weighted"])
@pytest.mark.parametrize(
    ("criterion", "rate"),
    [("statistical_parity", selection_rate), ("equal_opportunity", true_positive_rate)],
)
def test_controls_agree_with_fairlearn(criterion, rate, weights):
    decided = 1 * (SCORE > 0.5)
    shared = {"y_true": Y, "y_pred": decided, "sensitive_features": RACE, "control_features": JOB}
    frame = MetricFrame(metrics=rate, sample_params={"sample_weight": weights}, **shared)
    shared |= {"criterion": criterion, "sample_weight": weights}
    assert kolmogorov_unfairness(**shared) == pytest.approx(frame.difference().max())
    assert ratio_unfairness(**shared) == pytest.approx(1 - frame.ratio().min())
    mean = kolmogorov_unfairness(**shared, grouping=Grouping(over_controls="mean"))
    assert mean == pytest.approx(np.average(frame.difference(), weights=np.bincount(JOB, weights)))


@pytest.mark.parametrize("proxy", ["linear", "weighted"])
@pytest.mark.parametrize("dtype", [float, int, bool])
def test_certain_probabilities_give_exactly_what_labels_give(proxy, dtype):
    columns = np.c_[IS_RACE, np.zeros(N)].astype(dtype)  # nobody is in the last group
    certain = Grouping({"race": {"C": 2, "A": 0, "D": 3, "B": 1}}, proxy=proxy)
    shared = {"control_features": JOB, "criterion": "equalized_odds", "sample_weight": WEIGHT}
    by_columns = shared | {"sensitive_features": columns, "grouping": certain}
    by_labels = shared | {"sensitive_features": TABLE["race"]}
    for metric in ALL_METRICS.values():
        assert metric(Y, TIED, **by_columns) == metric(Y, TIED, **by_labels)
    for report in unfairness_report, group_report:
        a, b = (
            report(Y, TIED, n_resamples=5, random_state=0, **k) for k in (by_columns, by_labels)
        )
        pd.testing.assert_frame_equal(a, b, check_exact=True)


def proxied(rng, n_rows, follows, separation=1.5):
    """Return scores, true groups, and calibrated probabilities that were made from one clue."""
    group = rng.random(n_rows) < 0.3
    clue = rng.normal(size=n_rows) + separation * group
    p = expit(np.log(0.3 / 0.7) + separation * (clue - separation / 2))
    return rng.normal(size=n_rows) + (group if follows == "group" else clue), group, np.c_[1 - p, p]


def read_as(proxy, probabilities):
    grouping = Grouping({"g": {"a": 0, "b": 1}}, proxy=proxy)
    return {"sensitive_features": probabilities, "grouping": grouping}


@pytest.mark.parametrize(
    ("proxy", "follows", "shift", "other", "direction"),
    [("linear", "group", 1, "weighted", -1), ("weighted", "clue", 1.5 / 2**0.5, "linear", 1)],
)
def test_each_reading_is_right_under_its_own_assumption(proxy, follows, shift, other, direction):
    rng, truth = np.random.default_rng(0), 2 * stats.norm.cdf(shift / 2) - 1
    scores, _, p = proxied(rng, 100_000, follows)
    assert kolmogorov_unfairness(None, scores, **read_as(proxy, p)) == pytest.approx(
        truth, abs=0.02
    )
    refuted = pytest.warns(FairnessWarning, match="its assumption fails")
    with refuted if other == "linear" else nullcontext():
        misread = kolmogorov_unfairness(None, scores, **read_as(other, p))
    assert direction * (misread - truth) > 0.1
    intervals = []
    for seed in range(30):
        scores, _, p = proxied(rng, 1000, follows)
        options = read_as(proxy, p) | {"n_resamples": 39, "random_state": seed}
        report = unfairness_report(None, scores, **options)
        intervals.append(report.loc["kolmogorov", ["ci_low", "ci_high"]].tolist())
    low, high = np.transpose(intervals)
    assert np.mean((low <= truth) & (truth <= high)) >= 0.9
    assert np.mean(high - low) < 0.4


@pytest.mark.parametrize("proxy", ["linear", "weighted"])
@pytest.mark.parametrize("separation", [0, 0.1])
def test_a_useless_proxy_gives_a_warning_and_a_wide_interval(proxy, separation):
    scores, _, p = proxied(np.random.default_rng(0), 2000, "group", separation)
    options = read_as(proxy, p) | {"n_resamples": 20}
    with pytest.warns(FairnessWarning, match="say almost nothing"):
        kolmogorov_unfairness(None, scores, **read_as(proxy, p))
    with pytest.warns(FairnessWarning, match="say almost nothing"):
        report = unfairness_report(None, scores, **options)
    assert report.loc["kolmogorov", ["ci_low", "ci_high"]].tolist() == [0, 1]
    assert report.loc["wasserstein", "ci_high"] > 1
    with pytest.warns(FairnessWarning, match="say almost nothing"):
        table = group_report(None, scores, threshold=0.5, **options)
    assert (table["gap_low"].min(), table["gap_high"].max()) == (-1, 1)
    assert (table["impact_ratio_low"].min(), table["impact_ratio_high"].max()) == (0, np.inf)


@allow_small_cells
def test_a_proxy_can_be_useless_for_two_groups_or_within_a_level():
    twins = np.c_[P[:, 0], (1 - P[:, [0, 0]]) / 2]
    grouping = Grouping({"race": {"A": 0, "B": 1, "C": 2}})
    with pytest.warns(FairnessWarning, match="nothing about who is in group 'B', group 'C':"):
        kolmogorov_unfairness(None, SCORE, sensitive_features=twins, grouping=grouping)
    by_place = np.array([[0.9, 0.1], [0.5, 0.5], [0.1, 0.9]])[JOB]
    with pytest.warns(FairnessWarning, match="nothing about who is in group 'a' where control = 0"):
        kolmogorov_unfairness(None, SCORE, control_features=JOB, **read_as("weighted", by_place))


@allow_small_cells
def test_a_cell_that_the_linear_reading_cannot_estimate_is_not_passed_over():
    """Where a group is unlikely in every row, its signed weights sum to less than nothing."""
    shared = {"sensitive_features": TABLE, "grouping": Grouping(ESTIMATED), "n_resamples": 20}
    with pytest.warns(FairnessWarning) as caught:
        report = unfairness_report(None, SCORE, control_features=P[:, 2] < 0.03, **shared)
    text = " ".join(str(each.message) for each in caught)
    assert "The linear reading cannot estimate group 'C' where control = True" in text
    assert "No rows" not in text
    assert report.loc["kolmogorov", "ci_high"] == 1


def test_rounding_in_a_file_is_allowed():
    measure = partial(kolmogorov_unfairness, None, SCORE, grouping=Grouping(ESTIMATED))
    exact, rounded = measure(sensitive_features=TABLE), TABLE.round(2)
    rest = rounded.assign(pC=1 - rounded["pA"] - rounded["pB"])
    assert -1e-15 < rest["pC"].min() < 0
    for table in rounded, rest, rounded.astype(str), TABLE.astype({"pA": "float32"}):
        assert measure(sensitive_features=table) == pytest.approx(exact, abs=0.005)


def estimated(**columns):
    return {"sensitive_features": TABLE.assign(**columns), "grouping": Grouping(ESTIMATED)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (estimated(pA=P[:, 0] - 0.1, pB=P[:, 1] + 0.1), "negative probabilities"),
        (estimated(pC=0), "do not sum to 1.*Give every group a column"),
        (estimated(pC=np.inf), "do not sum to 1"),
        (estimated(pA=100 * P[:, 0], pB=100 * P[:, 1], pC=100 * P[:, 2]), "like percentages"),
        (estimated(pA="12%"), "not all numbers"),
        (estimated(pA=TABLE["pA"].mask(UNKNOWN)), f"missing probabilities in {UNKNOWN.sum()} row"),
        ({"grouping": Grouping({"s": "gender"})}, "'gender'.*has the columns sex, race"),
        ({"grouping": Grouping({"s": 2})}, "holds 2"),
        ({"grouping": Grouping(ESTIMATED)}, "holds 'pC'"),
        ({"grouping": Grouping(reference="m")}, "reference 'm' is not a group"),
        ({"grouping": Grouping("separate", reference="m")}, "pass {attribute: group}"),
        ({"grouping": Grouping("separate", reference={"age": 1})}, "reference names 'age'"),
        ({"grouping": "separate"}, r"Use Grouping\('separate'\)"),
        ({"sensitive_features": BOTH.mask(np.c_[UNKNOWN, UNKNOWN])}, "missing='ignore'"),
        ({"sensitive_features": {"sex": SEX, "race": IS_RACE}}, r"\['race'\].*3 columns"),
        ({"control_features": np.where(UNKNOWN, np.nan, JOB)}, "control_features contains missing"),
        (
            {"control_features": np.where(UNKNOWN, None, JOB), "grouping": CASES["everything"][1]}
            | {"sensitive_features": TABLE},
            "control_features contains missing",
        ),
        ({"control_features": SCORE}, "looks continuous: it holds 1200.*bin it"),
        ({"control_features": SCORE.round(2)}, "looks continuous"),
        ({"control_features": [Decimal(f"{s:.2f}") for s in SCORE]}, "looks continuous"),
        ({"control_features": JOB[1:]}, "control_features has 1199 rows"),
        ({"control_features": "job"}, "not a column's name"),
        ({"control_features": BOTH}, "nothing to compare.*coarser control_features"),
        ({"grouping": Grouping(min_size=0.5)}, "nothing to compare.*lower min_size"),
        ({"grouping": Grouping(min_size=150, reference=("f", "C"))}, "another reference"),
        (
            {"sensitive_features": BOTH.assign(race=None)}
            | {"grouping": Grouping("separate", missing="ignore")},
            r"\('race'\) holds no group",
        ),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        kolmogorov_unfairness(Y, SCORE, **{"sensitive_features": BOTH} | change)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"attributes": "sex"}, "attributes must be None"),
        ({"attributes": ["sex", "race"]}, "attributes must be None"),
        ({"attributes": {}}, "from 1 to 64"),
        ({"attributes": {"a": []}}, "names no column"),
        ({"attributes": {"a": {"x": "p"}}}, "at least two"),
        ({"missing": "drop"}, "missing must be"),
        ({"min_size": -1}, "min_size must be"),
        ({"over_controls": "max"}, "over_controls must be"),
        ({"proxy": "argmax"}, "proxy must be"),
    ],
)
def test_a_bad_grouping_fails_when_it_is_made(arguments, message):
    with pytest.raises(ValueError, match=message):
        Grouping(**arguments)


def test_a_grouping_is_a_value():
    attributes = {"both": ["sex", "race"]}
    grouping = Grouping(attributes, min_size=5)
    attributes["both"].pop()
    same = Grouping({"both": ["sex", "race"]}, min_size=5)
    assert {grouping, pickle.loads(pickle.dumps(grouping)), eval(repr(grouping))} == {same}


def test_levels_with_nothing_to_compare_are_counted():
    jobs = np.where((JOB == 2) & (SEX == 0), 3, JOB)
    with pytest.warns(FairnessWarning, match=f"2 of the 4 control levels, with {sum(JOB == 2)} "):
        gap = kolmogorov_unfairness(
            None,
            SCORE,
            sensitive_features=SEX,
            control_features=jobs,
            grouping=Grouping(over_controls="mean"),
        )
    gaps = [
        stats.ks_2samp(SCORE[(job == JOB) & (SEX == 0)], SCORE[(job == JOB) & (SEX == 1)]).statistic
        for job in (0, 1)
    ]
    assert gap == pytest.approx(np.average(gaps, weights=np.bincount(JOB)[:2]))


@pytest.mark.filterwarnings("ignore:No rows for group 2")
def test_a_stratum_without_its_reference_is_named():
    races, grouping = np.where((RACE == 2) & (Y == 0), 1, RACE), Grouping(reference=2)
    measure = partial(kolmogorov_unfairness, Y, SCORE, sensitive_features=races, grouping=grouping)
    with pytest.warns(FairnessWarning, match="reference .* where y = 0, so none is compared"):
        measure(criterion="equalized_odds")
    with pytest.warns(FairnessWarning, match="1 of the 2 control levels.*with the reference"):
        measure(control_features=Y)


def test_the_reports_count_rows_that_are_ignored_or_set_aside():
    options = {
        "sensitive_features": BOTH.assign(race=BOTH["race"].mask(UNKNOWN)),
        "grouping": Grouping("separate", missing="ignore", min_size=250),
        "n_resamples": 5,
    }
    counts = [UNKNOWN.sum(), np.sum((RACE == 2) & ~UNKNOWN)]
    report = unfairness_report(None, SCORE, **options)
    assert report.loc["kolmogorov", ["n_ignored", "n_set_aside"]].tolist() == counts
    aside = group_report(None, SCORE, **options).query("set_aside").set_index("group")
    assert aside.loc[["(missing)", "C"], "n"].tolist() == counts
    assert len(aside) == 2
    assert aside["gap"].isna().all()


FRAME = BOTH.assign(job=JOB, a=SCORE, b=np.cos(np.arange(N)) + SEX * JOB + Y)


@pytest.mark.parametrize("tool", ["GridSearchCV", "cross_validate"])
@pytest.mark.parametrize("routed", [(), ("control",), ("sensitive",), ("sensitive", "control")])
@pytest.mark.parametrize("is_dict", [False, True], ids=["one scorer", "a dict of scorers"])
def test_scorers_in_cross_validation(tool, routed, is_dict, either_routing):
    grouping = Grouping({"sex": "sex", **ESTIMATED}, reference={"race": "A"}, over_controls="mean")
    frame, folds = FRAME.join(TABLE[["pA", "pB", "pC"]]), KFold(2)
    columns = {"sensitive": [*TABLE], "control": "job"}
    params = {f"{name}_features": frame[columns.pop(name)] for name in routed}
    scorer = make_fairness_scorer(
        grouping=grouping, **{f"{name}_columns": keys for name, keys in columns.items()}
    )
    model = make_pipeline(make_column_transformer(("passthrough", [*"ab"])), LogisticRegression())
    scoring, key = ({"ks": scorer}, "test_ks") if is_dict else (scorer, "test_score")

    def run():
        shared = {"scoring": scoring, "cv": folds, "error_score": "raise"}
        if tool == "cross_validate":
            return cross_validate(model, frame, Y, params=params, **shared)[key]
        search = GridSearchCV(model, {}, refit=False, **shared).fit(frame, Y, **params)
        return [search.cv_results_[f"split{k}_{key}"][0] for k in range(2)]

    if routed and not either_routing:
        with pytest.raises(ValueError, match="does not accept the .*_features parameter"):
            run()
        return
    for score, (train, test) in zip(run(), folds.split(frame), strict=True):
        scores = model.fit(frame.iloc[train], Y[train]).predict_proba(frame)[:, 1]
        in_fold, attributes = 1.0 * np.isin(range(N), test), [(IS_SEX, None), (P, 0)]
        expected = oracle(scores, attributes, "statistical_parity", in_fold, JOB, grouping)
        assert score == pytest.approx(-expected["kolmogorov"])


def test_a_scorer_refuses_controls_from_two_places_or_from_none():
    X = FRAME[["a", "b", "job"]]
    model = LogisticRegression().fit(X, Y)
    with pytest.raises(ValueError, match="reads control_columns, but also got control_features"):
        make_fairness_scorer(control_columns="job")(
            model, X, Y, sensitive_features=SEX, control_features=JOB
        )
    with pytest.raises(ValueError, match="control_columns holds 'jobs'"):
        make_fairness_scorer(control_columns="jobs")(model, X, Y, sensitive_features=SEX)


BY_PLACE = np.array([[0.9, 0.1], [0.6, 0.4], [0.25, 0.75]])[JOB]
KNOWN_FIRST = np.where(np.arange(N)[:, None] < 1100, IS_SEX, BY_PLACE)


@pytest.mark.parametrize("grouping", [None, Grouping("separate"), Grouping({"race": [0, 1]})])
@pytest.mark.parametrize(
    "columns",
    [
        BY_PLACE,
        BY_PLACE.tolist(),
        [[Decimal(str(p)) for p in row] for row in BY_PLACE],
        (100 * BY_PLACE).round().astype(int),
        pd.DataFrame(BY_PLACE).assign(sex=SEX),
        pd.DataFrame(100 * BY_PLACE).assign(band=10 * SEX + 20),
        KNOWN_FIRST,
        np.c_[BY_PLACE * SEX[:, None], 1 - SEX],
    ],
    ids=[
        *("array", "list", "decimals", "percentages", "beside labels", "percentages beside labels"),
        *("known rows first", "one certain column"),
    ],
)
def test_probabilities_with_few_distinct_rows_do_not_become_groups(columns, grouping):
    with pytest.raises((ValueError, FairnessWarning), match="membership probabilities"):
        kolmogorov_unfairness(None, SCORE, sensitive_features=columns, grouping=grouping)


def test_one_column_of_fractions_is_refused_but_indicators_and_codes_are_not():
    with pytest.raises(ValueError, match="membership probabilities"):
        kolmogorov_unfairness(None, SCORE, sensitive_features=KNOWN_FIRST[:, 1])
    expected = kolmogorov_unfairness(None, SCORE, sensitive_features=RACE)
    for columns in IS_RACE, 17.5 + 10 * RACE, np.c_[40 + RACE, np.full(N, 59)]:
        assert kolmogorov_unfairness(None, SCORE, sensitive_features=columns) == expected


def test_a_label_of_only_invisible_characters_is_missing():
    with pytest.raises(ValueError, match="missing values"):
        kolmogorov_unfairness(None, SCORE, sensitive_features=np.take(["a", "b", "\u200b"], JOB))


def test_a_multi_index_is_its_columns():
    for grouping, attributes in (CASES[name][1:] for name in ("crossed", "reference of one")):
        index = pd.MultiIndex.from_frame(BOTH)
        expected = oracle(SCORE, attributes, "statistical_parity", None, np.zeros(N), grouping)
        measured = kolmogorov_unfairness(None, SCORE, sensitive_features=index, grouping=grouping)
        assert measured == pytest.approx(expected["kolmogorov"])


@pytest.mark.skipif(not hasattr(np.dtypes, "StringDType"), reason="needs NumPy 2")
@pytest.mark.parametrize("absent", [None, np.nan])
def test_variable_width_strings(absent):
    dtype = np.dtypes.StringDType(na_object=absent)
    races = np.array(np.where(UNKNOWN, absent, TABLE["race"]).tolist(), dtype=dtype)
    with pytest.raises(ValueError, match="missing values"):
        kolmogorov_unfairness(None, SCORE, sensitive_features=races)
    grouping = Grouping(missing="ignore", reference="B")
    options = {"control_features": JOB.astype(dtype), "grouping": grouping}
    expected = oracle(SCORE, [(IS_RACE * KNOWN, 1)], "statistical_parity", None, JOB, grouping)
    measured = kolmogorov_unfairness(None, SCORE, sensitive_features=races, **options)
    assert measured == pytest.approx(expected["kolmogorov"])
