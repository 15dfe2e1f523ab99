"""What a search's candidates do to people: whom they select, and how that falls on each group."""

from collections.abc import Sequence

import numpy as np

from fairipm._data.groups import EncodedGroups
from fairipm._data.proxies import memberships
from fairipm._data.terms import SMALL_CELL
from fairipm._input.labels import label_text
from fairipm._input.weights import as_shares
from fairipm._measure.cdfs import Cuts, cut_at
from fairipm._measure.predictions import Predictions
from fairipm._measure.rule import Rule

# The keys of `cv_results_` that speak of one group start with one of these.
SELECTION_RATE = "selection_rate: "
MEAN_PREDICTION = "mean_prediction: "


def effects_on_people(
    candidates: Sequence[Predictions],
    ordinary: int | None,
    rule: Rule,
    encoded: EncodedGroups,
    weights: np.ndarray | None,
) -> dict[str, np.ndarray]:
    """Return columns for `cv_results_`. `ordinary` is the position of the model with no rule."""
    first = candidates[0]
    shares = as_shares(weights, len(first.scores))
    has_cut_off = rule.needs.direction and rule.criterion != "risk_parity"
    if first.classes is None and not has_cut_off:
        predictions = np.array([each.scores[:, 0] for each in candidates])
        return _group_means(MEAN_PREDICTION, predictions, encoded, weights)

    columns = {}
    if first.scores.shape[1] > 1 and not has_cut_off:  # of many classes, none is the selected one
        decisions = np.array([each.scores.argmax(axis=1) for each in candidates])
    else:
        decisions = np.array([_selected(each, rule, has_cut_off, weights) for each in candidates])
        with np.errstate(invalid="ignore"):  # if a candidate selects nobody
            outcomes = decisions @ (shares * first.truth_of(first.positive))
            columns["outcome_of_selected"] = outcomes / (decisions @ shares)
        columns |= _group_means(SELECTION_RATE, decisions, encoded, weights)
    if ordinary is None:
        return columns
    return {"decisions_changed": (decisions != decisions[ordinary]) @ shares, **columns}


def by_group(results: dict[str, np.ndarray]) -> tuple[str, dict[str, np.ndarray]]:
    """Return what `cv_results_` holds for each group, in words, and the groups' columns by name."""
    titles = {SELECTION_RATE: "share selected", MEAN_PREDICTION: "mean prediction"}
    for prefix, title in titles.items():
        keys = [key for key in results if key.startswith(prefix)]
        if keys:
            return title, {key.removeprefix(prefix): results[key] for key in keys}
    return "", {}


def _selected(
    predictions: Predictions, rule: Rule, has_cut_off: bool, weights: np.ndarray | None
) -> np.ndarray:
    """Flag the rows that get the favourable outcome, at the middle of a range of cut-offs."""
    scores = predictions.scores_of(predictions.positive)
    if has_cut_off and rule.selection_rate is not None:
        cuts, _ = cut_at(scores, weights, np.mean(rule.rate_range), rule.favorable)
        cut = cuts.item()
    elif has_cut_off and rule.fixed_threshold is not None:
        cut = np.nextafter(rule.fixed_threshold, -np.inf)
    elif rule.response_method == "decision_function":
        cut = 0.0
    else:
        cut = 0.5
    return Cuts(cut, cut, rule.favorable).selects(scores)


def _group_means(
    prefix: str, values: np.ndarray, encoded: EncodedGroups, weights: np.ndarray | None
) -> dict[str, np.ndarray]:
    """Return each group's mean of each row of `values`, unless the group is only a few people."""
    shares = as_shares(weights, values.shape[1])
    means = {}
    for attribute in encoded.attributes:
        estimated = None
        if attribute.probabilities is not None:
            estimated = memberships(attribute.probabilities, weights, encoded.grouping.proxy)
        for position, label in enumerate(attribute.labels):
            members = attribute.codes == position if estimated is None else estimated[:, position]
            if np.count_nonzero(members) >= SMALL_CELL:
                name = f"{label_text(attribute.name)} = {label_text(label)}"
                means[prefix + name] = values @ (members * shares) / (members @ shares)
    return means
