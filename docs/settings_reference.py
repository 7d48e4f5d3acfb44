"""Write the tables of docs/reference/settings.md from the models.

A setting's meaning is the string under its field. Only this module reads those strings, from the source.
pydantic's `use_attribute_docstrings` would parse the source at the start of every stage.
"""

import ast
import inspect
import json
import re
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from corpusmill.settings.base import LARGEST, Location, Name, model_in
from corpusmill.settings.params import Params, kinds
from corpusmill.settings.sections import Sources
from corpusmill.settings.thresholds import Thresholds

PAGE = Path("docs/reference/settings.md")
MARK = "<!-- `python -m docs.settings_reference` writes the rest of this page. -->\n"
ENVIRONMENT = {
    "CORPUSMILL_MEMO": "The most disk for [remembered work](memo.md), or `off`. The default is `20GB`.",
    "CORPUSMILL_WORKERS": "How many workers a stage uses. The default is its cores, within any CPU quota.",
    "CORPUSMILL_RAY_ADDRESS": "Run the work on [this Ray cluster](../scale.md).",
    "CUDA_VISIBLE_DEVICES": "Set it empty to keep transformers and classifiers on the CPU.",
    "HF_TOKEN": "Access to [gated or private](hub.md#access) datasets and models.",
    "HF_ENDPOINT": "A mirror of the Hub.",
    "HF_HOME": "Holds the [download cache](hub.md#downloads). The default is `~/.cache/huggingface`.",
    "HTTPS_PROXY": "An HTTP or SOCKS 5 proxy for downloads. `ALL_PROXY` works too.",
    "NO_COLOR": "Turns off the colours of the commands.",
}

# The page leads with what the recipes use, and ends with the sections of the five original artifacts.
# Settings that several sections share are described under the first of them.
_FIRST = (
    "sources.local",
    "sources.remote",
    "sources.hub",
    "sources.curated",
    "sources.mixed",
    "held_out",
    "pretrained",
    "shards",
    "sft",
    "chat_sets",
)
_LAST = ("tokenizer", "vocab_bundle", "windows", "holdout", "corpus", "communication", "quality")
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "text", NoneType: "`null`"}
# The top of the page explains these words for the commonest types.
_SHORT = {"integer ≥ 1": "count", "number ≥ 0, ≤ 1": "share"}
_BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


class Row(NamedTuple):
    """One line of a section's table."""

    setting: str
    type: str
    default: str
    meaning: str


def updated(page: str) -> str:
    """Return the page, with everything below its mark written anew."""
    return page.partition(MARK)[0] + MARK + "\n" + "\n\n".join(_blocks()) + "\n"


def _blocks() -> Iterator[str]:
    first_seen: dict[tuple[type, str], str] = {}  # the heading under which each field was described
    listed: dict[str, list[str]] = {}  # the fields in each heading's table
    for key in sorted((key for key in kinds() if key != "set_aside"), key=_place):
        prefix, _, section = key.rpartition(".")
        parent: type[BaseModel] = Sources if prefix else Params
        annotation = parent.model_fields[section].annotation
        heading = f"`{key}.NAME`" if get_origin(annotation) is dict else f"`{key}`"
        yield f"## {heading}"
        yield _meaning(parent, section)
        if model := model_in(annotation):
            seen = {
                name: first_seen.setdefault((_owner(model, name), name), heading) for name in _names(model)
            }
            listed[heading] = [name for name in seen if seen[name] == heading]
            yield _table(Row._fields, _rows(model, listed[heading]))
            for other in sorted(set(seen.values()) - {heading}):
                yield _shared(other, listed[other], [name for name in seen if seen[name] == other])
    yield "## Environment variables"
    yield "These change how a build runs, and never an artifact's bytes."
    yield _table(("variable", "meaning"), ((f"`{name}`", text) for name, text in ENVIRONMENT.items()))


def _shared(other: str, all_names: list[str], names: list[str]) -> str:
    """Say which of another section's settings a section takes, by the shorter of the two lists."""
    rest = [name for name in all_names if name not in names]
    if len(names) <= len(rest):
        return f"It also takes these settings of {other}: {', '.join(map(_value, names))}."
    exceptions = f", except {', '.join(map(_value, rest))}" if rest else ""
    return f"It also takes the settings of {other}{exceptions}."


def _place(section: str) -> int:
    """Return where a section goes on the page. The others keep the order of the models."""
    if section in _FIRST:
        return _FIRST.index(section)
    return len(_FIRST) + (_LAST.index(section) + 1 if section in _LAST else 0)


def _names(model: type[BaseModel]) -> list[str]:
    """List a model's own fields before those that it inherits, and the required ones first."""
    fields = model.model_fields
    return sorted(fields, key=lambda name: (_owner(model, name) is not model, not fields[name].is_required()))


def _rows(model: type[BaseModel], names: Iterable[str], prefix: str = "") -> Iterator[Row]:
    for name in names:
        field = model.model_fields[name]
        default = "required" if field.is_required() else _value(field.default)
        kind = _type(field.annotation, field.metadata)
        if field.default is None or issubclass(model, Thresholds):  # The top of the page says so once.
            kind = kind.replace(" / `null`", "")
        yield Row(f"`{prefix}{name}`", kind, default, _meaning(model, name))
        if inner := model_in(field.annotation):
            yield from _rows(inner, _names(inner), f"{prefix}{name}.")


def _table(columns: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    header = [column.capitalize() for column in columns]
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in [header, *rows]]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def _value(value: Any) -> str:
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _type(annotation: Any, constraints: Iterable[Any] = ()) -> str:
    """Describe a type, such as "integer ≥ 1, ≤ 64" or "[name, …]"."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _type(arguments[0], [*arguments[1:], *constraints])
    if origin in (Union, UnionType):
        options = " / ".join(_type(each, constraints) for each in arguments)
        return re.sub(r"\b(\w+) / \[\1, …\]", r"\1(s)", options)
    if origin is Literal:
        return " / ".join(map(_value, arguments))
    if origin is list:
        return f"[{_type(arguments[0])}, …]"
    if origin is dict:
        return f"{{{_type(arguments[0])}: {_type(arguments[1])}}}"
    if model_in(annotation):
        return "mapping"
    rules = [
        rule for each in constraints for rule in (each.metadata if isinstance(each, FieldInfo) else [each])
    ]
    for word, alias in (("name", Name), ("path", Location)):
        if get_args(alias)[1] in rules:
            return word
    # A later bound narrows an earlier one.
    bounds = {
        sign: getattr(rule, key) for rule in rules for key, sign in _BOUNDS.items() if hasattr(rule, key)
    }
    limits = sorted((limit, sign) for sign, limit in bounds.items() if limit != LARGEST)
    words = ", ".join(f"{sign} {limit:,.15g}" for limit, sign in limits)
    described = f"{_TYPES.get(annotation, 'anything')} {words}".strip()
    return _SHORT.get(described, described)


def _owner(model: type[BaseModel], name: str) -> type:
    return next(each for each in model.__mro__ if name in inspect.get_annotations(each))


def _meaning(model: type[BaseModel], name: str) -> str:
    owner = _owner(model, name)
    if name not in (described := descriptions(owner)):
        raise ValueError(f"{owner.__name__}.{name} has no description. Write a string under the field.")
    return described[name]


@cache
def descriptions(model: type) -> dict[str, str]:
    """Return the string under each field that the class itself declares."""
    [definition] = ast.parse(inspect.getsource(model)).body
    assert isinstance(definition, ast.ClassDef)
    found = {}
    for statements in pairwise(definition.body):
        match statements:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                found[name] = " ".join(text.split())
    return found


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text("utf-8")), "utf-8", newline="\n")
