"""The row gradients that steer the trees, against autodiff and a naive objective."""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest

from fairipm import Grouping
from fairipm._data.make_terms import make_terms
from fairipm._data.problem import Metadata
from fairipm._data.strata import make_strata
from fairipm._objective.kernels import KERNELS
from fairipm._objective.losses import CrossEntropy, Deviance, SquaredError
from fairipm._objective.penalty import Penalty, bin_scores
from fairipm._train import Objective
from fairipm._train.trees.forest import Gradient, next_damping
from fairipm.penalty import kernel_penalty

pytestmark = pytest.mark.filterwarnings("ignore::fairipm.FairnessWarning")
N, WIDTH = 90, 0.7
ESTIMATED = {"group": {0: 0, 1: 1, 2: 2}}


def terms_of(
    groups,
    target=None,
    *,
    criterion="statistical_parity",
    classes=None,
    grouping=None,
    control=None,
    weights=None,
):
    metadata = Metadata(sensitive_features=groups, control_features=control)
    people = metadata.encoded(grouping, len(groups))
    strata = make_strata(criterion, target, weights, classes=classes, n_strata=2)
    return make_terms(people, strata, target, weights)


def naive_penalty(scores, attributes, strata, weights, kernel="energy"):
    """`attributes` holds (memberships, reference), and `strata` holds (rows, share)."""
    total = 0.0
    for column, (members, reference) in itertools.product(scores, attributes):
        gap = np.abs(column[:, None] - column)
        gram = {
            "energy": -gap,
            "gaussian": np.exp(-(gap**2) / (2 * WIDTH**2)),
            "laplacian": np.exp(-gap / WIDTH),
            "linear": np.outer(column, column),
        }[kernel]
        for rows, share in strata:
            cells = members * (rows * weights)[:, None]
            cells = {g: cell / cell.sum() for g, cell in enumerate(cells.T) if cell.sum() > 0}
            pairs = [p for p in itertools.combinations(cells, 2) if reference in (None, *p)]
            signed = [cells[a] - cells[b] for a, b in pairs]
            total += share * np.mean([c @ gram @ c for c in signed])
    return total / (len(scores) * len(attributes))


def differences(function, point, step=1e-6):
    """Central differences, which give an exact tie the slope 0."""
    nudges = step * np.eye(point.size).reshape(-1, *point.shape)
    slopes = [(function(point + nudge) - function(point - nudge)) / (2 * step) for nudge in nudges]
    return np.reshape(slopes, point.shape)


def assert_close(actual, expected, share):
    assert np.abs(expected).max() > 0
    assert np.linalg.norm(actual - expected) <= share * np.linalg.norm(expected)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("n_groups", [2, 5])
def test_slopes_match_autodiff(kernel, n_groups):
    rng = np.random.default_rng(0)
    group = rng.integers(n_groups, size=300)
    scores = (rng.normal(size=(2, 300)) + group / n_groups).round(1).astype(np.float32)
    options = {"n_groups": n_groups, "kernel": kernel, "bandwidth": WIDTH, "unbiased": False}
    exact = jax.jit(jax.value_and_grad(lambda s: kernel_penalty(s.T, group, **options)))
    expected_value, expected = exact(scores)
    value, slopes = Penalty(terms_of(group), kernel, WIDTH)(scores)
    assert value == pytest.approx(float(expected_value), rel=0.01)
    assert_close(slopes, np.asarray(expected), 1e-4 if kernel == "energy" else 0.02)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    "case",
    ["controls", "reference", "separate", "missing", "min_size", "weighted", "linear", "all"],
)
def test_slopes_match_a_naive_penalty_of_every_grouping(case, kernel):
    rng = np.random.default_rng(1)
    group, other = rng.choice(3, N, p=[0.45, 0.4, 0.15]), rng.integers(2, size=N)
    weights, control = rng.uniform(0.2, 2, N), None
    scores = (rng.normal(size=(1, N)) + group / 2).round(1)
    members, strata = np.eye(3)[group], [(np.ones(N), 1)]
    groups, attributes, fields = pd.DataFrame({"a": group}), [], {}
    if case in ("controls", "all"):
        control = (rng.random(N) < 0.4) & (group != 2)  # one level lacks a group
        strata = [(control == k, weights[control == k].sum() / weights.sum()) for k in (0, 1)]
    if case in ("reference", "all"):
        fields["reference"] = 1
    if case in ("separate", "all"):
        groups["b"], fields["attributes"] = other, "separate"
        attributes.append((np.eye(2)[other], None))
    if case in ("missing", "all"):
        known = rng.random(N) < 0.8
        groups["a"], fields["missing"] = np.where(known, group, np.nan), "ignore"
        members = members * known[:, None]
    if case == "min_size":
        members, fields["min_size"] = members[:, :2], 25
    if case in ("weighted", "linear"):
        groups = members = 0.6 * members + 0.4 * rng.dirichlet(np.ones(3), N)
        fields = {"attributes": ESTIMATED, "proxy": case}
        if case == "linear":
            members = members @ np.linalg.inv(members.T @ (weights[:, None] * members))
    attributes.append((members, fields.get("reference")))

    def naive(scores):
        return naive_penalty(scores, attributes, strata, weights, kernel)

    terms = terms_of(groups, grouping=Grouping(**fields), control=control, weights=weights)
    value, slopes = Penalty(terms, kernel, WIDTH)(scores)
    assert value == pytest.approx(naive(scores), rel=0.02 if kernel == "linear" else 0.01)
    assert_close(slopes, differences(naive, scores), 1e-4 if kernel == "energy" else 0.02)


@pytest.mark.parametrize(
    ("loss", "criterion"),
    [
        (CrossEntropy(2), "equal_opportunity"),
        *itertools.product(
            [CrossEntropy(2), CrossEntropy(3), SquaredError(), *map(Deviance, (1.0, 1.5, 2.0))],
            ["statistical_parity", "equalized_odds", "risk_parity"],
        ),
    ],
    ids=str,
)
def test_gradient_matches_a_naive_objective(loss, criterion):
    rng = np.random.default_rng(2)
    group, weights = rng.integers(2, size=N), rng.uniform(0.2, 2, N)
    weights /= weights.mean()
    classes = list(range(loss.n_classes)) if isinstance(loss, CrossEntropy) else None
    target = rng.integers(len(classes), size=N) if classes else rng.gamma(2, size=N)
    raw = rng.normal(size=(loss.n_outputs, N)) + group / 2
    options = {"criterion": criterion, "classes": classes, "weights": weights}
    terms = terms_of(group, target, **options)
    names = np.unique(terms[0].stratum[terms[0].stratum >= 0])
    strata = [(terms[0].stratum == name, 1 / len(names)) for name in names]
    by_loss = criterion == "risk_parity"

    def naive(raw):
        scores, losses = loss.evaluate(raw, target)
        compared = losses[None] if by_loss else scores
        penalty = naive_penalty(compared, [(np.eye(2)[group], None)], strata, weights)
        return np.mean(weights * losses), penalty

    objective = Objective(loss, "energy", WIDTH, by_loss)
    point = Gradient(objective, target, weights, Penalty(terms, "energy", WIDTH)).at(raw)
    assert (point.loss, point.penalty) == pytest.approx(naive(raw), rel=0.01)
    expected = differences(lambda raw: np.array(naive(raw)) @ [1, 30], raw)
    assert_close(point.gradient(30) * loss.multiple / N, expected, 0.04)  # rows can share a bin


def exact_energy_slopes(scores, group):
    signed = np.where(group, 1 / group.sum(), -1 / (~group).sum())
    return -2 * signed * (np.sign(scores[:, None] - scores) @ signed)


@pytest.mark.parametrize("shape", ["outliers", "crowded", "mostly tied", "tiny", "two modes"])
def test_awkward_scores_keep_their_order(shape):
    rng = np.random.default_rng(3)
    group = rng.random(2000) < 0.3
    z = rng.normal(size=2000) + 0.7 * group
    scores = {
        "outliers": np.concatenate([[1e9, -1e7, 1e4], z[3:]]),
        "crowded": 1 / (1 + np.exp(12 - 2 * z)),
        "mostly tied": np.maximum(z, 1.5),
        "tiny": 1e-12 * z,
        "two modes": z + 30 * (rng.random(2000) < 0.3),
    }[shape].astype(np.float32)
    _, slopes = Penalty(terms_of(group), "energy", WIDTH)(scores[None])
    assert_close(slopes[0], exact_energy_slopes(scores, group), 0.02)


@pytest.mark.parametrize("kernel", KERNELS)
def test_constant_scores_have_no_penalty_and_no_slope(kernel):
    value, slopes = Penalty(terms_of(np.arange(N) % 3), kernel, WIDTH)(np.full((1, N), 0.3))
    assert value == pytest.approx(0, abs=1e-9)
    assert not slopes.any()


def test_bins_are_in_order_and_near_their_rows():
    scores = np.random.default_rng(4).normal(size=10_000).astype(np.float32)
    index, centers = bin_scores(scores, 2048)
    assert (np.diff(index[np.argsort(scores)]) >= 0).all()
    np.testing.assert_allclose(centers[index], scores, atol=0.01)


def test_many_rows_give_what_their_distribution_gives():
    rng = np.random.default_rng(5)
    group = rng.integers(3, size=300)
    scores = (rng.normal(size=(1, 300)) + group).round(1)
    value, slopes = Penalty(terms_of(group), "energy", WIDTH)(scores)
    many = Penalty(terms_of(np.tile(group, 1000)), "energy", WIDTH)(np.tile(scores, 1000))
    assert many[0] == pytest.approx(value, rel=0.01)
    assert_close(1000 * many[1], np.tile(slopes, 1000), 1e-4)


def test_smoothing_moves_the_slopes_but_not_the_witness():
    rng = np.random.default_rng(6)
    group, weights, control = rng.integers(3, size=N), rng.uniform(0.2, 2, N), np.arange(N) % 2
    scores = rng.normal(size=(1, N)) + group
    terms = terms_of(group, weights=weights, control=control)
    value, slopes = Penalty(terms, "energy", WIDTH)(scores)
    perfect = Penalty(terms, "energy", WIDTH, [np.eye(3)[group].T])(scores)
    blind = Penalty(terms, "energy", WIDTH, [np.full((3, N), 1 / 3)])(scores)
    assert perfect[0] == blind[0] == value
    assert_close(perfect[1], slopes, 1e-5)
    np.testing.assert_allclose(blind[1], 0, atol=1e-7)


@pytest.mark.parametrize(
    ("damping", "left", "expected"), [(4, -0.5, 8), (4, 0.1, 4.8), (4, 0.8, 3.6), (1, 0.8, 1)]
)
def test_damping_follows_the_slope_left_after_a_step(damping, left, expected):
    before = np.array([[1.0, -2.0]])
    assert next_damping(damping, -before, before, left * before) == pytest.approx(expected)
