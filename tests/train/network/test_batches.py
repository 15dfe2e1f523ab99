"""The expected gradient of a batch is the gradient of the whole objective."""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest

from fairipm import Grouping
from fairipm._core.warnings import held_warnings
from fairipm._data.groups import encode_groups
from fairipm._data.make_terms import make_terms
from fairipm._data.problem import Problem
from fairipm._data.strata import make_strata
from fairipm._objective.losses import SquaredError
from fairipm._train.network import stream_batches
from fairipm._train.network.batches import Sampler
from fairipm._train.network.engine import Batch, Rates, Spec, objective
from fairipm._train.network.layers import Layer
from tests.helpers import full_objective, gram

LAM = 2.0
W = np.array([0.9, -0.5, 0.3], np.float32)


def population(sizes):
    """Rows with `sizes[cell]` in each cell."""
    rng = np.random.default_rng(0)
    cells = rng.permutation(np.repeat(list(sizes), list(sizes.values())))
    X = rng.normal(size=(len(cells), 3)) + 0.4 * cells[:, None]
    return X.astype("f"), (rng.normal(size=len(cells)) - cells).astype("f"), cells


def rows_of(terms, weights, n_rows):
    return Problem(None, None, np.zeros(n_rows), weights, weights, terms=terms)


def sampler_of(cells, n_groups, weights, batch_size, unbiased):
    stratum, group = np.divmod(cells, n_groups)
    with held_warnings():
        encoded = encode_groups(np.where(cells < 0, 0, group), None, Grouping(), len(cells))
        strata = make_strata("equalized_odds", stratum, None, classes=range(stratum.max() + 1))
        terms = make_terms(encoded, strata, stratum, weights, cells >= 0)
    return Sampler(rows_of(terms, weights, len(cells)), batch_size, unbiased)


def gradients(draw, X, y, spec):
    """Each batch's gradient with respect to W."""

    def one(rows, loss_weight, layout):
        blocks = draw.blocks._replace(weight=draw.blocks.weight[0])
        batch = Batch(
            jax.numpy.asarray(X)[rows], jax.numpy.asarray(y)[rows], loss_weight, blocks, Rates(0, 0)
        )
        pairs = layout.pair_weights(spec.unbiased)
        layers = [Layer(W[None, None], np.zeros((1, 1), "f"))]
        gradient, _ = jax.grad(objective, has_aux=True)(layers, batch, pairs, LAM, 0.7, spec)
        return gradient[0].weight[0, 0]

    n = len(draw.rows)
    layout = jax.tree.map(lambda a: np.broadcast_to(a, (n, *a.shape[1:])), draw.blocks.layout)
    each = jax.lax.map(
        lambda a: one(*a), (draw.rows, draw.loss_weight, layout), batch_size=min(n, 50)
    )
    return np.asarray(each, float)


def z_scores(sampled, X, y, cells, n_groups, weights, spec):
    arguments = X, y, cells, n_groups, weights, spec.kernel, spec.penalise_loss, LAM
    return z_against(sampled, lambda w: full_objective(w, *arguments))


def z_against(sampled, whole_objective):
    exact = jax.jit(jax.grad(whole_objective))(W)
    return np.abs(sampled.mean(0) - exact) / (sampled.std(0) / np.sqrt(len(sampled)))


@pytest.mark.slow
@pytest.mark.parametrize("unbiased", [True, False])
@pytest.mark.parametrize(
    ("sizes", "n_groups", "batch_size", "weighted", "kernel", "by_loss"),
    [
        ({0: 25, 1: 5}, 2, 4, False, "energy", False),
        ({0: 25, 1: 5}, 2, 9, True, "gaussian", False),
        ({0: 20, 1: 1, 2: 6}, 3, 4, True, "laplacian", False),
        ({0: 9, 1: 3, 2: 6, 3: 4}, 4, 10, True, "energy", True),
        ({-1: 12, 0: 9, 1: 4}, 2, 8, True, "energy", False),
        ({0: 8, 1: 3, 2: 5, 3: 7, 5: 4, 7: 5}, 3, 4, False, "energy", False),
    ],
    ids=["unequal", "weights", "a one-row group", "risk parity", "rows in no cell", "empty cells"],
)
def test_fit_batches(sizes, n_groups, batch_size, weighted, kernel, by_loss, unbiased):
    X, y, cells = population(sizes)
    rng = np.random.default_rng(1)
    weights = rng.exponential(size=len(y)) if weighted else np.ones(len(y))
    sampler = sampler_of(cells, n_groups, weights if weighted else None, batch_size, unbiased)
    spec = Spec(SquaredError(), by_loss, kernel, unbiased, "sgd")
    sampled = gradients(sampler.draw(rng, 100_000), X, y, spec)
    z = z_scores(sampled, X, y, cells, n_groups, weights, spec)
    assert z.max() < 4 if unbiased else z.max() > 8


@pytest.mark.slow
def test_large_fit_batches():
    X, y, cells = population({0: 40, 1: 4, 2: 9})
    spec = Spec(SquaredError(), False, "energy", True, "sgd")
    draw = sampler_of(cells, 3, None, 300, True).draw(np.random.default_rng(0), 3000)
    assert z_scores(gradients(draw, X, y, spec), X, y, cells, 3, np.ones(53), spec).max() < 4


def naive_objective(X, y, weights, attributes, levels):
    """`attributes` pairs each matrix of memberships with its reference, or None."""

    def penalty(scores, membership, reference):
        K, total, shares = gram(scores, scores, "energy", None, jax.numpy), 0, 0
        for level in np.unique(levels):
            columns = membership.T * weights * (levels == level)
            cells = {g: c / c.sum() for g, c in enumerate(columns) if c.sum() > 0}
            pairs = [p for p in itertools.combinations(cells, 2) if reference in (None, *p)]
            share = weights @ (levels == level) if pairs else 0
            for a, b in pairs:
                total += share / len(pairs) * (cells[a] - cells[b]) @ K @ (cells[a] - cells[b])
            shares += share
        return total / shares

    def value(w):
        mean_penalty = sum(penalty(X @ w, *each) for each in attributes) / len(attributes)
        return (X @ w - y) ** 2 @ weights / weights.sum() + LAM * mean_penalty

    return value


ESTIMATED = {"race": {0: "p0", 1: "p1", 2: "p2"}}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::fairipm.FairnessWarning")  # the cells are tiny
@pytest.mark.parametrize("unbiased", [True, False])
@pytest.mark.parametrize(
    ("grouping", "controlled", "weighted"),
    [
        (Grouping({"race": "race"}), True, True),
        (Grouping({"race": "race", "sex": "sex"}), False, False),
        (Grouping({"race": "race"}, reference=1), True, False),
        (Grouping({"race": "incomplete", "sex": "sex"}, missing="ignore"), False, True),
        (Grouping(ESTIMATED), False, True),
        (Grouping({**ESTIMATED, "sex": "sex"}, reference={"race": 2}), True, False),
        (Grouping(ESTIMATED, proxy="weighted"), True, True),
    ],
    ids=["controls", "separate", "reference", "missing", "linear", "everything", "weighted"],
)
def test_fit_batches_of_any_terms(grouping, controlled, weighted, unbiased):
    X, y, race = population({0: 22, 1: 6, 2: 12})
    rng = np.random.default_rng(1)
    weights = rng.exponential(size=40) if weighted else np.ones(40)
    P = 0.5 * np.eye(3)[race] + 0.5 * rng.dirichlet([1, 1, 1], 40)
    people = pd.DataFrame(P, columns=["p0", "p1", "p2"]).assign(race=race, sex=X[:, 0] > 0.5)
    people["incomplete"] = people["race"].mask(X[:, 1] > 1)
    # The last level holds one row, and so no pair of known groups.
    levels = np.where(np.arange(40) == 0, 2, np.arange(40) % 3 == 0) * controlled

    attributes = []
    for name, source in grouping.attributes.items():
        membership = P @ np.linalg.inv(P.T * weights @ P) if grouping.proxy == "linear" else P
        if not isinstance(source, dict):
            membership = pd.get_dummies(people[source]).to_numpy(float)
        reference = grouping.reference
        attributes.append(
            (membership, reference.get(name) if isinstance(reference, dict) else reference)
        )

    encoded = encode_groups(people, levels if controlled else None, grouping, 40)
    strata = make_strata("statistical_parity", None, None, classes=None)
    terms = make_terms(encoded, strata, None, weights if weighted else None)
    draw = Sampler(rows_of(terms, terms[0].weights, 40), 11, unbiased).draw(rng, 100_000)
    sampled = gradients(draw, X, y, Spec(SquaredError(), False, "energy", unbiased, "sgd"))
    z = z_against(sampled, naive_objective(X, y, weights, attributes, levels))
    assert z.max() < 4 if unbiased else z.max() > 8


def test_stream_batches_with_a_reference_and_missing_groups():
    X, y, cells = population({-1: 8, 0: 9, 1: 4, 2: 5})
    arrivals = np.random.default_rng(1).integers(len(y), size=400_000)
    bounds = np.append(0, stream_batches.batch_ends(cells[arrivals], 3, 4))[:8001]
    lengths = np.diff(bounds)
    options = {"shape": (1, 3), "batch_size": 4, "unbiased": True, "reference": 1}
    draw = stream_batches.lay_out(cells[arrivals], bounds[:-1], lengths, lengths.max(), **options)
    spec = Spec(SquaredError(), False, "energy", True, "sgd")
    sampled = gradients(draw._replace(rows=arrivals[draw.rows]), X, y, spec)
    membership, ones = 1.0 * (cells[:, None] == np.arange(3)), np.ones(len(y))
    assert z_against(sampled, naive_objective(X, y, ones, [(membership, 1)], ones)).max() < 4
    assert z_against(sampled, naive_objective(X, y, ones, [(membership, None)], ones)).max() > 8


@pytest.mark.slow
@pytest.mark.parametrize("unbiased", [True, False])
@pytest.mark.parametrize(
    ("sizes", "shape", "longest_block"),
    [
        ({0: 38, 1: 2}, (1, 2), 1024),
        ({0: 38, 1: 2}, (1, 2), 8),
        ({-1: 8, 0: 9, 1: 4, 2: 5}, (1, 3), 1024),
        ({0: 9, 1: 4, 2: 5, 3: 6}, (2, 2), 1024),
    ],
    ids=["a 5% group", "a batch longer than its block", "rows in no cell", "two strata"],
)
def test_stream_batches(sizes, shape, longest_block, unbiased, monkeypatch):
    monkeypatch.setattr(stream_batches, "_LONGEST_BLOCK", longest_block)
    X, y, cells = population(sizes)
    arrivals = np.random.default_rng(1).integers(len(y), size=400_000)
    bounds = np.append(0, stream_batches.batch_ends(cells[arrivals], shape[0] * shape[1], 4))[:8001]
    lengths = np.diff(bounds)
    options = {"shape": shape, "batch_size": 4, "unbiased": unbiased}
    draw = stream_batches.lay_out(cells[arrivals], bounds[:-1], lengths, lengths.max(), **options)
    spec = Spec(SquaredError(), False, "energy", unbiased, "sgd")
    sampled = gradients(draw._replace(rows=arrivals[draw.rows]), X, y, spec)
    z = z_scores(sampled, X, y, cells, shape[1], np.ones(len(y)), spec)
    assert z.max() < 4 if unbiased else z.max() > 8


@pytest.mark.parametrize(
    ("shares", "batch_size"),
    [
        ({0: 0.95, 1: 0.05}, 4),
        ({0: 0.7, 1: 0.3}, 7),
        ({0: 0.5, 1: 0.3, 2: 0.2}, 4),
        ({-1: 0.3, 0: 0.4, 1: 0.3}, 6),
    ],
)
def test_loss_weights_by_exact_summation(shares, batch_size):
    """Sum over every way that a batch can close: each cell's expected weight is its share."""
    cells, expected = list(shares), np.zeros(len(shares))
    open_batches = {(0,) * len(cells): 1.0}
    while sum(open_batches.values()) > 1e-11:
        following = {}
        for (counts, chance), k in itertools.product(open_batches.items(), range(len(cells))):
            after = tuple(count + (j == k) for j, count in enumerate(counts))
            chance = chance * shares[cells[k]]
            full = all(n >= 2 for cell, n in zip(cells, after, strict=True) if cell >= 0)
            if sum(after) < batch_size or not full:
                if chance > 1e-17:
                    following[after] = following.get(after, 0) + chance
                continue
            batch = np.append(np.repeat(cells, counts), cells[k])
            lengths = np.array([len(batch)])
            weights = stream_batches.loss_weights(batch[None], lengths, batch_size)[0]
            expected += chance * np.array([weights[batch == cell].sum() for cell in cells])
        open_batches = following
    np.testing.assert_allclose(expected, list(shares.values()), atol=1e-9)


@pytest.mark.parametrize("seed", range(30))
def test_batches_close_at_the_first_row_that_allows_it(seed):
    rng = np.random.default_rng(seed)
    n_cells, batch_size = rng.integers(0, 5), rng.integers(1, 12)
    cells = rng.integers(-1, n_cells, size=rng.integers(1, 200))
    expected, batch = [], []
    for position, cell in enumerate(cells):
        batch.append(cell)
        if len(batch) >= batch_size and all(batch.count(c) >= 2 for c in range(n_cells)):
            expected.append(position + 1)
            batch = []
    assert stream_batches.batch_ends(cells, n_cells, batch_size).tolist() == expected
