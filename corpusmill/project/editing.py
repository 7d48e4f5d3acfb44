"""Edit YAML as text, at the positions that the parser gives, so that all else stays byte for byte.

A round trip through ruamel.yaml would rewrite other lines. Each edit is read back before it is trusted.
"""

import json
import re
from collections.abc import Mapping
from copy import deepcopy
from functools import lru_cache
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import Node

from corpusmill.core import layout
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.files import write_bytes
from corpusmill.settings.params import parse_params

REMOVED = object()  # as a value: take the key out

_ALIAS_OR_ANCHOR = re.compile(r"\s*:\s*(?:(?P<alias>\*[^\s,}]+)|&[^\s,}]+\s+)?")
_WORD = re.compile(r"[A-Za-z_][\w./-]*( [\w./-]+)*|\d*[a-df][\da-f]*", re.ASCII)


def load(text: str) -> Any:
    return deepcopy(_parsed(text))


@lru_cache(4)  # `check` reads dvc.yaml several times, and parsing it is most of that stage's work
def _parsed(text: str) -> Any:
    return YAML(typ="safe", pure=True).load(text)


def compose(text: str) -> Any:
    return YAML(typ="safe", pure=True).compose(text)


def comments_in(text: str) -> list[str]:
    """Found between the parser's tokens, so that a `#` in a value is none."""
    end, gaps = 0, []
    for token in YAML(typ="safe", pure=True).scan(text):
        gaps.append(text[end : token.start_mark.index])
        end = max(end, token.end_mark.index)
    return re.findall("#.*", "\n".join(gaps))


def inline(value: Any) -> str:
    """{"a": [1, "x y", "1"]} -> {a: [1, x y, "1"]}"""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{inline(key)}: {inline(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(inline, value)) + "]"
    is_plain = isinstance(value, str) and _WORD.fullmatch(value) and load(value) == value
    written = str(value) if is_plain else json.dumps(value, ensure_ascii=False)
    return "".join(each if each.isprintable() else f"\\U{ord(each):08x}" for each in written)


def set_params(changes: Mapping[str, Any], *, dry_run: bool = False) -> None:
    """Change settings in params.yaml by their dotted keys. A key's parent must be there."""
    edited = with_changes(layout.PARAMS.read_bytes(), changes)
    parse_params(edited)
    if not dry_run:
        write_bytes(layout.PARAMS.resolve(), edited)


def with_changes(content: bytes, changes: Mapping[str, Any]) -> bytes:
    try:
        text = content.decode()
        expected = json.loads(json.dumps(load(text), default=str))  # a copy in which no anchor is shared
        for key, value in changes.items():
            *parents, last = key.split(".")
            mapping, section = compose(text), expected
            for part in parents:
                mapping, section = _pairs(mapping)[part][1], section[part]
            start, end, replacement = (
                _removal(text, mapping, last) if value is REMOVED else _setting(text, mapping, last, value)
            )
            text = text[:start] + replacement + text[end:]
            section[last] = value
            if value is REMOVED:
                del section[last]
        if json.loads(json.dumps(load(text), default=str)) == expected:
            return text.encode()
    except (KeyError, IndexError, TypeError, ValueError, YAMLError):
        pass
    lines = "".join(
        f"\n  {key}: {'(remove it)' if value is REMOVED else inline(value)}" for key, value in changes.items()
    )
    raise CorpusmillError(
        f"params.yaml can't be edited safely, perhaps as entries share an anchor. Set these by hand:{lines}"
    )


def _setting(text: str, mapping: Any, name: str, value: Any) -> tuple[int, int, str]:
    """Where to write, and what to write there."""
    written = inline(value)
    if pair := _pairs(mapping).get(name):
        key, old = pair
        before = _ALIAS_OR_ANCHOR.match(text, key.end_mark.index)
        assert before
        return (*before.span("alias"), written) if before["alias"] else (before.end(), _end(old), written)
    if not mapping.value:
        return mapping.start_mark.index, mapping.end_mark.index, inline({name: value})
    # A new key goes under the first one, unless the first value runs on or is written elsewhere.
    key, first = mapping.value[0]
    newline = "\r\n" if "\r\n" in text else "\n"
    gap = ", " if mapping.flow_style else newline + " " * key.start_mark.column
    if first.end_mark.line != key.start_mark.line:
        return key.start_mark.index, key.start_mark.index, f"{name}: {written}{gap}"
    end = (
        first.end_mark.index if mapping.flow_style else (text + newline).index(newline, first.end_mark.index)
    )
    return end, end, f"{gap}{name}: {written}"


def _removal(text: str, mapping: Any, name: str) -> tuple[int, int, str]:
    key, value = _pairs(mapping)[name]
    start, end = key.start_mark.index, _end(value)
    if len(mapping.value) == 1:
        return mapping.start_mark.index, _end(mapping), "{}"
    if not mapping.flow_style:
        return start - key.start_mark.column, (text + "\n").index("\n", end) + 1, ""
    if comma := re.compile(r"\s*,[ ]*").match(text, end):
        return start, comma.end(), ""
    return text.rindex(",", 0, start), end, ""


def _end(node: Node) -> int:
    """Where a value's own text ends. The parser ends a block after the comments that follow it."""
    if isinstance(node.value, list) and not node.flow_style:  # type: ignore[attr-defined]
        last = node.value[-1]
        return _end(last[1] if isinstance(last, tuple) else last)
    return int(node.end_mark.index)


def _pairs(mapping: Node) -> dict[str, tuple[Node, Node]]:
    return {key.value: (key, value) for key, value in mapping.value}
