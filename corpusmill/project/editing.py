"""Edit the YAML files that a user also edits, by round trips through ruamel.yaml.

Comments, quotes, anchors, line ends and a byte order mark survive. Odd spacing is evened out.
Each edit is read back before it is trusted.
"""

import json
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from functools import lru_cache
from io import StringIO
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode
from ruamel.yaml.representer import RoundTripRepresenter
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from corpusmill.core import layout
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.files import atomic_file
from corpusmill.settings.params import parse_params

KeyPath = tuple[str, ...]  # the keys that lead from the top of a file to a value

REMOVED = object()  # As the new value of a setting, this takes its key out.

_BOM = "\ufeff"
_PLAIN = re.compile(r"\w[\w ./-]*")  # ruamel.yaml quotes these too, where they would read as another type.
_NO_WRAPPING = 1 << 30
_END: KeyPath = ("",)  # This stands for a key after the last line.


def set_params(changes: Mapping[str, Any], *, dry_run: bool = False) -> None:
    """Change settings in params.yaml by their dotted keys, if the result is valid."""
    edited = with_changes(layout.PARAMS.read_bytes(), changes)
    parse_params(edited)
    if not dry_run:
        save(layout.PARAMS, edited)


def with_changes(content: bytes, changes: Mapping[str, Any]) -> bytes:
    """Return settings with new values at these dotted keys. Each key's parent must be there."""
    try:
        text = content.decode()
        expected = _unshared(load(text))
        _apply(expected, changes)
        edited = edit_yaml(text, lambda document: _apply(document, changes))
        if _unshared(load(edited)) == expected:
            return edited.encode()
    except (KeyError, IndexError, TypeError, ValueError, YAMLError):
        pass
    lines = "".join(
        f"\n  {key}: {'(remove it)' if value is REMOVED else inline(value)}" for key, value in changes.items()
    )
    raise CorpusmillError(
        f"params.yaml can't be edited safely, perhaps as entries share an anchor. Set these by hand:{lines}"
    )


def edit_yaml(
    text: str, edit: Callable[[Any], None], is_spaced: Callable[[KeyPath], bool] = lambda _: False
) -> str:
    """Load a document, let `edit` change it, and return its text. `is_spaced` gives a new key a blank line.

    ruamel.yaml hangs a comment on the value before it, so replacing that value would lose the comment, and
    inserting a key would part it from its own. So the lines above each key sit the round trip out.
    """
    body, above = _lift_comments(text.removeprefix(_BOM).replace("\r\n", "\n"))
    document = _round_trip().load(body) or CommentedMap()
    edit(document)
    dumped, lost = _match_comments(body, _dump(document))
    keys = _key_lines(body)
    for line, comment in lost:  # The edit has replaced its line, so it goes above that line's key.
        owner = max((path for path in keys if keys[path] <= line), key=keys.__getitem__, default=())
        above[owner] += f"{'  ' * (len(owner) - 1)}{comment}\n"
    edited = _restore_comments(dumped, above, is_spaced)
    edited = edited.replace("\n", "\r\n") if "\r\n" in text else edited
    return _BOM + edited if text.startswith(_BOM) else edited


def save(path: Path, content: bytes) -> None:
    """Replace a user's file atomically, keeping its mode and any link to it."""
    with atomic_file(path.resolve()) as file:
        file.write(content)
        if path.exists():
            shutil.copymode(path, file.name)


def load(text: str) -> Any:
    """Parse YAML into plain values, as DVC does."""
    return deepcopy(_parsed(text))


def inline(value: Any) -> str:
    """Write a value on one line: {"a": [1, "x y", "1"]} -> {a: [1, x y, '1']}."""
    return _dump(flow([value])).strip()[1:-1]


def flow(value: Any) -> Any:
    """Return a copy of a value that a round trip writes on one line."""
    if isinstance(value, dict):
        copy: Any = CommentedMap({flow(key): flow(each) for key, each in value.items()})
    elif isinstance(value, list):
        copy = CommentedSeq(map(flow, value))
    else:
        needs_quotes = isinstance(value, str) and not _PLAIN.fullmatch(value)
        return DoubleQuotedScalarString(value) if needs_quotes else value
    copy.fa.set_flow_style()
    return copy


def comments_in(text: str) -> Iterator[tuple[int, str]]:
    """Yield each comment with its line. They lie between the parser's tokens, unlike a `#` in a value."""
    end = 0
    for token in YAML(typ="safe", pure=True).scan(text):
        for comment in re.compile("#.*").finditer(text, end, token.start_mark.index):
            yield text.count("\n", 0, comment.start()), comment[0]
        end = max(end, token.end_mark.index)


@lru_cache(4)  # `check` reads dvc.yaml several times, and parsing it is most of that stage's work.
def _parsed(text: str) -> Any:
    return YAML(typ="safe").load(text)


def _unshared(value: Any) -> Any:
    """Return a copy in which an anchor and its aliases are separate values."""
    return json.loads(json.dumps(value, default=str))


def _apply(document: Any, changes: Mapping[str, Any]) -> None:
    for key, value in changes.items():
        *parents, last = key.split(".")
        section = document
        for parent in parents:
            section = section[parent]
        if value is REMOVED:
            del section[last]
        else:
            section[last] = flow(value)


class _Representer(RoundTripRepresenter):
    """The round trip's writer, which here spells `null` out and keeps an anchor that has no alias yet."""

    def represent_data(self, data: Any) -> Any:
        if data is None:
            return self.represent_scalar("tag:yaml.org,2002:null", "null")
        if (anchor := getattr(data, "anchor", None)) and anchor.value:
            anchor.always_dump = True
        return super().represent_data(data)


def _round_trip() -> YAML:
    yaml = YAML()
    yaml.Representer = _Representer
    yaml.preserve_quotes, yaml.width = True, _NO_WRAPPING
    yaml.brace_single_entry_mapping_in_flow_sequence = True
    yaml.indent(mapping=2, sequence=4, offset=2)
    return yaml


def _dump(document: Any) -> str:
    text = StringIO()
    _round_trip().dump(document, text)
    return text.getvalue()


def _lift_comments(text: str) -> tuple[str, dict[KeyPath, str]]:
    """Split a text into its body and the comments and blank lines above each key, in the order of the file.

    The empty path has the file's heading, and `_END` has the lines that end it.
    """
    lines = re.findall(r".*\n", text.removesuffix("\n") + "\n") if text else []
    starts = _key_lines(text)
    is_empty = not starts and load(text) is None
    heading = len(lines) if is_empty else min(starts.values(), default=0)
    above: dict[KeyPath, str] = {(): "".join(lines[:heading])}
    lifted = set(range(heading))
    for path, stop in (starts | {_END: len(lines)}).items():
        # A line that is indented further than the key may belong to a block of text.
        indent = len(lines[stop]) - len(lines[stop].lstrip()) if stop < len(lines) else 0
        start = stop
        while start > heading and re.fullmatch(rf" {{0,{indent}}}#.*\n|\s*", lines[start - 1]):
            start -= 1
        above[path] = "".join(lines[start:stop])
        lifted.update(range(start, stop))
    return "".join(line for number, line in enumerate(lines) if number not in lifted), above


def _match_comments(before: str, after: str) -> tuple[str, list[tuple[int, str]]]:
    """Give each comment in `after` the space that it had before it, and list the comments that it lacks."""
    old, new = before.split("\n"), after.split("\n")
    places, lost = defaultdict(list), []
    for line, comment in comments_in(after):
        places[comment].append(line)
    for line, comment in comments_in(before):
        if not places[comment]:
            lost.append((line, comment))
            continue
        place, lead = places[comment].pop(0), old[line].removesuffix(comment)
        gap = lead[len(lead.rstrip()) :] or " "
        if value := new[place].removesuffix(comment).rstrip():
            new[place] = value + gap + comment
    return "\n".join(new), lost


def _restore_comments(text: str, above: dict[KeyPath, str], is_spaced: Callable[[KeyPath], bool]) -> str:
    """Put lifted lines back above their keys. The comments of a key that has gone pass to the next one."""
    lines = [*re.findall(r".*\n", text), ""]
    starts = {(): 0, **_key_lines(text), _END: len(lines) - 1}
    restored, orphaned = {}, ""
    for path, comments in above.items():
        if path in starts:
            restored[path], orphaned = orphaned + comments, ""
        elif comments.strip():
            orphaned += comments
    for path, line in reversed(starts.items()):
        follows_its_parent = line == starts.get(path[:-1], 0) + 1 and len(path) > 1
        spacing = "\n" if is_spaced(path) and not follows_its_parent else ""
        lines[line] = restored.get(path, spacing) + lines[line]
    return "".join(lines)


def _key_lines(text: str) -> dict[KeyPath, int]:
    """Return the line of each key that starts one and is not within a list, in the order of the file."""

    def walk(node: Any, parents: KeyPath, after: int) -> Iterator[tuple[KeyPath, int]]:
        if isinstance(node, MappingNode) and not node.flow_style:
            for key, value in node.value:
                if key.start_mark.line > after:  # The keys of an alias lie earlier, at its anchor.
                    path = (*parents, str(key.value))
                    yield path, key.start_mark.line
                    yield from walk(value, path, key.start_mark.line)

    return dict(walk(YAML(typ="safe", pure=True).compose(text), (), -1))
