"""Every metric at once, with error bars."""

from typing import Any

import numpy as np
import pandas as pd

from fairipm._data.checks import check_count, check_number, make_rng
from fairipm.metrics._comparison import compare
from fairipm.metrics._measures import MEASURES
from fairipm.metrics._resampling import Resampler, noise_floor


def unfairness_report(
    y_true: Any,
    y_pred: Any,
    *,
    sensitive_features: Any,
    criterion: str = "statistical_parity",
    sample_weight: Any = None,
    pos_label: Any = None,
    labels: Any = None,
    target_type: str = "auto",
    n_strata: int = 4,
    loss: str = "auto",
    n_resamples: int = 200,
    confidence_level: float = 0.95,
    random_state: Any = None,
) -> pd.DataFrame:
    """Audit any model's predictions: each metric, its uncertainty, and the worst pair of groups.

    The other arguments are those of `kolmogorov_unfairness`. Here `sample_weight` holds sampling
    weights: each row is one observation, whatever its weight.

    Parameters
    ----------
    n_resamples : int
        The number of permutations, and of bootstrap samples.
    confidence_level : float
        The interval holds the true value at least this often.
    random_state : int, RandomState or None
        Seeds the resampling.

    Returns
    -------
    report : DataFrame
        A row for each metric, with its default parameters, and these columns:

        - `value`, and its confidence interval `ci_low`, `ci_high`;
        - `noise_floor`: the 95th percentile of the value when groups are shuffled within strata;
        - `p_value`: the chance of a value this large from a perfectly fair model;
        - `group_a`, `group_b`: the worst pair, with `n_a` and `n_b` rows in the worst stratum.

    Examples
    --------
    >>> scores, groups = [i / 40 for i in range(40)], ["a"] * 20 + ["b"] * 20
    >>> report = unfairness_report(None, scores, sensitive_features=groups, random_state=0)
    >>> report.loc["kolmogorov", ["group_a", "group_b"]].tolist()
    ['a', 'b']
    """
    check_count("n_resamples", n_resamples)
    check_number("confidence_level", confidence_level, strict=True)
    if confidence_level >= 1:
        raise ValueError(f"confidence_level must be below 1, such as 0.95; got {confidence_level}.")
    comparison = compare(
        y_true,
        y_pred,
        sensitive_features=sensitive_features,
        criterion=criterion,
        sample_weight=sample_weight,
        pos_label=pos_label,
        labels=labels,
        target_type=target_type,
        n_strata=n_strata,
        loss=loss,
    )
    measures = [make() for make in MEASURES.values()]
    resampler = Resampler(comparison, measures, make_rng(random_state))
    worst = resampler.observed()
    value = np.array([pair.value for pair in worst])
    permuted = resampler.permuted(n_resamples)
    errors = resampler.bootstrapped(n_resamples, centred=True)

    # Each metric is a norm of the gap, so by the triangle inequality it is off by at most the norm
    # of the gap's sampling error. Unlike a percentile interval, that also holds at zero. A tiny or
    # constant cell shows the bootstrap too little variation, so permutations set a minimum.
    margin = np.quantile([errors, permuted], confidence_level, axis=1, method="higher").max(axis=0)
    ceiling = [1 if name in ("kolmogorov", "total_variation") else np.inf for name in MEASURES]
    as_large = (permuted >= value * (1 - 1e-9)).sum(axis=0)  # ties count, despite rounding
    samples, names = resampler.samples, comparison.labels
    return pd.DataFrame(
        {
            "value": value,
            "ci_low": np.maximum(value - margin, 0),
            "ci_high": np.maximum(np.minimum(value + margin, ceiling), value),
            "noise_floor": noise_floor(permuted),
            "p_value": (1 + as_large) / (1 + n_resamples),
            "group_a": [names[pair.group_a] for pair in worst],
            "group_b": [names[pair.group_b] for pair in worst],
            "n_a": [len(samples[pair.panel][pair.group_a].values) for pair in worst],
            "n_b": [len(samples[pair.panel][pair.group_b].values) for pair in worst],
        },
        index=pd.Index(list(MEASURES), name="metric"),
    )
