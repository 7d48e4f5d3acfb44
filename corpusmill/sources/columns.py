"""The user's columns: fields of a row that stay with its document."""

import datetime
import decimal
import math
from collections.abc import Iterable
from typing import Any

from corpusmill.sources.options import ReadOptions


def picked_columns(row: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Those of the names that the row has. As in `text_field`, case is free, and `meta.url` is nested."""
    columns = {}
    for name in names:
        value: Any = row
        for part in [name] if _key(row, name) is not None else name.split("."):
            if not isinstance(value, dict) or (key := _key(value, part)) is None:
                break
            value = value[key]
        else:
            columns[name] = _plain(value)
    return columns


def fields_of_columns(fields: Iterable[str], options: ReadOptions) -> list[str]:
    """The fields of a table that hold what `columns` and `where` name."""
    wanted = [name.lower() for name in (*(options.columns or ()), *(options.where or ()))]
    starts = {*wanted, *(name.partition(".")[0] for name in wanted)}
    return [field for field in fields if field.strip().lower() in starts]


def _key(row: dict[str, Any], name: str) -> str | None:
    return name if name in row else next((key for key in row if key.strip().lower() == name.lower()), None)


def _plain(value: Any) -> Any:
    """A value of any format as one that JSON can hold."""
    match value:
        case str():
            return (
                value
                if value.isascii()
                else value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            )
        case None | int():
            return value
        case float() | decimal.Decimal():
            return float(value) if math.isfinite(value) else None
        case bytes():
            return value.decode(errors="replace")
        case list() | tuple():
            return list(map(_plain, value))
        case dict():
            return {_plain(key): _plain(item) for key, item in value.items()}
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)
