"""A table with a row for each group."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fairipm._data.checks import make_rng
from fairipm._data.problem import Metadata
from fairipm._data.strata import positive_class
from fairipm._data.terms import Terms
from fairipm._grouping import Grouping
from fairipm._types import (
    Columns,
    Criterion,
    Favorable,
    Label,
    RowLoss,
    Seed,
    SelectionRate,
    TargetType,
)
from fairipm._warnings import warn
from fairipm.metrics._comparison import Comparison, Needs, Options, compare
from fairipm.metrics._contrasts import contrasts, worst_cut
from fairipm.metrics._ratios import Cuts, Decision
from fairipm.metrics._report import check_resampling

MISSING = "(missing)"
_COLUMNS = [
    *("attribute", "stratum", "group", "n", "set_aside", "mean_score"),
    *("gap", "gap_low", "gap_high"),
]
_DECIDED = ["selection_rate", "impact_ratio", "impact_ratio_low", "impact_ratio_high"]


def group_report(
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
    loss: RowLoss = "auto",
    power: float = 1.5,
    threshold: float | None = None,
    selection_rate: SelectionRate = None,
    favorable: Favorable = "high",
    n_resamples: int = 200,
    confidence_level: float = 0.95,
    random_state: Seed = None,
) -> pd.DataFrame:
    """Describe each group: its scores, its gap to the reference, and its impact ratio.

    The reference is the grouping's, or else the most favoured group of each stratum. The other
    arguments are those of `ratio_unfairness`, but scores may come without a cut-off.

    Parameters
    ----------
    n_resamples : int, default=200
        The number of permutations and bootstrap samples behind the interval of a gap in scores.
        Intervals for rates and their ratios come from exact binomial limits, with no resampling.
    confidence_level : float, default=0.95
        How often each interval, taken by itself, holds the true value.
    random_state : int, RandomState or None, default=None
        Seeds the resampling.

    Returns
    -------
    report : DataFrame
        A row for each `attribute`, `stratum` and `group` that has rows; with over two classes and
        no `pos_label`, for each class too. Rows ignored for a missing group are counted under the
        group "(missing)". The other columns are:

        - `n`, the number of rows (expected, if groups are estimated); `set_aside`, true if they
          are compared with nobody; and `mean_score`;
        - `gap`, `gap_low`, `gap_high`: the Kolmogorov gap to the reference, negative if the group
          is the less favoured, and its interval;
        - given labels or a cut-off: `selection_rate`, the share with the favourable outcome, and
          `impact_ratio`, `impact_ratio_low`, `impact_ratio_high`, its ratio to the reference's.
          For a range of selection rates these hold at the stratum's worst cut-off, and the
          interval is wider to allow for that choice;
        - given `y_true`: `mean_target`, and those of `auc`, `tpr`, `fpr`, `precision` and `mae`
          that apply. They refer to the positive class, whichever outcome is favourable.

    See Also
    --------
    unfairness_report : The worst pair under every distance, with a p-value.

    Examples
    --------
    >>> hired, groups = [1] * 40 + [0] * 60 + [1] * 20 + [0] * 80, ["a"] * 100 + ["b"] * 100
    >>> report = group_report(None, hired, sensitive_features=groups)
    >>> report[["group", "n", "selection_rate", "impact_ratio"]].round(2)
      group    n  selection_rate  impact_ratio
    0     a  100             0.4           1.0
    1     b  100             0.2           0.5
    """
    metadata = Metadata(sensitive_features, control_features, sample_weight)
    options = Options(criterion, grouping, pos_label, labels, target_type, n_strata, loss, power)
    check_resampling(n_resamples, confidence_level)
    decision = Decision(threshold, selection_rate, favorable)
    comparison = compare_for_table(y_true, y_pred, metadata, options, decision)
    if criterion == "risk_parity" and favorable == "high":
        warn(
            "Risk parity compares losses, so favorable='high' takes the group with the highest "
            "loss as the most favoured, and a positive gap means more loss. Pass favorable='low'."
        )
    return group_table(comparison, decision, n_resamples, confidence_level, random_state)


def compare_for_table(
    y_true: Any, y_pred: Any, metadata: Metadata, options: Options, decision: Decision
) -> Comparison:
    needs = Needs(True, options.pos_label is not None, not decision.has_cut_off)
    comparison = compare(y_true, y_pred, metadata, options, needs)
    _, target, classes, _, hard = comparison.predictions
    if classes and len(classes) == 2 and (hard or target is not None or np.ndim(y_pred) > 1):
        positive_class(classes, options.pos_label)  # which decides the direction of every column
    if classes and len(classes) > 2 and comparison.quantity == "Loss" and options.pos_label is None:
        warn(
            "The gaps compare the loss over all classes, but mean_score and the columns made from "
            f"y_true speak only for the last, {classes[-1]!r}. Pass pos_label= to name the class."
        )
    return comparison


def group_table(
    comparison: Comparison,
    decision: Decision,
    n_resamples: int,
    confidence_level: float,
    random_state: Seed,
) -> pd.DataFrame:
    seed, has_decision = (
        int(make_rng(random_state).integers(2**31)),
        decision.applies_to(comparison),
    )
    panels = {(panel.attribute, panel.stratum, panel.column): panel for panel in comparison.panels}
    records = []
    for column, of_class in enumerate(comparison.column_names):
        cuts = decision.cuts(comparison, column) if has_decision else None
        for index, terms in enumerate(comparison.terms):
            for stratum, rows in terms.split_by_stratum(terms.stratum):
                panel, own = panels.get((index, stratum, column)), cuts
                compared = {}
                if panel is not None:
                    own = cuts and worst_cut(panel, cuts)
                    compared = contrasts(
                        panel, own, decision.favorable, n_resamples, confidence_level, seed, cuts
                    )
                place = {
                    "attribute": terms.attribute.name,
                    "stratum": terms.stratum_names[stratum] + of_class,
                }
                for group, label, n, members, shares in _cells(terms, stratum, rows):
                    record = {**place, "group": label, "n": n, "set_aside": group not in compared}
                    record |= _describe(comparison, column, own, members, shares)
                    records.append((index, record | compared.get(group, {})))
    table = pd.DataFrame([record for _, record in sorted(records, key=lambda each: each[0])])
    first = _COLUMNS + _DECIDED * has_decision
    return table.reindex(columns=first + [name for name in table if name not in first])


def _cells(
    terms: Terms, stratum: int, rows: np.ndarray
) -> Iterator[tuple[int, Any, float, np.ndarray, np.ndarray]]:
    """Yield each group of a stratum: its code, label and size, its rows and their shares."""
    codes = terms.attribute.codes[rows]
    weights = np.ones(len(rows)) if terms.weights is None else terms.weights[rows]
    for group in np.flatnonzero(terms.size[stratum]).tolist():
        label, size = terms.attribute.labels[group], terms.size[stratum, group]
        mass = terms.mass[stratum, group] if terms.mass[stratum, group] > 0 else np.nan
        if terms.membership is None:
            yield group, label, int(size), rows[codes == group], weights[codes == group] / mass
        else:
            yield group, label, size, rows, weights * terms.membership[rows, group] / mass
    if (missing := codes < 0).any():
        yield (
            -1,
            MISSING,
            int(missing.sum()),
            rows[missing],
            weights[missing] / weights[missing].sum(),
        )


def _describe(
    comparison: Comparison, column: int, cuts: Cuts | None, rows: np.ndarray, shares: np.ndarray
) -> dict[str, float]:
    """Return a cell's own figures."""
    all_scores, target, classes, positive, hard = comparison.predictions
    label = column if len(comparison.column_names) > 1 else positive
    scores = all_scores[rows, label if all_scores.shape[1] > 1 else 0]
    record, predicted = {"mean_score": shares @ scores}, scores > 0.5 if hard else None
    if cuts is not None:
        is_high = comparison.values[rows, column] > cuts.low
        record["selection_rate"] = _rate(shares, is_high == (cuts.favorable == "high"), among=None)
        predicted = predicted if comparison.quantity == "Loss" else is_high
    if target is None:
        return record
    if classes is None:
        return record | {
            "mean_target": shares @ target[rows],
            "mae": shares @ np.abs(scores - target[rows]),
        }
    truth = target[rows] == label
    record["mean_target"] = shares @ truth
    if not hard:
        record["auc"] = _auc(scores, shares * truth, shares * ~truth)
    if predicted is not None:
        record["tpr"] = _rate(shares, predicted, among=truth)
        record["fpr"] = _rate(shares, predicted, among=~truth)
        record["precision"] = _rate(shares, truth, among=predicted)
    return record


def _rate(shares: np.ndarray, event: np.ndarray, among: np.ndarray | None) -> float:
    shares = shares if among is None else shares * among
    hits, misses = shares @ event, shares @ ~event  # so that none is exactly 0, and all exactly 1
    return np.clip(hits / (hits + misses), 0, 1) if hits + misses > 0 else np.nan


def _auc(scores: np.ndarray, positives: np.ndarray, negatives: np.ndarray) -> float:
    """Unlike `roc_auc_score`, this takes the signed weights of estimated groups."""
    if not (positives.sum() > 0 and negatives.sum() > 0):
        return np.nan
    _, index = np.unique(scores, return_inverse=True)
    above, below = (np.bincount(index, mass) / mass.sum() for mass in (positives, negatives))
    return np.clip(above @ (np.cumsum(below) - below / 2), 0, 1)
