"""Every distance at once, with error bars."""

from __future__ import annotations

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fairipm._data.metadata import Metadata
from fairipm._grouping import Grouping
from fairipm._types import Columns, Criterion, Label, Seed, TargetType
from fairipm.metrics._comparison import Comparison, compare
from fairipm.metrics._intervals import summarise
from fairipm.metrics._measures import unfairness_by_attribute
from fairipm.metrics._registry import METRICS
from fairipm.metrics._resampling import Resampling
from fairipm.metrics._specification import Specification
from fairipm.metrics._target_type import Needs


def unfairness_report(
    y_true: ArrayLike | None,
    y_pred: ArrayLike,
    *,
    sensitive_features: Columns,
    control_features: Columns | None = None,
    grouping: Grouping | None = None,
    criterion: Criterion = "statistical_parity",
    sample_weight: ArrayLike | None = None,
    pos_label: Label = None,
    labels: ArrayLike | None = None,
    target_type: TargetType = "auto",
    n_strata: int = 4,
    loss: str = "auto",
    power: float = 1.5,
    n_resamples: int = 200,
    confidence_level: float = 0.95,
    random_state: Seed = None,
) -> pd.DataFrame:
    """Audit any model's predictions: each metric, its uncertainty, and the worst pair of groups.

    The other arguments are those of `kolmogorov_unfairness`. Here `sample_weight` holds sampling
    weights: each row is one observation, whatever its weight. If weights depend on the outcome, a
    cell needs a few of its heavy rows, since no interval can allow for weights that it never saw.

    Parameters
    ----------
    n_resamples : int, default=200
        The number of permutations, and of bootstrap samples.
    confidence_level : float, default=0.95
        The interval holds the true value at least this often, given at least
        `1 / (1 - confidence_level)` resamples.
    random_state : int, RandomState or None, default=None
        Seeds the resampling.

    Returns
    -------
    report : DataFrame
        A row for each of the five distances, with its default parameters, and these columns:

        - `value`, and its confidence interval `ci_low`, `ci_high`;
        - `noise_floor`: the 95th percentile of the value when groups are shuffled within strata
          or, if weights vary within a group and this is larger, of the gap's bootstrap error;
        - `p_value`: the chance that a perfectly fair model shows, for some pair, a gap as large
          for that pair's size;
        - `group_a`, `group_b`: the worst pair, with `n_a` and `n_b` rows in the worst stratum.

        With `grouping` or `control_features`, it also names that pair's `attribute` and `stratum`,
        and counts the rows left out, once for each attribute: `n_ignored` and `n_set_aside`.

    See Also
    --------
    group_report : A row for each group, with the direction of its gap.

    Examples
    --------
    >>> scores, groups = [i / 40 for i in range(40)], ["a"] * 20 + ["b"] * 20
    >>> report = unfairness_report(None, scores, sensitive_features=groups, random_state=0)
    >>> report.loc["kolmogorov", ["group_a", "group_b"]].tolist()
    ['a', 'b']
    """
    metadata = Metadata(
        sensitive_features=sensitive_features,
        control_features=control_features,
        sample_weight=sample_weight,
    )
    specification = Specification(
        criterion=criterion,
        grouping=grouping,
        pos_label=pos_label,
        labels=labels,
        target_type=target_type,
        n_strata=n_strata,
        loss=loss,
        power=power,
    )
    resampling = Resampling.of(n_resamples, confidence_level, random_state)
    comparison = compare(y_true, y_pred, metadata, specification, Needs(units=True))
    report = distance_table(comparison, resampling).drop(columns="place")
    is_plain = grouping is None and control_features is None
    return report.loc[:, :"n_b"] if is_plain else report


def distance_table(comparison: Comparison, resampling: Resampling) -> pd.DataFrame:
    """The last column, `place`, is the stratum as a page should name it."""
    measures = {name: metric.make() for name, metric in METRICS.items() if metric.is_distance}
    summary = summarise(comparison, list(measures.values()), resampling)
    if comparison.encoded.over_controls == "mean":  # which warns if that mean is mostly noise
        unfairness_by_attribute(comparison, measures["kolmogorov"])
    pairs = []
    for panel, a, b in summary.worst:
        terms = panel.terms
        sizes = np.rint(terms.n_compared[panel.stratum, panel.groups]).astype(int)
        pairs.append(
            {
                "group_a": panel.label(a),
                "group_b": panel.label(b),
                "n_a": sizes[a],
                "n_b": sizes[b],
                "attribute": terms.attribute.name,
                "stratum": terms.stratum_names[panel.stratum],
                "n_ignored": sum(int((t.attribute.codes < 0).sum()) for t in comparison.terms),
                "n_set_aside": round(sum((t.size - t.n_compared).sum() for t in comparison.terms)),
                "place": comparison.place(terms, panel.stratum, panel.column),
            }
        )
    index = pd.Index(list(measures), name="metric")
    columns = "value", "ci_low", "ci_high", "noise_floor", "p_value"
    numbers = pd.DataFrame(dict(zip(columns, summary[:5], strict=True)), index=index)
    return numbers.join(pd.DataFrame(pairs, index=index))
