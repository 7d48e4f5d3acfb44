"""Turn pydantic's findings into sentences that give the dotted key and the fix."""

import difflib
import json
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, get_args, get_origin

from pydantic import BaseModel
from pydantic_core import ErrorDetails

from corpusmill.core.errors import CorpusmillError

_QUOTED_CHARS = 120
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


def refuse(problems: list[str], name: str = "params.yaml") -> None:
    """Raise one error that lists all the problems of a settings file, if there are any."""
    if problems:
        raise CorpusmillError("\n".join(f"{name}: {problem}" for problem in problems))


def explain(detail: ErrorDetails, root: type[BaseModel]) -> str:
    """Return the sentence for one error that the model `root` raised."""
    location, kind, context = detail["loc"], detail["type"], detail.get("ctx", {})
    key = ".".join(str(part) for part in location if part != "[key]") or "the file"
    if kind == "missing":
        return f"{key} is missing. Add it."
    if kind == "extra_forbidden":
        advice = suggestion(str(location[-1]), _settings_at(root, location[:-1]))
        if len(location) == 1 and "user" in root.model_fields:
            advice += " Settings for your own stages go under `user`."
        return f"{key} is not a setting. {advice}"
    written = json.dumps(detail["input"], default=str, ensure_ascii=False, skipkeys=True)
    value = textwrap.shorten(written, _QUOTED_CHARS)
    if kind == "value_error":
        return f"{key} is {value}, but {context['error']}"
    return f"{key} is {value}. " + (_FIXES[kind].format(**context) if kind in _FIXES else f"{detail['msg']}.")


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the closest choice, or else all of them."""
    choices = list(choices)
    if close := difflib.get_close_matches(word, choices, 1):
        return f"Did you mean {close[0]}?"
    return f"The choices are: {', '.join(choices)}." if choices else "There are none yet."


def model_in(annotation: Any) -> type[BaseModel] | None:
    """Return the model that a type holds: `Shuffle | None` -> `Shuffle`."""
    options = (annotation, *get_args(annotation))
    return next((kind for kind in options if isinstance(kind, type) and issubclass(kind, BaseModel)), None)


def _settings_at(model: type[BaseModel], location: Sequence[str | int]) -> list[str]:
    """List the settings that the mapping at this location may have."""
    annotation: Any = model
    for part in location:
        section = model_in(annotation)
        if get_origin(annotation) is dict:
            annotation = get_args(annotation)[1]
        elif section and part in section.model_fields:
            annotation = section.model_fields[str(part)].annotation
    section = model_in(annotation)
    return list(section.model_fields) if section else []
