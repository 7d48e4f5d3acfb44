"""Apply `where`, which keeps the documents whose columns meet conditions.

    {"score": {"min": 3}, "language": ["en", "de"], "site": {"not": "example.org"}}

A condition is a value, a list of values, or any of `min`, `max` and `not`, which must all hold.
"""

import datetime
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from corpusmill.core.documents import column_values
from corpusmill.core.errors import CorpusmillError

# This ends the reason if a number was wanted, and the column held text such as `3,5`.
NOT_A_NUMBER = "_not_a_number"

_SCALARS = (str, int, float, type(None))


def checked_condition(condition: Any) -> Any:
    """Return one column's condition, with YAML's dates as text. A `ValueError` says what is wrong with it."""
    if isinstance(condition, datetime.date):
        return condition.isoformat()
    if isinstance(condition, list) and condition:
        values = list(map(checked_condition, condition))
        if all(isinstance(value, _SCALARS) for value in values):
            return values
    elif isinstance(condition, dict) and condition and condition.keys() <= {"min", "max", "not"}:
        parts = {key: checked_condition(value) for key, value in condition.items()}
        bounds = [parts[key] for key in ("min", "max") if key in parts]
        if all(isinstance(bound, str | int | float) and not isinstance(bound, bool) for bound in bounds):
            if len(bounds) == 2 and not _within(bounds[0], {"max": bounds[1]}):
                raise ValueError("no value can lie between that `min` and that `max`. Change one.")
            return parts
    elif isinstance(condition, _SCALARS):
        return condition
    raise ValueError("a condition is a value, a list of values, or `min`, `max` or `not`, as in {min: 3}.")


def where_failures(table: pa.Table, where: Mapping[str, Any]) -> list[str | None]:
    """Return None for each document that stays, and else `where_NAME` for the first column that fails."""
    reasons: list[str | None] = [None] * len(table)
    for name, condition in sorted(where.items()):  # DVC does not see the order of a mapping.
        is_numeric = _is_numeric(condition)
        for row, value in enumerate(column_values(table, name)):
            if reasons[row] is None and not _meets(value, condition):
                is_word = isinstance(value, str) and value.strip() and _number(value) is None
                reasons[row] = f"where_{name}{NOT_A_NUMBER if is_word and is_numeric else ''}"
    return reasons


def require_columns(wanted: Iterable[str], known: Collection[str], setting: str) -> None:
    """Refuse a column that the source lacks. `setting` is the dotted key that names the wanted ones."""
    for name in wanted:
        if name not in known:
            found = ", ".join(column[:40] for column in sorted(known)[:50]) or "none"
            raise CorpusmillError(
                f"params.yaml: {setting} names the column {name!r}, which the source does not have "
                f"(columns found: {found}). Fix the name."
            )


def _is_numeric(condition: Any) -> bool:
    if isinstance(condition, dict | list):
        return all(map(_is_numeric, condition.values() if isinstance(condition, dict) else condition))
    return type(condition) in (int, float)


def _meets(value: Any, condition: Any) -> bool:
    """Test one value. A list, such as of tags, meets a condition if one of its items does."""
    if isinstance(condition, dict) and "not" in condition and _meets(value, condition["not"]):
        return False
    items = (value or [None]) if isinstance(value, list) else [value]
    if isinstance(condition, dict):
        return any(_within(item, condition) for item in items)
    wanted = condition if isinstance(condition, list) else [condition]
    return any(_equal(item, one) for item in items for one in wanted)


def _within(value: Any, bounds: Mapping[str, Any]) -> bool:
    for key in bounds.keys() & {"min", "max"}:
        ours, bound = _number(value), _number(bounds[key])
        if bound is None:  # Text is cut to the bound's length, so `max: 2020-12-31` takes in that day.
            bound = bounds[key]
            ours = value[: len(str(bound))] if isinstance(value, str) and value else None
        if ours is None or (not _same(ours, bound) and (ours < bound if key == "min" else ours > bound)):
            return False
    return True


def _equal(value: Any, wanted: Any) -> bool:
    """Compare loosely, since a CSV holds only text: `3.0` is 3, `True` is true, and an empty cell is null."""
    if wanted is None:
        return value is None or value == ""
    if isinstance(wanted, bool):
        return value is wanted or (isinstance(value, str) and value.strip().lower() == str(wanted).lower())
    if isinstance(wanted, str) and isinstance(value, str):
        return value == wanted
    number = _number(value)
    return number is not None and _same(number, _number(wanted))


def _same(value: Any, wanted: Any) -> bool:
    """Compare numbers, allowing for a column of 32-bit floats, which holds 0.7 as 0.699999988."""
    return bool(
        value == wanted
        or (isinstance(wanted, float) and abs(wanted) < 1e38 and value == float(np.float32(wanted)))
    )


def _number(value: Any) -> Any:
    """Return the value as a number, or None."""
    if isinstance(value, str):
        try:
            value = int(value) if value.isdecimal() else float(value)
        except ValueError:
            return None
    return value if isinstance(value, int) or (isinstance(value, float) and not math.isnan(value)) else None
