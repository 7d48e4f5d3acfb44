"""A JSON file that is one object: a single row, a table by its columns, or a wrapper around the rows."""

from typing import Any

from corpusmill.sources.decoding import OpenFile
from corpusmill.sources.fields import fields_to_read, starts_chat
from corpusmill.sources.options import Unreadable

# With these suffixes, a file's only object is read as one row, and not as a table of columns.
_LINES_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines", ".jl")
_SPLIT_KEYS = ("train", "validation", "valid", "val", "dev", "test", "eval")


def table_rows(table: dict[str, Any], source: OpenFile) -> list[Any]:
    """The rows of `Dataset.to_dict`, or of pandas' `to_json` by `columns`, `index` or `split`."""
    names, data, values = table.get("columns"), table.get("data"), table.values()
    if isinstance(names, list) and isinstance(data, list):
        fits = all(isinstance(cells, list) and len(cells) == len(names) for cells in data)
        return [dict(zip(map(str, names), cells, strict=True)) for cells in data] if fits else []
    if all(isinstance(value, list) for value in values) and len(set(map(len, values))) == 1:
        texts, chat_like = fields_to_read(tuple(table), source.options)
        is_row = source.suffix in _LINES_SUFFIXES or any(
            key in texts or starts_chat(table[key][0], source.options) for key in _lists_of_objects(table)
        )
        if (texts or chat_like) and not is_row:
            return [dict(zip(table, cells, strict=True)) for cells in zip(*values, strict=True)]
    if not all(isinstance(value, dict) for value in values):
        return []
    if all(map(str.isdecimal, table)):
        return list(values)
    index = dict.fromkeys(key for cells in values for key in cells)
    if not all(map(str.isdecimal, index)):
        return []
    return [{name: cells.get(key) for name, cells in table.items()} for key in index]


def may_be_columns(row: dict[str, Any], source: OpenFile) -> bool:
    """Texts beside another list of their length may be a table's column, and not one row's paragraphs."""
    lengths = [len(value) for value in row.values() if isinstance(value, list)]
    return source.suffix not in _LINES_SUFFIXES and any(
        isinstance(texts := row[name], list)
        and len(texts) > 1
        and lengths.count(len(texts)) > 1
        and isinstance(texts[0], str)
        for name in fields_to_read(tuple(row), source.options)[0]
    )


def refuse_splits(row: dict[str, Any], source: OpenFile) -> None:
    """Refuse an object such as `{"train": ..., "test": ...}`, which holds splits and is not one row."""
    options = source.options
    texts, chat_like = fields_to_read(tuple(row), options)
    # If the splits' rows have text, a top-level field such as `content` is a description, not a document.
    has_rows = not options.text_field and any(
        fields_to_read(tuple(row[key][0]), options)[0] for key in _lists_of_objects(row)
    )
    if chat_like or (any(name.lower() not in _SPLIT_KEYS for name in texts) and not has_rows):
        return
    inner = [(f"{key}.", value) for key, value in row.items() if isinstance(value, dict)]
    for prefix, fields in [("", row), *inner]:
        names = [key for key in fields if key.lower() in _SPLIT_KEYS and isinstance(fields[key], list | dict)]
        if len(names) > 1:
            raise Unreadable(
                f"it holds several lists of rows ({', '.join(prefix + name for name in names)}), such as "
                f"splits. Set {options.setting}.rows_field to the one to read."
            )


def wrapper_field(row: dict[str, Any], source: OpenFile) -> str | None:
    """Where `{"version": 1, "data": [{...}, {...}]}` keeps its rows."""
    options, lists = source.options, _lists_of_objects(row)
    if not lists or fields_to_read(tuple(row), options)[1]:
        return None
    if options.text_field in lists or any(starts_chat(row[key][0], options) for key in lists):
        return None
    others = [key for key in row if key not in lists]
    # If the rows have text, a top-level field such as an API's `"message": "ok"` is not a document.
    if (
        not options.text_field
        and source.suffix not in _LINES_SUFFIXES
        and any(fields_to_read(tuple(row[lists[0]][0]), options))
    ):
        others = [key for key in others if key.lower() != "message"]
    if any(fields_to_read(tuple(others), options)):
        return None
    if len(lists) > 1:
        raise Unreadable(
            f"it holds several lists of rows ({', '.join(key[:40] for key in lists[:30])}), such as splits. "
            f"Set {options.setting}.rows_field to the one to read."
        )
    return lists[0]


def _lists_of_objects(row: dict[str, Any]) -> list[str]:
    return [
        key for key, value in row.items() if value and isinstance(value, list) and isinstance(value[0], dict)
    ]
