"""Write a scorecard or a linear model as one SELECT. SQLGlot does all the quoting."""

from collections.abc import Iterator
from functools import reduce
from typing import Any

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
from fairipm._input.checks import quoted
from fairipm._input.labels import tidy, unique_spellings
from fairipm._measure.models import complete_rule, regression_loss_of
from fairipm._objective.losses import has_log_link
from fairipm.scorecard._card import Scorecard, points_of
from fairipm.scorecard._linear import linear_model

_LARGEST_POWER = 700  # beyond which PostgreSQL's EXP raises an error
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
    if taken := [name for name in names if name.casefold() in added]:
        raise ValueError(f"The query adds {quoted(added)}, so rename the column {taken[0]!r}.")
    columns = [exp.alias_(value, name, quoted=True) for name, value in added.items()]
    query = exp.select(exp.Star(), *columns).from_(exp.to_table(table, dialect=dialect))
    return query.sql(dialect=dialect, pretty=True)


def _with_names(estimator: BaseEstimator) -> NetworkEstimator:
    model = linear_model(estimator, "A query")
    if not hasattr(model, "feature_names_in_"):
        raise ValueError("A query needs the columns' names. Fit the model on a data frame.")
    return model


def _of_scorecard(card: Scorecard, model: NetworkEstimator) -> dict[str, Any]:
    points = _total(model, *points_of(card))
    labels = sorted(card.classes_.tolist(), key=lambda label: label != card.favorable_label_)
    return {"score": points, "decision": _decision(points >= card.cut_off, *labels)}


def _of_classifier(estimator: BaseEstimator, model: NetworkEstimator) -> dict[str, Any]:
    classes, logit = vars(model)["classes_"].tolist(), _raw_output(model)
    positive = cut_class(model)
    if positive is None:
        decision = _decision(logit > 0, classes[1], classes[0])
        positive = positive_class(classes, complete_rule(estimator).positive_label)
    else:
        limit = special.logit(np.clip(vars(model)["threshold_"], 1e-300, 1 - 1e-16))
        is_positive = logit >= _number(limit) if positive == 1 else logit <= _number(-limit)
        decision = _decision(is_positive, classes[positive], classes[1 - positive])
    odds_against = _exponential(model, -logit if positive == 1 else logit)
    score = exp.Div(this=_number(1.0), expression=exp.paren(odds_against + 1), typed=True)
    return {"score": _if_offset_known(model, score), "decision": _if_offset_known(model, decision)}


def _of_regressor(model: NetworkEstimator) -> dict[str, Any]:
    raw = _raw_output(model)
    if not has_log_link(regression_loss_of(model)[0]):
        return {"score": raw}
    return {"score": _if_offset_known(model, _exponential(model, raw))}


def _raw_output(model: NetworkEstimator) -> Any:
    """Write the intercept and the effects that `effects_` shows."""
    effects, shift = centred_effects(design_of(model), model.coefs_[0][:, 0])
    return _total(model, model.intercepts_[0].item() + shift, effects)


def _total(model: NetworkEstimator, start: float, values: np.ndarray) -> Any:
    design = design_of(model)
    columns = [exp.column(str(name), quoted=True) for name in names_of(model)]
    terms = [_number(start), *(_term(design, k, x, values) for k, x in enumerate(columns))]
    if (offset := _offset(model)) is not None:
        terms.append(exp.cast(offset, "DOUBLE"))
    total = reduce(lambda total, term: exp.Add(this=total, expression=term), terms)
    return exp.paren(total) if values.dtype.kind == "i" else exp.cast(total, "DOUBLE")


def _term(design: Design, column: int, x: Any, values: np.ndarray) -> Any:
    missing = _number(values[design.width + column])
    if design.schema.categories[column] is not None:
        return _case(list(_categories(design, column, x, values)), missing)
    if column in design.schema.empty:
        return missing
    if column in design.schema.booleans:
        x = exp.cast(x, "INT")
    cases = [(x.is_(exp.null()), missing)]
    for code in dict(map(tuple, design.schema.as_missing)).get(column, []):
        cases.append((_is_code(x, code), missing))
    for code, level in design.special.get(column, {}).items():
        cases.append((_is_code(x, code), _number(values[level])))
    if column not in design.edges:
        return _case(cases, exp.cast(x, "DOUBLE") * _number(values[column]))
    *lower, top = (line for line in lines_of(design, column, values) if not np.isnan(line.high))
    cases += [(x <= _plain(band.high), _number(values[band.levels[0]])) for band in lower]
    return _case(cases, _number(values[top.levels[0]]))


def _categories(design: Design, column: int, x: Any, values: np.ndarray) -> Iterator[Case]:
    """Match text in the spellings that `fit` saw, and in another case or padding if safe."""
    schema, labels = design.schema, design.schema.categories[column] or []
    levels = dict(enumerate(np.r_[design.levels[column]].tolist()))
    levels |= {int(code): level for code, level in design.special.get(column, {}).items()}
    for code in dict(map(tuple, schema.as_missing)).get(column, []):
        del levels[int(code)]
    if not any(isinstance(label, str) for label in labels):
        yield from ((x.eq(labels[code]), _number(values[k])) for code, k in levels.items())
        return
    spellings: dict[float, list[str]] = {}
    for text, code in schema.codes_by_spelling(column).items():
        spellings.setdefault(code, []).append(text)
    alone = {code: text for text, code in unique_spellings(labels).items()}
    as_text: Any = exp.cast(x, "TEXT")  # since the column may be an enum
    for code, level in levels.items():
        trimmed = exp.Trim(this=as_text.copy())
        is_match: Any = trimmed.eq(str(labels[code]))
        if code in alone:
            is_match = exp.Lower(this=trimmed).eq(alone[code])
        if others := [each for each in spellings[code] if not _is_covered(each, labels[code])]:
            is_match = exp.or_(is_match, as_text.isin(*others))
        yield is_match, _number(values[level])


def _is_covered(spelling: str, label: Any) -> bool:
    """Tell whether every database's LOWER and TRIM tidy this spelling as Python does."""
    return spelling == label and spelling.isascii() and spelling == tidy(spelling)


def _is_code(x: Any, code: float) -> Any:
    return x.isin(*map(_plain, with_rounded([code]).tolist()))


def _case(cases: list[Case], otherwise: Any) -> Any:
    ifs = [exp.If(this=condition, true=value.copy()) for condition, value in cases]
    return exp.Case(ifs=ifs, default=otherwise) if ifs else otherwise


def _decision(condition: Any, if_so: Any, otherwise: Any) -> Any:
    return _case([(condition, exp.convert(if_so))], exp.convert(otherwise))


def _exponential(model: NetworkEstimator, power: Any) -> Any:
    if len(design_of(model).slopes) or offset_column(model) is not None:  # which have no bounds
        power = exp.func("LEAST", exp.func("GREATEST", power, -_LARGEST_POWER), _LARGEST_POWER)
    return exp.Exp(this=power)


def _offset(model: NetworkEstimator) -> Any:
    if (position := offset_column(model)) is None:
        return None
    return exp.column(vars(model)["feature_names_in_"][position], quoted=True)


def _if_offset_known(model: NetworkEstimator, value: Any) -> Any:
    """Python refuses a row with no offset. A query cannot, and so gives NULL."""
    offset = _offset(model)
    return value if offset is None else _case([(offset.is_(exp.null()), exp.null())], value)


def _plain(number: float) -> Any:
    """Write an edge or a code as a reader would."""
    return exp.convert(int(number) if number.is_integer() and abs(number) < 2**53 else number)


def _number(value: Any) -> Any:
    """Write a float with an exponent, or some databases would take it for a short decimal."""
    if isinstance(value, int | np.integer):
        return exp.convert(int(value))
    return exp.Literal(this=np.format_float_scientific(value, trim="0"), is_string=False)
