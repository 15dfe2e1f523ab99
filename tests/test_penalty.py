import itertools
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from fairipm.penalty import kernel_penalty
from tests.helpers import gram, plug_in

pytestmark = pytest.mark.parametrize("kernel", ["energy", "gaussian", "laplacian"])
SCORES = np.random.default_rng(0).normal(size=(12, 2)).astype("f")
GROUPS = np.array([0, 1, 2, 0, 0, 1, 2, 2, 0, 1, 0, 0])


def u_statistic(a, b, kernel, bandwidth):
    within = [gram(s, s, kernel, bandwidth)[~np.eye(len(s), dtype=bool)].mean() for s in (a, b)]
    return sum(within) - 2 * gram(a, b, kernel, bandwidth).mean()


@pytest.mark.parametrize(("unbiased", "oracle"), [(True, u_statistic), (False, plug_in)])
def test_value_is_the_mean_over_pairs_and_columns(kernel, unbiased, oracle):
    expected = [
        oracle(column[a == GROUPS], column[b == GROUPS], kernel, 0.6)
        for column in SCORES.T
        for a, b in itertools.combinations(range(3), 2)
    ]
    with jax.numpy_rank_promotion("raise"):
        value = kernel_penalty(
            SCORES, GROUPS, n_groups=3, kernel=kernel, bandwidth=0.6, unbiased=unbiased
        )
    assert value == pytest.approx(np.mean(expected), abs=1e-5)


def test_jit_vmap_and_grad_agree_with_finite_differences(kernel):
    groups = GROUPS % 2
    gradient = jax.grad(lambda s, g: kernel_penalty(s, g, kernel=kernel))
    actual = jax.jit(jax.vmap(gradient, in_axes=(1, None)))(SCORES, groups)
    for column, row in zip(SCORES.T.astype(float), actual, strict=True):
        moved = [column + step for step in np.vstack([np.zeros(12), 1e-7 * np.eye(12)])]
        values = np.array([u_statistic(s[groups == 0], s[groups == 1], kernel, 1) for s in moved])
        np.testing.assert_allclose(row, (values[1:] - values[0]) / 1e-7, atol=1e-5)


@pytest.mark.parametrize("groups", [[0, 0, 0, 0], [0, 0, 0, 1], [-1, -1, -1, -1]])
def test_too_few_groups_give_zero(kernel, groups):
    value, gradient = jax.value_and_grad(kernel_penalty)(SCORES[:4, 0], groups, kernel=kernel)
    assert value == 0
    assert not gradient.any()


def test_ties_have_zero_gradient(kernel):
    assert not jax.grad(kernel_penalty)(jnp.ones(12), GROUPS % 2, kernel=kernel).any()


def test_absent_groups_and_padding_are_left_out(kernel):
    padded = np.append(SCORES[:, 0], np.nan), np.append(GROUPS, -1)
    expected = kernel_penalty(SCORES[:, 0], GROUPS, n_groups=3, kernel=kernel)
    assert kernel_penalty(*padded, n_groups=5, kernel=kernel) == pytest.approx(
        float(expected), abs=1e-6
    )


def test_a_code_out_of_range_is_never_ignored(kernel):
    with pytest.raises(ValueError, match="n_groups is 2"):
        kernel_penalty(SCORES, GROUPS, kernel=kernel)
    assert np.isnan(jax.jit(lambda g: kernel_penalty(SCORES, g, kernel=kernel))(GROUPS))


@pytest.mark.slow
def test_half_precision_is_promoted(kernel):
    scores, groups = jnp.sin(jnp.arange(1024.0)).astype(jnp.bfloat16), np.arange(1024) < 701
    expected = float(kernel_penalty(scores.astype("f"), groups, kernel=kernel))
    assert float(kernel_penalty(scores, groups, kernel=kernel)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("unbiased", [True, False])
def test_pytorch_agrees_with_jax(kernel, unbiased, dtype):
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(0)
    groups = np.append(rng.integers(-1, 3, 39), 3)  # with padding, and a group of one
    values = (rng.normal(size=(40, 2)) + groups[:, None]).round(1)  # with ties
    scores = torch.tensor(values).to(getattr(torch, dtype)).requires_grad_()
    options = {"n_groups": 5, "kernel": kernel, "bandwidth": 0.7, "unbiased": unbiased}
    value = kernel_penalty(scores, torch.tensor(groups), **options)
    value.backward()
    widened = scores.detach().float().numpy()
    expected, slopes = jax.value_and_grad(lambda s: kernel_penalty(s, groups, **options))(widened)
    assert value.item() == pytest.approx(float(expected), rel=1e-4)
    assert scores.grad.dtype == scores.dtype
    tolerance = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 1e-2}[dtype]
    np.testing.assert_allclose(scores.grad.float(), slopes, rtol=tolerance, atol=1e-6)


def test_each_column_may_have_its_own_bandwidth(kernel):
    widths, options = np.array([0.5, 2.0]), {"n_groups": 3, "kernel": kernel}
    each = [kernel_penalty(SCORES[:, k], GROUPS, bandwidth=widths[k], **options) for k in (0, 1)]
    value = kernel_penalty(SCORES, GROUPS, bandwidth=widths[:, None, None], **options)
    assert float(value) == pytest.approx(np.mean(each), abs=1e-6)


def test_pytorch_takes_the_groups_as_a_series_with_any_index(kernel):
    torch, options = pytest.importorskip("torch"), {"n_groups": 3, "kernel": kernel}
    groups = pd.Series(GROUPS, index=range(5, 17))
    value = kernel_penalty(torch.tensor(SCORES), groups, bandwidth=torch.tensor(1.0), **options)
    assert value.item() == pytest.approx(float(kernel_penalty(SCORES, GROUPS, **options)), abs=1e-6)


@pytest.mark.slow
def test_pytorch_needs_no_jax_and_checks_its_input(kernel):
    torch = pytest.importorskip("torch")
    code = (
        "import sys, torch; from fairipm.penalty import kernel_penalty\n"
        "scores, groups = torch.tensor([0.0, 0, 1, 1]), [False, False, True, True]\n"
        f"assert kernel_penalty(scores, groups, kernel={kernel!r}) > 0\n"
        "assert 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    with pytest.raises(ValueError, match="n_groups is 2"):
        kernel_penalty(torch.zeros(3), torch.tensor([0, 1, 2]))
    scores = torch.ones(3, requires_grad=True)
    kernel_penalty(scores, [0, 0, 1], kernel=kernel).backward()
    assert not scores.grad.any()


@pytest.mark.parametrize("library", ["jax", "torch"])
@pytest.mark.parametrize(
    ("groups", "options", "message"),
    [
        ([1, 1, -1, -1], {}, "coded -1 and 1"),
        (["f", "f", "m", "m"], {}, "integer codes.*factorize"),
        (pd.Series(["f", "f", "m", "m"]), {}, "integer codes.*factorize"),
        (np.array([0, 0, 2**32 + 1, 2**32 + 1]), {}, "n_groups is 2"),
        ([0, 0, 1, 1], {"bandwidth": np.ones(4)}, "bandwidth must be one"),
    ],
)
def test_groups_and_bandwidths_that_would_be_misread(kernel, library, groups, options, message):
    scores = [0.0, 0.0, 1.0, 1.0]
    if library == "torch":
        scores = pytest.importorskip("torch").tensor(scores)
    with pytest.raises(ValueError, match=message):
        kernel_penalty(scores, groups, kernel=kernel, **options)


def test_when_traced_signed_groups_give_nan_and_a_padded_end_does_not(kernel):
    traced, scores = jax.jit(partial(kernel_penalty, kernel=kernel)), np.arange(4.0)
    assert np.isnan(traced(scores, np.array([1, -1, 1, -1])))
    assert traced(scores, np.array([1, 1, -1, -1])) == kernel_penalty(scores, [1, 1, -2, -2]) == 0
