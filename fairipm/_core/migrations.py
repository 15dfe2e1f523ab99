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
# An estimator and its metric can both state these.
_SHARED = {"criterion", "grouping", "n_strata", "pos_label"}
# These bits of LightGBM's `decision_type` mark a categorical split, and one that knows of NaN.
_CATEGORICAL_SPLIT = 0b0001
_SPLIT_KNOWS_NAN = 0b1000


def migrated(estimator: object, state: State, version: int) -> State:
    """Return a state that was saved in format `version` as the current format has it."""
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This {type(estimator).__name__} was saved in format version {version} by a newer "
            f"fairipm; this one reads up to version {FORMAT_VERSION}. Upgrade fairipm."
        )
    if version < 5:
        state = _with_later_parameters(estimator, state)
    if version < 4:
        state = _as_format_4(state, version)
    if version < 5:
        state = _as_format_5(state)
    return state


def _with_later_parameters(estimator: object, state: State) -> State:
    """Give its default to each parameter that was added after the state was saved."""
    defaults = {name: each.default for name, each in signature(type(estimator)).parameters.items()}
    state = defaults | state
    is_fitted = "best_estimator_" in state or "n_iter_" in state
    if is_fitted:
        stated = {name: state[name] for name in defaults}
        state["_parameters"] = stated | (state.get("_parameters") or {})
    return state


def _as_format_5(state: State) -> State:
    for parameters in state, state.get("_parameters") or {}:
        # The default was 1, which a budget ignored and now refuses.
        if parameters.get("max_unfairness") is not None and parameters.get("fairness_weight") == 1:
            parameters["fairness_weight"] = "auto"
    if "n_iter_" in state:
        state["_has_people"] = False
        state["_schema"] = _schema_of_format_5(state["_schema"])
    if "coefs_" in state:
        state["_design"] = _design_of_format_5(state["_design"], state["_schema"])
        state["_evidence"] = {}
    if "training_unfairness_" in state:
        # These fits measured only their own rows, which are all that a margin of 0 speaks of.
        is_known = state["_parameters"]["margin"] == 0
        state["expected_unfairness_"] = state["training_unfairness_"] if is_known else np.nan
    return state


def _schema_of_format_5(schema: State) -> State:
    # Older fits did not count their categories of one row. With 24 such categories in 200 rows,
    # a model warns once about a third of the rows hold a new category.
    texts = [column for column, labels in enumerate(schema["categories"]) if labels is not None]
    singles = [[column, 24, 200] for column in texts]
    return schema | {"booleans": [], "singles": singles, "special": [], "as_missing": []}


def _design_of_format_5(design: State, schema: State) -> State:
    """Return the design with the stand-ins that older fits used for a missing value.

    Those were a slope's mean, the commonest band, or no category at all. Only the first needs a
    count, since the other two have no inputs.
    """
    totals = design["totals"]
    width = len(schema["categories"])
    missing_shares = totals[width : 2 * width]
    stand_ins = np.zeros(len(totals))
    stand_ins[:width] = totals[:width] / np.maximum(1 - missing_shares, 1e-300)
    return design | {"bulks": [], "stand_ins": stand_ins}


def _as_format_4(state: State, version: int) -> State:
    if "thresholds_" in state:  # an encoder of format 1 never saw a missing value
        return {"has_missing_": np.zeros(len(state["thresholds_"]), dtype=bool), **state}
    if "best_estimator_" in state:
        return _search_of_format_4(state, version)
    if "n_iter_" in state:
        return _model_of_format_4(state, version)
    return state


def _model_of_format_4(state: State, version: int) -> State:
    trained_as = state.pop("_trained_as", {})
    had_controls = trained_as.pop("has_controls", False)
    if version < 3:  # these kept only a few of the parameters that the fit had used
        state["_parameters"] |= trained_as
        if state.get("booster_"):
            _recover_from_trees(state)
    _adopt_settings_of_metric(state)
    _complete_schema(state)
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


def _recover_from_trees(state: State) -> None:
    """Read the fitted loss, and the columns that had no missing value, from the saved trees."""
    text = state["booster_"]
    # `loss` may have been changed after the fit, but the trees know their own.
    objective = re.findall(r"\nobjective=(\w+)", text)[0]
    if "loss" in state and (objective == "regression") != (state["loss"] == "squared_error"):
        state["_parameters"]["loss"] = objective.replace("regression", "squared_error")
    state["_schema"] = {"complete": _reading_nan_as_zero(text), "empty": [], **state["_schema"]}


def _adopt_settings_of_metric(state: State) -> None:
    """Record the metric's settings as fitted. Where the estimator's differed, those had no say."""
    rule = getattr(state["_parameters"].get("metric"), "rule", None)
    stated = getattr(rule, "stated", {})
    state["_parameters"] |= {name: stated[name] for name in _SHARED & stated.keys() & state.keys()}


def _complete_schema(state: State) -> None:
    """Give the schema the fields of format 4, or make one for a network that had none."""
    if "_schema" in state:
        schema = state["_schema"] | {"spellings": []}
        schema["complete"] = [*schema["complete"], *schema.pop("reads_nan_as_zero", [])]
        state["_schema"] = schema
    elif "coefs_" in state:  # a network took only complete columns of numbers
        width = len(state["coefs_"][0])
        means = state["_scaling"]["center"]
        state["_schema"] = {
            "categories": [None] * width,
            "complete": list(range(width)),
            "unordered": [],
            "empty": [],
            "spellings": [],
        }
        state["_design"] = {"columns": [], "edges": [], "totals": np.append(means, np.zeros(width))}


def _reading_nan_as_zero(text: str) -> list[int]:
    """Return the columns that have a split which is neither categorical nor aware of NaN."""
    columns = _field_of_splits(text, "split_feature")
    kinds = _field_of_splits(text, "decision_type")
    reads_as_zero = (kinds & (_CATEGORICAL_SPLIT | _SPLIT_KNOWS_NAN)) == 0
    return np.unique(columns[reads_as_zero]).tolist()


def _field_of_splits(text: str, name: str) -> np.ndarray:
    """Return an integer field of every split of every tree, from LightGBM's saved text."""
    lines = re.findall(rf"\n{name}=(.*)", text)
    return np.array(" ".join(lines).split(), dtype=int)


def _search_of_format_4(state: State, version: int) -> State:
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
    state["_parameters"]["margin"] = 0
    _complete_results(state)

    model = innermost(state["best_estimator_"])
    if "max_unfairness" in state["cv_results_"]:
        vars(model)["_stated_budget"] = settings["max_unfairness"]
    state["_coverage"] = state["certificate_"] or _coverage_of_search(state)
    state["_certified"] = state.pop("certified_")
    return state | {"_fit_mark": fit_mark(model), "_lowest_score": None}


def _complete_results(state: State) -> None:
    """Give a search's `cv_results_` the columns of format 4."""
    results = state["cv_results_"]
    n_candidates = len(results["params"])
    results.setdefault("unfairness_bound", np.full(n_candidates, np.nan))
    results["margin"] = np.zeros(n_candidates)
    if "outcome" not in results:
        is_over = results["unfairness"] > state["max_unfairness"]
        reasons = np.where(is_over, "over the budget", "within the budget, but not the best")
        results["outcome"] = reasons.tolist()
        results["outcome"][state["best_index_"]] = "chosen"


def _coverage_of_search(state: State) -> Any:
    """Return the coverage that the names of a search's metadata imply, if it recorded any."""
    passed = state["fit_metadata_"]
    if not passed:
        return passed
    had_controls = "control_features" in passed or "control_columns" in state["_rule"]
    return _coverage(had_controls, "sample_weight" in passed)


def _coverage(had_controls: bool, is_weighted: bool | None) -> State:
    """Return what an old fit covered. It recorded neither its attributes nor its controls."""
    controls: list[Any] | None = [] if had_controls else None
    known = {"control_columns": controls, "control_levels": controls, "is_weighted": is_weighted}
    return {"attributes": None, **known}


def scorer_state(state: State) -> State:
    """Return a scorer's state with the fields for controls, which format 1 lacked."""
    if "control_columns" in state:
        return state
    requests = {"control_features": True, **state["_requests"]}
    return {**state, "control_columns": None, "_requests": requests}


def unpacked_grouping(state: State) -> State | None:
    """Return a grouping's fields if format 2 saved them, or None if a later one packed them."""
    return None if "packed" in state else state


class OnceText:
    """Lets a `BudgetRule` of format 1 load. It was a string, whose text goes to `__new__`."""

    def __new__(cls, score: str = "", *others: object, **named: object) -> Self:
        rule = super().__new__(cls)
        vars(rule)["score"] = score
        return rule
