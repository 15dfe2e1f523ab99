"""Read what earlier releases saved. No other module knows of an older format.

To change a parameter or a fitted attribute after a release, raise `FORMAT_VERSION` and add a step.
"""

import re
from inspect import signature
from typing import Any, Self

import numpy as np

from fairipm._core.sklearn import fit_mark, innermost

FORMAT_VERSION = 5
State = dict[str, Any]
_SHARED = {"criterion", "grouping", "n_strata", "pos_label"}  # by an estimator and its metric


def migrated(estimator: object, state: State, version: int) -> State:
    """Return a state that was saved in format `version` as the current format has it."""
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This {type(estimator).__name__} was saved in format version {version} by a newer "
            f"fairipm; this one reads up to version {FORMAT_VERSION}. Upgrade fairipm."
        )
    if version < 5:  # a parameter that came later takes its default
        defaults = {k: each.default for k, each in signature(type(estimator)).parameters.items()}
        state = defaults | state
        if "best_estimator_" in state or "n_iter_" in state:
            stated = {name: state[name] for name in defaults}
            state["_parameters"] = stated | (state.get("_parameters") or {})
    if version < 4:
        state = _as_format_4(state, version)
    if version < 5:
        state = _as_format_5(state)
    return state


def _as_format_5(state: State) -> State:
    for parameters in state, state.get("_parameters") or {}:
        # The default was 1, which a budget ignored and now refuses.
        if parameters.get("max_unfairness") is not None and parameters.get("fairness_weight") == 1:
            parameters["fairness_weight"] = "auto"
    if "n_iter_" in state:
        state |= {"_has_people": False, "_schema": _schema_of_format_5(state["_schema"])}
    if "coefs_" in state:
        state |= {
            "_design": _design_of_format_5(state["_design"], state["_schema"]),
            "_evidence": {},
        }
    if "training_unfairness_" in state:
        # These fits measured only their own rows, which are all that a margin of 0 speaks of.
        is_known = state["_parameters"]["margin"] == 0
        state["expected_unfairness_"] = state["training_unfairness_"] if is_known else np.nan
    return state


def _schema_of_format_5(schema: State) -> State:
    # These did not count their rarest categories. The figures below warn once a third are new.
    texts = [column for column, labels in enumerate(schema["categories"]) if labels is not None]
    singles = [[column, 24, 200] for column in texts]
    return schema | {"booleans": [], "singles": singles, "special": [], "as_missing": []}


def _design_of_format_5(design: State, schema: State) -> State:
    """A missing value stood for a slope's mean, the commonest band, or no category at all."""
    totals, width = design["totals"], len(schema["categories"])
    stand_ins = np.zeros(len(totals))
    stand_ins[:width] = totals[:width] / np.maximum(1 - totals[width : 2 * width], 1e-300)
    return design | {"bulks": [], "stand_ins": stand_ins}  # the commonest band has no inputs


def _as_format_4(state: State, version: int) -> State:
    if "thresholds_" in state:  # an encoder of format 1 never saw a missing value
        return {"has_missing_": np.zeros(len(state["thresholds_"]), dtype=bool), **state}
    if "best_estimator_" in state:
        return _fitted_search(state, version)
    if "n_iter_" in state:
        return _fitted_model(state, version)
    return state


def _fitted_model(state: State, version: int) -> State:
    trained_as = state.pop("_trained_as", {})
    had_controls = trained_as.pop("has_controls", False)
    if version < 3:  # these kept only a few of the parameters that the fit had used
        state["_parameters"] |= trained_as
    if version < 3 and (text := state.get("booster_")):
        # `loss` may have been changed after the fit, but the trees know their own.
        objective = re.findall(r"\nobjective=(\w+)", text)[0]
        if "loss" in state and (objective == "regression") != (state["loss"] == "squared_error"):
            state["_parameters"]["loss"] = objective.replace("regression", "squared_error")
        state["_schema"] = {"complete": _reading_nan_as_zero(text), "empty": [], **state["_schema"]}
    # Where an estimator and its metric disagreed, it trained by the metric.
    stated = getattr(getattr(state["_parameters"].get("metric"), "rule", None), "stated", {})
    state["_parameters"] |= {k: stated[k] for k in _SHARED & stated.keys() & state.keys()}
    if "_schema" in state:
        schema = state["_schema"] = state["_schema"] | {"spellings": []}
        schema["complete"] = [*schema["complete"], *schema.pop("reads_nan_as_zero", [])]
    elif "coefs_" in state:  # a network took only complete columns of numbers
        width, means = len(state["coefs_"][0]), state["_scaling"]["center"]
        columns = {"categories": [None] * width, "complete": list(range(width))}
        state["_schema"] = columns | {"unordered": [], "empty": [], "spellings": []}
        state["_design"] = {"columns": [], "edges": [], "totals": np.append(means, np.zeros(width))}
    if state.get("_stream"):
        state["_stream"].setdefault("offset", None)
    state["_strata"].setdefault("is_binned", False)
    if "classes_" in state:
        state |= {"threshold_": 0.5, "_cut_class": None}
    if "_binding" in state:  # these fits aimed at the budget itself
        state["_binding"]["margin"] = [0.0] * len(state["_binding"]["group"])
    if state["_parameters"].get("max_unfairness") is not None:
        state["_parameters"]["margin"] = 0
    coverage = _coverage(had_controls, None) if had_controls else None
    return {"_offset_column": None, "_coverage": coverage, "_stated_budget": None, **state}


def _reading_nan_as_zero(text: str) -> list[int]:
    """Return the columns that have a split which is neither categorical nor aware of NaN."""
    columns, kinds = (
        np.array(" ".join(re.findall(rf"\n{name}=(.*)", text)).split(), dtype=int)
        for name in ("split_feature", "decision_type")
    )
    return np.unique(columns[kinds & 0b1001 == 0]).tolist()


def _fitted_search(state: State, version: int) -> State:
    # Format 1 neither certified nor checked a refit, and format 2 kept no `certificate_`.
    added = {"certified_": False, "unfairness_bound_": np.nan, "certificate_": None}
    state = {**added, "fit_metadata_": None, "fit_warnings_": [], **state}
    if version < 3:
        settings = {"metric": state["metric"]}
        if hasattr(state["metric"], "rule"):
            settings = state["metric"].rule.stated
        settings["max_unfairness"] = state["max_unfairness"]
    else:
        settings = state.pop("_searched_as")["specification"] | {"labels": None}
    state["_rule"] = {name: value for name, value in settings.items() if value is not None}

    results = state["cv_results_"]
    results.setdefault("unfairness_bound", np.full(len(results["params"]), np.nan))
    results["margin"] = np.zeros(len(results["params"]))
    state["_parameters"]["margin"] = 0
    if "outcome" not in results:
        is_over = results["unfairness"] > state["max_unfairness"]
        reasons = np.where(is_over, "over the budget", "within the budget, but not the best")
        results["outcome"] = reasons.tolist()
        results["outcome"][state["best_index_"]] = "chosen"

    model, passed = innermost(state["best_estimator_"]), state["fit_metadata_"]
    if "max_unfairness" in results:
        vars(model)["_stated_budget"] = settings["max_unfairness"]
    had_controls = "control_features" in (passed or []) or "control_columns" in state["_rule"]
    coverage = passed and _coverage(had_controls, "sample_weight" in passed)
    state["_coverage"] = state["certificate_"] or coverage
    state["_certified"] = state.pop("certified_")
    return state | {"_fit_mark": fit_mark(model), "_lowest_score": None}


def _coverage(had_controls: bool, is_weighted: bool | None) -> State:
    """No earlier format recorded the attributes and the controls themselves."""
    controls: list[Any] | None = [] if had_controls else None
    known = {"control_columns": controls, "control_levels": controls, "is_weighted": is_weighted}
    return {"attributes": None, **known}


def scorer_state(state: State) -> State:
    """Format 1 had no controls."""
    if "control_columns" in state:
        return state
    requests = {"control_features": True, **state["_requests"]}
    return {**state, "control_columns": None, "_requests": requests}


def unpacked_grouping(state: State) -> State | None:
    """Format 2 saved a grouping's fields as they were, and later ones pack them."""
    return None if "packed" in state else state


class OnceText:
    """Format 1 pickled a `BudgetRule` as a string, whose text is an argument of `__new__`."""

    def __new__(cls, score: str = "", *others: object, **named: object) -> Self:
        rule = super().__new__(cls)
        vars(rule)["score"] = score
        return rule
