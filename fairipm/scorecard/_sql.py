"""Write a scorecard or a linear model as one SELECT. SQLGlot does all the quoting."""

from typing import Any, cast

import numpy as np
from scipy import special
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils.validation import check_is_fitted
from sqlglot import exp

from fairipm._core.state import cut_class
from fairipm._data.design import Design
from fairipm._data.effects import centred_effects, lines_of
from fairipm._data.special import with_rounded
from fairipm._data.strata import positive_class
from fairipm._estimators.base import offset_column
from fairipm._estimators.columns import names_of
from fairipm._estimators.network import NetworkEstimator, design_of
from fairipm._input.labels import ends_of_band, tidy, unique_spellings
from fairipm._input.messages import quoted
from fairipm._measure.models import complete_rule, regression_loss_of
from fairipm._objective.losses import has_log_link
from fairipm.scorecard._card import Scorecard, points_of
from fairipm.scorecard._linear import linear_model

_LARGEST_POWER = 700  # beyond this, PostgreSQL's EXP raises an error
_THRESHOLD_RANGE = 1e-300, 1 - 1e-16  # keeps the log-odds of a threshold finite
_EXACT_INTEGERS = 2**53  # below this, a float holds every whole number

Case = tuple[Any, Any]  # a condition, and the value if it holds


def to_sql(model: BaseEstimator, *, table: str, dialect: str | None = None) -> str:
    """Return one `SELECT` that keeps a table's columns, and adds what the model makes of them.

    It adds `score`: a scorecard's points, the positive class's probability, or a regressor's
    prediction. A classifier also adds `decision`, which is what its `predict` gives. A missing
    value must be NULL. A category that `fit` never saw counts as missing, as it does in Python.

    Parameters
    ----------
    model : Scorecard, or a linear FairClassifier or FairRegressor, or a search around one
        It must have been fitted on a data frame, whose names are those of the table's columns.
    table : str
        The table's name, as you would write it in a query, such as `lending.applications`.
    dialect : str or None, default=None
        One of SQLGlot's, such as "postgres", "duckdb" or "sqlite". By default it is plain SQL.

    Returns
    -------
    query : str

    Examples
    --------
    >>> import pandas as pd
    >>> from fairipm import FairClassifier
    >>> X = pd.DataFrame({"late": [0] * 500 + [1] * 500})
    >>> model = FairClassifier(0, hidden_layer_sizes=(), max_bins=4)
    >>> model = model.fit(X, [1] * 10 + [0] * 890 + [1] * 100)
    >>> card = Scorecard.from_estimator(model, favorable_label=0)
    >>> 'WHEN "late" <= 0' in to_sql(card, table="applications", dialect="postgres")
    True
    """
    if isinstance(model, Scorecard):
        check_is_fitted(model)
        linear = _with_names(model.estimator_)
        added = _of_scorecard(model, linear)
    else:
        linear = _with_names(model)
        added = _of_classifier(model, linear) if is_classifier(model) else _of_regressor(linear)
    names = vars(linear)["feature_names_in_"]
    taken = [name for name in names if name.casefold() in added]
    if taken:
        raise ValueError(f"The query adds {quoted(added)}, so rename the column {taken[0]!r}.")
    columns = [exp.alias_(value, name, quoted=True) for name, value in added.items()]
    query = exp.select(exp.Star(), *columns).from_(exp.to_table(table, dialect=dialect))
    return query.sql(dialect=dialect, pretty=True)


def _with_names(estimator: BaseEstimator) -> NetworkEstimator:
    """Return the linear model in the estimator, if it knows its columns' names."""
    model = linear_model(estimator, "A query")
    if not hasattr(model, "feature_names_in_"):
        raise ValueError("A query needs the columns' names. Fit the model on a data frame.")
    return model


def _of_scorecard(card: Scorecard, model: NetworkEstimator) -> dict[str, Any]:
    """Return the expressions that the query adds for a scorecard, by name."""
    base, by_level = points_of(card)
    points = _total(model, base, by_level)
    favorable = card.favorable_label_
    (other,) = [label for label in card.classes_.tolist() if label != favorable]
    return {"score": points, "decision": _decision(points >= card.cut_off, favorable, other)}


def _of_classifier(estimator: BaseEstimator, model: NetworkEstimator) -> dict[str, Any]:
    """Return the expressions that the query adds for a classifier, by name."""
    classes = vars(model)["classes_"].tolist()
    logit = _raw_output(model)  # of the second class
    positive = cut_class(model)
    if positive is None:
        decision = _decision(logit > 0, classes[1], classes[0])
        positive = positive_class(classes, complete_rule(estimator).positive_label)
    else:
        limit = special.logit(np.clip(vars(model)["threshold_"], *_THRESHOLD_RANGE))
        if positive == 1:
            decision = _decision(logit >= _number(limit), classes[1], classes[0])
        else:
            decision = _decision(logit <= _number(-limit), classes[0], classes[1])
    odds_against = _exponential(model, -logit if positive == 1 else logit)
    score = exp.Div(this=_number(1.0), expression=exp.paren(odds_against + 1), typed=True)
    return {"score": _if_offset_known(model, score), "decision": _if_offset_known(model, decision)}


def _of_regressor(model: NetworkEstimator) -> dict[str, Any]:
    """Return the expression that the query adds for a regressor, by name."""
    raw = _raw_output(model)
    loss, _ = regression_loss_of(model)
    if not has_log_link(loss):
        return {"score": raw}
    return {"score": _if_offset_known(model, _exponential(model, raw))}


def _raw_output(model: NetworkEstimator) -> Any:
    """Write the intercept and the effects that `effects_` shows."""
    effects, shift = centred_effects(design_of(model), model.coefs_[0][:, 0])
    return _total(model, model.intercepts_[0].item() + shift, effects)


def _total(model: NetworkEstimator, start: float, values: np.ndarray) -> Any:
    """Write the sum of `start`, the `values` of a row's levels, and any offset."""
    design = design_of(model)
    total = _number(start)
    for column, name in enumerate(names_of(model)):
        x = exp.column(str(name), quoted=True)
        total = exp.Add(this=total, expression=_term(design, column, x, values))
    offset = _offset(model)
    if offset is not None:
        total = exp.Add(this=total, expression=exp.cast(offset, "DOUBLE"))
    is_whole = values.dtype.kind == "i"
    return exp.paren(total) if is_whole else exp.cast(total, "DOUBLE")


def _term(design: Design, column: int, x: Any, values: np.ndarray) -> Any:
    """Write what one column adds to the total. `x` is that column in the query."""
    missing = _number(values[design.width + column])
    if design.schema.categories[column] is not None:
        return _case(_category_cases(design, column, x, values), missing)
    if column in design.schema.empty:
        return missing
    if column in design.schema.booleans:
        x = exp.cast(x, "INT")
    cases = [(x.is_(exp.null()), missing)]
    for code in _codes_read_as_missing(design, column):
        cases.append((_is_code(x, code), missing))
    for code, level in design.special.get(column, {}).items():
        cases.append((_is_code(x, code), _number(values[level])))
    if column not in design.edges:
        return _case(cases, exp.cast(x, "DOUBLE") * _number(values[column]))
    bands = [line for line in lines_of(design, column, values) if not np.isnan(line.high)]
    for band in bands[:-1]:
        cases.append((x <= _plain(band.high), _number(values[band.levels[0]])))
    return _case(cases, _number(values[bands[-1].levels[0]]))


def _codes_read_as_missing(design: Design, column: int) -> list[float]:
    """Return the column's special values that have no level of their own."""
    for position, codes in design.schema.as_missing:
        if position == column:
            return codes
    return []


def _category_cases(design: Design, column: int, x: Any, values: np.ndarray) -> list[Case]:
    """Return a case for each category of a column."""
    labels = design.schema.categories[column] or []
    levels = _levels_by_code(design, column)
    if not any(isinstance(label, str) for label in labels):
        return [(x.eq(labels[code]), _number(values[level])) for code, level in levels.items()]

    # Text is matched in the spellings that `fit` saw, and in another case or padding if safe.
    spellings: dict[float, list[str]] = {}
    for text, code in design.schema.codes_by_spelling(column).items():
        spellings.setdefault(code, []).append(text)
    unambiguous = {code: text for text, code in unique_spellings(labels).items()}
    as_text: Any = exp.cast(x, "TEXT")  # since the column may be an enum
    cases = []
    for code, level in levels.items():
        trimmed = exp.Trim(this=as_text.copy())
        is_match: Any
        if code in unambiguous:
            is_match = exp.Lower(this=trimmed).eq(unambiguous[code])
        else:
            is_match = trimmed.eq(str(labels[code]))
        others = [each for each in spellings[code] if not _is_covered(each, labels[code])]
        if others:
            is_match = exp.or_(is_match, as_text.isin(*others))
        if ends_of_band(labels[code]) is not None:
            is_match = exp.or_(is_match, _is_in_band(as_text, labels[code]))
        cases.append((is_match, _number(values[level])))
    return cases


def _is_in_band(as_text: Any, band: str) -> Any:
    """Write the test that a number lies in a band from `pandas.cut`.

    The model saw the band's text, but a table is as likely to hold the number that was cut.
    """
    first = exp.Substring(this=as_text.copy(), start=exp.convert(1), length=exp.convert(1))
    number = _case([(first.isin(*"-0123456789"), exp.cast(as_text.copy(), "DOUBLE"))], None)
    low, high = cast(tuple[float, float], ends_of_band(band))
    tests = []
    if np.isfinite(low):
        tests.append(number >= _plain(low) if band.startswith("[") else number > _plain(low))
    if np.isfinite(high):
        tests.append(number <= _plain(high) if band.endswith("]") else number < _plain(high))
    return exp.and_(*tests) if tests else number.is_(exp.null()).not_()


def _levels_by_code(design: Design, column: int) -> dict[int, int]:
    """Return the level of each category's code, apart from those that are read as missing."""
    usual = design.levels[column]
    levels = dict(enumerate(range(usual.start, usual.stop)))
    for code, level in design.special.get(column, {}).items():
        levels[int(code)] = level
    for code in _codes_read_as_missing(design, column):
        del levels[int(code)]
    return levels


def _is_covered(spelling: str, label: Any) -> bool:
    """Tell whether every database's LOWER and TRIM tidy this spelling as Python does."""
    return spelling == label and spelling.isascii() and spelling == tidy(spelling)


def _is_code(x: Any, code: float) -> Any:
    """Write the test for a special value."""
    return x.isin(*map(_plain, with_rounded([code]).tolist()))


def _case(cases: list[Case], otherwise: Any) -> Any:
    """Write a CASE, or just its default if there are no cases."""
    ifs = [exp.If(this=condition, true=value.copy()) for condition, value in cases]
    return exp.Case(ifs=ifs, default=otherwise) if ifs else otherwise


def _decision(condition: Any, if_so: Any, otherwise: Any) -> Any:
    return _case([(condition, exp.convert(if_so))], exp.convert(otherwise))


def _exponential(model: NetworkEstimator, power: Any) -> Any:
    """Write EXP, with its power limited if a slope or an offset could make that too large."""
    is_unbounded = len(design_of(model).slopes) > 0 or offset_column(model) is not None
    if is_unbounded:
        power = exp.func("LEAST", exp.func("GREATEST", power, -_LARGEST_POWER), _LARGEST_POWER)
    return exp.Exp(this=power)


def _offset(model: NetworkEstimator) -> Any:
    """Write the offset's column, or return None if the model has no offset."""
    position = offset_column(model)
    if position is None:
        return None
    return exp.column(vars(model)["feature_names_in_"][position], quoted=True)


def _if_offset_known(model: NetworkEstimator, value: Any) -> Any:
    """Make a value NULL for a row with no offset. Python refuses such a row, but a query cannot."""
    offset = _offset(model)
    if offset is None:
        return value
    return _case([(offset.is_(exp.null()), exp.null())], value)


def _plain(number: float) -> Any:
    """Write an edge or a code as a reader would."""
    if number.is_integer() and abs(number) < _EXACT_INTEGERS:
        return exp.convert(int(number))
    return exp.convert(number)


def _number(value: Any) -> Any:
    """Write a float with an exponent, or some databases would take it for a short decimal."""
    if isinstance(value, int | np.integer):
        return exp.convert(int(value))
    return exp.Literal(this=np.format_float_scientific(value, trim="0"), is_string=False)
