"""Unfairness metrics, their scorers, and reports with error bars. They work on any model."""

from fairipm.metrics._reports import group_report, unfairness_report
from fairipm.metrics._scorers import (
    kernel_scorer,
    kolmogorov_scorer,
    lp_scorer,
    make_fairness_scorer,
    mean_scorer,
    ratio_scorer,
    total_variation_scorer,
    wasserstein_scorer,
)
from fairipm.metrics._unfairness import (
    kernel_unfairness,
    kolmogorov_unfairness,
    lp_unfairness,
    mean_unfairness,
    ratio_unfairness,
    total_variation_unfairness,
    wasserstein_unfairness,
)

__all__ = [
    "group_report",
    "kernel_scorer",
    "kernel_unfairness",
    "kolmogorov_scorer",
    "kolmogorov_unfairness",
    "lp_scorer",
    "lp_unfairness",
    "make_fairness_scorer",
    "mean_scorer",
    "mean_unfairness",
    "ratio_scorer",
    "ratio_unfairness",
    "total_variation_scorer",
    "total_variation_unfairness",
    "unfairness_report",
    "wasserstein_scorer",
    "wasserstein_unfairness",
]
