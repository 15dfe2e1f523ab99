"""The ways in which an audit asks another question than the model's budget did."""

from collections.abc import Iterator
from typing import Any

from sklearn.base import BaseEstimator

from fairipm._core.sklearn import innermost, last_step
from fairipm._core.state import is_fair
from fairipm._data.terms import Terms
from fairipm._grouping import check_grouping
from fairipm._input.labels import absent_from, label_text
from fairipm._measure.comparison import Comparison
from fairipm._measure.models import complete_rule, fitted_coverage, method_of, rule_of_search
from fairipm._measure.rule import Rule
from fairipm._search import FairSearchCV, was_refitted
from fairipm._selection.certificate import certified_coverage


def differences_from_training(
    estimator: BaseEstimator, search: Any, audited: Comparison
) -> list[str]:
    """Name each difference once, in words that follow "This audit differs from it in"."""
    return list(dict.fromkeys(_differences(estimator, search, audited)))


def question_of(rule: Rule, model: BaseEstimator) -> dict[str, Any]:
    """Return the parts of a rule that decide what is measured, under the page's names for them."""
    return {
        "the metric": rule.metric,
        "criterion": rule.criterion,
        "n_strata": rule.n_strata,
        "loss": rule.loss,
        "power": rule.power,
        "grouping": check_grouping(rule.grouping),
        "response_method": method_of(rule, model),
        "the cut-offs": rule.needs.direction,
        **rule.own_keywords,
        "pos_label": rule.positive_label,
    }


def _differences(estimator: BaseEstimator, search: Any, audited: Comparison) -> Iterator[str]:
    fitted = innermost(estimator) if search is None else search
    if not is_fair(fitted) and rule_of_search(fitted) is None:
        return
    fitted_rule = complete_rule(fitted)
    if fitted_rule.max_unfairness is None:
        return
    if isinstance(search, FairSearchCV) and was_refitted(search):
        yield "the model, which has been fitted again since"

    before = question_of(fitted_rule, fitted)
    now = question_of(audited.rule, fitted)
    if before["the metric"] != now["the metric"]:
        yield "the metric"
        return
    for name in before | now:
        if repr(before.get(name)) != repr(now.get(name)):
            yield name
    if search is not None and last_step(estimator) is not search:
        yield "the model, which wraps the search"

    # A scikit-learn search records nothing itself, and its scorer may have read other columns.
    if fitted_rule.columns and not isinstance(fitted, FairSearchCV):
        return
    coverage = fitted_coverage(fitted)
    if coverage:
        is_certificate = getattr(fitted, "certificate_", None) is not None
        yield from _uncovered(coverage, audited, is_certificate)


def _uncovered(before: dict[str, Any], audited: Comparison, is_certificate: bool) -> Iterator[str]:
    """Name the audited controls, weights and groups that the fit did not cover.

    A certificate covers only the very columns and cells that it names.
    """
    now = certified_coverage(audited)
    if not _are_same_columns(before["control_columns"], now["control_columns"], is_certificate):
        yield "the controls"
        return
    if before["control_levels"] and absent_from(now["control_levels"], before["control_levels"]):
        yield "the control levels"
        return
    if before["is_weighted"] not in (None, now["is_weighted"]):
        yield "the weights"
    if not before["attributes"]:
        return
    for attribute, terms in zip(now["attributes"], audited.terms, strict=True):
        fitted = _fitted_attribute(attribute, before["attributes"], is_certificate)
        if fitted is None:
            yield f"the attribute “{label_text(attribute['name'])}”"
        elif groups := absent_from(attribute["groups"], fitted["groups"]):
            yield f"the group “{label_text(groups[0])}”"
        elif is_certificate:
            yield from _first_uncovered_cell(attribute, fitted, terms)


def _are_same_columns(
    before: list[str] | None, now: list[str] | None, is_certificate: bool
) -> bool:
    """Tell whether two lists name the same columns. None is no column, and [] has no names."""
    if before == now:
        return True
    if is_certificate or before is None or now is None:
        return False
    return before == [] or now == []


def _fitted_attribute(
    audited: dict[str, Any], fitted: list[dict[str, Any]], is_certificate: bool
) -> dict[str, Any] | None:
    """Find an audited attribute among the fitted ones, by its name or else by its groups."""
    candidates = [
        attribute
        for attribute in fitted
        if _are_same_columns(attribute["columns"], audited["columns"], is_certificate)
    ]
    for candidate in candidates:
        if candidate["name"] == audited["name"]:
            return candidate
    if is_certificate:
        return None
    for candidate in candidates:
        if not absent_from(audited["groups"], candidate["groups"]):
            return candidate
    return None


def _first_uncovered_cell(
    audited: dict[str, Any], fitted: dict[str, Any], terms: Terms
) -> Iterator[str]:
    audited_cells = [tuple(cell) for cell in audited["cells"]]
    fitted_cells = [tuple(cell) for cell in fitted["cells"]]
    uncovered = absent_from(audited_cells, fitted_cells)
    if uncovered:
        stratum, group = uncovered[0]
        place = terms.short_names[terms.stratum_names.index(stratum)]
        yield f"the group “{label_text(group)}” where {place}"
