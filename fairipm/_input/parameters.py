"""Check a parameter that is one option, number or seed."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np

# Each size argument has a largest value. These lie above real use, and turn a slip of the finger
# into an error before it fills the memory or runs for days. docs/inputs.md lists them.
LARGEST_SIZES = {
    "batch_size": 10**7,
    "bins": 10**6,
    "cv": 1000,
    "fairness_weights": 500,
    "hidden_layer_sizes": 2**15,
    "max_bins": 10**4,
    "max_iter": 10**7,
    "max_leaf_nodes": 2**17,
    "n_groups": 10**4,
    "n_resamples": 10**5,
    "n_samples": 10**8,
    "n_strata": 1000,
}


def check_option(name: str, value: Any, options: Collection[Any]) -> None:
    if value not in list(options):
        raise ValueError(f"{name} must be one of {list(options)}; got {value!r}.")


def check_number(
    name: str, value: object, *, low: float = 0, strict: bool = False, also: str | None = None
) -> None:
    """Require a finite number from `low` up (above it if `strict`), or the string `also`."""
    if isinstance(value, str) and value == also:
        return
    number = float(value) if isinstance(value, Real) else math.nan
    if not math.isfinite(number) or number < low or (strict and number == low):
        bound = f"above {low}" if strict else f"of at least {low}"
        other = f" or {also!r}" if also else ""
        raise ValueError(f"{name} must be a finite number {bound}{other}; got {value!r}.")


def check_share(name: str, value: object) -> None:
    """Require a number strictly between 0 and 1."""
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise ValueError(f"{name} must be a number above 0 and below 1; got {value!r}.")


def check_count(name: str, value: object, *, low: int = 1, also: str | None = None) -> None:
    """Require an integer from `low` up to its limit, or the string `also`."""
    if isinstance(value, str) and value == also:
        return
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < low:
        other = f" or {also!r}" if also else ""
        raise ValueError(f"{name} must be an integer of at least {low}{other}; got {value!r}.")
    if int(value) > LARGEST_SIZES.get(name, math.inf):
        raise ValueError(f"{name} must be at most {LARGEST_SIZES[name]:,}; got {int(value):,}.")


def make_rng(random_state: Any) -> np.random.Generator:
    """Accept what scikit-learn accepts as `random_state`, and a NumPy Generator."""
    if random_state is None or isinstance(random_state, np.random.RandomState):
        # None follows numpy.random.seed, as in scikit-learn.
        source = np.random if random_state is None else random_state
        random_state = source.randint(2**31 - 1)
    elif not isinstance(random_state, np.random.Generator):
        check_count("random_state", random_state, low=0)
    return np.random.default_rng(random_state)
