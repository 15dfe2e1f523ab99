"""The five metrics by name: check their parameters, and tune a distance to a pooled sample."""

from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Any

import numpy as np

from fairipm._data.checks import MOST_CLASSES, check_count, check_number, check_option
from fairipm._data.strata import quantile_edges
from fairipm.metrics import _distances
from fairipm.metrics._distances import Gap

Distance = Callable[[Gap], float]
# Takes a stratum's pooled values and weights, from which a bandwidth or bins may be chosen.
Measure = Callable[[np.ndarray, np.ndarray | None], Distance]


def lp(p: float = 2) -> Measure:
    if p != np.inf:
        check_number("p", p, low=1)
    return lambda values, weights: partial(_distances.lp, p=p)


def kernel(kernel: str = "energy", bandwidth: Any = "scale") -> Measure:
    check_option("kernel", kernel, ("energy", "gaussian", "laplacian"))
    check_number("bandwidth", bandwidth, strict=True, also="scale")

    def measure(values: np.ndarray, weights: np.ndarray | None) -> Distance:
        if kernel == "energy":
            return _distances.energy
        width = _pooled_std(values, weights) if isinstance(bandwidth, str) else bandwidth
        distance = _distances.gaussian if kernel == "gaussian" else _distances.laplacian
        return partial(distance, bandwidth=width)

    return measure


def total_variation(bins: Any = "auto") -> Measure:
    if np.ndim(bins) == 0:
        check_count("bins", bins, low=2, also="auto")
    elif np.ndim(bins) > 1 or len(bins) < 2 or not (np.diff(bins) > 0).all():
        raise ValueError(f"bins must be 'auto', a count, or increasing edges; got {bins!r}.")

    def measure(values: np.ndarray, weights: np.ndarray | None) -> Distance:
        if isinstance(bins, str):
            edges = np.unique(values)
            if len(edges) > MOST_CLASSES:
                edges = quantile_edges(values, weights, 10)
        else:
            # numpy.histogram closes bins on the left, and the last on both sides.
            bounds = np.asarray(bins, dtype=float)
            if bounds.ndim == 0:
                bounds = np.linspace(values.min(), values.max(), bins + 1)
            edges = np.append(np.nextafter(bounds[:-1], -np.inf), bounds[-1])
        return partial(_distances.total_variation, edges=edges)

    return measure


MEASURES: dict[str, Callable[..., Measure]] = {
    "kolmogorov": lambda: lp(np.inf),
    "wasserstein": lambda: lp(1),
    "lp": lp,
    "kernel": kernel,
    "total_variation": total_variation,
}


def make_measure(metric: str, arguments: dict[str, Any]) -> tuple[Measure, dict[str, Any]]:
    """Build a measure from its own arguments, and return the others with it."""
    own = signature(MEASURES[metric]).parameters
    measure = MEASURES[metric](**{key: arguments[key] for key in own if key in arguments})
    return measure, {key: value for key, value in arguments.items() if key not in own}


def _pooled_std(values: np.ndarray, weights: np.ndarray | None) -> float:
    span = np.ptp(values) or 1.0
    unit = (values - values.min()) / span
    variance = np.average((unit - np.average(unit, weights=weights)) ** 2, weights=weights)
    return float(span * np.sqrt(variance)) or 1.0  # for constant scores any bandwidth gives 0
