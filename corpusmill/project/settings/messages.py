"""Turn pydantic's findings into sentences that give the dotted key and the fix."""

import difflib
import json
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, get_args

from pydantic import BaseModel
from pydantic_core import ErrorDetails

_FIXES = {
    "greater_than": "Set it above {gt:.15g}.",
    "greater_than_equal": "Set it to {ge:.15g} or more.",
    "less_than": "Set it below {lt:.15g}.",
    "less_than_equal": "Set it to {le:.15g} or less.",
    "literal_error": "Set it to {expected}.",
    "int_type": "Set it to a whole number, without quotes or separators.",
    "float_type": "Set it to a number, without quotes.",
    "finite_number": "Set it to a finite number.",
    "bool_type": "Set it to true or false.",
    "string_type": "Set it to text, in quotes if it looks like a number.",
    "list_type": "Write it as a list: [a, b].",
    "dict_type": "Write it as a mapping: {{name: value}}, or {{}} for none.",
    "model_type": "Write it as a mapping: {{setting: value}}.",
    "too_short": "Give it at least one entry.",
}


def explain(detail: ErrorDetails, root: type[BaseModel]) -> str:
    location, kind, context = detail["loc"], detail["type"], detail.get("ctx", {})
    key = ".".join(str(part) for part in location if part != "[key]") or "the file"
    if kind == "missing":
        return f"{key} is missing. Add it."
    if kind == "extra_forbidden":
        own = (
            " Settings for your own stages go under `user`."
            if len(location) == 1 and "sources" in root.model_fields
            else ""
        )
        return (
            f"{key} is not a setting. {suggestion(str(location[-1]), _settings_at(root, location[:-1]))}{own}"
        )
    value = textwrap.shorten(json.dumps(detail["input"], default=str, ensure_ascii=False, skipkeys=True), 120)
    if kind == "value_error":
        return f"{key} is {value}, but {context['error']}"
    return f"{key} is {value}. " + (_FIXES[kind].format(**context) if kind in _FIXES else f"{detail['msg']}.")


def suggestion(word: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    if close := difflib.get_close_matches(word, choices, 1):
        return f"Did you mean {close[0]}?"
    return f"The choices are: {', '.join(choices)}." if choices else "There are none yet."


def _settings_at(model: type[BaseModel], location: Sequence[str | int]) -> list[str]:
    annotation: Any = model
    for part in location:
        section = model_in(annotation)
        is_mapping = getattr(annotation, "__origin__", None) is dict
        if is_mapping:
            annotation = get_args(annotation)[1]
        elif section and part in section.model_fields:
            annotation = section.model_fields[str(part)].annotation
    section = model_in(annotation)
    return list(section.model_fields) if section else []


def model_in(annotation: Any) -> type[BaseModel] | None:
    """`Shuffle | None` -> `Shuffle`"""
    options = (annotation, *get_args(annotation))
    return next((kind for kind in options if isinstance(kind, type) and issubclass(kind, BaseModel)), None)
